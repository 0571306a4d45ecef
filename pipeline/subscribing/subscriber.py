"""The generator's side: choose a version, stage it while serving, install it in a pause."""

import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import compress, islice, takewhile
from math import prod
from typing import Any, TypeVar

import numpy as np

from refit.pipeline.errors import ConflictError, DeadlineError, IntegrityError, MissingError, RefitError, log
from refit.pipeline.graph.graph import Scope
from refit.pipeline.graph.runner import Session
from refit.pipeline.history import keys
from refit.pipeline.history.format import DIGESTS, Entry, Version, no_weights
from refit.pipeline.history.history import Heads, History
from refit.pipeline.patching import PatchBuilder
from refit.pipeline.runtime.prometheus import Exporter
from refit.pipeline.runtime.report import CheckReport, InstallReport, Metrics
from refit.pipeline.runtime.threads import Turns
from refit.pipeline.stage import GeneratorState
from refit.pipeline.subscribing.follower import Follower
from refit.pipeline.subscribing.transaction import LiveWeights, Transaction, Update

T = TypeVar("T")

_LOOK_BACK = 32  # earlier versions in which a tensor that differs is looked for; each costs one manifest


class _RolledBack(ConflictError):
    """A rollback came after the update was staged."""


class Subscriber(AbstractContextManager["Subscriber"]):
    """Made by `refit.subscriber`. `stage` and `install` may be called from different threads; they take turns.

    One step is `_stage`, which picks a version and calls `_prepare`, and then `_install`.
    """

    def __init__(self, target: Any, session: Session) -> None:
        self._session, self._context, self._group = session, session.context, session.context.group
        self._installer, self._exporter = session.installer, session.exporter
        self._history = session.transferer.history(session.history)
        self._builder = PatchBuilder(session, self._history)
        self._live = LiveWeights(self._installer.engine(target), session, self._history)
        self._checked = self._live  # what `check` reads, unless the engine names another for that
        self._turns = Turns(self._context.timeout_s)  # one call at a time
        self._installs = Turns(self._context.timeout_s)  # `close` waits for an install, but not for a stage
        self._follower: Follower | None = None
        self._wanted: Entry | None = None  # on the leader, the last version that it chose, for the metric of lag
        self._acknowledge()

    @property
    def version(self) -> str | None:
        """What the weights are verified to be.

        None at first, while they are being written, once they have drifted or may be lost, and out of service.
        """
        entry = self._live.entry
        return entry.version if entry else None

    @property
    def entry(self) -> Entry | None:
        """The log's entry for `version`, which tells it from other versions of the same name."""
        return self._live.entry

    def sync(self, version: str | None = None) -> InstallReport | None:
        """Stage and install the newest version, or the one named. None if there was nothing to do."""
        return self._in_turn(self._sync, version)

    def stage(self, version: str | None = None) -> Update | None:
        """Fetch and check a version while the engine serves. A named one is waited for, until the deadline.

        None if nothing is new. Naming the version already held checks the weights, and repairs any that have drifted.
        """
        return self._in_turn(self._stage, version)

    def check(self, version: str | None = None) -> CheckReport:
        """Compare the weights with the digests of the version that `sync(version)` would install, and write nothing.

        The weights may have been loaded by any means. A named version is waited for, until the deadline.
        """
        return self._in_turn(self._check, version)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait until the newest version is not the one held. False if `timeout_s` passes first."""
        self._session.check_open()
        seconds = self._context.deadline_s(timeout_s)

        def news() -> bool:
            return any(heads.current and not self._live.serves(heads.current) for heads in self._watch(seconds))

        if self._group.size == 1:  # one rank has no order of calls to keep
            return news()
        return self._turns.take(self._group.leader, "stage", news, 1 + seconds / self._context.timeout_s)

    def mark_weights_lost(self) -> None:
        """Say, on every rank, that the engine gives up the memory of its weights, as in sleep.

        No version is claimed until the next `sync` or `stage` has read them. Their loss then gives no warning.
        """
        self._in_turn(self._live.mark_lost)
        self._acknowledge()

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
                stack.callback(self._session.close)
                stack.callback(self._live.close)
                if self._follower:
                    self._follower.close()
                with suppress(DeadlineError):  # an install that is under way ends first, and no other begins
                    self._installs.take(self._session.refuse_calls)

    def __exit__(self, *error: object) -> None:
        self.close()

    # One step. Each of these runs in the caller's turn.

    def _sync(self, version: str | None) -> InstallReport | None:
        while update := self._stage(version):
            with suppress(_RolledBack):  # the next try stages the held version
                return update.install()
        return None

    def _stage(self, version: str | None) -> Update | None:
        with self._reporting_failure():
            name = None if version is None else keys.version_name(version, self._context.store.uri)
            entry = self._on_leader(self._pick, name)
            if entry is None and self._group.agree("stage", self._live.notice_move, any):
                self._live.mark_lost()
                entry = self._on_leader(self._pick, name)
            deadline = time.monotonic() + self._context.timeout_s
            while entry:
                floor = self._history.log.floor
                try:
                    return self._prepare(entry, follows=name is None)
                except MissingError:  # clean-up, or a newer version, may have taken away what was being read
                    entry, moved = self._on_leader(self._pick_again, name, entry, floor, deadline)
                    if not moved:
                        raise
            return None

    def _prepare(self, entry: Entry, follows: bool) -> Update | None:
        """While the engine serves: see what the weights are, fetch what they lack, and verify the patch."""
        start, metrics, live = time.perf_counter(), Metrics(), self._live

        def read_target() -> Version:
            with metrics.timing("index"):
                version = self._history.version(entry)
            if version.manifest.encoding == DIGESTS:
                raise no_weights(entry.version, self._history.uri)
            return version

        with self._session.announcer.lease(entry) if self._group.rank == 0 else nullcontext():
            try:
                target, memory = live.fit(read_target, self._installer.partial)
            except RefitError:
                live.notice_move()  # weights that cannot be read now must not go on claiming their version
                raise
            claimed = live.entry
            examined = live.examine(memory, entry, metrics, reread=self._installer.check_base or entry == claimed)
            if examined is None:
                if claimed is None:  # weights that were marked as lost are intact
                    self._acknowledge()
                return None
            request = self._builder.request(memory, target, live.verified.last, metrics)
            prepared = self._builder.prepare(request, examined.tile_digests, examined.digests)
        with ExitStack() as failing:
            failing.callback(prepared.patch.close)
            if self._session.branches[Scope.STAGE]:  # one that raises, on any rank, refuses the update
                self._group.each("stage", partial(self._session.run_branches, Scope.STAGE, prepared.outputs, metrics))
            failing.pop_all()
        transaction = Transaction(prepared, examined, time.perf_counter() - start, live, self._session)
        return Update(entry, prepared.patch, partial(self._in_turn, self._install, transaction, follows))

    def _install(self, transaction: Transaction, follows: bool) -> InstallReport:
        """Pause, write and resume; then tell the control plane, the metrics, the log and the branches.

        `follows` is whether the version was picked as the newest, and so must give way to a rollback.
        """
        staged = transaction.prepared.request.target.entry
        if follows and (held := self._on_leader(self._history.held_elsewhere, staged)):
            raise _RolledBack(
                f"install: a rollback now holds generators at {held.version}, so {staged.version} was not installed. "
                "Stage again."
            )
        with self._reporting_failure():
            report = self._installs.take(transaction.run)
            self._acknowledge(report.pause_seconds)
        self._session.trace(report)
        if self._exporter:
            self._exporter.report(report)
            self._export_lag(self._exporter)
        if self._group.rank == 0:
            sizes = f"{report.changed_bytes:,} bytes changed, {report.wire_bytes:,} fetched"
            pause_ms = 1000 * report.pause_seconds
            log.info("Installed %s: %s in %.3f s, paused for %.1f ms", report.version, sizes, report.seconds, pause_ms)
        if self._session.branches[Scope.INSTALL]:
            prepared = transaction.prepared
            outputs = prepared.outputs | {"install.report": report}
            try:
                self._session.run_branches(Scope.INSTALL, outputs, prepared.request.metrics)
            except Exception:  # the caller must still learn that the weights have changed
                log.exception("%s is installed, but a branch that runs after the install failed.", report.version)
        return report

    def _check(self, version: str | None) -> CheckReport:
        with self._reporting_failure():
            name = None if version is None else keys.version_name(version, self._context.store.uri)
            served = self._live.entry
            entry = self._on_leader(lambda: self._history.heads().current if name is None else self._await_name(name))
            if entry is None:
                raise MissingError(f"check: nothing is published in {self._history.uri}. Check the uri.")
            report = self._compare(entry)
            if self._live.entry != served:  # the check found drift
                self._acknowledge()
            return report

    def _compare(self, entry: Entry) -> CheckReport:
        """Compare the live weights with a version's digests, whoever put them there."""
        reader = self._group.each("check", self._live.engine.engine_to_check)
        if reader is self._live.engine:
            self._checked = self._live
        elif reader is not self._checked.engine:
            self._checked = LiveWeights(reader, self._session, self._history, incomplete=True)
        version, memory = self._checked.fit(partial(self._history.version, entry), partial=True)
        _, digests = self._builder.measure(memory, Metrics())
        self._checked.notice_drift(memory, digests)
        schema, checked = memory.schema, ~memory.ignored
        differing = checked & (digests != version.digests)

        def extra_bytes() -> dict[str, int]:
            """The full sizes of the tensors that this rank holds and the version lacks."""
            extra = set() if self._installer.partial else set(memory.extra)
            shards = [shard for shard in reader.shards(schema) if shard.name in extra] if extra else []
            return {shard.name: prod(shard.shape or shard.tensor.shape) * shard.tensor.itemsize for shard in shards}

        def report(ranks: list[dict[str, int]]) -> CheckReport:
            model_bytes = schema.total_bytes + sum(ChainMap(*ranks).values())
            read_most = 2 * int(schema.nbytes[checked].sum()) > model_bytes
            return CheckReport(
                version=entry.version,
                matches=read_most and not differing.any(),
                differing=memory.names(differing),
                stale=_earlier_matches(self._history, version, digests, differing),
                unchecked=(*compress(schema.names, memory.ignored), *memory.extra),
                checked=int(checked.sum()),
            )

        return self._group.agree("check", extra_bytes, report)

    # Choosing a version. The leader looks, and tells the other ranks.

    def _on_leader(self, look: Callable[..., T], *arguments: Any) -> T:
        if self._group.size == 1:
            return look(*arguments)
        return self._history.agree(self._group, "stage", lambda: None, lambda _: look(*arguments), patience=2)

    def _pick(self, name: str | None) -> Entry | None:
        """The entry to stage, or None if there is nothing new."""
        if name is None:
            newest, held = self._history.heads()
            if held and held != self._wanted:
                log.warning("A rollback holds this generator at %s, until it is released.", held.version)
        entry = self._wanted = (held or newest) if name is None else self._await_name(name)
        if self._exporter:
            self._export_lag(self._exporter)
        return None if name is None and self._live.serves(entry) else entry

    def _pick_again(self, name: str | None, tried: Entry, floor: int, deadline: float) -> tuple[Entry | None, bool]:
        """Also gives whether the history has moved since `tried` was picked, so that another try may succeed."""
        entry = self._pick(name)
        return entry, (entry != tried or self._history.log.floor != floor) and time.monotonic() < deadline

    def _await_name(self, name: str) -> Entry:
        """The entry of that name, once it is there."""
        newest, searched = None, -1  # each entry is searched once, unless the history begins again
        for newest, held in self._watch(self._context.timeout_s):
            if held and name == held.unique_name:  # even if the log has lost it
                return held
            top = newest.number if newest else -1
            if found := self._history.find(name, newest, above=searched if searched <= top else -1):
                return found
            searched = top
            if oldest := self._history.outlived_by(name):
                raise MissingError(f"{name} is no longer in {self._history.uri}: the oldest kept is {oldest.version}.")
        raise DeadlineError(
            f"{name!r} was not published to {self._history.uri} within {self._context.timeout_s:g} s (timeout_s); "
            + (f"the newest version there is {newest.version}." if newest else "nothing is there. Check the uri.")
            + f" {self._history.superseded_note(name)}".rstrip()
        )

    def _watch(self, seconds: float) -> Iterator[Heads]:
        return takewhile(lambda _: not self._session.closed, self._history.watch(self._session.announcer.wait, seconds))

    # Around every call.

    def _in_turn(self, work: Callable[..., T], *arguments: Any) -> T:
        self._session.check_open()  # before the wait for a turn, which a forked child could never get
        return self._turns.take(work, *arguments)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except RefitError as error:
            if self._exporter:
                self._exporter.failed("install")
            self._history.log.forget()  # what was damaged may be repaired by the next call
            self._acknowledge(error=str(error))
            raise
        except (KeyboardInterrupt, MemoryError):
            self._acknowledge()  # the weights may no longer be what was last said
            raise

    def _export_lag(self, exporter: Exporter) -> None:
        last = self._live.verified.last
        if self._wanted:
            exporter.lag(abs(self._wanted.number - (last.entry.number if last else 0)))

    def _acknowledge(self, pause_seconds: float | None = None, error: str | None = None) -> None:
        if self._group.rank == 0:
            entry = self._live.entry
            version, number, fingerprint = (entry.version, entry.number, entry.fingerprint) if entry else (None,) * 3
            self._session.announcer.acknowledge(
                GeneratorState(self._context.name, version, number, pause_seconds, error, fingerprint=fingerprint)
            )


def _earlier_matches(history: History, version: Version, digests: np.ndarray, differing: np.ndarray) -> dict[str, str]:
    """For each differing tensor that has one, the latest earlier version whose bits it holds."""
    schema, left, found = version.layout.schema, differing.copy(), dict[str, str]()
    if not left.any() or version.entry.foreign:
        return found
    for entry in islice(history.entries(version.entry), 1, 1 + _LOOK_BACK):
        try:
            earlier = history.version(entry)
        except (MissingError, IntegrityError):
            continue
        if earlier.layout.schema.names == schema.names:
            same = left & (digests == earlier.digests)
            found |= dict.fromkeys(compress(schema.names, same), entry.version)
            left &= ~same
        if not left.any():
            break
    return found
