"""The numba back end: host tensors, reached by address."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import carray

from refit.pipeline.geometry.tensors import ADDRESS, COL_STEP, COLS, OFFSET, ROW_STEP, ROWS, RUN, STRIDE, TILE
from refit.pipeline.memory.bits import displacement, own_pages
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.memory.digest import LANE_KEYS, digest_spans, flat_spans
from refit.pipeline.memory.memory import Memory, Resolved, Write, check_write
from refit.pipeline.memory.resolve import combine, find
from refit.pipeline.runtime.jit import AHEAD, inlined, kernel, pointer, prefetch, prefetchable
from refit.pipeline.runtime.spool import Spool

READ, WRITE, SWAP, DIGEST, COMPARE = range(5)  # what a pass does with the spans that it visits
_BEHIND = 56  # elements between a write and its reading back


class HostMemory(Memory):
    _paged = False

    def digest(self, spans: np.ndarray) -> np.ndarray:
        return digest_spans(spans, int(self.widths[spans[0, TILE]]))

    def read(self, spans: np.ndarray, out: np.ndarray) -> None:
        move(spans, out, READ)

    def resolve(self, spans: np.ndarray, delta: Delta, spool: Spool) -> Resolved:
        delta = delta.joined()
        addresses, old, new, changes = _locate(spans, delta.positions, delta.values, int(delta.op), LANE_KEYS)
        write = _Sparse(spool.take(addresses), spool.take(old), spool.take(new)) if len(new) else None
        return Resolved(write, spans[:, TILE], changes, new.nbytes)

    def dense(self, spans: np.ndarray, values: np.ndarray, digests: np.ndarray) -> Write:
        return _Dense(spans, values, digests)

    def ready(self, writes: list[Write]) -> list[Write]:
        for dtype in {write.new.dtype for write in writes if isinstance(write, _Sparse | _Dense)}:
            empty = np.empty(0, dtype)  # compile, or load from the cache, before the pause
            _exchange(np.empty(0, np.int64), empty, empty)
            move(np.empty((0, COL_STEP + 1), np.int64), empty, SWAP)
        if writes and not self._paged:
            address, row_step, col_step = self.places[:, :3].T
            own_pages(address, address + (self.tiles[:, ROWS] - 1) * row_step + self.tiles[:, COLS] * col_step)
            self._paged = True
        # The largest go first, so that the threads finish together.
        return sorted(writes, key=lambda write: -write.new.nbytes if isinstance(write, _Sparse | _Dense) else 0)


@dataclass(eq=False)
class _Sparse:
    addresses: np.ndarray
    old: np.ndarray
    new: np.ndarray
    applied: bool = False

    def apply(self) -> None:
        self.applied = True
        check_write(*_exchange(self.addresses, self.old, self.new))

    def undo(self) -> None:
        if self.applied:
            _exchange(self.addresses, self.new, self.old)
            self.applied = False


@dataclass(eq=False)
class _Dense:
    spans: np.ndarray
    new: np.ndarray  # the old bits, once applied
    digests: np.ndarray
    applied: bool = False

    def apply(self) -> None:
        self.applied = True
        move(self.spans, self.new, SWAP)
        check_write(wrong=not np.array_equal(digest_spans(self.spans, self.new.itemsize), self.digests))

    def undo(self) -> None:
        """A swap is its own inverse, so an interrupt beside `applied` must not make it run once too often."""
        buffered = flat_spans(self.spans, self.new, self.spans[:, STRIDE])
        if self.applied and not np.array_equal(digest_spans(buffered, self.new.itemsize), self.digests):
            move(self.spans, self.new, SWAP)
            self.applied = False


@inlined
def _element(address: int, like: np.ndarray) -> Any:
    return carray(pointer(address), 1, like.dtype)


@kernel
def _locate(
    spans: np.ndarray, positions: np.ndarray, values: np.ndarray, op: int, keys: np.ndarray
) -> tuple[np.ndarray, ...]:
    """One call, because each return from a kernel may have to wait for the GIL."""
    addresses, bounds, places, new = find(spans, positions, values)
    old = np.empty_like(new)
    for at in range(prefetchable(old)):
        prefetch(addresses[at + AHEAD])
        old[at] = _element(addresses[at], old)[0]
    for at in range(prefetchable(old), np.uint64(len(old))):
        old[at] = _element(addresses[at], old)[0]
    return addresses, old, new, combine(spans, bounds, places, old, new, op, keys)


@kernel
def move(spans: np.ndarray, flat: np.ndarray, how: int) -> None:
    """Copy or swap between spans of memory and their places in `flat`."""
    for span in spans:
        rows, cols, step = span[ROWS], span[COLS], span[COL_STEP]
        if span[OFFSET] < 0 or span[OFFSET] + (rows - 1) * span[STRIDE] + cols > len(flat):
            raise IndexError("a span lies outside its chunk")
        scattered = len(span) > RUN and span[RUN] > 0
        if step == flat.itemsize and span[STRIDE] == cols and span[ROW_STEP] == cols * step:
            rows, cols = 1, rows * cols
        for row in range(rows):
            address = span[ADDRESS] + row * span[ROW_STEP]
            beside = flat.ctypes.data + (span[OFFSET] + row * span[STRIDE]) * flat.itemsize
            flat_row = carray(pointer(beside), cols, flat.dtype)
            live = carray(pointer(address), cols, flat.dtype)
            if step != flat.itemsize:
                for col in range(cols):
                    at = span[ADDRESS] + displacement(span, row, col) if scattered else address + col * step
                    element = _element(at, flat)
                    before = element[0]
                    if how != READ:
                        element[0] = flat_row[col]
                    if how != WRITE:
                        flat_row[col] = before
            elif how == READ:
                for col in range(cols):
                    flat_row[col] = live[col]
            elif how == WRITE:
                for col in range(cols):
                    live[col] = flat_row[col]
            else:
                for col in range(cols):
                    flat_row[col], live[col] = live[col], flat_row[col]


@inlined
def _swap(addresses: np.ndarray, old: np.ndarray, new: np.ndarray, at: int) -> Any:
    """Gives the bits in which the element was not as expected."""
    element, expected = _element(addresses[at], new), old[at]
    found, element[0] = element[0], new[at]
    old[at] = found
    return found ^ expected


@kernel
def _exchange(addresses: np.ndarray, old: np.ndarray, new: np.ndarray) -> tuple[bool, bool]:
    """Write `new`, leaving in `old` what was really there.

    Returns whether any element did not hold the expected `old` value, and whether any did not read back as `new`.
    Both ends have loops of their own: any test of `at` in the middle one shows in the pause.
    """
    moved = wrong = np.uint64(0)
    count, behind = np.uint64(len(addresses)), np.uint64(min(_BEHIND, len(addresses)))
    far = max(prefetchable(addresses), behind)
    for at in range(behind):
        moved |= _swap(addresses, old, new, at)
    for at in range(behind, far):
        prefetch(addresses[at + AHEAD])
        moved |= _swap(addresses, old, new, at)
        wrong |= _element(addresses[at - behind], new)[0] ^ new[at - behind]  # its line is still in the nearest cache
    for at in range(far, count):
        moved |= _swap(addresses, old, new, at)
    for at in range(far - behind, count):
        wrong |= _element(addresses[at], new)[0] ^ new[at]
    return moved != 0, wrong != 0
