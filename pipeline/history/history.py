"""Reading a history: entries, the manifests and layouts behind them, and snapshots."""

import math
import operator
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from refit.pipeline.errors import ConflictError, IntegrityError, MissingError
from refit.pipeline.geometry.layout import Layout
from refit.pipeline.history import keys
from refit.pipeline.history.format import MAX_CHUNK_BYTES, Entry, Manifest, Ref, Version, fingerprint, unpack_layout
from refit.pipeline.history.log import Log, Marked, Marks
from refit.pipeline.runtime.group import Group
from refit.pipeline.runtime.threads import IO_THREADS, ThreadPools
from refit.pipeline.store import Buffer, SharedReads, Store, check_key, checked_read

T = TypeVar("T")
U = TypeVar("U")
_REQUEST_BYTES = 16 << 20  # the most that reading back asks for at once
_LAYOUTS = 4  # that stay parsed
IDLE_MARKS_S = 2  # a loop that waits asks this often whether there is a rollback
_LAST_LOOK_S = 5  # a staged version is installed even if the store does not say by then whether there is a rollback
_TRUSTED_S = 60  # for so long, a relay's word that nothing is new stands in for a look at the log


class Heads(NamedTuple):
    newest: Entry | None
    held: Entry | None  # where a rollback holds those who follow the newest version

    @classmethod
    def of(cls, newest: Entry | None, marked: Marked) -> "Heads":
        """A hold beyond the newest entry belongs to a history that has since been replaced."""
        return cls(newest, marked.hold if marked.hold and newest and marked.hold.number <= newest.number else None)

    @property
    def current(self) -> Entry | None:
        """The entry that followers are to serve."""
        return self.held or self.newest


class ForeignVersions(Protocol):
    """What another tool has stored under a uri, described by entries that are marked `foreign`."""

    def newest(self) -> Entry | None: ...
    def entries(self, above: int) -> Iterator[Entry]: ...
    def find(self, version: str) -> Entry | None: ...
    def version(self, entry: Entry) -> Version: ...
    def files(self) -> dict[str, bytes]: ...


