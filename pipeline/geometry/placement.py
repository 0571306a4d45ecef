"""Which rank holds which rectangles of each tensor, and the model that the ranks' claims make up.

A large model has few distinct ways of being split, so tensors that are split alike share one table: metadata grows
with tensors plus ranks, not with their product.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.tensors import Box, Dims, Rectangle, Schema, listed, matrix, rectangles


@dataclass(frozen=True)
class Holding:
    """One rank's tiles, in the form that ranks exchange."""

    kinds: list[tuple[Rectangle, ...]]  # the first is the empty one
    kind_of: np.ndarray  # for each tensor

    @classmethod
    def of(cls, tiles: np.ndarray, tensors: int) -> "Holding":
        held: dict[int, list[Rectangle]] = defaultdict(list)
        for tensor, row, rows, col, cols in tiles.tolist():
            held[tensor].append((row, rows, col, cols))
        kinds: dict[tuple[Rectangle, ...], int] = {(): 0}
        kind_of = np.zeros(tensors, np.int32)
        kind_of[list(held)] = [
            kinds.setdefault(tuple(sorted(tensor_boxes)), len(kinds)) for tensor_boxes in held.values()
        ]
        return cls(list(kinds), kind_of)


@dataclass(frozen=True, eq=False)
class Placement:
    ranks: int
    tables: Sequence[np.ndarray]  # rows of (rank, row, rows, col, cols)
    table_of: np.ndarray  # for each tensor

    @classmethod
    def of(cls, holdings: Sequence[Holding]) -> "Placement":
        seen: dict[bytes, int] = {}
        by_tensor = np.stack([holding.kind_of for holding in holdings], axis=1)
        table_of = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in by_tensor], np.int64)
        tables = []
        for key in seen:
            kinds = np.frombuffer(key, by_tensor.dtype)
            rows = [
                (rank, *rectangle)
                for rank in np.flatnonzero(kinds).tolist()
                for rectangle in holdings[rank].kinds[kinds[rank]]
            ]
            tables.append(np.array(rows, np.int64).reshape(-1, 5))
        return cls(len(holdings), tables, table_of)

    @cached_property
    def _by_rank(self) -> tuple[np.ndarray, np.ndarray]:
        """All tables as rows of (table, row, rows, col, cols), sorted by rank, and where each rank's rows start."""
        rows = np.concatenate([np.empty((0, 5), np.int64), *self.tables])
        order = np.argsort(rows[:, 0], kind="stable")
        starts = np.searchsorted(rows[order, 0], np.arange(self.ranks + 1))
        rows[:, 0] = np.repeat(np.arange(len(self.tables)), [len(table) for table in self.tables])
        return rows[order], starts

    def tiles(self, rank: int) -> np.ndarray:
        """The tiles of `rank`, in the order of their tensors."""
        rows, starts = self._by_rank
        rows = rows[starts[rank] : starts[rank + 1]]
        bounds = np.searchsorted(rows[:, 0], np.arange(len(self.tables) + 1))
        counts = np.diff(bounds)[self.table_of]
        tensors = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(tensors)) - (np.cumsum(counts) - counts)[tensors]
        tiles = rows[bounds[self.table_of[tensors]] + within]
        tiles[:, 0] = tensors
        return tiles

    @cached_property
    def holders(self) -> list[dict[Rectangle, list[int]]]:
        """For each table, the ranks with a copy of each rectangle."""
        found: list[dict[Rectangle, list[int]]] = [defaultdict(list) for _ in self.tables]
        for copies, table in zip(found, self.tables, strict=True):
            for rank, row, rows, col, cols in table.tolist():
                copies[row, rows, col, cols].append(rank)
        return found

    def faults(self, schema: Schema) -> dict[int, str]:
        """What is wrong with each tensor whose distinct rectangles do not cover it exactly once."""
        verdicts: dict[tuple[int, tuple[int, ...]], str | None] = {}
        faults = {}
        for tensor, key in enumerate(zip(self.table_of.tolist(), schema.shapes, strict=True)):
            if key not in verdicts:
                verdicts[key] = _fault(list(self.holders[key[0]]), *matrix(key[1]))
            if verdict := verdicts[key]:
                faults[tensor] = verdict
        return faults

    def entire(self, schema: Schema) -> "Placement":
        """Each tensor as one rectangle, with a copy on each rank that has all of it; or on every rank, if none has."""
        seen: dict[tuple[int, int, int], int] = {}
        keys = ((table, *matrix(shape)) for table, shape in zip(self.table_of.tolist(), schema.shapes, strict=True))
        table_of = np.array([seen.setdefault(key, len(seen)) for key in keys], np.int64)
        tables = []
        for table, rows, cols in seen:
            ranks = self.holders[table].get((0, rows, 0, cols)) or range(self.ranks if rows * cols else 0)
            tables.append(np.array([(rank, 0, rows, 0, cols) for rank in ranks], np.int64).reshape(-1, 5))
        return Placement(self.ranks, tables, table_of)

    def without_replicas(self, schema: Schema) -> "Placement":
        """Give each rectangle to one of its holders, so that replicas share the work about equally."""
        load = np.zeros(self.ranks)
        tables: list[np.ndarray] = []
        table_of = np.zeros_like(self.table_of)
        members: dict[int, list[int]] = defaultdict(list)
        for tensor in np.argsort(-schema.nbytes, kind="stable").tolist():
            members[int(self.table_of[tensor])].append(tensor)
        replicas = {table: max(map(len, self.holders[table].values()), default=1) for table in members}
        for table in sorted(members, key=lambda table: replicas[table] > 1):  # what cannot move counts first
            copies = self.holders[table].items()
            choices = [
                np.array([(ranks[turn % len(ranks)], *tile) for tile, ranks in copies], np.int64).reshape(-1, 5)
                for turn in range(replicas[table])
            ]
            share = 1 / max(len(copies), 1)
            queue = sorted((float(load[choice[:, 0]].max(initial=0)), turn) for turn, choice in enumerate(choices))
            given = np.zeros(len(choices))
            for tensor in members[table]:
                (level, turn), size = queue[0], float(schema.nbytes[tensor]) * share
                heapq.heapreplace(queue, (level + size, turn))
                table_of[tensor] = len(tables) + turn
                given[turn] += size
            for choice, size in zip(choices, given, strict=True):
                np.add.at(load, choice[:, 0], size)
            tables += choices
        used, table_of = np.unique(table_of, return_inverse=True)
        return Placement(self.ranks, [tables[table] for table in used], table_of)


