"""The torch back end: tensors on any device, reached through plain torch operations on streams of our own."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import EllipsisType

import numpy as np
import torch

from refit.pipeline.geometry.tensors import COL, COLS, OFFSET, ROW, ROWS, STRIDE, TILE, Schema, Shard
from refit.pipeline.memory.bits import address_of, cut, extent, integers, scratch, to_torch
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.memory.digest import LANE_KEYS, collect, digest_matrix
from refit.pipeline.memory.host import DIGEST, READ, WRITE
from refit.pipeline.memory.memory import Memory, Resolved, Write, check_write
from refit.pipeline.memory.resolve import combine, find
from refit.pipeline.memory.streams import LANES, Lane, Lanes, synchronize
from refit.pipeline.runtime.spool import Spool

# Engines load their weights under inference mode, and only that mode may write to such tensors.
_unguarded = torch.inference_mode
_NOTHING = np.empty(0, np.uint8)
_BYTES_PER_LANE = 32  # at least the temporaries of a digest, for each 16 bits that it reads
_BYTES_PER_CHANGE = 64  # at least a change's index and values, and the temporaries of writing it


class DeviceMemory(Memory):
    """Half of `device_bytes` holds staged changes. The lanes share the other half, for what passes through."""

    def __init__(self, schema: Schema, shards: Sequence[Shard]) -> None:
        super().__init__(schema, shards)
        self.flats = [_extent(shard) for shard in shards]
        self.lanes = {device: Lanes(device) for device in dict.fromkeys(tensor.device for tensor in self.tensors)}
        numbers = {device: number for number, device in enumerate(self.lanes)}
        self._device_of = np.array([numbers[tensor.device] for tensor in self.tensors], np.int64)[self.owners]
        self.pinned = any(device.type == "cuda" for device in self.lanes)

    @property
    def lane_bytes(self) -> int:
        return self.device_bytes // (2 * LANES)

    def settle(self) -> None:
        synchronize(self.lanes)

    def by_device(self, spans: np.ndarray) -> Iterator[tuple[torch.device, np.ndarray]]:
        """Each device that holds some of the spans, and flags for those."""
        for number, device in enumerate(self.lanes):
            if (there := self._device_of[spans[:, TILE]] == number).any():
                yield device, there

    def digest(self, spans: np.ndarray) -> np.ndarray:
        return self.visit(spans, DIGEST, _NOTHING)

    def read(self, spans: np.ndarray, out: np.ndarray) -> None:
        self.visit(spans, READ, out)

    def visit(self, spans: np.ndarray, mode: int, flat: np.ndarray) -> np.ndarray:
        """READ copies each span to its place in `flat`, and WRITE from there. All but READ give the spans' digests."""
        digests = np.zeros(len(spans), np.uint64)
        for device, there in self.by_device(spans):
            lane = self.lanes[device].next()
            digests[there] = lane.run_within(partial(self._visit, lane, spans[there], mode, flat), self.lane_bytes)
        return digests

    @_unguarded()
    def _visit(self, lane: Lane, spans: np.ndarray, mode: int, flat: np.ndarray, nbytes: int) -> np.ndarray:
        """Takes at most `nbytes` of the device, and waits for the lane. It is repeated if the device runs out."""
        parts, origins = cut(spans, nbytes // (_BYTES_PER_LANE * np.maximum(self.widths[spans[:, TILE]] // 2, 1)))
        digests, sums, on_host = np.zeros(len(spans), np.uint64), [], to_torch(flat)
        for part, view, index in self._views(parts):
            if mode == READ:
                _within(on_host, part).copy_(view[index])
                continue
            if mode == WRITE:
                view[index] = _within(on_host, part) if index is ... else _within(on_host, part).to(view.device)
            sums.append(digest_matrix(view[index], part[ROW], part[COL]))
        np.add.at(digests, origins[: len(sums)], collect(sums))
        return digests

    def _views(self, spans: np.ndarray) -> Iterator[tuple[list[int], torch.Tensor, torch.Tensor | EllipsisType]]:
        """Each span, with a view of live memory and the index that picks the span's matrix from that view."""
        for span in spans.tolist():
            _, row, height, col, length, _, _, _, tile, address, row_step, col_step, *scatter = span
            flat = self.flats[self.owners[tile]]
            width = flat.itemsize
            start, steps = (address - flat.data_ptr()) // width, (row_step // width, col_step // width)
            if scatter and scatter[-1]:
                top, left = ((at - address_of(self.offsets)) // 8 for at in scatter[:2])
                rows = self.offsets[top + row :][:height] // width + np.arange(height) * steps[0]
                cols = self.offsets[left + col :][:length] // width
                index = to_torch(rows).to(flat.device)[:, None] + to_torch(cols).to(flat.device)
                yield span, flat[start:], index
            else:
                yield span, flat.as_strided((height, length), steps, flat.storage_offset() + start), ...

    def resolve(self, spans: np.ndarray, delta: Delta, spool: Spool) -> Resolved:
        delta, write, owners = delta.joined(), _Sparse(self), self.owners[spans[:, TILE]]
        addresses, bounds, places, new = find(spans, delta.positions, delta.values)
        indices, old, new = spool.take(addresses), spool.take(np.empty_like(new)), spool.take(new)
        edges = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))  # of the runs of spans that lie in one shard
        for owner, start, stop in zip(owners[edges[:-1]], bounds[edges[:-1]], bounds[edges[1:]], strict=True):
            if stop > start:
                flat, part = self.flats[owner], [column[start:stop] for column in (indices, old, new)]
                part[0][:] = (part[0] - flat.data_ptr()) // flat.itemsize
                _in_steps(self.lanes[flat.device].next(), partial(_take, flat), part[:2], self.lane_bytes)
                write.parts[owner].append([*part])
        changes = combine(spans, bounds, places, old, new, int(delta.op), LANE_KEYS)
        return Resolved(write if len(new) else None, spans[:, TILE], changes, new.nbytes)

    def dense(self, spans: np.ndarray, values: np.ndarray, digests: np.ndarray) -> Write:
        return _Dense(self, spans, values, digests)

    def ready(self, writes: list[Write]) -> list[Write]:
        """Join the sparse writes and move them to the device, so that the pause is a few launches for each tensor."""
        joined = _Sparse(self)
        for write in writes:
            if isinstance(write, _Sparse):
                for owner, parts in write.parts.items():
                    joined.parts[owner] += parts
        joined.upload(self.device_bytes // 2)
        return [joined] * bool(joined.parts) + [write for write in writes if not isinstance(write, _Sparse)]


@dataclass(eq=False)
class _Sparse:
    """Writes each new value only over the old one that was staged, so that an undo is right wherever it was stopped."""

    memory: DeviceMemory
    # By shard: runs of indices, old values and new values, on the host or on the shard's device.
    parts: dict[int, list[list[np.ndarray | torch.Tensor]]] = field(default_factory=lambda: defaultdict(list))
    begun: bool = False
    done: bool = False

    def upload(self, room: int) -> None:
        """Whatever does not fit stays on the host, and crosses in the pause."""
        for owner, parts in self.parts.items():
            if (nbytes := sum(column.nbytes for part in parts for column in part)) <= room:
                try:
                    lane, columns = self._lane(owner), map(np.concatenate, zip(*parts, strict=True))
                    parts[:] = [[lane.run(to_torch(column).to, lane.device) for column in columns]]
                    room -= nbytes
                except torch.OutOfMemoryError:
                    room = 0

    def apply(self) -> None:
        self.begun = True
        check_write(moved=self._count(_exchange))
        check_write(wrong=self._count(_verify))
        self.done = True

    def undo(self) -> None:
        if self.begun:
            self._count(partial(_restore, self.done))
            self.begun = self.done = False

    def _count(self, work: Callable[..., torch.Tensor]) -> int:
        """Run `work` on all changes, and add up the faults that it counts. That waits for each device once."""
        counts: dict[Lane, list[torch.Tensor]] = defaultdict(list)
        for owner, parts in self.parts.items():
            lane, on_shard = self._lane(owner), partial(work, self.memory.flats[owner])
            for part in parts:
                counts[lane] += _in_steps(lane, on_shard, part, self.memory.lane_bytes)
        return sum(lane.run(_total, faults) for lane, faults in counts.items())

    def _lane(self, owner: int) -> Lane:
        """Always the same lane of a device: the uploaded changes belong to it, and an undo must follow the write."""
        return self.memory.lanes[self.memory.flats[owner].device].all[0]


@dataclass(eq=False)
class _Dense:
    memory: DeviceMemory
    spans: np.ndarray
    values: np.ndarray  # the new bits; once they are written, the old ones take their room
    digests: np.ndarray
    old: np.ndarray | None = None  # set before anything is written
    done: bool = False

    def apply(self) -> None:
        self.old = old = self._read()
        check_write(wrong=not np.array_equal(self.memory.visit(self.spans, WRITE, self.values), self.digests))
        self.done = True
        np.copyto(self.values, old)
        self.old = self.values

    def undo(self) -> None:
        if self.old is not None:
            new = self._read() if self.done else self.values
            self.memory.visit(self.spans, WRITE, self.old)
            self.old, self.done = None, False
            np.copyto(self.values, new)

    def _read(self) -> np.ndarray:
        self.memory.read(self.spans, bits := scratch(len(self.values), self.values.itemsize, self.memory.pinned))
        return bits


def _in_steps(
    lane: Lane, work: Callable[..., torch.Tensor], columns: Sequence[np.ndarray | torch.Tensor], nbytes: int
) -> list[torch.Tensor]:
    """Call `work` on runs of changes that need at most `nbytes`. It must allocate all it needs before it writes."""
    results, done = [], 0

    @_unguarded()
    def step(budget: int) -> None:
        nonlocal done
        while done < len(columns[0]):
            stop = done + budget // _BYTES_PER_CHANGE
            results.append(work(*(to_torch(column[done:stop]) for column in columns)))
            done = stop

    lane.run_within(step, nbytes)
    return results


def _total(counts: list[torch.Tensor]) -> int:
    return int(torch.stack(counts).sum())


def _take(flat: torch.Tensor, indices: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return out.copy_(flat.index_select(0, indices.to(flat.device)))


def _exchange(flat: torch.Tensor, *columns: torch.Tensor) -> torch.Tensor:
    indices, old, new = (column.to(flat.device) for column in columns)
    moved = (found := flat.index_select(0, indices)) != old
    count = moved.count_nonzero()
    flat.index_copy_(0, indices, torch.where(moved, found, new))
    return count


def _verify(flat: torch.Tensor, indices: torch.Tensor, _: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return (flat.index_select(0, indices.to(flat.device)) != new.to(flat.device)).count_nonzero()


def _restore(everywhere: bool, flat: torch.Tensor, *columns: torch.Tensor) -> torch.Tensor:
    indices, old, new = (column.to(flat.device) for column in columns)
    return _exchange(flat, indices, flat.index_select(0, indices) if everywhere else new, old)


def _extent(shard: Shard) -> torch.Tensor:
    """The memory from a shard's first element to its last, as flat integers."""
    scatter = shard.scatter
    return extent(integers(shard.tensor), int(scatter.rows.max() + scatter.cols.max()) if scatter else 0)


def _within(flat: torch.Tensor, span: list[int]) -> torch.Tensor:
    return flat.as_strided((span[ROWS], span[COLS]), (span[STRIDE], 1), flat.storage_offset() + span[OFFSET])