class History:
    """The versions under one uri, as a reader sees them. Everything that it gives has been checked.

    Until a log of ours is seen there, the versions are those of `foreign`, if that is given.
    """

    def __init__(self, catalog: Store, workers: ThreadPools, foreign: ForeignVersions | None = None) -> None:
        self.catalog, self.workers = catalog, workers
        # A local disk answers a small read sooner than another thread can be woken to ask.
        self.log = Log(catalog, None if getattr(catalog, "is_local", False) else workers)
        self.uri, self.marks = catalog.uri, Marks(self.log)
        self._foreign = foreign
        self._relay = SharedReads.of(catalog)
        self._layouts: dict[str, Layout] = {}
        self._ahead: tuple[Ref, bytes] | None = None  # the newest entry's manifest, until it is asked for
        self._stamp: str | None = None  # what a relay said before the last poll of the store
        self._polled_at = 0.0
        self._leader_resets = 0

    def newest(self) -> Entry | None:
        entry = self.log.newest(self._fetch_manifest)
        foreign = self._foreign = None if entry else self._foreign
        return foreign.newest() if foreign else entry

    def heads(self, look: Callable[[], Entry | None] | None = None, max_age_s: float = 0) -> Heads:
        """The newest entry and any rollback, asked for together. Only `poll_heads` passes arguments."""
        looks: list[Callable[[], Any]] = [look or self.newest, partial(self.marks.read, max_age_s)]
        before = self.marks.known
        found, _ = self.log.pools.map_io(operator.call, looks)
        marked = self.marks.read(math.inf)  # asks again only if the log has just been read anew
        if marked != before:  # the hold may have been moved or released for a version that came after `found`
            found = self.newest()
        return Heads.of(found, marked)

    def poll_heads(self) -> Heads:
        """`heads` for a loop that waits: it costs less while nothing is new, and may be a moment late."""
        stamp = self._relay.stamp()
        head, now = self.log.head, time.monotonic()
        if head and stamp and stamp == self._stamp and now - self._polled_at < _TRUSTED_S:
            return Heads.of(head, self.marks.read(math.inf))
        look = partial(self.log.newest, self._fetch_manifest, idle=stamp is None) if head else self.newest
        heads = self.heads(look, 0 if stamp else IDLE_MARKS_S)
        self._stamp, self._polled_at = stamp, now
        return heads

    def held_elsewhere(self, staged: Entry) -> Entry | None:
        """The last look before a pause: the entry at which a rollback now holds followers, if that is not `staged`."""
        self.workers.start_io(self.marks.read).wait(min(_LAST_LOOK_S, self.workers.timeout_s))
        if self.marks.known.hold in (None, staged):
            return None
        held = self.heads().held  # the hold may belong to a history that has since been replaced
        return None if held == staged else held

    def refuse_outdated_hold(self, caller: str, newest: Entry) -> None:
        """For whoever promises weights near `newest`: a hold that an earlier run left behind does not excuse that."""
        if (marked := self.marks.known).hold and marked.predates(newest):
            raise ConflictError(
                f"{caller}: a rollback holds generators at {marked.hold.version}, and was set before the run that "
                f"published {newest.version} began. End the hold with `refit rollback uri={self.uri} release=true`; "
                "or run `refit rollback` with version= again, to keep it."
            )

    def watch(self, wait: Callable[[int, float], None], timeout_s: float) -> Iterator[Heads]:
        """The heads now, and again whenever they may have changed, until `timeout_s`. `wait` is an announcer's."""
        deadline, heads = time.monotonic() + timeout_s, self.heads()
        yield heads
        while (left := deadline - time.monotonic()) > 0:
            wait(heads.newest.number if heads.newest else -1, min(left, 1))
            yield (heads := self.poll_heads())

    def _fetch_manifest(self, entry: Entry) -> None:
        with suppress(MissingError, IntegrityError):  # whoever needs it will find out
            self._ahead = entry.manifest, self.read(entry.manifest)

    def agree(
        self, group: Group, what: str, local: Callable[[], T], decide: Callable[[list[T]], U], patience: float = 1
    ) -> U:
        """As `group.agree`. The other ranks also take what the leader has read, so that they need not ask again."""
        log = self.log
        found, head, floor, resets, ahead = group.agree(
            what, local, lambda values: (decide(values), log.head, log.floor, log.resets, self._ahead), patience
        )
        if group.rank:
            if resets != self._leader_resets:
                log.forget()
            log.adopt(head, floor)
            self._ahead, self._leader_resets = ahead, resets
        return found

    def entries(self, newest: Entry | None = None, above: int = -1) -> Iterator[Entry]:
        """The kept entries, newest first. One that is lost or damaged is left out, so that it hides no other."""
        newest = newest or self.newest()
        if newest is None or newest.number <= above:
            return
        if self._foreign and newest.foreign:
            yield from self._foreign.entries(above)
        else:
            yield newest
            yield from self.between(newest.number - 1, above)

    def between(self, top: int, above: int, named: str | None = None) -> Iterator[Entry]:
        """The sound entries from `top` down to just over `above`, less those that a search for `named` can skip."""
        rest: Sequence[int] = range(top, max(above, self.log.floor - 1), -1)
        batch = 1
        while rest:
            numbers, rest, batch = rest[:batch], rest[batch:], min(batch * 8, IO_THREADS)
            numbers = [number for number in numbers if named is None or self.log.may_decide(number, named)]
            found = list(filter(None, self.workers.map_io(self.log.sound_entry, numbers, IO_THREADS)))
            yield from found
            if numbers and not found and rest and isinstance(rest, range):  # a gap may be of any width
                rest = [number for number in reversed(self.log.numbers(keys.LOG)) if number in rest]

    def find(self, version: str, newest: Entry | None = None, above: int = -1) -> Entry | None:
        """The entry that `name@number` spells; or the latest of that name over `above`, unless it is superseded."""
        (name, number), newest = keys.name_and_number(version), newest or self.newest()
        if self._foreign and (newest is None or newest.foreign):
            return self._foreign.find(name)
        if newest is None:
            return None
        if number is not None and number <= newest.number:
            exact = self._milestones().get(number) if number < self.log.floor else self.log.sound_entry(number)
            if exact and exact.version == name:
                return exact
        if decisive := self._decisive(version, newest, above):
            return decisive if decisive.version == version else None
        if not above < 0 < self.log.floor:
            return None
        named = [entry for entry in self._milestones().values() if entry.version == version]
        self.log.refresh_floor()  # clean-up may just have removed what would have decided
        return named[-1] if named and named[-1].number not in self.log.floor_mark().superseded else None

    def _decisive(self, version: str, newest: Entry, above: int = -1) -> Entry | None:
        """The latest kept entry that has that name, or shows that no earlier one of that name counts."""
        counter = keys.counter_in(version)
        for entry in chain([newest], self.between(newest.number - 1, above, version)) if newest.number > above else ():
            if entry.version == version or entry.supersedes(version):
                return entry
            if counter is not None and entry.counter < counter:  # no earlier entry can have that name
                return entry
        return None

    def _milestones(self) -> dict[int, Entry]:
        """By number, oldest first."""
        return {pin.entry.number: pin.entry for pin in self.marks.pins() if pin.only}

    def superseded_note(self, version: str) -> str:
        """For an error about a name that was not found: how to ask for an earlier version of that name, if any."""
        kept = chain(self.entries(), (pin.entry for pin in reversed(self.marks.pins())))
        if earlier := next((entry for entry in kept if entry.version == version), None):
            return f"An earlier {version} was superseded; ask for that as {earlier.unique_name}."
        return ""

    def outlived_by(self, version: str) -> Entry | None:
        """For a name that was not found: the oldest kept entry, if clean-up removed that name and none is to come."""
        floor, counter, number = self.log.floor, keys.counter_in(version), keys.name_and_number(version)[1]
        if not floor or (number is not None and number >= floor):
            return None
        if number is None:
            removed = (
                version in self.log.floor_mark().removed if counter is None else counter < self.log.entry(floor).counter
            )
            if not removed or self._decisive(version, self.log.head or self.log.entry(floor)):
                return None
        return self.log.entry(floor)

    def manifest(self, entry: Entry) -> Manifest:
        return Manifest.unpack(self.read(entry.manifest), f"{self.uri}/{entry.manifest.key}")

    def version(self, entry: Entry) -> Version:
        if self._foreign and entry.foreign:
            return self._foreign.version(entry)
        return checked_read(self.catalog, partial(self._version, entry))

    def _version(self, entry: Entry) -> Version:
        where, manifest = f"{self.uri}/{entry.manifest.key}", self.manifest(entry)
        layout = self._layouts.get(manifest.layout.hash)
        if layout is None:
            layout = unpack_layout(self.read(manifest.layout), f"{self.uri}/{manifest.layout.key}")
            self._layouts = dict([*self._layouts.items(), (manifest.layout.hash, layout)][-_LAYOUTS:])
        version = Version(entry, manifest, layout)
        if (
            len(manifest.digests) != 8 * len(layout.schema)
            or len(manifest.parts) != layout.placement.ranks
            or (manifest.version, manifest.base) != (entry.version, entry.parent)
            or fingerprint(layout.schema, version.digests) != entry.fingerprint
        ):
            raise IntegrityError(f"{where} does not agree with its layout, or with entry {entry.number} of the log.")
        return version

    def read(self, wanted: Ref) -> bytes:
        """An object of the catalog, checked."""
        if (ahead := self._ahead) and ahead[0] == wanted:
            self._ahead = None
            return ahead[1]
        return checked_read(self.catalog, partial(wanted.read, self.catalog))

    def files(self, version: Version) -> dict[str, bytes]:
        """Config and tokenizer files, by plain name."""
        if self._foreign and version.entry.foreign:
            return self._foreign.files()
        return {name: self.read(wanted) for name, wanted in version.manifest.files.items()}

    def snapshots(self) -> list[int]:
        """The numbers of the entries that have a full copy beside them, ascending."""
        return self.log.numbers(keys.SNAPSHOTS)

    def snapshot(self, number: int) -> Entry:
        return self.log.read(keys.SNAPSHOTS, number)

    def complete(self, manifest: Manifest, store: Store, at_hand: Mapping[str, bytes] | None = None) -> None:
        """Store a committed version's `copies`, the files that other tools read. Anyone may finish that work."""
        ordered = sorted(manifest.copies.items(), key=lambda item: item[0].endswith(keys.INDEX))  # readers start there
        for key, source in ordered:
            store.put(check_key(key), [at_hand[key] if at_hand else self.read(source)])


