"""Creating, altering and dropping tables, and a table as a map."""

import dataclasses

import numpy as np
import pytest

import embedps
from embedps import AlreadyExists, CapacityExceeded, InvalidArgument, NotFound, init, optim, schema
from tests.support.placement import ids_on


def test_the_same_spec_returns_the_table_and_another_names_the_difference(client):
    table = client.create_table("t", 4, 100, optimizer=optim.Adam(0.1), initializer="zeros")
    assert client.create_table("t", (4,), 100, optimizer=optim.Adam(0.1), initializer=init.Zeros()) == table
    with pytest.raises(AlreadyExists, match=r"'t'.*: dim is 4, not 8$"):
        client.create_table("t", 8, 100, optimizer=optim.Adam(0.1), initializer="zeros")
    assert client.tables() == [client.table("t")] == [table]
    assert (table.name, table.key_dtype, table.value_dtype) == ("t", np.int64, np.float32)
    assert (table.value_shape, table.default_value, table.requires_grad) == ((4,), init.Zeros(), True)
    assert table.schemas.lookup.request.ids == schema.IdList
    assert table.schemas["push:request:gradients"] == schema.Scalar((np.float32, (4,)))
    assert table.schemas.export.reply.field_names() == ["ids", "values", "erased"]


def test_impossible_specs_are_refused(client):
    for name, values in {
        "name": ["", "a/b", "..", "a\n", 7, "x" * 129],
        "dim": [0, -1, 2.0, (), (300, 300), None],
        "capacity": [None, 0, 1e3, 2**63],
        "optimizer": ["sgd", optim.SGD],
        "initializer": ["xavier", 0],
        "key_dtype": ["float32", np.uint8],
        "value_dtype": ["int8", np.float64],
        "admit_after": [0],
        "index_num": [0],
        "export_history": [-1],
        "trainable": ["no"],
    }.items():
        for value in values:
            with pytest.raises(InvalidArgument, match=name):
                client.create_table(**{"name": "t", "dim": 2, "capacity": 10, name: value})
    assert client.tables() == []


def test_the_seed_follows_the_name_unless_it_is_given(client):
    a, b = (client.create_table(name, 4, 10) for name in "ab")
    assert not np.array_equal(a[1], b[1])
    assert np.array_equal(client.create_table("c", 4, 10, seed=a.spec.seed)[1], a[1])
    assert a.spec.seed == 0xD24EC4F1A98C6E5B  # XXH64 of "a"


def test_a_table_is_a_map(client):
    table = client.create_table("t", 2, 100, initializer="ones")
    table[[3, 1, 3]] = [[0, 0], [1, 2], [3, 4]]
    table[-5] = [5, 6]
    assert table[[[1], [3]]].tolist() == [[[1, 2]], [[3, 4]]]
    assert table.get(9, insert=False).tolist() == [0, 0]
    assert table.contains([[1, 9], [1, -5]]).tolist() == [[True, False], [True, True]]
    assert (table[9].tolist(), 9 in table, len(table)) == ([1, 1], True, 4)
    del table[9]
    assert table.erase([1, 1, 2]) == 1
    assert (table.get_keys().tolist(), table.get_values().tolist()) == ([-5, 3], [[5, 6], [3, 4]])
    table.clear()
    assert [each.shape for each in table.get_data()] == [(0,), (0, 2)]


@pytest.mark.parametrize("number", [2, 2.0, np.float32(2), np.int64(2)])
def test_put_spreads_one_number_over_the_rows(client, number):
    table = client.create_table("t", 2, 100)
    table[[1, 2]] = number
    assert table.get_values().tolist() == [[2, 2], [2, 2]]


def test_a_bad_put_changes_nothing(client):
    table = client.create_table("t", 2, 100)
    for values in ([[1, 2]], [[1, 2], [3, np.nan]], [["a", "b"]] * 2, None):
        with pytest.raises(InvalidArgument, match="table 't': values"):
            table.put([1, 2], values)
    assert len(table) == 0


def test_put_refreshes_and_evicts_as_a_lookup_does(client):
    a, b, c = ids_on(0, 2, 3)
    table = client.create_table("t", 1, 4)
    table.put([a, b], 1)
    assert table.put([c, a], 2).tolist() == [b]


def test_rows_of_any_shape(client):
    table = client.create_table("t", (2, 3), 100, optimizer=optim.SGD(1.0))
    values = np.arange(12).reshape(2, 2, 3)
    table.put([1, 2], values)
    lookup = table.lookup([[1, 2]], pooling="sum")
    assert np.array_equal(lookup.embeddings, values.sum(axis=0, keepdims=True))
    assert lookup.gradient(np.ones((1, 2, 3))).values.shape == (2, 2, 3)
    table.push_gradient(lookup, np.ones((1, 2, 3)))
    assert np.array_equal(table.export().get([1, 2]), values - 1)


