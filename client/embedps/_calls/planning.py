"""What the calls share: one request per shard that has ids, and the checks before anything is sent."""

from collections.abc import Iterable

import numpy as np

from embedps._calls.table_set import TableSet
from embedps._core.errors import CapacityExceeded
from embedps._core.jit import Ints
from embedps._wire.layout import Columns, split


def shards_with(counts: Iterable[int]) -> list[int]:
    """An empty call still goes to one shard, which says whether its tables exist."""
    return [shard for shard, count in enumerate(counts) if count] or [0]


def over_capacity(tables: TableSet, what: str, needed: Ints) -> CapacityExceeded | None:
    """The error for a call that needs more rows, per (shard, table), than there is room for."""
    over = needed > tables.capacities
    if not over.any():
        return None
    shard, table = np.argwhere(over)[0]
    return CapacityExceeded(
        f"{what} on table {tables.specs[table].name!r}: the call needs {needed[shard, table]:,} rows on "
        f"shard {shard}, which holds {tables.capacities[shard, table]:,}; nothing was changed"
    )


def evicted_by_table(tables: TableSet, replies: Iterable[Columns]) -> list[Ints]:
    """Each table's evicted ids, as copies, from every shard's reply."""
    by_shard = [split(reply["evicted:values"], reply["evicted:lengths"].tolist()) for reply in replies]
    return [
        np.concatenate(pieces, dtype=spec.key_dtype) if pieces else np.empty(0, spec.key_dtype)
        for spec, *pieces in zip(tables.specs, *by_shard, strict=True)
    ]
