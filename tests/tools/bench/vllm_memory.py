"""The extra host memory of a vLLM rank that follows 1% steps, for each architecture of the tests' zoo.

Runs under vLLM's interpreter: python -m tests.tools.bench.vllm_memory OUT.json [MODEL...]

Each model gets a forked process with an offline LLM, so that vLLM is imported once.
"""

import ctypes
import gc
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import refit
from tests.peers.engines import offline_llm, zoo
from tests.tools.engine_pause import extra_memory, flipping, random_model, resident, warming_up, weights_of


def publish(kind, folder):
    source = random_model(kind, folder / "model")
    weights, overrides = weights_of(source), [f"uri={folder / 'run'}", f"seed={source}"]
    small = warming_up(weights, folder / "small")
    with refit.publisher(*overrides) as publisher:
        reports = [publisher.publish(step) for step in itertools.islice(flipping(weights), 3)]
    sizes = {"total_bytes": reports[-1].total_bytes, "changed_bytes": reports[-1].changed_bytes}
    return str(source), small, (overrides, [report.version for report in reports]), sizes


def follow(kind, source, small, steps):
    offline_llm.build_towers()
    uri, *overrides = small[0]
    engine = offline_llm.Offline(source, uri, {"language_model_only": True} if "_vl" in kind else {}, overrides)
    engine.state()
    before = trimmed()
    list(map(engine.update, small[1]))
    fixed = trimmed() - before
    with refit.subscriber(engine.llm, *steps[0]) as subscriber:
        return {"fixed_bytes": fixed, "memory_bytes": extra_memory([os.getpid()], subscriber.sync, steps[1])}


def trimmed():
    """Hand back what the allocator has kept, since memory that Refit took from there would not show."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident([os.getpid()])


def forked(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(600)


def measure(kind):
    with tempfile.TemporaryDirectory(prefix="refit-bench-") as folder:
        *histories, sizes = forked(publish, kind, Path(folder))
        row = {"model": kind} | sizes | forked(follow, kind, *histories)
    row["memory_share"] = row["memory_bytes"] / row["total_bytes"]
    print(row, flush=True)
    return row


if __name__ == "__main__":
    for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core"):
        import_module(module)
    out, *kinds = sys.argv[1:]
    skipped = ("mtp", "fp8_moe")  # on a CPU, vLLM loads these only with a draft model or with stand-ins for a GPU
    Path(out).write_text(json.dumps([measure(kind) for kind in kinds or zoo.CONFIGS if kind not in skipped]))