def test_int32_keys(client):
    table = client.create_table("t", 1, 100, key_dtype=np.int32)
    assert table.lookup([2**31 - 1, -(2**31)]).evicted.dtype == np.int32
    assert table.get_keys().dtype == table.get_data()[0].dtype == np.int32
    for call in (table.lookup, table.erase, lambda ids: table.put(ids, 0)):
        with pytest.raises(InvalidArgument, match=f"got {2**31}"):
            call([1, 2**31])
    assert table.get_keys().tolist() == [-(2**31), 2**31 - 1]


def test_shrinking_evicts_the_least_recent_and_growing_makes_room(client):
    ids = ids_on(0, 2, 20)
    table = client.create_table("t", 1, 10)
    rows = table.get(ids[:5])
    table.lookup(ids[:1])
    table.alter(capacity=4)
    assert table.get_keys().tolist() == [ids[0], ids[4]]
    assert np.array_equal(table.get_values(), rows[[0, 4]])
    table.alter(capacity=40)
    assert table.lookup(ids).evicted.size == 0
    assert (table.spec.capacity, table.stats().evictions) == (40, 3)


def test_optimizer_state_survives_only_within_its_kind(client):
    table = client.create_table("t", 1, 10, optimizer=optim.Adagrad(1.0), initializer="zeros")
    lookup = table.lookup([1])
    table.push_gradient(lookup, [[3]])
    table.alter(optimizer=optim.Adagrad(10.0))
    table.push_gradient(lookup, [[4]])
    assert table[1][0] == pytest.approx(-1 - 10 * 4 / 5)
    table.alter(optimizer=optim.RowwiseAdagrad(1.0))
    table.push_gradient(lookup, [[4]])
    assert table[1][0] == pytest.approx(-9 - 1)


def test_a_handle_follows_what_another_client_alters(client):
    mine = client.create_table("t", 1, 2, optimizer=optim.SGD(1.0), initializer="zeros", trainable=False)
    with embedps.connect(client.address) as other:
        theirs = other.table("t")
        theirs.alter(capacity=100)
        mine.put(range(20), 0)
        theirs.alter(trainable=True)
        assert mine.push_gradient(range(20), np.ones((20, 1))).applied == 20
        lookup = mine.lookup(range(20))
        theirs.alter(optimizer=optim.SGD(10.0))
        assert mine.push_gradient(lookup, np.ones((20, 1))).applied == 20
        theirs.alter(trainable=False)
        with pytest.raises(InvalidArgument, match="not trainable"):
            mine.push_gradient(lookup, np.ones((20, 1)))
        assert (mine.get_values() == -11).all()
        theirs.alter(capacity=4, trainable=True)
        before = mine.get_keys()
        with pytest.raises(CapacityExceeded):
            mine.lookup(ids_on(0, 2, 1) + ids_on(1, 2, 3))
        assert np.array_equal(mine.get_keys(), before)
        theirs.alter(admit_after=2)
        mine.lookup([1000])
        assert 1000 not in mine
        assert mine.spec == theirs.spec


def test_a_clone_has_the_rows_state_and_order_and_then_its_own_life(client):
    a, b, c = ids_on(0, 2, 3)
    source = client.create_table("source", 2, 4, optimizer=optim.Adam(0.1))
    source.push_gradient(source.lookup([b, a]), [[1, 2], [3, 4]])
    same, zeros = source.clone("same"), source.clone("zeros", "zeros")
    assert same.spec == dataclasses.replace(source.spec, name="same")
    for table in (source, same):
        table.push_gradient([a], [[-1, 1]])
        assert table.lookup([c]).evicted.tolist() == [b]
    np.testing.assert_equal(same.get_data(), source.get_data())
    same.clear()
    assert (len(source), len(zeros), zeros[a].tolist()) == (2, 0, [0, 0])
    with pytest.raises(AlreadyExists):
        source.clone("same")


def test_a_handle_on_a_dropped_table_never_reaches_its_namesake(client):
    old = client.create_table("t", 2, 100)
    lookup = old.lookup([1])
    client.drop_table("t")
    for call in (client.table, client.drop_table):
        with pytest.raises(NotFound, match="'t'"):
            call("t")
    new = client.create_table("t", 2, 100)
    for call in [
        lambda: old.lookup([1]),
        lambda: old.lookup([]),
        lambda: old.lookup(range(1000)),
        lambda: old.push_gradient(lookup, [[1, 1]]),
        lambda: old.put([1], 0),
        lambda: old.erase([1]),
        lambda: old.contains([1]),
        lambda: old.alter(capacity=5),
        lambda: old.clone("clone"),
        old.clear,
        old.export,
        old.stats,
    ]:
        with pytest.raises(NotFound, match="'t'"):
            call()
    with pytest.raises(InvalidArgument, match="an earlier table 't'"):
        new.push_gradient(lookup, [[1, 1]])
    assert (len(new), new == old) == (0, False)
