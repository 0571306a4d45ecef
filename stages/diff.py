"""The diff stage: how a chunk differs from its base. Bits are compared, never floats, so NaN and -0.0 are exact."""

import torch

from refit.pipeline.contracts.publishing import BatchedDiffer
from refit.pipeline.memory.bits import Bits, to_host
from refit.pipeline.memory.chunk import Chunk, Delta, Op, Whole
from refit.pipeline.memory.fused.trial import BACKENDS
from refit.pipeline.runtime.checks import one_of
from refit.stages.kernels.scan import differing_chunk
from refit.stages.weights.interchange import XorDelta

_SAMPLE = 512


class _FromBase(BatchedDiffer):
    def __init__(self, base: str = "host", backend: str = "auto") -> None:
        """With `base="device"` the base is kept, and compared, where the weights are."""
        self.base = one_of("diff.base", base, ("host", "device"))
        self.backend = one_of("diff.backend", backend, BACKENDS)


class SparseDiff(_FromBase):
    """The changed elements, as integer differences: most are one step in the last place.

    Past one element in eight, positions cost more time than they save bytes, and the delta is dense.
    """

    def __call__(self, chunk: Chunk, base: Chunk) -> Delta:
        size = chunk.size
        count, positions, values = differing_chunk(chunk, base.bits, size // 8, Op.ADD)
        if positions is None and _unrelated(chunk, base.bits):
            return Delta(size, chunk.host_bits, None, Op.SET, count)
        return Delta(size, values, positions, Op.ADD, count)


class XorDiff(_FromBase):
    """Bitwise difference from the base; unchanged elements are zero, and are left out while they are the most."""

    def __call__(self, chunk: Chunk, base: Chunk) -> XorDelta:
        size = chunk.size
        count, positions, values = differing_chunk(chunk, base.bits, size // 8, Op.XOR)
        return XorDelta(size, values, positions, Op.XOR, count)


class WholeDiff(BatchedDiffer):
    """No difference is taken and no base is kept: every version is whole."""

    def __init__(self, backend: str = "auto") -> None:
        self.backend = one_of("diff.backend", backend, BACKENDS)

    def __call__(self, chunk: Chunk) -> Whole:
        return Whole.of(chunk)


def _unrelated(chunk: Chunk, old: Bits) -> bool:
    """Whether, by a sample, so many signs have flipped that the values would pack better than their differences."""
    new = chunk.content if isinstance(chunk.content, torch.Tensor) else chunk.host_bits
    step = len(new) // _SAMPLE | 1
    return bool(((to_host(new[::step]) ^ to_host(old[::step])) >> (8 * new.itemsize - 1)).mean() > 0.35)
