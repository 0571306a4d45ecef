"""Block-wise FP8, as in DeepSeek-V3's checkpoints: the format in torch, and fused kernels that give the same bits."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numba
import numpy as np
import torch

from refit.pipeline.geometry.tensors import Dims, Shard
from refit.pipeline.memory.fused import trial
from refit.pipeline.memory.fused.formats import FORMS, form_of
from refit.pipeline.memory.streams import Lane, synchronize
from refit.pipeline.runtime.jit import inlined, kernel, pointer, to_bfloat16, width_of
from refit.pipeline.runtime.threads import ThreadPools
from refit.stages.backends.weights.blocks import Blocks, Format, Kernel, Range

FP8 = torch.float8_e4m3fn
SCALES = ("power_of_two", "float")
LARGEST = 448.0
SMALLEST_POWER = 2.0**-22  # the engines take a block's largest magnitude to be at least 1e-4
SMALLEST_FLOAT = 2.0**-126
# Up to 464 = 1.8125 * 2**8 rounds to 448. Added to a float32's bits, this raises the exponent of a larger mantissa.
CARRY = 0x17FFFF

# The kernels' table has a row for each row of blocks. Addresses and the step from row to row are in bytes.
SOURCE, STEP, ROWS, COLUMNS, VALUES, SCALED = range(6)
_KINDS = {(torch.bfloat16,) * 2, (torch.float32,) * 2, (torch.float32, torch.bfloat16)}  # as stored, and as cast


@dataclass(frozen=True)
class BlockFp8(Format):
    """`X.weight` in float8_e4m3fn, with a float32 `X.weight_scale_inv` for each block."""

    size: tuple[int, int]
    scales: str

    suffixes = ("", "_scale_inv")

    def block(self, shape: Dims) -> tuple[int, int]:
        return self.size

    def __call__(self, band: torch.Tensor, ranges: Range, bound: float | None, shape: Dims) -> dict[str, torch.Tensor]:
        maxima = torch.maximum(ranges[0].abs(), ranges[1].abs()).float()
        scales = _float_scales(maxima) if self.scales == "float" else _power_of_two_scales(maxima)
        blocks = band.float().view(len(scales), self.size[0], -1, self.size[1]) / scales[:, None, :, None]
        return {"": blocks.clamp_(-LARGEST, LARGEST).to(FP8).view(band.shape), "_scale_inv": scales}

    def kernel(self, backend: str, workers: ThreadPools, sample: Blocks) -> Kernel | None:
        device, dtypes = sample.tensor.device, (sample.tensor.dtype, sample.dtype)
        if dtypes not in _KINDS:
            return None
        if trial.wants_triton("capture.backend", backend, device):
            works = self.size == (128, 128) and trial.trusted(_trial, device, form_of(*dtypes))
            return partial(_fused, self, _on_device) if works else None
        works = device.type == "cpu" and backend != "torch"
        return partial(_fused, self, partial(_on_host, workers)) if works else None


def _float_scales(maxima: torch.Tensor) -> torch.Tensor:
    """Scales that take each block's largest magnitude to the largest FP8 value."""
    # A tensor as the divisor, because CUDA multiplies by a scalar's reciprocal, which rounds otherwise.
    scales = (maxima / torch.full_like(maxima, LARGEST)).clamp_(min=SMALLEST_FLOAT)
    return scales.masked_fill_(maxima == 0, 1.0)


def _power_of_two_scales(maxima: torch.Tensor) -> torch.Tensor:
    """For each block, the smallest power of two at which its largest magnitude still rounds to an FP8 value.

    Engines requantise to the smallest power of two that holds the rounded block, which is then this one again.
    """
    exponents = (maxima.view(torch.int32) + CARRY >> 23) - 8
    scales = (exponents.clamp_(min=1) << 23).view(torch.float32).clamp_(min=SMALLEST_POWER)
    return torch.where(maxima.isfinite(), scales, maxima)


