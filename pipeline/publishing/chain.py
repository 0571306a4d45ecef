"""The history as a publisher sees it: the newest entry, and the weights of that version in memory."""

import contextlib
import itertools
import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
import torch

from refit.pipeline.errors import (
    ConfigError,
    ConflictError,
    FormatError,
    IntegrityError,
    MissingError,
    RefitError,
    WeightsError,
    log,
    one_of,
    whole_number,
)
from refit.pipeline.geometry.tensors import Captured, Shard, listed, matrix
from refit.pipeline.graph.graph import Node
from refit.pipeline.graph.runner import Session
from refit.pipeline.history import keys
from refit.pipeline.history.format import (
    DIGESTS,
    MAX_DOCUMENT_BYTES,
    SEED,
    Draft,
    Entry,
    Manifest,
    Part,
    Receipt,
    Ref,
    TrainerRun,
    Version,
)
from refit.pipeline.history.history import History
from refit.pipeline.history.log import REMOVED_NAMES, Pin
from refit.pipeline.memory.chunk import Delta, Sums
from refit.pipeline.memory.memory import RankMemory
from refit.pipeline.patching import PatchBuilder, SeedRest, add_up, seed_feed
from refit.pipeline.publishing.base import Base, ChunkPlan
from refit.pipeline.runtime.report import Metrics
from refit.pipeline.store import Store

_TRIVIAL_BYTES, _TRIVIAL_HOPS = 1 << 20, 16  # no replay this small and this short is worth a snapshot
_INLINE_EVERY = 64  # ModelExpress, whose format has its full versions inline, replays no longer chain

_RECHECK_EVERY = 64  # versions between checks of the layout and files that they share; lost ones are stored anew


@dataclass(frozen=True)
class Tip:
    """The newest entry, and what a late joiner would replay to reach it. All ranks hold the same."""

    entry: Entry | None = None
    hops: int = 0  # the number of deltas since the last full version or snapshot
    replay_bytes: int = 0  # the size of those deltas
    full_bytes: int = 0  # the size of that full version or snapshot; 0 for a seed
    shared: Mapping[str, Ref] = field(default_factory=dict)  # the entry's layout and files, by hash
    unreadable: int = 0  # how many later entries cannot be read; if any, the next version must be full
    skipped: int = 0  # how many of the next automatic names are taken by versions whose entries are lost
    broken: bool = False  # whether an object that a late joiner would replay is lost or damaged

    @property
    def start(self) -> int:
        """The number of the full version or snapshot from which a late joiner replays."""
        return self.entry.number - self.hops if self.entry else 0

    @property
    def counter(self) -> int:
        """The highest N for which the name `vN` may be in use."""
        return (self.entry.counter if self.entry else 0) + self.unreadable + self.skipped

    def after(self, entry: Entry, shared: Mapping[str, Ref]) -> "Tip":
        if entry.parent is None:
            return Tip(entry, 0, 0, entry.wire_bytes, shared)
        return Tip(entry, self.hops + 1, self.replay_bytes + entry.wire_bytes, self.full_bytes, shared)

    def snapshotted(self) -> "Tip":
        return replace(self, hops=0, replay_bytes=0, broken=False)


@dataclass(frozen=True)
class Snapshots:
    """When to store a full copy: once the deltas since the last are as large, so it at most doubles what is written."""

    mode: str = "beside"  # "beside" the deltas, in the background; "inline", as versions of the chain; or "never"
    every: int | None = None  # also bounds the chain by its length
    repair: bool = True  # whether to look for lost objects, and make a full copy at once if there are any

    def __post_init__(self) -> None:
        one_of("snapshot.mode", self.mode, ("beside", "inline", "never"))
        if self.every is not None:
            whole_number("snapshot.every", self.every)
        if not isinstance(self.repair, bool):
            raise ConfigError(f"snapshot.repair is {self.repair!r}; it must be true or false.")

    @cached_property
    def most_hops(self) -> float:
        return self.every or (math.inf if self.mode == "beside" else _INLINE_EVERY)

    def due(self, tip: Tip) -> bool:
        """In the mode "inline", whether the version after `tip` is to be full; in "beside", whether to copy `tip`."""
        if self.mode == "inline":
            return tip.broken or tip.hops + 1 >= self.most_hops
        if tip.entry is None or not tip.hops:
            return False
        full_bytes = tip.full_bytes or tip.entry.total_bytes
        trivial = tip.replay_bytes <= _TRIVIAL_BYTES and tip.hops < _TRIVIAL_HOPS
        return tip.broken or tip.hops >= self.most_hops or (tip.replay_bytes > full_bytes and not trivial)


