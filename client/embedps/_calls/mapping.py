"""A table as a map: put, erase, contains, clear."""

# Or every call would evaluate the annotations of its inner functions.
from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from embedps._calls import batch_kernels
from embedps._calls.blocks import Blocks
from embedps._calls.exchange import Exchange
from embedps._calls.failures import sequel
from embedps._calls.inputs import as_rows, check_finite
from embedps._calls.planning import evicted_by_table, over_capacity, shards_with
from embedps._calls.requests import Requests, lengths_column, spread
from embedps._calls.routing import Routes, route
from embedps._calls.specs import refuse_unless_outdated
from embedps._calls.table_set import TableSet, table_set
from embedps._core.errors import InvalidArgument
from embedps._core.jit import Floats, Ints, Mask
from embedps._core.limits import check_call_size
from embedps._transport.connection import Connection
from embedps._transport.retry import Continuation, Deadline
from embedps._transport.shard_call import ShardCall
from embedps._wire.precision import check_fits


def _id_calls(
    connection: Connection,
    tables: TableSet,
    routes: Routes,
    method: str,
    deadline: Deadline,
    rows: Floats | None = None,
) -> list[ShardCall]:
    """`rows` are a put's, in the order of the routes."""
    counts = routes.counts[:, 0].tolist()
    columns = [lengths_column(routes.counts), [spread(routes.ids, counts)]]
    if rows is not None:
        columns.append([spread(rows, [count * rows.shape[1] for count in counts])])
    requests, per_id = Requests(connection, tables, method, columns, deadline), 1 if rows is None else 8
    return [
        requests.to(shard, 128 + counts[shard] * per_id, method != "Contains")
        for shard in shards_with(counts)
    ]


def _unapplied(routes: Routes, calls: list[ShardCall]) -> Mask:
    """Which of `routes.ids` went to a shard that has not confirmed."""
    is_left = np.zeros(len(routes.counts), np.bool_)
    is_left[[call.link.index for call in calls if call.reply is None]] = True
    return np.repeat(is_left, routes.counts[:, 0])


def put(
    connection: Connection,
    incarnation: int,
    ids: Ints,
    given: Any,
    never_evict: bool = False,
    deadline: Deadline | None = None,
) -> Ints:
    deadline, tables = deadline or connection.deadline(), table_set(connection, [incarnation])
    spec, what = tables.specs[0], f"put in {tables.label}"
    check_call_size(ids.size * (8 + 4 * spec._width), what)
    shape = ids.shape + spec.value_shape
    values = np.broadcast_to(given, shape) if isinstance(given, float | int | np.number) else given
    again = partial(put, connection, incarnation, ids, given, never_evict)
    try:
        rows = as_rows(values, shape, f"{what}: values")
        routes = route(tables, ids.reshape(-1))
    except InvalidArgument as refusal:
        return refuse_unless_outdated(connection, tables, refusal, again)
    check_finite(rows, f"{what}: values")
    try:
        check_fits(ids.reshape(-1), rows, spec, what)
    except InvalidArgument as refusal:
        return refuse_unless_outdated(connection, tables, refusal, again)
    if error := over_capacity(tables, "put", routes.counts):
        return refuse_unless_outdated(connection, tables, error, again)
    distinct = np.empty((len(routes.ids), spec._width), np.float32)
    addresses = Blocks([distinct], routes.counts, tables.widths).addresses
    batch_kernels.scatter(addresses, routes.where, rows.reshape(-1, spec._width))
    calls = _id_calls(connection, tables, routes, "Put", deadline, distinct)
    for call in calls:
        call.request.never_evict = never_evict

    def finish() -> Ints:
        return evicted_by_table(tables, [call.reply_columns for call in calls if call.reply is not None])[0]

    def after_scaling(changes: str) -> Continuation[Ints]:
        left, evicted = _unapplied(routes, calls), finish()
        its_rows = distinct[left].reshape(-1, *spec.value_shape)
        rest = partial(put, connection, incarnation, routes.ids[left], its_rows, never_evict)
        return partial(sequel, rest, changes, lambda more: np.concatenate([evicted, more], dtype=more.dtype))

    return Exchange(connection, what, tables, calls, finish, again, after_scaling).run(deadline)


def _count_erased(calls: list[ShardCall]) -> int:
    return sum(int(call.reply_columns["erased"][0]) for call in calls if call.reply is not None)


def erase(connection: Connection, incarnation: int, ids: Ints, deadline: Deadline | None = None) -> int:
    deadline, tables = deadline or connection.deadline(), table_set(connection, [incarnation])
    what, again = f"erase in {tables.label}", partial(erase, connection, incarnation, ids)
    try:
        routes = route(tables, ids.reshape(-1))
    except InvalidArgument as refusal:
        return refuse_unless_outdated(connection, tables, refusal, again)
    calls = _id_calls(connection, tables, routes, "Erase", deadline)
    finish = partial(_count_erased, calls)

    def after_scaling(changes: str) -> Continuation[int]:
        rest = partial(erase, connection, incarnation, routes.ids[_unapplied(routes, calls)])
        return partial(sequel, rest, changes, finish().__add__)

    return Exchange(connection, what, tables, calls, finish, again, after_scaling).run(deadline)


def contains(connection: Connection, incarnation: int, ids: Ints, deadline: Deadline | None = None) -> Mask:
    deadline, tables = deadline or connection.deadline(), table_set(connection, [incarnation])
    what, again = f"contains in {tables.label}", partial(contains, connection, incarnation, ids)
    try:
        routes = route(tables, ids.reshape(-1))
    except InvalidArgument as refusal:
        return refuse_unless_outdated(connection, tables, refusal, again)
    calls = _id_calls(connection, tables, routes, "Contains", deadline)

    def finish() -> Mask:
        present = np.concatenate([call.reply_columns["present"] for call in calls])
        return present[routes.where].reshape(ids.shape)

    def after_scaling(_changes: str) -> Continuation[Mask]:
        # Before a retry, the caller may have reused its array.
        return partial(contains, connection, incarnation, routes.ids[routes.where].reshape(ids.shape))

    return Exchange(connection, what, tables, calls, finish, again, after_scaling).run(deadline)


def clear(connection: Connection, incarnation: int, deadline: Deadline | None = None) -> None:
    deadline, tables = deadline or connection.deadline(), table_set(connection, [incarnation])
    requests = Requests(connection, tables, "Clear", [], deadline)
    calls = [requests.to(shard, 64) for shard in range(tables.shards)]

    def after_scaling(changes: str) -> Continuation[None]:
        if all(call.reply is not None for call in calls):
            return lambda deadline=None: None
        # A new shard cannot clear only some of its ids.
        return partial(sequel, partial(clear, connection, incarnation), changes)

    what = f"clear {tables.label}"
    Exchange(connection, what, tables, calls, lambda: None, None, after_scaling).run(deadline)
