"""Making a file appear whole, and keeping other processes out of one."""

import contextlib
import errno
import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path


class SyncFailed(OSError):
    """After this the page cache and the disk may disagree, and trying again would not say so."""


class Files:
    """A class, so that the servers' `Disk` can extend it and tests can stand in for each step."""

    # A killed process holds its lock until the kernel has torn it down.
    lock_patience = 3.0

    def sync(self, fd: int) -> None:
        try:
            os.fsync(fd)
        except OSError as error:
            raise SyncFailed(error.errno, f"fsync failed: {error.strerror}") from error

    def sync_path(self, path: Path) -> None:
        fd = os.open(path, os.O_RDONLY)
        try:
            self.sync(fd)
        finally:
            os.close(fd)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def publish(self, draft: Path, target: Path) -> None:
        """Make a finished file appear under its name, whole and for good."""
        self.sync_path(draft)
        self.rename(draft, target)
        self.sync_path(target.parent)

    def lock(self, path: Path) -> int | None:
        """Lock a file or folder until the returned descriptor is closed. None if another process has it."""
        fd = os.open(path, os.O_RDONLY)
        deadline = time.monotonic() + self.lock_patience
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return fd
            except BlockingIOError:
                if time.monotonic() > deadline:
                    os.close(fd)
                    return None
                time.sleep(0.05)


@contextlib.contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yields a hidden, empty file, which becomes `target` if the block ends well. Errors name `target`."""
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.touch(exist_ok=False)
        yield draft
        try:
            Files().publish(draft, target)
        except OSError as error:
            # Users' folders may be unreadable, or on a network file system that cannot sync one.
            if draft.exists() or error.errno not in (errno.EACCES, errno.EINVAL):
                raise
    except OSError as error:
        # A write that fails names no file.
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(target)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
