"""Sessions as messages, for snapshots and for heirs."""

import struct
from collections.abc import Iterable, Iterator

import numpy as np

from embedps.v1.storage_pb2 import StoredOutcome, StoredSession
from embedps_server.store.sessions import Outcome, Session

# These numbers are stored, also as the kinds of a journal's records.
OF_CALL = {"Lookup": 1, "Push": 2, "Put": 3, "Erase": 4, "Clear": 5}
METHOD_OF = {kind: method for method, kind in OF_CALL.items()}


def stored_session(id_: int, session: Session) -> StoredSession:
    outcomes = [
        StoredOutcome(sequence=sequence, kind=OF_CALL[method], numbers=numbers, evicted=evicted.tobytes())
        for sequence, (method, numbers, evicted) in session.outcomes.items()
    ]
    return StoredSession(id=id_, floor=session.floor, outcomes=outcomes)


def loaded_session(stored: StoredSession) -> tuple[int, Session]:
    outcomes = {
        each.sequence: Outcome(
            METHOD_OF[each.kind], list(each.numbers), np.frombuffer(each.evicted, np.int64)
        )
        for each in stored.outcomes
    }
    return stored.id, Session(stored.floor, outcomes, sum(outcome.bytes for outcome in outcomes.values()))


def stored_floors(dormant: Iterable[tuple[int, int]]) -> bytes:
    return np.fromiter(dormant, (np.uint64, 2)).tobytes()


def loaded_floors(stored: bytes) -> Iterator[tuple[int, int]]:
    return struct.iter_unpack("<QQ", stored)
