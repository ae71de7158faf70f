"""Where checkpoints are kept: a folder, or whatever pyarrow reaches by a URI."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from embedps._errors import DataLoss, InvalidArgument
from embedps_server.durability import disk
from embedps_server.durability.frames import FrameReader, open_file
from embedps_server.durability.table_file import Progress

_UPLOAD_BYTES = 8 << 20


class Location(Protocol):
    """Paths are relative, with slashes. A file is written to a local `draft`, then published whole."""

    def show(self, path: str) -> str: ...
    def exists(self, path: str) -> bool: ...
    def children(self, path: str) -> list[str]: ...
    def open(
        self, path: str, file_type: bytes, number: int
    ) -> contextlib.AbstractContextManager[FrameReader]: ...
    def draft(self, path: str) -> Path: ...
    def publish(self, draft: Path, path: str, progress: Progress) -> None: ...
    def remove_file(self, path: str) -> None: ...
    def remove_tree(self, path: str) -> None: ...
    def remove_if_empty(self, path: str) -> None: ...


def location_of(checkpoint_dir: str, scratch: Path) -> Location:
    """`scratch` is a local folder, locked by the caller, for drafts of remote files."""
    if checkpoint_dir.startswith("file://"):
        return _Folder(Path(unquote(urlsplit(checkpoint_dir).path)))
    return _Remote(checkpoint_dir, scratch) if "://" in checkpoint_dir else _Folder(Path(checkpoint_dir))


class _Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def show(self, path: str) -> str:
        return str(self._root / path)

    def exists(self, path: str) -> bool:
        return (self._root / path).is_file()

    def children(self, path: str) -> list[str]:
        return os.listdir(self._root / path) if (self._root / path).is_dir() else []

    def open(
        self, path: str, file_type: bytes, number: int
    ) -> contextlib.AbstractContextManager[FrameReader]:
        return open_file(self._root / path, file_type, number)

    def draft(self, path: str) -> Path:
        disk.make_folder((self._root / path).parent)
        # Always the same name, so that a second try replaces what a killed one left.
        return self._root / f"{path}.tmp"

    def publish(self, draft: Path, path: str, progress: Progress) -> None:
        disk.publish(draft, self._root / path)

    def remove_file(self, path: str) -> None:
        disk.remove(self._root / path)
        disk.sync_path((self._root / path).parent)

    def remove_tree(self, path: str) -> None:
        shutil.rmtree(self._root / path, ignore_errors=True)
        disk.sync_path((self._root / path).parent)

    def remove_if_empty(self, path: str) -> None:
        with contextlib.suppress(OSError):
            (self._root / path).rmdir()


class _Remote:
    def __init__(self, uri: str, scratch: Path) -> None:
        self._uri, self._scratch = uri, scratch
        for leftover in scratch.glob("upload-*.tmp"):
            disk.remove(leftover)
        # Without the credentials and options that a URI can hold.
        parts = urlsplit(uri)
        self._shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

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

    def show(self, path: str) -> str:
        return f"{self._shown}/{path}"

    def exists(self, path: str) -> bool:
        return bool(self._files.get_file_info(path).is_file)

    def children(self, path: str) -> list[str]:
        selector = self._arrow.FileSelector(path, allow_not_found=True)
        return [info.base_name for info in self._files.get_file_info(selector)]

    @contextlib.contextmanager
    def open(self, path: str, file_type: bytes, number: int) -> Iterator[FrameReader]:
        if not self.exists(path):
            raise DataLoss(f"{self.show(path)} is missing")
        with self._files.open_input_stream(path, compression=None, buffer_size=_UPLOAD_BYTES) as stream:
            yield FrameReader(stream, self.show(path), file_type, number)

    def draft(self, path: str) -> Path:
        return self._scratch / f"upload-{uuid.uuid4().hex}.tmp"

    def publish(self, draft: Path, path: str, progress: Progress) -> None:
        with draft.open("rb") as source, self._files.open_output_stream(path, compression=None) as target:
            while piece := source.read(_UPLOAD_BYTES):
                target.write(piece)
                # Uploads run in the background, and would otherwise pile up in memory.
                target.flush()
                progress(len(piece))
        disk.remove(draft)

    def remove_file(self, path: str) -> None:
        self._files.delete_file(path)

    def remove_tree(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.delete_dir(path)

    def remove_if_empty(self, path: str) -> None:
        # pyarrow leaves a marker object for a folder whose last file it deletes.
        if not self.children(path):
            self.remove_tree(path)
