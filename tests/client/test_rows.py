import copy
import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from embedps import DataLoss, InvalidArgument, Rows, init
from embedps._export.parquet import write_export

GOLDEN = Path(__file__).parents[1] / "golden" / "export-v1.parquet"
MIN, MAX = -(2**63), 2**63 - 1


def delta(ids, value=0.0, **rest):
    return Rows(ids, np.full((len(ids), 2), value), full=False, **rest)


def attributes(rows):
    arrays = rows.ids.tolist(), rows.values.tolist(), rows.erased.tolist()
    return *arrays, rows.full, rows.cursor, rows.value_shape, rows.default_value


def test_reads_as_a_map_where_the_last_duplicate_wins():
    rows = Rows([MAX, 0, MIN, 0], [[1, 1], [2, 2], [3, 3], [4, 4]])
    assert rows.get([[0, 5], [MIN, MAX]]).tolist() == [[[4, 4], [0, 0]], [[3, 3], [1, 1]]]
    assert rows[0].tolist() == [4, 4]
    assert rows.get([]).shape == (0, 2)
    assert rows.contains([[0, 5]]).tolist() == [[True, False]]
    assert (len(rows), MIN in rows, 5 in rows) == (3, True, False)
    keys, values = rows.get_data()
    assert keys.tolist() == rows.get_keys().tolist() == [MIN, 0, MAX]
    assert values.tolist() == rows.get_values().tolist() == [[3, 3], [4, 4], [1, 1]]


@pytest.mark.parametrize(
    ("default", "value"),
    [("ones", 1), (-2, -2), (init.Constant(0.5), 0.5), (init.Ones(), 1), (init.Zeros(), 0)],
)
def test_absent_ids_read_as_the_default(default, value):
    assert Rows([1], [[7, 7]], default).get([2, 1]).tolist() == [[value, value], [7, 7]]
    assert Rows([], np.empty((0, 2)), default).get([2]).tolist() == [[value, value]]


def test_bad_arguments_are_refused():
    with pytest.raises(InvalidArgument, match="default"):
        Rows([1], [[1]], "uniform")
    with pytest.raises(InvalidArgument, match="a row for each"):
        Rows([1, 2], [[1]])
    rows = Rows([1], [[1, 2, 3]], cursor="a")
    with pytest.raises(InvalidArgument, match=r"shape \(3,\), got \(2,\)"):
        rows.apply(delta([2], erased=[1], cursor="b"))
    assert (rows.ids.tolist(), rows.cursor) == ([1], "a")


def test_the_given_arrays_are_neither_copied_nor_written():
    ids, values = np.array([2, 1]), np.ones((2, 2), np.float32)
    rows = Rows(ids, values)
    assert np.shares_memory(rows.ids, ids)
    assert np.shares_memory(rows.values, values)
    rows.get([1])[:] = 5
    rows.apply(delta([1], 9, erased=[2]))
    assert (ids.tolist(), values.tolist()) == ([2, 1], [[1, 1], [1, 1]])


def test_follows_deltas_as_a_dict_does_and_deltas_combine():
    rng = np.random.default_rng(0)
    model, rows, combined = {-1: [1, 1], 3: [1, 1]}, Rows([-1, 3], np.ones((2, 2))), delta([])
    for step in range(200):
        ids, erased = rng.integers(-40, 40, rng.integers(8)), rng.integers(-40, 40, rng.integers(5))
        change = Rows(ids, rng.integers(99, size=(len(ids), 2)), erased=erased, full=False, cursor=str(step))
        for id_ in erased.tolist():
            model.pop(id_, None)
        model.update(zip(ids.tolist(), change.values.tolist(), strict=True))
        rows.apply(change)
        combined.apply(change)
        assert dict(zip(rows.ids.tolist(), rows.values.tolist(), strict=True)) == model
        assert rows.get(range(-40, 40)).tolist() == [model.get(id_, [0, 0]) for id_ in range(-40, 40)]
    assert (rows.cursor, rows.full, len(rows.erased)) == ("199", True, 0)
    at_once = Rows([-1, 3], np.ones((2, 2)))
    at_once.apply(combined)
    assert attributes(at_once) == attributes(rows)


def test_a_full_export_replaces_everything_also_chunk_by_chunk():
    rows = Rows([1], [[1, 1]], cursor="old")
    rows.apply(Rows([2], [[2, 2]]))
    assert rows.cursor is None
    rows.apply(Rows([3], [[3, 3]], continues=True, cursor="new"))
    assert (rows.get_keys().tolist(), rows.cursor) == ([2, 3], "new")


def test_an_empty_map_learns_its_row_shape():
    rows = Rows([], [])
    rows.apply(delta([4], 2))
    rows.apply(Rows([], [], erased=[5], full=False))
    assert rows.get([4, 5]).tolist() == [[2, 2], [0, 0]]


