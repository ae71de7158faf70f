"""A record's columns in a buffer, placed and checked by the record's schema."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedps import schema
from embedps._errors import InvalidArgument
from embedps._jit import Bytes
from embedps.v1.shard_pb2 import Column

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


class Plan:
    """Where columns of given sizes go in a buffer of `size` bytes, each at the start of a cache line."""

    def __init__(self, layout: "Layout", sizes: Sequence[int]) -> None:
        holder, offset = layout.holder(), 0
        self._spans, self._gaps = [], []
        for size, (name, dtype_name, dtype, item_shape, item_bytes) in zip(sizes, layout.leaves, strict=True):
            used = size * dtype.itemsize
            shape = [used // item_bytes, *item_shape]
            holder.columns.add(name=name, dtype=dtype_name, shape=shape, offset=offset)
            self._spans.append((dtype, size, offset))
            self._gaps.append((slice(offset + used, offset + aligned(used)), bytes(aligned(used) - used)))
            offset += aligned(used)
        self.size, self._description = offset, holder.SerializeToString()

    def place(self, buffer: Bytes, holder: Any) -> Arrays:
        """Describe the columns in `holder.columns`, and return their places in `buffer`."""
        holder.MergeFromString(self._description)
        memory = buffer.data
        # Gaps are sent and journalled too, and must not show what the memory held before.
        for gap, zeros in self._gaps:
            memory[gap] = zeros
        return [np.frombuffer(memory, *span) for span in self._spans]


class Layout:
    """One schema, for columns described in messages of type `holder`.

    Arrays come and go flat: a column of `n` rows of `w` values is one array of `n * w`.
    """

    def __init__(self, record: schema.Struct, holder: Any) -> None:
        self.record, self.holder = record, holder
        self.leaves = []
        for name, kind in zip(record.field_names(), record.field_types(), strict=True):
            dtype_name = "bfloat16" if kind.base == np.uint16 else kind.base.name
            self.leaves.append(_Leaf(name, dtype_name, kind.base, list(kind.shape), kind.itemsize))
        # In a record's flat form a list's values follow its lengths.
        self._lists = [i for i, leaf in enumerate(self.leaves) if leaf.name.endswith(":lengths")]

    def plan(self, sizes: Sequence[int]) -> Plan:
        return _plan(self, tuple(sizes))

    def read(self, columns: Sequence[Column], data: Bytes, lists: int) -> Arrays:
        """Check `columns` against the schema, with `lists` entries in every lengths column."""
        if len(columns) != len(self.leaves):
            expected, got = self.record.field_names(), [column.name[:40] for column in columns[:20]]
            raise InvalidArgument(f"expected the columns {expected}, got {got}")
        memory, arrays = data.data, []
        for position, column in enumerate(columns[:]):
            column.DiscardUnknownFields()
            count, offset, end = _span(self, position, column.SerializeToString())
            leaf = self.leaves[position]
            if end > len(data):
                raise InvalidArgument(
                    f"{leaf.name}: expected {end - offset} bytes within the {len(data)} bytes of data, "
                    f"got offset {offset}"
                )
            arrays.append(np.frombuffer(memory, leaf.dtype, count, offset))
        for i in self._lists:
            lengths, values = arrays[i].tolist() if len(arrays[i]) == lists else None, arrays[i + 1]
            if lengths is None or min(lengths, default=0) < 0 or sum(lengths) != len(values):
                raise InvalidArgument(
                    f"{self.leaves[i].name}: expected {lists} lengths, one per table, that add up to "
                    f"the {len(values)} values, got {arrays[i][:20].tolist()}"
                )
        return arrays


# Protobuf's fields are slow to reach from Python, and small calls have the same few sizes again and again.
_plan = lru_cache(maxsize=1024)(Plan)


@lru_cache(maxsize=4096)
def _span(layout: Layout, position: int, description: bytes) -> tuple[int, int, int]:
    """A column's number of values, and where its bytes start and end."""
    column, leaf = Column.FromString(description), layout.leaves[position]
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
    if offset % 8:
        raise InvalidArgument(f"{leaf.name}: expected its bytes at a multiple of 8, got offset {offset}")
    return math.prod(shape), offset, offset + shape[0] * leaf.item_bytes
