"""Calling a gRPC server: the services, tokens and certificates, deadlines, and calls that are repeated on a thread."""

import json
import logging
import ssl
import threading
from collections.abc import Callable, Iterator
from os import PathLike, getpid
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from refit.pipeline.addresses import Address
from refit.pipeline.errors import ConfigError, ConflictError, IntegrityError, MissingError, RefitError, StoreError
from refit.protos import control_pb2, modelexpress_pb2

log = logging.getLogger("refit.control")

File: TypeAlias = str | PathLike[str]
CALL_S = 5.0  # the deadline of a call that nothing depends on
PATIENCE_S = 30.0  # a server that is away for longer is not just restarting
COURTESY_S = 2.0  # how long a caller waits for a `Refresher`, unless the server is known not to answer
RETRY_S = 0.5
MAX_PERIOD_S = 86_400.0

Code = grpc.StatusCode
_ERRORS: dict[grpc.StatusCode, type[RefitError]] = {
    Code.NOT_FOUND: MissingError,
    Code.ALREADY_EXISTS: ConflictError,
    Code.FAILED_PRECONDITION: ConflictError,
    Code.INVALID_ARGUMENT: ConfigError,
    Code.OUT_OF_RANGE: IntegrityError,
}
_AWAY = (Code.UNAVAILABLE, Code.CANCELLED)  # a server that is stopping cancels its calls
_OPTIONS = [
    ("grpc.max_receive_message_length", 1 << 30),
    ("grpc.enable_http_proxy", 0),  # a proxy meant for the internet must not catch a cluster's own traffic
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # These find a watch whose server vanished without a word. gRPC servers other than ours punish pings this frequent,
    # but only calls that last this long send any.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Service(NamedTuple):
    name: str  # on the wire
    descriptor: ServiceDescriptor
    server: str = "control plane"  # what messages call the other end
    command: str = "refit serve"


CONTROL = Service("refit.v1.Control", control_pb2.DESCRIPTOR.services_by_name["Control"])
MODELEXPRESS = Service("model_express.refit.RefitService", modelexpress_pb2.DESCRIPTOR.services_by_name["RefitService"])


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


class Connection:
    """Connects on first use, and again by itself after a failure. `key` is the setting that gave `address`."""

    def __init__(
        self,
        address: str,
        token: object = None,
        token_file: File | None = None,
        tls: bool = False,
        ca_file: File | None = None,
        service: Service = CONTROL,
        key: str = "control.address",
    ) -> None:
        self.address, self._service, self._key = Address.parse(address, key), service, key
        self.refreshers = WeakSet[Refresher]()  # those that still run are closed before the channel
        self.answers = True  # False from a call that hangs until one that succeeds
        self._token = (token, token_file)
        self._metadata()  # checks the token
        roots = None if ca_file is None else read_certificate(ca_file, "control.ca_file")
        self._credentials = grpc.ssl_channel_credentials(roots) if tls or roots else None
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self.closed = False

    def call(
        self, method: str, request: Message, timeout_s: float = CALL_S, via: Service | None = None, retry: bool = False
    ) -> Any:
        """The reply, or the list of replies of a stream. `via` is another service of the same server."""
        deadline = monotonic() + timeout_s
        while True:
            try:
                reply = self._start(via or self._service, method, request, max(deadline - monotonic(), 0.05))
                reply = reply if isinstance(reply, Message) else list(reply)
                self.answers = True
                return reply
            except grpc.RpcError as error:
                if not (retry and error.code() in _AWAY and monotonic() < deadline - 0.1):
                    raise self._explain(error, timeout_s) from None
            sleep(0.05)

    def stream(self, method: str, request: Message) -> Iterator[Any]:
        """A call with no deadline, which its owner ends with `cancel()`. Reading it raises `grpc.RpcError`."""
        return self._start(self._service, method, request, None)

    def _explain(self, error: grpc.RpcError, timeout_s: float) -> RefitError:
        code, details, where = error.code(), error.details(), f"The {self._service.server} at {self.address}"
        if code in _ERRORS:
            return _ERRORS[code](f"{where}: {details}")
        if code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED):
            problem = "refused the token" if self._token != (None, None) else "needs a token"
            return ConfigError(f"{where} {problem}. Set control.token_file or control.token to the server's.")
        if code == Code.RESOURCE_EXHAUSTED:
            return ConfigError(f"{where}: {details}. Start `refit serve` with a larger max_message_bytes.")
        if code == Code.UNIMPLEMENTED:
            hint = "; a ModelExpress server takes announce=modelexpress" if self._service is CONTROL else ""
            return ConfigError(f"{where} does not offer this call. Check {self._key}{hint}.")
        if code == Code.DEADLINE_EXCEEDED:
            return StoreError(f"{where} did not answer within {timeout_s:.3g} s.")
        if code == Code.UNAVAILABLE:
            return StoreError(
                f"{where} is unavailable ({details}). Check that `{self._service.command}` runs there, and that "
                "both ends use TLS or neither does."
            )
        return StoreError(f"{where} failed with {code.name}: {details}")

    def close(self) -> None:
        for refresher in list(self.refreshers):
            refresher.close()
        with self._lock:
            channel, self._channel, self.closed = self._channel, None, True
        if channel is not None:
            channel.close()

    def _metadata(self) -> list[tuple[str, str]]:
        header = authorization(*self._token)  # read each time, as a cluster may rotate the file
        return [("authorization", header)] if header else []

    def _start(self, service: Service, name: str, request: Message, timeout_s: float | None) -> Any:
        method = service.descriptor.methods_by_name[name]
        try:
            with self._lock:
                if self.closed:
                    raise ValueError
                channel = self._channel = self._channel or self._open()
            kind = channel.unary_stream if method.server_streaming else channel.unary_unary
            send = kind(f"/{service.name}/{name}", None, GetMessageClass(method.output_type).FromString)
            return send(request.SerializeToString(), timeout=timeout_s, metadata=self._metadata())
        except ValueError:  # how gRPC reports a closed channel
            raise StoreError(f"The client of the {self._service.server} at {self.address} is closed.") from None

    def _open(self) -> grpc.Channel:
        target = f"dns:///{self.address}"  # else a host named "unix" would be read as a scheme
        if self._credentials is None:
            return grpc.insecure_channel(target, _OPTIONS)
        return grpc.secure_channel(target, self._credentials, _OPTIONS)


