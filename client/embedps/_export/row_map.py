"""One unchanging version of a local map from ids to rows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from embedps._calls import batch_kernels
from embedps._calls.blocks import aligned_floats
from embedps._core import packed_rows
from embedps._core.errors import InvalidArgument
from embedps._core.jit import Floats, Ints, Slots, address_of, kernel, reads, writes
from embedps._core.packed_rows import Packed
from embedps._export.row_index import ABSENT, RowIndex

# Changes are appended, until they are this share of the rows. Then all rows are copied once.
_ROOM_SHARE, _LEAST_ROOM = 4, 1024
_MOST_ROWS = 1_500_000_000
_PIECE_VALUES = 1 << 20


class _Storage:
    """What the versions between two copyings share."""

    def __init__(self, ids: Ints, packed: Packed) -> None:
        self.rows, self.room = np.ascontiguousarray(packed), max(len(ids) // _ROOM_SHARE, _LEAST_ROOM)
        self.index = RowIndex(ids, self.room)
        # Memory is taken only where it is written.
        self.tail = np.empty((self.room, packed.shape[1]), np.float32)
        # Slots that any version has taken. Only the newest may append.
        self.used = len(ids)


class RowMap:
    """`ids` and `packed` are kept and never written. The last of a repeated id counts."""

    def __init__(self, ids: Ints, packed: Packed, shape: tuple[int, ...], dtype: str = "float32") -> None:
        if len(ids) > _MOST_ROWS:
            raise InvalidArgument(f"Rows: expected at most {_MOST_ROWS:,} rows, got {len(ids):,}")
        self.shape, self.dtype, self.width = shape, dtype, math.prod(shape)
        self._given: tuple[Ints, Packed] | None = ids, packed
        self._used = len(ids)
        # What is worked out on first need. `cached_property` would have threads wait for each other.
        self._known: dict[str, Any] = {}

    @property
    def _storage(self) -> _Storage:
        if "storage" not in self._known:
            assert self._given is not None
            self._known.setdefault("storage", _Storage(*self._given))
        return self._known["storage"]

    def __len__(self) -> int:
        """Distinct ids. The first call makes the index."""
        count = self._known.get("count")
        return self._storage.index.distinct if count is None else count

    @property
    def ids(self) -> Ints:
        """As they were given, or else ascending."""
        return self.in_order()[0] if self._given is None else self._given[0]

    @property
    def listed(self) -> int:
        """`len(ids)`, without sorting them."""
        return len(self) if self._given is None else len(self._given[0])

    def packed_pieces(self) -> Iterator[tuple[Ints, Packed]]:
        """`ids` with their rows, a few megabytes at a time."""
        for piece in self._pieces(len(self.ids)):
            if self._given is None:
                yield self.ids[piece], self.packed(self.in_order()[1][piece])
            else:
                yield self._given[0][piece], self._given[1][piece]

    def all_packed(self) -> Packed:
        """The row of each of `ids`."""
        return self.packed(self.in_order()[1]) if self._given is None else self._given[1]

    @property
    def values(self) -> Floats:
        """The row of each of `ids`. Narrow rows are widened anew each time, so that they stay small."""
        values = self._known.get("values")
        if values is None:
            values = packed_rows.unpack(self.all_packed(), self.width, self.dtype)
            values = values.reshape(len(self.ids), *self.shape)
            if self.dtype == "float32":
                self._known["values"] = values
        return values

    def _pieces(self, count: int) -> Iterator[slice]:
        step = max(_PIECE_VALUES // max(self.width, 1), 1)
        return (slice(start, start + step) for start in range(0, count, step))

    def find(self, ids: Ints) -> Slots:
        """For flat `ids`: each one's slot, or ABSENT."""
        return self._storage.index.find(ids, self._used)

    def live(self) -> Slots:
        """The slots that count, ascending."""
        if "live" not in self._known:
            slots = np.arange(self._used, dtype=np.int32)
            if len(self) < self._used:
                slots = slots[self.find(self.ids_of(slice(self._used))) == slots]
            self._known["live"] = slots
        return self._known["live"]

    def ids_of(self, slots: Slots | slice) -> Ints:
        return self._storage.index.ids_of(slots)

    def in_order(self) -> tuple[Ints, Slots]:
        """The distinct ids, ascending, with their slots."""
        if "order" not in self._known:
            ids = self.ids_of(self.live())
            order = np.argsort(ids)
            self._known["order"] = ids[order], self.live()[order]
        return self._known["order"]

    def addresses(self, slots: Slots, absent: Floats) -> Ints:
        """Of the packed rows, for as long as this version and `absent` live."""
        storage, addresses = self._storage, np.empty(len(slots), np.int64)
        _locate(storage.rows, storage.tail, absent, slots, addresses)
        return addresses

    def packed(self, slots: Slots, absent: float = 0.0) -> Packed:
        words = self._storage.rows.shape[1]
        out, filler = aligned_floats(len(slots) * words), np.full(words, absent, np.float32)
        in_turn = np.arange(len(slots), dtype=np.int32)
        batch_kernels.gather(self.addresses(slots, filler), in_turn, out.reshape(len(slots), words))
        return out.reshape(len(slots), words)

    def rows(self, slots: Slots, absent: float = 0.0) -> Floats:
        """A new array of (slots, width)."""
        if self.dtype == "float32":
            return self.packed(slots, absent)
        values = packed_rows.unpack(self.packed(slots), self.width, self.dtype)
        if absent:
            values[slots == ABSENT] = absent
        return values

    def as_dtype(self, dtype: str) -> "RowMap":
        if dtype == self.dtype:
            return self
        packed, start = packed_rows.empty(len(self.ids), self.width, dtype), 0
        for ids, piece in self.packed_pieces():
            values = packed_rows.unpack(piece, self.width, self.dtype)
            packed[start : start + len(ids)] = packed_rows.pack(ids, values, dtype)
            start += len(ids)
        return RowMap(self.ids, packed, self.shape, dtype)

    def copy(self) -> "RowMap":
        """With an index and room for changes of its own."""
        return RowMap(self.ids, self.all_packed(), self.shape, self.dtype)

    def changed(self, erased: Ints, other: "RowMap") -> "RowMap":
        """The next version: without `erased`, then with the rows of `other`. Its cost is the change's."""
        other = other.as_dtype(self.dtype)
        slots = other.live()
        ids, erased = other.ids_of(slots), np.unique(erased)
        erased = erased[(self.find(erased) != ABSENT) & (other.find(erased) == ABSENT)]
        storage, touched = self._storage, np.concatenate([ids, erased])
        before, start = self.find(touched), self._used - storage.index.first
        if storage.used != self._used or start + len(touched) > storage.room:
            return self._copied_with(before, other)
        # Taken first: a change that is interrupted has spoilt these slots.
        storage.used += len(touched)
        storage.tail[start : start + len(ids)] = other.packed(slots)
        storage.index.append(touched, np.arange(len(touched)) >= len(ids), self._used)
        return self._version(storage, len(self) + len(ids) - int(np.count_nonzero(before != ABSENT)))

    def _copied_with(self, leaving: Slots, other: "RowMap") -> "RowMap":
        kept = np.zeros(self._used + 1, np.bool_)
        kept[self.live()], kept[leaving] = True, False
        sources = (self, np.flatnonzero(kept).astype(np.int32)), (other, other.live())
        ids = np.concatenate([source.ids_of(slots) for source, slots in sources])
        packed, start = packed_rows.empty(len(ids), self.width, self.dtype), 0
        for source, slots in sources:
            for piece in self._pieces(len(slots)):
                packed[start : start + len(slots[piece])] = source.packed(slots[piece])
                start += len(slots[piece])
        return self._version(RowMap(ids, packed, self.shape, self.dtype)._storage, len(ids))

    def _version(self, storage: _Storage, count: int) -> "RowMap":
        version = RowMap.__new__(RowMap)
        version.shape, version.dtype, version.width = self.shape, self.dtype, self.width
        version._given, version._used = None, storage.used
        version._known = {"storage": storage, "count": count}
        return version


@kernel(reads(np.float32, 2), reads(np.float32, 2), reads(np.float32), reads(np.int32), writes(np.int64))
def _locate(first: Floats, tail: Floats, absent: Floats, slots: Slots, addresses: Ints) -> None:
    size = 4 * first.shape[1]
    starts = address_of(first), address_of(tail) - size * len(first)
    for i in range(len(slots)):
        start = starts[0] if slots[i] < len(first) else starts[1]
        addresses[i] = address_of(absent) if slots[i] == ABSENT else start + size * slots[i]
