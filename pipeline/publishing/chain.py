"""The history as a publisher sees it: the newest entry, and the weights of that version in memory."""

import contextlib
import logging
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from refit.pipeline.errors import ConfigError, ConflictError, FormatError, IntegrityError, MissingError, WeightsError
from refit.pipeline.geometry.schema import listed
from refit.pipeline.geometry.shard import Captured, Shard
from refit.pipeline.graph.session import Session
from refit.pipeline.history import keys
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.entry import DIGESTS, Entry, Ref
from refit.pipeline.history.manifest import SEED, Manifest, Part
from refit.pipeline.memory.chunk import Delta, Sums
from refit.pipeline.patching.builder import add_up
from refit.pipeline.patching.seed import SeedRest
from refit.pipeline.publishing import refill
from refit.pipeline.publishing.base import Base
from refit.pipeline.publishing.layout import PublishLayout
from refit.pipeline.publishing.nodes import PublishNodes
from refit.pipeline.publishing.snapshots import Snapshots
from refit.pipeline.publishing.tip import Tip, intact, past_taken_names, read_tip

log = logging.getLogger("refit")

_RECHECK = 64  # versions share their layout and files; this often, those that were lost or damaged are stored anew


class Chain:
    """The tip of the log, and the base: this rank's copy of the tip's weights, on which the next delta is taken.

    An exception may arrive at any line. So each of the two flags is cleared before the change that it guards and set
    after it, and whatever is left undone makes the next step read the log again, or publish a whole version.
    """

    plan: PublishLayout  # from `survey`
    seed_rest: SeedRest  # likewise

    def __init__(self, session: Session, nodes: PublishNodes, snapshots: Snapshots) -> None:
        self._session, self._context, self._history = session, session.context, session.history
        self._nodes, self._snapshots, self._upload = nodes, snapshots, session.uploader
        self._tip = Tip()
        self._base: Base | None = None
        self._surveyed = False
        self._base_valid = False  # whether the base holds the tip, or the seed that is yet to be committed
        self._tip_is_current = False  # whether the tip is the log's newest entry, as far as this publisher can know
        self._seed: np.ndarray | None = None  # its digests, until it is in the log
        self._seed_draft: Draft | None = None
        self._unfinished: Manifest | None = None  # on the leader: its publisher may have died before its copies
        self._newest_draft: Draft | None = None  # the tip's, if this publisher made it
        self._token = 0

    @property
    def tip(self) -> Tip:
        return self._tip

    @property
    def base(self) -> Base | None:
        """None in a graph that keeps none."""
        return self._base

    @property
    def tip_is_current(self) -> bool:
        """False if the next step must begin with `catch_up`."""
        return self._tip_is_current

    def lose_track(self) -> None:
        """The log may come to hold an entry that this chain does not know of."""
        self._tip_is_current = False

    def mark_tip_current(self) -> None:
        """A step has ended, with nothing left undone."""
        self._tip_is_current = True

    def close(self) -> None:
        self._tip, self._base, self._tip_is_current = Tip(), None, False
        vars(self).pop("plan", None)
        self.seed_rest = SeedRest()

    @torch.inference_mode(False)  # whatever mode the caller is in, other threads and later calls write to the base
    def survey(self, weights: object, captured: Captured, streamed: bool) -> None:
        """Fix the layout and allocate the base, unless an earlier step has. Every rank calls this together."""
        if not self._surveyed:
            self._tip, self._base, self._base_valid = Tip(), None, False
            self.seed_rest = SeedRest.find(weights, captured, self._session.capture_seed, self._context)
            captured = self.seed_rest.added_to(captured)
            self.plan = plan = PublishLayout.survey(captured, self._context, self._history, self._nodes, streamed)
            if self._nodes.keeps_base:
                memory = self._upload.allocate(int(plan.grid.offsets[-1]), plan.device or torch.device("cpu"))
                self._base = Base(plan.grid, memory, plan.device is None, plan.scanner)

    def catch_up(self, shards: Sequence[Shard]) -> None:
        """Continue from whatever is newest in the log. Every rank calls this together, with the step's weights."""

        def decide(valid: list[bool]) -> tuple[Tip, int, bool]:
            tip, self._unfinished = read_tip(self._history, self._snapshots.every)
            if self._nodes.digests_only and tip.entry:
                self._refuse_if_weights(tip.entry)
            if self._upload.whole_tensors and self._upload.uses_store:
                tip = past_taken_names(tip, self._context.store)
            return tip, secrets.randbits(63), all(valid)

        group = self._context.group
        tip, self._token, self._base_valid = group.agree("publish", lambda: self._base_valid, decide)
        if self._base:
            self._base.frozen = None  # left by a snapshot that was interrupted before it began
        if tip.entry is None or tip.unreadable:
            self._base_valid, self._seed, self._seed_draft = False, None, None
            if self._context.seed and not tip.unreadable:
                self._seed = group.agree("publish", self._read_seed, add_up)
                self._base_valid = self._base is not None
        elif tip.entry != self._tip.entry:
            self._seed, self._tip = None, Tip()  # until the base is rebuilt, it belongs to no entry
            if not self._restore(tip.entry, shards):
                tip = replace(tip, shared={})
        self._tip, self._newest_draft, self._surveyed, self._tip_is_current = tip, None, True, True

    def _refuse_if_weights(self, newest: Entry) -> None:
        """Followers could not install digests, and clean-up would take them for a whole version and delete the rest."""
        for entry in self._history.entries(newest):
            with contextlib.suppress(MissingError, IntegrityError):
                if self._history.manifest(entry).encoding in (DIGESTS, SEED):
                    return
                raise ConfigError(
                    f"publish: graph=audit stores only digests, and {entry.version} in {self._history.uri} has "
                    "weights. No version was made. Use another uri."
                )

    def _read_seed(self) -> np.ndarray:
        with self._upload.rewriting(None):
            return refill.from_seed(self._session, self.plan, self._base)

    def _restore(self, entry: Entry, shards: Sequence[Shard]) -> bool:
        """Bring the base to `entry`. If stored data does not allow that, the next version is whole."""
        was_valid, self._base_valid = self._base_valid, False
        try:
            version = self._context.group.each("publish", lambda: self._history.version(entry))
            if problems := self.plan.layout.schema.differences(version.layout.schema):
                raise WeightsError(
                    f"publish: these are not the tensors of {entry.version} in {self._history.uri}: "
                    f"{listed(problems)}. No version was made. Another model needs another uri."
                )
            if self._base and self._nodes.takes_deltas and version.manifest.encoding != DIGESTS:
                with self._upload.rewriting(None):
                    refill.from_history(self._session, self.plan, self._base, version, None if was_valid else shards)
                self._base_valid = True
        except (MissingError, IntegrityError, ConfigError, FormatError) as error:
            log.warning("The next version is whole, because %s could not be rebuilt: %s", entry.version, error)
            return False
        return True

    def draft(self, name: str | None, metadata: Mapping[str, Any]) -> Draft:
        """The next version, a delta if it can be one. Every rank takes one at each step, whatever comes of it."""
        tip, checksum = self._tip, self._session.checksummer
        parent = tip.entry.version if tip.entry else "v0" if self._seed is not None else None
        number = (tip.entry.number if tip.entry else 0) + tip.unreadable + 1
        counter = tip.counter
        name = name or f"v{counter + 1}"
        named = keys.counter_in(name)
        self._token += 1
        draft = Draft(
            version=name,
            base=parent if self._nodes.takes_deltas and self._base_valid else None,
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
        whole = reserved.whole if reserved else self._snapshots.due_inline(tip)
        return replace(draft, base=None if whole else draft.base, reserved_folder=reserved.folder if reserved else None)

    def surrender_base(self, draft: Draft) -> bool:
        """Whether the draft's chunks may be written straight into the base, which then no longer holds the tip.

        A whole version needs nothing of the old base, so it may, unless generators are reading that.
        """
        if draft.base is not None or (self._base_valid and self._upload.serves_base):
            return False
        self._base_valid = False
        return True

    def before_commit(self, draft: Draft, suspect: bool) -> Mapping[str, Ref]:
        """On the leader: write what must come before `draft`. Gives the stored layout and files that it can share.

        They are read back first if they are `suspect`.
        """
        if self._unfinished:
            with contextlib.suppress(MissingError, IntegrityError, ConflictError):
                self._history.complete(self._unfinished, self._context.store)
            self._unfinished = None
            self._upload.check(draft)  # those copies may have taken its name
        if self._seed is None:
            if suspect or draft.number % _RECHECK == 0:
                self._tip = replace(self._tip, shared=intact(self._history, self._tip.shared))
            return self._tip.shared
        self._seed_draft = seed = self._seed_draft or replace(
            _whole_copy(draft, 0), version="v0", counter=0, encoding=SEED, changed_bytes=0, metadata={}
        )
        receipts, sums = [Receipt(Part(), 0)] * self._context.group.size, Sums(np.arange(len(self._seed)), self._seed)
        self._session.announcer(self._nodes.index(seed, receipts, sums))
        return seed.shared

    def advance(self, draft: Draft, tip: Tip, deltas: list[tuple[int, Delta]]) -> None:
        """`draft` is committed as `tip`: apply its deltas to the base. Calling again after an exception is harmless."""
        if self._newest_draft is draft:
            return
        self._base_valid = False
        self._tip, self._seed = tip, None
        self._newest_draft = draft
        if self._base:
            with self._upload.rewriting(tip.entry):
                self._base.advance(deltas, self._context.workers)
            self._base_valid = True

    def snapshot_draft(self) -> Draft | None:
        """The draft of a whole copy of the tip; None unless this publisher made the tip, and the base holds it."""
        if self._newest_draft is None or not self._base_valid:
            return None
        return replace(
            _whole_copy(self._newest_draft, self._newest_draft.number), snapshot=True, stored=self._tip.shared
        )

    def snapshot_started(self) -> None:
        self._tip = self._tip.snapshotted()


def _whole_copy(draft: Draft, number: int) -> Draft:
    """Another attempt, whose keys differ from the draft's and are the same on every rank."""
    attempt = keys.attempt(number, int(draft.attempt.partition("-")[2], 16) ^ 1 << 63)
    return replace(draft, number=number, base=None, previous=None, attempt=attempt, shared={}, _sent={})
