"""Arithmetic on tables of spans: placing them in memory, cutting them, and sharing them out."""

from collections.abc import Iterator

import numpy as np

from refit.pipeline.geometry.tiles import ADDRESS, COL, COL_STEP, COLS, OFFSET, ROW, ROW_STEP, ROWS, STRIDE, TILE


def place(blocks: np.ndarray, tiles: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Add to each block where it is, given the address and steps of the tiles that the blocks lie in."""
    tile, where = tiles[blocks[:, TILE]], places[blocks[:, TILE]]
    spans = np.empty((len(blocks), COL_STEP + 1), np.int64)
    spans[:, : TILE + 1] = blocks[:, : TILE + 1]
    spans[:, ADDRESS] = where[:, 0] + (blocks[:, ROW] - tile[:, ROW]) * where[:, 1]
    spans[:, ADDRESS] += (blocks[:, COL] - tile[:, COL]) * where[:, 2]
    spans[:, ROW_STEP], spans[:, COL_STEP] = where[:, 1], where[:, 2]
    return spans


def starts(sizes: np.ndarray) -> np.ndarray:
    """Where each item starts, when they lie one after another."""
    return np.cumsum(sizes) - sizes


def runs(costs: np.ndarray, room: float) -> Iterator[slice]:
    """Consecutive items whose costs add up to at most `room`, or a single item."""
    ends, start = np.cumsum(costs), 0
    while start < len(ends):
        stop = max(int(np.searchsorted(ends, ends[start] - costs[start] + room, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def cut(spans: np.ndarray, limit: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """Runs of whole rows, or parts of a very long row, of at most `limit` elements; and the span that each is from."""
    most = np.broadcast_to(limit, len(spans))
    height, across = np.maximum(most // spans[:, COLS], 1), -(-spans[:, COLS] // most)
    counts = -(-spans[:, ROWS] // height) * across
    origins = np.repeat(np.arange(len(spans)), counts)
    parts, height, across, most = spans[origins], height[origins], across[origins], most[origins]
    number = np.arange(len(origins)) - starts(counts)[origins]
    down, right = number // across * height, number % across * most
    parts[:, ROW] += down
    parts[:, COL] += right
    parts[:, ROWS], parts[:, COLS] = np.minimum(parts[:, ROWS] - down, height), np.minimum(parts[:, COLS] - right, most)
    parts[:, OFFSET] += down * parts[:, STRIDE] + right
    parts[:, ADDRESS] += down * parts[:, ROW_STEP] + right * parts[:, COL_STEP]
    return parts, origins
