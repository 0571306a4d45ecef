"""The torch back end: tensors on any device, reached through plain torch operations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from refit.pipeline.errors import ConflictError, InstallError
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.geometry.tiles import ADDRESS, COL, COL_STEP, COLS, OFFSET, ROW, ROW_STEP, ROWS, STRIDE, TILE
from refit.pipeline.memory.bits import integers, to_host, to_torch
from refit.pipeline.memory.digest import collect, digest_matrix
from refit.pipeline.memory.host import MOVED, NOT_TAKEN
from refit.pipeline.memory.locate import Located, locate
from refit.pipeline.memory.memory import Memory, Write, synchronize

# Engines load their weights under inference mode, and only that mode may write to such tensors.
_unguarded = torch.inference_mode
_COMPARED = 1 << 23  # elements checked at a time: each check waits for the device, and copies them four times


class DeviceMemory(Memory):
    def __init__(self, schema: Schema, shards: Sequence[Shard]) -> None:
        super().__init__(schema, shards)
        self._flats = [_extent(tensor) for tensor in self.tensors]
        self._devices = {tensor.device for tensor in self.tensors}
        self.pinned = any(device.type == "cuda" for device in self._devices)

    def settle(self) -> None:
        synchronize(self._devices)

    def views(self, spans: np.ndarray) -> Iterator[tuple[list[int], torch.Tensor]]:
        for span in spans.tolist():
            flat = self._flats[self.owners[span[TILE]]]
            width = flat.itemsize
            start = flat.storage_offset() + (span[ADDRESS] - flat.data_ptr()) // width
            steps = (span[ROW_STEP] // width, span[COL_STEP] // width)
            yield span, flat.as_strided((span[ROWS], span[COLS]), steps, start)

    @_unguarded()
    def digest(self, spans: np.ndarray) -> np.ndarray:
        return collect([digest_matrix(view, span[ROW], span[COL]) for span, view in self.views(spans)])

    @_unguarded()
    def read(self, spans: np.ndarray, out: np.ndarray) -> None:
        flat = to_torch(out)
        for span, view in self.views(spans):
            _within(flat, span).copy_(view)

    def _indices(
        self, spans: np.ndarray, addresses: np.ndarray, bounds: np.ndarray
    ) -> Iterator[tuple[int, slice, np.ndarray]]:
        """For each run of spans in one shard: the shard, its part of the addresses, and those as indices."""
        owners = self.owners[spans[:, TILE]]
        edges = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
        for owner, start, stop in zip(owners[edges[:-1]], bounds[edges[:-1]], bounds[edges[1:]], strict=True):
            if stop > start:
                flat = self._flats[owner]
                yield owner, slice(start, stop), (addresses[start:stop] - flat.data_ptr()) // flat.itemsize

    def locate(self, spans: np.ndarray, positions: np.ndarray, values: np.ndarray, op: int) -> Located:
        @_unguarded()
        def take(addresses: np.ndarray, bounds: np.ndarray) -> np.ndarray:
            runs = ((self._flats[owner], indices) for owner, _, indices in self._indices(spans, addresses, bounds))
            return np.concatenate([to_host(flat[torch.from_numpy(indices).to(flat.device)]) for flat, indices in runs])

        return locate(spans, positions, values, op, take)

    def sparse(self, spans: np.ndarray, located: Located) -> Write:
        write = _Sparse(self._flats)
        for owner, part, indices in self._indices(spans, located.addresses, located.bounds):
            write.parts[owner].append((indices, located.old[part], located.new[part]))
        return write

    def dense(self, spans: np.ndarray, values: np.ndarray, digests: np.ndarray) -> Write:
        return _Dense(self, spans, to_torch(values), digests)

    def ready(self, writes: list[Write]) -> list[Write]:
        """Join the sparse writes and move them to the device, so that the pause is a few launches for each tensor."""
        joined = _Sparse(self._flats)
        for write in writes:
            if isinstance(write, _Sparse):
                for owner, parts in write.parts.items():
                    joined.parts[owner] += parts
        joined.upload()
        self.settle()
        return [joined, *(write for write in writes if not isinstance(write, _Sparse))]


@dataclass(eq=False)
class _Sparse:
    flats: list[torch.Tensor]
    parts: dict[int, list[tuple[np.ndarray, np.ndarray, np.ndarray]]] = field(default_factory=lambda: defaultdict(list))
    staged: list[tuple[torch.Tensor, ...]] = field(default_factory=list)  # flat, indices, old, new
    replaced: list[torch.Tensor] = field(default_factory=list)

    def upload(self) -> None:
        while self.parts:
            owner, parts = self.parts.popitem()
            flat = self.flats[owner]
            columns = (to_torch(np.concatenate(column)) for column in zip(*parts, strict=True))
            columns = (column.pin_memory() if flat.is_cuda else column for column in columns)
            self.staged.append((flat, *(column.to(flat.device, non_blocking=True) for column in columns)))

    @_unguarded()
    def apply(self) -> None:
        self.upload()
        pairs: dict[tuple[torch.device, torch.dtype], list[tuple[torch.Tensor, ...]]] = defaultdict(list)
        waiting = 0
        for flat, indices, old, new in self.staged:
            self.replaced.append(flat.index_select(0, indices))
            flat.index_copy_(0, indices, new)
            pairs[flat.device, flat.dtype].append((self.replaced[-1], old, flat.index_select(0, indices), new))
            if (waiting := waiting + len(indices)) >= _COMPARED:
                self._check(pairs.values())
                pairs.clear()
                waiting = 0
        self._check(pairs.values())

    @staticmethod
    def _check(groups: Iterable[list[tuple[torch.Tensor, ...]]]) -> None:
        for rows in groups:
            found, old, written, new = map(torch.cat, zip(*rows, strict=True))
            if not torch.equal(found, old):
                raise ConflictError(MOVED)
            if not torch.equal(written, new):
                raise InstallError(NOT_TAKEN)

    @_unguarded()
    def undo(self) -> None:
        while self.replaced:
            flat, indices, _, _ = self.staged[len(self.replaced) - 1]
            flat.index_copy_(0, indices, self.replaced.pop())


@dataclass(eq=False)
class _Dense:
    memory: DeviceMemory
    spans: np.ndarray
    values: torch.Tensor  # on the host; the old bits of the spans that are done
    digests: np.ndarray
    done: int = 0

    @_unguarded()
    def apply(self) -> None:
        for span, view in self.memory.views(self.spans):
            own = _within(self.values, span)
            new = own.to(view.device, copy=True)
            own.copy_(view)
            self.done += 1
            view.copy_(new)
        if not np.array_equal(self.memory.digest(self.spans), self.digests):
            raise InstallError(NOT_TAKEN)

    @_unguarded()
    def undo(self) -> None:
        for span, view in self.memory.views(self.spans[: self.done]):
            view.copy_(_within(self.values, span))
        self.done = 0


def _extent(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last, as flat integers."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return integers(tensor).as_strided((reach + 1 if tensor.numel() else 0,), (1,))


def _within(flat: torch.Tensor, span: list[int]) -> torch.Tensor:
    return flat.as_strided((span[ROWS], span[COLS]), (span[STRIDE], 1), flat.storage_offset() + span[OFFSET])
