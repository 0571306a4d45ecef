"""Compiles the Triton kernels for one GPU, which need not be there, and prints what came out as JSON.

It runs in a process of its own, because a process that interprets kernels cannot compile them.
"""

import json
import re
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from refit.pipeline.memory.fused import formats, kernels
from refit.pipeline.memory.fused.walks import constants

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def compiled(kernel, target, fixed, warps=formats.WARPS):
    signature = {own.name: "constexpr" if own.is_constexpr else own.annotation for own in kernel.params}
    options = {"num_warps": warps, "enable_fp_fusion": False}
    made = triton.compile(ASTSource(kernel, signature, fixed), target=target, options=options)
    text = made.asm.get("ptx") or made.asm["amdgcn"]
    return {
        "bytes": len(made.asm.get("cubin") or made.asm["hsaco"]),
        "wide_loads": len(re.findall(r"ld\.global\.(?:v4\.b32|v2\.b64)|global_load_dwordx4", text)),
        "barriers": len(re.findall(r"bar\.sync|s_barrier", text)),
        "shared_bytes": made.metadata.shared,
    }


if __name__ == "__main__":
    target, variants = TARGETS[sys.argv[1]], json.loads(sys.argv[2])
    fixed = [constants(form) | {"MODE": mode, "GROUP": group} for mode, form, group in variants]
    others = {"patch": compiled(kernels.patch, target, {}), "gather": compiled(kernels.gather, target, constants(4), 1)}
    print(json.dumps(others | {"walks": [compiled(kernels.walk, target, variant) for variant in fixed]}))
