"""Named checkpoints. One exists once its manifest does; the shards' files are in a folder per writing."""

import re

from embedps._checks import checked_name
from embedps._errors import DataLoss, InvalidArgument, NotFound
from embedps.v1.control_pb2 import CheckpointFiles
from embedps.v1.storage_pb2 import Manifest
from embedps_server.durability.frames import MESSAGE, new_file
from embedps_server.durability.locations import Location

_TYPE = b"MNFT"
_PARTS_FOLDER = re.compile("parts-[0-9a-f]{16}")


def parts_folder(files: CheckpointFiles) -> str:
    return f"{checked_name(files.name, 'checkpoint')}/parts-{files.version:016x}"


def _manifest_path(name: str) -> str:
    return f"{checked_name(name, 'checkpoint')}/embedps-manifest"


class Manifests:
    def __init__(self, location: Location) -> None:
        self._location = location

    def exists(self, name: str) -> bool:
        return self._location.exists(_manifest_path(name))

    def require(self, name: str) -> None:
        if not self.exists(name):
            raise NotFound(f"no checkpoint {name!r}: there is no {self._location.show(_manifest_path(name))}")

    def read(self, name: str) -> Manifest:
        self.require(name)
        with self._location.open(_manifest_path(name), _TYPE, 0) as reader:
            manifest: Manifest = reader.message(Manifest)
        # A checkpoint's folder may be copied or renamed.
        manifest.info.name = name
        return manifest

    def all(self) -> list[Manifest]:
        found = []
        for name in self._location.children(""):
            try:
                found.append(self.read(name))
            except (NotFound, PermissionError):
                continue  # Not a checkpoint of ours: a volume's lost+found, say.
            except DataLoss as error:
                raise DataLoss(f"{error}; delete checkpoint {name!r} to list the others") from error
            except ValueError:
                if self._location.exists(f"{name}/embedps-manifest"):
                    raise
        return sorted(found, key=lambda manifest: manifest.info.created)

    def write(self, manifest: Manifest) -> None:
        """Make the checkpoint exist."""
        path = _manifest_path(manifest.info.name)
        draft = self._location.draft(path)
        with new_file(draft, _TYPE, 0) as writer:
            writer.append(MESSAGE, manifest.SerializeToString())
        self._location.publish(draft, path, lambda _size: None)

    def delete(self, name: str) -> None:
        if self.exists(name):
            self._location.remove_file(_manifest_path(name))
        self.tidy(name)

    def tidy(self, name: str) -> None:
        """Remove the files of writings under this name that failed, or were replaced or deleted."""
        try:
            current = parts_folder(CheckpointFiles(name=name, version=self.read(name).version))
        except NotFound:
            current = ""
        except (DataLoss, InvalidArgument):
            return  # A manifest that cannot be read may mean any of them.
        # Only what we wrote: users keep their own files, such as the dense model, beside ours.
        for child in self._location.children(name):
            if _PARTS_FOLDER.fullmatch(child) and f"{name}/{child}" != current:
                self._location.remove_tree(f"{name}/{child}")
        self._location.remove_if_empty(name)
