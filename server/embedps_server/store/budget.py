"""The memory that a shard's tables may take."""

from embedps._errors import CapacityExceeded
from embedps._spec import spec_from_message
from embedps.v1.control_pb2 import Change
from embedps_server.store.state import ShardState

# Only new rows are charged as they come, so the total, with erasures and queues, is read again this often.
_MOST_CREDIT = 16 << 20


class MemoryBudget:
    """Refuses growth before it is journalled. Recovery ignores it: what was acknowledged must load."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Bytes that may be spent before the tables need adding up again.
        self._credit = 0

    def check(self, state: ShardState, size: int) -> int:
        """Returns what would be left."""
        used = state.bytes
        if size and used + size > self.limit:
            raise CapacityExceeded(
                f"the shard's memory budget of {self.limit:,} bytes has no room for {size:,} more beside "
                f"{used:,}; lower a capacity, drop a table or raise the budget"
            )
        return self.limit - used - size

    def spend(self, state: ShardState, size: int) -> None:
        self._credit = (
            self._credit - size
            if size <= self._credit
            else min(max(self.check(state, size), 0), _MOST_CREDIT)
        )

    def forget(self) -> None:
        """The tables changed in some other way than by `spend`."""
        self._credit = 0


def staging_bytes(state: ShardState, change: Change) -> int:
    """What a change needs beside the present tables, restored rows aside. Raises if a source is lost."""
    size = 0
    for info in change.tables:
        key = info.incarnation
        if info.revision != change.revision or key in change.restore.positions:
            continue
        spec = spec_from_message(info.spec)
        if key in change.copies:
            size += state.table(change.copies[key]).bytes
        elif key in state.tables or key in state.lost:
            table = state.table(key)
            # Rows move to larger arrays if the capacity grows; another optimizer needs new state.
            grows = spec._shard_capacity(state.index, state.shards) > table.capacity
            state_width = spec.optimizer._state_width(table.width)
            if grows:
                size += table.directory.top * spec.row_bytes
            elif type(spec.optimizer) is not type(table.spec.optimizer) or state_width != table.state_width:
                size += table.directory.top * 4 * state_width
    return size
