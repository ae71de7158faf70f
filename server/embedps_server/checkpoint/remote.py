"""The `Location` of checkpoints behind a URI.

A file is kept as the objects `path`, `path.1`, `path.2` and so on. All but the last have exactly
`OBJECT_BYTES`, and the last has fewer, perhaps none. So a full object says that another must follow.
"""

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from embedps._core.errors import DataLoss, InvalidArgument
from embedps_server.checkpoint.folder import PROBE
from embedps_server.log.frames import FrameReader, Progress
from embedps_server.machine.disk import Disk

# pyarrow uploads an object in pieces of 10 MiB, of which S3 takes 10,000.
OBJECT_BYTES = 64 << 30
_TRANSFER_BYTES = 8 << 20
# A secret may hold a slash that its owner forgot to escape.
_CREDENTIALS = re.compile(r"(?<=://)[^/]*(:[^@]*)?@")


def _object_paths(path: str) -> Iterator[str]:
    return itertools.chain([path], (f"{path}.{number}" for number in itertools.count(1)))


class _JoinedObjects(io.RawIOBase):
    def __init__(self, open_next: Callable[[], Any], object_bytes: int) -> None:
        self._open_next, self._object_bytes = open_next, object_bytes
        self._stream: Any = None
        # In the present object.
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        if self._stream is None:
            self._stream, self._position = self._open_next(), 0
        size: int = self._stream.readinto(buffer)
        self._position += size
        if not size and self._position == self._object_bytes:
            self._stream.close()
            self._stream = None
            return self.readinto(buffer)
        return size

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()


class Remote:
    def __init__(self, uri: str, scratch: Path, disk: Disk, object_bytes: int = OBJECT_BYTES) -> None:
        self._uri, self._scratch, self.disk, self._object_bytes = uri, scratch, disk, object_bytes
        self._draft_numbers = itertools.count()
        for name in disk.children(scratch):
            if fnmatch(name, "upload-*.tmp"):
                disk.remove(scratch / name)
        # Without the credentials and options that a URI can hold.
        self._shown = _CREDENTIALS.sub("", uri, count=1).partition("?")[0].rstrip("/")

    @cached_property
    def _arrow(self) -> Any:
        import pyarrow.fs

        return pyarrow.fs

    @cached_property
    def _files(self) -> Any:
        try:
            files, root = self._arrow.FileSystem.from_uri(self._uri)
        except (ValueError, NotImplementedError):
            # pyarrow's message repeats the URI, secrets and all.
            raise InvalidArgument(f"checkpoint_dir: pyarrow does not understand {self._shown}") from None
        return self._arrow.SubTreeFileSystem(root, files)

    def check_writable(self) -> None:
        with self._files.open_output_stream(PROBE, compression=None) as target:
            target.write(PROBE.encode())
        # Checkpoints can be written without the right to delete.
        with contextlib.suppress(OSError):
            self._files.delete_file(PROBE)

    def show(self, path: str) -> str:
        return f"{self._shown}/{path}"

    def exists(self, path: str) -> bool:
        return bool(self._files.get_file_info(path).is_file)

    def children(self, path: str) -> list[str]:
        selector = self._arrow.FileSelector(path, allow_not_found=True)
        return [info.base_name for info in self._files.get_file_info(selector)]

    @contextlib.contextmanager
    def open(self, path: str, file_type: bytes, number: int) -> Iterator[FrameReader]:
        paths = _object_paths(path)
        objects = _JoinedObjects(lambda: self._open_object(next(paths)), self._object_bytes)
        with io.BufferedReader(objects, _TRANSFER_BYTES) as stream:
            yield FrameReader(stream, self.show(path), file_type, number)

    def _open_object(self, path: str) -> Any:
        try:
            return self._files.open_input_stream(path, compression=None)
        except FileNotFoundError:
            raise DataLoss(f"{self.show(path)} is missing") from None

    def draft(self, path: str) -> Path:
        return self._scratch / f"upload-{next(self._draft_numbers)}.tmp"

    def publish(self, draft: Path, path: str, progress: Progress) -> None:
        with self.disk.read(draft) as source:
            for object_path in _object_paths(path):
                if self._upload(source, object_path, progress) < self._object_bytes:
                    break
        self.disk.remove(draft)

    def _upload(self, source: BinaryIO, path: str, progress: Progress) -> int:
        """Write the next object, and return its size."""
        # Read first: pyarrow completes an object that is left halfway, and a manifest would be replaced.
        size, piece = 0, source.read(min(_TRANSFER_BYTES, self._object_bytes))
        with self._files.open_output_stream(path, compression=None) as target:
            while piece:
                target.write(piece)
                # Uploads run in the background, and would otherwise pile up in memory.
                target.flush()
                progress(len(piece))
                size += len(piece)
                piece = source.read(min(_TRANSFER_BYTES, self._object_bytes - size))
        return size

    def sync_folder(self, path: str) -> None:
        """Objects are stored for good once they can be seen."""

    def remove_file(self, path: str) -> None:
        self._files.delete_file(path)

    def remove_tree(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.delete_dir(path)

    def remove_if_empty(self, path: str) -> None:
        # pyarrow leaves a marker object for a folder whose last file it deletes.
        if not self.children(path):
            self.remove_tree(path)
