"""Reshard plans: which parts of which trainer chunks land in one rank's tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refit.pipeline.geometry.layout import Grid, Layout
from refit.pipeline.geometry.tensors import CHUNK, COL, COLS, OFFSET, ROW, ROWS, STRIDE, TENSOR, TILE
from refit.pipeline.runtime.jit import kernel


class Window(NamedTuple):
    """A trainer's chunk that overlaps this rank."""

    rank: int
    chunk: int
    size: int  # elements in the whole chunk
    width: int
    start: int  # its rows of the plan's blocks
    stop: int


@dataclass(frozen=True, eq=False)
class Plan:
    windows: Sequence[Window]
    blocks: np.ndarray


def plan(layout: Layout, tiles: np.ndarray) -> Plan:
    """Intersect `tiles` with every rank's chunks. A pure function, so callers cache it by `layout.structure`."""
    windows: list[Window] = []
    found = [np.empty((0, TILE + 1), np.int64)]
    finder = Finder(tiles, len(layout.schema))
    start = 0
    for rank in range(layout.placement.ranks):
        grid = layout.grid(rank)
        blocks = finder.blocks(grid)
        chunks, firsts, counts = np.unique(blocks[:, CHUNK], return_index=True, return_counts=True)
        columns = (chunks, grid.sizes[chunks], grid.widths[chunks], start + firsts, start + firsts + counts)
        windows += [Window(rank, *row) for row in np.stack(columns, axis=1).tolist()]
        found.append(blocks)
        start += len(blocks)
    return Plan(windows, np.concatenate(found))


class Finder:
    """Local tiles, indexed by tensor and row. A tile whose tensor is negative is left out."""

    def __init__(self, tiles: np.ndarray, tensors: int) -> None:
        self._order = np.lexsort((tiles[:, ROW], tiles[:, TENSOR]))
        self._tiles = tiles[self._order]
        self._bounds = np.searchsorted(self._tiles[:, TENSOR], np.arange(tensors + 1))
        self._tallest = np.zeros(tensors, np.int64)
        kept = self._tiles[self._bounds[0] :]
        np.maximum.at(self._tallest, kept[:, TENSOR], kept[:, ROWS])

    def blocks(self, grid: Grid) -> np.ndarray:
        """The overlaps with `grid`'s pieces, sorted by chunk."""
        given = (grid.pieces, self._tiles, self._bounds, self._tallest)
        blocks = np.empty((_intersect(*given, np.empty((0, TILE + 1), np.int64)), TILE + 1), np.int64)
        _intersect(*given, blocks)
        blocks[:, TILE] = self._order[blocks[:, TILE]]
        return blocks


@kernel
def _intersect(pieces: np.ndarray, tiles: np.ndarray, bounds: np.ndarray, tallest: np.ndarray, out: np.ndarray) -> int:
    """Count the overlaps, and write those that `out` has room for."""
    count = 0
    for piece in pieces:
        tensor, bottom = piece[TENSOR], piece[ROW] + piece[ROWS]
        low, high = bounds[tensor], bounds[tensor + 1]
        while low < high:  # the first tile that could reach down into the piece
            middle = (low + high) // 2
            if tiles[middle, ROW] + tallest[tensor] <= piece[ROW]:
                low = middle + 1
            else:
                high = middle
        for number in range(low, bounds[tensor + 1]):
            tile = tiles[number]
            if tile[ROW] >= bottom:
                break
            row, col = max(piece[ROW], tile[ROW]), max(piece[COL], tile[COL])
            rows = min(bottom, tile[ROW] + tile[ROWS]) - row
            cols = min(piece[COL] + piece[COLS], tile[COL] + tile[COLS]) - col
            if rows > 0 and cols > 0:
                if count < len(out):
                    block = out[count]
                    block[TENSOR], block[ROW], block[ROWS], block[COL], block[COLS] = tensor, row, rows, col, cols
                    block[OFFSET] = piece[OFFSET] + (row - piece[ROW]) * piece[COLS] + col - piece[COL]
                    block[CHUNK], block[STRIDE], block[TILE] = piece[CHUNK], piece[COLS], number
                count += 1
    return count
