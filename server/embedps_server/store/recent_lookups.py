"""The slots that training lookups found, kept for the pushes that follow. No result depends on it."""

from collections import OrderedDict

from xxhash import xxh3_128_intdigest

from embedps._core.jit import Ints, Slots

# A trainer may prefetch, accumulate and push late. Lookups that are never pushed fall out by these bounds.
_LOOKUPS_PER_CLIENT = 8
_MOST_BYTES, _BYTES_PER_LOOKUP = 8 << 20, 400


class RecentLookups:
    def __init__(self, hash_seed: int) -> None:
        self._seed = hash_seed
        # Oldest first. A digest stands for the ids, which take twice the room of their slots.
        self._slots: OrderedDict[tuple[int, int, int], Slots] = OrderedDict()
        self._bytes = 0

    def _key(self, ids: Ints, fence: int) -> tuple[int, int, int]:
        return fence, len(ids), xxh3_128_intdigest(ids.data, self._seed)

    def remember(self, ids: Ints, fence: int, slots: Slots, clients: int) -> None:
        if not len(ids) or (key := self._key(ids, fence)) in self._slots:
            return
        self._slots[key] = slots
        self._bytes += slots.nbytes + _BYTES_PER_LOOKUP
        while self._bytes > _MOST_BYTES or len(self._slots) > _LOOKUPS_PER_CLIENT * clients:
            self._forget(self._slots.popitem(last=False)[1])

    def recall(self, ids: Ints, fence: int) -> Slots | None:
        """The slots that these very ids had at that fence, once. One that has changed hands is fenced."""
        slots = self._slots.pop(self._key(ids, fence), None)
        if slots is not None:
            self._forget(slots)
        return slots

    def _forget(self, slots: Slots) -> None:
        self._bytes -= slots.nbytes + _BYTES_PER_LOOKUP
