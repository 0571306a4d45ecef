"""The geometry of a loader's copies: boxes of checkpoint tensors, and where they lie in a model's tensors."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from refit.pipeline.geometry.tensors import Dims, Scatter, Shard
from refit.pipeline.memory.bits import integers

MOST_BOXES = 4096  # that one copy may be cut into; past this a mirror is the cheaper way
_SLAB_ELEMENTS = 1 << 20  # compared at a time, which bounds the memory that a comparison takes


class NotBoxesError(Exception):
    """A view of a tensor cannot be described by a few boxes."""


class Kind(NamedTuple):
    dtype: torch.dtype
    shape: Dims


class Box(NamedTuple):
    offset: Dims
    size: Dims

    @classmethod
    def around(cls, shape: Dims) -> "Box":
        return cls((0,) * len(shape), shape)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[tuple(slice(at, at + size) for at, size in zip(self.offset, self.size, strict=True))]


class Copy(NamedTuple):
    """A box of the checkpoint tensor `name`, and where it lies from the first element of the model's tensor `owner`."""

    name: str
    box: Box
    owner: str
    start: int
    stride: Dims
    scatter: Scatter | None = None  # as in a `Shard`; only post-processing scatters
    dtype: torch.dtype | None = None  # of the elements, if post-processing may have given `owner` another

    def view(self, owner: torch.Tensor) -> torch.Tensor:
        """The box in live memory, as a plain tensor whatever the class of `owner`. It does not follow `scatter`."""
        view = torch.empty(0, dtype=self.dtype or owner.dtype, device=owner.device)
        first = owner.storage_offset() * owner.itemsize // view.itemsize + self.start
        return view.set_(owner.untyped_storage(), first, self.box.size, self.stride)

    def shard(self, owner: torch.Tensor) -> Shard:
        """The box in live memory, as if it were a tensor of its own."""
        return Shard(self.name, self.view(owner), scatter=self.scatter)

    def read(self, owner: torch.Tensor) -> torch.Tensor:
        """The box's values. They are live memory itself, unless they are scattered."""
        memory, index = self._indexed(owner)
        return memory[index].view(self.dtype or owner.dtype)

    def write(self, owner: torch.Tensor, values: torch.Tensor) -> None:
        memory, index = self._indexed(owner)
        memory[index] = integers(values.to(self.view(owner)))

    def _indexed(self, owner: torch.Tensor) -> tuple[torch.Tensor, Any]:
        view = integers(self.view(owner))
        if self.scatter is None:
            return view, ...
        index = torch.from_numpy(self.scatter.rows[:, None] + self.scatter.cols)
        matrices = view.as_strided((*view.shape[:-2], int(index.max()) + 1), (*view.stride()[:-2], 1))
        return matrices, (..., index.to(view.device))


def widens(source: torch.dtype, target: torch.dtype) -> bool:
    """A bfloat16 is the high half of the float32 with the same value, so this cast moves bits and computes nothing."""
    return (source, target) == (torch.bfloat16, torch.float32)


def halves(wide: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The low and the high 16 bits of each element of a float32 tensor, as bfloat16 views."""
    low, high = wide.as_strided((*wide.shape, 1), (*wide.stride(), 1)).view(torch.bfloat16).unbind(-1)
    return low, high


def are_powers_of_two(scales: torch.Tensor) -> bool:
    return scales.dtype == torch.float32 and not (integers(scales) & 0x7FFFFF).any()


def shuffled(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether live tensors together hold the very values that were loaded, but most of them in other places."""
    balance, moved, count = torch.zeros(3, dtype=torch.int64, device="cpu"), 0, 0
    for live, loaded in map(torch.atleast_1d, pairs):
        rows = max(1, _SLAB_ELEMENTS // live[0].numel())
        for mine, theirs in zip(live.split(rows), loaded.split(rows), strict=True):
            mine, theirs = integers(mine.cpu()).long(), integers(theirs.to(live.dtype)).long()
            moved, count = moved + int((mine != theirs).sum()), count + mine.numel()
            balance += torch.stack([(mine**power - theirs**power).sum() for power in (1, 2, 3)])
    return moved > 0.75 * count and not balance.any()


def cut(shape: Dims, first: int, start: int, axes: Sequence[tuple[int, int, int]]) -> Iterator[tuple[Box, int, Dims]]:
    """Cut a copy into boxes of a row-major tensor of `shape`. Yields each with its start and strides in the target.

    The copy reads from element `first` and writes from `start`. An axis is (length, source stride, target stride).
    """
    axes = [axis for axis in axes if axis[0] > 1]
    steps = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
    dims = {step: dim for dim, step in enumerate(steps) if shape[dim] > 1}
    if prod(length for length, step, _ in axes if step not in dims) > MOST_BOXES:
        raise NotBoxesError
    offset = tuple(first // step % extent for step, extent in zip(steps, shape, strict=True))
    size, strides = [1] * len(shape), [1] * len(shape)
    for at, (length, step, stride) in enumerate(axes):
        others = axes[:at] + axes[at + 1 :]
        if step not in dims:  # it steps over groups of rows, as in qkv that is interleaved by head
            for i in range(length):
                yield from cut(shape, first + i * step, start + i * stride, others)
            return
        dim = dims[step]
        extent = shape[dim]
        if dim and length > extent and length % extent == offset[dim] == 0:  # it runs over several dimensions
            outer, inner = (length // extent, step * extent, stride * extent), (extent, step, stride)
            yield from cut(shape, first, start, [outer, inner, *others])
            return
        if size[dim] > 1 or offset[dim] + length > extent:
            raise NotBoxesError
        size[dim], strides[dim] = length, stride
    yield Box(offset, tuple(size)), start, tuple(strides)


def boxes_of(shape: Dims, first: int, size: Dims, stride: Dims) -> list[Box]:
    """The boxes of a row-major tensor that a view of it covers."""
    return [box for box, _, _ in cut(shape, first, 0, [(n, step, 0) for n, step in zip(size, stride, strict=True)])]


def padding(shape: Dims, copies: Sequence[Copy]) -> list[Box]:
    """The boxes of a row-major owner that none of `copies` writes; none, if they are too many to list."""
    places = {(copy.start, copy.box.size, copy.stride) for copy in copies}
    if sum(prod(size) for _, size, _ in places) >= prod(shape):
        return []
    try:
        written = [box for place in places for box in boxes_of(shape, *place)]
    except NotBoxesError:
        return []
    # The sides of the written boxes divide the owner into cells, each of which is written wholly or not at all.
    spans = [[(at, at + size) for at, size in zip(*box, strict=True)] for box in written]
    edges = [sorted({0, size}.union(*(box[dim] for box in spans))) for dim, size in enumerate(shape)]
    is_free = np.ones([len(each) - 1 for each in edges], bool)
    for box in spans:
        is_free[tuple(slice(*map(each.index, span)) for each, span in zip(edges, box, strict=True))] = False
    cells = product(*map(pairwise, edges)) if is_free.sum() <= MOST_BOXES else ()
    return [Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in compress(cells, is_free.flat)]
