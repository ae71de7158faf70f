"""What the calls share: one part per shard that has ids, and the checks before anything is sent."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from embedps._batch.table_set import TableSet, table_set
from embedps._errors import CapacityExceeded, Unavailable
from embedps._jit import Ints
from embedps._transport.connection import Connection
from embedps._transport.exchange import refresh_specs
from embedps._wire.layout import split

T = TypeVar("T")


def shards_with(counts: Iterable[int]) -> list[int]:
    """An empty call still goes to one shard, which says whether its tables exist."""
    return [shard for shard, count in enumerate(counts) if count] or [0]


def refuse_unless_outdated(
    connection: Connection, tables: TableSet, error: Exception, again: Callable[[], T]
) -> T:
    """Raise an error that follows from the specs, unless another client has changed them."""
    try:
        refresh_specs(connection, connection.links[0], tables.incarnations, connection.deadline())
    except Unavailable:
        raise error from None
    if table_set(connection, tables.incarnations) is tables:
        raise error
    return again()


def overflow(tables: TableSet, what: str, needed: Ints) -> CapacityExceeded | None:
    """The error for a call that needs more rows, per (shard, table), than there is room for."""
    over = needed > tables.capacities
    if not over.any():
        return None
    shard, table = np.argwhere(over)[0]
    return CapacityExceeded(
        f"{what} on table {tables.specs[table].name!r}: the call needs {needed[shard, table]:,} rows on "
        f"shard {shard}, which holds {tables.capacities[shard, table]:,}; nothing was changed"
    )


def evicted_by_table(tables: TableSet, lists: Iterable[tuple[Any, Ints]]) -> list[Ints]:
    """Each table's evicted ids, as copies, from every shard's (lengths, ids)."""
    by_shard = [split(ids, lengths.tolist()) for lengths, ids in lists]
    return [
        np.concatenate(pieces, dtype=spec.key_dtype)
        for spec, *pieces in zip(tables.specs, *by_shard, strict=True)
    ]
