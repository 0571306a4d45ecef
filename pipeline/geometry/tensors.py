"""Tensors apart from their values: element types, a model's schema, shards, and boxes as rectangles.

Every tensor is seen as a matrix: its last dimension gives the columns and all others, flattened, the rows. A box is
then one rectangle (a tile) or a few, and everything else works on int64 tables of those, so that Python's cost does
not grow with the number of tensors. Each kind of table has the columns of the one before, and some more.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from refit.pipeline.errors import WeightsError, printable

_TYPES = {  # by safetensors' name: torch's name, and the bytes in one element
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "F4": ("float4_e2m1fn_x2", 1),  # shapes are torch's: one element is a byte that holds two values
    "U16": ("uint16", 2),
    "I16": ("int16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "U32": ("uint32", 4),
    "I32": ("int32", 4),
    "F32": ("float32", 4),
    "U64": ("uint64", 8),
    "I64": ("int64", 8),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
}
WIDTHS = {name: width for name, (_, width) in _TYPES.items()}
_RECENT = ("F8_E8M0", "F4")  # the oldest torch that we support lacks these

TENSOR, ROW, ROWS, COL, COLS = range(5)  # a tile: a rectangle of a tensor
OFFSET, CHUNK = 5, 6  # a piece: a tile whose first element is at OFFSET in a chunk
STRIDE, TILE = 7, 8  # a block: the part of a piece, whose rows are STRIDE apart, that lies in one local TILE
ADDRESS, ROW_STEP, COL_STEP = 9, 10, 11  # a span: a block, and where it is in memory, in bytes
# Spans have three more columns if any shard is scattered. Where RUN is not 0, it is `Scatter.run`, and the other
# two are addresses of int64 arrays, which give the bytes to add for each row and each column of the tensor.
ROW_OFFSETS, COL_OFFSETS, RUN = 12, 13, 14

Dims: TypeAlias = tuple[int, ...]
Rectangle: TypeAlias = tuple[int, int, int, int]  # row, rows, col, cols
Box: TypeAlias = tuple[str, str, Dims, Dims, Dims]  # name, dtype, global shape, offset, size


@cache
def _torch_tables() -> dict[str, dict[Any, Any]]:
    """Made on first use, so that a command which only reads a history does not import torch."""
    import torch

    dtypes = {name: getattr(torch, spelled) for name, (spelled, _) in _TYPES.items() if hasattr(torch, spelled)}
    return {
        "DTYPES": dtypes,
        "NAMES": {dtype: name for name, dtype in dtypes.items()},
        "INTEGERS": {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64},
    }


if TYPE_CHECKING:
    import torch

    DTYPES: dict[str, torch.dtype]
    NAMES: dict[torch.dtype, str]
    INTEGERS: dict[int, torch.dtype]  # bits move as integers of the element's width, so NaN payloads and -0.0 survive
else:

    def __getattr__(name):
        if name not in ("DTYPES", "NAMES", "INTEGERS"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _torch_tables()[name]


def is_known(dtype: str) -> bool:
    """Whether this release and this torch have the dtype of that safetensors name."""
    return dtype in (_torch_tables()["DTYPES"] if dtype in _RECENT else WIDTHS)


def dtype_name(dtype: "torch.dtype", tensor: str) -> str:
    """The safetensors name of `dtype`; `tensor` is named in the error if it has none."""
    try:
        return _torch_tables()["NAMES"][dtype]
    except KeyError:
        raise WeightsError(f"{tensor!r} is {dtype}, which checkpoints cannot hold. Cast or exclude it.") from None


@dataclass(frozen=True, eq=False)
class Scatter:
    """A matrix that strides cannot describe: element (r, c) lies `rows[r] + cols[c]` elements after the lowest one.

    Engines lay out their experts like this, for kernels that want rows interleaved or columns in blocks.
    """

    rows: np.ndarray  # int64, as is `cols`
    cols: np.ndarray

    @cached_property
    def run(self) -> int:
        """A power of two. The columns lie side by side in runs of so many, which are aligned for wide loads."""
        for run in (1 << power for power in range(10, 0, -1)):
            starts = self.cols[::run]
            adjacent = np.array_equal(self.cols, (starts[:, None] + np.arange(run)).ravel())
            if adjacent and not (np.concatenate([starts, self.rows]) % min(run, 16)).any():
                return run
        return 1


class Shard(NamedTuple):
    """Says "`tensor` is this box of the checkpoint tensor `name`".

    The box has the shape of `tensor` and starts at `offset` in a tensor of shape `shape`; leave both out for a
    whole tensor. `tensor` is a plain tensor on any device with any strides, so a slice of a fused weight or a
    transposed view is a shard like any other. Several shards, on one rank or many, may make up one name.
    """

    name: str
    tensor: "torch.Tensor"
    shape: tuple[int, ...] | None = None
    offset: tuple[int, ...] | None = None
    dtype: "torch.dtype | None" = None  # publishing only: cast to this, a chunk at a time
    scatter: Scatter | None = None  # installing only: places the last two dimensions, whose strides are then 0


@dataclass(frozen=True)
class Captured:
    """One rank's weights at one step.

    If `buckets` is a list or tuple, its tensors stay as they are until `stage` returns and are read in place.
    Any other iterable is read once, on the caller's thread, and each bucket is copied before the next is asked for.
    `ties` and `files` are read after the last bucket.
    """

    buckets: Iterable[Sequence[Shard]]
    ties: Mapping[str, str] = field(default_factory=dict)  # a name that is not sent -> the name with its bits
    files: Mapping[str, bytes] = field(default_factory=dict)  # config and tokenizer, by file name
    nonfinite: str = "refuse"  # or warn or allow: what to do about elements that have become NaN or infinite


def matrix(shape: Sequence[int]) -> tuple[int, int]:
    return prod(shape[:-1]), shape[-1] if shape else 1


def check_memory(shard: Shard) -> None:
    """Kernels follow a tensor's address, so it must have one."""
    name, tensor = shard.name, shard.tensor
    if tensor.is_meta:
        raise WeightsError(f"{name!r} is on the meta device, so it has no values. Load or materialise it first.")
    if tensor.numel() and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
        raise WeightsError(
            f"{name!r} has no memory: its storage was freed, or it only wraps other tensors. "
            "Load it back first, or give the plain local tensor."
        )


