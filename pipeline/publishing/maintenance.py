"""Work beside the deltas: snapshots, clean-up, and the search for lost objects. Its failures never fail a publish.

One lost delta would block every generator behind it until the next snapshot. Found early, it costs one snapshot.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from refit.pipeline.errors import ConfigError, IntegrityError, MissingError, RefitError, hide_in_urls, log
from refit.pipeline.graph.graph import Node
from refit.pipeline.graph.runner import DraftPass, Session, Values
from refit.pipeline.history import keys
from refit.pipeline.history.format import DIGESTS, Draft, Entry, Manifest, Receipt, Ref
from refit.pipeline.history.history import History, read_back
from refit.pipeline.history.retention import Retention
from refit.pipeline.memory.chunk import Sums
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.publishing.base import Base, FrozenBase
from refit.pipeline.publishing.chain import Snapshots, Tip, commit_without_branches
from refit.pipeline.runtime.report import Metrics
from refit.pipeline.runtime.threads import Task, ThreadPools, Threads

# Read back from each version as a matter of course. Behind a relay, generators draw only one delta from the store, so
# beyond a trifle this is also at most a share of the version.
_SAMPLE_BYTES, _TRIFLE_BYTES, _SAMPLE_SHARE = 16 << 20, 64 << 10, 8
_COMPLAINT_BYTES = 8 << 30  # read back from a version that a generator has failed to install
_SNAPSHOT_MEMORY_BYTES = 32 << 20  # nobody waits for a snapshot, so it goes through the disk
_LONGEST_RETRY = 64  # the most versions between two tries at a snapshot
_IN_FLIGHT_S = 3600  # clean-up runs beside the next version's upload, whose objects must not look orphaned


class LossFinder:
    """Runs on the leader's maintenance thread."""

    def __init__(self, session: Session, history: History) -> None:
        self._session, self._history = session, history
        self._lost: int | None = None  # the latest entry that was found unreadable
        self._snapshot: int | None = None  # the entry of the last snapshot, which may replace a full version
        self._older = 0  # goes down the chain, one entry at each look, and then begins again
        self._complaints: set[int] = set()  # the entries that have been read back for a generator that still fails
        self._hears_generators = True  # until the announce stage says that it does not

    def breaks(self, tip: Tip) -> bool:
        """Whether a late joiner would need something that is lost."""
        return self._lost is not None and self._lost >= tip.start

    def forget(self, snapshot: int | None = None) -> None:
        """Nothing that is needed is lost, now that there is this `snapshot` or another history."""
        self._lost, self._snapshot = None, snapshot

    def look(self, tip: Tip) -> None:
        """Check the three newest versions, one older one in turn, and any that generators fail on."""
        if tip.entry is None or self.breaks(tip):
            return
        newest = tip.entry.number
        self._older = self._older - 1 if tip.start < self._older <= newest else newest - 3
        sample = min(max(tip.entry.wire_bytes // _SAMPLE_SHARE, _TRIFLE_BYTES), _SAMPLE_BYTES)
        budgets = {self._older: 0, newest - 2: 0, newest - 1: sample, newest: 0}  # bytes to read back from each
        if self._hears_generators:
            budgets |= dict.fromkeys(self._complained_of(tip), _COMPLAINT_BYTES)
        for number in sorted((number for number in budgets if number >= tip.start), reverse=True):
            try:
                self._check(number, tip, budgets[number])
            except (MissingError, IntegrityError) as error:
                log.warning("Generators cannot get past entry %d until there is a full copy: %s", number, error)
                self._lost = number
                return

    def _complained_of(self, tip: Tip) -> set[int]:
        """The entries that lie ahead of generators which report an error. Only a control plane knows of any."""
        assert tip.entry is not None
        newest, numbers = tip.entry.number, set[int]()
        try:
            for state in self._session.announcer.standings():
                if state.error and state.alive:
                    numbers.update(range(max(tip.start, 0 if state.number is None else state.number + 1), newest + 1))
        except ConfigError:
            self._hears_generators = False
        except RefitError:  # the control plane is away
            pass
        fresh, self._complaints = numbers - self._complaints, numbers
        return fresh

    def _check(self, number: int, tip: Tip, most_bytes: int) -> None:
        history, context = self._history, self._session.context
        entry = history.log.read(keys.LOG, number)
        if number == tip.start and (entry.parent is not None or number == self._snapshot):
            entry = history.snapshot(number)
        manifest = history.manifest(entry)
        if entry == tip.entry:
            history.log.pools.map_io(partial(self._check_shared, manifest), [manifest.layout, *manifest.files.values()])
        read_back(history, context.store, manifest, context.checksums, most_bytes)

    def _check_shared(self, manifest: Manifest, ref: Ref) -> None:
        """Every later version refers to these objects again, so damage to one would never pass by itself."""
        if ref == manifest.layout or ref.size <= _TRIFLE_BYTES:
            self._history.read(ref)
        else:
            self._history.catalog.size(ref.key)


def _without_branches(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """The nodes that a snapshot needs. A user's other branches see each version once, and not again in its snapshot."""
    needed = {"upload", "diff", "encode"}
    for node in reversed(list(nodes.values())):
        if node.name in needed:
            needed |= {source for _, source in node.inputs}
    return {name: node for name, node in nodes.items() if name in needed}


class Maintenance:
    """One background thread, so that clean-up never meets this publisher's own unfinished snapshot."""

    def __init__(self, session: Session, nodes: Mapping[str, Node], retention: Retention, snapshots: Snapshots) -> None:
        self._session, self._context = session, session.context
        self._index, self._snapshot_nodes = nodes["index"], _without_branches(nodes)
        self._retention = replace(retention, grace_s=max(retention.grace_s, _IN_FLIGHT_S))
        self._snapshots, self._exporter = snapshots, session.exporter
        self._history = History(self._context.catalog, self._context.workers)
        self.losses = LossFinder(session, self._history)
        self._in_store = session.uploader.uses_store
        self._looks = snapshots.repair and self._in_store and session.encoder.name != DIGESTS
        self._group = self._context.group.channel("snapshot")
        self._thread = Threads(min(self._context.workers.count, 1), "refit-maintenance")
        self._snapshot: Task[None] | None = None
        self._tidying: Task[None] | None = None
        self._tip = Tip()
        self._searched = 0  # the oldest kept entry when clean-up last found nothing to start from
        self._failures = self._retry_at = 0  # snapshots that failed in a row, and the entry at which to try again
        self._last_snapshot_bytes = 0  # until the tip has been told
        self._marked = 0  # the entry up to which milestones have been pinned
        self.written: list[int] = []  # the sizes of the snapshots that no report has counted yet

    @property
    def idle(self) -> bool:
        """Whether no snapshot is being written."""
        return self._snapshot is None or self._snapshot.done

    def schedule_snapshot(self, tip: Tip, all_idle: bool) -> tuple[Tip, bool]:
        """On the leader, for a version just committed: the tip that all ranks adopt, and whether to snapshot it."""
        full_bytes, self._last_snapshot_bytes = self._last_snapshot_bytes or tip.full_bytes, 0
        tip = replace(tip, broken=self.losses.breaks(tip), full_bytes=full_bytes)
        assert tip.entry is not None
        if self._failures:  # each try may cost a model's worth of uploads, so they are made ever more rarely
            due = tip.hops > 0 and tip.entry.number >= self._retry_at
        else:
            due = self._snapshots.mode == "beside" and self._snapshots.due(tip)
        return (tip.snapshotted(), True) if due and all_idle else (tip, False)

    def can_repair(self, tip: Tip) -> bool:
        """On the leader, while generators fail to reach `tip`: whether something is lost that a snapshot replaces."""
        if not (self._looks and self._snapshots.mode == "beside" and self.idle):
            return False
        self._thread.start(self._logged, partial(self.losses.look, tip)).wait(self._context.timeout_s)
        return self.losses.breaks(tip)

    def snapshot(self, base: Base, draft: Draft) -> None:
        """Every rank calls this at the same version, before its base moves on."""
        context = replace(
            self._context,
            workers=ThreadPools(0, self._context.timeout_s),
            memory_bytes=min(self._context.memory_bytes, _SNAPSHOT_MEMORY_BYTES),
            progress=lambda activity, done, total: None,
        )
        draft_pass = DraftPass(self._snapshot_nodes, draft, context, Metrics())
        base.frozen = frozen = FrozenBase(base, draft_pass.spool)
        write, failure = partial(self._write, base, frozen, draft_pass), f"The snapshot of {draft.version} failed"
        self._snapshot = self._thread.start(self._logged, write, "snapshot", failure)

    def _write(self, base: Base, frozen: FrozenBase, draft_pass: DraftPass) -> None:
        start, draft, grid, sums = time.perf_counter(), draft_pass.draft, draft_pass.draft.grid, list[Sums]()

        def digest(chunk: int, values: Values) -> None:
            """Digest what a reader will decode, not what went in."""
            data, pieces = np.frombuffer(values["encode"].data, np.uint8), grid.pieces_of(chunk)
            full = self._session.encoder.decode(data, int(grid.sizes[chunk]), int(grid.widths[chunk]), None)
            sums.append(Sums(pieces[:, 0], digest_pieces(pieces, full.values)))

        def upload() -> tuple[Receipt, Sums]:
            jobs = ((chunk, partial(frozen.read, chunk)) for chunk in range(len(grid)))
            try:
                draft_pass.run_chunk_nodes(jobs, digest, eager=True)
            finally:
                base.frozen = None
            return draft_pass.run_rank_nodes()["upload"], Sums.merge(sums)

        def commit(ranks: list[tuple[Receipt, Sums]]) -> int:
            receipts, shares = zip(*ranks, strict=True)
            entry = commit_without_branches(self._index, draft, list(receipts), Sums.merge(shares))
            return entry.wire_bytes + len(msgspec.json.encode(entry))

        try:
            wire_bytes = self._group.agree("snapshot", upload, commit, patience=2)
        except Exception:
            self._retry_at = draft.number + min(2**self._failures, _LONGEST_RETRY)
            self._failures += 1
            self._remove(draft)
            raise
        self._failures, self._last_snapshot_bytes = 0, wire_bytes
        self.written.append(wire_bytes)
        self.losses.forget(draft.number)
        seconds = time.perf_counter() - start
        if self._exporter:
            self._exporter.done("snapshot", seconds, wire_bytes)
        if self._context.group.rank == 0:
            log.info("Wrote a snapshot of %s: %s bytes in %.3f s", draft.version, f"{wire_bytes:,}", seconds)

    def _remove(self, draft: Draft) -> None:
        """Free the room that a failed snapshot took, which the deltas may need, unless it was committed after all."""
        with contextlib.suppress(RefitError):
            with contextlib.suppress(MissingError):
                if self._history.snapshot(draft.number).manifest.key.startswith(draft.key("")):
                    return
            draft.delete_objects()

    def tidy(self, tip: Tip) -> None:
        """On the leader, after each commit and any call of `snapshot`: look for a hold and lost objects; clean up."""
        self._tip, every = tip, self._retention.keep_every
        if every and tip.entry and tip.entry.number // every > self._marked // every:
            mark = partial(self._mark_milestones, tip.entry)
            self._thread.start(self._logged, mark, "cleanup", "Pinning a milestone failed")
        if not (self._tidying and self._tidying.waiting):
            self._tidying = self._thread.start(self._logged, self._look)
            if self._retention.keep is not None:
                self._tidying = self._thread.start(self._logged, self._clean, "cleanup", "Clean-up failed")

    def _mark_milestones(self, newest: Entry) -> None:
        self._history.log.refresh_floor()
        self._retention.mark_milestones(self._history, newest, self._marked)
        self._marked = newest.number

    def _look(self) -> None:
        tip = self._tip
        assert tip.entry is not None
        if (held := self._history.marks.read().hold) and held != tip.entry:
            log.warning("A rollback holds generators at %s, so %s is not installed.", held.version, tip.entry.version)
        # With a snapshot under way or due there is no need to look, and the tip counts on that snapshot.
        if self._looks and self.idle and not self._failures:
            self.losses.look(tip)

    def _clean(self) -> None:
        history, announcer, retention = self._history, self._session.announcer, self._retention
        start, newest, context = time.perf_counter(), self._tip.entry, self._context
        assert newest is not None
        floor = history.log.refresh_floor()
        if next(retention.starts(history, newest, searched=self._searched), None) is None:
            self._searched = retention.oldest(newest, floor)
            return
        leased = announcer.leased()
        if next(retention.starts(history, newest, [*leased, *history.marks.kept()]), None) is None:
            return
        checksums = context.checksums if self._in_store else None
        cleaned = retention.clean(history, context.store, leased, checksums=checksums)
        announcer.release(cleaned.floor)
        if cleaned.objects:
            seconds = time.perf_counter() - start
            if self._exporter:
                self._exporter.done("cleanup", seconds, cleaned.nbytes)
            log.info("Cleaned up %d version(s): %s bytes in %.3f s", cleaned.versions, f"{cleaned.nbytes:,}", seconds)

    def _logged(self, work: Callable[[], None], activity: str = "", failure: str = "A search failed") -> None:
        """The failure of an `activity` is counted, and logged as a warning; that of a mere search is not."""
        try:
            work()
        except Exception as error:
            level = logging.WARNING if activity else logging.DEBUG
            log.log(level, "%s, and will be tried again: %s", failure, hide_in_urls(str(error)))
            if activity and self._exporter:
                self._exporter.failed(activity)

    def finish(self) -> bool:
        """Wait for all that has been started; False if the deadline passed."""
        return self._thread.start(lambda: None).wait(self._context.timeout_s)

    def restart(self) -> None:
        """Before the chain catches up: a snapshot reads the base, and the history may turn out to be another one."""
        self.finish()
        self._history.log.forget()
        self.losses.forget()
        self._searched = self._retry_at = self._marked = self._last_snapshot_bytes = 0

    def close(self) -> None:
        if not self.finish():
            log.warning("A snapshot or clean-up was abandoned after %g s (timeout_s).", self._context.timeout_s)
        self._thread.close()
