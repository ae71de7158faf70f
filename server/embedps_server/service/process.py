"""What a shard asks of, and learns about, the process and machine that it runs on."""

import ctypes
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The rest is for calls in flight, Ray, and the page cache that the journal passes through.
_SHARE_FOR_TABLES = 0.7


def keep_freed_pages() -> None:
    """Have glibc reuse the buffers of calls: fresh pages cost more than the copies into them."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        # Otherwise every thread keeps a set of its own.
        mallopt(_M_ARENA_MAX, 1)


def default_memory_budget(neighbours: int) -> int:
    limits = [Path(path).read_text().strip() for path in _CGROUP_LIMITS if Path(path).exists()]
    memory = min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])
    return int(memory * _SHARE_FOR_TABLES / neighbours)
