"""The install transaction: pause, write, prove, refresh and resume, or undo. Its order is fixed.

An exception can arrive at any line, the undo included. So each step first records the worst that it may leave behind
(out of service, then no proven version), and takes that back only once the opposite is known.
"""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from refit.pipeline.contracts.engine import Change
from refit.pipeline.errors import ConflictError, InstallError, InstallMemoryError, RefitError
from refit.pipeline.graph.session import Session
from refit.pipeline.history.manifest import Version
from refit.pipeline.patching.builder import Prepared, add_up, prove
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.subscribing.live_weights import LiveWeights


@dataclass(frozen=True, eq=False)
class PendingInstall:
    """A checked patch, and the state of the weights that it was made for."""

    prepared: Prepared
    tiles: np.ndarray  # the digests of this rank's tiles before the install
    digests: np.ndarray  # the digests of the tensors before the install, over all ranks
    drifted: tuple[str, ...]
    serial: int  # `Proven.serial` when it was staged
    seconds: float  # spent staging


class Update:
    """A version that has been fetched and checked. It can be installed once, on the weights that it was staged for."""

    def __init__(self, pending: PendingInstall, install: Callable[[PendingInstall], InstallReport]) -> None:
        self.entry = pending.prepared.request.target.entry
        self.version: str = self.entry.version
        self._pending: PendingInstall | None = pending
        self._install = install
        # Not `__del__`, which would also run after every install, and Python drops a Ctrl-C that lands in one.
        self._close = weakref.finalize(self, pending.prepared.patch.close)
        self._close.atexit = False

    def install(self) -> InstallReport:
        """Pause the engine, write, prove and resume. If that fails, the old weights are put back."""
        pending, self._pending = self._pending, None
        if pending is None:
            raise ConflictError(
                f"install: this update to {self.version} was already installed or discarded. Stage again."
            )
        try:
            return self._install(pending)
        finally:
            self._close()

    def discard(self) -> None:
        """Free what it holds. Dropping the update does the same."""
        pending, self._pending = self._pending, None
        if pending:
            self._close()


