"""The control plane's server: it connects gRPC methods to their handlers, and the database to watchers and metrics.

All handlers run on one thread, so the event loop never waits for the disk.
"""

import asyncio
import logging
import re
import sqlite3
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass
from prometheus_client import Gauge
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from refit.pipeline.addresses import Address
from refit.pipeline.errors import whole_number
from refit.pipeline.runtime.prometheus import PageServer
from refit.protos import control_pb2 as pb
from refit.stages.backends.control.connection import CONTROL, MODELEXPRESS, Code, File, period
from refit.stages.backends.control.server import handlers, modelexpress
from refit.stages.backends.control.server.database import TICK_S, Database
from refit.stages.backends.control.server.listener import Latest, Listener, Method, Refusal, event_loop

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


class Server(ExitStack, Collector):
    """Serves from construction until `close`. With no `state` file, its state lasts as long as it does.

    `protection` is passed on to `Listener`.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:0",
        *,
        state: File | None = None,
        metrics_address: str | None = None,
        max_message_bytes: int = 64 << 20,
        forget_after_s: float = 600.0,
        **protection: Any,
    ) -> None:
        super().__init__()
        listener = Listener(address, "control.address", "change what generators load", **protection)
        scrape = None if metrics_address is None else Address.parse(metrics_address, "metrics_address")
        if scrape:
            listener.check_exposure(scrape)
        max_message_bytes = whole_number("max_message_bytes", max_message_bytes, 1024, 512 << 20)
        self._forget_after_s = period(forget_after_s, "forget_after_s")
        self._loop = event_loop()
        self._newest = WeakValueDictionary[str, Latest[pb.Newest | None]]()  # by run, while a watcher holds it
        self._watchers = Gauge("refit_watchers", "Open watch streams.", registry=listener.registry)
        listener.registry.register(self)
        services = {CONTROL: partial(self._method, handlers), MODELEXPRESS: partial(self._method, modelexpress)}
        with ExitStack() as stack:
            self._db = stack.enter_context(closing(Database(state)))
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "refit-database"))
            self.address = listener.start(services, max_message_bytes)
            stack.callback(listener.close)
            stack.callback(asyncio.run_coroutine_threadsafe(self._keep_tidy(), self._loop).cancel)
            self.metrics_address = None
            if scrape:
                page = PageServer("metrics_address", scrape, listener.metrics_page, listener.tls)
                self.metrics_address = stack.enter_context(closing(page)).address
            self.push(stack.pop_all())

    def collect(self) -> list[GaugeMetricFamily]:
        """Prometheus calls this at each scrape."""
        return self._submit(_gauges).result()

    def _method(self, module: ModuleType, method: MethodDescriptor) -> Method:
        if method.name == "Watch":
            return self._watch
        handler = getattr(module, re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower())

        async def unary(request: Any, _: object) -> Any:
            handlers.require(request, *module.NAMES)
            reply = await self._run(lambda db: handler(db, request), handler in _DURABLE)
            return GetMessageClass(method.output_type)(**reply or {}) if isinstance(reply, dict | None) else reply

        async def stream(request: Any, context: Any) -> None:
            for reply in await unary(request, context):
                await context.write(reply)

        return stream if method.server_streaming else unary

    async def _watch(self, request: pb.Run, context: Any) -> None:
        handlers.require(request, "run")
        newest = self._newest.setdefault(request.run, Latest(None))
        with self._watchers.track_inprogress():
            if newest.value is None:
                await self._run(lambda db: db.changed_runs.add(request.run))
            while True:
                changed = newest.changed
                await context.write(newest.value)
                await changed.wait()

    async def _keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            with suppress(Refusal):  # logged, and tried again
                await self._run(partial(handlers.tidy, forget_after_s=self._forget_after_s))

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
                if watched := self._newest.get(run):
                    newest = pb.Newest(version=handlers.newest_version(self._db, run))
                    self._loop.call_soon_threadsafe(watched.set, newest)
            return result

        return self._thread.submit(transact)


def _gauges(db: Database) -> list[GaugeMetricFamily]:
    newest = GaugeMetricFamily("refit_newest_number", "Log number of the newest version.", labels=["run"])
    leases = GaugeMetricFamily("refit_leases", "Live read leases.", labels=["run"])
    states = GaugeMetricFamily("refit_generators", "Generators by state.", labels=["run", "state"])
    each = ["run", "generator"]
    lag = GaugeMetricFamily("refit_generator_lag_versions", "Versions behind the newest.", labels=each)
    pause = GaugeMetricFamily("refit_generator_pause_seconds", "Pause of the last install.", labels=each)
    failing = GaugeMetricFamily("refit_generator_failing", "1 if the last attempt to install failed.", labels=each)
    for [run] in db.all("SELECT run FROM workers UNION SELECT run FROM versions"):
        status = handlers.get_status(db, pb.Run(run=run))
        if status.HasField("newest"):
            newest.add_metric([run], status.newest.number)
        leases.add_metric([run], db.one("SELECT count(*) FROM leases WHERE run = ? AND expires > ?", run, db.now)[0])
        tally = Counter[int](generator.state for generator in status.generators)
        for name, state in pb.WorkerState.items()[1:]:
            states.add_metric([run, name.removeprefix("WORKER_STATE_").lower()], tally[state])
        for generator in status.generators:
            labels, standing = [run, generator.name], generator.standing
            if generator.state == pb.WORKER_STATE_CLOSED:
                continue
            failing.add_metric(labels, bool(standing.error))
            if standing.HasField("number"):
                lag.add_metric(labels, max(0, status.newest.number - standing.number))
            if standing.HasField("pause_seconds"):
                pause.add_metric(labels, standing.pause_seconds)
    return [newest, leases, states, lag, pause, failing]
