"""Stands between embedps and the disk, to see what a kill or a power loss would leave at any moment."""

import errno
import itertools
import os
from pathlib import Path

from embedps_server.machine.disk import Disk


def no_space():
    return OSError(errno.ENOSPC, "No space left on device")


class WatchedDisk(Disk):
    """Calls `hook(operation)`, once there is one, before each change and twice in the middle of each write.

    It never waits for the real disk.
    """

    lock_patience = 0
    hook = None

    def _before(self, operation):
        if self.hook is not None:
            self.hook(operation)

    def write(self, fd, pieces, offset):
        if self.hook is None:
            return super().write(fd, pieces, offset)
        raw = b"".join(pieces)
        for start, stop in itertools.pairwise([0, min(11, len(raw) - 2), len(raw) - 1, len(raw)]):
            self._before("write")
            super().write(fd, [raw[start:stop]], offset + start)

    def create(self, path, overwrite=False):
        self._before("create")
        return super().create(path, overwrite)

    def allocate(self, fd, start, stop):
        self._before("allocate")
        os.ftruncate(fd, stop)

    def truncate(self, fd, size):
        self._before("truncate")
        super().truncate(fd, size)

    def sync(self, fd):
        self._before("sync")

    def uncache(self, fd, size):
        pass

    def rename(self, source, target):
        self._before("rename")
        super().rename(source, target)

    def remove(self, path):
        self._before("remove")
        super().remove(path)


class SmallDisk(Disk):
    """The files below `root` may take `room` bytes together."""

    def __init__(self, root, room=float("inf")):
        self._root, self.room = root, room
        self.bytes_written = 0

    def used(self):
        sizes = (self.size(Path(folder, name)) for folder, _, names in os.walk(self._root) for name in names)
        return sum(sizes)

    def _check(self, fd, size):
        growth = size - os.fstat(fd).st_size
        if growth > 0 and self.used() + growth > self.room:
            raise no_space()

    def write(self, fd, pieces, offset):
        self._check(fd, offset + sum(map(len, pieces)))
        super().write(fd, pieces, offset)
        self.bytes_written += sum(map(len, pieces))

    def allocate(self, fd, start, stop):
        self._check(fd, stop)
        super().allocate(fd, start, stop)


def read_tree(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


class Platter(WatchedDisk):
    """What a power loss leaves: each file's bytes, and each folder's names, as of their last fsync."""

    def __init__(self, root):
        self._root, self._synced, self.boot = root, {}, 1
        # Kept open, so that no inode number is used twice.
        self._held = {}

    def _inode(self, path):
        inode = path.stat().st_ino
        if inode not in self._held:
            self._held[inode] = os.open(path, os.O_RDONLY)
        return inode

    def sync(self, fd):
        super().sync(fd)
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

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for fd in self._held.values():
            os.close(fd)
