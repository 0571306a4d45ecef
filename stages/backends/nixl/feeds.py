"""A generator rank's side of NIXL: its link to the sources, and reading a version from the trainer or from a peer."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from refit.pipeline.errors import DeadlineError, InstallError, IntegrityError, StoreError, WeightsError
from refit.pipeline.feeds import RecordReader, StoredRecord
from refit.pipeline.geometry.plan import Window
from refit.pipeline.geometry.tensors import COLS, INTEGERS, OFFSET, ROWS, STRIDE
from refit.pipeline.memory.bits import UNSIGNED
from refit.pipeline.memory.chunk import Delta, Whole
from refit.pipeline.memory.memory import Memory, RankMemory
from refit.pipeline.runtime.jit import kernel
from refit.pipeline.stage import Context, Feed, Patch, Request
from refit.stages.backends.control.client import Lease
from refit.stages.backends.nixl.agent import HOST
from refit.stages.backends.nixl.discovery import BASE, PATCH, Discovery, Found, control_of
from refit.stages.backends.nixl.transport import Batch, LiveExposure, Reader, plan_batches, region_of

T = TypeVar("T")
_BATCH, _IN_BATCH, _IN_CHUNK, _SIZE = range(4)  # a run's columns: its batch, where it starts in each, and its bytes
_PLANS = 2  # for each source: all of its chunks, and the latest selection


class Link:
    """Finds sources, leases and reads them, and remembers the plans of its reads and the sources that failed."""

    def __init__(self, context: Context, window_bytes: int, gap_bytes: int, stall_s: float) -> None:
        self.context, self.window_bytes, self.gap_bytes = context, window_bytes, gap_bytes
        self.stall_s = min(stall_s, context.timeout_s / 2)  # which leaves time for the next source
        self._control = control_of(context)
        self.discovery = Discovery(self._control, context.run)
        self.broken: set[str] = set()  # the structures of sources that failed a read
        self._plans: dict[str, dict[Hashable, Any]] = {}  # by the source's structure
        self._lock = threading.Lock()
        self._reader = Reader(window_bytes, self._control.address.is_loopback)

    def lease(self, sources: Sequence[Found]) -> Lease:
        """Also drops the connections and plans of sources that have gone."""
        tables = self.discovery.tables
        with self._lock:
            self._reader.keep_only({table.endpoint.agent for table in tables.values()})
            self._plans = {structure: plans for structure, plans in self._plans.items() if structure in tables}
            self.broken &= tables.keys()
        return self._control.lease(self.context.run, self.context.name, [found.source for found in sources])

    def plan(self, found: Found, key: Hashable, make: Callable[[], T], request: Request) -> T:
        plans = self._plans.setdefault(found.structure, {})
        if key not in plans:
            with request.metrics.timing("plan"):
                plans[key] = make()
        plans[key] = plans.pop(key)  # the one that was used longest ago comes first, and goes first
        while len(plans) > _PLANS:
            del plans[next(iter(plans))]
        return plans[key]

    def read(
        self, found: Found, batches: list[Batch], request: Request, device: int = HOST
    ) -> Iterator[tuple[Batch, torch.Tensor]]:
        start_ns, asked_at, nbytes = time.perf_counter_ns(), time.perf_counter(), 0
        try:
            for batch, window in self._reader.read(found.table.endpoint, batches, self.stall_s, device):
                request.wire_seconds += time.perf_counter() - asked_at
                nbytes += batch.nbytes
                yield batch, window
                asked_at = time.perf_counter()
            self.broken.discard(found.structure)
        except (StoreError, DeadlineError) as error:
            self.broken.add(found.structure)
            version = request.target.entry.version
            raise type(error)(f"Reading {version} from {found.source.key.worker} over NIXL failed: {error}.") from None
        finally:
            request.metrics.add(found.table.kind, start_ns, nbytes)
            request.wire_bytes += nbytes

    def close(self) -> None:
        self._plans.clear()
        self._reader.close()


def needed_runs(blocks: np.ndarray, width: int, gap_bytes: int) -> np.ndarray:
    """Rows of (start, size), in bytes of a chunk, that cover `blocks`. A gap is read too if a descriptor costs more."""
    apart = (blocks[:, STRIDE] - blocks[:, COLS]) * width > gap_bytes
    counts = np.where(apart, blocks[:, ROWS], 1)
    sizes = np.where(apart, 0, (blocks[:, ROWS] - 1) * blocks[:, STRIDE]) + blocks[:, COLS]
    rows = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = (np.repeat(blocks[:, OFFSET], counts) + rows * np.repeat(blocks[:, STRIDE], counts)) * width
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate((starts + np.repeat(sizes, counts) * width)[order])
    first = np.concatenate([[True], starts[1:] - stops[:-1] > gap_bytes])
    return np.stack([starts[first], stops[np.roll(first, -1)] - starts[first]], axis=1)


@dataclass(frozen=True, eq=False)
class _Plan:
    batches: list[Batch]
    runs: dict[int, np.ndarray]  # for each chunk, a row for each run of bytes that is read


def _make_plan(found: Found, region: int, wanted: Mapping[int, tuple[int, np.ndarray]], window_bytes: int) -> _Plan:
    """`wanted` gives each chunk's offset in `region`, and its runs."""
    runs = np.concatenate([chunk_runs for _, chunk_runs in wanted.values()])
    counts = [len(chunk_runs) for _, chunk_runs in wanted.values()]
    offsets = np.repeat([offset for offset, _ in wanted.values()], counts) + runs[:, 0]
    ranges = np.stack([np.full(len(runs), region), offsets, runs[:, 1]], axis=1)
    batches = plan_batches(found.table.endpoint, ranges, window_bytes)
    numbers = np.repeat(np.arange(len(batches)), [len(batch.starts) for batch in batches])
    table = np.column_stack([numbers, np.concatenate([batch.starts for batch in batches]), runs])
    return _Plan(batches, dict(zip(wanted, np.split(table, np.cumsum(counts)[:-1]), strict=True)))


