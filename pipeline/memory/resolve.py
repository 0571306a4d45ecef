"""Kernels that take the positions in a sparse delta to addresses and absolute values, for every back end."""

from typing import Any

import numpy as np

from refit.pipeline.geometry.tensors import ADDRESS, COL, COL_STEP, COLS, OFFSET, ROW, ROW_STEP, ROWS, RUN, STRIDE
from refit.pipeline.memory.bits import combined, displacement
from refit.pipeline.memory.digest import FOLD, row_key
from refit.pipeline.runtime.jit import inlined, kernel, width_of


@inlined
def _row_and_col(distance: int, stride: int) -> tuple[Any, Any]:
    """Vector units divide only floats, which is exact for 32-bit numbers."""
    row = np.int64(distance / stride)
    return row, np.int64(distance) - row * stride


@inlined
def _reach(span: np.ndarray, positions: np.ndarray) -> tuple[Any, Any]:
    """The start and the end of those of the ascending `positions` from a span's first element to its last."""
    low = np.searchsorted(positions, span[OFFSET])
    high = np.searchsorted(positions, span[OFFSET] + (span[ROWS] - 1) * span[STRIDE] + span[COLS])
    return np.uint64(low), np.uint64(max(low, high))


@kernel
def copies_held(spans: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """For each of the ascending `positions`, how many of the spans hold it."""
    copies = np.zeros(len(positions), np.uint16)
    for span in spans:
        offset, stride, cols = span[OFFSET], span[STRIDE], span[COLS]
        for at in range(*_reach(span, positions)):
            copies[at] += _row_and_col(np.uint32(positions[at] - offset), stride)[1] < cols
    return copies


@kernel
def find(spans: np.ndarray, positions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """The changes that fall in the spans, span by span. No address can lie outside those spans.

    Gives their addresses, the bounds of each span's changes, their distances from their spans' starts, and the values.
    """
    if len(positions) != len(values):
        raise IndexError("a delta needs one value for each position")
    reaches = [_reach(span, positions) for span in spans]
    most = sum([np.int64(high - low) for low, high in reaches])
    addresses, places, picked = np.empty(most, np.int64), np.empty(most, np.uint32), np.empty(most, values.dtype)
    bounds = np.zeros(len(spans) + 1, np.int64)
    count = np.uint64(0)
    for number, span in enumerate(spans):
        offset, stride, rows, cols = span[OFFSET], span[STRIDE], span[ROWS], span[COLS]
        address, row_step, col_step = span[ADDRESS], span[ROW_STEP], span[COL_STEP]
        low, high = reaches[number]
        if len(span) > RUN and span[RUN]:
            for pick in range(low, high):
                distance = np.uint32(positions[pick] - offset)
                row, col = _row_and_col(distance, stride)
                if col < cols and row < rows:
                    addresses[count] = address + displacement(span, row, col)
                    places[count], picked[count] = distance, values[pick]
                    count += np.uint64(1)
        elif stride == cols and (rows == 1 or row_step == cols * col_step):  # the usual case, with no need to divide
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
def combine(
    spans: np.ndarray,
    bounds: np.ndarray,
    places: np.ndarray,
    old: np.ndarray,
    new: np.ndarray,
    op: int,
    keys: np.ndarray,
) -> np.ndarray:
    """Turn `new` from a delta's values into absolute ones. Gives what that adds to each span's digest."""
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
