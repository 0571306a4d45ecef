import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

import refit
from refit.pipeline.publishing.base import Base
from tests.interrupts import signalling, tracing
from tests.tools.publish_sweep import Sweep
from tests.weights import assert_same_bits


@pytest.mark.parametrize(
    ("way", "error", "files"),
    [
        ("publish", KeyboardInterrupt, ["publisher", "base"]),
        ("staged", MemoryError, ["publisher", "chain"]),
        ("async", KeyboardInterrupt, ["publisher"]),
    ],
)
def test_an_exception_at_any_line_damages_nothing_and_the_next_call_works(way, error, files):
    with Sweep(way, workers=1) as sweep:
        lines = sweep.attempt()
        for line in dict.fromkeys(lines):
            if line.startswith(tuple(f"pipeline/publishing/{name}.py" for name in files)):
                sweep.attempt(error, line)
        assert sweep.raised > 15


def test_a_signal_while_work_is_handed_to_other_threads_leaves_none_stuck():
    with Sweep("async", workers=2) as sweep:
        for place in dict.fromkeys(sweep.attempt(tracer=signalling)):
            sweep.attempt(KeyboardInterrupt, place, signalling)
        assert sweep.raised > 30


def test_a_step_that_is_interrupted_while_it_waits_for_a_chunk_does_not_leave_it_running(world):
    armed, ended = [], []

    class Slow(refit.Stage):
        def __call__(self, chunk: refit.Chunk) -> None:
            if armed:
                time.sleep(0.1)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.1)
                ended.append(True)

    weights = {"norm": world.weights["norm"]}
    publisher = world.publisher(graph=refit.Graph(**world.graph.stages, slow=Slow()), workers=1)
    publisher.publish(iter(weights.items()))
    armed.append(True)
    with pytest.raises(KeyboardInterrupt):
        publisher.publish(iter(weights.items()))
    assert ended


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_interrupt_on_one_rank_leaves_the_other_neither_waiting_nor_wrong(world, culprit):
    store, world.weights, lines = HashStore(), {"w": world.weights["norm"]}, []

    def opened():
        return [world.publisher(group=refit.Group(store, rank, 2), timeout_s=20) for rank in range(2)]

    def publish(rank, at):
        with tracing(KeyboardInterrupt, at if rank == culprit else None) as trace:
            publishers[rank].publish([refit.Shard("w", world.weights["w"].chunk(2)[rank], (64,), (32 * rank,))])
        if rank == culprit:
            lines[:] = trace.lines

    def step(at=None):
        """The ranks meet between steps, as training makes them. Gives the culprit's error and then the other's."""
        world.step(0.1)
        calls = [ranks.submit(publish, rank, at) for rank in (culprit, 1 - culprit)]
        return [call.exception(60) and type(call.exception()) for call in calls]

    def assert_go_on():
        assert step() == step() == [None, None]
        subscriber.sync()
        assert_same_bits(live, world.weights)

    publishers, (subscriber, live) = opened(), world.generator()
    with ThreadPoolExecutor(2) as ranks:
        assert_go_on()
        for part in ("stages/capture", "stages/diff", "stages/encode", "stages/upload"):
            assert step(next(line for line in lines if line.startswith(part))) == [KeyboardInterrupt, refit.RefitError]
            assert_go_on()

        # After the commit, the other rank has succeeded, and learns of the trouble in its next step.
        advancing = f"pipeline/publishing/base.py:{Base.advance.__code__.co_firstlineno + 1}"
        assert step(advancing) == [KeyboardInterrupt, None]
        assert step() == [refit.ConfigError] * 2
        assert_go_on()

        # Before the step has begun, it is as if that rank had left the call out.
        for publisher in publishers:
            publisher._context.group.timeout_s = 0.1
        assert step(0) == [KeyboardInterrupt, refit.DeadlineError]
        assert step() == [refit.DeadlineError] * 2
        publishers = opened()
        assert_go_on()
