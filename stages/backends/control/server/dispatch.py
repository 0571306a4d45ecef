"""Connects gRPC methods to their handlers, and the database to the watchers.

A handler is a plain function of the database and a request, named after its method. All run on one thread, so the
event loop never waits for the disk.
"""

import asyncio
import logging
import re
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from refit.protos import control_pb2 as pb
from refit.stages.backends.control.server import handlers, metrics, modelexpress
from refit.stages.backends.control.server.database import TICK_S, Code, Database, Refusal, require
from refit.stages.backends.control.settings import CONTROL, MODELEXPRESS, Service

log = logging.getLogger("refit.control")
_T = TypeVar("_T")

# What no client would say again after a loss of power. Heartbeats restore the rest, and the log outranks announcements.
_DURABLE = {
    handlers.put_object,
    modelexpress.create_weight_version,
    modelexpress.update_weight_version_state,
    modelexpress.delete_weight_version,
    modelexpress.create_weight_version_shard,
}


class _Feed:
    """One run's newest version. Watchers share it and have no queues, so a stalled one costs the others nothing."""

    def __init__(self) -> None:
        self.newest: pb.Newest | None = None
        self.changed = asyncio.Event()
        self.watchers = 0

    def set(self, newest: pb.Newest) -> None:
        if newest != self.newest:
            changed, self.changed, self.newest = self.changed, asyncio.Event(), newest
            changed.set()


class Dispatch:
    def __init__(self, db: Database, loop: asyncio.AbstractEventLoop, forget_after_s: float) -> None:
        self.metrics = metrics.ServerMetrics(lambda: self._submit(metrics.gauges).result())
        self._db, self._loop, self._forget_after_s = db, loop, forget_after_s
        self._thread = ThreadPoolExecutor(1, "refit-database")
        self._feeds: dict[str, _Feed] = {}

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [self._serve(CONTROL, handlers), self._serve(MODELEXPRESS, modelexpress)]

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            with suppress(Refusal):  # logged, and tried again
                await self._run(self._tidy)

    def close(self) -> None:
        self._thread.shutdown()

    def _serve(self, service: Service, module: ModuleType) -> grpc.GenericRpcHandler:
        methods = {method.name: self._handler(method, module) for method in service.descriptor.methods}
        return grpc.method_handlers_generic_handler(service.name, methods)

    def _handler(self, method: MethodDescriptor, module: ModuleType) -> grpc.RpcMethodHandler:
        codec = (GetMessageClass(method.input_type).FromString, GetMessageClass(method.output_type).SerializeToString)
        if method.name == "Watch":
            return grpc.unary_stream_rpc_method_handler(self._watch, *codec)
        name = re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower()
        function = getattr(module, name)

        async def unary(request: Any, _: object) -> Any:
            return await self._run(lambda db: function(db, request), function in _DURABLE)

        async def stream(request: Any, context: object) -> AsyncIterator[Any]:
            for reply in await unary(request, context):
                yield reply

        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, *codec)
        return grpc.unary_unary_rpc_method_handler(unary, *codec)

    async def _watch(self, request: pb.Run, context: Any) -> None:
        require(request, "run")
        feed = self._feeds.setdefault(request.run, _Feed())
        feed.watchers += 1
        try:
            with self.metrics.watchers.track_inprogress():
                if feed.newest is None:
                    await self._run(lambda db: db.changed_runs.add(request.run))
                while True:
                    changed = feed.changed
                    await context.write(feed.newest)
                    await changed.wait()
        finally:
            feed.watchers -= 1
            if not feed.watchers:
                del self._feeds[request.run]

    async def _run(self, work: Callable[[Database], _T], durable: bool = False) -> _T:
        try:
            return await asyncio.wrap_future(self._submit(work, durable))
        except sqlite3.Error as error:
            log.error("The control plane cannot use its state file: %s", error)
            raise Refusal(Code.UNAVAILABLE, f"the server cannot use its state file: {error}") from None

    def _submit(self, work: Callable[[Database], _T], durable: bool = False) -> Future[_T]:
        def transact() -> _T:
            with self._db.transaction(durable):
                result = work(self._db)
            # From this thread, so that watchers hear in the order of commits, even if the caller has gone.
            for run in self._db.changed_runs:
                self._loop.call_soon_threadsafe(
                    self._tell, run, pb.Newest(version=handlers.newest_version(self._db, run))
                )
            return result

        return self._thread.submit(transact)

    def _tell(self, run: str, newest: pb.Newest) -> None:
        if run in self._feeds:
            self._feeds[run].set(newest)

    def _tidy(self, db: Database) -> None:
        handlers.tidy_sources(db)
        handlers.tidy_versions(db)
        handlers.tidy_workers(db, self._forget_after_s)
        modelexpress.tidy(db)
