"""Exported rows, which are also a local map for serving."""

import numbers
import os
import threading
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidArgument
from ._ids import as_array, as_ids
from ._jit import Floats, Ints
from ._row_map import RowMap

_NAMED_DEFAULTS = {"zeros": 0.0, "ones": 1.0}


class Rows:
    """Ids with their rows: an export, a delta, or a map that follows a table through `apply`.

    `values` has shape `ids.shape + row shape`. Arrays of int64 and float32 are kept, not copied, and
    never written. Of a repeated id, the last row counts. `get` reads an absent id as `default`: "zeros",
    "ones", a number, or the initializer `Zeros`, `Ones` or `Constant`.

    `erased` lists ids to remove before the rows are put. `full` says that these are a whole table's rows
    and not a delta; `continues`, that they are a later chunk of an export, adding to the chunks before.
    `cursor` is what `table.export(since=...)` takes to give the next delta.

    While one thread is in `apply`, a call in another sees the rows before it or after, never a mix.
    """

    def __init__(
        self,
        ids: Any,
        values: Any,
        default: Any = "zeros",
        *,
        erased: Any = None,
        full: bool = True,
        cursor: str | None = None,
        continues: bool = False,
    ) -> None:
        ids = as_ids(ids, "Rows: ids")
        self._map = RowMap(ids.reshape(-1), _as_values(values, ids.shape))
        self._default = _as_default(default)
        self._applying = threading.Lock()
        self.erased: Ints = (
            np.empty(0, np.int64) if erased is None else as_ids(erased, "Rows: erased").ravel()
        )
        self.full = bool(full)
        self.cursor = cursor
        self.continues = bool(continues)

    @property
    def ids(self) -> Ints:
        """The ids, shape `(n,)`, as they were given; ascending once a delta was applied."""
        return self._map.ids

    @property
    def values(self) -> Floats:
        """The row of each of `ids`, shape `(n,) + value_shape`."""
        return self._map.values

    @property
    def value_shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self._map.buffer.shape[1:]

    @property
    def default_value(self) -> float:
        """What `get` fills an absent id's row with."""
        return self._default

    def get(self, ids: Any) -> Floats:
        """A new array of shape `ids.shape + value_shape` with the row of each id, or the default."""
        ids, rows = as_ids(ids), self._map
        shape = ids.shape + rows.buffer.shape[1:]
        ranks, found = rows.find(ids.reshape(-1))
        if not found.any():
            return np.full(shape, self._default, np.float32)
        values = rows.buffer[rows.index[1].take(ranks, mode="clip")]
        values[~found] = self._default
        return values.reshape(shape)

    __getitem__ = get
    __iter__ = None  # or Python would iterate by asking for ids 0, 1, 2... for ever

    def contains(self, ids: Any) -> NDArray[np.bool_]:
        """Whether each id has a row, in the shape of `ids`."""
        ids = as_ids(ids)
        return self._map.find(ids.reshape(-1))[1].reshape(ids.shape)

    def __contains__(self, id_: int) -> bool:
        return bool(self.contains(id_))

    def __len__(self) -> int:
        """The number of distinct ids, which takes the index; `len(rows.ids)` does not."""
        return len(self._map.index[0])

    def get_keys(self) -> Ints:
        """The distinct ids, ascending."""
        return self._map.index[0].copy()

    def get_values(self) -> Floats:
        """The rows, in id order."""
        rows = self._map
        return rows.buffer[rows.index[1]]

    def get_data(self) -> tuple[Ints, Floats]:
        """`(get_keys(), get_values())`, both of one instant."""
        rows = self._map
        keys, slots = rows.index
        return keys.copy(), rows.buffer[slots]

    def apply(self, delta: "Rows") -> None:
        """Remove `delta.erased`, put its rows and take its cursor. A full export replaces everything.

        Applied to a delta, the result is one delta that does the work of both.
        """
        if not isinstance(delta, Rows):
            raise InvalidArgument(f"Rows.apply: expected Rows, got {type(delta).__name__}")
        with self._applying:
            rows, change = self._map, delta._map
            if delta.full and not delta.continues:
                rows = RowMap(change.ids, change.values)  # never share the other map's spare room
                _ = rows.index  # so that no reader waits for the sort
                self._map, self.erased, self.full, self.cursor = rows, self.erased[:0], True, delta.cursor
                return
            if rows.buffer.shape == (0,):  # Rows([], []) learns its row shape here
                rows = RowMap(rows.ids, np.empty((0, *delta.value_shape), np.float32))
            if change.buffer.shape == (0,):
                change = RowMap(change.ids, rows.buffer[:0])
            if change.buffer.shape[1:] != rows.buffer.shape[1:]:
                raise InvalidArgument(
                    f"Rows.apply: expected rows of shape {self.value_shape}, got {delta.value_shape}"
                )
            self._map = rows = rows.changed(delta.erased, change)
            if not self.full:
                erased = np.union1d(self.erased, delta.erased)
                self.erased = erased[~rows.find(erased)[1]]
            if delta.cursor is not None:
                self.cursor = delta.cursor

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Parquet file with the columns `id` and `embedding`, replacing `path` atomically."""
        from ._parquet import write_export

        write_export(path, [self._snapshot()])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. Any other Parquet file with those two columns reads as a full export."""
        from ._parquet import read_export

        return cls(**read_export(path))

    def _arguments(self) -> dict[str, Any]:
        with self._applying:
            state = {name: getattr(self, name) for name in ("erased", "full", "cursor", "continues")}
            return {"ids": self.ids, "values": self.values, "default": self._default, **state}

    def _snapshot(self) -> "Rows":
        return Rows(**self._arguments())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._arguments()), ()

    def __repr__(self) -> str:
        kind = "full" if self.full else f"delta with {len(self.erased)} erased"
        return f"Rows({len(self.ids)} of shape {self.value_shape}, {kind})"


def _as_values(values: Any, ids_shape: tuple[int, ...]) -> Floats:
    array = as_array(values, "Rows: values")
    if array.dtype.kind not in "fiu":
        raise InvalidArgument(f"Rows: values: expected numbers, got {array.dtype}")
    if array.shape[: len(ids_shape)] != ids_shape:
        raise InvalidArgument(f"Rows: expected a row for each of {ids_shape} ids, got shape {array.shape}")
    shape = (int(np.prod(ids_shape)), *array.shape[len(ids_shape) :])
    return array.astype(np.float32, copy=False).reshape(shape)


def _as_default(default: Any) -> float:
    value = _NAMED_DEFAULTS.get(default) if isinstance(default, str) else getattr(default, "value", default)
    if not isinstance(value, numbers.Real):
        raise InvalidArgument(
            f'Rows: expected "zeros", "ones", a number or a constant initializer as default, got {default!r}'
        )
    return float(value)
