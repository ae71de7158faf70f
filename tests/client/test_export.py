import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from embedps import CapacityExceeded, CursorExpired, InvalidArgument, Rows, optim
from tests.support.placement import ids_on
from tests.support.servers import Servers


@pytest.fixture
def table(client):
    return client.create_table("t", 1, 100, optimizer=optim.SGD(1.0), initializer="ones")


def summary(rows):
    return dict(zip(rows.ids.tolist(), rows.values[:, 0].tolist(), strict=True)), rows.erased.tolist()


def test_a_delta_has_what_changed_and_what_is_gone(table):
    table.lookup([1, 2, 3, 4, 5])
    copy = table.export()
    assert (copy.full, summary(copy)) == (True, (dict.fromkeys([1, 2, 3, 4, 5], 1), []))
    table.push_gradient([1], [[-1]])
    table.erase([3, 4])
    table.lookup([2, 4, 6])
    table.put([5], 7)
    for _reader in range(2):
        delta = table.export(since=copy.cursor)
        assert (delta.full, summary(delta)) == (False, ({1: 2, 4: 1, 5: 7, 6: 1}, [3]))
    copy.apply(delta)
    np.testing.assert_equal(copy.get_data(), table.get_data())
    assert summary(table.export(since=delta.cursor)) == ({}, [])


def test_a_handle_can_keep_its_own_cursor(client, table):
    table.lookup([1])
    assert table.export(full=False).full
    table.lookup([2])
    table.get_data()
    client.table("t").export()
    assert summary(table.export(full=False)) == ({2: 1}, [])
    assert len(table.export(full=True)) == 2


def test_a_cursor_survives_alter_but_not_clear_or_too_many_erasures(client):
    table = client.create_table("t", 1, 100, export_history=3)
    ids = ids_on(0, 2, 10)
    table.lookup(ids)
    cursor = table.export().cursor
    table.alter(capacity=14)
    assert table.export(cursor).erased.tolist() == ids[:3]
    table.erase(ids[3])
    with pytest.raises(CursorExpired, match=r"'t'.*export_history"):
        table.export(cursor)
    cursor = table.export().cursor
    table.clear()
    with pytest.raises(CursorExpired, match="cleared"):
        list(table.export_chunks(cursor))


def test_only_this_tables_cursors_are_taken(client, table):
    cursor = table.export().cursor
    for wrong in ["", "junk", "é", 7, cursor.encode(), cursor[:-12], table.clone("other").export().cursor]:
        with pytest.raises(InvalidArgument, match="since"):
            table.export(wrong)
    client.drop_table("t")
    with pytest.raises(CursorExpired, match="earlier table"):
        client.create_table("t", 1, 100).export(cursor)


