"""Where compiled kernels are kept.

This takes the place of Numba's cache, which notices changes to a kernel's own file only, reads no
folder that it cannot write, and fails where it can write none. It is all the private API that we use:
a dispatcher's `_cache`, and `_reduce` and `_rebuild` of a compiled result.
"""

import contextlib
import hashlib
import os
import pickle
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from embedps._core.kernel_key import kernel_key

_DIGEST_BYTES = hashlib.sha256().digest_size


def attach_cache(kernel: Any, signature: tuple[Any, ...]) -> None:
    kernel._cache = _KernelCache(kernel, signature)


class _KernelCache(NullCache):
    """One file per kernel and key, read from any of the folders and written to the first that allows it."""

    def __init__(self, kernel: Any, signature: tuple[Any, ...]) -> None:
        source = Path(kernel.py_func.__code__.co_filename).absolute()
        self._name = f"{source.stem}.{kernel.__name__}-{kernel_key(kernel, signature)[:32]}.kernel"
        self._folders = _folders(source)
        # A file here is code that we run. The source's owner decides what we run in any case.
        self._trusted = {0, os.geteuid()}
        with contextlib.suppress(OSError):
            self._trusted.add(source.stat().st_uid)

    def load_overload(self, _signature: Any, context: Any) -> Any:
        context.refresh()
        for folder in self._folders:
            with contextlib.suppress(OSError):
                stored = self._read(folder)
                digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
                if digest == self._digest(payload):
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, _signature: Any, compiled: Any) -> None:
        # Such code holds addresses of this process.
        if compiled.library.has_dynamic_globals:
            return
        payload = serialize.dumps(compiled._reduce())
        for folder in self._folders:
            with contextlib.suppress(OSError):
                self._write(folder, self._digest(payload) + payload)
                return

    def _digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._name.encode() + payload).digest()

    def _read(self, folder: Path) -> bytes:
        with (
            self._opened(folder, os.O_DIRECTORY) as inside,
            self._opened(self._name, os.O_RDONLY, inside) as descriptor,
            open(descriptor, "rb", closefd=False) as file,
        ):
            return file.read()

    def _write(self, folder: Path, content: bytes) -> None:
        folder.mkdir(0o755, parents=True, exist_ok=True)
        partial = f"{self._name}.{secrets.token_hex(8)}"
        with self._opened(folder, os.O_DIRECTORY) as inside:
            try:
                with (
                    self._opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, inside) as descriptor,
                    open(descriptor, "wb", closefd=False) as file,
                ):
                    file.write(content)
                os.replace(partial, self._name, src_dir_fd=inside, dst_dir_fd=inside)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(partial, dir_fd=inside)

    @contextlib.contextmanager
    def _opened(self, path: Path | str, flags: int, inside: int | None = None) -> Iterator[int]:
        """Checked once it is open, so that nobody can swap it in between."""
        descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o644, dir_fd=inside)
        try:
            status = os.fstat(descriptor)
            if status.st_uid not in self._trusted or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError(f"another user can write {path}")
            yield descriptor
        finally:
            os.close(descriptor)


def _folders(source: Path) -> list[Path]:
    chosen = numba.config.CACHE_DIR
    first = Path(chosen, "embedps").absolute() if chosen else source.parent / "__pycache__"
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "embedps")
    # /dev/shm is all that a read-only container is sure to have.
    scratch = [os.environ.get("TMPDIR") or "/tmp", "/dev/shm"]
    own = [Path(place, f"embedps-kernels-{os.geteuid()}") for place in scratch]
    # For a user without a home, "~" stays as it is.
    return [folder for folder in (first, home, *own) if folder.is_absolute()]
