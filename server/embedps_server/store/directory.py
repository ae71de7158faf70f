"""A set of ids with a slot each, their order of use, and the policy that picks which go."""

from typing import NamedTuple

import numpy as np

from embedps._core.jit import Ints, Slots
from embedps_server.store.arrays import lazy_zeros, move, release
from embedps_server.store.eviction import recency
from embedps_server.store.eviction.ages import Ages
from embedps_server.store.eviction.lru import Lru
from embedps_server.store.eviction.policy import Policy, Progress
from embedps_server.store.index.entries import ABSENT, ENTRY, Entries
from embedps_server.store.index.hash_index import HashIndex
from embedps_server.store.slot_reader import SlotReader

# What a slot takes, but for its share of the buckets, which depends on how full they are.
LEAST_SLOT_BYTES = ENTRY.itemsize + recency.BYTES_PER_SLOT


class DirectoryArrays(NamedTuple):
    """Address space for a directory to move to."""

    entries: Entries
    places: Slots

    @classmethod
    def with_slots(cls, slots: int) -> "DirectoryArrays":
        return cls(lazy_zeros((slots,), ENTRY), recency.new_places(slots))


class Directory:
    """An id keeps its slot until it is removed, or until `pack`. Slots are an accident of history.

    Call `make_room` before a change. It is the only step that allocates much, and the only one that can
    fail; it changes nothing that can be observed.
    """

    def __init__(
        self, slots: int, hash_seed: int, policy: Policy | None = None, ages: Ages | None = None
    ) -> None:
        self.index = HashIndex(lazy_zeros((max(slots, 1),), ENTRY), hash_seed)
        self._queue = recency.RecencyQueue(slots)
        self.find = self.index.find
        # Whoever changes what lies in a slot calls `before_change` first, for their sake.
        self.readers: list[SlotReader] = []
        self.ages = ages
        self.take_policy(policy or Lru(slots, slots), Progress())

    def take_policy(self, policy: Policy, progress: Progress, order: Slots | None = None) -> None:
        policy.adopt(
            self._queue, self.entries[: self.top], self.order() if order is None else order, progress
        )
        self.policy = policy

    @property
    def entries(self) -> Entries:
        return self.index.entries

    @property
    def size(self) -> int:
        return self.index.size

    @property
    def top(self) -> int:
        """Slots from here on have never been used."""
        return self.index.top

    @property
    def bytes(self) -> int:
        beside = self.policy.bytes_per_slot + (self.ages.bytes_per_slot if self.ages else 0)
        return self.index.bytes + self.top * (recency.BYTES_PER_SLOT + beside)

    def make_room(self, size: int, uses: int) -> None:
        """Prepare to hold `size` ids, and to refresh or insert `uses` of them."""
        self.index.make_room(size)
        self._queue.make_room(self.entries, self.size, uses, self._before_sweep)

    def _before_sweep(self, stretch: Slots, start: int) -> None:
        for reader in self.readers:
            reader.before_sweep(stretch, start)

    def before_change(self, slots: Slots) -> None:
        for reader in self.readers:
            reader.before_change(slots)

    def refresh(self, slots: Slots) -> None:
        self.before_change(slots)
        self._queue.refresh(self.entries, slots)
        self.policy.used(slots)
        if self.ages:
            self.ages.used(slots)

    def insert(self, ids: Ints, clock: int, scans: int = 0) -> Slots:
        slots = self.index.insert(ids, clock, scans)
        self._queue.append(self.entries, slots)
        self.policy.admitted(slots)
        if self.ages:
            self.ages.used(slots)
        for reader in self.readers:
            reader.after_insert(slots)
        return slots

    def after_call(self, uses: int) -> None:
        self.policy.after_call(uses, self.before_change)

    def remove(self, slots: Slots) -> Ints:
        self.before_change(slots)
        self.policy.removed(slots)
        self._queue.drop(self.entries, slots)
        return self.index.remove(slots)

    def evict(self, count: int) -> Ints:
        """Remove the policy's first `count` ids, and return them in that order."""
        slots = self.policy.victims(self.entries, count, self.before_change)
        self.before_change(slots)
        return self.index.remove(slots)

    def older_than(self, age: int, most: int) -> Slots:
        """Oldest first, and those of just that age too."""
        assert self.ages
        slots = self._queue.oldest(most)
        return slots[self.ages.reader()(slots) >= age]

    def hottest(self, count: int) -> Slots:
        count = min(count, self.size)
        return self.policy.hottest(self.entries[: self.top], count) if count else np.empty(0, np.int32)

    def order(self) -> Slots:
        """Slots from least to most recent."""
        return self._queue.order()

    def adopt(self, order: Slots) -> None:
        """Hold exactly the ids that have been written into the first entries, in this order of slots.

        `take_policy` must follow.
        """
        self._queue.adopt(self.entries, order)
        self.index.adopt(len(order))

    def abandon_readers(self, why: str) -> None:
        for reader in self.readers:
            reader.abandon(why)

    def move_to(self, arrays: DirectoryArrays) -> None:
        move(self.entries, arrays.entries, self.top)
        self.index.entries = arrays.entries
        self._queue.move_to(arrays.places)

    def pack(self, slots: int) -> tuple[Slots, Slots]:
        """Fill the free slots from the top, and keep only `slots`. Returns the moves' sources and targets."""
        entries, order, size = self.entries, self.order(), self.size
        beyond = order >= size
        sources, targets = order[beyond], np.flatnonzero(entries["place"][:size] == ABSENT).astype(np.int32)
        entries[targets], order[beyond] = entries[sources], targets
        release(entries, size)
        self.index.entries = entries[: max(slots, 1)]
        self.adopt(order)
        return sources, targets
