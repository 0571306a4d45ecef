"""The trainer's side: each step is captured, encoded, uploaded, indexed and announced, as one transaction.

`Publisher` is what users call. It makes one `Step` for each version, and that does the work.
"""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from refit.pipeline.errors import ConfigError, ConflictError, DeadlineError, RefitError, log
from refit.pipeline.geometry.tensors import Captured
from refit.pipeline.graph.graph import Graph, Node
from refit.pipeline.graph.runner import DraftPass, Session, Values
from refit.pipeline.history import keys
from refit.pipeline.history.format import DIGESTS, Draft, checked_metadata
from refit.pipeline.history.retention import Retention
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.memory.chunker import flattened, in_place, settled
from refit.pipeline.memory.streams import gpus_in_use, synchronize
from refit.pipeline.publishing.chain import Chain, Snapshots, Tip
from refit.pipeline.publishing.checks import Finding, ReplicaCheck, RoundTrip, known_lossless
from refit.pipeline.publishing.maintenance import Maintenance
from refit.pipeline.publishing.quorum import GeneratorLag, await_generators, generator_lags
from refit.pipeline.runtime.report import Metrics, PublishReport
from refit.pipeline.runtime.threads import Latch, Task, start_thread

Metadata = Mapping[str, Any] | None


@dataclass(frozen=True)
class _Uploaded:
    """What each rank sends to the leader."""

    draft_names: tuple[str, ...]  # version, attempt, folder and base, which must be the same on all ranks
    values: Values  # the outputs that the leader's nodes take
    changed_bytes: int
    files: Mapping[str, bytes]
    replicas: np.ndarray | None  # hashes of the shards that other ranks hold too
    idle: bool  # whether this rank could start a snapshot


