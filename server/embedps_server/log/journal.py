"""Appending records to a shard's journal."""

import contextlib
import errno
import threading

from embedps._core.errors import DataLoss
from embedps.v1.replication_pb2 import TermStart
from embedps_server.log import spares
from embedps_server.log.folder import JOURNAL, ShardFolder
from embedps_server.log.frames import VERSION, Frame, FrameWriter
from embedps_server.log.journal_file import JournalEnd, JournalWriter
from embedps_server.log.kinds import CONTINUED, JOURNAL_FILE, TERM
from embedps_server.machine.machine import Machine
from embedps_server.replication.history import History

# Replaying even the smallest record takes as long as this many bytes, and counts as them.
LEAST_RECORD_BYTES = 64 << 10


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def history_with(history: History, frame: Frame) -> History:
    return history.with_record(TermStart.FromString(frame.message) if frame.kind == TERM else None)


class Journal:
    """The shard's lock guards all but `sync`. A method that raises has left the records as they were."""

    def __init__(self, folder: ShardFolder, fsync: bool, machine: Machine) -> None:
        self._folder, self._fsync, self._disk, self._machine = folder, fsync, machine.disk, machine
        self._writer: FrameWriter | None = None
        self.number, self._version = 0, VERSION
        # Why no record can be kept any more. It holds even if the file is put back.
        self.loss = ""
        self.history = History()
        # By the number of each file that is still there, the index of the record before it.
        self.bases: dict[int, int] = {}
        # Counts of records. The lock is held through an fsync, and to change the writer.
        self._appended = self._synced = 0
        self._syncing = threading.Lock()

    def resume(self, end: JournalEnd, history: History, bases: dict[int, int]) -> None:
        """Go on from `end`, and drop whatever lies behind it."""
        folder, disk = self._folder, self._disk
        self.history, self.bases = history, bases
        for number in folder.numbers(JOURNAL):
            if number > end.number:
                disk.remove(folder.file(JOURNAL, number))
        # For good, also if the last process removed them, or a power loss could join them to what follows.
        disk.sync_path(folder.path)
        path = folder.file(JOURNAL, end.number)
        fd = disk.create(path, overwrite=True)
        self.number, self._version = end.number, end.version
        if end.version == VERSION:
            self._writer = writer = JournalWriter(
                disk, path, fd, end._replace(synced=min(end.synced, end.offset))
            )
            if end.is_cut:
                writer.write_mark()
                disk.sync(fd)
        else:
            self._writer = FrameWriter(disk, path, fd, end.offset)
        disk.truncate(fd, end.offset)
        # Or a power loss could bring dropped records back, in front of the next file's.
        disk.sync(fd)
        if self._fsync:
            # A repeat of any call may now be acknowledged, though its fsync never happened.
            for each in [*folder.files(JOURNAL), folder.path]:
                disk.sync_path(each)

    def check_present(self) -> None:
        """Writes to a deleted file succeed, and are gone with the process."""
        if self._writer is not None and not self._disk.exists(self._writer.path):
            self.loss = (
                f"{self._writer.path} is missing; the rows are still in memory, so take a checkpoint, "
                "restart the shard, and restore"
            )
        if self.loss:
            raise DataLoss(self.loss)

    def append(self, frame: Frame) -> None:
        """`sync` must follow before anyone hears of it."""
        assert self._writer is not None
        # A file is replayed by the rules of its version.
        if self._version != VERSION or self._writer.size >= spares.JOURNAL_FILE_BYTES:
            self.rotate()
        history = history_with(self.history, frame)
        self._append(self._writer, frame)
        self.history = history
        self._appended += 1

    def _append(self, writer: FrameWriter, frame: Frame) -> None:
        size = writer.size
        try:
            writer.write(frame)
        except Exception:
            try:
                self._disk.truncate(writer.fd, size)
            except Exception as error:
                self._machine.halt(f"cannot undo a failed write to {writer.path}: {error}")
            raise

    def sync(self) -> None:
        """Under "fsync", wait until all that is appended is on the disk. Callers share one fsync."""
        wanted = self._appended
        if self._fsync and self._synced < wanted:
            with self._syncing:
                if self._synced < wanted:
                    self._sync_now()

    def _sync_now(self) -> None:
        appended, writer = self._appended, self._writer
        if self._fsync and writer is not None:
            try:
                writer.sync()
            except Exception as error:
                self._machine.halt(f"{writer.path}: {error}")
        self._synced = appended

    def rotate(self) -> None:
        """Go on in another file. A snapshot of this instant can replace the ones before."""
        writer = self._begin(self.number + 1)
        with self._syncing:
            old = self._writer
            try:
                if old is not None:
                    self._append(old, Frame.of(CONTINUED))
            except BaseException:
                writer.close()
                raise
            try:
                if old is not None:
                    # The second is for the mark, by which the next file would be missed.
                    self._sync_now()
                    self._sync_now()
            except Exception as error:
                self._machine.halt(f"cannot go on in {writer.path}: {error!r}")
            self._writer, self.number, self._version = writer, self.number + 1, VERSION
        self.bases[self.number] = self.history.end
        if old is not None:
            old.close()

    def _begin(self, number: int) -> JournalWriter:
        disk, path = self._disk, self._folder.file(JOURNAL, number)
        draft = self._folder.spares.take() or path.with_suffix(".tmp")
        seed = self._machine.random.getrandbits(64)
        start = JournalEnd(number, VERSION, seed=seed, first_seed=seed)
        length = disk.size(draft)
        writer = JournalWriter(disk, path, disk.create(draft, overwrite=True), start, length)
        try:
            writer.begin(JOURNAL_FILE, number)
            writer.write_mark()
            if self._fsync:
                disk.publish(draft, path)
            else:
                disk.rename(draft, path)
        except BaseException:
            writer.close()
            with contextlib.suppress(OSError):
                disk.remove(draft)
            raise
        return writer

    def close(self) -> None:
        with self._syncing:
            # Calls that wait for an fsync are about to be acknowledged.
            if self._synced < self._appended:
                self._sync_now()
            writer, self._writer = self._writer, None
        self.number, self.loss, self.history, self.bases = 0, "", History(), {}
        self._folder.spares.trim_to(0)
        if writer is not None:
            writer.close()