class Chain:
    """The tip of the log, and the base: this rank's copy of the tip's weights, on which the next delta is taken.

    An exception may arrive at any line. So `tip_is_current` and `_base_valid` are each cleared before the change that
    they guard and set after it. Whatever is left undone makes the next step read the log, or publish a full version.
    """

    plan: ChunkPlan  # from `allocate`

    def __init__(self, session: Session, nodes: Mapping[str, Node], snapshots: Snapshots) -> None:
        self._session, self._context, self._history = session, session.context, session.history
        self._index, self._snapshots, self._upload = nodes["index"], snapshots, session.uploader
        self._takes_deltas = nodes["diff"].reads("base")
        self._keeps_base = self._upload.serves_base or any(node.reads("base") for node in nodes.values())
        self.tip = Tip()
        self.base: Base | None = None  # None in a graph that keeps none
        self.seed_rest: SeedRest | None = None  # the seed's tensors that the trainer does not hold
        self.tip_is_current = False  # False while the log may hold an entry that this chain does not know of
        self._base_valid = False  # whether the base holds the tip, or the seed that is yet to be committed
        self.allocated = False  # whether the plan and the base are final
        self._seed: np.ndarray | None = None  # its digests, until it is in the log
        self._seed_draft: Draft | None = None
        self._unfinished: Manifest | None = None  # on the leader, the tip's, whose `copies` may not all be stored yet
        self._newest_draft: Draft | None = None  # the tip's, if this publisher made it
        self._token = 0  # makes each attempt's keys unique: random at first, and the same on every rank
        self.runs = RunRecorder(self._history, self._context.name, self._upload.uses_store)

    def close(self) -> None:
        self.tip, self.base, self.seed_rest, self.tip_is_current = Tip(), None, None, False
        vars(self).pop("plan", None)

    @torch.inference_mode(False)  # whatever mode the caller is in, other threads and later calls write to the base
    def allocate(self, weights: object, captured: Captured, streamed: bool) -> None:
        """Fix the layout and allocate the base. Every rank calls this together."""
        self.tip, self.base, self._base_valid = Tip(), None, False
        if self._context.seed:
            self.seed_rest = SeedRest.find(weights, captured, self._session)
            captured = self.seed_rest.added_to(captured)
        self.plan = plan = ChunkPlan.agree(captured, self._session, streamed)
        if self._keeps_base:
            memory = self._upload.allocate(int(plan.grid.offsets[-1]), plan.device or torch.device("cpu"))
            self.base = Base(plan.grid, memory, plan.device is None, plan.scanner)

    def catch_up(self, shards: Sequence[Shard]) -> None:
        """Continue from whatever is newest in the log. Every rank calls this together, with the step's weights."""

        def decide(valid: list[bool]) -> tuple[Tip, int, bool]:
            tip, self._unfinished = read_tip(self._history, self._snapshots.most_hops)
            if self._session.encoder.name == DIGESTS and tip.entry:
                self._refuse_if_weights(tip.entry)
            if self._upload.whole_tensors and self._upload.uses_store:
                tip = past_taken_names(tip, self._context.store)
            return tip, secrets.randbits(63), all(valid)

        group = self._context.group
        tip, self._token, self._base_valid = self._history.agree(group, "publish", lambda: self._base_valid, decide)
        if self.base:
            self.base.frozen = None  # left by a snapshot that was interrupted before it began
        if tip.entry is None or tip.unreadable:
            self._base_valid, self._seed, self._seed_draft = False, None, None
            if self._context.seed and not tip.unreadable:
                self._seed = group.agree("publish", self._read_seed, add_up)
                self._base_valid = self.base is not None
        elif tip.entry != self.tip.entry:
            self._seed, self.tip = None, Tip()  # until the base is rebuilt, it belongs to no entry
            if not self._restore(tip.entry, shards):
                tip = replace(tip, shared={})
        self.tip, self._newest_draft, self.allocated, self.tip_is_current = tip, None, True, True

    def _refuse_if_weights(self, newest: Entry) -> None:
        """Followers could not install digests, and clean-up would take them for a full version and delete the rest."""
        for entry in self._history.entries(newest):
            with contextlib.suppress(MissingError, IntegrityError):
                if self._history.manifest(entry).encoding in (DIGESTS, SEED):
                    return
                raise ConfigError(
                    f"publish: graph=audit stores only digests, and {entry.version} in {self._history.uri} has "
                    "weights. No version was made. Use another uri."
                )

    def _read_seed(self) -> np.ndarray:
        """Read this rank's part of the seed, and no other, into the base. Gives its share of the seed's digests."""
        context = self._context
        with self._upload.rewriting(None):
            seed = seed_feed(self._session, self.plan.layout)
            return seed.digests(context.workers, context.group.rank, self.base.write if self.base else None)

    def _restore(self, entry: Entry, shards: Sequence[Shard]) -> bool:
        """Bring the base to `entry`. If stored data does not allow that, the next version is full."""
        was_valid, self._base_valid = self._base_valid, False
        try:
            version = self._context.group.each("publish", lambda: self._history.version(entry))
            if problems := self.plan.schema.differences(version.layout.schema):
                raise WeightsError(
                    f"publish: these are not the tensors of {entry.version} in {self._history.uri}: "
                    f"{listed(problems)}. No version was made. Another model needs another uri."
                )
            if self.base and self._takes_deltas and version.manifest.encoding != DIGESTS:
                with self._upload.rewriting(None):
                    fill_from_history(self._session, self.plan, self.base, version, None if was_valid else shards)
                self._base_valid = True
        except (MissingError, IntegrityError, ConfigError, FormatError) as error:
            log.warning("The next version is full, because %s could not be rebuilt: %s", entry.version, error)
            return False
        return True

    def draft(self, name: str | None, metadata: Mapping[str, Any]) -> Draft:
        """The next version, a delta if it can be one. Every rank takes one at each step, whatever comes of it."""
        tip, checksum = self.tip, self._session.checksummer
        parent = tip.entry.version if tip.entry else "v0" if self._seed is not None else None
        number = (tip.entry.number if tip.entry else 0) + tip.unreadable + 1
        counter, named = tip.counter, keys.counter_in(name) if name else None
        self._token += 1
        draft = Draft(
            version=name or f"v{counter + 1}",
            base=parent if self._takes_deltas and self._base_valid else None,
            number=number,
            counter=counter + 1 if named is None else max(counter, named),
            attempt=keys.attempt(number, self._token),
            time_s=time.time(),
            layout=self.plan.layout,
            rank=self._context.group.rank,
            grid=self.plan.grid,
            encoding=self._session.encoder.name,
            checksum=checksum.name,
            seal=checksum.seal,
            metadata=metadata,
            previous=None if tip.unreadable else tip.entry,
        )
        reserved = self._session.announcer.reserved(draft)
        if reserved:
            return replace(draft, base=None if reserved.whole else draft.base, reserved_folder=reserved.folder)
        return replace(draft, base=None) if self._snapshots.mode == "inline" and self._snapshots.due(tip) else draft

    def give_up_base(self) -> bool:
        """Before a full version: whether its chunks may go straight into the base, which then no longer holds the tip.

        They may, unless generators are reading the base.
        """
        if self._base_valid and self._upload.serves_base:
            return False
        self._base_valid = False
        return True

    def before_commit(self, draft: Draft, suspect: bool) -> Draft:
        """On the leader: write what must come before `draft`. Gives it its run, and the layout and files to share.

        Those are read back first if they are `suspect`.
        """
        draft = self.runs.recorded(draft, self.tip.entry, self.tip.counter, seeding=self._seed is not None)
        if self._unfinished:
            with contextlib.suppress(MissingError, IntegrityError, ConflictError):
                self._history.complete(self._unfinished, self._context.store)
            self._unfinished = None
            self._upload.check(draft)  # those copies may have taken its name
        if self._seed is None:
            if suspect or draft.number % _RECHECK_EVERY == 0:
                self.tip = replace(self.tip, shared=intact(self._history, self.tip.shared))
            return replace(draft, stored=self.tip.shared)
        self._seed_draft = seed = self._seed_draft or replace(
            _full_copy(draft, 0), version="v0", counter=0, encoding=SEED, changed_bytes=0, metadata={}
        )
        receipts, sums = [Receipt(Part(), 0)] * self._context.group.size, Sums(np.arange(len(self._seed)), self._seed)
        self._session.announcer(commit_without_branches(self._index, seed, receipts, sums))
        return replace(draft, stored=seed.shared)

    def advance(self, draft: Draft, tip: Tip, deltas: list[tuple[int, Delta]]) -> None:
        """`draft` is committed as `tip`: apply its deltas to the base. Calling again after an exception is harmless."""
        if self._newest_draft is draft:
            return
        self._base_valid = False
        self.tip, self._seed = tip, None
        self._newest_draft = draft
        if self.base:
            with self._upload.rewriting(tip.entry):
                self.base.advance(deltas, self._context.workers)
            self._base_valid = True

    def snapshot_draft(self) -> Draft | None:
        """The draft of a full copy of the tip; None unless this publisher made the tip, and the base holds it."""
        if self._newest_draft is None or not self._base_valid:
            return None
        return replace(_full_copy(self._newest_draft, self._newest_draft.number), snapshot=True, stored=self.tip.shared)


