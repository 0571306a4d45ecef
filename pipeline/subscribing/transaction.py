"""An engine's live weights, and the transaction that changes them: pause, write, verify, refresh, resume, or undo.

An exception can arrive at any line, the undo included. So each step first records the worst that it may leave behind
(out of service, then no verified version), and takes that back only once the opposite is known.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from refit.pipeline.errors import ConflictError, InstallError, InstallMemoryError, RefitError, log
from refit.pipeline.geometry.placement import Holding, Placement
from refit.pipeline.geometry.tensors import Schema, Shard, listed
from refit.pipeline.graph.runner import Session
from refit.pipeline.history.format import Entry, Version
from refit.pipeline.history.history import History
from refit.pipeline.memory.memory import Memory, RankMemory, fitting, misfit, replica_factors_of, uncovered
from refit.pipeline.patching import Prepared, add_up, verify
from refit.pipeline.runtime.report import InstallReport, Metrics
from refit.pipeline.stage import Change, Engine, Patch
from refit.pipeline.subscribing.settings import check_settings


@dataclass(frozen=True, eq=False)
class Verified:
    """What is known of the weights. It is replaced in one assignment, so an interrupt cannot leave it half changed."""

    entry: Entry | None = None  # the version that they are
    last: Version | None = None  # the version that they last were, even if they have drifted since
    tile_digests: np.ndarray | None = None  # of this rank's tiles, while they are known
    serial: int = 0  # rises whenever they may have changed, which makes earlier updates stale
    in_service: bool = True  # false from just before a pause until the engine is known to have resumed
    maybe_lost: bool = False  # their memory was freed or replaced: `entry` is not claimed until they are read


class _RankShards(NamedTuple):
    """What one rank tells the leader about its shards."""

    holding: Holding
    problems: list[str]
    extra: list[str]  # tensors that it holds and the version does not have
    names: set[str]  # all that it holds, if there are problems, so that each tensor is complained of once


@dataclass(frozen=True, eq=False)
class Examined:
    """What the weights were found to be, just before a patch was made for them."""

    tile_digests: np.ndarray  # of this rank's tiles
    digests: np.ndarray  # of the tensors, over all ranks
    drifted: tuple[str, ...]
    serial: int  # `Verified.serial` then


class LiveWeights:
    """Every rank calls each method, and they keep the same state.

    With `incomplete`, a tensor that the ranks do not hold in full is ignored, and is no error.
    """

    def __init__(self, engine: Engine, session: Session, history: History, incomplete: bool = False) -> None:
        self.engine, self.history, self._session, self._incomplete = engine, history, session, incomplete
        self._group = session.context.group
        self._fitted: tuple[Sequence[Shard], RankMemory] | None = None  # as the engine gave them, and as checked
        self.verified = Verified()

    @property
    def entry(self) -> Entry | None:
        verified = self.verified
        return None if verified.maybe_lost else verified.entry

    def serves(self, entry: Entry | None) -> bool:
        """Whether there is nothing to do to serve `entry`."""
        verified = self.verified
        return verified.in_service and not verified.maybe_lost and verified.entry == entry

    def record(self, **changes: Any) -> None:
        self.verified = replace(self.verified, **changes)

    def mark_lost(self) -> None:
        self.record(maybe_lost=True, tile_digests=None, serial=self.verified.serial + 1)

    def notice_move(self) -> bool:
        """On this rank alone: if the engine's tensors now lie in other memory, mark them as lost, and say so."""
        memory = self._fitted[1] if self._fitted and self.entry else None
        if memory is None:
            return False
        moved = True  # also if the engine cannot give its shards, which staging will report
        with suppress(RefitError):
            moved = self.moved(memory, self.engine.shards(memory.schema))
        if moved:
            self.mark_lost()
        return moved

    def fit(self, read: Callable[[], Version], partial: bool = False) -> tuple[Version, RankMemory]:
        """Read a version, and make sure that the engine's memory, as it now lies, can take it.

        With `partial`, the engine may hold more tensors than the version has.
        """
        known = self._fitted[1] if self._fitted else None

        def look() -> tuple[tuple[Version, Schema, Sequence[Shard]], bool]:
            """Tells the other ranks whether this one's shards must be checked again."""
            version, last = read(), self.verified.last
            if last is None or last.manifest.files != version.manifest.files:
                check_settings(self.engine, self.history, last, version)
            schema = known.schema if known and known.schema == version.layout.schema else version.layout.schema
            shards = self.engine.shards(schema)
            changed = known is None or schema is not known.schema or self.moved(known, shards)
            if known and not changed and (problems := known.split_ties(version.digests)):
                self._refuse(version, problems)
            return (version, schema, shards), changed

        (version, schema, shards), changed = self._group.agree_and_keep("stage", look, any)
        if changed or known is None or (known.extra and not partial):
            known = self._check_shards(version, schema, shards, partial)
            if (last := self.verified.last) and last.layout.schema.differences(schema):
                self.record(entry=None, last=None)
            self.record(tile_digests=None)
            self._fitted = shards, known
            self._group.each("stage", lambda: self._refuse(version, known.split_ties(version.digests)))
        return version, known

    def moved(self, known: RankMemory, shards: Sequence[Shard]) -> bool:
        """Whether `shards`, just given by the engine, are no longer where `known` has them."""
        fitted = self._fitted
        return fitted is None or fitted[0] is not shards or fitted[1] is not known or known.memory.moved()

    def _refuse(self, version: Version, problems: Sequence[str], extra: Sequence[str] = ()) -> None:
        if problems or extra:
            raise misfit(version.entry.version, self.history.uri, problems, extra)

    def _check_shards(self, version: Version, schema: Schema, shards: Sequence[Shard], partial: bool) -> RankMemory:
        """Check that the ranks together hold every tensor of `schema`."""

        def local() -> tuple[Memory, _RankShards]:
            kept, problems, extra = fitting(shards, schema)
            memory = self._session.installer.memory(schema, kept)
            memory.device_bytes = self._session.context.device_bytes
            names = {shard.name for shard in shards} if problems else set()
            return memory, _RankShards(Holding.of(memory.tiles, len(schema)), problems, extra, names)

        def decide(ranks: list[_RankShards]) -> tuple[Placement, np.ndarray, list[str]]:
            placement, named = Placement.of([rank.holding for rank in ranks]), set().union(*(r.names for r in ranks))
            ignored, missing = uncovered(placement, schema, lambda name: name in named or self.engine.ignores(name))
            if self._incomplete:
                ignored[list(placement.faults(schema))], missing = True, []
            problems = list(dict.fromkeys(problem for rank in ranks for problem in rank.problems))
            extra = list(dict.fromkeys(name for rank in ranks for name in rank.extra))
            self._refuse(version, problems + missing, () if partial else extra)
            return placement, ignored, extra

        memory, (placement, ignored, extra) = self._group.agree_and_keep("stage", local, decide)
        return RankMemory(memory, replica_factors_of(memory.tiles, placement, self._group.rank), ignored, extra)

    def examine(self, rank_memory: RankMemory, wanted: Entry, metrics: Metrics, reread: bool) -> Examined | None:
        """Digest the weights and look for drift, in one round. None if every rank already serves `wanted`.

        Without `reread`, known digests are trusted.
        """

        def local() -> tuple[np.ndarray, tuple[np.ndarray, list[str], bool]]:
            tile_digests = self.verified.tile_digests
            if reread or tile_digests is None:
                with metrics.timing("check"):
                    tile_digests = rank_memory.memory.measure(self._session.context.workers)
            serving = self.verified.in_service and self.verified.entry == wanted
            return tile_digests, (rank_memory.share(tile_digests), list(self.engine.drifted_outside_shards()), serving)

        def combine(ranks: list[tuple[np.ndarray, list[str], bool]]) -> tuple[np.ndarray, list[str], bool]:
            shares, names, serving = zip(*ranks, strict=True)  # after an interrupt, only some ranks may be serving
            return add_up(shares), list(chain(*names)), all(serving)

        tile_digests, (digests, outside_shards, all_serve) = self._group.agree_and_keep("stage", local, combine)
        drifted = self.notice_drift(rank_memory, digests, outside_shards)
        self.record(maybe_lost=False)
        return None if all_serve and not drifted else Examined(tile_digests, digests, drifted, self.verified.serial)

    def notice_drift(self, memory: RankMemory, digests: np.ndarray, others: Sequence[str] = ()) -> tuple[str, ...]:
        """Name the tensors that have drifted, by `digests` or among `others`, and stop claiming a version."""
        verified = self.verified
        measured = memory.names(digests != verified.last.digests) if verified.last else ()
        drifted = tuple(dict.fromkeys([*measured, *others]))
        if drifted and verified.entry:
            self.record(entry=None, tile_digests=None, serial=verified.serial + 1)
            if not verified.maybe_lost:  # a loss that was expected is no reason to warn
                names = listed(map(repr, drifted))
                log.warning("The weights have drifted from %s in %s.", verified.entry.version, names)
        return drifted

    def close(self) -> None:
        self._fitted = None
        self.engine.close()


