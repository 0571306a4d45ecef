"""The digest's inner loop on a CPU: the sum of 16-bit lanes times 32-bit keys, in vector registers.

Processors multiply signed 16-bit pairs and add them to 32-bit sums in one instruction, which is faster than working in
64 bits. So each key is cut into three small signed digits, and each lane is moved down by 32768 to make it signed.
The code is plain LLVM, which finds that instruction and uses others on a processor that has none.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

BLOCK = 64  # lanes that `add_block` takes
LONGEST = 1024  # lanes whose sums are sure to fit 32 bits
CENTRE = 1 << 15
_DIGITS, _DIGIT_BITS = 3, 11
_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_PAIRS = ir.VectorType(_I32, BLOCK // 2)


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
