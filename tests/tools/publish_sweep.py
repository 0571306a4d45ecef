"""Raise KeyboardInterrupt, then MemoryError, at every line of one publish; or send real signals.

    python -m tests.tools.publish_sweep                 each line, the first time that it runs
    python -m tests.tools.publish_sweep --every         each time that it runs
    python -m tests.tools.publish_sweep --signals 5000  SIGALRM at random moments, raised as KeyboardInterrupt

After each, the caller must have seen that exception, the next call must work, and the versions after it, which are
taken on whatever the base then holds, must give a generator the trainer's bits.
"""

import argparse
import itertools
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

from tests.interrupts import send_signals, tracing
from tests.pipeline.recovery.world import World
from tests.weights import assert_same_bits

WAYS = ("publish", "staged", "async", "restart")


class Sweep(ExitStack):
    """Each swept step is a delta that starts a snapshot and a clean-up; in a "restart" it also rebuilds the base."""

    def __init__(self, way="publish", workers=0):
        super().__init__()
        noise = torch.Generator().manual_seed(0)
        self.world = World(weights={name: torch.randn(64, 64, generator=noise).bfloat16() for name in "ab"})
        self.callback(self.world.close)
        self.way, self.settings, self.staged = way, {"keep": 2, "every": 1, "workers": workers, "timeout_s": 20}, None
        self.publisher, self.raised = self.world.publisher(**self.settings), 0
        self.subscriber, self.live = self.world.generator()
        self.other_thread = self.enter_context(ThreadPoolExecutor(1))
        self.check()

    def prepare(self):
        self.world.step()
        self.world.faults.calls.clear()
        self.staged = None
        if self.way == "restart":
            self.publisher.close()
            # Each restart makes a milestone, and thousands of them would slow every clean-up.
            self.world.store.delete(self.world.keys("_refit/pins/*"))
            self.publisher = self.world.publisher(**self.settings)

    def call(self):
        if self.way == "staged":
            self.staged = self.publisher.stage(self.world.weights)
            self.staged.publish()
        elif self.way == "async":
            self.publisher.publish_async(self.world.weights)
        else:
            self.publisher.publish(self.world.weights)

    def attempt(self, error=None, at=None, tracer=tracing):
        """Gives the lines that ran."""
        self.prepare()
        caught = None
        try:
            with tracer(error, at) as trace:
                self.call()
        except BaseException as raised:
            caught = raised
        try:
            # With no workers, snapshots and clean-up run on this thread. Their failures never fail a publish.
            contained = error is MemoryError and caught is None and not self.settings["workers"]
            assert (isinstance(caught, error) if trace.raised else caught is None) or contained, f"saw {caught!r}"
            self.check()
        except Exception as failure:
            raise AssertionError(f"{trace.raised!r} at {trace.lines[-1]}: {failure!r}") from failure
        self.raised += trace.raised is not None
        return trace.lines

    def check(self):
        """On another thread, which a lock that this one had kept would stop."""

        def go_on():
            if self.staged:
                self.staged.publish()
            for _ in range(2):
                report = self.publisher.publish(self.world.step())
            assert report.base is not None, "the publisher no longer makes deltas"
            self.subscriber.sync()
            assert self.subscriber.version == report.version
            assert_same_bits(self.live, self.world.weights)

        self.other_thread.submit(go_on).result(30)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--every", action="store_true")
    parser.add_argument("--signals", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("refit").setLevel(logging.ERROR)
    seen, setups = set(), [("publish", 0), *itertools.product(WAYS, [2])]
    for way, workers in setups:
        with Sweep(way, workers) as sweep:
            if arguments.signals:
                count = arguments.signals // len(setups)
                dropped = send_signals(count, sweep.prepare, sweep.call, sweep.check)
                print(f"{way} {workers=}: {count} signals, {dropped} of them in a finalizer", flush=True)
                continue
            lines = sweep.attempt()
            # The ways differ in the publisher's own lines. Any other line is swept in the first way that runs it.
            fresh = [line for line in dict.fromkeys(lines) if line not in seen or "/publishing/" in line]
            places = range(len(lines)) if arguments.every else fresh
            seen.update(lines)
            for at, error in itertools.product(places, (KeyboardInterrupt, MemoryError)):
                try:
                    sweep.attempt(error, at)
                except AssertionError as failure:
                    print(failure, flush=True)
                    os._exit(1)  # a wedged publisher could not be closed
            print(f"{way} {workers=}: {len(places)} places, {sweep.raised} exceptions raised", flush=True)


if __name__ == "__main__":
    main()
