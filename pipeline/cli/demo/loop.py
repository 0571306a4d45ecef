"""The demo's loop: publish, refit, sample, check, learn."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from refit.pipeline.cli.demo.policy import Rollouts
from refit.pipeline.errors import IntegrityError
from refit.pipeline.launch.fleet import Fleet, Served
from refit.pipeline.launch.futures import Futures
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.runtime.report import PublishReport


@dataclass(frozen=True)
class Step:
    report: PublishReport
    pause_seconds: float  # the longest of any generator
    reward: float
    exact: int  # how many generators sampled, all of them from the trainer's bits


def train(trainer: Mesh, fleet: Fleet, *, steps: int, rollouts: int, tokens: int) -> Iterator[Step]:
    for step in range(1, steps + 1):
        report = first(trainer.call("publish"))
        expected = trainer.call("sha256")
        installs = fleet.refit(report.version).survivors()
        sampled = fleet.call("sample", rollouts, tokens).survivors()
        check(sampled, report.version, first(expected))
        groups: list[Rollouts] = [served.value for served in sampled.values()]
        pause = max((install.pause_seconds for install in installs.values() if install), default=0.0)
        yield Step(report, pause, fmean(reward for group in groups for reward in group.rewards), len(groups))
        if step < steps:
            trainer.call("learn", groups).result()


def first(calls: Futures[list]) -> Any:
    """The value of the first rank of a mesh's only replica."""
    [values] = calls.result().values()
    return values[0]


def check(sampled: dict[str, Served], version: str, expected: str) -> None:
    for name, served in sampled.items():
        for rank, rollouts in enumerate(served.values):
            if (served.version, rollouts.weights) != (version, expected):
                raise IntegrityError(
                    f"demo: {name} rank {rank} is not exact. It reports {served.version} and its weights have SHA-256 "
                    f"{rollouts.weights[:16]}; the trainer's {version} has {expected[:16]}."
                )