class Refresher:
    """Calls `step` every `period_s`, soon after a failure, and at once on `poke`; `last` is its final act.

    A run of failures is logged once, beginning with `trouble`, if that is given.
    """

    def __init__(
        self,
        connection: Connection,
        step: Callable[[], object],
        period_s: float,
        trouble: str | None,
        last: Callable[[], object] | None = None,
    ) -> None:
        self._connection, self._step, self._last = connection, step, last
        self._period_s, self._trouble, self._pid = period_s, trouble, getpid()
        self._lock = threading.RLock()  # taken directly, because Ctrl-C in a condition's `with` can leave it held
        self._turn = threading.Condition(self._lock)
        self._asked = self._done = 0  # how many pokes there have been, and how many of them a step has followed
        self._stopping = self._failing = False
        connection.refreshers.add(self)
        threading.Thread(target=self._run, name="refit-control", daemon=True).start()

    def close(self, wait: bool = True) -> None:
        if getpid() == self._pid:  # a forked child has no such thread
            self.poke(wait, stop=True)

    def poke(self, wait: bool = True, stop: bool = False) -> None:
        """With `wait` and a healthy server, the step has been made when this returns; with `stop`, the last act."""
        with self._lock:
            if self._stopping:
                return
            self._stopping = stop
            self._asked = mine = self._asked + 1
            self._turn.notify_all()
            if wait and self._connection.answers and not self._turn.wait_for(lambda: self._done >= mine, COURTESY_S):
                self._connection.answers = False

    def _run(self) -> None:
        stopping = False
        while not stopping:
            with self._lock:
                rest_s = min(self._period_s, RETRY_S) if self._failing else self._period_s
                self._turn.wait_for(lambda: self._asked > self._done, rest_s)
                self._stopping |= self._connection.closed
                asked, stopping = self._asked, self._stopping
            try:
                if action := self._last if stopping else self._step:
                    action()
                self._failing = False
            except RefitError as error:
                if self._trouble and not (self._failing or self._stopping):
                    log.warning("%s: %s", self._trouble, error)
                self._failing = True
            with self._lock:
                self._done = asked
                self._turn.notify_all()
