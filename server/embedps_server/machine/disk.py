"""Every way in which a server reads or changes its disk."""

import contextlib
import functools
import io
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from embedps._core.errors import InvalidArgument
from embedps._core.files import Files

# How much of a file that is only passed through stays cached at a time. A page that the kernel has to
# find, clear and, in a virtual machine, fault in from its host costs several times the copy into it.
CACHE_WINDOW_BYTES = 16 << 20


class Disk(Files):
    @functools.cached_property
    def boot(self) -> int:
        """Changes whenever writes that were not synced may have been lost."""
        return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).int % 2**64

    def create(self, path: Path, overwrite: bool = False) -> int:
        """With `overwrite`, what the file held stays until it is written over."""
        # Readable, since glibc's stand-in for fallocate reads.
        return os.open(path, os.O_RDWR | os.O_CREAT | (0 if overwrite else os.O_TRUNC), 0o600)

    def write(self, fd: int, pieces: Sequence[Any], offset: int) -> None:
        """Write all of `pieces`, which are flat byte buffers."""
        written = os.pwritev(fd, pieces, offset)
        for piece in pieces:
            while written < len(piece):
                written += os.pwrite(fd, memoryview(piece)[written:], offset + written)
            written -= len(piece)
            offset += len(piece)

    def allocate(self, fd: int, start: int, stop: int) -> None:
        """Take the disk space for these bytes now, without writing them."""
        os.posix_fallocate(fd, start, stop - start)

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def uncache(self, fd: int, size: int) -> None:
        """Start writing out the file's first `size` bytes, and free the pages that have been written."""
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, 0, size, os.POSIX_FADV_DONTNEED)

    def close(self, fd: int) -> None:
        os.close(fd)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def remove_tree(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def remove_if_empty(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            folder.rmdir()

    def make_folder(self, path: Path) -> None:
        """Create it and any missing parents, private to their owner and for good."""
        if not path.is_dir():
            self.make_folder(path.parent)
            path.mkdir(0o700, exist_ok=True)
            self.sync_path(path.parent)

    def lock_folder(self, folder: Path) -> int:
        """Create it, and keep other processes out until the returned descriptor is closed."""
        self.make_folder(folder)
        fd = self.lock(folder)
        if fd is None:
            raise InvalidArgument(f"{folder} is in use by another embedps process")
        return fd

    def read(self, path: Path) -> BinaryIO:
        """A file that will be read from start to end."""
        return _ReadOnce(path, self)

    def exists(self, path: Path) -> bool:
        return os.access(path, os.F_OK)

    def is_file(self, path: Path) -> bool:
        return path.is_file()

    def size(self, path: Path) -> int:
        """0 for a file that is not there."""
        try:
            return path.stat().st_size
        except FileNotFoundError:
            return 0

    def free(self, folder: Path) -> int:
        """0 for a folder that is not there."""
        try:
            return shutil.disk_usage(folder).free
        except OSError:
            return 0

    def children(self, folder: Path) -> list[str]:
        return sorted(os.listdir(folder)) if folder.is_dir() else []


class _ReadOnce(io.BufferedReader):
    def __init__(self, path: Path, disk: Disk) -> None:
        super().__init__(io.FileIO(path))
        self._disk, self._cached = disk, 0

    def readinto(self, buffer: Any, /) -> int:
        size = super().readinto(buffer)
        self._cached += size
        if self._cached >= CACHE_WINDOW_BYTES:
            self._disk.uncache(self.fileno(), self.tell())
            self._cached = 0
        return size
