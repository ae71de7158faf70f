"""A call's requests, one per shard, whose data stays where it is until it is sent."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedps._calls.table_set import TableSet
from embedps._core.jit import Ints
from embedps._transport.connection import Connection
from embedps._transport.retry import Deadline
from embedps._transport.shard_call import ShardCall
from embedps._wire.layout import gap_after
from embedps.v1 import shard_pb2

_REQUEST_TYPES: dict[str, Any] = {
    "Lookup": shard_pb2.LookupRequest,
    "Push": shard_pb2.PushRequest,
    "Put": shard_pb2.PutRequest,
    "Erase": shard_pb2.IdsRequest,
    "Contains": shard_pb2.IdsRequest,
    "Clear": shard_pb2.IdsRequest,
    "Export": shard_pb2.ExportRequest,
}


_READS = ("Lookup", "Contains", "Export")


class Spread(NamedTuple):
    """An array that has each shard's values in turn."""

    memory: memoryview | bytes
    # Where each shard's bytes start, and where the last one's end.
    bounds: Sequence[int]


# Each shard gets its values of the first array, then of the second, and so on.
SpreadColumn = Sequence[Spread]


def spread(array: NDArray[Any], sizes: Iterable[int]) -> Spread:
    """`sizes` says how many values each shard has."""
    item = array.itemsize
    return Spread(array.ravel().view(np.uint8).data, [item * stop for stop in accumulate(sizes, initial=0)])


def lengths_column(counts: Ints) -> SpreadColumn:
    """For lists with these lengths, by (shard, list)."""
    step = 4 * counts.shape[1]
    return [Spread(counts.astype(np.int32).tobytes(), range(0, step * len(counts) + 1, step))]


@lru_cache(maxsize=256)
def empty_lists(shards: int, lists: int) -> SpreadColumn:
    return lengths_column(np.zeros((shards, lists), np.int64))


class Requests:
    """`columns` are those of the method's record, in order."""

    def __init__(
        self,
        connection: Connection,
        tables: TableSet,
        method: str,
        columns: Sequence[SpreadColumn],
        deadline: Deadline,
    ) -> None:
        if method not in _READS:
            connection.before_change(f"{method.lower()} in {tables.label}")
        self._links = connection.topologies[tables.epoch].links
        self._method, self._columns, self._deadline = method, columns, deadline
        self._layouts, self._heads = getattr(tables.layouts, method.lower()), tables.heads

    def to(self, shard: int, reply_bytes: int, changes: bool = True) -> ShardCall:
        """The method's own fields in `request` are left to the caller."""
        data: list[Any] = []
        sizes = []
        for column in self._columns:
            size = 0
            for memory, bounds in column:
                start, stop = bounds[shard], bounds[shard + 1]
                if stop > start:
                    data.append(memory[start:stop])
                    size += stop - start
            if size % 8:
                data.append(gap_after(size))
            sizes.append(size)
        method, layouts = self._method, self._layouts
        request = _REQUEST_TYPES[method].FromString(self._heads[shard] + layouts.request.describe(sizes))
        return ShardCall(
            self._links[shard], method, request, data, layouts.reply, reply_bytes, changes, self._deadline
        )
