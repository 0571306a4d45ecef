"""Handing work to other threads and waiting for it, from a thread that Ctrl-C may interrupt.

`concurrent.futures`, `Thread.start`, `Event` and `Semaphore` take their locks in Python code. A signal's handler can
raise between the taking and the `try`, and the next user of that lock then waits for ever. So here the caller only
makes calls that are written in C, each of which happens wholly or not at all.
"""

import _thread
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from refit.pipeline.errors import DeadlineError

T = TypeVar("T")
U = TypeVar("U")

IO_THREADS = 64  # started only as they are needed
_FEW_BYTES, _ALONE_S = 512 << 10, 0.004  # under so many changed bytes, one thread works alone for up to so long


class Latch:
    """An event that is set once."""

    def __init__(self) -> None:
        self.done = False
        self._waiters: list[SimpleQueue[None]] = []

    def set(self) -> None:
        self.done = True
        for waiter in self._waiters:
            waiter.put(None)

    def wait(self, timeout_s: float) -> bool:
        self._waiters.append(waiter := SimpleQueue[None]())
        if not self.done:
            with suppress(Empty):
                waiter.get(timeout=min(max(timeout_s, 0), threading.TIMEOUT_MAX / 2))
        return self.done


class Task(Latch, Generic[U]):
    """A call that is made at most once. It is `done` once the call has ended, or was cancelled."""

    _value: U

    def __init__(self, call: Callable[[], U]) -> None:
        super().__init__()
        self._state: dict[str, Any] = {"call": call}  # of `run` and `cancel`, the first to set "begun" decides
        self._error: BaseException | None = None

    @property
    def waiting(self) -> bool:
        return "begun" not in self._state

    def run(self, caught: type[BaseException] = BaseException) -> None:
        if self._state.setdefault("begun", True) and (call := self._state.pop("call", None)):
            try:
                self._value = call()
            except caught as error:
                self._error = error
            del call
            self.set()
            del self  # else the error's traceback and the task keep each other, and the chunks, alive

    def cancel(self) -> bool:
        """False if the call has begun."""
        if self._state.setdefault("begun", False):
            return False
        self._error = CancelledError()
        self.set()
        return True

    def result(self, timeout_s: float) -> U:
        if not (self.done or self.wait(timeout_s)):
            raise late(timeout_s)
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            del self


def backoff_s(failures: int, first_s: float, most_s: float) -> float:
    """The pause after so many failures in a row, which doubles with each."""
    return min(first_s * 2 ** min(failures - 1, 32), most_s)


def late(timeout_s: float) -> DeadlineError:
    return DeadlineError(f"A worker thread did not finish its task in {timeout_s:g} s (timeout_s).")


def drain(tasks: Collection[Task[Any]], timeout_s: float, deadline: float | None = None) -> None:
    """Cancel what has not begun and wait for the rest, so that no task outlives the memory that it uses."""
    deadline = deadline or time.monotonic() + timeout_s
    try:
        for task in [task for task in tasks if not task.cancel()]:
            if not task.wait(deadline - time.monotonic()):
                raise late(timeout_s)
    except (KeyboardInterrupt, SystemExit):  # an undo may come next, and must not meet a write
        drain(tasks, timeout_s, deadline)
        raise


def start_thread(name: str, target: Callable[[], object]) -> None:
    """A thread that Python waits for at exit. A bare thread starts it, because signals reach only the main one."""
    starting = Task(threading.Thread(target=target, name=name, daemon=False).start)
    _thread.start_new_thread(starting.run, ())
    starting.result(threading.TIMEOUT_MAX)


class Threads:
    """At most `count` threads, started as they are needed, which take tasks in order.

    With none, the caller's thread does the work, as it does after `close` and once the interpreter is exiting.
    """

    def __init__(self, count: int, name: str) -> None:
        self.count, self._name = count, name
        self._queue: SimpleQueue[Task[Any] | None] = SimpleQueue()
        self._vacant, self._idle = [None] * count, deque[None](maxlen=count)  # an item for each such thread
        if count and not _exiting:
            _open.add(self._queue)
            self._end = weakref.finalize(self, _end, self._queue)

    @property
    def open(self) -> bool:
        return self._queue in _open

    def start(self, function: Callable[..., U], *args: Any) -> Task[U]:
        task = Task(partial(function, *args))
        if not (self.offer(task) and self.open):
            task.run(Exception)
        return task

    def offer(self, task: Task[Any]) -> bool:
        """Give the task to a thread, if there can be one."""
        if not self.open:
            return False
        try:
            self._idle.pop()
        except IndexError:
            if self._vacant:
                try:
                    start_thread(self._name, partial(_serve, self._queue, self._vacant, self._idle))
                except RuntimeError:  # the system has no more threads
                    if len(self._vacant) == self.count:
                        return False
        self._queue.put(task)
        return True

    def close(self) -> None:
        """Drop the tasks that have not begun, and do not wait for the others."""
        if self.open:
            _open.discard(self._queue)
            with suppress(Empty):
                while task := self._queue.get_nowait():
                    task.cancel()
            self._queue.put(None)
            self._end.detach()  # Python drops a Ctrl-C that lands in a finalizer


