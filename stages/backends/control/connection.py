"""One gRPC channel, with deadlines on its calls and our errors in place of gRPC's."""

import threading
from collections.abc import Iterator
from time import monotonic, sleep
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from refit.pipeline.addresses import Address
from refit.pipeline.errors import ConfigError, ConflictError, IntegrityError, MissingError, RefitError, StoreError
from refit.stages.backends.control.settings import CONTROL, File, Service, authorization, read_certificate

CALL_S = 5.0  # the deadline of a call that nothing depends on
PATIENCE_S = 30.0  # a server that is away for longer is not just restarting

_Code = grpc.StatusCode
_ERRORS: dict[grpc.StatusCode, type[RefitError]] = {
    _Code.NOT_FOUND: MissingError,
    _Code.ALREADY_EXISTS: ConflictError,
    _Code.FAILED_PRECONDITION: ConflictError,
    _Code.INVALID_ARGUMENT: ConfigError,
    _Code.OUT_OF_RANGE: IntegrityError,
}
_AWAY = (_Code.UNAVAILABLE, _Code.CANCELLED)  # a server that is stopping cancels its calls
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


class Peer(NamedTuple):
    """What messages call the other end."""

    name: str
    command: str
    key: str  # of its address


_CONTROL_PLANE = Peer("control plane", "refit serve", "control.address")


class Connection:
    """Connects on first use, and again by itself after a failure. `insist` waits `patience_s` for the server."""

    def __init__(
        self,
        address: str,
        token: object = None,
        token_file: File | None = None,
        tls: bool = False,
        ca_file: File | None = None,
        peer: Peer = _CONTROL_PLANE,
        patience_s: float = PATIENCE_S,
    ) -> None:
        self.address, self._peer, self._patience_s = Address.parse(address, peer.key), peer, patience_s
        self.answers = True  # False from a call that hangs until one that succeeds
        self._token = (token, token_file)
        self._metadata()  # checks the token
        roots = None if ca_file is None else read_certificate(ca_file, "control.ca_file")
        self._credentials = grpc.ssl_channel_credentials(roots) if tls or roots else None
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self.closed = False

    def call(
        self, method: str, request: Message, timeout_s: float = CALL_S, service: Service = CONTROL, retry: bool = False
    ) -> Any:
        """The reply, or the list of replies of a stream."""
        deadline = monotonic() + timeout_s
        while True:
            try:
                reply = self._start(service, method, request, max(deadline - monotonic(), 0.05))
                reply = reply if isinstance(reply, Message) else list(reply)
                self.answers = True
                return reply
            except grpc.RpcError as error:
                if not (retry and error.code() in _AWAY and monotonic() < deadline - 0.1):
                    raise self._explain(error, timeout_s) from None
            sleep(0.05)

    def insist(self, method: str, request: Message) -> Any:
        """A call that a refit depends on, and that therefore waits out a restart of the server."""
        return self.call(method, request, self._patience_s, retry=True)

    def stream(self, method: str, request: Message) -> Iterator[Any]:
        """A call with no deadline, which its owner ends with `cancel()`. Reading it raises `grpc.RpcError`."""
        return self._start(CONTROL, method, request, None)

    def _explain(self, error: grpc.RpcError, timeout_s: float) -> RefitError:
        code, details, where = error.code(), error.details(), f"The {self._peer.name} at {self.address}"
        if code in _ERRORS:
            return _ERRORS[code](f"{where}: {details}")
        if code in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED):
            problem = "refused the token" if self._token != (None, None) else "needs a token"
            return ConfigError(f"{where} {problem}. Set control.token_file or control.token to the server's.")
        if code == _Code.RESOURCE_EXHAUSTED:
            return ConfigError(f"{where}: {details}. Start `refit serve` with a larger max_message_bytes.")
        if code == _Code.UNIMPLEMENTED:
            hint = "; a ModelExpress server takes announce=modelexpress" if self._peer is _CONTROL_PLANE else ""
            return ConfigError(f"{where} does not offer this call. Check {self._peer.key}{hint}.")
        if code == _Code.DEADLINE_EXCEEDED:
            return StoreError(f"{where} did not answer within {timeout_s:.3g} s.")
        if code == _Code.UNAVAILABLE:
            return StoreError(
                f"{where} is unavailable ({details}). Check that `{self._peer.command}` runs there, and that both ends "
                "use TLS or neither does."
            )
        return StoreError(f"{where} failed with {code.name}: {details}")

    def close(self) -> None:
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
            raise StoreError(f"The client of the {self._peer.name} at {self.address} is closed.") from None

    def _open(self) -> grpc.Channel:
        target = f"dns:///{self.address}"  # else a host named "unix" would be read as a scheme
        if self._credentials is None:
            return grpc.insecure_channel(target, _OPTIONS)
        return grpc.secure_channel(target, self._credentials, _OPTIONS)
