"""Records to and from Arrow. pyarrow is imported on first use, since trainers seldom need it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.errors import InvalidArgument
from embedps.schema._check import check_record
from embedps.schema._field import Field, Scalar, check_limits, join
from embedps.schema._list import List, Map, is_map_entry
from embedps.schema._struct import Struct


def from_arrow(data: Any) -> Any:
    """The record for an Arrow table, record batch or array, sharing its memory where possible.

    Tables and structs become a `Struct`, lists a `List`, maps a `Map`, and fixed-size lists of plain
    values a `Scalar` with a shape. A null list is empty; any other null is refused.
    """
    import pyarrow as pa

    from embedps._core.arrow import check_field

    if isinstance(data, pa.Table | pa.RecordBatch):
        for field in data.schema:
            check_field(field, field.name)
        return _read_struct(data.schema.names, data, "", 0)
    if not isinstance(data, pa.Array | pa.ChunkedArray):
        if not hasattr(data, "__arrow_c_stream__"):
            raise InvalidArgument(f"from_arrow: expected an Arrow table or array, got {type(data).__name__}")
        try:
            data = pa.chunked_array(data)
        except pa.ArrowException as error:
            raise InvalidArgument(f"from_arrow: cannot read this {type(data).__name__}: {error}") from error
    return _read(data, "", 0)


def _read(array: Any, path: str, depth: int) -> Field:
    import pyarrow as pa

    from embedps._core.arrow import decoded, refuse_nulls

    check_limits(depth=depth)
    array = decoded(array, path or "array")
    if isinstance(array, pa.MapArray):
        entries = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
        keys, values = entries.flatten().flatten()
        return Map(
            _read(keys, join(path, "values:keys"), depth + 2),
            _read(values, join(path, "values:values"), depth + 2),
            lengths_blob=_lengths(entries),
        )
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.ListViewArray | pa.LargeListViewArray):
        return List(_read(array.flatten(), join(path, "values"), depth + 1), _lengths(array))
    refuse_nulls(array, path or "array")
    if isinstance(array, pa.StructArray):
        return _read_struct(array.type.names, array.flatten(), path, depth)
    if isinstance(array, pa.FixedSizeListArray):
        items = _read(array.flatten(), path, depth + 1)
        if not isinstance(items, Scalar):
            return List(items, _lengths(array))
        blob = items.get()
        return Scalar(items.dtype.base, blob.reshape(len(array), array.type.list_size, *blob.shape[1:]))
    return _read_leaf(array, path)


def _read_struct(names: Sequence[str], columns: Any, path: str, depth: int) -> Struct:
    check_limits(fields=len(names))
    children, width = [], 0
    for position, name in enumerate(names):
        child = _read(columns[position], join(path, name), depth + 1)
        width += child._width
        check_limits(fields=width)
        children.append((name, child))
    return Struct(*children)


def _read_leaf(array: Any, path: str) -> Scalar:
    import pyarrow as pa

    if isinstance(array, pa.NullArray):  # what Arrow infers for the items of lists that are all empty
        return Scalar(np.int64, [])
    if isinstance(array, pa.StringArray | pa.LargeStringArray | pa.StringViewArray):
        return Scalar(str, array.to_numpy(zero_copy_only=False))
    if array.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return Scalar(bytes, array.to_numpy(zero_copy_only=False))
    if pa.types.is_primitive(array.type):
        blob = array.to_numpy(zero_copy_only=False)
        if blob.dtype != object:
            return Scalar(blob.dtype, blob)
    raise InvalidArgument(f"{path or 'array'}: a record cannot hold Arrow's {array.type}; cast it first")


def _lengths(lists: Any) -> NDArray[Any]:
    return lists.value_lengths().fill_null(0).to_numpy()


def to_arrow(record: Field) -> Any:
    """A `Struct` as an Arrow table, any other field as an array.

    Metadata and `_evicted_values` belong to no row, and are left out.
    """
    import pyarrow as pa

    check_record(record)
    if isinstance(record, Struct):
        return pa.table(_write_children(record, ""), names=list(record.fields))
    return _write(record, "", 0)


def _write(field: Field, path: str, count: int) -> Any:
    """`count` is the number of items, which an empty struct cannot tell by itself."""
    import pyarrow as pa

    if isinstance(field, Scalar):
        return _write_leaf(field, path)
    if isinstance(field, List):
        offsets = np.concatenate(([0], np.cumsum(field.lengths.get().astype(np.int64))))
        items = _write(field.items, join(path, "values"), int(offsets[-1]))
        if offsets[-1] >= 2**31:
            return pa.LargeListArray.from_arrays(offsets, items)
        if is_map_entry(field.items):
            return pa.MapArray.from_arrays(offsets.astype(np.int32), *items.flatten())
        return pa.ListArray.from_arrays(offsets.astype(np.int32), items)
    if not field._children:
        return pa.repeat(pa.scalar({}, pa.struct([])), count)
    return pa.StructArray.from_arrays(_write_children(field, path, count), names=list(field._children))


def _write_children(struct: Field, path: str, count: int = 0) -> list[Any]:
    counts = {
        join(path, name): len(np.atleast_1d(next(child._leaves())[1].get()))
        for name, child in struct._children.items()
        if child.field_names()
    }
    first, count = next(iter(counts.items()), (path, count))
    for name, found in counts.items():
        if found != count:
            raise InvalidArgument(f"{name}: expected {count} items, as {first} has, got {found}")
    return [_write(child, join(path, name), count) for name, child in struct._children.items()]


def _write_leaf(leaf: Scalar, path: str) -> Any:
    import pyarrow as pa

    blob = np.atleast_1d(leaf.get())
    flat = blob.reshape(-1)
    text_type = {"U": pa.string(), "S": pa.binary()}.get(leaf.dtype.base.kind)
    try:
        array = pa.array(flat.astype(object) if flat.dtype.kind in "UST" else flat, text_type)
    except pa.ArrowException as error:
        raise InvalidArgument(f"{path or 'record'}: Arrow cannot hold this blob: {error}") from error
    for axis in reversed(range(1, blob.ndim)):
        list_type = pa.list_(array.type, blob.shape[axis])
        array = pa.Array.from_buffers(list_type, math.prod(blob.shape[:axis]), [None], children=[array])
    return array
