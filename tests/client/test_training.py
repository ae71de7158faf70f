"""Lookups and pushes on one table."""

import numpy as np
import pytest
import torch

import embedps
from embedps import CapacityExceeded, InvalidArgument, PushResult, SparseGradient, optim, schema
from tests.support.placement import ids_on

A, B, C, D = ids_on(0, 2, 4)
X, Y, Z = ids_on(1, 2, 3)


@pytest.fixture
def table(client):
    """Rows are minus the sum of their gradients."""
    return client.create_table("t", 2, 1000, optimizer=optim.SGD(1.0), initializer="zeros")


@pytest.fixture
def tiny(client):
    """The same, with two rows on each shard."""
    return client.create_table("tiny", 2, 4, optimizer=optim.SGD(1.0), initializer="zeros")


def ones(count):
    return np.ones((count, 2), np.float32)


def with_evicted(ids, evicted):
    return schema.ListWithEvicted(schema.Scalar(np.int64, ids), [len(ids)], evicted)


def contents(table):
    ids, values = table.get_data()
    return dict(zip(ids.tolist(), values[:, 0].tolist(), strict=True))


def test_zero_minus_one_and_the_extremes_are_independent_rows(table):
    ids = [0, -1, -2, 2**63 - 1, -(2**63)]
    table.push_gradient(table.lookup(ids), -np.arange(5)[:, None] * ones(5))
    assert contents(table) == dict(zip(ids, range(5), strict=True))
    assert table.get(np.uint64([2**64 - 1, 2**63]))[:, 0].tolist() == [1, 4]


def test_ids_come_in_any_container(client):
    table = client.create_table("t", 3, 100)
    grid = np.arange(6).reshape(2, 3)
    rows = table.get(range(6)).reshape(2, 3, 3)
    strided = np.repeat(grid, 2, axis=1)[:, ::2]
    dtypes = [grid.astype(kind) for kind in (np.int8, np.uint32, np.uint64, ">i8")]
    tensors = [torch.tensor(grid), torch.tensor(grid.T.copy(), dtype=torch.int32).T]
    record = schema.Scalar((np.int64, 3), grid)
    for ids in [grid.tolist(), strided, np.asfortranarray(grid), *dtypes, *tensors, record]:
        lookup = table.lookup(ids)
        assert np.array_equal(lookup.embeddings, rows)
        assert np.array_equal(lookup.record.ids.get(), grid)
        assert np.array_equal(lookup.record.embeddings.get(), rows)
    one = table.lookup(4)
    assert np.array_equal(one.embeddings, rows[1, 1])
    assert one.record.ids.get() == 4
    assert table.push_gradient(one, [1, 1, 1]) == PushResult(1, 0)


def test_what_is_no_id_is_refused(table):
    for ids in ([1.0], torch.ones(2), ["a"], [True], None, [[1], [2, 3]], [2**64], slice(3)):
        with pytest.raises(InvalidArgument, match="table 't': ids"):
            table.lookup(ids)
    assert len(table) == 0


def test_repeated_ids_read_alike_and_the_result_is_the_callers(client):
    table = client.create_table("t", 4, 100)
    first = table.lookup([8, 9, 9]).embeddings
    kept = first.copy()
    table.lookup([1, 2, 3])
    assert np.array_equal(first, kept)
    assert np.array_equal(first[1], first[2])
    assert not np.array_equal(first[0], first[1])
    first[:] = 0
    assert np.array_equal(table.lookup([8, 9, 9]).embeddings, kept)


def test_a_lookup_remembers_its_ids_when_the_caller_reuses_the_array(table):
    ids = np.array([1, 2, 1])
    lookup = table.lookup(ids)
    ids[:] = 7
    table.push_gradient(lookup, ones(3))
    assert contents(table) == {1: -2, 2: -1}


@pytest.mark.parametrize("ids", [[], np.empty((0, 3), np.int64), np.empty((3, 0), np.int64)])
def test_no_ids_at_all(table, ids):
    lookup = table.lookup(ids)
    assert lookup.embeddings.shape == (*np.shape(ids), 2)
    for push in [(lookup, lookup.embeddings), (ids, []), (lookup.gradient(lookup.embeddings),)]:
        assert table.push_gradient(*push) == PushResult(0, 0)
    assert len(lookup.evicted) == len(table.put(ids, [])) == table.erase(ids) == len(table) == 0
    assert table.contains(ids).shape == np.shape(ids)


