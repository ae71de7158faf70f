"""Lets time pass for the tables with a `ttl`, by writing it into records, and has their old rows go."""

import logging
from collections.abc import Callable, Sequence

from embedps._core.errors import Error
from embedps.v1.shard_pb2 import Call
from embedps_server.log import kinds
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Pause, Steps
from embedps_server.shard.guarded_state import GuardedState
from embedps_server.shard.storage import Storage
from embedps_server.store.calls import expire
from embedps_server.store.eviction.ages import TICKS_PER_SECOND
from embedps_server.store.table import Table

# It looks this many times in a ttl, within these bounds.
_LOOKS_PER_TTL, _SHORTEST_SECONDS, _LONGEST_SECONDS = 32, 0.01, 1.0
# A kill loses the time that is in no record, so rows go that much later: at most such a share of the ttl.
_MOST_UNRECORDED_SECONDS = 60.0
# Between two records, so that calls get the lock.
_BREAK_SECONDS = 0.001


class _Stopwatch:
    def __init__(self, now: float) -> None:
        self._last, self._seconds = now, 0.0

    def read(self, now: float) -> int:
        """The ticks that no record has yet. A clock that jumps back takes none away."""
        self._seconds += max(now - self._last, 0)
        self._last = now
        return int(self._seconds * TICKS_PER_SECOND)

    def recorded(self, ticks: int) -> None:
        self._seconds = max(self._seconds - ticks / TICKS_PER_SECOND, 0)


def _key(table: Table) -> tuple[int, int]:
    """With the revision, so that the time before a restore does not age its rows."""
    return table.info.incarnation, table.info.revision


class Expiry:
    """The shard's lock is held, except for `start`. Time runs from when this process first sees a table."""

    def __init__(
        self, guarded: GuardedState, storage: Storage, disk_keeps_up: Callable[[], bool], machine: Machine
    ) -> None:
        self._guarded, self._storage, self._disk_keeps_up = guarded, storage, disk_keeps_up
        self._clock, self._threads = machine.clock, machine.threads
        self._stopwatches: dict[tuple[int, int], _Stopwatch] = {}

    def _stopwatch(self, table: Table) -> _Stopwatch:
        return self._stopwatches.setdefault(_key(table), _Stopwatch(self._clock.monotonic()))

    def _unrecorded(self, table: Table) -> int:
        return self._stopwatch(table).read(self._clock.monotonic()) if table.spec.ttl else 0

    def stamp(self, call: Call, tables: Sequence[Table]) -> None:
        """Before the call is journalled. Whatever a client has put there counts for nothing."""
        del call.elapsed[:]
        if any(table.spec.ttl for table in tables):
            call.elapsed.extend(map(self._unrecorded, tables))

    def recorded(self, call: Call, tables: Sequence[Table]) -> None:
        for table, ticks in zip(tables, call.elapsed, strict=False):
            if ticks:
                self._stopwatch(table).recorded(ticks)

    def _tables(self) -> list[Table]:
        state = self._guarded.state
        return (
            [table for table in state.tables.values() if table.spec.ttl]
            if state and self._guarded.leads and not state.is_paused
            else []
        )

    def start(self) -> None:
        self.watch_tables()
        self._threads.start("expiry", self._work())

    def _work(self) -> Steps:
        guarded = self._guarded

        def shortest_ttl() -> float:
            return min((table.spec.ttl or 0 for table in self._tables()), default=0)

        ttl, seconds = 0.0, None
        while True:
            yield Pause(lambda: guarded.closed or shortest_ttl() != ttl, seconds)  # noqa: B023
            with guarded.locked():
                if guarded.closed:
                    return
                ttl, has_more = shortest_ttl(), self._disk_keeps_up() and self._look()
            usual = min(max(ttl / _LOOKS_PER_TTL, _SHORTEST_SECONDS), _LONGEST_SECONDS) if ttl else None
            seconds = _BREAK_SECONDS if has_more else usual

    def _look(self) -> bool:
        """Returns whether it stopped early, to let calls in."""
        self.watch_tables()
        removed = 0
        for table in filter(len, self._tables()):
            ticks, rows = self._unrecorded(table), len(table)
            most_unrecorded = min((table.spec.ttl or 0) / _LOOKS_PER_TTL, _MOST_UNRECORDED_SECONDS)
            is_due = len(table.expiring(1, ticks)) or ticks / TICKS_PER_SECOND > most_unrecorded
            if is_due and not self._record(table):
                return False
            removed += rows - len(table)
            if removed >= table.rows_per_expiry:
                return True
        return False

    def watch_tables(self) -> None:
        """Start the time of new ones, and forget those that are gone."""
        self._stopwatches = {_key(table): self._stopwatch(table) for table in self._tables()}

    def restart_time(self) -> None:
        """For a new primary, and after a pause: the time until now is in records, or does not count."""
        self._stopwatches = {}
        self.watch_tables()

    def record_time(self) -> None:
        """Before a catalog change, a checkpoint and a stop, each of which would lose it."""
        for table in filter(len, self._tables()):
            self._record(table)

    def _record(self, table: Table) -> bool:
        state, call = self._guarded.state, Call(tables=[table.info.incarnation])
        assert state is not None
        self.stamp(call, [table])
        try:
            self._storage.append(kinds.EXPIRE, call)
        except (Error, MemoryError) as error:
            # The shard's status says so already, and the next look tries again.
            logging.getLogger("embedps").debug("rows cannot expire now: %s", error)
            return False
        try:
            self.recorded(call, [table])
            expire(state, call)
            self._storage.after_record(state)
        except Exception as error:
            self._guarded.halt_after(error)
        return True
