"""Following the changes that other clients make to a table's spec."""

from collections.abc import Iterable
from typing import TypeVar

from embedps._calls.table_set import TableSet, table_set
from embedps._core.errors import DataLoss, NotFound, Unavailable
from embedps._transport.connection import Connection
from embedps._transport.retry import Continuation, Deadline, until
from embedps._transport.topology import Topology
from embedps.v1.shard_pb2 import TableStatus

T = TypeVar("T")


def refresh_specs(
    connection: Connection, topology: Topology, shard: int, incarnations: Iterable[int], deadline: Deadline
) -> list[TableStatus]:
    """Read tables from a shard, not the coordinator, which training must be able to do without."""
    link, keys = topology.links[shard], sorted(set(incarnations))

    def attempt(timeout: float) -> list[TableStatus]:
        status = link.status(timeout, keys)
        if lost := status.lost or next((table.lost for table in status.tables if table.lost), ""):
            loss = DataLoss(f"{link.where()}: the rows are lost: {lost}; restore the table or drop it")
            raise connection.explained(loss)
        if status.cluster != connection.cluster:
            raise NotFound(f"{link.where()} now belongs to another cluster; connect again")
        if status.revision < max(connection.tables[key].revision for key in keys):
            raise Unavailable(f"{link.where()}: the table has not arrived there yet")
        for key in set(keys) - {table.info.incarnation for table in status.tables}:
            raise NotFound(f"table {connection.tables[key].spec.name!r} was dropped")
        for table in status.tables:
            connection.tables.learn(table.info)
        return list(status.tables)

    return topology.watched(until, deadline, link.where, attempt, topology.relocate)


def refuse_unless_outdated(
    connection: Connection, tables: TableSet, error: Exception, again: Continuation[T]
) -> T:
    """Raise an error that follows from the specs and the number of shards, unless those have changed."""
    keys, deadline = tables.incarnations, connection.deadline()
    try:
        connection.in_one_epoch(lambda topology: refresh_specs(connection, topology, 0, keys, deadline))
    except Unavailable:
        raise error from None
    latest = table_set(connection, keys)
    if (latest.epoch, latest.versions) == (tables.epoch, tables.versions):
        raise error
    return again(deadline=deadline)
