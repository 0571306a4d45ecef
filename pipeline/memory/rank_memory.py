"""One rank's live memory, checked against a schema, with its share of the proof and its cached plans."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.plan import Plan, plan
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.geometry.tiles import TENSOR, box_of
from refit.pipeline.memory.digest import mix
from refit.pipeline.memory.memory import Memory

_PLANS = 3


def misfit(version: str, uri: str, problems: Sequence[str], extra: Sequence[str] = ()) -> WeightsError:
    """`extra` names the tensors that the model has and the version lacks."""
    return WeightsError(
        f"install: {version} in {uri} does not fit this model: "
        f"{listed([*(f'{name!r} is not in it' for name in extra), *problems])}. Nothing was written. "
        "Check that trainer and generator load the same model, in the same dtype (see capture.dtype and capture.keep)."
        + (" If the trainer publishes only a part of it, set install.partial=true." if extra and not problems else "")
    )


def fitting(shards: Sequence[Shard], schema: Schema) -> tuple[list[Shard], list[str], list[str]]:
    """The shards that `schema` fills, a phrase for each that does not fit it, and the names of those that it lacks."""
    kept, unnamed, problems = [], [], []
    for shard in shards:
        name, dtype, shape, _, _ = box_of(shard._replace(dtype=None) if shard.dtype else shard)
        if (number := schema.index.get(name)) is None:
            unnamed.append(shard)
        elif (dtype, shape) != (schema.dtypes[number], schema.shapes[number]):
            problems.append(f"{name!r} is {dtype} {shape} here and {schema.describe(number)} there")
        else:
            kept.append(shard)
    filled = set(map(_storage, kept)) if unnamed else set()
    return kept, problems, [shard.name for shard in unnamed if _storage(shard) not in filled]


def _storage(shard: Shard) -> tuple[object, ...]:
    tensor = shard.tensor
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, None if tensor.numel() else id(tensor)


def uncovered(placement: Placement, schema: Schema, ignores: Callable[[str], bool]) -> tuple[np.ndarray, list[str]]:
    """Flags the tensors that the engine leaves out by right, and names those that its ranks do not hold in full."""
    ignored, problems = np.zeros(len(schema), bool), []
    for tensor, fault in placement.faults(schema).items():
        name = schema.names[tensor]
        if len(placement.tables[placement.table_of[tensor]]):
            problems.append(f"across {placement.ranks} rank(s), {name!r} {fault}")
        elif ignores(name):
            ignored[tensor] = True
        else:
            problems.append(f"{name!r} has no place here")
    return ignored, problems


@dataclass(frozen=True, eq=False)
class Routing:
    plan: Plan
    spans: np.ndarray  # the plan's blocks, in this memory


class RankMemory:
    """One rank's memory, known to fit a version's tensors. A tile is a rectangle of one tensor that the rank holds."""

    def __init__(
        self, memory: Memory, replica_factors: np.ndarray, ignored: np.ndarray, extra: Sequence[str] = ()
    ) -> None:
        self.memory, self.schema = memory, memory.schema
        self.ignored = ignored  # flags the version's tensors that no rank holds
        self.extra = extra  # names the tensors that some rank holds and the version lacks
        self._replica_factors = replica_factors  # multiply the tiles' digests, so that replicas count once
        # Two published tensors in one storage: only the first is written, and the second follows it.
        first: dict[bytes, int] = {}
        where = np.column_stack([memory.tiles[:, 1:], memory.places, memory.widths])
        self.written_as = np.array([first.setdefault(row.tobytes(), n) for n, row in enumerate(where)], np.int64)
        self._tiles = memory.tiles.copy()
        self._tiles[self.written_as != np.arange(len(where)), TENSOR] = -1
        copies = Counter(row.tobytes() for row in self._tiles)
        self.repeated = np.array([copies[row.tobytes()] > 1 for row in self._tiles], bool)  # boxes held twice here
        self._routings: dict[str, Routing] = {}

    def routing(self, layout: Layout) -> Routing:
        if layout.structure not in self._routings:
            made = plan(layout, self._tiles)
            routing = Routing(made, self.memory.spans(made.blocks))
            self._routings = dict([*self._routings.items(), (layout.structure, routing)][-_PLANS:])
        return self._routings[layout.structure]

    def names(self, flags: np.ndarray) -> tuple[str, ...]:
        """The flagged tensors, less those that no rank holds."""
        return tuple(map(self.schema.names.__getitem__, np.flatnonzero(flags & ~self.ignored).tolist()))

    def share(self, tile_digests: np.ndarray) -> np.ndarray:
        """This rank's term of each tensor's digest. The terms of all ranks add up to the digest."""
        digests = np.zeros(len(self.schema), np.uint64)
        np.add.at(digests, self.memory.tiles[:, TENSOR], tile_digests * self._replica_factors)
        return digests

    def split_ties(self, digests: np.ndarray) -> list[str]:
        """A phrase for each pair of tensors that share memory here but not their bits in a version."""
        tensors, names = self.memory.tiles[:, TENSOR], self.schema.names
        split = np.flatnonzero(digests[tensors] != digests[tensors[self.written_as]])
        pairs = {(names[tensors[self.written_as[tile]]], names[tensors[tile]]) for tile in split}
        return [f"{one!r} and {other!r} are tied here but differ there" for one, other in sorted(pairs)]


def weights_of(tiles: np.ndarray, placement: Placement, rank: int) -> np.ndarray:
    """A factor for each tile's digest, such that a replicated box counts once, and only if all its copies match.

    The factors of a box's copies are pseudo-random and add up to 1. So one sum over ranks is the whole proof.
    """
    replica_factors = np.ones(len(tiles), np.uint64)
    seen: Counter[tuple[int, ...]] = Counter()
    factors: dict[int, np.ndarray] = {}
    for number, (tensor, row, rows, col, cols) in enumerate(tiles.tolist()):
        ranks = placement.holders[placement.table_of[tensor]][row, rows, col, cols]
        if len(ranks) > 1:
            if len(ranks) not in factors:
                factors[len(ranks)] = _adding_to_one(len(ranks))
            replica_factors[number] = factors[len(ranks)][ranks.index(rank) + seen[tensor, row, col]]
            seen[tensor, row, col] += 1
    return replica_factors


def _adding_to_one(count: int) -> np.ndarray:
    factors = (mix(np.arange(count, dtype=np.uint64)) | np.uint64(1)).tolist()
    if (1 - sum(factors[1:])) % 4 == 0:  # the first may have to be even, but should lose no more than one bit
        factors[1] ^= 2
    return np.array([(1 - sum(factors[1:])) % 2**64, *factors[1:]], np.uint64)
