"""Clean-up deletes only our own objects, and in an order that leaves a readable history at every moment."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry
from refit.pipeline.history.history import History, RecordChecksum, read_back
from refit.pipeline.history.log import CLEANING, Marks
from refit.pipeline.store import Listed, Store

log = logging.getLogger("refit")


_CHECKED_BYTES = 8 << 30  # of a larger snapshot, only a sample of about this much is read back


@dataclass(frozen=True)
class Cleaned:
    """What was deleted, or in a dry run would be."""

    floor: int  # the lowest entry that stays
    versions: int = 0
    objects: int = 0  # debris included
    debris: int = 0
    nbytes: int = 0


@dataclass(frozen=True)
class Retention:
    keep: int | None = None  # how many of the newest versions stay reachable; None keeps everything
    grace_s: float = 86400  # how old an object that no version uses must be before it counts as debris

    def __post_init__(self) -> None:
        if self.keep is not None and (type(self.keep) is not int or self.keep < 1):
            raise ConfigError(f"retention.keep is {self.keep!r}; it must be a whole number from 1 up, or null.")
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

        Each is a number, and whether that entry is whole itself; otherwise it has a snapshot. No entry up to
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
        newest, damaged, marks = history.newest(), set[int](), Marks(history.log)
        before = floor = history.log.floor
        for start, whole in self.starts(history, newest, [*leased, *marks.kept()]) if newest else ():
            if whole or _is_sound(history, store, start, checksums):
                floor = start
                break
            damaged.add(start)
        snapshots, numbers = history.snapshots(), history.log.numbers(keys.LOG)
        kept = history.workers.map_io(history.entry, [number for number in numbers if number >= floor])
        used = set(_used(history, [*kept, *(history.snapshot(n) for n in set(snapshots) - damaged if n >= floor)]))
        old = [number for number in numbers if number < floor]
        removed = list(filter(None, history.workers.map_io(lambda number: _read(history, number), old)))
        copies = {key for entry in removed for key in _copies(history, store, entry, used)}
        if floor > before and not dry_run:
            marks.raise_floor(floor)

        stale_floors = history.log.numbers(keys.FLOORS)[:-2]  # a listing that races with this still sees one
        records = {keys.numbered(keys.FLOORS, number) for number in stale_floors}
        records |= {keys.numbered(keys.LOG, number) for number in old}
        records |= {keys.numbered(keys.SNAPSHOTS, n) for n in snapshots if n < floor or n in damaged}
        records |= {keys.numbered(CLEANING, n) for n in history.log.numbers(CLEANING) if n <= floor}  # after a crash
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
                if dead or listed.key in copies or listed.key in records or (number is not None and number < floor):
                    # Copies go first, as only their manifests know them; entries last, as they lead to the manifests.
                    doomed.append((0 if listed.key in copies else 2 if listed.key in records else 1, place, listed.key))
                    objects, debris, nbytes = objects + 1, debris + dead, nbytes + listed.size
        for turn in range(0 if dry_run else 3):
            for place in stores:
                if batch := [key for when, where, key in doomed if when == turn and where is place]:
                    place.delete(batch)
        swept = sum(place.sweep(self.grace_s, dry_run) for place in stores)
        return Cleaned(floor, len(old), objects + swept, debris + swept, nbytes)


def _ours(listing: Sequence[Listed], folders: Collection[str]) -> Iterator[Listed]:
    """All but the checkpoints that are no version of the log: a user's copy of one has files named like ours."""
    indexed = {item.key.partition("/")[0] for item in listing if item.key.partition("/")[2] == keys.INDEX}
    theirs = indexed.difference(folders)
    return (item for item in listing if item.key.partition("/")[0] not in theirs)


def _used(history: History, entries: Sequence[Entry]) -> Iterator[str]:
    """Every key that these need. If one cannot be read this raises, and nothing is deleted."""
    for start in range(0, len(entries), 16):
        batch = entries[start : start + 16]
        for entry, manifest in zip(batch, history.workers.map_io(history.manifest, batch), strict=True):
            yield from (entry.manifest.key, manifest.layout.key, *manifest.copies)
            yield from (ref.key for ref in (*manifest.files.values(), *manifest.copies.values()))
            yield from (key for part in manifest.parts for key in part.objects)


def _read(history: History, number: int) -> Entry | None:
    with contextlib.suppress(MissingError, IntegrityError):
        return history.log.read(keys.LOG, number)
    return None


def _copies(history: History, store: Store, entry: Entry, used: Collection[str]) -> Iterator[str]:
    """A manifest is not trusted with what to delete: a file must still have the bytes that were written there."""
    with contextlib.suppress(MissingError, IntegrityError):
        for key, source in history.manifest(entry).copies.items():
            if key not in used and history.sound(source, store, key):
                yield key


def _is_sound(history: History, store: Store, number: int, checksums: Mapping[str, RecordChecksum] | None) -> bool:
    """Its digests were checked as it was written. This checks that the store still has what was written."""
    try:
        snapshot = history.snapshot(number)
        version, logged = history.version(snapshot), _read(history, number)
        if snapshot.parent is not None or (logged and logged.fingerprint != snapshot.fingerprint):
            raise IntegrityError("It is no whole copy of that entry.")
        if checksums is not None:
            read_back(history, store, version.manifest, checksums, _CHECKED_BYTES)
    except (MissingError, IntegrityError) as error:
        log.warning("Clean-up drops the snapshot of entry %d, and keeps what it stood for: %s", number, error)
        return False
    return True
