"""Named checkpoints. One exists once its manifest does; the shards' files are in a folder per writing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from embedps._core.checks import checked_name
from embedps._core.errors import DataLoss, InvalidArgument, NotFound, StorageUnavailable
from embedps.v1.control_pb2 import CheckpointFiles
from embedps.v1.storage_pb2 import Manifest
from embedps_server.checkpoint.locations import Location
from embedps_server.log.frames import new_file
from embedps_server.log.kinds import MANIFEST_FILE, MESSAGE

_PARTS_FOLDER = re.compile("parts-[0-9a-f]{16}")


def parts_folder(files: CheckpointFiles) -> str:
    return f"{checked_name(files.name, 'checkpoint')}/parts-{files.version:016x}"


def _manifest_path(name: str) -> str:
    return f"{checked_name(name, 'checkpoint')}/embedps-manifest"


class Manifests:
    """Where the location fails, every method raises `StorageUnavailable`."""

    def __init__(self, location: Location) -> None:
        self._location = location

    @contextmanager
    def _storage(self, verb: str, path: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            shown = self._location.show(path).rstrip("/")
            raise StorageUnavailable(f"cannot {verb} {shown}: {error.strerror or error}") from error

    def check_writable(self) -> None:
        with self._storage("write checkpoints to"):
            self._location.check_writable()

    def exists(self, name: str) -> bool:
        with self._storage("read", _manifest_path(name)):
            return self._location.exists(_manifest_path(name))

    def not_found(self, name: str) -> NotFound:
        return NotFound(f"no checkpoint {name!r}: there is no {self._location.show(_manifest_path(name))}")

    def read(self, name: str) -> Manifest:
        with self._storage("read", _manifest_path(name)):
            return self._read(name)

    def _read(self, name: str) -> Manifest:
        path = _manifest_path(name)
        if not self._location.exists(path):
            raise self.not_found(name)
        with self._location.open(path, MANIFEST_FILE, 0) as reader:
            manifest: Manifest = reader.message(Manifest)
        # A checkpoint's folder may be copied or renamed.
        manifest.info.name = name
        return manifest

    def all(self) -> list[Manifest]:
        found = []
        with self._storage("list the checkpoints in"):
            for name in self._location.children(""):
                try:
                    found.append(self._read(name))
                except (NotFound, PermissionError):
                    continue  # Not a checkpoint of ours: a volume's lost+found, say.
                except DataLoss as error:
                    raise DataLoss(f"{error}; delete checkpoint {name!r} to list the others") from error
                except ValueError:
                    if self._location.exists(f"{name}/embedps-manifest"):
                        raise
        return sorted(found, key=lambda manifest: manifest.info.created)

    def write(self, manifest: Manifest) -> None:
        """Make the checkpoint exist. It may do so even if this raises."""
        path, disk = _manifest_path(manifest.info.name), self._location.disk
        with self._storage("write", path):
            draft = self._location.draft(path)
            try:
                with new_file(disk, draft, MANIFEST_FILE, 0) as writer:
                    writer.append(MESSAGE, manifest.SerializeToString())
                self._location.publish(draft, path, lambda _size: None)
            except Exception:
                with suppress(OSError):
                    disk.remove(draft)
                raise

    def remove(self, name: str) -> None:
        """End the checkpoint, perhaps even if this raises. `tidy` makes that last, and removes its files."""
        with self._storage("remove", _manifest_path(name)):
            self._location.remove_file(_manifest_path(name))

    def sync(self, name: str) -> None:
        """Make it last that the checkpoint is there, or is not."""
        with self._storage("sync", checked_name(name, "checkpoint")):
            self._location.sync_folder(name)

    def tidy(self, name: str) -> None:
        """Remove the files of writings under this name that failed, or were replaced or deleted."""
        # Or a power loss could bring back a manifest whose files are gone.
        self.sync(name)
        try:
            current = parts_folder(CheckpointFiles(name=name, version=self.read(name).version))
        except NotFound:
            current = ""
        except (DataLoss, InvalidArgument):
            return  # A manifest that cannot be read may mean any of them.
        with self._storage("remove old files from", name):
            # Only what we wrote: users keep their own files, such as the dense model, beside ours.
            for child in self._location.children(name):
                if _PARTS_FOLDER.fullmatch(child) and f"{name}/{child}" != current:
                    self._location.remove_tree(f"{name}/{child}")
            self._location.remove_if_empty(name)
