"""Digests are equal for equal states, and for no others."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from tests.replication.groups import settled, stop_and_await_its_drop
from tests.support.servers import Servers


def busy_table(client, **options):
    return client.create_table("t", 3, 500, optimizer=embedps.optim.Adam(0.1), admit_after=2, **options)


def train(table, steps, seed=0):
    random = np.random.default_rng(seed)
    for _ in range(steps):
        lookup = table.lookup(random.integers(0, 1500, 200))
        table.push_gradient(lookup, lookup.embeddings - 1)
        table.erase(random.integers(0, 1500, 5))


@pytest.mark.parametrize("options", [{}, {"eviction": "lfu", "ttl": 3600, "value_dtype": "bfloat16"}])
def test_replicas_agree_during_training_though_one_was_loaded_into_other_slots(servers, client, options):
    train(table := busy_table(client, **options), 50)
    servers.restart_shard(1, snapshot=True)
    settled(client)
    with ThreadPoolExecutor(1) as pool:
        training, found = pool.submit(train, table, 150, 1), []
        while not training.done() or len(found) < 2:
            found += client.verify()
    training.result()
    assert {each.replicas for each in found} == {2}
    assert found[0].digest != found[-1].digest
    assert found[0].position < found[-1].position


def flip_a_value(table):
    table.values.view(np.uint32)[table.directory.order()[7], 1] ^= 1


def flip_a_moment(table):
    table.state[table.directory.order()[7], 2] += 1


def use_a_row(table):
    table.directory.refresh(table.directory.order()[7:8].copy())


def count_an_id(table):
    table.waiting.counts[table.waiting.directory.order()[0]] += 1


def advance_the_clock(table):
    table.clock += 1


@pytest.mark.parametrize("harm", [flip_a_value, flip_a_moment, use_a_row, count_an_id, advance_the_clock])
def test_the_replica_that_differs_is_named(harm):
    with Servers(shards=1, replicas=3) as servers, embedps.connect(servers.address) as client:
        train(busy_table(client), 20)
        settled(client)
        guarded = servers.shards[1]._shard.guarded
        with guarded.locked():
            harm(guarded.state.table(1))
        with pytest.raises(embedps.DataLoss, match="shard 0: replica 1 differs from replica 0 and 2"):
            client.verify()


def test_a_replica_that_is_away_is_not_passed_over(servers, client):
    busy_table(client)
    stop_and_await_its_drop(servers, 1)
    with (
        embedps.connect(servers.address, timeout=0.5) as impatient,
        pytest.raises(embedps.Unavailable, match="no digest from replica 1 of shard 0"),
    ):
        impatient.verify()


def test_a_single_replica_has_a_digest_and_a_role():
    with Servers(shards=2) as servers, embedps.connect(servers.address) as client:
        assert client.verify() == []
        train(busy_table(client), 3)
        assert [(each.index, each.replicas) for each in client.verify()] == [(0, 1), (1, 1)]
        (replica,) = client.status().shards[1].replicas
        assert (replica.role, replica.folder) == ("primary", str(servers.shard_configs[1].folder))
        servers.restart_shard(0)
        assert len(client.verify()) == 2
