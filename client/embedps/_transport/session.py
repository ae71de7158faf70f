"""The tickets by which a shard applies each call at most once."""

import threading
import weakref

from embedps._core.locking import under_lock
from embedps.v1.shard_pb2 import Ticket


class Session:
    """Numbers a client's changing calls on one shard."""

    def __init__(self, id_: int) -> None:
        self.id = id_
        self._lock = threading.RLock()
        self._last = 0
        # The calls that may still be sent. The collector removes from it, so that must not need the lock.
        self._pending: dict[weakref.ref[object], int] = {}

    def issue(self, call: object, ticket: Ticket) -> None:
        """The number is pending until `close`, or for as long as `call` lives: an error may yet retry it."""
        under_lock(self._lock, self._issue, call, ticket)

    def _issue(self, call: object, ticket: Ticket) -> None:
        self._last += 1
        # A callback written in Python could swallow a Ctrl-C.
        self._pending[weakref.ref(call, self._pending.pop)] = self._last
        ticket.session, ticket.sequence = self.id, self._last
        ticket.lowest_pending = min(self._pending.values(), default=self._last)

    def close(self, call: object) -> None:
        self._pending.pop(weakref.ref(call), None)
