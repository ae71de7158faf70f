"""Stands between embedps and the disk, to see what a kill or a power loss would leave at any moment."""

import itertools
import os
from pathlib import Path
from types import SimpleNamespace

from embedps_server.durability import disk, journal


class _Deferred:
    """A thread that runs when it is joined, so that the order of writes is the same in every run."""

    def __init__(self, target, args=()):
        self._work = [lambda: target(*args)]

    def start(self):
        pass

    def is_alive(self):
        return bool(self._work)

    def join(self):
        while self._work:
            self._work.pop()()


def skip_waiting_for_disk(patch):
    patch.setattr(journal, "threading", SimpleNamespace(Thread=_Deferred))
    patch.setattr(disk, "sync", lambda fd: None)


def before_every_change(patch, hook):
    """Call `hook(operation)` before each change to the disk, and twice in the middle of each write."""
    whole_write = disk.write

    def write(fd, pieces, offset):
        raw = b"".join(pieces)
        for start, stop in itertools.pairwise([0, min(11, len(raw) - 2), len(raw) - 1, len(raw)]):
            hook("write")
            whole_write(fd, [raw[start:stop]], offset + start)

    def watched(name, function):
        def call(*arguments):
            hook(name)
            return function(*arguments)

        return call

    patch.setattr(disk, "write", write)
    for name in ("create", "truncate", "sync", "rename", "remove"):
        patch.setattr(disk, name, watched(name, getattr(disk, name)))


def read_tree(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


class Platter:
    """What a power loss leaves: each file's bytes, and each folder's names, as of their last fsync."""

    def __init__(self, patch, root):
        self._root, self._synced = root, {}
        # Kept open, so that no inode number is used twice.
        self._held = {}
        patch.setattr(disk, "sync", self._sync)

    def _inode(self, path):
        inode = path.stat().st_ino
        if inode not in self._held:
            self._held[inode] = os.open(path, os.O_RDONLY)
        return inode

    def _sync(self, fd):
        path = Path(f"/proc/self/fd/{fd}")
        self._synced[self._inode(path)] = (
            {child.name: (self._inode(child), child.is_dir()) for child in path.iterdir()}
            if path.is_dir()
            else path.read_bytes()
        )

    def files(self):
        def walk(folder, prefix):
            for name, (inode, is_folder) in self._synced.get(folder, {}).items():
                if is_folder:
                    yield from walk(inode, f"{prefix}{name}/")
                else:
                    yield prefix + name, self._synced.get(inode, b"")

        return dict(walk(self._inode(self._root), ""))

    def close(self):
        for fd in self._held.values():
            os.close(fd)
