"""What calls on one list of tables have in common, worked out once."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from embedps._core.errors import InvalidArgument
from embedps._core.jit import Mask
from embedps._core.limits import MAX_LISTS_PER_CALL
from embedps._core.placement import Placement
from embedps._core.spec import TableSpec
from embedps._transport.connection import Connection
from embedps._transport.table_versions import TableVersion
from embedps._wire.records import layouts_for
from embedps.v1.shard_pb2 import Call, IdsRequest


class Origin(NamedTuple):
    """Tells one table from every other, past or present."""

    cluster: int
    incarnation: int
    name: str


class TableSet:
    def __init__(
        self, cluster: int, epoch: int, shards: int, wire_dtype: str, tables: Sequence[TableVersion]
    ) -> None:
        if len(tables) > MAX_LISTS_PER_CALL:
            raise InvalidArgument(
                f"a call has at most {MAX_LISTS_PER_CALL:,} tables or terms, got {len(tables):,}"
            )
        self.epoch, self.shards, self.versions = epoch, shards, tables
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
        self.revisions = revisions = [table.revision for table in tables]
        # How a request of any type to each shard begins.
        call = {"cluster": cluster, "epoch": epoch, "tables": self.incarnations, "revisions": revisions}
        self.heads = [IdsRequest(call=Call(shard=i, **call)).SerializeToString() for i in range(shards)]  # type: ignore[arg-type]
        names = list(dict.fromkeys(repr(spec.name) for spec in specs))
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        self.label = f"table{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"

    def reshaped(self, latest: Mapping[int, TableVersion]) -> Mask:
        """Which tables have other rows or ids by now. Only a restore does that, and it replaces every row."""
        pairs = zip(self.incarnations, self.specs, strict=True)
        return np.array([_form(latest[key].spec) != _form(spec) for key, spec in pairs])


def _form(spec: TableSpec) -> tuple[Any, ...]:
    return spec.value_shape, spec.index_num, spec.key_dtype


_cached = lru_cache(maxsize=256)(TableSet)


def table_set(connection: Connection, incarnations: Sequence[int]) -> TableSet:
    topology = connection.open()
    tables = tuple([connection.tables[key] for key in incarnations])
    return _cached(
        topology.cluster, topology.epoch, len(topology.links), connection.settings.wire_dtype, tables
    )
