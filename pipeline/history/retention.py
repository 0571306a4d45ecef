"""Clean-up. It deletes only our own objects, and in an order that any crash leaves sound."""

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from refit.pipeline.entry import Entry
from refit.pipeline.errors import ConfigError, IntegrityError, MissingError
from refit.pipeline.history import keys
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Manifest, unpack
from refit.pipeline.store import Store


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
        if not isinstance(self.grace_s, int | float) or not self.grace_s >= 0:
            raise ConfigError(f"retention.grace_s is {self.grace_s!r}; it must be 0 or more seconds.")

    def floor(self, history: History, newest: Entry, leased: Collection[int] = ()) -> int:
        """The latest whole version or snapshot from which every kept or leased version can be rebuilt."""
        floor = history.log.floor
        if self.keep is None:
            return floor
        oldest = min([newest.number - self.keep + 1, *(number for number in leased if number >= floor)])
        if oldest <= floor:
            return floor
        floor = max([floor, *(number for number in history.snapshots() if number <= oldest)])
        return next((n for n in range(oldest, floor, -1) if history.entry(n).parent is None), floor)

    def clean(self, history: History, store: Store, leased: Collection[int] = (), dry_run: bool = False) -> Cleaned:
        """Remove the versions below the floor, and dead attempts' debris. With no `keep` it is always a dry run."""
        dry_run = dry_run or self.keep is None
        stores = [history.catalog] if store is history.catalog else [history.catalog, store]
        # Listed before the log is read: an object of a version that commits meanwhile is in use or in its grace.
        listings = [(own, list(own.list(""))) for own in stores]
        newest = history.newest()
        floor = self.floor(history, newest, leased) if newest else 0
        used = set(_used(history, floor, newest)) if newest else set()
        if floor > history.log.floor:
            _check_start(history, store, floor)
        old = [number for number in history.log.numbers(keys.LOG) if number < floor]
        copies = {key for number in old for key in _copies(history, number)} - used
        if floor > history.log.floor and not dry_run:
            history.log.raise_floor(floor)

        stale_floors = history.log.numbers(keys.FLOORS)[:-2]  # a listing that races with this still sees one
        records = {keys.numbered(keys.FLOORS, number) for number in stale_floors}
        records |= {keys.numbered(keys.LOG, number) for number in old}
        records |= {keys.numbered(keys.SNAPSHOTS, number) for number in history.snapshots() if number < floor}
        objects = debris = nbytes = 0
        doomed: list[tuple[int, Store, str]] = []
        for own, listing in listings:
            for listed in listing:
                number = None if listed.key in used else keys.attempted(listed.key)
                dead = number is not None and number >= floor and time.time() - listed.modified_s >= self.grace_s
                if dead or listed.key in copies or listed.key in records or (number is not None and number < floor):
                    # Copies go first, as only their manifests know them; entries last, as they lead to the manifests.
                    doomed.append((0 if listed.key in copies else 2 if listed.key in records else 1, own, listed.key))
                    objects, debris, nbytes = objects + 1, debris + dead, nbytes + listed.size
        for turn in range(0 if dry_run else 3):
            for own in stores:
                if batch := [key for when, where, key in doomed if when == turn and where is own]:
                    own.delete(batch)
        swept = sum(own.sweep(self.grace_s, dry_run) for own in stores)
        return Cleaned(floor, len(old), objects + swept, debris + swept, nbytes)


def _manifest(history: History, entry: Entry) -> Manifest:
    return unpack(history.read(entry.manifest), Manifest, f"{history.uri}/{entry.manifest.key}")


def _used(history: History, floor: int, newest: Entry) -> Iterator[str]:
    """Every key that a kept version needs. If one cannot be read this raises, and nothing is deleted."""
    entries = history.workers.map_io(history.entry, range(floor, newest.number + 1))
    entries += [history.snapshot(number) for number in history.snapshots() if number >= floor]
    for start in range(0, len(entries), 16):
        batch = entries[start : start + 16]
        for entry, manifest in zip(batch, history.workers.map_io(lambda e: _manifest(history, e), batch), strict=True):
            yield from (entry.manifest.key, manifest.layout.key, *manifest.copies)
            yield from (own.key for own in (*manifest.files.values(), *manifest.copies.values()))
            yield from (key for part in manifest.parts for key in part.objects)


def _copies(history: History, number: int) -> list[str]:
    """A manifest is not trusted with what to delete: only plain files in its version's own folder count."""
    with contextlib.suppress(MissingError, IntegrityError):
        entry = history.log.read(keys.LOG, number)
        folder = entry.version + "/"
        return [key for key in _manifest(history, entry).copies if key.startswith(folder) and key.count("/") == 1]
    return []


def _check_start(history: History, store: Store, floor: int) -> None:
    """Everything kept will be rebuilt from here, so its objects must be there in full before the older ones go."""
    entry = history.entry(floor)
    version = history.version(entry if entry.parent is None else history.snapshot(floor))
    for part in version.manifest.parts:
        records = part.records()
        for number, key in enumerate(part.objects):
            own = records[(records["object"] == number) & (records["size"] > 0)]
            if store.size(key) < (own["offset"] + own["size"]).max(initial=0):
                raise IntegrityError(f"{store.uri}/{key} is cut off, so the versions before it were not removed.")
