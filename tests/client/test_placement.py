import numpy as np
import pytest

import embedps
from embedps import InvalidArgument, optim, schema, shard_index
from embedps._calls import routing
from embedps._core.placement import Placement
from tests.support.placement import mix64, owner, unmix64
from tests.support.servers import Servers


def test_shard_index_renumbers_its_own_ids_and_blanks_the_others():
    assert shard_index([[1], [6], [12], [19]], 20, 2, 0).tolist() == [[1], [6], [-1], [-1]]
    assert shard_index([[1], [6], [12], [19]], 20, 2, 1, ignore_value=99).tolist() == [[99], [99], [2], [9]]


@pytest.mark.parametrize("rounding", ["floor", "ceil"])
def test_every_id_has_one_owner_and_owners_number_theirs_from_zero(rounding):
    for index_num in range(1, 14):
        for shards in range(1, 7):
            size = index_num // shards if rounding == "floor" else -(-index_num // shards)
            ids = list(range(index_num))
            for shard in range(shards):
                own = ids[shard * size : None if shard == shards - 1 else (shard + 1) * size]
                expected = [own.index(id_) if id_ in own else -1 for id_ in ids]
                assert shard_index(ids, index_num, shards, shard, rounding=rounding).tolist() == expected


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint16, np.uint64])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_shard_index_keeps_shape_and_dtype(dtype, shape):
    result = shard_index(np.full(shape, 15, dtype), 20, 2, 1)
    assert (result.shape, result.dtype) == (shape, dtype)
    assert (result == 5).all()


def test_shard_index_is_exact_for_the_largest_ids():
    assert shard_index([2**63 - 2, 0], 2**63 - 1, 3, 2).tolist() == [2**63 - 2 - 2 * ((2**63 - 1) // 3), -1]


def test_shard_index_keeps_a_lists_lengths_and_scores():
    result = shard_index(schema.id_score_list([1, 12, 19], [0.5, 2, 3], [1, 0, 2]), 20, 2, 1)
    assert [blob.tolist() for blob in result.field_blobs()] == [[1, 0, 2], [-1, 2, 9], [0.5, 2, 3]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([20], 20, 2, 0), "from 0 to 19, got 20"),
        (([-1], 20, 2, 0), "got -1"),
        (([1.0], 20, 2, 0), "integers"),
        (([1], 0, 2, 0), "index_num"),
        (([1], 20, 0, 0), "nshards"),
        (([1], 20, 2, 2), "shard_id"),
        ((np.int8([1]), 20, 2, 0, 1000), "ignore_value"),
        (([1], 20, 2, 0, -1, "nearest"), "rounding"),
    ],
)
def test_shard_index_refuses(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        shard_index(*arguments)


@pytest.mark.parametrize("shards", [1, 2, 3, 7, 1000])
def test_other_ids_are_mixed_and_then_split_by_the_same_rule(shards):
    # The first output of SplitMix64 from seed 0.
    assert mix64(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF
    ids = np.array([*range(-1000, 1000), 2**63 - 1, -(2**63)])
    assert Placement.of(None, shards).owners(ids).tolist() == [owner(id_, shards) for id_ in ids]


@pytest.mark.parametrize(("index_num", "rows"), [(11, [5, 6]), (1, [0, 1])])
def test_a_table_with_index_num_has_room_for_every_id_where_shard_index_says(client, index_num, rows):
    table = client.create_table("t", 2, index_num=index_num)
    assert table.lookup(range(index_num)).evicted.size == 0
    assert [shard.rows for shard in table.stats().shards] == rows
    for outside in (-1, index_num):
        with pytest.raises(InvalidArgument, match=f"'t'.*from 0 to {index_num - 1}, got {outside}"):
            table.lookup([0, outside])


def test_a_huge_index_num_costs_nothing_until_rows_arrive(client):
    table = client.create_table("t", 64, index_num=2**63 - 1)
    table.lookup([0, 2**63 - 2])
    assert [shard.rows for shard in table.stats().shards] == [1, 1]
    assert table.stats().bytes < 10_000


def test_capacity_is_shared_out_to_within_one_row(client):
    table = client.create_table("t", 2, capacity=11)
    for start in range(0, 100, 5):
        table.lookup(range(start, start + 5))
    assert sorted(shard.rows for shard in table.stats().shards) == [5, 6]


def test_training_gives_the_same_bits_on_one_two_and_three_shards():
    def train(shards):
        random = np.random.default_rng(0)
        with Servers(shards) as servers, embedps.connect(servers.address) as client:
            table = client.create_table("t", 5, 10_000, optimizer=optim.Adam(0.1), initializer="normal")
            for pooling in [None, "mean", "max"] * 7:
                lookup = table.lookup(random.integers(-200, 200, (50, 4)), pooling=pooling)
                table.push_gradient(lookup, lookup.embeddings - 1)
            return table.get_data()

    one = train(1)
    for shards in (2, 3):
        np.testing.assert_equal(train(shards), one)


def test_ids_that_mix_to_the_same_low_bits_do_not_crowd_the_table_that_dedupes_them(monkeypatch):
    ids = np.array([unmix64(high * 85_000 << 32 | 12345) for high in range(50_000)])
    dedupe, longest_runs = routing._dedupe, []

    def measured(*arguments):
        seen = arguments[5]
        seen[:] = routing._UNUSED
        found = dedupe(*arguments)
        longest_runs.append(np.diff(np.flatnonzero(seen == routing._UNUSED)).max())
        return found

    monkeypatch.setattr(routing, "_dedupe", measured)
    with Servers(shards=2) as servers, embedps.connect(servers.address) as client:
        table = client.create_table("t", 1, 100_000)
        assert not table.contains(ids).any()
        # No search is longer than a run of used buckets. Without a seed they are all one run.
        assert longest_runs[0] < 200
        table.put(ids[::100], 1.0)
        rows = [shard.rows for shard in table.stats().shards]
        assert rows == np.bincount([owner(id_, 2) for id_ in ids[::100]]).tolist()
