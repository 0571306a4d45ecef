"""What the product uses of `threading`, `queue` and `concurrent.futures`, on the scheduler."""

import concurrent.futures
import queue
from collections import deque
from types import SimpleNamespace

from tests.simulation.scheduler import scheduler


class Semaphore:
    def __init__(self, free=1):
        self._free, self._waiters = free, []

    def acquire(self, blocking=True, timeout=-1):
        seconds = 0 if not blocking else None if timeout == -1 else timeout
        if not (self._free or scheduler.until(lambda: self._free, seconds, self._waiters)):
            return False
        self._free -= 1
        return True

    def release(self):
        self._free += 1
        if self._waiters:
            scheduler.wake(self._waiters)

    def __enter__(self):
        self.acquire()

    def __exit__(self, *_):
        self.release()


class RLock(Semaphore):
    owner, depth = None, 0

    def acquire(self, blocking=True, timeout=-1):
        if self.owner is not scheduler.current and not super().acquire(blocking, timeout):
            return False
        self.owner, self.depth = scheduler.current, self.depth + 1
        return True

    def release(self):
        if self.owner is not scheduler.current:
            scheduler.check_alive()  # a task that was killed in `Condition.wait_for` did not get its lock back
            raise RuntimeError("cannot release un-acquired lock")
        self.depth -= 1
        if not self.depth:
            self.owner = None
            super().release()


class Condition:
    def __init__(self, lock=None):
        self._lock, self._waiters = lock or RLock(), []

    def wait_for(self, predicate, timeout=None):
        deadline = None if timeout is None else scheduler.now + timeout
        while not (found := predicate()) and (deadline is None or scheduler.now < deadline):
            depth, self._lock.depth, waiters = self._lock.depth, 1, self._waiters
            self._lock.release()
            left = None if deadline is None else deadline - scheduler.now
            scheduler.until(lambda old=waiters: self._waiters is not old, left, waiters)
            self._lock.acquire()
            self._lock.depth = depth
        return found

    def notify_all(self):
        scheduler.wake(self._waiters)
        self._waiters = []

    def __enter__(self):
        self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


class Event:
    def __init__(self):
        self._set, self._waiters = False, []

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        scheduler.wake(self._waiters)

    def clear(self):
        self._set = False

    def wait(self, timeout=None):
        return scheduler.until(self.is_set, timeout, self._waiters)


class SimpleQueue:
    __class_getitem__ = classmethod(lambda cls, item: cls)

    def __init__(self):
        self._items, self._waiters = deque(), []

    def put(self, item):
        self._items.append(item)
        scheduler.wake(self._waiters)

    def get(self, timeout=None):
        if not scheduler.until(lambda: self._items, timeout, self._waiters):
            raise queue.Empty
        return self._items.popleft()

    def get_nowait(self):
        return self.get(0)


class Thread:
    def __init__(self, target, name=None, daemon=None):
        self._target = target

    def start(self):
        self._task = scheduler.spawn(self._target)

    def join(self, timeout=None):
        self._task.join(timeout)

    def is_alive(self):
        return not self._task.done


class Future(concurrent.futures.Future):
    def result(self, timeout=None):
        wait([self], timeout)
        return super().result(0)


def wait(futures, timeout=None):
    if pending := [future for future in futures if not future.done()]:
        waiters = []
        for future in pending:
            future.add_done_callback(lambda _: scheduler.wake(waiters))
        scheduler.until(lambda: all(future.done() for future in pending), timeout, waiters)
    done = [future for future in futures if future.done()]
    return SimpleNamespace(done=done, not_done=[future for future in futures if future not in done])


class Executor(concurrent.futures.Executor):
    def __init__(self, workers, name=None):
        self._free, self._queue, self._process = workers, deque(), scheduler.current.process

    def submit(self, function, *arguments):
        self._queue.append((future := Future(), function, arguments))
        self._start()
        return future

    def _start(self):
        if self._free:
            self._free -= 1
            scheduler.spawn(self._work, self._process)

    def _work(self):
        while self._queue:
            future, function, arguments = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)
        self._free += 1

    def shutdown(self, wait=True, cancel_futures=False):
        for future, *_ in self._queue if cancel_futures else ():
            future.cancel()


class InlineExecutor(Executor):
    """Works in the caller's task, where another would add cost and no new order of events."""

    def _start(self):
        self._work()
