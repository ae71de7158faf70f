"""Pushing gradients: a lookup's, or sparse ones."""

# Or every call would evaluate the annotations of its inner functions.
from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedps._calls.backward import Backward
from embedps._calls.exchange import Exchange, KeepRest
from embedps._calls.failures import only_once, sequel
from embedps._calls.gradient import SparseGradient, Term
from embedps._calls.merging import fewer_terms
from embedps._calls.planning import shards_with
from embedps._calls.requests import Requests, lengths_column, spread
from embedps._calls.rerouting import rerouted, routed, unapplied_terms
from embedps._calls.specs import refuse_unless_outdated
from embedps._calls.table_set import Origin, TableSet, table_set
from embedps._core.errors import InvalidArgument, Unavailable
from embedps._core.jit import Floats, Ints
from embedps._core.limits import MAX_LISTS_PER_CALL, check_call_size
from embedps._transport.connection import Connection
from embedps._transport.retry import Continuation, Deadline
from embedps._transport.shard_call import ShardCall
from embedps._wire.precision import ROW_DTYPES, all_finite, narrow

# Learning rates for one push, by incarnation.
Rates = Mapping[int, float]


class _Piece(NamedTuple):
    """Some lists of a push: their ids and flat gradients, each shard's in turn."""

    ids: Ints
    gradients: Floats
    # Per shard.
    id_counts: list[int]
    value_counts: list[int]
    # Whether the gradients are known to be finite.
    checked: bool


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


def push_backward(
    connection: Connection, backward: Backward, rates: Rates, deadline: Deadline | None = None
) -> PushResult:
    connection.before_change("push")
    fetched, routes, chosen = backward.fetched, backward.routes, backward.tables
    if not chosen:
        return PushResult(0, 0)
    backward.check_inputs()
    tables = table_set(connection, [fetched.tables.incarnations[position] for position in chosen])
    for position, spec in zip(chosen, tables.specs, strict=True):
        _check_shape(spec.name, spec.value_shape, fetched.tables.specs[position].value_shape)

    counts = routes.counts[:, chosen]

    def pieces() -> list[_Piece]:
        sums, finite = backward.summed()
        return [
            _Piece(routes.ids, sums, counts.sum(axis=1).tolist(), (counts @ tables.widths).tolist(), finite)
        ]

    again = partial(push_backward, connection, backward, rates)
    try:
        if len(counts) != tables.shards:
            keys = fetched.tables.incarnations
            gradients = {keys[at]: each for at, each in backward.sparse().items()}
            return push_sparse(connection, gradients, rates, deadline=deadline)
        return _push(connection, tables, counts, fetched.fences[:, chosen], pieces, rates, again, deadline)
    except InvalidArgument:
        # If a gradient was not finite, name its feature.
        backward.check_inputs(everything=True)
        raise


def push_sparse(
    connection: Connection,
    gradients: Mapping[int, SparseGradient],
    rates: Rates,
    keep_rest: KeepRest[PushResult] | None = None,
    begun: bool = False,
    owned: bool = False,
    deadline: Deadline | None = None,
) -> PushResult:
    """`gradients` is by incarnation. `begun` says that another rank has applied its share of this push.

    `owned` says that the gradients have been found finite, and that nobody will change them.
    """
    again = partial(push_sparse, connection, gradients, rates, keep_rest, begun, owned)
    for key, gradient in gradients.items():
        check_origin(connection, key, gradient._origin)
    terms = [(key, term) for key, gradient in gradients.items() for term in gradient._terms]
    if not terms:
        return PushResult(0, 0)
    if len(terms) > MAX_LISTS_PER_CALL:
        # A scaling to far fewer shards makes many terms of each.
        try:
            terms = [
                (key, term)
                for key, each in gradients.items()
                for term in fewer_terms(connection, key, each._terms)
            ]
        except Unavailable as error:
            # No shard has applied anything.
            raise Unavailable(
                str(error), tuple(range(len(connection.links))), only_once(again, "push")
            ) from None
        # The sums may not be finite.
        owned = False
    tables = table_set(connection, [key for key, _ in terms])
    try:
        for position, ((key, term), spec) in enumerate(zip(terms, tables.specs, strict=True)):
            _check_shape(spec.name, spec.value_shape, term.values.shape[1:])
            if term.counts is None:
                terms[position] = key, routed(connection, key, term.ids, term.values)
    except InvalidArgument as refusal:
        return refuse_unless_outdated(connection, tables, refusal, again)
    if any(len(term.counts) != tables.shards for _, term in terms):  # type: ignore[arg-type]
        anew = [
            (key, piece)
            for (key, term), spec in zip(terms, tables.specs, strict=True)
            for piece in rerouted([term], spec.index_num, tables.shards)
        ]
        return push_sparse(connection, _by_table(anew), rates, keep_rest, begun, owned, deadline)
    counts = np.array([term.counts for _, term in terms]).T
    fences = np.array([term.fences for _, term in terms]).T

    def pieces() -> list[_Piece]:
        sizes = zip(terms, counts.T.tolist(), (counts * tables.widths).T.tolist(), strict=True)
        return [_Piece(term.ids, term.values.ravel(), ids, values, owned) for (_, term), ids, values in sizes]

    return _push(
        connection, tables, counts, fences, pieces, rates, again, deadline, keep_rest, begun, not owned
    )


