"""What `graph=audit` costs each side, beside an in-memory copy of the model on as many threads."""

import tempfile
import time
from statistics import median

import numpy as np
import torch

import refit
from refit.pipeline.cli import workloads
from refit.pipeline.runtime.threads import default_count

_SETTLE_S = 0.1  # torch's threads spin for a while after their work, and would take the cores


def costs(weights: dict[str, torch.Tensor], sigma: float, steps: int) -> list[dict]:
    """Both sides are in this process and take turns. The copy stands for the user's own sync."""
    trainer = {name: tensor.clone() for name, tensor in weights.items()}
    generator = {name: tensor.clone() for name, tensor in weights.items()}
    random, rows = np.random.default_rng(0), []
    torch.set_num_threads(default_count())
    with (
        tempfile.TemporaryDirectory(prefix="refit-bench-") as folder,
        refit.publisher(f"uri={folder}", "graph=audit") as publisher,
        refit.subscriber(generator, f"uri={folder}") as subscriber,
    ):
        for _ in range(2 + steps):
            workloads.step(trainer, sigma, random)
            time.sleep(_SETTLE_S)
            start = time.perf_counter()
            published = publisher.publish(trainer)
            copying = time.perf_counter()
            for name, tensor in trainer.items():
                generator[name].copy_(tensor)
            copied = time.perf_counter()
            time.sleep(_SETTLE_S)
            checking = time.perf_counter()
            assert subscriber.check(published.version).matches
            times = copying - start, time.perf_counter() - checking, copied - copying
            rows.append((published.wire_bytes, *times))
    stored, publish, check, copy = map(median, zip(*rows[2:], strict=True))
    figures = {"stored_bytes": int(stored), "publish_seconds": publish, "check_seconds": check, "copy_seconds": copy}
    print(figures, flush=True)
    return [figures | {"publish_copies": publish / copy, "check_copies": check / copy}]
