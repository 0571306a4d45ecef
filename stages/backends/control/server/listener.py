"""What our gRPC servers share: where they listen, their token and TLS, and the checks on every incoming call."""

import asyncio
import hmac
import ssl
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, Generic, TypeVar
from wsgiref.types import StartResponse, WSGIEnvironment

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from prometheus_client import CollectorRegistry, Counter, Histogram, make_wsgi_app

from refit.pipeline.addresses import Address
from refit.pipeline.errors import ConfigError
from refit.stages.backends.control.connection import (
    MODELEXPRESS,
    Code,
    File,
    Service,
    authorization,
    read_certificate,
    read_file,
)

T = TypeVar("T")

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # else a second server on the port would silently take half of the calls
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_time_ms", 60_000),  # ends the watches of hosts that have vanished
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.server.max_pending_requests", 20_000),  # a whole fleet calls at once after a restart
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
]
_HANDLERS = {  # by whether the requests are a stream, and whether the replies are
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
_HEALTH = Service(health.SERVICE_NAME, health_pb2.DESCRIPTOR.services_by_name["Health"])
_REFLECTION = Service(reflection.SERVICE_NAME, reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"])

# A method takes a request and its context. It returns its reply, or yields a stream of them, or writes them itself.
Method = Callable[[Any, Any], Any]
Services = Mapping[Service, Callable[[MethodDescriptor], Method]]  # each with what finds its methods


class Refusal(Exception):
    """Rolls the call's transaction back, and becomes its status."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code, self.details = code, details


def expect(condition: object, details: str, code: grpc.StatusCode = Code.INVALID_ARGUMENT) -> None:
    if not condition:
        raise Refusal(code, details)


class Latest(Generic[T]):
    """A value that calls wait on. They share it and have no queues, so a stalled one costs the others nothing."""

    def __init__(self, value: T) -> None:
        self.value, self.changed = value, asyncio.Event()

    def set(self, value: T) -> None:
        if value != self.value:
            changed, self.changed, self.value = self.changed, asyncio.Event(), value
            changed.set()


def _authorized(expected: str | None, given: str | bytes) -> bool:
    offered = given if isinstance(given, bytes) else given.encode(errors="replace")
    return expected is None or hmac.compare_digest(offered, expected.encode())


class Guard(grpc.GenericRpcHandler):
    """Checks the token before a message is read, parses it, turns a `Refusal` into a status, and counts the call."""

    def __init__(self, services: Services, authorization: str | None, registry: CollectorRegistry) -> None:
        self._authorization = authorization
        self._calls = Counter("refit_calls", "Finished calls.", ["method", "code"], registry=registry)
        self._seconds = Histogram("refit_call_seconds", "Time to answer a unary call.", ["method"], registry=registry)
        self._denied = Counter("refit_unauthenticated_calls", "Calls without the right token.", registry=registry)
        self._handlers: dict[str, grpc.RpcMethodHandler] = {}
        for service, find in services.items():
            for method in service.descriptor.methods:
                path = f"/{service.name}/{method.name}"
                self._handlers[path] = self._guard(path, method, find(method))

    def service(self, details: Any) -> grpc.RpcMethodHandler | None:
        if _authorized(self._authorization, dict(details.invocation_metadata or ()).get("authorization", "")):
            return self._handlers.get(details.method)
        return grpc.stream_stream_rpc_method_handler(self._deny)

    async def _deny(self, _: object, context: Any) -> None:
        self._denied.inc()
        await context.abort(Code.UNAUTHENTICATED, "The bearer token is missing or wrong.")

    def _guard(self, path: str, method: MethodDescriptor, answer: Method) -> grpc.RpcMethodHandler:
        def parse(data: Any) -> Any:
            expect(data is not None, "The call has no message.")  # gRPC has refused it for its size, or none was sent
            try:
                return GetMessageClass(method.input_type).FromString(data)
            except DecodeError:
                raise Refusal(Code.INVALID_ARGUMENT, f"The message is not a valid request of {path}.") from None

        async def handle(data: Any, context: Any) -> Any:
            started, outcome, reply = perf_counter(), "ENDED", None  # by the client, or by a standard service's abort
            try:
                request = (parse(each) async for each in data) if method.client_streaming else parse(data)
                if isinstance(result := answer(request, context), AsyncIterator):
                    async for each in result:
                        await context.write(each)
                elif (reply := await result) is not None:
                    self._seconds.labels(path).observe(perf_counter() - started)
                outcome = Code.OK.name
                return reply
            except Refusal as refusal:
                outcome = refusal.code.name
                await context.abort(refusal.code, refusal.details[:2000])
            finally:
                self._calls.labels(path, outcome).inc()

        kind = _HANDLERS[method.client_streaming, method.server_streaming]
        return kind(handle, None, GetMessageClass(method.output_type).SerializeToString)


class Listener:
    """The constructor only checks the settings. `key` names the address, and `risk` is what a stranger could do."""

    tls: ssl.SSLContext | None = None  # for the page of metrics, whose requests carry the token too
    _credentials: grpc.ServerCredentials | None = None

    def __init__(
        self,
        address: str,
        key: str,
        risk: str,
        token: str | None = None,
        token_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
        allow_anonymous: bool = False,
    ) -> None:
        self._address, self._risk, self._allow_anonymous = Address.parse(address, key), risk, allow_anonymous
        self._authorization = authorization(token, token_file)
        self.check_exposure(self._address)
        if cert_file is not None or key_file is not None:
            self._use_tls(cert_file, key_file)
        self.registry = CollectorRegistry()  # of metrics

    def check_exposure(self, address: Address) -> None:
        if not address.is_loopback and self._authorization is None and self._allow_anonymous is not True:
            raise ConfigError(
                f"Refusing to listen on {address} with no token: anyone who can reach it could {self._risk}. "
                "Set control.token_file or control.token, or say allow_anonymous=true."
            )

    def start(self, services: Services, max_message_bytes: int) -> str:
        """Serve until `close`. Gives the address, with the port that was chosen if it was 0."""

        async def start() -> str:
            options = [*_OPTIONS, ("grpc.max_receive_message_length", max_message_bytes)]
            guard = Guard(await _with_standard(services), self._authorization, self.registry)
            self._grpc = server = grpc.aio.server(handlers=[guard], options=options)
            where, credentials = str(self._address), self._credentials
            try:
                port = server.add_secure_port(where, credentials) if credentials else server.add_insecure_port(where)
            except RuntimeError:
                raise ConfigError(
                    f"Cannot listen on {where}: the port is in use, or the host is not one of this machine's addresses."
                ) from None
            await server.start()
            return str(Address(self._address.host, port))

        return _on_loop(start())

    def metrics_page(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """A WSGI application, whose requests need the token too."""
        if _authorized(self._authorization, environ.get("HTTP_AUTHORIZATION", "")):
            return make_wsgi_app(self.registry)(environ, start_response)
        start_response("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
        return [b""]

    def close(self) -> None:
        _on_loop(self._grpc.stop(grace=None))  # watches never end, and clients repeat whatever else was cut short

    def _use_tls(self, cert_file: File | None, key_file: File | None) -> None:
        if cert_file is None or key_file is None:
            raise ConfigError("TLS needs both cert_file and key_file.")
        certificate, key = read_certificate(cert_file, "cert_file"), read_file(key_file, "key_file")
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.tls.load_cert_chain(Path(cert_file).expanduser(), Path(key_file).expanduser(), password="")
        except ssl.SSLError:
            raise ConfigError(f"key_file: {key_file} is not the unencrypted PEM key of {cert_file}.") from None
        self._credentials = grpc.ssl_server_credentials([(key, certificate)])


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """A thread for each watcher would not scale, hence asyncio; and gRPC wants one event loop in a process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="refit-server", daemon=True).start()
    return loop


def _on_loop(work: Coroutine[Any, Any, Any]) -> Any:
    return asyncio.run_coroutine_threadsafe(work, event_loop()).result(timeout=60)


async def _with_standard(services: Services) -> Services:
    """`services`, with gRPC's own for health checks and reflection."""
    healthy, pool = health.aio.HealthServicer(), descriptor_pool.DescriptorPool()
    for service in services:
        await healthy.set(service.name, health_pb2.HealthCheckResponse.SERVING)
    # Reflection gets a pool of our own, in which ModelExpress's service can have its real name.
    ours, theirs = MODELEXPRESS.descriptor.file.package, MODELEXPRESS.name.rpartition(".")[0]
    for service in (every := (*services, _HEALTH, _REFLECTION)):
        file = descriptor_pb2.FileDescriptorProto.FromString(service.descriptor.file.serialized_pb)
        text = text_format.MessageToString(file).replace(ours, theirs)
        pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    reflect = reflection.aio.ReflectionServicer([service.name for service in every], pool).ServerReflectionInfo
    return {**services, _HEALTH: lambda method: getattr(healthy, method.name), _REFLECTION: lambda _: reflect}
