"""The shards' memory before and after, with nobody training."""

from collections import Counter

import numpy as np
import pytest

import embedps
from embedps import optim
from embedps._core.placement import Placement
from embedps_server.store.succession import bequest
from tests.support.scaling import scale
from tests.support.servers import Servers

TABLES = {
    "adam": {"optimizer": optim.Adam(0.1), "capacity": 5000},
    "ranges": {"optimizer": optim.Adagrad(0.1), "index_num": 1000},
    "few": {"index_num": 3},
    "lfu": {"eviction": "lfu", "capacity": 5000, "admit_after": 3},
    "narrow": {
        "value_dtype": "bfloat16",
        "capacity": 5000,
        "ttl": 1e6,
        "optimizer": optim.RowwiseAdagrad(0.1),
    },
}


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(bequest, "PAGE_BYTES", 8000)
    monkeypatch.setattr(bequest, "IDS_PER_PAGE", 200)


def train(table, steps, seed=0):
    random = np.random.default_rng(seed)
    for _ in range(steps):
        lookup = table.lookup(random.zipf(1.2, 100) % (table.spec.index_num or 1000))
        table.push_gradient(lookup, random.normal(size=lookup.embeddings.shape).astype(np.float32))


def shares(servers, name):
    count = servers.shard_configs[0].shards
    for server in servers.shards[:count]:
        with server._shard.guarded.locked():
            yield next(each for each in server._shard.guarded.state.tables.values() if each.spec.name == name)


def picture(servers, name):
    """By id, all that is kept of it; and the counters."""
    by_id, counters = {}, Counter()
    for table in shares(servers, name):
        slots, scores = table.directory.order(), table.directory.policy.score_reader()
        for slot, entry in zip(slots, table.directory.entries[slots], strict=True):
            by_id[entry["id"]] = entry["born"], table.rows[slot].tobytes(), scores and scores(slot)
        by_id |= dict(zip(*table.waiting.contents(), strict=True))
        counters.update(vars(table.counters))
    return by_id, counters


def orders(servers, name):
    return [table.directory.entries["id"][table.directory.order()] for table in shares(servers, name)]


def ages(servers, name):
    return {
        table.directory.entries["id"][slot]: table.directory.ages.reader()(slot)
        for table in shares(servers, name)
        for slot in table.directory.order()
    }


def test_rows_state_order_counts_and_ages_carry_over_and_are_recovered():
    with Servers(shards=2) as servers:
        with embedps.connect(servers.address) as client:
            for name, options in TABLES.items():
                train(client.create_table(name, 5, **options), 20)
        expected = {name: picture(servers, name) for name in TABLES}
        assert any(np.isscalar(each) for each in expected["lfu"][0].values()), "nothing waits for a row"
        for shards, snapshot in ((3, False), (7, True), (1, False)):
            before, ages_before = {name: orders(servers, name) for name in TABLES}, ages(servers, "narrow")
            assert scale(servers, shards=shards).dropped == 0
            for index in range(shards):
                servers.restart_shard(index, snapshot)
            assert {name: picture(servers, name) for name in TABLES} == expected
            for name, options in TABLES.items():
                placement = Placement.of(options.get("index_num"), shards)
                for index, order in enumerate(orders(servers, name)):
                    assert (placement.owners(order) == index).all()
                    for old in before[name]:
                        assert order[np.isin(order, old)].tolist() == old[np.isin(old, order)].tolist()
            aged = np.array([age - ages_before[id_] for id_, age in ages(servers, "narrow").items()])
            assert 0 <= aged.min() <= aged.max() < 120e6
            assert len(set(ages_before.values())) > 10
        assert [path.name for path in servers.data_dir.glob("shard-*")] == [
            servers.shard_configs[0].folder.name
        ]


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_shard_without_room_for_all_keeps_those_that_it_would_evict_last(eviction):
    with Servers(shards=1) as servers:
        with embedps.connect(servers.address) as client:
            table = client.create_table("t", 2, capacity=40, index_num=100, eviction=eviction)
            for ids in (range(20, 30), range(20, 30), range(10), range(10, 20)):
                table.lookup(list(ids))
            best = table.hottest(20)
        assert (29 in best) == (eviction == "lfu")
        assert scale(servers, shards=2).dropped == 10
        with embedps.connect(servers.address) as client:
            table = client.table("t")
            assert (table.hottest(40).tolist(), table.stats().evictions) == (best.tolist(), 10)
            table.lookup([49])
            assert table.hottest(40).tolist().count(best[-1]) == 0


@pytest.mark.parametrize("durability", ["none", "fsync"])
def test_a_cluster_without_tables_scales_and_then_takes_some(durability):
    with Servers(shards=2, durability=durability) as servers:
        scale(servers, shards=1)
        with embedps.connect(servers.address) as client:
            rows = client.create_table("t", 2, capacity=100).lookup(range(10)).embeddings.copy()
            client.checkpoint("one")
        scale(servers, shards=3)
        with embedps.connect(servers.address) as client:
            assert (client.table("t").get(range(10), insert=False) == rows).all()
            client.table("t").clear()
            client.restore("one")
            assert (client.table("t").clone("u").get(range(10), insert=False) == rows).all()
