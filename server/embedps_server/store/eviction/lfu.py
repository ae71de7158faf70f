"""The row with the lowest count of uses goes, and among equals the least recent. Counts decay.

A row's score is `now + 64 * log2(count)`, rounded, and `now` rises by 64 in a half-life. So counts decay
with no row being touched, and rows keep their order meanwhile.

The most recent quarter of the capacity is sheltered. Otherwise the next lookup would evict most new rows,
before their first gradient has come. Those are the queue's slots from its mark on. The others are in one
ring, in the order in which they would go. It also has a marker after each score that a row can now get:

    START - older rows - marker - rows of the next score - marker - ... - START

Stored journals are replayed through this code, so its choices may never change.
"""

import math
from typing import Any

import numpy as np

from embedps._core.checks import INT64_MAX
from embedps._core.jit import AHEAD, Ints, Slots, inline, kernel, prefetch_item, reads, writes
from embedps_server.store.arrays import lazy_zeros
from embedps_server.store.eviction.policy import BeforeChange, Policy, Progress
from embedps_server.store.eviction.recency import RecencyQueue
from embedps_server.store.index.entries import ABSENT, Entries
from embedps_server.store.slot_reader import Take

_DOUBLING = 64
# In capacities of uses. Longer ones gave fewer hits on web traces, and shorter ones a worse model.
_HALF_LIFE = 5
_SHELTERED_SHARE = 4
# Relative to `now`. Rounding ends a score's growth below the highest; a row leaves shelter with the lowest.
_LOWEST, _HIGHEST = -128, 512
# By the score before a use, from -_HIGHEST on: the score after it.
_AFTER_USE = np.array(
    [round(_DOUBLING * math.log2(1 + 2 ** (score / _DOUBLING))) for score in range(-_HIGHEST, _HIGHEST)]
)

_NODE = np.dtype([("score", np.int64), ("before", np.int32), ("after", np.int32)])
# An array of _NODE: the markers, then START, then one for each slot.
_Nodes = Any
_START = _MARKERS = _HIGHEST - _LOWEST
_FIRST = _START + 1
# As `before`; and the score of a free slot.
_SHELTERED, _FREE = -1, -INT64_MAX