def _fused(format: BlockFp8, run: Any, matrices: Sequence[Blocks], allocate: Any) -> list[Shard]:
    """One buffer takes all the values, and then all the scales."""
    tensors, (height, width) = [matrix.tensor for matrix in matrices], format.size
    facts = [(tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, *tensor.shape) for tensor in tensors]
    source, step, rows, columns = np.array(facts, np.int64).T
    down, across = -(-rows // height), -(-columns // width)
    counts, sizes = down * across, rows * columns
    value_bytes, scale_bytes = int(sizes.sum()), int(4 * counts.sum())
    buffer = allocate(value_bytes + -value_bytes % 4 + scale_bytes)
    values, scales = buffer[:value_bytes], buffer[-scale_bytes:]
    first_scale, first_value = np.cumsum(counts) - counts, np.cumsum(sizes) - sizes
    of = np.repeat(np.arange(len(tensors)), down)  # the matrix of each row of blocks
    band = np.arange(len(of)) - (np.cumsum(down) - down)[of]
    table = np.empty((len(of), SCALED + 1), np.int64)
    table[:, SOURCE], table[:, STEP] = source[of] + band * height * step[of], step[of]
    table[:, ROWS], table[:, COLUMNS] = np.minimum(rows[of] - band * height, height), columns[of]
    table[:, VALUES] = values.data_ptr() + first_value[of] + band * height * columns[of]
    table[:, SCALED] = scales.data_ptr() + 4 * (first_scale[of] + band * across[of])
    run(table, format, tensors[0], matrices[0].dtype)
    scales, values = scales.view(torch.float32).split(counts.tolist()), values.view(FP8).split(sizes.tolist())
    return [
        shard
        for matrix, quantised, scaled, bands in zip(matrices, values, scales, down.tolist(), strict=True)
        for shard in matrix.shards_of(quantised.view(matrix.tensor.shape), scaled.view(bands, -1))
    ]


def _on_device(table: np.ndarray, format: BlockFp8, sample: torch.Tensor, cast: torch.dtype) -> None:
    synchronize({sample.device})  # the trainer may have used any of its streams
    module = importlib.import_module("refit.stages.backends.weights.fp8_triton")
    module.launch(table, sample.device, sample.itemsize, cast != sample.dtype, format.scales == "float")


def _trial(lane: Lane, form: int) -> None:
    """The device's kernel against torch on the host, over every size of block that rounds in its own way."""
    stored, cast = FORMS[form]
    if not stored.is_floating_point:
        stored = cast = torch.bfloat16 if stored.itemsize == 2 else torch.float32
    random = np.random.default_rng(form)  # torch's own generator is the trainer's
    weight = torch.from_numpy(random.normal(size=(130, 272)) * 2.0 ** random.integers(-20, 1, (130, 272))).to(stored)
    weight[:, :128] *= 2.0**-20
    allocate = partial(torch.empty, dtype=torch.uint8, device=lane.device)
    for scales, left in product(SCALES, (0, 1)):  # with wide loads, and without
        format = BlockFp8((128, 128), scales)
        there, here = (Blocks(Shard("", weight.to(at)[:, left:], dtype=cast), format) for at in (lane.device, "cpu"))
        for one, other in zip(_fused(format, _on_device, [there], allocate), here.quantised(), strict=True):
            if not torch.equal(one.tensor.cpu().view(torch.uint8), other.tensor.view(torch.uint8)):
                raise ArithmeticError("its FP8 values are not torch's")


def _on_host(
    workers: ThreadPools, table: np.ndarray, format: BlockFp8, sample: torch.Tensor, cast: torch.dtype
) -> None:
    element = np.empty(0, np.uint16 if sample.itemsize == 2 else np.uint32)
    settings = element, format.size[1], cast != sample.dtype, format.scales == "float"
    workers.map(lambda part: _quantise(part, *settings), np.array_split(table, -(-len(table) // 32)))


@inlined
def _wide(bits: Any, element: np.ndarray, narrowed: bool) -> Any:
    """An element's bits as a float32's, rounded to bfloat16 if `narrowed`."""
    if width_of(element) == 2:
        return np.uint32(np.uint32(bits) << 16)
    return np.uint32(to_bfloat16(bits, 0x7FC0) << 16) if narrowed else np.uint32(bits)


@inlined
def _scale(peak: Any, as_float: bool) -> Any:
    """The scale of a block, from the bits of its largest magnitude."""
    largest = np.uint32(peak).view(np.float32)
    if peak >= 0x7F800000:
        return largest
    if as_float:
        return max(largest / np.float32(LARGEST), np.float32(SMALLEST_FLOAT)) if peak else np.float32(1)
    power = np.uint32(max((peak + CARRY >> 23) - 8, 1) << 23).view(np.float32)
    return max(power, np.float32(SMALLEST_POWER))


@inlined
def _fp8(value: Any) -> Any:
    """Clamp to 448, and round to the nearest even."""
    bits = np.float32(value).view(np.uint32)
    size = np.uint32(bits & 0x7FFFFFFF)
    # Adding 2**20 times its power of two leaves a value's 3 bits of mantissa at the end; under 2**-6 it is subnormal.
    clamped = min(size, np.uint32(0x43E00000))
    power = max(np.uint32(clamped & 0x7F800000), np.uint32(0x3C800000))
    total = np.uint32(clamped).view(np.float32) + np.uint32(power + 0x0A000000).view(np.float32)
    code = np.uint32(np.float32(total).view(np.uint32) + np.uint32(power >> 20) - (121 << 3))
    code = np.uint32(0x7F) if size > np.uint32(0x7F800000) else code
    return np.uint8(code | np.uint32(bits >> 24) & 0x80)


@kernel
def _quantise(table: np.ndarray, element: np.ndarray, width: int, narrowed: bool, as_float: bool) -> None:
    """Each row of blocks is read twice, the second time from the cache."""
    for source, step, rows, columns, values, scaled in table:
        peaks, divisors = np.zeros(columns, element.dtype), np.empty(columns, np.float32)
        magnitude = element.dtype.type((1 << 8 * width_of(element) - 1) - 1)
        for row in range(rows):
            line = numba.carray(pointer(source + row * step), columns, element.dtype)
            for column in range(len(line)):
                peaks[column] = max(peaks[column], element.dtype.type(line[column] & magnitude))
        scales = numba.carray(pointer(scaled), -(-columns // width), np.float32)
        for block in range(len(scales)):
            here = slice(block * width, (block + 1) * width)
            divisors[here] = scales[block] = _scale(np.int64(_wide(peaks[here].max(), element, narrowed)), as_float)
        for row in range(rows):
            line = numba.carray(pointer(source + row * step), columns, element.dtype)
            out = numba.carray(pointer(values + row * columns), columns, np.uint8)
            for column in range(len(line)):
                weight = np.uint32(_wide(line[column], element, narrowed)).view(np.float32)
                out[column] = _fp8(weight / divisors[column])
