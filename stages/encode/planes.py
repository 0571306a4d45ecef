"""The encode stage's base class, and its default: gaps and values as byte planes, each compressed on its own."""

import struct
from collections.abc import Callable

import numpy as np

from refit.pipeline.errors import IntegrityError
from refit.pipeline.memory.chunk import GAP_BYTES, NO_PLANE, Delta, Op, Planes, Record, presence
from refit.pipeline.stage import Stage
from refit.pipeline.store import Buffer
from refit.stages.backends.compression import FEW_SYMBOLS, METHODS, NOISY, check, compress, decompress

# A record's header has three fields: the op, plus _SPARSE if there are positions, plus _METHOD times the compression's
# number; a bit for each plane that is not all zero; and the number of values. Those planes' sizes and bytes follow.
_HEAD = struct.Struct("<BHI")
_SPARSE, _METHOD = 4, 8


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
        check(compression, level)
        self.compression, self.level = compression, level

    def __call__(self, delta: Delta) -> Record:
        if not delta.count:
            return Record(b"")
        rows = Planes.of(delta).rows
        steps = rows[0] if delta.sparse and delta.op is Op.ADD else None  # most are one up or one down
        # A plane that does not shrink is stored as it is, and known by its size.
        bodies = [min(row, self._packed(row, row is steps), key=len) for row in rows if len(row)]
        kind = delta.op + _SPARSE * delta.sparse + _METHOD * METHODS.index(self.compression)
        sizes = struct.pack(f"<{len(bodies)}I", *map(len, bodies))
        return Record(b"".join([_HEAD.pack(kind, presence(rows), delta.count), sizes, *bodies]))  # type: ignore[list-item]

    def _packed(self, plane: np.ndarray, steps: bool) -> Buffer:
        """Steps take the quicker tuning, unless they pack under 1.5 bits each: such regular ones repay a search."""
        if steps and 8 * len(packed := compress(plane, self.compression, self.level, FEW_SYMBOLS)) > 1.5 * len(plane):
            return packed
        return compress(plane, self.compression, self.level, NOISY)

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        try:
            kind, present, count = _HEAD.unpack_from(data)  # type: ignore[arg-type]
            sizes = struct.unpack_from(f"<{present.bit_count()}I", data, _HEAD.size)  # type: ignore[arg-type]
            op, sparse, method = Op(kind % _SPARSE), bool(kind & _SPARSE), METHODS[kind // _METHOD]
        except (struct.error, ValueError, IndexError):
            raise IntegrityError("its header is cut off or unknown") from None
        start = _HEAD.size + 4 * len(sizes)
        if (
            count > size
            or (count < size and not sparse)
            or present >> (width + GAP_BYTES * sparse)
            or start + sum(sizes) != len(data)
        ):
            raise IntegrityError("its header does not fit its chunk or its length")
        rows = [NO_PLANE] * (width + GAP_BYTES)
        for number, stored in zip((n for n in range(len(rows)) if present >> n & 1), sizes, strict=True):
            body = data[start : start + stored]
            # A sparse delta is joined later, so it must not be a view of `data`.
            rows[number] = np.array(body, copy=sparse) if stored == count else decompress(body, method, count)
            start += stored
        delta = Planes(size, rows, count, op, sparse)
        if sparse and delta.milestones[-1] > size:
            raise IntegrityError("it has a position outside its chunk")
        return delta if sparse else delta.joined()