def commit_without_branches(index: Node, draft: Draft, receipts: list[Receipt], sums: Sums) -> Entry:
    """Commit a seed or a snapshot through the index stage. A port that a branch feeds gets None."""
    given = {"draft": draft, "upload": receipts, "checksum": sums}
    return index.stage(**{port.name: given.get(source) for port, source in index.inputs})


def _full_copy(draft: Draft, number: int) -> Draft:
    """Another attempt, whose keys differ from the draft's and are the same on every rank."""
    attempt = keys.attempt(number, int(draft.attempt.partition("-")[2], 16) ^ 1 << 63)
    return replace(draft, number=number, base=None, previous=None, attempt=attempt, shared={}, _sent={})


def read_tip(history: History, most_hops: float) -> tuple[Tip, Manifest | None]:
    """The tip, and its manifest if that can be read. Deltas are not counted beyond `most_hops`."""
    history.log.forget()
    try:
        newest = history.newest()
    except IntegrityError as error:
        log.warning("The next version is full, because the newest entry cannot be read: %s", error)
        return _last_readable(history), None
    if newest is None:
        return Tip(), None
    manifest, shared = None, dict[str, Ref]()
    with contextlib.suppress(MissingError, IntegrityError):
        manifest = history.manifest(newest)
        shared = intact(history, {ref.hash: ref for ref in (manifest.layout, *manifest.files.values())})
    snapshots, hops, replay_bytes, full_bytes = history.snapshots(), 0, 0, 0
    for entry in history.entries(newest):
        if entry.number in snapshots:
            with contextlib.suppress(MissingError, IntegrityError):
                full_bytes = history.snapshot(entry.number).wire_bytes
            break
        if entry.parent is None or hops > most_hops:
            full_bytes = entry.wire_bytes if entry.parent is None and entry.number else 0
            break
        hops, replay_bytes = hops + 1, replay_bytes + entry.wire_bytes
    return Tip(newest, hops, replay_bytes, full_bytes, shared), manifest


