"""Sparse changes to device memory: picked out on the host, then resolved, written and undone in slabs by `patch`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from refit.pipeline.errors import ConflictError, InstallError
from refit.pipeline.geometry.tensors import COLS, OFFSET, ROWS, STRIDE, TILE
from refit.pipeline.memory.bits import runs, starts
from refit.pipeline.memory.fused import formats
from refit.pipeline.memory.fused.formats import CHANGES, COUNT, ENTRY, FIRST, FLAT, INDICES, OP, WARPS, WIDTH
from refit.pipeline.memory.fused.table import Window, entries, rounded
from refit.pipeline.memory.host import MOVED, NOT_TAKEN
from refit.pipeline.runtime.jit import inlined, kernel
from refit.pipeline.runtime.spool import Spool

_FAULTS = 16  # bytes at the start of a slab, for its two counters


class Picked(NamedTuple):
    """The changes of one delta that fall in some spans, span after span. No index can lie outside its span."""

    spans: np.ndarray
    counts: np.ndarray  # of changes, in each span
    indices: np.ndarray  # uint32: row times the span's columns, plus column
    values: np.ndarray
    op: int

    @property
    def cost(self) -> int:
        """At least the bytes that it takes in a slab."""
        return (8 * ENTRY + 12) * len(self.spans) + 4 * (len(self.values) // CHANGES) + self._changes_bytes + 32

    @property
    def _changes_bytes(self) -> int:
        return self.indices.nbytes + 2 * self.values.nbytes

    def within(self, room: int) -> Iterator["Picked"]:
        """The same changes, in parts that each cost at most `room`."""
        if self.cost <= room or len(self.values) == 1:
            yield self
            return
        middle, ends = len(self.values) // 2, np.cumsum(self.counts)
        for start, stop in ((0, middle), (middle, len(self.values))):
            counts = np.minimum(ends, stop) - np.maximum(ends - self.counts, start)
            used = counts > 0
            half = Picked(self.spans[used], counts[used], self.indices[start:stop], self.values[start:stop], self.op)
            yield from half.within(room)


def pick(spans: np.ndarray, positions: np.ndarray, values: np.ndarray, op: int) -> Picked:
    """The part of a sparse delta that falls in the spans."""
    if len(positions) != len(values):
        raise IndexError("a delta needs one value for each position")
    counts, indices, picked = _pick(spans, positions, values)
    return Picked(spans[counts > 0], counts[counts > 0], indices, picked, op)


class Slab:
    """Changes that one launch serves. In a window they lie as: two counters of faults, the digests' changes, the
    table, the span of each program, the indices, the deltas' values, and the old values, which are the undo log.

    Nothing here toggles. Writing twice, or undoing a write that was interrupted or never launched, does no harm.
    """

    def __init__(self, parts: Sequence[Picked]) -> None:
        self._parts = list(parts)
        spans, counts = np.concatenate([p.spans for p in parts]), np.concatenate([p.counts for p in parts])
        self.tiles, programs = spans[:, TILE].copy(), -(-counts // CHANGES)
        self._programs = int(programs.sum())
        self._table = _FAULTS + 8 * len(spans)
        self._owners = self._table + 8 * ENTRY * len(spans)
        self._indices = self._owners + 4 * self._programs
        self._values = rounded(self._indices + 4 * int(counts.sum()))
        sizes = np.array([rounded(part.values.nbytes) for part in parts])
        self._places, self._old = (self._values + starts(sizes)).tolist(), self._values + int(sizes.sum())
        self.nbytes = 2 * self._old - self._values
        table, lengths = entries(spans), [len(part.spans) for part in parts]
        table[:, COUNT], table[:, FIRST] = counts, starts(programs)
        table[:, INDICES] = self._indices + 4 * starts(counts)
        table[:, WIDTH] = np.repeat([part.values.itemsize for part in parts], lengths)
        table[:, OP] = np.repeat([part.op for part in parts], lengths)
        within = np.concatenate([starts(part.counts) for part in parts])
        table[:, FLAT] = np.repeat(self._places, lengths) + within * table[:, WIDTH]
        owners = np.repeat(np.arange(len(spans), dtype=np.int32), programs)
        self._header = [np.zeros(self._table, np.uint8), table.reshape(-1).view(np.uint8), owners.view(np.uint8)]
        self._window: Window | None = None
        self._olds: np.ndarray | None = None  # the old values, if the slab does not have a window to itself
        self._undo_mode: int | None = None

    def stage(self, window: Window, spool: Spool | None) -> np.ndarray:
        """Resolve the changes against what memory holds now, and give what they add to the digests of `tiles`.

        With no `spool` the slab keeps the window. Otherwise its old values join its parts in the spool, and it
        crosses again in the pause.
        """
        self._resolve(window)
        window.fetch(_FAULTS, self._table)
        if spool:
            window.fetch(self._old, self.nbytes)
        window.lane.wait()
        changes = window.mirror[_FAULTS : self._table].view(np.uint64).copy()
        if spool:
            self._olds = spool.keep(window.mirror[self._old : self.nbytes])
        else:
            window.mirror_first(_FAULTS)
            self._parts, self._header = [], []
        self._window = window
        return changes

    def apply_at_once(self, window: Window) -> None:
        """Resolve and write in one visit, for memory that needs no undo."""
        self._resolve(window)
        self._write(window)

    def apply(self) -> None:
        assert self._window is not None
        self._window.lane.run(self._apply, self._window)

    def undo(self) -> None:
        if self._window and self._undo_mode is not None:
            self._window.lane.run(self._undo, self._window, self._undo_mode)

    def _apply(self, window: Window) -> None:
        self._bring(window)
        self._undo_mode = formats.TAKE_BACK  # only some elements may get written
        self._write(window)
        self._undo_mode = formats.RESTORE

    def _undo(self, window: Window, mode: int) -> None:
        self._bring(window)
        self._launch(window, mode)
        window.lane.wait()
        self._undo_mode = None

    def _fill(self, window: Window) -> None:
        """Put all but the old values into the mirror."""
        head = [*self._header, *(part.indices.view(np.uint8) for part in self._parts)]
        np.concatenate(head, out=window.mirror[: sum(map(len, head))])
        for place, part in zip(self._places, self._parts, strict=True):
            window.mirror[place : place + part.values.nbytes] = part.values.view(np.uint8)

    def _resolve(self, window: Window) -> None:
        self._fill(window)
        window.send(0, self._old)
        self._launch(window, formats.RESOLVE)

    def _bring(self, window: Window) -> None:
        if self._olds is not None:
            self._fill(window)
            window.mirror[self._old : self.nbytes] = self._olds
        window.mirror[:_FAULTS] = 0
        window.send(0, _FAULTS if self._olds is None else self.nbytes)

    def _write(self, window: Window) -> None:
        self._launch(window, formats.EXCHANGE)
        self._launch(window, formats.VERIFY)  # a launch of its own, so that it reads memory and not a register
        window.fetch(0, _FAULTS)
        window.lane.wait()
        moved, wrong = window.mirror[:_FAULTS].view(np.int64)
        if moved:
            raise ConflictError(MOVED)
        if wrong:
            raise InstallError(NOT_TAKEN)

    def _launch(self, window: Window, mode: int) -> None:
        at = window.address
        places = (at + self._table, at + self._owners, at + _FAULTS, at, window.keys, at, self._old - self._values)
        window.launch("patch", self._programs, *places, mode, num_warps=WARPS)


def packed(parts: Iterable[Picked], window_bytes: int) -> list[list[Picked]]:
    """The changes in their order, cut where needed, in groups whose slabs each fit a window."""
    room = min(window_bytes, 1 << 30) - 2 * _FAULTS
    small = [piece for part in parts if len(part.values) for piece in part.within(room)]
    return [small[run] for run in runs(np.array([part.cost for part in small]), room)]


def slab_bytes(parts: Iterable[Picked]) -> int:
    """At least the size of their slab."""
    return sum(part.cost for part in parts) + 2 * _FAULTS


@inlined
def _ascend(positions: np.ndarray, start: int, stop: int) -> bool:
    """Whether there are some, each is above the one before, and all lie in that range."""
    later, fallen = positions[1:], False
    for at in range(np.uint64(len(later))):
        fallen |= later[at] <= positions[at]
    return len(positions) > 0 and not fallen and start <= positions[0] and positions[-1] < stop


@kernel
def _pick(spans: np.ndarray, positions: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Leaves out a position that does not ascend, as two threads would race for its element. The proof then fails."""
    lows = np.searchsorted(positions, spans[:, OFFSET])
    highs = np.searchsorted(positions, spans[:, OFFSET] + (spans[:, ROWS] - 1) * spans[:, STRIDE] + spans[:, COLS])
    most = np.maximum(highs - lows, 0).sum()
    counts, indices, picked = np.zeros(len(spans), np.int64), np.empty(most, np.uint32), np.empty(most, values.dtype)
    total = 0
    for number, span in enumerate(spans):
        offset, stride, cols, size = span[OFFSET], span[STRIDE], span[COLS], span[ROWS] * span[COLS]
        before, last, low, high = total, -1, lows[number], highs[number]
        if stride == cols and _ascend(positions[low:high], offset, offset + size):  # the usual case, fit for vectors
            for at in range(np.uint64(high - low)):
                indices[np.uint64(total) + at] = positions[np.uint64(low) + at] - offset
                picked[np.uint64(total) + at] = values[np.uint64(low) + at]
            low, total = high, total + high - low
        for at in range(low, high):
            index = np.int64(positions[at]) - offset
            if stride != cols:
                row = index // stride
                index = row * cols + index - row * stride if index - row * stride < cols else -1
            if last < index < size:
                indices[total], picked[total], last = index, values[at], index
                total += 1
        counts[number] = total - before
    if total < most:
        return counts, indices[:total].copy(), picked[:total].copy()
    return counts, indices, picked
