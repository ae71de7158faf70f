"""What a shard asks of, and learns about, the process and machine that it runs on."""

import contextlib
import ctypes
import os
import resource
from pathlib import Path

import psutil

from embedps_server.machine.cgroups import memory_left, memory_limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# The rest is for calls in flight, Ray, and the page cache that the journal passes through.
_SHARE_FOR_TABLES = 0.7
# Under a small limit that is not enough. Ray, the launcher and a coordinator take the first of these,
# and each shard's own code and buffers the second, whatever the tables hold.
_NODE_BYTES, _SHARD_BYTES = 384 << 20, 384 << 20
# What grows with the tables: shared memory, the rows that a snapshot sets aside, an index being rebuilt.
_SHARE_OF_THE_REST = 0.8
_LEAST_BUDGET = 16 << 20
_THIS_PROCESS = Path("/proc/self")


def keep_freed_pages() -> None:
    """Have glibc reuse the buffers of calls: fresh pages cost more than the copies into them."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        # Otherwise every thread keeps a set of its own.
        mallopt(_M_ARENA_MAX, 1)


def allow_many_connections() -> None:
    """A client takes two descriptors or more, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def default_memory_budget(neighbours: int, process: Path = _THIS_PROCESS) -> int:
    limit = _least_limit(process)
    for_tables = limit * _SHARE_FOR_TABLES
    # A whole machine may have swap, and many idle shards: there the warning is enough.
    if limit < psutil.virtual_memory().total:
        for_tables = min(for_tables, (limit - _beside_tables(neighbours)) * _SHARE_OF_THE_REST)
    return max(int(for_tables / neighbours), _LEAST_BUDGET)


def memory_warning(budget: int, neighbours: int, process: Path = _THIS_PROCESS) -> str | None:
    """What to say if this many shards, each with this budget, would not fit the node."""
    limit, taken = _least_limit(process), _beside_tables(neighbours)
    if taken + neighbours * budget <= limit:
        return None
    return (
        f"this node may run out of memory and be killed: it has {limit >> 20:,} MiB, its processes take "
        f"about {taken >> 20:,} MiB, and its tables may take {neighbours} x {budget >> 20:,} MiB; "
        f"give it more{' or lower --memory-budget' if budget > _LEAST_BUDGET else ''}"
    )


def loading_warning(stored: int, process: Path = _THIS_PROCESS) -> str | None:
    """What to say before a shard loads this many bytes, which it does whatever its budget."""
    limit = _least_limit(process)
    if _NODE_BYTES + stored <= limit:
        return None
    return (
        f"this node may be killed while it starts: it has {limit >> 20:,} MiB of memory, and a shard's last "
        f"snapshot alone has {stored >> 20:,} MiB; give it more"
    )


def free_memory(process: Path = _THIS_PROCESS) -> int:
    return max(min([psutil.virtual_memory().available, *memory_left(process)]), 0)


def _least_limit(process: Path) -> int:
    return min([psutil.virtual_memory().total, *memory_limits(process)])


def _beside_tables(shards: int) -> int:
    return _NODE_BYTES + shards * _SHARD_BYTES


def inherit_oom_score() -> None:
    """Undo the oom_score_adj of 1000 by which Ray has the kernel kill its workers before anything else."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{os.getppid()}/oom_score_adj").read_text())
