"""Generators as each other's sources: a rank's live weights as it offers them, and reading those into another's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from refit.pipeline.errors import InstallError, IntegrityError, WeightsError
from refit.pipeline.geometry.tensors import COLS, INTEGERS, ROWS
from refit.pipeline.memory.memory import Memory, RankMemory
from refit.pipeline.stage import Patch, Request
from refit.stages.backends.nixl.discovery import Found
from refit.stages.backends.nixl.feeds import Link
from refit.stages.backends.nixl.transport import Batch, LiveExposure, plan_batches, region_of


class PeerBoxes:
    """One rank's tiles in an order that does not depend on how its engine lists them."""

    def __init__(self, rank_memory: RankMemory) -> None:
        self.rank_memory, memory, schema = rank_memory, rank_memory.memory, rank_memory.schema
        self.order = np.lexsort(memory.tiles.T[::-1])
        # No peer offers scattered tiles, so a rank that has some must match none.
        described = repr((schema.names, schema.dtypes, schema.shapes)).encode() + memory.offsets.tobytes()
        self.layout = xxhash.xxh3_128_hexdigest(described + memory.tiles[self.order].tobytes())

    def expose(self, loopback: bool) -> tuple[LiveExposure, bytes]:
        """The live memory, and `Table.places` for it."""
        memory = self.rank_memory.memory
        if len(memory.offsets):
            raise WeightsError("its engine has rearranged some weights in a way that peers cannot read")
        exposure = LiveExposure(memory.tensors, loopback)
        numbers = {region: number for number, region in enumerate(exposure.endpoint.regions)}
        regions = [region_of(memory.tensors[owner]) for owner in memory.owners.tolist()]
        places = np.column_stack([np.array([numbers[region] for region in regions], np.int64), memory.places])
        places[:, 1] -= np.array([region.address for region in regions], np.int64)
        return exposure, places[self.order].astype("<i8").tobytes()


@dataclass(frozen=True, eq=False)
class _Piece:
    """A part of a tile whose bytes at the source fit one window."""

    target: torch.Tensor  # a 2-D integer view of live memory
    region: int
    offset: int
    steps: tuple[int, int]  # at the source, in elements

    @property
    def size(self) -> int:
        (rows, cols), (down, across) = self.target.shape, self.steps
        return ((rows - 1) * down + (cols - 1) * across + 1) * self.target.itemsize

    def split(self, window_bytes: int) -> Iterator["_Piece"]:
        if self.size <= max(window_bytes, self.target.itemsize):
            yield self
            return
        dim = max((0, 1), key=lambda dim: (self.target.shape[dim] - 1) * self.steps[dim])
        half = self.target.shape[dim] // 2
        first, second = self.target.tensor_split([half], dim)
        distance = half * self.steps[dim] * self.target.itemsize
        yield from _Piece(first, self.region, self.offset, self.steps).split(window_bytes)
        yield from _Piece(second, self.region, self.offset + distance, self.steps).split(window_bytes)


def _tile(memory: Memory, number: int) -> torch.Tensor:
    storage, width = memory.tensors[memory.owners[number]].untyped_storage(), int(memory.widths[number])
    address, down, across = memory.places[number].tolist()
    shape = memory.tiles[number, [ROWS, COLS]].tolist()
    view = torch.empty(0, dtype=INTEGERS[width], device=storage.device)
    return view.set_(storage, (address - storage.data_ptr()) // width, shape, (down // width, across // width))


def _plan(boxes: PeerBoxes, found: Found, window_bytes: int) -> tuple[list[_Piece], list[Batch]]:
    rank_memory, regions = boxes.rank_memory, found.table.endpoint.regions
    damaged = IntegrityError(f"The table of {found.source.key.worker} does not fit the layout that it names.")
    if len(found.table.places) != 32 * len(boxes.order):
        raise damaged
    pieces: list[_Piece] = []
    places = np.frombuffer(found.table.places, "<i8").reshape(-1, 4).tolist()
    for number, (region, offset, down, across) in zip(boxes.order.tolist(), places, strict=True):
        if rank_memory.written_as[number] == number:
            with torch.inference_mode(False):
                target = _tile(rank_memory.memory, number)
            width = target.itemsize
            piece = _Piece(target, region, offset, (down // width, across // width))
            if min(region, down, across) < 0 or region >= len(regions) or piece.size > regions[region].size:
                raise damaged
            if (regions[region].address + offset) % width:
                raise damaged
            pieces += piece.split(window_bytes)
    pieces.sort(key=lambda piece: (piece.region, piece.offset))
    ranges = np.array([(piece.region, piece.offset, piece.size) for piece in pieces], np.int64).reshape(-1, 3)
    return pieces, plan_batches(found.table.endpoint, ranges, window_bytes)


class PeerWrite:
    """The whole of this rank's memory, with no staged copy and so no undo. The digests are verified afterwards."""

    def __init__(self, link: Link, request: Request, boxes: PeerBoxes, found: Found) -> None:
        """Lease the peer and see that it answers. Nothing more is read until the install."""
        self._link, self._request, self._found, self._written = link, request, found, False
        self._lease = link.lease([found])
        try:
            self._pieces, self._batches = link.plan(
                found, boxes, lambda: _plan(boxes, found, link.window_bytes), request
            )
            first = self._pieces[0]
            self._device = first.target.get_device()
            probe = plan_batches(found.table.endpoint, np.array([(first.region, first.offset, 1)]), 1)
            list(link.read(found, probe, request, self._device))
        except BaseException:
            self._lease.close()
            raise

    def patch(self) -> Patch:
        self._request.wire_bytes += sum(piece.size for piece in self._pieces)  # ranks add these up when they stage
        size = sum(piece.target.nbytes for piece in self._pieces)
        return Patch([self], None, size, self._lease.close)

    def apply(self) -> None:
        self._lease.check()
        done, total = 0, sum(piece.size for piece in self._pieces)
        for batch, window in self._link.read(self._found, self._batches, self._request, self._device):
            self._written = True
            for number, (start, stop) in enumerate(zip(batch.starts, batch.stops, strict=True), batch.first):
                piece = self._pieces[number]
                landed = window[start:stop].view(piece.target.dtype)
                piece.target.copy_(landed.as_strided(piece.target.shape, piece.steps))
            self._request.context.progress("transfer", done := done + batch.nbytes, total)
        self._lease.close()  # the peer need not wait while we verify

    def undo(self) -> None:
        self._link.broken.add(self._found.structure)
        if self._written:
            raise InstallError(f"what was read from the peer {self._found.source.key.worker} cannot be undone")
