"""The proof: a tensor's digest is the sum, modulo 2^64, of each 16-bit lane times a key for its global position.

So the digests of shards add up to the whole's, and a patch changes a digest by a sum over the patch. A lane's key is
`row_key(row, lane // FOLD) * LANE_KEYS[lane % FOLD]`. It guards against accidents, not adversaries.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from numba import carray

from refit.pipeline.geometry.schema import Schema
from refit.pipeline.geometry.tiles import ADDRESS, COL, COL_STEP, COLS, OFFSET, ROW, ROW_STEP, ROWS
from refit.pipeline.memory.bits import UNSIGNED, Bits, address_of
from refit.pipeline.memory.lane_sums import BLOCK, CENTRE, LONGEST, add_block, digit_table, no_sums, total_of
from refit.pipeline.runtime.jit import inlined, kernel, pointer, prefetch_run, width_of

FOLD = 4096
_GOLDEN, _MIX_1, _MIX_2 = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_ONE, _27, _30, _31 = np.uint64(1), np.uint64(27), np.uint64(30), np.uint64(31)


def mix(word: Any) -> Any:
    """One step of SplitMix64, on uint64 arrays."""
    word = word + _GOLDEN
    word = (word ^ (word >> _30)) * _MIX_1
    word = (word ^ (word >> _27)) * _MIX_2
    return word ^ (word >> _31)


_mix = inlined(mix)
LANE_KEYS = (mix(np.arange(FOLD, dtype=np.uint64)) >> np.uint64(32)).astype(np.uint32) | np.uint32(1)

KEY_DIGITS = digit_table(LANE_KEYS)
_KEYS_BEFORE = np.concatenate([[0], np.cumsum(LANE_KEYS, dtype=np.int64)])


@inlined
def row_key(row: int, fold: int) -> Any:
    return _mix(_mix(np.uint64(row)) + np.uint64(fold)) | _ONE


def lane_type(width: int) -> np.ndarray:
    """An empty array whose type selects a kernel's variant."""
    return _LANE_TYPES[width > 1]


_LANE_TYPES = (np.empty(0, UNSIGNED[1]), np.empty(0, UNSIGNED[2]))


