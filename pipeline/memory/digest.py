"""The proof: a tensor's digest is the sum, modulo 2^64, of each 16-bit lane times a key for its global position.

So the digests of shards add up to the whole's, and a patch changes a digest by a sum over the patch. A lane's key is
`row_key(row, lane // FOLD) * LANE_KEYS[lane % FOLD]`. It guards against accidents, not adversaries.

The keys come first here, then the digest in torch, which is the plainest to read, and last the faster one in numba.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from refit.pipeline.geometry.tensors import ADDRESS, COL, COL_STEP, COLS, OFFSET, ROW, ROW_STEP, ROWS, RUN
from refit.pipeline.memory.bits import UNSIGNED, Bits, address_of, displacement
from refit.pipeline.runtime.jit import inlined, kernel, pointer, prefetch_run, width_of

FOLD = 4096  # lanes of a row that share a row key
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


@inlined
def row_key(row: int, fold: int) -> Any:
    return _mix(_mix(np.uint64(row)) + np.uint64(fold)) | _ONE


def digest_pieces(pieces: np.ndarray, bits: Bits) -> np.ndarray:
    """The digest of each piece of a chunk."""
    if isinstance(bits, np.ndarray):
        return digest_spans(flat_spans(pieces, bits, pieces[:, COLS]), bits.itemsize)
    sums = [
        digest_matrix(bits[piece[OFFSET] :][: piece[ROWS] * piece[COLS]].view(piece[ROWS], -1), piece[ROW], piece[COL])
        for piece in pieces.tolist()
    ]
    return collect(sums)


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
    return torch.stack([part.to(sums[0].device) for part in sums]).cpu().numpy().view(np.uint64)


# On the host. Processors multiply signed 16-bit pairs and add them to 32-bit sums in one instruction, which is faster
# than working in 64 bits. So each key is cut into three small signed digits, and each lane is moved down by 32768 to
# make it signed. The sums are plain LLVM, which finds that instruction and uses others on a processor that has none.

BLOCK = 64  # lanes that `add_block` takes
LONGEST = 1024  # lanes whose sums are sure to fit 32 bits
CENTRE = 1 << 15
_DIGITS, _DIGIT_BITS = 3, 11
_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_PAIRS = ir.VectorType(_I32, BLOCK // 2)
# By an element's width, an empty array of the type of its lanes. It selects a kernel's variant.
LANE_TYPES = {width: np.empty(0, UNSIGNED[min(width, 2)]) for width in UNSIGNED}


def digit_table(keys: np.ndarray) -> np.ndarray:
    """A row for each digit of the keys, from the lowest. It starts on a cache line, as loads across two are slow."""
    room = np.empty(_DIGITS * len(keys) + 32, np.int16)
    table = room[-room.ctypes.data % 64 // 2 :][: _DIGITS * len(keys)].reshape(_DIGITS, -1)
    rest, half = keys.astype(np.int64), 1 << (_DIGIT_BITS - 1)
    for row in table[:-1]:
        row[:] = (rest + half) % (2 * half) - half
        rest = (rest - row) >> _DIGIT_BITS
    table[-1] = rest
    return table


KEY_DIGITS = digit_table(LANE_KEYS)
_KEYS_BEFORE = np.concatenate([[0], np.cumsum(LANE_KEYS, dtype=np.int64)])


def digest_spans(spans: np.ndarray, width: int) -> np.ndarray:
    """The digest of each span of host memory."""
    out = np.empty(len(spans), np.uint64)
    _digest_spans(spans, max(width // 2, 1), LANE_TYPES[width], KEY_DIGITS, out)
    return out


def flat_spans(table: np.ndarray, bits: Bits, strides: np.ndarray) -> np.ndarray:
    """Spans for pieces or blocks that lie in the flat array `bits`."""
    spans = np.empty((len(table), COL_STEP + 1), np.int64)
    spans[:, : table.shape[1]] = table[:, : COL_STEP + 1]
    spans[:, ADDRESS] = table[:, OFFSET] * bits.itemsize + address_of(bits)
    spans[:, ROW_STEP] = strides * bits.itemsize
    spans[:, COL_STEP] = bits.itemsize
    return spans


@inlined
def run_length(lane: int, count: int) -> int:
    """How many of `count` lanes of a row, from `lane` on, make one run: they share a row key, and their sums fit."""
    return min(count, FOLD - (lane & (FOLD - 1)), LONGEST)


@inlined
def run_digest(sums: Any, added: int, address: int, row: int, lane: int, count: int, like: np.ndarray) -> Any:
    """The digest of a run of `count` lanes, given the `sums` of the first `added`. `like` is from `LANE_TYPES`."""
    key, values = np.uint64(lane & (FOLD - 1)), carray(pointer(address), count, like.dtype)
    inner = total_of(sums) + CENTRE * (_KEYS_BEFORE[key + np.uint64(added)] - _KEYS_BEFORE[key])
    for at in range(np.uint64(added), np.uint64(count)):
        inner += np.int64(values[at]) * np.int64(LANE_KEYS[key + at])
    return np.uint64(inner) * row_key(row, np.uint64(lane) // np.uint64(FOLD))


@inlined
def _gather(span: np.ndarray, row: int, col: int, lanes: int, count: int, out: np.ndarray) -> None:
    """Copy `count` lanes of a scattered span, from the element at `row` and `col` on."""
    done = 0
    while done < count:
        length = min((span[RUN] - ((span[COL] + col) & (span[RUN] - 1))) * lanes, count - done)
        live = carray(pointer(span[ADDRESS] + displacement(span, row, col)), length, out.dtype)
        for at in range(np.uint64(length)):
            out[np.uint64(done) + at] = live[at]
        done, col = done + length, col + length // lanes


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
                if len(span) > RUN and span[RUN]:
                    _gather(span, row, (lane - first) // lanes, lanes, count, gathered)
                    address = np.int64(gathered.ctypes.data)
                elif not adjacent:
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


class _SumsType(types.Type):
    """A vector of running sums for each digit."""


_SUMS = _SumsType("refit_lane_sums")


@register_model(_SumsType)
class _SumsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.ArrayType(_PAIRS, _DIGITS))


def _pick(builder: Any, vector: Any, places: range) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(places))(list(places)))


def _load_block(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, ir.VectorType(kind, BLOCK).as_pointer()), align=1)


@intrinsic
def no_sums(_: Any) -> Any:
    return _SUMS(), lambda context, builder, signature, args: context.get_value_type(_SUMS)(None)


@intrinsic
def add_block(_: Any, sums: Any, address: Any, like: Any, table: Any, key: Any) -> Any:
    """Add the block of lanes at `address`, times the keys from number `key` on. Lanes are bytes if `like` has bytes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow, wide, sums = ir.VectorType(_I16, BLOCK), ir.VectorType(_I32, BLOCK), args[0]
        lanes = builder.zext(_load_block(builder, args[1], ir.IntType(min(like.dtype.bitwidth, 16))), narrow)
        lanes = builder.sext(builder.xor(lanes, narrow([-CENTRE] * BLOCK)), wide)
        digits = context.make_array(table)(context, builder, args[3])
        for row in range(_DIGITS):
            first = cgutils.get_item_pointer(context, builder, table, digits, [_I64(row), args[4]])
            products = builder.mul(lanes, builder.sext(_load_block(builder, builder.ptrtoint(first, _I64), _I16), wide))
            pairs = builder.add(*(_pick(builder, products, range(odd, BLOCK, 2)) for odd in (0, 1)))
            sums = builder.insert_value(sums, builder.add(builder.extract_value(sums, row), pairs), row)
        return sums

    return _SUMS(_SUMS, types.int64, like, table, types.int64), build


@intrinsic
def total_of(_: Any, sums: Any) -> Any:
    """The sum of (lane - `CENTRE`) * key over the blocks that were added."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count = BLOCK // 4
        long = ir.VectorType(_I64, count)
        whole = long(None)
        for row in range(_DIGITS):
            pairs = builder.extract_value(args[0], row)
            folded = builder.add(*(_pick(builder, pairs, range(first, first + count)) for first in (0, count)))
            whole = builder.add(whole, builder.shl(builder.sext(folded, long), long([row * _DIGIT_BITS] * count)))
        name = f"llvm.vector.reduce.add.v{count}i64"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I64, [long]), name), [whole]
        )

    return types.int64(_SUMS), build
