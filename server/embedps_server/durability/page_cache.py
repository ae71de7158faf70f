"""Hints that keep file I/O on pages that are already in use. None of them changes what is stored.

A page that the kernel has to find, clear and, in a virtual machine, fault in from its host costs several
times the copy into it.
"""

import contextlib
import io
import os
from pathlib import Path
from typing import Any

# How much of a file that is only passed through stays cached at a time.
WINDOW_BYTES = 16 << 20


def release(fd: int, size: int) -> None:
    """Start writing out the file's first `size` bytes, and free the pages that have been written."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, 0, size, os.POSIX_FADV_DONTNEED)


def prepare(path: Path, size: int) -> None:
    """Have `size` bytes of this scratch file cached, so that overwriting them is a mere copy."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.ftruncate(fd, size)
            done = 0
            while step := os.sendfile(nowhere.fileno(), fd, done, WINDOW_BYTES):
                done += step
        finally:
            os.close(fd)


class ReadOnce(io.BufferedReader):
    """A file that is read from start to end, and frees its pages as it goes."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self._unreleased = 0

    def readinto(self, buffer: Any, /) -> int:
        size = super().readinto(buffer)
        self._unreleased += size
        if self._unreleased >= WINDOW_BYTES:
            release(self.fileno(), self.tell())
            self._unreleased = 0
        return size
