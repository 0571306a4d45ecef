"""The host's CPU time in a step of the device path, for each million changes, on a simulated device.

`python tests/tools/host_cpu.py [CHECKOUT ...]` measures this checkout, and beside it any others, such as a release's.
The simulated device's own work is left out, and all else that `publish` and `sync` do is counted. The target is for the
last column, which also leaves out the store: that is the same for any device, and here it is a folder on this host.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, WARM_UP, CHANGED = 9, 2, 0.01
# Freed memory is used again, as torch does with pinned and device memory. Otherwise page faults would be most of it.
ENVIRONMENT = {"TRITON_INTERPRET": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
ENVIRONMENT["OMP_NUM_THREADS"] = "1"  # else torch's threads spin after each simulated copy, and count as the host's


def measure(base, folder, patches):
    """The least milliseconds for each million changes that a step took on each side, and on both less the store."""
    import numpy as np
    import torch

    import refit
    from refit.pipeline.memory.fused import trial
    from tests.pipeline.memory.counting import LAYOUTS, in_numpy
    from tests.pipeline.memory.simulated import SimulatedDevice
    from tests.weights import assert_same_bits, cloned

    on_device, in_store = [], []

    def timed(work, seconds):
        def call(*arguments):
            start = time.process_time()
            result = work(*arguments)
            seconds.append(time.process_time() - start)
            return result

        return call

    patches.setattr(trial, "trusted", lambda *_: True)
    for name in ("_drain", "_allocate"):
        patches.setattr(SimulatedDevice, name, timed(getattr(SimulatedDevice, name), on_device))
    moved = importlib.util.find_spec("refit.stages.backends")  # since 0.1
    store = importlib.import_module(f"refit.stages.{'backends.' if moved else ''}stores.directory").DirectoryStore
    for name in ("put", "get", "read_into", "size"):
        patches.setattr(store, name, timed(getattr(store, name), in_store))
    SimulatedDevice(patches, in_numpy)
    weights = {name: torch.full(shape, 1.5, dtype=torch.bfloat16) for name, shape in LAYOUTS["SmolLM2-135M"].items()}
    target, random, steps = cloned(weights), np.random.default_rng(0), []
    shared = (f"uri={folder}", "workers=0", "snapshot.mode=never")
    with (
        refit.publisher(*shared, "diff.backend=triton", f"diff.base={base}") as sender,
        refit.subscriber(target, *shared, "install.backend=triton") as receiver,
    ):
        sender.publish(weights)
        receiver.sync()
        for _ in range(STEPS):
            for tensor in weights.values():
                bits = tensor.view(torch.int16).view(-1).numpy()
                at = random.integers(len(bits), size=int(CHANGED * len(bits)))
                bits[at] += (random.geometric(0.6, len(at)) * random.choice([-1, 1], len(at))).astype(np.int16)
            steps.append([])
            in_store.clear()
            for side in (lambda: sender.publish(weights), receiver.sync):
                on_device.clear()
                changes = timed(side, total := [])().changed_bytes / 2
                steps[-1].append((total[0] - sum(on_device)) * 1e9 / changes)
            steps[-1].append(sum(steps[-1]) - sum(in_store) * 1e9 / changes)
    assert_same_bits(target, weights)
    return np.min(steps[WARM_UP:], axis=0).tolist()


def main():
    print("| `diff.base` | Checkout | Trainer | Generator | Both, less the store |\n|---|---|---|---|---|")
    for base in ("host", "device"):
        for tree in (Path(__file__).parents[2].resolve(), *(Path(other).resolve() for other in sys.argv[1:])):
            environment = os.environ | ENVIRONMENT | {"PYTHONPATH": f"{tree / '.pkg'}{os.pathsep}{tree}"}
            command = [sys.executable, "-P", __file__, "--base", base]
            trainer, generator, both = json.loads(subprocess.check_output(command, env=environment, timeout=600))
            print(f"| {base} | {tree.name} | {trainer:.1f} ms | {generator:.1f} ms | {both:.1f} ms |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--base"]:
        import pytest

        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
            print(json.dumps(measure(sys.argv[2], folder, patches)))
    else:
        main()
