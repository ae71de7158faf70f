"""One journal file, which may be written over an older one. See docs/formats.md.

Its length says nothing, so two things tell its records from what lies behind them. Each frame's seal is
seeded with the one before. And a mark at the start says how far the records must reach.
"""

import contextlib
import struct
import threading
from mmap import PAGESIZE
from pathlib import Path
from typing import Any, NamedTuple

from embedps._core.errors import DataLoss
from embedps_server.log.frames import (
    HEADER_BYTES,
    Frame,
    FrameReader,
    FrameWriter,
    Torn,
    frame_header,
    open_stream,
    seal_of,
    sealed,
)
from embedps_server.log.kinds import JOURNAL_FILE
from embedps_server.machine.disk import Disk

_MARK = struct.Struct("<QQQQ")
# Sealed. It is stored twice, so that a write that is cut short leaves one whole.
_MARK_BYTES = _MARK.size + 8
FIRST_RECORD = HEADER_BYTES + 2 * _MARK_BYTES
_ZEROS = memoryview(bytes(PAGESIZE))


class Mark(NamedTuple):
    # Records reached this far in the page cache of that boot, and this far on the disk itself.
    written: int
    boot: int
    synced: int
    first_seed: int


def _write_mark(disk: Disk, fd: int, number: int, mark: tuple[int, int, int, int]) -> None:
    disk.write(fd, [2 * sealed(_MARK.pack(*mark), number)], HEADER_BYTES)


class JournalEnd(NamedTuple):
    """Where a file's records end, and what is needed to go on from there."""

    number: int
    version: int
    offset: int = FIRST_RECORD
    seed: int = 0
    first_seed: int = 0
    synced: int = 0
    # Whether whole records follow, which are to go.
    is_cut: bool = False


class JournalWriter(FrameWriter):
    """One thread appends, and another may `sync` meanwhile."""

    def __init__(self, disk: Disk, path: Path, fd: int, end: JournalEnd, length: int = 0) -> None:
        """`length` is that of the older file which is being written over."""
        super().__init__(disk, path, fd, end.offset)
        self._end, self._seed, self._synced, self._length = end, end.seed, end.synced, length
        self._marking = threading.Lock()

    def write(self, frame: Frame) -> None:
        header = frame_header(frame, self._seed)
        pieces: list[Any] = [header, frame.message, frame.data]
        stop = self.size + frame.size
        if stop < self._length and (stop - 1) // PAGESIZE > (self.size - 1) // PAGESIZE:
            # Or the kernel would first read the rest of that page, if it has not kept it.
            pieces.append(_ZEROS[: -stop % PAGESIZE])
        seal = seal_of(header)
        self._disk.write(self.fd, pieces, self.size)
        self.size, self._seed = stop, seal
        # Records count beyond the mark too, so one that lags behind loses none.
        with contextlib.suppress(Exception):
            self.write_mark()

    def sync(self) -> None:
        size = self.size
        super().sync()
        self._synced = size
        with contextlib.suppress(Exception):
            self.write_mark()

    def write_mark(self) -> None:
        with self._marking:
            mark = self.size, self._disk.boot, self._synced, self._end.first_seed
            _write_mark(self._disk, self.fd, self._end.number, mark)


class JournalReader(FrameReader):
    def __init__(self, stream: Any, name: str, number: int, disk: Disk) -> None:
        super().__init__(stream, name, JOURNAL_FILE, number)
        self._number = number
        if self.version == 1:
            self.mark = Mark(0, 0, 0, 0)
        else:
            self.mark = self._read_mark()
            self.offset, self.chained_seed = FIRST_RECORD, self.mark.first_seed
        # Once the machine has restarted, what was never synced may be gone without anything being damaged.
        self.promised = self.mark.written if self.mark.boot == disk.boot else self.mark.synced

    def _read_mark(self) -> Mark:
        for copy in [self._stream.read(_MARK_BYTES) for _ in range(2)]:
            if len(copy) == _MARK_BYTES and copy == sealed(copy[: _MARK.size], self._number):
                return Mark(*_MARK.unpack_from(copy))
        raise self.damaged("its mark's checksum does not match")

    @property
    def end(self) -> JournalEnd:
        """After the last record that was read."""
        mark, seed = self.mark, self.chained_seed or 0
        return JournalEnd(self._number, self.version, self.offset, seed, mark.first_seed, mark.synced)

    def go_to(self, place: JournalEnd) -> None:
        """The `end` of an earlier reader of this file."""
        self._stream.seek(place.offset)
        self.offset, self.chained_seed = place.offset, place.seed

    @property
    def unsynced_bytes_lost(self) -> int:
        """At the end, how much a power loss has taken, at least."""
        return max(self.mark.written - self.offset, 0)

    def next_record(self) -> Frame | None:
        """None where the records end."""
        try:
            frame = self.next()
        except DataLoss as error:
            # Version 1 files only grew, so nothing lies behind a record that a crash cut short.
            if self.offset < self.promised or (self.version == 1 and not isinstance(error, Torn)):
                raise
            return None
        if frame is None and self.offset < self.promised:
            raise self.torn()
        return frame


def sync_closed_journal(disk: Disk, path: Path, number: int) -> None:
    """Its mark then says so, or damage found after a reboot would pass for a power loss."""
    disk.sync_path(path)
    with open_stream(disk, path) as stream:
        reader = JournalReader(stream, str(path), number, disk)
    if reader.promised > reader.mark.synced:
        with contextlib.closing(FrameWriter(disk, path, disk.create(path, overwrite=True))) as file:
            _write_mark(disk, file.fd, number, reader.mark._replace(synced=reader.promised))
            disk.sync(file.fd)
