"""The files in a shard's folder.

The state is the newest `snapshot-N`, then `journal-N`, `journal-N+1` and so on. Each journal but the last
ends with a CONTINUED record, so that a missing one is noticed. `restore-R` has the rows that catalog
revision R restored, until a snapshot does. Older files go only once a newer snapshot is safely on disk.
"""

from pathlib import Path
from random import Random

from embedps_server.log.spares import SPARE, Spares
from embedps_server.machine.disk import Disk

SNAPSHOT, JOURNAL, RESTORE = "snapshot", "journal", "restore"


class ShardFolder:
    def __init__(self, disk: Disk, path: Path) -> None:
        self.disk, self.path = disk, path
        self.reserve, self.spares = path / "reserve", Spares(disk)
        # For each that is reading records back, the first journal that it still needs.
        self.readers: dict[object, int] = {}

    def file(self, kind: str, number: int) -> Path:
        return self.path / f"{kind}-{number:08}"

    def number_of(self, file: Path) -> int:
        return int(file.name.partition("-")[2])

    def numbers(self, kind: str) -> list[int]:
        names = [name.partition("-") for name in self.disk.children(self.path)]
        return sorted(int(suffix) for prefix, _, suffix in names if prefix == kind and suffix.isdecimal())

    def files(self, *kinds: str) -> list[Path]:
        return [self.file(kind, number) for kind in kinds for number in self.numbers(kind)]

    def bytes(self, *kinds: str) -> int:
        return sum(map(self.disk.size, self.files(*kinds)))

    def replaced_by(self, snapshot: int, revision: int) -> list[Path]:
        """The files that this snapshot, of the state at this revision, makes needless."""
        first_needed = {JOURNAL: snapshot, SNAPSHOT: snapshot, RESTORE: revision + 1}
        if needed := list(self.readers.values()):
            first_needed |= {JOURNAL: min(snapshot, *needed), RESTORE: 0}
        return [
            self.file(kind, number)
            for kind, first in first_needed.items()
            for number in self.numbers(kind)
            if number < first
        ]

    def restores_after(self, revision: int) -> list[Path]:
        return [self.file(RESTORE, number) for number in self.numbers(RESTORE) if number > revision]

    def remove_drafts(self) -> None:
        for name in self.disk.children(self.path):
            if name.endswith(".tmp"):
                self.disk.remove(self.path / name)

    def remove_spares(self) -> None:
        """Those of an earlier process."""
        for name in self.disk.children(self.path):
            if name.startswith(SPARE):
                self.disk.remove(self.path / name)

    def set_aside(self, random: Random) -> None:
        """Files that could not be recovered are moved, never deleted."""
        if unusable := self.files(SNAPSHOT, RESTORE, JOURNAL):
            aside = self.path / f"damaged-{random.getrandbits(32):08x}"
            self.disk.make_folder(aside)
            # Snapshots first and the oldest first, so that what a kill leaves never passes for a state.
            for path in unusable:
                self.disk.rename(path, aside / path.name)