def past_taken_names(tip: Tip, store: Store) -> Tip:
    """In a format that keeps a version under its name, the folder outlives a lost entry and would block its name."""
    with contextlib.suppress(MissingError, IntegrityError):
        while b'"refit":' in store.get(f"v{tip.counter + 1}/{keys.INDEX}", MAX_DOCUMENT_BYTES):  # so it is ours
            log.warning("The name v%d is skipped: it has a folder, but no entry in the log.", tip.counter + 1)
            tip = replace(tip, skipped=tip.skipped + 1)
    return tip


def intact(history: History, shared: Mapping[str, Ref]) -> dict[str, Ref]:
    """Those of `shared` that the catalog still has as they were written."""
    sound = history.workers.map_io(lambda ref: ref.is_intact(history.catalog), list(shared.values()))
    return {ref.hash: ref for ref in itertools.compress(shared.values(), sound)}


def _last_readable(history: History) -> Tip:
    numbers = history.log.numbers(keys.LOG)
    top = max([history.log.refresh_floor() - 1, *numbers[-1:]])
    for number in reversed(numbers):
        if entry := history.log.sound_entry(number):
            return Tip(entry, unreadable=top - number)
    return Tip(unreadable=max(top, 1))


def fill_from_history(
    session: Session, plan: ChunkPlan, base: Base, target: Version, shards: Sequence[Shard] | None
) -> None:
    """Bring the base to `target` as a generator would. Every rank calls this together.

    The base first becomes the trainer's `shards`, if given, so that tensors which are equal are not downloaded.
    """
    context, schema, metrics = session.context, plan.schema, Metrics()
    if shards is not None and not plan.gather:
        read = plan.chunker.reader(shards)
        context.workers.map(lambda chunk: base.write(chunk, read(chunk)), range(len(base.grid)))
    flat = replace(schema, shapes=tuple(map(matrix, schema.shapes)))
    memory = session.installer.memory(flat, list(base.shards(flat)))
    memory.device_bytes = context.device_bytes
    rank_memory = RankMemory(memory, np.ones(len(memory.tiles), np.uint64), np.zeros(len(flat), bool))
    builder = PatchBuilder(session, session.history)
    request = builder.request(rank_memory, target, None, metrics)
    with contextlib.closing(builder.prepare(request, *builder.measure(rank_memory, metrics)).patch) as patch:
        context.group.each("publish", lambda: context.workers.map(lambda write: write.apply(), patch.writes))