def _fault(tiles: Sequence[Rectangle], rows: int, cols: int) -> str | None:
    # Rectangles cover another exactly once just when their signed corners cancel down to its own.
    corners: Counter[tuple[int, int]] = Counter()
    for sign, (row, height, col, width) in [(-1, (0, rows, 0, cols)), *((1, tile) for tile in tiles)]:
        corners[row, col] += sign
        corners[row + height, col] -= sign
        corners[row, col + width] -= sign
        corners[row + height, col + width] += sign
    if not any(corners.values()):
        return None
    held = sum(height * width for _, height, _, width in tiles)
    if held < rows * cols:
        return f"has a gap: its shards hold {held} of {rows * cols} elements"
    return "has shards that overlap without being copies of the same box"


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
        problems = [
            f"{box[0]!r} is repeated" for box, count in Counter(boxes).items() if count > 1 and _is_exclusive(box)
        ]
        for name, dtype, shape, _, _ in boxes:
            kind = kinds.setdefault((dtype, shape), (dtype, shape))
            if tensors.setdefault(name, kind) != kind:
                problems.append(f"{name!r} is repeated, as {tensors[name]} and as {kind}")
        tiles, _, _ = tiles_of(boxes, {name: number for number, name in enumerate(tensors)})
        return cls(tensors, Holding.of(tiles, len(tensors)), dict(ties), problems)


def _is_exclusive(box: Box) -> bool:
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
