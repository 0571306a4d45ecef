"""The host's CPU time in a step of the device path, for each million changes, on a simulated device.

Each checkout runs this file in a process of its own, and they take turns at each step. The simulated device's own work
is left out, and all else that `publish` and `sync` do is counted. `both_seconds` also leaves out the store, which
is the same for any device. The target is for `added_seconds`, which is that less a step with no changes.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[3].resolve()
NOW, EARLIER, EARLIER_COMMIT = "This release", "0.1", "d168e98"
WARM_UP, PATIENCE_S = 2, 300
CASES = (("host", "1%"), ("host", "3%"), ("device", "1%"))  # `diff.base`, and the share changed
FIGURES = ("trainer_seconds", "generator_seconds", "both_seconds", "added_seconds")
# Freed memory is used again, as torch does with pinned and device memory. Otherwise page faults would be most of it.
ENVIRONMENT = {"TRITON_INTERPRET": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
ENVIRONMENT["OMP_NUM_THREADS"] = "1"  # else torch's threads spin after each simulated copy, and count as the host's


@contextmanager
def released():
    """The earlier release's files, from this clone's history."""
    with tempfile.TemporaryDirectory(prefix="refit-bench-") as folder:
        archive = subprocess.run(["git", "-C", ROOT, "archive", EARLIER_COMMIT], capture_output=True, timeout=60)
        if archive.returncode:
            raise SystemExit(
                f"The part host needs a full clone, with commit {EARLIER_COMMIT}: {archive.stderr.decode()}"
            )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True, timeout=60)
        yield Path(folder)


def measure(checkouts, steps, cases=CASES):
    """A row of medians for each case and each named checkout."""
    rows = []
    for base, changed in cases:
        with ExitStack() as stack:
            takers = [stack.enter_context(_stepping(tree, base, changed)) for tree in checkouts.values()]
            turns = [[step() for step in takers] for _ in range(WARM_UP + steps)][WARM_UP:]
        for name, own in zip(checkouts, zip(*turns, strict=True), strict=True):
            medians = map(median, zip(*own, strict=True))
            facts = {"base": base, "changed": changed, "release": name}
            rows.append(facts | dict(zip(FIGURES, medians, strict=True)))
    return rows


def ratio(rows, changed):
    """Between the releases, with the default base."""
    seconds = {
        row["release"]: row["added_seconds"] for row in rows if (row["base"], row["changed"]) == ("host", changed)
    }
    return seconds[NOW] / seconds[EARLIER]


@contextmanager
def _stepping(tree, base, changed):
    """Gives a function that makes a checkout take one step, and returns its `FIGURES`."""

    def step():
        print(file=process.stdin, flush=True)
        line = reader.submit(process.stdout.readline).result(PATIENCE_S)
        assert line, f"the step failed in {tree}"
        return json.loads(line)

    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": f"{tree / '.pkg'}{os.pathsep}{tree}"}
    command, pipes = (
        [sys.executable, "-P", __file__, base, changed],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with ThreadPoolExecutor(1) as reader, subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            yield step
            process.stdin.close()
            assert process.wait(PATIENCE_S) == 0, f"the generator's weights are not the trainer's in {tree}"
        finally:
            process.kill()


def _take_steps(base, share, folder, patches):
    """In a checkout's process: for each line of input, take a step and print its `FIGURES`."""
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

    def step():
        """Its changes, and its seconds on the trainer, on the generator, and on both less the store."""
        in_store.clear()
        seconds = []
        for side in (lambda: sender.publish(weights), receiver.sync):
            on_device.clear()
            report = timed(side, seconds)()
            seconds[-1] -= sum(on_device)
        return report.changed_bytes / 2, *seconds, sum(seconds) - sum(in_store)

    patches.setattr(trial, "trusted", lambda *_: True)
    for name in ("_drain", "_allocate"):
        patches.setattr(SimulatedDevice, name, timed(getattr(SimulatedDevice, name), on_device))
    moved = importlib.util.find_spec("refit.stages.backends")  # since 0.1
    store = importlib.import_module(f"refit.stages.{'backends.' if moved else ''}stores.directory").DirectoryStore
    for name in ("put", "get", "read_into", "size"):
        patches.setattr(store, name, timed(getattr(store, name), in_store))
    SimulatedDevice(patches, in_numpy)
    weights = {name: torch.full(shape, 1.5, dtype=torch.bfloat16) for name, shape in LAYOUTS["SmolLM2-135M"].items()}
    target, random = cloned(weights), np.random.default_rng(0)
    shared = (f"uri={folder}", "workers=0", "snapshot.mode=never")
    with (
        refit.publisher(*shared, "diff.backend=triton", f"diff.base={base}") as sender,
        refit.subscriber(target, *shared, "install.backend=triton") as receiver,
    ):
        sender.publish(weights)
        receiver.sync()
        for _ in sys.stdin:
            *_, fixed = step()
            for tensor in weights.values():
                bits = tensor.view(torch.int16).view(-1).numpy()
                at = random.integers(len(bits), size=int(share * len(bits)))
                bits[at] += (random.geometric(0.6, len(at)) * random.choice([-1, 1], len(at))).astype(np.int16)
            changes, trainer, generator, both = step()
            print(json.dumps([1e6 * each / changes for each in (trainer, generator, both, both - fixed)]), flush=True)
    assert_same_bits(target, weights)


if __name__ == "__main__":
    import pytest

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
        _take_steps(sys.argv[1], float(sys.argv[2].rstrip("%")) / 100, folder, patches)
