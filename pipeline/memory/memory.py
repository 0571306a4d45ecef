"""One rank's live tensors as a table of tiles, where a trainer's changes land in them, and what a back end must do."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from operator import itemgetter
from typing import Protocol

import numpy as np
import torch

from refit.pipeline.errors import ConflictError, InstallError, WeightsError
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.plan import Plan, plan
from refit.pipeline.geometry.tensors import COLS, ROWS, STRIDE, TENSOR, TILE, Schema, Shard, box_of, listed, rectangles
from refit.pipeline.memory.bits import address_of, cut, place, runs, view_key
from refit.pipeline.memory.chunk import SPARSE, Delta
from refit.pipeline.memory.digest import mix
from refit.pipeline.runtime.spool import DEVICE_BYTES, Spool
from refit.pipeline.runtime.threads import ThreadPools

_GROUP_BYTES = 16 << 20  # of one task, when all of memory is read

_ROUTINGS = 3  # how many layouts' routings are kept


class Write(Protocol):
    """A part of an install. Once applied, it holds the bits that it replaced."""

    def apply(self) -> None:
        """Write and read back. `ConflictError` if memory was not as staged; `InstallError` if it did not take."""

    def undo(self) -> None:
        """Put back whatever `apply` wrote, even if it raised."""


def check_write(moved: object = False, wrong: object = False) -> None:
    """Raise if a write found other old bits than were staged (`moved`), or read back other new ones (`wrong`)."""
    if moved:
        raise ConflictError("the weights changed between stage and install")
    if wrong:
        raise InstallError("the weights that were read back are not those that were written")


@dataclass(frozen=True, eq=False)
class Resolved:
    """One chunk's part of an install."""

    write: Write | None
    tiles: np.ndarray
    changes: np.ndarray  # what the write adds to the digests of those tiles
    changed_bytes: int


