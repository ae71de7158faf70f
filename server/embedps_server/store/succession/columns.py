"""The columns of a source's pages and an heir's records. The widest types come first, so all are aligned."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedps._core.errors import InvalidArgument
from embedps._core.jit import Bytes
from embedps_server.store.table_share import TableShare

# By name, each with one entry per id.
Columns = dict[str, NDArray[Any]]
Types = Mapping[str, np.dtype[Any]]

_INT64 = np.dtype(np.int64)
IDS: Types = {"id": _INT64}
WAITING: Types = {"id": _INT64, "count": _INT64}
# How many of the source's ids are more recent.
RANK: Types = {"rank": np.dtype(np.int32)}


def row_types(share: TableShare) -> Types:
    """`words` is a row as it lies in memory, with its optimizer state."""
    return {"id": _INT64, "born": _INT64, "words": np.dtype((np.float32, (share.words,)))}


def order_types(share: TableShare) -> Types:
    has = {"id": True, "score": share.spec.eviction == "lfu", "age": bool(share.spec.ttl)}
    return {name: _INT64 for name in has if has[name]}


def bytes_per_id(types: Types) -> int:
    return sum(dtype.itemsize for dtype in types.values())


def as_pieces(types: Types, columns: Columns) -> list[Bytes]:
    return [np.ascontiguousarray(columns[name]).reshape(-1).view(np.uint8) for name in types]


def from_bytes(types: Types, count: int, data: Bytes) -> Columns:
    if len(data) != count * bytes_per_id(types):
        raise InvalidArgument(f"expected {count:,} of each of {list(types)}, got {len(data):,} bytes")
    columns, start = {}, 0
    for name, dtype in types.items():
        stop = start + count * dtype.itemsize
        columns[name], start = data[start:stop].view(dtype.base).reshape(count, *dtype.shape), stop
    return columns


def picked(columns: Columns, which: Any) -> Columns:
    return {name: column[which] for name, column in columns.items()}


def joined(types: Types, parts: Iterable[Columns]) -> Columns:
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    return {
        name: np.concatenate([np.empty(0, dtype), *(part[name] for part in parts)])
        for name, dtype in types.items()
    }
