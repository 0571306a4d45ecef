"""The generator's side: choose a version, stage it while serving, install it in a pause."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from refit.pipeline.contracts.announcer import GeneratorState
from refit.pipeline.errors import ConflictError, DeadlineError, MissingError, RefitError
from refit.pipeline.graph.session import Session
from refit.pipeline.history import keys
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.manifest import Version
from refit.pipeline.patching.builder import PatchBuilder
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.subscribing.transaction import LiveWeights, PendingInstall

if TYPE_CHECKING:
    from refit.pipeline.subscribing.follower import Follower


class Update:
    """A version that has been fetched and checked. It can be installed once, on the weights that it was staged for."""

    def __init__(self, subscriber: "Subscriber", staged: PendingInstall) -> None:
        self._subscriber, self._staged = subscriber, [staged]
        self.version: str = staged.target.entry.version
        self._number = staged.target.entry.number

    def install(self) -> InstallReport:
        """Pause the engine, write, prove and resume. If that fails, the old weights are put back."""
        if not self._staged:
            raise ConflictError(
                f"install: this update to {self.version} was already installed or discarded. Stage again."
            )
        return self._subscriber._install(self._staged.pop())

    def discard(self) -> None:
        """Free what it holds. Dropping the update does the same."""
        while self._staged:
            self._staged.pop().prepared.patch.close()

    def __del__(self) -> None:
        self.discard()


class Subscriber:
    """Made by `refit.subscriber`. `stage` and `install` may be called from different threads; they take turns."""

    def __init__(self, target: Any, session: Session) -> None:
        self._session, self._context = session, session.context
        self._history = session.stages["transfer"].history(session.history)
        self._stager = PatchBuilder(session, self._history)
        self._live = LiveWeights(session.stages["install"].engine(target), session, self._history)
        self._turn, self._installing = threading.RLock(), threading.RLock()
        self._follower: Follower | None = None
        self._acknowledge()

    @property
    def version(self) -> str | None:
        """What the weights are proven to be: None at first, once they are found to have drifted, and out of service."""
        return self._live.entry.version if self._live.entry else None

    def sync(self, version: str | None = None) -> InstallReport | None:
        """Stage and install the newest version, or the one named. None if there was nothing to do."""
        with self._taking_turn():
            update = self.stage(version)
            return update.install() if update else None

    def stage(self, version: str | None = None) -> Update | None:
        """Fetch and check a version while the engine serves. A named one is waited for, until the deadline.

        None if nothing is new. Naming the version already held checks the weights, and repairs any that have drifted.
        """
        with self._taking_turn(), self._acknowledging():
            name = None if version is None else keys.version_name(version, self._context.store.uri)
            entry, deadline = self._agree(lambda: self._pick(name)), time.monotonic() + self._context.timeout_s
            while entry:
                floor = self._history.log.floor
                try:
                    return self._stage(entry)
                except MissingError:  # clean-up, or a newer version, may have taken away what was being read
                    entry, moved = self._agree(partial(self._pick_again, name, entry, floor, deadline))
                    if not moved:
                        raise
            return None

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait until the newest version is not the one held. False if `timeout_s` passes first."""
        self._session.check_open()
        seconds = self._context.deadline_s(timeout_s)

        def news() -> bool:
            return any(newest and newest != self._live.entry for newest in self._polling(seconds))

        if self._context.group.size == 1:  # one rank has no order of calls to keep
            return news()
        with self._taking_turn():
            return self._agree(news, seconds)

    def follow(self, max_lag: int | None = None) -> "Follower":
        """Stage new versions in the background, for the host to install when it chooses."""
        from refit.pipeline.subscribing.follower import Follower

        self._session.check_open()
        if self._follower and not self._follower.closed:
            raise ConflictError("This subscriber is already following. Close that follower first.")
        self._follower = Follower(self, max_lag)
        return self._follower

    def close(self) -> None:
        if not self._session.closed:
            with ExitStack() as stack:
                stack.callback(self._session.close)
                stack.callback(self._live.close)
                if self._follower:
                    self._follower.close()
                if self._installing.acquire(timeout=self._context.timeout_s):  # one that is under way must end whole
                    self._session.closed = True
                    self._installing.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _agree(self, decide: Any, waits_s: float | None = None) -> Any:
        """The leader's answer, on every rank."""
        patience = 1 + (1 if waits_s is None else waits_s / self._context.timeout_s)
        return self._context.group.agree("stage", lambda: None, lambda _: decide(), patience)

    def _polling(self, seconds: float) -> Iterator[Entry | None]:
        """The newest entry: now, and again whenever there may be another."""
        deadline = time.monotonic() + seconds
        while True:
            yield (newest := self._history.newest())
            if (left := deadline - time.monotonic()) <= 0 or self._session.closed:
                return
            self._session.announcer.wait(newest.number if newest else -1, min(left, 1))

    def _pick(self, name: str | None) -> Entry | None:
        if name is None:
            newest = self._history.newest()
            return None if newest == self._live.entry else newest
        searched, newest = -1, None
        for newest in self._polling(self._context.timeout_s):
            if found := self._history.find(name, newest, searched):
                return found
            searched = newest.number if newest else -1
            if oldest := self._history.outlived_by(name):
                raise MissingError(f"{name} is no longer in {self._history.uri}: the oldest kept is {oldest.version}.")
        raise DeadlineError(
            f"{name!r} was not published to {self._history.uri} within {self._context.timeout_s:g} s (timeout_s); "
            + (f"the newest version there is {newest.version}." if newest else "nothing is there. Check the uri.")
        )

    def _pick_again(self, name: str | None, tried: Entry, floor: int, deadline: float) -> tuple[Entry | None, bool]:
        entry = self._pick(name)
        return entry, (entry != tried or self._history.log.floor != floor) and time.monotonic() < deadline

    def _stage(self, entry: Entry) -> Update | None:
        start, metrics, live = time.perf_counter(), Metrics(), self._live
        with ExitStack() as stack:
            if self._context.group.rank == 0:
                stack.enter_context(self._session.announcer.lease(entry))
            target, site = live.fit(lambda: self._read(entry, metrics))
            check = getattr(self._session.stages["install"], "check_base", True)
            tiles, digests = self._stager.measure(site, metrics, None if check or entry == live.entry else live.tiles)
            drifted = live.notice(digests)
            if entry == live.entry:
                return None
            prepared = self._stager.prepare(site, tiles, digests, target, live.held, metrics)
        seconds = time.perf_counter() - start
        return Update(
            self, PendingInstall(target, site, prepared, tiles, digests, drifted, live.writes, metrics, seconds)
        )

    def _read(self, entry: Entry, metrics: Metrics) -> Version:
        with metrics.timing("index"):
            if self._context.group.rank:
                self._history.log.refresh_floor()
            return self._history.version(entry)

    def _install(self, staged: PendingInstall) -> InstallReport:
        try:
            with self._taking_turn(), self._installing, self._acknowledging():
                self._session.check_open()
                report = self._live.install(staged)
                self._acknowledge(report.pause_seconds)
                self._session.trace(report)
                return report
        finally:
            staged.prepared.patch.close()

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        self._session.check_open()
        if not self._turn.acquire(timeout=self._context.timeout_s):
            raise DeadlineError(
                f"Another thread has been using this subscriber for over {self._context.timeout_s:g} s."
            )
        try:
            yield
        finally:
            self._turn.release()

    @contextmanager
    def _acknowledging(self) -> Iterator[None]:
        try:
            yield
        except RefitError as error:
            self._history.log.forget()  # what was damaged may be repaired by the next call
            self._acknowledge(error=str(error))
            raise

    def _acknowledge(self, pause_seconds: float | None = None, error: str | None = None) -> None:
        if self._context.group.rank == 0:
            entry = self._live.entry
            number, fingerprint = (entry.number, entry.fingerprint) if entry else (None, None)
            self._session.announcer.acknowledge(
                GeneratorState(self._context.name, self.version, number, pause_seconds, error, fingerprint=fingerprint)
            )
