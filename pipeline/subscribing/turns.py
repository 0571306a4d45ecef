"""How threads share one subscriber: they take turns, and hand each other updates."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from refit.pipeline.errors import ConflictError, DeadlineError
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.subscribing.transaction import PendingInstall

T = TypeVar("T")


class Update:
    """A version that has been fetched and checked. It can be installed once, on the weights that it was staged for."""

    _pending: PendingInstall | None = None

    def __init__(self, pending: PendingInstall, install: Callable[[PendingInstall], InstallReport]) -> None:
        self._pending, self._install = pending, install
        self.entry = pending.prepared.request.target.entry
        self.version: str = self.entry.version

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
            pending.prepared.patch.close()

    def discard(self) -> None:
        """Free what it holds. Dropping the update does the same."""
        pending, self._pending = self._pending, None
        if pending:
            pending.prepared.patch.close()

    def __del__(self) -> None:
        self.discard()


class Turns:
    """A re-entrant lock with a deadline, which an interrupt at any line cannot leave held."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._lock = timeout_s, threading.RLock()
        self._holder: int | None = None

    def take(self, work: Callable[[], T]) -> T:
        """Run `work` once no other thread is having its turn."""
        if self._holder == threading.get_ident():
            return work()
        try:
            try:
                if not self._lock.acquire(timeout=self._timeout_s):
                    raise DeadlineError(
                        f"Another thread has been using this subscriber for over {self._timeout_s:g} s."
                    )
                self._holder = threading.get_ident()
                result = work()
            finally:
                self._release()
        except BaseException:
            self._release()  # the first try may itself have been interrupted
            raise
        return result

    def _release(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = None
        with suppress(RuntimeError):  # this thread does not hold it
            self._lock.release()
