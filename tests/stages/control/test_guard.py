"""Every RPC, those of health and reflection included, refuses what it should, and the server goes on."""

import datetime
import ipaddress
import logging
import ssl
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPSConnection

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from refit.pipeline.errors import ConfigError, StoreError
from refit.stages.backends.control import Control
from refit.stages.backends.control.connection import CONTROL, MODELEXPRESS, Service
from refit.stages.backends.control.server import Server
from tests.stages.control.support import entry

TOKEN, LIMIT = "s3cr3t+/token==", 4096
Code = grpc.StatusCode
STANDARD = [
    Service(service.full_name, service)
    for module in (health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
OURS = [
    f"/{service.name}/{method.name}" for service in (CONTROL, MODELEXPRESS) for method in service.descriptor.methods
]
METHODS = OURS + [f"/{service.name}/{method.name}" for service in STANDARD for method in service.descriptor.methods]
# This call of newer gRPC releases takes an empty request, in which any field is valid and ignored.
WITH_FIELDS = [method for method in METHODS if method != "/grpc.health.v1.Health/List"]


@pytest.fixture(scope="module")
def guarded():
    with Server(token=TOKEN, max_message_bytes=LIMIT, metrics_address="127.0.0.1:0") as server:
        yield server


def outcome(server, method: str, message: bytes, header: str | None = f"Bearer {TOKEN}") -> grpc.StatusCode:
    metadata = [] if header is None else [("authorization", header)]
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            next(channel.unary_stream(method)(message, metadata=metadata, timeout=60))
        except grpc.RpcError as error:
            return error.code()
    return Code.OK


def outcomes(server, methods: list[str], *call) -> dict[grpc.StatusCode, list[str]]:
    found = {}
    with ThreadPoolExecutor(len(methods)) as pool:  # gRPC holds each oversized call back for up to a second
        for method, code in zip(methods, pool.map(lambda each: outcome(server, each, *call), methods), strict=True):
            found.setdefault(code, []).append(method)
    return found


def is_up(server) -> bool:
    with Control(server.address, token=TOKEN) as control:
        return control.status("run").generators == ()


@pytest.mark.parametrize(
    "header", [None, "", "Bearer ", "Bearer wrong", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x"]
)
def test_every_rpc_refuses_a_wrong_or_missing_token(guarded, header):
    assert outcomes(guarded, METHODS, b"", header) == {Code.UNAUTHENTICATED: METHODS}
    assert is_up(guarded)


def test_every_rpc_refuses_an_oversized_message(guarded):
    message = health_pb2.HealthCheckRequest(service="x" * LIMIT).SerializeToString()
    assert outcomes(guarded, METHODS, message) == {Code.RESOURCE_EXHAUSTED: METHODS}
    assert is_up(guarded)


@pytest.mark.parametrize(
    ("message", "methods"),
    [(b"\xff" * 20, METHODS), (b"\x0a\x7fcut off", METHODS), (b"\x0a\x02\xff\xfe", WITH_FIELDS)],
    ids=["noise", "cut off", "a first field that is not UTF-8"],
)
def test_every_rpc_refuses_a_malformed_message(guarded, message, methods, caplog):
    assert outcomes(guarded, methods, message) == {Code.INVALID_ARGUMENT: methods}
    assert is_up(guarded)
    assert not caplog.records


def test_every_rpc_of_ours_refuses_an_empty_message(guarded):
    assert outcomes(guarded, OURS, b"") == {Code.INVALID_ARGUMENT: OURS}


def test_a_client_is_told_which_setting_to_change_and_no_token_is_shown(guarded, caplog):
    caplog.set_level(logging.DEBUG)
    for token, complaint in ((None, "needs a token"), ("other-s3cr3t", "refused the token")):
        with Control(guarded.address, token=token) as control, pytest.raises(ConfigError, match=complaint) as caught:
            control.store("run").size("key")
        assert "s3cr3t" not in f"{caught.value} {control!r} {caplog.text}"
    with Control(guarded.address, token=TOKEN) as control, pytest.raises(ConfigError, match="max_message_bytes"):
        control.store("run").put("key", [bytes(LIMIT)])


@pytest.mark.parametrize(
    "saved", [f"{TOKEN}\n".encode(), f"{TOKEN}\r\n".encode("utf-8-sig"), f"{TOKEN}\r\n".encode("utf-16")]
)
def test_a_token_file_is_read_as_editors_save_it(guarded, tmp_path, saved):
    (tmp_path / "token").write_bytes(saved)
    with Control(guarded.address, token_file=tmp_path / "token") as control:
        assert control.leased("run") == set()


@pytest.mark.parametrize("token", ["", " ", "s3cr3t\ntwo lines", "s3cr3té"])
def test_an_unusable_token_is_refused_unseen_and_never_means_no_token(token):
    with pytest.raises(ConfigError, match="one line") as caught:
        Server(token=token)
    assert "s3cr3t" not in str(caught.value)


def test_metrics_need_the_token_too(guarded):
    opener, url = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        f"http://{guarded.metrics_address}/metrics",
    )
    with pytest.raises(urllib.error.HTTPError, match="401"):
        opener.open(url)
    with opener.open(urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})) as reply:
        assert b"refit_unauthenticated_calls_total" in reply.read()


