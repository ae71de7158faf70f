"""Sorting gradients by shard where no lookup has: those of raw ids, and those from before a scaling."""

from collections.abc import Iterable, Sequence

import numpy as np

from embedps._calls.blocks import Blocks
from embedps._calls.gradient import Term
from embedps._calls.routing import route
from embedps._calls.table_set import TableSet, table_set
from embedps._core.jit import Floats, Ints
from embedps._core.placement import Placement
from embedps._transport.connection import Connection
from embedps._transport.shard_call import ShardCall
from embedps._wire.layout import split
from embedps._wire.precision import widen


def routed(connection: Connection, incarnation: int, ids: Ints, values: Floats) -> Term:
    """Raw flat ids and their rows, summed by id and sorted by shard, without a fence."""
    tables = table_set(connection, [incarnation])
    routes = route(tables, ids)
    sums = np.zeros((len(routes.ids), *tables.specs[0].value_shape), np.float32)
    Blocks([sums], routes.counts, tables.widths).add(
        routes.where, values.reshape(len(ids), tables.specs[0]._width)
    )
    return Term(routes.ids, sums, routes.counts[:, 0], np.zeros(tables.shards, np.int64))


def unapplied_terms(tables: TableSet, calls: Sequence[ShardCall]) -> list[Term]:
    """One for each list of a push, from what these calls carry: its caller may have reused its arrays."""
    counts, fences = np.zeros((2, len(tables.specs), tables.shards), np.int64)
    ids, values = [], []
    for call in calls:
        shard, columns = call.link.index, call.request_columns(tables.layouts.push.request)
        counts[:, shard], fences[:, shard] = columns["ids:lengths"], call.request.fences[:]
        ids.append(split(columns["ids:values"], counts[:, shard].tolist()))
        values.append(split(widen(columns["gradients"]), (counts[:, shard] * tables.widths).tolist()))
    return [
        Term(
            np.concatenate([each[number] for each in ids]),
            np.concatenate([each[number] for each in values]).reshape(-1, *spec.value_shape),
            counts[number],
            fences[number],
        )
        for number, spec in enumerate(tables.specs)
    ]


def rerouted(terms: Iterable[Term], index_num: int | None, shards: int) -> list[Term]:
    """Terms for so many shards, at least one for each. An id keeps its fences, and the order of its sum."""
    return [piece for term in terms for piece in _pieces(term, index_num, shards)]


def _pieces(term: Term, index_num: int | None, shards: int) -> list[Term]:
    """A term has one fence per shard, and a new shard may have ids of several old ones."""
    if term.counts is None or term.fences is None or len(term.counts) == shards:
        return [term]
    owners = Placement.of(index_num, shards).owners(term.ids).astype(np.int64)
    fences, fence_numbers = np.unique(term.fences, return_inverse=True)
    # A list is a new shard's ids under one fence. Piece `k` has each shard's `k`th list.
    keys = owners * len(fences) + np.repeat(fence_numbers, term.counts)
    lists, list_of_id = np.unique(keys, return_inverse=True)
    list_owners, list_fences = np.divmod(lists, len(fences))
    piece_of_list = np.arange(len(lists)) - np.searchsorted(list_owners, list_owners)
    pieces = []
    for number in range(piece_of_list.max(initial=0) + 1):
        own = piece_of_list == number
        chosen = np.flatnonzero(own[list_of_id])
        chosen = chosen[np.argsort(owners[chosen], kind="stable")]
        its_fences = np.zeros(shards, np.int64)
        its_fences[list_owners[own]] = fences[list_fences[own]]
        counts = np.bincount(owners[chosen], minlength=shards)
        pieces.append(Term(term.ids[chosen], term.values[chosen], counts, its_fences))
    return pieces
