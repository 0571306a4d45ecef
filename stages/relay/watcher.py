"""The part of a relay that follows the history, and fetches each version before a reader asks for it."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import xxhash

from refit.pipeline.errors import RefitError
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History
from refit.pipeline.runtime.pools import ThreadPools
from refit.stages.relay.client import HOLD_S, PIECE_BYTES
from refit.stages.relay.store import ReadThroughStore

log = logging.getLogger("refit")

_STALE_S = 5.0  # a relay that has not seen the store for so long, beyond its interval, cannot say that nothing is new
_MOST_VERSIONS = 8  # that are fetched when several appear at once
_DOWNLOADS = 8


class Watcher:
    """Looks at the store every `interval_s`, or waits on the relay upstream. Calls `changed` with each new stamp."""

    def __init__(
        self, store: ReadThroughStore, interval_s: float, timeout_s: float, changed: Callable[[str], None]
    ) -> None:
        self._store, self._interval_s, self._changed = store, interval_s, changed
        self._pools = ThreadPools(1, timeout_s)
        self._history = History(store, self._pools)
        self._fetcher = ThreadPoolExecutor(1, "refit-prefetch")
        self._downloads = ThreadPoolExecutor(_DOWNLOADS, "refit-prefetch")
        self._fetching: Future[None] | None = None
        self._fetched: Entry | None = None
        self._seen_at = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="refit-watch", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return time.monotonic() - self._seen_at < _STALE_S + self._interval_s

    def close(self) -> None:
        self._closing.set()
        self._thread.join(2 * HOLD_S)
        for pool in (self._fetcher, self._downloads):
            pool.shutdown(wait=False, cancel_futures=True)
        self._pools.close()

    def _run(self) -> None:
        failing = False
        while not self._closing.is_set():
            try:
                self._look()
                failing = False
            except RefitError as error:
                if not failing and not self._closing.is_set():
                    log.warning("The relay cannot read %s, and goes on trying: %s", self._store.uri, error)
                failing = True
            if self._store.stamp(HOLD_S) is None:
                self._closing.wait(self._interval_s)

    def _look(self) -> None:
        heads = self._history.poll_heads()
        newest = heads.newest
        self._seen_at = time.monotonic()
        self._changed(xxhash.xxh3_64_hexdigest(repr(heads).encode()))
        if newest and newest != self._fetched and not self._closing.is_set():
            if self._fetching:
                self._fetching.cancel()  # one that has not begun is left to the readers
            before, self._fetched = self._fetched, newest
            after = before.number if before and before.number < newest.number else newest.number - 1
            self._fetching = self._fetcher.submit(self._fetch, newest, max(after, newest.number - _MOST_VERSIONS))

    def _fetch(self, newest: Entry, after: int) -> None:
        """Bring the versions above `after` into the cache. A failure is left for a reader to meet, and to go round."""
        assert self._store.cache
        room = self._store.cache.limit_bytes // 2
        try:
            for entry in self._history.entries(newest, after):
                if (room := room - entry.wire_bytes) < 0:
                    return
                manifest = self._history.manifest(entry)
                pieces = [
                    (key, start, min(PIECE_BYTES, stop - start))
                    for part in manifest.parts
                    for key, (first, stop) in part.spans().items()
                    for start in range(first, min(stop, first + entry.wire_bytes), PIECE_BYTES)
                ]
                list(self._downloads.map(self._download, pieces))
                if entry.parent is None:
                    return
        except RefitError as error:
            log.warning("The relay could not fetch %s ahead of its readers: %s", newest.version, error)

    def _download(self, piece: tuple[str, int, int]) -> None:
        key, offset, size = piece
        self._store.read_into(key, offset, np.empty(size, np.uint8))
