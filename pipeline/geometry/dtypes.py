"""Element types, under the names that safetensors gives them."""

import torch

from refit.pipeline.errors import WeightsError

_TORCH_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # shapes are torch's: one element is a byte that holds two values
    "U16": "uint16",
    "I16": "int16",
    "F16": "float16",
    "BF16": "bfloat16",
    "U32": "uint32",
    "I32": "int32",
    "F32": "float32",
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "C64": "complex64",
}
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, own) for name, own in _TORCH_NAMES.items() if hasattr(torch, own)
}
NAMES: dict[torch.dtype, str] = {dtype: name for name, dtype in DTYPES.items()}

# Bits move as integers of the element's width, so that NaN payloads and -0.0 survive.
INTEGERS: dict[int, torch.dtype] = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype, tensor: str) -> str:
    """The safetensors name of `dtype`; `tensor` is named in the error if it has none."""
    try:
        return NAMES[dtype]
    except KeyError:
        raise WeightsError(f"{tensor!r} is {dtype}, which checkpoints cannot hold. Cast or exclude it.") from None
