"""A lookup of any number of features in any number of tables."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from embedps._batch.blocks import NO_ROWS, Blocks, Use
from embedps._batch.inputs import IdInput
from embedps._batch.routing import NO_PADDING, Routes, route
from embedps._batch.table_set import TableSet, table_set
from embedps._calls.planning import evicted_by_table, overflow, refuse_unless_outdated, shards_with
from embedps._jit import Floats, Ints
from embedps._limits import check_call_size
from embedps._transport.connection import Connection
from embedps._transport.exchange import exchange
from embedps._transport.part import Part
from embedps._wire.precision import widen
from embedps.v1 import shard_pb2

T = TypeVar("T")


class Wanted(NamedTuple):
    incarnation: int
    input: IdInput
    stop_gradient: bool = False


@dataclass(slots=True)
class Fetched:
    """A finished lookup: its results, and all that its backward pass needs."""

    tables: TableSet
    routes: Routes
    # These two are in the order of what was wanted.
    uses: list[Use]
    embeddings: list[Floats]
    # Per table.
    evicted: list[Ints]
    # (shards, tables)
    fences: Ints
    # A copy of the distinct rows, kept only for the gradients of scores.
    rows: Blocks | None


def fetch(connection: Connection, wanted: Sequence[Wanted], train: bool, wrap: Callable[[Fetched], T]) -> T:
    deadline = connection.deadline()
    tables = table_set(connection, list(dict.fromkeys([each.incarnation for each in wanted])))
    what = f"lookup in {tables.label}"
    uses = _arrange(tables, wanted)
    sizes = [math.prod(use.input.shape) * tables.specs[use.table]._width for use in uses]
    check_call_size(4 * sum(sizes), what)
    routes = _route(tables, uses)

    def again() -> T:
        return fetch(connection, wanted, train, wrap)

    training = routes.graded * (tables.trainable & train)
    if error := overflow(tables, "lookup", training):
        return refuse_unless_outdated(connection, tables, error, again)
    reinit = _route_reinit(tables, uses) if train else None
    parts = _parts(connection, tables, routes, training, reinit, deadline, what)

    def finish() -> T:
        blocks, fences = [NO_ROWS] * tables.shards, np.zeros_like(routes.counts)
        scored = any(use.input.scores is not None for use in uses)
        for part in parts:
            block = widen(part.reply_columns[0])
            blocks[part.link.index] = block.copy() if scored else block
            fences[part.link.index] = part.reply.fences[:]
        rows = Blocks(blocks, routes.counts, tables.widths)
        # One allocation: the allocator reuses a large block more readily than many middling ones.
        output, embeddings, start = np.empty(sum(sizes), np.float32), [], 0
        for use, size in zip(uses, sizes, strict=True):
            spec, out = tables.specs[use.table], output[start : start + size]
            use.forward(rows, routes.where, out.reshape(-1, spec._width))
            embeddings.append(out.reshape(use.input.shape + spec.value_shape))
            start += size
        evicted = evicted_by_table(tables, [(part.reply_columns[1], part.reply_columns[2]) for part in parts])
        return wrap(Fetched(tables, routes, uses, embeddings, evicted, fences, rows if scored else None))

    return exchange(connection, what, parts, deadline, finish, again)


def _arrange(tables: TableSet, wanted: Sequence[Wanted]) -> list[Use]:
    """Place the features' ids table by table, those that can get a gradient first."""
    positions = {key: position for position, key in enumerate(tables.incarnations)}
    uses = [Use(each.input, positions[each.incarnation], slice(0), each.stop_gradient) for each in wanted]
    start = 0
    for use in sorted(uses, key=lambda use: (use.table, use.stop_gradient)):
        use.span = slice(start, start + len(use.input.ids))
        start = use.span.stop
    return uses


def _route(tables: TableSet, uses: list[Use]) -> Routes:
    ends, padding = [(0, 0)] * len(tables.specs), NO_PADDING
    total = sum([len(use.input.ids) for use in uses])
    check_call_size(8 * total, tables.label)
    ids = uses[0].input.ids if len(uses) == 1 else np.empty(total, np.int64)
    for use in uses:
        graded_end, end = ends[use.table]
        ends[use.table] = max(graded_end, 0 if use.stop_gradient else use.span.stop), max(end, use.span.stop)
        if len(uses) > 1:
            ids[use.span] = use.input.ids
        if use.input.padding is not None:
            padding = np.zeros(total, np.bool_) if padding is NO_PADDING else padding
            padding[use.span] = use.input.padding
    return route(tables, ids, ends, padding)


def _route_reinit(tables: TableSet, uses: list[Use]) -> Routes | None:
    wanted = [
        Wanted(tables.incarnations[use.table], IdInput(reinit, ()))
        for use in uses
        if (reinit := use.input.reinit) is not None and len(reinit) and not use.stop_gradient
    ]
    if not wanted:
        return None
    nothing = [Wanted(key, IdInput(np.empty(0, np.int64), ())) for key in tables.incarnations]
    return _route(tables, _arrange(tables, wanted + nothing))


def _parts(
    connection: Connection,
    tables: TableSet,
    routes: Routes,
    training: Ints,
    reinit: Routes | None,
    deadline: float,
    what: str,
) -> list[Part]:
    layouts, lists = tables.layouts.lookup, len(tables.specs)
    ids, values = routes.by_shard(routes.ids), (routes.counts @ tables.widths).tolist()
    check_call_size(8 * len(routes.ids) + 4 * sum(values), what)
    fresh = [routes.ids[:0]] * tables.shards if reinit is None else reinit.by_shard(reinit.ids)
    parts = []
    for shard in shards_with([len(a) + len(b) for a, b in zip(ids, fresh, strict=True)]):
        request, counts = tables.request(shard_pb2.LookupRequest, shard), training[shard].tolist()
        request.training.extend(counts)
        request.row_dtype = connection.settings.wire_dtype
        sizes = (lists, len(ids[shard]), lists, len(fresh[shard]))
        reply_bytes = layouts.reply.plan((values[shard], lists, sum(counts))).size
        changes = any(counts) or len(fresh[shard]) > 0
        part = Part(
            connection.links[shard], "Lookup", request, layouts, sizes, reply_bytes, changes, deadline
        )
        lengths, sent_ids, fresh_lengths, fresh_ids = part.columns
        lengths[:], sent_ids[:] = routes.counts[shard], ids[shard]
        fresh_lengths[:], fresh_ids[:] = 0 if reinit is None else reinit.counts[shard], fresh[shard]
        parts.append(part)
    return parts
