"""Counting the ids that wait for a row."""

import numpy as np

from embedps._jit import Ints, Mask
from embedps_server.store.arrays import reservable
from embedps_server.store.directory import MAX_SLOTS, Directory

_LEAST_ROOM = 1 << 16
# What a waiting id costs at most.
WAITING_BYTES = 60


class WaitingRoom:
    """Exact counts for the ids seen most recently. A forgotten id starts again, so none gets in early."""

    def __init__(self, table_capacity: int) -> None:
        # A whole call always fits, since it fits the table.
        self.room = min(max(table_capacity, _LEAST_ROOM), MAX_SLOTS)
        # Each entry's `changed` field holds its count.
        self.directory = Directory(reservable(self.room, WAITING_BYTES))

    def make_room(self, ids: int) -> None:
        self.directory.make_room(min(self.directory.size + ids, self.room), ids)

    def count(self, ids: Ints, needed: int) -> Mask:
        """Count one sighting of each id, and say which have now been seen `needed` times."""
        directory = self.directory
        slots, _ = directory.find(ids)
        known = slots >= 0
        counts = directory.entries["changed"]
        counts[slots[known]] += 1
        admitted = known.copy()
        admitted[known] = counts[slots[known]] >= needed
        directory.remove(slots[admitted])
        directory.refresh(slots[known & ~admitted])
        self.add(ids[~known], 1)
        return admitted

    def add(self, ids: Ints, counts: Ints | int) -> None:
        self.directory.evict(max(self.directory.size + len(ids) - self.room, 0))
        self.directory.entries["changed"][self.directory.insert(ids, 0)] = counts

    def forget(self, ids: Ints) -> None:
        if self.directory.size:
            slots, _ = self.directory.find(ids)
            self.directory.remove(slots[slots >= 0])

    def contents(self) -> tuple[Ints, Ints]:
        """Ids and counts, least recently seen first."""
        order = self.directory.order()
        return self.directory.entries["id"][order], self.directory.entries["changed"][order]

    def load(self, ids: Ints, counts: Ints) -> None:
        ids, counts = np.ascontiguousarray(ids[-self.room :]), counts[-self.room :]
        self.make_room(len(ids))
        self.add(ids, counts)