class Memory(ABC):
    """Holds on to the shards' storage, so that its addresses stay valid unless that storage itself is resized."""

    pinned = False  # whether host buffers that it fills should be pinned
    merged_share = 1 / SPARSE  # if deltas list more of a chunk than this, applying them to a copy of it is cheaper
    device_bytes = DEVICE_BYTES  # the most device memory that it may take; its owner sets this from the context

    def __init__(self, schema: Schema, shards: Sequence[Shard]) -> None:
        """Every shard is a valid box of a tensor in `schema`."""
        self.schema, self.shards = schema, shards
        self.tensors = [shard.tensor.detach() for shard in shards]
        self._addresses = self._addresses_now()
        rows = []
        for owner, (shard, tensor) in enumerate(zip(shards, self.tensors, strict=True)):
            number, size, strides = schema.index[shard.name], tuple(tensor.shape), tensor.stride()
            width, offset = tensor.itemsize, shard.offset or (0,) * len(size)
            expanded = 0 in strides and any(n > 1 and not stride for n, stride in zip(size, strides, strict=True))
            if expanded and not shard.scatter:
                raise WeightsError(f"install: {shard.name!r} is an expanded view, whose elements share memory.")
            address, step = tensor.data_ptr(), strides[-1] if size and (size[-1] > 1 or shard.scatter) else 1
            for rectangle, distance, down in rectangles(schema.shapes[number], offset, size, strides):
                rows.append((number, *rectangle, address + distance * width, down * width, step * width, owner))
        unique = {row[:-1]: row for row in rows}  # tied names are one tile
        table = np.array(list(unique.values()), np.int64).reshape(-1, 9)
        self.tiles = np.ascontiguousarray(table[:, :5])
        self.places = table[:, 5:8]  # address, row step and column step of each tile
        self.owners = table[:, 8]  # the shard of each tile
        self.widths = schema.widths[self.tiles[:, TENSOR]]
        self.offsets = np.empty(0, np.int64)  # of the rows and columns of scattered shards; spans point into it
        if scattered := [tile for tile, owner in enumerate(self.owners.tolist()) if shards[owner].scatter]:
            self._add_offsets(scattered)

    def _add_offsets(self, scattered: Sequence[int]) -> None:
        """Extend `places` by the columns of scattered spans. Tiles that are scattered alike share their offsets."""
        starts: dict[object, int] = {}
        parts, length, extra = [], 0, np.zeros((len(self.tiles), 3), np.int64)
        for tile in scattered:
            scatter, width = self.shards[self.owners[tile]].scatter, int(self.widths[tile])
            assert scatter is not None
            _, top, rows, left, cols = self.tiles[tile].tolist()
            if (key := (scatter, width, rows)) not in starts:
                starts[key], length = length, length + rows + cols
                # A tile has more rows than its scatter if it joins matrices of one row each.
                parts += [np.resize(scatter.rows, rows) * width, scatter.cols * width]
            extra[tile] = starts[key] - top, starts[key] + rows - left, gcd(scatter.run, left)
        self.offsets = np.concatenate(parts)
        extra[scattered, :2] = address_of(self.offsets) + 8 * extra[scattered, :2]
        self.places = np.column_stack([self.places, extra])

    def moved(self) -> bool:
        """Whether a shard's tensor now lies elsewhere, as after `.data = ...` or a resize of its storage."""
        return self._addresses_now() != self._addresses

    def _addresses_now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, map(itemgetter(1), self.shards)))

    def measure(self, workers: ThreadPools) -> np.ndarray:
        """The digest of every tile, from one read of all of it."""
        groups = self._read_groups
        return self._by_tile([group[:, TILE] for group in groups], workers.map(self.digest, groups))

    def _by_tile(self, tiles: Sequence[np.ndarray], terms: Sequence[np.ndarray]) -> np.ndarray:
        sums = np.zeros(len(self.tiles), np.uint64)
        if tiles:
            np.add.at(sums, np.concatenate(tiles), np.concatenate(terms))
        return sums

    def whole_spans(self) -> np.ndarray:
        """Each tile as one span."""
        blocks = np.zeros((len(self.tiles), TILE + 1), np.int64)
        blocks[:, :5], blocks[:, STRIDE], blocks[:, TILE] = self.tiles, self.tiles[:, COLS], np.arange(len(blocks))
        return place(blocks, self.tiles, self.places)

    @cached_property
    def _read_groups(self) -> list[np.ndarray]:
        """All tiles as spans, in groups of one element width and a few megabytes."""
        groups, whole = [], self.whole_spans()
        for width in np.unique(self.widths).tolist():
            spans, _ = cut(whole[self.widths == width], _GROUP_BYTES // width)
            groups += [spans[run] for run in runs(spans[:, ROWS] * spans[:, COLS] * width, _GROUP_BYTES)]
        return groups

    def finish(self, parts: Sequence[Resolved], spool: Spool, workers: ThreadPools) -> tuple[list[Write], np.ndarray]:
        """The writes of a whole install, ready for the pause, and what they add to the digest of each tile."""
        changes = self._by_tile([part.tiles for part in parts], [part.changes for part in parts])
        return self.ready([part.write for part in parts if part.write]), changes

    def settle(self) -> None:  # noqa: B027
        """Wait for all work that is queued on the devices. Called only while the engine is paused."""

    # In each call, the spans have one element width.

    @abstractmethod
    def digest(self, spans: np.ndarray) -> np.ndarray:
        """The digest of each span."""

    @abstractmethod
    def read(self, spans: np.ndarray, out: np.ndarray) -> None:
        """Copy each span to its place in the flat array `out`."""

    @abstractmethod
    def resolve(self, spans: np.ndarray, delta: Delta, spool: Spool) -> Resolved:
        """The write that a sparse delta comes to, given what the spans hold now. Work may be left to `finish`."""

    @abstractmethod
    def dense(self, spans: np.ndarray, values: np.ndarray, digests: np.ndarray) -> Write:
        """A write of whole spans from the flat array `values`, which it takes over. Each has its own place there."""

    def ready(self, writes: list[Write]) -> list[Write]:
        """Do whatever shortens the pause."""
        return writes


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
        self._routings: dict[str, Plan] = {}

    def routing(self, layout: Layout) -> Plan:
        """Where the chunks of a trainer's layout land in this memory. The plan's blocks are spans."""
        if layout.structure not in self._routings:
            made = plan(layout, self._tiles)
            routing = Plan(made.windows, place(made.blocks, self.memory.tiles, self.memory.places))
            self._routings = dict([*self._routings.items(), (layout.structure, routing)][-_ROUTINGS:])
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


def replica_factors_of(tiles: np.ndarray, placement: Placement, rank: int) -> np.ndarray:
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


def _storage(shard: Shard) -> object:
    return view_key(shard.tensor) if shard.tensor.numel() else id(shard.tensor)


def uncovered(placement: Placement, schema: Schema, ignores: Callable[[str], bool]) -> tuple[np.ndarray, list[str]]:
    """Flags the tensors that the engine may leave out, and names those that its ranks do not hold in full."""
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
