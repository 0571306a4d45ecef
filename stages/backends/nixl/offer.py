"""One rank as a source of weights: a trainer's base, or a generator's live weights in the engine's own layout."""

import logging
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from refit.pipeline.errors import ConfigError, InstallError, IntegrityError, RefitError, WeightsError
from refit.pipeline.geometry.tensors import COLS, INTEGERS, ROWS
from refit.pipeline.history.format import Entry
from refit.pipeline.memory.memory import Memory, RankMemory
from refit.pipeline.stage import Context, Patch, Request
from refit.protos.control_pb2 import Advert
from refit.stages.backends.control.client import Catalog
from refit.stages.backends.nixl.discovery import COMING, Found, Note, Table, control_of, pack, structure_of
from refit.stages.backends.nixl.exposure import Exposure, LiveExposure, region_of
from refit.stages.backends.nixl.feeds import Link
from refit.stages.backends.nixl.reader import Batch, plan_batches

log = logging.getLogger(__name__)


_WATCH_S = 0.5


def has_store(context: Context) -> bool:
    """With no `uri`, the control plane's catalog stands in for the store, and it must not be sent weights."""
    return not isinstance(context.store, Catalog)


def positive(value: float, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{key} is {value!r}; it must be a number above 0.")
    return value


class Offer:
    """Leases only spare readers a wasted read: digests decide. So no failure here fails a publish or an install."""

    def __init__(self, context: Context, kind: str, drain_s: float, heartbeat_s: float | None = None) -> None:
        self._kind, self._group = kind, context.group
        self._drain_s = min(drain_s, context.timeout_s / 2)  # the other ranks wait for this one
        name = f"{context.name}/{kind}/{context.group.rank}"
        self._worker = control_of(context).worker(context.run, name, kind, heartbeat_s)
        self.loopback = control_of(context).connection.address.is_loopback  # then so are all who read from it
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._exposure: Exposure | None = None
        self._places = b""
        self._advert: Advert | None = None  # while it is offered
        watched = weakref.WeakMethod(self._revive), self._closing  # so that a dropped publisher frees its memory
        threading.Thread(target=_watch, args=watched, name="refit-nixl-source", daemon=True).start()

    def expose(self, exposure: Exposure | None, places: bytes = b"") -> None:
        """Take over `exposure`, in place of the last."""
        with self._lock:
            self.withdraw()
            if self._exposure:
                self._exposure.close()
            self._exposure, self._places = exposure, places

    def promise(self, number: int) -> None:
        """Have readers wait for entry `number`, which the log will show a moment before it can be read."""
        with self._logging_failure():
            self._worker.advertise(Advert(slot=COMING, kind=self._kind, number=number, rank=self._group.rank))

    def advertise(self, entry: Entry, layout: str, tensors: int, patch: bool = False) -> None:
        advert = Advert(
            kind=self._kind,
            number=entry.number,
            version=entry.version,
            replica=layout,
            rank=self._group.rank,
            tensor_count=tensors,
            note=pack(Note(fingerprint=entry.fingerprint, patch=patch)),
        )
        with self._lock:
            self._advert = advert
            self._send()

    def withdraw(self) -> None:
        """Refuse new readers, and give those that hold a lease a while to finish."""
        with self._lock, self._logging_failure():
            advert, self._advert = self._advert, None
            if advert and (slow := self._worker.withdraw(timeout_s=self._drain_s)):
                log.warning(
                    "%s stops serving %s after waiting %g s for %s, whose read will be refused.",
                    *(self._worker.name, advert.version, self._drain_s, ", ".join(slow)),
                )

    def close(self) -> None:
        self._closing.set()
        self.expose(None)
        self._worker.close()

    def _send(self) -> None:
        if self._advert is None or self._exposure is None:
            return
        endpoint = self._exposure.endpoint
        table = pack(Table(kind=self._kind, layout=self._advert.replica, endpoint=endpoint, places=self._places))
        self._advert.table, self._advert.structure = table, structure_of(table)
        with self._logging_failure():
            self._worker.advertise(self._advert)

    def _revive(self) -> None:
        with self._lock, self._logging_failure():
            if self._exposure and self._exposure.revive():
                log.warning("The process that served %s over NIXL was lost, and is replaced.", self._worker.name)
                self._send()

    @contextmanager
    def _logging_failure(self) -> Iterator[None]:
        try:
            yield
        except RefitError as error:
            log.warning("%s may not be readable over NIXL for now: %s", self._worker.name, error)


def _watch(method: weakref.WeakMethod, closing: threading.Event) -> None:
    while not closing.wait(_WATCH_S) and (revive := method()):
        revive()
        del revive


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
    """The whole of this rank's memory, with no staged copy and so no undo. The digest proof follows it."""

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
            self._request.context.progress("transfer", done := done + int(batch.sizes.sum()), total)
        self._lease.close()  # the peer need not wait for our proof

    def undo(self) -> None:
        self._link.broken.add(self._found.structure)
        if self._written:
            raise InstallError(f"what was read from the peer {self._found.source.key.worker} cannot be undone")
