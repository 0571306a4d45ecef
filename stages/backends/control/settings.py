"""What both ends of the control plane share: the services' names, and checks of tokens and certificates."""

import json
import ssl
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeAlias

from google.protobuf.descriptor import ServiceDescriptor

from refit.pipeline.errors import ConfigError
from refit.protos import control_pb2, modelexpress_pb2

File: TypeAlias = str | PathLike[str]
MAX_PERIOD_S = 86_400.0


def read_file(path: File, key: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {path}: {error.strerror}.") from None


def read_certificate(path: File, key: str) -> bytes:
    pem = read_file(path, key)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise ConfigError(f"{key}: {path} holds no PEM certificate (-----BEGIN CERTIFICATE-----).") from None
    return pem


def authorization(token: object, token_file: File | None) -> str | None:
    """The value of the authorization header. No message here may show the token."""
    if token is not None and token_file is not None:
        raise ConfigError("Both control.token and control.token_file are set; give one.")
    if token_file is not None:
        raw = read_file(token_file, "control.token_file")
        token = raw.decode(json.detect_encoding(raw), "replace")
    if token is None:
        return None
    text = str(token).strip()
    if not (text and text.isascii() and text.isprintable()):
        where = "control.token" if token_file is None else f"The token in {token_file}"
        raise ConfigError(f"{where} must be one line of printable ASCII, and not empty.")
    return f"Bearer {text}"


def period(value: object, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= MAX_PERIOD_S:
        raise ConfigError(f"{key} is {value!r}; expected seconds above 0 and at most {MAX_PERIOD_S:.0f}.")
    return float(value)


class Service(NamedTuple):
    name: str  # on the wire
    descriptor: ServiceDescriptor


CONTROL = Service("refit.v1.Control", control_pb2.DESCRIPTOR.services_by_name["Control"])
MODELEXPRESS = Service("model_express.refit.RefitService", modelexpress_pb2.DESCRIPTOR.services_by_name["RefitService"])
