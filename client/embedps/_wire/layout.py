"""A record's columns in a buffer, placed and checked by the record's schema."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedps import schema
from embedps._errors import InvalidArgument
from embedps._jit import Bytes
from embedps.v1 import shard_pb2

Arrays = list[NDArray[Any]]


def aligned(size: int) -> int:
    """Rounded up to a cache line."""
    return size + 63 & ~63


def split(values: NDArray[Any], lengths: Iterable[int]) -> Arrays:
    """Consecutive views of these lengths."""
    views, start = [], 0
    for length in lengths:
        views.append(values[start : start + length])
        start += length
    return views


class _Leaf(NamedTuple):
    name: str
    dtype_name: str
    dtype: np.dtype[Any]
    item_shape: list[int]
    item_bytes: int


class Layout:
    """One schema, flattened once so that each call costs only a few steps per column.

    Arrays come and go flat: a column of `n` rows of `w` values is one array of `n * w`.
    """

    def __init__(self, record: schema.Struct) -> None:
        self.record = record
        self._leaves = []
        for name, kind in zip(record.field_names(), record.field_types(), strict=True):
            dtype_name = "bfloat16" if kind.base == np.uint16 else kind.base.name
            self._leaves.append(_Leaf(name, dtype_name, kind.base, list(kind.shape), kind.itemsize))
        # In a record's flat form a list's values follow its lengths.
        self._lists = [i for i, leaf in enumerate(self._leaves) if leaf.name.endswith(":lengths")]

    def size(self, sizes: Sequence[int]) -> int:
        """The bytes needed for columns with these numbers of values."""
        return sum([aligned(n * leaf.dtype.itemsize) for n, leaf in zip(sizes, self._leaves, strict=True)])

    def place(self, sizes: Sequence[int], buffer: Bytes, columns: Any) -> Arrays:
        """Describe the columns in the repeated field `columns`, and return their places in `buffer`."""
        arrays, offset = [], 0
        for size, (name, dtype_name, dtype, item_shape, item_bytes) in zip(sizes, self._leaves, strict=True):
            used = size * dtype.itemsize
            end = offset + aligned(used)
            columns.add(name=name, dtype=dtype_name, shape=[used // item_bytes, *item_shape], offset=offset)
            arrays.append(np.frombuffer(buffer, dtype, size, offset))
            # Gaps are sent and journalled too, and must not show what the memory held before.
            buffer[offset + used : end] = 0
            offset = end
        return arrays

    def read(self, columns: Sequence[shard_pb2.Column], data: Bytes, lists: int) -> Arrays:
        """Check `columns` against the schema, with `lists` entries in every lengths column."""
        if len(columns) != len(self._leaves):
            expected, got = self.record.field_names(), [column.name[:40] for column in columns[:20]]
            raise InvalidArgument(f"expected the columns {expected}, got {got}")
        arrays = [_read_column(*pair, data) for pair in zip(columns, self._leaves, strict=True)]
        for i in self._lists:
            lengths, values = arrays[i].tolist() if len(arrays[i]) == lists else None, arrays[i + 1]
            if lengths is None or min(lengths, default=0) < 0 or sum(lengths) != len(values):
                raise InvalidArgument(
                    f"{self._leaves[i].name}: expected {lists} lengths, one per table, that add up to "
                    f"the {len(values)} values, got {arrays[i][:20].tolist()}"
                )
        return arrays


def _read_column(column: shard_pb2.Column, leaf: _Leaf, data: Bytes) -> NDArray[Any]:
    shape, offset = column.shape[:16], column.offset
    if (
        column.name != leaf.name
        or column.dtype != leaf.dtype_name
        or not shape
        or shape[0] < 0
        or shape[1:] != leaf.item_shape
    ):
        raise InvalidArgument(
            f"{leaf.name}: expected {leaf.dtype_name} of shape {('n', *leaf.item_shape)}, "
            f"got {column.name[:40]!r} as {column.dtype[:40]!r} of shape {tuple(shape)}"
        )
    size = shape[0] * leaf.item_bytes
    if offset % 8 or offset + size > len(data):
        raise InvalidArgument(
            f"{leaf.name}: expected {size} bytes at a multiple of 8 within the {len(data)} bytes of data, "
            f"got offset {offset}"
        )
    return np.frombuffer(data, leaf.dtype, math.prod(shape), offset)
