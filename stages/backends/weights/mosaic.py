"""A stand-in for a tensor that records where its elements came from, to learn what rearranging code does."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch

from refit.stages.backends.weights.boxes import Index


class Tile(NamedTuple):
    """A box that is a plain copy of a box of `source`, up to the order of the dimensions."""

    source: str
    origin: Index  # of the box in the source
    offset: Index  # of the box here
    size: Index
    axes: tuple[int | None, ...]  # for each dimension here, the source's; None where the size is 1

    def cut(self, dim: int, start: int, stop: int) -> "Tile | None":
        """The part between `start` and `stop` along `dim`, if there is one."""
        low, high = max(start, self.offset[dim]), min(stop, self.offset[dim] + self.size[dim])
        if low >= high:
            return None
        axis, origin = self.axes[dim], self.origin
        if axis is not None:
            origin = _put(origin, axis, origin[axis] + low - self.offset[dim])
        return Tile(self.source, origin, _put(self.offset, dim, low), _put(self.size, dim, high - low), self.axes)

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
    """Takes the calls that only move a tensor's elements. Any other raises TypeError or AttributeError."""

    def __init__(self, shape: Sequence[int], tiles: Sequence[Tile]) -> None:
        self.shape = torch.Size(shape)
        self.ndim = len(shape)
        self.tiles = tiles

    @classmethod
    def of(cls, source: str, shape: Index) -> "Mosaic":
        zero = (0,) * len(shape)
        return cls(shape, [Tile(source, zero, zero, shape, tuple(range(len(shape))))])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        method = getattr(cls, function.__name__, None)
        return NotImplemented if method is None else method(*args, **(kwargs or {}))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return prod(self.shape)

    def contiguous(self) -> "Mosaic":
        return self

    def narrow(self, dim: int, start: int, length: int) -> "Mosaic":
        dim = range(self.ndim)[dim]
        if length and not 0 <= start <= self.shape[dim] - length:
            raise IndexError(f"{length} from {start} on is outside dimension {dim} of {tuple(self.shape)}")
        cuts = (tile.cut(dim, start, start + length) for tile in self.tiles)
        return Mosaic(_put(self.shape, dim, length), [_moved(tile, dim, -start) for tile in cuts if tile])

    def chunk(self, chunks: int, dim: int = 0) -> list["Mosaic"]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def split(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list["Mosaic"]:
        total, sizes = self.shape[dim], split_size_or_sections
        if isinstance(sizes, int):
            sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
        if sum(sizes) != total:
            raise TypeError(f"the sizes {list(sizes)} do not add up to {total}")
        return [self.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def tensor_split(self, sections: int, dim: int = 0) -> list["Mosaic"]:
        size, longer = divmod(self.shape[dim], sections)
        return self.split([size + (index < longer) for index in range(sections)], dim)

    def select(self, dim: int, index: int) -> "Mosaic":
        return self.narrow(dim, range(self.shape[dim])[index], 1).squeeze(dim)

    def __getitem__(self, key: Any) -> "Mosaic":
        keys = key if isinstance(key, tuple) else (key,)
        result, dim = self, 0
        for part in keys:
            if part is Ellipsis:
                dim += self.ndim - sum(other is not None and other is not Ellipsis for other in keys)
            elif part is None:
                result, dim = result.unsqueeze(dim), dim + 1
            elif isinstance(part, slice):
                kept = range(result.shape[dim])[part]
                if kept.step != 1:
                    raise TypeError("a slice cannot have a step")
                result, dim = result.narrow(dim, kept.start, len(kept)), dim + 1
            else:
                result = result.select(dim, part)
        return result

    def pad(self, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> "Mosaic":
        """The padding has no tile, so whatever is there stays."""
        if mode != "constant" or min(pad) < 0:
            raise TypeError("padding must be constant, and not negative")
        result = self
        for dim, before, after in zip(reversed(range(self.ndim)), pad[::2], pad[1::2], strict=False):
            shape = _put(result.shape, dim, before + result.shape[dim] + after)
            result = Mosaic(shape, [_moved(tile, dim, before) for tile in result.tiles])
        return result

    def unbind(self, dim: int = 0) -> list["Mosaic"]:
        return [part.squeeze(dim) for part in self.chunk(self.shape[dim], dim)]

    def permute(self, *dims: Any) -> "Mosaic":
        """Dimensions of size 1 may be left out, and None adds one."""
        order = dims[0] if dims and isinstance(dims[0], Sequence) else dims
        kept = [dim % self.ndim for dim in order if dim is not None]
        if len(set(kept)) < len(kept) or any(size != 1 and dim not in kept for dim, size in enumerate(self.shape)):
            raise TypeError(f"{tuple(order)} is not an order of the dimensions of {tuple(self.shape)}")

        def pick(values: Sequence[Any], new: Any) -> tuple[Any, ...]:
            return tuple(new if dim is None else values[dim] for dim in order)

        tiles = [Tile(t.source, t.origin, pick(t.offset, 0), pick(t.size, 1), pick(t.axes, None)) for t in self.tiles]
        return Mosaic(pick(self.shape, 1), tiles)

    def transpose(self, dim0: int, dim1: int) -> "Mosaic":
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def t(self) -> "Mosaic":
        return self.permute(list(reversed(range(self.ndim))))

    T = property(t)

    def squeeze(self, dim: int | None = None) -> "Mosaic":
        going = range(self.ndim) if dim is None else [dim % self.ndim]
        return self.permute([d for d in range(self.ndim) if d not in going or self.shape[d] != 1])

    def unsqueeze(self, dim: int) -> "Mosaic":
        dim %= self.ndim + 1
        return self.permute([*range(dim), None, *range(dim, self.ndim)])

    def reshape(self, *sizes: Any) -> "Mosaic":
        asked = list(sizes[0] if isinstance(sizes[0], Sequence) else sizes)
        shape = [self.numel() // -prod(asked) if size == -1 else size for size in asked]
        if prod(shape) != self.numel():
            raise TypeError(f"cannot reshape {tuple(self.shape)} to {tuple(asked)}")
        result = self
        for dim, size in enumerate(shape):
            if dim == result.ndim:
                result = result.unsqueeze(dim)
            while result.shape[dim] % size:
                result = result._merge(dim)
            if result.shape[dim] != size:
                result = result._split(dim, size)
        return result.permute(list(range(len(shape))))

    view = reshape

    @staticmethod
    def cat(tensors: Sequence["Mosaic"], dim: int = 0) -> "Mosaic":
        dim %= tensors[0].ndim
        if len({_put(part.shape, dim, 0) for part in tensors}) > 1:
            raise TypeError(f"cannot join the shapes {sorted({tuple(part.shape) for part in tensors})}")
        tiles, length = [], 0
        for part in tensors:
            tiles += [_moved(tile, dim, length) for tile in part.tiles]
            length += part.shape[dim]
        return Mosaic(_put(tensors[0].shape, dim, length), tiles)

    @staticmethod
    def stack(tensors: Sequence["Mosaic"], dim: int = 0) -> "Mosaic":
        return Mosaic.cat([part.unsqueeze(dim) for part in tensors], dim)

    def _merge(self, dim: int) -> "Mosaic":
        inner = self.shape[dim + 1]
        rows = [_moved(_moved(row, dim, -index), dim + 1, index * inner) for index, row in self._bands(dim, 1)]
        return Mosaic(_put(_put(self.shape, dim, 1), dim + 1, self.shape[dim] * inner), rows).squeeze(dim)

    def _split(self, dim: int, outer: int) -> "Mosaic":
        inner = self.shape[dim] // outer
        bands = list(self._bands(dim, inner))
        flat = Mosaic(_put(self.shape, dim, inner), [_moved(band, dim, -index * inner) for index, band in bands])
        raised = flat.unsqueeze(dim)
        tiles = [_moved(tile, dim, index) for (index, _), tile in zip(bands, raised.tiles, strict=True)]
        return Mosaic(_put(raised.shape, dim, outer), tiles)

    def _bands(self, dim: int, width: int) -> Iterator[tuple[int, Tile]]:
        """The tiles cut at every multiple of `width` along `dim`, each with the number of its band."""
        for tile in self.tiles:
            for index in range(tile.offset[dim] // width, -(-(tile.offset[dim] + tile.size[dim]) // width)):
                if band := tile.cut(dim, index * width, (index + 1) * width):
                    yield index, band


def _put(values: Sequence[int], index: int, value: int) -> Index:
    return (*values[:index], value, *values[index + 1 :])


def _moved(tile: Tile, dim: int, by: int) -> Tile:
    return tile._replace(offset=_put(tile.offset, dim, tile.offset[dim] + by))