def test_chunks_are_bounded_with_erasures_first_and_the_cursor_last(client):
    table, ids = client.create_table("t", 64, 100_000), np.arange(60_000)
    (empty,) = table.export_chunks()
    assert (empty.values.shape, empty.full) == ((0, 64), True)
    rows = table.get(ids)
    table.erase(ids[:100])
    chunks = list(table.export_chunks(since=empty.cursor))
    assert max(chunk.values.nbytes for chunk in chunks) <= 4 << 20 < rows.nbytes / 3
    assert [chunk.cursor is None for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    assert sum(len(chunk.ids) for chunk in chunks) == len(ids) - 100
    assert sorted(np.concatenate([chunk.erased for chunk in chunks[:2]])) == list(range(100))
    for stream in (chunks, table.export_chunks()):
        copy = Rows([], [])
        for chunk in stream:
            copy.apply(chunk)
        assert np.array_equal(copy.get_values(), rows[100:])


def test_readers_that_stall_hold_nothing_up(table):
    table.lookup(range(10))
    stalled = [table.export_chunks() for _ in range(40)]
    firsts = [next(stream) for stream in stalled]
    assert table.lookup([10]).embeddings.all()
    assert len(firsts[0].ids) + sum(len(chunk.ids) for chunk in stalled[0]) == 10


def test_update_erases_and_puts_and_may_replace(table):
    table.put([1, 2, 3], 0)
    table.update(Rows([4, 2], [[4], [2]], erased=[1, 2, 9], full=False))
    assert summary(table.export()) == ({2: 2, 3: 0, 4: 4}, [])
    table.update(Rows([4, 5], [[8], [5]]), replace=True)
    assert summary(table.export()) == ({4: 8, 5: 5}, [])


def test_an_update_that_cannot_be_applied_changes_nothing(client):
    a, b, c, d = ids_on(1, 2, 4)
    table = client.create_table("t", 1, 4)
    table.put([a, b], 1)
    for rows, error in [
        (Rows([*ids_on(0, 2, 1), c, d], np.ones((3, 1)), erased=[a]), CapacityExceeded),
        (Rows([c], [[np.nan]], erased=[a]), InvalidArgument),
        (Rows([c], [[1, 1]], erased=[a]), InvalidArgument),
    ]:
        with pytest.raises(error):
            table.update(rows)
        assert table.get_keys().tolist() == [a, b]
    table.update(Rows([c, d], np.ones((2, 1))), replace=True)
    assert table.get_keys().tolist() == [c, d]


def test_an_update_beyond_the_memory_budget_is_refused_before_the_old_rows_go():
    with Servers(shards=2, memory_budget=32 << 20) as servers, embedps.connect(servers.address) as client:
        table = client.create_table("t", 64, 1_000_000)
        old, values = np.arange(-150_000, 0), np.ones((600_000, 64), np.float32)
        table.put(old, 1.0)
        with pytest.raises(CapacityExceeded, match=r"budget.*; nothing was changed$"):
            table.update(Rows(np.arange(600_000), values), replace=True)
        assert np.array_equal(table.get_keys(), old)
        # These fit only in the room that the old ones leave.
        table.update(Rows(np.arange(150_000), values[:150_000]), replace=True)
        assert np.array_equal(table.get_keys(), np.arange(150_000))


def test_update_names_the_rows_that_are_not_finite(client):
    table, values = client.create_table("t", (2, 2), 100), np.ones((40, 2, 2))
    values[3, 1, 0] = np.inf
    with pytest.raises(InvalidArgument, match="row of id 103; nothing was changed"):
        table.update(Rows(np.arange(100, 140), values))
    values[20:] = np.nan
    with pytest.raises(InvalidArgument, match=r"ids 103, 120, 121, .* 138 and 1 more;"):
        table.update(Rows(np.arange(100, 140), values))
    assert len(table) == 0


def change_at_random(table, random):
    """Every value of a row stays equal, so a torn row would show."""
    ids, kind = random.integers(0, 400, 15), random.random()
    if kind < 0.6:
        table.push_gradient(table.lookup(ids), np.ones((15, 4)))
    elif kind < 0.8:
        table.put(ids, random.random())
    else:
        table.erase(ids)


@pytest.mark.parametrize("concurrent", [False, True], ids=["between pages", "from another thread"])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_full_export_and_its_deltas_reproduce_a_table_in_training(monkeypatch, shards, concurrent):
    # Pages of a few rows, so that much happens during each export.
    monkeypatch.setattr("embedps_server.store.export.export_page_bytes", lambda shards: 512 // shards)
    random, done = np.random.default_rng(shards), threading.Event()
    with Servers(shards) as servers, embedps.connect(servers.address) as client:
        source = client.create_table("source", 4, 90, initializer="ones", export_history=60_000)
        mirror, local = source.clone("mirror"), Rows([], [])

        def follow(between_pages):
            delta, listed = Rows([], [], full=False), []
            for chunk in source.export_chunks(local.cursor):
                assert (chunk.values == chunk.values[:, :1]).all()
                assert not (listed and len(chunk.erased))
                listed += chunk.ids.tolist()
                local.apply(chunk)
                delta.apply(chunk)
                between_pages()
            assert len(set(listed)) == len(listed)
            mirror.update(delta)

        def train():
            while not done.is_set():
                change_at_random(source, random)

        for _ in range(20):
            change_at_random(source, random)
        with ThreadPoolExecutor() as threads:
            training = threads.submit(train if concurrent else lambda: None)
            try:
                for _ in range(15):
                    follow(lambda: concurrent or change_at_random(source, random))
            finally:
                done.set()
            training.result()
        follow(lambda: None)
        assert source.stats().evictions > 0
        np.testing.assert_equal(local.get_data(), source.get_data())
        np.testing.assert_equal(mirror.get_data(), source.get_data())
