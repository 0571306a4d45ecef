"""Where code copies the boxes of a tensor to, which is learned by running it on stand-ins that have no memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from math import inf, prod
from operator import add, mul, sub
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from refit.pipeline.geometry.tensors import DTYPES, Dims, Scatter, Schema, Shard
from refit.pipeline.memory.bits import integers

aten = torch.ops.aten


class NotBoxesError(TypeError):
    """A view of a tensor cannot be described by a few boxes."""


class Kind(NamedTuple):
    dtype: torch.dtype
    shape: Dims

    @classmethod
    def of(cls, name: str, schema: Schema) -> "Kind":
        return cls(DTYPES[schema.dtypes[schema.index[name]]], schema.shapes[schema.index[name]])


class Box(NamedTuple):
    offset: Dims
    size: Dims

    @classmethod
    def around(cls, shape: Dims) -> "Box":
        return cls((0,) * len(shape), shape)

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[tuple(slice(at, at + size) for at, size in zip(self.offset, self.size, strict=True))]

    def part_in(self, other: "Box") -> "Box | None":
        """What the two share, counted from the corner of `other`."""
        low = tuple(max(at, 0) for at in map(sub, self.offset, other.offset))
        high = map(min, map(sub, map(add, *self), other.offset), other.size)
        size = tuple(map(sub, high, low))
        return Box(low, size) if all(length > 0 for length in size) else None

    def distance(self, strides: Sequence[int]) -> int:
        """The elements that come before the box in a tensor with these strides."""
        return sum(map(mul, self.offset, strides))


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


def row_major(shape: Dims) -> Dims:
    """The strides of a contiguous tensor."""
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def cut(
    shape: Dims, first: int, start: int, axes: Iterable[tuple[int, int, int]], most: float = inf
) -> Iterator[tuple[Box, int, Dims]]:
    """Cut a copy into boxes of a row-major tensor of `shape`. Yields each with its start and strides in the target.

    The copy reads from element `first` and writes from `start`. An axis is (length, source stride, target stride).
    It raises NotBoxesError if the copy takes more than `most` separate groups of rows.
    """
    axes = [axis for axis in axes if axis[0] != 1]
    if not all(length for length, _, _ in axes):
        return
    steps = row_major(shape)
    dims = {step: dim for dim, step in enumerate(steps) if shape[dim] > 1}
    offset = tuple(first // step % extent for step, extent in zip(steps, shape, strict=True))
    size, strides = [1] * len(shape), [1] * len(shape)
    for at, (length, step, stride) in enumerate(axes):
        dim, others = dims.pop(step, None), axes[:at] + axes[at + 1 :]
        if dim is None:  # it steps over groups of rows, as in qkv that is interleaved by head
            if length > most:
                raise NotBoxesError
            for i in range(length):
                yield from cut(shape, first + i * step, start + i * stride, others, most / length)
            return
        if offset[dim] + length > (extent := shape[dim]):  # it takes the end of a row, whole rows, and a beginning
            head = -offset[dim] % extent
            rows, tail = divmod(length - head, extent)
            for skipped, count, across in ((0, 1, head), (head, rows, extent), (length - tail, 1, tail)):
                part = [(count, step * extent, stride * extent), (across, step, stride), *others]
                yield from cut(shape, first + skipped * step, start + skipped * stride, part, most)
            return
        size[dim], strides[dim] = length, stride
    yield Box(offset, tuple(size)), start, tuple(strides)


class Source(NamedTuple):
    name: str
    kind: Kind


class Joined(NamedTuple):
    """A new tensor that only gathers others, each in a box of its own. What no part fills is padding."""

    kind: Kind
    parts: Sequence[tuple[Box, torch.Tensor]]


class Tracer(TorchDispatchMode):
    """Knows where the contents of each stand-in come from. Inside it, all but moving their elements is a TypeError.

    A view shares its stand-in's storage, so torch itself works out what the view selects.
    """

    most_boxes: float = inf  # that one copy may be cut into

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[StorageWeakRef, object] = {}
        self._shapes: dict[str, Dims] = {}

    def stand_in(self, name: str, kind: Kind) -> torch.Tensor:
        self._shapes[name] = kind.shape
        return self._new(Source(name, kind))

    def origin(self, tensor: torch.Tensor) -> Any:
        return self._origins.get(StorageWeakRef(tensor.untyped_storage())) if tensor.layout == torch.strided else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        traced = [self.origin(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(traced):
            return func(*args, **kwargs)
        if not all(traced):
            raise TypeError(f"it gives {func} a tensor that does not come from the checkpoint")
        if func is aten.clone.default:
            return self._copy_of(args[0], args[0].dtype)
        if func is aten.cat.default:
            return self._cat(*args)
        if func is aten.stack.default:
            return self._cat([part.unsqueeze(args[1] if args[1:] else 0) for part in args[0]], *args[1:])
        if func is aten.constant_pad_nd.default:
            return self._pad(*args[:2])
        raise TypeError(f"it applies {func} to a tensor")

    def copies(self, source: torch.Tensor, owner: str, start: int, strides: Dims) -> Iterator[Copy]:
        """What copying `source` into `owner` comes to, if it is written from `start` on with these strides."""
        origin = self.origin(source)
        if origin is None or source.dtype != origin.kind.dtype:
            raise NotBoxesError("it has other values, or reads their bits as another dtype")
        axes = zip(source.shape, source.stride(), strides, strict=True)
        for box, first, stride in cut(origin.kind.shape, int(source.storage_offset()), start, axes, self.most_boxes):
            if isinstance(origin, Source):
                yield Copy(origin.name, box, owner, first, stride)
                continue
            for place, part in origin.parts:
                if (taken := box.part_in(place)) and (here := place.part_in(box)):
                    yield from self.copies(taken.of(part), owner, first + here.distance(stride), stride)

    def shards(self, made: torch.Tensor, held: Iterable[tuple[Dims, torch.Tensor]]) -> Iterator[Shard]:
        """`held` has boxes, by offset, of the real tensor that `made` stands for. Name them as the stand-ins' boxes."""
        for offset, memory in held:
            for copy in self.copies(Box(offset, memory.shape).of(made), "", 0, memory.stride()):
                view = memory.as_strided(copy.box.size, copy.stride, memory.storage_offset() + copy.start)
                yield Shard(copy.name, view, self._shapes[copy.name], copy.box.offset)

    def _note(self, tensor: torch.Tensor, origin: object) -> torch.Tensor:
        if tensor.layout == torch.strided:
            self._origins[StorageWeakRef(tensor.untyped_storage())] = origin
        return tensor

    def _new(self, origin: Source | Joined) -> torch.Tensor:
        return self._note(torch.empty(origin.kind.shape, dtype=origin.kind.dtype, device="meta"), origin)

    def _copy_of(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        shape = tuple(tensor.shape)
        return self._new(Joined(Kind(dtype, shape), [(Box.around(shape), tensor)]))

    def _cat(self, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        parts = [part for part in tensors if part.shape != (0,)] or tensors  # as torch does
        dim = range(parts[0].ndim)[dim]
        if len({_put(part.shape, dim, 0) for part in parts}) > 1:
            raise TypeError(f"cannot join the shapes {sorted({tuple(part.shape) for part in parts})}")
        *starts, length = accumulate((part.shape[dim] for part in parts), initial=0)
        places = [(Box(_put((0,) * p.ndim, dim, at), p.shape), p) for p, at in zip(parts, starts, strict=True)]
        dtype = reduce(torch.promote_types, {part.dtype for part in parts})
        return self._new(Joined(Kind(dtype, _put(parts[0].shape, dim, length)), places))

    def _pad(self, tensor: torch.Tensor, pad: Sequence[int]) -> torch.Tensor:
        offset, shape = [0] * tensor.ndim, list(tensor.shape)
        for dim, before, after in zip(reversed(range(tensor.ndim)), pad[::2], pad[1::2], strict=False):
            offset[dim], shape[dim] = before, before + shape[dim] + after
        return self._new(Joined(Kind(tensor.dtype, tuple(shape)), [(Box(tuple(offset), tensor.shape), tensor)]))


def _put(values: Sequence[int], index: int, value: int) -> Dims:
    return (*values[:index], value, *values[index + 1 :])
