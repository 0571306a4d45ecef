"""The numbered log. Creating the next entry is the commit, and has one winner.

Clean-up raises the floor before it deletes the entries below. So an entry counts only if, after it was written or
read, the floor is still not above it: a stale publisher may be able to create an old number, but nobody believes it.
"""

import contextlib
import operator
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import msgspec

from refit.pipeline.errors import ConflictError, IntegrityError, MissingError, StoreError
from refit.pipeline.history import keys
from refit.pipeline.history.entry import FORMAT, Entry
from refit.pipeline.history.manifest import check_entry, parse
from refit.pipeline.history.search import last_number
from refit.pipeline.runtime.pools import IO_THREADS, ThreadPools
from refit.pipeline.store import Store, checked_read

MAX_ENTRY_BYTES = 1 << 14
_CACHED = 256
_TRIES = 8  # at finding the newest entry while clean-up moves the floor
_PAGE = 1000  # the keys that one request lists; of a longer log, no more are listed
_RECHECK_S = 15  # how often a log that seems to stand still is searched for entries beyond a lost one
_REMOVED_NAMES = 1024  # that a floor's mark keeps

Probed = dict[int, Entry | IntegrityError]  # the entries that exist, or what is wrong with them


class _FloorMark(msgspec.Struct, omit_defaults=True):
    format: int
    removed: tuple[str, ...] = ()


