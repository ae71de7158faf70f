"""A table as an OrderedDict, and random moves that are made on it and on a real one alike."""

import random
from collections import Counter, OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest

from embedps import CapacityExceeded, optim
from tests.support.policy_models import POLICY_MODELS
from tests.support.store import Store

DIM = 3
OPTIMIZER = optim.SGD(1.0, momentum=0.5)


@dataclass
class Row:
    """Compared by identity: a gradient belongs to the very row that its lookup saw."""

    value: np.ndarray
    velocity: np.ndarray | float = 0.0


class Model:
    """SGD with a rate of 1 and a momentum of one half."""

    def __init__(self, capacity, fresh, eviction):
        self.eviction, self.policy = eviction, POLICY_MODELS[eviction](capacity)
        self.capacity, self.admit_after, self.fresh = capacity, 1, fresh
        self.rows, self.sightings, self.counts = OrderedDict(), Counter(), Counter()

    def evict(self, uses=0):
        evicted = self.policy.victims(self.rows, max(len(self.rows) - self.capacity, 0))
        for id_ in evicted:
            del self.rows[id_]
        self.policy.after_call(self.rows, uses)
        self.counts["evictions"] += len(evicted)
        return evicted

    def refresh(self, ids):
        """Returns the absent ones."""
        for id_ in ids:
            if id_ in self.rows:
                self.rows.move_to_end(id_)
                self.policy.use(id_, is_new=False)
        return [id_ for id_ in ids if id_ not in self.rows]

    def train(self, ids):
        absent = self.refresh(ids)
        self.counts.update(hits=len(ids) - len(absent), misses=len(absent))
        for id_ in absent:
            self.sightings[id_] += 1
            if self.sightings[id_] >= self.admit_after:
                del self.sightings[id_]
                self.rows[id_] = Row(self.fresh[id_])
                self.policy.use(id_, is_new=True)
        return self.evict(len(ids))

    def put(self, ids, values):
        for id_ in self.refresh(ids):
            self.policy.use(id_, is_new=True)
        for id_, value in zip(ids, values, strict=True):
            self.rows[id_] = Row(value)
            del self.sightings[id_]
        return self.evict(len(ids))

    def alter(self, capacity, admit_after, eviction):
        if capacity != self.capacity:
            self.policy.resize(self.rows, capacity)
        self.capacity, self.admit_after = capacity, admit_after
        self.evict()
        if eviction != self.eviction:
            self.eviction, self.policy = eviction, POLICY_MODELS[eviction](capacity, self.rows)
        if admit_after == 1:
            self.sightings.clear()

    def push(self, terms):
        sums, stale = {}, set()
        for ids, gradients, seen in terms:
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

    def __init__(self, seed, pool, make_store=Store, eviction="lru"):
        self.random, self.pool, self.lookups, self._usual = random.Random(seed), pool, [], eviction
        capacity = self.random.choice([1, 2, 7, 40, 100])
        self.store = make_store(DIM, capacity, optimizer=OPTIMIZER, eviction=eviction)
        self.model = Model(capacity, dict(zip(pool, Store(DIM).train(pool)[0], strict=True)), eviction)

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
        terms = [(ids, self.rows(ids), fence, seen) for ids, fence, seen in sources]
        counts = self.store.push(*[(ids, rows, fence) for ids, rows, fence, _ in terms])
        assert counts == self.model.push([(ids, rows, seen) for ids, rows, _, seen in terms])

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
        capacity, admit_after = self.random.randint(1, 100), self.random.choice([1, 1, 2, 3])
        self.alter_to(capacity, admit_after, self.random.choice([self._usual] * 4 + list(POLICY_MODELS)))

    def alter_to(self, capacity, admit_after, eviction):
        self.store.alter(capacity=capacity, admit_after=admit_after, eviction=eviction)
        self.model.alter(capacity, admit_after, eviction)

    def clear(self):
        self.store.clear()
        self.model.rows.clear()
        self.model.policy = POLICY_MODELS[self.model.eviction](self.model.capacity)
        self.model.sightings.clear()

    def compare(self):
        assert np.array_equal(self.store.read(self.pool), self.model.read(self.pool))
        assert len(self.store.table) == len(self.model.rows)
        assert self.store.order() == list(self.model.rows)
        for count in (3, 1000):
            assert self.store.hottest(count) == self.model.policy.ranking(self.model.rows)[:count]
        assert Counter(vars(self.store.table.counters)) == self.model.counts


MOVES = {
    Game.train: 40,
    Game.push: 25,
    Game.put: 10,
    Game.erase: 6,
    Game.reinitialize: 4,
    Game.ask_too_much: 2,
    Game.alter: 2,
    Game.clear: 0.3,
}
