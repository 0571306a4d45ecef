"""One of two trainer ranks, which publish the same steps first with ModelExpress and then with us."""

import sys
from pathlib import Path

import torch.distributed as dist

import refit
from tests.peers.modelexpress.driver import Orchestrator, Setup, Trainer
from tests.stages.foreign.writers import steps

COUNT, WHOLE = 4, 3


def main(rank: int, address: str, uri: str, seed: Path, model: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{seed.parent}/rendezvous", rank=rank, world_size=2)
    versions = steps(COUNT)
    own = [{name: weights[name] for name in sorted(weights)[rank::2]} for weights in versions]
    setup = Setup(address, f"{uri}/theirs", seed, f"{model}-theirs", "their-0")
    with Orchestrator(setup) as orchestrator, Trainer(setup, own[0]) as trainer:
        for number in range(1, COUNT + 1):
            uid = orchestrator.create(f"their-{number}", None if number == WHOLE else f"their-{number - 1}")
            trainer.stage(uid, own[number]).publish()
            dist.barrier()
            orchestrator.ready(uid)
    overrides = [f"uri={uri}/ours", f"seed={seed}", f"control.address={address}", f"announce.model={model}"]
    with refit.publisher("graph=xor_delta", "announce=modelexpress", *overrides) as publisher:
        for weights in versions[1:]:
            matrix = weights["a.weight"]  # split across the ranks, so it must be gathered
            rows = refit.Shard("a.weight", matrix[20 * rank : 20 * rank + 20], tuple(matrix.shape), (20 * rank, 0))
            publisher.publish([rows, *(refit.Shard(name, weights[name]) for name in sorted(weights)[1 + rank :: 2])])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4]), sys.argv[5])
