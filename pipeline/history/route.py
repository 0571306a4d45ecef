"""Which stored versions take some weights to a target, at the least cost. Each tensor is known by its digest."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from refit.pipeline.errors import IntegrityError, MissingError, NoRouteError
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import Version
from refit.pipeline.memory.digest import fingerprint

HOPS_IN_A_WHOLE = 64  # however small, a delta costs requests: so many count as much as a whole version


@dataclass(frozen=True, eq=False)
class Stretch:
    """Versions to apply in order, to some tensors. If the first is a delta, those tensors hold its base."""

    versions: Sequence[Version]
    tensors: np.ndarray  # a flag for each


def source_of(entry: Entry) -> str:
    return f"{'whole' if entry.parent is None else 'delta'} {entry.number} {entry.manifest.key}"


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Mark lasting damage with what was being read, so that another route can avoid it."""
    try:
        yield
    except (MissingError, IntegrityError) as error:
        error.source = error.source or source
        raise


class Router:
    """`live` are the digests of the weights at hand, if any; `held` is what they were last proven to be."""

    def __init__(
        self,
        history: History,
        target: Version,
        live: np.ndarray | None,
        wanted: np.ndarray,
        held: Version | None = None,
        avoid: Collection[str] = (),
        needs_base: Callable[[Version], bool] = lambda version: False,
    ) -> None:
        self._history, self._target, self._live, self._held = history, target, live, held
        self._avoid, self._needs_base = avoid, needs_base
        self._wanted = wanted
        self._snapshots: Collection[int] | None = None
        self._versions = {target.entry.number: target}  # manifests read so far
        self._based = False  # whether any delta so far is decoded from the old values
        self.wire_bytes = 0

    def stretches(self) -> list[Stretch]:
        """Walk back from the target until every wanted tensor is recognised, or a whole version is the better start."""
        if not self._wanted.any():
            return []
        number, deltas = self._target.entry.number, list[Version]()
        best: Stretch | None = None  # the most that deltas alone can do
        whole: tuple[Entry, list[Version]] | None = None  # the latest, and the deltas after it
        while True:
            entry = self._entry(number)
            entry = None if entry is None or source_of(entry) in self._avoid else entry
            if entry and entry.parent is None:
                whole = whole or (entry, list(deltas))
                break
            if not (entry and self._is_live(self._entry(number - 1))) and (snapshot := self._snapshot(number)):
                whole = whole or (snapshot, list(deltas))
                if not self._replay_is_cheaper(snapshot):
                    break
            if entry is None:
                break
            deltas.insert(0, self._version(entry))
            self._based |= self._needs_base(deltas[0])
            number -= 1
            matching = self._matching(number)
            if matching.any() and (best is None or self._bytes(matching) > self._bytes(best.tensors)):
                best = Stretch(list(deltas), matching)
                if np.array_equal(matching, self._wanted):
                    return [best]
            if whole and self._is_near(self._entry(number)):
                break
        if whole is None:
            raise (NoRouteError if self._avoid else MissingError)(
                f"{self._target.entry.version} cannot be rebuilt from {self._history.uri}: entry {number} is damaged, "
                "or was removed by clean-up, and there is no later snapshot."
            )
        start = self._version(whole[0]) if whole[0] == self._entry(whole[0].number) else self._read(whole[0])
        rest = Stretch([start, *whole[1]], self._wanted if best is None else self._wanted & ~best.tensors)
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
        if self._based:  # such a record cannot be decoded beside a tensor that has drifted
            return nothing
        if self._held and self._held.entry == entry:
            return self._wanted & (self._live == self._held.digests)
        if source_of(entry) in self._avoid:
            return nothing
        return self._wanted & (self._live == self._version(entry).digests)

    def _is_live(self, entry: Entry | None) -> bool:
        if entry is None or self._live is None:
            return False
        return entry.fingerprint == fingerprint(self._target.layout.schema, self._live)

    def _is_near(self, entry: Entry | None) -> bool:
        """Whether the live weights are that version, or were and have drifted."""
        return self._is_live(entry) or (self._held is not None and self._held.entry == entry)

    def _replay_is_cheaper(self, snapshot: Entry) -> bool:
        """Whether the live weights are a version from which deltas reach the snapshot's in fewer bytes than it has."""
        cost, number = 0.0, snapshot.number
        while self._live is not None and (entry := self._entry(number)) and entry.parent is not None:
            cost += max(entry.wire_bytes, snapshot.wire_bytes / HOPS_IN_A_WHOLE)
            number -= 1
            if cost > snapshot.wire_bytes or source_of(entry) in self._avoid:
                break
            if self._is_near(self._entry(number)):
                return True
        return False

    def _entry(self, number: int) -> Entry | None:
        if number == self._target.entry.number:
            return self._target.entry
        if number < self._history.log.floor:  # the version held may be the base of the oldest that is kept
            return self._held.entry if self._held and self._held.entry.number == number else None
        if number < 0 or f"entry {number}" in self._avoid:
            return None
        with blaming(f"entry {number}"):
            return self._history.entry(number)

    def _snapshot(self, number: int) -> Entry | None:
        if self._snapshots is None:
            self._snapshots = set(self._history.snapshots())
        if number not in self._snapshots or f"snapshot {number}" in self._avoid:
            return None
        logged = self._entry(number)
        with blaming(f"snapshot {number}"):
            entry = self._history.snapshot(number)
            if entry.parent is not None or (logged and entry.fingerprint != logged.fingerprint):
                raise IntegrityError(f"Snapshot {number} of {self._history.uri} is no whole copy of that entry.")
        return None if source_of(entry) in self._avoid else entry

    def _version(self, entry: Entry) -> Version:
        if entry.number not in self._versions:
            self._versions[entry.number] = self._read(entry)
        return self._versions[entry.number]

    def _read(self, entry: Entry) -> Version:
        with blaming(source_of(entry)):
            version = self._history.version(entry)
            schema, expected = version.layout.schema, self._target.layout.schema
            if schema is not expected and (found := schema.differences(expected)):
                raise IntegrityError(f"{entry.version} in {self._history.uri} is of another model: {found[0]}.")
        self.wire_bytes += entry.manifest.size
        return version
