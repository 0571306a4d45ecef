"""Drives contenders through the same steps in turn, so that all meet the same noise, and checks every bit."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from refit.pipeline.cli.bench.contender import Contender, Figures
from refit.pipeline.cli.bench.sides import Generator, Trainer
from refit.pipeline.cli.bench.workload import Hashes, Workload
from refit.pipeline.errors import IntegrityError
from refit.pipeline.geometry.schema import listed
from refit.pipeline.launch.launcher import Launcher
from refit.pipeline.launch.mesh import Mesh


class BenchRunner:
    """A trainer's ranks and a generator's, which can run one benchmark after another."""

    def __init__(self, launcher: Launcher, trainers: int = 1, tensor_parallel: int = 1, device: str = "cpu") -> None:
        self._parts = math.lcm(trainers, tensor_parallel)
        self._facts = {"trainers": trainers, "tensor_parallel": tensor_parallel, "device": device}
        with ExitStack() as stack:
            meshes = []
            for side, ranks in ((Trainer, trainers), (Generator, tensor_parallel)):
                name = side.__name__.lower()
                meshes.append(Mesh(launcher, partial(side, device=device), {"rank": ranks}, within="rank", name=name))
                stack.callback(meshes[-1].close)
            for mesh in meshes:
                mesh.started.result()
            self._trainer, self._generator = (partial(_call, mesh) for mesh in meshes)
            self._stack = stack.pop_all()

    def run(
        self, workload: Workload, contenders: Sequence[Contender], steps: int, threads: int, warmup: int = 1
    ) -> list[Figures]:
        """A row for each contender and step. The first version, which is whole, and `warmup` steps have none."""
        with ExitStack() as stack:
            for side in (self._trainer, self._generator):
                stack.callback(side, "close")
            specs = self._trainer("open", workload, contenders, threads)[0]
            self._generator("open", specs, contenders)
            rows = [row for number in range(1 + warmup + steps) for row in self._step(number, contenders)]
        total = sum(math.prod(shape) * dtype.itemsize for dtype, shape in specs.values())
        facts = self._facts | {"total_bytes": total, "tensors": len(specs), "threads": max(threads, 1)}
        if len(contenders) > 1 or workload.workload != "stepped":  # others' memory would count as this one's
            facts |= {"trainer_memory_bytes": None, "generator_memory_bytes": None}
        return [row | facts for row in rows if row["step"] > warmup]

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, number: int, contenders: Sequence[Contender]) -> Iterator[Figures]:
        if number:
            self._trainer("step")
        ranks = self._trainer("yardsticks")
        shared = {key: (max if key.endswith("seconds") else sum)(rank[key] for rank in ranks) for key in ranks[0]}
        for name in (contender.name for contender in contenders):
            sent = _slowest(self._trainer("move", name, number))
            received = _slowest(self._generator("move", name, number))
            expected, errors = zip(*self._trainer("published", name, self._parts), strict=True)
            differences = _joined(expected) ^ _joined(self._generator("hashes", name, self._parts))
            if wrong := sorted({tensor for (tensor, _), _ in differences}):
                raise IntegrityError(f"bench: after step {number} of {name}, the generator differs in {listed(wrong)}.")
            for side in (self._trainer, self._generator):
                side("settle" if number else "trim")
            yield {"contender": name, "step": number} | shared | _row(sent, received) | _slowest(errors)


def _joined(ranks: Sequence[Hashes]) -> set[tuple[tuple[str, int], str]]:
    return {item for rank in ranks for item in rank.items()}


def _call(mesh: Mesh, method: str, *arguments: object) -> list[Any]:
    (ranks,) = mesh.call(method, *arguments).result().values()
    return ranks


def _slowest(ranks: Sequence[Figures]) -> Figures:
    """The largest of each figure over the ranks, and the first rank's times by stage."""
    return {
        key: max(rank[key] for rank in ranks) if isinstance(value, int | float) else value
        for key, value in ranks[0].items()
    }


def _row(sent: Figures, received: Figures) -> Figures:
    row = {"publish_seconds": sent.pop("seconds"), "receive_seconds": received.pop("seconds")}
    row["seconds"] = sum(row.values())
    for side, figures in (("trainer", sent), ("generator", received)):
        row |= {f"{side}_{key}": figures.pop(key) for key in ("cpu_seconds", "memory_bytes", "shard_bytes")}
    return row | sent | received
