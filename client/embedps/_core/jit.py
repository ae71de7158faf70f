"""How kernels are compiled, and the primitives that they share.

Python validates; kernels trust their arguments and fill arrays that they are given. A kernel has one
fixed signature, so it is compiled, or read from the cache, at import and never during a request.
There is no fastmath: results are the same bits on every machine, and NaN checks stay.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from embedps._core.kernel_cache import attach_cache

Ints = NDArray[np.int64]
Slots = NDArray[np.int32]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

# How many iterations ahead a loop asks for the memory that it will touch.
AHEAD = 12

# Kernels allocate nothing, so reference counting (_nrt) would only slow their inner loops.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

_Function = Callable[..., Any]


def reads(dtype: Any, ndim: int = 1) -> Any:
    """The type of a contiguous array that a kernel only reads."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=True)


def writes(dtype: Any, ndim: int = 1) -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")


def kernel(*arguments: Any) -> Callable[[_Function], _Function]:
    """Compile for these argument types: `reads`, `writes`, or a NumPy scalar type."""
    signature = tuple(
        each if isinstance(each, types.Type) else numba.from_dtype(np.dtype(each)) for each in arguments
    )

    def compile_now(function: _Function) -> _Function:
        compiled = numba.njit(**_OPTIONS)(function)
        if not numba.config.DISABLE_JIT:
            attach_cache(compiled, signature)
            compiled.compile(signature)
            compiled.disable_compile()
        return compiled

    return compile_now


def inline(function: _Function) -> _Function:
    """A helper that exists only inside kernels."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def inline_by_width(function: _Function) -> _Function:
    """As `inline`, for a loop over rows whose first argument is their width.

    Common widths get a copy of the loop in which that is a constant. That is faster, for the same bits.
    """
    loop = inline(function)

    def by_width(width: int, *arguments: Any) -> Any:
        if width == 8:
            return loop(8, *arguments)
        if width == 16:
            return loop(16, *arguments)
        if width == 32:
            return loop(32, *arguments)
        if width == 64:
            return loop(64, *arguments)
        return loop(width, *arguments)

    # Numba makes its symbol of these.
    by_width.__module__, by_width.__qualname__ = function.__module__, f"{function.__qualname__}_by_width"
    return inline(by_width)


@intrinsic
def prefetch(_context: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. Any address is harmless."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, word = cgutils.voidptr_t, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.int64), generate


@inline
def indices(start: int, stop: int) -> range:
    """A range that the compiler knows to be non-negative, so indexing by it needs no test for that."""
    return range(np.uint32(start), np.uint32(stop))


@inline
def address_of(array: NDArray[Any]) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inline
def prefetch_item(array: NDArray[Any], index: int) -> None:
    prefetch(address_of(array) + index * array.strides[0])


@inline
def prefetch_span(address: int, size: int) -> None:
    # Past a few lines the processor's own prefetcher follows.
    size = min(size, 512)
    for offset in range(0, size, 64):
        prefetch(address + offset)
    prefetch(address + size - 1)


@inline
def prefetch_row(rows: Floats, index: int) -> None:
    prefetch_span(address_of(rows) + index * rows.strides[0], rows.strides[0])


@inline
def mix64(value: int) -> np.uint64:
    """The finalizer of SplitMix64. Placement and initializers depend on its exact bits."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
