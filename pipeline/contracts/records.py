"""One stored version as a feed: ranged reads in the background, then each record checked and decoded."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from refit.pipeline.contracts.feed import Feed, Request
from refit.pipeline.errors import FormatError, IntegrityError
from refit.pipeline.geometry.plan import Window
from refit.pipeline.history.entry import DIGESTS, no_weights
from refit.pipeline.history.manifest import Version
from refit.pipeline.history.route import blaming, source_of
from refit.pipeline.memory.chunk import Delta, Op
from refit.pipeline.store import check_key

_MANY_RANGES, _GAP_BYTES = 64, 1 << 20  # with so many requests for one object, reading through gaps is cheaper
_TURNS, _LEAST_TURN_BYTES = 4, 256 << 10


@dataclass(eq=False)
class _Range:
    key: str
    start: int
    stop: int
    windows: list[Window] = field(default_factory=list)


class RecordFeed(Feed):
    """`read(key, offset, out)` is the transfer stage's way of fetching a range of an object."""

    def __init__(
        self, request: Request, version: Version, range_bytes: int, read: Callable[[str, int, np.ndarray], None]
    ) -> None:
        context, manifest = request.context, version.manifest
        if manifest.encoding == DIGESTS:
            raise no_weights(manifest.version, request.history.uri)
        if manifest.encoding not in context.decoders or manifest.checksum not in context.checksums:
            kind, name = (
                ("encode", manifest.encoding)
                if manifest.checksum in context.checksums
                else ("checksum", manifest.checksum)
            )
            raise FormatError(
                f"{manifest.version} in {request.history.uri} was written by the {kind} stage {name!r}, which this "
                f"subscriber does not have. Give it the publisher's {kind} stage, or upgrade rl-refit."
            )
        self._request, self._version, self._range_bytes = request, version, range_bytes
        self._read_into = read
        self._decoder, self._checksum = context.decoders[manifest.encoding], context.checksums[manifest.checksum]
        self.layout, self.whole, self.needs_base = version.layout, manifest.base is None, self._decoder.needs_base
        self._source = source_of(version.entry)
        self._tables: dict[int, np.ndarray] = {}
        self._records: dict[Window, tuple[Future[np.ndarray], str, int, int, int]] = {}  # read, key, offset, size, seal
        self._reads: list[Future[np.ndarray]] = []
        self._times: list[float] = []
        self._read_bytes: list[int] = []

    def fetch(self, windows: Sequence[Window]) -> None:
        by_object: dict[str, list[tuple[int, int, int, Window]]] = defaultdict(list)
        with blaming(self._source):
            try:
                for window in windows:
                    if record := self._record(window):
                        by_object[record[0]].append((*record[1:], window))
            except IntegrityError as error:
                where = f"{self._request.history.uri}/{self._version.entry.manifest.key}"
                raise IntegrityError(f"{where} is damaged: {error}.") from None
        total = sum(record[1] for records in by_object.values() for record in records)
        self._times.append(time.perf_counter())
        # Decoding against the base is slow, and is chosen for slow links: ranges that come in turn overlap the two.
        in_turn = self.needs_base and not self.whole
        most = min(self._range_bytes, max(total // _TURNS, _LEAST_TURN_BYTES)) if in_turn else self._range_bytes
        for key, records in by_object.items():
            records.sort()
            ranges = _join(key, records, 0, most)
            ranges = _join(key, records, _GAP_BYTES, most) if len(ranges) > _MANY_RANGES else ranges
            found = {window: rest for *rest, window in records}
            for own in ranges:
                before = self._reads[-1] if in_turn and self._reads else None
                # Allocated here: malloc would keep a freed buffer for each of the many threads that read.
                out = self._request.spool.allocate(own.stop - own.start)
                self._reads.append(read := self._request.context.workers.start_io(self._read, own, out, total, before))
                for window in own.windows:
                    offset, size, seal = found[window]
                    self._records[window] = read, key, offset - own.start, size, seal

    def _record(self, window: Window) -> tuple[str, int, int, int] | None:
        part = self._version.manifest.parts[window.rank]
        if window.rank not in self._tables:
            self._tables[window.rank] = part.records()
        table = self._tables[window.rank]
        number, offset, size, seal = table[window.chunk].item() if window.chunk < len(table) else (0, 0, 0, 0)
        if (self.whole and not size) or 0 < len(table) <= window.chunk:
            raise IntegrityError(f"it has no record for chunk {window.chunk} of rank {window.rank}")
        if size > 16 * window.size * window.width + 65536:
            raise IntegrityError(f"it gives {size:,} bytes for a chunk of {window.size * window.width:,}")
        return (check_key(part.objects[number]), offset, size, seal) if size else None

    def _read(self, own: _Range, out: np.ndarray, total: int, before: Future[np.ndarray] | None) -> np.ndarray:
        request, size = self._request, len(out)
        if before:
            request.context.workers.result(before)
        with request.metrics.timing("transfer", size):
            self._read_into(own.key, own.start, out)
        self._times.append(time.perf_counter())
        self._read_bytes.append(size)
        request.context.progress("transfer", min(sum(self._read_bytes), total), total)
        return out

    def changes(self, window: Window) -> bool:
        return window in self._records

    def delta(self, window: Window, base: Callable[[], np.ndarray]) -> Delta:
        read, key, offset, size, seal = self._records[window]
        try:
            data = self._request.context.workers.result(read)[offset : offset + size]
            start_ns = time.perf_counter_ns()
            try:
                if self._checksum.seal(data) != seal:
                    raise IntegrityError(f"its {self._checksum.name} does not match")
                delta = self._decoder.decode(data, window.size, window.width, None if self.whole else base)
                if self.whole and (delta.op is not Op.SET or delta.positions is not None):
                    raise IntegrityError("it is a delta, in a whole version")
            except IntegrityError as error:
                where = f"{self._request.context.store.uri}/{key}"
                raise IntegrityError(
                    f"{where}, of {self._version.entry.version}, has a damaged record: {error}."
                ) from None
        except Exception:
            with blaming(self._source):
                raise
        self._request.metrics.add("decode", start_ns, delta.nbytes)
        return delta

    def close(self) -> None:
        self._request.context.workers.drain(self._reads)
        self._request.wire_bytes += sum(self._read_bytes)
        self._request.wire_seconds = max(
            self._request.wire_seconds, max(self._times, default=0) - min(self._times, default=0)
        )
        self._records.clear()
        self._reads.clear()


def _join(key: str, records: Sequence[tuple[int, int, int, Window]], gap: int, most: int) -> list[_Range]:
    """Records that overlap never share a buffer, as each is taken over by whoever decodes it."""
    ranges: list[_Range] = []
    for offset, size, _, window in records:
        if not ranges or not 0 <= offset - ranges[-1].stop <= gap or offset + size - ranges[-1].start > most:
            ranges.append(_Range(key, offset, offset))
        ranges[-1].stop = offset + size
        ranges[-1].windows.append(window)
    return ranges
