"""`Rows` read as their table does, stay small, and find neighbours."""

import pickle
import tracemalloc

import numpy as np
import pyarrow.parquet as pq
import pytest

import embedps
from embedps import Feature, Rows, schema

DTYPES = ["float32", "float16", "int8"]
IDS = np.array([0, -1, 2**63 - 1, -(2**63), *range(5, 60)])


@pytest.fixture
def table(client):
    table = client.create_table("items", (2, 3), 1000, initializer="normal")
    table.lookup([*IDS, *embedps.hash_ids(IDS, "salt"), *embedps.hash_ids(["a", "b"], "salt")])
    return table


def lists():
    ids = schema.Scalar(np.int64, np.array([5, 999, 0, 5, -1, 6]))
    return schema.List(ids, np.array([3, 0, 2, 1], np.int32))


@pytest.mark.parametrize("pooling", [None, "sum", "mean", "sqrtn", "max"])
def test_a_lookup_is_the_tables_without_training(table, pooling):
    rows = table.export()
    for ids in (IDS[:12].reshape(2, 2, 3), [[5, 999], [998, 999]], [7, 8], np.empty((2, 0), int), lists()):
        ours, theirs = rows.lookup(ids, pooling), table.lookup(ids, pooling=pooling, train=False)
        np.testing.assert_array_equal(ours.embeddings, theirs.embeddings, strict=True)
        assert ours.record.field_names() == theirs.record.field_names()


@pytest.mark.parametrize("dtype", DTYPES)
def test_features_take_rows_in_place_of_a_table(client, table, dtype):
    def group(source):
        return {
            "padded": Feature(source, "mean", padding_id=0),
            "salted": Feature(source, salt="salt", padding_id=6),
            "words": Feature(source, "sum", salt="salt"),
        }

    batch = {"padded": lists(), "salted": [[5, 6], [999, -1]], "words": [["a", "b"], ["c", "a"]]}
    expected = client.features(group(table)).lookup(batch, train=False).embeddings
    rows = table.export(dtype=dtype)

    for features in (client.features(group(rows)), embedps.LocalFeatures(group(rows))):
        for name, found in features.lookup(batch).embeddings.items():
            np.testing.assert_allclose(found, expected[name], atol=0 if dtype == "float32" else 1e-3)
    with pytest.raises(embedps.InvalidArgument, match="all or for none"):
        client.features({"a": Feature(rows), "b": Feature(table)})


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize(("count", "k"), [(20_000, 7), (5, 9), (0, 3), (5, 0)])
def test_nearest_is_what_sorting_all_scores_gives(metric, count, k):
    random = np.random.default_rng(0)
    ids, values, queries = (
        3 * random.permutation(count),
        random.normal(size=(count, 8)),
        random.normal(size=(130, 8)),
    )
    rows = Rows([*ids, -5], [*values, 100 * queries[0]])
    rows.apply(Rows([], [], erased=[-5], full=False))

    found, scores = rows.nearest(queries, k, metric)

    if metric == "cosine":
        values, queries = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (values, queries))
    best = np.argsort(-(expected := queries @ values.T), axis=1)[:, :k]
    np.testing.assert_array_equal(found, ids[best])
    np.testing.assert_allclose(scores, np.take_along_axis(expected, best, 1), atol=1e-4)
    np.testing.assert_array_equal(rows.nearest(queries[3], k, metric)[0], found[3])


