"""Named checkpoints in a folder, and restoring them on any number of shards."""

import re
import shutil
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import embedps
from embedps import optim
from tests.support.servers import Servers
from tests.support.stored_files import contents, flip_byte, set_version
from tests.support.sums import IDS, add, sums, sums_table

EXTREMES = [0, -1, -2, 2**63 - 1, -(2**63)]


@pytest.fixture
def cluster_of(tmp_path):
    """Clients of new clusters that share one checkpoint folder."""

    @contextmanager
    def connect(shards, **settings):
        with (
            Servers(shards, checkpoint_dir=tmp_path, **settings) as servers,
            embedps.connect(servers.address) as client,
        ):
            yield client

    return connect


def train(table, ids, seed):
    random = np.random.default_rng(seed)
    batch = random.choice(ids, 200)
    table.push_gradient(table.lookup(batch), random.normal(size=(200, 4)))


@pytest.mark.parametrize("index_num", [None, 301, 2])
def test_adam_saved_on_three_shards_trains_on_as_if_unbroken_on_any_number(cluster_of, index_num):
    ids = np.arange(index_num) if index_num else np.array([*EXTREMES, *range(1, 300)])
    with cluster_of(3) as client:
        table = client.create_table(
            "t", 4, None if index_num else 5000, index_num=index_num, optimizer=optim.Adam(0.1)
        )
        table.lookup(ids)
        for seed in range(3):
            train(table, ids, seed)
        spec = table.spec
        assert client.checkpoint("saved").rows == len(ids)
        train(table, ids, 3)
        expected = table.get_values()
    for shards in (1, 2, 3, 5):
        with cluster_of(shards) as client:
            result, table = client.restore("saved"), client.table("t")
            assert (result.tables, result.rows, result.dropped, table.spec) == (["t"], len(ids), 0, spec)
            train(table, ids, 3)
            keys, values = table.get_data()
            assert (keys.tolist(), values.tobytes()) == (sorted(ids), expected.tobytes())


def test_the_same_number_of_shards_gets_back_lru_order_and_admission_counts(servers, client):
    table = client.create_table("t", 4, 400, optimizer=optim.Adam(0.1), admit_after=3)

    def go_on():
        batches = np.random.default_rng(0).integers(700, size=(10, 200))
        evicted = [table.lookup(batch).evicted.tolist() for batch in batches]
        shards = contents(client, servers.checkpoint_dir)["t"]
        return evicted, [
            [shard[key] for key in ("ids", "values", "state", "waiting", "counts")] for shard in shards
        ]

    for seed in range(12):
        train(table, np.arange(700), seed)
    client.checkpoint("saved")
    expected = go_on()
    client.restore("saved")
    assert go_on() == expected
    assert any(expected[0])


def test_recency_merges_by_rank(cluster_of):
    with cluster_of(2) as client:
        table = client.create_table("t", 1, 6, index_num=100)
        # Oldest first. Ranks count from the most recent: 1 and 50, then 2 and 51, then 3 and 52.
        table.lookup([3, 2, 1, 52, 51, 50])
        client.checkpoint("saved")
    with cluster_of(1) as client:
        client.restore("saved")
        evicted = [set(client.table("t").lookup([new, new + 1]).evicted) for new in (10, 12, 14)]
        assert evicted == [{3, 52}, {2, 51}, {1, 50}]


def test_a_shard_with_too_little_room_drops_its_least_recent_rows(cluster_of):
    with cluster_of(1) as client:
        ids = np.array([7, 1, 60, 5, 3, 9, 2, 8])
        client.create_table("t", 1, 8, index_num=100).put(ids, ids[:, None])
        client.checkpoint("saved")
    with cluster_of(2) as client:
        result = client.restore("saved")
        keys, values = client.table("t").get_data()
        assert (result.rows, result.dropped) == (5, 3)
        assert keys.tolist() == values[:, 0].tolist() == [2, 3, 8, 9, 60]
        assert client.table("t").lookup([0, 4]).evicted.tolist() == [3, 9]


def test_a_restore_beyond_the_memory_budget_is_refused(cluster_of):
    with cluster_of(1) as client:
        client.create_table("t", 256, 4000).lookup(np.arange(4000))
        client.checkpoint("saved")
    with cluster_of(1, memory_budget=1 << 20) as client:
        with pytest.raises(embedps.CapacityExceeded, match="memory budget"):
            client.restore("saved")
        assert client.tables() == []


def test_writing_takes_little_memory_and_restoring_little_beyond_the_table(cluster_of):
    with cluster_of(1) as client:
        client.create_table("t", 1024, 10_000).lookup(np.arange(10_000))
        # Tables live in pages of their own, which this does not see.
        tracemalloc.start()
        try:
            size = client.checkpoint("saved").bytes
            client.restore("saved")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < size / 8


