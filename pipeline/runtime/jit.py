"""How our loops are compiled, and the few machine-level operations that they need."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from refit.pipeline.errors import log

AHEAD = np.uint64(192)  # for a loop over scattered elements: how many lie between a prefetch and its use


class _OptionalCache(FunctionCache):
    """numba's cache on disk, except that a full disk or a cut-off file only costs a compilation."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception as error:  # unpickling can raise nearly anything
            self._forget(error)
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except Exception as error:
            self._forget(error)

    def _forget(self, error: Exception) -> None:
        """Remove the index, which is damaged or may name a file that holds an older kernel."""
        log.debug("Compiling without the kernel cache in %s: %r", self.cache_path, error)
        with suppress(OSError):
            os.unlink(self._cache_file._index_path)


class _Kernel(CPUDispatcher):
    def __call__(self, *arguments: Any) -> Any:
        """A signal's handler runs while numba builds the result, and numba hides what it raises in a SystemError."""
        try:
            return super().__call__(*arguments)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, with the GIL released, and cache the result on disk where that is possible."""
    compiled = _Kernel(function, targetoptions={"nopython": True, "nogil": True, "error_model": "numpy"})
    with suppress(RuntimeError, OSError):  # a read-only install and a read-only home
        compiled._cache = _OptionalCache(function)
    return compiled


def cache_folder() -> str | None:
    """Where compiled kernels are kept, or None if no folder for them can be written."""
    try:
        return str(FunctionCache(cache_folder).cache_path)
    except (RuntimeError, OSError):
        return None


def inlined(function: Callable[..., Any]) -> Any:
    """A piece of a kernel."""
    return numba.njit(function, forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """An integer address as the pointer that `numba.carray` takes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a line into the second cache, which can await more lines at once than the first. Never faults."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte_pointer, i32 = context.get_value_type(types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, i32, i32, i32])
        call = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(call, [builder.inttoptr(args[0], byte_pointer), i32(0), i32(2), i32(1)])
        return context.get_dummy_value()

    return types.none(address), build


@inlined
def prefetchable(items: np.ndarray) -> Any:
    """How many of these have `AHEAD` more after them. A loop over just those can prefetch with no test of its index."""
    return max(np.uint64(len(items)), AHEAD) - AHEAD


@inlined
def prefetch_run(address: int, nbytes: int) -> None:
    """For a loop that reads memory in order. It looks two pages ahead, as the processor stops at each page's end."""
    for line in range(0, nbytes, 64):
        prefetch(address + line + 8192)


@inlined
def to_bfloat16(bits: Any, nan: int) -> Any:
    """The bits of a float32, rounded to the nearest even bfloat16's as torch does. A NaN gives the bits `nan`."""
    wide = np.uint32(bits)
    rounded = np.uint32(wide + np.uint32(0x7FFF) + ((wide >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    return np.uint16(nan) if np.uint32(wide & 0x7FFFFFFF) > np.uint32(0x7F800000) else np.uint16(rounded)


@intrinsic
def width_of(_: Any, array: Any) -> Any:
    """`array.itemsize` as a constant, so that loops and branches on it fold away."""
    return types.int64(array), lambda context, builder, signature, args: ir.IntType(64)(array.dtype.bitwidth // 8)


@intrinsic
def ones(_: Any, word: Any) -> Any:
    """How many bits of a uint64 are set."""
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])
