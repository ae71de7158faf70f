"""Counting the ids that wait for a row."""

import numpy as np

from embedps._core.errors import CapacityExceeded
from embedps._core.jit import Ints, Mask
from embedps._core.spec import ROW_OVERHEAD_BYTES, TableSpec
from embedps_server.store.arrays import MAX_SLOTS, addressable
from embedps_server.store.directory import Directory

_LEAST_ROOM = 1 << 16


def waiting_room_size(spec: TableSpec, capacity: int) -> int:
    """A whole call always fits, since it fits the table."""
    return min(max(capacity, _LEAST_ROOM), MAX_SLOTS) if spec.admit_after > 1 else 0


class WaitingRoom:
    """Exact counts for the ids seen most recently. A forgotten id starts again, so none gets in early."""

    def __init__(self, limit: int, hash_seed: int, most_slots: int) -> None:
        self.limit = limit
        self.directory = Directory(addressable(min(limit, most_slots), ROW_OVERHEAD_BYTES), hash_seed)

    @property
    def counts(self) -> Ints:
        """By slot. An id without a row has no use for that field of its entry."""
        return self.directory.entries["changed"]

    def growth(self, arriving: int) -> int:
        """The most bytes that `arriving` ids can add."""
        return min(arriving, self.limit - self.directory.size) * ROW_OVERHEAD_BYTES

    def make_room(self, ids: int) -> None:
        size, slots = min(self.directory.size + ids, self.limit), len(self.directory.entries)
        if size > slots:
            raise CapacityExceeded(f"this shard cannot count over {slots:,} ids that wait for a row")
        self.directory.make_room(size, ids)

    def count(self, ids: Ints, needed: int) -> Mask:
        """Count one sighting of each id, and say which have now been seen `needed` times."""
        directory, counts = self.directory, self.counts
        slots, _ = directory.find(ids)
        directory.before_change(slots)
        known = slots >= 0
        counts[slots[known]] += 1
        admitted = known.copy()
        admitted[known] = counts[slots[known]] >= needed
        directory.remove(slots[admitted])
        directory.refresh(slots[known & ~admitted])
        self._add(ids[~known], 1)
        return admitted

    def _add(self, ids: Ints, counts: Ints | int) -> None:
        self.directory.evict(max(self.directory.size + len(ids) - self.limit, 0))
        self.counts[self.directory.insert(ids, 0)] = counts

    def forget(self, ids: Ints) -> None:
        if self.directory.size:
            slots, _ = self.directory.find(ids)
            self.directory.remove(slots[slots >= 0])

    def contents(self) -> tuple[Ints, Ints]:
        """Ids and counts, least recently seen first."""
        order = self.directory.order()
        return self.directory.entries["id"][order], self.counts[order]

    def load(self, ids: Ints, counts: Ints) -> None:
        """Take as many of another's `contents` as there is room for."""
        start = max(len(ids) - min(self.limit, len(self.directory.entries)), 0)
        self.make_room(len(ids) - start)
        self._add(np.ascontiguousarray(ids[start:]), counts[start:])