@pytest.mark.parametrize("fault", ["removed", "flipped", "cut short", "newer"])
def test_one_bad_file_is_named_and_the_live_tables_are_untouched(servers, client, fault):
    table, tiny = sums_table(client), client.create_table("tiny", 1, index_num=1)
    add(table, 1)
    client.checkpoint("saved")
    add(table, 1)
    tiny.put([0], 5)
    lookup, parts = table.lookup(IDS), sorted(servers.data_dir.glob("checkpoints/saved/parts-*/*"))
    assert len(parts) == 4
    for path in parts[1:3]:
        raw = path.read_bytes()
        if fault == "removed":
            path.unlink()
        elif fault == "flipped":
            flip_byte(path, -1)
        elif fault == "cut short":
            path.write_bytes(raw[:-1])
        else:
            set_version(path, 3)
        error = embedps.InvalidArgument if fault == "newer" else embedps.DataLoss
        with pytest.raises(error, match=re.escape(str(path))):
            client.restore("saved")
        path.write_bytes(raw)
    assert (add(table, 1, lookup).stale, sums(table), sums(tiny, [0])) == (0, [3], [5])
    assert not list(servers.data_dir.glob("shard-*/restore-*"))


def test_only_the_tables_asked_for_are_saved_or_replaced(client):
    tables = [sums_table(client, name) for name in "abc"]
    for table in tables:
        add(table, 1)
    assert client.checkpoint("saved", tables=["b", tables[0]]).tables == ["a", "b"]
    for table in tables:
        add(table, 1)
    client.restore("saved", tables=["b"])
    assert list(map(sums, tables)) == [[2], [1], [2]]
    with pytest.raises(embedps.NotFound, match="no table 'c'"):
        client.restore("saved", tables=["a", "c"])
    with pytest.raises(embedps.NotFound, match="no table 'd'"):
        client.checkpoint("other", tables=["d"])
    assert list(map(sums, tables)) == [[2], [1], [2]]

    client.drop_table("a")
    client.restore("saved")
    assert list(map(sums, client.tables())) == [[1], [1], [2]]
    with pytest.raises(embedps.NotFound):
        sums(tables[0])


def test_checkpoints_are_listed_overwritten_and_deleted_beside_the_users_files(servers, client):
    add(table := sums_table(client), 1)
    client.checkpoint("b", metadata={"step": 1})
    client.checkpoint("a époque")
    folder = servers.data_dir / "checkpoints/b"
    (folder / "dense.pt").write_text("mine")
    (folder.parent / ".notes").write_text("mine")
    add(table, 1)
    with pytest.raises(embedps.AlreadyExists, match="overwrite"):
        client.checkpoint("b")
    assert [(each.name, each.metadata) for each in client.checkpoints()] == [
        ("b", {"step": 1}),
        ("a époque", {}),
    ]

    client.checkpoint("b", metadata={"step": 2}, overwrite=True)
    add(table, 1)
    assert [each.name for each in client.checkpoints()] == ["a époque", "b"]
    assert (client.restore("b").metadata, sums(table)) == ({"step": 2}, [2])
    assert len(list(folder.glob("parts-*"))) == 1

    client.delete_checkpoint("b")
    assert [path.name for path in folder.iterdir()] == ["dense.pt"]
    for call in (client.restore, client.delete_checkpoint):
        with pytest.raises(embedps.NotFound, match="no checkpoint 'b'"):
            call("b")
    servers.restart_shard(0)
    assert sums(table) == [2]


def test_a_copied_folder_is_a_checkpoint_and_a_damaged_one_can_be_replaced(servers, client):
    add(table := sums_table(client), 1)
    client.checkpoint("saved")
    root = servers.data_dir / "checkpoints"
    shutil.copytree(root / "saved", root / "copy")
    flip_byte(root / "saved/embedps-manifest", 70)
    with pytest.raises(embedps.DataLoss, match="delete checkpoint 'saved'"):
        client.checkpoints()
    add(table, 1)
    client.checkpoint("saved", overwrite=True)
    client.restore("copy")
    assert ([each.name for each in client.checkpoints()], sums(table)) == (["copy", "saved"], [1])


def test_a_restore_fences_earlier_lookups_and_expires_cursors(client):
    add(table := sums_table(client), 1)
    client.checkpoint("saved")
    for _ in range(2):
        lookup, cursor = table.lookup(IDS), table.export().cursor
        client.restore("saved")
        result = add(table, 1, lookup)
        assert (result.applied, result.stale, sums(table)) == (0, len(IDS), [1])
        with pytest.raises(embedps.CursorExpired):
            table.export(since=cursor)
    cursor = table.export().cursor
    assert table.push_gradient(table.lookup([5]), np.ones((1, 16))).applied == 1
    assert table.export(since=cursor).ids.tolist() == [5]


def test_other_clients_handles_follow_a_restore_to_another_spec(servers, client):
    client.create_table("t", 3, 100).put([1, 2, 3, 4], 7)
    client.checkpoint("saved")
    client.drop_table("t")
    client.create_table("t", 5, index_num=10)
    with embedps.connect(servers.address) as first, embedps.connect(servers.address) as second:
        reader, exporter = first.table("t"), second.table("t")
        lookup = reader.lookup([1, 9])
        client.restore("saved")
        with pytest.raises(embedps.InvalidArgument, match="shape"):
            reader.push_gradient(lookup, np.ones((2, 5)))
        assert reader.get([1, 2, 3, 4]).tolist() == exporter.get_values().tolist() == [[7] * 3] * 4
        assert reader.spec == exporter.spec == client.table("t").spec
