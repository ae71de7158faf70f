"""The gradients that a module has recorded since the last step."""

import threading
from dataclasses import dataclass

from embedps._api.table import Table
from embedps._calls.gradient import Term
from embedps._calls.merging import merged
from embedps._core.locking import under_lock

_MERGE_FROM = 16


@dataclass(eq=False)
class Entry:
    """One backward pass's gradient for one table."""

    # None once the user has set its leaf's `grad` to None.
    term: Term | None
    # A leaf stands for it, and may hold changes that have not been written back.
    exposed: bool = False


class Record:
    """One table's entries, in one module."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._merge_at = _MERGE_FROM
        self.entries: list[Entry] = []
        # A merge may wait for the shards, and would drop what another thread adds meanwhile.
        self._adding = threading.RLock()

    def add(self, term: Term) -> None:
        under_lock(self._adding, self._add, term)

    def _add(self, term: Term) -> None:
        self.entries.append(Entry(term))
        if len(self.entries) >= self._merge_at:
            self.merge()

    def merge(self) -> None:
        """Sum the entries, so that the memory of a long accumulation follows its distinct ids."""
        if len(self.entries) < _MERGE_FROM:
            return
        terms = [entry.term for entry in self.entries if not entry.exposed and entry.term is not None]
        sums = merged(self.table._connection, self.table._key, terms)
        self.entries = [*(entry for entry in self.entries if entry.exposed), *map(Entry, sums)]
        self._merge_at = max(_MERGE_FROM, 2 * len(self.entries))