def test_nearest_never_holds_all_scores():
    rows, queries = Rows(np.arange(200_000), np.ones((200_000, 4), np.float32)), np.ones((500, 4))
    rows.nearest(queries[0], 1)
    tracemalloc.start()
    rows.nearest(queries, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 4 * len(queries) * len(rows)


@pytest.mark.parametrize(
    "arguments",
    [([1, 2, 3], 1), ([1, np.nan], 1), ([1, 2], -1), ([1, 2], 1.5), ([1, 2], 1, "l2"), (["a", "b"], 1)],
)
def test_nearest_refuses_what_it_cannot_score(arguments):
    with pytest.raises(embedps.InvalidArgument, match="nearest"):
        Rows([1], [[1, 2]]).nearest(*arguments)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_narrow_rows_are_rounded_once_however_they_travel(table, tmp_path, dtype):
    table.put([5, 6], [np.zeros((2, 3)), np.full((2, 3), -3.25)])
    exact, rows, chunked = table.export(), table.export(dtype=dtype), Rows([], [])
    for chunk in table.export_chunks(dtype=dtype):
        chunked.apply(chunk)
    rows.save(tmp_path / "rows")

    flat = exact.values.reshape(-1, 6)
    errors = np.abs(rows[exact.ids] - exact.values).reshape(-1, 6).max(1)
    assert (errors <= (np.ptp(flat, axis=1) / 509 if dtype == "int8" else np.abs(flat).max(1) / 2048)).all()
    for copy in (Rows.load(tmp_path / "rows"), pickle.loads(pickle.dumps(rows)), chunked):
        assert (copy.dtype, copy.cursor, copy.values.dtype) == (dtype, rows.cursor, np.float32)
        np.testing.assert_array_equal(copy[exact.ids], rows[exact.ids])

    table.push_gradient([7], np.ones((1, 2, 3)))
    rows.apply(table.export(rows.cursor))
    np.testing.assert_array_equal(rows.get_values(), table.export(dtype=dtype).get_values())


def test_an_int8_file_is_read_as_the_manual_says(table, tmp_path):
    (rows := table.export(dtype="int8")).save(tmp_path / "rows")
    for line in pq.read_table(tmp_path / "rows").to_pylist():
        values = np.frombuffer(line["codes"], np.uint8) * line["scale"] + line["offset"]
        np.testing.assert_allclose(values, rows[line["id"]].ravel(), atol=1e-7)


def test_a_row_that_a_narrow_dtype_cannot_hold_is_named(table):
    table.put(7, 70_000)
    with pytest.raises(embedps.InvalidArgument, match="id 7 is not finite as float16"):
        table.export(dtype="float16")
    with pytest.raises(embedps.InvalidArgument, match="dtype"):
        table.export(dtype="int4")


def test_int8_takes_under_three_tenths_of_float32_at_dim_64(client, tmp_path):
    table, count = client.create_table("wide", 64, 60_000), 50_000
    table.lookup(embedps.hash_ids(np.arange(count)))
    table.export(dtype="int8").save(tmp_path / "int8")
    Rows.load(tmp_path / "int8")

    for read in (lambda: table.export(dtype="int8"), lambda: Rows.load(tmp_path / "int8")):
        tracemalloc.start()
        rows = read()
        assert rows.values.shape == (count, 64)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert 64 < held / count - 8 <= 0.3 * 256
    assert (tmp_path / "int8").stat().st_size / count - 8 <= 0.3 * 256


def test_a_small_delta_copies_no_large_table():
    rows = Rows(np.arange(500_000), np.zeros((500_000, 8), np.float32))
    rows.apply(Rows([1], np.ones((1, 8)), full=False))
    tracemalloc.start()
    rows.apply(Rows([2, -2], np.ones((2, 8)), erased=[3], full=False))
    found = len(rows), rows[[1, 2, 3, 4, -2]][:, 0].tolist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found, peak < 100_000) == ((500_000, [1, 1, 0, 0, 1]), True)


class WithSums(Rows):
    """As it could be written for 0.1.0."""

    def __init__(self, ids, values, default="zeros", *, erased=None, full=True, cursor=None, continues=False):
        super().__init__(ids, values, default, erased=erased, full=full, cursor=cursor, continues=continues)
        self.sums = self.values.sum(1).tolist()


def test_a_subclass_is_built_from_its_rows(tmp_path):
    (rows := WithSums([1, 2], [[3, 4], [0, 1]])).save(tmp_path / "rows")
    assert WithSums.load(tmp_path / "rows").sums == pickle.loads(pickle.dumps(rows)).sums == [7, 1]
