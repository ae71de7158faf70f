"""Ragged fields: all lists' items end to end, and each list's length."""

from typing import Any, cast

import numpy as np

from embedps.schema._field import Field, Scalar, as_field, filled
from embedps.schema._struct import Struct

EVICTED = "_evicted_values"


class List(Field):
    """A list per item. `[[4, 5], [], [6]]` has `lengths` `[2, 0, 1]` (int32) and `values` `[4, 5, 6]`.

    `values` is any field, or a dtype. The children of a struct in a list are attributes of the list too.
    """

    _kind = "list"

    def __init__(self, values: Any, lengths_blob: Any = None) -> None:
        self._adopt({"lengths": _leaf(np.int32, lengths_blob, "lengths"), "values": as_field(values)})

    @property
    def lengths(self) -> Scalar:
        return cast(Scalar, self._children["lengths"])

    @property
    def items(self) -> Any:
        """The child `values`, whatever it is: for a map, the struct of keys and values."""
        return self._children["values"]

    value = items

    @property
    def values(self) -> Any:
        """The same as `items`, except that for a map it is the map's values."""
        return self.items["values"] if is_map_entry(self.items) else self.items

    def _find(self, path: str) -> Field | None:
        field = super()._find(path)
        return self.items._find(path) if field is None and isinstance(self.items, Struct) else field

    def __getitem__(self, path: str) -> Any:
        if not isinstance(path, str):
            raise TypeError(f"a List is indexed by name or path, got {type(path).__name__}")
        field = self._find(path)
        if field is None:
            raise KeyError(f"no field {path!r} among {self.field_names()}")
        return field

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._find(path) is not None

    def __getattr__(self, name: str) -> Any:
        field = self._find(name) if self._children else None  # none yet while being unpickled
        if field is None:
            raise AttributeError(f"no field {name!r} among {self.field_names()}")
        return field


class Map(List):
    """A list of `Struct(keys, values)`, with `.keys` and `.values` for those two."""

    def __init__(self, keys: Any, values: Any, *, lengths_blob: Any = None) -> None:
        super().__init__(Struct(("keys", keys), ("values", values)), lengths_blob)


class ListWithEvicted(List):
    """A list of ids with a third child, `_evicted_values`: evicted ids (int64), as many as there are."""

    def __init__(self, values: Any, lengths_blob: Any = None, evicted_values: Any = None) -> None:
        super().__init__(values, lengths_blob)
        self._adopt({**self._children, EVICTED: _leaf(np.int64, evicted_values, EVICTED)})

    @property
    def evicted_values(self) -> Scalar:
        """The same as `_evicted_values`."""
        return cast(Scalar, self._children[EVICTED])


def is_map_entry(field: Field) -> bool:
    return isinstance(field, Struct) and list(field._children) == ["keys", "values"]


def _leaf(dtype: type, blob_or_leaf: Any, name: str) -> Field:
    if not isinstance(blob_or_leaf, Field):
        return filled(dtype, blob_or_leaf, name)
    if not isinstance(blob_or_leaf, Scalar):
        raise TypeError(f"{name}: expected an array or a Scalar, got a {type(blob_or_leaf).__name__}")
    return as_field(blob_or_leaf)
