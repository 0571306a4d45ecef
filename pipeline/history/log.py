"""The numbered log. Creating the next entry is the commit, and has one winner.

The floor is the number of the oldest entry that is kept. Clean-up raises it before it deletes the entries below. So an
entry counts only if, after it was written or read, the floor is still not above it: a stale publisher may be able to
create an old number, but nobody believes it.

Beside the log are an operator's marks: the rollback hold, and the pins. Each pin is an object. Stores cannot overwrite,
so each change of the hold creates the next numbered record. Of two changes at once one wins that number, and the other
is made again on top of it.
"""

import contextlib
import logging
import math
import operator
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from refit.pipeline.errors import ConflictError, IntegrityError, MissingError, StoreError
from refit.pipeline.history import keys
from refit.pipeline.history.format import FORMAT, Entry, check_entry, parse
from refit.pipeline.runtime.threads import IO_THREADS, ThreadPools
from refit.pipeline.store import Listed, Store, checked_read

_OUTWARD = (1, 2, 3, 4, 8, *(4**power for power in range(2, 11)))  # how far past a known entry to look for others
_PARTS = 48  # into which a round cuts the stretch where the end must lie
MAX_ENTRY_BYTES = 1 << 14
_CACHED = 256  # entries that stay parsed
_TRIES = 8  # at finding the newest entry while clean-up moves the floor
_PAGE = 1000  # the keys that one request lists; of a longer log, no more are listed
_RECHECK_S = 15  # how often a log that seems to stand still is searched for entries beyond a lost one
REMOVED_NAMES = 1024  # that a floor's mark keeps

Probed = dict[int, Entry | IntegrityError]  # the entries that exist, or what is wrong with them

MARKS, PINS, CLEANING = (f"{keys.ROOT}{folder}/" for folder in ("marks", "pins", "cleaning"))
_PIN_KEY = re.compile(rf"{PINS}(\d{{12}})(-only|)(-copied|)\.json")
_MAX_MARK_BYTES = 4 << 20
_RELIST_S = 10  # how often marks are listed, since trying the next number cannot show that the history was replaced
_MARK_TRIES = 16


class FloorMark(msgspec.Struct, frozen=True, omit_defaults=True):
    """What must still be known of the entries below the floor."""

    format: int
    removed: tuple[str, ...] = ()  # their latest names, so that nobody waits for one; a `vN` is known by its counter
    superseded: tuple[int, ...] = ()  # the milestones whose names they have used again, or gone back on


