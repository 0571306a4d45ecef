"""A short run of `tests.tools.install_sweep`, and the same for a follower."""

import pytest

from tests.interrupts import first_visits, tracing
from tests.tools.install_sweep import Sweep

WRITING = ("pipeline/subscribing/transaction", "pipeline/runtime/turns", "pipeline/memory/host")


@pytest.mark.parametrize("undo", [False, True], ids=["install", "undo"])
def test_an_exception_at_any_line_of_the_transaction_keeps_every_guarantee(tmp_path, undo):
    with Sweep(tmp_path, undo) as sweep:
        lines = sweep.attempt()
        places = first_visits(lines, WRITING)
        assert len(places) > 80
        for at in places:
            sweep.attempt(KeyboardInterrupt, at)
        for at in first_visits(lines)[undo::16]:
            sweep.attempt(MemoryError, at)


def test_a_follower_goes_on_after_an_interrupt_in_install(world):
    world.advance(publisher := world.publisher())
    subscriber, live = world.generator("v1", timeout_s=20)
    with subscriber.follow(max_lag=0) as follower:
        world.advance(publisher)
        with tracing() as trace:
            follower.install()
        for at in first_visits(trace.lines, "pipeline/subscribing/follower"):
            version = world.advance(publisher).version
            try:
                with tracing(KeyboardInterrupt, at):
                    follower.install()
            except KeyboardInterrupt:
                follower.install()
            world.assert_holds(subscriber, live, version)
