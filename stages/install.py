"""The install stage: from a route's deltas to absolute values, written into the tensors that the engine already has.

Differences are never applied to live memory: on tied storage, or in a retry, they would apply twice.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from refit.pipeline.errors import ConfigError, one_of
from refit.pipeline.geometry.plan import Window
from refit.pipeline.geometry.tensors import COLS, OFFSET, ROWS, STRIDE, TENSOR, TILE, Schema, Shard
from refit.pipeline.memory.bits import UNSIGNED, address_of, place, scratch, starts
from refit.pipeline.memory.chunk import SPARSE, Delta, Op
from refit.pipeline.memory.digest import digest_spans, flat_spans
from refit.pipeline.memory.fused.memory import memory_for
from refit.pipeline.memory.fused.trial import BACKENDS
from refit.pipeline.memory.host import READ, WRITE, move
from refit.pipeline.memory.memory import Memory, Resolved
from refit.pipeline.runtime.jit import kernel
from refit.pipeline.stage import Engine, Feed, Leg, Patch, Request, Stage
from refit.stages.diff import differing
from refit.stages.engines.module import as_engine


class Installer(Stage):
    """Turns a route's legs into a patch while the engine serves, and writes that patch in the pause.

    The subscriber owns the order of pause, write, verification, refresh and undo, so no stage can leave one out. To
    change only how the bits are written, override `write_patch` and `undo_patch`.
    """

    slot = "install"
    backend = "auto"  # what reads and writes live memory
    check_base = True  # whether all live weights are read before each patch is made, to notice drift
    check_result = False  # whether they are all read again in the pause, after the write
    partial = False  # whether the engine may hold tensors that a version does not have; they are left as they are

    def engine(self, target: Any) -> Engine:
        """The engine for what the user passed to `refit.subscriber`."""
        if type(target).__name__ == "ContinuousBatchingManager":  # by name, so that transformers is not imported
            from refit.stages.engines.batching import ContinuousBatching

            return ContinuousBatching(target)
        return as_engine(target)

    def memory(self, schema: Schema, shards: Sequence[Shard]) -> Memory:
        """The back end that reads, digests and writes these shards."""
        return memory_for(schema, shards, self.backend)

    def __call__(self, legs: Sequence[Leg], request: Request) -> Patch:
        """Resolve the legs into the values that this rank must hold. It must not write to live memory."""
        return Resolver(request).patch(legs)

    def write_patch(self, patch: Patch, request: Request) -> None:
        """Write the patch into live memory. The engine is paused. No write may still be running when this ends."""
        request.context.workers.map(lambda write: write.apply(), patch.writes)

    def undo_patch(self, patch: Patch, request: Request) -> None:
        """Put the old bits back, however far `write_patch` got, or if it never began. The result is then verified."""
        for write in reversed(patch.writes):
            write.undo()


class InPlaceInstall(Installer):
    """Resolves deltas into absolute values at this rank's addresses, and swaps them in."""

    def __init__(
        self, backend: str = "auto", check_base: bool = True, check_result: bool = False, partial: bool = False
    ) -> None:
        self.backend = one_of("install.backend", backend, BACKENDS)
        self.check_base, self.check_result, self.partial = check_base, check_result, partial


@dataclass(frozen=True, eq=False)
class _Task:
    window: Window
    spans: np.ndarray  # to be written
    known: np.ndarray  # all that this rank holds of the chunk


