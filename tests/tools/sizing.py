"""The sizing model of docs/guides/production.md, and a measurement to hold it against.

python -m tests.tools.sizing HuggingFaceTB/SmolLM2-135M-Instruct
"""

import gc
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch

import refit
from refit.pipeline.cli import workloads
from refit.pipeline.cli.terminal import size, table
from refit.pipeline.history.keys import ENDED
from refit.stages.backends.relay.server import Relay
from refit.stages.backends.relay.store import ReadThroughStore
from tests.faults import Faults, FaultyStore

BY_COLUMN = ("o_proj.weight", "down_proj.weight")
BANDS = RANKS_ON_A_HOST = 8
WAYS = ("direct", "cache", "relay")
_EXPERT_WASTE = 1.05  # what `refit bench suite=planning` reads for each byte of a rank's share


@dataclass(frozen=True)
class Deployment:
    parameters: float  # bfloat16
    trainer_ranks: int  # each holds some rows of every tensor
    tp: int  # ranks of a replica
    density: float = 0.01
    experts: bool = False  # whether nearly all parameters are in experts that generator ranks hold whole

    @property
    def delta_bytes(self) -> float:
        return 1.4 * self.density * self.parameters

    @property
    def read_share(self) -> float:
        """What one generator rank reads of the delta."""
        if self.experts:
            return _EXPERT_WASTE / self.tp
        return 1 / min(self.tp, BANDS if self.trainer_ranks > 1 else 1)

    def predicted(self) -> dict[str, tuple[float, float]]:
        """The least and the most, for one step. Reads and staged bytes are those of one generator rank."""
        delta, ranks, staged = self.delta_bytes, self.trainer_ranks, 12 * self.density * self.parameters / self.tp
        writes = ranks * ceil(delta / ranks / (64 << 20)) + 2
        reads = ranks * ceil(delta * self.read_share / ranks / (8 << 20))
        return {
            "delta_bytes": (delta, delta),
            "writes": (writes, writes),
            "read_bytes": (delta * self.read_share,) * 2,
            "reads": (reads, reads + (2 * ranks if self.tp > 1 else 0)),  # what all ranks hold, and experts, lie apart
            "staged_bytes": (staged, staged),
        }

    def store_deltas(self, replicas: int, way: str) -> float:
        """What the store sends for one step, in deltas. With a relay, that sends what the store would without it."""
        ranks = replicas * self.tp
        on_a_host = min(ranks, RANKS_ON_A_HOST) * self.read_share
        return {
            "direct": ranks * self.read_share,
            "cache": ceil(ranks / RANKS_ON_A_HOST) * min(on_a_host, 1),
            "relay": 1,
        }[way]


