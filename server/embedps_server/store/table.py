"""One shard's part of one table."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedps._checks import INT64_MAX
from embedps._errors import CapacityExceeded
from embedps._jit import Floats, Ints, Slots
from embedps._placement import Placement
from embedps._spec import TableSpec, spec_from_message
from embedps.v1 import table_pb2
from embedps_server.store import row_kernels
from embedps_server.store.admission import WAITING_BYTES, WaitingRoom
from embedps_server.store.arrays import enlarged, reservable, reserve
from embedps_server.store.directory import MAX_SLOTS, Directory
from embedps_server.store.erasures import Erasures
from embedps_server.store.initializers import fill_constant, filler
from embedps_server.store.optimizers import fresh_state, stepper

NO_IDS: Ints = np.empty(0, np.int64)
# A restore starts the clock beyond any that the table had, even if that is lost.
_CLOCK_BITS = 44
# Up to this many erasures, every shard keeps the table's whole history, not just its share.
_UNSHARED_HISTORY = 1 << 16
_LOOKUPS_REMEMBERED, _MOST_IDS_REMEMBERED = 4, 1 << 18


@dataclass
class Counters:
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    stale_gradients: int = 0


class Found(NamedTuple):
    """Distinct ids with their slots, good until the table next changes."""

    ids: Ints
    slots: Slots
    absent: int


class Gradients(NamedTuple):
    ids: Ints
    values: Floats
    # Rows born after this clock are skipped; 0 skips none.
    fence: int
    # From `Table.recall`, if it knew them.
    slots: Slots | None = None


class Update(NamedTuple):
    """One gradient per slot, and how many distinct ids they reach and miss."""

    slots: Slots
    gradients: Floats
    applied: int
    stale: int


class Table:
    """Ids that come in are distinct, and rows are (ids, width) float32: callers have checked.

    A change has two steps. `find` and `make_room` may fail and change nothing that can be observed;
    what follows them cannot fail.
    """

    def __init__(self, info: table_pb2.TableInfo, index: int, shards: int) -> None:
        self.index, self.shards = index, shards
        self._describe(info)
        self.counters = Counters()
        # Advances with every change. Fences and export cursors are readings of it.
        self.clock = self.oldest_cursor = (info.restores << _CLOCK_BITS) + 1
        # Exports begun in this process.
        self.scans = 0
        self.erasures = Erasures(self.history)
        self._empty()

    def _describe(self, info: table_pb2.TableInfo) -> None:
        self.info = info
        self.spec: TableSpec = spec_from_message(info.spec)
        self.width = self.spec._width
        self.state_width = self.spec.optimizer._state_width(self.width)
        self.placement = Placement.of(self.spec.index_num, self.shards)
        self.capacity = self.spec._shard_capacity(self.index, self.shards)
        self._slots = reservable(min(self.capacity, MAX_SLOTS), self.spec.row_bytes)
        self._fill = filler(self.spec.initializer, self.spec.seed)
        self._step = stepper(self.spec.optimizer)
        self._fresh_state = fresh_state(self.spec.optimizer)
        history = self.spec.export_history
        history = (self.spec.capacity or self.spec.index_num or 0) if history is None else history
        self.history = min(max(-(-history // self.shards), min(history, _UNSHARED_HISTORY)), MAX_SLOTS)

    def _empty(self) -> None:
        self.directory = Directory(self._slots)
        self.values: Floats = reserve((self._slots, self.width), np.float32)
        self.state: Floats = reserve((self._slots, self.state_width), np.float32)
        self.waiting = WaitingRoom(self.capacity)
        # The latest training lookups, by their fence.
        self._recent: list[tuple[int, Found]] = []

    def __len__(self) -> int:
        return self.directory.size

    @property
    def bytes(self) -> int:
        rows = self.directory.top * 4 * (self.width + self.state_width)
        return rows + self.directory.bytes + self.waiting.directory.bytes + self.erasures.bytes

    def find(self, ids: Ints) -> Found:
        return Found(ids, *self.directory.find(ids))

    def growth(self, arriving: int) -> int:
        """The most bytes that `arriving` absent ids can add."""
        rows = max(min(len(self) + arriving, self.capacity) - self.directory.top, 0)
        waiting = min(arriving, self.waiting.room - self.waiting.directory.size)
        return rows * self.spec.row_bytes + (waiting * WAITING_BYTES if self.spec.admit_after > 1 else 0)

    def make_room(self, uses: int, arriving: int) -> None:
        """Prepare for a call that needs `uses` rows, `arriving` of them new."""
        size = min(len(self) + arriving, self.capacity)
        if uses > self.capacity:
            raise CapacityExceeded(
                f"table {self.spec.name!r}: the call needs {uses:,} rows here, "
                f"and the shard holds {self.capacity:,}"
            )
        if size > self._slots:
            raise CapacityExceeded(
                f"table {self.spec.name!r}: this shard cannot hold over {self._slots:,} rows"
            )
        self.directory.make_room(size, uses)
        if self.spec.admit_after > 1:
            self.waiting.make_room(arriving)

    def remember(self, found: Found) -> None:
        """Keep the slots of a training lookup that has just been applied, for the push that follows."""
        if 0 < len(found.ids) <= _MOST_IDS_REMEMBERED:
            # A copy, or the ids would keep their whole request alive.
            kept = Found(found.ids.copy(), found.slots, found.absent)
            self._recent = [(self.clock, kept), *self._recent[: _LOOKUPS_REMEMBERED - 1]]

    def recall(self, ids: Ints, fence: int) -> Slots | None:
        """The slots that these very ids had at that fence. One that has changed hands since is fenced."""
        for position, (clock, found) in enumerate(self._recent):
            if clock == fence and len(found.ids) == len(ids) and (found.ids == ids).all():
                del self._recent[position]
                return found.slots
        return None

    def read(self, slots: Slots, out: Floats) -> None:
        row_kernels.gather(self.values, slots, out)

    def train(self, found: Found) -> Ints:
        """Refresh the resident ids, then admit the others, filling in their slots. Returns the evicted."""
        self.counters.hits += len(found.ids) - found.absent
        self.counters.misses += found.absent
        self.directory.refresh(found.slots)
        if not found.absent:
            return NO_IDS
        positions, ids = _absent(found)
        if self.spec.admit_after > 1:
            admitted = self.waiting.count(ids, self.spec.admit_after)
            positions, ids = positions[admitted], ids[admitted]
        evicted, slots = self._admit(ids)
        found.slots[positions] = slots
        self._fill(self.values, slots, ids)
        fill_constant(self.state, slots, self._fresh_state)
        return evicted

    def put(self, found: Found, values: Floats) -> Ints:
        self.directory.refresh(found.slots)
        positions, ids = _absent(found)
        self.waiting.forget(ids)
        evicted, found.slots[positions] = self._admit(ids)
        row_kernels.scatter(self.values, found.slots, values)
        self._reborn(found.slots)
        return evicted

    def reinitialize(self, ids: Ints) -> None:
        slots, _ = self.directory.find(ids)
        resident = slots >= 0
        self.clock += 1
        self._fill(self.values, slots[resident], ids[resident])
        self._reborn(slots[resident])

    def _reborn(self, slots: Slots) -> None:
        fill_constant(self.state, slots, self._fresh_state)
        self.directory.entries["born"][slots] = self.clock
        self.directory.entries["changed"][slots] = self.clock

    def _admit(self, ids: Ints) -> tuple[Ints, Slots]:
        self.clock += 1
        evicted = self._evict(len(self) + len(ids) - self.capacity)
        return evicted, self.directory.insert(ids, self.clock, self.scans)

    def _evict(self, count: int) -> Ints:
        if count <= 0:
            return NO_IDS
        evicted = self.directory.evict(count)
        self.erasures.record(evicted)
        self.counters.evictions += count
        return evicted

    def accept(self, parts: Sequence[Gradients]) -> Update:
        """Fence `parts` and sum them by id. `step` must follow before the table is used again."""
        self.clock += 1
        slots = [self.find(part.ids).slots if part.slots is None else part.slots for part in parts]
        applied = 0
        for part, part_slots in zip(parts, slots, strict=True):
            applied = row_kernels.fence(
                self.directory.entries, part_slots, part.fence or INT64_MAX, self.clock
            )
        if len(parts) == 1:
            targets, gradients, stale = slots[0], parts[0].values, len(slots[0]) - applied
        else:
            targets, gradients, stale = _sum_parts(parts, slots)
            applied = len(targets)
        self.counters.stale_gradients += stale
        return Update(targets, gradients, applied, stale)

    def step(self, update: Update, lr: float) -> None:
        self._step(lr, self.values, self.state, update.slots, update.gradients)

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
        other.erasures = Erasures(self.history, self.erasures.total)
        other._empty()
        return other

    def altered(self, info: table_pb2.TableInfo) -> "Table":
        """A successor with another spec. It shares this one's rows: call `settle`, then use only it."""
        other = copy.copy(self)
        other._describe(info)
        top = self.directory.top
        other.directory.allow(other._slots)
        other.values = enlarged(self.values, top, other._slots)
        same_kind = type(other.spec.optimizer) is type(self.spec.optimizer)
        if same_kind and other.state_width == self.state_width:
            other.state = enlarged(self.state, top, other._slots)
        else:
            other.state = reserve((max(other._slots, top), other.state_width), np.float32)
            other.state[:top] = other._fresh_state
        other.erasures = self.erasures.resized(other.history)
        other.waiting = WaitingRoom(other.capacity)
        if other.spec.admit_after > 1:
            other.waiting.load(*self.waiting.contents())
        return other

    def settle(self) -> None:
        """Evict what no longer fits."""
        self._evict(len(self) - self.capacity)


def _absent(found: Found) -> tuple[Ints, Ints]:
    positions, ids = np.empty(found.absent, np.int64), np.empty(found.absent, np.int64)
    row_kernels.collect_absent(found.ids, found.slots, positions, ids)
    return positions, ids


def _sum_parts(parts: Sequence[Gradients], slots: list[Slots]) -> tuple[Slots, Floats, int]:
    """The distinct live slots, their summed gradients, and the number of ids with a fenced part."""
    every = np.concatenate(slots)
    targets, where = np.unique(every, return_inverse=True)
    sums = np.zeros((len(targets), parts[0].values.shape[1]), np.float32)
    start = 0
    for part in parts:
        row_kernels.accumulate(sums, where[start : start + len(part.ids)], part.values)
        start += len(part.ids)
    fenced = np.concatenate([part.ids for part in parts])[every < 0]
    # Fenced parts were summed under ABSENT, which sorts first.
    skip = int(len(fenced) > 0)
    return targets[skip:], sums[skip:], len(np.unique(fenced))
