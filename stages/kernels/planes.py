"""Integers as byte planes: all the lowest bytes, then all the next. Alike bytes compress better side by side."""

from typing import Any

import numpy as np

from refit.pipeline.jit import inlined, kernel

PLAIN, ZIGZAG, ROTATED = range(3)  # what is done to each value first


@inlined
def _top(values: np.ndarray) -> Any:
    return np.uint64(8 * values.itemsize - 1)


@kernel
def split(values: np.ndarray, how: int) -> tuple[np.ndarray, int]:
    """A row for each byte of the elements, and a bit for each row that is not all zero.

    ZIGZAG makes small differences of either sign small numbers. ROTATED moves the sign to the lowest bit, which gives
    the exponent of bfloat16 and float32 a byte of its own.
    """
    planes = np.empty((values.itemsize, len(values)), np.uint8)
    one, kind = np.uint64(1), values.dtype.type
    present = 0
    for plane in range(values.itemsize):
        row, shift = planes[plane], np.uint64(8 * plane)
        if how == PLAIN:
            for at in range(len(values)):
                row[at] = kind(values[at] >> shift)
        elif how == ZIGZAG:
            for at in range(len(values)):
                row[at] = kind(kind(values[at] << one) ^ kind(np.uint64(0) - (values[at] >> _top(values)))) >> shift
        else:
            for at in range(len(values)):
                row[at] = kind(kind(values[at] << one) | kind(values[at] >> _top(values))) >> shift
        seen = np.uint8(0)
        for at in range(len(row)):
            seen = np.uint8(seen | row[at])
        present |= (seen != 0) << plane
    return planes, present


@kernel
def merge(plane: np.ndarray, byte: int, values: np.ndarray) -> None:
    """Add one plane to `values`, which start as zeros."""
    if len(plane) != len(values):
        raise IndexError("a plane needs one byte for each value")
    kind, shift = values.dtype.type, np.uint64(8 * (byte % values.itemsize))
    for at in range(len(values)):
        values[at] |= kind(np.uint64(plane[at]) << shift)


@kernel
def restore(values: np.ndarray, how: int) -> None:
    """Undo, in place, what `split` did first."""
    one, kind = np.uint64(1), values.dtype.type
    if how == ZIGZAG:
        for at in range(len(values)):
            values[at] = kind(values[at] >> one) ^ kind(np.uint64(0) - (values[at] & one))
    elif how == ROTATED:
        for at in range(len(values)):
            values[at] = kind(values[at] >> one) | kind(values[at] << _top(values))


@kernel
def gaps_of(positions: np.ndarray) -> np.ndarray:
    """How many elements are skipped before each position."""
    gaps = np.empty(len(positions), np.uint32)
    if len(positions):
        gaps[0] = positions[0]
    for at in range(1, len(positions)):
        gaps[at] = positions[at] - positions[at - 1] - 1
    return gaps


@kernel
def to_positions(gaps: np.ndarray) -> int:
    """Turn gaps into positions, in place. Gives the end of the last, which the caller checks against the chunk."""
    end: Any = 0
    for at in range(len(gaps)):
        end += np.int64(gaps[at]) + 1
        gaps[at] = end - 1
    return end
