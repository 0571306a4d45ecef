"""A stand-in for a tensor that records where its elements came from, to learn what rearranging code does."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from operator import add, mul
from typing import Any, NamedTuple

import torch

from refit.stages.backends.weights.boxes import Index

_FACTS = {"shape", "ndim", "size", "numel"}
_CUTS = {"narrow", "select", "chunk", "split", "tensor_split", "unbind"}
_VIEWS = _CUTS | {"permute", "transpose", "t", "squeeze", "unsqueeze"}


class Tile(NamedTuple):
    """A box that is a plain copy of a box of `source`, up to the order of the dimensions."""

    source: str
    origin: Index  # of the box in the source
    offset: Index  # of the box here
    size: Index
    axes: tuple[int | None, ...]  # for each dimension here, the source's; None where the size is 1

    def inverse(self, target: str) -> "Tile":
        """The same copy seen from the source, with this side named `target`."""
        back = {axis: dim for dim, axis in enumerate(self.axes) if axis is not None}
        axes = tuple(back.get(axis) for axis in range(len(self.origin)))
        return Tile(target, self.offset, self.origin, tuple(1 if d is None else self.size[d] for d in axes), axes)

    def view(self, start: Index, held: torch.Tensor) -> tuple[Index, torch.Tensor] | None:
        """Given the source's box `held` at `start`: the offset here of what the two share, and a view of it."""
        offset, size, strides, first = list(self.offset), list(self.size), [1] * len(self.size), held.storage_offset()
        for axis, (origin, at, length, stride) in enumerate(
            zip(self.origin, start, held.shape, held.stride(), strict=True)
        ):
            dim = self.axes.index(axis) if axis in self.axes else None
            low, high = max(origin, at), min(origin + (1 if dim is None else size[dim]), at + length)
            if low >= high:
                return None
            first += (low - at) * stride
            if dim is not None:
                offset[dim], size[dim], strides[dim] = offset[dim] + low - origin, high - low, stride
        return tuple(offset), held.as_strided(size, strides, first)


class Mosaic:
    """Takes the calls that only move a tensor's elements. Any other raises TypeError, AttributeError or IndexError.

    `window` is a view of `whole`, and neither has memory, so torch itself works out what a view selects. `whole` stands
    for the tensor that `source` names, or else for a new one, which `source` fills with mosaics at their offsets.
    """

    def __init__(self, source: str | Sequence[tuple[Index, "Mosaic"]], whole: torch.Tensor, window: torch.Tensor):
        self._source, self._whole, self._window = source, whole, window

    @classmethod
    def of(cls, source: str | Sequence[tuple[Index, "Mosaic"]], shape: Sequence[int]) -> "Mosaic":
        whole = torch.empty(shape, device="meta")
        return cls(source, whole, whole)

    @cached_property
    def tiles(self) -> list[Tile]:
        if isinstance(self._source, str):
            return list(self._tiles_of(self._source))
        tiles = []
        for tile in self._tiles_of(""):
            for start, part in self._source:
                if shared := tile.view(start, part._window):
                    offset, inner = shared[0], Mosaic(part._source, part._whole, shared[1])
                    tiles += [each._replace(offset=tuple(map(add, each.offset, offset))) for each in inner.tiles]
        return tiles

    def _tiles_of(self, source: str) -> Iterator[Tile]:
        """Cut the window until each dimension of a piece runs along one of `whole`, and ends before that does."""
        whole, window = self._whole, self._window
        axis_of = {stride: axis for axis, stride in enumerate(whole.stride()) if whole.shape[axis] > 1}
        pieces = [((0,) * window.ndim, tuple(window.shape))] if window.numel() or window is whole else []
        while pieces:
            offset, size = pieces.pop()
            first = window.storage_offset() + sum(map(mul, offset, window.stride()))
            origin = tuple(first // stride % max(n, 1) for n, stride in zip(whole.shape, whole.stride(), strict=True))
            axes = tuple(
                axis_of.get(stride) if n > 1 else None for n, stride in zip(size, window.stride(), strict=True)
            )
            for dim, axis in enumerate(axes):
                room = 1 if axis is None else whole.shape[axis] - origin[axis]
                if size[dim] > room:
                    pieces.append((_put(offset, dim, offset[dim] + room), _put(size, dim, size[dim] - room)))
                    pieces.append((offset, _put(size, dim, room)))
                    break
            else:
                yield Tile(source, origin, offset, size, axes)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if name in _VIEWS:
            return args[0]._viewed(name, *args[1:], **kwargs)
        return getattr(cls, name)(*args, **kwargs) if hasattr(cls, name) else NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name in _VIEWS:
            return partial(self._viewed, name)
        if name in _FACTS:
            return getattr(self._window, name)
        raise AttributeError(f"a stand-in for a tensor has no {name!r}")

    def _viewed(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            result = getattr(self._window, method)(*args, **kwargs)
        except RuntimeError as error:
            raise TypeError(error) from None
        if isinstance(result, tuple):
            return [Mosaic(self._source, self._whole, part) for part in result]
        if result.untyped_storage() is not self._whole.untyped_storage():
            raise TypeError("an index must be a number or a slice")
        return Mosaic(self._source, self._whole, result)

    def __getitem__(self, key: Any) -> "Mosaic":
        return self._viewed("__getitem__", key)

    @property
    def T(self) -> "Mosaic":
        return self.permute(*reversed(range(self.ndim)))

    def contiguous(self) -> "Mosaic":
        return self if self._window.is_contiguous() else Mosaic.of([((0,) * self.ndim, self)], self.shape)

    def reshape(self, *sizes: Any) -> "Mosaic":
        return self.contiguous()._viewed("reshape", *sizes)

    view = reshape

    def pad(self, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> "Mosaic":
        """The padding has no tile, so whatever is there stays."""
        if mode != "constant" or min(pad) < 0:
            raise TypeError("padding must be constant, and not negative")
        offset, shape = [0] * self.ndim, list(self.shape)
        for dim, before, after in zip(reversed(range(self.ndim)), pad[::2], pad[1::2], strict=False):
            offset[dim], shape[dim] = before, before + shape[dim] + after
        return Mosaic.of([(tuple(offset), self)], shape)

    @staticmethod
    def cat(tensors: Sequence["Mosaic"], dim: int = 0) -> "Mosaic":
        dim %= tensors[0].ndim
        if len({_put(part.shape, dim, 0) for part in tensors}) > 1:
            raise TypeError(f"cannot join the shapes {sorted({tuple(part.shape) for part in tensors})}")
        if not all(isinstance(part, Mosaic) for part in tensors):
            raise TypeError("cannot join a tensor that does not come from the checkpoint")
        parts, length = [], 0
        for part in tensors:
            parts.append((_put((0,) * part.ndim, dim, length), part))
            length += part.shape[dim]
        return Mosaic.of(parts, _put(tensors[0].shape, dim, length))

    @staticmethod
    def stack(tensors: Sequence["Mosaic"], dim: int = 0) -> "Mosaic":
        return Mosaic.cat([part.unsqueeze(dim) for part in tensors], dim)


def _put(values: Sequence[int], index: int, value: int) -> Index:
    return (*values[:index], value, *values[index + 1 :])
