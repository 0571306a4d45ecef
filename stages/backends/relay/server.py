"""The relay: its gRPC service, and the watcher that fetches each new version before it is asked for.

The service's state lives on the event loop, and reads run on threads.
"""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, RefitError, log, seconds
from refit.pipeline.history import keys
from refit.pipeline.history.format import MAX_DOCUMENT_BYTES, Entry
from refit.pipeline.history.history import History
from refit.pipeline.runtime.threads import ThreadPools
from refit.pipeline.store import check_key
from refit.protos import relay_pb2 as pb
from refit.stages.backends.control.connection import Code
from refit.stages.backends.control.server.listener import Latest, Listener, Method, Refusal, event_loop, expect
from refit.stages.backends.relay.client import HOLD_S, MOST_LISTED, PIECE_BYTES, RELAY
from refit.stages.backends.relay.store import ReadThroughStore, never_changes

_STALE_S = 5.0  # a relay that has not seen the store for so long, beyond its interval, cannot say that nothing is new
_MOST_VERSIONS = 8  # that are fetched when several appear at once
_DOWNLOADS = 8

_Kind = pb.RelayRequest
_LONGEST = {_Kind.KIND_WHOLE: 1 << 62, _Kind.KIND_RANGE: PIECE_BYTES, _Kind.KIND_LIST: MOST_LISTED}
_THREADS = 64
_GATHER_S = 0.005  # equal questions about the log that arrive within this time share one request to the store
_Question = tuple[int, str, int, int]  # kind, key, offset, length


class Watcher:
    """Looks at the store every `interval_s`, or waits on the relay upstream. It keeps `stamp` current."""

    def __init__(self, store: ReadThroughStore, interval_s: float, timeout_s: float, stamp: Latest[str]) -> None:
        self._store, self._interval_s, self._stamp, self._loop = store, interval_s, stamp, event_loop()
        self._history = History(store, ThreadPools(1, timeout_s))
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
        self._history.workers.close()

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
        self._loop.call_soon_threadsafe(self._stamp.set, xxhash.xxh3_64_hexdigest(repr(heads).encode()))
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


class Relay(ExitStack):
    """Serves the history in `store` from construction until `close`. `protection` is passed on to `Listener`."""

    def __init__(
        self,
        store: ReadThroughStore,
        address: str = "127.0.0.1:0",
        interval_s: float = 0.1,
        timeout_s: float = 300.0,
        **protection: Any,
    ) -> None:
        super().__init__()
        if not store.can_commit:
            raise ConfigError(f"A relay needs a store that holds its own log, and {store.uri} does not.")
        interval_s = seconds("interval_s", interval_s)
        listener = Listener(address, "relay.address", "read the weights", **protection)
        self._store, self._loop = store, event_loop()
        self._reads: dict[_Question, asyncio.Task[pb.RelayReply]] = {}  # that a new request may still join
        self._stamp = Latest("")
        # Apart, so that a look at the log does not queue behind downloads.
        self._downloads, self._looks = (ThreadPoolExecutor(_THREADS, "refit-relay") for _ in range(2))
        with ExitStack() as stack:
            for pool in (self._downloads, self._looks):
                stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            self._watcher = stack.enter_context(closing(Watcher(store, interval_s, timeout_s, self._stamp)))
            methods: dict[str, Method] = {"Read": self._read, "News": self._news}
            self.address = listener.start({RELAY: lambda method: methods[method.name]}, 1 << 16)
            stack.callback(listener.close)
            self.push(stack.pop_all())

    async def _news(self, request: pb.NewsRequest, _: object) -> pb.Stamp:
        self._check_uri(request.uri)
        if request.known == self._stamp.value and request.wait_s > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stamp.changed.wait(), min(request.wait_s, HOLD_S))
        expect(self._watcher.is_current, "it cannot read the store's log", Code.UNAVAILABLE)
        return pb.Stamp(value=self._stamp.value)

    async def _read(self, request: pb.RelayRequest, _: object) -> pb.RelayReply:
        self._check_uri(request.uri)
        _check(request)
        question = (request.kind, request.key, request.offset, request.length)
        if question not in self._reads:
            self._reads[question] = asyncio.create_task(self._answer(question))
            self._reads[question].add_done_callback(lambda task: task.cancelled() or task.exception())  # if all leave
        task = self._reads[question]
        # A download goes on when its reader has been told "pending". A look at the log is of no use by then.
        await asyncio.wait([task], timeout=HOLD_S if never_changes(request.key) else None)
        return task.result() if task.done() else pb.RelayReply(pending=True)

    async def _answer(self, question: _Question) -> pb.RelayReply:
        if never_changes(question[1]):
            try:
                return await self._loop.run_in_executor(self._downloads, self._ask_store, *question)
            finally:
                del self._reads[question]
        await asyncio.sleep(_GATHER_S)
        del self._reads[question]  # so that nobody is told what was true before they asked
        return await self._loop.run_in_executor(self._looks, self._ask_store, *question)

    def _ask_store(self, kind: int, key: str, offset: int, length: int) -> pb.RelayReply:
        try:
            if kind == _Kind.KIND_WHOLE:
                return pb.RelayReply(data=self._store.get(key, min(length, MAX_DOCUMENT_BYTES)))
            if kind == _Kind.KIND_RANGE:
                self._store.read_into(key, offset, out := np.empty(length, np.uint8))
                return pb.RelayReply(data=out.tobytes())
            found = list(islice(self._store.list(key), length + 1))
            expect(len(found) <= length, f"{key} has over {length:,} objects", Code.OUT_OF_RANGE)
            return pb.RelayReply(objects=[pb.RelayReply.Listed(**vars(item)) for item in found])
        except MissingError as error:
            raise Refusal(Code.NOT_FOUND, str(error)) from None
        except IntegrityError as error:
            raise Refusal(Code.OUT_OF_RANGE, str(error)) from None
        except RefitError as error:
            raise Refusal(Code.UNAVAILABLE, str(error)) from None

    def _check_uri(self, uri: str) -> None:
        expect(uri == self._store.uri, f"it serves {self._store.uri}, not {uri[:500]!r}.", Code.FAILED_PRECONDITION)


def _check(request: pb.RelayRequest) -> None:
    key = request.key
    try:
        check_key(key.removesuffix("/") if request.kind == _Kind.KIND_LIST else key)
    except IntegrityError as error:
        raise Refusal(Code.INVALID_ARGUMENT, str(error)) from None
    expect(key.startswith(keys.ROOT) or never_changes(key), f"{key!r} is not an object of this history.")
    expect(request.kind in _LONGEST, "The request has no kind.")
    expect(request.length <= _LONGEST[request.kind] and request.offset < 1 << 62, "The request asks for too much.")
