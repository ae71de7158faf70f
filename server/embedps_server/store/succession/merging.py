"""One heir's order of use, from those of its sources."""

from collections.abc import Sequence

import numpy as np

from embedps_server.store.succession import columns
from embedps_server.store.succession.columns import Columns, Types


def least_recent_first(types: Types, by_source: Sequence[Sequence[Columns]]) -> Columns:
    """Shards share no clock, so orders merge by rank from the most recent id, and by age if there is one."""
    merged = columns.joined({**types, **columns.RANK}, (page for pages in by_source for page in pages))
    if len(by_source) > 1:
        merged = columns.picked(merged, np.argsort(-merged["rank"], kind="stable"))
        if "age" in merged:
            merged = columns.picked(merged, np.argsort(-merged["age"], kind="stable"))
    return merged


def worth_most(order: Columns, capacity: int) -> Columns:
    """Without the rows that the table's policy would evict first."""
    if (excess := len(order["id"]) - capacity) <= 0:
        return order
    if "score" not in order:
        return columns.picked(order, np.s_[excess:])
    stays = np.ones(len(order["id"]), np.bool_)
    stays[np.argsort(order["score"], kind="stable")[:excess]] = False
    return columns.picked(order, stays)
