import itertools
import signal
import sys
import threading
import time
from concurrent.futures import CancelledError
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch

import refit
from refit.pipeline.errors import DeadlineError
from refit.pipeline.history.history import History
from refit.pipeline.runtime import threads as pools
from refit.pipeline.runtime.threads import ThreadPools, Threads
from refit.stages.backends.stores.directory import DirectoryStore
from tests.interrupts import signalling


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


@pytest.mark.parametrize("error", [SystemExit, TimeoutError])
def test_a_map_waits_for_its_helper_whatever_a_signals_handler_raises_in_the_wait(monkeypatch, error):
    both, release, ended, drain = threading.Barrier(2, timeout=10), threading.Event(), [], pools.drain

    def work(_):
        both.wait()
        if threading.current_thread() is not threading.main_thread():
            ended.append(release.wait(10))

    def interrupted(*_):
        monkeypatch.setattr(pools, "drain", lambda *arguments: release.set() or drain(*arguments))
        raise error

    monkeypatch.setattr(pools, "drain", interrupted)
    with closing(ThreadPools(2, 10)) as workers, pytest.raises(error):
        workers.map(work, range(2))
    assert ended == [True]


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_a_drain_goes_on_waiting_when_a_signal_ends_the_program(error):
    task = Mock(cancel=lambda: False, wait=Mock(side_effect=[error, True]))
    with pytest.raises(error):
        pools.drain([task], 10)
    assert task.wait.call_count == 2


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


def test_a_signal_at_any_moment_leaves_no_lock_held_and_every_thread_of_use():
    def use(workers):
        tasks = [workers.start(time.sleep, 0.001) for _ in range(3)]
        tasks[0].result(10)
        workers.drain(tasks)
        workers.map(time.sleep, [0.001] * 2)

    def both_threads_work(workers):
        both = threading.Barrier(2, timeout=10)
        tasks = [workers.start(both.wait) for _ in range(2)]
        met.extend(sorted(task.result(10) for task in tasks))

    for at in itertools.count():
        with closing(ThreadPools(2, 10)) as workers:
            caught, met = None, []
            try:
                with signalling(KeyboardInterrupt, at) as trace:
                    use(workers)
            except KeyboardInterrupt as error:
                caught = error
            (other := threading.Thread(target=both_threads_work, args=[workers], daemon=True)).start()
            other.join(20)
            assert caught is trace.raised and met == [0, 1], trace.lines[-1]
        if not caught:
            break
    assert at > 50


def test_threads_take_tasks_in_order_and_drop_those_that_have_not_begun_at_close():
    threads, began, release = Threads(1, "test-one"), threading.Event(), threading.Event()
    order = [threads.start(lambda: (threading.get_ident(), time.perf_counter())) for _ in range(20)]
    names, times = zip(*(task.result(10) for task in order), strict=True)
    assert len({*names, threading.get_ident()}) == 2 and sorted(times) == list(times)
    running, dropped = threads.start(lambda: began.set() or release.wait(10)), threads.start(int)
    assert began.wait(10) and dropped.waiting and not running.waiting
    threads.close()
    with pytest.raises(DeadlineError):
        running.result(0.01)
    release.set()
    with pytest.raises(CancelledError):
        dropped.result(0)
    assert running.result(10) and threads.start(threading.get_ident).result(0) == threading.get_ident()


def test_threads_end_once_nothing_refers_to_them():
    thread = Threads(1, "test-dropped").start(threading.current_thread).result(10)
    thread.join(10)
    assert not thread.is_alive()


def test_a_small_change_stays_on_the_callers_thread(monkeypatch):
    monkeypatch.setattr(pools, "_ALONE_S", 60)

    def work(item):
        time.sleep(0.01)  # time enough for another thread to take an item
        return item, threading.get_ident()

    with closing(ThreadPools(2, 30)) as workers:
        assert workers.map_changes(work, range(5), 1000) == [(item, threading.get_ident()) for item in range(5)]


@pytest.mark.parametrize(("changed_bytes", "alone"), [(1000, 1), (1 << 20, 0)])
def test_threads_share_a_large_change_and_a_small_one_that_proves_slow(changed_bytes, alone):
    together = threading.Barrier(2, timeout=30)

    def work(item):
        time.sleep(0.02) if item < alone else together.wait()
        return item

    with closing(ThreadPools(2, 30)) as workers:
        assert workers.map_changes(work, range(alone + 2), changed_bytes) == list(range(alone + 2))


@pytest.mark.parametrize("local", [False, True])
def test_a_look_at_the_log_takes_other_threads_unless_it_is_on_a_local_disk(local, tmp_path, monkeypatch):
    store, readers = DirectoryStore(tmp_path), set()
    store.is_local, real_get = local, store.get

    def slow(call):
        def read(*arguments):
            readers.add(threading.get_ident())
            time.sleep(0.2)  # time enough for another thread to take the next request
            return call(*arguments)

        return read

    monkeypatch.setattr(store, "get", slow(real_get))
    monkeypatch.setattr(store, "list", slow(store.list))
    with closing(ThreadPools(2, 30)) as workers:
        assert History(store, workers).heads().newest is None
    assert (readers == {threading.get_ident()}) == local


def test_a_stuck_read_of_a_small_version_meets_its_deadline_even_on_a_local_disk(tmp_path, monkeypatch):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish({"w": torch.ones(4)})
    released = threading.Event()
    monkeypatch.setattr(DirectoryStore, "is_local", True)
    monkeypatch.setattr(DirectoryStore, "read_into", lambda *_: released.wait(30))
    with refit.subscriber({"w": torch.zeros(4)}, f"uri={tmp_path}", "workers=2", "timeout_s=0.5") as subscriber:
        with pytest.raises(DeadlineError):
            subscriber.sync()
        released.set()