class Step:
    """The work on one version: `stage`, while the trainer waits, and then `commit`."""

    draft: Draft  # from `stage`

    def __init__(self, session: Session, nodes: Mapping[str, Node], chain: Chain, maintenance: Maintenance) -> None:
        self._session, self._context, self._group = session, session.context, session.context.group
        self._nodes, self._chain, self._maintenance = nodes, chain, maintenance
        self._metrics, self._start = Metrics(), time.perf_counter()
        self._deltas: list[tuple[int, Delta]] = []  # what the commit adds to the base
        self._replicas: ReplicaCheck | None = None
        self._replica_hashes: np.ndarray | None = None
        self._others_will_wait = False  # for this rank, at the commit
        self._draft_accepted = False  # by the upload stage
        self._committed: tuple[Tip, bool] | None = None  # once committed: the new tip, and whether to snapshot it
        self._seconds = self._stage_seconds = 0.0

    def stage(self, weights: Any, name: str | None, metadata: Metadata, defer: bool) -> None:
        """Capture, and take each chunk through diff, checksum and encode. Then the trainer may change its weights.

        With `defer`, sparse deltas are encoded only in `commit`, so that the trainer does not wait for that.
        """
        chain, digests_only = self._chain, self._session.encoder.name == DIGESTS
        with self._metrics.timing("capture"):
            if torch.cuda.is_initialized():  # even weights on the host may still be on their way there
                synchronize(gpus_in_use())
            if chain.tip_is_current and not chain.plan.gather:
                self._others_will_wait = True
                captured = self._session.capture(weights)
                captured = chain.seed_rest.added_to(captured) if chain.seed_rest else captured
            else:
                captured = self._capture_together(weights)
                self._others_will_wait = True
        plan, base = chain.plan, chain.base
        if plan.replicated:
            self._replicas = ReplicaCheck(plan.schema, plan.replicated)
            captured = self._replicas.watching(captured)

        self.draft = draft = chain.draft(name, {} if metadata is None else checked_metadata(metadata))
        self._pass = draft_pass = DraftPass(self._nodes, draft, self._context, self._metrics, defer)
        base_chunks = base.chunks if base and draft.base is not None else None
        with self._metrics.timing("diff" if plan.scanner.batched else "capture"):
            source = Captured(plan.gather(flattened(captured))) if plan.gather else captured
            jobs = plan.scanner.jobs(source, base_chunks, draft_pass.spool)
        into_base = draft.base is None and chain.give_up_base()
        nonfinite_policy = "allow" if digests_only else captured.nonfinite
        nonfinite: list[Finding] = []

        def check_and_keep(chunk: int, values: Values) -> None:
            """A full version goes into the base now. A delta waits until it is committed."""
            if nonfinite_policy != "allow":
                plan.nonfinite.look(values["capture"], values["base"], values["diff"], nonfinite)
            if base and into_base:
                base.write(chunk, values["capture"].content)
            elif base and values["diff"].count:
                self._deltas.append((chunk, draft_pass.lasting_delta(chunk, values)))

        scan = partial(plan.scanner.scan, base=base_chunks, spool=draft_pass.spool)
        draft_pass.run_chunk_nodes(jobs, check_and_keep, eager=in_place(source), base=base_chunks, scan=scan)
        if plan.device and not plan.scanner.batched:  # a stage may have left reads of the trainer's weights queued
            synchronize({plan.device})

        if nonfinite or draft.base is None:
            plan.nonfinite.judge(nonfinite, draft.version, draft.base is None, nonfinite_policy)
        if self._replicas:
            self._replica_hashes = self._replicas.hashes(flattened(captured) if in_place(captured) else ())
        self._files = dict(captured.files) if self._group.rank == plan.files_rank and not digests_only else {}
        self._seconds = self._stage_seconds = time.perf_counter() - self._start

    def _capture_together(self, weights: Any) -> Captured:
        """Ranks act together at the first step, after a failure, and before tensors are gathered."""
        chain = self._chain

        def rereadable() -> tuple[Captured, bool]:
            captured = self._session.capture(weights)
            return settled(captured, self._context.spool()), not in_place(captured)

        captured, streamed = self._group.each("stage", rereadable)
        if not chain.allocated:
            chain.allocate(weights, captured, streamed)
        captured = chain.seed_rest.added_to(captured) if chain.seed_rest else captured
        if gather := chain.plan.gather:  # no rank may start to send before all have checked their shards
            self._group.each("stage", lambda: gather.check(flattened(captured)))
        if not chain.tip_is_current:
            self._maintenance.restart()
            if gather:
                gather.disconnect()
            chain.catch_up(flattened(captured))
        return captured

    def commit(self) -> PublishReport:
        """Upload on every rank, index and announce on the leader, and move the base on.

        Snapshots and clean-up then start in the background. After a failure this can be called again.
        """
        start, chain, maintenance = time.perf_counter(), self._chain, self._maintenance
        chain.tip_is_current = False
        try:
            if self._committed is None:
                self._others_will_wait = False
                self._committed = self._group.agree("publish", self._upload, self._index_on_leader, patience=2)
            tip, snapshot_due = self._committed
            with self._metrics.timing("commit") if chain.base else nullcontext():
                chain.advance(self.draft, tip, self._deltas)
            if snapshot_due and chain.base and maintenance.idle and (snapshot := chain.snapshot_draft()):
                maintenance.snapshot(chain.base, snapshot)
            if self._group.rank == 0:
                maintenance.tidy(tip)
            chain.tip_is_current = True
        finally:
            self._seconds += time.perf_counter() - start
        assert tip.entry is not None
        return PublishReport(
            version=tip.entry.version,
            label=tip.entry.label,
            base=tip.entry.parent,
            total_bytes=tip.entry.total_bytes,
            changed_bytes=tip.entry.changed_bytes,
            wire_bytes=tip.entry.wire_bytes + len(msgspec.json.encode(tip.entry)),
            snapshot_bytes=maintenance.written.pop(0) if maintenance.written else 0,
            seconds=self._seconds,
            stage_seconds=self._stage_seconds,
            metadata=tip.entry.metadata,
            _metrics=self._metrics,
        )

    def _upload(self) -> _Uploaded:
        draft = self._pass.draft
        if self._group.rank == 0 and not self._draft_accepted:
            self._session.uploader.check(draft)
            self._draft_accepted = True
        names = (draft.version, draft.attempt, draft.reserved_folder or draft.version, draft.base or "")
        values, changed_bytes = self._pass.run_rank_nodes(), int(self._pass.changed_bytes.sum())
        return _Uploaded(names, values, changed_bytes, self._files, self._replica_hashes, self._maintenance.idle)

    def _index_on_leader(self, ranks: list[_Uploaded]) -> tuple[Tip, bool]:
        chain, maintenance = self._chain, self._maintenance
        if len(drafts := {rank.draft_names for rank in ranks}) > 1:
            raise ConfigError(
                f"publish: the ranks are at different versions, {sorted(drafts)}. All must make the same calls."
            )
        if self._replicas:
            self._replicas.compare([rank.replicas for rank in ranks if rank.replicas is not None])
        changed_bytes, files = sum(rank.changed_bytes for rank in ranks), ranks[chain.plan.files_rank].files
        draft = replace(self.draft, changed_bytes=changed_bytes, files=files)
        self.draft = draft = chain.before_commit(draft, maintenance.losses.breaks(chain.tip))
        entry = self._pass.run_leader_nodes(draft, [rank.values for rank in ranks])["index"]
        return maintenance.schedule_snapshot(chain.tip.after(entry, draft.shared), all(rank.idle for rank in ranks))

    def abandon(self, error: BaseException | None) -> None:
        """Tell ranks that are heading for the commit that this version will never be complete; None if discarded."""
        if self._group.size > 1:
            self._chain.tip_is_current = False  # as on ranks that try to commit: all must begin the next step alike
        if self._others_will_wait:
            self._others_will_wait = False
            told = ConflictError(f"publish: {self.draft.version} was discarded") if error is None else error
            self._group.abstain(told if isinstance(told, RefitError) else RefitError(f"stage: {error!r}"))


