"""A step's pushes, which can be finished after a failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from embedps._api.table import Table
from embedps._calls.failures import after_changes
from embedps._calls.gradient import SparseGradient
from embedps._calls.push import PushResult, push_sparse
from embedps._core.errors import Error, InvalidArgument, Unavailable
from embedps._transport.connection import Connection
from embedps._wire.precision import all_finite
from embedps.torch._ranks import Ranks, TermsByTable

_FLOAT16_MAX = float(np.finfo(np.float16).max)
# What a rank tells the others: the position of its error's class here, or one of these two.
_ERRORS = (*Error.__subclasses__(), Error)
_APPLIED, _NOTHING_TO_PUSH = -1, -2
_INVALID, _UNCONFIRMED = _ERRORS.index(InvalidArgument), _ERRORS.index(Unavailable)


def check_finite(tables: Sequence[Table], terms: TermsByTable, ranks: Ranks | None) -> None:
    """Refuse on every rank what one of them could not push, before any has pushed."""
    faults = (i for i, table in enumerate(tables) if not all(_sendable(table, t.values) for t in terms[i]))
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


@dataclass
class _Push:
    """One client's gradients of one step."""

    connection: Connection
    gradients: dict[int, SparseGradient]
    rates: dict[int, float]
    begun: bool = False
    # Once anything may have been sent: what finishes the push, and applies nothing twice.
    rest: Callable[[], PushResult] | None = None

    def finish(self) -> None:
        if self.rest is None:
            push_sparse(self.connection, self.gradients, self.rates, self._keep, self.begun, owned=True)
        else:
            self.rest()

    def _keep(self, rest: Callable[[], PushResult]) -> None:
        self.rest = rest


class Pushes:
    """One push per client, in order. One that was not confirmed, or was interrupted, stays first in line."""

    # Whether any of this step's has been applied, and the last that was refused.
    _applied = False
    _refused: _Push | None = None

    def __init__(self) -> None:
        self._waiting: list[_Push] = []
        # True on every rank if it is on one.
        self.unfinished = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(
        self, tables: Sequence[Table], terms: TermsByTable, rates: Sequence[float], ranks: Ranks | None
    ) -> None:
        """All or none, even under Ctrl-C. The other ranks push the rest of these terms."""
        pushes: dict[Connection, _Push] = {}
        for table, own, rate in zip(tables, terms, rates, strict=True):
            # The ranks name the same tables, so that a frozen one is refused on all.
            if kept := [term for term in own if len(term.ids)] or (own[:1] if ranks else []):
                push = pushes.setdefault(table._connection, _Push(table._connection, {}, {}))
                push.gradients[table._key], push.rates[table._key] = SparseGradient._of(None, kept), rate
        self._applied, self.unfinished = False, True
        self._waiting += [push for push in pushes.values() if any(map(_has_ids, push.gradients.values()))]

    def finish(self, ranks: Ranks | None) -> None:
        """Return once all ranks' pushes are applied, or raise on all of them."""
        error = self._send()
        outcomes = self._gather(ranks, error)
        if _INVALID in outcomes and (_APPLIED in outcomes or _UNCONFIRMED in outcomes):
            # A table was frozen between two ranks' pushes. Any other refusal is only repeated.
            if isinstance(error, InvalidArgument) and self._refused is not None:
                # While the other push is in doubt, this one waits with it for the next step.
                self._refused.begun = _APPLIED in outcomes
                self._waiting.insert(0, self._refused)
                error = self._send() if self._refused.begun else None
            outcomes = self._gather(ranks, error)
        self._refused = None
        for rank, outcome in enumerate(outcomes):
            if error is None and outcome >= 0:
                error = _ERRORS[outcome](
                    f"SparseOptimizer.step: the push failed on rank {rank}; see its error"
                )
        if error is None:
            self.unfinished = False
        elif self._applied or any(each not in (_INVALID, _NOTHING_TO_PUSH) for each in outcomes):
            raise after_changes(error, "other pushes of this step may be applied")
        else:
            raise error

    def flush(self, ranks: Ranks | None) -> None:
        if self.unfinished:
            self.finish(ranks)

    def _gather(self, ranks: Ranks | None, error: Error | None) -> list[int]:
        """Every rank's outcome; none for a process that trains alone."""
        otherwise = _APPLIED if self._applied else _NOTHING_TO_PUSH
        own = next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), otherwise)
        return ranks.gather(own) if ranks else []

    def _send(self) -> Error | None:
        while self._waiting:
            try:
                self._waiting[0].finish()
                self._applied = True
            except Unavailable as error:
                # Only the next step may resume it, or the queue would lose track.
                return Unavailable(f"{error}; call step() again, or flush(), to finish", error.shards)
            except Error as error:
                self._refused = self._waiting.pop(0)
                self._refused.rest = None
                return error
            del self._waiting[0]
        return None


def _has_ids(gradient: SparseGradient) -> bool:
    return any(len(term.ids) for term in gradient._terms)
