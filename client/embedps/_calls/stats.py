"""A table's counters."""

from dataclasses import dataclass, fields

from embedps._errors import Error
from embedps._transport.connection import Connection
from embedps._transport.exchange import raise_failures, refresh_specs
from embedps.v1.shard_pb2 import TableStatus


@dataclass(frozen=True)
class ShardStats:
    """`hits` and `misses` count the distinct ids of training lookups. Counts restart at a restore."""

    rows: int
    bytes: int
    hits: int
    misses: int
    evictions: int
    stale_gradients: int


@dataclass(frozen=True)
class TableStats(ShardStats):
    """The sums over `shards`."""

    shards: tuple[ShardStats, ...]


def table_stats(connection: Connection, incarnation: int) -> TableStats:
    deadline, links = connection.deadline(), connection.links
    answers = connection.at_once(
        lambda link: refresh_specs(connection, link, [incarnation], deadline)[0], links
    )
    raise_failures(
        f"stats of table {connection.tables[incarnation].spec.name!r}",
        [(link, answer) for link, answer in zip(links, answers, strict=True) if isinstance(answer, Error)],
        lambda: table_stats(connection, incarnation),
    )
    shards = tuple(stats_from(answer) for answer in answers if not isinstance(answer, Error))
    totals = {each.name: sum(getattr(shard, each.name) for shard in shards) for each in fields(ShardStats)}
    return TableStats(**totals, shards=shards)


def stats_from(status: TableStatus) -> ShardStats:
    counts = status.counters
    return ShardStats(
        status.rows, status.bytes, counts.hits, counts.misses, counts.evictions, counts.stale_gradients
    )
