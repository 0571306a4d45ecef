"""Block-wise FP8 on a device: one launch for many matrices, with one program for each block of 128 by 128.

It is a file of its own because Triton is imported only where it is used. `fp8.py` explains the arithmetic.
"""
# mypy: disable-error-code="no-untyped-def"

from contextlib import nullcontext

import numpy as np
import torch
import triton
import triton.language as tl

from refit.stages.backends.weights import fp8

SOURCE, STEP, ROWS, COLUMNS = map(tl.constexpr, (fp8.SOURCE, fp8.STEP, fp8.ROWS, fp8.COLUMNS))
VALUES, SCALED, CARRY, LARGEST = map(tl.constexpr, (fp8.VALUES, fp8.SCALED, fp8.CARRY, fp8.LARGEST))
SMALLEST_POWER, SMALLEST_FLOAT = map(tl.constexpr, (fp8.SMALLEST_POWER, fp8.SMALLEST_FLOAT))
SIDE = tl.constexpr(128)
WARPS = 16


def launch(table: np.ndarray, device: torch.device, width: int, narrowed: bool, as_float: bool) -> None:
    """Quantise the rows of blocks in `table`, whose elements have `width` bytes, on the current stream."""
    across = -(-table[:, fp8.COLUMNS] // SIDE.value)
    owners, firsts = np.repeat(np.arange(len(table)), across), np.cumsum(across) - across
    blocks = np.column_stack([table[owners], np.arange(len(owners)) - firsts[owners]])  # each with its place in its row
    aligned = not (table[:, [fp8.SOURCE, fp8.STEP, fp8.COLUMNS, fp8.VALUES]] % 16).any()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), np.errstate(all="ignore"):
        entries = torch.from_numpy(blocks).to(device)
        quantise[(len(blocks),)](
            entries, width, narrowed, as_float, 16 if aligned else 1, num_warps=WARPS, enable_fp_fusion=False
        )


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def quantise(table, WIDTH: tl.constexpr, NARROWED: tl.constexpr, AS_FLOAT: tl.constexpr, ALIGNED: tl.constexpr):
    entry = table + tl.program_id(0) * (SCALED + 2)
    columns, block = tl.multiple_of(tl.load(entry + COLUMNS), ALIGNED), tl.load(entry + SCALED + 1)
    row, column = tl.arange(0, SIDE)[:, None], block * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (row < tl.load(entry + ROWS)) & (column < columns)
    lines = tl.load(entry + SOURCE) + row * tl.load(entry + STEP)
    if WIDTH == 2:
        source = tl.multiple_of(lines.to(tl.pointer_type(tl.uint16)), [ALIGNED, ALIGNED])
        wide = tl.load(source + column, inside, other=0).to(tl.int32) << 16
    else:
        source = tl.multiple_of(lines.to(tl.pointer_type(tl.int32)), [ALIGNED, ALIGNED])
        wide = tl.load(source + column, inside, other=0)
    if NARROWED:
        wide = tl.where((wide & 0x7FFFFFFF) > 0x7F800000, wide, (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16 << 16)

    peak = tl.max(wide & 0x7FFFFFFF)
    if AS_FLOAT:
        scale = tl.maximum(tl.div_rn(_float(peak), tl.full((), LARGEST, tl.float32)), SMALLEST_FLOAT)
        scale = tl.where(peak == 0, 1.0, scale)
    else:
        scale = tl.maximum(_float(tl.maximum(((peak + CARRY) >> 23) - 8, 1) << 23), SMALLEST_POWER)
    scale = tl.where(peak >= 0x7F800000, _float(peak), scale)
    tl.store(tl.load(entry + SCALED).to(tl.pointer_type(tl.float32)) + block, scale)

    bits = tl.div_rn(_float(wide), scale).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    clamped = tl.minimum(size, 0x43E00000)
    power = tl.maximum(clamped & 0x7F800000, 0x3C800000)
    code = (_float(clamped) + _float(power + 0x0A000000)).to(tl.int32, bitcast=True) + (power >> 20) - (121 << 3)
    code = tl.where(size > 0x7F800000, 0x7F, code) | ((bits >> 24) & 0x80)
    out = (tl.load(entry + VALUES) + row * columns).to(tl.pointer_type(tl.uint8))
    tl.store(tl.multiple_of(out, [ALIGNED, ALIGNED]) + column, code.to(tl.uint8), inside)
