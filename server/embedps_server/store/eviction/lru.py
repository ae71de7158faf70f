"""The least recently used row goes."""

from embedps._core.jit import Slots
from embedps_server.store.eviction.policy import BeforeChange, Policy
from embedps_server.store.index.entries import Entries


class Lru(Policy):
    def victims(self, entries: Entries, count: int, before_change: BeforeChange) -> Slots:
        return self._queue.pop_oldest(count)

    def hottest(self, entries: Entries, count: int) -> Slots:
        return self._queue.newest(count)
