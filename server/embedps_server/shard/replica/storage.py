"""What a replica that may have peers needs of its folder, beyond keeping its own state."""

import logging
from pathlib import Path

from embedps._core.errors import DataLoss, Unavailable
from embedps_server.config import ShardConfig
from embedps_server.log.folder import JOURNAL, RESTORE, SNAPSHOT
from embedps_server.log.frames import Frame
from embedps_server.log.tail import Tail
from embedps_server.machine.machine import Machine
from embedps_server.shard.captures import Captures
from embedps_server.shard.folder_storage import FolderStorage
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.replica.disk_watch import DiskWatch
from embedps_server.store.state import ShardState


class ReplicaStorage(FolderStorage):
    """What is read for another replica needs no lock: a race with a snapshot fails a checksum."""

    def __init__(
        self, config: ShardConfig, guarded: GuardedState, captures: Captures, machine: Machine
    ) -> None:
        super().__init__(config, guarded, captures, machine)
        self.watch = DiskWatch(self.folder, machine.clock)
        self._has_reserve = True
        # Set once the shard has terms. Until then, nobody would write a folder again that was deleted.
        self.is_tended = False

    def append_frame(self, frame: Frame, must_fit: bool) -> None:
        try:
            self.watch.over(super().append_frame, frame, must_fit)
        except Unavailable:
            self.watch.refused_bytes = frame.size
            raise

    def sync(self) -> None:
        self.watch.over(super().sync)

    def hold_room(self, state_bytes: int, for_call: bool = True) -> None:
        try:
            super().hold_room(state_bytes, for_call)
        except Unavailable:
            if for_call:
                self.watch.refused_bytes = self._reserve.wanted(state_bytes) - self._reserve.size
            raise

    def check_present(self) -> None:
        """A folder that is deleted is written again from memory. A kill before that is a lost disk."""
        if not self.is_tended:
            return super().check_present()
        journal, folder = self._journal, self.folder
        try:
            journal.check_present()
        except DataLoss:
            try:
                folder.disk.make_folder(folder.path)
                folder.spares.trim_to(0)
                journal.rotate()
            except OSError as error:
                self._refuse(f"cannot write {folder.path} again", error)
            logging.getLogger("embedps").warning("files in %s were deleted: writing them again", folder.path)
            journal.loss = self.write_error = ""
            journal.bases = {journal.number: journal.history.end}
            self._reserve.recount()
            self.snapshots.request()

    def mend(self, state: ShardState) -> None:
        """Under the lock. A backup's rows claim no room as they come, so its reserve grows here."""
        self.check_present()
        if self.snapshots.idle:
            try:
                self.newest_snapshot()
            except DataLoss:
                self.snapshots.request()
            try:
                self._reserve.hold_for(state.stored_bytes)
                self._has_reserve = True
            except OSError:
                self._has_reserve = False

    def probe(self) -> None:
        """No lock."""
        if self.watch.probe(self.write_error, self._has_reserve):
            self.write_error = ""
        else:
            self.drop_spares()

    def make_room_for(self, draft: Path, size: int, takes_reserve: bool) -> None:
        """For a file from the primary. A snapshot replaces the state that the reserve is for. No lock."""
        disk = self.folder.disk
        disk.make_folder(self.folder.path)
        self.drop_spares()
        with self._guarded.locked():
            if takes_reserve:
                self._reserve.give_up()
            fd = disk.create(draft)
            try:
                disk.allocate(fd, 0, size)
            except OSError as error:
                disk.remove(draft)
                self.watch.refused_bytes = size
                self._refuse(f"cannot write {draft}", error)
            finally:
                disk.close(fd)

    def bytes_kept_for_others(self) -> int:
        """Of the journals that the newest snapshot has replaced."""
        folder, newest = self.folder, max(self.folder.numbers(SNAPSHOT), default=0)
        return sum(folder.disk.size(folder.file(JOURNAL, n)) for n in folder.numbers(JOURNAL) if n < newest)

    def _kept_bases(self) -> dict[int, int]:
        """Of the journals that lead without a gap to the present one."""
        bases, there, kept = dict(self._journal.bases), set(self.folder.numbers(JOURNAL)), {}
        number = max(bases, default=0)
        while number in bases and number in there:
            kept[number], number = bases[number], number - 1
        return kept

    def oldest_record(self) -> int:
        return 1 + min(self._kept_bases().values(), default=self.history.end)

    def tail_from(self, first: int) -> Tail:
        for number, base in self._kept_bases().items():
            if base < first:
                return Tail(self.folder, number, base)
        raise DataLoss(f"record {first} is no longer in {self.folder.path}")

    def newest_snapshot(self) -> tuple[int, int]:
        """Its number, and its last record."""
        number, bases = max(self.folder.numbers(SNAPSHOT), default=0), self._kept_bases()
        if number not in bases:
            raise DataLoss(f"{self.folder.path} has no snapshot yet")
        return number, bases[number]

    def keep_shipped_restore(self, draft: Path, revision: int) -> None:
        self.folder.disk.publish(draft, path := self.folder.file(RESTORE, revision))
        with self._guarded.locked():
            self._reserve.recount()
            self.snapshots.backlog += self.folder.disk.size(path)

    def cut_to(self, index: int) -> ShardState:
        """Once the state is dropped. No lock."""
        self._journal.close()
        return self.recover(up_to=index)

    def install(self, draft: Path, number: int, was_damaged: bool) -> ShardState:
        """Put a snapshot in the place of all other files, once the state is dropped. No lock."""
        folder, disk, journal = self.folder, self.folder.disk, self._journal
        journal.close()
        if was_damaged:
            folder.set_aside(self._machine.random)
        for path in folder.files(SNAPSHOT, RESTORE, JOURNAL):
            disk.remove(path)
        # For good, or a power loss could join old journals to the new snapshot.
        disk.sync_path(folder.path)
        journal.number = number - 1
        journal.rotate()
        journal.close()
        disk.sync_path(folder.file(JOURNAL, number))
        disk.publish(draft, folder.file(SNAPSHOT, number))
        self.write_error = ""
        return self.recover()
