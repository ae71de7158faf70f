"""A shard's folder: a snapshot, and the journals that continue from it.

The state is the newest `snapshot-N`, then `journal-N`, `journal-N+1` and so on. Each journal but the last
ends with a CONTINUED record, so that a missing one is noticed. Older files go only once a newer
snapshot is safely on disk.
"""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from embedps._errors import DataLoss, Unavailable
from embedps._jit import Bytes
from embedps_server.durability import disk, page_cache
from embedps_server.durability.frames import (
    CONTINUED,
    HEADER_BYTES,
    NO_DATA,
    Frame,
    FrameWriter,
    Torn,
    open_file,
)
from embedps_server.durability.snapshot import read_snapshot, write_snapshot
from embedps_server.store.state import ShardState

_log = logging.getLogger("embedps")

_TYPE = b"JRNL"
# A snapshot is due when the journal is this many times the state, and at least MIN_JOURNAL_BYTES.
JOURNAL_RATIO = 1.5
MIN_JOURNAL_BYTES = 32 << 20
# Replaying even the smallest record takes as long as this many bytes, and counts as them.
_LEAST_RECORD_BYTES = 64 << 10
# A smaller snapshot stalls calls too briefly to be worth preparing for.
_LEAST_SPARE_BYTES = 32 << 20


def halt(reason: str) -> NoReturn:
    _log.critical("stopping, to recover from what is on disk: %s", reason)
    os._exit(1)


