"""Journal files that a snapshot has replaced, kept to be written over.

Their pages are in the cache and their blocks are on the disk, so that costs half as much as a new file.
"""

import contextlib
from pathlib import Path

from embedps_server.machine.disk import Disk

# A journal goes on in a new file from this size on, so that few bytes lie unused in the spares.
JOURNAL_FILE_BYTES = 32 << 20
SPARE = "spare-"


class Spares:
    """Any thread may call it."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._sizes: dict[Path, int] = {}

    def keep_or_remove(self, journal: Path, most_bytes: int) -> None:
        size = self._disk.size(journal)
        if size < JOURNAL_FILE_BYTES // 2 or sum(self._sizes.values()) + size > most_bytes:
            self._disk.remove(journal)
        else:
            spare = journal.with_name(f"{SPARE}{journal.name}.tmp")
            self._disk.rename(journal, spare)
            self._sizes[spare] = size

    def take(self) -> Path | None:
        with contextlib.suppress(KeyError):
            return self._sizes.popitem()[0]
        return None

    def trim_to(self, most_bytes: int) -> bool:
        """Whether any was removed."""
        removed = False
        while sum(self._sizes.values()) > most_bytes and (spare := self.take()):
            with contextlib.suppress(OSError):
                self._disk.remove(spare)
                removed = True
        return removed