class Log:
    """Reads and appends entries, and remembers those that it has read. Requests run in parallel on `pools`."""

    def __init__(self, store: Store, pools: ThreadPools | None = None) -> None:
        self.store, self._pools = store, pools or ThreadPools(0, 1)
        self.floor = 0
        self.head: Entry | None = None  # the newest entry at the last look; None if only a new search can tell
        self.resets = 0  # how often all that was read has been forgotten
        self._moved_at = 0.0  # when the head last moved, or was last searched for
        self._cache: OrderedDict[int, Entry] = OrderedDict()
        self._names: dict[int, str] = {}  # of every entry read, so that a search by name reads none twice
        self._removed: tuple[tuple[int, int], tuple[str, ...]] = (0, 0), ()  # by floor and resets
        self._asking = threading.RLock()  # held across calls to the store
        self._lock = threading.Lock()  # of the cache and the floor, and never held that long

    def newest(self, meanwhile: Callable[[Entry], object] | None = None, idle: bool = False) -> Entry | None:
        """Ask the store. One round of requests finds the next entry, and a second checks it against the floor.

        `meanwhile` is called with a new entry during the second. An `idle` look skips that round if nothing is new.
        """
        with self._asking:
            for _ in range(_TRIES):
                known, floor = self.head, self.floor
                due = time.monotonic() - self._moved_at > _RECHECK_S
                try:
                    head = (known and self._advance(known, due, idle)) or self._search()
                except MissingError:  # clean-up overtook the search
                    self.head = None
                    continue
                if idle and head and head == known and not due:
                    return head
                tasks: list[Callable[[], object]] = [self.refresh_floor]
                tasks += [partial(meanwhile, head)] if meanwhile and head and head != known else []
                self._pools.map_io(operator.call, tasks)
                if floor <= self.floor <= (head.number if head else 0):  # a floor never sinks
                    self.head = head
                    if due or head != known:
                        self._moved_at = time.monotonic()
                    return head
                self.head = None
            raise IntegrityError(f"The log of {self.store.uri} has no entry at or above its floor, {self.floor}.")

    def _advance(self, known: Entry, due: bool, idle: bool) -> Entry | None:
        """The newest entry, if `known` is still in the log: it may have been cleaned up, or the history replaced."""
        number = known.number
        found = self.probe(keys.LOG, range(number, number + (2 if idle else 3)))
        if idle and number + 1 in found:
            found |= self.probe(keys.LOG, [number + 2])
        still = found.get(number)
        if still is None or (isinstance(still, Entry) and still != known):
            return None
        found[number], last = known, max(found)
        return self._last(found, search=last == number + 2 or (due and last == number))

    def _search(self) -> Entry | None:
        self.forget()
        listed = list(islice(self.store.list(keys.LOG), _PAGE))
        numbers = [number for item in listed if (number := keys.number_in(keys.LOG, item.key)) is not None]
        if not numbers:
            return None
        if len(listed) < _PAGE:
            return self._read(max(numbers))
        return self._read(last_number(max(numbers), partial(self.probe, keys.LOG)))

    def _last(self, found: Probed, search: bool) -> Entry:
        """The highest entry in `found`, or with `search` the highest from there on."""

        def existing(numbers: Sequence[int]) -> Probed:
            found.update(more := self.probe(keys.LOG, numbers))
            return more

        last = found[last_number(max(found), existing) if search else max(found)]
        if isinstance(last, IntegrityError):
            raise last
        return self._remember(last)

    def probe(self, folder: str, numbers: Sequence[int]) -> Probed:
        """Try to read all these at once."""

        def attempt(number: int) -> Entry | IntegrityError | None:
            try:
                return self.read(folder, number)
            except MissingError:
                return None
            except IntegrityError as error:
                return error

        outcomes = self._pools.map_io(attempt, numbers, IO_THREADS)
        return {number: outcome for number, outcome in zip(numbers, outcomes, strict=True) if outcome}

    def read_ahead(self, numbers: Sequence[int]) -> None:
        """Read at once the entries that `entry` is about to be asked for. It is `entry` that reports any damage."""
        for found in self.probe(keys.LOG, [number for number in numbers if not self.has_read(number)]).values():
            if isinstance(found, Entry):
                self._remember(found)

    def has_read(self, number: int) -> bool:
        return number in self._cache

    def may_be_named(self, number: int, version: str) -> bool:
        return self._names.get(number, version) == version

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

        def read() -> Entry:
            entry = check_entry(parse(self.store.get(key, MAX_ENTRY_BYTES), Entry, where), where)
            if entry.number != number:
                raise IntegrityError(f"{where} is damaged: it says that it is entry {entry.number}.")
            return entry

        return checked_read(self.store, read)

    def _read(self, number: int) -> Entry:
        return self._remember(self.read(keys.LOG, number))

    def _remember(self, entry: Entry) -> Entry:
        with self._lock:
            self._cache[entry.number], self._names[entry.number] = entry, entry.version
            self._cache.move_to_end(entry.number)
            while len(self._cache) > _CACHED:
                self._cache.popitem(last=False)
        return entry

    def forget(self) -> None:
        """Read entries anew, the newest too, as after damage that may have been repaired."""
        with self._lock:
            self._cache.clear()
            self._names.clear()
            self.head, self.resets = None, self.resets + 1

    def adopt(self, head: Entry | None, floor: int) -> None:
        """Take what another reader has just found, in place of asking the store."""
        self.floor = floor
        if head:
            self._remember(head)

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
            self.head, self._moved_at = self._remember(entry), time.monotonic()

    def raise_floor(self, number: int) -> None:
        """Its mark keeps the names that go, so that nobody waits for one. A `vN` is known by its counter."""
        going = self.probe(keys.LOG, range(max(self.floor, number - _REMOVED_NAMES), number)).values()
        names = [
            entry.version for entry in going if isinstance(entry, Entry) and keys.counter_in(entry.version) is None
        ]
        mark = _FloorMark(format=FORMAT, removed=(*self.removed_names(), *names)[-_REMOVED_NAMES:])
        with contextlib.suppress(ConflictError):  # another clean-up has made the same floor, with other names
            self.store.put(keys.numbered(keys.FLOORS, number), [msgspec.json.encode(mark)])
        self.refresh_floor()

    def removed_names(self) -> tuple[str, ...]:
        """The names of the latest versions that clean-up has removed. Empty if the floor's mark cannot be read."""
        place, (known, names) = (self.floor, self.resets), self._removed
        if place != known:
            key, names = keys.numbered(keys.FLOORS, place[0]), ()
            with contextlib.suppress(MissingError, IntegrityError):
                if place[0]:
                    names = parse(self.store.get(key, 512 * _REMOVED_NAMES), _FloorMark, key).removed
            self._removed = place, names
        return names
