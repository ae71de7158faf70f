"""Disk space that a shard holds for its next snapshot.

Only a snapshot lets older files go. Without this, a full disk could not be freed by dropping tables.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from embedps_server.log.folder import RESTORE, SNAPSHOT, ShardFolder
from embedps_server.log.journal import is_disk_full

# Beyond the snapshot: for the small records that must fit when nothing else does.
_MARGIN_BYTES = 256 << 10
_BLOCK_BYTES = 16 << 10
# Another process on the same disk may take what was given up.
_TRIES = 4


class Reserve:
    """One file, which the snapshot is then written over. The shard's lock guards it."""

    def __init__(self, folder: ShardFolder) -> None:
        self._folder, self._disk, self.path = folder, folder.disk, folder.reserve
        # Held by a snapshot that is being written.
        self._lent = 0
        self.recount()

    @property
    def size(self) -> int:
        """Asked of the disk, since an operator may well delete the file."""
        return self._disk.size(self.path)

    def recount(self) -> None:
        """The snapshot and restore files have changed."""
        self._replaceable = self._folder.bytes(SNAPSHOT, RESTORE)

    def wanted(self, state_bytes: int) -> int:
        """Enough for a snapshot, and with the files that it replaces, for the reserve after it."""
        return max(2 * state_bytes - self._replaceable, state_bytes) + _MARGIN_BYTES

    def hold_for(self, state_bytes: int) -> None:
        self.extend(self.wanted(state_bytes) - self._lent)

    def trim_to(self, state_bytes: int) -> None:
        wanted = max(self.wanted(state_bytes) - self._lent, 0)
        if self.size > wanted * 9 // 8 + _MARGIN_BYTES:
            self._cut(wanted)

    def extend(self, size: int) -> None:
        """Hold at least `size` bytes, or raise OSError and hold what it did."""
        try:
            self._extend(size)
        except OSError as error:
            if not (is_disk_full(error) and self._folder.spares.trim_to(0)):
                raise
            self._extend(size)

    def _extend(self, size: int) -> None:
        if size <= (held := self.size):
            return
        with self._open() as fd:
            try:
                self._disk.allocate(fd, held, size + -size % _BLOCK_BYTES)
            except OSError:
                # It may have taken all that there was.
                with contextlib.suppress(OSError):
                    self._disk.truncate(fd, held)
                raise

    def making_way(self, write: Callable[[], None], size: int = 0) -> None:
        """Run a small write, for which the reserve gives up room if the disk has none."""
        for _ in range(_TRIES):
            try:
                return write()
            except OSError as error:
                if is_disk_full(error) and self._folder.spares.trim_to(0):
                    continue
                if not is_disk_full(error) or not self.size:
                    raise
            self._cut(max(self.size - size - _BLOCK_BYTES, 0))
        return write()

    def give_up(self) -> None:
        self._disk.remove(self.path)

    def _cut(self, size: int) -> None:
        with self._open() as fd:
            self._disk.truncate(fd, size)

    def lend(self, draft: Path) -> None:
        """Become the file `draft`. Until `end_loan`, a new reserve holds only what the state grows by."""
        if size := self.size:
            self._disk.rename(self.path, draft)
        self._lent = size

    def take_back(self, draft: Path) -> None:
        """The snapshot failed."""
        if self._disk.size(draft) > self.size:
            self._disk.rename(draft, self.path)
        else:
            self._disk.remove(draft)

    def end_loan(self) -> None:
        self._lent = 0

    @contextlib.contextmanager
    def _open(self) -> Iterator[int]:
        fd = self._disk.create(self.path, overwrite=True)
        try:
            yield fd
        finally:
            self._disk.close(fd)
