"""Bands: cutting a trainer's tiles where inference engines split them, so that a rank reads little but its share.

A tensor is cut into equal bands of rows or of columns. Band k of every tensor goes into the same chunks, which are
then all that tensor-parallel rank k needs of them. A wrong guess at an engine's split costs bytes, and nothing else.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from refit.pipeline.errors import ConfigError
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.tiles import COL, ROW, TENSOR, matrix
from refit.pipeline.runtime.checks import whole_number

MAX_BANDS = 64
_USUAL_BANDS = 8  # engines seldom split a tensor over more ranks than one host has devices
_EXPERT, _LAYER = re.compile(r"experts\.([0-9]{1,9})\."), re.compile(r"(?:^|\.)([0-9]{1,9})\.")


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
