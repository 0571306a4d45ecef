"""The generator's side: choose a version, stage it while serving, install it in a pause."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, Self, TypeVar

from refit.pipeline.errors import ConflictError, DeadlineError, MissingError, RefitError
from refit.pipeline.graph.graph import Scope
from refit.pipeline.graph.runner import Session
from refit.pipeline.history import keys
from refit.pipeline.history.format import DIGESTS, Entry, Version, no_weights
from refit.pipeline.history.history import Heads, NameSearch
from refit.pipeline.patching import PatchBuilder, Prepared
from refit.pipeline.runtime.prometheus import Exporter
from refit.pipeline.runtime.report import CheckReport, InstallReport, Metrics
from refit.pipeline.runtime.threads import Turns
from refit.pipeline.stage import GeneratorState
from refit.pipeline.subscribing.audit import Auditor
from refit.pipeline.subscribing.follower import Follower
from refit.pipeline.subscribing.transaction import LiveWeights, PendingInstall, Transaction, Update

log = logging.getLogger("refit")
T = TypeVar("T")


class Subscriber:
    """Made by `refit.subscriber`. `stage` and `install` may be called from different threads; they take turns.

    `_stage` and `_install` are the whole of one step.
    """

    def __init__(self, target: Any, session: Session, exporter: Exporter | None = None) -> None:
        self._session, self._context, self._group = session, session.context, session.context.group
        self._installer = session.installer
        self._history = session.transferer.history(session.history)
        self._builder = PatchBuilder(session, self._history)
        self._live = LiveWeights(self._installer.engine(target), session, self._history)
        self._auditor = Auditor(self._live, session)
        self._turns, self._installs = Turns(self._context.timeout_s), Turns(self._context.timeout_s)
        self._follower: Follower | None = None
        self._exporter = exporter or Exporter()
        self._wanted: Entry | None = None  # on the leader, the last version that it chose, for the metric of lag
        self._acknowledge()

    @property
    def version(self) -> str | None:
        """What the weights are proven to be.

        None at first, while they are being written, once they are found to have drifted, and out of service.
        """
        entry = self._live.entry
        return entry.version if entry else None

    def sync(self, version: str | None = None) -> InstallReport | None:
        """Stage and install the newest version, or the one named. None if there was nothing to do."""

        def step() -> InstallReport | None:
            update = self.stage(version)
            return update.install() if update else None

        self._session.check_open()
        return self._turns.take(step)

    def stage(self, version: str | None = None) -> Update | None:
        """Fetch and check a version while the engine serves. A named one is waited for, until the deadline.

        None if nothing is new. Naming the version already held checks the weights, and repairs any that have drifted.
        """
        return self._in_turn(lambda: self._pick_and_stage(self._name(version)))

    def check(self, version: str | None = None) -> CheckReport:
        """Compare the weights with the newest version's digests, or the named one's, and write nothing.

        The weights may have been loaded by any means. A named version is waited for, until the deadline.
        """
        return self._in_turn(lambda: self._check(self._name(version)))

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait until the newest version is not the one held. False if `timeout_s` passes first."""
        self._session.check_open()
        seconds = self._context.deadline_s(timeout_s)

        def news() -> bool:
            return any(heads.current and not self._live.serves(heads.current) for heads in self._polling(seconds))

        if self._group.size == 1:  # one rank has no order of calls to keep
            return news()
        return self._turns.take(lambda: self._group.leader("stage", news, 1 + seconds / self._context.timeout_s))

    def follow(self, max_lag: int | None = None) -> Follower:
        """Stage new versions in the background, for the host to install when it chooses."""
        self._session.check_open()
        if self._follower and not self._follower.closed:
            raise ConflictError("This subscriber is already following. Close that follower first.")
        self._follower = Follower(self._session, self._live, self._turns, self.stage, max_lag)
        return self._follower

    def close(self) -> None:
        if not self._session.closed:
            with ExitStack() as stack:
                stack.callback(self._exporter.close)
                stack.callback(self._session.close)
                stack.callback(self._live.close)
                if self._follower:
                    self._follower.close()
                with suppress(DeadlineError):  # an install that is under way ends first, and no other begins
                    self._installs.take(self._session.refuse_calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # One step.

    def _stage(self, entry: Entry) -> Update | None:
        """While the engine serves: see what the weights are, fetch what they lack, and prove the patch."""
        start, metrics, live = time.perf_counter(), Metrics(), self._live
        with self._session.announcer.lease(entry) if self._group.rank == 0 else nullcontext():
            target, memory = live.fit(lambda: self._read_weights(entry, metrics), self._installer.partial)
            known = None if self._installer.check_base or entry == live.entry else live.proven.tiles
            tile_digests, digests = self._builder.measure(memory, metrics, known)
            engine_drift, must_install = live.ask_engine(entry)
            drifted = live.notice_drift(memory, digests, engine_drift)
            if live.serves(entry) and not must_install:
                return None
            prepared = self._builder.prepare(memory, tile_digests, digests, target, live.proven.held, metrics)
        with ExitStack() as failing:
            failing.callback(prepared.patch.close)
            if self._session.branches[Scope.STAGE]:  # one that raises, on any rank, refuses the update
                self._group.each("stage", lambda: self._session.run_branches(Scope.STAGE, prepared.outputs, metrics))
            failing.pop_all()
        pending = PendingInstall(
            prepared, tile_digests, digests, drifted, live.proven.serial, time.perf_counter() - start
        )
        return Update(pending, lambda pending: self._in_turn(lambda: self._install(pending)))

    def _install(self, pending: PendingInstall) -> InstallReport:
        """Pause, write and resume; then tell the control plane, the metrics, the log and the branches."""

        def transact() -> InstallReport:
            self._session.check_open()
            return Transaction(pending, self._live, self._session).run()

        report = self._installs.take(transact)
        self._acknowledge(report.pause_seconds)
        self._tell(report, pending.prepared)
        return report

    def _tell(self, report: InstallReport, prepared: Prepared) -> None:
        self._session.trace(report)
        self._exporter.report(report)
        self._export_lag()
        if self._group.rank == 0:
            sizes = f"{report.changed_bytes:,} bytes changed, {report.wire_bytes:,} fetched"
            pause_ms = 1000 * report.pause_seconds
            log.info("Installed %s: %s in %.3f s, paused for %.1f ms", report.version, sizes, report.seconds, pause_ms)
        if self._session.branches[Scope.INSTALL]:
            outputs = prepared.outputs | {"install.report": report}
            try:
                self._session.run_branches(Scope.INSTALL, outputs, prepared.request.metrics)
            except Exception:  # the caller must still learn that the weights have changed
                log.exception("%s is installed, but a branch that runs after the install failed.", report.version)

    def _check(self, name: str | None) -> CheckReport:
        entry, served = self._on_leader(lambda: self._find(name)), self._live.entry
        if entry is None:
            raise MissingError(f"check: nothing is published in {self._history.uri}. Check the uri.")
        report = self._auditor.check(lambda: self._read(entry, Metrics()))
        if self._live.entry != served:  # the check found drift
            self._acknowledge()
        return report

    def _read(self, entry: Entry, metrics: Metrics) -> Version:
        with metrics.timing("index"):
            return self._history.version(entry)

    def _read_weights(self, entry: Entry, metrics: Metrics) -> Version:
        version = self._read(entry, metrics)
        if version.manifest.encoding == DIGESTS:
            raise no_weights(entry.version, self._history.uri)
        return version

    # Choosing a version. The leader looks, and tells the other ranks.

    def _name(self, version: str | None) -> str | None:
        return None if version is None else keys.version_name(version, self._context.store.uri)

    def _on_leader(self, look: Callable[[], T]) -> T:
        found, briefing = self._group.leader("stage", lambda: (look(), self._history.briefing()), patience=2)
        if self._group.rank:
            self._history.accept(briefing)
        return found

    def _pick_and_stage(self, name: str | None) -> Update | None:
        entry, deadline = self._on_leader(lambda: self._pick(name)), time.monotonic() + self._context.timeout_s
        while entry:
            floor = self._history.log.floor
            try:
                return self._stage(entry)
            except MissingError:  # clean-up, or a newer version, may have taken away what was being read
                entry, moved = self._on_leader(partial(self._pick_again, name, entry, floor, deadline))
                if not moved:
                    raise
        return None

    def _pick(self, name: str | None) -> Entry | None:
        """The entry to stage, or None if there is nothing new."""
        entry = self._wanted = self._find(name)
        self._export_lag()
        return None if name is None and self._live.serves(entry) else entry

    def _pick_again(self, name: str | None, tried: Entry, floor: int, deadline: float) -> tuple[Entry | None, bool]:
        entry = self._pick(name)
        return entry, (entry != tried or self._history.log.floor != floor) and time.monotonic() < deadline

    def _find(self, name: str | None) -> Entry | None:
        """The newest entry, or the one at which a rollback holds followers; or the one named, once it is there.

        The held entry keeps its name even if that is published again, because servers and fleets pass it on by name.
        """
        if name is None:
            return self._history.heads().current
        search, newest = NameSearch(self._history, name, self._context.timeout_s), None
        for newest, held in self._polling(self._context.timeout_s):
            if held and held.version == name:
                return held
            if found := search.look(newest):
                return found
            if oldest := self._history.outlived_by(name):
                raise MissingError(f"{name} is no longer in {self._history.uri}: the oldest kept is {oldest.version}.")
        raise DeadlineError(
            f"{name!r} was not published to {self._history.uri} within {self._context.timeout_s:g} s (timeout_s); "
            + (f"the newest version there is {newest.version}." if newest else "nothing is there. Check the uri.")
        )

    def _polling(self, seconds: float) -> Iterator[Heads]:
        """The newest entry and any rollback: now, and again whenever there may be another."""
        deadline, look = time.monotonic() + seconds, self._history.heads
        while True:
            yield (heads := look())
            newest, look = heads.newest, self._history.poll_heads
            if (left := deadline - time.monotonic()) <= 0 or self._session.closed:
                return
            self._session.announcer.wait(newest.number if newest else -1, min(left, 1))

    # Around every call.

    def _in_turn(self, work: Callable[[], T]) -> T:
        """Run `work` while no other thread uses this subscriber, and tell the control plane if it fails."""

        def acknowledging() -> T:
            try:
                return work()
            except RefitError as error:
                self._exporter.failed("install")
                self._history.log.forget()  # what was damaged may be repaired by the next call
                self._acknowledge(error=str(error))
                raise
            except (KeyboardInterrupt, MemoryError):
                self._acknowledge()  # the weights may no longer be what was last said
                raise

        self._session.check_open()
        return self._turns.take(acknowledging)

    def _export_lag(self) -> None:
        held = self._live.proven.held
        if self._wanted:
            self._exporter.lag(abs(self._wanted.number - (held.entry.number if held else 0)))

    def _acknowledge(self, pause_seconds: float | None = None, error: str | None = None) -> None:
        if self._group.rank == 0:
            entry = self._live.entry
            number, fingerprint = (entry.number, entry.fingerprint) if entry else (None, None)
            self._session.announcer.acknowledge(
                GeneratorState(self._context.name, self.version, number, pause_seconds, error, fingerprint=fingerprint)
            )
