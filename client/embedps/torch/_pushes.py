"""A step's pushes, which can be finished after a failure."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from embedps._calls.push import push_sparse
from embedps._errors import Error, InvalidArgument, Unavailable
from embedps._gradient import SparseGradient
from embedps._table import Table
from embedps._transport.connection import Connection
from embedps._wire.precision import all_finite
from embedps.torch._ranks import Ranks, Shares

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_OUTCOMES = (*Error.__subclasses__(), Error)


def check_finite(tables: Sequence[Table], shares: Shares, ranks: Ranks | None) -> None:
    """Refuse on every rank what one of them could not push, before any has pushed."""
    faults = (i for i, table in enumerate(tables) if not all(_sendable(table, s.values) for s in shares[i]))
    fault = next(faults, -1)
    for rank, position in enumerate(ranks.gather(fault) if ranks else [fault]):
        if position >= 0:
            raise InvalidArgument(
                f"push to table {tables[position].name!r}: expected finite gradients, got NaN or infinity"
                f"{f' on rank {rank}' if ranks else ''}; nothing was changed, and zero_grad() drops them"
            )


def _sendable(table: Table, values: np.ndarray) -> bool:
    if table._connection.settings.wire_dtype == "float16":
        return bool(np.abs(values).max(initial=0) <= _FLOAT16_MAX)
    return all_finite(values)


class Pushes:
    """One push per client, in order. A push that was not confirmed stays first in line."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []
        # True on every rank if it is on one.
        self.unfinished = False

    def add(self, tables: Sequence[Table], shares: Shares, rates: Sequence[float]) -> None:
        gradients: dict[Connection, dict[int, SparseGradient]] = {}
        by_client: dict[Connection, dict[int, float]] = {}
        for table, own, rate in zip(tables, shares, rates, strict=True):
            if kept := [share for share in own if len(share.ids)]:
                gradients.setdefault(table._connection, {})[table._key] = SparseGradient._of(None, kept)
                by_client.setdefault(table._connection, {})[table._key] = rate
        self._waiting += [partial(push_sparse, each, gradients[each], by_client[each]) for each in gradients]

    def finish(self, ranks: Ranks | None) -> None:
        """Return once all ranks' pushes are applied, or raise on all of them."""
        self.unfinished = True
        try:
            self._send()
        except Error as error:
            if ranks:
                ranks.gather(next(i for i, kind in enumerate(_OUTCOMES) if isinstance(error, kind)))
            raise
        for rank, outcome in enumerate(ranks.gather(-1) if ranks else []):
            if outcome >= 0:
                raise _OUTCOMES[outcome](
                    f"SparseOptimizer.step: the push failed on rank {rank}; see its error"
                )
        self.unfinished = False

    def _send(self) -> None:
        while self._waiting:
            push = self._waiting.pop(0)
            try:
                push()
            except Unavailable as error:
                self._waiting.insert(0, error._resume or push)
                # Only the next step may resume it, or the queue would lose track.
                raise Unavailable(f"{error}; call step() again to finish", error.shards) from None
