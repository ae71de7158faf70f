"""Summing many terms of a gradient into few, so that a push of them does just what it would have done."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from embedps._calls.exchange import Exchange
from embedps._calls.gradient import Term
from embedps._calls.planning import shards_with
from embedps._calls.requests import Requests, lengths_column, spread
from embedps._calls.rerouting import rerouted, routed
from embedps._calls.table_set import table_set
from embedps._core.errors import Error, Unavailable
from embedps._core.jit import Ints, Mask
from embedps._core.limits import MAX_LISTS_PER_CALL
from embedps._transport.connection import Connection
from embedps._transport.link import SCALED
from embedps._transport.topology import Topology
from embedps._wire.layout import split


def merged(connection: Connection, incarnation: int, terms: Sequence[Term]) -> list[Term]:
    """At most two terms in place of these, which come from lookups; or these, if the shards cannot help.

    If their fences differ, the shards say which gradients are fenced by now. Those stay so for good, also
    under the oldest fence. The others pass the newest fence for just as long as they would pass their own.
    """
    shape = connection.tables[incarnation].spec.value_shape
    if len(terms) < 2 or any(term.values.shape[1:] != shape for term in terms):
        return list(terms)
    try:
        return connection.in_one_epoch(partial(_sums, connection, incarnation, terms))
    except Error:
        # The push will say so if it matters. A shard that knows no fences here refuses a table named twice.
        return list(terms)


def fewer_terms(connection: Connection, incarnation: int, terms: Sequence[Term]) -> list[Term]:
    """As `merged`, for more terms than a call can have, of which some may come from no lookup. It raises."""
    spec, kept, fenced = connection.tables[incarnation].spec, list[Term](), list[Term]()
    for term in terms:
        has_fences = (
            term.counts is not None and term.fences is not None and term.fences[term.counts > 0].all()
        )
        (fenced if has_fences and term.values.shape[1:] == spec.value_shape else kept).append(term)

    def sums(topology: Topology) -> list[Term]:
        pieces = rerouted(fenced, spec.index_num, len(topology.links))
        runs = [pieces[at : at + MAX_LISTS_PER_CALL] for at in range(0, len(pieces), MAX_LISTS_PER_CALL)]
        return [term for run in runs for term in _sums(connection, incarnation, run, topology)]

    return connection.in_one_epoch(sums) + kept


def _sums(connection: Connection, incarnation: int, terms: Sequence[Term], topology: Topology) -> list[Term]:
    terms = rerouted(terms, connection.tables[incarnation].spec.index_num, len(topology.links))
    # (shards, terms)
    counts = np.stack([term.counts for term in terms], axis=1)  # type: ignore[misc]
    fences = np.stack([term.fences for term in terms], axis=1)  # type: ignore[misc]
    # Never 0, which fences nothing: a restore may have moved ids to a shard that had none of them.
    newest = fences.max(axis=1, initial=1)
    oldest = np.where(counts > 0, fences, newest[:, None]).min(axis=1)
    ids = np.concatenate([term.ids for term in terms])
    values = np.concatenate([term.values for term in terms])
    if (oldest == newest).all():
        sums = [routed(connection, incarnation, ids, values)._replace(fences=newest)]
    else:
        live = _unfenced(connection, incarnation, terms, counts, fences)
        sums = [
            routed(connection, incarnation, ids[chosen], values[chosen])._replace(fences=fence)
            for chosen, fence in ((live, newest), (~live, oldest))
            if chosen.any()
        ]
    if topology.successor is not None:
        raise Unavailable(SCALED)
    return sums


def _unfenced(
    connection: Connection, incarnation: int, terms: Sequence[Term], counts: Ints, fences: Ints
) -> Mask:
    """For each id of each term, whether its gradient would be applied now."""
    deadline, tables = connection.deadline(), table_set(connection, [incarnation] * len(terms))
    if tables.shards != len(counts):
        raise Unavailable(SCALED)
    ids = [spread(term.ids, own) for term, own in zip(terms, counts.T.tolist(), strict=True)]
    requests = Requests(connection, tables, "Contains", [lengths_column(counts), ids], deadline)
    totals = counts.sum(axis=1).tolist()
    calls = [requests.to(shard, 128 + totals[shard], changes=False) for shard in shards_with(totals)]
    for call in calls:
        call.request.fences.extend(fences[call.link.index].tolist())

    def finish() -> Mask:
        by_shard = [split(call.reply_columns["present"], counts[call.link.index].tolist()) for call in calls]
        return np.concatenate([piece for of_term in zip(*by_shard, strict=True) for piece in of_term])

    return Exchange(connection, f"sum of gradients of {tables.label}", tables, calls, finish, None).run(
        deadline
    )
