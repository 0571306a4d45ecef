"""An engine's live weights: where they lie, and what they are proven to be."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from refit.pipeline.contracts.engine import Engine
from refit.pipeline.geometry.placement import Holding, Placement
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.graph.session import Session
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.memory import Memory
from refit.pipeline.memory.rank_memory import RankMemory, fitting, misfit, uncovered, weights_of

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
