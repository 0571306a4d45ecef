"""An engine's live weights, and the transaction that changes them: pause, write, verify, refresh, resume, or undo.

An exception can arrive at any line, the undo included. So each step first records the worst that it may leave behind
(out of service, then no proven version), and takes that back only once the opposite is known.
"""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from refit.pipeline.errors import ConflictError, InstallError, InstallMemoryError, RefitError
from refit.pipeline.geometry.placement import Holding, Placement
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import Entry, Version
from refit.pipeline.history.history import History
from refit.pipeline.memory.memory import Memory, RankMemory, fitting, misfit, uncovered, weights_of
from refit.pipeline.patching import Prepared, add_up, prove
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.stage import Change, Engine

log = logging.getLogger("refit")


@dataclass(frozen=True, eq=False)
class Proven:
    """What is known of the weights. It is replaced in one assignment, so an interrupt cannot leave it half changed."""

    entry: Entry | None = None  # the version that they are
    held: Version | None = None  # the version that they last were, even if they have drifted since
    tiles: np.ndarray | None = None  # the digests of this rank's tiles, while they are known
    serial: int = 0  # rises whenever they may have changed, which makes earlier updates stale
    in_service: bool = True  # false from just before a pause until the engine is known to have resumed


class _Survey(NamedTuple):
    """What one rank tells the leader about its shards."""

    holding: Holding
    problems: list[str]
    extra: list[str]  # tensors that it holds and the version does not have
    names: set[str]  # all that it holds, if there are problems, so that each tensor is complained of once


class LiveWeights:
    """Every rank calls each method, and they keep the same state.

    With `incomplete`, a tensor that the ranks do not hold in full is ignored, and is no error.
    """

    def __init__(self, engine: Engine, session: Session, history: History, incomplete: bool = False) -> None:
        self.engine, self.history, self._session, self._incomplete = engine, history, session, incomplete
        self._group = session.context.group
        self._found: tuple[Sequence[Shard], RankMemory] | None = None  # as the engine gave them, and as checked
        self.proven = Proven()

    @property
    def entry(self) -> Entry | None:
        return self.proven.entry

    def serves(self, entry: Entry | None) -> bool:
        """Whether there is nothing to do to serve `entry`."""
        proven = self.proven
        return proven.in_service and proven.entry == entry

    def record(self, **changes: Any) -> None:
        self.proven = replace(self.proven, **changes)

    def fit(self, read: Callable[[], Version], partial: bool = False) -> tuple[Version, RankMemory]:
        """Read a version, and make sure that the engine's memory, as it now lies, can take it.

        With `partial`, the engine may hold more tensors than the version has.
        """
        version: Version
        schema: Schema
        shards: Sequence[Shard]
        known = self._found[1] if self._found else None

        def look() -> bool:
            nonlocal version, schema, shards
            version = read()
            schema = known.schema if known and known.schema == version.layout.schema else version.layout.schema
            shards = self.engine.shards(schema)
            return known is None or schema is not known.schema or self.moved(known, shards)

        if self._group.agree("stage", look, any) or known is None or (known.extra and not partial):
            known = self._survey(version, schema, shards, partial)
            if (held := self.proven.held) and held.layout.schema.differences(schema):
                self.record(entry=None, held=None)
            self.record(tiles=None)
            self._found = shards, known
        self._group.each("stage", lambda: self._refuse(version, known.split_ties(version.digests)))
        return version, known

    def moved(self, memory: RankMemory, shards: Sequence[Shard]) -> bool:
        """Whether `shards`, just given by the engine, are no longer where `memory` has them."""
        found = self._found
        return found is None or found[0] is not shards or found[1] is not memory or memory.memory.moved()

    def _refuse(self, version: Version, problems: Sequence[str], extra: Sequence[str] = ()) -> None:
        if problems or extra:
            raise misfit(version.entry.version, self.history.uri, problems, extra)

    def _survey(self, version: Version, schema: Schema, shards: Sequence[Shard], partial: bool) -> RankMemory:
        """Check that the ranks together hold every tensor of `schema`."""
        memory: Memory

        def local() -> _Survey:
            nonlocal memory
            kept, problems, extra = fitting(shards, schema)
            memory = self._session.stages["install"].memory(schema, kept)
            memory.device_bytes = self._session.context.device_bytes
            names = {shard.name for shard in shards} if problems else set()
            return _Survey(Holding.of(memory.tiles, len(schema)), problems, extra, names)

        def decide(ranks: list[_Survey]) -> tuple[Placement, np.ndarray, list[str]]:
            placement, named = Placement.of([rank.holding for rank in ranks]), set().union(*(r.names for r in ranks))
            ignored, missing = uncovered(placement, schema, lambda name: name in named or self.engine.ignores(name))
            if self._incomplete:
                ignored[list(placement.faults(schema))], missing = True, []
            problems = list(dict.fromkeys(problem for rank in ranks for problem in rank.problems))
            extra = list(dict.fromkeys(name for rank in ranks for name in rank.extra))
            self._refuse(version, problems + missing, () if partial else extra)
            return placement, ignored, extra

        placement, ignored, extra = self._group.agree("stage", local, decide)
        return RankMemory(memory, weights_of(memory.tiles, placement, self._group.rank), ignored, extra)

    def ask_engine(self, entry: Entry) -> tuple[list[str], bool]:
        """What has drifted outside the shards on any rank, and whether any rank does not serve `entry`.

        After an interrupt the ranks may not agree on that.
        """

        def answer() -> tuple[list[str], bool]:
            return list(self.engine.drifted_outside_shards()), not self.serves(entry)

        answers = self._group.agree("stage", answer, list)
        return [name for names, _ in answers for name in names], any(again for _, again in answers)

    def notice_drift(self, memory: RankMemory, digests: np.ndarray, others: Sequence[str] = ()) -> tuple[str, ...]:
        """Name the tensors that have drifted, by `digests` or among `others`, and stop claiming a version."""
        proven = self.proven
        measured = memory.names(digests != proven.held.digests) if proven.held else ()
        drifted = tuple(dict.fromkeys([*measured, *others]))
        if drifted and proven.entry:
            self.record(entry=None, tiles=None, serial=proven.serial + 1)
            log.warning("The weights have drifted from %s in %s.", proven.entry.version, listed(map(repr, drifted)))
        return drifted

    def close(self) -> None:
        self._found = None
        self.engine.close()


