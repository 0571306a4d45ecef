"""Refit beside vLLM's own sparse updates, each feeding an idle vLLM server. Run by vLLM's interpreter:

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
    name, flags = "sparse_delta", ()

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


def _changes(weights, base):
    """vLLM leaves the diff to its user, so that is plain torch. It moves the base on."""
    for name, tensor in weights.items():
        new, old = tensor.view(-1), base[name].view(-1)
        at = (integers(new) != integers(old)).nonzero().view(-1)
        old[at] = values = new[at]
        yield name, at.int(), values


class SparseDisk:
    name, flags = "sparse_disk", ("--weight-transfer-config", json.dumps({"backend": "sparse_disk"}))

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

        changes = _changes(self._weights, self._base)
        patches = [SparseWeightPatch(name, at, new, tuple(self._weights[name].shape)) for name, at, new in changes]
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


class WeightPatch:
    """vLLM's in-place patches. Its sparse_nccl engine brings them over NCCL, and here they come in a file."""

    name = "checkpoint_weight_patch"
    flags = "--worker-extension-cls", "tests.tools.bench.vllm_patch_worker.PatchWorker"

    def __init__(self, server, weights, _):
        self._weights, self._base, self._file = weights, workloads.copied(weights), server.folder / "patch.safetensors"
        self._server, self._driver = server, server.driver(mode="keep", flush=False)

    def publish(self):
        tensors = {}
        for name, at, values in _changes(self._weights, self._base):
            tensors |= {f"{name}/indices": at, f"{name}/values": values}
        save_file(tensors, self._file, {name: json.dumps(tensor.shape) for name, tensor in self._weights.items()})
        return self._file.stat().st_size

    def update(self):
        start = time.perf_counter()
        self._driver.pause()
        self._server.call("/collective_rpc", {"method": "load_patches", "kwargs": {"path": str(self._file)}})
        self._driver.resume()
        return time.perf_counter() - start

    def close(self):
        self._base.clear()


@contextmanager
def awake(server):
    """A server that has just been called polls for a while, on cores that another contender is timed on."""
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
        servers[kind].start(model, *kind.flags, OMP_NUM_THREADS=str(default_count()))

    torch.set_num_threads(default_count())
    weights, random, rows = workloads.copied(workloads.checkpoint(str(model))), np.random.default_rng(0), []
    kinds = Ours, SparseDisk, WeightPatch
    servers = {kind: stack.enter_context(Vllm(tempfile.mkdtemp(dir=folder))) for kind in kinds}
    with ThreadPoolExecutor() as threads:
        list(threads.map(start, servers))
    overrides = [f"uri={folder / 'run'}", f"seed={model}", *overrides]
    contenders = {kind(server, weights, overrides): server for kind, server in servers.items()}
    for contender in contenders:
        stack.callback(contender.close)
    for step in range(WARMUP + steps):
        workloads.step(weights, SIGMA, random)
        figures, (ours, *theirs) = zip(*(turn(*pair) for pair in contenders.items()), strict=True)
        assert all(each == ours for each in theirs), f"the engines' weights differ after step {step}"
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
