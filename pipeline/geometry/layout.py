"""A layout: the tensors, the tiles that each trainer rank publishes, and how those are cut into chunks.

The rule that cuts tiles into chunks is part of the stored format: readers repeat it.

A layout may have bands: equal parts of each tensor's rows or columns. Band k of every tensor goes into the same chunks,
which are then all that tensor-parallel rank k needs. A wrong guess at an engine's split costs bytes, and nothing else.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property

import numpy as np
import xxhash

from refit.pipeline.errors import ConfigError, whole_number
from refit.pipeline.geometry.placement import Placement
from refit.pipeline.geometry.tensors import CHUNK, COL, COLS, OFFSET, ROW, ROWS, TENSOR, Schema, matrix

MAX_BANDS = 64
_USUAL_BANDS = 8  # engines seldom split a tensor over more ranks than one host has devices
_EXPERT, _LAYER = re.compile(r"experts\.([0-9]{1,9})\."), re.compile(r"(?:^|\.)([0-9]{1,9})\.")
SMALL = 8  # a tile of under 1/8 of a chunk shares its chunk with others
SMALL_IN_A_BAND = 2  # else cutting a tensor into bands would multiply its records


class Split(IntEnum):
    """How engines are expected to share a tensor out. The values are stored."""

    ROWS = 0
    COLUMNS = 1
    REPLICATED = 2  # every rank has all of it
    EXPERT = 3  # one rank has all of it


@dataclass(frozen=True, eq=False)
class Bands:
    """The part of a layout that format 2 adds. Each array has a value for each tensor."""

    count: int
    splits: np.ndarray
    groups: np.ndarray  # tensors are packed in this order, and by name within a group
    lengths: np.ndarray  # of the dimension that is cut

    @classmethod
    def of(cls, schema: Schema, count: int, splits: Sequence[int], groups: Sequence[int]) -> "Bands":
        lengths = [matrix(shape)[split == Split.COLUMNS] for shape, split in zip(schema.shapes, splits, strict=True)]
        return cls(count, *(np.array(values, np.int64) for values in (splits, groups, lengths)))

    def arrange(self, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One rank's tiles, cut at the bands' edges and in the order of packing; and the lane of each.

        Tiles of different lanes never share a chunk. There is a lane for each band, and then one for each split that
        is not cut.
        """
        splits = self.splits[tiles[:, TENSOR]]
        uncut = splits >= Split.REPLICATED
        parts, lanes = [tiles[uncut]], [self.count + splits[uncut] - Split.REPLICATED]
        for split, first in ((Split.ROWS, ROW), (Split.COLUMNS, COL)):
            chosen = tiles[splits == split]
            lengths = self.lengths[chosen[:, TENSOR]]
            for band in range(self.count):
                start = np.maximum(chosen[:, first], lengths * band // self.count)
                stop = np.minimum(chosen[:, first] + chosen[:, first + 1], lengths * (band + 1) // self.count)
                part = chosen[inside := start < stop]
                part[:, first], part[:, first + 1] = start[inside], (stop - start)[inside]
                parts.append(part)
                lanes.append(np.full(len(part), band))
        tiles, lane = np.concatenate(parts), np.concatenate(lanes)
        order = np.lexsort((tiles[:, TENSOR], self.groups[tiles[:, TENSOR]], lane))
        return tiles[order], lane[order]


@dataclass(frozen=True)
class BandSettings:
    """The `layout` node of the configuration. Tensors are known by any dot-separated part of their names."""

    bands: int | None = None
    by_column: Sequence[str] = ()
    replicated: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.bands is not None:
            whole_number("layout.bands", self.bands, 1, MAX_BANDS)
        for key, parts in (("by_column", self.by_column), ("replicated", self.replicated)):
            if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
                raise ConfigError(f"layout.{key} is {parts!r}; it must be a list of names, such as [o_proj,down_proj].")

    def count(self, model_bytes: int, ranks: int, chunk_bytes: int, memory_bytes: int) -> int:
        """Each band costs a rank a record, and while an iterator is read an open chunk. So small models get fewer."""
        if self.bands is not None:
            return int(self.bands)
        count = _USUAL_BANDS if ranks > 1 else 1
        while count > 1 and (8 * model_bytes < ranks * count * chunk_bytes or memory_bytes < 8 * count * chunk_bytes):
            count //= 2
        return count

    def choose(self, schema: Schema, count: int, streamed: bool = False) -> Bands:
        """An expert's tensors lie together across layers, unless that would keep all chunks of a stream open."""
        splits, groups = [], []
        for name, shape in zip(schema.names, schema.shapes, strict=True):
            expert = _EXPERT.search(name)
            splits.append(Split.EXPERT if expert else self._split(set(name.split(".")), shape))
            number = expert if expert and not streamed else _LAYER.search(name)
            groups.append(int(number[1]) if number else 0)
        return Bands.of(schema, count, splits, groups)

    def _split(self, parts: set[str], shape: Sequence[int]) -> Split:
        if len(shape) < 2 or not parts.isdisjoint(self.replicated):
            return Split.REPLICATED
        return Split.COLUMNS if len(shape) == 2 and not parts.isdisjoint(self.by_column) else Split.ROWS


@dataclass(frozen=True, eq=False)
class Grid:
    """A chunk is flat: its pieces one after another, each row by row, all with elements of one width."""

    pieces: np.ndarray  # sorted by chunk, then offset
    bounds: np.ndarray  # where each chunk's pieces start, and the end
    sizes: np.ndarray  # elements in each chunk
    widths: np.ndarray  # bytes in an element of each chunk

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each chunk's first byte when all lie in one buffer, on cache-line bounds; last, that buffer's size."""
        return np.concatenate([[0], np.cumsum(-(-self.sizes * self.widths // 64) * 64)])

    def pieces_of(self, chunk: int) -> np.ndarray:
        return self.pieces[self.bounds[chunk] : self.bounds[chunk + 1]]


def cut(tiles: np.ndarray, widths: np.ndarray, chunk_bytes: int, pack: bool, bands: Bands | None = None) -> Grid:
    """Cut large tiles into runs of whole rows (or parts of a very long row), and with `pack` join small ones."""
    tiles, lanes = bands.arrange(tiles) if bands else (tiles, np.zeros(len(tiles), np.int64))
    tile_widths, rows, cols = widths[tiles[:, TENSOR]], tiles[:, ROWS], tiles[:, COLS]
    room = chunk_bytes // tile_widths
    small = pack & (rows * cols * np.where(lanes < (bands.count if bands else 0), SMALL_IN_A_BAND, SMALL) < room)
    count = np.where(cols > room, rows * -(-cols // room), -(-rows // np.maximum(room // cols, 1))).sum()
    pieces = np.empty((count, CHUNK + 1), np.int64)
    chunks = _compiled_cut()(tiles, np.column_stack([lanes, tile_widths, room, small]), pieces)
    pieces = pieces[np.argsort(pieces[:, CHUNK], kind="stable")]
    bounds = np.searchsorted(pieces[:, CHUNK], np.arange(chunks + 1))
    last = pieces[bounds[1:] - 1]
    return Grid(pieces, bounds, last[:, OFFSET] + last[:, ROWS] * last[:, COLS], widths[last[:, TENSOR]])


@cache
def _compiled_cut() -> Callable[..., int]:
    from refit.pipeline.runtime.jit import kernel  # here, so that reading a history does not import numba

    return kernel(_cut)


def _cut(tiles: np.ndarray, traits: np.ndarray, pieces: np.ndarray) -> int:
    """For each tile, `traits` has its lane, its elements' width, how many fit a chunk, and whether it shares one."""
    shared = np.full(9, -1)  # by width, the chunk that takes small tiles
    used = np.zeros(9, np.int64)
    count = chunks = 0
    for number, tile in enumerate(tiles):
        lane, width, room, small = traits[number]
        if number and lane != traits[number - 1, 0]:
            shared[:] = -1
        rows, cols = tile[ROWS], tile[COLS]
        height = max(room // cols, 1)
        for row in range(0, rows, height):
            for col in range(0, cols, room):
                piece = pieces[count]
                count += 1
                piece[TENSOR], piece[ROW], piece[COL] = tile[TENSOR], tile[ROW] + row, tile[COL] + col
                piece[ROWS], piece[COLS] = min(height, rows - row), min(room, cols - col)
                if small:
                    if shared[width] < 0 or used[width] + rows * cols > room:
                        shared[width], used[width] = chunks, 0
                        chunks += 1
                    piece[CHUNK], piece[OFFSET] = shared[width], used[width]
                    used[width] += rows * cols
                else:
                    piece[CHUNK], piece[OFFSET] = chunks, 0
                    chunks += 1
    return chunks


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


def lay_out(schema: Schema, claimed: Placement, chunk_bytes: int, whole_tensors: bool) -> Layout:
    """Share out the publishing. With `whole_tensors`, each tensor goes to one rank, and has chunks of its own."""
    candidates = claimed.entire(schema) if whole_tensors else claimed
    return Layout(schema, candidates.without_replicas(schema), chunk_bytes, packed=not whole_tensors)
