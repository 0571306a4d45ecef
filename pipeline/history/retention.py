"""Clean-up deletes only our own objects, and in an order that leaves a readable history at every moment.

Below the floor only milestones stay: versions that are pinned alone, each with the entries that it is rebuilt from.
"""

import contextlib
import errno
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, StoreError, log
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import History, RecordChecksum, read_back
from refit.pipeline.history.log import CLEANING, Pin, Probed
from refit.pipeline.store import Listed, Store

_CHECKED_BYTES = 8 << 30  # of a larger snapshot, only a sample of about this much is read back
_ROOM_BYTES = 1 << 20  # enough for the records that raise the floor, and their folders


@dataclass(frozen=True)
class Cleaned:
    """What was deleted, or in a dry run would be."""

    floor: int  # the lowest entry that stays
    versions: int = 0
    objects: int = 0  # debris included
    debris: int = 0
    nbytes: int = 0
    milestones: int = 0  # that stay below the floor


@dataclass(frozen=True)
class Retention:
    keep: int | None = None  # how many of the newest versions stay reachable; None keeps everything
    grace_s: float = 86400  # how old an object that no version uses must be before it counts as debris
    keep_every: int | None = None  # each version whose number is a multiple of this becomes a milestone

    def __post_init__(self) -> None:
        for key, value in (("keep", self.keep), ("keep_every", self.keep_every)):
            if value is not None and (type(value) is not int or value < 1):
                raise ConfigError(f"retention.{key} is {value!r}; it must be a whole number from 1 up, or null.")
        if type(self.grace_s) not in (int, float) or not self.grace_s >= 0:
            raise ConfigError(f"retention.grace_s is {self.grace_s!r}; it must be 0 or more seconds.")

    def oldest(self, newest: Entry, floor: int, leased: Collection[int] = ()) -> int:
        """The lowest entry that is kept or leased."""
        kept = floor if self.keep is None else newest.number - self.keep + 1
        return min([kept, *(number for number in leased if number >= floor)])

    def starts(
        self, history: History, newest: Entry, leased: Collection[int] = (), searched: int = 0
    ) -> Iterator[tuple[int, bool]]:
        """The places above the floor from which all that is kept can be rebuilt, latest first.

        Each is a number, and whether that entry is full itself; otherwise it has a snapshot. No entry up to
        `searched` is read.
        """
        floor = history.log.floor
        if (oldest := self.oldest(newest, floor, leased)) <= floor:
            return
        snapshots = [number for number in history.snapshots() if floor < number <= oldest]
        for entry in history.between(oldest, max(floor, searched)):
            while snapshots and snapshots[-1] > entry.number:
                yield snapshots.pop(), False
            if entry.parent is None:
                yield entry.number, True
        yield from ((number, False) for number in reversed(snapshots))

    def mark_milestones(self, history: History, newest: Entry, above: int = 0, dry_run: bool = False) -> list[int]:
        """Pin the versions that `keep_every` asks for, so that any later clean-up leaves them. Gives their numbers."""
        if self.keep_every is None:
            return []
        lowest = max(above + 1, history.log.floor)
        due = list(range(-(-lowest // self.keep_every) * self.keep_every, newest.number + 1, self.keep_every))
        if due and not dry_run:
            pinned = {pin.entry.number for pin in history.marks.pins() if pin.only and not pin.copied}
            for entry in history.log.readable(keys.LOG, [number for number in due if number not in pinned]).values():
                history.marks.pin(Pin(entry, only=True))
        return due

    def clean(
        self,
        history: History,
        store: Store,
        leased: Collection[int] = (),
        dry_run: bool = False,
        checksums: Mapping[str, RecordChecksum] | None = None,
    ) -> Cleaned:
        """Remove the versions below the floor, and dead attempts' debris. With no `keep` it is always a dry run.

        What is `leased`, held or pinned stays readable. A snapshot is read back with `checksums` before it becomes
        the floor; give None if the upload stage does not keep its objects in `store`.
        """
        dry_run = dry_run or self.keep is None
        stores = [history.catalog] if store is history.catalog else [history.catalog, store]
        # Listed before the log is read: an object of a version that commits meanwhile is in use or in its grace.
        listings = [(place, list(place.list(""))) for place in stores]
        newest, damaged, marks = history.newest(), set[int](), history.marks

        def is_sound(snapshot: int) -> bool:
            if snapshot not in damaged and not _is_sound(history, store, snapshot, checksums):
                damaged.add(snapshot)
            return snapshot not in damaged

        # Choose the new floor, and see what the versions from there on use. Only then is it raised.
        before = history.log.floor
        starts = self.starts(history, newest, [*leased, *marks.kept()]) if newest else ()
        floor = next((start for start, full in starts if full or is_sound(start)), before)
        snapshots, numbers = history.snapshots(), history.log.numbers(keys.LOG)
        kept = history.workers.map_io(history.log.entry, [number for number in numbers if number >= floor])
        used = _used(history, [*kept, *(history.snapshot(n) for n in set(snapshots) - damaged if n >= floor)])
        due = self.mark_milestones(history, newest, dry_run=dry_run) if newest else []
        if floor > before and not dry_run:
            try:
                marks.raise_floor(floor)
            except StoreError as error:
                if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                _make_room(history, store, [number for number in numbers if number < floor], snapshots, is_sound)
                marks.raise_floor(floor)

        # Only now are the marks read for milestones: from here on, nobody can make one below the floor.
        below = history.log.probe(keys.LOG, [number for number in numbers if number < floor])
        milestones = _chains({*due, *marks.kept(milestones=True)}, below, snapshots, is_sound)
        stay = {number for chain in milestones.values() for number in chain}
        staying = [entry for number in stay if isinstance(entry := below[number], Entry)]
        staying += history.log.readable(keys.SNAPSHOTS, sorted(stay.intersection(snapshots) - damaged)).values()
        used |= _used(history, staying, tolerant=True)  # the objects of a damaged milestone stay by their number
        old = [number for number in below if number not in stay]
        removed = [entry for number in old if isinstance(entry := below[number], Entry)]
        copies = {key for entry in removed for key in _copies(history, store, entry, used)}

        def goes(number: int) -> bool:
            return number < floor and number not in stay

        stale_floors = history.log.numbers(keys.FLOORS)[:-2]  # a listing that races with this still sees one
        records = {keys.numbered(keys.FLOORS, number) for number in stale_floors}
        records |= {keys.numbered(keys.LOG, number) for number in old}
        records |= {keys.numbered(keys.SNAPSHOTS, n) for n in snapshots if goes(n) or n in damaged}
        records |= {keys.numbered(keys.ENDED, n) for n in history.log.numbers(keys.ENDED) if n < floor}
        records |= {keys.numbered(CLEANING, n) for n in history.log.numbers(CLEANING) if n <= floor}  # after a crash

        # Of what was listed, delete what belongs to the entries that go, and the debris of attempts that never ended.
        read = {entry.number for entry in kept}
        folders = {entry.version for entry in removed} | {key.partition("/")[0] for key in used | copies}
        objects = debris = nbytes = 0
        doomed: list[tuple[int, Store, str]] = []
        for place, listing in listings:
            for listed in _ours(listing, folders):
                number = None if listed.key in used else keys.attempted(listed.key)
                # The objects of an entry that is lost are no debris: it may be put back.
                unused = number is not None and (number in read or number > max(numbers[-1:], default=-1))
                dead = unused and time.time() - listed.modified_s >= self.grace_s
                if dead or listed.key in copies or listed.key in records or (number is not None and goes(number)):
                    # Copies go first, as only their manifests know them; entries last, as they lead to the manifests.
                    doomed.append((0 if listed.key in copies else 2 if listed.key in records else 1, place, listed.key))
                    objects, debris, nbytes = objects + 1, debris + dead, nbytes + listed.size
        for turn in range(0 if dry_run else 3):
            for place in stores:
                if batch := [key for when, where, key in doomed if when == turn and where is place]:
                    place.delete(batch)
        swept = sum(place.sweep(self.grace_s, dry_run) for place in stores)
        return Cleaned(floor, len(old), objects + swept, debris + swept, nbytes, len(milestones))


def milestones_below_floor(history: History) -> dict[int, list[int]]:
    """The number of each, oldest first, with those of the entries that stay for it and for no earlier one."""
    floor = history.log.floor  # below it, whatever is pinned or held is a milestone
    if not (marked := {number for number in history.marks.kept(milestones=True) if number < floor}):
        return {}
    below = history.log.probe(keys.LOG, [number for number in history.log.numbers(keys.LOG) if number < floor])
    return _chains(marked, below, history.snapshots(), lambda _: True)


def _chains(
    milestones: set[int], below: Probed, snapshots: Collection[int], is_sound: Callable[[int], bool]
) -> dict[int, list[int]]:
    """For each milestone in `below`, the entries up to it from a full version, a snapshot, or the milestone before."""
    numbers, snapshots, start, chains = sorted(below), set(snapshots), 0, {}
    for milestone in sorted(milestones & below.keys()):
        stop = bisect_right(numbers, milestone)
        first = stop - 1
        while first > start:
            number, entry = numbers[first], below[numbers[first]]
            if isinstance(entry, Entry) and entry.parent is None:
                break
            # A snapshot is read back once, before the entries that it stands for are deleted.
            if number in snapshots and (number - 1 not in below or is_sound(number)):
                break
            first -= 1
        chains[milestone], start = numbers[first:stop], stop
    return chains


def _make_room(
    history: History, store: Store, numbers: list[int], snapshots: Collection[int], is_sound: Callable[[int], bool]
) -> None:
    """A full disk cannot take a new floor. So delete the weights of the last few of these entries ahead of it."""
    below, freed = history.log.probe(keys.LOG, numbers), 0
    chains = _chains(set(history.marks.kept(milestones=True)), below, snapshots, is_sound)
    for number in sorted(set(below).difference(*chains.values()), reverse=True):
        with contextlib.suppress(MissingError, IntegrityError):
            if freed < _ROOM_BYTES and isinstance(entry := below[number], Entry):
                parts = history.manifest(entry).parts
                store.delete([key for part in parts for key in part.objects if keys.attempted(key) == number])
                freed += entry.wire_bytes


def _used(history: History, entries: Sequence[Entry], tolerant: bool = False) -> set[str]:
    """Every key that these need. Unless `tolerant`, one that cannot be read raises, and nothing is deleted."""

    def used_by(entry: Entry) -> list[str]:
        try:
            manifest = history.manifest(entry)
        except (MissingError, IntegrityError):
            if tolerant:
                return []
            raise
        refs = (entry.manifest, manifest.layout, *manifest.files.values(), *manifest.copies.values())
        return [*(ref.key for ref in refs), *manifest.copies, *(key for part in manifest.parts for key in part.objects)]

    return {key for found in history.workers.map_io(used_by, entries) for key in found}


def _ours(listing: Sequence[Listed], folders: Collection[str]) -> Iterator[Listed]:
    """All but the checkpoints that are no version of the log: a user's copy of one has files named like ours."""
    indexed = {item.key.partition("/")[0] for item in listing if item.key.partition("/")[2] == keys.INDEX}
    theirs = indexed.difference(folders)
    return (item for item in listing if item.key.partition("/")[0] not in theirs)


def _copies(history: History, store: Store, entry: Entry, used: Collection[str]) -> Iterator[str]:
    """A manifest is not trusted with what to delete: a file must still have the bytes that were written there."""
    with contextlib.suppress(MissingError, IntegrityError):
        for key, source in history.manifest(entry).copies.items():
            if key not in used and source.is_intact(store, key):
                yield key


def _is_sound(history: History, store: Store, number: int, checksums: Mapping[str, RecordChecksum] | None) -> bool:
    """Its digests were checked as it was written. This checks that the store still has what was written."""
    try:
        snapshot = history.snapshot(number)
        version, logged = history.version(snapshot), history.log.readable(keys.LOG, [number]).get(number)
        if snapshot.parent is not None or (logged and logged.fingerprint != snapshot.fingerprint):
            raise IntegrityError("It is no full copy of that entry.")
        if checksums is not None:
            read_back(history, store, version.manifest, checksums, _CHECKED_BYTES)
    except (MissingError, IntegrityError) as error:
        log.warning("Clean-up drops the snapshot of entry %d, and keeps what it stood for: %s", number, error)
        return False
    return True