def test_gradients_of_one_id_are_summed_before_adagrad_sees_them(client):
    table = client.create_table("t", 1, 10, optimizer=optim.Adagrad(1.0), initializer="zeros")
    assert table.push_gradient(table.lookup([5, 5]), [[1], [2]]) == PushResult(1, 0)
    table.push_gradient([5], [[4]])
    assert table.get(5)[0] == pytest.approx(-3 / 3 - 4 / np.sqrt(9 + 16))


def test_a_rate_holds_for_one_push(table):
    for id_, lr in enumerate([0.1, 0, 0.01, None]):
        table.push_gradient(table.lookup([id_]), ones(1), lr=lr)
    assert contents(table) == {0: np.float32(-0.1), 1: 0, 2: np.float32(-0.01), 3: -1}


def test_a_call_evicts_the_least_recent_row_and_never_its_own(tiny):
    tiny.lookup([A, B, X, Y])
    assert tiny.lookup([C, A]).evicted.tolist() == [B]
    assert tiny.lookup([D, Z, D]).evicted.tolist() == [A, X]
    stats = tiny.stats()
    assert (stats.rows, stats.hits, stats.misses, stats.evictions) == (4, 1, 7, 3)
    assert [shard.evictions for shard in stats.shards] == [2, 1]


def test_evaluation_pushes_and_exports_leave_rows_and_order_alone(tiny):
    tiny.put([A, B], 1)
    assert not tiny.lookup(range(1000, 2000), train=False).embeddings.any()
    assert tiny.get([A], insert=False).all()
    assert tiny.push_gradient([A, C], ones(2)) == PushResult(1, 1)
    assert contents(tiny) == {A: 0, B: 1}
    assert tiny.stats().misses == 0
    assert tiny.lookup([C]).evicted.tolist() == [A]


def test_a_call_too_large_for_one_shard_changes_none(tiny):
    for call in (tiny.lookup, lambda ids: tiny.put(ids, 1)):
        with pytest.raises(CapacityExceeded, match=r"'tiny'.*needs 3 rows on shard 1, which holds 2"):
            call([A, X, Y, Z])
    assert len(tiny) == 0


def test_gradients_of_evicted_rows_do_not_reach_their_successors(tiny):
    lookup = tiny.lookup([A, B, X])
    tiny.lookup([C, D])
    assert tiny.push_gradient(lookup, ones(3)) == PushResult(applied=1, stale=2)
    assert contents(tiny) == {C: 0, D: 0, X: -1}
    assert tiny.stats().stale_gradients == 2


REBIRTHS = {
    "evicted and admitted": lambda table: [table.lookup(ids) for ids in ([B, C], [A])],
    "erased and admitted": lambda table: (table.erase([A]), table.lookup([A])),
    "cleared and admitted": lambda table: (table.clear(), table.lookup([A])),
    "put": lambda table: table.put([A], 0),
    "re-initialised": lambda table: table.lookup(with_evicted([B], [A])),
}


@pytest.mark.parametrize("rebirth", REBIRTHS)
def test_a_row_born_after_the_lookup_is_fenced_except_from_raw_ids(tiny, rebirth):
    tiny.put([A], 5)
    lookup = tiny.lookup([A])
    REBIRTHS[rebirth](tiny)
    assert tiny.push_gradient(lookup, ones(1)) == PushResult(0, 1)
    assert tiny.push_gradient([A], ones(1)) == PushResult(1, 0)
    assert contents(tiny)[A] == -1


def test_other_pushes_fence_nothing_and_a_lookup_may_be_pushed_twice(table):
    first, second = table.lookup([A, X]), table.lookup([A, X, B], train=False)
    table.lookup([B])
    assert [table.push_gradient(first, ones(2)).applied for _ in range(2)] == [2, 2]
    assert table.push_gradient(second, ones(3)) == PushResult(2, 1)
    assert contents(table) == {A: -3, X: -3, B: 0}


def test_evicted_values_in_the_input_reset_rows_only_in_training(table):
    table.put([1, 2, 3], 5)
    record = with_evicted([1, 2], [1, 3, 4])
    assert table.lookup(record, train=False).embeddings[:, 0].tolist() == [5, 5]
    assert table.lookup(record).embeddings[:, 0].tolist() == [0, 5]
    assert contents(table) == {1: 0, 2: 5, 3: 0}