class Resolver:
    """Collects the writes of one patch, leg by leg."""

    def __init__(self, request: Request) -> None:
        self._request, self._rank_memory, self._memory = request, request.rank_memory, request.rank_memory.memory
        self._resolved: list[Resolved] = []
        self._shadow: tuple[np.ndarray, np.ndarray] | None = None  # a host copy of all tiles, and their places in it

    def patch(self, legs: Sequence[Leg]) -> Patch:
        request = self._request
        for leg in legs:
            self._add(leg)
        with request.metrics.timing("resolve"):
            writes, changes = self._memory.finish(self._resolved, request.spool, request.context.workers)
        changed_bytes = sum(chunk.changed_bytes for chunk in self._resolved)
        return Patch(writes, changes[self._rank_memory.written_as], changed_bytes)

    def _add(self, leg: Leg) -> None:
        """Fetch, decode and resolve a chain of versions, chunk by chunk.

        If the layout changes within a chain, the intermediate weights go in a host copy.
        """
        runs = [list(feeds) for _, feeds in itertools.groupby(leg.feeds, lambda feed: feed.layout.structure)]
        if len(runs) > 1 and self._shadow is None:
            self._make_shadow()
        needs_base = any(feed.needs_base for feed in leg.feeds)
        tasks = [self._tasks(feeds, leg.tensors | (needs_base and feeds is not runs[-1])) for feeds in runs]
        for feeds, run_tasks in zip(runs, tasks, strict=True):
            for feed in feeds:
                feed.fetch([task.window for task in run_tasks])
        workers, expected_bytes = self._request.context.workers, self._request.target.entry.changed_bytes
        for feeds, run_tasks in zip(runs, tasks, strict=True):
            work = partial(self._resolve, feeds, feeds is runs[0], feeds is runs[-1])
            self._resolved += filter(None, workers.map_changes(work, run_tasks, expected_bytes * len(feeds)))

    def _tasks(self, feeds: Sequence[Feed], tensors: np.ndarray) -> list[_Task]:
        routing = self._rank_memory.routing(feeds[0].layout)
        wanted = tensors[routing.blocks[:, TENSOR]]
        before = np.concatenate([[0], np.cumsum(wanted)]).tolist()
        needs_base, tasks = any(feed.needs_base for feed in feeds), []
        for window in routing.windows:
            if count := before[window.stop] - before[window.start]:
                known = routing.blocks[window.start : window.stop]
                spans = known if count == len(known) else known[wanted[window.start : window.stop]]
                tasks.append(_Task(window, spans, known))
                if needs_base and _area(np.unique(known[:, : STRIDE + 1], axis=0)) < window.size:
                    name = self._rank_memory.schema.names[known[0, TENSOR]]
                    raise ConfigError(
                        "install: this history's encoding is decoded from each chunk's old values, and this rank holds "
                        f"only a part of the chunk with {name!r}. Publish with encode=planes for sharded generators."
                    )
        return tasks

    def _resolve(self, feeds: Sequence[Feed], first: bool, last: bool, task: _Task) -> Resolved | None:
        """One chunk through `feeds`, from the live weights if they are the `first`, and to a write if the `last`.

        A few sparse deltas are merged, and the chunk is not read. Any others are applied to a copy of it.
        """
        window = task.window
        feeds = [feed for feed in feeds if feed.changes(window)]
        if not feeds and first and last:
            return None
        copy: np.ndarray | None = None
        unapplied = deque[Delta]()

        def bits() -> np.ndarray:
            """The chunk after the deltas so far."""
            nonlocal copy
            copy = self._read(task, first) if copy is None else copy
            while unapplied:
                unapplied.popleft().apply(copy)
            return copy

        sparse: list[Delta] = []
        # How many more changes may be merged; below 0, none.
        room = window.size * self._memory.merged_share if first and last else -1
        for feed in feeds:
            delta = feed.delta(window, bits)
            mergeable = delta.sparse and (not sparse or delta.op is sparse[0].op)
            room = room - delta.count if mergeable else -1
            if delta.op is Op.SET and not delta.sparse:
                unapplied.clear()
                copy = delta.values if delta.values.flags.writeable or feed is feeds[-1] else delta.values.copy()
                continue
            unapplied.append(delta)
            if room >= 0:
                sparse.append(delta)
            else:
                bits()
        if not last:
            move(self._shadow_spans(task.spans), np.require(bits(), requirements="W"), WRITE)
            return None
        start_ns = time.perf_counter_ns()
        if room >= 0:
            resolved = self._memory.resolve(task.spans, merged(sparse), self._request.spool)
        else:
            resolved = self._absolute(task, bits())
        self._request.metrics.add("resolve", start_ns, resolved.changed_bytes)
        return resolved

    def _read(self, task: _Task, live: bool) -> np.ndarray:
        """A chunk's bits, from live memory or from the host copy; zeros where this rank holds none."""
        bits = scratch(task.window.size, task.window.width, self._memory.pinned)
        if not self._covers(task.known, task.window):
            bits.fill(0)
        if live:
            self._memory.read(task.known, bits)
        else:
            move(self._shadow_spans(task.known), bits, READ)
        return bits

    def _covers(self, spans: np.ndarray, window: Window) -> bool:
        """Whether the spans are the whole chunk, each element once."""
        return _area(spans) == window.size and not self._rank_memory.repeated[spans[:, TILE]].any()

    def _absolute(self, task: _Task, new: np.ndarray) -> Resolved:
        """Write what differs from `new`, so that even after a full download the pause follows the change."""
        spans, window, spool = task.spans, task.window, self._request.spool
        covers, area = self._covers(spans, window), _area(spans)
        old = scratch(window.size, window.width, self._memory.pinned)
        if not covers:
            np.copyto(old, new)
        self._memory.read(spans, old)
        # `old` shows one copy of a box that is held twice, so such boxes are written in full.
        most = -1 if self._rank_memory.repeated[spans[:, TILE]].any() else area // SPARSE
        if (delta := differing(new, old, most)).sparse:
            return self._memory.resolve(spans, delta, spool)
        source = flat_spans(spans, new, spans[:, STRIDE])
        digests = digest_spans(source, window.width)
        if covers:
            values = spool.take(new)
        else:
            sizes, spans = spans[:, ROWS] * spans[:, COLS], spans.copy()
            for table in (spans, source):
                table[:, OFFSET], table[:, STRIDE] = starts(sizes), table[:, COLS]
            move(source, values := spool.allocate(area * window.width).view(UNSIGNED[window.width]), READ)
        write = self._memory.dense(spans, values, digests)
        return Resolved(write, spans[:, TILE], digests - self._memory.digest(spans), delta.changed_bytes)

    def _make_shadow(self) -> None:
        tiles, widths = self._memory.tiles, self._memory.widths
        sizes = -(-tiles[:, ROWS] * tiles[:, COLS] * widths // 8) * 8
        room = self._request.spool.allocate(int(sizes.sum()))
        self._shadow = room, np.column_stack([address_of(room) + starts(sizes), tiles[:, COLS] * widths, widths])

    def _shadow_spans(self, spans: np.ndarray) -> np.ndarray:
        assert self._shadow is not None
        return place(spans, self._memory.tiles, self._shadow[1])


def _area(spans: np.ndarray) -> int:
    return int(spans[:, ROWS] @ spans[:, COLS])


def merged(deltas: Sequence[Delta]) -> Delta:
    """One sparse delta that does what these do in turn. They have one op, and are merged by halves, as in a sort."""
    if len(deltas) == 1:
        return deltas[0]
    earlier, later = merged(deltas[: len(deltas) // 2]).joined(), merged(deltas[len(deltas) // 2 :]).joined()
    positions, values = _merge(earlier.positions, earlier.values, later.positions, later.values, int(later.op))
    return Delta(later.size, values, positions, later.op)


@kernel
def _merge(
    early_at: np.ndarray, early: np.ndarray, late_at: np.ndarray, late: np.ndarray, op: int
) -> tuple[np.ndarray, np.ndarray]:
    """Two ascending lists of changes as one. Differences that cancel are dropped."""
    if len(early_at) != len(early) or len(late_at) != len(late):
        raise IndexError("a delta needs one value for each position")
    positions, values = np.empty(len(early) + len(late), np.uint32), np.empty(len(early) + len(late), early.dtype)
    i = j = count = np.uint64(0)
    one, sets = np.uint64(1), op == Op.SET.value
    while i < np.uint64(len(early)) and j < np.uint64(len(late)):
        x, y = early_at[i], late_at[j]  # which comes first cannot be predicted, so nothing branches on it
        in_early, in_late = np.uint64(x <= y), np.uint64(y <= x)
        first, second = early[i] * (np.uint64(x < y) if sets else in_early), late[j] * in_late
        positions[count], values[count] = min(x, y), first ^ second if op == Op.XOR.value else first + second
        i, j, count = i + in_early, j + in_late, count + (one if sets else np.uint64(values[count] != 0))
    for rest_at, rest, start in ((early_at, early, i), (late_at, late, j)):
        for at in range(start, np.uint64(len(rest))):
            positions[count], values[count] = rest_at[at], rest[at]
            count += one
    return positions[:count], values[:count]