class Lfu(Policy):
    bytes_per_slot = _NODE.itemsize

    def __init__(self, slots: int, capacity: int) -> None:
        self._nodes = lazy_zeros((_FIRST + slots,), _NODE)
        self._scores = self._nodes["score"][_FIRST:]
        self._capacity, self._now = capacity, 0

    def adopt(self, queue: RecencyQueue, entries: Entries, order: Slots, progress: Progress) -> None:
        self._queue, self._decay = queue, progress.decay
        self._sheltered = min(progress.sheltered, self._capacity // _SHELTERED_SHARE, len(order))
        self._exposed = len(order) - self._sheltered
        exposed, sheltered = order[: self._exposed], order[self._exposed :]
        queue.set_mark(entries, sheltered[:1])
        self._nodes["before"][_FIRST + sheltered] = _SHELTERED
        self._scores[: len(entries)][entries["place"] == ABSENT] = _FREE
        marked = np.arange(_LOWEST, _HIGHEST)
        nodes = np.concatenate([_FIRST + exposed, marked % _MARKERS], dtype=np.int32)
        _link_all(self._nodes, nodes[ascending(np.concatenate([self._scores[exposed], marked]))])

    @property
    def progress(self) -> Progress:
        return Progress(self._sheltered, self._decay)

    def score_reader(self) -> Take:
        scores, now = self._scores, self._now
        return lambda slots: scores[slots] - now

    def set_scores(self, slots: Any, scores: Ints) -> None:
        self._scores[slots] = scores

    def used(self, slots: Slots) -> None:
        returned = _use(self._nodes, _AFTER_USE, self._now, slots)
        self._sheltered, self._exposed = self._sheltered + returned, self._exposed - returned

    def admitted(self, slots: Slots) -> None:
        _admit(self._nodes, self._now, slots)
        self._sheltered += len(slots)

    def removed(self, slots: Slots) -> None:
        exposed = _remove(self._nodes, slots)
        self._sheltered, self._exposed = self._sheltered - len(slots) + exposed, self._exposed - exposed

    def after_call(self, uses: int, before_change: BeforeChange) -> None:
        steps, self._decay = divmod(self._decay + _DOUBLING * uses, _HALF_LIFE * max(self._capacity, 1))
        if steps:
            self._now += steps
            _move_markers(self._nodes, self._now + _HIGHEST - min(steps, _MARKERS), self._now + _HIGHEST)
        self._expose(self._sheltered - self._capacity // _SHELTERED_SHARE, before_change)

    def resize(self, capacity: int, before_change: BeforeChange) -> None:
        self._capacity, self._decay = capacity, 0
        self.after_call(0, before_change)

    def _expose(self, count: int, before_change: BeforeChange) -> None:
        if count > 0:
            slots = self._queue.advance_mark(count)
            if _lowest_score(self._nodes, slots) < self._now + _LOWEST:
                before_change(slots)
            _link_by_score(self._nodes, self._now + _LOWEST, slots)
            self._sheltered, self._exposed = self._sheltered - count, self._exposed + count

    def victims(self, entries: Entries, count: int, before_change: BeforeChange) -> Slots:
        self._expose(count - self._exposed, before_change)
        slots = np.empty(count, np.int32)
        _first_rows(self._nodes, slots)
        before_change(slots)
        self.removed(slots)
        self._queue.drop(entries, slots)
        return slots

    def hottest(self, entries: Entries, count: int) -> Slots:
        scores = self._scores[: len(entries)]
        slots = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        # Both in one number, since millions may have the same score.
        keys = np.maximum(scores[slots] - self._now, -(2**30)) << 32 | entries["place"][slots]
        best = np.argpartition(keys, -count)[-count:]
        return slots[best[np.argsort(-keys[best])]].astype(np.int32)


def ascending(scores: Ints) -> Ints:
    """A stable argsort, which for 16 bits takes linear time."""
    above = scores - scores.min(initial=0)
    return np.argsort(above.astype(np.uint16) if above.max(initial=0) < 1 << 16 else above, kind="stable")


@inline
def _unlink(nodes: _Nodes, node: int) -> None:
    before, after = nodes[node].before, nodes[node].after
    nodes[before].after = after
    nodes[after].before = before


@inline
def _link(nodes: _Nodes, node: int, after: int) -> None:
    before = nodes[after].before
    nodes[node].before, nodes[node].after = before, after
    nodes[before].after = nodes[after].before = node


@inline
def _fetch_ahead(nodes: _Nodes, slots: Slots, i: int) -> None:
    prefetch_item(nodes, _FIRST + slots[min(i + 3 * AHEAD, len(slots) - 1)])
    near = nodes[_FIRST + slots[min(i + AHEAD, len(slots) - 1)]]
    prefetch_item(nodes, near.before)
    prefetch_item(nodes, near.after * (near.before != _SHELTERED))


@kernel(writes(_NODE), reads(np.int32))
def _link_all(nodes: _Nodes, ring: Slots) -> None:
    nodes[_START].before = nodes[_START].after = _START
    for i in range(len(ring)):
        prefetch_item(nodes, ring[min(i + 2 * AHEAD, len(ring) - 1)])
        _link(nodes, ring[i], _START)


@kernel(writes(_NODE), np.int64, np.int64)
def _move_markers(nodes: _Nodes, start: int, stop: int) -> None:
    """Those of scores that have fallen too low now stand for these."""
    for score in range(start, stop):
        _unlink(nodes, score % _MARKERS)
        _link(nodes, score % _MARKERS, _START)


@kernel(writes(_NODE), reads(np.int64), np.int64, reads(np.int32))
def _use(nodes: _Nodes, after_use: Ints, now: int, slots: Slots) -> int:
    """Returns how many were in the ring."""
    returned = 0
    for i in range(len(slots)):
        _fetch_ahead(nodes, slots, i)
        if slots[i] != ABSENT:
            node = nodes[_FIRST + slots[i]]
            node.score = now + after_use[max(node.score - now + _HIGHEST, 0)]
            if node.before != _SHELTERED:
                _unlink(nodes, _FIRST + slots[i])
                node.before = _SHELTERED
                returned += 1
    return returned


@kernel(writes(_NODE), np.int64, reads(np.int32))
def _admit(nodes: _Nodes, now: int, slots: Slots) -> None:
    for i in range(len(slots)):
        prefetch_item(nodes, _FIRST + slots[min(i + 2 * AHEAD, len(slots) - 1)])
        nodes[_FIRST + slots[i]].score = now
        nodes[_FIRST + slots[i]].before = _SHELTERED


@kernel(writes(_NODE), reads(np.int32))
def _remove(nodes: _Nodes, slots: Slots) -> int:
    """Returns how many were in the ring."""
    exposed = 0
    for i in range(len(slots)):
        _fetch_ahead(nodes, slots, i)
        nodes[_FIRST + slots[i]].score = _FREE
        if nodes[_FIRST + slots[i]].before != _SHELTERED:
            _unlink(nodes, _FIRST + slots[i])
            exposed += 1
    return exposed


@kernel(reads(_NODE), reads(np.int32))
def _lowest_score(nodes: _Nodes, slots: Slots) -> int:
    lowest = INT64_MAX
    for i in range(len(slots)):
        prefetch_item(nodes, _FIRST + slots[min(i + 4 * AHEAD, len(slots) - 1)])
        lowest = min(lowest, nodes[_FIRST + slots[i]].score)
    return lowest


@kernel(writes(_NODE), np.int64, reads(np.int32))
def _link_by_score(nodes: _Nodes, lowest: int, slots: Slots) -> None:
    for i in range(len(slots)):
        node = _FIRST + slots[i]
        nodes[node].score = max(nodes[node].score, lowest)
        _link(nodes, node, nodes[node].score % _MARKERS)


@kernel(reads(_NODE), writes(np.int32))
def _first_rows(nodes: _Nodes, slots: Slots) -> None:
    node, found = nodes[_START].after, 0
    while found < len(slots):
        slots[found] = node - _FIRST
        found += node >= _FIRST
        node = nodes[node].after
