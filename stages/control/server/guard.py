"""What every call passes on its way in, those of the health and reflection services too."""

import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from refit.stages.control.server.metrics import ServerMetrics
from refit.stages.control.server.refusal import Code, Refusal


def authorized(expected: str | None, given: str | bytes) -> bool:
    offered = given if isinstance(given, bytes) else given.encode(errors="replace")
    return expected is None or hmac.compare_digest(offered, expected.encode())


class Guard(grpc.aio.ServerInterceptor):
    """Checks the token before a message is read, parses it, turns a `Refusal` into a status, and counts the call."""

    def __init__(self, authorization: str | None, metrics: ServerMetrics) -> None:
        self._authorization, self._metrics = authorization, metrics
        self._guarded: dict[str, grpc.RpcMethodHandler] = {}

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if not authorized(self._authorization, dict(details.invocation_metadata or ()).get("authorization", "")):
            return grpc.stream_stream_rpc_method_handler(self._deny)
        if details.method not in self._guarded:
            if (handler := await continuation(details)) is None:
                return None
            self._guarded[details.method] = self._guard(details.method, handler)
        return self._guarded[details.method]

    async def _deny(self, _: object, context: Any) -> None:
        self._metrics.unauthenticated.inc()
        await context.abort(Code.UNAUTHENTICATED, "The bearer token is missing or wrong.")

    def _guard(self, method: str, handler: Any) -> grpc.RpcMethodHandler:
        def parse(data: bytes | None) -> Any:
            if data is None:  # gRPC has refused it for its size, or none was sent
                raise Refusal(Code.INVALID_ARGUMENT, "The call has no message.")
            try:
                return handler.request_deserializer(data)
            except DecodeError:
                raise Refusal(Code.INVALID_ARGUMENT, f"The message is not a valid request of {method}.") from None

        async def unary(data: bytes, context: Any) -> Any:
            started = perf_counter()
            async with self._answering(method, context):
                reply = await handler.unary_unary(parse(data), context)
                self._metrics.seconds.labels(method).observe(perf_counter() - started)
                return reply

        async def streaming(data: Any, context: Any) -> None:
            async with self._answering(method, context):
                if handler.request_streaming:
                    replies = handler.stream_stream((parse(each) async for each in data), context)
                else:
                    replies = handler.unary_stream(parse(data), context)
                if isinstance(replies, AsyncIterator):
                    async for reply in replies:
                        await context.write(reply)
                else:
                    await replies  # it writes for itself

        if not handler.response_streaming:
            return grpc.unary_unary_rpc_method_handler(unary, None, handler.response_serializer)
        kind = (
            grpc.stream_stream_rpc_method_handler if handler.request_streaming else grpc.unary_stream_rpc_method_handler
        )
        return kind(streaming, None, handler.response_serializer)

    @asynccontextmanager
    async def _answering(self, method: str, context: Any) -> AsyncIterator[None]:
        outcome = "ENDED"  # by the client, or by a standard service's own abort
        try:
            yield
            outcome = Code.OK.name
        except Refusal as refusal:
            outcome = refusal.code.name
            await context.abort(refusal.code, refusal.details[:2000])
        finally:
            self._metrics.calls.labels(method, outcome).inc()
