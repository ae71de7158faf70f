"""Policies, ttl and 16-bit rows through the client, and the counts that show what they do."""

import copy
import pickle
from datetime import timedelta

import numpy as np
import pytest

import embedps
from embedps import Feature, FeatureStats
from embedps.v1 import coordinator_pb2
from tests.support.servers import Servers
from tests.support.waiting import wait_until


def with_counts(table):
    """Id `i` below 8 is used `2 * (8 - i)` times, and the later ones once."""
    for step in range(16):
        table.lookup(range(8 - step // 2))
    table.lookup(range(100, 130))
    return table


def test_hottest_goes_by_the_policy_and_alter_keeps_the_rows(client):
    table = with_counts(client.create_table("t", 2, 1000, eviction="lfu"))
    before = table.get_data()
    assert table.hottest(8).tolist() == [*range(8)]
    assert (sorted(table.hottest(99)), table.hottest(0).tolist()) == (before[0].tolist(), [])

    table.alter(eviction="lru", export_history=5)
    assert set(table.hottest(8)) < set(range(100, 130))
    assert (table.spec.eviction, table.spec.export_history) == ("lru", 5)
    np.testing.assert_equal(table.get_data(), before)


def test_rows_expire_by_themselves_and_deltas_list_them(client):
    table = client.create_table("t", 2, 100, ttl=timedelta(hours=1))
    lookup, copied = table.lookup(range(10)), table.export()
    table.alter(ttl=0.05)
    wait_until(lambda: not len(table))

    assert (table.stats().expired, table.export(copied.cursor).erased.tolist()) == (10, [*range(10)])
    assert table.push_gradient(lookup, np.ones((10, 2))).stale == 10
    table.alter(ttl=0)
    assert table.spec.ttl is None


@pytest.mark.parametrize("shards", [1, 2, 5])
def test_counts_ages_and_narrow_rows_survive_a_restore_on_any_number_of_shards(tmp_path, shards):
    options = {"eviction": "lfu", "ttl": 3600, "value_dtype": "bfloat16", "optimizer": embedps.optim.Adam()}
    with Servers(2, checkpoint_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        table = client.create_table("t", 3, 1000, **options)
        table.lookup(range(200, 220))
        for shard in servers.shards:
            shard._shard.guarded.state.table(table._key).age_by(3000 * 10**6)
        with_counts(table).push_gradient(range(8), np.ones((8, 3)))
        spec, data = table.spec, table.get_data()
        client.checkpoint("saved")
    with Servers(shards, checkpoint_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        client.restore("saved")
        assert client.table("t").spec == spec
        for table in (client.table("t").clone("clone"), client.table("t")):
            np.testing.assert_equal(table.get_data(), data)
            assert table.hottest(8).tolist() == [*range(8)]
            table.alter(ttl=2000)
            wait_until(lambda table=table: len(table) == 38)
            assert table.get_keys().max() < 200


def test_a_restore_without_room_for_all_keeps_the_most_used(tmp_path):
    with Servers(1, checkpoint_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        table = client.create_table("t", 1, 40, index_num=1000, eviction="lfu")
        with_counts(table)
        client.checkpoint("saved")
    with Servers(4, checkpoint_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        assert client.restore("saved").dropped == 28
        assert client.table("t").get_keys().tolist() == [*range(8), 128, 129]


def test_narrow_rows_take_half_and_refuse_what_they_cannot_hold(client):
    narrow, exact = (client.create_table(each, 64, 2000, value_dtype=each) for each in ("float16", "float32"))
    for table in (narrow, exact):
        table.lookup(range(1000))
    assert (
        exact.stats().bytes - narrow.stats().bytes
        == 1000 * (exact.spec.row_bytes - narrow.spec.row_bytes)
        == 128_000
    )
    assert (narrow[[1]].dtype, narrow.value_dtype, narrow.spec.value_dtype) == (
        np.float32,
        np.float32,
        "float16",
    )

    before, values = narrow.export(), np.ones((9, 64))
    values[5, 3] = -70_000
    for write in (narrow.put, lambda *rows: narrow.update(embedps.Rows(*rows))):
        with pytest.raises(embedps.InvalidArgument, match="id 5 has a value beyond"):
            write(range(9), values)
    assert not len(narrow.export(before.cursor))


@pytest.mark.parametrize(
    "options",
    [
        {"eviction": "fifo"},
        {"eviction": None},
        {"ttl": -1},
        {"ttl": "1h"},
        {"ttl": float("inf")},
        {"ttl": 1e18},
        {"ttl": np.timedelta64(1, "M")},
        {"ttl": np.timedelta64(30, "D")},
        {"value_dtype": "int8"},
        {"value_dtype": "float16", "initializer": embedps.init.Normal(0, 10_000)},
        {"value_dtype": "float16", "initializer": embedps.init.Constant(1e5)},
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(options):
    with Servers(1) as servers, embedps.connect(servers.address) as client:
        with pytest.raises(embedps.InvalidArgument, match=rf"{next(iter(options))}|float16"):
            client.create_table("t", 1, 10, **options)
        assert client.tables() == []


def test_a_setting_of_a_later_version_is_refused(client):
    table = client.create_table("t", 1, 10)
    known = client._connection.ask("GetTable", coordinator_pb2.GetTableRequest(name="t")).spec
    create, alter = (
        coordinator_pb2.CreateTableRequest(spec=known),
        coordinator_pb2.AlterTableRequest(incarnation=table._key),
    )
    # Field 99, with the number 1.
    for method, request, part in (("CreateTable", create, create.spec), ("AlterTable", alter, alter)):
        part.MergeFromString(b"\x98\x06\x01")
        with pytest.raises(embedps.InvalidArgument, match="does not know"):
            client._connection.change(method, request, lambda done: done)


@pytest.mark.parametrize("options", [{"eviction": "lfu"}, {"ttl": 9}, {"value_dtype": "bfloat16"}], ids=str)
def test_a_setting_that_the_cluster_passes_over_is_named(client, monkeypatch, options):
    change = client._connection.change

    def as_the_release_reads_it(method, request, finish):
        for name in ("eviction", "ttl", "narrow_dtype") if method == "CreateTable" else ():
            request.spec.ClearField(name)
        return change(method, request, finish)

    monkeypatch.setattr(client._connection, "change", as_the_release_reads_it)
    with pytest.raises(embedps.Error, match=rf"{next(iter(options))}.*too old"):
        client.create_table("t", 1, 10, **options)


def test_each_features_ids_and_misses_are_counted(client):
    one, two = client.create_table("one", 1, 100), client.create_table("two", 2, 100)
    one.put([1, 2], 0.0)
    features = client.features(
        {"a": Feature(one, "sum", padding_id=0), "b": Feature(two), "c": Feature(one, stop_gradient=True)}
    )
    batch = {"a": [[1, 0, 3], [3, 4, 0]], "b": [7, 8, 9], "c": [2, 3, 5]}

    features.lookup(batch, train=False)
    features.lookup(batch)
    features.lookup_async(batch).result()

    assert features.stats() == {"a": FeatureStats(12, 6), "b": FeatureStats(9, 6), "c": FeatureStats(9, 5)}
    stats = one.stats()
    assert (stats.hits, stats.misses, stats.read_hits, stats.read_misses) == (4, 2, 4, 5)
    for other in (copy.deepcopy(features), pickle.loads(pickle.dumps(features))):
        assert other.stats()["a"] == FeatureStats(0, 0)
