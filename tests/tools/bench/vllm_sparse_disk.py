"""Refit beside vLLM's own sparse_disk back end, each feeding an idle vLLM server. Run by vLLM's interpreter:

python -m tests.tools.bench.vllm_sparse_disk MODEL STEPS ROWS.json [OVERRIDE...]
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import refit
from refit.pipeline.cli import workloads
from refit.pipeline.memory.bits import integers
from refit.pipeline.runtime.threads import default_count
from refit.stages.backends.weights.checkpoints import locate
from refit.stages.engines.servers.updater import ServerUpdater
from tests.peers.engines import launch_vllm  # noqa: F401  (without its stand-ins, vLLM cannot be imported on a CPU)
from tests.peers.engines.servers import Vllm

SIGMA, WARMUP = 2e-6, 2


class Ours:
    name, backend = "sparse_delta", "refit"

    def __init__(self, server, weights, overrides):
        self._weights, self._publisher = weights, refit.publisher(*overrides)
        self._updater = ServerUpdater(server.driver(mode="keep", flush=False), overrides)

    def publish(self):
        self._report = self._publisher.publish(self._weights)
        return self._report.wire_bytes

    def update(self):
        return self._updater.update(self._report.version).pause_seconds

    def close(self):
        self._publisher.close()


class SparseDisk:
    """vLLM leaves the diff to its user, so that is plain torch."""

    name, backend = "sparse_disk", "sparse_disk"

    def __init__(self, server, weights, _):
        from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.sparse_disk_engine import SparseDiskTrainerInitInfo

        self._weights, self._base, self._folder = weights, workloads.copied(weights), server.folder / "patches"
        self._driver = server.driver(mode="keep", flush=False)
        self._folder.mkdir()
        settings = SparseDiskTrainerInitInfo(patch_dir=str(self._folder), rank=0)
        self._engine = WeightTransferTrainerFactory.trainer_init(settings, client=HTTPVLLMWeightSyncClient(server.url))

    def publish(self):
        from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

        patches = []
        for name, tensor in self._weights.items():
            new, old = tensor.view(-1), self._base[name].view(-1)
            at = (integers(new) != integers(old)).nonzero().view(-1)
            old[at] = values = new[at]
            patches.append(SparseWeightPatch(name, at.int(), values, tuple(tensor.shape)))
        self._engine.publish(patches)
        return max(self._folder.iterdir()).stat().st_size

    def update(self):
        start = time.perf_counter()
        self._driver.pause()
        self._engine.send_weights()
        self._driver.resume()
        return time.perf_counter() - start

    def close(self):
        self._base.clear()


@contextmanager
def awake(server):
    """A server that has just been called polls for a while, on cores that the other contender is timed on."""
    os.killpg(server.process.pid, signal.SIGCONT)
    yield
    os.killpg(server.process.pid, signal.SIGSTOP)


def turn(contender, server):
    """One step's figures, and the engine's own checksums of its weights afterwards."""
    start = time.perf_counter()
    sent = contender.publish()
    publishing = time.perf_counter() - start
    with awake(server):
        start = time.perf_counter()
        pause = contender.update()
        seconds = publishing + time.perf_counter() - start
        row = {"contender": contender.name, "wire_bytes": sent, "publish_seconds": publishing}
        return row | {"pause_seconds": pause, "seconds": seconds}, server.checksums()


def measure(model, steps, overrides, folder, stack):
    def start(kind):
        flags = "--weight-transfer-config", json.dumps({"backend": kind.backend})
        servers[kind].start(model, *flags, OMP_NUM_THREADS=str(default_count()))

    torch.set_num_threads(default_count())
    weights, random, rows = workloads.copied(workloads.checkpoint(str(model))), np.random.default_rng(0), []
    servers = {kind: stack.enter_context(Vllm(tempfile.mkdtemp(dir=folder))) for kind in (Ours, SparseDisk)}
    with ThreadPoolExecutor() as threads:
        list(threads.map(start, servers))
    overrides = [f"uri={folder / 'run'}", f"seed={model}", *overrides]
    contenders = {kind(server, weights, overrides): server for kind, server in servers.items()}
    for contender in contenders:
        stack.callback(contender.close)
    for step in range(WARMUP + steps):
        workloads.step(weights, SIGMA, random)
        figures, (ours, theirs) = zip(*(turn(*pair) for pair in contenders.items()), strict=True)
        assert ours == theirs, f"the two engines' weights differ after step {step}"
        rows += [row | {"step": step} for row in figures if step >= WARMUP]
    shutil.copy(model / "config.json", folder)
    save_file(weights, folder / "model.safetensors")
    with awake(servers[Ours]):
        servers[Ours].reload(folder)
        assert servers[Ours].checksums() == ours, "the engines' weights are not the trainer's"
    return rows


if __name__ == "__main__":
    source, count, out, *more = sys.argv[1:]
    with tempfile.TemporaryDirectory(prefix="refit-bench-") as temporary, ExitStack() as opened:
        Path(out).write_text(json.dumps(measure(locate(source), int(count), more, Path(temporary), opened)))
