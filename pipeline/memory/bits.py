"""Elements as plain integers: numpy arrays on the host, torch tensors for the torch back end."""

import ctypes
from typing import Any, TypeAlias

import numpy as np
import torch

from refit.pipeline.geometry.dtypes import INTEGERS
from refit.pipeline.runtime.jit import inlined

Bits: TypeAlias = np.ndarray | torch.Tensor  # flat and contiguous

UNSIGNED: dict[int, np.dtype] = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}
_TORCH_LIKE: dict[int, np.dtype] = {1: np.dtype("u1"), 2: np.dtype("i2"), 4: np.dtype("i4"), 8: np.dtype("i8")}


def integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as integers of the same width."""
    return tensor.detach().resolve_conj().resolve_neg().view(INTEGERS[tensor.itemsize])


def to_host(bits: Bits) -> np.ndarray:
    """Unsigned integers on the host; the same memory if it is there already."""
    return bits if isinstance(bits, np.ndarray) else bits.cpu().numpy().view(UNSIGNED[bits.itemsize])


def to_torch(bits: Bits) -> torch.Tensor:
    if isinstance(bits, torch.Tensor):
        return bits
    if not bits.size:
        return torch.empty(0, dtype=INTEGERS[bits.itemsize], device="cpu")
    return torch.from_numpy((bits if bits.flags.writeable else bits.copy()).view(_TORCH_LIKE[bits.itemsize]))


def at_address(address: int, size: int, width: int) -> np.ndarray:
    """A view of host memory that the caller keeps alive."""
    return np.frombuffer(_Anywhere.from_address(address), UNSIGNED[width], size)


_Anywhere: Any = ctypes.c_char * (1 << 46)  # one type for every length: ctypes never frees an array type


def address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def scratch(size: int, width: int, pinned: bool = False) -> np.ndarray:
    """Uninitialised host memory. Pinned blocks come from torch, which keeps them for reuse."""
    if pinned:
        return to_host(torch.empty(size, dtype=INTEGERS[width], device="cpu", pin_memory=True))
    return np.empty(size, UNSIGNED[width])


@inlined
def combined(old: Any, value: Any, op: int) -> Any:
    """For kernels: an element after one value of a delta with that `Op`, not yet cut to its width."""
    old, value = np.uint64(old), np.uint64(value)
    return value if op == 0 else old + value if op == 1 else old ^ value
