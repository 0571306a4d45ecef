"""One step of a publisher, phase by phase. Every rank runs the same phases, in the order in which they stand here."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from refit.pipeline.errors import ConfigError, ConflictError, RefitError
from refit.pipeline.geometry.shard import Captured
from refit.pipeline.graph.runner import Run, Values
from refit.pipeline.graph.session import Session
from refit.pipeline.history.draft import Draft
from refit.pipeline.history.entry import checked_metadata
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.memory.chunker import flattened, in_place, settled
from refit.pipeline.memory.streams import synchronize
from refit.pipeline.publishing.chain import Chain
from refit.pipeline.publishing.maintenance import Maintenance
from refit.pipeline.publishing.nodes import PublishNodes
from refit.pipeline.publishing.replicas import ReplicaCheck
from refit.pipeline.publishing.tip import Tip
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.report import PublishReport


@dataclass(frozen=True)
class _Uploaded:
    """What each rank sends to the leader."""

    draft: tuple[str, ...]  # version, attempt, folder and base, which must be the same on all ranks
    values: Values  # the outputs that the leader's nodes take
    changed_bytes: int
    files: Mapping[str, bytes]
    replicas: np.ndarray
    idle: bool  # whether this rank could start a snapshot


class Step:
    """The work on one version, and all that is kept of it between `stage` and `publish`."""

    draft: Draft  # from `encode`

    def __init__(self, session: Session, nodes: PublishNodes, chain: Chain, maintenance: Maintenance) -> None:
        self._session, self._context, self._group = session, session.context, session.context.group
        self._nodes, self._chain, self._maintenance = nodes, chain, maintenance
        self._metrics, self._start = Metrics(), time.perf_counter()
        self._deltas: list[tuple[int, Delta]] = []  # what the commit adds to the base
        self._awaited = False  # whether the other ranks will wait for this one at the commit
        self._checked = False  # whether the upload stage has accepted the draft
        self._verdict: tuple[Tip, bool] | None = None  # once committed: the new tip, and whether to snapshot it
        self._seconds = self._stage_seconds = 0.0

    def capture(self, weights: Any) -> None:
        """Find this rank's shards, and how they become chunks."""
        chain, capture = self._chain, self._session.capture
        with self._metrics.timing("capture"):
            if chain.tip_is_current and not chain.plan.gather:
                self._awaited = True
                captured = chain.seed_rest.added_to(capture(weights))
            else:  # ranks act together at the first step, after a failure, and before tensors are gathered
                captured, streamed = self._group.each("stage", lambda: self._rereadable(capture(weights)))
                chain.survey(weights, captured, streamed)
                captured = chain.seed_rest.added_to(captured)
                self._group.each("stage", lambda: chain.plan.jobs(captured))
                if not chain.tip_is_current:
                    self._maintenance.restart()
                    if chain.plan.gather:
                        chain.plan.gather.disconnect()
                    chain.catch_up(flattened(captured))
                self._awaited = True
            self._replicas = ReplicaCheck(chain.plan.layout.schema, chain.plan.replicated)
            self._make_chunk_jobs = chain.plan.jobs(self._replicas.watching(captured))
        self._captured = captured

    def _rereadable(self, captured: Captured) -> tuple[Captured, bool]:
        """The weights in a form that can be read twice, and whether they came as an iterator."""
        return settled(captured, self._context.spool()), not in_place(captured)

    def encode(self, name: str | None, metadata: Mapping[str, Any] | None, defer: bool = False) -> None:
        """Take each chunk through diff, checksum and encode. After this the trainer may change its weights.

        With `defer`, sparse deltas are encoded only in `commit`, so that the trainer does not wait for that.
        """
        chain, plan, base, captured = self._chain, self._chain.plan, self._chain.base, self._captured
        self.draft = draft = chain.draft(name, checked_metadata(metadata))
        self._run = run = Run(self._nodes.of_versions, draft, self._context.spool(), self._metrics)
        olds = base.chunks if base and draft.base is not None else None
        with self._metrics.timing("diff" if plan.scanner else "capture"):
            jobs = self._make_chunk_jobs(olds, run.spool)
        into_base = chain.surrender_base(draft)
        policy = "allow" if self._nodes.digests_only else captured.nonfinite
        plan.nonfinite.begin()

        def keep(chunk: int, values: Values) -> None:
            if policy != "allow":
                plan.nonfinite.look(values["capture"], values["base"], values["diff"])
            if base and into_base:
                base.write(chunk, values["capture"].content)
            elif base and len(values["diff"].values):
                self._deltas.append((chunk, run.keep(chunk, values)))

        read_base = None if olds is None else olds.__getitem__
        eager = in_place(captured) and not plan.gather
        run.chunks(jobs, self._context, self._context.workers, read_base, keep, eager, defer)
        if plan.device and not plan.scanner:  # a stage may have left reads of the trainer's weights queued
            synchronize({plan.device})
        plan.nonfinite.judge(draft.version, draft.base is None, policy)
        self._hashes = self._replicas.hashes(flattened(captured) if plan.replicated and in_place(captured) else ())
        sends_files = self._group.rank == plan.files_rank and not self._nodes.digests_only
        self._files = dict(captured.files) if sends_files else {}
        del self._captured, self._make_chunk_jobs  # they refer to the trainer's tensors
        self._seconds = self._stage_seconds = time.perf_counter() - self._start

    def commit(self) -> None:
        """Upload on every rank; then index and announce on the leader. After a failure it can be called again."""
        start = time.perf_counter()
        self._chain.lose_track()  # until `finish` has ended
        try:
            if self._verdict is None:
                self._awaited = False
                self._verdict = self._group.agree("publish", self._upload, self._index, patience=2)
        finally:
            self._seconds += time.perf_counter() - start

    def _upload(self) -> _Uploaded:
        draft = self._run.draft
        if self._group.rank == 0 and not self._checked:
            self._session.uploader.check(draft)
            self._checked = True
        names = (draft.version, draft.attempt, draft.folder, draft.base or "")
        values = self._run.run_rank_nodes()
        return _Uploaded(names, values, self._run.changed_bytes, self._files, self._hashes, self._maintenance.idle)

    def _index(self, ranks: list[_Uploaded]) -> tuple[Tip, bool]:
        chain = self._chain
        if len(drafts := {rank.draft for rank in ranks}) > 1:
            raise ConfigError(
                f"publish: the ranks are at different versions, {sorted(drafts)}. All must make the same calls."
            )
        self._replicas.compare([rank.replicas for rank in ranks])
        changed_bytes, files = sum(rank.changed_bytes for rank in ranks), ranks[chain.plan.files_rank].files
        draft = replace(self.draft, changed_bytes=changed_bytes, files=files)
        self.draft = draft = replace(draft, stored=chain.before_commit(draft, self._maintenance.has_lost(chain.tip)))
        entry = self._run.run_leader_nodes(draft, [rank.values for rank in ranks])["index"]
        return self._maintenance.plan(chain.tip.after(entry, draft.shared), all(rank.idle for rank in ranks))

    def finish(self) -> PublishReport:
        """Move the base to the committed version, and start the work that runs beside the next step."""
        assert self._verdict is not None
        start, chain, (tip, snapshot) = time.perf_counter(), self._chain, self._verdict
        assert tip.entry is not None
        with self._metrics.timing("commit") if chain.base else nullcontext():
            chain.advance(self.draft, tip, self._deltas)
        if snapshot and chain.base and self._maintenance.idle and (copy := chain.snapshot_draft()):
            self._maintenance.snapshot(chain.base, copy)
        if self._group.rank == 0:
            self._maintenance.tidy(tip)
        chain.mark_tip_current()
        return PublishReport(
            version=tip.entry.version,
            base=tip.entry.parent,
            total_bytes=tip.entry.total_bytes,
            changed_bytes=tip.entry.changed_bytes,
            wire_bytes=tip.entry.wire_bytes + len(msgspec.json.encode(tip.entry)),
            seconds=self._seconds + time.perf_counter() - start,
            stage_seconds=self._stage_seconds,
            metadata=tip.entry.metadata,
            _metrics=self._metrics,
        )

    def abandon(self, error: BaseException | None) -> None:
        """Tell ranks that are heading for the commit that this version will never be complete; None if discarded."""
        if self._group.size > 1:
            self._chain.lose_track()  # as do the ranks that try to commit: all must begin the next step alike
        if self._awaited:
            self._awaited = False
            told = ConflictError(f"publish: {self.draft.version} was discarded") if error is None else error
            self._group.abstain(told if isinstance(told, RefitError) else RefitError(f"stage: {error!r}"))
