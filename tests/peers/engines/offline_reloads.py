"""Runs under vLLM's interpreter: python -m tests.peers.engines.offline_reloads FOLDER

What an offline LLM derives from its weights, and the reloads that it cannot do. Each check has a forked process.
"""

import multiprocessing
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import refit
from tests.peers.engines import zoo
from tests.peers.engines.offline_llm import Offline, repack_experts
from tests.peers.engines.vllm_kernels import kernel


def attention_computes_with_the_published_kv_cache_scales(folder):
    _, steps = zoo.history("fp8", folder, 2)
    for path, scale in zip(steps, (0.25, 2.0), strict=True):
        names = [f"model.layers.{layer}.self_attn.{part}_scale" for layer in (0, 1) for part in "kv"]
        zoo.edit(path, lambda _, names=names, scale=scale: {name: torch.tensor(scale) for name in names})
    with refit.publisher(uri := f"uri={folder / 'scaled'}") as publisher:
        publisher.publish(steps[1])
    torch.cpu._is_avx512_supported = lambda: True
    given = []

    @kernel
    def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, isa, k_scale, v_scale, *_):
        given.append((k_scale, v_scale))

    @kernel
    def cpu_attention_with_kv_cache(queries, key_cache, value_cache, out, *_):
        out.zero_()

    engine = Offline(steps[0], uri, {"kv_cache_dtype": "fp8"})
    engine.state()
    assert given[-1] == (0.25, 0.25) and engine.update().in_place > 0.99
    given.clear()
    engine.state()
    assert set(given) == {(2.0, 2.0)}


def experts_that_a_reload_would_not_reach_are_refused_untouched(folder):
    (uri,), steps = zoo.history("gpt_oss", folder, 2)
    repack_experts()
    engine = Offline(steps[0], uri, {})
    before = engine.state()
    with pytest.raises(refit.WeightsError, match=r"does not reach '\S+experts\S*'.*--moe-backend triton"):
        engine.update()
    assert engine.state() == before


def a_reload_borrows_the_kv_cache_or_is_refused(folder):
    """The cache is a stand-in for the one that takes all of a GPU. The function that lends it is vLLM's."""
    from vllm.platforms import current_platform

    from refit.stages.engines.servers import vllm_host

    (uri,), steps = zoo.history("qwen3_moe", folder, 2)
    repack_experts()
    engine, calls = Offline(steps[0], uri, {}), []
    (worker,) = engine.llm.collective_rpc(lambda worker: worker)
    before, cache = engine.state(), SimpleNamespace(physical_bytes=1000, torch_memory_limit=None)
    cache.buffer, worker.model_runner.extensible_kv_cache = cache, cache
    cache.release_physical, cache.recommit = lambda: calls.append("lent"), lambda: calls.append("returned")
    vllm_host.free_device_bytes = type(current_platform).free_device_memory = lambda *_, **__: 0
    torch.accelerator.memory_reserved = torch.accelerator.memory_allocated = torch.accelerator.empty_cache = lambda: 0
    for cache.physical_bytes, advice in ((1000, "--gpu-memory-utilization"), (1 << 30, "engine.flush=true")):
        with pytest.raises(refit.WeightsError, match=advice):
            engine.update()
        assert engine.state() == before
    worker.set_kv_cache_reclaimable(True)
    assert engine.update().version == "v2" and calls == ["lent", "returned"]


CHECKS = (
    attention_computes_with_the_published_kv_cache_scales,
    experts_that_a_reload_would_not_reach_are_refused_untouched,
)
if find_spec("vllm.v1.worker.extensible_kv_cache"):  # before 0.35, vLLM has no cache that it can lend
    CHECKS += (a_reload_borrows_the_kv_cache_or_is_refused,)

if __name__ == "__main__":
    failed = []
    for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core"):
        import_module(module)
    for check in CHECKS:
        process = multiprocessing.get_context("fork").Process(target=check, args=(Path(sys.argv[1], check.__name__),))
        process.start()
        process.join(600)
        process.kill()
        failed += [check.__name__] * (process.exitcode != 0)
    sys.exit(", ".join(failed) or 0)