def digest_spans(spans: np.ndarray, width: int) -> np.ndarray:
    """The digest of each span of host memory."""
    out = np.empty(len(spans), np.uint64)
    _digest_spans(spans, max(width // 2, 1), lane_type(width), KEY_DIGITS, out)
    return out


def flat_spans(table: np.ndarray, bits: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """Spans for pieces or blocks that lie in the flat array `bits`."""
    spans = np.empty((len(table), COL_STEP + 1), np.int64)
    spans[:, : table.shape[1]] = table
    spans[:, ADDRESS] = table[:, OFFSET] * bits.itemsize + address_of(bits)
    spans[:, ROW_STEP] = strides * bits.itemsize
    spans[:, COL_STEP] = bits.itemsize
    return spans


def digest_pieces(pieces: np.ndarray, bits: Bits) -> np.ndarray:
    """The digest of each piece of a chunk."""
    if isinstance(bits, np.ndarray):
        return digest_spans(flat_spans(pieces, bits, pieces[:, COLS]), bits.itemsize)
    sums = [
        digest_matrix(bits[piece[OFFSET] :][: piece[ROWS] * piece[COLS]].view(piece[ROWS], -1), piece[ROW], piece[COL])
        for piece in pieces.tolist()
    ]
    return collect(sums)


@inlined
def run_length(lane: int, count: int) -> int:
    """How many of `count` lanes of a row, from `lane` on, make one run: they share a row key, and their sums fit."""
    return min(count, FOLD - (lane & (FOLD - 1)), LONGEST)


@inlined
def run_digest(sums: Any, added: int, address: int, row: int, lane: int, count: int, like: np.ndarray) -> Any:
    """The digest of a run of `count` lanes, given the `sums` of the first `added`. `like` is their `lane_type`."""
    key, values = np.uint64(lane & (FOLD - 1)), carray(pointer(address), count, like.dtype)
    inner = total_of(sums) + CENTRE * (_KEYS_BEFORE[key + np.uint64(added)] - _KEYS_BEFORE[key])
    for at in range(np.uint64(added), np.uint64(count)):
        inner += np.int64(values[at]) * np.int64(LANE_KEYS[key + at])
    return np.uint64(inner) * row_key(row, np.uint64(lane) // np.uint64(FOLD))


@kernel
def _digest_spans(spans: np.ndarray, lanes: int, like: np.ndarray, digits: np.ndarray, out: np.ndarray) -> None:
    gathered, width = np.empty(LONGEST, like.dtype), width_of(like)
    for number, span in enumerate(spans):
        total, adjacent = np.uint64(0), span[COL_STEP] == lanes * width
        first, end = span[COL] * lanes, (span[COL] + span[COLS]) * lanes
        for row in range(span[ROWS]):
            start, lane = span[ADDRESS] + row * span[ROW_STEP], first
            while lane < end:
                count, address = run_length(lane, end - lane), start + (lane - first) * width
                if not adjacent:
                    for at in range(0, count, lanes):
                        element = pointer(start + (lane - first + at) // lanes * span[COL_STEP])
                        for part in range(lanes):
                            gathered[at + part] = carray(element, lanes, like.dtype)[part]
                    address = np.int64(gathered.ctypes.data)
                sums, whole = no_sums(), count & -BLOCK
                for at in range(0, whole, BLOCK):
                    prefetch_run(address + at * width, BLOCK * width)
                    sums = add_block(sums, address + at * width, like, digits, (lane & (FOLD - 1)) + at)
                total += run_digest(sums, whole, address, span[ROW] + row, lane, count, like)
                lane += count
        out[number] = total


def digest_matrix(matrix: torch.Tensor, row: int, col: int) -> torch.Tensor:
    """The torch back end: the digest of a 2-D integer tensor at (row, col), as an int64 scalar on its device."""
    per_element = max(matrix.itemsize // 2, 1)
    lanes = (
        matrix if matrix.itemsize <= 2 else matrix.contiguous().as_strided((matrix.numel(),), (1,)).view(torch.int16)
    )
    lanes = lanes.reshape(len(matrix), -1)
    first, count = col * per_element, lanes.shape[1]
    before = first % FOLD
    products = lanes.to(torch.int64).bitwise_and_(0xFFFF).mul_(_lane_keys(matrix.device, before, count))
    if before + count <= FOLD:
        inner = products.sum(1, keepdim=True)
    else:  # differences of running sums, taken at the end of each fold
        ends = torch.arange(FOLD - before, count + FOLD, FOLD, device=matrix.device).clamp_(max=count) - 1
        running = products.cumsum_(1)[:, ends]
        inner = torch.diff(running, dim=1, prepend=torch.zeros_like(running[:, :1]))
    rows = mix(np.arange(row, row + len(matrix), dtype=np.uint64))[:, None]
    keys = mix(rows + np.arange(first // FOLD, first // FOLD + inner.shape[1], dtype=np.uint64)) | _ONE
    return (inner * torch.from_numpy(keys.view(np.int64)).to(matrix.device, non_blocking=True)).sum()


def _lane_keys(device: torch.device, before: int, count: int) -> torch.Tensor:
    keys = _keys_on(device)
    return (keys if before + count <= FOLD else keys.repeat(-(-(before + count) // FOLD)))[before : before + count]


@cache
def _keys_on(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(LANE_KEYS.astype(np.int64)).to(device)


def collect(sums: list[torch.Tensor]) -> np.ndarray:
    """Bring `digest_matrix` results to the host, waiting for the device once."""
    if not sums:
        return np.empty(0, np.uint64)
    return torch.stack([own.to(sums[0].device) for own in sums]).cpu().numpy().view(np.uint64)


def fingerprint(schema: Schema, digests: np.ndarray) -> str:
    """One short value for all of a model's digests, which are in the order of their names."""
    return xxhash.xxh3_64_hexdigest(digests.tobytes(), seed=len(schema))
