"""Integers as byte planes: all the lowest bytes, then all the next. Alike bytes compress better side by side."""

from typing import Any

import numpy as np

from refit.pipeline.runtime.jit import inlined, kernel

PLAIN, ZIGZAG, ROTATED = range(3)  # what is done to each value first


@inlined
def _top(values: np.ndarray) -> Any:
    return np.uint64(8 * values.itemsize - 1)


@kernel
def split(values: np.ndarray, how: int, positions: np.ndarray) -> tuple[np.ndarray, int]:
    """A row for each byte of the values, then four for the gaps between `positions` if there are any.

    Also gives a bit for each row that is not all zero. ZIGZAG makes small differences of either sign small numbers.
    ROTATED moves the sign to the lowest bit, which gives the exponent of bfloat16 and float32 a byte of its own.
    """
    if len(positions) not in (0, len(values)):
        raise IndexError("a delta needs one value for each position")
    planes = np.empty((values.itemsize + 4 * (len(positions) > 0), len(values)), np.uint8)
    one, kind, present = np.uint64(1), values.dtype.type, 0
    for plane, row in enumerate(planes):
        shift = np.uint64(8 * plane)
        if plane >= values.itemsize:  # a gap is how many elements are skipped before a position
            shift = np.uint64(8 * (plane - values.itemsize))
            row[0], later, rest = positions[0] >> shift, positions[1:], row[1:]
            for at in range(len(rest)):
                rest[at] = np.uint32(later[at] - positions[at] - one) >> shift
        elif how == PLAIN:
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
def join(planes: tuple[np.ndarray, ...], how: int, values: np.ndarray, positions: np.ndarray) -> int:
    """Undo `split`, into `values` and `positions`. There are four more planes than bytes; an empty one is all zero.

    Gives the end of the last position, which the caller checks against the chunk.
    """
    _merge(planes, 0, values)
    _merge(planes, values.itemsize, positions)
    one, kind = np.uint64(1), values.dtype.type
    if how == ZIGZAG:
        for at in range(len(values)):
            values[at] = kind(values[at] >> one) ^ kind(np.uint64(0) - (values[at] & one))
    elif how == ROTATED:
        for at in range(len(values)):
            values[at] = kind(values[at] >> one) | kind(values[at] << _top(values))
    end: Any = 0
    for at in range(len(positions)):
        end += np.int64(positions[at]) + 1
        positions[at] = end - 1
    return end


@kernel
def _merge(planes: tuple[np.ndarray, ...], first: int, out: np.ndarray) -> None:
    kind = out.dtype.type
    for at in range(len(out)):
        out[at] = 0
    for byte in range(out.itemsize):
        plane, shift = planes[first + byte], np.uint64(8 * byte)
        if len(plane) not in (0, len(out)):
            raise IndexError("a plane needs one byte for each value")
        for at in range(len(plane)):
            out[at] |= kind(np.uint64(plane[at]) << shift)