def test_an_id_reads_as_zeros_until_enough_lookups_have_had_it(client):
    table = client.create_table("t", 2, 100, initializer="ones", admit_after=3)
    for _ in range(2):
        lookup = table.lookup([7, 7, 7])
        table.lookup([7], train=False)
        assert not lookup.embeddings.any()
        assert table.push_gradient(lookup, ones(3)) == PushResult(0, 1)
    assert table.get([7]).all()
    table.put([8], 2)
    assert contents(table) == {7: 1, 8: 2}


def test_a_bad_push_is_refused_before_any_shard_changes(client, table):
    lookup, foreign = table.lookup([A, X, X]), client.create_table("other", 2, 10).lookup([A, X, X])
    for push, message in [
        ((lookup, [[1, 1], [1, 1], [1, np.nan]]), "finite"),
        ((lookup, [[np.inf, 1], [1, 1], [1, 1]]), "finite"),
        ((lookup, [[1, 1], [3e38, 1], [3e38, 1]]), "finite"),
        (([A, X], [[1, 1], [1, 1e39]]), "finite"),
        ((SparseGradient([A, X], [[1, 1], [1, np.nan]]),), "finite"),
        ((lookup, ones(2)), r"expected shape \(3, 2\), got \(2, 2\)"),
        ((lookup, np.ones(6)), "expected shape"),
        ((lookup, ones(3).astype(complex)), "numbers"),
        ((lookup,), "None"),
        ((SparseGradient([A], [[1, 1, 1]]),), "shape"),
        ((foreign, ones(3)), "lookup of table 'other'"),
        ((foreign.gradient(ones(3)),), "lookup of table 'other'"),
    ]:
        with pytest.raises(InvalidArgument, match=f"table 't'.*{message}"):
            table.push_gradient(*push)
    for lr in (-1, np.nan, "1"):
        with pytest.raises(InvalidArgument, match="lr"):
            table.push_gradient(lookup, ones(3), lr=lr)
    assert contents(table) == {A: 0, X: 0}


def test_a_table_that_is_not_trainable_only_reads(client):
    table = client.create_table("t", 2, 10, trainable=False)
    table.put([1], 3)
    lookup = table.lookup([1, 2])
    assert lookup.embeddings[:, 0].tolist() == [3, 0]
    with pytest.raises(InvalidArgument, match="not trainable"):
        table.push_gradient(lookup, ones(2))
    assert contents(table) == {1: 3}


def test_four_accumulated_batches_make_one_adam_step(client):
    whole = client.create_table("whole", 2, 100, optimizer=optim.Adam(0.1))
    accumulated, random = whole.clone("accumulated"), np.random.default_rng(0)
    ids, grads = random.integers(0, 10, (4, 8)), random.normal(size=(4, 8, 2))
    before = whole.get(ids)
    total = sum(accumulated.lookup(ids[i]).gradient(grads[i]) for i in range(4)) / 4
    assert np.array_equal(accumulated.get(ids), before)
    assert accumulated.push_gradient(total) == whole.push_gradient(whole.lookup(ids), grads / 4)
    np.testing.assert_allclose(accumulated.get_values(), whole.get_values(), atol=1e-6)


def test_sparse_gradients_add_and_scale(table):
    first = table.lookup([1, 2, 1]).gradient(ones(3))
    second = SparseGradient([3, 2, 3], 10 * ones(3))
    total = np.float32(2) * first - second * 0.5 + first / 2
    assert dict(zip(total.ids.tolist(), total.values[:, 0].tolist(), strict=True)) == {1: 5, 2: -2.5, 3: -10}
    assert table.push_gradient(total) == PushResult(2, 1)
    assert contents(table) == {1: -5, 2: 2.5}
    with pytest.raises(InvalidArgument, match="different tables"):
        first + table.clone("other").lookup([1]).gradient(ones(1))


def test_each_part_of_a_sum_keeps_its_own_fence(table):
    early = table.lookup([A, B]).gradient(ones(2))
    table.put([A], 0)
    late = table.lookup([A, B]).gradient(10 * ones(2))
    assert table.push_gradient(early + late) == PushResult(applied=2, stale=1)
    assert contents(table) == {A: -10, B: -11}


def test_async_calls_let_the_caller_reuse_its_arrays(table):
    ids, grads, futures = np.empty(2, np.int64), ones(2), []
    for i in range(20):
        ids[:] = i, i + 100
        futures.append(table.lookup_async(ids))
    pushes = []
    for i, future in enumerate(futures):
        grads[:] = -i
        pushes.append(table.push_gradient_async(future.result(), grads))
    assert [push.result() for push in pushes] == [PushResult(2, 0)] * 20
    assert contents(table) == {i + offset: i for i in range(20) for offset in (0, 100)}
    with pytest.raises(CapacityExceeded):
        table.lookup_async(range(2000)).result()


