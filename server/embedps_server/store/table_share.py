"""What a table's spec comes to on one shard."""

from dataclasses import dataclass

from embedps._core.placement import Placement
from embedps._core.spec import ROW_OVERHEAD_BYTES, refuse_unknown_settings, spec_from_message
from embedps.v1.table_pb2 import TableInfo
from embedps_server.store.admission import waiting_room_size
from embedps_server.store.arrays import MAX_SLOTS, addressable
from embedps_server.store.directory import LEAST_SLOT_BYTES
from embedps_server.store.eviction.ages import Ages
from embedps_server.store.eviction.policies import POLICIES
from embedps_server.store.eviction.policy import Policy

# Up to this many erasures, every shard keeps the table's whole history, not just its share.
_UNSHARED_HISTORY = 1 << 16


@dataclass(frozen=True)
class Home:
    """The shard that a table lives on."""

    index: int
    shards: int
    # Of the hashes in memory. No result depends on it.
    hash_seed: int


class TableShare:
    """`most_slots` bounds the address space that is reserved; see `arrays.with_fewer_slots`."""

    def __init__(self, info: TableInfo, home: Home, most_slots: int = MAX_SLOTS) -> None:
        self.info, self.home, self.most_slots = info, home, most_slots
        refuse_unknown_settings(info.spec, f"table {info.spec.name!r}")
        self.spec = spec = spec_from_message(info.spec)
        self.width = spec._width
        self.state_width = spec.optimizer._state_width(self.width)
        # Of four bytes: those of a row's values, and those with its state.
        self.value_words, self.words = spec._value_words, spec._value_words + self.state_width
        self.least_row_bytes = spec.row_bytes - ROW_OVERHEAD_BYTES + LEAST_SLOT_BYTES
        self.placement = Placement.of(spec.index_num, home.shards)
        self.capacity = spec._shard_capacity(home.index, home.shards)
        self.slots = addressable(min(self.capacity, most_slots), spec.row_bytes)
        self.waiting_room = waiting_room_size(spec, self.capacity)
        history = (
            (spec.capacity or spec.index_num or 0) if spec.export_history is None else spec.export_history
        )
        self.history = min(max(-(-history // home.shards), min(history, _UNSHARED_HISTORY)), most_slots)

    def new_policy(self) -> Policy:
        return POLICIES[self.spec.eviction](self.slots, self.capacity)

    def new_ages(self) -> Ages | None:
        return Ages(self.slots) if self.spec.ttl else None
