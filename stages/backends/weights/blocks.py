"""Quantising one box of a matrix. Blocks are counted from the whole matrix's corner, whoever holds what."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import isfinite, lcm
from typing import Any, NamedTuple

import numpy as np
import torch

from refit.pipeline.geometry.tensors import Dims, Shard

_BAND_ELEMENTS = 1 << 20  # bounds the temporary copies
_EXPERT = re.compile(r"(?<=\.experts)\..*")

Range = tuple[torch.Tensor, torch.Tensor]  # the least and the greatest value of each block


class Format:
    """How one matrix is quantised. Its tensors are named by the weight's name and a suffix."""

    suffixes: Sequence[str]
    word: tuple[int, int]  # this many rows and columns fill a whole number of packed words
    tensor_wide: bool  # whether one scale spans the matrix
    hides_nonfinite: bool  # whether a NaN or an infinity may leave no trace in the result

    def block(self, shape: Dims) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        raise NotImplementedError

    def __call__(self, band: torch.Tensor, ranges: Range, bound: float | None, shape: Dims) -> dict[str, torch.Tensor]:
        """Quantise whole blocks and words of a matrix of `shape`. A tensor-wide scale is made for magnitude `bound`."""
        raise NotImplementedError


class Recipe:
    """Which weights are quantised, in what formats, and the `quantization_config` that says so."""

    needs: str  # a sentence on what fits its formats
    keeps_experts_packed: bool
    calibrated: Mapping[str, torch.Tensor] = {}  # published as they are
    _followed: Collection[str] | None = None  # the weights that are quantised in the checkpoint that it follows

    def follow(self, quantised: Collection[str], calibrated: Mapping[str, torch.Tensor]) -> None:
        """Choose these weights, whatever the patterns say. A layer's experts count as one, packed or not."""
        self._followed, self.calibrated = {_EXPERT.sub("", name) for name in quantised}, calibrated

    def chooses(self, name: str, matches_patterns: bool) -> bool:
        if self._followed is None:
            return matches_patterns and not self.ignores(name.removesuffix(".weight"))
        return name.endswith((".weight", "_proj")) and _EXPERT.sub("", name) in self._followed

    def unlisted(self, plain: Sequence[str]) -> list[str]:
        """Of the modules that are published unquantised, those that the config does not yet say are."""
        if self._followed is None:
            return [module for module in plain if not self.ignores(module)]
        return [module for module in plain if self.chooses(f"{module}.weight", True)]

    def ignores(self, module: str) -> bool:
        """Whether the config that it began with leaves this module out."""
        raise NotImplementedError

    def format_of(self, name: str, shape: Dims) -> Format | None:
        """None if a matrix of this shape does not fit."""
        raise NotImplementedError

    def described(self, modules: Sequence[str], experts: Sequence[str]) -> dict[str, Any]:
        """The config, given the modules and the packed experts that are published unquantised."""
        raise NotImplementedError


class Edge(NamedTuple):
    """What other shards need of a shard that ends inside a block or a word."""

    start: Dims  # of the shard
    ranges: np.ndarray  # of its blocks: the least values, then the greatest
    fringe: np.ndarray  # its columns in a word that begins in another shard


