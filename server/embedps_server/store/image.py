"""A table as named columns: what snapshots, checkpoints and clones are made of.

An image is a header and then chunks. Each chunk has the next values of one column, and a row's id comes
before the rest of it. Rows come in no particular order.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedps._core.spec import spec_from_message
from embedps.v1.shard_pb2 import TableCounters
from embedps.v1.storage_pb2 import TableHeader
from embedps_server.store.table import Table


class ColumnChunk(NamedTuple):
    # The position of its table among those that are read or written together.
    table: int
    column: str
    # Flat, and of whole rows.
    values: NDArray[Any]


class Column(NamedTuple):
    dtype: type
    rows: int
    width: int = 1


def columns_of(header: TableHeader) -> dict[str, Column]:
    """A `recency` is distinct for each row, and greater for a more recent one."""
    spec = spec_from_message(header.info.spec)
    return {
        "id": Column(np.int64, header.rows),
        "recency": Column(np.int32, header.rows),
        "born": Column(np.int64, header.rows),
        "changed": Column(np.int64, header.rows),
        "score": Column(np.int64, header.rows * (spec.eviction == "lfu")),
        "age": Column(np.int64, header.rows * bool(spec.ttl)),
        "values": Column(
            np.float32 if spec.value_dtype == "float32" else np.uint16, header.rows, spec._width
        ),
        "state": Column(np.float32, header.rows, spec.optimizer._state_width(spec._width)),
        "waiting_id": Column(np.int64, header.waiting),
        "waiting_recency": Column(np.int32, header.waiting),
        "waiting_count": Column(np.int64, header.waiting),
        "erased": Column(np.int64, header.erasures_kept),
    }


def header_of(table: Table) -> TableHeader:
    return TableHeader(
        info=table.info,
        index=table.share.home.index,
        shards=table.share.home.shards,
        rows=len(table),
        waiting=table.waiting.directory.size,
        clock=table.clock,
        oldest_cursor=table.oldest_cursor,
        erasures=table.erasures.total,
        erasures_kept=table.erasures.total - table.erasures.oldest,
        counters=TableCounters(**vars(table.counters)),
        **table.directory.policy.progress._asdict(),
    )
