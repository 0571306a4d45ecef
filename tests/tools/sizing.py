"""The sizing model of docs/deploying.md, and a measurement to hold it against.

python -m tests.tools.sizing HuggingFaceTB/SmolLM2-135M-Instruct
"""

import gc
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch

import refit
from refit.pipeline.cli import workloads
from refit.pipeline.cli.terminal import size, table
from tests.faults import Faults

BY_COLUMN = ("o_proj.weight", "down_proj.weight")


@dataclass(frozen=True)
class Deployment:
    parameters: float  # bfloat16
    layers: int
    trainer_ranks: int  # each holds some rows of every tensor
    tp: int
    density: float = 0.01
    by_column: float = 1 / 3  # the share of the parameters that tensor-parallel ranks split by column

    def predicted(self) -> dict[str, tuple[float, float]]:
        """The least and the most, for one step. Reads and staged bytes are those of one generator rank."""
        changes, ranks = self.density * self.parameters, self.trainer_ranks
        delta, staged = 1.4 * changes, 12 * changes / self.tp
        writes = ranks * ceil(delta / ranks / (64 << 20)) + 2
        whole_reads = ranks * ceil(delta / ranks / (8 << 20))
        stretches = 2 * self.layers * ranks if self.tp > 1 else 0  # of column-split tensors, between others' rows
        return {
            "delta_bytes": (delta, delta),
            "writes": (writes, writes),
            "read_bytes": (delta * (self.by_column + (1 - self.by_column) / self.tp), delta),
            "reads": (ranks if self.tp > 1 else whole_reads, whole_reads + stretches),
            "staged_bytes": (staged, staged),
        }


def split(weights, rank, ranks, by_column=()):
    for name, tensor in weights.items():
        axis = int(name.endswith(by_column))
        start, stop = (tensor.shape[axis] * edge // ranks for edge in (rank, rank + 1))
        offset = tuple(start if dimension == axis else 0 for dimension in range(tensor.ndim))
        yield refit.Shard(name, tensor.narrow(axis, start, stop - start), tuple(tensor.shape), offset)


def measure(
    weights, trainer_ranks: int, tp: int, *settings: str, sigma: float = 2e-6
) -> tuple[Deployment, dict[str, float]]:
    """Step `weights` in place, with ranks as threads, and count what reaches a real directory store."""
    with ExitStack() as stack:
        uri = stack.enter_context(tempfile.TemporaryDirectory())
        faults, threads = stack.enter_context(Faults(uri)), stack.enter_context(ThreadPoolExecutor(trainer_ranks + tp))
        overrides, keys = (
            (f"uri={uri}", *faults.overrides, *settings),
            [torch.distributed.HashStore() for _ in range(2)],
        )
        held = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        trainer = [
            refit.publisher(*overrides, group=refit.Group(keys[0], r, trainer_ranks)) for r in range(trainer_ranks)
        ]
        engine = [
            refit.subscriber(list(split(held, rank, tp, BY_COLUMN)), *overrides, group=refit.Group(keys[1], rank, tp))
            for rank in range(tp)
        ]
        for end in (*trainer, *engine):
            stack.enter_context(end)
        for step in range(3):  # the last is measured: the first is whole, and the second loads kernels
            workloads.step(weights, sigma, np.random.default_rng(step))
            faults.calls.clear()
            reports = threads.map(
                lambda r: trainer[r].publish(list(split(weights, r, trainer_ranks))), range(trainer_ranks)
            )
            report, writes = list(reports)[0], faults.keys("put")  # noqa: RUF015
            faults.calls.clear()
            if step == 2:
                tracemalloc.start()
                stack.callback(tracemalloc.stop)
            updates = list(threads.map(lambda rank: rank.stage(), engine))
            gc.collect()
            staged = tracemalloc.get_traced_memory()[0]
            list(threads.map(lambda update: update.install(), updates))
        assert all(torch.equal(held[name], tensor) for name, tensor in weights.items())
    reads = [call.size for call in faults.calls if call.method == "read_into"]
    columns = [tensor.nbytes for name, tensor in weights.items() if name.endswith(BY_COLUMN)]
    total = report.total_bytes
    return Deployment(
        total / 2, len(columns) // 2, trainer_ranks, tp, report.changed_bytes / total, sum(columns) / total
    ), {
        "delta_bytes": report.wire_bytes,
        "writes": len(writes),
        "read_bytes": sum(reads) / tp,
        "reads": len(reads) / tp,
        "staged_bytes": staged / tp,
        "other_requests": (len(faults.calls) - len(reads)) / tp,
        "other_bytes": (faults.bytes_read - sum(reads)) / tp,
    }


PROJECTED = {
    "8B": Deployment(8e9, 32, 8, 1),
    "70B": Deployment(70e9, 80, 64, 4),
    "1T": Deployment(1e12, 61, 256, 32),
}


def _shown(figures: dict) -> list[str]:
    return [
        " to ".join(size(end) if key.endswith("bytes") else f"{end:,.0f}" for end in np.unique(value))
        for key, value in figures.items()
    ]


if __name__ == "__main__":
    model, rows = workloads.copied(workloads.checkpoint(sys.argv[1])), []
    for layout in ((1, 1), (4, 1), (8, 4), (4, 2)):
        deployment, measured = measure(model, *layout)
        label = f"{layout}, {deployment.density:.2%}"
        rows += [[f"{label} model", *_shown(deployment.predicted()), "", ""], [f"{label} measured", *_shown(measured)]]
    rows += [[f"{name} projected", *_shown(own.predicted()), "", ""] for name, own in PROJECTED.items()]
    print(table(["ranks, changed", *measured], rows))
