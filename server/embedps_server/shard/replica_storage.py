"""What one of several replicas needs of its folder, beyond keeping its own state."""

import logging
from pathlib import Path

from embedps._core.errors import DataLoss
from embedps_server.log.folder import JOURNAL, RESTORE, SNAPSHOT
from embedps_server.log.tail import Tail
from embedps_server.shard.folder_storage import FolderStorage
from embedps_server.store.state import ShardState


class ReplicaStorage(FolderStorage):
    """What is read for another replica needs no lock: a race with a snapshot fails a checksum."""

    def check_present(self) -> None:
        """A folder that is deleted is written again from memory. A kill before that is a lost disk."""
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

    def mend(self) -> None:
        """Under the lock."""
        self.check_present()
        if self.snapshots.idle:
            try:
                self.newest_snapshot()
            except DataLoss:
                self.snapshots.request()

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