class Log:
    """Reads and appends entries, and remembers those that it has read. With `pools`, requests run in parallel."""

    def __init__(self, store: Store, pools: ThreadPools | None = None) -> None:
        self.store, self.pools = store, pools or ThreadPools(0, 1)
        self.floor = 0
        self.head: Entry | None = None  # the newest entry at the last look; None if only a new search can tell
        self.resets = 0  # how often all that was read has been forgotten
        self._moved_at = 0.0  # when the head last moved, or was last searched for
        self.cache: OrderedDict[int, Entry] = OrderedDict()  # the entries that were read last
        # Of every entry read, so that a search by name reads none twice: its name, and whether it supersedes others.
        self._names: dict[int, tuple[str, bool]] = {}
        self._floor_mark = (0, 0), FloorMark(FORMAT)  # with the floor and the resets at which it was read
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
                self.pools.map_io(operator.call, tasks)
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

        def existing(numbers: Sequence[int]) -> Probed:
            found.update(more := self.probe(keys.LOG, numbers))
            return more

        if last == number + 2 or (due and last == number):  # there may be more, or more beyond a lost one
            last = last_number(last, existing)
        if isinstance(newest := found[last], IntegrityError):
            raise newest
        return self._remember(newest)

    def _search(self) -> Entry | None:
        self.forget()
        listed = list(islice(self.store.list(keys.LOG), _PAGE))
        numbers = [number for item in listed if (number := keys.number_in(keys.LOG, item.key)) is not None]
        if not numbers:
            return None
        if len(listed) < _PAGE:
            return self._read(max(numbers))
        return self._read(last_number(max(numbers), partial(self.probe, keys.LOG)))

    def probe(self, folder: str, numbers: Sequence[int]) -> Probed:
        """Try to read all these at once."""

        def attempt(number: int) -> Entry | IntegrityError | None:
            try:
                return self.read(folder, number)
            except MissingError:
                return None
            except IntegrityError as error:
                return error

        outcomes = self.pools.map_io(attempt, numbers, IO_THREADS)
        return {number: outcome for number, outcome in zip(numbers, outcomes, strict=True) if outcome}

    def readable(self, folder: str, numbers: Sequence[int]) -> dict[int, Entry]:
        """Those of these entries that are neither lost nor damaged, as the store has them now."""
        return {number: found for number, found in self.probe(folder, numbers).items() if isinstance(found, Entry)}

    def has(self, folder: str, entry: Entry) -> bool:
        """Whether the store has just this entry there now."""
        return self.readable(folder, [entry.number]).get(entry.number) == entry

    def may_decide(self, number: int, version: str) -> bool:
        """False if that entry is known neither to have this name nor to supersede it."""
        name, in_order = self._names.get(number, (version, False))
        return name == version or (in_order and keys.comes_after(version, name))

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
            for number in [number for number in self.cache if number < self.floor]:
                del self.cache[number]
            if self.floor > known:
                self._names = {number: name for number, name in self._names.items() if number >= self.floor}
            return self.floor

    def entry(self, number: int, below_floor: bool = False) -> Entry:
        """An entry between the floor and the newest. One `below_floor` may be believed only on a milestone's way."""
        with self._lock:
            if number < self.floor and not below_floor:
                raise MissingError(f"Entry {number} of {self.store.uri} was removed by clean-up.")
            known = self.cache.get(number)
        return known or self._read(number)

    def sound_entry(self, number: int, below_floor: bool = False) -> Entry | None:
        """Like `entry`, but None for one that is lost or damaged."""
        with contextlib.suppress(MissingError, IntegrityError):
            return self.entry(number, below_floor)
        return None

    def read(self, folder: str, number: int, suffix: str = "") -> Entry:
        key = keys.numbered(folder, number, suffix)
        where = f"{self.store.uri}/{key}"

        def read() -> Entry:
            entry = check_entry(parse(self.store.get(key, MAX_ENTRY_BYTES), Entry, where), where)
            if entry.number != number:
                raise IntegrityError(f"{where} is damaged: it says that it is entry {entry.number}.")
            return entry

        return checked_read(self.store, read)

    def write(self, folder: str, entry: Entry) -> None:
        self.store.put(keys.numbered(folder, entry.number), [msgspec.json.encode(entry)])

    def _read(self, number: int) -> Entry:
        return self._remember(self.read(keys.LOG, number))

    def _remember(self, entry: Entry) -> Entry:
        with self._lock:
            self.cache[entry.number] = entry
            self._names[entry.number] = entry.version, entry.run is not None and not entry.out_of_order
            self.cache.move_to_end(entry.number)
            while len(self.cache) > _CACHED:
                self.cache.popitem(last=False)
        return entry

    def forget(self) -> None:
        """Read entries anew, the newest too, as after damage that may have been repaired."""
        with self._lock:
            self.cache.clear()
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

    def raise_floor(self, number: int, milestones: Collection[Entry] = (), superseded: Collection[int] = ()) -> None:
        """`superseded` are milestones that are known to be so from entries that this log never had."""
        going = self.readable(keys.LOG, [old for old in self.numbers(keys.LOG) if self.floor <= old < number]).values()
        self.refresh_floor()  # another clean-up may have removed some of them first, and its mark then tells of those
        before = self.floor_mark()
        names = [entry.version for entry in going if keys.counter_in(entry.version) is None]
        superseded = sorted({*superseded, *before.superseded, *_superseded(milestones, going)})
        mark = FloorMark(FORMAT, (*before.removed, *names)[-REMOVED_NAMES:], tuple(superseded))
        with contextlib.suppress(ConflictError):  # another clean-up has made the same floor, with other names
            self.store.put(keys.numbered(keys.FLOORS, number), [msgspec.json.encode(mark)])
        self.refresh_floor()

    def floor_mark(self) -> FloorMark:
        """Empty if it cannot be read."""
        place, (known, mark) = (self.floor, self.resets), self._floor_mark
        if place != known:
            key, mark = keys.numbered(keys.FLOORS, place[0]), FloorMark(FORMAT)
            with contextlib.suppress(MissingError, IntegrityError):
                if place[0]:
                    mark = parse(self.store.get(key, _MAX_MARK_BYTES), FloorMark, key)
            self._floor_mark = place, mark
        return mark


