"""One rank's live tensors as a table of tiles, and what a back end must be able to do with them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import itemgetter
from typing import Protocol

import numpy as np
import torch

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.geometry.tiles import ADDRESS, COL, COL_STEP, COLS, ROW, ROW_STEP, ROWS, TENSOR, TILE, rectangles
from refit.pipeline.memory.locate import Located
from refit.pipeline.runtime.pools import ThreadPools

_SLAB_BYTES = 8 << 20  # of one task, when all of memory is read


class Write(Protocol):
    """A part of an install. Once applied, it holds the bits that it replaced."""

    def apply(self) -> None:
        """Write and read back. `ConflictError` if memory was not as staged; `InstallError` if it did not take."""

    def undo(self) -> None:
        """Put back whatever `apply` wrote, even if it raised."""


class Memory(ABC):
    """Holds on to the shards' storage, so that its addresses stay valid unless that storage itself is resized."""

    pinned = False  # whether host buffers that it fills should be pinned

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
        self.settle()
        for slab, sums in zip(self._slabs, workers.map(self.digest, self._slabs), strict=True):
            np.add.at(digests, slab[:, TILE], sums)
        return digests

    def slabs(self) -> list[np.ndarray]:
        """All tiles as spans, in groups of one element width and a few megabytes."""
        slabs = []
        for width in np.unique(self.widths).tolist():
            own = np.flatnonzero(self.widths == width)
            height = np.maximum(_SLAB_BYTES // (self.tiles[own, COLS] * width), 1)
            counts = -(-self.tiles[own, ROWS] // height)
            down = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * np.repeat(height, counts)
            blocks = np.zeros((len(down), TILE + 1), np.int64)
            blocks[:, TILE] = np.repeat(own, counts)
            blocks[:, :5] = self.tiles[blocks[:, TILE]]
            blocks[:, ROW] += down
            blocks[:, ROWS] = np.minimum(blocks[:, ROWS] - down, np.repeat(height, counts))
            group = np.cumsum(blocks[:, ROWS] * blocks[:, COLS] * width) // _SLAB_BYTES
            slabs += np.split(self.spans(blocks), np.flatnonzero(np.diff(group)) + 1)
        return slabs

    def settle(self) -> None:  # noqa: B027
        """Wait for work that is queued on the devices."""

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


def place(blocks: np.ndarray, tiles: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Add to each block where it is, given the address and steps of the tiles that the blocks lie in."""
    tile, where = tiles[blocks[:, TILE]], places[blocks[:, TILE]]
    spans = np.empty((len(blocks), COL_STEP + 1), np.int64)
    spans[:, : TILE + 1] = blocks[:, : TILE + 1]
    spans[:, ADDRESS] = where[:, 0] + (blocks[:, ROW] - tile[:, ROW]) * where[:, 1]
    spans[:, ADDRESS] += (blocks[:, COL] - tile[:, COL]) * where[:, 2]
    spans[:, ROW_STEP], spans[:, COL_STEP] = where[:, 1], where[:, 2]
    return spans


def synchronize(devices: set[torch.device]) -> None:
    for device in devices:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
