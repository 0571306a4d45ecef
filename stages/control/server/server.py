"""The server's life: what it listens on, and with which protection."""

import asyncio
import ssl
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from refit.pipeline.errors import ConfigError
from refit.protos import control_pb2, modelexpress_pb2
from refit.stages.control.server.database import Database
from refit.stages.control.server.dispatch import Dispatch
from refit.stages.control.server.guard import Guard, authorized
from refit.stages.control.server.metrics import MetricsEndpoint
from refit.stages.control.services import CONTROL, MODELEXPRESS
from refit.stages.control.settings import Address, File, authorization, period, read_certificate, read_file

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # else a second server on the port would silently take half of the calls
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_time_ms", 60_000),  # ends the watches of hosts that have vanished
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.server.max_pending_requests", 20_000),  # a whole fleet calls at once after a restart
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
]


class Server:
    """Serves from construction until `close`. With no `state` file, its state lasts as long as it does."""

    def __init__(
        self,
        address: str = "127.0.0.1:0",
        *,
        state: File | None = None,
        token: str | None = None,
        token_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
        allow_anonymous: bool = False,
        metrics_address: str | None = None,
        max_message_bytes: int = 64 << 20,
        forget_after_s: float = 600.0,
    ) -> None:
        listen = Address.parse(address)
        scrape = None if metrics_address is None else Address.parse(metrics_address, "metrics_address")
        header = authorization(token, token_file)
        for exposed in (listen, scrape):
            if exposed and not exposed.is_loopback and header is None and allow_anonymous is not True:
                raise ConfigError(
                    f"Refusing to listen on {exposed} with no token: anyone who can reach it could change what "
                    "generators load. Set control.token_file or control.token, or say allow_anonymous=true."
                )
        if not isinstance(max_message_bytes, int) or not 1024 <= max_message_bytes <= 512 << 20:
            raise ConfigError(f"max_message_bytes is {max_message_bytes!r}; expected 1024 to {512 << 20}.")
        credentials, forget_after_s = _credentials(cert_file, key_file), period(forget_after_s, "forget_after_s")
        with ExitStack() as stack:
            database = Database(state)
            stack.callback(database.close)
            dispatch = Dispatch(database, _loop(), forget_after_s)
            stack.callback(dispatch.close)
            self.address = _on_loop(self._start(listen, credentials, header, max_message_bytes, dispatch))
            stack.callback(lambda: _on_loop(self._stop()))
            self.metrics_address = None
            if scrape:
                endpoint = MetricsEndpoint(scrape, dispatch.metrics, partial(authorized, header))
                stack.callback(endpoint.close)
                self.metrics_address = endpoint.address
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _start(
        self,
        listen: Address,
        credentials: grpc.ServerCredentials | None,
        header: str | None,
        limit: int,
        dispatch: Dispatch,
    ) -> str:
        options = [*_OPTIONS, ("grpc.max_receive_message_length", limit)]
        guard = Guard(header, dispatch.metrics)
        self._grpc = server = grpc.aio.server(handlers=dispatch.handlers(), interceptors=[guard], options=options)
        healthy = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
        for name in (CONTROL.name, MODELEXPRESS.name):
            await healthy.set(name, health_pb2.HealthCheckResponse.SERVING)
        names = (CONTROL.name, MODELEXPRESS.name, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server, _wire_descriptors())
        try:
            where = str(listen)
            port = server.add_secure_port(where, credentials) if credentials else server.add_insecure_port(where)
        except RuntimeError:
            raise ConfigError(
                f"Cannot listen on {listen}: the port is in use, or the host is not one of this machine's addresses."
            ) from None
        await server.start()
        self._tidying = asyncio.create_task(dispatch.keep_tidy())
        return str(Address(listen.host, port))

    async def _stop(self) -> None:
        self._tidying.cancel()
        await self._grpc.stop(grace=None)  # watches never end, and clients repeat whatever else was cut short


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """A thread for each watcher would not scale, hence asyncio; and gRPC wants one event loop in a process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="refit-server", daemon=True).start()
    return loop


def _on_loop(work: Coroutine[Any, Any, Any]) -> Any:
    return asyncio.run_coroutine_threadsafe(work, _loop()).result(timeout=60)


def _credentials(cert_file: File | None, key_file: File | None) -> grpc.ServerCredentials | None:
    if cert_file is None and key_file is None:
        return None
    if cert_file is None or key_file is None:
        raise ConfigError("TLS needs both cert_file and key_file.")
    certificate, key = read_certificate(cert_file, "cert_file"), read_file(key_file, "key_file")
    try:
        paths = (Path(cert_file).expanduser(), Path(key_file).expanduser())
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*paths, password="")
    except ssl.SSLError:
        raise ConfigError(f"key_file: {key_file} is not the unencrypted PEM key of {cert_file}.") from None
    return grpc.ssl_server_credentials([(key, certificate)])


def _wire_descriptors() -> descriptor_pool.DescriptorPool:
    """For reflection: a pool of our own, in which ModelExpress's service can have its real name."""
    pool = descriptor_pool.DescriptorPool()
    ours, theirs = modelexpress_pb2.DESCRIPTOR.package, MODELEXPRESS.name.rpartition(".")[0]
    for module in (control_pb2, modelexpress_pb2, health_pb2, reflection_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        file.package = file.package.replace(ours, theirs)
        for field in (field for message in file.message_type for field in message.field if field.type_name):
            field.type_name = field.type_name.replace(ours, theirs)
        for method in (method for service in file.service for method in service.method):
            method.input_type = method.input_type.replace(ours, theirs)
            method.output_type = method.output_type.replace(ours, theirs)
        pool.Add(file)
    return pool
