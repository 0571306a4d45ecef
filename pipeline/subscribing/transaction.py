"""An engine's live weights: what they are proven to be, and the transaction that changes them."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from refit.pipeline.contracts.engine import Change, Engine
from refit.pipeline.errors import ConflictError, InstallError
from refit.pipeline.geometry.placement import Holding, Placement
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.graph.session import Session
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.memory import Memory, Write
from refit.pipeline.memory.rank_memory import RankMemory, fitting, misfit, uncovered, weights_of
from refit.pipeline.patching.builder import Prepared, add_up, prove
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.report import InstallReport

log = logging.getLogger("refit")


@dataclass(frozen=True, eq=False)
class PendingInstall:
    target: Version
    site: RankMemory
    prepared: Prepared
    tiles: np.ndarray  # digests before the install: of this rank's tiles,
    digests: np.ndarray  # and of the tensors over all ranks
    drifted: tuple[str, ...]
    writes: int  # `LiveWeights.writes` at that time
    metrics: Metrics
    seconds: float


class LiveWeights:
    """Every rank calls each method, and they keep the same state."""

    def __init__(self, engine: Engine, session: Session, history: History) -> None:
        self._engine, self._session, self._history = engine, session, history
        self._group, self._workers = session.context.group, session.context.workers
        self._site: RankMemory | None = None
        self._shards: Sequence[Shard] | None = None  # as the engine gave them for `_site`
        self._in_service = True
        self.entry: Entry | None = None  # what the weights are
        self.held: Version | None = None  # what they were when last proven, if they have drifted since
        self.tiles: np.ndarray | None = None  # digests at that time
        self.writes = 0  # installs and drifts that may have changed them

    def fit(self, read: Callable[[], Version]) -> tuple[Version, RankMemory]:
        """Read a version, and make sure that the engine's memory, as it now lies, can take it."""
        found: list[tuple[Version, Schema, Sequence[Shard]]] = []

        def look() -> bool:
            version = read()
            known = self._site and self._site.schema
            schema = known if known and known == version.layout.schema else version.layout.schema
            found.append((version, schema, shards := self._engine.shards(schema)))
            return schema is not known or self._moved(shards)

        moved = self._group.agree("stage", look, any)
        version, schema, shards = found[0]
        if moved or self._site is None:
            self._site, self._shards, self.tiles = self._survey(version, schema, shards), shards, None
            if self.held and self.held.layout.schema.differences(schema):
                self.entry = self.held = None
        site = self._site
        self._group.agree("stage", lambda: self._refuse(version, site.split_ties(version.digests)), list)
        return version, site

    def _moved(self, shards: Sequence[Shard]) -> bool:
        return shards is not self._shards or self._site is None or self._site.memory.moved()

    def _refuse(self, version: Version, problems: Sequence[str]) -> None:
        if problems:
            raise misfit(version.entry.version, self._history.uri, problems)

    def _survey(self, version: Version, schema: Schema, shards: Sequence[Shard]) -> RankMemory:
        made: list[Memory] = []

        def local() -> tuple[Holding, list[str], set[str]]:
            kept, problems = fitting(shards, schema)
            made.append(self._session.stages["install"].memory(schema, kept))
            return (
                Holding.of(made[0].tiles, len(schema)),
                problems,
                {shard.name for shard in shards} if problems else set(),
            )

        def decide(ranks: list[tuple[Holding, list[str], set[str]]]) -> tuple[Placement, np.ndarray]:
            placement, named = Placement.of([rank[0] for rank in ranks]), set().union(*(rank[2] for rank in ranks))
            ignored, problems = uncovered(placement, schema, lambda name: name in named or self._engine.ignores(name))
            self._refuse(version, [*dict.fromkeys(problem for rank in ranks for problem in rank[1]), *problems])
            return placement, ignored

        placement, ignored = self._group.agree("stage", local, decide)
        return RankMemory(made[0], weights_of(made[0].tiles, placement, self._group.rank), ignored)

    def notice(self, digests: np.ndarray) -> tuple[str, ...]:
        """From digests just measured, name the tensors that have drifted, and stop claiming a version."""
        if self.held is None or self._site is None:
            return ()
        drifted = self._names((digests != self.held.digests) & ~self._site.ignored)
        if drifted and self.entry:
            log.warning("The weights have drifted from %s in %s.", self.entry.version, listed(map(repr, drifted)))
            self.entry, self.tiles, self.writes = None, None, self.writes + 1  # earlier updates are stale too
        return drifted

    def _names(self, flags: np.ndarray) -> tuple[str, ...]:
        assert self._site is not None
        return tuple(map(self._site.schema.names.__getitem__, np.flatnonzero(flags).tolist()))

    def install(self, staged: PendingInstall) -> InstallReport:
        start, site, target, transfer = (
            time.perf_counter(),
            staged.site,
            staged.target,
            self._session.stages["transfer"],
        )
        names = self._names(((staged.digests != target.digests) | (not self._in_service)) & ~site.ignored)
        self._group.agree("install", lambda: self._check_base(staged), list)
        try:
            with transfer.rewriting():
                paused = time.perf_counter()
                try:
                    tiles = self._write(staged)
                    with staged.metrics.timing("refresh"):
                        self._group.agree("install", lambda: self._refresh(target, names), list)
                except BaseException as error:
                    outcome = self._undo(staged, names)
                    if not isinstance(error, Exception):
                        raise
                    kind = ConflictError if isinstance(error, ConflictError) and self._in_service else InstallError
                    raise kind(f"install: {target.entry.version} failed: {_cause(error)}. {outcome}") from error
                self.entry, self.held, self.tiles, self.writes = target.entry, target, tiles, self.writes + 1
                self._resume()
                resumed = time.perf_counter()
        finally:
            if self.entry:
                transfer.serving(self.entry, site)
        return InstallReport(
            version=target.entry.version,
            total_bytes=site.schema.total_bytes,
            changed_bytes=staged.prepared.changed_bytes,
            wire_bytes=staged.prepared.wire_bytes,
            wire_seconds=staged.prepared.wire_seconds(),
            seconds=staged.seconds + time.perf_counter() - start,
            pause_seconds=resumed - paused,
            repaired=staged.drifted,
            _metrics=staged.metrics,
        )

    def _check_base(self, staged: PendingInstall) -> None:
        if staged.writes != self.writes:
            why = "another update was installed, or the weights were found to have drifted, after it was staged"
        elif staged.site is not self._site or self._moved(self._engine.shards(staged.site.schema)):
            why = "the model's tensors were moved or replaced after it was staged"
        else:
            return
        raise ConflictError(
            f"install: {staged.target.entry.version} is refused: {why}. Nothing was written; stage again."
        )

    def _write(self, staged: PendingInstall) -> np.ndarray:
        """Pause and write on every rank; gives the new digests of this rank's tiles."""
        site, patch, found = staged.site, staged.prepared.patch, list[np.ndarray]()
        reread = patch.changes is None or getattr(self._session.stages["install"], "check_result", False)

        def local() -> np.ndarray | None:
            self._engine.pause()
            site.memory.settle()
            with staged.metrics.timing("install", patch.changed_bytes):
                self._workers.map(_apply, patch.writes)
                site.memory.settle()
            found.append(site.memory.measure(self._workers) if reread else staged.tiles + patch.changes)  # type: ignore[operator]
            return site.share(found[0]) if reread else None

        def decide(shares: list[np.ndarray | None]) -> None:
            if reread:
                prove(site, staged.target, [share for share in shares if share is not None], "live memory")

        self._group.agree("install", local, decide)
        return found[0]

    def _refresh(self, version: Version | None, names: Sequence[str]) -> None:
        torch.clear_autocast_cache()  # it has casts of the old weights
        files = (lambda: self._history.files(version)) if version else dict
        self._engine.refresh(Change(version.entry.version if version else None, names, files))

    def _undo(self, staged: PendingInstall, names: Sequence[str]) -> str:
        """Put the old bits back and prove them. Says how the engine is left."""
        site, entry = staged.site, self.entry

        def restore() -> np.ndarray:
            for write in reversed(staged.prepared.patch.writes):
                write.undo()
            return site.share(site.memory.measure(self._workers))

        self.entry = None
        try:
            intact = np.array_equal(self._group.agree("undo", restore, add_up), staged.digests)
            if not self._in_service:
                return "The engine is still out of service."
            self._group.agree("undo", lambda: self._refresh(self.held if entry and intact else None, names), list)
            self._group.agree("undo", self._engine.resume, list)
        except BaseException as error:
            self._in_service, self.tiles, self.writes = False, None, self.writes + 1
            if not isinstance(error, Exception):
                raise
            return f"Going back failed too ({_cause(error)}): the engine is out of service until a sync succeeds."
        if not intact:
            self.tiles, self.writes = None, self.writes + 1
            return "Our writes were undone, but something else has changed the weights; the next sync repairs them."
        self.entry = entry
        return f"The engine is wholly at {entry.version if entry else 'the weights that it had'}, and serving."

    def _resume(self) -> None:
        try:
            self._group.agree("install", self._engine.resume, list)
            self._in_service = True
        except BaseException as error:
            self.entry, self._in_service = None, False  # so that the next sync has something to do
            if not isinstance(error, Exception):
                raise
            raise InstallError(
                f"install: the weights are in place, but the engine did not resume: {_cause(error)}. It is out of "
                "service until a sync succeeds."
            ) from error

    def close(self) -> None:
        self._site = self._shards = None
        self._engine.close()


def _apply(write: Write) -> None:
    write.apply()


def _cause(error: Exception) -> str:
    text = str(error).rstrip(".")
    return text if type(error).__module__.startswith("refit.") else f"{type(error).__name__}: {text}"
