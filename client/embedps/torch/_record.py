"""The gradients that a module has recorded since the last step."""

from dataclasses import dataclass

import numpy as np

from embedps._calls.push import routed
from embedps._gradient import Share
from embedps._table import Table

_MERGE_FROM = 16


@dataclass(eq=False)
class Term:
    """One backward pass's gradient for one table."""

    # None once the user has set its leaf's `grad` to None.
    share: Share | None
    # A leaf stands for it, and may hold changes that have not been written back.
    exposed: bool = False


class Record:
    """One table's terms, in one module."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._merge_at = _MERGE_FROM
        self.terms: list[Term] = []

    def add(self, share: Share) -> None:
        self.terms.append(Term(share))
        if len(self.terms) >= self._merge_at:
            self._merge()
            self._merge_at = max(_MERGE_FROM, 2 * len(self.terms))

    def _merge(self) -> None:
        """Sum the terms that have equal fences, so that a long accumulation takes bounded memory."""
        by_fence: dict[bytes, list[Share]] = {}
        for term in self.terms:
            if not term.exposed and term.share is not None and term.share.fences is not None:
                by_fence.setdefault(term.share.fences.tobytes(), []).append(term.share)
        self.terms = [term for term in self.terms if term.exposed]
        self.terms += [
            Term(shares[0] if len(shares) == 1 else self._sum(shares)) for shares in by_fence.values()
        ]

    def _sum(self, shares: list[Share]) -> Share:
        ids = np.concatenate([share.ids for share in shares])
        values = np.concatenate([share.values for share in shares])
        return routed(self._table._connection, self._table._key, ids, values)._replace(
            fences=shares[0].fences
        )
