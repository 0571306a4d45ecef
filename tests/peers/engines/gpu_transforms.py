"""What the engines do to weights on an H100 or a B200 by default, switched in on a CPU.

The transforms are the engines' own code, and FlashInfer's. Only DeepGEMM's packing of scales is imitated. The stand-in
kernels read the weights but do not undo a rearrangement, so outputs mean something only beside a cold start's.
"""

import ast
import copy
import sys
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F

from tests.peers.engines import memory

FROM_FLASHINFER = ("srcToDstBlk", "get_shuffle_", "permute_indices", "get_reorder_rows_", "convert_to_block_layout")


def add_flashinfer():
    """Its package imports only with CUDA, so this takes the plain-torch definitions out of two of its files."""
    module = ModuleType("flashinfer")
    module.torch = torch
    for file in ("utils.py", "core.py"):
        for node in ast.parse(Path(sys.prefix, "flashinfer", file).read_text()).body:
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")
            if any(part in name for part in FROM_FLASHINFER):
                exec(f"from __future__ import annotations\n{ast.unparse(node)}", vars(module))
    sys.modules.update(dict.fromkeys(["flashinfer.utils", "flashinfer.fused_moe.core"], module))


def packed_exponents(scales, mn, block_mn=128, **_):
    """As DeepGEMM keeps scales on Blackwell: an exponent for each row, four to an int32, with the rows innermost."""
    exponents = (scales.repeat_interleave(block_mn, -2)[..., :mn, :].view(torch.int32) >> 23).to(torch.uint8)
    return F.pad(exponents, (0, -exponents.shape[-1] % 4)).view(torch.int32).mT.contiguous().mT


def dequantised(weight, scales):
    if scales.dtype == torch.int32:
        exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
        scales = (exponents << 23).view(torch.float32)
    else:
        scales = scales.repeat_interleave(128, -2)[..., : weight.shape[-2], :]
    return weight.float() * scales.repeat_interleave(128, -1)[..., : weight.shape[-1]]


def fp8_experts(layer, x, weights, chosen):
    used, chosen = chosen.long().unique(return_inverse=True)
    count, hidden = len(used), x.shape[-1]
    w13 = dequantised(layer.w13_weight[used].reshape(count, -1, hidden), layer.w13_weight_scale_inv[used])
    w2 = dequantised(layer.w2_weight[used].reshape(count, hidden, -1), layer.w2_weight_scale_inv[used])
    gate, up = torch.einsum("th,eih->tei", x.float(), w13).chunk(2, -1)
    shares = torch.zeros(len(x), count).scatter_(1, chosen, weights.float())
    return torch.einsum("te,tei,ehi->th", shares, F.silu(gate) * up, w2).to(x.dtype)


def in_vllm(gpu):
    """Experts go to CuTe-DSL (FP8: CUTLASS) on an H100 and to TRT-LLM on a B200. Dense FP8 goes to DeepGEMM on both."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8
    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.layers.quantization.utils import flashinfer_utils, fp8_utils
    from vllm.model_executor.utils import replace_parameter
    from vllm.v1.worker.worker_base import WorkerBase

    from tests.peers.engines.vllm_kernels import block_fp8_kernel

    WorkerBase.peak_memory = memory.peak
    blackwell, convert = gpu == "B200", moe.convert_to_unquantized_kernel_format
    backends = moe.UnquantizedMoeBackend
    on_hopper = getattr(backends, "FLASHINFER_CUTEDSL", backends.FLASHINFER_CUTLASS)  # 0.33 has only the latter
    backend = backends.FLASHINFER_TRTLLM if blackwell else on_hopper
    moe.convert_to_unquantized_kernel_format = lambda _, **given: convert(backend, **given)
    add_flashinfer()

    def for_deepgemm(kernel, layer):
        given = layer.weight, layer.weight_scale_inv, (128, 128)
        weight, scales = fp8_utils.deepgemm_post_process_fp8_weight_block(*given, use_e8m0=True)
        replace_parameter(layer, "weight", weight)
        replace_parameter(layer, "weight_scale_inv", scales)

    block_fp8_kernel().process_weights_after_loading = for_deepgemm
    fp8_utils.transform_sf_into_required_layout = lambda sf, mn, **_: packed_exponents(sf, mn) if blackwell else sf

    def for_flashinfer(experts_cls=None, fp8_backend=None, **given):  # 0.33 passes the second, and 0.36 the first
        return flashinfer_utils.prepare_fp8_moe_layer_for_fi(**given, is_trtllm=blackwell)

    fp8.select_fp8_moe_backend = lambda **_: (None, CPUExpertsFp8)
    fp8.convert_to_fp8_moe_kernel_format = for_flashinfer
    fp8.Fp8MoEMethod._init_moe_kernel = lambda method, layer: None
    fp8.Fp8MoEMethod.apply = lambda _, layer, x, topk_weights, topk_ids, **__: fp8_experts(
        layer, x, topk_weights, topk_ids
    )


def in_sglang(gpu):
    """On an H100 it changes nothing. On a B200, bfloat16 experts go to TRT-LLM, and FP8 to DeepGEMM."""
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.layers.quantization import fp8, fp8_utils, unquant
    from sglang.srt.model_loader import utils

    def apply_fp8(method, layer, dispatch_output):
        hidden, chosen = dispatch_output.hidden_states, dispatch_output.topk_output
        return StandardCombineInput(fp8_experts(layer, hidden, chosen.topk_weights, chosen.topk_ids))

    fp8.Fp8MoEMethod.apply = apply_fp8
    memory.add_to_sglang()
    if gpu != "B200":
        return
    requantise = fp8.requant_block_scale_ue8m0_for_deepgemm
    fp8_utils.transform_scale_ue8m0, utils.should_deepgemm_weight_requant_ue8m0 = packed_exponents, lambda **_: True
    fp8.requant_block_scale_ue8m0_for_deepgemm = lambda *a, **k: requantise(*a, **k | {"use_deepgemm_runner": True})

    method = unquant.UnquantizedFusedMoEMethod
    create_runner, forward = method.create_moe_runner, method.forward_cpu

    def create_moe_runner(self, *arguments):
        create_runner(self, *arguments)
        self.use_flashinfer_trtllm_moe = True

    def forward_cpu(self, layer, dispatch_output):
        matrices = copy.copy(layer)
        for name in ("w13_weight", "w2_weight"):
            vars(matrices)[name] = getattr(layer, name).view(self._canonical_expert_weight_shape(layer, name))
        return forward(self, matrices, dispatch_output)

    method.create_moe_runner, method.forward_cpu, method.forward_native = create_moe_runner, forward_cpu, forward_cpu
    add_flashinfer()


def shrink_weights_in_sglang():
    """As --quantization fp8 does, with kernels that a CPU lacks: a parameter with no loader replaces each weight."""
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

    def shrink(method, layer):
        layer.weight = torch.nn.Parameter(layer.weight.data.to(torch.float8_e4m3fn), requires_grad=False)

    UnquantizedLinearMethod.process_weights_after_loading = shrink
    UnquantizedLinearMethod.apply = lambda _, layer, x, bias=None: F.linear(x, layer.weight.to(x.dtype), bias)
