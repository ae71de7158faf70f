"""Every change that embedps makes to a local disk. Tests cut a run short at each of them."""

import fcntl
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from embedps._errors import InvalidArgument

# A killed process holds its lock until the kernel has torn it down.
_LOCK_PATIENCE = 3.0


class SyncFailed(OSError):
    """After this the page cache and the disk may disagree, and trying again would not say so."""


def create(path: Path, overwrite: bool = False) -> int:
    """With `overwrite`, what the file held stays until it is written over."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | (0 if overwrite else os.O_TRUNC), 0o600)


def write(fd: int, pieces: Sequence[Any], offset: int) -> None:
    """Write all of `pieces`, which are flat byte buffers."""
    written = os.pwritev(fd, pieces, offset)
    for piece in pieces:
        while written < len(piece):
            written += os.pwrite(fd, memoryview(piece)[written:], offset + written)
        written -= len(piece)
        offset += len(piece)


def truncate(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


def sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        raise SyncFailed(error.errno, f"fsync failed: {error.strerror}") from error


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync(fd)
    finally:
        os.close(fd)


def publish(written: Path, target: Path) -> None:
    """Make a finished file appear under its name, whole and for good."""
    sync_path(written)
    rename(written, target)
    sync_path(target.parent)


def make_folder(path: Path) -> None:
    """Create it and any missing parents, private to their owner and for good."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        sync_path(path.parent)


def lock_folder(folder: Path) -> int:
    """Keep other processes out until the returned descriptor is closed."""
    make_folder(folder)
    fd = os.open(folder, os.O_RDONLY)
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return fd
        except BlockingIOError:
            if time.monotonic() > deadline:
                os.close(fd)
                raise InvalidArgument(f"{folder} is in use by another embedps process") from None
            time.sleep(0.05)
