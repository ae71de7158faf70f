"""The hardware, and what processes use of it. Linux only."""

import contextlib
import os
import platform
import re
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import psutil

_PACKAGES = ["embedps", "numpy", "numba", "grpcio", "ray", "torch", "fbgemm-gpu-cpu", "redis", "hiredis"]
_WINDOW = 0.04
_IDLE_CORES = 0.3
_LONGEST_WAIT = 5.0


def describe() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": versions,
    }


def wait_until_idle() -> float:
    """Waits for this process's descendants to finish background work; returns how long that went on."""
    pids = [child.pid for child in psutil.Process().children(recursive=True)]
    start = time.perf_counter()
    busy = 0.0
    while busy < _LONGEST_WAIT:
        before = cpu_seconds(pids)
        time.sleep(_WINDOW)
        if cpu_seconds(pids) - before < _IDLE_CORES * _WINDOW:
            break
        busy = time.perf_counter() - start
    return busy


def resident_bytes(pid: int) -> int:
    return _status_bytes(pid, "VmRSS")


def peak_bytes(pid: int) -> int:
    """The most that the process has had resident since `reset_peak`."""
    return _status_bytes(pid, "VmHWM")


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _status_bytes(pid: int, key: str) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{key}:")[1].split()[0])


def cpu_seconds(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        with contextlib.suppress(OSError):
            # The clock that clock_getcpuclockid(3) gives. /proc counts only whole ticks.
            total += time.clock_gettime(~pid << 3 | 2)
    return total
