"""What sources tell the control plane about their memory: offering a version there, and finding who offers one."""

import logging
import random
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import xxhash

from refit.pipeline.errors import ConfigError, DeadlineError, FormatError, IntegrityError, MissingError, RefitError
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.history.format import Entry
from refit.pipeline.stage import Context
from refit.protos.control_pb2 import Advert, Source
from refit.stages.backends.control.client import Catalog, Control
from refit.stages.backends.control.connection import Refresher
from refit.stages.backends.nixl.transport import Endpoint, Exposure, SharedExposure

log = logging.getLogger(__name__)

FORMAT = 1
TRAINER, PEER = "trainer", "peer"
COMING = "coming"  # the slot in which a trainer names the version that it is about to serve
BASE, PATCH = 0, 1  # a trainer's regions

T = TypeVar("T")

_EMPTY = "has no tensors"
_WATCH_S = 0.5  # between checks that the serving process lives


class Table(msgspec.Struct, frozen=True, kw_only=True):
    """All that stays the same from step to step.

    Names, dtypes, shapes and boxes are given by a digest, and tensors' digests by the version's fingerprint: every
    reader has both from the manifest, and a copy from each rank would grow with tensors times ranks.
    """

    format: int = FORMAT
    kind: str
    layout: str  # a digest of the tensors, and of the boxes that this rank holds
    endpoint: Endpoint
    places: bytes = b""  # a peer's boxes, as int64 rows of (region, offset, row step, column step)


class Note(msgspec.Struct, frozen=True, kw_only=True):
    """What changes with each version."""

    format: int = FORMAT
    fingerprint: str
    patch: bool = False  # whether the PATCH region holds this version's records, one after another


class _Format(msgspec.Struct):
    format: int


def structure_of(packed_table: bytes) -> str:
    """Equal for as long as a plan stays right: it changes when an address moves or an agent starts anew."""
    return xxhash.xxh3_128_hexdigest(packed_table)


def unpack(data: bytes, kind: type[T]) -> T:
    try:
        if (found := msgspec.msgpack.decode(data, type=_Format).format) > FORMAT:
            raise FormatError(f"it is in format {found}, and this release reads up to {FORMAT}; upgrade rl-refit")
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise IntegrityError(f"it is damaged: {error}") from None


class Offer:
    """One rank as a source of weights: a trainer's base, or a generator's live weights in the engine's own layout.

    Leases only spare readers a wasted read: digests decide. So no failure here fails a publish or an install.
    """

    def __init__(self, context: Context, kind: str, drain_s: float, heartbeat_s: float | None = None) -> None:
        control, self._kind, self._group = control_of(context), kind, context.group
        self._drain_s = min(drain_s, context.timeout_s / 2)  # the other ranks wait for this one
        name = f"{context.name}/{kind}/{context.group.rank}"
        self._worker = control.worker(context.run, name, kind, heartbeat_s)
        self.loopback = control.address.is_loopback  # then so are all who read from it
        self._lock = threading.RLock()
        self._exposure: Exposure | None = None
        self._places = b""
        self._advert: Advert | None = None  # while it is offered
        weak: weakref.WeakMethod = weakref.WeakMethod(self._revive)  # so that a dropped publisher frees its memory
        self._reviver = Refresher(control, lambda: (revive := weak()) and revive(), _WATCH_S, None)
        weakref.finalize(self, self._reviver.close, wait=False)

    def expose(self, exposure: Exposure | None, places: bytes = b"") -> None:
        """Take over `exposure`, in place of the last."""
        with self._lock:
            self.withdraw()
            if self._exposure:
                self._exposure.close()
            self._exposure, self._places = exposure, places

    def promise(self, number: int) -> None:
        """Have readers wait for entry `number`, which the log will show a moment before it can be read."""
        with self._logging_failure():
            self._worker.advertise(Advert(slot=COMING, kind=self._kind, number=number, rank=self._group.rank))

    def advertise(self, entry: Entry, layout: str, tensors: int, patch: bool = False) -> None:
        advert = Advert(
            kind=self._kind,
            number=entry.number,
            version=entry.version,
            replica=layout,
            rank=self._group.rank,
            tensor_count=tensors,
            note=msgspec.msgpack.encode(Note(fingerprint=entry.fingerprint, patch=patch)),
        )
        with self._lock:
            self._advert = advert
            self._send()

    def withdraw(self) -> None:
        """Refuse new readers, and give those that hold a lease a while to finish."""
        with self._lock, self._logging_failure():
            advert, self._advert = self._advert, None
            if advert and (slow := self._worker.withdraw(timeout_s=self._drain_s)):
                log.warning(
                    "%s stops serving %s after waiting %g s for %s, whose read will be refused.",
                    *(self._worker.name, advert.version, self._drain_s, ", ".join(slow)),
                )

    def close(self) -> None:
        self._reviver.close(wait=False)
        self.expose(None)
        self._worker.close()

    def _send(self) -> None:
        if self._advert is None or self._exposure is None:
            return
        layout, endpoint = self._advert.replica, self._exposure.endpoint
        table = msgspec.msgpack.encode(Table(kind=self._kind, layout=layout, endpoint=endpoint, places=self._places))
        self._advert.table, self._advert.structure = table, structure_of(table)
        with self._logging_failure():
            self._worker.advertise(self._advert)

    def _revive(self) -> None:
        with self._lock, self._logging_failure():
            if isinstance(self._exposure, SharedExposure) and self._exposure.revive():
                log.warning("The process that served %s over NIXL was lost, and is replaced.", self._worker.name)
                self._send()

    @contextmanager
    def _logging_failure(self) -> Iterator[None]:
        try:
            yield
        except RefitError as error:
            log.warning("%s may not be readable over NIXL for now: %s", self._worker.name, error)