class Transaction:
    """One attempt to install a pending patch. Every rank runs it, and all come to the same end."""

    def __init__(self, pending: PendingInstall, live: LiveWeights, session: Session) -> None:
        self._pending, self._live, self._engine = pending, live, live.engine
        self._patch, self._request = pending.prepared.patch, pending.prepared.request
        self._target, self._memory = self._request.target, self._request.rank_memory
        self._transfer, self._install = session.transferer, session.installer
        self._group, self._workers = session.context.group, session.context.workers
        self._before = live.proven
        # An engine that is out of service may hold anything, so all its tensors count as changed.
        self._names = self._memory.names((pending.digests != self._target.digests) | (not self._before.in_service))

    def run(self) -> InstallReport:
        start, live, target = time.perf_counter(), self._live, self._target
        self._group.each("install", self._check_base)
        try:
            with self._transfer.rewriting():
                paused = time.perf_counter()
                try:
                    tiles = self._pause_and_write()
                    with self._request.metrics.timing("refresh"):
                        self._group.each("install", lambda: self._refresh(target))
                    live.record(entry=target.entry, held=target, tiles=tiles)
                except BaseException as error:
                    outcome = self._undo()
                    if not isinstance(error, Exception):
                        raise
                    message = f"install: {target.entry.version} failed: {_cause(error)}. {outcome}"
                    raise self._failure(error, message) from error
                self._resume()
                resumed = time.perf_counter()
        finally:
            if live.entry:
                self._transfer.serving(live.entry, self._memory)
        return self._report(time.perf_counter() - start, resumed - paused)

    def _check_base(self) -> None:
        if self._pending.serial != self._before.serial:
            why = "another update was installed, or the weights were found to have drifted, after it was staged"
        elif self._live.moved(self._memory, self._engine.shards(self._memory.schema)):
            why = "the model's tensors were moved or replaced after it was staged"
        else:
            return
        raise ConflictError(f"install: {self._request.version} is refused: {why}. Nothing was written; stage again.")

    def _pause_and_write(self) -> np.ndarray:
        """Gives the new digests of this rank's tiles."""
        memory, patch = self._memory.memory, self._patch
        changes = None if self._install.check_result else patch.changes
        tiles: np.ndarray

        def write() -> np.ndarray | None:
            nonlocal tiles
            self._live.record(in_service=False)
            self._engine.pause()
            self._forget_version()
            memory.settle()
            with self._request.metrics.timing("install", patch.changed_bytes):
                self._install.write_patch(patch, self._request)
                memory.settle()
            tiles = memory.measure(self._workers) if changes is None else self._pending.tiles + changes
            return self._memory.share(tiles) if changes is None else None

        def decide(shares: list[np.ndarray | None]) -> None:
            if measured := [share for share in shares if share is not None]:
                prove(self._memory, self._target, measured, "live memory")

        self._group.agree("install", write, decide)
        return tiles

    def _forget_version(self) -> None:
        self._live.record(entry=None, tiles=None, serial=self._before.serial + 1, in_service=False)

    def _refresh(self, version: Version | None) -> None:
        torch.clear_autocast_cache()  # it has casts of the old weights
        files = (lambda: self._live.history.files(version)) if version else dict
        self._engine.refresh(Change(version.entry.version if version else None, self._names, files))

    def _resume(self) -> None:
        try:
            self._group.each("install", self._engine.resume)
        except BaseException as error:
            self._forget_version()
            if not isinstance(error, Exception):
                raise
            message = (
                f"install: the weights are in place, but the engine did not resume: {_cause(error)}. It is out of "
                "service until a sync succeeds."
            )
            raise self._failure(error, message) from error
        self._live.record(in_service=True)

    def _undo(self) -> str:
        """Put the old bits back and prove them. Says how the engine is left."""
        before = self._before

        def restore() -> np.ndarray:
            self._install.undo_patch(self._patch, self._request)
            return self._memory.share(self._memory.memory.measure(self._workers))

        self._forget_version()
        self._live.record(held=before.held)
        try:
            intact = np.array_equal(self._group.agree("undo", restore, add_up), self._pending.digests)
            if not before.in_service:
                return "The engine is still out of service."
            self._group.each("undo", lambda: self._refresh(before.held if before.entry and intact else None))
            self._group.each("undo", self._engine.resume)
        except Exception as error:
            return f"Going back failed too ({_cause(error)}): the engine is out of service until a sync succeeds."
        if not intact:
            self._live.record(in_service=True)
            return "Our writes were undone, but something else has changed the weights; the next sync repairs them."
        self._live.proven = before
        version = before.entry.version if before.entry else "the weights that it had"
        return f"The engine is wholly at {version}, and serving."

    def _failure(self, cause: Exception, message: str) -> RefitError:
        if isinstance(cause, ConflictError) and self._live.proven.in_service:  # staging again is the cure
            return ConflictError(message)
        return InstallMemoryError(message) if isinstance(cause, MemoryError) else InstallError(message)

    def _report(self, seconds: float, pause_seconds: float) -> InstallReport:
        pending = self._pending
        return InstallReport(
            version=self._request.version,
            total_bytes=self._memory.schema.total_bytes,
            changed_bytes=pending.prepared.changed_bytes,
            wire_bytes=pending.prepared.wire_bytes,
            wire_seconds=self._request.wire_seconds,
            seconds=pending.seconds + seconds,
            pause_seconds=pause_seconds,
            repaired=pending.drifted,
            metadata=self._request.target.entry.metadata,
            _metrics=self._request.metrics,
        )


def _cause(error: Exception) -> str:
    text = str(error).rstrip(".")
    return text if type(error).__module__.startswith("refit.") else f"{type(error).__name__}: {text}"