# Reading a version's records back, to see that they are intact.


class RecordChecksum(Protocol):
    """The part of a checksum stage that reading needs."""

    name: str

    def seal(self, data: Buffer) -> int: ...


@dataclass(eq=False)
class ByteRange:
    """What one request reads: the records that have the positions `members` in some list."""

    key: str
    start: int
    stop: int
    members: list[int] = field(default_factory=list)


def byte_ranges(records: Iterable[tuple[str, int, int]], gap: int, most: int) -> list[ByteRange]:
    """Join records, given as object, offset and size, across gaps of up to `gap` bytes into ranges of up to `most`.

    Records that overlap never share a range, as each one's buffer is taken over by whoever decodes it.
    """
    ranges: list[ByteRange] = []
    for position, (key, offset, size) in enumerate(records):
        last = ranges[-1] if ranges else None
        if not last or last.key != key or not 0 <= offset - last.stop <= gap or offset + size - last.start > most:
            ranges.append(last := ByteRange(key, offset, offset))
        last.stop = offset + size
        last.members.append(position)
    return ranges


def read_back(
    history: History, store: Store, manifest: Manifest, checksums: Mapping[str, RecordChecksum], most_bytes: int
) -> None:
    """`MissingError` or `IntegrityError` unless every object is there and long enough, and its records are intact.

    Of a version over `most_bytes`, an even sample of about that size is read; with 0, no record is.
    """
    records = [
        (part.objects[number], offset, size, checksum)
        for part in manifest.parts
        for number, offset, size, checksum in part.records().tolist()
        if size
    ]
    ends = {key: offset + size for key, offset, size, _ in sorted(records)}
    for (key, end), size in zip(ends.items(), history.workers.map_io(store.size, list(ends)), strict=True):
        if size < end:
            raise IntegrityError(f"{store.uri}/{key} is cut off.")
    if most_bytes and (checksummer := checksums.get(manifest.checksum)):
        sample = records[:: 1 + sum(record[2] for record in records) // most_bytes]
        fitting = bisect_right(list(accumulate(record[2] for record in sample)), 1.5 * most_bytes)
        for span in byte_ranges((record[:3] for record in sample[:fitting]), 0, _REQUEST_BYTES):
            data = np.empty(min(span.stop - span.start, 2 * MAX_CHUNK_BYTES), np.uint8)
            store.read_into(span.key, span.start, data)
            for _, offset, size, checksum in map(sample.__getitem__, span.members):
                if checksummer.seal(data[offset - span.start :][:size]) != checksum:
                    raise IntegrityError(f"{store.uri}/{span.key} has a damaged record.")