@dataclass(frozen=True, eq=False)
class Found:
    source: Source
    table: Table
    note: Note

    @property
    def structure(self) -> str:
        return self.source.advert.structure


class Discovery:
    """Each sweep is one call that carries no tables. A table is fetched once, for as long as its structure lasts."""

    def __init__(self, control: Control, run: str) -> None:
        self._control, self._run = control, run
        self._tables: dict[str, Table | RefitError] = {}  # by structure
        self._structures: dict[str, set[str]] = {}  # by kind, of the ready sources in the last sweep

    @property
    def tables(self) -> dict[str, Table]:
        """By structure, those in use whose sources are still there."""
        return {structure: table for structure, table in self._tables.items() if isinstance(table, Table)}

    def trainers(
        self, entry: Entry, layout: str, ranks: Collection[int], wait_s: float, broken: Collection[str] = ()
    ) -> dict[int, Found]:
        """A source for each of `ranks`. Waits only for those that have promised `entry`, or are `broken`."""
        deadline, pause_s = time.monotonic() + wait_s, 0.002
        while True:
            sources = [source for source in self._sweep(TRAINER) if source.advert.rank in ranks]
            current = [source for source in sources if not source.advert.slot and source.advert.number == entry.number]
            self._fetch_tables(TRAINER, [source for source in current if source.advert.tensor_count])
            opened: dict[int, Found | str] = {}
            for source in current:  # sorted by name, so every reader picks alike
                if not isinstance(opened.get(source.advert.rank), Found):
                    opened[source.advert.rank] = self._open(source, TRAINER, entry, layout, broken)
            found = {rank: each for rank, each in opened.items() if isinstance(each, Found)}
            if not (lacking := set(ranks) - found.keys()):
                return found
            promised = {s.advert.rank for s in sources if s.advert.slot == COMING and s.advert.number == entry.number}
            healing = {source.advert.rank for source in current if source.advert.structure in broken}
            census = f"{entry.version}: {_census(len(ranks), opened, sources)}"
            if not lacking <= promised | healing:
                raise MissingError(f"The trainer of run {self._run!r} does not serve {census}")
            if time.monotonic() > deadline:
                raise DeadlineError(f"After {wait_s:g} s the trainer still does not serve {census}")
            time.sleep(pause_s := min(pause_s * 1.5, 0.1))

    def peer(self, entry: Entry, layout: str, broken: Collection[str] = ()) -> Found:
        """Of the generator ranks that hold `entry` in this layout, one of the least busy."""
        current = [source for source in self._sweep(PEER) if source.advert.number == entry.number]
        alike = [s for s in current if s.advert.replica == layout and s.advert.structure not in broken]
        reasons = []
        for source in sorted(alike, key=lambda source: (source.readers, random.SystemRandom().random())):
            self._fetch_tables(PEER, [source])
            if isinstance(opened := self._open(source, PEER, entry, layout), Found):
                return opened
            reasons.append(f"{source.key.worker} {opened}")
        if others := sum(source.advert.replica != layout for source in current):
            reasons.append(f"{others} rank(s) hold it in another layout")
        if failed := len(current) - len(alike) - others:
            reasons.append(f"{failed} failed an earlier read")
        raise MissingError(f"No peer serves {entry.version} for this rank{': ' if reasons else ''}{listed(reasons)}.")

    def _sweep(self, kind: str) -> list[Source]:
        sources = self._control.sources(self._run, kind)
        # A source that has withdrawn will be back with the same structure, unless another has taken its name.
        self._structures[kind] = {source.advert.structure for source in sources}
        alive = set().union(*self._structures.values())
        self._tables = {structure: table for structure, table in self._tables.items() if structure in alive}
        return [source for source in sources if source.ready]

    def _fetch_tables(self, kind: str, sources: Sequence[Source]) -> None:
        if not (workers := [source.key.worker for source in sources if source.advert.structure not in self._tables]):
            return
        for source in self._control.sources(self._run, kind, tables=True, workers=workers):
            structure, packed = source.advert.structure, source.advert.table
            if source.advert.slot or structure in self._tables:
                continue
            try:
                table = unpack(packed, Table)
                if structure_of(packed) != structure:
                    raise IntegrityError("it does not match its digest")
                self._tables[structure] = table
            except (FormatError, IntegrityError) as error:
                log.warning(
                    "The table of %s cannot be read, so no plan is made or reused: %s.", source.key.worker, error
                )
                self._tables[structure] = error

    def _open(self, source: Source, kind: str, entry: Entry, layout: str, broken: Collection[str] = ()) -> Found | str:
        """The source, or why it will not do."""
        if not source.advert.tensor_count:
            return _EMPTY
        if source.advert.structure in broken:
            return "failed a read"
        table = self._tables.get(source.advert.structure)
        if not isinstance(table, Table):
            return f"has a table that cannot be read ({table or 'it has just changed'})"
        try:
            note = unpack(source.advert.note, Note)
        except (FormatError, IntegrityError) as error:
            return f"has a note that cannot be read ({error})"
        if table.kind != kind:
            return f"is a {table.kind}, not a {kind}"
        if table.layout != layout:
            return "has another layout"
        if note.fingerprint != entry.fingerprint:
            return "has other weights"
        return Found(source, table, note)


def _census(needed: int, opened: Mapping[int, Found | str], sources: Sequence[Source]) -> str:
    refused = {rank: each for rank, each in opened.items() if isinstance(each, str)}
    others = {s.advert.rank: f"serves {s.advert.version}" for s in sources if not s.advert.slot}
    why = refused | {rank: reason for rank, reason in others.items() if rank not in opened}
    reasons = listed((f"rank {rank} {reason}" for rank, reason in sorted(why.items())), 3)
    empty = list(refused.values()).count(_EMPTY)
    return (
        f"of {needed} rank(s) needed, {len(opened) - len(refused)} ready, {empty} empty, {len(refused) - empty} "
        f"unreadable, {needed - len(opened)} absent{f' ({reasons})' if reasons else ''}. "
        "A trainer serves only its newest version, while it runs; give both sides a uri to keep versions too."
    )


def control_of(context: Context) -> Control:
    if context.control is None:
        raise ConfigError(
            "graph=nixl finds its sources through the control plane. Run `refit serve`, and give both sides "
            "control.address=HOST:PORT."
        )
    return context.control


def has_store(context: Context) -> bool:
    """With no `uri`, the control plane's catalog stands in for the store, and it must not be sent weights."""
    return not isinstance(context.store, Catalog)
