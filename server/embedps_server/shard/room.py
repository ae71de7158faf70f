"""Whether a shard has room, in its memory budget and on its disk, for what a change would add."""

from embedps._core.errors import CapacityExceeded
from embedps_server.shard.storage import Storage
from embedps_server.store.state import ShardState

# Only new rows are charged as they come, so the total is read again after this share of it is written.
_CREDIT_SHARE, _LEAST_CREDIT, _MOST_CREDIT = 32, 64 << 10, 16 << 20


class Room:
    """It refuses growth before it is journalled. The shard's lock guards it."""

    def __init__(self, memory_budget: int, storage: Storage) -> None:
        self.memory_budget, self._storage = memory_budget, storage
        # Promised to a staged catalog change.
        self._staged = 0
        # Bytes that may be claimed before the tables need adding up again.
        self._credit = 0

    def check_memory(self, state: ShardState, growth: int) -> int:
        """Returns what would be left. This alone needs no lock."""
        used = state.bytes + self._staged
        if growth and used + growth > self.memory_budget:
            raise CapacityExceeded(
                f"the shard's memory budget of {self.memory_budget:,} bytes has no room for {growth:,} more "
                f"beside {used:,}; lower a capacity, drop a table or raise the budget"
            )
        return self.memory_budget - used - growth

    def claim(self, state: ShardState, record_bytes: int, growth: int) -> None:
        """For a call that is about to be journalled."""
        cost = max(growth, record_bytes)
        if cost <= self._credit:
            self._credit -= cost
            return
        left, size = self.check_memory(state, growth), state.stored_bytes + self._staged
        credit = max(min(max(size // _CREDIT_SHARE, _LEAST_CREDIT), _MOST_CREDIT, left), 0)
        self._credit = 0
        self._storage.hold_room(size + growth + credit)
        self._credit = credit

    def stage(self, growth: int) -> None:
        """Keep this much from calls, in place of what was kept. The tables may have changed meanwhile."""
        self._staged, self._credit = growth, 0
