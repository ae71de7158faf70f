"""The memory limits that containers, systemd and Slurm put on this process, in cgroups v1 and v2."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

# By the type of the file system. Past memory.high the kernel does not kill, but all but stops a process.
_LIMIT_FILES = {"cgroup": ("memory.limit_in_bytes",), "cgroup2": ("memory.max", "memory.high")}
_TAKEN = {"cgroup": "total_rss", "cgroup2": "anon"}


def memory_limits(process: Path) -> Iterator[int]:
    """Every limit, in bytes, from the cgroup of this folder of /proc up to the top."""
    for kind, folder in _cgroup_and_ancestors(process):
        yield from _limits(kind, folder)


def memory_left(process: Path) -> Iterator[int]:
    """Under each of those limits. Cached files do not count as taken."""
    for kind, folder in _cgroup_and_ancestors(process):
        taken = sum(_statistic(folder, _TAKEN[kind]))
        yield from (limit - taken for limit in _limits(kind, folder))


def _limits(kind: str, folder: Path) -> list[int]:
    limits = [int(line) for name in _LIMIT_FILES[kind] for line in _lines(folder / name) if line.isdecimal()]
    # Version 1 also tells of ancestors that a container cannot see.
    return limits + _statistic(folder, "hierarchical_memory_limit")


def _statistic(folder: Path, name: str) -> list[int]:
    values = (line.removeprefix(f"{name} ") for line in _lines(folder / "memory.stat"))
    return [int(value) for value in values if value.isdecimal()]


def _cgroup_and_ancestors(process: Path) -> Iterator[tuple[str, Path]]:
    own = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines(process / "mountinfo"):
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind not in own or (kind == "cgroup" and "memory" not in options):
            continue
        # A container has only its own branch mounted, which begins at `root`.
        root, mount_point = _unescaped(fields[3]), _unescaped(fields[4])
        inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
        for level in (inside, *inside.parents):
            yield kind, mount_point / level


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def _lines(file: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in file.read_bytes().splitlines()]
    except OSError:
        return []
