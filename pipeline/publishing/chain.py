"""The history as a publisher sees it: the newest entry, its base in memory, and when a whole version is due."""

import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from refit.pipeline.contracts.local_feed import LocalFeed
from refit.pipeline.errors import ConfigError, ConflictError, FormatError, IntegrityError, MissingError, WeightsError
from refit.pipeline.geometry.dtypes import DTYPES
from refit.pipeline.geometry.schema import listed
from refit.pipeline.geometry.shard import Shard
from refit.pipeline.geometry.tiles import matrix
from refit.pipeline.graph.session import Session
from refit.pipeline.history import keys
from refit.pipeline.history.commit import commit
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.entry import Entry, Ref
from refit.pipeline.history.manifest import SEED, Manifest, Part, Version
from refit.pipeline.history.route import HOPS_IN_A_WHOLE
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.memory.rank_memory import RankMemory
from refit.pipeline.patching.builder import PatchBuilder, add_up
from refit.pipeline.patching.seed import seed_shards
from refit.pipeline.publishing.base import Base
from refit.pipeline.publishing.layout import PublishLayout
from refit.pipeline.runtime.metrics import Metrics

log = logging.getLogger("refit")

_RECHECK = 64  # versions share their layout and files; this often, those that were lost or damaged are stored anew


@dataclass(frozen=True)
class Tip:
    """The newest entry, and what a late joiner would replay to reach it. All ranks hold the same."""

    entry: Entry | None = None
    hops: int = 0  # deltas since the last whole version or snapshot
    replay_bytes: int = 0  # in those
    whole_bytes: int = 0  # in that; 0 for a seed
    shared: Mapping[str, Ref] = field(default_factory=dict)  # its layout and files, by hash
    damaged: int = 0  # entries after it that cannot be read, so that the next version must be whole

    def after(self, entry: Entry, shared: Mapping[str, Ref]) -> "Tip":
        if entry.parent is None:
            return Tip(entry, 0, 0, entry.wire_bytes, shared)
        return Tip(entry, self.hops + 1, self.replay_bytes + entry.wire_bytes, self.whole_bytes, shared)


