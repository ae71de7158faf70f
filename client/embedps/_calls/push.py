"""Pushing gradients: a lookup's, summed straight into the requests, or sparse ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embedps._batch import row_kernels
from embedps._batch.blocks import NO_ROWS, Blocks
from embedps._batch.routing import route
from embedps._batch.table_set import Origin, TableSet, table_set
from embedps._calls.backward import Backward
from embedps._calls.planning import refuse_unless_outdated, shards_with
from embedps._errors import InvalidArgument
from embedps._gradient import Share, SparseGradient
from embedps._jit import Floats, Ints
from embedps._limits import check_call_size
from embedps._transport.connection import Connection
from embedps._transport.exchange import exchange
from embedps._transport.part import Part
from embedps._wire.precision import all_finite, narrow
from embedps.v1 import shard_pb2

# Learning rates for one push, by incarnation.
Rates = Mapping[int, float]
# Fills one array of ids and one of flat rows for every shard.
_Fill = Callable[[list[Ints], list[Floats]], None]


@dataclass(frozen=True)
class PushResult:
    """Distinct ids whose row was updated, and those with a fenced gradient."""

    applied: int
    stale: int


def check_origin(connection: Connection, incarnation: int, origin: Origin | None) -> None:
    if origin is not None and (origin.cluster, origin.incarnation) != (connection.cluster, incarnation):
        name = connection.tables[incarnation].spec.name
        earlier = "an earlier " if name == origin.name else ""
        raise InvalidArgument(f"push to table {name!r}: got a lookup of {earlier}table {origin.name!r}")


def push_backward(connection: Connection, backward: Backward, rates: Rates) -> PushResult:
    fetched, routes, chosen = backward.fetched, backward.routes, backward.tables
    if not chosen:
        return PushResult(0, 0)
    backward.check_inputs()
    tables = table_set(connection, [fetched.tables.incarnations[position] for position in chosen])
    for position, spec in zip(chosen, tables.specs, strict=True):
        _check_shape(spec.name, spec.value_shape, fetched.tables.specs[position].value_shape)

    def fill(ids: list[Ints], rows: list[Floats]) -> None:
        for target, source in zip(ids, routes.by_shard(routes.ids), strict=True):
            target[:] = source
        backward.sum_into(rows)

    def again() -> PushResult:
        return push_backward(connection, backward, rates)

    try:
        return _push(
            connection, tables, routes.counts[:, chosen], fetched.fences[:, chosen], fill, rates, again
        )
    except InvalidArgument:
        # If a gradient was not finite, name its feature.
        backward.check_inputs(everything=True)
        raise


def push_sparse(connection: Connection, gradients: Mapping[int, SparseGradient], rates: Rates) -> PushResult:
    """`gradients` is by incarnation."""
    shares: list[tuple[int, Share]] = []
    for key, gradient in gradients.items():
        check_origin(connection, key, gradient._origin)
        spec = connection.tables[key].spec
        for share in gradient._shares:
            _check_shape(spec.name, spec.value_shape, share.values.shape[1:])
            shares.append((key, share if share.counts is not None else routed(connection, key, *share[:2])))
    if not shares:
        return PushResult(0, 0)
    counts = np.stack([share.counts for _, share in shares], axis=1)  # type: ignore[misc]
    fences = np.stack([share.fences for _, share in shares], axis=1)  # type: ignore[misc]

    def fill(ids: list[Ints], rows: list[Floats]) -> None:
        stops = np.cumsum(counts, axis=0)
        for shard, (starts, ends) in enumerate(zip((stops - counts).tolist(), stops.tolist(), strict=True)):
            spans = [
                (share, slice(start, end))
                for (_, share), start, end in zip(shares, starts, ends, strict=True)
            ]
            np.concatenate([share.ids[span] for share, span in spans], out=ids[shard])
            np.concatenate([share.values[span].reshape(-1) for share, span in spans], out=rows[shard])

    tables = table_set(connection, [key for key, _ in shares])
    return _push(
        connection, tables, counts, fences, fill, rates, lambda: push_sparse(connection, gradients, rates)
    )


def routed(connection: Connection, incarnation: int, ids: Ints, values: Floats) -> Share:
    """Raw flat ids and their rows, summed by id and sorted by shard, without a fence."""
    tables = table_set(connection, [incarnation])
    routes = route(tables, ids)
    sums = np.zeros((len(routes.ids), *tables.specs[0].value_shape), np.float32)
    addresses = Blocks([sums], routes.counts, tables.widths, by_table=True).addresses
    row_kernels.scatter_add(addresses, routes.where, values.reshape(len(ids), tables.specs[0]._width))
    return Share(routes.ids, sums, routes.counts[:, 0], np.zeros(tables.shards, np.int64))


def _check_shape(name: str, expected: Sequence[int], got: Sequence[int]) -> None:
    if got != expected:
        raise InvalidArgument(f"push to table {name!r}: expected rows of shape {expected}, got {got}")


def _push(
    connection: Connection,
    tables: TableSet,
    counts: Ints,
    fences: Ints,
    fill: _Fill,
    rates: Rates,
    again: Callable[[], PushResult],
) -> PushResult:
    """`counts` and `fences` are (shards, lists)."""
    deadline, what = connection.deadline(), f"push to {tables.label}"
    if not tables.trainable.all():
        frozen = tables.specs[int(tables.trainable.argmin())].name
        error = InvalidArgument(f"push to table {frozen!r}: it is not trainable; nothing was changed")
        return refuse_unless_outdated(connection, tables, error, again)
    id_counts, values = counts.sum(axis=1).tolist(), (counts @ tables.widths).tolist()
    check_call_size(8 * sum(id_counts) + 4 * sum(values), what)
    ids: list[Ints] = [np.empty(0, np.int64)] * tables.shards
    rows, parts = [NO_ROWS] * tables.shards, []
    for shard in shards_with(id_counts):
        request = tables.request(shard_pb2.PushRequest, shard)
        request.fences.extend(fences[shard].tolist())
        request.learning_rates.update({key: lr for key, lr in rates.items() if key in tables.incarnations})
        sizes = (len(tables.specs), id_counts[shard], values[shard])
        part = Part(connection.links[shard], "Push", request, tables.layouts.push, sizes, 128, True, deadline)
        lengths, ids[shard], sent = part.columns
        lengths[:] = counts[shard]
        rows[shard] = sent if sent.dtype == np.float32 else np.empty(len(sent), np.float32)
        parts.append(part)
    fill(ids, rows)
    for part in parts:
        sent = part.columns[2]
        if sent.dtype != np.float32:
            narrow(rows[part.link.index], sent)
        if not all_finite(sent):
            raise InvalidArgument(
                f"{what}: expected gradients that are finite as {connection.settings.wire_dtype} when summed "
                "by id, got NaN or infinity; nothing was changed"
            )

    def finish() -> PushResult:
        return PushResult(*[sum([int(part.reply_columns[i][0]) for part in parts]) for i in range(2)])

    return exchange(connection, what, parts, deadline, finish, again)
