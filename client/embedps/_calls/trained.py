"""What a lookup had done when a restore or a scaling made it plan again, and must not do twice."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedps._calls.planning import evicted_by_table
from embedps._calls.routing import Routes
from embedps._calls.table_set import TableSet
from embedps._core.jit import Bytes, Ints, Mask
from embedps._core.placement import Placement
from embedps._transport.shard_call import ShardCall


class Trained(NamedTuple):
    # For each earlier plan, by (its shards, tables): the shares that were applied.
    shares: list[Mask]
    # Both per table. `absent` ids had no row when their share began.
    evicted: list[Ints]
    absent: list[Ints]

    def covers(self, tables: TableSet, routes: Routes) -> Mask:
        """Which of `routes.ids` were in those shares."""
        covered = np.zeros(len(routes.ids), np.bool_)
        for table, own in enumerate(routes.by_table()):
            for applied in self.shares:
                owners = Placement.of(tables.specs[table].index_num, len(applied)).owners(routes.ids[own])
                covered[own] |= applied[owners, table]
        return covered


def trained_so_far(
    tables: TableSet, routes: Routes, calls: Sequence[ShardCall], reshaped: Mask, earlier: Trained | None
) -> Trained:
    """Nothing is left of what was done to the `reshaped` tables."""
    answered = [call for call in calls if call.reply is not None]
    applied = np.zeros(routes.counts.shape, np.bool_)
    applied[[call.link.index for call in answered]] = True
    absent = absent_flags(routes, answered, earlier)

    def kept(by_table: Sequence[Ints]) -> list[Ints]:
        return [ids[:0] if gone else ids for ids, gone in zip(by_table, reshaped, strict=True)]

    return Trained(
        [each & ~reshaped for each in [*(earlier.shares if earlier else ()), applied]],
        kept(all_evicted(tables, answered, earlier)),
        kept([routes.ids[own][absent[own] > 0] for own in routes.by_table()]),
    )


def all_evicted(tables: TableSet, answered: Sequence[ShardCall], earlier: Trained | None) -> list[Ints]:
    """Per table."""
    evicted = evicted_by_table(tables, [call.reply_columns for call in answered])
    if earlier is None:
        return evicted
    return [np.concatenate(pair, dtype=pair[1].dtype) for pair in zip(earlier.evicted, evicted, strict=True)]


def absent_flags(routes: Routes, answered: Sequence[ShardCall], earlier: Trained | None) -> Bytes:
    """For each of `routes.ids`, 1 if a shard has said that it had no row. A last 0 is for padding."""
    absent = np.zeros(len(routes.ids) + 1, np.uint8)
    by_shard = routes.by_shard(absent)
    for call in answered:
        # A shard of 0.1.0 sends none.
        if bits := call.reply.absent:
            own = by_shard[call.link.index]
            own[:] = np.unpackbits(np.frombuffer(bits, np.uint8), count=len(own))
    if earlier is not None:
        for own, ids in zip(routes.by_table(), earlier.absent, strict=True):
            absent[own] |= np.isin(routes.ids[own], ids)
    return absent
