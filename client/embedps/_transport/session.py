"""The tickets by which a shard applies each call at most once."""

import threading
import weakref
from typing import Protocol

from embedps._core.locking import under_lock
from embedps.v1.shard_pb2 import Ticket


class Call(Protocol):
    # Once true, the call is never sent again.
    released: bool


class Session:
    """Numbers a client's changing calls on one shard."""

    def __init__(self, id_: int) -> None:
        self.id = id_
        self._lock = threading.RLock()
        self._last = 0
        # The calls that may still be sent, and those that have been given up since the last `issue`.
        self._pending: dict[weakref.ref[Call], int] = {}

    def issue(self, call: Call, ticket: Ticket) -> None:
        """The number is pending until `close`, or while `call` lives unreleased: an error may retry it."""
        under_lock(self._lock, self._issue, call, ticket)

    def _issue(self, call: Call, ticket: Ticket) -> None:
        self._last += 1
        self._pending[weakref.ref(call)] = self._last
        ticket.session, ticket.sequence = self.id, self._last
        # Each is asked, since Ctrl-C may release a call while its thread is here.
        lowest = self._last
        for other, number in self._pending.copy().items():
            if (alive := other()) and not alive.released:
                lowest = min(lowest, number)
            else:
                self._pending.pop(other, None)
        ticket.lowest_pending = lowest

    def close(self, call: Call) -> None:
        self._pending.pop(weakref.ref(call), None)