class Journal:
    """Not thread-safe: the shard's lock guards it."""

    def __init__(self, folder: Path, fsync: bool) -> None:
        self.folder, self._fsync = folder, fsync
        self._writer: FrameWriter | None = None
        self._number = 0
        # What recovery would have to read beyond the snapshot, and how far that may grow unexamined.
        self._backlog = 0
        self._next_check = 0
        # The state's size when the snapshot was taken.
        self._snapshot_bytes = 0
        # Publishes a snapshot, or prepares the file for the next.
        self._background: threading.Thread | None = None
        # The next snapshot is written over this file, which is the one before last if that was large.
        self._spare, self._spare_ready = folder / "spare.tmp", False
        self.snapshots = 0
        self.longest_stall = 0.0
        self.write_error = ""

    def _path(self, kind: str, number: int) -> Path:
        return self.folder / f"{kind}-{number:08}"

    def _numbers(self, kind: str) -> list[int]:
        suffixes = (path.name.removeprefix(f"{kind}-") for path in self.folder.glob(f"{kind}-*"))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def recover(self, replay: Callable[[ShardState, Frame], None]) -> ShardState:
        snapshots, journals = self._numbers("snapshot"), self._numbers("journal")
        if not snapshots:
            raise DataLoss(
                f"{self._path('snapshot', journals[0]) if journals else self.folder} is missing or empty"
            )
        first = number = snapshots[-1]
        state = read_snapshot(self._path("snapshot", first), first)
        self._snapshot_bytes = state.bytes
        while (end := self._replay(number, state, replay)) is None:
            number += 1
        path = self._path("journal", number)
        if any(
            self._path("journal", later).stat().st_size > HEADER_BYTES for later in journals if later > number
        ):
            raise DataLoss(f"{path} is cut short: later journals go on without it")
        self._number, self._writer = number, FrameWriter(path, os.open(path, os.O_WRONLY), end)
        disk.truncate(self._writer.fd, end)
        # A repeat of the last call may now be acknowledged, though its fsync never happened.
        self._sync_if_asked(self._writer)
        for leftover in self.folder.glob("*.tmp"):
            disk.remove(leftover)
        self._remove_before(first)
        return state

    def _replay(
        self, number: int, state: ShardState, replay: Callable[[ShardState, Frame], None]
    ) -> int | None:
        """Where the journal's last whole record ends, or None if another journal continues it."""
        with open_file(self._path("journal", number), _TYPE, number) as reader:
            while True:
                try:
                    frame = reader.next()
                except Torn:
                    _log.warning("%s: dropping an unacknowledged, torn last record", reader.name)
                    return reader.offset
                if frame is None:
                    return reader.offset
                if frame.kind == CONTINUED:
                    return None
                replay(state, frame)
                self.count(len(frame.message) + len(frame.data))

    def start(self, state: ShardState) -> None:
        """Begin afresh from `state`. Files that could not be recovered are set aside, never deleted."""
        self.close()
        unusable = [
            path for kind in ("snapshot", "journal", "restore") for path in self.folder.glob(f"{kind}-*")
        ]
        if unusable:
            aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=self.folder))
            for path in sorted(unusable, reverse=True):
                disk.rename(path, aside / path.name)
        self._number = self._backlog = 0
        self._rotate(state)
        self._publish(self._number, state.revision)

    def count(self, size: int) -> None:
        self._backlog += max(size, _LEAST_RECORD_BYTES)

    def check_present(self) -> None:
        """Writes to a deleted file succeed, and are gone with the process."""
        if self._writer is not None and not os.access(self._writer.path, os.F_OK):
            self.write_error = (
                f"{self._writer.path} is missing; the rows are still in memory, so take a checkpoint, "
                "restart the shard, and restore"
            )
            raise DataLoss(self.write_error)

    def append(self, kind: int, message: bytes, data: Bytes = NO_DATA) -> None:
        """Write one record, or raise and leave the journal as it was."""
        assert self._writer is not None
        self.check_present()
        try:
            self._append(self._writer, kind, message, data)
        except OSError as error:
            if not self.write_error:
                _log.error("refusing changes: cannot write %s: %s", self._writer.path, error.strerror)
            self.write_error = f"cannot write {self._writer.path}: {error.strerror}"
            # Its room may be what the retry needs.
            self._spare.unlink(missing_ok=True)
            raise Unavailable(self.write_error) from error
        self.write_error = ""
        self.count(len(message) + len(data))

    def _append(self, writer: FrameWriter, kind: int, message: bytes, data: Bytes) -> None:
        try:
            writer.append(kind, message, data)
        except OSError:
            try:
                disk.truncate(writer.fd, writer.size)
            except OSError as error:
                halt(f"cannot undo a failed write to {writer.path}: {error.strerror}")
            raise
        self._sync_if_asked(writer)

    def _sync_if_asked(self, writer: FrameWriter) -> None:
        if self._fsync:
            try:
                disk.sync(writer.fd)
            except disk.SyncFailed as error:
                halt(f"{writer.path}: {error.strerror}")

    def release_pages(self) -> None:
        """Free written pages now, if an append would soon have to."""
        if self._writer is not None:
            self._writer.release_if_due(sooner_by=page_cache.WINDOW_BYTES // 4)

    def snapshot_if_due(self, state: ShardState, changed: bool = False) -> None:
        """`changed` says that the state may have shrunk since the last look."""
        if self._backlog < self._next_check and not changed:
            return
        limit = max(int(JOURNAL_RATIO * state.bytes), MIN_JOURNAL_BYTES)
        # A slow disk may let the journal run on to twice its limit; then calls wait for it.
        busy = self._background is not None and self._background.is_alive()
        outdated = self._backlog + max(self._snapshot_bytes - state.bytes, 0)
        if outdated >= (2 * limit if busy else limit):
            if state.bytes < _LEAST_SPARE_BYTES or self._spare_ready or outdated >= 2 * limit:
                self.snapshot(state)
            else:
                self._spare_ready = True
                self._in_background(page_cache.prepare, self._spare, state.bytes)
        self._next_check = self._backlog + limit // 32

    def _in_background(self, work: Callable[..., None], *arguments: object) -> None:
        self._background = threading.Thread(target=work, args=arguments)
        self._background.start()

    def snapshot(self, state: ShardState) -> None:
        """Write the state while calls wait, and make it durable while they go on."""
        if not self._backlog:
            return
        began = time.perf_counter()
        self.wait()
        try:
            self._rotate(state)
        except disk.SyncFailed as error:
            halt(f"{self.folder}: {error.strerror}")
        except (OSError, MemoryError) as error:
            _log.error("no snapshot in %s, the journal goes on: %r", self.folder, error)
            return
        self._backlog = 0
        self._in_background(self._publish, self._number, state.revision)
        self.snapshots += 1
        self.longest_stall = max(self.longest_stall, time.perf_counter() - began)

    def _rotate(self, state: ShardState) -> None:
        number = self._number + 1
        unpublished = self._path("snapshot", number).with_suffix(".tmp")
        self._spare_ready = False
        if self._spare.exists():
            disk.rename(self._spare, unpublished)
        write_snapshot(unpublished, number, state)
        writer = None
        try:
            writer = FrameWriter.create(self._path("journal", number), _TYPE, number)
            if self._fsync:
                self._sync_if_asked(writer)
                disk.sync_path(self.folder)
            if self._writer is not None:
                self._append(self._writer, CONTINUED, b"", NO_DATA)
        except OSError:
            if writer is not None:
                writer.close()
            disk.remove(unpublished)
            raise
        if self._writer is not None:
            self._writer.close()
        self._number, self._writer, self._snapshot_bytes = number, writer, state.bytes

    def _publish(self, number: int, revision: int) -> None:
        path = self._path("snapshot", number)
        try:
            disk.sync_path(self._path("journal", number))
            disk.publish(path.with_suffix(".tmp"), path)
            previous = self._path("snapshot", number - 1)
            if self._snapshot_bytes >= _LEAST_SPARE_BYTES and previous.exists():
                disk.rename(previous, self._spare)
            self._remove_before(number)
            self.remove_restores(lambda its_revision: its_revision <= revision)
        except disk.SyncFailed as error:
            halt(f"{path}: {error.strerror}")
        except OSError as error:
            _log.error("cannot finish %s, so older files stay: %s", path, error.strerror)
            if number == 1:
                raise

    def _remove_before(self, number: int) -> None:
        for kind in ("snapshot", "journal"):
            for older in self._numbers(kind):
                if older < number:
                    disk.remove(self._path(kind, older))

    def restore_path(self, revision: int) -> Path:
        """Where the rows that a catalog change restores stay, until a snapshot has them."""
        return self._path("restore", revision)

    def remove_restores(self, unwanted: Callable[[int], bool]) -> None:
        for revision in filter(unwanted, self._numbers("restore")):
            disk.remove(self.restore_path(revision))

    def wait(self) -> None:
        if self._background is not None:
            self._background.join()

    def close(self) -> None:
        self.wait()
        if self._writer is not None:
            self._spare.unlink(missing_ok=True)
            self._writer.close()
            self._writer = None
