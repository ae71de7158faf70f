"""Disks in memory, which lose what was not synced when their power is cut."""

import errno
import io

from greenlet import GreenletExit

from embedps_server.machine.disk import Disk

SHARED = "/shared"
_MOST_REAL_BYTES = 1 << 20


class _File:
    __slots__ = ("data", "synced")

    def __init__(self):
        self.data, self.synced = bytearray(), b""


class Drive:
    """It outlasts processes. Folders are only the beginnings of names."""

    def __init__(self):
        self.files, self._synced_names, self.boot = {}, {}, 1

    def sync_names(self):
        self._synced_names = dict(self.files)

    def cut_power(self, random):
        self.boot += 1
        if random.random() < 0.5:
            self.files = dict(self._synced_names)
        for file in self.files.values():
            kept = random.choice([0, random.randint(0, len(file.data)), len(file.data)])
            file.data = file.data[:kept] + file.synced[kept:] if kept < len(file.data) else file.data
            file.synced = bytes(file.data)
        self.sync_names()

    def erase(self):
        self.files, self._synced_names = {}, {}


def _missing(path):
    return FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))


class MemoryDisk(Disk):
    """One process's view of its own drive, and of the one that all share for checkpoints."""

    def __init__(self, process, drive, shared, before_change):
        self._process, self._drive, self._shared, self._before_change = process, drive, shared, before_change
        self.boot = drive.boot

    def _files(self, path, changes=False):
        if changes and self._process.is_alive:
            self._before_change()
        if not self._process.is_alive:
            raise GreenletExit
        return (self._shared if str(path).startswith(SHARED) else self._drive).files

    def create(self, path, overwrite=False):
        file = self._files(path, changes=True).setdefault(str(path), _File())
        if not overwrite:
            file.data = bytearray()
        return file

    def write(self, fd, pieces, offset):
        self._files("", changes=True)
        raw = b"".join(pieces)
        self.allocate(fd, 0, offset)
        fd.data[offset : offset + len(raw)] = raw

    def allocate(self, fd, start, stop):
        self._files("")
        # Room that is only held need not be real.
        if stop < _MOST_REAL_BYTES:
            fd.data += bytes(max(stop - len(fd.data), 0))

    def truncate(self, fd, size):
        self._files("", changes=True)
        self.allocate(fd, 0, size)
        del fd.data[size:]

    def sync(self, fd):
        self._files("", changes=True)
        fd.synced = bytes(fd.data)

    def sync_path(self, path):
        if file := self._files(path).get(str(path)):
            self.sync(file)
        elif path.name.startswith(("journal-", "snapshot-", "incoming")):
            raise _missing(path)
        else:
            self._drive.sync_names()

    def rename(self, source, target):
        files = self._files(source, changes=True)
        if str(source) not in files:
            raise _missing(source)
        files[str(target)] = files.pop(str(source))

    def remove(self, path):
        self._files(path, changes=True).pop(str(path), None)

    def remove_tree(self, folder):
        files = self._files(folder)
        for name in [name for name in files if name.startswith(f"{folder}/")]:
            del files[name]

    def read(self, path):
        if (file := self._files(path).get(str(path))) is None:
            raise _missing(path)
        return io.BytesIO(file.data)

    def is_file(self, path):
        return str(path) in self._files(path)

    def exists(self, path):
        return self.is_file(path) or bool(self.children(path))

    def size(self, path):
        file = self._files(path).get(str(path))
        return len(file.data) if file else 0

    def free(self, folder):
        return 1 << 40

    def children(self, folder):
        prefix = f"{folder}/"
        return sorted(
            {name[len(prefix) :].partition("/")[0] for name in self._files(folder) if name.startswith(prefix)}
        )

    def _nothing(self, *_):
        pass

    uncache = close = make_folder = lock_folder = remove_if_empty = _nothing
