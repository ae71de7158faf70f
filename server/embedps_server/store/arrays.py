"""Arrays that take memory only where they are written."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20
_MACHINE_BYTES = psutil.virtual_memory().total


def reserve(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros in pages of their own: untouched ones cost nothing, and all go back when it is dropped."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= mmap.PAGESIZE:
        return np.zeros(shape, dtype)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot reserve {size:,} bytes") from error
    # Huge pages spare random reads their TLB misses. The start goes without, so small tables stay small.
    if size > 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def reservable(count: int, item_bytes: int) -> int:
    """At most `count`: the kernel refuses to reserve more than the machine could ever hold."""
    return min(count, _MACHINE_BYTES // item_bytes)


def enlarged(array: NDArray[Any], used: int, length: int) -> NDArray[Any]:
    """An array of at least `length` items that starts with the first `used` of this one."""
    if length <= len(array):
        return array
    larger = reserve((length, *array.shape[1:]), array.dtype)
    larger[:used] = array[:used]
    return larger
