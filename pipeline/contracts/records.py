"""One stored version as a feed: ranged reads in the background, then each record checked and decoded."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from refit.pipeline.contracts.feed import Feed, Request
from refit.pipeline.contracts.record_reader import RecordReader, StoredRecord
from refit.pipeline.errors import RefitError, StoreError
from refit.pipeline.geometry.plan import Window
from refit.pipeline.history.entry import DIGESTS, no_weights
from refit.pipeline.history.manifest import Version
from refit.pipeline.history.route import blaming, source_of
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.runtime.threads import Task

_MANY_RANGES, _GAP_BYTES = 64, 1 << 20  # with so many requests for one object, reading through gaps is cheaper
_TURNS, _LEAST_TURN_BYTES = 4, 256 << 10


@dataclass(eq=False)
class _Range:
    key: str
    start: int
    stop: int
    records: list[tuple[StoredRecord, Window]] = field(default_factory=list)


class RecordFeed(Feed):
    """`read(key, offset, out)` is the transfer stage's way of fetching a range of an object.

    `transport` names that stage in errors. It is None if `read` is the plain read from the store.
    """

    def __init__(
        self,
        request: Request,
        version: Version,
        range_bytes: int,
        read: Callable[[str, int, np.ndarray], None],
        transport: str | None = None,
    ) -> None:
        if version.manifest.encoding == DIGESTS:
            raise no_weights(version.manifest.version, request.history.uri)
        self._request, self._range_bytes, self._read_into, self._transport = request, range_bytes, read, transport
        self._reader = reader = RecordReader(request.context, version, request.history.uri)
        self.layout, self.whole, self.needs_base = version.layout, reader.whole, reader.needs_base
        self._source = source_of(version.entry)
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
        # Decoding against the base is slow, and is chosen for slow links: ranges that come in turn overlap the two.
        in_turn = self.needs_base and not self.whole
        most = min(self._range_bytes, max(total // _TURNS, _LEAST_TURN_BYTES)) if in_turn else self._range_bytes
        for records in by_object.values():
            records.sort()
            ranges = _join(records, 0, most)
            for span in _join(records, _GAP_BYTES, most) if len(ranges) > _MANY_RANGES else ranges:
                before = self._reads[-1] if in_turn and self._reads else None
                # Allocated here: malloc would keep a freed buffer for each of the many threads that read.
                out = self._request.spool.allocate(span.stop - span.start)
                self._reads.append(read := self._request.context.workers.start_io(self._read, span, out, total, before))
                for record, window in span.records:
                    self._records[window] = record, read, record.offset - span.start

    def _read(self, span: _Range, out: np.ndarray, total: int, before: Task[np.ndarray] | None) -> np.ndarray:
        request, size = self._request, len(out)
        if before:
            request.context.workers.result(before)
        try:
            with request.metrics.timing("transfer", size):
                self._read_into(span.key, span.start, out)
        except OSError as error:
            if isinstance(error, RefitError) or not self._transport:  # a DeadlineError is an OSError too
                raise
            cause = f"{type(error).__name__}: {error}"
            raise StoreError(f"transfer: {self._transport} could not read {span.key}: {cause}") from error
        self._times.append(time.perf_counter())
        self._read_bytes.append(size)
        request.context.progress("transfer", min(sum(self._read_bytes), total), total)
        return out

    def changes(self, window: Window) -> bool:
        return window in self._records

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        (record, read, start), context = self._records[window], self._request.context
        with blaming(self._source):
            data = context.workers.result(read)[start : start + record.nbytes]
            start_ns = time.perf_counter_ns()
            delta = self._reader.decode(record, data, base, self._origin(record.key))
        self._request.metrics.add("decode", start_ns, delta.nbytes)
        return delta

    def _origin(self, key: str) -> str:
        """Damage in what another transport delivered may be that transport's, while the stored object is sound."""
        if self._transport:
            return f"{key} as read by the transfer stage {self._transport}"
        return f"{self._request.context.store.uri}/{key}"

    def close(self) -> None:
        self._request.context.workers.drain(self._reads)
        self._request.wire_bytes += sum(self._read_bytes)
        self._request.wire_seconds = max(
            self._request.wire_seconds, max(self._times, default=0) - min(self._times, default=0)
        )
        self._records.clear()
        self._reads.clear()


def _join(records: Sequence[tuple[StoredRecord, Window]], gap: int, most: int) -> list[_Range]:
    """Records that overlap never share a buffer, as each is taken over by whoever decodes it."""
    ranges: list[_Range] = []
    for record, window in records:
        key, offset, size = record[:3]
        if not ranges or not 0 <= offset - ranges[-1].stop <= gap or offset + size - ranges[-1].start > most:
            ranges.append(_Range(key, offset, offset))
        ranges[-1].stop = offset + size
        ranges[-1].records.append((record, window))
    return ranges
