"""The end of a history as a publisher needs to know it, and how a publisher that starts or has failed finds it."""

import contextlib
import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from refit.pipeline.errors import IntegrityError, MissingError
from refit.pipeline.history import keys
from refit.pipeline.history.entry import Entry, Ref
from refit.pipeline.history.history import History
from refit.pipeline.history.manifest import MAX_DOCUMENT_BYTES, Manifest
from refit.pipeline.store import Store

log = logging.getLogger("refit")


@dataclass(frozen=True)
class Tip:
    """The newest entry, and what a late joiner would replay to reach it. All ranks hold the same."""

    entry: Entry | None = None
    hops: int = 0  # the number of deltas since the last whole version or snapshot
    replay_bytes: int = 0  # the size of those deltas
    whole_bytes: int = 0  # the size of that whole version; 0 for a seed
    shared: Mapping[str, Ref] = field(default_factory=dict)  # the entry's layout and files, by hash
    unreadable: int = 0  # how many later entries cannot be read; if any, the next version must be whole
    skipped: int = 0  # how many of the next automatic names are taken by versions whose entries are lost
    broken: bool = False  # whether an object that a late joiner would replay is lost or damaged

    @property
    def start(self) -> int:
        """The number of the whole version or snapshot from which a late joiner replays."""
        return self.entry.number - self.hops if self.entry else 0

    @property
    def counter(self) -> int:
        """The highest N for which the name `vN` may be in use."""
        return (self.entry.counter if self.entry else 0) + self.unreadable + self.skipped

    def after(self, entry: Entry, shared: Mapping[str, Ref]) -> "Tip":
        if entry.parent is None:
            return Tip(entry, 0, 0, entry.wire_bytes, shared)
        return Tip(entry, self.hops + 1, self.replay_bytes + entry.wire_bytes, self.whole_bytes, shared)

    def snapshotted(self) -> "Tip":
        return replace(self, hops=0, replay_bytes=0, broken=False)


def read_tip(history: History, most_hops: int) -> tuple[Tip, Manifest | None]:
    """The tip, and its manifest if that can be read. Deltas are not counted beyond `most_hops`."""
    history.log.forget()
    try:
        newest = history.newest()
    except IntegrityError as error:
        log.warning("The next version is whole, because the newest entry cannot be read: %s", error)
        return _last_readable(history), None
    if newest is None:
        return Tip(), None
    manifest, shared = None, dict[str, Ref]()
    with contextlib.suppress(MissingError, IntegrityError):
        manifest = history.manifest(newest)
        shared = intact(history, {ref.hash: ref for ref in (manifest.layout, *manifest.files.values())})
    snapshots, hops, replay_bytes, whole_bytes = history.snapshots(), 0, 0, 0
    for entry in history.entries(newest):
        if entry.parent is None or entry.number in snapshots or hops > most_hops:
            whole_bytes = entry.wire_bytes if entry.parent is None and entry.number else 0
            break
        hops, replay_bytes = hops + 1, replay_bytes + entry.wire_bytes
    return Tip(newest, hops, replay_bytes, whole_bytes, shared), manifest


def past_taken_names(tip: Tip, store: Store) -> Tip:
    """In a format that keeps a version under its name, the folder outlives a lost entry and would block its name."""
    with contextlib.suppress(MissingError, IntegrityError):
        while b'"refit":' in store.get(f"v{tip.counter + 1}/{keys.INDEX}", MAX_DOCUMENT_BYTES):  # no other tool's
            log.warning("The name v%d is skipped: it has a folder, but no entry in the log.", tip.counter + 1)
            tip = replace(tip, skipped=tip.skipped + 1)
    return tip


def intact(history: History, shared: Mapping[str, Ref]) -> dict[str, Ref]:
    """Those of `shared` that the catalog still has as they were written."""
    sound = history.workers.map_io(history.sound, list(shared.values()))
    return {ref.hash: ref for ref in itertools.compress(shared.values(), sound)}


def _last_readable(history: History) -> Tip:
    numbers = history.log.numbers(keys.LOG)
    top = max([history.log.refresh_floor() - 1, *numbers[-1:]])
    for number in reversed(numbers):
        with contextlib.suppress(MissingError, IntegrityError):
            return Tip(history.log.entry(number), unreadable=top - number)
    return Tip(unreadable=max(top, 1))
