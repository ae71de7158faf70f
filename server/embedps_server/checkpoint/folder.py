"""The `Location` of checkpoints in a folder."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from embedps_server.log.frames import FrameReader, Progress, open_file
from embedps_server.machine.disk import Disk

# No checkpoint's name begins with a dot.
PROBE = ".embedps-probe"


class Folder:
    def __init__(self, root: Path, disk: Disk) -> None:
        self._root, self.disk = root, disk

    def check_writable(self) -> None:
        self.disk.make_folder(self._root)
        fd = self.disk.create(self._root / PROBE)
        try:
            self.disk.write(fd, [PROBE.encode()], 0)
        finally:
            self.disk.close(fd)
            with suppress(OSError):
                self.disk.remove(self._root / PROBE)

    def show(self, path: str) -> str:
        return str(self._root / path)

    def exists(self, path: str) -> bool:
        return self.disk.is_file(self._root / path)

    def children(self, path: str) -> list[str]:
        return self.disk.children(self._root / path)

    def open(self, path: str, file_type: bytes, number: int) -> AbstractContextManager[FrameReader]:
        return open_file(self.disk, self._root / path, file_type, number)

    def draft(self, path: str) -> Path:
        self.disk.make_folder((self._root / path).parent)
        # Always the same name, so that a second try replaces what a killed one left.
        return self._root / f"{path}.tmp"

    def publish(self, draft: Path, path: str, progress: Progress) -> None:
        self.disk.publish(draft, self._root / path)

    def sync_folder(self, path: str) -> None:
        if self.disk.exists(self._root / path):
            self.disk.sync_path(self._root / path)

    def remove_file(self, path: str) -> None:
        self.disk.remove(self._root / path)

    def remove_tree(self, path: str) -> None:
        self.disk.remove_tree(self._root / path)
        self.disk.sync_path((self._root / path).parent)

    def remove_if_empty(self, path: str) -> None:
        self.disk.remove_if_empty(self._root / path)
