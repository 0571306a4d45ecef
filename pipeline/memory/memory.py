"""One rank's live tensors as a table of tiles, and what a back end must be able to do with them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Protocol

import numpy as np
import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.geometry.tiles import COLS, ROWS, STRIDE, TENSOR, TILE, rectangles
from refit.pipeline.memory.locate import Located
from refit.pipeline.memory.spans import cut, place, runs
from refit.pipeline.memory.streams import DEVICE_BYTES
from refit.pipeline.runtime.pools import ThreadPools
from refit.pipeline.runtime.spool import Spool

_SLAB_BYTES = 8 << 20  # of one task, when all of memory is read


class Write(Protocol):
    """A part of an install. Once applied, it holds the bits that it replaced."""

    def apply(self) -> None:
        """Write and read back. `ConflictError` if memory was not as staged; `InstallError` if it did not take."""

    def undo(self) -> None:
        """Put back whatever `apply` wrote, even if it raised."""


@dataclass(frozen=True, eq=False)
class Resolved:
    """One chunk's part of an install."""

    write: Write | None
    tiles: np.ndarray
    changes: np.ndarray  # what the write adds to the digests of those tiles
    changed_bytes: int


class Memory(ABC):
    """Holds on to the shards' storage, so that its addresses stay valid unless that storage itself is resized."""

    pinned = False  # whether host buffers that it fills should be pinned
    device_bytes = DEVICE_BYTES  # the most device memory that it may take; its owner sets this from the context

    def __init__(self, schema: Schema, shards: Sequence[Shard]) -> None:
        """Every shard is a valid box of a tensor in `schema`."""
        self.schema, self.shards = schema, shards
        self.tensors = [shard.tensor.detach() for shard in shards]
        self._addresses = self._addresses_now()
        rows = []
        for owner, (shard, tensor) in enumerate(zip(shards, self.tensors, strict=True)):
            number, size, strides, width = (
                schema.index[shard.name],
                tuple(tensor.shape),
                tensor.stride(),
                tensor.itemsize,
            )
            if 0 in strides and any(n > 1 and not stride for n, stride in zip(size, strides, strict=True)):
                raise WeightsError(f"install: {shard.name!r} is an expanded view, whose elements share memory.")
            address, step = tensor.data_ptr(), strides[-1] if size and size[-1] > 1 else 1
            for own, distance, down in rectangles(
                schema.shapes[number], shard.offset or (0,) * len(size), size, strides
            ):
                rows.append((number, *own, address + distance * width, down * width, step * width, owner))
        unique = {row[:-1]: row for row in rows}  # tied names are one tile
        table = np.array(list(unique.values()), np.int64).reshape(-1, 9)
        self.tiles = np.ascontiguousarray(table[:, :5])
        self.places = table[:, 5:8]  # address, row step and column step of each tile
        self.owners = table[:, 8]  # the shard of each tile
        self.widths = schema.widths[self.tiles[:, TENSOR]]
        self._slabs: list[np.ndarray] | None = None

    def moved(self) -> bool:
        """Whether a shard's tensor now lies elsewhere, as after `.data = ...` or a resize of its storage."""
        return self._addresses_now() != self._addresses

    def _addresses_now(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, map(itemgetter(1), self.shards)))

    def spans(self, blocks: np.ndarray) -> np.ndarray:
        return place(blocks, self.tiles, self.places)

    def measure(self, workers: ThreadPools) -> np.ndarray:
        """The digest of every tile, from one read of all of it."""
        if self._slabs is None:
            self._slabs = self.slabs()
        digests = np.zeros(len(self.tiles), np.uint64)
        for slab, sums in zip(self._slabs, workers.map(self.digest, self._slabs), strict=True):
            np.add.at(digests, slab[:, TILE], sums)
        return digests

    def whole_spans(self) -> np.ndarray:
        """Each tile as one span."""
        blocks = np.zeros((len(self.tiles), TILE + 1), np.int64)
        blocks[:, :5], blocks[:, STRIDE], blocks[:, TILE] = self.tiles, self.tiles[:, COLS], np.arange(len(blocks))
        return self.spans(blocks)

    def slabs(self) -> list[np.ndarray]:
        """All tiles as spans, in groups of one element width and a few megabytes."""
        slabs, whole = [], self.whole_spans()
        for width in np.unique(self.widths).tolist():
            spans, _ = cut(whole[self.widths == width], _SLAB_BYTES // width)
            slabs += [spans[own] for own in runs(spans[:, ROWS] * spans[:, COLS] * width, _SLAB_BYTES)]
        return slabs

    def resolve(self, spans: np.ndarray, positions: np.ndarray, values: np.ndarray, op: int, spool: Spool) -> Resolved:
        """The write that a sparse delta comes to in some spans. A back end may leave the work to `finish`."""
        located = self.locate(spans, positions, values, op)
        addresses, old, new = map(spool.adopt, (located.addresses, located.old, located.new))
        write = self.sparse(spans, located._replace(addresses=addresses, old=old, new=new)) if len(new) else None
        return Resolved(write, spans[:, TILE], located.digest_changes, new.nbytes)

    def finish(self, parts: Sequence[Resolved], spool: Spool, workers: ThreadPools) -> tuple[list[Write], np.ndarray]:
        """The writes of a whole install, ready for the pause, and what they add to the digest of each tile."""
        changes = np.zeros(len(self.tiles), np.uint64)
        if parts:
            np.add.at(changes, np.concatenate([p.tiles for p in parts]), np.concatenate([p.changes for p in parts]))
        return self.ready([part.write for part in parts if part.write]), changes

    def settle(self) -> None:  # noqa: B027
        """Wait for all work that is queued on the devices. Called only while the engine is paused."""

    # In each call, the spans have one element width.

    @abstractmethod
    def digest(self, spans: np.ndarray) -> np.ndarray:
        """The digest of each span."""

    @abstractmethod
    def read(self, spans: np.ndarray, out: np.ndarray) -> None:
        """Copy each span to its place in the flat array `out`."""

    @abstractmethod
    def locate(self, spans: np.ndarray, positions: np.ndarray, values: np.ndarray, op: int) -> Located:
        """Resolve a sparse delta against what the spans hold now."""

    @abstractmethod
    def sparse(self, spans: np.ndarray, located: Located) -> Write:
        """A write of single elements."""

    @abstractmethod
    def dense(self, spans: np.ndarray, values: np.ndarray, digests: np.ndarray) -> Write:
        """A write of whole spans from the flat array `values`, which it takes over. Each has its own place there."""

    def ready(self, writes: list[Write]) -> list[Write]:
        """Do whatever shortens the pause."""
        return writes