class Blocks:
    """The blocks that a shard of a matrix touches. Among packed experts, `expert` is its number and their count."""

    def __init__(self, shard: Shard, format: Format, expert: tuple[int, int] | None = None) -> None:
        self.name, self.tensor, self.format, self._expert = shard.name, shard.tensor, format, expert
        self.dtype, self._device = shard.dtype or shard.tensor.dtype, shard.tensor.device
        self.key = shard.name if expert is None else f"{shard.name}[{expert[0]}]"
        self._shape, self._start = shard.shape or tuple(shard.tensor.shape), shard.offset or (0, 0)
        self._stop = self._start[0] + shard.tensor.shape[0], self._start[1] + shard.tensor.shape[1]
        self._block = format.block(self._shape)
        self._unit = tuple(map(lcm, self._block, format.word))
        self.finite = True  # False once `quantised` has met a value that is not, if the format hides that
        # Whether no other shard has a part of these blocks and words.
        self.whole = all(
            start % size == 0 and (stop % size == 0 or stop == total)
            for start, stop, total, size in zip(self._start, self._stop, self._shape, self._unit, strict=True)
        )

    @property
    def independent(self) -> bool:
        """Whether it can be quantised before any other shard is seen."""
        return self.whole and not self.format.tensor_wide

    def parked(self) -> "Blocks":
        """Move to a copy on the host, which outlives an iterator's bucket and takes no device memory."""
        self.tensor = self.tensor.to("cpu", self.dtype, copy=True)
        return self

    def peak(self) -> float:
        """The largest finite magnitude."""
        least, greatest = torch.stack(self.tensor.aminmax()).to(self.dtype).tolist()
        if isfinite(greatest - least):
            return max(-least, greatest)
        return float(self.tensor.to(self.dtype).nan_to_num(0, 0, 0).abs().max())

    def edge(self) -> Edge:
        ranges = torch.cat([torch.stack(self._ranges(band)) for _, band in self._bands(())], dim=1)
        fringe = self.tensor[:, : -self._start[1] % self.format.word[1]].to(self.dtype)
        return Edge(self._start, ranges.float().cpu().numpy(), fringe.float().cpu().numpy().copy())

    def quantised(self, edges: Sequence[Edge], bound: float | None) -> list[Shard]:
        """This shard's part of each tensor. An element belongs to the shard that holds the first weight behind it."""
        shared = self._shared_ranges(edges) if edges else None
        parts: dict[str, list[torch.Tensor]] = {}
        for corner, band in self._bands(edges):
            ranges = self._ranges(band) if shared is None else self._among(shared, corner, band)
            if self.format.hides_nonfinite:
                self.finite &= bool(torch.stack(ranges).isfinite().all())
            for suffix, values in (results := self.format(band, ranges, bound, self._shape)).items():
                if values.ndim == 2:
                    first, start, stop = (_count(at, band, values) for at in (corner, self._start, self._stop))
                    rows = slice(max(start[0] - first[0], 0), stop[0] - first[0])
                    parts.setdefault(suffix, []).append(values[rows, start[1] - first[1] : stop[1] - first[1]])
        shards = []
        for suffix, values in results.items():
            if values.ndim == 2:
                box = _count(self._shape, band, values), _count(self._start, band, values)
                shards.append(self._shard(suffix, torch.cat(parts[suffix]), *box))
            elif not any(self._start):
                shards.append(Shard(self.name + suffix, values))
        return [shard for shard in shards if shard.tensor.numel()]

    def shards_of(self, values: torch.Tensor, scales: torch.Tensor) -> list[Shard]:
        """A whole shard's values, and its blocks' scales, as shards of the format's two tensors."""
        (height, width), (first, second) = self._block, self.format.suffixes
        grid = -(-self._shape[0] // height), -(-self._shape[1] // width)
        corner = self._start[0] // height, self._start[1] // width
        return [self._shard(first, values, self._shape, self._start), self._shard(second, scales, grid, corner)]

    def _shard(self, suffix: str, tensor: torch.Tensor, shape: Dims, offset: Dims) -> Shard:
        if self._expert is None:
            return Shard(self.name + suffix, tensor, shape, offset)
        return Shard(self.name + suffix, tensor[None], (self._expert[1], *shape), (self._expert[0], *offset))

    def _ranges(self, band: torch.Tensor) -> Range:
        wide = band.float() if band.is_cpu else band  # a CPU compares 16-bit floats several times more slowly
        blocks = wide.unflatten(1, (-1, self._block[1])).unflatten(0, (-1, self._block[0]))
        return blocks.amin(dim=(1, 3)).to(band.dtype), blocks.amax(dim=(1, 3)).to(band.dtype)

    def _shared_ranges(self, edges: Sequence[Edge]) -> torch.Tensor:
        """The ranges of the whole matrix's blocks, as far as the edges tell them."""
        (height, width), (down, across) = self._block, self._unit
        grid = np.zeros((2, (self._shape[0] + down) // height, (self._shape[1] + across) // width), np.float32)
        for (top, left), ranges, _ in edges:
            part = grid[:, top // down * down // height :, left // across * across // width :]
            part = part[:, : ranges.shape[1], : ranges.shape[2]]
            part[:] = np.minimum(part[0], ranges[0]), np.maximum(part[1], ranges[1])
        return torch.from_numpy(grid).to(self._device, self.dtype)

    def _among(self, shared: torch.Tensor, corner: Dims, band: torch.Tensor) -> Range:
        places = zip(corner, band.shape, self._block, strict=True)
        rows, columns = (slice(start // size, (start + length) // size) for start, length, size in places)
        return shared[0, rows, columns], shared[1, rows, columns]

    def _bands(self, edges: Sequence[Edge]) -> Iterator[tuple[Dims, torch.Tensor]]:
        """Some rows at a time, padded to whole blocks and words with the fringes or else zeros, and their corner."""
        down, across = self._unit
        left, bottom = self._start[1] // across * across, -(-self._stop[0] // down) * down
        width = -(-self._stop[1] // across) * across - left
        step = down * max(1, _BAND_ELEMENTS // (down * width))
        fringes = [(edge.start, torch.from_numpy(edge.fringe)) for edge in edges if edge.fringe.size]
        for top in range(self._start[0] // down * down, bottom, step):
            band = torch.zeros((min(step, bottom - top), width), dtype=self.dtype, device=self._device)
            for start, values in (*fringes, (self._start, self.tensor)):
                _paste(values, start[0] - top, start[1] - left, band)
            yield (top, left), band


def _count(corner: Dims, band: torch.Tensor, values: torch.Tensor) -> Dims:
    """How many elements of the tensor that `band` gave `values` of begin before `corner`, down and across."""
    return tuple(-(-at * made // given) for at, made, given in zip(corner, values.shape, band.shape, strict=True))


def _paste(values: torch.Tensor, top: int, left: int, band: torch.Tensor) -> None:
    """Copy what falls inside `band`."""
    source, target = values[max(-top, 0) :, max(-left, 0) :], band[max(top, 0) :, max(left, 0) :]
    rows, columns = map(min, source.shape, target.shape)
    target[:rows, :columns] = source[:rows, :columns]
