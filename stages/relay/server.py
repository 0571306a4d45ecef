"""The relay's gRPC service. Its state lives on the event loop; reads of the store run on threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, Self

import grpc
import numpy as np

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, RefitError
from refit.pipeline.history import keys
from refit.pipeline.history.manifest import MAX_DOCUMENT_BYTES
from refit.pipeline.runtime.checks import seconds
from refit.pipeline.store import check_key
from refit.protos import relay_pb2 as pb
from refit.stages.control.server.listener import Listener, event_loop
from refit.stages.control.server.metrics import ServerMetrics
from refit.stages.control.server.refusal import Code, Refusal, expect
from refit.stages.relay.client import HOLD_S, MOST_LISTED, PIECE_BYTES, RELAY
from refit.stages.relay.store import ReadThroughStore, never_changes
from refit.stages.relay.watcher import Watcher

_Kind = pb.RelayRequest
_LONGEST = {_Kind.KIND_WHOLE: 1 << 62, _Kind.KIND_RANGE: PIECE_BYTES, _Kind.KIND_LIST: MOST_LISTED}
_THREADS = 64
_GATHER_S = 0.005  # equal questions about the log that arrive within this time share one request to the store
_Question = tuple[int, str, int, int]  # kind, key, offset, length


class Relay:
    """Serves the history in `store` from construction until `close`. `protection` is passed on to `Listener`."""

    def __init__(
        self,
        store: ReadThroughStore,
        address: str = "127.0.0.1:0",
        interval_s: float = 0.1,
        timeout_s: float = 300.0,
        **protection: Any,
    ) -> None:
        if not store.can_commit:
            raise ConfigError(f"A relay needs a store that holds its own log, and {store.uri} does not.")
        interval_s = seconds("interval_s", interval_s)
        listener = Listener(address, "relay.address", "read the weights", **protection)
        self._store, self._loop = store, event_loop()
        self._reads: dict[_Question, asyncio.Task[pb.RelayReply]] = {}  # that a new request may still join
        self._stamp, self._changed = "", asyncio.Event()
        # Apart, so that a look at the log does not queue behind downloads.
        self._downloads, self._looks = (ThreadPoolExecutor(_THREADS, "refit-relay") for _ in range(2))
        methods = {
            "Read": (self._read, pb.RelayRequest.FromString),
            "News": (self._news, pb.NewsRequest.FromString),
        }
        handlers = {
            name: grpc.unary_unary_rpc_method_handler(method, parse, lambda reply: reply.SerializeToString())
            for name, (method, parse) in methods.items()
        }
        with ExitStack() as stack:
            for pool in (self._downloads, self._looks):
                stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            self._watcher = Watcher(
                store, interval_s, timeout_s, lambda stamp: self._on_loop(lambda: self._set_stamp(stamp))
            )
            stack.callback(self._watcher.close)
            handler = grpc.method_handlers_generic_handler(RELAY.name, handlers)
            self.address = listener.start([handler], [RELAY], ServerMetrics(tuple), 1 << 16)
            stack.callback(listener.close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_loop(self, call: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(call)

    def _set_stamp(self, stamp: str) -> None:
        if stamp != self._stamp:
            changed, self._changed, self._stamp = self._changed, asyncio.Event(), stamp
            changed.set()

    async def _news(self, request: pb.NewsRequest, _: object) -> pb.Stamp:
        self._check_uri(request.uri)
        if request.known == self._stamp and request.wait_s > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), min(request.wait_s, HOLD_S))
        expect(self._watcher.is_current, "it cannot read the store's log", Code.UNAVAILABLE)
        return pb.Stamp(value=self._stamp)

    async def _read(self, request: pb.RelayRequest, _: object) -> pb.RelayReply:
        self._check_uri(request.uri)
        _check(request)
        question = (request.kind, request.key, request.offset, request.length)
        if question not in self._reads:
            self._reads[question] = asyncio.create_task(self._answer(question))
            self._reads[question].add_done_callback(lambda task: task.cancelled() or task.exception())  # if all leave
        task = self._reads[question]
        # A download goes on when its reader has been told "pending". A look at the log is of no use by then.
        await asyncio.wait([task], timeout=HOLD_S if never_changes(request.key) else None)
        return task.result() if task.done() else pb.RelayReply(pending=True)

    async def _answer(self, question: _Question) -> pb.RelayReply:
        if never_changes(question[1]):
            try:
                return await self._loop.run_in_executor(self._downloads, self._ask_store, *question)
            finally:
                del self._reads[question]
        await asyncio.sleep(_GATHER_S)
        del self._reads[question]  # so that nobody is told what was true before they asked
        return await self._loop.run_in_executor(self._looks, self._ask_store, *question)

    def _ask_store(self, kind: int, key: str, offset: int, length: int) -> pb.RelayReply:
        try:
            if kind == _Kind.KIND_WHOLE:
                return pb.RelayReply(data=self._store.get(key, min(length, MAX_DOCUMENT_BYTES)))
            if kind == _Kind.KIND_RANGE:
                self._store.read_into(key, offset, out := np.empty(length, np.uint8))
                return pb.RelayReply(data=out.tobytes())
            found = list(islice(self._store.list(key), length + 1))
            expect(len(found) <= length, f"{key} has over {length:,} objects", Code.OUT_OF_RANGE)
            return pb.RelayReply(objects=[pb.RelayReply.Listed(**vars(item)) for item in found])
        except MissingError as error:
            raise Refusal(Code.NOT_FOUND, str(error)) from None
        except IntegrityError as error:
            raise Refusal(Code.OUT_OF_RANGE, str(error)) from None
        except RefitError as error:
            raise Refusal(Code.UNAVAILABLE, str(error)) from None

    def _check_uri(self, uri: str) -> None:
        expect(uri == self._store.uri, f"it serves {self._store.uri}, not {uri[:500]!r}.", Code.FAILED_PRECONDITION)


def _check(request: pb.RelayRequest) -> None:
    key = request.key
    try:
        check_key(key.removesuffix("/") if request.kind == _Kind.KIND_LIST else key)
    except IntegrityError as error:
        raise Refusal(Code.INVALID_ARGUMENT, str(error)) from None
    expect(key.startswith(keys.ROOT) or never_changes(key), f"{key!r} is not an object of this history.")
    expect(request.kind in _LONGEST, "The request has no kind.")
    expect(request.length <= _LONGEST[request.kind] and request.offset < 1 << 62, "The request asks for too much.")
