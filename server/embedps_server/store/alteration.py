"""Giving a table another spec, without ever holding its rows twice."""

from typing import NamedTuple

import numpy as np

from embedps._core.jit import Floats, Ints
from embedps_server.store.admission import WaitingRoom
from embedps_server.store.arrays import lazy_zeros, move, release
from embedps_server.store.directory import Directory, DirectoryArrays
from embedps_server.store.erasures import Erasures
from embedps_server.store.eviction.ages import Ages
from embedps_server.store.eviction.policy import Policy, Progress
from embedps_server.store.rows import row_kernels
from embedps_server.store.rows.optimizers import fresh_state
from embedps_server.store.table import Table
from embedps_server.store.table_share import TableShare


class _Kept(NamedTuple):
    """What outlasts a change of the policy or of the slots. Scores and ages are in order of use."""

    scores: Ints | None
    ages: Ints | None
    progress: Progress

    @classmethod
    def of(cls, directory: Directory) -> "_Kept":
        readers = directory.policy.score_reader(), directory.ages.reader() if directory.ages else None
        scores, ages = (read(directory.order()) if read else None for read in readers)
        # Rows that get their first scores have as much shelter as there is.
        return cls(scores, ages, Progress(directory.size) if scores is None else directory.policy.progress)

    def give_to(self, directory: Directory, policy: Policy, ages: Ages | None) -> None:
        order = directory.order()
        if self.scores is not None:
            policy.set_scores(order, self.scores)
        if self.ages is not None and ages:
            ages.set(order, self.ages)
        directory.ages = ages
        directory.take_policy(policy, self.progress, order)


class Alteration:
    """The constructor reserves address space, and may fail. `apply` comes later."""

    def __init__(self, table: Table, share: TableShare) -> None:
        old = table.share
        same_kind = type(share.spec.optimizer) is type(old.spec.optimizer)
        self._keeps_state = same_kind and share.state_width == old.state_width
        self._share, self._grows = share, share.slots > old.slots
        if share.state_width == old.state_width and not self._grows:
            # It needs no new address space, so it keeps the slots that it has.
            share.slots = min(old.slots, share.capacity)
        # Wider rows may leave it fewer slots, though its capacity stays.
        self._shrinks = share.capacity < old.capacity or share.slots < old.slots
        self._directory = DirectoryArrays.with_slots(share.slots) if self._grows else None
        self._rows: Floats | None = None
        if self._grows or share.state_width != old.state_width:
            self._rows = self._new_rows()
        self._erasures = Erasures(share.history) if share.history != old.history else None
        is_resized = (share.capacity, share.slots) != (old.capacity, old.slots)
        same_choice = (share.spec.eviction, bool(share.spec.ttl)) == (old.spec.eviction, bool(old.spec.ttl))
        self._ranking = None if same_choice and not is_resized else (share.new_policy(), share.new_ages())
        self._waiting = None
        if share.waiting_room != old.waiting_room:
            self._waiting = WaitingRoom(share.waiting_room, share.home.hash_seed, share.most_slots)

    def _new_rows(self) -> Floats:
        return lazy_zeros((self._share.slots, self._share.words), np.float32)

    def growth(self, table: Table) -> int:
        """The bytes that it adds."""
        rows = min(len(table), self._share.capacity) if self._shrinks else table.directory.top
        per_row = self._share.least_row_bytes - table.share.least_row_bytes
        freed = (table.directory.top - rows) * 4 * table.share.state_width
        return max(rows * per_row - freed, 0)

    def apply(self, table: Table) -> None:
        if self._shrinks or self._ranking is not None or self._rows is not None or not self._keeps_state:
            table.directory.abandon_readers(f"table {table.spec.name!r} was altered")
        if self._erasures is not None:
            self._erasures.take_over(table.erasures)
            table.erasures = self._erasures
        if self._waiting is not None:
            self._waiting.load(*table.waiting.contents())
            table.waiting = self._waiting
        if self._share.capacity != table.capacity:
            table.directory.policy.resize(self._share.capacity, table.directory.before_change)
            table.evict(len(table) - self._share.capacity)
        kept = self._ranking and _Kept.of(table.directory)
        if self._shrinks:
            self._pack(table)
        top = table.directory.top
        if self._directory is not None:
            table.directory.move_to(self._directory)
        if self._rows is not None:
            move(
                table.rows,
                self._rows,
                top,
                np.s_[:] if self._keeps_state else np.s_[: table.share.value_words],
            )
            table.rows = self._rows
        if self._ranking and kept:
            kept.give_to(table.directory, *self._ranking)
        table.describe(self._share)
        if not self._keeps_state:
            table.state[:top] = fresh_state(self._share.spec.optimizer)

    def _pack(self, table: Table) -> None:
        if len(table) > self._share.slots:
            # Rows came after the constructor. Only that many slots is not too much to ask.
            self._share.slots = len(table)
            self._rows, self._ranking = self._new_rows(), (self._share.new_policy(), self._share.new_ages())
        slots = min(self._share.slots, len(table.rows))
        sources, targets = table.directory.pack(slots)
        table.packings += bool(len(sources))
        row_kernels.relocate(table.rows, sources, targets)
        release(table.rows, len(table))
        table.rows = table.rows[:slots]
