"""Other libraries' arrays, whose masks and type tags `np.asarray` would drop.

None of the libraries is imported here: whoever holds one of their arrays has done that.
"""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from embedps._core.errors import InvalidArgument

_SINGLE_VALUES = int | float | str | bytes | np.generic


def unwrapped(values: Any, path: str) -> Any:
    """What `np.asarray` reads with its meaning intact. A null is refused."""
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(values, arrow.Array | arrow.ChunkedArray | arrow.Table | arrow.RecordBatch):
        return _from_arrow(values, path)
    if _has_nulls(values):
        raise InvalidArgument(
            f"{path}: found a null in this {type(values).__name__}; fill or drop nulls first"
        )
    return values


def check_items(items: Sequence[Any], depth: int, path: str) -> None:
    """As `unwrapped`, for the arrays inside lists that nest `depth` deep."""
    for _ in range(depth):
        kinds = {kind for kind in set(map(type, items)) if not issubclass(kind, _SINGLE_VALUES)}
        lists = {kind for kind in kinds if issubclass(kind, list | tuple)}
        if others := kinds - lists - {np.ndarray}:
            for item in items:
                if type(item) in others:
                    unwrapped(item, path)
        if not lists:
            return
        items = list(itertools.chain.from_iterable(item for item in items if type(item) in lists))


def has_boolean_column(values: Any) -> bool:
    """Beside integers, Arrow's and Polars' booleans would pass for 0 and 1."""
    schema = getattr(values, "schema", None)
    kinds = schema.values() if isinstance(schema, Mapping) else getattr(schema, "types", ())
    return any(str(kind) in ("bool", "Boolean", "extension<arrow.bool8>") for kind in kinds)


def _from_arrow(values: Any, path: str) -> Any:
    from embedps._core import arrow

    if not hasattr(values, "schema"):
        return arrow.to_numpy(values, path)
    for field in values.schema:
        arrow.check_field(field, path)
    columns = [arrow.to_numpy(column, path) for column in values.columns]
    return np.stack(columns, axis=1) if columns else values


def _has_nulls(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        # As booleans, since a structured array has a structured mask.
        return hasattr(values, "mask") and bool(np.ascontiguousarray(values.mask).view(bool).any())
    library = type(values).__module__.partition(".")[0]
    if library == "pandas":
        columns = [column for _, column in values.items()] if hasattr(values, "columns") else [values]
        return any(map(_pandas_has_nulls, columns))
    if library == "polars":
        return any(map(_polars_has_nulls, values.get_columns() if hasattr(values, "columns") else [values]))
    return False


def _pandas_has_nulls(column: Any) -> bool:
    # In a column of a NumPy type, NaN is a number as it is in NumPy.
    return hasattr(getattr(column, "dtype", None), "na_value") and bool(column.isna().any())


def _polars_has_nulls(column: Any) -> bool:
    if not hasattr(column, "has_nulls"):
        return False
    is_fixed_size_list = bool(len(column) and getattr(column.dtype, "size", 0))
    return column.has_nulls() or (is_fixed_size_list and _polars_has_nulls(column.explode()))
