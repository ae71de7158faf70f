"""The store against an OrderedDict, under random operations."""

import random
from collections import Counter, OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest

from embedps import CapacityExceeded, optim
from tests.support.placement import mix64, unmix64
from tests.support.store import Store

DIM = 3
EXTREMES = [0, -1, -2, 2**63 - 1, -(2**63)]
POOLS = {
    "plain ids": EXTREMES + list(range(1, 120)),
    # The low half of the mixed id is the hash tag, which also picks the first bucket to probe.
    "one tag": [unmix64(i << 32 | 12345) for i in range(120)],
    "probes that wrap round": [unmix64(i << 32 | (2**32 - 2 + i % 4) % 2**32) for i in range(120)],
}


@dataclass
class Row:
    """Compared by identity: a gradient belongs to the very row that its lookup saw."""

    value: np.ndarray
    velocity: np.ndarray | float = 0.0


class Model:
    """SGD with a rate of 1 and a momentum of one half."""

    def __init__(self, capacity, fresh):
        self.capacity, self.admit_after, self.fresh = capacity, 1, fresh
        self.rows, self.sightings, self.counts = OrderedDict(), Counter(), Counter()

    def evict(self):
        evicted = [self.rows.popitem(last=False)[0] for _ in range(len(self.rows) - self.capacity)]
        self.counts["evictions"] += len(evicted)
        return evicted

    def refresh(self, ids):
        """Returns the absent ones."""
        for id_ in ids:
            if id_ in self.rows:
                self.rows.move_to_end(id_)
        return [id_ for id_ in ids if id_ not in self.rows]

    def train(self, ids):
        absent = self.refresh(ids)
        self.counts.update(hits=len(ids) - len(absent), misses=len(absent))
        for id_ in absent:
            self.sightings[id_] += 1
            if self.sightings[id_] >= self.admit_after:
                del self.sightings[id_]
                self.rows[id_] = Row(self.fresh[id_])
        return self.evict()

    def put(self, ids, values):
        self.refresh(ids)
        for id_, value in zip(ids, values, strict=True):
            self.rows[id_] = Row(value)
            del self.sightings[id_]
        return self.evict()

    def push(self, parts):
        sums, stale = {}, set()
        for ids, gradients, seen in parts:
            for id_, gradient in zip(ids, gradients, strict=True):
                if id_ in self.rows and (seen is None or seen[id_] is self.rows[id_]):
                    sums[id_] = sums.get(id_, 0) + gradient
                else:
                    stale.add(id_)
        for id_, gradient in sums.items():
            row = self.rows[id_]
            row.velocity = 0.5 * row.velocity + gradient
            row.value = row.value - row.velocity
        self.counts["stale_gradients"] += len(stale)
        return len(sums), len(stale)

    def read(self, ids):
        rows = [self.rows[id_].value if id_ in self.rows else np.zeros(DIM) for id_ in ids]
        return np.array(rows, np.float32).reshape(-1, DIM)


class Game:
    """Each move is made on both, and compares what it returns."""

    def __init__(self, seed, pool):
        self.random, self.pool, self.lookups = random.Random(seed), pool, []
        capacity = self.random.choice([1, 2, 7, 40, 100])
        self.store = Store(DIM, capacity, optimizer=optim.SGD(1.0, momentum=0.5))
        self.model = Model(capacity, dict(zip(pool, Store(DIM).train(pool)[0], strict=True)))

    def ids(self):
        capacity = self.model.capacity
        return self.random.sample(self.pool[: 3 * capacity], self.random.randint(0, min(capacity, 30)))

    def rows(self, ids):
        return np.float32([self.random.randint(-8, 8) for _ in range(DIM * len(ids))]).reshape(-1, DIM)

    def train(self):
        ids = self.ids()
        rows, evicted, fence = self.store.train(ids)
        assert evicted == self.model.train(ids)
        assert np.array_equal(rows, self.model.read(ids))
        self.lookups = [*self.lookups[-5:], (ids, fence, {id_: self.model.rows.get(id_) for id_ in ids})]

    def push(self):
        sources = self.random.choices([*self.lookups, (self.ids(), 0, None)], k=self.random.randint(1, 3))
        parts = [(ids, self.rows(ids), fence, seen) for ids, fence, seen in sources]
        counts = self.store.push(*[(ids, rows, fence) for ids, rows, fence, _ in parts])
        assert counts == self.model.push([(ids, rows, seen) for ids, rows, _, seen in parts])

    def put(self):
        ids = self.ids()
        rows = self.rows(ids)
        assert self.store.put(ids, rows) == self.model.put(ids, rows)

    def erase(self):
        ids = self.ids()
        assert self.store.erase(ids) == sum(self.model.rows.pop(id_, None) is not None for id_ in ids)
        for id_ in ids:
            del self.model.sightings[id_]

    def reinitialize(self):
        ids = self.ids()
        self.store.reinitialize(ids)
        self.model.rows.update({id_: Row(self.model.fresh[id_]) for id_ in ids if id_ in self.model.rows})

    def ask_too_much(self):
        with pytest.raises(CapacityExceeded):
            self.store.train(self.pool[: self.model.capacity + 1])

    def alter(self):
        model = self.model
        model.capacity, model.admit_after = self.random.randint(1, 100), self.random.choice([1, 1, 2, 3])
        self.store.alter(capacity=model.capacity, admit_after=model.admit_after)
        model.evict()
        if model.admit_after == 1:
            model.sightings.clear()

    def clear(self):
        self.store.clear()
        self.model.rows.clear()
        self.model.sightings.clear()

    def compare_order(self):
        # A move of its own, because reading the order tidies the queue up.
        assert self.store.order() == list(self.model.rows)


MOVES = {
    Game.train: 40,
    Game.push: 25,
    Game.put: 10,
    Game.erase: 6,
    Game.reinitialize: 4,
    Game.compare_order: 3,
    Game.ask_too_much: 2,
    Game.alter: 2,
    Game.clear: 0.3,
}


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("seed", range(6))
def test_the_store_agrees_with_an_ordered_dict(seed, pool):
    game = Game(seed, POOLS[pool])
    for move in game.random.choices(list(MOVES), list(MOVES.values()), k=400):
        move(game)
        assert np.array_equal(game.store.read(game.pool), game.model.read(game.pool))
        assert len(game.store.table) == len(game.model.rows)
    game.compare_order()
    assert Counter(vars(game.store.table.counters)) == game.model.counts


def test_the_colliding_ids_do_collide():
    assert {mix64(id_) & 0xFFFFFFFF for id_ in POOLS["one tag"]} == {12345}
    assert len(set(POOLS["one tag"])) == 120


def test_rows_and_order_survive_growth_from_one_row_to_many():
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 200_000)
    store, start = Store(1, capacity=1), 0
    while start < len(ids):
        stop = min(start + 1 + start // 2, len(ids))
        store.alter(capacity=stop)
        assert store.put(ids[start:stop], np.arange(start, stop)) == []
        start = stop
    assert np.array_equal(store.read(ids)[:, 0], np.arange(len(ids)))
    assert store.order() == ids.tolist()
