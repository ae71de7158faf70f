"""One unchanging version of a local map from ids to rows."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ._jit import Floats, Ints


class RowMap:
    """Rows in the order given, where the last of a repeated id counts. Sorts its ids on first need."""

    def __init__(self, ids: Ints, buffer: Floats) -> None:
        self.ids = ids
        self.buffer = buffer
        # Rows of `buffer` from `_used` on are spare: only the next version may write them.
        self._used = len(buffer)

    @property
    def values(self) -> Floats:
        """The row of each of `ids`."""
        return self.buffer

    @property
    def index(self) -> tuple[Ints, Ints]:
        """The distinct ids, ascending, and the position of each one's row in `buffer`."""
        if "_index" not in self.__dict__:
            self._index = _sort(self.ids)
        return self._index

    def find(self, ids: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """For flat `ids`: where each is, or would go, in the index, and whether it is there."""
        keys, _ = self.index
        ranks = np.searchsorted(keys, ids)
        found = keys.take(ranks, mode="clip") == ids if len(keys) else np.zeros(len(ids), bool)
        return ranks, found

    def changed(self, erased: Ints, other: "RowMap") -> "RowMap":
        """The next version: without `erased`, then with the rows of `other`.

        New rows go into spare room, so this version stays as it is for those who are reading it, and
        the rows are copied only when the room runs out. Call it on the newest version only.
        """
        keys, slots = self.index
        new_keys, new_slots = other.index
        ranks, found = self.find(np.concatenate([erased, new_keys]))
        keep = np.ones(len(keys), bool)
        keep[ranks[found]] = False
        keys, slots = keys[keep], slots[keep]

        buffer, start = self.buffer, self._used
        if start + len(new_keys) > len(buffer):
            start, rows = len(keys), len(keys) + len(new_keys)
            buffer = np.empty((rows + rows // 4, *buffer.shape[1:]), np.float32)
            np.take(self.buffer, slots, axis=0, out=buffer[:start], mode="clip")  # "raise" would copy twice
            slots = np.arange(start)
        stop = start + len(new_keys)
        buffer[start:stop] = other.buffer[new_slots]
        places = np.searchsorted(keys, new_keys)
        keys, slots = np.insert(keys, places, new_keys), np.insert(slots, places, np.arange(start, stop))
        return _ScatteredRowMap(keys, slots, buffer, stop)


class _ScatteredRowMap(RowMap):
    """Sorted ids, whose rows lie among outdated ones."""

    def __init__(self, keys: Ints, slots: Ints, buffer: Floats, used: int) -> None:
        super().__init__(keys, buffer)
        self._index = keys, slots
        self._used = used

    @cached_property
    def values(self) -> Floats:
        return self.buffer[self._index[1]]


def _sort(ids: Ints) -> tuple[Ints, Ints]:
    slots = np.argsort(ids)
    keys = ids[slots]
    differs = keys[1:] != keys[:-1]
    if differs.all():
        return keys, slots
    starts = np.flatnonzero(np.concatenate(([True], differs)))
    return keys[starts], np.maximum.reduceat(slots, starts)
