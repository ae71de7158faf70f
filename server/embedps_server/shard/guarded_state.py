"""A shard's state, and the one lock that guards it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from embedps._core.errors import DataLoss, Unavailable
from embedps_server.machine.machine import Machine
from embedps_server.shard.lead import Lead
from embedps_server.store.state import ShardState

_log = logging.getLogger("embedps")


class GuardedState:
    """Nothing holds the lock while it waits for other work, and nothing that `Threads.wait` asks takes it."""

    def __init__(self, machine: Machine) -> None:
        self._halt = machine.halt
        self._lock = threading.Lock()
        # The rest of the last call, if it has been applied only as far as its reply needed.
        self._deferred: Callable[[], None] | None = None
        # None until the first table is created, and after a loss; `lost` then says why.
        self.state: ShardState | None = None
        self.lost = ""
        # Whether a journalled change is still filling its clones, so that the state is behind the journal.
        self.cloning = False
        self.closed = False
        # Of the last term that this replica led. It is replaced under the lock, but may end at any time.
        self.lead: Lead | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock, and a state that has every journalled call in it."""
        # An `__exit__` of our own would be quicker, but a failure to call it would keep the lock for good.
        with self._lock:
            self._run_deferred()
            yield

    def defer(self, work: Callable[[], None]) -> None:
        self._deferred = work

    def catch_up(self, patience: float) -> None:
        """Do now what was deferred, unless the lock takes longer. Otherwise the next user does it first."""
        if self._deferred is not None and self._lock.acquire(timeout=patience):
            try:
                self._run_deferred()
            finally:
                self._lock.release()

    def _run_deferred(self) -> None:
        work, self._deferred = self._deferred, None
        if work is not None:
            try:
                work()
            except Exception as error:
                self.halt_after(error)

    def halt_after(self, error: Exception) -> NoReturn:
        """For any failure between appending a record and having applied it: only a replay mends that."""
        _log.error("a journalled record failed", exc_info=error)
        self._halt(repr(error))

    def check_open(self) -> None:
        """A call can outlast the shard, and must not take the state's absence for a loss."""
        if self.closed:
            raise Unavailable("the shard is stopping")

    def require(self) -> ShardState:
        self.check_open()
        if self.state is None:
            raise DataLoss(f"the shard has lost its rows: {self.lost}; restore the tables or drop them")
        return self.state

    def state_of(self, cluster: int) -> ShardState:
        state = self.require()
        state.check_cluster(cluster)
        return state

    @property
    def leads(self) -> bool:
        return self.lead is not None and not self.lead.is_over

    def require_lead(self) -> Lead:
        if (lead := self.lead) is None or lead.is_over:
            raise Unavailable("this replica is not the shard's primary")
        return lead
