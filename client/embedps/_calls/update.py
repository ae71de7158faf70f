"""Applying an export to a table, in pieces, after checking that all of it will fit."""

from collections.abc import Iterator

import numpy as np

from embedps._batch.inputs import as_rows, check_finite
from embedps._batch.table_set import table_set
from embedps._calls import mapping
from embedps._calls.export import export_ids
from embedps._calls.planning import overflow
from embedps._calls.stats import table_stats
from embedps._errors import InvalidArgument, Unavailable
from embedps._jit import Ints
from embedps._placement import Placement, check_id_range
from embedps._rows import Rows
from embedps._transport.connection import Connection

_PIECE_BYTES = 16 << 20


def _pieces(count: int, item_bytes: int) -> Iterator[slice]:
    step = max(_PIECE_BYTES // item_bytes, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def update(connection: Connection, incarnation: int, rows: Rows, replace: bool) -> None:
    if not isinstance(rows, Rows):
        raise InvalidArgument(f"update: expected Rows, got {type(rows).__name__}")
    try:
        _update(connection, incarnation, rows, replace)
    except Unavailable as error:
        # Finishing only the piece that failed would leave the rest undone, and doing all again is harmless.
        raise Unavailable(
            str(error), error.shards, lambda: update(connection, incarnation, rows, replace)
        ) from None


def _update(connection: Connection, incarnation: int, rows: Rows, replace: bool) -> None:
    resident = np.array([shard.rows for shard in table_stats(connection, incarnation).shards])
    tables = table_set(connection, [incarnation])
    spec, what = tables.specs[0], f"update of {tables.label}"
    ids = rows.ids
    values = as_rows(rows.values, (len(ids), *spec.value_shape), f"{what}: values")
    check_finite(values, f"{what}: values")
    for each in (ids, rows.erased):
        check_id_range(each, *spec._id_range, what)
    keys = rows.get_keys()
    leaving = np.unique(export_ids(connection, incarnation) if replace else rows.erased)
    leaving = leaving[~rows.contains(leaving)]

    def per_shard(these: Ints, present: bool) -> Ints:
        placement, total = Placement.of(spec.index_num, tables.shards), np.zeros(tables.shards, np.int64)
        for piece in _pieces(len(these), 8):
            chosen = these[piece][mapping.contains(connection, incarnation, these[piece]) == present]
            total += np.bincount(placement.owners(chosen), minlength=tables.shards)
        return total

    needed = resident - per_shard(leaving, present=True) + per_shard(keys, present=False)
    if error := overflow(tables, "update", needed[:, None]):
        raise error
    for piece in _pieces(len(leaving), 8):
        mapping.erase(connection, incarnation, leaving[piece])
    for piece in _pieces(len(ids), 8 + 4 * spec._width):
        mapping.put(connection, incarnation, ids[piece], values[piece], never_evict=True)
