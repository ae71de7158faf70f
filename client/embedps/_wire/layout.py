"""A record's columns in a buffer, described and checked by the record's schema."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedps import schema
from embedps._core.errors import InvalidArgument
from embedps._core.jit import Bytes
from embedps._wire.framing import padded_varint
from embedps.v1.shard_pb2 import Call, Column, IdsRequest, Reply

# Both are by column name, such as "ids:values". A size is a number of values.
Columns = dict[str, NDArray[Any]]
Sizes = Mapping[str, int]

# Stands for a number in a description. It takes the five bytes that `padded_varint` does.
_BLANK = 2**35 - 1


def gap_after(size: int) -> bytes:
    """Columns start at multiples of 8."""
    return bytes(-size % 8)


def split(values: NDArray[Any], lengths: Iterable[int]) -> list[NDArray[Any]]:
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
    """One schema, of a request or of a reply.

    Arrays come and go flat: a column of `n` rows of `w` values is one array of `n * w`.
    """

    def __init__(self, record: schema.Struct, is_reply: bool) -> None:
        self.record, self.leaves = record, []
        for name, kind in zip(record.field_names(), record.field_types(), strict=True):
            dtype_name = "bfloat16" if kind.base == np.uint16 else kind.base.name
            self.leaves.append(_Leaf(name, dtype_name, kind.base, list(kind.shape), kind.itemsize))
        # In a record's flat form a list's values follow its lengths.
        self._lists = [pair for pair in pairwise(record.field_names()) if pair[0].endswith(":lengths")]
        # Protobuf's fields are slow to set from Python, so the description is serialized once, with blanks.
        columns = [
            Column(name=leaf.name, dtype=leaf.dtype_name, shape=[_BLANK, *leaf.item_shape], offset=_BLANK)
            for leaf in self.leaves
        ]
        message = Reply(columns=columns) if is_reply else IdsRequest(call=Call(columns=columns))
        self._template = (
            message.SerializeToString().replace(b"%", b"%%").replace(padded_varint(_BLANK), b"%b")
        )

    def describe(self, byte_sizes: Iterable[int]) -> bytes:
        """The serialized fields for columns that follow one another, each with its `gap_after`."""
        numbers: list[bytes] = []
        offset = 0
        for leaf, size in zip(self.leaves, byte_sizes, strict=True):
            numbers += padded_varint(size // leaf.item_bytes), padded_varint(offset)
            offset += size + -size % 8
        return self._template % tuple(numbers)

    def plan(self, sizes: Sizes) -> "Plan":
        return _plan(self, *[sizes[leaf.name] for leaf in self.leaves])

    def read(self, columns: Sequence[Column], data: Bytes, lists: int) -> Columns:
        """Check `columns` against the schema, with `lists` entries in every lengths column."""
        if len(columns) != len(self.leaves):
            expected, got = self.record.field_names(), [column.name[:40] for column in columns[:20]]
            raise InvalidArgument(f"expected the columns {expected}, got {got}")
        memory, arrays = data.data, {}
        for column, (name, dtype_name, dtype, item_shape, item_bytes) in zip(
            columns[:], self.leaves, strict=True
        ):
            shape, offset = column.shape[:16], column.offset
            if (
                column.name != name
                or column.dtype != dtype_name
                or not shape
                or shape[0] < 0
                or shape[1:] != item_shape
            ):
                raise InvalidArgument(
                    f"{name}: expected {dtype_name} of shape {('n', *item_shape)}, "
                    f"got {column.name[:40]!r} as {column.dtype[:40]!r} of shape {tuple(shape)}"
                )
            if offset % 8:
                raise InvalidArgument(f"{name}: expected its bytes at a multiple of 8, got offset {offset}")
            size = shape[0] * item_bytes
            if offset + size > len(data):
                raise InvalidArgument(
                    f"{name}: expected {size} bytes within the {len(data)} bytes of data, got offset {offset}"
                )
            arrays[name] = np.frombuffer(memory, dtype, size // dtype.itemsize, offset)
        for name, values_name in self._lists:
            lengths, values = (
                arrays[name].tolist() if len(arrays[name]) == lists else None,
                arrays[values_name],
            )
            if lengths is None or min(lengths, default=0) < 0 or sum(lengths) != len(values):
                raise InvalidArgument(
                    f"{name}: expected {lists} lengths, one per table, that add up to "
                    f"the {len(values)} values, got {arrays[name][:20].tolist()}"
                )
        return arrays


class Plan:
    """Where columns with so many values go in a buffer of `size` bytes."""

    def __init__(self, layout: Layout, *counts: int) -> None:
        self._spans, self._gaps, byte_sizes, offset = [], [], [], 0
        for leaf, count in zip(layout.leaves, counts, strict=True):
            byte_sizes.append(size := count * leaf.dtype.itemsize)
            self._spans.append((leaf.name, leaf.dtype, count, offset))
            if gap := gap_after(size):
                self._gaps.append((slice(offset + size, offset + size + len(gap)), gap))
            offset += size + len(gap)
        self.size, self.description = offset, layout.describe(byte_sizes)

    def place(self, buffer: Bytes) -> Columns:
        memory = buffer.data
        # Gaps are sent too, and must not show what the memory held before.
        for gap, zeros in self._gaps:
            memory[gap] = zeros
        return {name: np.frombuffer(memory, dtype, size, offset) for name, dtype, size, offset in self._spans}


# Small calls have the same few sizes again and again.
_plan = lru_cache(maxsize=1024)(Plan)