def _serve(queue: "SimpleQueue[Task[Any] | None]", vacant: list[None], idle: deque[None]) -> None:
    """A thread takes its own place, so that no interrupt of the caller can lead to one thread too many."""
    try:
        vacant.pop()
    except IndexError:
        return
    while task := queue.get():
        task.run()
        del task
        idle.append(None)
    queue.put(None)  # for the next thread


def _end(queue: "SimpleQueue[Task[Any] | None]") -> None:
    _open.discard(queue)
    queue.put(None)


def _end_all() -> None:
    """Python is about to join the threads, which first finish what they were given."""
    global _exiting
    _exiting = True
    for queue in list(_open):
        _end(queue)


_open: set["SimpleQueue[Task[Any] | None]"] = set()
_exiting = False
threading._register_atexit(_end_all)  # type: ignore[attr-defined]  # as `concurrent.futures` does; `atexit` is too late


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

    def map_changes(self, function: Callable[[T], U], items: Sequence[T], changed_bytes: int) -> list[U]:
        """`map`, for work that usually follows the size of a change.

        On a small one, threads would mostly wait for each other's GIL, so they join only if the work proves long.
        """
        results, until = list[U](), time.perf_counter() + _ALONE_S
        while changed_bytes < _FEW_BYTES and len(results) < len(items) and time.perf_counter() < until:
            results.append(function(items[len(results)]))
        return results + self.map(function, items[len(results) :])

    def map_io(self, function: Callable[[T], U], items: Sequence[T], width: int = 16) -> list[U]:
        """Wait on a store with `width` threads. Small requests, whose cost is their latency, can take `IO_THREADS`."""
        return self._spread(self._io, width, function, items)

    def start(self, function: Callable[..., U], *args: Any) -> Task[U]:
        return self._cpu.start(function, *args)

    def start_io(self, function: Callable[..., U], *args: Any) -> Task[U]:
        return self._io.start(function, *args)

    def drain(self, tasks: Collection[Task[Any]]) -> None:
        drain(tasks, self.timeout_s)

    def _spread(self, pool: Threads, count: int, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """After a failure no further item starts, and the first error is raised once all threads have stopped.

        That includes an interrupt of the caller at any line: an undo may come next, and must not meet a write.
        """
        results: list[Any] = [None] * len(items)
        errors: list[BaseException] = []
        waiting = enumerate(list(items))  # all threads take from it, which is safe because it is written in C

        def work() -> None:
            for number, item in waiting:
                results[number] = function(item)

        def work_as_helper() -> None:
            try:
                work()
            except BaseException as error:
                deque(waiting, maxlen=0)
                errors.append(error)

        def stop() -> None:
            deque(waiting, maxlen=0)
            drain(helpers, self.timeout_s)  # this also covers any helper that an interrupt kept from being offered

        helpers = [Task(work_as_helper) for _ in range(min(count, len(items)) - 1 if pool.open else 0)]
        try:
            try:
                for helper in helpers:
                    pool.offer(helper)
                work()
            finally:
                stop()
            if errors:
                raise errors[0]
        except DeadlineError:  # `stop` has run, and a stuck helper gets no second deadline
            raise
        except BaseException:  # a signal's handler may raise anything, before or while `stop` waits
            stop()
            raise
        finally:
            errors.clear()  # else the traceback and this frame keep each other, and the chunks, alive
        return results

    def close(self) -> None:
        self._cpu.close()
        self._io.close()


class Turns:
    """A re-entrant lock with a deadline, which an interrupt at any line cannot leave held."""

    def __init__(self, timeout_s: float, what: str = "this subscriber") -> None:
        self._what = what
        self._timeout_s, self._lock = timeout_s, threading.RLock()
        self._holder: int | None = None

    def take(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` once no other thread is having its turn."""
        if self._holder == threading.get_ident():
            return work(*arguments)
        try:
            try:
                if not self._lock.acquire(timeout=self._timeout_s):
                    raise DeadlineError(f"Another thread has been using {self._what} for over {self._timeout_s:g} s.")
                self._holder = threading.get_ident()
                result = work(*arguments)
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
