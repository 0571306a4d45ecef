"""`sglang.launch_server`, without the CUDA-only libraries that it imports. Ranks import this module again."""

import functools
import importlib.abc
import importlib.machinery
import json
import multiprocessing
import os
import sys
import types
from pathlib import Path

import torch

from tests.peers.engines import gpu_transforms, sglang_kernels, vision  # noqa: F401
from tests.peers.engines.faults import failing


class Absent(types.ModuleType):
    """Its names import, and any call raises."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name}")

        return missing


class KernelFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.split(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def add_expert_parallelism():
    """Its plain-torch experts fail on -1, which marks another rank's expert."""
    from sglang.srt.layers.moe import fused_moe_native

    forward = fused_moe_native.moe_forward_native

    def local(layer, x, chosen, config):
        weights, ids = chosen.topk_weights * (chosen.topk_ids >= 0), chosen.topk_ids.clamp(min=0)
        # One column at a time, because it needs the ids in a row to differ.
        columns = zip(weights.split(1, 1), ids.split(1, 1), strict=True)
        return sum(forward(layer, x, (*column, None), config).float() for column in columns).to(x.dtype)

    fused_moe_native.moe_forward_native = local


def add_adapters():
    """Its LoRA layers ask for pinned memory."""

    def unpinned(make):
        return functools.wraps(make)(lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs))

    torch.tensor, torch.zeros, torch.empty = map(unpinned, (torch.tensor, torch.zeros, torch.empty))
    torch.Tensor.pin_memory = lambda self: self


def add_latent_attention():
    """Its plain-torch attention reads keys only from the cache, so MLA must take its absorbed form in prefill too."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)


def add_image_cache():
    """The action "images" of /weights_checker counts the cached embeddings of images, and then adds one."""
    from sglang.srt.managers import io_struct, mm_schedule
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Manager
    from sglang.srt.mem_cache.multimodal_cache import EmbeddingResult

    check = Manager.check_weights

    def check_weights(manager, request):
        if request.action != "images":
            return check(manager, request)
        if mm_schedule.embedding_cache is None:
            mm_schedule.init_mm_embedding_cache(1 << 20)
        count = len(mm_schedule.embedding_cache)
        mm_schedule.embedding_cache.set(count, EmbeddingResult(embedding=torch.ones(4)))
        return io_struct.CheckWeightsReqOutput(success=True, message=str(count))

    Manager.check_weights = check_weights


def add_stage_checksums():
    """Only a pipeline's first stage answers /weights_checker, so each stage also leaves its checksums in a file."""
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Manager
    from sglang.srt.runtime_context import get_parallel

    check = Manager.check_weights

    def check_weights(manager, request):
        answer = check(manager, request)
        if request.action == "checksum" and get_parallel().tp_rank == 0:
            ranks = [rank.checksums for rank in answer.payload]
            Path(f"stage{get_parallel().pp_rank}.json").write_text(json.dumps(ranks))
        return answer

    Manager.check_weights = check_weights


def add_host_cache():
    """The copies between a GPU's KV cache and the host's tier, which has no pinned memory here."""
    from sglang.srt.mem_cache.pool_host import base, mha

    def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices].view(target.dtype)

    class Event(torch.cpu.Event):
        def __init__(self, **_): ...

        def elapsed_time(self, other):
            return 1.0

    add_adapters()
    torch.cpu.Event, torch.cpu.Stream.synchronize = Event, lambda self: None
    mha.transfer_kv_direct, base.HICACHE_HOST_MEMORY_RESERVE_BYTES = transfer_kv_direct, 0
    mha.ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.zeros(dims, dtype=dtype)


def add_fault():
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod as Method

    Method.process_weights_after_loading = failing(Method.process_weights_after_loading)


sys.meta_path.append(KernelFinder())
add_fault()
add_image_cache()
if "--ep-size" in sys.argv:
    add_expert_parallelism()
if "--disable-chunked-prefix-cache" in sys.argv:  # which only models with MLA have
    add_latent_attention()
if "--enable-lora" in sys.argv:
    add_adapters()
if "--enable-hierarchical-cache" in sys.argv:
    add_host_cache()
if "--pp-size" in sys.argv:
    add_stage_checksums()
config = json.loads(Path(sys.argv[sys.argv.index("--model-path") + 1], "config.json").read_text())
if "linear_attention" in config.get("layer_types", ()):
    sglang_kernels.add_delta_nets()
if "quantization_config" in config:
    sglang_kernels.add_block_fp8()
if config["model_type"] == "gpt_oss":
    sglang_kernels.add_attention_sinks()
if "AS_ON" in os.environ:
    gpu_transforms.in_sglang(os.environ["AS_ON"])
if "SHRINK_WEIGHTS" in os.environ:
    gpu_transforms.shrink_weights_in_sglang()

if __name__ == "__main__":
    from sglang.launch_server import load_plugins, prepare_server_args, run_server

    if os.environ.get("FORK_RANKS"):  # it spawns them, and each then takes as long again to import it
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
    load_plugins()
    run_server(prepare_server_args(sys.argv[1:]))