def box_of(shard: Shard) -> Box:
    """What `shard` claims to be, checked."""
    check_memory(shard)
    name, tensor = shard.name, shard.tensor
    dtype, size = dtype_name(shard.dtype or tensor.dtype, name), tuple(tensor.shape)
    shape = size if shard.shape is None else tuple(map(int, shard.shape))
    offset = (0,) * len(size) if shard.offset is None else tuple(map(int, shard.offset))
    if (shard.shape is not None or shard.offset is not None) and not (
        len(shape) == len(offset) == len(size)
        and (0 in size or all(at >= 0 and at + n <= end for at, n, end in zip(offset, size, shape, strict=True)))
    ):
        raise WeightsError(f"A shard of {name!r}, of size {size} at {offset}, does not lie in its shape {shape}.")
    return name, dtype, shape, offset, size


def rectangles(
    shape: Dims, offset: Dims, size: Dims, strides: Dims | None = None
) -> Iterator[tuple[Rectangle, int, int]]:
    """Cut a box into the fewest rectangles whose rows are evenly spaced, both in the tensor and in memory.

    Yields each with its first element's distance from the box's and its row stride, in elements. Without `strides`
    the box is taken as contiguous.
    """
    if 0 in size:
        return
    if len(size) < 2:
        yield (0, 1, offset[0] if size else 0, size[0] if size else 1), 0, 0
        return
    if strides is None:
        strides = tuple(prod(size[dim + 1 :]) for dim in range(len(size)))
    first = len(size) - 2  # the outermost dimension merged into the rows
    rows, step = size[first], strides[first]
    while first and size[first] == shape[first]:
        if rows == 1:
            step = strides[first - 1]
        elif size[first - 1] > 1 and strides[first - 1] != rows * step:
            break
        first -= 1
        rows *= size[first]
    below = [prod(shape[dim + 1 : -1]) for dim in range(len(shape) - 1)]
    row = sum(at * n for at, n in zip(offset, below, strict=False))
    for index in itertools.product(*map(range, size[:first])):
        down = sum(i * n for i, n in zip(index, below, strict=False))
        distance = sum(i * n for i, n in zip(index, strides, strict=False))
        yield (row + down, rows, offset[-1], size[-1]), distance, step


@dataclass(frozen=True)
class Schema:
    """Every tensor's name, safetensors dtype and global shape, sorted by name. Tables refer to tensors by position."""

    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    ties: Mapping[str, str] = field(default_factory=dict)  # a name that is not stored -> the name with its bits

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def index(self) -> dict[str, int]:
        """The position of each name, tied names included."""
        stored = {name: position for position, name in enumerate(self.names)}
        return {alias: stored[name] for alias, name in self.ties.items()} | stored

    @cached_property
    def widths(self) -> np.ndarray:
        """Bytes in one element of each tensor."""
        return np.array([WIDTHS[dtype] for dtype in self.dtypes], np.int64)

    @cached_property
    def nbytes(self) -> np.ndarray:
        return np.array([prod(shape) for shape in self.shapes], np.int64) * self.widths

    @cached_property
    def total_bytes(self) -> int:
        return int(self.nbytes.sum())

    def describe(self, position: int) -> str:
        return f"{self.dtypes[position]} {self.shapes[position]}"

    def differences(self, expected: "Schema") -> list[str]:
        """A phrase for each tensor that is not as in `expected`."""
        mine, theirs = ({name: s.describe(i) for i, name in enumerate(s.names)} for s in (self, expected))
        return [
            *(f"{name!r} is unknown" for name in mine if name not in theirs),
            *(f"{name!r} is missing" for name in theirs if name not in mine),
            *(f"{n!r} is {kind}, not {theirs[n]}" for n, kind in mine.items() if theirs.get(n, kind) != kind),
        ]


def listed(phrases: Iterable[str], most: int = 8) -> str:
    """Join the first few phrases for a message, and count the rest. Control characters in them are escaped."""
    every = list(phrases)
    return printable("; ".join(every[:most])) + (f"; and {len(every) - most} more" if len(every) > most else "")
