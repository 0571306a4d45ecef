"""The transfer stage's base class, and its default: choosing a route, then fetching, checking and decoding records."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Self

import numpy as np

from refit.pipeline.errors import MissingError, RefitError, StoreError, whole_number
from refit.pipeline.feeds import LocalVersion, RecordReader, StoredRecord
from refit.pipeline.geometry.plan import Window
from refit.pipeline.history.format import DIGESTS, SEED, Entry, Version, no_weights
from refit.pipeline.history.history import ByteRange, ForeignVersions, History, byte_ranges
from refit.pipeline.history.route import Router, blaming, deltas_to_undo
from refit.pipeline.memory.chunk import Delta, Op
from refit.pipeline.memory.memory import RankMemory
from refit.pipeline.runtime.threads import Task
from refit.pipeline.stage import Context, Feed, Leg, Request, Route, Stage

_MANY_RANGES, _GAP_BYTES = 64, 1 << 20  # with so many requests for one object, reading through gaps is cheaper
_TURNS, _LEAST_TURN_BYTES = 4, 256 << 10  # how many ranges to aim for, and their least size, when they come in turn


class Transferer(Stage):
    """Gets a version's bytes to the rank that needs them.

    For another transport, override `read` alone. This class then picks the cheapest route through the history, asks
    for just the records that overlap this rank, checks and decodes them, and goes round any that are lost or damaged.
    Override `feed` for versions that are not stored as records, and `__call__` to choose the routes yourself.
    """

    slot = "transfer"
    range_bytes = 8 << 20  # the most that one `read` is asked for, unless a single record is larger
    uses_store = False  # whether `read` reads `context.store`, so that errors may name it

    def bind(self, context: Context) -> Self:
        return self.with_context(context)

    def read(self, key: str, offset: int, out: np.ndarray) -> None:
        """Fill the uint8 array `out` from the object that the upload stage stored as `key`, from `offset` on.

        It is called from several threads at once, and must end within `context.timeout_s`. Raise `MissingError` if
        there is no such object, `IntegrityError` if it ends too soon, and `StoreError` if a later try may work.
        An `OSError`, such as a reset connection, reaches the caller as a `StoreError`.
        """
        self.context.store.read_into(key, offset, out)

    def feed(self, request: Request, version: Version) -> Feed:
        """The chunks of one version on a route."""
        if isinstance(version, LocalVersion):
            request.wire_bytes += version.wire_bytes
            request.wire_seconds += version.wire_seconds
            return version.feed
        if version.manifest.encoding == SEED:
            with blaming(version.entry.manifest.key):
                return request.read_seed(version)
        return RecordFeed(request, version, self)

    def __call__(self, request: Request) -> Iterator[Route]:
        """Routes to `request.target`, best first. All ranks must yield equally many.

        If one fails on any rank, its error is added to `request.failures` and the next is asked for. An error that is
        raised here ends the search; see `Route.planned`.
        """
        target, last = request.target, request.last_verified
        if isinstance(target, LocalVersion):  # its history has rebuilt it on this host, so there is no other route
            yield Route([Leg([self.feed(request, target)], request.wanted)])
            return
        need_base = {name for name, decoder in request.context.decoders.items() if decoder.needs_base}
        if last and last.entry.number > target.entry.number:
            yield Route.planned(self._way_back, request, need_base, last)
        avoid: set[object] = set()
        while True:
            yield Route.planned(self._cheapest_route, request, need_base, frozenset(avoid))
            damaged = request.failures[-1].source
            if damaged is None or damaged in avoid:
                return
            avoid.add(damaged)

    def _way_back(self, request: Request, need_base: Collection[str], last: Version) -> Route:
        """Undo the deltas since the target, as for a rollback; or if that will not do, take the cheapest route."""
        undrifted = request.live is not None and (request.live == last.digests)[request.wanted].all()
        with request.metrics.timing("index"):
            deltas = deltas_to_undo(request.history, last, request.target) if undrifted else []
        if not deltas or any(version.manifest.encoding in need_base for version in deltas):
            return self._cheapest_route(request, need_base, ())
        request.wire_bytes += sum(version.entry.manifest.size for version in deltas[1:])
        return Route([Leg([UndoneFeed(self.feed(request, version)) for version in deltas], request.wanted)])

    def _cheapest_route(self, request: Request, need_base: Collection[str], avoid: Collection[object]) -> Route:
        last = request.last_verified
        router = Router(request.history, request.target, request.live, request.wanted, last, avoid, need_base)
        with request.metrics.timing("index"):
            stretches = router.stretches()
        request.wire_bytes += sum(read.size for read in router.versions if read != request.target.entry.manifest)
        return Route([Leg([self.feed(request, each) for each in versions], tensors) for versions, tensors in stretches])

    def history(self, indexed: History) -> History:
        """The history to follow, given the one that the index stage keeps."""
        return indexed

    def rewriting(self) -> AbstractContextManager[object]:
        """Surrounds every write to the live weights, and the pause with it: stop offering them to others here."""
        return nullcontext()

    def serving(self, entry: Entry, rank_memory: RankMemory) -> None:
        """The live weights are verified to be `entry`, after an install or an undo. Must not raise."""


class StoreTransfer(Transferer):
    """Fetches just the records that overlap this rank, at most `range_bytes` in a request.

    `foreign` reads another tool's versions, for as long as the store has no log of ours.
    """

    uses_store = True

    def __init__(self, range_bytes: int = 8 << 20, foreign: Callable[[Context], ForeignVersions] | None = None) -> None:
        self.range_bytes, self.foreign = whole_number("transfer.range_bytes", range_bytes), foreign

    def history(self, indexed: History) -> History:
        store = self.context.store
        if self.foreign is None or store is not indexed.catalog:  # other tools keep everything in the store
            return indexed
        return History(store, indexed.workers, self.foreign(self.context))


class RecordFeed(Feed):
    """A version's records, fetched in ranges by `transport.read`, then checked and decoded."""

    def __init__(self, request: Request, version: Version, transport: Transferer) -> None:
        if version.manifest.encoding == DIGESTS:
            raise no_weights(version.manifest.version, request.history.uri)
        self._request, self._transport, self._range_bytes = request, transport, transport.range_bytes
        self._name = type(transport).__name__
        self._reader = reader = RecordReader(request.context, version, request.history.uri)
        self.layout, self.whole, self.needs_base = version.layout, reader.full, reader.needs_base
        self._source = version.entry.manifest.key
        # Each chunk's record, the read that brings it, and its offset in what that gives.
        self._records: dict[Window, tuple[StoredRecord, Task[np.ndarray], int]] = {}
        self._reads: list[Task[np.ndarray]] = []
        self._times: list[float] = []
        self._read_bytes: list[int] = []

    def fetch(self, windows: Sequence[Window]) -> None:
        by_object: dict[str, list[tuple[StoredRecord, Window]]] = defaultdict(list)
        with blaming(self._source):
            for window in windows:
                if record := self._reader.find(window.rank, window.chunk, window.size, window.width):
                    by_object[record.key].append((record, window))
        total = sum(record.nbytes for records in by_object.values() for record, _ in records)
        self._times.append(time.perf_counter())
        # An encoding that needs the base is slow to decode and is used on slow links. Its ranges are fetched one after
        # another, so that the first can be decoded while the rest arrive.
        in_turn = self.needs_base and not self.whole
        most = min(self._range_bytes, max(total // _TURNS, _LEAST_TURN_BYTES)) if in_turn else self._range_bytes
        for records in by_object.values():
            records.sort()
            places = [record[:3] for record, _ in records]
            ranges = byte_ranges(places, 0, most)
            for span in byte_ranges(places, _GAP_BYTES, most) if len(ranges) > _MANY_RANGES else ranges:
                before = self._reads[-1] if in_turn and self._reads else None
                # Allocated here: malloc would keep a freed buffer for each of the many threads that read.
                out = self._request.spool.allocate(span.stop - span.start)
                self._reads.append(read := self._request.context.workers.start_io(self._read, span, out, total, before))
                for record, window in map(records.__getitem__, span.members):
                    self._records[window] = record, read, record.offset - span.start

    def _read(self, span: ByteRange, out: np.ndarray, total: int, before: Task[np.ndarray] | None) -> np.ndarray:
        request, size = self._request, len(out)
        if before:
            before.result(request.context.timeout_s)
        try:
            with request.metrics.timing("transfer", size):
                self._transport.read(span.key, span.start, out)
        except OSError as error:
            if isinstance(error, RefitError):  # a DeadlineError is an OSError too
                raise
            cause = f"{type(error).__name__}: {error}"
            raise StoreError(f"transfer: {self._name} could not read {span.key}: {cause}") from error
        self._times.append(time.perf_counter())
        self._read_bytes.append(size)
        request.context.progress("transfer", min(sum(self._read_bytes), total), total)
        return out

    def changes(self, window: Window) -> bool:
        return window in self._records

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        (record, read, start), context = self._records[window], self._request.context
        with blaming(self._source):
            data = read.result(context.timeout_s)[start : start + record.nbytes]
            start_ns = time.perf_counter_ns()
            # Damage may be the transport's, while the stored object is sound.
            place = f"{context.store.uri}/" if self._transport.uses_store else ""
            origin = f"{place}{record.key} as read by the transfer stage {self._name}"
            delta = self._reader.decode(record, data, base, origin)
        self._request.metrics.add("decode", start_ns, delta.nbytes)
        return delta

    def close(self) -> None:
        if unfinished := [read for read in self._reads if not read.done]:
            self._request.context.workers.drain(unfinished)
        self._request.wire_bytes += sum(self._read_bytes)
        self._request.wire_seconds = max(
            self._request.wire_seconds, max(self._times, default=0) - min(self._times, default=0)
        )
        self._records.clear()
        self._reads.clear()


class UndoneFeed(Feed):
    """A delta in reverse, from its version to the one before. Differences can be reversed, and plain values cannot."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self.layout, self.whole = feed, feed.layout, False

    def fetch(self, windows: Sequence[Window]) -> None:
        self._feed.fetch(windows)

    def changes(self, window: Window) -> bool:
        return self._feed.changes(window)

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        delta = self._feed.delta(window, base)
        if delta.op is Op.SET:
            raise MissingError("A delta on the way back replaced some values, so it cannot be undone.")
        return replace(delta, values=np.negative(delta.values)) if delta.op is Op.ADD else delta

    def close(self) -> None:
        self._feed.close()
