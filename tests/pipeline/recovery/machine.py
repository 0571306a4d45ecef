"""Two publishers, three generators and clean-up on one store, where any call can fail, crash or be overtaken.

    python -m tests.pipeline.recovery.machine STEPS SEED

The truth is taken from outside: whatever a trainer had staged when its log entry reached the store.
"""

import contextlib
import json
import logging
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import hypothesis
import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from safetensors.torch import save_file

import refit
from tests.pipeline.recovery.world import Engine, World
from tests.weights import GRAPHS

SIZE = 120
SEED = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8).tobytes()
THEIRS = {"notes.txt": b"mine", "v1/README.md": b"mine too", "_refit/data/keep.bin": b"and this"}

KINDS = ("error", "outage", "crash", "rival", "clean")
METHODS = ("put", "get", "list", "read_into", "delete", "size", "sweep")


def mishaps(*methods):
    """What happens, at which call of which method, and whether after that has taken effect."""
    some = st.tuples(
        st.sampled_from(KINDS), st.sampled_from(methods), st.sampled_from([0, 0, 1, 1, 2, 3, 5]), st.booleans()
    )
    return st.integers(0, 3).flatmap(lambda chance: some if chance else st.none())


reading, cleaning = mishaps("get", "list", "read_into"), mishaps(*METHODS, "delete")
writing = mishaps(*METHODS, "put", "put", "put")
trainers, generators, luck = st.integers(0, 1), st.integers(0, 2), st.integers(0, 2**16)


def tensors(memory):
    flat = torch.from_numpy(memory)
    return {
        "matrix": flat[:96].view(torch.bfloat16).view(6, 8),
        "norm": flat[96:104].view(torch.bfloat16),
        "bias": flat[104:].view(torch.float32),
    }


class Crash(BaseException):
    """The process is gone: nothing that it does from here reaches the store."""


class Line:
    """One process's way to the store. A mishap strikes its nth call, before or after that takes effect."""

    def __init__(self, machine, trainer=None):
        self.machine, self.trainer = machine, trainer
        self.mishap, self.calls, self.down, self.struck = None, Counter(), None, False

    def run(self, call, effect):
        if self.down:
            raise self.down(f"{call.method} {call.key}")
        due = self.mishap is not None and (call.method, self.calls[call.method]) == self.mishap[1:3]
        self.calls[call.method] += 1
        if due and not self.mishap[3]:
            self.strike(call, "before")
        new = call.method == "put" and call.key not in self.machine.world.objects
        result = effect()
        self.machine.observe(call, self.trainer, new)
        if due and self.mishap[3]:
            self.strike(call, "after")
        return result

    def strike(self, call, when):
        kind, self.struck = self.mishap[0], True
        self.machine.seen.update([kind, f"{when} {call.method}"])
        if kind in ("rival", "clean"):
            return self.machine.overtake(kind, self.trainer)
        self.down = {"outage": refit.StoreError, "crash": Crash}.get(kind)
        raise (self.down or refit.StoreError)(f"{call.method} {call.key}")

    @contextlib.contextmanager
    def suffering(self, mishap):
        """Only a mishap that struck excuses an error."""
        self.mishap, self.calls, self.struck = mishap, Counter(), False
        try:
            yield
        except Crash:
            pass
        except refit.RefitError:
            if not self.struck:
                raise
        finally:
            self.mishap, self.down = None, self.down if self.down is Crash else None


@dataclass
class Trainer:
    memory: np.ndarray = field(default_factory=lambda: np.frombuffer(SEED, np.uint8).copy())
    line: Line = None
    publisher: refit.Publisher = None
    staged: refit.StagedVersion = None
    bits: bytes = b""  # of what is staged


@dataclass
class Generator:
    memory: np.ndarray
    line: Line
    engine: Engine
    subscriber: refit.Subscriber
    update: refit.Update = None
    drifted: bool = False