def _by_table(terms: Iterable[tuple[int, Term]]) -> dict[int, SparseGradient]:
    gradients: dict[int, SparseGradient] = {}
    for key, term in terms:
        gradients.setdefault(key, SparseGradient._of(None, []))._terms.append(term)
    return gradients


def _check_shape(name: str, expected: Sequence[int], got: Sequence[int]) -> None:
    if got != expected:
        raise InvalidArgument(f"push to table {name!r}: expected rows of shape {expected}, got {got}")


def _as_sent(piece: _Piece, wire_dtype: str, what: str) -> NDArray[Any]:
    sent: NDArray[Any] = piece.gradients
    if wire_dtype != "float32":
        narrow(piece.gradients, sent := np.empty(len(sent), ROW_DTYPES[wire_dtype]))
    if not ((piece.checked and sent is piece.gradients) or all_finite(sent)):
        raise InvalidArgument(
            f"{what}: expected gradients that are finite as {wire_dtype} when summed by id, "
            "got NaN or infinity; nothing was changed"
        )
    return sent


def _push(
    connection: Connection,
    tables: TableSet,
    counts: Ints,
    fences: Ints,
    pieces: Callable[[], list[_Piece]],
    rates: Rates,
    again: Continuation[PushResult],
    deadline: Deadline | None,
    keep_rest: KeepRest[PushResult] | None = None,
    begun: bool = False,
    borrows: bool = False,
) -> PushResult:
    """`counts` and `fences` are (shards, lists)."""
    deadline, what = deadline or connection.deadline(), f"push to {tables.label}"
    if not (begun or tables.trainable.all()):
        frozen = tables.specs[int(tables.trainable.argmin())].name
        error = InvalidArgument(f"push to table {frozen!r}: it is not trainable; nothing was changed")
        return refuse_unless_outdated(connection, tables, error, again)
    id_counts = counts.sum(axis=1).tolist()
    check_call_size(8 * sum(id_counts) + 4 * sum((counts @ tables.widths).tolist()), what)
    ids, gradients = [], []
    for piece in pieces():
        ids.append(spread(piece.ids, piece.id_counts))
        gradients.append(spread(_as_sent(piece, connection.settings.wire_dtype, what), piece.value_counts))
    requests = Requests(connection, tables, "Push", [lengths_column(counts), ids, gradients], deadline)
    calls, fences_of = [requests.to(shard, 128) for shard in shards_with(id_counts)], fences.tolist()
    own_rates = {key: lr for key, lr in rates.items() if key in tables.incarnations}
    for call in calls:
        request = call.request
        request.fences.extend(fences_of[call.link.index])
        if own_rates:
            request.learning_rates.update(own_rates)
        if begun:
            request.begun = True

    def after_scaling(changes: str) -> Continuation[PushResult]:
        answered, left = ([call for call in calls if (call.reply is None) == side] for side in (False, True))
        done = _result(answered)
        if not left:
            return lambda deadline=None: done

        def whole(rest: Callable[[], PushResult]) -> Continuation[PushResult]:
            return partial(
                sequel,
                rest,
                changes,
                lambda more: PushResult(done.applied + more.applied, done.stale + more.stale),
            )

        unapplied = _by_table(zip(tables.incarnations, unapplied_terms(tables, left), strict=True))
        keep = None if keep_rest is None else lambda rest: keep_rest(whole(rest))
        return whole(partial(push_sparse, connection, unapplied, rates, keep, begun or bool(answered), True))

    finish = partial(_result, calls)
    return Exchange(
        connection, what, tables, calls, finish, again, after_scaling, keep_rest=keep_rest, borrows=borrows
    ).run(deadline)


def _result(answered: Sequence[ShardCall]) -> PushResult:
    return PushResult(
        sum([int(call.reply_columns["applied"][0]) for call in answered]),
        sum([int(call.reply_columns["stale"][0]) for call in answered]),
    )
