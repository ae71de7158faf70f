"""The hash from id to slot of a local map, which threads read while one adds to it.

Slots are only ever appended. A bucket has an id's newest slot, and each slot the one that it replaced. So a
reader of the first `used` slots steps back from any later one, and never sees half a change.
"""

import secrets

import numpy as np

from embedps._core.jit import AHEAD, Ints, Mask, Slots, inline, kernel, mix64, prefetch_item, reads, writes

ABSENT = -1
# Without it, ids could be chosen that all fall into one bucket.
_SEED = secrets.randbits(63)
_BUCKETS_PER_SLOT = 2
# Few enough that what is fetched for them stays in the cache.
_IDS_AT_A_TIME = 1024


class RowIndex:
    """Slots from `len(first_ids)` on are the tail, which has room for `room` changes."""

    def __init__(self, first_ids: Ints, room: int) -> None:
        self.first = len(first_ids)
        self._ids = np.empty(self.first + room + 1, np.int64)
        self._ids[: self.first] = first_ids
        # By slot of the tail.
        self._replaced, self._is_erasure = np.empty(room, np.int32), np.empty(room, np.bool_)
        self._buckets = np.full(_BUCKETS_PER_SLOT * len(self._ids), ABSENT, np.int32)
        self.distinct = _publish(self._buckets, self._ids, _SEED, 0, self.first)

    def ids_of(self, slots: Slots | slice) -> Ints:
        return self._ids[slots]

    def find(self, ids: Ints, used: int) -> Slots:
        slots = np.empty(len(ids), np.int32)
        _find(self._buckets, self._ids, _SEED, ids, slots, _scratch())
        _step_back(self._replaced, self._is_erasure, self.first, used, slots)
        return slots

    def append(self, ids: Ints, is_erasure: Mask, used: int) -> None:
        """`ids` are distinct. Readers find a slot only in the second step, when all that it says is there."""
        tail = slice(used - self.first, used - self.first + len(ids))
        self._ids[used : used + len(ids)], self._is_erasure[tail] = ids, is_erasure
        _find(self._buckets, self._ids, _SEED, ids, self._replaced[tail], _scratch())
        _publish(self._buckets, self._ids, _SEED, used, used + len(ids))


def _scratch() -> Ints:
    return np.empty((2, _IDS_AT_A_TIME), np.int64)


@inline
def _home(buckets: Slots, id_: int, seed: int) -> int:
    return np.int64((mix64(id_ ^ seed) >> np.uint64(32)) * np.uint64(len(buckets)) >> np.uint64(32))  # type: ignore[return-value]


@inline
def _search(buckets: Slots, stored: Ints, id_: int, at: int) -> tuple[int, int]:
    """Its bucket or the free one where it belongs, and what that held when it was looked at."""
    while True:
        slot = buckets[at]
        if slot == ABSENT or stored[slot] == id_:
            return at, slot
        at = 0 if at + 1 == len(buckets) else at + 1


@kernel(reads(np.int32), reads(np.int64), np.int64, reads(np.int64), writes(np.int32), writes(np.int64, 2))
def _find(buckets: Slots, stored: Ints, seed: int, ids: Ints, slots: Slots, scratch: Ints) -> None:
    """In rounds of one bucket for each id still sought, so that all can be fetched ahead, with no branch."""
    sought, places = scratch[0], scratch[1]
    for start in range(0, len(ids), len(sought)):
        count = min(len(sought), len(ids) - start)
        for i in range(count):
            sought[i], places[i] = start + i, _home(buckets, ids[start + i], seed)
        while count:
            left = 0
            for i in range(count):
                prefetch_item(buckets, places[min(i + 4 * AHEAD, count - 1)])
                slots[sought[i]] = slot = buckets[places[i]]
                prefetch_item(stored, slot)
            for i in range(count):
                at, place, slot = sought[i], places[i] + 1, slots[sought[i]]
                sought[left], places[left] = at, place * (place < len(buckets))
                left += (slot != ABSENT) & (stored[max(slot, 0)] != ids[at])
            count = left


@kernel(reads(np.int32), reads(np.bool_), np.int64, np.int64, writes(np.int32))
def _step_back(replaced: Slots, is_erasure: Mask, first: int, used: int, slots: Slots) -> None:
    for i in range(len(slots)):
        slot = slots[i]
        while slot >= used:
            slot = replaced[slot - first]
        slots[i] = ABSENT if slot >= first and is_erasure[slot - first] else slot


@kernel(writes(np.int32), reads(np.int64), np.int64, np.int64, np.int64)
def _publish(buckets: Slots, stored: Ints, seed: int, start: int, stop: int) -> int:
    """Returns how many of these slots' ids are new."""
    new = 0
    for slot in range(start, stop):
        prefetch_item(buckets, _home(buckets, stored[min(slot + 2 * AHEAD, stop - 1)], seed))
        at, earlier = _search(buckets, stored, stored[slot], _home(buckets, stored[slot], seed))
        buckets[at] = slot
        new += earlier == ABSENT
    return new
