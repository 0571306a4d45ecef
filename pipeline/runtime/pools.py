"""Threads: some for kernels, which release the GIL, and more for waiting on stores."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

from refit.pipeline.runtime.threads import Task, Threads, drain, late

T = TypeVar("T")
U = TypeVar("U")
IO_THREADS = 64  # started only as they are needed


def default_count() -> int:
    """Past eight threads, memory bandwidth is the limit, and the trainer has other uses for its cores."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 8)


class ThreadPools:
    """With `count=0` everything runs in the caller's thread."""

    def __init__(self, count: int, timeout_s: float) -> None:
        self.count, self.timeout_s = count, timeout_s
        self._cpu, self._io = Threads(count, "refit-cpu"), Threads(IO_THREADS if count else 0, "refit-io")

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """Compute on `count` threads, the caller's among them."""
        return self._spread(self._cpu, self.count, function, items)

    def map_io(self, function: Callable[[T], U], items: Sequence[T], width: int = 16) -> list[U]:
        """Wait on a store with `width` threads. Small requests, whose cost is their latency, can take `IO_THREADS`."""
        return self._spread(self._io, width, function, items)

    def start(self, function: Callable[..., U], *args: Any) -> Task[U]:
        return self._cpu.start(function, *args)

    def start_io(self, function: Callable[..., U], *args: Any) -> Task[U]:
        return self._io.start(function, *args)

    def result(self, task: Task[U]) -> U:
        return task.result(self.timeout_s)

    def drain(self, tasks: Collection[Task[Any]]) -> None:
        drain(tasks, self.timeout_s)

    def _spread(self, pool: Threads, count: int, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """After a failure no further item starts, and the first error is raised once all threads have stopped.

        That includes an interrupt of the caller at any line: an undo may come next, and must not meet a write.
        """
        work = _SharedWork(function, items, min(count, len(items)) - 1 if pool.open else 0)
        try:
            for gate in work.gates:
                pool.offer(Task(partial(work.help, gate)))
            work.run()
            work.stop(self.timeout_s)
            if work.errors:
                raise work.errors[0]
        except BaseException:
            work.stop(self.timeout_s)
            work.errors.clear()  # else the traceback and this frame keep each other, and the chunks, alive
            raise
        return work.results

    def close(self) -> None:
        self._cpu.close()
        self._io.close()


class _SharedWork:
    """The items of one `map`. A helper thread works only while it holds its gate, and `stop` takes all gates for good.

    So the caller need not know which helpers it had submitted when it was interrupted.
    """

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any], helpers: int) -> None:
        self.results: list[Any] = [None] * len(items)
        self.errors: list[BaseException] = []
        self.gates = [threading.RLock() for _ in range(helpers)]  # re-entrant, so that `stop` can be repeated
        self._function, self._waiting = function, deque(enumerate(items))
        self._deadline: float | None = None

    def run(self) -> None:
        while True:
            try:
                number, item = self._waiting.popleft()
            except IndexError:
                return
            self.results[number] = self._function(item)

    def help(self, gate: "threading.RLock") -> None:
        if gate.acquire(blocking=False):
            try:
                self.run()
            except BaseException as error:
                self._waiting.clear()
                self.errors.append(error)
            finally:
                gate.release()

    def stop(self, timeout_s: float) -> None:
        """Drop the items that have not begun, and wait for the others, through any further Ctrl-C."""
        try:
            self._waiting.clear()
            self._deadline = self._deadline or time.monotonic() + timeout_s
            for gate in self.gates:
                if not gate.acquire(timeout=min(max(self._deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)):
                    raise late(timeout_s)
        except KeyboardInterrupt:
            self.stop(timeout_s)
            raise
