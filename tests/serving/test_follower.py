"""A follower ends equal to its table, whatever happens to that, and its readers see no half of a delta."""

import gc
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from embedps import Rows
from tests.support.waiting import wait_until


def equals(rows, table, dtype="float32"):
    return all(map(np.array_equal, rows.get_data(), table.export(dtype=dtype).get_data()))


def followers():
    return [each for each in threading.enumerate() if each.name == "embedps-follow"]


@pytest.mark.parametrize("seed", range(4))
def test_it_ends_equal_through_anything_while_threads_read(servers, client, seed):
    draw, dtype = random.Random(seed), ["float32", "int8"][seed % 2]
    table = client.create_table("t", 4, 300, initializer="ones", export_history=draw.choice([50, 5000]))
    client.checkpoint("kept")

    def some():
        return draw.sample(range(1000), draw.randrange(1, 80))

    def train():
        lookup = table.lookup(some())
        table.push_gradient(lookup, np.full_like(lookup.embeddings, draw.random()))

    actions = {
        train: 20,
        lambda: table.put(some(), draw.random()): 5,
        lambda: table.erase(some()): 5,
        table.clear: 1,
        lambda: client.checkpoint("kept", overwrite=True): 1,
        lambda: client.restore("kept"): 1,
        lambda: servers.restart_shard(draw.randrange(2), snapshot=False): 1,
        lambda: table.alter(capacity=draw.choice([200, 400])): 1,
        lambda: wait_until(lambda: equals(rows, table, dtype)): 2,
    }
    done = threading.Event()

    def read():
        reads = 0
        while not done.wait(0.002):
            # Every row holds one number four times, and an id that comes twice must agree with itself.
            found = rows.lookup(np.tile(np.arange(1000), (2, 1))).embeddings
            assert (found == found[:1, :, :1]).all()
            assert len(set((keys := rows.get_keys()).tolist())) == len(keys) <= 800
            reads += 1
        return reads

    with table.follow(0.002, dtype) as rows, ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for action in [*actions, *draw.choices(list(actions), list(actions.values()), k=80), train]:
                action()
            wait_until(lambda: equals(rows, table, dtype) and rows.error is None)
        finally:
            done.set()
        assert all(each.result() for each in readers)
        assert len(rows) == len(table) > 0


def test_a_reader_sees_all_of_a_delta_or_none():
    ids, done = np.arange(3000), threading.Event()
    rows = Rows(np.arange(40_000), np.zeros((40_000, 2), np.float32))

    def read():
        seen = set()
        while not done.is_set():
            # Each delta moves half of its rows between two sets of ids.
            found = rows[np.concatenate([ids, ~ids, ~ids - 3000])][:, 0]
            assert (found[:3000] == found[0]).all()
            assert np.count_nonzero(found[3000:] == found[0]) == (3000 if found[0] else 6000)
            seen.add(float(found[0]))
        return seen

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        for number in range(1, 200):
            new, old = (~ids, ~ids - 3000) if number % 2 else (~ids - 3000, ~ids)
            rows.apply(Rows([*ids, *new], np.full((6000, 2), number), erased=old, full=False))
        done.set()
    assert len(set.union(*(each.result() for each in readers))) > 1


def test_it_serves_older_rows_and_says_so_while_a_shard_is_down(servers, client):
    table = client.create_table("t", 1, 100)
    table.put(range(10), 1.0)
    with embedps.connect(servers.address, timeout=0.3) as own, own.table("t").follow(0.01) as rows:
        servers.stop_shard(1)
        wait_until(lambda: isinstance(rows.error, embedps.Unavailable))
        wait_until(lambda: rows.staleness > 0.5)
        assert rows[range(10)].sum() == 10

        servers.start_shard(1)
        table.put(range(10), 2.0)
        wait_until(lambda: rows.error is None and rows[range(10)].sum() == 20)

        client.drop_table("t")
        wait_until(lambda: isinstance(rows.error, embedps.NotFound))
        assert len(rows) == 10


def test_it_stops_when_closed_forgotten_or_its_client_is_closed(servers, client):
    table = client.create_table("t", 1, 100)
    table.put(1, 1.0)
    with table.follow(0.001) as closed:
        copy = pickle.loads(pickle.dumps(closed))
    table.follow(3600)
    with embedps.connect(servers.address) as own:
        orphan = own.table("t").follow(0.001)
    gc.collect()
    table.put(1, 2.0)

    wait_until(lambda: not followers())
    assert [each[1].item() for each in (closed, copy, orphan)] == [1, 1, 1]
    assert (type(copy), "closed" in str(orphan.error)) == (Rows, True)
    with pytest.raises(embedps.InvalidArgument, match="interval"):
        table.follow(0)
