"""What a long history stores, snapshots included, and what a bisection of it reads. Nothing is timed."""

import tempfile
from pathlib import Path

import numpy as np
import torch

import refit
from refit.pipeline.memory.bits import integers
from refit.stages.backends.stores.directory import DirectoryStore

VERSIONS, BISECTED = 500, 256
PLANTED = (2, 86, 171, 256)  # at each end, and where the search turns round at every try


class CountingFolder(DirectoryStore):
    reads: list[int] = []  # noqa: RUF012

    def get(self, key, limit):
        self.reads.append(len(data := super().get(key, limit)))
        return data

    def read_into(self, key, offset, out):
        super().read_into(key, offset, out)
        self.reads.append(out.nbytes)


def costs(weights: dict[str, torch.Tensor], density: float, versions: int = VERSIONS) -> dict:
    """Each step moves that share of the elements, chosen at random, by one in the last place."""
    weights = {name: tensor.clone() for name, tensor in weights.items()} | {"step": torch.tensor(1)}
    flat = [integers(tensor).view(-1).numpy() for name, tensor in weights.items() if name != "step"]
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="refit-bench-") as folder:
        settings = {"uri": folder, "store.fsync": False}
        with refit.publisher(settings) as publisher:
            first, deltas = publisher.publish(weights).wire_bytes, []
            for _ in range(versions - 1):
                for bits in flat:
                    moved = random.integers(len(bits), size=random.binomial(len(bits), density))
                    bits[moved] ^= 1
                weights["step"] += 1
                deltas.append(publisher.publish(weights).wire_bytes)
        stored = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        with refit.history(settings) as history:
            table = history.versions()
        read = max(_bisection(settings, planted) for planted in PLANTED)
    return {
        "changed_share": density,
        "delta_bytes": sum(deltas) // len(deltas),
        "step_bytes": (stored - first) // len(deltas),
        "snapshots": len(table["snapshot_bytes"].drop_null()),
        "growth": (stored - first) / sum(deltas),
        "reported": sum(table["stored_bytes"].to_pylist()) / stored,
        "bisection": read / sum(deltas[: BISECTED - 1]),
    }


def _bisection(settings: dict, planted: int) -> int:
    """The bytes read, from a model that holds the last version, as it does after training."""
    counting = {"store.schemes.file._target_": f"{__name__}.{CountingFolder.__name__}"}
    with refit.history(settings, counting) as history:
        live = history.load(f"v{BISECTED}")
        CountingFolder.reads.clear()
        assert history.bisect(live, lambda: live["step"] >= planted, bad=f"v{BISECTED}") == f"v{planted}"
    return sum(CountingFolder.reads)
