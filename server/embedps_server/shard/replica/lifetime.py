"""A replica's life, and its record in the folder."""

import contextlib
import logging
from random import Random

from embedps._core.errors import DataLoss
from embedps_server.config import Durability
from embedps_server.log.folder import JOURNAL, ShardFolder
from embedps_server.log.journal_file import sync_closed_journal
from embedps_server.log.life_file import LIFE, read_life, write_life
from embedps_server.replication import life


class Lifetime:
    def __init__(self, folder: ShardFolder, durability: Durability, random: Random) -> None:
        self._folder, self._disk, self._random = folder, folder.disk, random
        self._boot = life.ON_DISK if durability == "fsync" else folder.disk.boot
        self.life = self._cluster = 0

    def resume(self, cluster: int) -> None:
        """`cluster` is that of the state which was recovered, or 0."""
        stored, self._cluster = read_life(self._disk, self._folder.path), cluster
        if stored is not None and life.life_goes_on(stored, bool(cluster), self._disk.boot):
            self.life = stored.life
        else:
            self.begin()
            if cluster and stored is not None:
                logging.getLogger("embedps").warning(
                    "the machine went down, and may have lost records: this replica is out of step"
                )
        self.store()

    def begin(self) -> None:
        """`store` must follow before the log loses a record."""
        self.life = 1 + self._random.getrandbits(63)

    def _entry(self) -> life.StoredLife:
        return life.StoredLife(self.life, self._boot, self._cluster)

    def store(self) -> None:
        try:
            write_life(self._disk, self._folder.path, self._entry())
        except OSError:
            # With none, the next process begins a new life. The old file might let it go on wrongly.
            self._disk.remove(self._folder.path / LIFE)
            self._disk.sync_path(self._folder.path)

    def store_if_needed(self, cluster: int) -> None:
        self._cluster = cluster
        if read_life(self._disk, self._folder.path) != self._entry():
            self.store()

    def pause(self) -> None:
        """Once the journal is closed, so that the life outlasts a reboot."""
        folder = self._folder
        with contextlib.suppress(OSError, DataLoss):
            for number in folder.numbers(JOURNAL):
                sync_closed_journal(self._disk, folder.file(JOURNAL, number), number)
            self._disk.sync_path(folder.path)
            write_life(self._disk, folder.path, self._entry()._replace(boot=life.ON_DISK))
