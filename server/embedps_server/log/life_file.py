"""The file `life` in a replica's folder. It is text, so that a node reads it without loading any kernel."""

import zlib
from contextlib import suppress
from pathlib import Path

from embedps_server.machine.disk import Disk
from embedps_server.replication.life import StoredLife

LIFE = "life"


def _line(stored: StoredLife) -> bytes:
    numbers = b"%016x %016x %016x" % stored
    return b"%s %08x\n" % (numbers, zlib.crc32(numbers))


def read_life(disk: Disk, folder: Path) -> StoredLife | None:
    """None if it is missing or damaged."""
    with suppress(OSError, ValueError, TypeError), disk.read(folder / LIFE) as file:
        line = file.read(100)
        stored = StoredLife(*(int(number, 16) for number in line.split()[:3]))
        return stored if line == _line(stored) else None
    return None


def write_life(disk: Disk, folder: Path, stored: StoredLife) -> None:
    """In place, so that a full disk takes it. One that is cut short reads as none, which is safe."""
    disk.make_folder(folder)
    fd = disk.create(folder / LIFE, overwrite=True)
    try:
        disk.write(fd, [line := _line(stored)], 0)
        disk.truncate(fd, len(line))
        disk.sync(fd)
    finally:
        disk.close(fd)
    disk.sync_path(folder)
