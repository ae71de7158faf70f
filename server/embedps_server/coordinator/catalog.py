"""The coordinator's one file. Writing it is what commits a change.

It takes turns with a spare of the same size: the spare is written over, and the two change names. No
write needs a new block or inode, so a table can be dropped on a full disk, however often.
"""

import contextlib
import math
from pathlib import Path

import numpy as np

from embedps.v1.storage_pb2 import Catalog
from embedps_server.log.frames import HEADER_BYTES, FrameWriter, open_file
from embedps_server.log.kinds import CATALOG_FILE, MESSAGE
from embedps_server.machine.disk import Disk
from embedps_server.machine.machine import Machine

_CATALOG, _SPARE, _PREVIOUS = "catalog", "catalog.spare", "catalog.previous"
# More than any run of drops and deletions adds, by the answers that are kept for them.
_MARGIN_BYTES = 32 << 10
_GROWTH_BYTES = 16 << 10


def read_catalog(disk: Disk, folder: Path) -> Catalog | None:
    """The catalog in `folder`, if there is one."""
    path = next(filter(disk.exists, (folder / _CATALOG, folder / _PREVIOUS)), None)
    if path is None:
        return None
    with open_file(disk, path, CATALOG_FILE, 0) as reader:
        return reader.message(Catalog)


def _least_bytes(catalog: Catalog) -> int:
    return 2 * HEADER_BYTES + catalog.ByteSize()


def _roomy_bytes(catalog: Catalog) -> int:
    return math.ceil((_least_bytes(catalog) + _MARGIN_BYTES) / _GROWTH_BYTES) * _GROWTH_BYTES


class CatalogFile:
    def __init__(self, folder: Path, machine: Machine) -> None:
        self._disk, self._halt = machine.disk, machine.halt
        self.path, self._spare, self._previous = folder / _CATALOG, folder / _SPARE, folder / _PREVIOUS
        self.name = str(self.path)

    def check_in_charge(self) -> None:
        """The folder's lock keeps every other writer out."""

    def load(self) -> Catalog | None:
        catalog = read_catalog(self._disk, self.path.parent)
        if catalog is not None:
            self._finish_renaming()
            # The last process may have died before it synced, and shards must not get ahead of the disk.
            self._disk.sync_path(self.path.parent)
        return catalog

    def _finish_renaming(self) -> None:
        if self._disk.exists(self._previous):
            self._disk.rename(self._previous, self._spare if self._disk.exists(self.path) else self.path)

    def reserve(self, catalog: Catalog) -> None:
        """Take the disk space for `catalog`, and for any drops and deletions after it."""
        disk, size = self._disk, _roomy_bytes(catalog)
        try:
            self._finish_renaming()
            for path in (self._spare, *filter(disk.exists, [self.path])):
                if disk.size(path) < size:
                    fd = disk.create(path, overwrite=True)
                    try:
                        disk.allocate(fd, 0, size)
                    finally:
                        disk.close(fd)
        except OSError as error:
            raise self._naming_the_file(error) from error

    def write(self, catalog: Catalog) -> None:
        """If it raises, the catalog is as it was. Where that is not sure, it halts."""
        disk = self._disk
        with contextlib.suppress(OSError, MemoryError):
            self.reserve(catalog)
        try:
            self._write_spare(catalog)
            # Until the next rename, a reader takes `_previous` for the catalog.
            if disk.exists(self.path):
                disk.rename(self.path, self._previous)
            self._put_spare_in_place()
        except OSError as error:
            raise self._naming_the_file(error) from error
        with contextlib.suppress(OSError, MemoryError):
            self.reserve(catalog)

    def _put_spare_in_place(self) -> None:
        try:
            self._disk.rename(self._spare, self.path)
            self._disk.sync_path(self.path.parent)
        except Exception as error:
            if not self._disk.exists(self._spare):
                self._halt(f"{self.path}: {error!r}")
            self._finish_renaming()
            raise

    def _write_spare(self, catalog: Catalog) -> None:
        disk = self._disk
        # The margin is the frame's data, so that the checksum covers every byte of the file.
        margin = max(min(disk.size(self._spare), _roomy_bytes(catalog)) - _least_bytes(catalog), 0)
        fd = disk.create(self._spare, overwrite=True)
        with contextlib.closing(FrameWriter(disk, self._spare, fd)) as writer:
            writer.begin(CATALOG_FILE, 0)
            writer.append(MESSAGE, catalog.SerializeToString(), np.zeros(margin, np.uint8))
            disk.truncate(writer.fd, writer.size)
            disk.sync(writer.fd)

    def _naming_the_file(self, error: OSError) -> OSError:
        return OSError(error.errno, error.strerror, str(self.path))
