"""Raw memory: elements as plain integers, tables of spans, and the host pages beneath them."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numba import carray

from refit.pipeline.geometry.tensors import (
    ADDRESS,
    COL,
    COL_OFFSETS,
    COL_STEP,
    COLS,
    INTEGERS,
    OFFSET,
    ROW,
    ROW_OFFSETS,
    ROW_STEP,
    ROWS,
    STRIDE,
    TILE,
)
from refit.pipeline.runtime.jit import inlined, pointer, to_bfloat16

Bits: TypeAlias = np.ndarray | torch.Tensor  # flat and contiguous

UNSIGNED: dict[int, np.dtype] = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}
_TORCH_LIKE: dict[int, np.dtype] = {1: np.dtype("u1"), 2: np.dtype("i2"), 4: np.dtype("i4"), 8: np.dtype("i8")}

_Anywhere: Any = ctypes.c_char * (1 << 46)  # one type for every length: ctypes never frees an array type

_POPULATE_WRITE = 23  # madvise on Linux 5.14 and later; it changes no byte, so the engine may go on reading

_WIPE_ON_FORK = 18  # madvise on Linux 4.14 and later: a child sees zeros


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


def viewed(data: np.ndarray, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """The same bytes as a tensor. Torch cannot view an empty array as another dtype."""
    return torch.from_numpy(data).view(dtype).reshape(shape) if data.size else torch.empty(shape, dtype=dtype)


def extent(tensor: torch.Tensor, beyond: int = 0) -> torch.Tensor:
    """All from its first element to `beyond` its last, flat, with any gaps that its strides leave."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach + beyond + 1 if tensor.numel() else 0,), (1,))


def at_address(address: int, size: int, width: int) -> np.ndarray:
    """A view of host memory that the caller keeps alive."""
    return np.frombuffer(_Anywhere.from_address(address), UNSIGNED[width], size)


def address_of(bits: Bits) -> int:
    return bits.data_ptr() if isinstance(bits, torch.Tensor) else int(bits.__array_interface__["data"][0])


def view_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for tensors that show the same memory in the same way."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def scratch(size: int, width: int, pinned: bool = False) -> np.ndarray:
    """Uninitialised host memory. Pinned blocks come from torch, which keeps them for reuse."""
    if pinned:
        return to_host(torch.empty(size, dtype=INTEGERS[width], device="cpu", pin_memory=True))
    return np.empty(size, UNSIGNED[width])


@cache
def nan_bits(stored: torch.dtype, published: torch.dtype, device: torch.device | str) -> int:
    """The bits that torch's cast to a 16-bit float gives a NaN. They differ between CPUs, CUDA and ROCm."""
    if stored == published or published.itemsize != 2:
        return 0
    return int(torch.full((64,), torch.nan, dtype=stored, device=device).to(published).view(torch.int16)[0]) & 0xFFFF


@inlined
def round_to_bfloat16(source: int, target: int, count: int, nan: int) -> None:
    """For kernels: cast `count` float32 at one address to bfloat16 at another, to the nearest even as torch does."""
    wide, narrow = carray(pointer(source), count, np.uint32), carray(pointer(target), count, np.uint16)
    for at in range(np.uint64(count)):
        narrow[at] = to_bfloat16(wide[at], nan)


@inlined
def combined(old: Any, value: Any, op: int) -> Any:
    """For kernels: an element after one value of a delta with that `Op`, not yet cut to its width."""
    old, value = np.uint64(old), np.uint64(value)
    return value if op == 0 else old + value if op == 1 else old ^ value


@inlined
def displacement(span: np.ndarray, row: int, col: int) -> int:
    """For kernels: the bytes from a scattered span's address to the element at `row` and `col` of that span."""
    down = carray(pointer(span[ROW_OFFSETS] + 8 * (span[ROW] + row)), 1, np.int64)[0]
    across = carray(pointer(span[COL_OFFSETS] + 8 * (span[COL] + col)), 1, np.int64)[0]
    return down + across + row * span[ROW_STEP]


