"""The demo's RL loop while processes are killed, frozen, added and restarted at seeded random moments.

The full run: python -m tests.tools.chaos 100 [SEED [OVERRIDE ...]]
"""

import os
import random
import signal
import sys
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import refit
from refit.pipeline.cli.demo import Sampler, Trainer
from refit.pipeline.config.compose import compose
from refit.pipeline.errors import LostError
from refit.pipeline.launch.local import LocalLauncher
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.replica import Supervision
from tests.stages.control.process import ServerProcess

FAULTS = ("kill_generator", "freeze_generator", "stall_generator", "kill_trainer", "kill_control")
GENERATORS = 3


class Chaos:
    def __init__(self, folder: Path, seed: int, overrides=(), frozen_after_s: float = 8) -> None:
        self.random = random.Random(seed)
        self.stack = ExitStack()
        self.control = ServerProcess(folder)
        address = f"control.address={self.control.address}"
        self.overrides = (f"uri={folder / 'history'}", "announce=grpc", address, "timeout_s=120", *overrides)
        self.supervision = Supervision(frozen_after_s=frozen_after_s)
        self.truth: dict[str, str] = {}  # the SHA-256 of each version, noted before it is published
        self.rollouts: list[tuple[str, str, str]] = []  # a generator, the version it reported, its weights' SHA-256
        self.errors: list[BaseException] = []
        self.done = Counter()
        self.doomed: set[str] = set()
        self.joining = []
        self.timers: list[threading.Timer] = []
        self.over = threading.Event()

    def run(self, steps: int, every: int) -> None:
        """A fault begins every `every` steps; each kind comes once before any comes again."""
        with self.stack:
            self.stack.enter_context(self.control)
            self.start_trainer()
            options = {"shape": {"replica": GENERATORS}, "supervision": self.supervision}
            factory = partial(Sampler, model=None)
            fleet = refit.fleet(factory, *self.overrides, target=lambda sampler: sampler.module, **options)
            self.fleet = self.stack.enter_context(fleet)
            self.step()
            client = threading.Thread(target=self.sample_without_pause)
            client.start()
            self.stack.callback(client.join)
            self.stack.callback(self.over.set)
            due: list[str] = []
            for step in range(1, steps):
                if step % every == 0:
                    due = due or self.random.sample(FAULTS, len(FAULTS))
                    getattr(self, fault := due.pop())()
                    self.done[fault] += 1
                self.step()
            self.finish()

    def start_trainer(self) -> None:
        overrides = (*self.overrides, "capture.dtype=bfloat16", "retention.keep=10")
        factory = partial(Trainer, config=compose(["command=demo", "learning_rate=3e-6", *overrides]))
        self.trainer = self.stack.enter_context(Mesh(LocalLauncher(), factory, name="trainer"))

    def step(self) -> None:
        while True:
            version = f"attempt-{len(self.truth) + 1}"
            try:
                self.truth[version] = self.trainer.ask("sha256")[0]
                self.trainer.call("publish", version).result()
                self.fleet.refit(at_once=2).survivors()
                sampled = self.sample()
                assert {served.version for served in sampled} == {version}
                self.trainer.call("learn", [served.value for served in sampled]).result()
                self.done["steps"] += 1
                return
            except LostError:
                if self.trainer.replicas:
                    raise
                self.start_trainer()  # from its first weights, as after a crash with an old checkpoint
                self.done["trainer_restarts"] += 1

    def sample(self) -> list:
        sampled = self.fleet.call("sample", 4, 2).survivors()
        self.rollouts += [(name, served.version, served.value.weights) for name, served in sampled.items()]
        return list(sampled.values())

    def sample_without_pause(self) -> None:
        try:
            while not self.over.wait(0.02):
                self.sample()
        except BaseException as error:
            self.errors.append(error)

    def soon(self, action, *arguments, after_s: float = 0) -> None:
        """At some moment of the coming step."""
        self.timers.append(threading.Timer(after_s + self.random.uniform(0, 0.25), action, arguments))
        self.timers[-1].start()

    def victim(self) -> int:
        """The process id of a generator. A newcomer is started in its place, and one healthy generator is kept."""
        for timer in self.timers:  # else the end of a stall could wake a generator that is frozen for good
            timer.join()
        self.joining.append(self.fleet.add())
        self.done["added"] += 1
        while len(healthy := {name: pids for name, pids in self.fleet.pids.items() if name not in self.doomed}) < 2:
            self.settle()
        name = self.random.choice(sorted(healthy))
        self.doomed.add(name)
        return healthy[name][0]

    def kill_generator(self) -> None:
        self.soon(os.kill, self.victim(), signal.SIGKILL)

    def freeze_generator(self) -> None:
        self.soon(os.kill, self.victim(), signal.SIGSTOP)

    def stall_generator(self) -> None:
        """Too briefly to be evicted."""
        pid = self.random.choice([pids[0] for name, pids in self.fleet.pids.items() if name not in self.doomed])

        def stall():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
                self.over.wait(1)
                os.kill(pid, signal.SIGCONT)

        self.soon(stall)

    def kill_trainer(self) -> None:
        self.soon(os.kill, self.trainer.pids["trainer-0"][0], signal.SIGKILL)

    def kill_control(self) -> None:
        def restart():
            self.control.kill()
            self.over.wait(1.5)
            self.control.start()

        for timer in self.timers:
            timer.join()
        self.soon(restart)

    def settle(self) -> None:
        for timer in self.timers:
            timer.join()
        for joining in self.joining:
            joining.result()

    def finish(self) -> None:
        self.settle()
        self.step()
        self.step()  # to a second one, so that a trainer killed in the last step has been noticed
        newest = f"attempt-{len(self.truth)}"
        assert set(self.fleet.evicted) == self.doomed and len(self.fleet.replicas) == GENERATORS
        assert [(s.version, s.value.weights) for s in self.sample()] == [(newest, self.truth[newest])] * GENERATORS
        assert not self.errors
        assert not [rollout for rollout in self.rollouts if self.truth[rollout[1]] != rollout[2]]
        assert self.done["trainer_restarts"] == self.done["kill_trainer"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        chaos = Chaos(Path(scratch), int(sys.argv[2]) if sys.argv[2:] else 0, sys.argv[3:], frozen_after_s=20)
        chaos.run(int(sys.argv[1]), every=4)
    print(dict(chaos.done), f"{len(chaos.rollouts)} batches of rollouts, each from the version that it reported")
