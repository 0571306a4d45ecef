"""Block-wise FP8 of one box of a matrix. Blocks are counted from the whole matrix's corner, whoever holds what."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from refit.pipeline.geometry.tensors import Shard

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max
_SMALLEST_POWER = 2.0**-22  # the engines take a block's largest magnitude to be at least 1e-4
_BAND_ELEMENTS = 1 << 20  # bounds the float32 copies


def float_scales(maxima: torch.Tensor) -> torch.Tensor:
    """Scales that take each block's largest magnitude to the largest FP8 value."""
    # A tensor as the divisor, because CUDA multiplies by a scalar's reciprocal, which rounds otherwise.
    scales = (maxima / torch.full_like(maxima, _LARGEST)).clamp_(min=torch.finfo(torch.float32).tiny)
    return scales.masked_fill_(maxima == 0, 1.0)


def power_of_two_scales(maxima: torch.Tensor) -> torch.Tensor:
    """For each block, the smallest power of two at which its largest magnitude still rounds to an FP8 value.

    Engines requantise to the smallest power of two that holds the rounded block, which is then this one again.
    """
    # Up to 464 = 1.8125 * 2**8 rounds to 448. The addition carries into the exponent for any larger mantissa.
    exponents = (maxima.view(torch.int32) + 0x17FFFF >> 23) - 8
    scales = (exponents.clamp_(min=1) << 23).view(torch.float32).clamp_(min=_SMALLEST_POWER)
    return torch.where(maxima.isfinite(), scales, maxima)


class Blocks:
    """The blocks that a shard touches."""

    def __init__(self, shard: Shard, block: tuple[int, int]) -> None:
        self.shard = shard
        self.block = block
        self.shape = shard.shape or tuple(shard.tensor.shape)
        self.start = shard.offset or (0, 0)
        self.stop = tuple(start + size for start, size in zip(self.start, shard.tensor.shape, strict=True))
        self.first = tuple(start // size for start, size in zip(self.start, block, strict=True))

    @property
    def whole(self) -> bool:
        """Whether no other shard has a part of these blocks."""
        edges = zip(self.start, self.stop, self.shape, self.block, strict=True)
        return all(start % size == 0 and (stop % size == 0 or stop == total) for start, stop, total, size in edges)

    def maxima(self) -> torch.Tensor:
        """The largest magnitude that this shard has in each block."""
        return torch.cat([band.abs_().amax(dim=(1, 3)) for _, _, band in self._bands()])

    def combined(self, parts: Iterable[tuple[tuple[int, ...], np.ndarray]]) -> torch.Tensor:
        """The maxima of these blocks, from the (first block, maxima) of all the shards that share any."""
        grid = np.zeros(self._count(self.shape), np.float32)
        for (row, column), maxima in parts:
            part = grid[row : row + maxima.shape[0], column : column + maxima.shape[1]]
            np.maximum(part, maxima, out=part)
        rows, columns = self._count(self.stop)
        return torch.from_numpy(grid[self.first[0] : rows, self.first[1] : columns]).to(self.shard.tensor.device)

    def quantised(self, scales: torch.Tensor) -> list[Shard]:
        """The shard in FP8, and the scales of the blocks whose first element it holds: so each scale is sent once."""
        name, tensor = self.shard[:2]
        out = torch.empty(tensor.shape, dtype=FP8, device=tensor.device)
        done = 0
        for rows, inside, band in self._bands():
            band.div_(scales[done : done + len(band), None, :, None]).clamp_(-_LARGEST, _LARGEST)
            out[rows] = band.flatten(2).flatten(0, 1)[inside]
            done += len(band)
        grid, own = self._count(self.shape), self._count(self.start)
        scales = scales[own[0] - self.first[0] :, own[1] - self.first[1] :]
        weight = Shard(name, out, self.shard.shape, self.shard.offset)
        return [weight, Shard(f"{name}_scale_inv", scales, grid, own)] if scales.numel() else [weight]

    def _count(self, corner: tuple[int, ...]) -> tuple[int, ...]:
        """How many blocks start before `corner`, down and across."""
        return tuple(-(-position // size) for position, size in zip(corner, self.block, strict=True))

    def _bands(self) -> Iterator[tuple[slice, tuple[slice, slice], torch.Tensor]]:
        """Some rows of the shard, where they lie in their band, and the band: whole blocks, in float32, zero-padded."""
        (height, width), tensor = self.block, self.shard.tensor
        across = -(-self.stop[1] // width) - self.first[1]
        step = height * max(1, _BAND_ELEMENTS // (height * across * width))
        left = self.start[1] % width
        for top in range(self.first[0] * height, self.stop[0], step):
            low, high = max(top, self.start[0]), min(top + step, self.stop[0])
            band = tensor.new_zeros((-(-(high - top) // height) * height, across * width), dtype=torch.float32)
            rows = slice(low - self.start[0], high - self.start[0])
            inside = slice(low - top, high - top), slice(left, left + tensor.shape[1])
            band[inside] = tensor[rows].to(self.shard.dtype or tensor.dtype)
            yield rows, inside, band.view(-1, height, across, width)
