"""Applying an export to a table, in pieces, after checking that all of it will fit."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from embedps._calls import mapping
from embedps._calls.failures import after_changes
from embedps._calls.inputs import as_rows
from embedps._calls.planning import over_capacity
from embedps._calls.room import check_room
from embedps._calls.stats import table_stats
from embedps._calls.table_set import table_set
from embedps._core.errors import Error, InvalidArgument, Unavailable
from embedps._core.jit import Floats, Ints
from embedps._core.non_finite import NonFiniteRows
from embedps._core.placement import Placement, check_id_range
from embedps._export.export import export_ids
from embedps._export.imports import Arrival, warn_caller
from embedps._export.rows import Rows
from embedps._transport.connection import Connection
from embedps._transport.link import SCALED
from embedps._wire.precision import all_finite, check_fits

_PIECE_BYTES = 16 << 20


def _pieces(count: int, item_bytes: int) -> Iterator[slice]:
    step = max(_PIECE_BYTES // item_bytes, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def update(connection: Connection, incarnation: int, rows: Rows, replace: bool, begun: bool = False) -> None:
    """`begun` says that this is the retry of an update that may have changed some rows."""
    if not isinstance(rows, Rows):
        raise InvalidArgument(f"update: expected Rows, got {type(rows).__name__}")
    connection.before_change("update")
    arrival, steps = (
        Arrival(connection, incarnation, not rows.full, rows.since, rows.cursor, rows._chunk),
        None,
    )
    try:
        steps = _checked_steps(connection, incarnation, rows, replace, arrival)
        arrival.begin(replace)
        for step in steps:
            step()
            begun = True
    except Error as error:
        if begun:
            error = after_changes(error, "some of the update is applied, and making it again is safe")
        if isinstance(error, Unavailable):
            # Finishing only the piece that failed would leave the rest undone; doing all again is harmless.
            resume = partial(update, connection, incarnation, rows, replace, begun or steps is not None)
            error = Unavailable(str(error), error.shards, resume)
        raise error from None
    arrival.end(len(rows), warn_caller)


def _checked_steps(
    connection: Connection, incarnation: int, rows: Rows, replace: bool, arrival: Arrival
) -> list[Callable[[], object]]:
    """The erasures and puts to make, if all the rows are sound and fit."""
    # For the latest spec.
    table_stats(connection, incarnation)
    tables = table_set(connection, [incarnation])
    spec, what = tables.specs[0], f"update of {tables.label}"
    arrival.check(warn_caller)
    ids = rows.ids
    values = as_rows(rows.values, (len(ids), *spec.value_shape), f"{what}: values")
    _check_finite(ids, values.reshape(len(ids), spec._width), what)
    check_fits(ids, values, spec, what)
    for each in (ids, rows.erased):
        check_id_range(each, *spec._id_range, what)
    erased = np.unique(export_ids(connection, incarnation) if replace else rows.erased)
    erased = erased[~rows.contains(erased)]
    connection.in_one_epoch(lambda _: _check_fit(connection, incarnation, erased, rows.get_keys(), what))
    return [
        *(
            partial(mapping.erase, connection, incarnation, erased[piece])
            for piece in _pieces(len(erased), 8)
        ),
        *(
            partial(mapping.put, connection, incarnation, ids[piece], values[piece], never_evict=True)
            for piece in _pieces(len(ids), 8 + 4 * spec._width)
        ),
    ]


def _check_fit(connection: Connection, incarnation: int, erased: Ints, ids: Ints, what: str) -> None:
    tables = table_set(connection, [incarnation])
    resident = np.array([shard.rows for shard in table_stats(connection, incarnation).shards])
    if len(resident) != tables.shards:
        raise Unavailable(SCALED)
    placement = Placement.of(tables.specs[0].index_num, tables.shards)

    def per_shard(these: Ints, present: bool) -> Ints:
        total = np.zeros(tables.shards, np.int64)
        for piece in _pieces(len(these), 8):
            chosen = these[piece][mapping.contains(connection, incarnation, these[piece]) == present]
            total += np.bincount(placement.owners(chosen), minlength=tables.shards)
        return total

    leaving, arriving = per_shard(erased, present=True), per_shard(ids, present=False)
    if error := over_capacity(tables, "update", (resident - leaving + arriving)[:, None]):
        raise error
    check_room(connection, incarnation, leaving, arriving, what)


def _check_finite(ids: Ints, values: Floats, what: str) -> None:
    if all_finite(values):
        return
    non_finite = NonFiniteRows()
    for piece in _pieces(len(ids), values[0].nbytes):
        non_finite.add(ids[piece], values[piece])
    raise InvalidArgument(f"{what}: expected finite values, got {non_finite}; nothing was changed")