@pytest.mark.parametrize("setting", ["address", "metrics_address"])
@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_listening_beyond_loopback_with_no_token_is_refused(setting, host, tmp_path):
    with pytest.raises(ConfigError, match="allow_anonymous=true"):
        Server(**{setting: f"{host}:0"}, state=tmp_path / "state")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("allowance", [{"token": TOKEN}, {"allow_anonymous": True}])
def test_a_token_or_the_override_lifts_that_refusal(allowance, tmp_path):
    # The unusable state file stops the start after the check and before any port is opened.
    with pytest.raises(ConfigError, match="state: cannot"):
        Server("0.0.0.0:0", state=tmp_path, **allowance)


@pytest.mark.parametrize(
    "address", ["8001", 8001, "localhost", ":8001", "host:99999", "::1:8001", "u:s3cr3t@host:1", ""]
)
def test_a_bad_address_is_refused_with_an_example(address):
    with pytest.raises(ConfigError, match="HOST:PORT") as caught:
        Control(address)
    assert "s3cr3t" not in str(caught.value)


def test_a_port_in_use_is_named(guarded):
    with pytest.raises(ConfigError, match=f"Cannot listen on {guarded.address}"):
        Server(guarded.address)


def certificate(folder, name):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, paths = serialization.Encoding.PEM, (folder / f"{name}.pem", folder / f"{name}.key")
    paths[0].write_bytes(signed.public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return paths


def test_tls_serves_only_clients_that_trust_its_certificate(tmp_path):
    (cert, key), (other, _) = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    with Server(cert_file=cert, key_file=key, token=TOKEN) as server:
        with Control(server.address, token=TOKEN, ca_file=cert) as control:
            control.announce("run", entry(1))
            assert control.status("run").newest == "v1"
        for settings in ({}, {"tls": True}, {"ca_file": other}):
            with Control(server.address, token=TOKEN, **settings) as control, pytest.raises(StoreError, match="TLS"):
                control.status("run")


def test_with_tls_the_metrics_are_scraped_through_it_too(tmp_path):
    cert, key = certificate(tmp_path, "ours")
    with Server(cert_file=cert, key_file=key, token=TOKEN, metrics_address="127.0.0.1:0") as server:
        trusting = ssl.create_default_context(cafile=cert)
        with closing(HTTPSConnection(server.metrics_address, context=trusting, timeout=30)) as connection:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {TOKEN}"})
            assert b"refit_watchers" in connection.getresponse().read()


def test_wrong_certificate_files_are_named(tmp_path):
    (cert, key), (_, other_key) = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    for settings, complaint in (
        ({"cert_file": cert}, "both"),
        ({"cert_file": key, "key_file": cert}, "no PEM certificate"),
        ({"cert_file": cert, "key_file": other_key}, "not the unencrypted PEM key"),
        ({"cert_file": cert, "key_file": tmp_path / "absent"}, "cannot read"),
    ):
        with pytest.raises(ConfigError, match=complaint):
            Server(**settings)
