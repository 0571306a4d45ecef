"""Processes, threads and a clock that a seed controls.

Only one task runs at a time, and it runs until it waits. The seed then picks the next, and the clock jumps once all are
waiting. Each task has a real thread, only because that is how Python keeps a stack.
"""

import _thread
import heapq
import math
from itertools import count

from tests.faults import Crash

_TICK_S = 1e-6  # a wait ends just after its deadline, as on a real clock


class Process:
    def __init__(self, name):
        self.name, self.dead, self.frozen_until = name, False, 0.0
        self.tasks = {}  # as an ordered set
        self.mourners = []  # tasks to wake when it dies
        scheduler.processes[self] = None

    def kill(self):
        """Its tasks get `Crash` at whatever they do next that another process could see."""
        self.dead = True
        for task in self.tasks:
            scheduler.wake_task(task)
        scheduler.wake(self.mourners)


class Task:
    def __init__(self, process, work):
        self.process, self.work, self.done, self.joiners = process, work, False, []
        self.gate = None  # the lock that its thread blocks on, from when it first runs
        self.wait = None  # the number of the wait that it is in

    def join(self, timeout=None):
        return scheduler.until(lambda: self.done, timeout, self.joiners)


class Scheduler:
    def __init__(self):
        self._spare = []  # the gates of threads that have no task

    def reset(self, random):
        """The caller becomes the first task."""
        self.random, self.now, self.failure, self.processes = random, 1000.0, None, {}
        self._ready, self._timers, self._waits = [], [], count()
        self.current = self._first = Task(Process("driver"), None)
        self.current.gate = _closed_gate()

    def fail(self, error):
        """Kept here, and raised in the first task, because the product may catch what is raised in its threads."""
        self.failure = self.failure or error
        self.wake_task(self._first)

    def check_alive(self):
        if self.current.process.dead:
            raise Crash

    def spawn(self, work, process=None):
        task = Task(process or self.current.process, work)
        task.process.tasks[task] = None
        self._ready.append(task)
        return task

    def wake_task(self, task):
        if task.wait is not None:
            task.wait = None
            self._ready.append(task)

    def wake(self, waiters):
        for task, wait in waiters:
            if task.wait == wait:
                self.wake_task(task)
        waiters.clear()

    def sleep(self, seconds):
        self.until(lambda: False, max(seconds, _TICK_S))

    def until(self, condition, timeout=None, *queues):
        """Wait for `condition`, which is looked at whenever one of the `queues` is woken. Gives its last value."""
        task, deadline = self.current, math.inf if timeout is None else self.now + timeout
        while not (found := condition()) and self.now < deadline:
            self.check_alive()
            self._park(task, deadline, queues)
            while task.process.frozen_until > self.now and not task.process.dead:
                self._park(task, task.process.frozen_until, ())
            self.check_alive()
            if self.failure and task is self._first:
                raise self.failure
        return found

    def end(self):
        """Kill every process, and let its tasks unwind."""
        for process in list(self.processes)[1:]:
            process.kill()
        while self._ready:
            self._park(self._first, self.now, ())
        assert not any(process.tasks for process in self.processes), "a task has outlived its process"

    def _park(self, task, deadline, queues):
        task.wait = next(self._waits)
        for queue in queues:
            queue.append((task, task.wait))
        if deadline < math.inf:
            heapq.heappush(self._timers, (deadline + _TICK_S, task.wait, task))
        if self._choose() is not task:
            self._hand_over()
            task.gate.acquire()

    def _choose(self):
        while not self._ready:
            when, wait, task = heapq.heappop(self._timers)  # the first task never waits without a deadline
            if task.wait == wait:
                self.now = max(self.now, when)
                self.wake_task(task)
        self.current = self._ready.pop(int(self.random.random() * len(self._ready)))
        return self.current

    def _hand_over(self):
        task = self.current
        if task.gate is None and not self._spare:
            task.gate = _closed_gate()
            _thread.start_new_thread(self._work, (task.gate,))
        task.gate = task.gate or self._spare.pop()
        task.gate.release()

    def _work(self, gate):
        while gate.acquire():
            self._run(self.current)
            self._spare.append(gate)
            self._choose()
            self._hand_over()

    def _run(self, task):
        try:
            self.check_alive()
            self.sleep(task.process.frozen_until - self.now) if task.process.frozen_until > self.now else None
            task.work()
        except BaseException as error:
            if not task.process.dead:
                self.fail(error)
        task.done, task.work = True, None
        del task.process.tasks[task]
        self.wake(task.joiners)


def _closed_gate():
    gate = _thread.allocate_lock()
    gate.acquire()
    return gate


scheduler = Scheduler()