def test_copies_are_independent():
    rows = Rows([], [], "ones")
    rows.apply(delta(range(100), 1, cursor="c"))
    follower = Rows([], [], "ones")
    follower.apply(rows)
    for twin in copy.copy(rows), pickle.loads(pickle.dumps(rows)), follower:
        assert attributes(twin) == attributes(rows)
        rows.apply(delta([0], 1))
        twin.apply(delta([0], 7))
        assert rows.get(0).tolist() == [1, 1]


def test_readers_see_whole_deltas_only():
    ids = np.arange(500)
    rows, done, mixed = Rows(ids, np.zeros((500, 2))), threading.Event(), []

    def read():
        while not done.is_set():
            mixed.append(len(np.unique(rows.get(ids))) > 1)

    reader = threading.Thread(target=read)
    reader.start()
    for step in range(1, 100):
        rows.apply(delta(np.append(ids, -step), step, erased=ids))
    done.set()
    reader.join()
    assert set(mixed) == {False}


@pytest.mark.parametrize(
    "rows",
    [
        Rows([MAX, MIN], np.arange(12).reshape(2, 2, 3), "ones", cursor="ü"),
        Rows([3, 1], [0.5, 1.5]),
        Rows([1, 2], np.arange(8, dtype=np.float32).reshape(2, 4)[:, ::2]),
        delta([], erased=[MIN, 4], cursor="c"),
    ],
)
def test_a_file_keeps_everything(rows, tmp_path):
    path = tmp_path / "a b#?%20.parquet"
    rows.save(path)
    assert attributes(Rows.load(path)) == attributes(rows)
    assert list(tmp_path.iterdir()) == [path]


def test_other_readers_see_just_the_rows_however_many_ids_are_erased(tmp_path):
    erased = np.arange(2_000_000)
    delta([-5], 1.5, erased=erased).save(tmp_path / "f")
    assert pq.read_table(tmp_path / "f").to_pylist() == [{"id": -5, "embedding": [1.5, 1.5]}]
    assert pq.read_metadata(tmp_path / "f").serialized_size < 2000
    assert_array_equal(Rows.load(tmp_path / "f").erased, erased)


def test_chunks_make_one_file(tmp_path):
    chunks = [delta([], erased=[8]), delta([1], 1, erased=[9]), delta([2], 2), delta([], cursor="end")]
    write_export(tmp_path / "f", iter(chunks))
    whole = Rows([1, 2], [[1, 1], [2, 2]], erased=[8, 9], full=False, cursor="end")
    assert attributes(Rows.load(tmp_path / "f")) == attributes(whole)


def test_a_failed_export_leaves_the_old_file(tmp_path):
    def chunks():
        yield delta([2])
        raise ConnectionError

    delta([1]).save(tmp_path / "f")
    with pytest.raises(ConnectionError):
        write_export(tmp_path / "f", chunks())
    assert [Rows.load(path).ids.tolist() for path in tmp_path.iterdir()] == [[1]]
    with pytest.raises(FileNotFoundError, match="absent/f"):
        delta([1]).save(tmp_path / "absent" / "f")


def test_opens_the_golden_file_of_version_1():
    values = np.arange(12).reshape(3, 2, 2) / 4
    expected = Rows([MAX, -1, MIN], values, 0.5, erased=[0, 42], full=False, cursor="golden")
    assert attributes(Rows.load(GOLDEN)) == attributes(expected)


def test_a_newer_version_is_refused(tmp_path):
    table = pq.read_table(GOLDEN).replace_schema_metadata({"embedps": json.dumps({"version": 3})})
    pq.write_table(table, tmp_path / "f")
    with pytest.raises(InvalidArgument, match="version 3"):
        Rows.load(tmp_path / "f")


def test_damage_is_reported(tmp_path):
    good = GOLDEN.read_bytes()
    erased, row = (42).to_bytes(8, "little"), np.float32([2.5, 2.75]).tobytes()
    for damaged in good[:-9], good.replace(erased, bytes(8), 1), good.replace(row, bytes(8)), b"":
        (tmp_path / "broken").write_bytes(damaged)
        with pytest.raises(DataLoss, match="broken"):
            Rows.load(tmp_path / "broken")


def test_reads_other_programs_files_or_says_why_not(tmp_path):
    def load(**columns):
        pq.write_table(pa.table(columns), tmp_path / "f")
        return Rows.load(tmp_path / "f")

    rows = load(id=pa.array([2, 1], pa.int32()), embedding=[[1.0, 2.0], [3.0, 4.0]])
    assert attributes(rows) == attributes(Rows([2, 1], [[1, 2], [3, 4]]))
    for ids, embeddings, reason in [
        ([1, 2], [[1.0], [1.0, 2.0]], "row 1"),
        ([1, None], [[1.0], [1.0]], "nulls"),
        ([1.5], [[1.0]], "integers"),
        ([1], ["text"], "lists of floats"),
    ]:
        with pytest.raises(InvalidArgument, match=reason):
            load(id=ids, embedding=embeddings)
    with pytest.raises(InvalidArgument, match="'key'"):
        load(key=[1])
