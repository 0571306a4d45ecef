"""SIGKILL a publisher and a `refit pull follow=true` at random moments, again and again, and check what they leave.

    python -m tests.tools.kills FOLDER KILLS [SEED]

Both are forked from this process once it is warm, so that they die at work and not while importing torch.
"""

import os
import random
import select
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open

from refit.pipeline.cli.checkpoints import pull
from refit.pipeline.config.build import open_publisher
from refit.pipeline.config.compose import compose
from refit.pipeline.history.history import History
from refit.pipeline.runtime.threads import ThreadPools
from refit.stages.backends.stores.directory import DirectoryStore
from tests.pipeline.cli.commands import CONFIG, GRAPHS, held, ok, save

KEEP = 4


class Child:
    """Runs `work`, whose output is lines."""

    def __init__(self, work: Callable[[], None]) -> None:
        reading, writing = os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            os.dup2(writing, 1)
            try:
                work()
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(writing)
        self._output = os.fdopen(reading)

    def await_progress(self) -> None:
        assert select.select([self._output], [], [], 120)[0], "it is stuck"

    def kill(self) -> list[str]:
        """Its whole lines."""
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitpid(self.pid, 0)[1]
        with self._output:
            assert os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL, "it failed by itself"
            return self._output.read().split("\n")[:-1]


class Trial:
    def __init__(self, top: Path, graph: str, chance: random.Random) -> None:
        self.top, self.uri, self.out, self.chance = top, top / "run", top / "model", chance
        self.overrides = [f"uri={self.uri}", f"graph={graph}", f"retention.keep={KEEP}", "snapshot.every=3"]
        self.publishing = compose(self.overrides)
        self.pulling = compose(["command=pull", f"uri={self.uri}", f"out={self.out}", "follow=true"])
        self.step, self.seen = 0, Counter[str]()

    def publish_for_ever(self) -> None:
        with open_publisher(self.publishing) as publisher:
            for step in range(self.step, self.step + 1000):
                print(publisher.publish(save(self.top / "saved", step), f"s{step}").version, flush=True)

    def round(self) -> None:
        """Two kills. Each process first shows that it is not stuck, except when it is to die early."""
        self.step += 1000
        alive = [publisher := Child(self.publish_for_ever), puller := Child(lambda: pull(self.pulling))]
        try:
            early = self.chance.random() < 0.25
            for child in [] if early else alive:
                child.await_progress()
            self.chance.shuffle(alive)
            said = {}
            while alive:
                end = time.monotonic() + self.chance.uniform(0, 0.4 if early else 0.1)
                while time.monotonic() < end:
                    self.check_folder()
                    time.sleep(0.002)
                child = alive.pop()
                said[child] = child.kill()
        finally:
            for child in alive:
                child.kill()
        self.seen.update(published=len(said[publisher]), pulled=len(said[puller]))
        self.seen["pulls killed with a spare in hand"] += any(self.top.glob("*/.refit/spare"))
        self.seen["publishers killed inside a put"] += DirectoryStore(self.uri).sweep(0) > 0
        self.check_folder()
        if said[puller]:
            assert held(self.out) >= int(said[puller][-1].split(" holds s")[1].partition(":")[0])
        kept = [entry.version for entry in History(DirectoryStore(self.uri), ThreadPools(0, 60)).entries()]
        assert set(said[publisher][-(KEEP - 1) :]) <= set(kept), "a published version is lost"

    def check_folder(self) -> None:
        if self.out.exists():
            held(self.out)
            assert (self.out / "config.json").read_bytes() == CONFIG

    def finish(self) -> None:
        """The commands work on whatever the kills left, and every kept version rebuilds."""
        self.step += 1000
        ok("publish", *self.overrides, f"checkpoint={save(self.top / 'saved', self.step)}", f"version=s{self.step}")
        ok("gc", *self.overrides, "retention.grace_s=0")
        ok("verify", f"uri={self.uri}")
        ok("pull", f"uri={self.uri}", f"out={self.out}")
        assert held(self.out) == self.step
        with safe_open(self.out / "model.safetensors", "pt") as file:
            assert file.metadata()["refit.version"] == f"s{self.step}"
        assert sorted(os.listdir(self.out)) == [".refit", "config.json", "model.safetensors", "tokenizer.json"]


def main(top: Path, kills: int, seed: int = 0) -> None:
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    chance, seen = random.Random(seed), Counter[str]()
    warm = Trial(top / "warm", GRAPHS[0], chance)
    warm.finish()
    warm.finish()
    rounds = kills // 2
    for number, start in enumerate(range(0, rounds, length := min(10, -(-rounds // len(GRAPHS))))):
        trial = Trial(top / str(number), GRAPHS[number % len(GRAPHS)], chance)
        for _ in range(min(length, rounds - start)):
            trial.round()
        trial.finish()
        seen += trial.seen
    print(f"{2 * rounds} kills: {dict(seen)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
