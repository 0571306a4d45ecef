"""Finding the elements whose bits differ. Both back ends give the same positions."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from refit.pipeline.chunk import Op
from refit.pipeline.jit import kernel
from refit.pipeline.memory.bits import Bits, to_host

_BLOCK = 64


def differing(new: Bits, old: Bits, most: int, op: Op = Op.SET) -> tuple[int, np.ndarray | None, np.ndarray]:
    """How many elements differ, their positions, and the values that `op` takes to change them, on the host.

    If there are over `most`, the positions are None and there is a value for every element.
    """
    if isinstance(new, torch.Tensor):
        assert isinstance(old, torch.Tensor)
        at = (new != old).nonzero().view(-1)
        if len(at) > most:
            return len(at), None, to_host(_values(new, old, op))
        return len(at), to_host(at.int()), to_host(_values(new[at], old[at], op))
    assert isinstance(old, np.ndarray)
    if new.shape != old.shape or new.dtype != old.dtype or not (new.flags.c_contiguous and old.flags.c_contiguous):
        raise ValueError(
            f"cannot compare {new.dtype}{new.shape} with {old.dtype}{old.shape}: both must be flat and alike"
        )
    count, positions, values = _scan(new, old, most, int(op))
    return (count, positions, values) if count <= most else (count, None, _values(new, old, op))


def _values(new: Any, old: Any, op: Op) -> Any:
    return new if op is Op.SET else new - old if op is Op.ADD else new ^ old


@intrinsic
def _unequal(_: Any, new: Any, old: Any, start: Any) -> Any:
    """A bit for each of the 64 elements from `start` that differ: vector compares and one mask, with no branch."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(new.dtype), _BLOCK)
        loaded = []
        for kind, array in zip(signature.args[:2], args[:2], strict=True):
            first = builder.gep(context.make_array(kind)(context, builder, array).data, [args[2]])
            loaded.append(builder.load(builder.bitcast(first, vector.as_pointer()), align=1))
        return builder.bitcast(builder.icmp_unsigned("!=", *loaded), ir.IntType(64))

    return types.uint64(new, old, types.int64), build


@intrinsic
def _ones(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def _lowest(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(0))


@kernel
def _scan(new: np.ndarray, old: np.ndarray, most: int, op: int) -> tuple[int, np.ndarray, np.ndarray]:
    blocks = len(new) // _BLOCK
    masks, starts = np.empty(blocks + 2, np.uint64), np.empty(blocks + 2, np.uint32)
    used = count = 0
    for block in range(blocks):
        mask = _unequal(new, old, block * _BLOCK)
        masks[used], starts[used] = mask, block * _BLOCK
        used += mask != 0
        count += _ones(mask)
    mask = np.uint64(0)
    for at in range(blocks * _BLOCK, len(new)):
        mask |= np.uint64(new[at] != old[at]) << np.uint64(at % _BLOCK)
    masks[used], starts[used] = mask, blocks * _BLOCK
    used += mask != 0
    count += _ones(mask)

    size = count if count <= most else 0
    positions, values = np.empty(size + 4, np.uint32), np.empty(size, new.dtype)
    found = 0
    for number in range(used if size else 0):
        mask, start = masks[number], starts[number]
        here = _ones(mask)
        for first in range(found, found + here, 4):  # four at a time, needed or not: most masks then take one turn
            for at in range(first, first + 4):
                positions[np.uint64(at)] = start + _lowest(mask)
                mask &= mask - np.uint64(1)
        found += here
    for at in range(size):
        after, before = new[positions[at]], old[positions[at]]
        values[at] = after if op == 0 else after - before if op == 1 else after ^ before
    return count, positions[:size], values
