import signal
import threading
import time

import pytest

import refit
from tests.interrupts import signalling
from tests.tools.publish_sweep import Sweep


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
