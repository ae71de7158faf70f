"""Arrays that take memory only where they are written."""

import contextlib
import math
import mmap
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")

# Places in a recency queue of three times this length still fit 32 bits.
MAX_SLOTS = 1 << 29
_HUGE_PAGE = 2 << 20
_MOVE_BYTES = 16 << 20
_MACHINE_BYTES = psutil.virtual_memory().total


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros in pages of their own: untouched ones cost nothing, and all go back when it is dropped."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= mmap.PAGESIZE:
        return np.zeros(shape, dtype)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot reserve {size:,} bytes of address space") from error
    # Huge pages spare random reads their TLB misses. The start goes without, so small tables stay small.
    if size > 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def addressable(count: int, item_bytes: int) -> int:
    """At most `count`: the kernel refuses to reserve more than the machine could ever hold."""
    return min(count, _MACHINE_BYTES // item_bytes)


def with_fewer_slots(build: Callable[[int], T], least: int) -> T:
    """`build(most_slots)`, with as many as the address space has room for.

    For what must not be refused. A table with fewer slots than its capacity refuses to grow beyond them.
    """
    most_slots = MAX_SLOTS
    while most_slots > max(least, 1):
        with contextlib.suppress(MemoryError):
            return build(most_slots)
        most_slots //= 2
    return build(max(least, 1))


def release(array: NDArray[Any], start: int = 0, stop: int | None = None) -> None:
    """Give back the pages that lie wholly within these items of `lazy_zeros`, or from `start` on."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if owner is not None:
        pages, page = owner.obj, mmap.PAGESIZE
        first = -(-start * array.strides[0] // page) * page
        last = len(pages) if stop is None else stop * array.strides[0] // page * page
        if first < last:
            pages.madvise(mmap.MADV_DONTNEED, first, last - first)


def move(source: NDArray[Any], target: NDArray[Any], count: int, columns: Any = ...) -> None:
    """Copy the first `count` items, giving up `source` on the way so that they are never held twice."""
    step = max(_MOVE_BYTES // max(source.strides[0], 1), 1)
    for start in range(0, count, step):
        stop = min(start + step, count)
        target[start:stop, columns] = source[start:stop, columns]
        release(source, 0, stop)
