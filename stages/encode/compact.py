"""An encoding for slow links. It spends time to save bytes: both sides know the base, which says where changes fall."""

import struct
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from refit.pipeline.contracts.publishing import Encoder
from refit.pipeline.errors import IntegrityError
from refit.pipeline.memory.bits import UNSIGNED, to_host
from refit.pipeline.memory.chunk import Chunk, Delta, Op, Record
from refit.stages.encode.planes import PlanesEncode
from refit.stages.kernels import compression, magnitudes
from refit.stages.kernels.magnitudes import CLASSES

_PLANES, _BY_MAGNITUDE = 0, 1  # a record's first byte
# Then: each class's lowest level, shift and changes, and the size of each run's zstd frame.
_RUNS = (0, 1, 3, CLASSES)  # of classes that share a code: the smallest weights change by many steps
_HEAD = struct.Struct(f"<B{CLASSES}s{CLASSES}s{CLASSES}I{len(_RUNS) - 1}I")
_FEW = 200  # fewer changes would not repay the header
_MOST_SHIFT = 28


class CompactEncode(Encoder):
    """Sparse differences of 8-bit and 16-bit elements are coded against the base; all else is stored as planes.

    A reader needs the old values of each chunk that it reads, so it must hold whole chunks.
    """

    name = "compact"
    needs_base = True

    def __init__(self) -> None:
        self._planes = PlanesEncode()

    def __call__(self, delta: Delta, base: Chunk | None) -> Record:
        if not len(delta.values):
            return Record(b"")
        suits = delta.op is Op.ADD and delta.values.itemsize <= 2 and len(delta.values) >= _FEW
        if base is None or delta.positions is None or not suits or not delta.values.all():
            return Record(b"".join([bytes([_PLANES]), self._planes(delta).data]))  # type: ignore[list-item]
        bits = _read_only(to_host(base.bits))
        limits, counts = magnitudes.choose_classes(bits, delta.positions)
        gaps, values = magnitudes.to_gaps(bits, delta.positions, delta.values, limits, counts)
        tokens, rest, shifts = magnitudes.to_tokens(gaps, values, counts)
        bounds = _bounds(counts.tolist())
        frames = [compression.compress(tokens[start:stop], "zstd", 1, noisy=True) for start, stop in bounds]
        head = _HEAD.pack(_BY_MAGNITUDE, limits.tobytes(), shifts.tobytes(), *counts.tolist(), *map(len, frames))
        return Record(b"".join([head, *frames, rest.data]))

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        if len(data) and data[0] == _PLANES:
            return self._planes.decode(data[1:], size, width, base)
        if len(data) < _HEAD.size or data[0] != _BY_MAGNITUDE:
            raise IntegrityError("its header is cut off or unknown")
        _, limits, shifts, *numbers = _HEAD.unpack_from(data)  # type: ignore[arg-type]
        counts, frames, at = numbers[:CLASSES], numbers[CLASSES:], _HEAD.size
        if base is None or width > 2 or sum(counts) > size or max(shifts) > _MOST_SHIFT or at + sum(frames) > len(data):
            raise IntegrityError("its header does not fit its version, its chunk or its length")
        if limits[0] or list(limits) != sorted(limits):
            raise IntegrityError("its classes are out of order")
        runs = []
        for (start, stop), stored in zip(_bounds(counts), frames, strict=True):
            runs.append(compression.decompress(data[at : at + stored], "zstd", stop - start))
            at += stored
        rest, each = _read_only(data[at:]), np.array(counts, np.int64)
        gaps, values, used = magnitudes.from_tokens(np.concatenate(runs), rest, each, _array(shifts), width)
        if used != len(rest):
            raise IntegrityError(f"its changes take {used:,} bytes where it has {len(rest):,}")
        places = magnitudes.to_places(_read_only(base()), gaps, values, _array(limits), each)
        places.sort()
        if len(places) != len(gaps) or (len(places) and places[-1] >> 32 >= size):
            raise IntegrityError("it has a position outside its chunk, or was made from other weights than these")
        return Delta(size, places.astype(UNSIGNED[width]), (places >> 32).astype(np.uint32), Op.ADD)


def _bounds(counts: list[int]) -> list[tuple[int, int]]:
    return [(sum(counts[:first]), sum(counts[:end])) for first, end in pairwise(_RUNS)]


def _array(data: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(data), np.uint8)


def _read_only(array: np.ndarray) -> np.ndarray:
    """Contiguous, and of one type to the compiler, whoever made it."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
