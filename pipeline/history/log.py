"""The numbered log. Creating the next entry is the commit, and has one winner.

Clean-up raises the floor before it deletes the entries below. So an entry counts only if, after it was written or
read, the floor is still not above it: a stale publisher may be able to create an old number, but nobody believes it.
"""

import contextlib
import threading
import time
from collections import OrderedDict

import msgspec

from refit.pipeline.errors import ConflictError, IntegrityError, MissingError, StoreError
from refit.pipeline.history import keys
from refit.pipeline.history.entry import FORMAT, Entry
from refit.pipeline.history.manifest import check_entry, parse
from refit.pipeline.store import Store

MAX_ENTRY_BYTES = 1 << 14
_CACHED = 256
_TRIES = 8  # at finding the newest entry while clean-up moves the floor
_PROBES = 8  # further behind than this, a listing is quicker
# Probing cannot see past a lost entry, or that the history was replaced. A longer log is listed less often.
_RELIST_S, _RELIST_S_AN_ENTRY = 10, 0.01


class Log:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.floor = 0
        self._head: Entry | None = None
        self._listed_at: float | None = None  # None until the next listing, which alone can then be believed
        self._relist_s: float = _RELIST_S
        self._cache: OrderedDict[int, Entry] = OrderedDict()
        self._asking = threading.RLock()  # held across calls to the store
        self._lock = threading.Lock()  # of the cache and the floor, and never held that long

    def newest(self) -> Entry | None:
        """Ask the store. While the history moves steadily this takes the same few calls, however long it is."""
        with self._asking:
            for _ in range(_TRIES):
                head = self._probe()
                if head is None:
                    try:
                        head = self._list()
                    except MissingError:  # clean-up overtook the listing
                        continue
                if self.floor <= self.refresh_floor() <= (head.number if head else 0):  # a floor never sinks
                    self._head = head
                    return head
                self._head = None
            raise IntegrityError(f"The log of {self.store.uri} has no entry at or above its floor, {self.floor}.")

    def _probe(self) -> Entry | None:
        """The newest entry, found by trying the next numbers; None if only a listing can tell."""
        head, listed_at = self._head, self._listed_at
        if head is None or listed_at is None:
            return None
        for _ in range(_PROBES):
            try:
                head = self._read(head.number + 1)
            except MissingError:
                if head is not self._head:
                    self._listed_at = listed_at = time.monotonic()
                return head if time.monotonic() - listed_at < self._relist_s else None
            except IntegrityError:  # a later entry may be sound
                return None
        return None

    def _list(self) -> Entry | None:
        self.forget()  # the history may have been deleted and begun again
        numbers = self.numbers(keys.LOG)
        head = self._read(numbers[-1]) if numbers else None
        self._listed_at, self._relist_s = time.monotonic(), max(_RELIST_S, len(numbers) * _RELIST_S_AN_ENTRY)
        return head

    def numbers(self, folder: str) -> list[int]:
        found = (keys.number_in(folder, listed.key) for listed in self.store.list(folder))
        return sorted(number for number in found if number is not None)

    def refresh_floor(self) -> int:
        known, floor = self.floor, max(self.numbers(keys.FLOORS), default=0)
        if floor < known:  # a listing can race with clean-up, but not twice: the history was then begun again
            floor = max(self.numbers(keys.FLOORS), default=0)
        if floor < known:
            self.forget()
        with self._lock:
            self.floor = floor if floor < known else max(self.floor, floor)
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
        where = f"{self.store.uri}/{key}"
        entry = check_entry(parse(self.store.get(key, MAX_ENTRY_BYTES), Entry, where), where)
        if entry.number != number:
            raise IntegrityError(f"{where} is damaged: it says that it is entry {entry.number}.")
        return entry

    def _read(self, number: int) -> Entry:
        return self._remember(self.read(keys.LOG, number))

    def _remember(self, entry: Entry) -> Entry:
        with self._lock:
            self._cache[entry.number] = entry
            while len(self._cache) > _CACHED:
                self._cache.popitem(last=False)
        return entry

    def forget(self) -> None:
        """Read entries anew, the newest too, as after damage that may have been repaired."""
        with self._lock:
            self._cache.clear()
            self._listed_at = None

    def check_parent(self, entry: Entry) -> None:
        """Nobody could read a delta on an entry that has gone. Below the floor, `append` has the last word."""
        try:
            self.store.size(keys.numbered(keys.LOG, entry.number - 1))
        except MissingError:
            if self.refresh_floor() < entry.number:
                raise ConflictError(
                    f"publish: {entry.parent} is no longer in {self.store.uri}, so {entry.version} was not published. "
                    "Was the history moved or deleted? The next step continues from whatever is there."
                ) from None

    def append(self, entry: Entry) -> None:
        """Commit. After `StoreError` it may have happened, and calling again with the same entry is safe."""
        key, data = keys.numbered(keys.LOG, entry.number), msgspec.json.encode(entry)
        if keys.number_in(keys.LOG, key) is None:
            raise IntegrityError(f"publish: the log of {self.store.uri} has no number left. Use another uri.")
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
        with self._asking:
            self._head, self._listed_at = self._remember(entry), time.monotonic()

    def raise_floor(self, number: int) -> None:
        self.store.put(keys.numbered(keys.FLOORS, number), [msgspec.json.encode({"format": FORMAT})])
        self.refresh_floor()
