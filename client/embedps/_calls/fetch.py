"""A lookup of any number of features in any number of tables."""

# Or every call would evaluate the annotations of its inner functions.
from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from embedps._calls.blocks import NO_ROWS, Blocks, RoutedFeature, aligned_floats
from embedps._calls.exchange import Exchange
from embedps._calls.failures import sequel
from embedps._calls.inputs import IdInput
from embedps._calls.planning import over_capacity, shards_with
from embedps._calls.requests import Requests, empty_lists, lengths_column, spread
from embedps._calls.routing import NO_PADDING, Routes, route
from embedps._calls.specs import refuse_unless_outdated
from embedps._calls.table_set import TableSet, table_set
from embedps._calls.tallies import Tally
from embedps._calls.trained import Trained, absent_flags, all_evicted, trained_so_far
from embedps._core.errors import InvalidArgument
from embedps._core.jit import Bytes, Floats, Ints, Mask
from embedps._core.limits import check_call_size
from embedps._core.old_names import set_renamed_state
from embedps._transport.connection import Connection
from embedps._transport.retry import Continuation, Deadline
from embedps._transport.shard_call import ShardCall
from embedps._wire.precision import ROW_DTYPES, all_finite, widen

T = TypeVar("T")


class FeatureQuery(NamedTuple):
    incarnation: int
    input: IdInput
    stop_gradient: bool = False
    tally: Tally | None = None


@dataclass(slots=True)
class Fetched:
    """A finished lookup: its results, and all that its backward pass needs."""

    tables: TableSet
    routes: Routes
    # These two are in the order of the queries.
    features: list[RoutedFeature]
    embeddings: list[Floats]
    # Per table.
    evicted: list[Ints]
    # (shards, tables)
    fences: Ints
    # A copy of the distinct rows, kept only for the gradients of scores.
    rows: Blocks | None

    __setstate__ = set_renamed_state

    def is_graded(self, feature: RoutedFeature) -> bool:
        """Whether its rows take a gradient."""
        return not feature.stop_gradient and self.tables.specs[feature.table].trainable


def fetch(
    connection: Connection,
    queries: Sequence[FeatureQuery],
    train: bool,
    wrap: Callable[[Fetched], T],
    expand: bool = True,
    trained: Trained | None = None,
    deadline: Deadline | None = None,
) -> T:
    """Without `expand`, there are no embeddings, and the distinct rows can be read until `wrap` returns."""
    deadline, train = deadline or connection.deadline(), train and not connection.settings.read_only
    tables = table_set(connection, list(dict.fromkeys([each.incarnation for each in queries])))
    what, again = (
        f"lookup in {tables.label}",
        partial(fetch, connection, queries, train, wrap, expand, trained),
    )
    features = _arrange(tables, queries)
    sizes = [math.prod(feature.input.shape) * tables.specs[feature.table]._width for feature in features]
    check_call_size(4 * sum(sizes), what)
    try:
        routes = _route(tables, features)
        reinit = _route_reinit(tables, features) if train else None
    except InvalidArgument as refusal:
        return refuse_unless_outdated(connection, tables, refusal, again)
    to_train = routes.graded
    if trained is not None:
        routes, to_train = routes.deferring(trained.covers(tables, routes))
        reinit = reinit and reinit.only(~trained.covers(tables, reinit))
    training = to_train * (tables.trainable & train)
    if error := over_capacity(tables, "lookup", training):
        return refuse_unless_outdated(connection, tables, error, again)
    calls = _calls(connection, tables, routes, training, reinit, deadline, what)
    if is_tallied := any(each.tally for each in queries):
        for call in calls:
            call.request.report_absent = True

    def after_reshape(reshaped: Mask) -> Continuation[T]:
        so_far = trained_so_far(tables, routes, calls, reshaped, trained)
        return partial(fetch, connection, _as_routed(queries, features, routes), train, wrap, expand, so_far)

    def after_scaling(changes: str) -> Continuation[T]:
        # Every row is read again, so that it comes with the fence of the shard that has it now.
        return partial(sequel, after_reshape(tables.reshaped(connection.tables)), changes)

    def finish() -> T:
        blocks, fences = [NO_ROWS] * tables.shards, np.zeros_like(routes.counts)
        scored = expand and any(feature.input.scores is not None for feature in features)
        for call in calls:
            sent = call.reply_columns["embeddings"]
            block = widen(sent)
            if sent.itemsize == 2 and not all_finite(sent):
                raise _too_large(tables, routes, call.link.index, block, connection.settings.wire_dtype)
            blocks[call.link.index] = block.copy() if scored else block
            fences[call.link.index] = call.reply.fences[:]
        rows = Blocks(blocks, routes.counts, tables.widths)
        evicted = all_evicted(tables, calls, trained)
        if is_tallied:
            _tally(queries, features, routes, absent_flags(routes, calls, trained))
        if not expand:
            return wrap(Fetched(tables, routes, features, [], evicted, fences, rows))
        # One allocation: the allocator reuses a large block more readily than many middling ones.
        output, embeddings, start = aligned_floats(sum(sizes)), [], 0
        for feature, size in zip(features, sizes, strict=True):
            spec, out = tables.specs[feature.table], output[start : start + size]
            feature.forward(rows, routes.where, out.reshape(-1, spec._width))
            embeddings.append(out.reshape(feature.input.shape + spec.value_shape))
            start += size
        return wrap(Fetched(tables, routes, features, embeddings, evicted, fences, rows if scored else None))

    return Exchange(connection, what, tables, calls, finish, again, after_scaling, after_reshape).run(
        deadline
    )


