"""Runs under vLLM's interpreter: python -m tests.peers.engines.quantized_llm FOLDER...

An offline LLM follows each folder's quantised history, in a forked process. vLLM's own schemes make, load and
post-process the parameters. Only the kernels that need a GPU are stand-ins, which keep the weights as they are given.
"""

import json
import multiprocessing
import re
import sys
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import refit
from refit.stages.engines.servers.vllm import rank_of
from tests.peers.engines.offline_llm import Offline
from tests.peers.engines.tour import differing, tour
from tests.peers.engines.vllm_kernels import kernel

LAYERS = "vllm.model_executor.layers"
SCHEMES = f"{LAYERS}.quantization.compressed_tensors.schemes.compressed_tensors_"
EXPERTS = f"{LAYERS}.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
CONSTANT = ("zero_point", "global_scale", "scale_2", "scale_inv", "g_idx")
# vLLM leaves unused activation scales uninitialised, and a joined layer's shape as that of the part loaded last.
UNREAD = re.compile(r"input_(global_)?scale|weight_shape")
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dequantised(weight, scale, factor=None):
    """Of any of the formats, for one matrix or for packed experts."""
    if weight.dtype == torch.int32:
        values = ((weight[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2) - 8.0
    elif weight.dtype == torch.uint8:
        values = FP4[torch.stack([weight & 15, weight >> 4], -1).flatten(-2).long()]
    else:
        values = weight.float()
    scale = torch.exp2(scale - 127.0) if scale.dtype == torch.uint8 else scale.float()
    for dim in (-2, -1):
        scale = scale.repeat_interleave(values.shape[dim] // scale.shape[dim], dim)
    return (values * scale * (1 if factor is None else factor[..., None, None])).bfloat16()


def add_linear_kernels():
    """INT4 goes through vLLM's own repacking for CPUs, and FP8 by the channel through its torch kernel."""

    @kernel
    def cpu_gemm_wna16(x, packed, out, scales, *_):
        words = packed.view(-1, x.shape[-1], 2).permute(1, 0, 2).flatten(1)
        levels = ((words[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1) - 8
        out.copy_(x @ (levels * scales.repeat_interleave(x.shape[-1] // len(scales), 0)).to(x.dtype))

    @kernel
    def fp8_scaled_mm_cpu(x, weight, scale, block, bias, dtype, packed):
        return F.linear(x, dequantised(weight, scale), None if bias is None else bias.to(dtype))

    def stand_in(base):
        class Linear(base):
            def __init__(self, *_, **__):
                self.config = None

            def process_weights_after_loading(self, layer):
                pass

            def apply_weights(self, layer, x, bias=None):
                factor = getattr(layer, "weight_global_scale", None)
                return F.linear(x, dequantised(layer.weight, layer.weight_scale, factor), bias)

        return Linear

    for scheme, name in (("w4a4_nvfp4", "nvfp4"), ("w4a4_mxfp4", "mxfp4"), ("w8a8_mxfp8", "mxfp8")):
        emulation = vars(import_module(f"vllm.model_executor.kernels.linear.{name}.emulation"))
        base = next(value for key, value in emulation.items() if key.startswith("Emulation"))
        setattr(import_module(SCHEMES + scheme), f"init_{name}_linear_kernel", stand_in(base))


def add_expert_kernels():
    oracles = {
        name: import_module(f"{LAYERS}.fused_moe.oracle.{name}") for name in ("fp8", "int_wna16", "mxfp4", "nvfp4")
    }

    class Experts(import_module(f"{LAYERS}.fused_moe.experts.cpu_moe").CPUUnquantizedExperts):
        def process_weights_after_loading(self, layer):
            pass

        def moe_problem_size(self, x, w1, w2, topk_ids):
            return len(w1), len(x), w1.shape[1], x.shape[1], topk_ids.shape[1]

        def apply(self, *, w1, w2, **rest):
            w1, w2 = dequantised(w1, self.w1_scale, self.g1_alphas), dequantised(w2, self.w2_scale, self.g2_alphas)
            super().apply(w1=w1, w2=w2, **rest)

    def make(moe_quant_config, moe_config, routing_tables, **_):
        return oracles["fp8"].make_moe_kernel(moe_quant_config, moe_config, Experts, routing_tables)

    def giving(*names):
        return lambda **given: tuple(given.get(name) for name in names)

    def choose(backend):
        return lambda *_, **__: (backend, Experts)

    fp8 = choose(oracles["fp8"].Fp8MoeBackend.TRITON)
    nvfp4 = ("w13", "w13_scale", "w13_scale_2", "a13_scale", "w2", "w2_scale", "w2_scale_2", "a2_scale")
    mxfp4 = [f"{part}_{end}" for end in ("weight", "weight_scale", "bias") for part in ("w13", "w2")]
    patches = {
        f"{LAYERS}.quantization.fp8": {"select_fp8_moe_backend": fp8},
        f"{EXPERTS}w8a8_fp8": {"select_fp8_moe_backend": fp8},
        f"{EXPERTS}w8a8_mxfp8": {"select_mxfp8_moe_backend": fp8},
        f"{EXPERTS}wna16": {
            "select_wna16_moe_backend": choose(oracles["int_wna16"].WNA16MoEBackend.TRITON),
            "convert_to_wna16_moe_kernel_format": giving("w13", "w2", "w13_scale", "w2_scale", *[None] * 4),
            "make_wna16_moe_kernel": make,
        },
        f"{EXPERTS}w4a4_nvfp4": {
            "select_nvfp4_moe_backend": choose(oracles["nvfp4"].NvFp4MoeBackend.MARLIN),
            "convert_to_nvfp4_moe_kernel_format": giving(*nvfp4),
            "make_nvfp4_moe_kernel": make,
        },
        f"{LAYERS}.quantization.mxfp4": {
            "select_mxfp4_moe_backend": choose(oracles["mxfp4"].Mxfp4MoeBackend.EMULATION),
            "convert_weight_to_mxfp4_moe_kernel_format": giving(*mxfp4),
            "convert_gpt_oss_weight_to_mxfp4_moe_kernel_format": giving(*mxfp4),
            "make_mxfp4_moe_kernel": make,
        },
    }
    for module, names in patches.items():
        for name, value in names.items():
            assert hasattr(import_module(module), name), name
            setattr(import_module(module), name, value)


class Quantised(Offline):
    def state(self):
        return {name: value for name, value in super().state().items() if not UNREAD.search(name)}


def experts_error(model, trained):
    """How far the last layer's experts are from the trainer's gate and up projections, if they are quantised."""
    layer = [module for module in model.modules() if hasattr(module, "w13_weight")][-1]
    scale = getattr(layer, "w13_weight_scale", getattr(layer, "w13_weight_scale_inv", None))
    if scale is None:
        return None
    served = dequantised(layer.w13_weight, scale, getattr(layer, "w13_weight_scale_2", None)).float()
    return float((served - trained).norm() / trained.norm())


def in_place_after_a_reload(engine, second):
    """vLLM's layerwise reload, which a mirror goes through too, leaves the experts' kernel with temporary scales."""
    engine.update("v3")
    third, (host,) = engine.state(), engine.llm.collective_rpc(lambda worker: rank_of(worker).engine.host)
    host.reload(iter(load_file(f"{second}/model.safetensors").items()), [host.model])
    assert engine.update("v3").in_place == 1
    assert not (wrong := differing(engine.state(), third)), wrong
    engine.update("v2")


def follow(folder):
    case = json.loads((folder / "case.json").read_text())
    try:
        engine = Quantised(case["steps"][1], f"uri={folder / 'run'}", case["options"])
        cold = engine.state()
        report = tour(engine, case["steps"], constant=CONSTANT)
        if folder.name == "qwen3_moe-FP8_DYNAMIC":
            in_place_after_a_reload(engine, case["steps"][1])
        outcome = {"error": None, "in_place": report.in_place}
        if (path := folder / "experts.pt").exists():
            (outcome["experts_error"],) = engine.llm.apply_model(partial(experts_error, trained=torch.load(path)))
        try:
            with refit.subscriber(engine.llm, f"uri={folder / 'plain'}") as subscriber:
                subscriber.sync()
        except refit.WeightsError as error:
            outcome["refusal"] = str(error)
        assert not differing(engine.state(), cold)
    except Exception:
        outcome = {"error": traceback.format_exc()}
    (folder / "outcome.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    add_linear_kernels()
    add_expert_kernels()
    for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core", "refit.stages.engines.servers.rank"):
        import_module(module)
    for each in map(Path, sys.argv[1:]):
        process = multiprocessing.get_context("fork").Process(target=follow, args=(each,))
        process.start()
        process.join(600)
        process.kill()
