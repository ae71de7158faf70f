"""The store against an OrderedDict, under random operations."""

import numpy as np
import pytest

from embedps_server.store.eviction import recency
from tests.support.model import MOVES, Game
from tests.support.placement import mix64, unmix64
from tests.support.store import Store

EXTREMES = [0, -1, -2, 2**63 - 1, -(2**63)]
POOLS = {
    "plain ids": EXTREMES + list(range(1, 120)),
    # The low half of the mixed id is the hash tag, which also picks the first bucket to probe.
    "one tag": [unmix64(i << 32 | 12345) for i in range(120)],
    "probes that wrap round": [unmix64(i << 32 | (2**32 - 2 + i % 4) % 2**32) for i in range(120)],
}


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_the_store_agrees_with_an_ordered_dict(seed, pool, eviction, monkeypatch):
    monkeypatch.setattr(recency, "_LEAST_SWEEP", [4, 4096][seed % 2])
    game = Game(seed, POOLS[pool], eviction=eviction)
    for move in game.random.choices(list(MOVES), list(MOVES.values()), k=400):
        move(game)
        game.compare()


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
