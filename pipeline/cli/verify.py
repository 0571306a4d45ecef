"""`refit verify`, and the replay of stored versions into scratch memory."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from omegaconf import DictConfig

from refit.pipeline import patching
from refit.pipeline.cli.terminal import count, progress_bars, say
from refit.pipeline.config.build import open_reader
from refit.pipeline.errors import IntegrityError, MissingError, WeightsError, log
from refit.pipeline.graph.runner import Session
from refit.pipeline.history import keys
from refit.pipeline.history.format import Entry, Version
from refit.pipeline.history.history import History
from refit.pipeline.history.retention import milestones_below_floor
from refit.pipeline.reading.changes import Scratch
from refit.pipeline.runtime.report import Metrics
from refit.pipeline.stage import Leg, Request, Route
from refit.pipeline.subscribing.transaction import LiveWeights
from refit.stages.backends.weights.headers import HeaderEntry, stored_header


class _Step(NamedTuple):
    number: int
    read: Callable[[int], Entry]
    suffix: str = ""
    by_snapshot: bool = False  # its base is not rebuilt, so the snapshot that follows stands for it


def verify(config: DictConfig) -> None:
    """Rebuild every stored version, and verify it against the trainer's digests.

        refit verify uri=s3://bucket/run1
        refit verify uri=s3://bucket/run1 version=v7     that one, and those that it is rebuilt from
        refit verify uri=s3://bucket/run1 seed=base      a history that starts from a seed needs it

    Every stored record is read, snapshots too, and each fault is named. It holds one copy of the model: in memory up
    to `memory_bytes`, and in `spill_dir` beyond.
    """
    faults, unverified, verified = list[str](), 0, list[_Step]()
    with open_reader(config) as reader, progress_bars() as progress:
        history = reader.history
        last, replay = reader.find(config.version), Replay(reader.session, history)
        if last.foreign:
            return _check_foreign(history, last, only=config.version is not None)
        steps = list(_steps(history, last, only=config.version is not None))
        for done, step in enumerate(steps):
            progress("verify", done * last.total_bytes, len(steps) * last.total_bytes)
            name = f"entry {step.number}"
            try:
                name = (entry := step.read(step.number)).version
                if replay.step(entry, newest=step.number == last.number) or step.by_snapshot:
                    verdict = "ok"
                    verified.append(step)
                else:
                    verdict, unverified = "not verified, as its base could not be rebuilt", unverified + 1
            except (MissingError, IntegrityError, WeightsError) as error:
                below_floor = history.log.refresh_floor() > step.number
                if below_floor and not any(step.number in chain for chain in milestones_below_floor(history).values()):
                    continue  # clean-up removed it meanwhile
                verdict = f"FAILED: {error}"
                faults.append(str(error))
            say(f"{name}{step.suffix}: {verdict}")
    if faults or unverified:
        raise IntegrityError(
            f"verify: {len(faults):,} failed, {unverified:,} could not be rebuilt, {len(verified):,} verified."
            + "".join(f" The first fault: {fault}" for fault in faults[:1])
        )
    snapshots = sum(bool(step.suffix) for step in verified)
    print(f"Verified {count(len(verified) - snapshots, 'version')} and {count(snapshots, 'snapshot')}, bit for bit.")


def _check_foreign(history: History, last: Entry, only: bool) -> None:
    """Another tool's history has no digests to verify; rebuilding a version checks the checksums that it does have."""
    entries = [last] if only else list(history.entries(last))[::-1]
    for entry in entries:
        history.version(entry)
        say(f"{entry.version}: ok")
    print(f"Rebuilt {count(len(entries), 'version')} of another tool. Only tensors that it gave checksums are checked.")