def place(blocks: np.ndarray, tiles: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Add to each block where it is, given the address and steps of the tiles that the blocks lie in."""
    tile, where = tiles[blocks[:, TILE]], places[blocks[:, TILE]]
    spans = np.empty((len(blocks), ADDRESS + places.shape[1]), np.int64)
    spans[:, : TILE + 1] = blocks[:, : TILE + 1]
    spans[:, ADDRESS] = where[:, 0] + (blocks[:, ROW] - tile[:, ROW]) * where[:, 1]
    spans[:, ADDRESS] += (blocks[:, COL] - tile[:, COL]) * where[:, 2]
    spans[:, ROW_STEP:] = where[:, 1:]
    return spans


def whole_span(bits: Bits) -> np.ndarray:
    """A table of one span, which is all of a flat array."""
    span = np.zeros((1, COL_STEP + 1), np.int64)
    span[0, [ROWS, COLS, STRIDE, ADDRESS, COL_STEP]] = 1, len(bits), len(bits), address_of(bits), bits.itemsize
    return span


def starts(sizes: np.ndarray) -> np.ndarray:
    """Where each item starts, when they lie one after another."""
    return np.cumsum(sizes) - sizes


def runs(costs: np.ndarray, room: float) -> Iterator[slice]:
    """Consecutive items whose costs add up to at most `room`, or a single item."""
    ends, start = np.cumsum(costs), 0
    while start < len(ends):
        stop = max(int(np.searchsorted(ends, ends[start] - costs[start] + room, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def cut(spans: np.ndarray, limit: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
    """Runs of whole rows, or parts of a very long row, of at most `limit` elements; and the span that each is from."""
    most = np.broadcast_to(limit, len(spans))
    height, across = np.maximum(most // spans[:, COLS], 1), -(-spans[:, COLS] // most)
    counts = -(-spans[:, ROWS] // height) * across
    origins = np.repeat(np.arange(len(spans)), counts)
    parts, height, across, most = spans[origins], height[origins], across[origins], most[origins]
    number = np.arange(len(origins)) - starts(counts)[origins]
    down, right = number // across * height, number % across * most
    parts[:, ROW] += down
    parts[:, COL] += right
    parts[:, ROWS], parts[:, COLS] = np.minimum(parts[:, ROWS] - down, height), np.minimum(parts[:, COLS] - right, most)
    parts[:, OFFSET] += down * parts[:, STRIDE] + right
    parts[:, ADDRESS] += down * parts[:, ROW_STEP] + right * parts[:, COL_STEP]
    return parts, origins


def own_pages(starts: np.ndarray, stops: np.ndarray) -> None:
    """Make a private copy of whatever in these address ranges is a privately mapped file, if the system can.

    `from_pretrained` leaves host weights as a private mapping of the checkpoint, so the first write to each page copies
    it. A sparse step touches nearly every page, and would pay for a copy of the model while the engine waits.
    """
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            place, rights, _, _, inode, *_ = line.split()
            if rights == b"rw-p" and inode != b"0":
                low, high = (int(end, 16) for end in place.split(b"-"))
                inside = (starts < high) & (stops > low)
                for start, stop in zip(starts[inside].tolist(), stops[inside].tolist(), strict=True):
                    start = max(start, low) // mmap.PAGESIZE * mmap.PAGESIZE
                    length = ctypes.c_size_t(min(stop, high) - start)
                    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, _POPULATE_WRITE)


def uninherited(nbytes: int) -> torch.Tensor:
    """Flat uint8 memory that a forked child does not get. Where the system cannot do that, the child shares it.

    DataLoader workers are forked from the trainer. In ordinary memory, each page of the base that a step then changes
    would be copied, and the workers would keep the old one: within a step or two the base would exist twice.
    """
    size = max(nbytes, 1)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"There is no room for {nbytes:,} bytes: {error.strerror}.") from None
    try:
        memory.madvise(_WIPE_ON_FORK)
    except OSError:
        memory = mmap.mmap(-1, size, mmap.MAP_SHARED)
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)[:nbytes]
