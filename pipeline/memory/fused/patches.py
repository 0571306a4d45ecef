"""Sparse changes to device memory. They cross as planes, and `patch` resolves, writes and undoes them in slabs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from refit.pipeline.errors import IntegrityError
from refit.pipeline.geometry.tensors import COLS, OFFSET, ROWS, STRIDE, TILE
from refit.pipeline.memory.bits import runs, starts
from refit.pipeline.memory.chunk import Delta, Planes, presence
from refit.pipeline.memory.fused import formats
from refit.pipeline.memory.fused.formats import COUNT, ENTRY, FIRST, FLAT, HEIGHT, OP, PITCH, PLANES, PRESENT, WIDTH
from refit.pipeline.memory.fused.table import Arena, entries, rounded
from refit.pipeline.memory.memory import check_write
from refit.pipeline.memory.resolve import copies_held
from refit.pipeline.runtime.spool import Spool

_FAULTS = 16  # bytes at the start of a slab, for its two counters
HEAD_BYTES = 2 * _FAULTS  # what a slab takes beyond the costs of its parts, with padding


class Picked(NamedTuple):
    """The changes of one delta that fall in some spans. A program takes one stretch of them, for one span."""

    spans: np.ndarray
    delta: Planes
    milestones: np.ndarray
    firsts: np.ndarray  # by span, the first stretch that may reach into it
    programs: np.ndarray  # and how many may
    changed_bytes: int
    cost: int  # at least the bytes that it takes in a slab

    def held(self, spool: Spool) -> "Picked":
        rows = [spool.take_bytes(row) if len(row) else row for row in self.delta.rows]
        return self._replace(delta=Planes(self.delta.size, rows, self.delta.count, self.delta.op))

    def within(self, room: int) -> Iterator["Picked"]:
        """The same changes, in parts that each cost at most `room`."""
        if self.cost > room and len(self.spans) > 1:
            for spans in np.array_split(self.spans, 2):
                yield from pick(spans, self.delta).within(room)
        elif self.cost > room and self.delta.count > 1:
            for half in (slice(self.delta.count // 2), slice(self.delta.count // 2, None)):
                yield from pick(self.spans, _only(self.delta.joined(), half)).within(room)
        elif self.delta.count:
            yield self


def pick(spans: np.ndarray, delta: Delta) -> Picked:
    """The part of a sparse delta that falls in the spans. The host looks at positions only if that is not all of it."""
    count, offsets = delta.count, spans[:, OFFSET]
    if spans[:, ROWS] @ spans[:, COLS] != delta.size or len(set(offsets.tolist())) < len(spans):
        delta = delta.joined()
        copies = copies_held(spans, delta.positions)
        delta, count = _only(delta, np.flatnonzero(copies > 0)), int(copies.sum())
    planes = delta if isinstance(delta, Planes) else Planes.of(delta)
    milestones = planes.milestones
    if milestones[-1] > delta.size:  # two threads would race for an element that is listed twice
        raise IntegrityError("install: a delta has a position outside its chunk, or out of order.")
    firsts = milestones[1:].searchsorted(offsets, "right")
    stops = milestones[:-1].searchsorted(offsets + (spans[:, ROWS] - 1) * spans[:, STRIDE] + spans[:, COLS])
    tables = (8 * ENTRY + 8) * len(spans) + 8 * int((stops - firsts).sum())
    cost = tables + sum(map(len, planes.rows)) + rounded(planes.changed_bytes)
    return Picked(spans, planes, milestones, firsts, stops - firsts, count * planes.width, cost)


def _only(delta: Delta, changes: np.ndarray | slice) -> Delta:
    assert delta.positions is not None
    return replace(delta, values=delta.values[changes], positions=delta.positions[changes])


class Slab:
    """Changes that one launch serves. In an arena they lie as: two counters of faults, the digests' changes, the
    table, each program's span and milestone, the deltas' planes, and the old values, which are the undo log.

    New values come from the saved old ones, so no delta can be applied twice. Undoing a write that was interrupted, or
    never launched, does no harm.
    """

    def __init__(self, parts: Sequence[Picked]) -> None:
        spans, programs = np.concatenate([p.spans for p in parts]), np.concatenate([p.programs for p in parts])
        deltas, lengths = [part.delta for part in parts], [len(part.spans) for part in parts]
        planes = [delta.rows[delta.width :] + delta.rows[: delta.width] for delta in deltas]  # the gaps come first
        plane_bytes = np.array([sum(map(len, rows)) for rows in planes])
        old_bytes = np.array([rounded(delta.changed_bytes) for delta in deltas])
        self.tiles, self._programs = spans[:, TILE].copy(), int(programs.sum())
        self._table = _FAULTS + 8 * len(spans)
        self._owners = self._table + 8 * ENTRY * len(spans)
        first_plane = self._owners + 8 * self._programs
        self._old = rounded(first_plane + int(plane_bytes.sum()))
        self.nbytes = self._old + int(old_bytes.sum())
        table = entries(spans)
        table[:, FIRST] = starts(programs) - np.concatenate([part.firsts for part in parts])
        table[:, [HEIGHT, PITCH]] = spans[:, [ROWS, STRIDE]]
        table[:, [COUNT, WIDTH, OP]] = np.repeat([(each.count, each.width, each.op) for each in deltas], lengths, 0)
        table[:, PRESENT] = np.repeat([presence(rows) for rows in planes], lengths)
        table[:, PLANES] = np.repeat(first_plane + starts(plane_bytes), lengths)
        table[:, FLAT] = np.repeat(self._old + starts(old_bytes), lengths)
        owners = np.repeat(np.arange(len(spans)), programs)
        earlier = np.repeat(starts(np.array([len(part.milestones) for part in parts])), lengths)
        stretches = np.arange(self._programs) + (earlier - table[:, FIRST])[owners]
        pairs = np.column_stack([owners, np.concatenate([part.milestones for part in parts])[stretches]])
        header = np.zeros(self._table, np.uint8), table, pairs.astype(np.uint32)
        padding = np.zeros(self._old - first_plane - plane_bytes.sum(), np.uint8)
        self._content = [*(part.reshape(-1).view(np.uint8) for part in header), *chain.from_iterable(planes), padding]
        self._arena: Arena | None = None
        self._undo_mode: int | None = None

    def stage(self, arena: Arena, spool: Spool | None) -> np.ndarray:
        """Read the old values, and give what the changes add to the digests of `tiles`.

        With no `spool` the slab has the arena to itself. With one the arena is shared, so the old values wait in the
        spool, and everything is sent again in the pause. A buffer is kept for that, so the pause allocates nothing.
        """
        self._buffer = arena.mirror if spool else arena.buffer(self._old)
        self._send(arena)
        self._launch(arena, formats.RESOLVE)
        if spool:
            arena.fetch(self._buffer[self._old : self.nbytes], self._old)
        changes = arena.read(_FAULTS, self._table).view(np.uint64).copy()
        if spool:
            self._content.append(spool.copy(self._buffer[self._old : self.nbytes]))
        else:  # only the counters have to be sent again
            self._content, self._buffer = [np.zeros(_FAULTS, np.uint8)], arena.buffer(_FAULTS)
        self._arena = arena
        return changes

    def apply_at_once(self, arena: Arena) -> None:
        """Resolve and write in one visit, for memory that needs no undo."""
        self._buffer = arena.buffer(self._old)
        self._send(arena)
        self._launch(arena, formats.RESOLVE)
        self._write(arena)

    def apply(self) -> None:
        assert self._arena is not None
        self._arena.lane.run(self._apply, self._arena)

    def undo(self) -> None:
        if self._arena and self._undo_mode is not None:
            self._arena.lane.run(self._undo, self._arena, self._undo_mode)

    def _apply(self, arena: Arena) -> None:
        self._send(arena)
        self._undo_mode = formats.TAKE_BACK  # only some elements may get written
        self._write(arena)
        self._undo_mode = formats.RESTORE

    def _undo(self, arena: Arena, mode: int) -> None:
        self._send(arena)
        self._launch(arena, mode)
        arena.wait()
        self._undo_mode = None

    def _send(self, arena: Arena) -> None:
        if arena.in_use:  # an interrupt has left another slab's copy from the mirror in the queue
            arena.wait()
        arena.send(np.concatenate(self._content, out=self._buffer[: sum(map(len, self._content))]), 0)

    def _write(self, arena: Arena) -> None:
        self._launch(arena, formats.EXCHANGE)
        self._launch(arena, formats.VERIFY)  # a launch of its own, so that it reads memory and not a register
        arena.fetch(faults := self._buffer[:_FAULTS], 0)
        arena.wait()
        check_write(*faults.view(np.int64))

    def _launch(self, arena: Arena, mode: int) -> None:
        at = arena.address
        places = (at + self._table, at + self._owners, at + _FAULTS, at, arena.keys, at)
        arena.launch("patch", self._programs, *places, mode, num_warps=formats.WARPS)


def packed(parts: Iterable[Picked], arena_bytes: int, spool: Spool | None = None) -> list[list[Picked]]:
    """The changes in their order, cut where needed, in groups whose slabs each fit an arena."""
    room = min(arena_bytes, 1 << 30) - HEAD_BYTES
    small: list[Picked] = []
    for part in parts:
        small += (piece.held(spool) if spool and piece is not part else piece for piece in part.within(room))
    return [small[run] for run in runs(np.array([part.cost for part in small]), room)]