class _TrainerFeed(Feed):
    """Everything is read in `fetch`, so the lease is short and the trainer is free before any decoding begins."""

    def __init__(self, link: Link, request: Request, sources: Mapping[int, Found]) -> None:
        self.layout = request.target.layout
        self._link, self._request, self._sources = link, request, sources
        self._fetched: dict[int, tuple[_Plan, list[np.ndarray]]] = {}

    def _plan(self, found: Found, windows: Sequence[Window]) -> _Plan:
        raise NotImplementedError

    def fetch(self, windows: Sequence[Window]) -> None:
        by_rank: dict[int, list[Window]] = defaultdict(list)
        for window in filter(self.changes, windows):
            by_rank[window.rank].append(window)
        if not by_rank:
            return
        link, request, sources, ranks = self._link, self._request, self._sources, sorted(by_rank)
        plans = {rank: self._plan(sources[rank], by_rank[rank]) for rank in ranks}
        total, done = sum(batch.nbytes for plan in plans.values() for batch in plan.batches), 0
        turn = hash((request.context.name, request.context.group.rank)) % len(ranks)  # so readers start apart
        with link.lease([sources[rank] for rank in ranks]) as lease:
            for rank in ranks[turn:] + ranks[:turn]:
                self._fetched[rank] = (plans[rank], kept := [])
                for batch, landed in link.read(sources[rank], plans[rank].batches, request):
                    kept.append(request.spool.copy(landed.numpy()[: batch.stops[-1]]))
                    request.context.progress("transfer", done := done + batch.nbytes, total)
            lease.check()  # so a trainer that stopped waiting is told from damage, and the next version is tried

    def _bytes(self, window: Window, size: int) -> np.ndarray:
        """A chunk of `size` bytes. What was not read of it is undefined, and lies outside this rank's blocks."""
        plan, kept = self._fetched[window.rank]
        runs = plan.runs[window.chunk]
        if runs[0, _SIZE] == size:
            return kept[runs[0, _BATCH]][runs[0, _IN_BATCH] :][:size]
        chunk = np.empty(size, np.uint8)
        for batch in np.unique(runs[:, _BATCH]).tolist():
            _spread(kept[batch], runs[runs[:, _BATCH] == batch], chunk)
        chunk.flags.writeable = False  # so the install stage copies its part out, and keeps no more
        return chunk


class ShardFeed(_TrainerFeed):
    """The new bits of just this rank's boxes."""

    whole, needs_base = True, False

    def _plan(self, found: Found, windows: Sequence[Window]) -> _Plan:
        routing = self._request.rank_memory.routing(self.layout)

        def make() -> _Plan:
            offsets, blocks = self.layout.grid(windows[0].rank).offsets, routing.blocks
            wanted = {
                w.chunk: (int(offsets[w.chunk]), needed_runs(blocks[w.start : w.stop], w.width, self._link.gap_bytes))
                for w in windows
            }
            return _make_plan(found, BASE, wanted, self._link.window_bytes)

        key = (routing, tuple(window.chunk for window in windows))
        return self._link.plan(found, key, make, self._request)

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        return Whole(window.size, self._bytes(window, window.size * window.width).view(UNSIGNED[window.width]))


class PatchFeed(_TrainerFeed):
    """The encoded records of the chunks that changed in the target's own step."""

    whole = False

    def __init__(self, link: Link, request: Request, sources: Mapping[int, Found]) -> None:
        super().__init__(link, request, sources)
        self._reader = RecordReader(request.context, request.target, request.history.uri)
        self.needs_base = self._reader.needs_base

    def _record(self, window: Window) -> StoredRecord | None:
        return self._reader.find(window.rank, window.chunk, window.size, window.width)

    def changes(self, window: Window) -> bool:
        return self._record(window) is not None

    def _plan(self, found: Found, windows: Sequence[Window]) -> _Plan:
        sizes = self._reader.table(windows[0].rank)["size"].astype(np.int64)
        offsets = np.cumsum(sizes) - sizes
        wanted = {w.chunk: (int(offsets[w.chunk]), np.array([[0, sizes[w.chunk]]])) for w in windows}
        return _make_plan(found, PATCH, wanted, self._link.window_bytes)

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        record = self._record(window)
        assert record
        where = f"The patch from trainer rank {window.rank}"
        return self._reader.decode(record, self._bytes(window, record.nbytes), base, where)


@kernel
def _spread(packed: np.ndarray, runs: np.ndarray, chunk: np.ndarray) -> None:
    for run in runs:
        source, target = packed[run[_IN_BATCH] :][: run[_SIZE]], chunk[run[_IN_CHUNK] :][: run[_SIZE]]
        for at in range(min(len(source), len(target))):
            target[at] = source[at]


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


def _plan_pieces(boxes: PeerBoxes, found: Found, window_bytes: int) -> tuple[list[_Piece], list[Batch]]:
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
                found, boxes, lambda: _plan_pieces(boxes, found, link.window_bytes), request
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
