"""Programs written against the release. test_client.py runs this file with the release's `embedps`.

Each line on stdin names a scenario. Lines on stdout ask the test for something, or end the scenario.
"""

import json
import os
import sys
import traceback
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import embedps
from embedps import optim, schema

# 4,000 rows of 16 fill more than the 32 KiB from which a shard's share goes through shared memory.
DIM = 16
IDS = np.arange(-2000, 2000) * 1_000_003
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def ask(*request):
    print(json.dumps(request), flush=True)
    sys.stdin.readline()


def whole_numbers(*shape, seed=0):
    """Their sums are exact in float32."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


def filled(client, name="items", optimizer=None, **options):
    table = client.create_table(name, DIM, 20_000, optimizer=optimizer or optim.SGD(1.0), **options)
    values = whole_numbers(len(IDS), DIM)
    table.put(IDS, values)
    return table, values


def assert_holds(table, ids, values):
    assert_array_equal(table.get_keys(), ids)
    assert_array_equal(table.get_values(), values)


@scenario
def lookups_and_pushes(client, connect):
    table = client.create_table("items", DIM, 20_000, optimizer=optim.Adagrad(0.5), initializer="ones")
    rows, squares = np.ones((len(IDS), DIM)), np.zeros((len(IDS), DIM))
    seen = set()
    for step in range(3):
        picked = np.random.default_rng(step).integers(len(IDS), size=5000)
        lookup = table.lookup(IDS[picked])
        assert_allclose(lookup.embeddings, rows[picked], atol=1e-5)
        grads, summed = whole_numbers(5000, DIM, seed=step), np.zeros_like(rows)
        assert table.push_gradient(lookup, grads) == embedps.PushResult(len(set(picked)), 0)
        np.add.at(summed, picked, grads)
        squares += summed**2
        rows -= 0.5 * summed / (np.sqrt(squares) + 1e-10)
        seen |= set(picked)
    assert_allclose(table.lookup_async(IDS[sorted(seen)]).result().embeddings, rows[sorted(seen)], atol=1e-5)
    assert table.stats().rows == table.stats().misses == len(seen)
    status = client.status()
    assert status.healthy
    carrier = {"auto": "shared memory", "grpc": "grpc"}[connect.keywords["transport"]]
    assert [shard.transport for shard in status.shards] == [carrier, carrier]


@scenario
def narrow_numbers_in_transit(client, connect):
    _, values = filled(client)
    for step, wire_dtype in enumerate(("bfloat16", "float16")):
        with connect(wire_dtype=wire_dtype) as narrow:
            table = narrow.table("items")
            lookup = table.lookup(IDS)
            assert_array_equal(lookup.embeddings, values - step)
            table.push_gradient(lookup, np.ones_like(values))
    assert_holds(client.table("items"), IDS, values - 2)


@scenario
def a_call_in_chunks(client, connect):
    ids, values = np.arange(2500), whole_numbers(2500, 4096)
    table = client.create_table("wide", 4096, 10_000, optimizer=optim.SGD(1.0))
    table.put(ids, values)
    table.push_gradient(table.lookup(ids), 3 * values)
    assert_array_equal(table.get(ids), -2 * values)


@scenario
def features(client, connect):
    items, values = filled(client)
    users = client.create_table("users", 2, 100, optimizer=optim.SGD(1.0), initializer="zeros")
    group = client.features(
        {
            "user": embedps.Feature("users", salt="user"),
            "history": embedps.Feature("items", pooling="sum"),
            "target": embedps.Feature("items"),
        }
    )
    history = schema.id_list(IDS, [3000, 0, 1000])
    lookup = group.lookup({"user": ["ann", "bo", "ann"], "history": history, "target": IDS[:3]})
    assert_array_equal(lookup.embeddings["history"], [values[:3000].sum(0), [0] * DIM, values[3000:].sum(0)])
    assert_array_equal(lookup.embeddings["target"], values[:3])

    pooled, single = whole_numbers(3, DIM, seed=1), whole_numbers(3, DIM, seed=2)
    group.push_gradient(lookup, {"user": np.ones((3, 2)), "history": pooled, "target": single})
    values -= np.repeat(pooled, [3000, 0, 1000], axis=0)
    values[:3] -= single
    assert_holds(items, IDS, values)
    assert users.get(embedps.hash_ids(["ann", "bo"], salt="user")).tolist() == [[-2, -2], [-1, -1]]


@scenario
def put_erase_and_fences(client, connect):
    table, values = filled(client)
    lookup = table.lookup(IDS[:3])
    assert table.erase([IDS[0], 1]) == 1
    table[IDS[1:2]] = 9.0
    assert table.push_gradient(lookup, np.ones((3, DIM))) == embedps.PushResult(applied=1, stale=2)
    values[1], values[2] = 9, values[2] - 1
    assert_holds(table, IDS[1:], values[1:])
    assert table.contains(IDS[:2]).tolist() == [False, True]
    assert not table.get(IDS[:1], insert=False).any()
    assert table.stats().stale_gradients == 2
    table.clear()
    assert len(table) == 0


@scenario
def eviction_and_admission(client, connect):
    # Ids below 50 belong to the first of the two shards, which has room for three.
    table = client.create_table("small", 1, 6, index_num=100, initializer="ones", admit_after=2)
    assert table.get([1, 2, 3]).tolist() == [[0]] * 3
    assert table.get([1, 2, 3]).tolist() == [[1]] * 3
    assert table.lookup([1, 4]).evicted.tolist() == []
    assert table.lookup([4]).evicted.tolist() == [2]
    assert table.put([5], 7.0).tolist() == [3]
    assert_holds(table, [1, 4, 5], [[1], [1], [7]])


@scenario
def exports_and_deltas(client, connect):
    table, values = filled(client)
    serving = table.export()
    assert_holds(serving, IDS, values)
    assert sum(len(chunk) for chunk in table.export_chunks()) == len(IDS)

    table.erase(IDS[:10])
    table.push_gradient(IDS[-20:], np.ones((20, DIM)))
    values[-20:] -= 1
    delta = table.export(since=serving.cursor)
    assert (sorted(delta.erased), sorted(delta.ids)) == (list(IDS[:10]), list(IDS[-20:]))
    serving.apply(delta)
    assert_holds(serving, IDS[10:], values[10:])

    copy = client.create_table("copy", DIM, 20_000)
    copy.put([1], 1.0)
    copy.update(serving, replace=True)
    assert_holds(copy, IDS[10:], values[10:])


@scenario
def alter_clone_and_drop(client, connect):
    table, values = filled(client)
    with connect() as other:
        other.table("items").alter(optimizer=optim.SGD(2.0), capacity=30_000)
    twin = table.clone("twin")
    table.push_gradient(table.lookup(IDS), np.ones_like(values))
    assert (table.spec.optimizer, table.spec.capacity) == (optim.SGD(2.0), 30_000)
    assert_holds(table, IDS, values - 2)
    assert_holds(twin, IDS, values)
    assert table.clone("fresh", init=embedps.init.Constant(0.5)).get([1]).tolist() == [[0.5] * DIM]
    client.drop_table("twin")
    assert sorted(each.name for each in client.tables()) == ["fresh", "items"]


@scenario
def checkpoint_and_restore(client, connect):
    table, values = filled(client, optimizer=optim.SGD(1.0, momentum=0.5))
    ones = np.ones_like(values)
    table.push_gradient(IDS, ones)
    made = client.checkpoint("first", metadata={"step": 1})
    assert (made.tables, made.rows, made.shards) == (["items"], len(IDS), 2)
    assert client.checkpoints() == [made]

    earlier = table.lookup(IDS)
    table.push_gradient(earlier, 8 * ones)
    table.put([1], 1.0)
    assert client.restore("first") == embedps.RestoreResult(["items"], len(IDS), 0, {"step": 1})
    assert table.push_gradient(earlier, ones).stale == len(IDS)
    # The momentum came back too.
    table.push_gradient(IDS, ones)
    assert_holds(table, IDS, values - 1 - 1.5)
    client.delete_checkpoint("first")
    assert client.checkpoints() == []


@scenario
def errors_by_class(client, connect):
    table, values = filled(client)
    with pytest.raises(embedps.Unauthenticated), connect(token="wrong") as stranger:
        stranger.tables()
    with pytest.raises(embedps.NotFound):
        client.table("missing")
    with pytest.raises(embedps.NotFound):
        client.restore("missing")
    with pytest.raises(embedps.AlreadyExists):
        client.create_table("items", DIM + 1, 10)
    with pytest.raises(embedps.CapacityExceeded):
        client.create_table("huge", 65_536, 10_000).lookup(np.arange(1000))

    client.checkpoint("damaged", tables=["items"])
    ask("damage checkpoints")
    with pytest.raises(embedps.DataLoss):
        client.restore("damaged")

    with connect() as other:
        other.table("items").alter(trainable=False)
    with pytest.raises(embedps.InvalidArgument):
        table.push_gradient(IDS, values)
    assert_holds(table, IDS, values)

    cursor = table.export().cursor
    table.clear()
    with pytest.raises(embedps.CursorExpired):
        table.export(since=cursor)
    with connect() as other:
        other.drop_table("items")
    with pytest.raises(embedps.NotFound):
        table.lookup(IDS)


@scenario
def a_shard_restarts(client, connect):
    table, values = filled(client)
    ones, cursor, lookup = np.ones_like(values), table.export().cursor, table.lookup(IDS)
    ask("stop shard", 0)
    ask("start shard", 0)
    assert table.push_gradient(lookup, ones) == embedps.PushResult(len(IDS), 0)

    with connect(timeout=1) as hasty:
        same = hasty.table("items")
        lookup = same.lookup(IDS)
        ask("stop shard", 1)
        with pytest.raises(embedps.Unavailable) as raised:
            same.push_gradient(lookup, ones)
        assert raised.value.shards == (1,)
        ask("start shard", 1)
        assert finish(raised.value) == embedps.PushResult(len(IDS), 0)
    assert_holds(table.export(since=cursor), IDS, values - 2)


def a_primary_is_lost(client, connect):
    """Not among the others, since it needs replicas."""
    table, values = filled(client)
    ones, cursor = np.ones_like(values), table.export().cursor
    for seat in (0, 1, 2):
        lookup = table.lookup(IDS)
        ask("await replicas")
        ask("stop shard", seat)
        assert table.push_gradient(lookup, ones) == embedps.PushResult(len(IDS), 0)
        assert len(table) == len(IDS)
        ask("start shard", seat)
    assert_holds(table.export(since=cursor), IDS, values - 3)


def the_cluster_is_scaled(client, connect):
    """Not among the others, since it ends in an error that the release never had."""
    table, values = filled(client)
    lookup = table.lookup(IDS)
    for shards in (3, 1):
        ask("scale", shards)
        for call in (lambda: table.push_gradient(lookup, np.ones_like(values)), table.stats, table.export):  # noqa: B023
            with pytest.raises(embedps.NotFound, match="has been scaled since it connected: connect again"):
                call()
        table = connect().table(table.name)
        assert_holds(table.export(), IDS, values)
        lookup = table.lookup(IDS)


def finish(error, attempts=30):
    for _ in range(attempts):
        try:
            return error.retry()
        except embedps.Unavailable as again:
            error = again
    raise error


def run(name, settings):
    connect = partial(embedps.connect, **settings)
    with connect() as client:
        globals()[name](client, connect)


if __name__ == "__main__":
    assert embedps.__file__.startswith(os.environ["PYTHONPATH"].split(os.pathsep)[0]), embedps.__file__
    while line := sys.stdin.readline():
        try:
            run(*json.loads(line))
        except (Exception, pytest.fail.Exception):
            print(json.dumps(["failed", traceback.format_exc()]), flush=True)
        else:
            print(json.dumps(["passed"]), flush=True)
