"""What calls on one list of tables have in common, worked out once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from embedps._errors import InvalidArgument
from embedps._limits import MAX_LISTS_PER_CALL
from embedps._placement import Placement
from embedps._transport.connection import Connection, Known
from embedps._wire.records import layouts_for
from embedps.v1 import shard_pb2


class Origin(NamedTuple):
    """Tells one table from every other, past or present."""

    cluster: int
    incarnation: int
    name: str


class TableSet:
    def __init__(
        self, cluster: int, epoch: int, shards: int, wire_dtype: str, tables: Sequence[Known]
    ) -> None:
        if len(tables) > MAX_LISTS_PER_CALL:
            raise InvalidArgument(f"a call has at most {MAX_LISTS_PER_CALL:,} parts, got {len(tables):,}")
        self.shards = shards
        self.origins = [Origin(cluster, table.incarnation, table.spec.name) for table in tables]
        self.incarnations = [table.incarnation for table in tables]
        self.specs = specs = [table.spec for table in tables]
        self.widths = np.array([spec._width for spec in specs], np.int64)
        self.trainable = np.array([spec.trainable for spec in specs])
        self.layouts = layouts_for([spec.value_shape for spec in specs], wire_dtype)
        places = [Placement.of(spec.index_num, shards) for spec in specs]
        # Per table: the least and the greatest id, whether ids are mixed, and the size of a shard's range.
        self.rules = np.array(
            [
                (*spec._id_range, place.mixed, place.range_size)
                for spec, place in zip(specs, places, strict=True)
            ],
            np.int64,
        )
        # (shards, tables)
        self.capacities = np.array(
            [[spec._shard_capacity(i, shards) for spec in specs] for i in range(shards)]
        )
        revisions = [table.revision for table in tables]
        self._calls = [
            shard_pb2.Call(
                cluster=cluster, epoch=epoch, shard=i, tables=self.incarnations, revisions=revisions
            )
            for i in range(shards)
        ]
        names = list(dict.fromkeys(repr(spec.name) for spec in specs))
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        self.label = f"table{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"

    def request(self, kind: Any, shard: int) -> Any:
        request = kind()
        request.call.CopyFrom(self._calls[shard])
        return request


_cached = lru_cache(maxsize=256)(TableSet)


def table_set(connection: Connection, incarnations: Sequence[int]) -> TableSet:
    shards = len(connection.links)
    tables = tuple([connection.tables[key] for key in incarnations])
    return _cached(connection.cluster, connection.epoch, shards, connection.settings.wire_dtype, tables)