def split(weights, rank, ranks, by_column=()):
    for name, tensor in weights.items():
        axis = int(name.endswith(by_column))
        start, stop = (tensor.shape[axis] * edge // ranks for edge in (rank, rank + 1))
        offset = tuple(start if dimension == axis else 0 for dimension in range(tensor.ndim))
        yield refit.Shard(name, tensor.narrow(axis, start, stop - start), tuple(tensor.shape), offset)


def measure(
    weights, trainer_ranks: int, tp: int, *settings: str, sigma=2e-6, replicas=1, way="direct", host=RANKS_ON_A_HOST
) -> tuple[Deployment, dict[str, float]]:
    """Step `weights` in place, with ranks as threads, and count what reaches a real directory store.

    The way "cache" gives every `host` ranks a folder to share.
    """
    ranks = replicas * tp
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        faults = stack.enter_context(Faults(uri := f"{folder}/store"))
        threads = stack.enter_context(ThreadPoolExecutor(trainer_ranks + ranks))
        # The publisher's own spot checks would be counted as the generators' reads.
        overrides = (f"uri={uri}", *faults.overrides, *settings)
        keys = [torch.distributed.HashStore() for _ in range(replicas + 1)]
        trainer = [
            stack.enter_context(refit.publisher(*overrides, group=refit.Group(keys[-1], rank, trainer_ranks)))
            for rank in range(trainer_ranks)
        ]

        def publish():
            shards = [list(split(weights, rank, trainer_ranks)) for rank in range(trainer_ranks)]
            return list(threads.map(refit.Publisher.publish, trainer, shards))[0]  # noqa: RUF015

        publish()
        if way == "relay":
            store = stack.enter_context(closing(ReadThroughStore(FaultyStore(uri), f"{folder}/relay")))
            overrides += (f"relay.address={stack.enter_context(Relay(store, interval_s=1)).address}",)
        held, engines = [workloads.copied(weights) for _ in range(replicas)], []
        for number in range(ranks):
            replica, rank = divmod(number, tp)
            cache = [f"cache_dir={folder}/host-{number // host}"] if way == "cache" else []
            shards, group = list(split(held[replica], rank, tp, BY_COLUMN)), refit.Group(keys[replica], rank, tp)
            engines.append(stack.enter_context(refit.subscriber(shards, *overrides, *cache, group=group)))
        for step in range(2):  # the first loads kernels
            workloads.step(weights, sigma, np.random.default_rng(step))
            faults.calls.clear()
            report = publish()
            if step and replicas == 1:
                tracemalloc.start()
                stack.callback(tracemalloc.stop)
            updates = list(threads.map(refit.Subscriber.stage, engines))
            gc.collect()
            staged = tracemalloc.get_traced_memory()[0]
            list(threads.map(refit.Update.install, updates))
        assert all(torch.equal(copy[name], tensor) for copy in held for name, tensor in weights.items())
    reads = [call.size for call in faults.calls if call.method == "read_into"]
    return Deployment(report.total_bytes / 2, trainer_ranks, tp, report.changed_bytes / report.total_bytes), {
        "delta_bytes": report.wire_bytes,
        "writes": sum(not key.startswith(ENDED) for key in faults.keys("put")),  # that is written at the close
        "read_bytes": sum(reads) / ranks,
        "reads": len(reads) / ranks,
        "staged_bytes": staged / ranks,
        "store_deltas": faults.bytes_read / report.wire_bytes,
    }


PROJECTED = {"8B": Deployment(8e9, 8, 1), "70B": Deployment(70e9, 64, 4), "1T": Deployment(1e12, 256, 32, experts=True)}


def _shown(figures: dict) -> list[str]:
    return [
        " to ".join(size(end) if key.endswith("bytes") else f"{end:,.0f}" for end in np.unique(value))
        for key, value in figures.items()
        if key != "store_deltas"
    ]


if __name__ == "__main__":
    model, rows, fleets = workloads.copied(workloads.checkpoint(sys.argv[1])), [], []
    for layout in ((1, 1), (4, 2), (8, 8)):
        deployment, measured = measure(model, *layout)
        label = f"{layout}, {deployment.density:.2%}"
        rows += [[f"{label} model", *_shown(deployment.predicted())], [f"{label} measured", *_shown(measured)]]
    rows += [[f"{name} projected", *_shown(case.predicted())] for name, case in PROJECTED.items()]
    print(table(["ranks, changed", *deployment.predicted()], rows))
    runs = [measure(model, 2, 4, replicas=4, way=way) for way in WAYS]
    fleets.append(["4 replicas of 4, model", *(f"{runs[0][0].store_deltas(4, way):.2f}" for way in WAYS)])
    fleets.append(["4 replicas of 4, measured", *(f"{measured['store_deltas']:.2f}" for _, measured in runs)])
    for name, case in PROJECTED.items():
        sent = (size(case.store_deltas(1000, way) * case.delta_bytes) for way in WAYS)
        fleets.append([f"1,000 replicas of {name}, projected", *sent])
    print(table(["the store sends", *WAYS], fleets))
