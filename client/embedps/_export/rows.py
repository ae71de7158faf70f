"""Exported rows, which are also a local map for serving."""

import math
import numbers
import os
import threading
import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from embedps._calls.inputs import read_ids
from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_array, as_ids
from embedps._core.jit import Floats, Ints
from embedps._core.locking import under_lock
from embedps._export.cursors import Chunk, check_belongs
from embedps._export.local_lookup import LocalLookup
from embedps._export.nearest import nearest
from embedps._export.row_index import ABSENT
from embedps._export.row_map import RowMap

_NAMED_DEFAULTS = {"zeros": 0.0, "ones": 1.0}


class Rows:
    """Ids with their rows: an export, a delta, or a map that follows a table through `apply`.

    `values` has shape `ids.shape + row shape`. Contiguous int64 and float32 arrays are kept, not copied, and
    never written. Of a repeated id, the last row counts. `get` reads an absent id as `default`: "zeros",
    "ones", a number, or the initializer `Zeros`, `Ones` or `Constant`.

    `erased` lists ids to remove before the rows are put. `full` says that these are a whole table's rows
    and not a delta; `continues`, that they are a later chunk of an export, adding to the chunks before.
    `cursor` is what `table.export(since=...)` takes to give the next delta, and `since` what this delta was
    given.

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
        since: str | None = None,
    ) -> None:
        ids = as_ids(ids, "Rows: ids")
        values = _as_values(values, ids.shape)
        flat = values.reshape(len(values), math.prod(values.shape[1:]))
        self._map = RowMap(ids.reshape(-1), flat, values.shape[1:])
        self._default = _as_default(default)
        self._applying = threading.RLock()
        self.erased: Ints = (
            np.empty(0, np.int64) if erased is None else as_ids(erased, "Rows: erased").ravel()
        )
        self.full = bool(full)
        self.cursor = cursor
        self.continues = bool(continues)
        self.since = since
        # Set for a chunk of `export_chunks`, and for rows that have taken some of those and not the last.
        self._chunk: Chunk | None = None

    @classmethod
    def _of(cls, rows: RowMap, chunk: Any = None, since: str | None = None, **attributes: Any) -> Self:
        made = cls(**cls._given(rows), **attributes)
        made._chunk, made.since = chunk and Chunk(*chunk), since
        if cls is Rows:
            made._map = rows
        return made

    @classmethod
    def _given(cls, rows: RowMap) -> dict[str, Any]:
        """A subclass's constructor may have a use for the ids and values."""
        return {"ids": [], "values": []} if cls is Rows else {"ids": rows.ids, "values": rows.values}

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
        return self._map.shape

    @property
    def dtype(self) -> str:
        """How the rows are kept: "float32", "float16" or "int8". They are always given as float32."""
        return self._map.dtype

    @property
    def default_value(self) -> float:
        """What `get` fills an absent id's row with."""
        return self._default

    def get(self, ids: Any) -> Floats:
        """A new array of shape `ids.shape + value_shape` with the row of each id, or the default."""
        ids, rows = as_ids(ids), self._map
        return rows.rows(rows.find(ids.reshape(-1)), self._default).reshape(ids.shape + rows.shape)

    __getitem__ = get
    __iter__ = None  # or Python would iterate by asking for ids 0, 1, 2... for ever

    def lookup(self, ids: Any, pooling: str | None = None) -> LocalLookup:
        """As `table.lookup(ids, pooling=pooling, train=False)`, with the default for an absent id."""
        return LocalLookup(self._map, read_ids(ids, "ids", pooling), self._default)

    def nearest(self, queries: Any, k: int, metric: str = "dot") -> tuple[Ints, Floats]:
        """For each query, the ids and scores of the `k` best rows, or of all if they are fewer, best first.

        A query is shaped like a row. `metric` is "dot" or "cosine". Every row is scored, in bounded memory.
        """
        return nearest(self._map, queries, k, metric)

    def contains(self, ids: Any) -> NDArray[np.bool_]:
        """Whether each id has a row, in the shape of `ids`."""
        ids = as_ids(ids)
        return (self._map.find(ids.reshape(-1)) != ABSENT).reshape(ids.shape)

    def __contains__(self, id_: int) -> bool:
        return bool(self.contains(id_))

    def __len__(self) -> int:
        """The number of distinct ids, which takes the index; `len(rows.ids)` does not."""
        return len(self._map)

    def get_keys(self) -> Ints:
        """The distinct ids, ascending."""
        return self._map.in_order()[0].copy()

    def get_values(self) -> Floats:
        """The rows, in id order."""
        return self.get_data()[1]

    def get_data(self) -> tuple[Ints, Floats]:
        """`(get_keys(), get_values())`, both of one instant."""
        rows = self._map
        keys, slots = rows.in_order()
        return keys.copy(), rows.rows(slots).reshape(len(keys), *rows.shape)

    def apply(self, delta: "Rows") -> None:
        """Remove `delta.erased`, put its rows and take its cursor. A full export replaces everything.

        Applied to a delta, the result is one delta that does the work of both. A delta or a chunk that does
        not follow on from these rows is refused.
        """
        if not isinstance(delta, Rows):
            raise InvalidArgument(f"Rows.apply: expected Rows, got {type(delta).__name__}")
        under_lock(self._applying, self._apply, delta)

    def _apply(self, delta: "Rows") -> None:
        rows, change = self._map, delta._map
        if delta.full and not delta.continues:
            rows = change.copy()
            len(rows)  # so that no reader waits for the index
            self._map, self.erased, self.full, self.cursor = rows, self.erased[:0], True, delta.cursor
            self.since, self._chunk = None, None if delta.cursor else delta._chunk
            return
        self._check_follows(delta)
        if _is_blank(rows):  # Rows([], []) learns its row shape here
            rows = RowMap(rows.ids, change.all_packed()[:0], change.shape, change.dtype)
        if _is_blank(change):
            change = RowMap(change.ids, np.empty((0, rows.width), np.float32), rows.shape)
        if change.shape != rows.shape:
            raise InvalidArgument(
                f"Rows.apply: expected rows of shape {self.value_shape}, got {delta.value_shape}"
            )
        is_first = not self.full and self.cursor is None and self.since is None
        self._map = rows = rows.changed(delta.erased, change)
        if not self.full:
            erased = np.union1d(self.erased, delta.erased)
            self.erased = erased[rows.find(erased) == ABSENT]
            self.since = delta.since if is_first else self.since
        self._chunk = None if delta.cursor else delta._chunk or self._chunk
        if delta.cursor is not None:
            self.cursor = delta.cursor

    def _check_follows(self, delta: "Rows") -> None:
        own, its = self._chunk, delta._chunk
        if delta.continues and its is not None:
            if own is None or its[:2] != (own.export, own.number + 1):
                raise InvalidArgument(
                    f"Rows.apply: got chunk {its.number} of an export, but not just after the one before it; "
                    "nothing was changed"
                )
        elif self.cursor is not None:
            check_belongs(self.cursor, delta.since, delta.cursor or (its and its.end), "Rows.apply")
        elif delta.since is not None and own is not None:
            raise InvalidArgument(
                "Rows.apply: got a delta before an export's last chunk; nothing was changed"
            )
        elif delta.since is not None and self.full:
            warnings.warn(
                "Rows.apply: these rows have no cursor, so nothing says that the delta follows on from them",
                RuntimeWarning,
                stacklevel=5,
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Parquet file with the columns `id` and `embedding`, replacing `path` atomically."""
        from embedps._export.parquet import write_export

        write_export(path, [self._snapshot()])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. Any other Parquet file with those two columns reads as a full export."""
        from embedps._export.parquet import read_export

        return cls._of(**read_export(path))

    def _attributes(self) -> dict[str, Any]:
        """The arguments of `_of`, all of one instant."""
        return under_lock(self._applying, self._current_attributes)

    def _current_attributes(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("erased", "full", "cursor", "continues", "since")}
        return {"rows": self._map, "chunk": self._chunk, "default": self._default, **state}

    def _snapshot(self) -> "Rows":
        """Only to be read: it shares the room for changes."""
        return Rows._of(**self._attributes())

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = self._attributes()
        rows, chunk, since = map(attributes.pop, ("rows", "chunk", "since"))
        state = {"chunk": chunk and tuple(chunk), "since": since}
        # Pickles name the public class alone.
        if type(self) is Rows:
            state["packed"] = rows.ids, rows.all_packed(), rows.shape, rows.dtype
        return partial(type(self), **self._given(rows), **attributes), (), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._chunk, self.since = state["chunk"] and Chunk(*state["chunk"]), state["since"]
        if "packed" in state:
            self._map = RowMap(*state["packed"])

    def __repr__(self) -> str:
        kind = "full" if self.full else f"delta with {len(self.erased)} erased"
        rows, narrow = self._map, "" if self.dtype == "float32" else f", {self.dtype}"
        return f"Rows({rows.listed} of shape {rows.shape}, {kind}{narrow})"


def _is_blank(rows: RowMap) -> bool:
    return not rows.shape and not rows.listed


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