def last_number(known: int, existing: Callable[[Sequence[int]], Collection[int]]) -> int:
    """The highest entry's number, given one that exists. `existing` tells which of some numbers do, in one round.

    Every round also tries a few numbers past the supposed end, so that a lost entry does not pass for it.
    """
    absent = None  # the lowest number above `known` that was not found
    while absent != known + 1:
        if absent is None:
            tried = [known + distance for distance in _OUTWARD]
        else:
            tried = [*range(known + 1, absent, -(-(absent - known) // _PARTS)), *range(absent, absent + 4)]
        known = max(existing(tried), default=known)
        absent = min((number for number in tried if number > known), default=None)
    return known


def _superseded(milestones: Collection[Entry], entries: Collection[Entry]) -> Iterator[int]:
    """The numbers of those milestones that their plain names no longer mean, because of one of `entries`."""
    names, lowest = set[str](), dict[tuple[str, ...], Entry]()  # of the later entries; the second by series
    marked = {milestone.number: milestone for milestone in milestones}
    for number, entry in sorted(({entry.number: entry for entry in entries} | marked).items(), reverse=True):
        series = keys.series_and_place(entry.version)[0]
        superseded = series in lowest and lowest[series].supersedes(entry.version)
        if number in marked and (superseded or entry.version in names):
            yield number
        names.add(entry.version)
        if entry.run and not entry.out_of_order and not superseded:
            lowest[series] = entry


class Marked(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    hold: Entry | None = None  # whoever follows the newest version serves this one instead
    pins: tuple[Entry, ...] = ()  # those that release 0.1 made
    time_s: float = 0  # of the change, since the epoch
    held_after: int = -1  # the newest entry's number when the hold was set
    copied: bool = False  # whether the hold came from the store that this one is a copy of

    def predates(self, newest: Entry) -> bool:
        """Whether there is a hold that was set before the run that published `newest` began."""
        return bool(self.hold and newest.run and max(self.hold.number, self.held_after) < newest.run.first)


class Pin(NamedTuple):
    entry: Entry
    only: bool = False  # whether it keeps just this version, and not also those after it
    copied: bool = False  # whether it came from the store that this one is a copy of

    @property
    def key(self) -> str:
        return keys.numbered(PINS, self.entry.number, "-only" * self.only + "-copied" * self.copied)


class Marks:
    """The marks of the history that has this log."""

    def __init__(self, log: Log) -> None:
        self._log, self._store, self._lock = log, log.store, threading.RLock()
        self.known = Marked()  # as it was last read, for callers that must not wait for the store
        self._number, self._listed_at = 0, 0.0  # of that record, and when the folder was last listed
        self._asked_at = -math.inf
        self._resets = 0  # the log's, at that listing
        self._pins: dict[Listed, Pin] = {}  # as last listed, so that each is read once

    def read(self, max_age_s: float = 0) -> Marked:
        """The state, as it was at most `max_age_s` ago. While it does not change, asking costs one request."""
        with self._lock:
            now, resets = time.monotonic(), self._log.resets
            replaced = self._number and resets != self._resets  # the history may have been begun again
            if now - self._asked_at < max_age_s and not replaced:
                return self.known
            if replaced or (self._number and now - self._listed_at > _RELIST_S) or self._exists(self._number + 1):
                number = max(self._log.numbers(MARKS), default=0)
                self.known = self._record(number) if number else Marked()
                self._number, self._listed_at, self._resets = number, now, resets
            self._asked_at = now
            return self.known

    def change(self, edit: Callable[[Marked], Marked]) -> Marked:
        """Store `edit(state)` if it differs, and give the state before. This also repairs a damaged record."""
        for _ in range(_MARK_TRIES):
            numbers = self._log.numbers(MARKS)
            number, before = self._last_sound(numbers)
            top, after = max(numbers, default=0), edit(before)
            with contextlib.suppress(ConflictError):
                if after != before or number != top:
                    data = msgspec.json.encode(replace(after, time_s=time.time()))
                    self._store.put(keys.numbered(MARKS, top + 1), [data])
                return before
        raise ConflictError(f"Others keep changing the hold of {self._store.uri}. Try again.")

    def pins(self) -> list[Pin]:
        """Oldest first. While they do not change, asking costs one listing and one request."""
        with self._lock:
            listing = [listed for listed in self._store.list(PINS) if _PIN_KEY.fullmatch(listed.key)]
            new = [listed for listed in listing if listed not in self._pins]
            known = self._pins | dict(zip(new, self._log.pools.map_io(self._read_pin, new, IO_THREADS), strict=True))
            self._pins = {listed: pin for listed in listing if (pin := known[listed])}
            return sorted([*map(Pin, self.read().pins), *self._pins.values()], key=lambda pin: pin.key)

    def _read_pin(self, listed: Listed) -> Pin | None:
        found = _PIN_KEY.fullmatch(listed.key)
        assert found is not None
        try:
            entry = self._log.read(PINS, int(found[1]), found[2] + found[3])
        except MissingError:  # it was removed meanwhile
            return None
        except IntegrityError as error:
            raise IntegrityError(f"{error} Delete that object, and run `refit pin` again.") from None
        return Pin(entry, bool(found[2]), bool(found[3]))

    def pin(self, pin: Pin) -> None:
        self._store.put(pin.key, [msgspec.json.encode(pin.entry)])

    def remove(self, pins: Collection[Pin]) -> None:
        self._store.delete([pin.key for pin in pins])
        if any(Pin(entry) in pins for entry in self.read().pins):
            self.change(lambda old: replace(old, pins=tuple(entry for entry in old.pins if Pin(entry) not in pins)))

    def kept(self, milestones: bool = False) -> list[int]:
        """The numbers of the entries that the floor must not pass; with `milestones`, of all that are marked."""
        pinned, hold = [pin.entry.number for pin in self.pins() if milestones or not pin.only], self.known.hold
        return [hold.number, *pinned] if hold else pinned

    def raise_floor(self, floor: int) -> None:
        """Raise the log's floor for clean-up, unless an entry that it would remove has just been marked.

        Clean-up writes its intent and then reads the marks; an operator writes a mark and then calls `doomed`. So at
        least one of the two sees the other, and gives way.
        """
        self._store.put(keys.numbered(CLEANING, floor), [msgspec.json.encode({"format": FORMAT})])
        marked = any(self._log.floor <= number < floor for number in self.kept())
        if not marked:
            self._log.raise_floor(floor, [pin.entry for pin in self.pins() if pin.entry.number < floor])
        self._store.delete([keys.numbered(CLEANING, floor)])
        if marked:
            raise ConflictError(f"A version of {self._store.uri} was pinned or held meanwhile. Nothing was deleted.")

    def doomed(self, number: int) -> bool:
        """Whether clean-up has removed that entry, or is about to."""
        return max(self._log.numbers(CLEANING), default=0) > number or self._log.refresh_floor() > number

    def _last_sound(self, numbers: list[int]) -> tuple[int, Marked]:
        for number in reversed(numbers):
            try:
                return number, self._record(number)
            except (MissingError, IntegrityError) as error:
                logging.getLogger("refit").warning("Going on from the hold as it was before: %s", error)
        return 0, Marked()

    def _exists(self, number: int) -> bool:
        try:
            # Unlike `size`, this takes one request, and a relay can answer it.
            self._store.get(keys.numbered(MARKS, number), _MAX_MARK_BYTES)
        except MissingError:
            return False
        except IntegrityError:
            pass
        return True

    def _record(self, number: int) -> Marked:
        key = keys.numbered(MARKS, number)
        where = f"{self._store.uri}/{key}"
        try:
            marked = parse(self._store.get(key, _MAX_MARK_BYTES), Marked, where)
            for entry in filter(None, (marked.hold, *marked.pins)):
                check_entry(entry, where)
        except IntegrityError as error:
            raise IntegrityError(f"{error} To write it anew, run `refit rollback` with version= or release=.") from None
        return marked
