"""Which stored versions take some weights to a target, at the least cost. Each tensor is known by its digest."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from refit.pipeline.errors import FormatError, IntegrityError, MissingError, NoRouteError
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry, Version, fingerprint
from refit.pipeline.history.history import History
from refit.pipeline.runtime.threads import IO_THREADS

_FEW_HOPS = 64  # this many tiny deltas are always worth replaying, in place of a full version
MOST_HOPS = 1024  # and more than this many never are
_REQUEST_BYTES = 256 << 10  # between the two, a delta's requests count as so many bytes

# Versions to apply in order, to the flagged tensors. If the first is a delta, those tensors hold its base.
Stretch = tuple[Sequence[Version], np.ndarray]


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Mark lasting damage with the key of the entry or manifest that was being read, so that a route can avoid it."""
    try:
        yield
    except (MissingError, IntegrityError) as error:
        error.source = error.source or key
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


@dataclass(eq=False)
class Router:
    """One search of a history for a way to `target`."""

    history: History
    target: Version
    live: np.ndarray | None  # the digests of the weights at hand, if any
    wanted: np.ndarray  # flags the tensors to bring to the target
    last: Version | None = None  # what the weights were last verified to be
    avoid: Collection[object] = ()  # the keys that `blaming` gave
    need_base: Collection[str] = ()  # the encodings that are decoded from the old values

    def __post_init__(self) -> None:
        self._to_milestone = self.target.entry.number < self.history.log.floor
        self._fingerprint = None if self.live is None else fingerprint(self.target.layout.schema, self.live)
        self._snapshots: dict[int, Entry | IntegrityError | None] = {}  # of each number that was looked for
        self._needs_old_values = False  # whether any delta so far is decoded from the old values
        self.versions = {self.target.entry.manifest: self.target}  # those read so far

    def stretches(self) -> list[Stretch]:
        """Walk back from the target until every wanted tensor is recognised, or a full version is the better start."""
        if not self.wanted.any():
            return []
        number, deltas = self.target.entry.number, list[Version]()
        best: list[Stretch] = []  # the most that deltas alone can do, if anything
        left = self.wanted  # the tensors that it leaves out
        full: tuple[Entry, list[Version]] | None = None  # the latest, and the deltas after it
        while True:
            entry = self._entry(number)
            entry = None if entry is None or entry.manifest.key in self.avoid else entry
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
            self._needs_old_values |= deltas[0].manifest.encoding in self.need_base
            number -= 1
            matching = self._matching(number)
            if np.array_equal(matching, self.wanted):
                return [(deltas, matching)]
            if matching.any() and self._bytes(self.wanted & ~matching) < self._bytes(left):
                best, left = [(list(deltas), matching)], self.wanted & ~matching
            if full and self._is_near(self._entry(number)):
                break
        if full is None:
            raise (NoRouteError if self.avoid else MissingError)(
                f"{self.target.entry.version} cannot be rebuilt from {self.history.uri}: entry {number} is damaged, "
                "or was removed by clean-up, and there is no later snapshot."
            )
        return [*best, ([self._version(full[0]), *full[1]], left)]

    def _bytes(self, tensors: np.ndarray) -> int:
        return int(self.target.layout.schema.nbytes[tensors].sum())

    def _matching(self, number: int) -> np.ndarray:
        """The wanted tensors that hold entry `number`."""
        entry, nothing = self._entry(number), np.zeros_like(self.wanted)
        if self.live is None or entry is None:
            return nothing
        if self._is_live(entry):
            return self.wanted
        if self._needs_old_values:  # such a record cannot be decoded beside a tensor that has drifted
            return nothing
        if self.last and self.last.entry == entry:
            return self.wanted & (self.live == self.last.digests)
        if entry.manifest.key in self.avoid:
            return nothing
        return self.wanted & (self.live == self._version(entry).digests)

    def _is_live(self, entry: Entry | None) -> bool:
        return entry is not None and entry.fingerprint == self._fingerprint

    def _is_near(self, entry: Entry | None) -> bool:
        """Whether the live weights are that version, or were and have drifted."""
        return self._is_live(entry) or (self.last is not None and self.last.entry == entry)

    def _replay_is_cheaper(self, snapshot: Entry) -> bool:
        """Whether the live weights are a version from which deltas reach the snapshot's in fewer bytes than it has."""
        cost, number = 0.0, snapshot.number
        least_cost = max(min(_REQUEST_BYTES, snapshot.wire_bytes / _FEW_HOPS), snapshot.wire_bytes / MOST_HOPS)
        while self.live is not None and (entry := self._entry(number)) and entry.parent is not None:
            cost += max(entry.wire_bytes, least_cost)
            number -= 1
            if cost > snapshot.wire_bytes or entry.manifest.key in self.avoid:
                break
            if self._is_near(self._entry(number)):
                return True
        return False

    def _entry(self, number: int) -> Entry | None:
        if number == self.target.entry.number:
            return self.target.entry
        log, last = self.history.log, self.last.entry if self.last else None
        # Clean-up leaves the entries that a milestone is rebuilt from. The milestone's own digests vouch for them.
        lowest = 0 if self._to_milestone else log.floor
        if number < lowest:  # the last verified version may be the base of the oldest that is kept
            return last if last and last.number == number else None
        if (key := keys.numbered(keys.LOG, number)) in self.avoid:
            return None
        read_if_sound = partial(log.sound_entry, below_floor=self._to_milestone)
        if number not in log.cache:  # read several together, so that a long walk takes few round trips
            near = last.number if last and last.number <= number else 0
            ahead = range(number, max(number - IO_THREADS + 1, lowest, near) - 1, -1)
            self.history.workers.map_io(read_if_sound, [each for each in ahead if each not in log.cache], IO_THREADS)
        if self._to_milestone:  # clean-up has removed all that it does not need
            return read_if_sound(number)
        with blaming(key):
            return log.entry(number)

    def _likely_walk(self, top: int) -> Iterator[Entry]:
        """The entries from `top` down, as far as they have been read and the live weights or a full one may lie."""
        for number in range(top, top - IO_THREADS, -1):
            entry = self._entry(number) if number == top or number in self.history.log.cache else None
            if entry is None or (number < top and self._is_near(entry)):
                return
            yield entry
            if entry.parent is None:
                return

    def _snapshot(self, number: int) -> Entry | None:
        if number not in self._snapshots:
            numbers = {number, *(entry.number for entry in self._likely_walk(number))} - self._snapshots.keys()
            found = self.history.log.probe(keys.SNAPSHOTS, [each for each in numbers if each >= 0])
            self._snapshots |= {each: found.get(each) for each in numbers}
        key = keys.numbered(keys.SNAPSHOTS, number)
        if (entry := self._snapshots[number]) is None or key in self.avoid:
            return None
        logged = self._entry(number)
        with blaming(key):
            if isinstance(entry, IntegrityError):
                raise entry
            if entry.parent is not None or (logged and entry.fingerprint != logged.fingerprint):
                raise IntegrityError(f"Snapshot {number} of {self.history.uri} is no full copy of that entry.")
        return None if entry.manifest.key in self.avoid else entry

    def _version(self, entry: Entry) -> Version:
        if entry.manifest not in self.versions and len(likely := self._likely_manifests(entry)) > 1:
            self.history.workers.map_io(self._read_if_sound, likely, IO_THREADS)
        return self.versions.get(entry.manifest) or self._read(entry)

    def _likely_manifests(self, first: Entry) -> list[Entry]:
        """`first`, and the others that the walk will need if it goes on to the next snapshot."""
        likely = [first]
        for entry in self._likely_walk(first.number) if first.parent is not None else ():
            likely += [entry] if entry != first else []
            if isinstance(snapshot := self._snapshots.get(entry.number), Entry):
                likely.append(snapshot)
                break
        return [each for each in likely if each.manifest not in self.versions and each.manifest.key not in self.avoid]

    def _read_if_sound(self, entry: Entry) -> None:
        with suppress(MissingError, IntegrityError, FormatError):  # it matters only if the walk gets there
            self._read(entry)

    def _read(self, entry: Entry) -> Version:
        with blaming(entry.manifest.key):
            version = self.history.version(entry)
            schema, expected = version.layout.schema, self.target.layout.schema
            if schema is not expected and (found := schema.differences(expected)):
                raise IntegrityError(f"{entry.version} in {self.history.uri} is of another model: {found[0]}.")
        return self.versions.setdefault(entry.manifest, version)
