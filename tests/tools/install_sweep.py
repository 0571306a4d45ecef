"""Raise KeyboardInterrupt, then MemoryError, at every line of one install and of its undo; or send real signals.

    python -m tests.tools.install_sweep                 each line, the first time that it runs
    python -m tests.tools.install_sweep --every         each time that it runs
    python -m tests.tools.install_sweep --signals 5000  SIGALRM at random moments, raised as KeyboardInterrupt

After each, the caller must have seen that exception, no version may be claimed for other bits, an engine that serves
must hold one whole version, no lock may be left held, and the next call must work.
"""

import argparse
import itertools
import logging
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

import refit
from tests.interrupts import send_signals, tracing
from tests.weights import blank, cloned, raw, step


class Engine(refit.Engine):
    def __init__(self, tensors):
        self.tensors, self.paused, self.fails = tensors, False, False
        self._shards = [refit.Shard(name, tensor) for name, tensor in tensors.items()]

    def shards(self, schema):
        return self._shards

    def pause(self):
        self.paused = True

    def refresh(self, change):
        if self.fails:
            self.fails = False
            raise RuntimeError("the engine's own fault")

    def resume(self):
        self.paused = False


class Sweep(ExitStack):
    """A generator at v1 that goes to v2, by one sparse and one dense write. With `undo`, its engine fails once."""

    def __init__(self, folder, undo=False, workers=0, overrides=()):
        super().__init__()
        noise = torch.Generator().manual_seed(0)
        old = {name: torch.randn(32, 32, generator=noise).bfloat16() for name in ("dense", "sparse")}
        new = step(cloned(old)) | {"dense": old["dense"] + 1}
        self.versions, self.undo, self.engine = {"v1": old, "v2": new}, undo, Engine(blank(old))
        options = f"uri={folder}", "chunk_bytes=2048", "timeout_s=20", f"workers={workers}", *overrides
        with refit.publisher(*options) as publisher:
            publisher.publish(old)
            publisher.publish(new)
        self.subscriber = self.enter_context(refit.subscriber(self.engine, *options))
        self.raised = 0
        self.other_thread = self.enter_context(ThreadPoolExecutor(1))
        self.recover()

    def held(self):
        live = self.engine.tensors
        same = (v for v, own in self.versions.items() if all(torch.equal(raw(live[n]), raw(own[n])) for n in live))
        return next(same, "a mixture")

    def recover(self):
        """On another thread, which a lock that this one had kept would stop."""
        for name, call in (("v2", None), ("v1", "v1")):
            self.other_thread.submit(self.subscriber.sync, call).result(60)
            assert (self.subscriber.version, self.held(), self.engine.paused) == (name, name, False)

    def attempt(self, error=None, at=None):
        """Gives the lines that ran."""
        self.engine.fails, caught = self.undo, None
        try:
            with tracing(error, at) as trace:
                self.subscriber.sync()
        except BaseException as raised:
            caught = raised
        self.raised += trace.raised is not None
        try:
            # An undo that runs out of memory reports the engine's fault, with its own as a part of the message.
            told = isinstance(caught, refit.InstallError) and self.undo
            told &= not isinstance(trace.raised, KeyboardInterrupt)
            assert (isinstance(caught, error) if trace.raised else caught is None) or told, f"saw {caught!r}"
            self.check()
        except Exception as failure:
            raise AssertionError(f"{trace.raised!r} at {trace.lines[-1]}: {failure!r}") from failure
        return trace.lines

    def check(self):
        self.engine.fails, held = False, self.held()
        assert self.subscriber.version in (None, held), f"{self.subscriber.version} is claimed for {held}"
        assert self.engine.paused or held in self.versions, "the engine serves a mixture"
        self.recover()

    def prepare(self):
        self.engine.fails = self.undo

    def call(self):
        try:
            self.subscriber.sync()
        except refit.InstallError:
            assert self.undo


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--every", action="store_true")
    parser.add_argument("--signals", type=int, default=0)
    arguments, failures = parser.parse_args(), 0
    logging.getLogger("refit").setLevel(logging.ERROR)
    for undo, workers in itertools.product((False, True), (0, 2)):
        with tempfile.TemporaryDirectory() as folder, Sweep(folder, undo, workers) as sweep:
            if arguments.signals:
                count = arguments.signals // 4
                dropped = send_signals(count, sweep.prepare, sweep.call, sweep.check)
                print(f"{undo=} {workers=}: {count} signals, {dropped} of them in a finalizer", flush=True)
                continue
            lines = sweep.attempt()
            places = range(len(lines)) if arguments.every else dict.fromkeys(lines)
            for error, at in itertools.product((KeyboardInterrupt, MemoryError), places):
                try:
                    sweep.attempt(error, at)
                except AssertionError as failure:
                    failures += 1
                    print(failure, flush=True)
                    sweep.recover()
            print(f"{undo=} {workers=}: {len(places)} places, {sweep.raised} exceptions raised", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