@dataclass(frozen=True, eq=False)
class PendingInstall:
    """A checked patch, and the state of the weights that it was made for."""

    prepared: Prepared
    tiles: np.ndarray  # the digests of this rank's tiles before the install
    digests: np.ndarray  # the digests of the tensors before the install, over all ranks
    drifted: tuple[str, ...]
    serial: int  # `Proven.serial` when it was staged
    seconds: float  # spent staging


class Update:
    """A version that has been fetched and checked. It can be installed once, on the weights that it was staged for."""

    def __init__(self, pending: PendingInstall, install: Callable[[PendingInstall], InstallReport]) -> None:
        self.entry = pending.prepared.request.target.entry
        self.version: str = self.entry.version
        self._pending: PendingInstall | None = pending
        self._install = install
        # Not `__del__`, which would also run after every install, and Python drops a Ctrl-C that lands in one.
        self._close = weakref.finalize(self, pending.prepared.patch.close)
        self._close.atexit = False

    def install(self) -> InstallReport:
        """Pause the engine, write, prove and resume. If that fails, the old weights are put back."""
        pending, self._pending = self._pending, None
        if pending is None:
            raise ConflictError(
                f"install: this update to {self.version} was already installed or discarded. Stage again."
            )
        try:
            return self._install(pending)
        finally:
            self._close()

    def discard(self) -> None:
        """Free what it holds. Dropping the update does the same."""
        pending, self._pending = self._pending, None
        if pending:
            self._close()


