"""A push's gradients, on their way from its lists to one per slot."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedps._core.jit import Floats, Ints, Slots
from embedps_server.store.rows import row_kernels


class Summand(NamedTuple):
    """One lookup's gradients for one table."""

    ids: Ints
    values: Floats
    # Rows born after this clock are skipped; 0 skips none.
    fence: int
    # From `RecentLookups`, if it knew them.
    slots: Slots | None = None


class Update(NamedTuple):
    """One gradient per slot, and how many distinct ids they reach and miss."""

    slots: Slots
    gradients: Floats
    applied: int
    stale: int


def summed(summands: Sequence[Summand], slots: list[Slots]) -> Update:
    """`slots` has each summand's, with ABSENT where it was fenced."""
    every = np.concatenate(slots)
    targets, where = np.unique(every, return_inverse=True)
    sums = np.zeros((len(targets), summands[0].values.shape[1]), np.float32)
    start = 0
    for summand in summands:
        row_kernels.accumulate(sums, where[start : start + len(summand.ids)], summand.values)
        start += len(summand.ids)
    fenced = np.concatenate([summand.ids for summand in summands])[every < 0]
    # What was fenced has been summed under ABSENT, which sorts first.
    skip = int(len(fenced) > 0)
    return Update(targets[skip:], sums[skip:], len(targets) - skip, len(np.unique(fenced)))
