"""Finding the elements whose bits differ. Both back ends give the same positions."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

from refit.pipeline.memory.bits import Bits, address_of, to_host
from refit.pipeline.memory.chunk import Op
from refit.pipeline.memory.scattered import Scattered, joined
from refit.pipeline.runtime.jit import inlined, kernel, ones, pointer

_BLOCK, _STRIDE = 64, 1 << 16  # in elements


def differing(
    new: Bits | Scattered, old: Bits, most: int, op: Op = Op.SET
) -> tuple[int, np.ndarray | None, np.ndarray]:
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
    flat = old.flags.c_contiguous and (isinstance(new, Scattered) or new.flags.c_contiguous)
    if not flat or (len(new), new.itemsize, new.nbytes) != (len(old), old.itemsize, old.nbytes):
        raise ValueError(f"cannot compare {len(new)} elements with {len(old)}: both must be flat and alike")
    runs = new.runs if isinstance(new, Scattered) else np.array([[address_of(new), len(new)]], np.int64)
    count, positions, values = _scan(runs, old, most, int(op))
    return (count, positions, values) if count <= most else (count, None, _values(joined(new), old, op))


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
def _lowest(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(0))


@kernel
def _scan(runs: np.ndarray, old: np.ndarray, most: int, op: int) -> tuple[int, np.ndarray, np.ndarray]:
    """The new bits are runs of (address, length). Works a stride at a time, so that what it finds is still cached."""
    masks, starts = np.empty(_STRIDE // _BLOCK + 2, np.uint64), np.empty(_STRIDE // _BLOCK + 2, np.uint32)
    positions, values = np.empty(max(most, 0) + 4, np.uint32), np.empty(max(most, 0), old.dtype)
    count = offset = 0
    for address, length in runs:
        for first in range(0, length, _STRIDE):
            size = min(_STRIDE, length - first)
            after = carray(pointer(address + first * old.itemsize), size, old.dtype)
            before = old[offset : offset + size]
            used, found = _mark(after, before, masks, starts)
            if count + found <= most:
                own, own_values = positions[count:], values[count:]
                _list(masks[:used], starts, own)
                for at in range(found):
                    new, base = after[own[at]], before[own[at]]
                    own_values[at] = new if op == 0 else new - base if op == 1 else new ^ base
                    own[at] += offset
            count, offset = count + found, offset + size
    kept = count if count <= most else 0
    return count, positions[:kept].copy(), values[:kept].copy()


@inlined
def _mark(new: np.ndarray, old: np.ndarray, masks: np.ndarray, starts: np.ndarray) -> tuple[int, int]:
    """List the blocks that differ, each with its mask. Gives their number, and that of the elements that differ."""
    whole = len(new) // _BLOCK * _BLOCK
    used = found = 0
    for start in range(0, whole, _BLOCK):
        mask = _unequal(new, old, start)
        masks[np.uint64(used)], starts[np.uint64(used)] = mask, start
        used += mask != 0
        found += ones(mask)
    mask = np.uint64(0)
    for at in range(whole, len(new)):
        mask |= np.uint64(new[at] != old[at]) << np.uint64(at - whole)
    masks[used], starts[used] = mask, whole
    return used + (mask != 0), found + ones(mask)


@inlined
def _list(masks: np.ndarray, starts: np.ndarray, positions: np.ndarray) -> None:
    """Writes four at a time, needed or not, so most masks take one turn and `positions` needs three to spare."""
    found = 0
    for number in range(len(masks)):
        mask, start, here = masks[number], starts[number], ones(masks[number])
        for first in range(found, found + here, 4):
            for at in range(4):
                positions[np.uint64(first + at)] = start + _lowest(mask)
                mask &= mask - np.uint64(1)
        found += here