class Transaction:
    """The install of one staged patch. Every rank runs it, once, and all come to the same end."""

    _before: Verified  # what the weights were when `run` began
    _names: Sequence[str]  # the tensors that it changes

    def __init__(
        self, prepared: Prepared, examined: Examined, stage_seconds: float, live: LiveWeights, session: Session
    ) -> None:
        self.prepared, self._examined, self._stage_seconds = prepared, examined, stage_seconds
        self._live, self._engine, self._session = live, live.engine, session
        self._request, self._rank_memory = prepared.request, prepared.request.rank_memory
        self._group, self._workers = session.context.group, session.context.workers

    def run(self) -> InstallReport:
        self._session.check_open()  # `close` may have come while the caller waited for its turn
        start, live, target = time.perf_counter(), self._live, self._request.target
        self._before = live.verified
        # An engine that is out of service may hold anything, so all its tensors count as changed.
        changed = (self._examined.digests != target.digests) | (not self._before.in_service)
        self._names = self._rank_memory.names(changed)
        self._group.each("install", self._check_base)
        try:
            with self._session.transferer.rewriting():
                paused = time.perf_counter()
                try:
                    tile_digests = self._pause_and_write()
                    with self._request.metrics.timing("refresh"):
                        self._group.each("install", lambda: self._refresh(target))
                    live.record(entry=target.entry, last=target, tile_digests=tile_digests)
                except BaseException as error:
                    outcome = self._undo()
                    self._fail(error, f"{target.entry.version} failed", outcome)
                self._resume()
                resumed = time.perf_counter()
        finally:
            if live.entry:
                self._session.transferer.serving(live.entry, self._rank_memory)
        return self._report(time.perf_counter() - start, resumed - paused)

    def _check_base(self) -> None:
        if self._examined.serial != self._before.serial:
            why = "another update was installed, or the weights were found to have drifted, after it was staged"
        elif self._live.moved(self._rank_memory, self._engine.shards(self._rank_memory.schema)):
            why = "the model's tensors were moved or replaced after it was staged"
        else:
            return
        raise ConflictError(f"install: {self._request.version} is refused: {why}. Nothing was written; stage again.")

    def _pause_and_write(self) -> np.ndarray:
        """Gives the new digests of this rank's tiles."""
        installer, patch, memory = self._session.installer, self.prepared.patch, self._rank_memory.memory

        def write() -> tuple[np.ndarray, np.ndarray | None]:
            self._live.record(in_service=False)
            self._engine.pause()
            self._forget_version()
            memory.settle()
            with self._request.metrics.timing("install", patch.changed_bytes):
                installer.write_patch(patch, self._request)
                memory.settle()
            if patch.changes is not None and not installer.check_result:  # staging has verified these digests
                return self._examined.tile_digests + patch.changes, None
            tile_digests = memory.measure(self._workers)
            return tile_digests, self._rank_memory.share(tile_digests)

        def decide(shares: list[np.ndarray | None]) -> None:
            if measured := [share for share in shares if share is not None]:
                verify(self._rank_memory, self._request.target, measured, "live memory")

        return self._group.agree_and_keep("install", write, decide)[0]

    def _forget_version(self) -> None:
        self._live.record(entry=None, tile_digests=None, serial=self._before.serial + 1, in_service=False)

    def _refresh(self, version: Version | None) -> None:
        torch.clear_autocast_cache()  # it has casts of the old weights
        files = (lambda: self._live.history.files(version)) if version else dict
        self._engine.refresh(Change(version.entry.version if version else None, self._names, files))

    def _resume(self) -> None:
        try:
            self._group.each("install", self._engine.resume)
        except BaseException as error:
            self._forget_version()
            outcome = "It is out of service until a sync succeeds."
            self._fail(error, "the weights are in place, but the engine did not resume", outcome)
        self._live.record(in_service=True)

    def _undo(self) -> str:
        """Put the old bits back and verify them. Says how the engine is left."""
        before = self._before

        def restore() -> np.ndarray:
            self._session.installer.undo_patch(self.prepared.patch, self._request)
            return self._rank_memory.share(self._rank_memory.memory.measure(self._workers))

        self._forget_version()
        self._live.record(last=before.last)
        try:
            intact = np.array_equal(self._group.agree("undo", restore, add_up), self._examined.digests)
            if not before.in_service:
                return "The engine is still out of service."
            self._group.each("undo", lambda: self._refresh(before.last if before.entry and intact else None))
            self._group.each("undo", self._engine.resume)
        except Exception as error:
            return f"Going back failed too ({_cause(error)}): the engine is out of service until a sync succeeds."
        if not intact:
            self._live.record(in_service=True)
            return "Our writes were undone, but something else has changed the weights; the next sync repairs them."
        self._live.verified = before
        version = before.entry.version if before.entry else "the weights that it had"
        return f"The engine is wholly at {version}, and serving."

    def _fail(self, cause: BaseException, problem: str, outcome: str) -> NoReturn:
        """Called while `cause` is being handled. Ctrl-C and its like go on as they are."""
        if not isinstance(cause, Exception):
            raise
        message = f"install: {problem}: {_cause(cause)}. {outcome}"
        if isinstance(cause, ConflictError) and self._live.verified.in_service:  # staging again is the cure
            raise ConflictError(message) from cause
        raise (InstallMemoryError if isinstance(cause, MemoryError) else InstallError)(message) from cause

    def _report(self, seconds: float, pause_seconds: float) -> InstallReport:
        entry = self._request.target.entry
        return InstallReport(
            version=entry.version,
            total_bytes=self._rank_memory.schema.total_bytes,
            changed_bytes=self.prepared.changed_bytes,
            wire_bytes=self.prepared.wire_bytes,
            wire_seconds=self._request.wire_seconds,
            seconds=self._stage_seconds + seconds,
            pause_seconds=pause_seconds,
            repaired=self._examined.drifted,
            metadata=entry.metadata,
            _metrics=self._request.metrics,
        )


class Update:
    """A version that has been fetched and checked. It can be installed once, on the weights that it was staged for."""

    def __init__(self, entry: Entry, patch: Patch, install: Callable[[], InstallReport]) -> None:
        self.entry, self.version = entry, entry.version
        self._install: Callable[[], InstallReport] | None = install  # None once it is installed or discarded
        # Not `__del__`, which would also run after every install, and Python drops a Ctrl-C that lands in one.
        self._close = weakref.finalize(self, patch.close)
        self._close.atexit = False

    def install(self) -> InstallReport:
        """Pause the engine, write, verify and resume. If that fails, the old weights are put back."""
        install, self._install = self._install, None
        if install is None:
            raise ConflictError(
                f"install: this update to {self.version} was already installed or discarded. Stage again."
            )
        try:
            return install()
        finally:
            self._close()

    def discard(self) -> None:
        """Free what it holds. Dropping the update does the same."""
        install, self._install = self._install, None
        if install:
            self._close()


def _cause(error: Exception) -> str:
    text = str(error).rstrip(".")
    return text if type(error).__module__.startswith("refit.") else f"{type(error).__name__}: {text}"
