"""What a shard remembers of each client, so that no call is applied twice."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from embedps._core.errors import InvalidArgument, OutcomeUnknown
from embedps._core.jit import Ints
from embedps.v1.shard_pb2 import Ticket

# Journals are replayed under these bounds: lowering one would change what old ones mean.
MAX_SESSIONS = 4096
MAX_DORMANT_SESSIONS = 1 << 17
MAX_OUTCOMES_PER_SESSION = 4096
MAX_OUTCOME_BYTES = 64 << 20


class Outcome(NamedTuple):
    """What a repeat of a call is answered from."""

    method: str
    numbers: list[int]
    evicted: Ints

    @property
    def bytes(self) -> int:
        return 256 + 40 * len(self.numbers) + self.evicted.nbytes


@dataclass
class Session:
    # Calls numbered below this are refused: their outcomes may have been dropped.
    floor: int = 0
    # By sequence number.
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    bytes: int = 0


class Sessions:
    """A session that makes way for others is dormant: its outcomes go, but its new calls are known as new."""

    def __init__(
        self, active: Iterable[tuple[int, Session]] = (), dormant: Iterable[tuple[int, int]] = ()
    ) -> None:
        # Both least recently used first. Of a dormant session only a floor is left.
        self.active, self.dormant = OrderedDict(active), OrderedDict(dormant)
        self.bytes = sum(session.bytes for session in self.active.values())

    def copy(self) -> "Sessions":
        active = [
            (id_, Session(each.floor, dict(each.outcomes), each.bytes)) for id_, each in self.active.items()
        ]
        return Sessions(active, self.dormant.items())

    def register(self, id_: int, floor: int = 0) -> Session:
        session = self.active[id_] = Session(floor)
        if len(self.active) > MAX_SESSIONS:
            oldest_id, oldest = self.active.popitem(last=False)
            self._drop_below(oldest, max(oldest.outcomes, default=0) + 1)
            self._keep_floor(oldest_id, oldest.floor)
        return session

    def _keep_floor(self, id_: int, floor: int) -> None:
        self.dormant[id_] = floor
        if len(self.dormant) > MAX_DORMANT_SESSIONS:
            self.dormant.popitem(last=False)

    def take_over(self, active: Iterable[tuple[int, Session]], dormant: Iterable[tuple[int, int]]) -> None:
        """Another shard's, as the most recent."""
        for id_, floor in dormant:
            self._keep_floor(id_, floor)
        for id_, session in active:
            self.register(id_)
            self.active[id_] = session
            self.bytes += session.bytes

    def kept(self, ticket: Ticket) -> Outcome | None:
        """The outcome of this call, if there is one. Unlike `recall` it vouches for nothing else."""
        session = self.active.get(ticket.session)
        return None if session is None else session.outcomes.get(ticket.sequence)

    def recall(self, ticket: Ticket) -> Outcome | None:
        """The outcome of this call if it was applied; None if it is new."""
        sequence = ticket.sequence
        if not 0 < sequence < 2**64 - 1 or ticket.lowest_pending > sequence:
            raise InvalidArgument(
                "ticket: expected a session from Register and a sequence number from 1, not below "
                f"lowest_pending, got {sequence} and {ticket.lowest_pending}"
            )
        session = self.active.get(ticket.session)
        if session is None:
            if ticket.session not in self.dormant:
                raise OutcomeUnknown(
                    "the shard no longer knows this client, so it did not apply the call now"
                )
            session = Session(self.dormant[ticket.session])
        outcome = session.outcomes.get(sequence)
        if outcome is None and sequence < session.floor:
            raise OutcomeUnknown(f"the outcome of call {sequence} is forgotten, so it was not applied now")
        return outcome

    def remember(self, ticket: Ticket, outcome: Outcome) -> None:
        id_ = ticket.session
        session = self.active.get(id_) or self.register(id_, self.dormant.pop(id_))
        self.active.move_to_end(id_)
        if ticket.lowest_pending > session.floor:
            self._drop_below(session, ticket.lowest_pending)
        if len(session.outcomes) >= MAX_OUTCOMES_PER_SESSION:
            self._drop_below(session, min(session.outcomes) + 1)
        # Whoever holds the most pays. One huge outcome goes beyond the bound, and pushes nobody out.
        size = outcome.bytes
        room = MAX_OUTCOME_BYTES - (size if size <= MAX_OUTCOME_BYTES // 2 else 0)
        while self.bytes > room:
            largest = max(self.active.values(), key=lambda each: each.bytes)
            self._drop_below(largest, min(largest.outcomes) + 1)
        session.outcomes[ticket.sequence] = outcome
        session.bytes += size
        self.bytes += size

    def _drop_below(self, session: Session, floor: int) -> None:
        session.floor = max(session.floor, floor)
        for sequence in [each for each in session.outcomes if each < floor]:
            size = session.outcomes.pop(sequence).bytes
            session.bytes -= size
            self.bytes -= size
