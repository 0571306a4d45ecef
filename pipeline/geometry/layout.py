"""A layout: the tensors, the tiles that each trainer rank publishes, and how those are cut into chunks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.bands import Bands
from refit.pipeline.geometry.grid import Grid, cut
from refit.pipeline.geometry.placement import Holding, Placement
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.tiles import Box, Dims, rectangles


@dataclass(frozen=True, eq=False)
class Layout:
    """Where every element of a version lies: on which trainer rank, and in which of its chunks."""

    schema: Schema
    placement: Placement  # every element is on exactly one rank
    chunk_bytes: int
    packed: bool  # whether small tiles share chunks
    bands: Bands | None = None  # with these, it is stored in format 2

    def grid(self, rank: int) -> Grid:
        return cut(self.placement.tiles(rank), self.schema.widths, self.chunk_bytes, self.packed, self.bands)

    @cached_property
    def structure(self) -> str:
        """Equal for layouts that put the same elements in the same chunks."""
        schema, placement = self.schema, self.placement
        sizes = [len(table) for table in placement.tables]
        facts = (schema.names, schema.dtypes, schema.shapes, placement.ranks, sizes, self.chunk_bytes, self.packed)
        state = xxhash.xxh3_128(repr(facts).encode())
        for table in (placement.table_of, *placement.tables):
            state.update(table.tobytes())
        if bands := self.bands:
            state.update(np.concatenate([[bands.count], bands.splits, bands.groups]).tobytes())
        return state.hexdigest()


def tiles_of(boxes: Sequence[Box], index: Mapping[str, int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tiles of `boxes`; for each, its box and its first row among that box's rows."""
    rows = [
        (index[name], *rectangle, number, distance // rectangle[3])
        for number, (name, _, shape, offset, size) in enumerate(boxes)
        for rectangle, distance, _ in rectangles(shape, offset, size)
    ]
    table = np.array(rows, np.int64).reshape(-1, 7)
    return np.ascontiguousarray(table[:, :5]), table[:, 5], table[:, 6]


@dataclass(frozen=True)
class Claim:
    """What one rank says that it holds."""

    tensors: dict[str, tuple[str, Dims]]  # dtype and global shape, in the order of `holding`
    holding: Holding
    ties: dict[str, str]
    repeats: list[str]  # a phrase for each

    @classmethod
    def of(cls, boxes: Sequence[Box], ties: Mapping[str, str]) -> "Claim":
        kinds: dict[tuple[str, Dims], tuple[str, Dims]] = {}  # equal kinds share an object, which pickles once
        tensors: dict[str, tuple[str, Dims]] = {}
        problems = [f"{box[0]!r} is repeated" for box, count in Counter(boxes).items() if count > 1 and _counts(box)]
        for name, dtype, shape, _, _ in boxes:
            kind = kinds.setdefault((dtype, shape), (dtype, shape))
            if tensors.setdefault(name, kind) != kind:
                problems.append(f"{name!r} is repeated, as {tensors[name]} and as {kind}")
        tiles, _, _ = tiles_of(boxes, {name: number for number, name in enumerate(tensors)})
        return cls(tensors, Holding.of(tiles, len(tensors)), dict(ties), problems)


def _counts(box: Box) -> bool:
    """Several empty shards of one tensor are no repetition, unless each is the whole of it."""
    return 0 not in box[4] or box[2] == box[4]


def combine(claims: Sequence[Claim], earlier: Callable[[], Sequence[str]] = tuple) -> tuple[Schema, Placement]:
    """The model that all ranks' claims make up, and who holds what of it, replicas included.

    `earlier` gives the names in earlier versions: a repeated tensor often stands in the place of another.
    """
    if repeats := [phrase for claim in claims for phrase in claim.repeats]:
        absent = [name for name in earlier() if not any(name in claim.tensors for claim in claims)]
        raise WeightsError(f"publish: {listed(repeats + [f'{n!r} is missing' for n in absent])}. No version was made.")
    tensors: dict[str, tuple[str, Dims]] = {}
    ties: dict[str, str] = {}
    for rank, claim in enumerate(claims):
        if claim.tensors != tensors:
            for name, kind in claim.tensors.items():
                if tensors.setdefault(name, kind) != kind:
                    raise WeightsError(
                        f"publish: {name!r} is {kind} on rank {rank} and {tensors[name]} on a lower one."
                    )
        ties |= claim.ties
    if not tensors:
        raise WeightsError("publish: there are no tensors. Check the model, and capture.include and capture.exclude.")
    names = tuple(sorted(tensors))
    ties = {alias: name for alias, name in sorted(ties.items()) if name in tensors and alias not in tensors}
    schema = Schema(names, tuple(tensors[name][0] for name in names), tuple(tensors[name][1] for name in names), ties)
    holdings = []
    for claim in claims:
        kind_of = np.zeros(len(names), np.int32)
        kind_of[list(map(schema.index.__getitem__, claim.tensors))] = claim.holding.kind_of
        holdings.append(Holding(claim.holding.kinds, kind_of))
    placement = Placement.of(holdings)
    if faults := placement.faults(schema):
        found = listed(f"{names[tensor]!r} {fault}" for tensor, fault in faults.items())
        raise WeightsError(f"publish: across {len(claims)} rank(s), {found}. No version was made.")
    return schema, placement


def whole_owners(schema: Schema, held: Placement) -> list[int]:
    """A rank for each tensor, balanced by size: one that has all of it, if any does."""
    load = np.zeros(held.ranks, np.int64)
    owners = [0] * len(schema)
    everyone = np.arange(held.ranks)
    complete = [np.array(next(iter(copies.values()))) if len(copies) == 1 else everyone for copies in held.holders]
    for tensor in np.argsort(-schema.nbytes, kind="stable").tolist():
        ranks = complete[held.table_of[tensor]]
        owners[tensor] = owner = int(ranks[load[ranks].argmin()])
        load[owner] += schema.nbytes[tensor]
    return owners


def lay_out(schema: Schema, held: Placement, chunk_bytes: int, whole_tensors: bool) -> Layout:
    """Share out the publishing. With `whole_tensors`, each tensor goes to one rank, and has chunks of its own."""
    if whole_tensors:
        return Layout(schema, Placement.whole(schema, whole_owners(schema, held), held.ranks), chunk_bytes, False)
    return Layout(schema, held.without_replicas(schema), chunk_bytes, True)
