"""Files in memory that nobody can resize.

Through the C library, since Pythons built against an old one, as conda's are, lack `os.memfd_create`.
"""

import ctypes
import errno
import fcntl
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4


def create_sealed(name: str, size: int) -> int:
    """The descriptor of a new memfd of this size, for this user alone."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError(errno.ENOSYS, "this C library has no memfd_create")
    fd: int = create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.fchmod(fd, 0o600)
        # Taking the pages now turns a lack of memory into an error, not a SIGBUS.
        os.posix_fallocate(fd, 0, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError:
        os.close(fd)
        raise
    return fd
