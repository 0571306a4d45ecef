"""How our loops are compiled, and the few machine-level operations that they need."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, with the GIL released, and cache the result on disk where a folder is writable."""
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # a read-only install and a read-only home
        return numba.njit(function, nogil=True, error_model="numpy")


def inlined(function: Callable[..., Any]) -> Any:
    """A piece of a kernel."""
    return numba.njit(function, inline="always")


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """An integer address as the pointer that `numba.carray` takes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Never faults."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte_pointer, i32 = context.get_value_type(types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, i32, i32, i32])
        call = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(call, [builder.inttoptr(args[0], byte_pointer), i32(0), i32(3), i32(1)])
        return context.get_dummy_value()

    return types.none(address), build


@intrinsic
def width_of(_: Any, array: Any) -> Any:
    """`array.itemsize` as a constant, so that loops and branches on it fold away."""
    return types.int64(array), lambda context, builder, signature, args: ir.IntType(64)(array.dtype.bitwidth // 8)


@intrinsic
def ones(_: Any, word: Any) -> Any:
    """How many bits of a uint64 are set."""
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])
