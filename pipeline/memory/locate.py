"""From a sparse delta of a trainer's chunk to old and new values at addresses in this rank's memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from refit.pipeline.geometry.tiles import ADDRESS, COL, COL_STEP, COLS, OFFSET, ROW, ROW_STEP, ROWS, STRIDE
from refit.pipeline.memory.bits import combined
from refit.pipeline.memory.digest import FOLD, LANE_KEYS, row_key
from refit.pipeline.runtime.jit import AHEAD, inlined, kernel, pointer, prefetch, steady, width_of


class Located(NamedTuple):
    """The changes that fall in some spans, span by span. No address can lie outside those spans."""

    addresses: np.ndarray
    bounds: np.ndarray  # where each span's start, and the end
    old: np.ndarray
    new: np.ndarray
    digest_changes: np.ndarray  # what replacing `old` by `new` adds to each span's digest


def locate(
    spans: np.ndarray,
    positions: np.ndarray,
    values: np.ndarray,
    op: int,
    take: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> Located:
    """`positions` ascend. `take(addresses, bounds)` gives the old values; without it they are read from host memory."""
    if len(positions) != len(values):
        raise IndexError("a delta needs one value for each position")
    if take is None:
        return Located(*_on_host(spans, positions, values, op, LANE_KEYS))
    addresses, bounds, places, new = _find(spans, positions, values)
    old = take(addresses, bounds) if len(addresses) else new.copy()
    return Located(addresses, bounds, old, new, _combine(spans, bounds, places, old, new, op, LANE_KEYS))


@kernel
def _on_host(
    spans: np.ndarray, positions: np.ndarray, values: np.ndarray, op: int, keys: np.ndarray
) -> tuple[np.ndarray, ...]:
    """One call, because each return from a kernel may have to wait for the GIL."""
    addresses, bounds, places, new = _find(spans, positions, values)
    old = np.empty_like(new)
    for at in range(steady(old)):
        prefetch(addresses[at + AHEAD])
        old[at] = carray(pointer(addresses[at]), 1, old.dtype)[0]
    for at in range(steady(old), np.uint64(len(old))):
        old[at] = carray(pointer(addresses[at]), 1, old.dtype)[0]
    return addresses, bounds, old, new, _combine(spans, bounds, places, old, new, op, keys)


@inlined
def first_from(positions: np.ndarray, position: int) -> int:
    low, high = 0, len(positions)
    while low < high:
        middle = (low + high) // 2
        if positions[middle] < position:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _row_and_col(distance: int, stride: int) -> tuple[Any, Any]:
    """Vector units divide only floats, which is exact for 32-bit numbers."""
    row = np.int64(distance / stride)
    return row, np.int64(distance) - row * stride


@kernel
def _find(spans: np.ndarray, positions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each change's address, its distance from its span's start in the chunk, and its value."""
    ranges = np.empty((len(spans), 2), np.int64)
    most = 0
    for number, span in enumerate(spans):
        low = first_from(positions, span[OFFSET])
        high = first_from(positions, span[OFFSET] + (span[ROWS] - 1) * span[STRIDE] + span[COLS])
        ranges[number, 0], ranges[number, 1] = low, high
        most += max(high - low, 0)
    addresses, places, picked = np.empty(most, np.int64), np.empty(most, np.uint32), np.empty(most, values.dtype)
    bounds = np.zeros(len(spans) + 1, np.int64)
    count = np.uint64(0)
    for number, span in enumerate(spans):
        offset, stride, rows, cols = span[OFFSET], span[STRIDE], span[ROWS], span[COLS]
        address, row_step, col_step = span[ADDRESS], span[ROW_STEP], span[COL_STEP]
        low, high = np.uint64(ranges[number, 0]), np.uint64(max(ranges[number, 0], ranges[number, 1]))
        if stride == cols and (rows == 1 or row_step == cols * col_step):  # the usual case, with no need to divide
            for at in range(high - low):
                distance = np.uint32(positions[low + at] - offset)
                addresses[count + at] = address + np.int64(distance) * col_step
                places[count + at], picked[count + at] = distance, values[low + at]
            count += high - low
        else:
            for pick in range(low, high):
                distance = np.uint32(positions[pick] - offset)
                row, col = _row_and_col(distance, stride)
                addresses[count] = address + row * row_step + col * col_step
                places[count], picked[count] = distance, values[pick]
                count += np.uint64((col < cols) & (row < rows))
        bounds[number + 1] = count
    if bounds[-1] < most:  # these two are kept until the install
        addresses, picked = addresses[: bounds[-1]].copy(), picked[: bounds[-1]].copy()
    return addresses, bounds, places, picked


@kernel
def _combine(
    spans: np.ndarray,
    bounds: np.ndarray,
    places: np.ndarray,
    old: np.ndarray,
    new: np.ndarray,
    op: int,
    keys: np.ndarray,
) -> np.ndarray:
    """Turn `new` from a delta's values into absolute ones. Gives digest changes. Both loops are fit for vectors."""
    for at in range(np.uint64(len(new))):
        new[at] = combined(old[at], new[at], op)
    out = np.empty(len(spans), np.uint64)
    low, fold, lanes = np.uint64(0xFFFF), np.uint64(FOLD), max(width_of(old) // 2, 1)
    for number, span in enumerate(spans):
        total, top, left, stride = np.uint64(0), span[ROW], span[COL], span[STRIDE]
        for at in range(np.uint64(bounds[number]), np.uint64(bounds[number + 1])):
            row, col = _row_and_col(places[at], stride)
            before, after = np.uint64(old[at]), np.uint64(new[at])
            lane, inner = np.uint64((left + col) * lanes), np.uint64(0)
            for part in range(lanes):
                shift = np.uint64(16 * part)
                step = ((after >> shift) & low) - ((before >> shift) & low)
                inner += step * np.uint64(keys[(lane + np.uint64(part)) % fold])
            total += inner * row_key(top + row, lane // fold)
        out[number] = total
    return out
