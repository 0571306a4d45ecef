"""What a new vLLM replica reads from a long history, and how soon it serves, beside a start from a local checkpoint."""

import re
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import save_file

import refit
from refit.pipeline.cli import workloads
from tests.peers.engines.servers import Vllm

PROBE_EVERY = 8  # versions between those at which a late joiner's reads are counted


def measure(model: Path, sigma: float, versions: int, rounds: int, overrides) -> list[dict]:
    with tempfile.TemporaryDirectory(prefix="refit-bench-") as temporary:
        folder = Path(temporary)
        total_bytes, most_read = publish(model, folder, sigma, versions, overrides)
        ways = {"checkpoint": [folder / "checkpoint"], "history": [folder / "run", "--load-format", "refit"]}
        rows, checksums = [], set()
        for step in range(-1, rounds):  # the first round fills the page cache and compiles Refit's kernels
            for way, arguments in ways.items():
                with Vllm(folder, flags=["--download-dir", folder / "downloads"]) as server:
                    row = start(server, arguments) | {"contender": way, "step": step, "total_bytes": total_bytes}
                    checksums.add(str(server.checksums()))
                rows += [row | {"versions": versions, "most_read_bytes": most_read}] if step >= 0 else []
        assert len(checksums) == 1, "the replica's weights are not the checkpoint's"
        return rows


def publish(model: Path, folder: Path, sigma: float, versions: int, overrides) -> tuple[int, int]:
    """Leaves the last version as a checkpoint too. Gives the model's bytes, and the most that a late joiner read."""
    weights, random = workloads.copied(workloads.checkpoint(str(model))), np.random.default_rng(0)
    checkpoint, uri, most_read = folder / "checkpoint", f"uri={folder / 'run'}", 0
    checkpoint.mkdir()
    shutil.copy(model / "config.json", checkpoint)
    with refit.publisher(uri, *overrides) as publisher:
        for number in range(1, versions + 1):
            workloads.step(weights, sigma, random)
            if number == versions:  # a folder brings its config along
                save_file(weights, checkpoint / "model.safetensors")
            report = publisher.publish(checkpoint if number == versions else weights)
            if number % PROBE_EVERY == 0 or number == versions:
                with refit.subscriber({name: torch.zeros_like(each) for name, each in weights.items()}, uri) as joiner:
                    most_read = max(most_read, joiner.sync().wire_bytes)
    return report.total_bytes, most_read


def start(server: Vllm, arguments) -> dict:
    """Until the first answer. Memory is the most that the server's processes held, apart from mapped files."""
    peak, done, began = [0], threading.Event(), time.perf_counter()

    def watch():
        while not done.wait(0.2):
            with suppress(psutil.Error, AttributeError):  # a process has ended, or the first has not begun
                top = psutil.Process(server.process.pid)
                sizes = [process.memory_info() for process in (top, *top.children(recursive=True))]
                peak[0] = max(peak[0], sum(size.rss - size.shared for size in sizes))

    threading.Thread(target=watch, daemon=True).start()
    try:
        server.start(*arguments).logprobs()
    finally:
        done.set()
    seconds, fetched = time.perf_counter() - began, re.findall(r"([\d,]+) fetched", server.log.read_text())
    read = sum(int(count.replace(",", "")) for count in fetched)
    return {"seconds": seconds, "read_bytes": read, "memory_bytes": peak[0]}