class Machine(RuleBasedStateMachine):
    seen: Counter = None
    seed_dir: str = None
    world = None

    @initialize(
        graph=st.sampled_from([*GRAPHS, GRAPHS[0]]),
        keep=st.sampled_from([2, 1, 4, None]),
        every=st.sampled_from([3, 2, 5, 64]),
        seeded=st.booleans(),
    )
    def start(self, graph, keep, every, seeded):
        self.world, self.keep, self.every = World(graph, {"unused": None}), keep, every
        self.seed = self.seed_dir if seeded else None
        self.world.objects.update(THEIRS)
        self.log = {}  # number -> (name, bits)
        self.floor = 0
        self.trainers = [self.boot(Trainer(), 32), self.boot(Trainer(), 256)]
        self.generators = [self.join(bytes(SIZE)) for _ in range(3)]

    def teardown(self):
        if self.world:
            self.world.close()

    def observe(self, call, trainer, new):
        if call.method == "delete":
            assert self.keep is not None
        elif new and call.key.startswith("_refit/floor/"):
            self.floor = max(self.floor, int(call.key[-17:-5]))
            self.seen["floor raised"] += 1
        elif new and call.key.startswith("_refit/log/"):
            entry = json.loads(self.world.objects[call.key])
            if entry["number"] < self.floor:
                self.seen["stale entry"] += 1
                return
            assert entry["number"] == max(self.log, default=-1 if self.seed else 0) + 1, "the history forked"
            self.log[entry["number"]] = entry["version"], trainer.bits if entry["number"] else SEED
            self.seen["version"] += 1
        elif call.method == "get" and call.key.startswith("_refit/snapshots/"):
            self.seen["snapshot read"] += 1

    def overtake(self, kind, busy):
        """Another process acts between two calls of this one. Uploads in flight are within their grace."""
        if kind == "rival":
            for n in range(3):
                self.publish_surely(next(own for own in self.trainers if own is not busy), n)
        self.world.clean(self.keep, 3600, faults=Line(self))

    # Trainers

    def boot(self, trainer, chunk_bytes):
        trainer.line, trainer.staged = Line(self, trainer), None
        trainer.publisher = self.world.publisher(
            self.keep, self.every, faults=trainer.line, chunk_bytes=chunk_bytes, seed=self.seed
        )
        return trainer

    def attempt(self, trainer, chance, name=None):
        """Retry what is staged, or else train and stage anew."""
        if trainer.staged is None:
            random = np.random.default_rng(chance)
            trainer.memory[random.integers(0, SIZE, (0, 1, 2, 5, 200)[chance % 5])] += 1
            trainer.bits = trainer.memory.tobytes()
            trainer.staged = trainer.publisher.stage(tensors(trainer.memory), name)
            trainer.memory[chance % SIZE] ^= chance % 2  # the trainer goes on at once
        try:
            report = trainer.staged.publish()
        except refit.ConflictError:
            trainer.staged = None
            self.seen["conflict"] += 1
            return False
        trainer.staged = None
        assert (report.version, trainer.bits) in self.log.values()
        return True

    def publish_surely(self, trainer, chance):
        """On a healthy store a publisher loses at most once, to what was committed behind its back."""
        assert self.attempt(trainer, chance) or self.attempt(trainer, chance), "the publisher is stuck"

    @rule(who=trainers, chance=luck, count=st.integers(1, 3))
    def train(self, who, chance, count):
        for n in range(count):
            self.publish_surely(self.trainers[who], chance + n)

    @rule(who=trainers, chance=luck, mishap=writing, name=st.sampled_from([None, None, "best", "v2"]))
    def publish(self, who, chance, mishap, name):
        trainer = self.trainers[who]
        with trainer.line.suffering(mishap):
            self.attempt(trainer, chance, name)
        if trainer.line.down:
            self.boot(trainer, 64)
        elif trainer.staged and chance % 3 == 0:
            trainer.staged.discard()
            trainer.staged = None

    @rule(who=trainers, chance=luck, chunk_bytes=st.sampled_from([32, 64, 256]))
    def restart_trainer(self, who, chance, chunk_bytes):
        """From the weights of an older step, and maybe with another layout."""
        trainer, versions = self.trainers[who], [SEED, *(bits for _, bits in self.log.values())]
        trainer.publisher.close()
        trainer.memory[:] = np.frombuffer(versions[chance % len(versions)], np.uint8)
        self.boot(trainer, chunk_bytes)

    @rule(mishap=cleaning, dry_run=st.booleans())
    def clean(self, mishap, dry_run):
        line, before = Line(self), set(self.world.objects)
        with line.suffering(mishap):
            self.world.clean(self.keep, 3600 if mishap and mishap[0] == "rival" else 0, (), dry_run, line)
        assert line.struck or not dry_run or set(self.world.objects) == before

    # Generators

    def join(self, bits):
        memory, line = np.frombuffer(bits, np.uint8).copy(), Line(self)
        engine = Engine(tensors(memory))
        subscriber = self.world.subscriber(engine, faults=line, seed=self.seed, timeout_s=0.2)
        return Generator(memory, line, engine, subscriber)

    def move(self, who, number, mishap):
        """Sync to the entry `number` by name, or with None to the newest."""
        generator, name = self.generators[who], None if number is None else self.log[number][0]
        before, done = generator.memory.tobytes(), []
        with generator.line.suffering(mishap):
            done.append(generator.subscriber.sync(name))
        if generator.line.down:
            self.generators[who] = self.join(generator.memory.tobytes())
        if done and done[0]:
            generator.drifted = False
            assert done[0].version == generator.subscriber.version and not generator.engine.paused
        else:
            assert generator.memory.tobytes() == before
        if done and self.log and not generator.line.struck and not (generator.drifted and name is None):
            latest = max(n for n, (own, _) in self.log.items() if name in (None, own))
            assert (generator.subscriber.version, generator.memory.tobytes()) == self.log[latest]
            self.seen["exact" if latest == max(self.log) else "rollback"] += 1

    @rule(who=generators, mishap=reading)
    def sync(self, who, mishap):
        self.move(who, None, mishap)

    @rule(who=generators, chance=luck, mishap=reading)
    def roll_back(self, who, chance, mishap):
        if kept := sorted(self.log)[-(self.keep or 0) :]:
            self.move(who, kept[chance % len(kept)], mishap)

    @rule(who=generators, chance=luck, mishap=reading)
    def join_late(self, who, chance, mishap):
        """With zeros, the seed, or any version, kept or not."""
        weights = [bytes(SIZE), SEED, *(bits for _, bits in self.log.values())]
        self.generators[who].subscriber.close()
        self.generators[who] = self.join(weights[chance // 2 % len(weights) if chance % 2 else 0])
        self.move(who, None, mishap)

    @rule(who=generators, mishap=reading)
    def stage(self, who, mishap):
        generator = self.generators[who]
        before = generator.memory.tobytes()
        with generator.line.suffering(mishap):
            generator.update = generator.subscriber.stage()
        assert generator.memory.tobytes() == before
        if generator.line.down:
            self.generators[who] = self.join(before)

    @rule(who=generators, failing=st.sampled_from([[], [], ["pause"], ["refresh"], ["refresh"] * 2, ["resume"]]))
    def install(self, who, failing):
        """What was staged any time ago, or else what is newest now."""
        generator = self.generators[who]
        update, generator.update = generator.update or generator.subscriber.stage(), None
        before, generator.engine.failing = generator.memory.tobytes(), list(failing)
        try:
            if update:
                assert update.install().version == generator.subscriber.version
                generator.drifted = False
        except (refit.ConflictError, refit.InstallError) as error:
            assert isinstance(error, refit.ConflictError) or failing
            assert failing == ["resume"] or generator.memory.tobytes() == before
            self.seen["install undone" if isinstance(error, refit.InstallError) else "install refused"] += 1
        generator.engine.failing = []

    @rule(who=generators, place=st.integers(0, SIZE - 1))
    def drift(self, who, place):
        generator = self.generators[who]
        generator.memory[place] += 1
        generator.update, generator.drifted = None, True

    @invariant()
    def a_generator_holds_exactly_the_version_that_it_reports(self):
        self.seen["steps"] += 1
        for generator in self.generators:
            if (version := generator.subscriber.version) is not None:
                assert not generator.engine.paused
                assert generator.drifted or (version, generator.memory.tobytes()) in self.log.values()
        assert THEIRS.items() <= self.world.objects.items()


def run(steps, seed):
    """Runs at least so many steps; counts what happened in them."""
    seen = Counter()
    settings = hypothesis.settings(
        max_examples=min(steps // 50 + 1, 20),
        stateful_step_count=80,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    with tempfile.TemporaryDirectory() as folder:
        weights = tensors(np.frombuffer(SEED, np.uint8).copy())
        save_file({name: tensor.clone() for name, tensor in weights.items()}, Path(folder, "model.safetensors"))
        while seen["steps"] < steps:
            machine = type("Machine", (Machine,), {"seen": seen, "seed_dir": folder})
            run_state_machine_as_test(hypothesis.seed(seed << 32 | seen["steps"])(machine), settings=settings)
    return seen


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(json.dumps(run(int(sys.argv[1]), int(sys.argv[2])), sort_keys=True))
