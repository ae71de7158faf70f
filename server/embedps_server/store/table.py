"""One shard's rows of one table."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedps._core.checks import INT64_MAX
from embedps._core.errors import CapacityExceeded
from embedps._core.jit import Floats, Ints, Mask, Slots
from embedps.v1.shard_pb2 import TableCounters
from embedps_server.store.admission import WaitingRoom
from embedps_server.store.arrays import lazy_zeros
from embedps_server.store.directory import Directory
from embedps_server.store.erasures import Erasures
from embedps_server.store.eviction.ages import TICKS_PER_SECOND
from embedps_server.store.gradients import Summand, Update, summed
from embedps_server.store.recent_lookups import RecentLookups
from embedps_server.store.rows import row_kernels
from embedps_server.store.rows.exact import ExactRows
from embedps_server.store.rows.narrow import NarrowRows
from embedps_server.store.table_share import TableShare

NO_IDS: Ints = np.empty(0, np.int64)
# A restore starts the clock beyond any that the table had, even if that is lost.
_CLOCK_BITS = 44


@dataclass
class Counters:
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    stale_gradients: int = 0
    overflows: int = 0
    expired: int = 0

    @classmethod
    def from_message(cls, message: TableCounters) -> "Counters":
        return cls(**{each.name: getattr(message, each.name) for each in fields(cls)})


@dataclass
class ReadCounters:
    """Reads are in no journal, so these are not part of the state."""

    read_hits: int = 0
    read_misses: int = 0


class Found(NamedTuple):
    """Distinct ids with their slots, good until the table next changes."""

    ids: Ints
    slots: Slots
    absent: int


class Table:
    """Ids that come in are distinct, and rows are (ids, width) float32: callers have checked.

    A change has two steps. `find` and `make_room` may fail and change nothing that can be observed;
    what follows them cannot fail.
    """

    # For one record, which holds the shard for a few milliseconds. It is part of the stored format.
    rows_per_expiry = 1 << 14

    def __init__(self, share: TableShare) -> None:
        self.describe(share)
        self.counters, self.read_counters = Counters(), ReadCounters()
        # Advances whenever rows are created or written. Fences and export cursors are readings of it.
        self.clock = self.oldest_cursor = (share.info.restores << _CLOCK_BITS) + 1
        # Exports begun in this process, and how often rows have changed their slots in it.
        self.scans = self.packings = 0
        self._empty()

    def describe(self, share: TableShare) -> None:
        """Take this spec. Making the arrays fit it is the caller's work."""
        self.share, self.info, self.spec = share, share.info, share.spec
        self.width, self.capacity = share.width, share.capacity
        self.coding = (ExactRows if self.spec.value_dtype == "float32" else NarrowRows)(self.spec)
        self.recent = RecentLookups(share.home.hash_seed)

    def _empty(self) -> None:
        share = self.share
        self.directory = Directory(share.slots, share.home.hash_seed, share.new_policy(), share.new_ages())
        # By slot: a row's values, and beside them its optimizer state, so that an update reads one place.
        self.rows: Floats = lazy_zeros((share.slots, share.words), np.float32)
        self.waiting = WaitingRoom(share.waiting_room, share.home.hash_seed, share.most_slots)
        self.erasures = Erasures(share.history)
        self.recent = RecentLookups(share.home.hash_seed)

    @property
    def values(self) -> NDArray[Any]:
        """As they are stored."""
        return self.coding.stored(self.rows)

    @property
    def state(self) -> Floats:
        return self.rows[:, self.share.value_words :]

    def __len__(self) -> int:
        return self.directory.size

    @property
    def bytes(self) -> int:
        rows = self.directory.top * 4 * self.share.words
        return rows + self.directory.bytes + self.waiting.directory.bytes + self.erasures.bytes

    def find(self, ids: Ints) -> Found:
        return Found(ids, *self.directory.find(ids))

    def growth(self, size: int) -> int:
        """The most bytes that it takes to hold `size` rows, or as many as fit."""
        return max(min(size, self.capacity) - self.directory.top, 0) * self.spec.row_bytes

    def growth_by(self, absent: int) -> int:
        """The most bytes that so many ids without a row can add."""
        return self.growth(len(self) + absent) + self.waiting.growth(absent)

    def check_size(self, size: int) -> None:
        if size > self.capacity:
            raise CapacityExceeded(
                f"table {self.spec.name!r}: the call needs {size:,} rows here, "
                f"and the shard holds {self.capacity:,}"
            )
        if size > len(self.rows):
            raise CapacityExceeded(
                f"table {self.spec.name!r}: this shard cannot hold over {len(self.rows):,} rows"
            )

    def make_room(self, uses: int, arriving: int) -> None:
        """Prepare for a call that needs `uses` rows, `arriving` of them new."""
        size = min(len(self) + arriving, self.capacity)
        self.check_size(max(uses, size))
        self.directory.make_room(size, uses)
        if self.spec.admit_after > 1:
            self.waiting.make_room(arriving)

    def holds(self, ids: Ints, fence: int) -> Mask:
        """Whether each id has a row that was born no later than `fence`. 0 lets any pass."""
        slots = self.find(ids).slots
        present = slots >= 0
        if fence:
            present[present] = self.directory.entries["born"][slots[present]] <= fence
        return present

    def read(self, slots: Slots, out: Floats) -> None:
        self.coding.read(self.rows, slots, out)

    def train(self, found: Found) -> Ints:
        """Refresh the resident ids, then admit the others, filling in their slots. Returns the evicted."""
        self.counters.hits += len(found.ids) - found.absent
        self.counters.misses += found.absent
        self.directory.refresh(found.slots)
        evicted = self._admit_absent(found) if found.absent else NO_IDS
        self.directory.after_call(len(found.ids))
        return evicted

    def _admit_absent(self, found: Found) -> Ints:
        positions, ids = _absent(found)
        if self.spec.admit_after > 1:
            admitted = self.waiting.count(ids, self.spec.admit_after)
            positions, ids = positions[admitted], ids[admitted]
        evicted, slots = self._admit(ids)
        found.slots[positions] = slots
        self.coding.initialize(self.rows, slots, ids)
        return evicted

    def put(self, found: Found, values: Floats) -> Ints:
        self.directory.refresh(found.slots)
        positions, ids = _absent(found)
        self.waiting.forget(ids)
        evicted, found.slots[positions] = self._admit(ids)
        self.coding.overwrite(self.rows, found.slots, values)
        self._reborn(found.slots)
        self.directory.after_call(len(found.ids))
        return evicted

    def reinitialize(self, ids: Ints) -> None:
        slots, _ = self.directory.find(ids)
        self.directory.before_change(slots)
        resident = slots >= 0
        self.clock += 1
        self.coding.initialize(self.rows, slots[resident], ids[resident])
        self._reborn(slots[resident])

    def _reborn(self, slots: Slots) -> None:
        self.directory.entries["born"][slots] = self.clock
        self.directory.entries["changed"][slots] = self.clock

    def _admit(self, ids: Ints) -> tuple[Ints, Slots]:
        self.clock += 1
        evicted = self.evict(len(self) + len(ids) - self.capacity)
        return evicted, self.directory.insert(ids, self.clock, self.scans)

    def evict(self, count: int) -> Ints:
        if count <= 0:
            return NO_IDS
        evicted = self.directory.evict(count)
        self.erasures.record(evicted)
        self.counters.evictions += count
        return evicted

    def accept(self, summands: Sequence[Summand]) -> Update:
        """Fence `summands` and sum them by id. `step` must follow before the table is used again."""
        self.clock += 1
        directory, live = self.directory, 0
        slots = [
            self.find(summand.ids).slots if summand.slots is None else summand.slots for summand in summands
        ]
        for summand, its_slots in zip(summands, slots, strict=True):
            directory.before_change(its_slots)
            live = row_kernels.fence(directory.entries, its_slots, summand.fence or INT64_MAX, self.clock)
        if len(summands) == 1:
            update = Update(slots[0], summands[0].values, live, len(slots[0]) - live)
        else:
            update = summed(summands, slots)
        self.counters.stale_gradients += update.stale
        return update

    def step(self, update: Update, lr: float, keep_finite: bool = True) -> None:
        entries = self.directory.entries
        self.counters.overflows += self.coding.step(self.rows, update, lr, keep_finite, entries, self.clock)

    def age_by(self, ticks: int) -> None:
        if self.directory.ages:
            self.directory.ages.now += ticks

    def expiring(self, most: int, ticks: int = 0) -> Slots:
        """The oldest rows that will have outlived the ttl after so many more ticks."""
        return self.directory.older_than(math.ceil((self.spec.ttl or 0) * TICKS_PER_SECOND) - ticks, most)

    def expire(self) -> None:
        expired = self.directory.remove(self.expiring(self.rows_per_expiry))
        self.erasures.record(expired)
        self.counters.expired += len(expired)

    def erase(self, ids: Ints) -> int:
        slots, _ = self.directory.find(ids)
        erased = self.directory.remove(slots[slots >= 0])
        self.erasures.record(erased)
        self.waiting.forget(ids)
        return len(erased)

    def cleared(self) -> "Table":
        """An empty successor, which fences this table's lookups and expires its cursors."""
        other = copy.copy(self)
        other.clock = other.oldest_cursor = self.clock + 1
        other._empty()
        other.erasures.start_at(self.erasures.total)
        return other


def _absent(found: Found) -> tuple[Ints, Ints]:
    positions, ids = np.empty(found.absent, np.int64), np.empty(found.absent, np.int64)
    row_kernels.collect_absent(found.ids, found.slots, positions, ids)
    return positions, ids
