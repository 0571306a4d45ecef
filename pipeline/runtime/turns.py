"""A lock for code that Ctrl-C may interrupt."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from refit.pipeline.errors import DeadlineError

T = TypeVar("T")


class Turns:
    """A re-entrant lock with a deadline, which an interrupt at any line cannot leave held."""

    def __init__(self, timeout_s: float, what: str = "this subscriber") -> None:
        self._what = what
        self._timeout_s, self._lock = timeout_s, threading.RLock()
        self._holder: int | None = None

    def take(self, work: Callable[[], T]) -> T:
        """Run `work` once no other thread is having its turn."""
        if self._holder == threading.get_ident():
            return work()
        try:
            try:
                if not self._lock.acquire(timeout=self._timeout_s):
                    raise DeadlineError(f"Another thread has been using {self._what} for over {self._timeout_s:g} s.")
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