class Transaction:
    """One attempt to install a pending patch. Every rank runs it, and all come to the same end."""

    def __init__(self, pending: PendingInstall, live: LiveWeights, session: Session) -> None:
        self._pending, self._live, self._engine = pending, live, live.engine
        self._patch, self._request = pending.prepared.patch, pending.prepared.request
        self._target, self._memory = self._request.target, self._request.rank_memory
        self._transfer, self._install = session.transferer, session.installer
        self._group, self._workers = session.context.group, session.context.workers
        self._before = live.proven
        # An engine that is out of service may hold anything, so all its tensors count as changed.
        self._names = self._memory.names((pending.digests != self._target.digests) | (not self._before.in_service))

    def run(self) -> InstallReport:
        start, live, target = time.perf_counter(), self._live, self._target
        self._group.each("install", self._check_base)
        try:
            with self._transfer.rewriting():
                paused = time.perf_counter()
                try:
                    tiles = self._pause_and_write()
                    with self._request.metrics.timing("refresh"):
                        self._group.each("install", lambda: self._refresh(target))
                    live.record(entry=target.entry, held=target, tiles=tiles)
                except BaseException as error:
                    outcome = self._undo()
                    if not isinstance(error, Exception):
                        raise
                    message = f"install: {target.entry.version} failed: {_cause(error)}. {outcome}"
                    raise self._failure(error, message) from error
                self._resume()
                resumed = time.perf_counter()
        finally:
            if live.entry:
                self._transfer.serving(live.entry, self._memory)
        return self._report(time.perf_counter() - start, resumed - paused)

    def _check_base(self) -> None:
        if self._pending.serial != self._before.serial:
            why = "another update was installed, or the weights were found to have drifted, after it was staged"
        elif self._live.moved(self._memory, self._engine.shards(self._memory.schema)):
            why = "the model's tensors were moved or replaced after it was staged"
        else:
            return
        raise ConflictError(f"install: {self._request.version} is refused: {why}. Nothing was written; stage again.")

    def _pause_and_write(self) -> np.ndarray:
        """Gives the new digests of this rank's tiles."""
        memory, patch = self._memory.memory, self._patch
        changes = None if self._install.check_result else patch.changes
        tiles: np.ndarray

        def write() -> np.ndarray | None:
            nonlocal tiles
            self._live.record(in_service=False)
            self._engine.pause()
            self._forget_version()
            memory.settle()
            with self._request.metrics.timing("install", patch.changed_bytes):
                self._install.write_patch(patch, self._request)
                memory.settle()
            tiles = memory.measure(self._workers) if changes is None else self._pending.tiles + changes
            return self._memory.share(tiles) if changes is None else None

        def decide(shares: list[np.ndarray | None]) -> None:
            if measured := [share for share in shares if share is not None]:
                prove(self._memory, self._target, measured, "live memory")

        self._group.agree("install", write, decide)
        return tiles

    def _forget_version(self) -> None:
        self._live.record(entry=None, tiles=None, serial=self._before.serial + 1, in_service=False)

    def _refresh(self, version: Version | None) -> None:
        torch.clear_autocast_cache()  # it has casts of the old weights
        files = (lambda: self._live.history.files(version)) if version else dict
        self._engine.refresh(Change(version.entry.version if version else None, self._names, files))

    def _resume(self) -> None:
        try:
            self._group.each("install", self._engine.resume)
        except BaseException as error:
            self._forget_version()
            if not isinstance(error, Exception):
                raise
            message = (
                f"install: the weights are in place, but the engine did not resume: {_cause(error)}. It is out of "
                "service until a sync succeeds."
            )
            raise self._failure(error, message) from error
        self._live.record(in_service=True)

    def _undo(self) -> str:
        """Put the old bits back and prove them. Says how the engine is left."""
        before = self._before

        def restore() -> np.ndarray:
            self._install.undo_patch(self._patch, self._request)
            return self._memory.share(self._memory.memory.measure(self._workers))

        self._forget_version()
        self._live.record(held=before.held)
        try:
            intact = np.array_equal(self._group.agree("undo", restore, add_up), self._pending.digests)
            if not before.in_service:
                return "The engine is still out of service."
            self._group.each("undo", lambda: self._refresh(before.held if before.entry and intact else None))
            self._group.each("undo", self._engine.resume)
        except Exception as error:
            return f"Going back failed too ({_cause(error)}): the engine is out of service until a sync succeeds."
        if not intact:
            self._live.record(in_service=True)
            return "Our writes were undone, but something else has changed the weights; the next sync repairs them."
        self._live.proven = before
        version = before.entry.version if before.entry else "the weights that it had"
        return f"The engine is wholly at {version}, and serving."

    def _failure(self, cause: Exception, message: str) -> RefitError:
        if isinstance(cause, ConflictError) and self._live.proven.in_service:  # staging again is the cure
            return ConflictError(message)
        return InstallMemoryError(message) if isinstance(cause, MemoryError) else InstallError(message)

    def _report(self, seconds: float, pause_seconds: float) -> InstallReport:
        pending = self._pending
        return InstallReport(
            version=self._request.version,
            total_bytes=self._memory.schema.total_bytes,
            changed_bytes=pending.prepared.changed_bytes,
            wire_bytes=pending.prepared.wire_bytes,
            wire_seconds=self._request.wire_seconds,
            seconds=pending.seconds + seconds,
            pause_seconds=pause_seconds,
            repaired=pending.drifted,
            metadata=self._request.target.entry.metadata,
            _metrics=self._request.metrics,
        )


def _cause(error: Exception) -> str:
    text = str(error).rstrip(".")
    return text if type(error).__module__.startswith("refit.") else f"{type(error).__name__}: {text}"