def _tally(
    queries: Sequence[FeatureQuery], features: list[RoutedFeature], routes: Routes, absent: Bytes
) -> None:
    for query, feature in zip(queries, features, strict=True):
        if query.tally is not None:
            query.tally.add(absent, routes.where[feature.span])


def _as_routed(
    queries: Sequence[FeatureQuery], features: list[RoutedFeature], routes: Routes
) -> list[FeatureQuery]:
    """The queries with the ids that they had at first: before a retry, the caller may have reused its own."""
    restored = []
    for query, feature in zip(queries, features, strict=True):
        ids, where = query.input.ids.copy(), routes.where[feature.span]
        ids[where >= 0] = routes.ids[where[where >= 0]]
        restored.append(query._replace(input=replace(query.input, ids=ids)))
    return restored


def _too_large(
    tables: TableSet, routes: Routes, shard: int, block: Floats, wire_dtype: str
) -> InvalidArgument:
    counts = routes.counts[shard]
    table_of_row = np.repeat(np.arange(len(counts)), counts)
    row = np.searchsorted(np.cumsum(tables.widths[table_of_row]), np.isfinite(block).argmin(), "right")
    limit = "65,504" if wire_dtype == "float16" else "3.39e38"
    return InvalidArgument(
        f"lookup in table {tables.specs[table_of_row[row]].name!r}: the row of id "
        f"{routes.by_shard(routes.ids)[shard][row]} has a value that is not finite as {wire_dtype}, which "
        f'ends at ±{limit}; connect with wire_dtype="float32" to read it'
    )


def _arrange(tables: TableSet, queries: Sequence[FeatureQuery]) -> list[RoutedFeature]:
    """Place the features' ids table by table, those that can get a gradient first."""
    positions = {key: position for position, key in enumerate(tables.incarnations)}
    features = [
        RoutedFeature(each.input, positions[each.incarnation], slice(0), each.stop_gradient)
        for each in queries
    ]
    start = 0
    for feature in sorted(features, key=lambda feature: (feature.table, feature.stop_gradient)):
        feature.span = slice(start, start + len(feature.input.ids))
        start = feature.span.stop
    return features


def _route(tables: TableSet, features: list[RoutedFeature]) -> Routes:
    ends, padding = [(0, 0)] * len(tables.specs), NO_PADDING
    total = sum([len(feature.input.ids) for feature in features])
    check_call_size(8 * total, tables.label)
    ids = features[0].input.ids if len(features) == 1 else np.empty(total, np.int64)
    for feature in features:
        graded_end, end = ends[feature.table]
        ends[feature.table] = (
            max(graded_end, 0 if feature.stop_gradient else feature.span.stop),
            max(end, feature.span.stop),
        )
        if len(features) > 1:
            ids[feature.span] = feature.input.ids
        if feature.input.padding is not None:
            padding = np.zeros(total, np.bool_) if padding is NO_PADDING else padding
            padding[feature.span] = feature.input.padding
    return route(tables, ids, ends, padding)


def _route_reinit(tables: TableSet, features: list[RoutedFeature]) -> Routes | None:
    queries = [
        FeatureQuery(tables.incarnations[feature.table], IdInput(reinit, ()))
        for feature in features
        if (reinit := feature.input.reinit) is not None and len(reinit) and not feature.stop_gradient
    ]
    if not queries:
        return None
    nothing = [FeatureQuery(key, IdInput(np.empty(0, np.int64), ())) for key in tables.incarnations]
    return _route(tables, _arrange(tables, queries + nothing))


def _calls(
    connection: Connection,
    tables: TableSet,
    routes: Routes,
    training: Ints,
    reinit: Routes | None,
    deadline: Deadline,
    what: str,
) -> list[ShardCall]:
    counts, values = routes.counts.sum(axis=1).tolist(), (routes.counts @ tables.widths).tolist()
    check_call_size(8 * len(routes.ids) + 4 * sum(values), what)
    columns = [
        lengths_column(routes.counts),
        [spread(routes.ids, counts)],
        empty_lists(*routes.counts.shape),
        [],
    ]
    fresh = [0] * tables.shards
    if reinit is not None:
        fresh = reinit.counts.sum(axis=1).tolist()
        columns[2:] = lengths_column(reinit.counts), [spread(reinit.ids, fresh)]
    requests, row_dtype = (
        Requests(connection, tables, "Lookup", columns, deadline),
        connection.settings.wire_dtype,
    )
    value_bytes, lengths_bytes = ROW_DTYPES[row_dtype].itemsize, 4 * len(tables.specs) + 16
    calls, training_of = [], training.tolist()
    for shard in shards_with(map(max, counts, fresh)):
        # Each id that trains may evict one.
        evictions = sum(training_of[shard])
        reply_bytes = value_bytes * values[shard] + lengths_bytes + 8 * evictions
        call = requests.to(shard, reply_bytes, changes=evictions + fresh[shard] > 0)
        call.request.training.extend(training_of[shard])
        call.request.row_dtype = row_dtype
        calls.append(call)
    return calls
