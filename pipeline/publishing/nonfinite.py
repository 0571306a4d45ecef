"""Finding elements that have become NaN or infinite, from a diverged step or from a cast that overflowed.

In a delta only the changed elements are looked at, while their chunk is still in the cache.
"""

import logging
from collections import Counter

import numpy as np

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.schema import Schema, listed
from refit.pipeline.geometry.tiles import COLS, OFFSET, ROWS, TENSOR
from refit.pipeline.memory.bits import to_host, to_torch
from refit.pipeline.memory.chunk import Chunk, Delta
from refit.pipeline.memory.locate import first_from
from refit.pipeline.runtime.jit import kernel

log = logging.getLogger("refit")

# An element is not finite if `bits & mask == pattern`. For other types the pair is one that nothing matches.
_MASK_AND_PATTERN = {
    "BF16": (0x7F80, 0x7F80),
    "F16": (0x7C00, 0x7C00),
    "F32": (0xFF << 23, 0xFF << 23),
    "F64": (0x7FF << 52, 0x7FF << 52),
    "F8_E5M2": (0x7C, 0x7C),
    "F8_E4M3": (0x7F, 0x7F),
    "F8_E8M0": (0xFF, 0xFF),
    "F8_E4M3FNUZ": (0xFF, 0x80),
    "F8_E5M2FNUZ": (0xFF, 0x80),
}
_HAVE_INFINITY = ("BF16", "F16", "F32", "F64", "F8_E5M2")
_EVERY = np.empty(0, np.uint32)  # in place of the positions of a dense delta


class NonFiniteCheck:
    """Looks at one rank's chunks, step after step.

    A whole version has no base to compare with, so there a tensor's count is compared with its count in the whole
    version before. In the first one, minus infinity is taken for a mask that the model was built with.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._tests = np.array([_MASK_AND_PATTERN.get(dtype, (0, 1)) for dtype in schema.dtypes], np.uint64)
        self._known: Counter[int] | None = None  # by tensor, the count in the last whole version
        self._found: list[tuple[int, int, int]] = []  # this step's: a tensor, a count, and how many are minus infinity

    def begin(self) -> None:
        self._found = []

    def look(self, chunk: Chunk, base: Chunk | None, delta: Delta) -> None:
        """Called on worker threads."""
        if not len(delta.values):
            return
        old, new = _old_and_new(chunk, base, delta)
        positions = _EVERY if delta.positions is None else delta.positions
        for tensor, start, stop in _suspects(new, positions, chunk.pieces, self._tests).tolist():
            at, (mask, pattern) = slice(start, stop), self._tests[tensor].astype(new.dtype)
            bad, masks = new[at] & mask == pattern, 0
            if old is not None:
                bad &= old[at] & mask != pattern
            elif self._schema.dtypes[tensor] in _HAVE_INFINITY:
                masks = int(np.count_nonzero(new[at] == int(pattern) | 1 << 8 * new.itemsize - 1))
            self._found.append((tensor, int(np.count_nonzero(bad)), masks))

    def judge(self, version: str, whole: bool, policy: str) -> None:
        """Once every chunk has been looked at: warn of what was found, or with the policy "refuse" raise."""
        counts, masks = Counter[int](), Counter[int]()
        for tensor, count, minus_infinities in self._found:
            counts[tensor] += count
            masks[tensor] += minus_infinities
        if new := counts - (masks if self._known is None else self._known) if whole else +counts:
            names = listed(repr(self._schema.names[tensor]) for tensor in sorted(new))
            found = f"{new.total():,} elements of {names} have become NaN or infinite in {version}"
            if policy == "refuse":
                raise WeightsError(f"publish: {found}. No version was made (capture.nonfinite=refuse).")
            log.warning("%s. To keep such a step from generators, set capture.nonfinite=refuse.", found)
        if whole:
            self._known = counts


def _old_and_new(chunk: Chunk, base: Chunk | None, delta: Delta) -> tuple[np.ndarray | None, np.ndarray]:
    """The bits of the elements that the delta covers, before and after it, on the host."""
    if base is None:
        return None, delta.values
    if delta.positions is None:
        return to_host(base.bits), chunk.host_bits
    if (found := chunk.changes()) and found.positions is delta.positions:
        return found.old, found.new
    if isinstance(base.bits, np.ndarray):
        old = base.bits[delta.positions]
    else:
        old = to_host(base.bits[to_torch(delta.positions).to(base.bits.device).long()])
    new = old.copy()
    Delta(len(new), delta.values, None, delta.op).apply(new)
    return old, new


@kernel
def _suspects(bits: np.ndarray, positions: np.ndarray, pieces: np.ndarray, tests: np.ndarray) -> np.ndarray:
    """For each piece with an element that is not finite: its tensor, and where it starts and stops in `bits`."""
    found, kind, count, stop = np.empty((len(pieces), 3), np.int64), bits.dtype.type, 0, 0
    for piece in pieces:
        start, stop = stop, piece[OFFSET] + piece[ROWS] * piece[COLS]
        stop = first_from(positions, stop) if len(positions) else stop
        run, mask, pattern, hit = bits[start:stop], kind(tests[piece[TENSOR], 0]), kind(tests[piece[TENSOR], 1]), False
        for at in range(len(run)):
            hit |= kind(run[at] & mask) == pattern
        found[count, 0], found[count, 1], found[count, 2] = piece[TENSOR], start, stop
        count += hit
    return found[:count]