class StagedVersion:
    """A captured step. The trainer may change its weights: what is published is what they were."""

    def __init__(self, publisher: "Publisher", version: str) -> None:
        self._publisher, self.version = publisher, version
        self._report: PublishReport | None = None

    def publish(self) -> PublishReport:
        """Upload, commit and announce. After a failure, call it again or `discard`; after success it does nothing."""
        return self._report or self._publisher._publish_staged(self)

    def discard(self) -> None:
        """Give the version up, unless it is published."""
        if self._publisher._staged is self:
            self._publisher._drop(None)


class _Outcome(Future[PublishReport]):
    """The future of `publish_async`. It notes whether anyone has looked at it."""

    collected = False

    def result(self, timeout: float | None = None) -> PublishReport:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.collected = True
        return error


class Publisher(AbstractContextManager["Publisher"]):
    """Made by `refit.publisher`. Call it from one thread at a time."""

    def __init__(self, graph: Graph, session: Session, retention: Retention, snapshots: Snapshots) -> None:
        self._session, self._context, self._exporter = session, session.context, session.exporter
        stages, diff = session.stages, session.stages["diff"]
        if session.encoder.name != DIGESTS and not (known_lossless(diff) and known_lossless(session.encoder)):
            check = RoundTrip(diff, session.encoder)
            graph, stages = graph.add("round-trip", check), {**stages, "round-trip": check}
        self._nodes = graph.bound(stages)
        self._chain = Chain(session, self._nodes, snapshots)
        self._maintenance = Maintenance(session, self._nodes, retention, snapshots)
        self._step: Step | None = None  # the one under way
        self._staged: StagedVersion | None = None  # the caller's handle on it, if it came from `stage`
        self._async: Latch | None = None  # set when the future of `publish_async` is done
        self._failed: _Outcome | None = None  # such a future with an error, until the next call
        self._seen_dense_delta = False

    @property
    def version(self) -> str | None:
        """The newest version that this publisher knows of; None before its first step."""
        return self._chain.tip.entry.version if self._chain.tip.entry else None

    def publish(self, weights: Any, version: str | None = None, *, metadata: Metadata = None) -> PublishReport:
        """Stage and publish. After a failure nothing is pending, so the next step can be published."""
        step, name = self._begin(version)
        try:
            step.stage(weights, name, metadata, defer=False)
            return self._end(step.commit())
        except BaseException as error:
            self._drop(error)
            raise

    def stage(self, weights: Any, version: str | None = None, *, metadata: Metadata = None) -> StagedVersion:
        """The first half of `publish`, which writes nothing to the store. One version can be pending at a time."""
        step, name = self._begin(version)
        try:
            step.stage(weights, name, metadata, defer=True)
            self._staged = StagedVersion(self, step.draft.version)
            return self._staged
        except BaseException as error:
            self._drop(error)
            raise

    def _publish_staged(self, staged: StagedVersion) -> PublishReport:
        """The second half. A version that may yet succeed stays pending."""
        self._session.check_open()
        if self._staged is not staged or (step := self._step) is None:
            raise ConflictError(f"publish: {staged.version} was discarded, or lost to another publisher. Stage again.")
        try:
            return self._end(step.commit())
        except BaseException as error:
            if isinstance(error, ConflictError) or self._context.group.abstained or staged._report:
                self._drop(error)
            elif self._exporter:
                self._exporter.failed("publish")
            raise

    def publish_async(
        self, weights: Any, version: str | None = None, *, metadata: Metadata = None
    ) -> Future[PublishReport]:
        """Returns once the trainer may change its weights. The next step first waits for this one to end.

        An error that nobody takes from the future is raised by the next step, `wait` or `close`.
        """

        def finish() -> None:
            try:
                future.set_result(self._end(step.commit()))
            except BaseException as error:
                self._drop(error)
                log.warning("%s was not published: %s", step.draft.version, error)
                self._failed = future
                future.set_exception(error)

        future, ended, finishing = _Outcome(), Latch(), Task(finish)
        future.add_done_callback(lambda _: ended.set())
        future.set_running_or_notify_cancel()
        step, name = self._begin(version)
        try:
            step.stage(weights, name, metadata, defer=True)
            self._async = ended
            start_thread("refit-publish", finishing.run)
            return future
        except BaseException as error:
            if finishing.cancel():  # else it has begun, and will end the step
                self._async = None
                self._drop(error)
            raise

    def _begin(self, version: str | None) -> tuple[Step, str | None]:
        self._session.check_open()
        if self._async:
            self._await_async()
        if self._staged:
            raise ConflictError(f"stage: {self._staged.version} is still staged. Publish or discard it first.")
        name = None if version is None else keys.new_version_name(version, self._context.store.uri)
        if not self._chain.tip_is_current:
            self._raise_uncollected("stage")
        self._step = Step(self._session, self._nodes, self._chain, self._maintenance)
        return self._step, name

    def _end(self, report: PublishReport) -> PublishReport:
        if self._staged:
            self._staged._report = report
        self._step = self._staged = None
        self._session.trace(report)
        if self._exporter:
            self._exporter.report(report)
        if self._context.group.rank == 0:
            kind = "in full" if report.base is None else f"{report.changed_bytes:,} bytes changed since {report.base}"
            sent = f"{report.wire_bytes:,} bytes sent"
            log.info("Published %s: %s, %s in %.3f s", report.version, kind, sent, report.seconds)
            if report.base is not None and 2 * report.changed_bytes > report.total_bytes and not self._seen_dense_delta:
                self._warn_of_master_weights(report)
        return report

    def _warn_of_master_weights(self, report: PublishReport) -> None:
        """At the first dense delta, if most of the model is in fp32."""
        self._seen_dense_delta, schema = True, self._chain.plan.schema
        if 2 * schema.nbytes[[dtype == "F32" for dtype in schema.dtypes]].sum() > schema.total_bytes:
            log.warning(
                "%s changes %.0f%% of the model, as fp32 master weights do at every step. If the generators run in "
                "bf16, publish with capture.dtype=bfloat16, to a new uri: deltas are then far smaller.",
                report.version,
                100 * report.changed_bytes / report.total_bytes,
            )

    def _drop(self, error: BaseException | None) -> None:
        """End the step under way, after `error`, or with None at the caller's wish."""
        step, self._step, self._staged = self._step, None, None
        if step:
            step.abandon(error)
            if error and self._exporter:
                self._exporter.failed("publish")

    def wait(self, version: str | None = None, quorum: int | None = None, timeout_s: float | None = None) -> list[str]:
        """Block until `quorum` generators (by default all, and at least one) serve `version` or a later one.

        Returns their names. Needs `announce=grpc`. At the deadline, the error names those that did not get there.
        While a rollback holds them, generators that serve the held version count too.
        """
        self._session.check_open()
        self._await_async()
        if not self._chain.tip_is_current:
            self._raise_uncollected("wait")
        chain, start, seconds = self._chain, time.monotonic(), self._context.deadline_s(timeout_s)
        name = None if version is None else keys.version_name(version, self._context.store.uri)
        snapshot, patience = chain.snapshot_draft(), 1 + seconds / self._context.timeout_s

        def can_repair() -> bool:
            return snapshot is not None and self._maintenance.can_repair(chain.tip)

        def until_served() -> list[str] | None:
            return await_generators(self._session, chain.tip.entry, name, quorum, start, seconds, can_repair)

        # No later version will come to replace a lost object while the trainer waits here, so a snapshot must.
        while (served := self._context.group.leader("wait", until_served, patience)) is None:
            if snapshot and chain.base:
                self._maintenance.snapshot(chain.base, snapshot)
                chain.tip = chain.tip.snapshotted()
            snapshot = None
        return served

    def generators(self) -> list[GeneratorLag]:
        """How far behind each generator is now, and how long it last paused. One rank may ask without the others."""
        self._session.check_open()
        return generator_lags(self._session, self._chain.tip.entry)

    def close(self) -> None:
        """Finish what runs in the background, drop a staged version, free the base, and record the run's end."""
        self._close(normally=True)

    def _close(self, normally: bool) -> None:
        if not self._session.closed:
            with ExitStack() as stack:
                stack.callback(vars(self).update, _step=None, _staged=None)
                stack.callback(self._chain.close)
                stack.callback(self._session.close)
                stack.callback(self._maintenance.close)
                self._await_async()
                if normally and self._context.group.rank == 0:
                    if self._failed and not self._failed.collected:
                        self._failed.result()
                    if self._chain.tip_is_current and self._chain.tip.entry:
                        self._chain.runs.finish(self._chain.tip.entry)

    def __exit__(self, error_type: type | None, *details: object) -> None:
        self._close(normally=error_type is None)

    def _raise_uncollected(self, what: str) -> None:
        """After a step has failed, on all ranks together: raise the error of `publish_async`, unless any rank has."""
        failed, self._failed = self._failed, None
        collected = self._context.group.gather(what, failed.collected if failed else None)
        if False in collected and True not in collected:
            if failed:
                failed.result()
            raise RefitError(f"{what}: the version before was not published; rank {collected.index(False)} says why.")

    def _await_async(self) -> None:
        if self._async and not self._async.wait(self._context.timeout_s):
            raise DeadlineError(f"The version before is still being published after {self._context.timeout_s:g} s.")
        self._async = None
