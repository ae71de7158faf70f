"""Which columns of somebody else's Parquet file are the ids and the rows. In doubt, the user is asked."""

import re
from typing import Any

import pyarrow as pa

from embedps._core.arrow import is_whole_decimal
from embedps._core.errors import InvalidArgument
from embedps._core.parquet import has_fractions, item_type

_UNNAMED_INDEX = "__index_level_0__"
_ID_LIKE = re.compile(r"(?:^|[_ .-])(?i:id|key)s?$|[a-z](?:Id|ID)s?$")
_SPARK_VECTOR = ["type", "size", "indices", "values"]


def range_indexes(schema: pa.Schema) -> dict[str, range]:
    """pandas keeps an index of evenly spaced integers in the footer, not in a column."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    return {
        str(index["name"] or _UNNAMED_INDEX): range(index["start"], index["stop"], index["step"])
        for index in indexes
        if isinstance(index, dict) and index["name"] not in schema.names
    }


def is_spark_vector(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.names == _SPARK_VECTOR)


def _item_type(kind: pa.DataType) -> pa.DataType | None:
    return item_type(kind.field("values").type if is_spark_vector(kind) else kind)


def _is_integer(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_integer(kind) or is_whole_decimal(kind)


def listed(names: Any) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:12]) + (f" and {len(shown) - 12} more" if len(shown) > 12 else "")


def choose_columns(
    schema: pa.Schema, where: str, id_column: str | None, embedding_column: str | None
) -> tuple[str, str]:
    """The two names, checked. One that is None is worked out."""
    kinds = dict(zip(schema.names, schema.types, strict=True))
    kinds |= dict.fromkeys(range_indexes(schema), pa.int64())
    if embedding_column is None:
        embedding_column = _guess_embeddings(kinds, where)
    if id_column is None:
        id_column = _guess_ids(kinds, _UNNAMED_INDEX in schema.names, where)
    for name in (id_column, embedding_column):
        if name not in kinds:
            raise InvalidArgument(f"{where} has no column {name!r}, only {listed(kinds)}")
        if schema.names.count(name) > 1:
            raise InvalidArgument(f"{where} has several columns named {name!r}")
    if not _is_integer(kind := kinds[id_column]):
        cause = (
            "pandas stores integers as floats once one is missing"
            if pa.types.is_floating(kind)
            else "embedps.hash_ids turns text into ids"
        )
        raise InvalidArgument(
            f"{where}: expected integer ids in column {id_column!r}, got {kind} ({cause}); "
            "--id-column names another"
        )
    item = _item_type(kinds[embedding_column])
    if item is None or not (has_fractions(item) or _is_integer(item)):
        raise InvalidArgument(
            f"{where}: expected lists of numbers in column {embedding_column!r}, got "
            f"{kinds[embedding_column]}; --embedding-column names another"
        )
    return id_column, embedding_column


def _guess_embeddings(kinds: dict[str, pa.DataType], where: str) -> str:
    if "embedding" in kinds:
        return "embedding"
    found = [name for name, kind in kinds.items() if has_fractions(_item_type(kind))]
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"{listed(found)} all hold lists of floats"
    else:
        cause = f"none of {listed(kinds)} holds lists of floats"
    raise InvalidArgument(
        f"{where}: cannot tell which column has the rows: {cause}; name it with --embedding-column"
    )


def _guess_ids(kinds: dict[str, pa.DataType], has_stored_index: bool, where: str) -> str:
    if "id" in kinds:
        return "id"
    # An index without a name is usually what filtering or sorting left of the row numbers.
    scalars = [
        n for n, kind in kinds.items() if _item_type(kind) is None and not n.startswith("__index_level_")
    ]
    integers = [name for name in scalars if _is_integer(kinds[name])]
    others = [name for name in scalars if name not in integers]
    if not scalars and has_stored_index:
        return _UNNAMED_INDEX
    id_like = list(filter(_ID_LIKE.search, scalars))
    if len(integers) == 1 and (not others or id_like == integers):
        return integers[0]
    if not integers and len(id_like) == 1:
        return id_like[0]  # To be refused for its type, which is the cause.
    if len(integers) > 1:
        cause = f"{listed(integers)} all hold integers"
    elif integers:
        cause = f"only {integers[0]!r} holds integers, but the ids might be in {listed(others)}"
    else:
        cause = "no column holds integers" + (" (embedps.hash_ids turns text into ids)" if others else "")
    index = (
        f" (pandas's index is {_UNNAMED_INDEX})"
        if _UNNAMED_INDEX in kinds and (has_stored_index or not integers)
        else ""
    )
    raise InvalidArgument(
        f"{where}: cannot tell which column has the ids: {cause}; name it with --id-column{index}"
    )