class Chain:
    """Every rank calls `catch_up` together.

    `rebuilds` is whether the next version can use the old base; `longest`, the hops past which counting is useless.
    """

    def __init__(
        self,
        session: Session,
        frame: PublishLayout,
        keeps_base: bool,
        rebuilds: bool = True,
        longest: int = HOPS_IN_A_WHOLE,
    ) -> None:
        self._rebuilds, self._longest = rebuilds, longest
        self._session, self._context, self._history, self.frame = session, session.context, session.history, frame
        self._upload = session.stages["upload"]
        self.tip = Tip()
        self.base = self._allocate() if keeps_base else None
        self.based = False  # whether the base holds the tip, or the seed that is yet to be committed
        self.sure = False  # whether the tip is the log's newest entry, as far as this publisher can know
        self._seed: np.ndarray | None = None  # its digests, until it is in the log
        self._seed_draft: Draft | None = None
        self._unfinished: Manifest | None = None  # on the leader: its publisher may have died before its copies
        self._token = 0

    @torch.inference_mode(False)  # whatever mode the caller is in, other threads and later calls write to it
    def _allocate(self) -> Base:
        grid, device = self.frame.grid, self.frame.device
        return Base(grid, self._upload.allocate(int(grid.offsets[-1]), device or torch.device("cpu")), device is None)

    def catch_up(self, shards: Sequence[Shard]) -> None:
        """Continue from whatever is newest in the log. `shards` are the weights about to be published."""
        group, known = self._context.group, self.tip.entry
        tip, self._token, self.based = group.agree(
            "publish", lambda: self.based, lambda based: (self._read_tip(), secrets.randbits(63), all(based))
        )
        if tip.entry is None or tip.damaged:
            self.based, self._seed, self._seed_draft = False, None, None
            if self._context.seed and not tip.damaged:
                self._seed = group.agree("publish", self._read_seed, add_up)
                self.based = self.base is not None
        elif tip.entry != known:
            self._seed = None
            self.tip = Tip()  # until the base is rebuilt, it belongs to no entry
            if not self._restore(tip.entry, shards):
                tip = replace(tip, shared={})
        self.tip, self.sure = tip, True

    def _read_tip(self) -> Tip:
        history, self._unfinished = self._history, None
        history.log.forget()
        try:
            newest = history.newest()
        except IntegrityError as error:
            log.warning("The next version is whole, because the newest entry cannot be read: %s", error)
            return self._past_damage()
        if newest is None:
            return Tip()
        shared: Mapping[str, Ref] = {}
        with contextlib.suppress(MissingError, IntegrityError):
            manifest = self._unfinished = history.manifest(newest)
            shared = self._sound({own.hash: own for own in (manifest.layout, *manifest.files.values())})
        snapshots, hops, replay_bytes, whole_bytes = history.snapshots(), 0, 0, 0
        for entry in history.entries(newest):
            if entry.parent is None or entry.number in snapshots or hops > self._longest:
                whole_bytes = entry.wire_bytes if entry.parent is None and entry.number else 0
                break
            hops, replay_bytes = hops + 1, replay_bytes + entry.wire_bytes
        return Tip(newest, hops, replay_bytes, whole_bytes, shared)

    def _past_damage(self) -> Tip:
        log = self._history.log
        numbers = log.numbers(keys.LOG)
        top = max([log.refresh_floor() - 1, *numbers[-1:]])
        for number in reversed(numbers):
            with contextlib.suppress(MissingError, IntegrityError):
                return Tip(log.entry(number), damaged=top - number)
        return Tip(damaged=max(top, 1))

    def _sound(self, shared: Mapping[str, Ref]) -> Mapping[str, Ref]:
        sound = self._context.workers.map_io(self._history.sound, list(shared.values()))
        return {own.hash: own for own in itertools.compress(shared.values(), sound)}

    def _read_seed(self) -> np.ndarray:
        """Fill the base from this rank's part of the seed, touching no other. Gives its share of the digests."""
        layout, grid = self.frame.layout, self.frame.grid
        shards = seed_shards(self._session.capture_seed, self._context, layout.schema, lenient=False)
        read = LocalFeed(layout, shards).reader(self._context.group.rank)

        def take(chunk: int) -> np.ndarray:
            bits = read(chunk)
            if self.base:
                self.base.write(chunk, bits)
            return digest_pieces(grid.pieces_of(chunk), bits)

        digests = np.zeros(len(layout.schema), np.uint64)
        with self._upload.rewriting(None):
            for chunk, sums in enumerate(self._context.workers.map(take, range(len(grid)))):
                np.add.at(digests, grid.pieces_of(chunk)[:, 0], sums)
        return digests

    def _restore(self, entry: Entry, shards: Sequence[Shard]) -> bool:
        """Bring the base to `entry`. If stored data does not allow that, the next version is whole."""
        group, found = self._context.group, list[Version]()
        was_based, self.based = self.based, False
        try:
            group.agree("publish", lambda: found.append(self._history.version(entry)), list)
            if problems := self.frame.layout.schema.differences(found[0].layout.schema):
                raise WeightsError(
                    f"publish: these are not the tensors of {entry.version} in {self._history.uri}: "
                    f"{listed(problems)}. No version was made. Another model needs another uri."
                )
            if self.base and self._rebuilds:
                with self._upload.rewriting(None):
                    self._rebuild(self.base, found[0], None if was_based else shards)
                self.based = True
        except (MissingError, IntegrityError, ConfigError, FormatError) as error:
            log.warning("The next version is whole, because %s could not be rebuilt: %s", entry.version, error)
            return False
        return True

    def _rebuild(self, base: Base, target: Version, shards: Sequence[Shard] | None) -> None:
        """Subscribe the base to `target`. It starts as the trainer's weights, so what they share is not downloaded."""
        context, schema, metrics = self._context, self.frame.layout.schema, Metrics()
        if shards is not None and not self.frame.gather:
            read = self.frame.source.reader(shards)
            context.workers.map(lambda chunk: base.write(chunk, read(chunk)), range(len(base.grid)))
        flat = replace(schema, shapes=tuple(map(matrix, schema.shapes)))
        tiles = [
            Shard(flat.names[tensor], bits.view(DTYPES[flat.dtypes[tensor]]), flat.shapes[tensor], (row, col))
            for tensor, row, col, bits in base.tiles()
        ]
        memory = self._session.stages["install"].memory(flat, tiles)
        site = RankMemory(memory, np.ones(len(memory.tiles), np.uint64), np.zeros(len(flat), bool))
        stager = PatchBuilder(self._session, self._history)
        patch = stager.prepare(site, *stager.measure(site, metrics), target, None, metrics).patch
        try:
            context.group.agree("publish", lambda: len(context.workers.map(lambda w: w.apply(), patch.writes)), list)
        finally:
            patch.close()

    def draft(self, name: str | None, whole: bool) -> Draft:
        """The next version, not yet made. Every rank takes one at each `stage`, whatever comes of it."""
        entry = self.tip.entry
        parent = entry.version if entry else "v0" if self._seed is not None else None
        number, counter = (self.tip.damaged + own for own in ((entry.number, entry.counter) if entry else (0, 0)))
        name = name or f"v{counter + 1}"
        named = keys.counter_in(name)
        return self._draft(
            name, None if whole else parent, number + 1, counter + 1 if named is None else max(counter, named)
        )

    def _draft(self, name: str, base: str | None, number: int, counter: int) -> Draft:
        self._token += 1
        checksum = self._session.stages["checksum"]
        return Draft(
            version=name,
            base=base,
            number=number,
            counter=counter,
            attempt=keys.attempt(number, self._token),
            time_s=time.time(),
            layout=self.frame.layout,
            rank=self._context.group.rank,
            grid=self.frame.grid,
            encoding=self._session.stages["encode"].name,
            checksum=checksum.name,
            seal=checksum.seal,
        )

    def before_commit(self, draft: Draft) -> Mapping[str, Ref]:
        """On the leader: write what must come before `draft`. Gives what it can share with the version before."""
        if self._unfinished:
            with contextlib.suppress(MissingError, IntegrityError, ConflictError):
                self._history.complete(self._unfinished, self._context.store)
            self._unfinished = None
            self._upload.check(draft)  # those copies may have taken its name
        if self._seed is None:
            if draft.number % _RECHECK == 0:
                self.tip = replace(self.tip, shared=self._sound(self.tip.shared))
            return self.tip.shared
        self._seed_draft = seed = self._seed_draft or replace(
            self._copy(draft, 0), version="v0", counter=0, encoding=SEED, changed_bytes=0
        )
        entry, _ = commit(self._history, seed, [Receipt(Part(), 0)] * self._context.group.size, self._seed, {})
        self._session.announcer(entry)
        return seed.shared

    def snapshot_of(self, draft: Draft) -> Draft:
        return replace(self._copy(draft, draft.number), snapshot=True, stored=self.tip.shared)

    @staticmethod
    def _copy(draft: Draft, number: int) -> Draft:
        token = int(draft.attempt.partition("-")[2], 16) ^ 1 << 63
        return replace(draft, number=number, base=None, attempt=keys.attempt(number, token), shared={}, _sent=set())

    def committed(self, entry: Entry, shared: Mapping[str, Ref]) -> None:
        self.tip, self._seed = self.tip.after(entry, shared), None