class RunRecorder:
    """On the leader: records where a publisher's run begins, how its names stand to earlier ones, and how it ends.

    A new run begins whenever the entry before is not this publisher's.
    """

    def __init__(self, history: History, trainer: str, stores_weights: bool) -> None:
        self._history, self._trainer, self._stores_weights = history, trainer, stores_weights
        self._run: TrainerRun | None = None
        self._highest: dict[tuple[str, ...], str] = {}  # by series, this run's last name that was in order
        self._names: set[str] | None = None  # that the history has used; read when a name is first given
        self._names_complete = False
        self._cleaned = False  # whether clean-up had removed any by then; it does not list the names `vN`
        self._taken_over: Entry | None = None

    def recorded(self, draft: Draft, tip: Entry | None, counter: int, seeding: bool) -> Draft:
        """`draft`, which follows `tip`, with its run. No name over `v{counter}` is in use. A retry gets the same."""
        if tip and tip.run and tip.run == self._run:
            if self._names is not None:
                self._names.add(tip.version)
            if not tip.out_of_order:
                self._highest[keys.series_and_place(tip.version)[0]] = tip.version
        else:
            if tip and tip != self._taken_over:
                self._take_over(tip)
            first = 0 if seeding else draft.number
            self._run = TrainerRun(first=first, first_version=draft.version, trainer=self._trainer, time_s=draft.time_s)
            self._highest, self._names = {}, None
        if (keys.counter_in(draft.version) or 0) > counter:
            return replace(draft, run=self._run)
        repeated = self._was_used(draft.version, tip, self._run)
        highest = self._highest.get(keys.series_and_place(draft.version)[0], draft.version)
        out_of_order = not repeated and keys.comes_after(highest, draft.version)
        return replace(draft, run=self._run, repeated=repeated, out_of_order=out_of_order)

    def _was_used(self, name: str, tip: Entry | None, run: TrainerRun) -> bool:
        """True also if clean-up has removed too many names to tell."""
        if self._names is None:
            history = self._history
            kept = [entry.version for entry in history.entries(tip)] if tip else []
            self._cleaned, removed = history.log.refresh_floor() > 0, history.log.floor_mark().removed
            self._names, self._names_complete = {*removed, *kept}, len(removed) < REMOVED_NAMES or run.first <= 1
        return name in self._names or (not self._names_complete if keys.counter_in(name) is None else self._cleaned)

    def _take_over(self, last: Entry) -> None:
        """Say whose history this was, and keep that run's result from this one's clean-up."""
        history, run = self._history, last.run
        whose = f"the run of {run.trainer!r}" if run else "a run of release 0.1"
        ago = timedelta(seconds=round(max(time.time() - last.time_s, 0)))
        found = f"Taking over {history.uri} from {whose}, which published {last.version} {ago} ago"
        if ended := history.log.has(keys.ENDED, last):
            log.info("%s and ended.", found)
        else:
            state = "has not ended normally" if run else "could not record its end"
            log.warning("%s and %s. If it is still running, give this job another uri.", found, state)
        # A run of 0.1 may have ended. A run of one version, as `refit publish` makes, is no experiment.
        if (ended or not run) and last.number > max(run.first if run else 0, 1) and self._stores_weights:
            history.marks.pin(Pin(last, only=True))
            log.info("That version is pinned, until `refit pin remove=true` names it.")
        self._taken_over = last

    def finish(self, last: Entry) -> None:
        """Record that the run has ended normally with `last`, if that is its entry and is still in the log."""
        try:
            if last.run and last.run == self._run and self._history.log.has(keys.LOG, last):
                self._history.log.write(keys.ENDED, last)
        except RefitError as error:
            log.warning("The end of this run was not recorded, so a later run may clean up %s: %s", last.version, error)
