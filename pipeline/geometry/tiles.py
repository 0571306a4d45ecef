"""Boxes as rectangles.

Every tensor is seen as a matrix: its last dimension gives the columns and all others, flattened, the rows. A box is
then one rectangle (a tile) or a few, and everything else works on int64 tables of those, so that Python's cost does
not grow with the number of tensors. Each kind of table has the columns of the one before, and some more.
"""

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import TypeAlias

from refit.pipeline.errors import WeightsError
from refit.pipeline.geometry.dtypes import dtype_name
from refit.pipeline.geometry.shard import Shard

TENSOR, ROW, ROWS, COL, COLS = range(5)  # a tile: a rectangle of a tensor
OFFSET, CHUNK = 5, 6  # a piece: a tile whose first element is at OFFSET in a chunk
STRIDE, TILE = 7, 8  # a block: the part of a piece, whose rows are STRIDE apart, that lies in one local TILE
ADDRESS, ROW_STEP, COL_STEP = 9, 10, 11  # a span: a block, and where it is in memory, in bytes

Dims: TypeAlias = tuple[int, ...]
Rectangle: TypeAlias = tuple[int, int, int, int]  # row, rows, col, cols
Box: TypeAlias = tuple[str, str, Dims, Dims, Dims]  # name, dtype, global shape, offset, size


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
