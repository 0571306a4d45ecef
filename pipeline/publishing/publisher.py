"""The trainer's side: captured -> uploaded -> indexed -> announced, as one transaction."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from refit.pipeline.errors import ConfigError, ConflictError, DeadlineError, RefitError
from refit.pipeline.geometry.shard import Captured
from refit.pipeline.graph.graph import Graph
from refit.pipeline.graph.runner import Run, Values
from refit.pipeline.graph.session import Session
from refit.pipeline.history import keys
from refit.pipeline.history.draft import Draft
from refit.pipeline.history.entry import Entry, Ref
from refit.pipeline.history.retention import Retention
from refit.pipeline.memory.chunk import Delta
from refit.pipeline.memory.chunker import Job, flattened, in_place, settled
from refit.pipeline.memory.memory import synchronize
from refit.pipeline.publishing.chain import Chain
from refit.pipeline.publishing.layout import PublishLayout
from refit.pipeline.publishing.maintenance import Maintenance, Snapshots, log
from refit.pipeline.publishing.quorum import await_generators
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.report import PublishReport


@dataclass(eq=False)
class _Pending:
    run: Run
    deltas: list[tuple[int, Delta]]  # what the commit applies to the base
    files: Mapping[str, bytes]
    stage_seconds: float
    seconds: float = 0  # in earlier tries at publishing it
    checked: bool = False
    tried: bool = False


@dataclass(frozen=True)
class _Ballot:
    """What a rank brings to the barrier."""

    draft: tuple[str, ...]  # version, attempt, folder and base
    values: Values
    changed_bytes: int
    files: Mapping[str, bytes]
    idle: bool  # of snapshots


class StagedVersion:
    """A captured step. The trainer may change its weights: what is published is what they were."""

    def __init__(self, publisher: "Publisher", version: str) -> None:
        self._publisher, self.version = publisher, version
        self._report: PublishReport | None = None

    def publish(self) -> PublishReport:
        """Upload, commit and announce. After a failure, call it again or `discard`; after success it does nothing."""
        self._report = self._report or self._publisher._publish(self)
        return self._report

    def discard(self) -> None:
        """Give the version up, unless it is published."""
        self._publisher._discard(self)


class Publisher:
    """Made by `refit.publisher`. Call it from one thread at a time."""

    def __init__(self, graph: Graph, session: Session, retention: Retention, snapshots: Snapshots) -> None:
        self._session, self._context, self._snapshots = session, session.context, snapshots
        self._nodes = graph.bound(session.stages)
        self._upload = session.stages["upload"]
        self._diffs = self._nodes["diff"].reads("base")
        self._keeps_base = self._upload.serves_base or any(node.reads("base") for node in self._nodes.values())
        self._upkeep = Maintenance(session, self._nodes, retention)
        self._chain: Chain | None = None
        self._pending: tuple[StagedVersion, _Pending] | None = None
        self._future: Future[PublishReport] | None = None
        self._files: Mapping[str, bytes] = {}  # on the leader: the newest version's, for its snapshot

    @property
    def version(self) -> str | None:
        """The newest version that this publisher knows of; None before its first step."""
        return self._chain.tip.entry.version if self._chain and self._chain.tip.entry else None

    def publish(self, weights: Any, version: str | None = None) -> PublishReport:
        """Stage and publish. After a failure nothing is pending, so the next step can be published."""
        return self._finish(self.stage(weights, version))

    def publish_async(self, weights: Any, version: str | None = None) -> Future[PublishReport]:
        """Returns once the trainer may change its weights. The next step first waits for this one to end."""
        staged, future = self.stage(weights, version), Future[PublishReport]()

        def finish() -> None:
            try:
                future.set_result(self._finish(staged))
            except BaseException as error:
                log.warning("%s was not published: %s", staged.version, error)
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        self._future = future
        threading.Thread(target=finish, name="refit-publish").start()
        return future

    def stage(self, weights: Any, version: str | None = None) -> StagedVersion:
        """Capture, diff and encode, writing nothing to the store. One version can be pending at a time."""
        start, metrics = time.perf_counter(), Metrics()
        self._session.check_open()
        self._await_async()
        if self._pending:
            raise ConflictError(f"stage: {self._pending[0].version} is still staged. Publish or discard it first.")
        name = None if version is None else keys.version_name(version, self._context.store.uri)
        chain, ready = self._chain, None
        if chain is None or not chain.sure or chain.frame.gather:
            chain, ready = self._prepare(weights)
        draft = self._draft(chain, name)
        run = Run(self._nodes, draft, self._context.spool(), metrics)
        # A whole version needs nothing of the old base, so unless that is being served it goes straight in.
        direct = draft.base is None and not (chain.based and self._upload.serves_base)
        chain.based &= not direct
        try:
            with metrics.timing("capture"):
                captured, start_jobs = ready or self._capture(weights, chain.frame)
                jobs = start_jobs()
            deltas = self._run(chain, run, jobs, in_place(captured) and not chain.frame.gather, direct)
            files = dict(captured.files) if self._context.group.rank == chain.frame.files_rank else {}
        except BaseException as error:
            self._abstain(error if isinstance(error, RefitError) else RefitError(f"stage: {error!r}"))
            raise
        self._pending = StagedVersion(self, draft.version), _Pending(run, deltas, files, time.perf_counter() - start)
        return self._pending[0]

    def wait(self, version: str | None = None, quorum: int | None = None, timeout_s: float | None = None) -> list[str]:
        """Block until `quorum` generators (by default all, and at least one) serve `version` or a later one.

        Returns their names. Needs `announce=grpc`. At the deadline, the error names those that did not get there.
        """
        self._session.check_open()
        self._await_async()
        seconds = self._context.deadline_s(timeout_s)
        name = None if version is None else keys.version_name(version, self._context.store.uri)
        newest = self._chain.tip.entry if self._chain else None

        def decide(_: object) -> list[str]:
            return await_generators(self._session, newest, name, quorum, seconds)

        return self._context.group.agree("wait", lambda: None, decide, 1 + seconds / self._context.timeout_s)

    def close(self) -> None:
        """Finish what runs in the background, drop a staged version, and free the base."""
        if not self._session.closed:
            with ExitStack() as stack:
                stack.callback(vars(self).update, _chain=None, _pending=None)
                stack.callback(self._session.close)
                stack.callback(self._upkeep.close)
                self._await_async()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _await_async(self) -> None:
        if self._future and not wait([self._future], self._context.timeout_s).done:
            raise DeadlineError(f"The version before is still being published after {self._context.timeout_s:g} s.")
        self._future = None

    def _draft(self, chain: Chain, name: str | None) -> Draft:
        draft = chain.draft(name, whole=not (self._diffs and chain.based))
        try:
            reserved = self._session.announcer.reserved(draft)
        except RefitError as error:
            self._abstain(error)
            raise
        whole = reserved.whole if reserved else self._snapshots.due_inline(chain.tip)
        return replace(draft, base=None if whole else draft.base, reserved_folder=reserved.folder if reserved else None)

    def _capture(self, weights: Any, frame: PublishLayout) -> tuple[Captured, Callable[[], Iterator[Job]]]:
        captured = self._session.stages["capture"](weights)
        return captured, frame.jobs(captured)

    def _prepare(self, weights: Any) -> tuple[Chain, tuple[Captured, Callable[[], Iterator[Job]]]]:
        """The part of a step that ranks do together: at the first, after a failure, and before a gather."""
        group, found = self._context.group, list[Any]()
        capture = self._session.stages["capture"]
        group.agree("stage", lambda: found.append(settled(capture(weights), self._context.spool())), list)
        captured, chain = found[0], self._chain
        if chain is None:
            on_device = getattr(self._session.stages["diff"], "base", "host") == "device"
            frame = PublishLayout.survey(
                captured, self._context, self._session.history, self._upload.whole_tensors, on_device
            )
            chain = Chain(self._session, frame, self._keeps_base, self._diffs, self._snapshots.every)
        group.agree("stage", lambda: found.append(chain.frame.jobs(captured)), list)
        if not chain.sure:
            self._upkeep.finish()  # a snapshot reads the base, which may now be rebuilt
            if chain.frame.gather:
                chain.frame.gather.disconnect()
            chain.catch_up(flattened(captured))
        self._chain = chain
        return chain, (captured, found[1])

    def _run(self, chain: Chain, run: Run, jobs: Iterator[Job], eager: bool, direct: bool) -> list[tuple[int, Delta]]:
        base, whole, deltas = chain.base, run.draft.base is None, list[tuple[int, Delta]]()

        def keep(chunk: int, values: Values) -> None:
            if base and direct:
                base.write(chunk, values["capture"].bits)
            elif base and len(values["diff"].values):
                deltas.append((chunk, run.keep(chunk, values)))

        read = base.chunks.__getitem__ if base and not whole else None
        run.chunks(jobs, self._context, self._context.workers, read, keep, eager)
        if chain.frame.device:  # copies out of the trainer's weights may still be queued on the workers' stream
            synchronize({chain.frame.device})
        return deltas

    def _abstain(self, error: RefitError) -> None:
        """Tell the other ranks, at the barrier that they are heading for, that this version will never be complete."""
        told = type(error)(str(error))
        vars(told)["abandoned"] = True
        self._context.group.abstain(told)
        if self._chain and self._context.group.size > 1:
            self._chain.sure = False  # as on the ranks that tried to publish: all must begin the next step alike

    def _finish(self, staged: StagedVersion) -> PublishReport:
        try:
            return staged.publish()
        finally:
            staged.discard()

    def _discard(self, staged: StagedVersion) -> None:
        if self._pending and self._pending[0] is staged and self._chain:
            if self._pending[1].tried:
                self._chain.sure = False  # its commit may have gone through
            else:
                self._abstain(ConflictError(f"publish: {staged.version} was discarded"))
            self._pending = None

    def _publish(self, staged: StagedVersion) -> PublishReport:
        self._session.check_open()
        if not self._pending or self._pending[0] is not staged or not self._chain:
            raise ConflictError(f"publish: {staged.version} was discarded, or lost to another publisher. Stage again.")
        start, chain, pending = time.perf_counter(), self._chain, self._pending[1]
        run, pending.tried = pending.run, True
        try:
            vote, count = (lambda: self._vote(pending)), (lambda ballots: self._commit(chain, run, ballots))
            entry, shared, snapshot = self._context.group.agree("publish", vote, count, patience=2)
        except RefitError as error:
            pending.seconds += time.perf_counter() - start
            if isinstance(error, ConflictError) or vars(error).get("abandoned"):
                self._discard(staged)
            raise
        self._pending = None
        self._advance(chain, pending, entry, shared, snapshot)
        report = PublishReport(
            version=entry.version,
            base=entry.parent,
            total_bytes=entry.total_bytes,
            changed_bytes=entry.changed_bytes,
            wire_bytes=entry.wire_bytes + len(msgspec.json.encode(entry)),
            seconds=pending.stage_seconds + pending.seconds + time.perf_counter() - start,
            stage_seconds=pending.stage_seconds,
            _metrics=run.metrics,
        )
        self._session.trace(report)
        return report

    def _vote(self, pending: _Pending) -> _Ballot:
        run = pending.run
        if self._context.group.rank == 0 and not pending.checked:
            self._upload.check(run.draft)
            pending.checked = True
        return _Ballot(
            (run.draft.version, run.draft.attempt, run.draft.folder, run.draft.base or ""),
            run.rank(),
            run.changed_bytes,
            pending.files,
            self._upkeep.idle,
        )

    def _commit(self, chain: Chain, run: Run, ballots: list[_Ballot]) -> tuple[Entry, Mapping[str, Ref], bool]:
        """On the leader, once every rank has uploaded."""
        if len(drafts := {ballot.draft for ballot in ballots}) > 1:
            raise ConfigError(
                f"publish: the ranks are at different versions, {sorted(drafts)}. All must make the same calls."
            )
        draft = replace(
            run.draft, changed_bytes=sum(b.changed_bytes for b in ballots), files=ballots[chain.frame.files_rank].files
        )
        draft = replace(draft, stored=chain.before_commit(draft))
        self._files = draft.files
        entry = run.version(draft, [ballot.values for ballot in ballots])["index"]
        tip = chain.tip.after(entry, draft.shared)
        due = self._snapshots.due_beside(tip) or (self._upkeep.snapshot_failed and tip.hops > 0)
        return entry, draft.shared, due and all(ballot.idle for ballot in ballots)

    def _advance(
        self, chain: Chain, pending: _Pending, entry: Entry, shared: Mapping[str, Ref], snapshot: bool
    ) -> None:
        chain.committed(entry, shared)
        if chain.base:
            chain.based = False  # if this is interrupted, the next version is whole
            with pending.run.metrics.timing("commit"), self._upload.rewriting(entry):
                chain.base.advance(pending.deltas, self._context.workers)
                if chain.frame.device:  # a snapshot reads the base from another stream
                    synchronize({chain.frame.device})
            chain.based = True
            if snapshot:
                chain.tip = replace(chain.tip, hops=0, replay_bytes=0)
                self._upkeep.snapshot(chain.base, replace(chain.snapshot_of(pending.run.draft), files=self._files))
        if self._context.group.rank == 0:
            self._upkeep.clean(entry)
