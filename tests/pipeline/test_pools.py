import itertools
import signal
import sys
import threading
import time
from contextlib import closing

import pytest

from refit.pipeline.errors import DeadlineError
from refit.pipeline.runtime import pools
from refit.pipeline.runtime.pools import ThreadPools


def interrupt_at(line):
    """A trace function that raises KeyboardInterrupt at the so-manieth line that this thread runs in the pools."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == pools.__file__ else None

    return trace


def test_no_thread_works_on_after_a_map_is_interrupted_at_any_line():
    def work(ended):
        time.sleep(0.001 if threading.current_thread() is threading.main_thread() else 0.004)
        ended.append(time.perf_counter())

    raised = []
    with closing(ThreadPools(3, 10)) as workers:
        for line in itertools.count():
            ended, before = [], sys.gettrace()
            sys.settrace(interrupt_at(line))
            try:
                workers.map(work, [ended] * 4)
                break
            except KeyboardInterrupt:
                raised.append((time.perf_counter(), ended))
            finally:
                sys.settrace(before)
        time.sleep(0.02)
        assert workers.map(abs, [-1, -2, -3]) == [1, 2, 3]
    assert len(raised) > 20
    assert [line for line, (moment, ended) in enumerate(raised) if max(ended, default=0) > moment] == []


def test_a_map_waits_for_its_helper_through_several_interrupts():
    began, ended = threading.Event(), []

    def work(_):
        if threading.current_thread() is threading.main_thread():
            return began.wait(10)
        began.set()
        for _ in range(3):
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        return ended.append(True)

    with closing(ThreadPools(2, 10)) as workers, pytest.raises(KeyboardInterrupt):
        workers.map(work, range(2))
    assert ended


def test_a_helpers_error_reaches_the_caller_and_a_stuck_helper_meets_the_deadline():
    both, release = threading.Barrier(2, timeout=10), threading.Event()

    def in_helper(action):
        both.wait()
        return threading.current_thread() is threading.main_thread() or action()

    with closing(ThreadPools(2, 10)) as workers, pytest.raises(ZeroDivisionError):
        workers.map(in_helper, [lambda: 1 / 0] * 2)
    with closing(ThreadPools(2, 0.05)) as workers, pytest.raises(DeadlineError, match="timeout_s"):
        workers.map(in_helper, [lambda: release.wait(10)] * 2)
    release.set()


def test_with_no_threads_the_caller_does_all():
    workers = ThreadPools(0, 10)
    for spread in (workers.map, workers.map_io):
        assert spread(lambda _: threading.get_ident(), range(3)) == [threading.get_ident()] * 3
