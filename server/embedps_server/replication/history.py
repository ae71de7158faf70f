"""Comparing two logs without reading them.

One process writes all the records of a term, so logs that have the same start of a term agree up to where
the shorter one leaves that term.
"""

from typing import NamedTuple

from embedps.v1.replication_pb2 import LogHistory, TermStart

# A replica that was away for more elections than this gets a snapshot.
_MOST_STARTS = 64


class History(NamedTuple):
    starts: tuple[TermStart, ...] = ()
    # The index of the last record. The first has 1.
    end: int = 0

    @classmethod
    def from_message(cls, message: LogHistory) -> "History":
        return cls(tuple(message.starts), message.end)

    def to_message(self) -> LogHistory:
        return LogHistory(starts=self.starts, end=self.end)

    @property
    def last_term(self) -> int:
        return self.starts[-1].term if self.starts else 0

    def with_record(self, start: TermStart | None = None) -> "History":
        """`start` is the record's message, if it begins a term."""
        return History(self.starts if start is None else (*self.starts, start)[-_MOST_STARTS:], self.end + 1)

    def shared_with(self, other: "History") -> int:
        """The index up to which both are known to have the same records."""
        theirs = other._term_ends()
        return max((min(end, theirs.get(key, 0)) for key, end in self._term_ends().items()), default=0)

    def _term_ends(self) -> dict[tuple[int, int, int], int]:
        ends = [*(start.index - 1 for start in self.starts[1:]), self.end]
        keys = [(start.term, start.index, start.process) for start in self.starts]
        return dict(zip(keys, ends, strict=False))
