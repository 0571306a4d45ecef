"""The encode stage: a delta as bytes, and back. `planes` has its base class and its default.

The records of `RawEncode` and `XorZstdEncode`, joined, are the entries of a safetensors file that other tools read.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from refit.pipeline.errors import IntegrityError
from refit.pipeline.history.format import DIGESTS
from refit.pipeline.memory.bits import UNSIGNED
from refit.pipeline.memory.chunk import SPARSE, Delta, Op, Record, TensorBytes, Whole, XorDelta
from refit.stages.backends import compression
from refit.stages.diff import differing
from refit.stages.encode.planes import Encoder, PlanesEncode

__all__ = ["DigestsEncode", "PlanesEncode", "RawEncode", "XorZstdEncode"]


class RawEncode(Encoder):
    """A whole chunk's bytes, as they are."""

    name = "raw"
    lossless = True

    def __call__(self, delta: Whole) -> TensorBytes:
        return TensorBytes(delta.values.view(np.uint8))

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        if len(data) != size * width:
            raise IntegrityError(f"it has {len(data):,} bytes where {size * width:,} belong")
        return Whole(size, np.require(data.view(UNSIGNED[width]), requirements="A"))


class XorZstdEncode(Encoder):
    """One zstd frame of new XOR base for each chunk. In a full version, the bytes as they are."""

    name = "xor_zstd"
    lossless = True

    def __init__(self, level: int = 1) -> None:
        compression.check("zstd", level)
        self.level = level

    def __call__(self, delta: XorDelta | Whole) -> TensorBytes:
        if isinstance(delta, Whole):
            return TensorBytes(delta.values.view(np.uint8))
        if not len(delta.values):
            return TensorBytes(b"")
        dense = delta.values
        if delta.positions is not None:
            delta.apply(dense := np.zeros(delta.size, dense.dtype))
        return TensorBytes(compression.compress(dense.view(np.uint8), "zstd", self.level))

    def decode(self, data: np.ndarray, size: int, width: int, base: Callable[[], np.ndarray] | None) -> Delta:
        if base is None:
            return RawEncode().decode(data, size, width, base)
        dense = compression.decompress(data, "zstd", size * width).view(UNSIGNED[width])
        zeros = _zeros(1 << (size * width).bit_length()).view(dense.dtype)[:size]
        return XorDelta.of(differing(dense, zeros, size // SPARSE, Op.XOR))


@lru_cache(32)
def _zeros(nbytes: int) -> np.ndarray:
    """Never written, so it takes no memory."""
    return np.zeros(max(nbytes, 8), np.uint8)


class DigestsEncode(Encoder):
    """For graph=audit: every record is empty. A version can be checked against, and cannot be installed."""

    name = DIGESTS

    def __call__(self, delta: Delta) -> Record:
        return Record(b"")
