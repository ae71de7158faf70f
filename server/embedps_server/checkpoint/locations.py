"""Where checkpoints are kept: a folder, or whatever pyarrow reaches by a URI."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from embedps_server.checkpoint.folder import Folder
from embedps_server.checkpoint.remote import Remote
from embedps_server.log.frames import FrameReader, Progress
from embedps_server.machine.disk import Disk


class Location(Protocol):
    """Paths are relative, with slashes. A file is written to a local `draft`, then published whole."""

    # Where drafts are written.
    disk: Disk

    def check_writable(self) -> None:
        """Write a small file, and remove it."""

    def show(self, path: str) -> str: ...
    def exists(self, path: str) -> bool: ...
    def children(self, path: str) -> list[str]: ...
    def open(self, path: str, file_type: bytes, number: int) -> AbstractContextManager[FrameReader]: ...
    def draft(self, path: str) -> Path: ...
    def publish(self, draft: Path, path: str, progress: Progress) -> None: ...
    def sync_folder(self, path: str) -> None: ...
    def remove_file(self, path: str) -> None: ...
    def remove_tree(self, path: str) -> None: ...
    def remove_if_empty(self, path: str) -> None: ...


def location_of(checkpoint_dir: str, scratch: Path, disk: Disk) -> Location:
    """`scratch` is a local folder, locked by the caller, for drafts of remote files."""
    if checkpoint_dir.startswith("file://"):
        return Folder(Path(unquote(urlsplit(checkpoint_dir).path)), disk)
    if "://" in checkpoint_dir:
        return Remote(checkpoint_dir, scratch, disk)
    return Folder(Path(checkpoint_dir), disk)