def _steps(history: History, last: Entry, only: bool) -> Iterator[_Step]:
    """Entries and snapshots, in an order in which each can be applied to the one before."""
    snapshots, read = set(history.snapshots()), partial(history.log.entry, below_floor=True)
    numbers = [number for chain in milestones_below_floor(history).values() for number in chain]
    known = {entry.number: entry for entry in history.entries(last)}
    known |= {n: entry for n, entry in history.log.probe(keys.LOG, numbers).items() if isinstance(entry, Entry)}
    seeded = 0 in known or (1 in known and known[1].parent is not None)
    numbers += range(history.log.floor or (0 if seeded else 1), last.number + 1)
    numbers = [number for number in numbers if number <= last.number]
    if only and (starts := [n for n in numbers if n in snapshots or (n in known and known[n].parent is None)]):
        numbers = numbers[numbers.index(starts[-1]) :]
    for before, number in pairwise([-2, *numbers]):
        yield _Step(number, read, by_snapshot=before != number - 1 and number in snapshots)
        if number in snapshots:
            yield _Step(number, history.snapshot, " (snapshot)")


class Replay:
    """Applies versions to scratch memory. Unlike a subscriber, it does not go round damage."""

    def __init__(self, session: Session, history: History) -> None:
        self._session, self._context, self._history = session, session.context, history
        self._scratch = Scratch(self._context.spool())
        self._live = LiveWeights(self._scratch, session, history)
        self._builder = patching.PatchBuilder(session, history)
        self._held: Version | None = None  # what the scratch memory is verified to be
        self._sound_files: set[object] = set()

    def step(self, entry: Entry, newest: bool) -> bool:
        """Apply `entry`, or raise. False for a delta with no base, whose records could only be checked on their own."""
        held, self._held = self._held, None  # if this one fails, the deltas after it have no base
        version, memory = self._live.fit(partial(self._history.version, entry))
        based = entry.parent is None or (held is not None and held.entry.number == entry.number - 1)
        decoder = self._context.decoders.get(version.manifest.encoding)
        if based or not (decoder and decoder.needs_base):
            self._apply(self._builder.request(memory, version, held, Metrics()))
        if based:
            digests = memory.share(memory.memory.measure(self._context.workers))
            patching.verify(memory, version, [digests], self._history.uri)
        self._check_companions(version, based, newest)
        self._held = version if based else None
        return based

    def _apply(self, request: Request) -> None:
        """Apply the target's own records, and no others."""
        transfer, install = self._session.stages["transfer"], self._session.stages["install"]
        route = Route([Leg([transfer.feed(request, request.target)], request.wanted)])
        with closing(patching.resolve(route, install, request)) as patch:
            install.write_patch(patch, request)

    def _check_companions(self, version: Version, rebuilt: bool, newest: bool) -> None:
        """What no record covers: config and tokenizer, and the indexes and headers that other tools read."""
        store = self._context.store
        if not self._sound_files.issuperset(version.manifest.files.values()):
            self._history.files(version)
            self._sound_files = set(version.manifest.files.values())
        for key, source in version.manifest.copies.items():
            expected = self._history.read(source)
            try:
                if store.get(key, len(expected)) != expected:
                    raise IntegrityError(f"{store.uri}/{key} is damaged: it differs from what was published.")
            except MissingError:
                if not newest:
                    raise
                log.warning("%s is not there yet, and other tools need it. The next publish writes it.", key)
        for key in (key for part in version.manifest.parts for key in part.objects if key.endswith(".safetensors")):
            try:
                self._check_header(version, key, rebuilt)
            except (ValueError, LookupError) as error:
                raise IntegrityError(f"{store.uri}/{key} has a damaged header: {error}.") from None

    def _check_header(self, version: Version, key: str, rebuilt: bool) -> None:
        store, schema = self._context.store, version.layout.schema
        size, end = store.size(key), 0
        entries, sums, start = stored_header(store, key, size)
        for name, found in sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)):
            stop, tensor = found.end, schema.index[name]
            full = version.entry.parent is None
            kind = (schema.dtypes[tensor], schema.shapes[tensor]) if full else ("U8", (stop - end,))
            if found != HeaderEntry(*kind, end, stop):
                raise ValueError(f"its entry for {name!r} is wrong")
            summed = rebuilt and version.manifest.checksum == "adler32"
            if summed and sums[name] != f"{zlib.adler32(self._scratch.bytes[name].data):08x}":
                raise ValueError(f"its checksum of {name!r} is wrong")
            end = stop
        if start + end != size:
            raise ValueError(f"it accounts for {start + end:,} of {size:,} bytes")
