"""A table as a map: put, erase, contains, clear."""

from collections.abc import Callable
from typing import Any

import numpy as np

from embedps._batch import row_kernels
from embedps._batch.blocks import NO_ROWS, Blocks
from embedps._batch.inputs import as_rows, check_finite
from embedps._batch.routing import Routes, route
from embedps._batch.table_set import TableSet, table_set
from embedps._calls.planning import evicted_by_table, overflow, refuse_unless_outdated, shards_with
from embedps._jit import Ints, Mask
from embedps._limits import check_call_size
from embedps._transport.connection import Connection
from embedps._transport.exchange import exchange
from embedps._transport.part import Part
from embedps.v1 import shard_pb2


def _id_parts(
    connection: Connection, tables: TableSet, routes: Routes, method: str, deadline: float
) -> list[Part]:
    """Parts with their ids filled in. For a put, a column of rows is left to fill."""
    put, parts, ids = method == "Put", [], routes.by_shard(routes.ids)
    layouts = getattr(tables.layouts, method.lower())
    for shard in shards_with(map(len, ids)):
        request = tables.request(shard_pb2.PutRequest if put else shard_pb2.IdsRequest, shard)
        count = len(ids[shard])
        sizes = (1, count, count * tables.specs[0]._width) if put else (1, count)
        changes, reply_bytes = method != "Contains", 128 + count * (8 if put else 1)
        part = Part(connection.links[shard], method, request, layouts, sizes, reply_bytes, changes, deadline)
        part.columns[0][0], part.columns[1][:] = count, ids[shard]
        parts.append(part)
    return parts


def put(connection: Connection, incarnation: int, ids: Ints, given: Any, never_evict: bool = False) -> Ints:
    deadline, tables = connection.deadline(), table_set(connection, [incarnation])
    spec, what = tables.specs[0], f"put in {tables.label}"
    check_call_size(ids.size * (8 + 4 * spec._width), what)
    shape = ids.shape + spec.value_shape
    values = np.broadcast_to(given, shape) if isinstance(given, float | int | np.number) else given
    rows = as_rows(values, shape, f"{what}: values")
    check_finite(rows, f"{what}: values")
    routes = route(tables, ids.reshape(-1))

    def again() -> Ints:
        return put(connection, incarnation, ids, given, never_evict)

    if error := overflow(tables, "put", routes.counts):
        return refuse_unless_outdated(connection, tables, error, again)
    parts, blocks = _id_parts(connection, tables, routes, "Put", deadline), [NO_ROWS] * tables.shards
    for part in parts:
        part.request.never_evict = never_evict
        blocks[part.link.index] = part.columns[2]
    addresses = Blocks(blocks, routes.counts, tables.widths).addresses
    row_kernels.scatter(addresses, routes.where, rows.reshape(-1, spec._width))

    def finish() -> Ints:
        return evicted_by_table(tables, [(part.reply_columns[0], part.reply_columns[1]) for part in parts])[0]

    return exchange(connection, what, parts, deadline, finish, again)


def _total(parts: list[Part]) -> Callable[[], int]:
    return lambda: sum(int(part.reply_columns[0][0]) for part in parts)


def erase(connection: Connection, incarnation: int, ids: Ints) -> int:
    deadline, tables = connection.deadline(), table_set(connection, [incarnation])
    parts = _id_parts(connection, tables, route(tables, ids.reshape(-1)), "Erase", deadline)
    what = f"erase in {tables.label}"
    return exchange(
        connection, what, parts, deadline, _total(parts), lambda: erase(connection, incarnation, ids)
    )


def contains(connection: Connection, incarnation: int, ids: Ints) -> Mask:
    deadline, tables = connection.deadline(), table_set(connection, [incarnation])
    routes = route(tables, ids.reshape(-1))
    parts = _id_parts(connection, tables, routes, "Contains", deadline)

    def finish() -> Mask:
        return np.concatenate([part.reply_columns[0] for part in parts])[routes.where].reshape(ids.shape)

    what = f"contains in {tables.label}"
    return exchange(connection, what, parts, deadline, finish, lambda: contains(connection, incarnation, ids))


def clear(connection: Connection, incarnation: int) -> int:
    deadline, tables = connection.deadline(), table_set(connection, [incarnation])
    parts = [
        Part(
            link,
            "Clear",
            tables.request(shard_pb2.IdsRequest, link.index),
            tables.layouts.clear,
            (),
            64,
            True,
            deadline,
        )
        for link in connection.links
    ]
    return exchange(connection, f"clear {tables.label}", parts, deadline, _total(parts), None)
