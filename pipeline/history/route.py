"""Which stored versions take some weights to a target, at the least cost. Each tensor is known by its digest."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from refit.pipeline.errors import FormatError, IntegrityError, MissingError, NoRouteError
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry, Version, fingerprint
from refit.pipeline.history.history import History
from refit.pipeline.history.log import Probed
from refit.pipeline.runtime.threads import IO_THREADS

_FEW_HOPS = 64  # this many tiny deltas are always worth replaying, in place of a full version
MOST_HOPS = 1024  # and more than this many never are
_REQUEST_BYTES = 256 << 10  # between the two, a delta's requests count as so many bytes


@dataclass(frozen=True, eq=False)
class Stretch:
    """Versions to apply in order, to some tensors. If the first is a delta, those tensors hold its base."""

    versions: Sequence[Version]
    tensors: np.ndarray  # a flag for each


class Source(NamedTuple):
    """A stored item that a route reads. If it is damaged, the error carries it, and the next route avoids it."""

    kind: Literal["entry", "snapshot", "version"]  # a log entry, a snapshot's entry, or a manifest and its records
    number: int
    manifest_key: str = ""  # tells a version's delta from its snapshot


def source_of(entry: Entry) -> Source:
    return Source("version", entry.number, entry.manifest.key)


@contextmanager
def blaming(source: Source) -> Iterator[None]:
    """Mark lasting damage with what was being read, so that another route can avoid it."""
    try:
        yield
    except (MissingError, IntegrityError) as error:
        error.source = error.source or source
        raise


def deltas_to_undo(history: History, last: Version, target: Version) -> list[Version]:
    """The deltas after `target` up to `last`, the latest first; none unless undoing them is cheaper than starting anew.

    Any other way back starts from a full version, and that is seldom smaller than half the model.
    """
    hops, budget = last.entry.number - target.entry.number, target.entry.total_bytes / 2
    if not 0 < hops <= MOST_HOPS or last.entry.foreign:
        return []
    entries = list(history.between(last.entry.number, target.entry.number))
    if len(entries) < hops or entries[0] != last.entry or any(entry.parent is None for entry in entries):
        return []
    if sum(entry.wire_bytes for entry in entries) > budget:
        return []
    return [last, *history.workers.map_io(history.version, entries[1:])]


class Router:
    """`live` are the digests of the weights at hand, if any; `last` is what they were last verified to be.

    `need_base` names the encodings that are decoded from the old values.
    """

    def __init__(
        self,
        history: History,
        target: Version,
        live: np.ndarray | None,
        wanted: np.ndarray,
        last: Version | None = None,
        avoid: Collection[object] = (),
        need_base: Collection[str] = (),
    ) -> None:
        self._history, self._target, self._live, self._last = history, target, live, last
        self._avoid, self._need_base = avoid, need_base
        self._wanted = wanted
        self._to_milestone = target.entry.number < history.log.floor
        self._fingerprint = None if live is None else fingerprint(target.layout.schema, live)
        self._snapshots: Probed = {}
        self._probed: set[int] = set()  # the numbers that were looked for among the snapshots
        self._versions = {source_of(target.entry): target}  # those read so far
        self._needs_old_values = False  # whether any delta so far is decoded from the old values
        self.manifest_sizes: list[int] = []  # of those that were read, the target's aside

    def stretches(self) -> list[Stretch]:
        """Walk back from the target until every wanted tensor is recognised, or a full version is the better start."""
        if not self._wanted.any():
            return []
        number, deltas = self._target.entry.number, list[Version]()
        best: Stretch | None = None  # the most that deltas alone can do
        full: tuple[Entry, list[Version]] | None = None  # the latest, and the deltas after it
        while True:
            entry = self._entry(number)
            entry = None if entry is None or source_of(entry) in self._avoid else entry
            if entry and entry.parent is None:
                full = full or (entry, list(deltas))
                break
            if not (entry and self._is_live(self._entry(number - 1))) and (snapshot := self._snapshot(number)):
                full = full or (snapshot, list(deltas))
                if not self._replay_is_cheaper(snapshot):
                    break
            if entry is None:
                break
            deltas.insert(0, self._version(entry))
            self._needs_old_values |= deltas[0].manifest.encoding in self._need_base
            number -= 1
            matching = self._matching(number)
            if matching.any() and (best is None or self._bytes(matching) > self._bytes(best.tensors)):
                best = Stretch(list(deltas), matching)
                if np.array_equal(matching, self._wanted):
                    return [best]
            if full and self._is_near(self._entry(number)):
                break
        if full is None:
            raise (NoRouteError if self._avoid else MissingError)(
                f"{self._target.entry.version} cannot be rebuilt from {self._history.uri}: entry {number} is damaged, "
                "or was removed by clean-up, and there is no later snapshot."
            )
        start = self._version(full[0])
        rest = Stretch([start, *full[1]], self._wanted if best is None else self._wanted & ~best.tensors)
        return [rest] if best is None else [best, rest]

    def _bytes(self, tensors: np.ndarray) -> int:
        return int(self._target.layout.schema.nbytes[tensors].sum())

    def _matching(self, number: int) -> np.ndarray:
        """The wanted tensors that hold entry `number`."""
        entry, nothing = self._entry(number), np.zeros_like(self._wanted)
        if self._live is None or entry is None:
            return nothing
        if self._is_live(entry):
            return self._wanted
        if self._needs_old_values:  # such a record cannot be decoded beside a tensor that has drifted
            return nothing
        if self._last and self._last.entry == entry:
            return self._wanted & (self._live == self._last.digests)
        if source_of(entry) in self._avoid:
            return nothing
        return self._wanted & (self._live == self._version(entry).digests)

    def _is_live(self, entry: Entry | None) -> bool:
        return entry is not None and entry.fingerprint == self._fingerprint

    def _is_near(self, entry: Entry | None) -> bool:
        """Whether the live weights are that version, or were and have drifted."""
        return self._is_live(entry) or (self._last is not None and self._last.entry == entry)

    def _replay_is_cheaper(self, snapshot: Entry) -> bool:
        """Whether the live weights are a version from which deltas reach the snapshot's in fewer bytes than it has."""
        cost, number = 0.0, snapshot.number
        least_cost = max(min(_REQUEST_BYTES, snapshot.wire_bytes / _FEW_HOPS), snapshot.wire_bytes / MOST_HOPS)
        while self._live is not None and (entry := self._entry(number)) and entry.parent is not None:
            cost += max(entry.wire_bytes, least_cost)
            number -= 1
            if cost > snapshot.wire_bytes or source_of(entry) in self._avoid:
                break
            if self._is_near(self._entry(number)):
                return True
        return False

    def _entry(self, number: int) -> Entry | None:
        if number == self._target.entry.number:
            return self._target.entry
        log, last = self._history.log, self._last.entry if self._last else None
        # Clean-up leaves the entries that a milestone is rebuilt from. The milestone's own digests vouch for them.
        lowest = 0 if self._to_milestone else log.floor
        if number < lowest:  # the last verified version may be the base of the oldest that is kept
            return last if last and last.number == number else None
        if Source("entry", number) in self._avoid:
            return None
        if not log.has_read(number):  # read several together, so that a long walk takes few round trips
            near = last.number if last and last.number <= number else 0
            log.read_ahead(range(number, max(number - IO_THREADS + 1, lowest, near) - 1, -1))
        try:
            with blaming(Source("entry", number)):
                return log.entry(number, below_floor=self._to_milestone)
        except (MissingError, IntegrityError):
            if self._to_milestone:  # clean-up has removed all that it does not need
                return None
            raise

    def _likely_walk(self, top: int) -> Iterator[Entry]:
        """The entries from `top` down, as far as they have been read and the live weights or a full one may lie."""
        for number in range(top, top - IO_THREADS, -1):
            entry = self._entry(number) if number == top or self._history.log.has_read(number) else None
            if entry is None or (number < top and self._is_near(entry)):
                return
            yield entry
            if entry.parent is None:
                return

    def _snapshot(self, number: int) -> Entry | None:
        if number not in self._probed:
            numbers = {number, *(entry.number for entry in self._likely_walk(number))} - self._probed
            self._snapshots |= self._history.log.probe(keys.SNAPSHOTS, [each for each in numbers if each >= 0])
            self._probed |= numbers
        if (entry := self._snapshots.get(number)) is None or Source("snapshot", number) in self._avoid:
            return None
        logged = self._entry(number)
        with blaming(Source("snapshot", number)):
            if isinstance(entry, IntegrityError):
                raise entry
            if entry.parent is not None or (logged and entry.fingerprint != logged.fingerprint):
                raise IntegrityError(f"Snapshot {number} of {self._history.uri} is no full copy of that entry.")
        return None if source_of(entry) in self._avoid else entry

    def _version(self, entry: Entry) -> Version:
        if source_of(entry) not in self._versions:
            if len(likely := self._likely_manifests(entry)) > 1:
                self._history.workers.map_io(self._read_if_sound, likely, IO_THREADS)
            if source_of(entry) not in self._versions:
                self._read(entry)
        return self._versions[source_of(entry)]

    def _likely_manifests(self, first: Entry) -> list[Entry]:
        """`first`, and the others that the walk will need if it goes on to the next snapshot."""
        likely = [first]
        for entry in self._likely_walk(first.number) if first.parent is not None else ():
            likely += [entry] if entry != first else []
            if isinstance(snapshot := self._snapshots.get(entry.number), Entry):
                likely.append(snapshot)
                break
        unread = [each for each in likely if source_of(each) not in self._versions]
        return [each for each in unread if source_of(each) not in self._avoid]

    def _read_if_sound(self, entry: Entry) -> None:
        with suppress(MissingError, IntegrityError, FormatError):  # it matters only if the walk gets there
            self._read(entry)

    def _read(self, entry: Entry) -> None:
        with blaming(source_of(entry)):
            version = self._history.version(entry)
            schema, expected = version.layout.schema, self._target.layout.schema
            if schema is not expected and (found := schema.differences(expected)):
                raise IntegrityError(f"{entry.version} in {self._history.uri} is of another model: {found[0]}.")
        self._versions[source_of(entry)] = version
        self.manifest_sizes.append(entry.manifest.size)
