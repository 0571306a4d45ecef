"""The encode stage's base class, and its default: gaps and values as byte planes, each compressed on its own.

A plane holds all the lowest bytes, or all the next, and so on. Alike bytes compress better side by side.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from refit.pipeline.errors import IntegrityError
from refit.pipeline.memory.bits import UNSIGNED
from refit.pipeline.memory.chunk import Delta, Op, Record
from refit.pipeline.runtime.jit import inlined, kernel
from refit.pipeline.stage import Stage
from refit.pipeline.store import Buffer
from refit.stages.backends import compression as codecs

PLAIN, ZIGZAG, ROTATED = range(3)  # what is done to each value first

# A record's header has three fields: the op, plus _SPARSE if there are positions, plus _METHOD times the compression's
# number; a bit for each plane that is not all zero; and the number of values. Those planes' sizes and bytes follow.
_HEAD = struct.Struct("<BHI")
_SPARSE, _METHOD = 4, 8
_TRANSFORMS = {Op.SET: ROTATED, Op.ADD: ZIGZAG, Op.XOR: PLAIN}
_EVERY, _ZERO = np.empty(0, np.uint32), np.frombuffer(b"", np.uint8)  # no positions; a plane of zeros


class Encoder(Stage):
    """Turns a `Delta` into a `Record`, and back. A subscriber needs a stage of the same `name` in its graph.

    The publisher calls `__call__(delta)` for each chunk, and the generator calls `decode` for each record that is not
    empty, both on worker threads. Decoding must give back exactly the trainer's bits. The publisher checks that
    before it commits, unless the classes of both the diff and the encoder set `lossless`, as the built-in ones do.
    """

    slot = "encode"
    name: str  # stored in manifests
    needs_base = False  # whether `decode` calls `base`

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        """The delta in a record of a chunk with `size` elements of `width` bytes. `data` is not trusted.

        `base` gives the chunk's bits before the change, and is None in a full version.
        """
        raise NotImplementedError


class PlanesEncode(Encoder):
    """Takes any delta. `compression` is zstd, lz4 or none; `level` is zstd's."""

    name = "planes"
    lossless = True

    def __init__(self, compression: str = "zstd", level: int = 1) -> None:
        codecs.check(compression, level)
        self.compression, self.level = compression, level

    def __call__(self, delta: Delta) -> Record:
        if not len(delta.values):
            return Record(b"")
        rows, present = split_planes(
            delta.values, _TRANSFORMS[delta.op], _EVERY if delta.positions is None else delta.positions
        )
        bodies = [self._compress(row) for number, row in enumerate(rows) if present >> number & 1]
        kind = delta.op + _SPARSE * (delta.positions is not None) + _METHOD * codecs.METHODS.index(self.compression)
        sizes = struct.pack(f"<{len(bodies)}I", *map(len, bodies))
        return Record(b"".join([_HEAD.pack(kind, present, len(delta.values)), sizes, *bodies]))  # type: ignore[list-item]

    def _compress(self, plane: np.ndarray) -> Buffer:
        """A plane that does not shrink is stored as it is, and known by its size."""
        if self.compression == "none":
            return plane
        packed = codecs.compress(plane, self.compression, self.level, noisy=True)
        return packed if len(packed) < len(plane) else plane

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        try:
            kind, present, count = _HEAD.unpack_from(data)  # type: ignore[arg-type]
            sizes = struct.unpack_from(f"<{present.bit_count()}I", data, _HEAD.size)  # type: ignore[arg-type]
            op, sparse, method = Op(kind % _SPARSE), bool(kind & _SPARSE), codecs.METHODS[kind // _METHOD]
        except (struct.error, ValueError, IndexError):
            raise IntegrityError("its header is cut off or unknown") from None
        start = _HEAD.size + 4 * len(sizes)
        if (
            count > size
            or (count < size and not sparse)
            or present >> (width + 4 * sparse)
            or start + sum(sizes) != len(data)
        ):
            raise IntegrityError("its header does not fit its chunk or its length")
        rows = [_ZERO] * (width + 4)
        for number, stored in zip((n for n in range(len(rows)) if present >> n & 1), sizes, strict=True):
            body = data[start : start + stored]
            rows[number] = body if stored == count else codecs.decompress(body, method, count)
            rows[number].flags.writeable = False  # the kernel takes arrays of one type
            start += stored
        values, positions = np.empty(count, UNSIGNED[width]), np.empty(count * sparse, np.uint32)
        if join_planes(tuple(rows), _TRANSFORMS[op], values, positions) > size:
            raise IntegrityError("it has a position outside its chunk")
        return Delta(size, values, positions if sparse else None, op)


@inlined
def _sign_bit(values: np.ndarray) -> Any:
    return np.uint64(8 * values.itemsize - 1)


@kernel
def split_planes(values: np.ndarray, how: int, positions: np.ndarray) -> tuple[np.ndarray, int]:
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
                row[at] = (
                    kind(kind(values[at] << one) ^ kind(np.uint64(0) - (values[at] >> _sign_bit(values)))) >> shift
                )
        else:
            for at in range(len(values)):
                row[at] = kind(kind(values[at] << one) | kind(values[at] >> _sign_bit(values))) >> shift
        seen = np.uint8(0)
        for at in range(len(row)):
            seen = np.uint8(seen | row[at])
        present |= (seen != 0) << plane
    return planes, present


@kernel
def join_planes(planes: tuple[np.ndarray, ...], how: int, values: np.ndarray, positions: np.ndarray) -> int:
    """Undo `split_planes`, into `values` and `positions`. The last four planes are gaps; an empty one is all zero.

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
            values[at] = kind(values[at] >> one) | kind(values[at] << _sign_bit(values))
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
