"""The diff stage: how a chunk differs from its base. Bits are compared, never floats, so NaN and -0.0 are exact."""

from refit.pipeline.contracts.stage import Stage
from refit.pipeline.errors import ConfigError
from refit.pipeline.memory.bits import Bits, to_host
from refit.pipeline.memory.chunk import Chunk, Delta, Op, Whole, XorDelta
from refit.stages.kernels.scan import differing_chunk

_SAMPLE = 512


class _FromBase(Stage):
    def __init__(self, base: str = "host") -> None:
        """With `base="device"` the base is kept, and compared, where the weights are."""
        if base not in ("host", "device"):
            raise ConfigError(f"diff.base is {base!r}; it must be host or device.")
        self.base = base


class SparseDiff(_FromBase):
    """The changed elements, as integer differences: most are one step in the last place.

    Past one element in eight, positions cost more time than they save bytes, and the delta is dense.
    """

    def __call__(self, chunk: Chunk, base: Chunk) -> Delta:
        size = chunk.size
        count, positions, values = differing_chunk(chunk, base.bits, size // 8, Op.ADD)
        if positions is None and _unrelated(chunk.bits, base.bits):
            return Delta(size, to_host(chunk.bits), None, Op.SET, count)
        return Delta(size, values, positions, Op.ADD, count)


class XorDiff(_FromBase):
    """Bitwise difference from the base; unchanged elements are zero, and are left out while they are the most."""

    def __call__(self, chunk: Chunk, base: Chunk) -> XorDelta:
        size = chunk.size
        count, positions, values = differing_chunk(chunk, base.bits, size // 8, Op.XOR)
        return XorDelta(size, values, positions, Op.XOR, count)


class WholeDiff(Stage):
    """No difference is taken and no base is kept: every version is whole."""

    def __call__(self, chunk: Chunk) -> Whole:
        return Whole.of(chunk)


def _unrelated(new: Bits, old: Bits) -> bool:
    """Whether, by a sample, so many signs have flipped that the values would pack better than their differences."""
    step = len(new) // _SAMPLE | 1
    return bool(((to_host(new[::step]) ^ to_host(old[::step])) >> (8 * new.itemsize - 1)).mean() > 0.35)
