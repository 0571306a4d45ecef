"""Our own encoding: gaps and values as byte planes, each compressed by itself."""

import struct
from collections.abc import Callable

import numpy as np

from refit.pipeline.contracts.publishing import Encoder
from refit.pipeline.errors import IntegrityError
from refit.pipeline.memory.bits import UNSIGNED
from refit.pipeline.memory.chunk import Delta, Op, Record
from refit.pipeline.store import Buffer
from refit.stages.kernels import compression as codecs
from refit.stages.kernels import planes

# The op, with 4 added if there are positions and 8 times the compression; the planes that are not all zero; the values.
_HEAD = struct.Struct("<BHI")
_SPARSE, _METHOD = 4, 8
_FIRST = {Op.SET: planes.ROTATED, Op.ADD: planes.ZIGZAG, Op.XOR: planes.PLAIN}
_EVERY, _ZERO = np.empty(0, np.uint32), np.frombuffer(b"", np.uint8)  # no positions; a plane of zeros


class PlanesEncode(Encoder):
    """Takes any delta. `compression` is zstd, lz4 or none; `level` is zstd's."""

    name = "planes"

    def __init__(self, compression: str = "zstd", level: int = 1) -> None:
        codecs.check(compression, level)
        self.compression, self.level = compression, level

    def __call__(self, delta: Delta) -> Record:
        if not len(delta.values):
            return Record(b"")
        rows, present = planes.split(
            delta.values, _FIRST[delta.op], _EVERY if delta.positions is None else delta.positions
        )
        bodies = [self._squeeze(row) for number, row in enumerate(rows) if present >> number & 1]
        kind = delta.op + _SPARSE * (delta.positions is not None) + _METHOD * codecs.METHODS.index(self.compression)
        sizes = struct.pack(f"<{len(bodies)}I", *map(len, bodies))
        return Record(b"".join([_HEAD.pack(kind, present, len(delta.values)), sizes, *bodies]))  # type: ignore[list-item]

    def _squeeze(self, plane: np.ndarray) -> Buffer:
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
        if planes.join(tuple(rows), _FIRST[op], values, positions) > size:
            raise IntegrityError("it has a position outside its chunk")
        return Delta(size, values, positions if sparse else None, op)