@pytest.mark.parametrize("wire_dtype", ["bfloat16", "float16"])
def test_wire_dtype_rounds_as_torch_does_and_spares_put_and_export(client, wire_dtype):
    def rounded(values):
        return torch.tensor(values).to(getattr(torch, wire_dtype)).float().numpy()

    random, ids = np.random.default_rng(0), np.arange(500)
    values = (random.normal(size=(500, 8)) * 10.0 ** random.integers(-9, 4, (500, 8))).astype(np.float32)
    # Ties, for either type.
    values[0] = 1 + np.array([1, 3, 5, 7, 8, 24, 40, 56]) / 2**11
    with embedps.connect(client.address, wire_dtype=wire_dtype) as narrow:
        table = narrow.create_table("t", 8, 1000, optimizer=optim.SGD(1.0))
        table.put(ids, values)
        lookup = table.lookup(ids)
        assert lookup.embeddings.dtype == np.float32
        assert np.array_equal(lookup.embeddings, rounded(values))
        table.push_gradient(lookup, values)
        with pytest.raises(InvalidArgument, match=f"finite as {wire_dtype}"):
            table.push_gradient([0], np.full((1, 8), 3.4e38))
        assert np.array_equal(table.get_values(), values - rounded(values))


@pytest.mark.parametrize(("wire_dtype", "value"), [("float16", 70_000), ("bfloat16", -3.4e38)])
def test_a_row_that_the_wire_cannot_carry_is_named(client, wire_dtype, value):
    client.create_table("wide", 5, 100).put(range(10), 65_504)
    table = client.create_table("t", 2, 100)
    table.put(range(10), [[1, value if id_ == 7 else 2] for id_ in range(10)])
    why = f"table 't': the row of id 7 .* not finite as {wire_dtype}.*wire_dtype=\"float32\""
    with embedps.connect(client.address, wire_dtype=wire_dtype) as narrow:
        features = narrow.features({name: embedps.Feature(name) for name in ("wide", "t")})
        with pytest.raises(InvalidArgument, match=why):
            features.lookup({"wide": range(10), "t": range(10)}, train=False)
        with pytest.raises(embedps.Error, match=f"{why}.*applied their shares"):
            narrow.table("t").lookup(range(11))
        assert narrow.table("t").get([6, 8]).tolist() == [[1, 2]] * 2


def test_stats_count_the_updates_that_would_overflow(client):
    table = client.create_table("t", 1, index_num=4, optimizer=optim.SGD(1.0))
    table.put(range(4), [[3e38], [1], [3e38], [3e38]])
    table.push_gradient(range(4), np.full((4, 1), -2e38))
    stats = table.stats()
    assert (stats.overflows, [shard.overflows for shard in stats.shards]) == (3, [1, 2])
    assert client.status().shards[1].tables["t"].overflows == 2
    assert np.isfinite(table.get_values()).all()


def test_100_megabytes_in_one_call(client):
    ids = np.arange(25_000)
    table = client.create_table("t", 1024, 30_000, optimizer=optim.SGD(0.5))
    values = np.arange(25_000 * 1024, dtype=np.float32).reshape(-1, 1024)
    table.put(ids, values)
    lookup = table.lookup(ids)
    assert np.array_equal(lookup.embeddings, values)
    assert table.push_gradient(lookup, values) == PushResult(25_000, 0)
    assert np.array_equal(2 * table.get(ids[::97]), values[::97])


def test_a_call_over_a_gibibyte_is_refused_before_anything_is_sent(client):
    table = client.create_table("t", 65_536, 10_000)
    served = [shard.methods for shard in client.status().shards]
    many, endless = np.arange(5000), np.broadcast_to(0, 2**40)
    for call in [
        lambda: table.lookup(many),
        lambda: table.put(many, 0),
        lambda: table.push_gradient(many, np.broadcast_to(0.0, (5000, 65_536))),
        lambda: table.lookup(endless),
        lambda: table.lookup(range(2**40)),
        lambda: table.erase(endless),
        lambda: table.contains(endless),
        lambda: table.put(endless, 0),
    ]:
        with pytest.raises(InvalidArgument, match="over the limit"):
            call()
    assert [shard.methods for shard in client.status().shards] == served
