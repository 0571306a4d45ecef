"""The numbered log. Creating the next entry is the commit, and has one winner.

Clean-up raises the floor before it deletes the entries below. So an entry counts only if, after it was written or
read, the floor is still not above it: a stale publisher may be able to create an old number, but nobody believes it.
"""

import contextlib
import threading
import time
from collections import OrderedDict

import msgspec

from refit.pipeline.entry import FORMAT, Entry
from refit.pipeline.errors import ConflictError, IntegrityError, MissingError, StoreError
from refit.pipeline.history import keys
from refit.pipeline.history.manifest import parse
from refit.pipeline.store import Store

MAX_ENTRY_BYTES = 1 << 14
_CACHED = 256
_PROBES = 8  # further behind than this, a listing is quicker
_RELIST_S = 10  # probing cannot see past a lost entry, or that the history was replaced


class Log:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.floor = 0
        self._head: Entry | None = None
        self._listed_at: float | None = None
        self._cache: OrderedDict[int, Entry] = OrderedDict()
        self._lock = threading.RLock()

    def newest(self) -> Entry | None:
        """Ask the store. While the history moves steadily this takes the same few calls, however long it is."""
        with self._lock:
            for _ in range(5):
                head = self._probe() if self._head else None
                if head is None:
                    try:
                        head = self._list()
                    except MissingError:  # clean-up overtook the listing
                        continue
                    if head is None:
                        self._head, self.floor = None, 0
                        return None
                if self.refresh_floor() <= head.number:
                    self._head = head
                    return head
                self._head = None
            raise IntegrityError(f"The log of {self.store.uri} has no entry at or above its floor, {self.floor}.")

    def _probe(self) -> Entry | None:
        """The newest entry, found by trying the next numbers; None if only a listing can tell."""
        head = self._head
        assert head is not None and self._listed_at is not None
        for _ in range(_PROBES):
            try:
                head = self._read(head.number + 1)
            except MissingError:
                if head is not self._head:
                    self._listed_at = time.monotonic()
                return head if time.monotonic() - self._listed_at < _RELIST_S else None
            except IntegrityError:  # a later entry may be sound
                return None
        return None

    def _list(self) -> Entry | None:
        self._listed_at = time.monotonic()
        numbers = self.numbers(keys.LOG)
        if not numbers:
            self._cache.clear()
            return None
        known = self._head
        head = self._read(numbers[-1])
        if known and head.number <= known.number and head != known:  # the history was deleted and begun again
            self._cache.clear()
            self.floor = 0
        return head

    def numbers(self, folder: str) -> list[int]:
        found = (keys.number_in(folder, listed.key) for listed in self.store.list(folder))
        return sorted(number for number in found if number is not None)

    def refresh_floor(self) -> int:
        floor = max(self.numbers(keys.FLOORS), default=0)
        with self._lock:
            self.floor = max(self.floor, floor)
            for number in [number for number in self._cache if number < self.floor]:
                del self._cache[number]
            return self.floor

    def entry(self, number: int) -> Entry:
        """An entry between the floor and the newest."""
        with self._lock:
            if number < self.floor:
                raise MissingError(f"Entry {number} of {self.store.uri} was removed by clean-up.")
            known = self._cache.get(number)
        return known or self._read(number)

    def read(self, folder: str, number: int) -> Entry:
        key = keys.numbered(folder, number)
        entry = parse(self.store.get(key, MAX_ENTRY_BYTES), Entry, f"{self.store.uri}/{key}")
        if entry.number != number:
            raise IntegrityError(f"{self.store.uri}/{key} is damaged: it says that it is entry {entry.number}.")
        return entry

    def _read(self, number: int) -> Entry:
        return self._remember(self.read(keys.LOG, number))

    def _remember(self, entry: Entry) -> Entry:
        self._cache[entry.number] = entry
        with contextlib.suppress(KeyError):
            while len(self._cache) > _CACHED:
                self._cache.popitem(last=False)
        return entry

    def forget(self) -> None:
        """Read entries anew, as after damage that may have been repaired."""
        self._cache.clear()

    def append(self, entry: Entry) -> None:
        """Commit. After `StoreError` it may have happened, and calling again with the same entry is safe."""
        key, data = keys.numbered(keys.LOG, entry.number), msgspec.json.encode(entry)
        try:
            try:
                self.store.put(key, [data])
            except StoreError as unknown:  # to take this for failure would fork the history
                try:
                    found = self.store.get(key, MAX_ENTRY_BYTES)
                except StoreError:
                    raise unknown from None
                if found != data:
                    raise ConflictError from None
            if self.refresh_floor() > entry.number:
                with contextlib.suppress(StoreError):
                    self.store.delete([key])
                raise ConflictError
        except ConflictError:
            raise ConflictError(
                f"publish: another publisher has already added entry {entry.number} to {self.store.uri}, so "
                f"{entry.version} was not published. Stop one of the two; this one would continue from the newest."
            ) from None
        with self._lock:
            self._head, self._listed_at = self._remember(entry), time.monotonic()

    def raise_floor(self, number: int) -> None:
        self.store.put(keys.numbered(keys.FLOORS, number), [msgspec.json.encode({"format": FORMAT})])
        self.refresh_floor()
