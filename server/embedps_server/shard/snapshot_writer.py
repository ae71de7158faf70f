"""Writing one snapshot while calls go on."""

import contextlib
from collections.abc import Callable
from contextlib import ExitStack, closing

from embedps._core.files import SyncFailed
from embedps_server.log.folder import JOURNAL, SNAPSHOT, ShardFolder
from embedps_server.log.frames import FrameWriter
from embedps_server.log.images import write_headers, write_piece
from embedps_server.log.journal import Journal
from embedps_server.log.reserve import Reserve
from embedps_server.log.snapshot import begin_snapshot
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Steps
from embedps_server.shard.captures import Captures
from embedps_server.store.state import ShardState

# Some file systems take long to give or take back much room at once, and the journal would wait for them.
_STEP_BYTES = 32 << 20
# Journal files are kept for another use up to this many times the state, and more if snapshots are rarer.
_SPARES_RATIO = 2


class SnapshotWriter:
    """The constructor, under the shard's lock, fixes the instant. `steps` does the rest."""

    def __init__(
        self,
        folder: ShardFolder,
        journal: Journal,
        reserve: Reserve,
        captures: Captures,
        machine: Machine,
        rarity: Callable[[], float],
        state: ShardState,
        cleanup: ExitStack,
    ) -> None:
        self._folder, self._reserve, self._captures, self._machine = folder, reserve, captures, machine
        self._state, self.state_bytes, self._stored_bytes = state.copy(), state.bytes, state.stored_bytes
        self._most_spare_bytes = int(rarity() * _SPARES_RATIO * self.state_bytes)
        reserve.making_way(journal.rotate)
        self._journal, self._number, self._history = journal, journal.number, journal.history
        self._path = folder.file(SNAPSHOT, self._number)
        self._draft = self._path.with_suffix(".tmp")
        self._capture = captures.begin(list(state.tables.values()), cleanup)
        cleanup.callback(self._end_loan)
        reserve.lend(self._draft)
        self._written = 0
        self.published = False

    @property
    def progress(self) -> float:
        return min(self._written / (self.state_bytes + 1), 1.0)

    def abandon(self, why: str) -> None:
        """Under the lock."""
        self._capture.close(why)

    def steps(self) -> Steps:
        yield from self._write()
        self._publish()
        self.published = True
        yield from self._remove_replaced()
        yield from self._refill()

    def _write(self) -> Steps:
        disk = self._machine.disk
        with closing(FrameWriter(disk, self._draft, disk.create(self._draft, overwrite=True))) as writer:
            begin_snapshot(writer, self._number, self._state, self._history)
            write_headers(writer, self._capture.headers)
            for piece in self._captures.pieces(self._capture):
                self._written += write_piece(writer, piece)
                yield None
            disk.truncate(writer.fd, writer.size)
            disk.sync(writer.fd)
        self._written = self.state_bytes + 1

    def _publish(self) -> None:
        disk = self._machine.disk
        try:
            disk.sync_path(self._folder.file(JOURNAL, self._number))
            disk.publish(self._draft, self._path)
        except SyncFailed as error:
            self._machine.halt(f"{self._path}: {error.strerror}")

    def _remove_replaced(self) -> Steps:
        folder, most_bytes = self._folder, self._most_spare_bytes
        folder.spares.trim_to(most_bytes)
        for path in folder.replaced_by(self._number, self._state.revision):
            if path.name.startswith(JOURNAL):
                self._journal.bases.pop(folder.number_of(path), None)
                folder.spares.keep_or_remove(path, most_bytes)
            else:
                folder.disk.remove(path)
            yield None

    def _refill(self) -> Steps:
        """Take the reserve back from what has just been freed. If that fails, the next change finds out."""
        reserve = self._reserve
        while True:
            with self._captures.timed_lock():
                reserve.recount()
                wanted = reserve.wanted(self._stored_bytes)
                try:
                    reserve.extend(min(reserve.size + _STEP_BYTES, wanted))
                except OSError:
                    return
            if reserve.size >= wanted:
                return
            yield None

    def _end_loan(self) -> None:
        with self._captures.timed_lock():
            self._reserve.end_loan()
            with contextlib.suppress(OSError):
                self._reserve.take_back(self._draft)
                self._reserve.recount()
