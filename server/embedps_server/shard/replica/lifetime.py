"""A replica's life, and its record in the folder."""

import contextlib
import logging
from random import Random

from embedps.v1.replication_pb2 import StoredLife
from embedps_server.config import Durability
from embedps_server.log.folder import JOURNAL, ShardFolder
from embedps_server.log.life_file import read_life, write_life
from embedps_server.replication import life


class Lifetime:
    def __init__(self, folder: ShardFolder, durability: Durability, random: Random) -> None:
        self._folder, self._random = folder, random
        self._boot = life.ON_DISK if durability == "fsync" else folder.disk.boot
        self.life = self._stored = 0

    def resume(self, has_state: bool) -> None:
        stored = read_life(self._folder)
        if stored is not None and life.life_goes_on(stored, has_state, self._folder.disk.boot):
            self.life = stored.life
        else:
            self.begin()
            if has_state and stored is not None:
                logging.getLogger("embedps").warning(
                    "the machine went down, and may have lost records: this replica is out of step"
                )
        self.store()

    def begin(self) -> None:
        """`store` must follow before the log loses a record."""
        self.life = 1 + self._random.getrandbits(63)

    def store(self) -> None:
        try:
            write_life(self._folder, StoredLife(life=self.life, boot=self._boot))
            self._stored = self.life
        except OSError:
            # With none, the next process begins a new life. The old file might let it go on wrongly.
            self._folder.disk.remove(self._folder.life)
            self._folder.disk.sync_path(self._folder.path)

    def store_if_needed(self) -> None:
        if self._stored != self.life or not self._folder.disk.exists(self._folder.life):
            self.store()

    def pause(self) -> None:
        """Once the journal is closed, so that the life outlasts a reboot."""
        folder = self._folder
        with contextlib.suppress(OSError):
            for path in [*folder.files(JOURNAL), folder.path]:
                folder.disk.sync_path(path)
            write_life(folder, StoredLife(life=self.life, boot=life.ON_DISK))
