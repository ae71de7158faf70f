"""A table's counters."""

from dataclasses import dataclass, field, fields
from functools import partial

from embedps._calls.failures import raise_failures
from embedps._calls.specs import refresh_specs
from embedps._core.errors import Error
from embedps._transport.connection import Connection
from embedps._transport.retry import Deadline
from embedps._transport.topology import Topology
from embedps.v1.shard_pb2 import TableStatus


@dataclass(frozen=True)
class ShardStats:
    """`hits` and `misses` count the distinct ids of training lookups. Counts restart at a restore.

    `overflows` counts the updates that were left out because the row would not have stayed finite.
    `read_hits` and `read_misses` count the distinct ids of other lookups, since the shard's process started.
    `==` leaves these two out, since a read changes nothing in the table.
    """

    rows: int
    bytes: int
    hits: int
    misses: int
    evictions: int
    stale_gradients: int
    overflows: int = field(default=0, kw_only=True)
    expired: int = field(default=0, kw_only=True)
    read_hits: int = field(default=0, kw_only=True, compare=False)
    read_misses: int = field(default=0, kw_only=True, compare=False)


@dataclass(frozen=True)
class TableStats(ShardStats):
    """The sums over `shards`."""

    shards: tuple[ShardStats, ...]


def table_stats(connection: Connection, incarnation: int) -> TableStats:
    return connection.in_one_epoch(partial(_stats, connection, incarnation, connection.deadline()))


def _stats(connection: Connection, incarnation: int, deadline: Deadline, topology: Topology) -> TableStats:
    answers = connection.at_once(
        lambda link: refresh_specs(connection, topology, link.index, [incarnation], deadline)[0],
        topology.links,
    )
    raise_failures(
        f"stats of table {connection.tables[incarnation].spec.name!r}",
        answers,
        lambda: table_stats(connection, incarnation),
    )
    shards = tuple(stats_from(answer) for answer in answers if not isinstance(answer, Error))
    totals = {each.name: sum(getattr(shard, each.name) for shard in shards) for each in fields(ShardStats)}
    return TableStats(**totals, shards=shards)


def stats_from(status: TableStatus) -> ShardStats:
    counts = status.counters
    return ShardStats(
        status.rows,
        status.bytes,
        counts.hits,
        counts.misses,
        counts.evictions,
        counts.stale_gradients,
        overflows=counts.overflows,
        expired=counts.expired,
        read_hits=counts.read_hits,
        read_misses=counts.read_misses,
    )
