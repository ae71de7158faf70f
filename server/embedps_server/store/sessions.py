"""What a shard remembers of each client, so that no call is applied twice."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embedps._errors import InvalidArgument, OutcomeUnknown
from embedps._jit import Ints
from embedps.v1.shard_pb2 import Ticket
from embedps.v1.storage_pb2 import StoredOutcome, StoredSession

# Journals are replayed under these bounds: lowering one would change what old ones mean.
MAX_SESSIONS = 4096
MAX_OUTCOMES_PER_SESSION = 4096
MAX_OUTCOME_BYTES = 64 << 20


class Outcome(NamedTuple):
    """What a repeat of a call is answered from."""

    kind: int
    numbers: list[int]
    evicted: Ints

    @property
    def bytes(self) -> int:
        return 256 + 40 * len(self.numbers) + self.evicted.nbytes


@dataclass
class _Session:
    # Calls numbered below this are refused: their outcomes may have been dropped.
    floor: int = 0
    outcomes: dict[int, Outcome] = field(default_factory=dict)


class Sessions:
    def __init__(self, stored: Iterable[StoredSession] = ()) -> None:
        # Least recently used first.
        self._sessions: dict[int, _Session] = {}
        self.bytes = 0
        for each in stored:
            session = self._sessions[each.id] = _Session(each.floor)
            for kept in each.outcomes:
                outcome = Outcome(kept.kind, list(kept.numbers), np.frombuffer(kept.evicted, np.int64))
                session.outcomes[kept.sequence] = outcome
                self.bytes += outcome.bytes

    def stored(self) -> list[StoredSession]:
        return [
            StoredSession(
                id=id_,
                floor=session.floor,
                outcomes=[
                    StoredOutcome(sequence=sequence, kind=kind, numbers=numbers, evicted=evicted.tobytes())
                    for sequence, (kind, numbers, evicted) in session.outcomes.items()
                ],
            )
            for id_, session in self._sessions.items()
        ]

    def register(self, id_: int) -> None:
        self._sessions[id_] = _Session()
        if len(self._sessions) > MAX_SESSIONS:
            self._forget_oldest()

    def recall(self, ticket: Ticket) -> Outcome | None:
        """The outcome of this call if it was applied; None if it is new."""
        sequence = ticket.sequence
        if not sequence or ticket.lowest_pending > sequence:
            raise InvalidArgument(
                "ticket: expected a session from Register and a sequence number from 1, not below "
                f"lowest_pending, got {sequence} and {ticket.lowest_pending}"
            )
        session = self._sessions.get(ticket.session)
        if session is None:
            raise OutcomeUnknown("the shard no longer knows this client, so it did not apply the call now")
        outcome = session.outcomes.get(sequence)
        if outcome is None and sequence < session.floor:
            raise OutcomeUnknown(f"the outcome of call {sequence} is forgotten, so it was not applied now")
        return outcome

    def remember(self, ticket: Ticket, outcome: Outcome) -> None:
        session = self._sessions[ticket.session] = self._sessions.pop(ticket.session)
        if ticket.lowest_pending > session.floor:
            self._drop_below(session, ticket.lowest_pending)
        session.outcomes[ticket.sequence] = outcome
        self.bytes += outcome.bytes
        while self.bytes > MAX_OUTCOME_BYTES and len(self._sessions) > 1:
            self._forget_oldest()
        while len(session.outcomes) > 1 and (
            self.bytes > MAX_OUTCOME_BYTES or len(session.outcomes) > MAX_OUTCOMES_PER_SESSION
        ):
            self._drop_below(session, min(session.outcomes) + 1)

    def _drop_below(self, session: _Session, floor: int) -> None:
        session.floor = max(session.floor, floor)
        for sequence in [each for each in session.outcomes if each < floor]:
            self.bytes -= session.outcomes.pop(sequence).bytes

    def _forget_oldest(self) -> None:
        session = self._sessions.pop(next(iter(self._sessions)))
        self.bytes -= sum(outcome.bytes for outcome in session.outcomes.values())
