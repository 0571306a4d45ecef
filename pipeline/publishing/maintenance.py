"""Work beside the deltas: snapshots for late joiners, and clean-up. Its failures never fail a publish."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from refit.pipeline.errors import ConfigError
from refit.pipeline.graph.graph import Node, Scope
from refit.pipeline.graph.runner import Run, Values
from refit.pipeline.graph.session import Session
from refit.pipeline.history.commit import commit
from refit.pipeline.history.draft import Draft, Receipt
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.history import History
from refit.pipeline.history.retention import Retention
from refit.pipeline.history.route import HOPS_IN_A_WHOLE
from refit.pipeline.memory.chunk import Sums
from refit.pipeline.memory.digest import digest_pieces
from refit.pipeline.publishing.base import Base, Frozen
from refit.pipeline.publishing.chain import Tip
from refit.pipeline.runtime.metrics import Metrics
from refit.pipeline.runtime.pools import ThreadPools, submit
from refit.pipeline.runtime.spool import Spool

log = logging.getLogger("refit")

_MODES = ("beside", "inline", "never")
_TRIVIAL_BYTES, _TRIVIAL_HOPS = 1 << 20, 16  # no replay this small and this short is worth a snapshot
_SNAPSHOT_MEMORY_BYTES = 32 << 20  # nobody waits for a snapshot, so it goes through the disk
_IN_FLIGHT_S = 3600  # clean-up runs beside the next version's upload, which must not look like debris


@dataclass(frozen=True)
class Snapshots:
    mode: str = "beside"  # the deltas, in the background; "inline", as versions of the chain; or "never"
    every: int = HOPS_IN_A_WHOLE  # the longest chain, counting its whole version

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise ConfigError(f"snapshot.mode is {self.mode!r}; it must be one of {', '.join(_MODES)}.")
        if type(self.every) is not int or self.every < 1:
            raise ConfigError(f"snapshot.every is {self.every!r}; it must be a whole number from 1 up.")

    def due_inline(self, tip: Tip) -> bool:
        return self.mode == "inline" and tip.hops + 1 >= self.every

    def due_beside(self, tip: Tip) -> bool:
        if self.mode != "beside" or tip.entry is None or not tip.hops:
            return False
        whole_bytes = tip.whole_bytes or tip.entry.total_bytes
        trivial = tip.replay_bytes <= _TRIVIAL_BYTES and tip.hops < _TRIVIAL_HOPS
        return tip.hops >= self.every or (tip.replay_bytes > whole_bytes and not trivial)


class Maintenance:
    """One background thread, so that clean-up never meets this publisher's own unfinished snapshot."""

    def __init__(self, session: Session, nodes: Mapping[str, Node], retention: Retention) -> None:
        self._session, self._context = session, session.context
        self._retention = replace(retention, grace_s=max(retention.grace_s, _IN_FLIGHT_S))
        self._history = History(self._context.catalog, self._context.workers)
        self._group = self._context.group.channel("snapshot")
        self._thread = ThreadPoolExecutor(1, "refit-upkeep") if self._context.workers.count else None
        self._snapshot: Future[None] | None = None
        self._cleaning: Future[None] | None = None
        self._newest: Entry | None = None
        self._searched = 0  # the oldest kept entry when clean-up last found nothing to start from
        self._failures = self._retry_at = 0  # snapshots that failed in a row, and the entry after which to try again
        needed = {"upload", "diff", "encode"}
        for node in reversed(
            list(nodes.values())
        ):  # a user's other branches see each version once, not its snapshot too
            needed |= {source for _, source in node.inputs} if node.name in needed else set()
        self._nodes = {name: node for name, node in nodes.items() if name in needed and node.scope < Scope.VERSION}

    @property
    def idle(self) -> bool:
        return self._snapshot is None or self._snapshot.done()

    @property
    def snapshot_failed(self) -> bool:
        """Whether to try again now. Each try may leave a model's worth of debris, so they come ever more rarely."""
        return self._failures > 0 and self._newest is not None and self._newest.number >= self._retry_at

    def snapshot(self, base: Base, draft: Draft) -> None:
        """Every rank calls this at the same version, before its base moves on."""
        spool = Spool(min(self._context.memory_bytes, _SNAPSHOT_MEMORY_BYTES), self._context.spill_dir)
        base.frozen = Frozen(base, spool)
        self._snapshot = self._start(f"The snapshot of {draft.version}", partial(self._write, base, draft, spool))

    def _write(self, base: Base, draft: Draft, spool: Spool) -> None:
        frozen, grid, sums = base.frozen, draft.grid, list[Sums]()
        assert frozen is not None
        run = Run(self._nodes, draft, spool, Metrics())

        def check(chunk: int, values: Values) -> None:
            """Digest what a reader will decode, not what went in."""
            data, pieces = np.frombuffer(values["encode"].data, np.uint8), grid.pieces_of(chunk)
            whole = self._session.stages["encode"].decode(data, int(grid.sizes[chunk]), int(grid.widths[chunk]), None)
            sums.append(Sums(pieces[:, 0], digest_pieces(pieces, whole.values)))

        def local() -> tuple[Receipt, Sums]:
            try:
                jobs = ((chunk, partial(frozen.read, chunk)) for chunk in range(len(grid)))
                quiet = replace(self._context, progress=lambda activity, done, total: None)
                run.chunks(jobs, quiet, ThreadPools(0, self._context.timeout_s), None, check, eager=True)
            finally:
                base.frozen = None
            return run.rank()["upload"], Sums.merge(sums)

        def decide(ranks: list[tuple[Receipt, Sums]]) -> None:
            digests = Sums.merge([own for _, own in ranks]).by_tensor(len(draft.layout.schema))
            commit(self._history, draft, [receipt for receipt, _ in ranks], digests, {})

        try:
            self._group.agree("snapshot", local, decide, patience=2)
        except Exception:
            self._retry_at = draft.number + min(2**self._failures, HOPS_IN_A_WHOLE) - 1
            self._failures += 1
            raise
        self._failures = 0

    def clean(self, newest: Entry) -> None:
        """On the leader, after each commit."""
        self._newest = newest
        waiting = self._cleaning and not (self._cleaning.running() or self._cleaning.done())
        if self._retention.keep is not None and not waiting:
            self._cleaning = self._start("Clean-up", self._clean)

    def _clean(self) -> None:
        history, announcer = self._history, self._session.announcer
        retention, newest, context = self._retention, self._newest, self._context
        assert newest is not None
        floor = history.log.refresh_floor()
        if next(retention.starts(history, newest, searched=self._searched), None) is None:
            self._searched = retention.oldest(newest, floor)
        elif next(retention.starts(history, newest, leased := announcer.leased()), None) is not None:
            announcer.release(retention.clean(history, context.store, leased, checksums=context.checksums).floor)

    def _start(self, what: str, task: Callable[[], None]) -> Future[None]:
        def logged() -> None:
            try:
                task()
            except Exception as error:
                log.warning("%s failed, and will be tried again after a later version: %s", what, error)

        return submit(self._thread, logged)

    def finish(self) -> bool:
        """Wait for what has been started; False if the deadline passed."""
        return not wait([task for task in (self._snapshot, self._cleaning) if task], self._context.timeout_s).not_done

    def close(self) -> None:
        if not self.finish():
            log.warning("A snapshot or clean-up was abandoned after %g s (timeout_s).", self._context.timeout_s)
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)
