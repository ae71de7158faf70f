"""psctl table import, with files laid out as pandas, Polars and Spark write them."""

import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedps_server.readers.parquet_source import ParquetSource
from embedps_server.readers.sources import Choices

IDS = [-(2**63), -1, 0, 7, 2**63 - 1]
VALUES = np.arange(20.0).reshape(5, 4) / 3
ROWS = VALUES.tolist()
TITLES = list("abcde")


def with_index(columns, index):
    return pa.table(columns, metadata={"pandas": json.dumps({"index_columns": [index]})})


def with_last(row):
    return {"id": IDS, "embedding": [*ROWS[:-1], row]}


def spark_vectors(kinds):
    """Type 1 is dense. A sparse one, of type 0, lists some of its `size` numbers."""
    sizes = pa.array([None if kind else 100 for kind in kinds], pa.int32())
    indices = pa.array([None if kind else [3, 20, 50, 99] for kind in kinds], pa.list_(pa.int32()))
    return pa.StructArray.from_arrays([kinds, sizes, indices, ROWS], ["type", "size", "indices", "values"])


def tagged(column, tag):
    """With an extension type that this process does not know."""
    table = pa.table({"id": IDS, "embedding": ROWS})
    fields = [
        each.with_metadata({"ARROW:extension:name": tag} if each.name == column else {})
        for each in table.schema
    ]
    return table.cast(pa.schema(fields))


@pytest.fixture
def table(client):
    return client.create_table("t", 4, 100)


@pytest.fixture
def load(psctl, table, tmp_path, monkeypatch):
    # A fault in the last row then comes after whole batches of good ones.
    monkeypatch.setattr("embedps._core.parquet._MOST_BATCH_ROWS", 2)

    def load(columns, *options, into="t", expect=0):
        pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
        return psctl("table", "import", into, tmp_path / "rows.parquet", *options, expect=expect)

    return load


def assert_holds(table, ids=IDS):
    assert table.get_keys().tolist() == ids
    np.testing.assert_array_equal(table.get_values().reshape(5, 4), VALUES.astype(np.float32))


READABLE = {
    "pandas": {"title": TITLES, "movieId": IDS, "vector": ROWS, "tags": [[1]] * 5},
    "pandas, named index": with_index({"vector": ROWS, "item": IDS}, "item"),
    "pandas, ids in the index": with_index({"vector": ROWS, "__index_level_0__": IDS}, "__index_level_0__"),
    "pandas, filtered": with_index(
        {"item": IDS, "vector": ROWS, "__index_level_0__": [9, 3, 4, 1, 6]}, "__index_level_0__"
    ),
    "polars list": {
        "key": np.array(IDS).view(np.uint64),
        "emb": pa.array(ROWS, pa.large_list(pa.float64())),
    },
    "polars array": {"key": IDS, "emb": pa.array(ROWS, pa.list_(pa.float32(), 4))},
    "tensor": {"key": IDS, "emb": pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES)},
    "our names first": {"count": [1] * 5, "id": IDS, "momentum": ROWS[::-1], "embedding": ROWS},
    "spark vector": {"id": IDS, "vector": spark_vectors([1] * 5)},
    "decimal ids": {"item": pa.array(IDS, pa.decimal128(38, 0)), "vector": ROWS},
    "unsigned decimal ids": {"id": pa.array([id_ % 2**64 for id_ in IDS], pa.decimal128(20, 0)), "v": ROWS},
    "decimal rows": {"id": IDS, "v": [[Decimal(f"{number:.15f}") for number in row] for row in ROWS]},
    "ray tensor": tagged("embedding", "ray.data.arrow_tensor_v2"),
    "transposed tensor": {
        "id": IDS,
        "v": pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.float64(), [2, 2], permutation=[1, 0]),
            pa.array(VALUES[:, [0, 2, 1, 3]].tolist(), pa.list_(pa.float64(), 4)),
        ),
    },
}


@pytest.mark.parametrize("name", READABLE)
def test_every_form_gives_the_same_rows(load, table, name):
    load(READABLE[name])
    assert_holds(table)


def test_an_index_that_pandas_keeps_in_the_footer(load, table):
    index = {"kind": "range", "name": "item", "start": 10, "stop": 25, "step": 3}
    load(with_index({"vector": ROWS}, index))
    assert_holds(table, [10, 13, 16, 19, 22])
    table.clear()
    numbered = with_index({"vector": ROWS}, index | {"name": None, "start": 0, "stop": 5, "step": 1})
    assert "--id-column (pandas's index is __index_level_0__)" in load(numbered, expect=2).stderr
    load(numbered, "--id-column", "__index_level_0__")
    assert_holds(table, [0, 1, 2, 3, 4])


def test_nested_lists_must_have_the_tables_shape(load, client):
    nested = {"id": IDS, "embedding": VALUES.reshape(5, 2, 2).tolist()}
    square, _ = client.create_table("square", (2, 2), 100), client.create_table("narrow", 2, 100)
    assert "nested" in load(nested, into="narrow", expect=2).stderr
    load(nested, into="square")
    assert_holds(square)


def test_a_tensor_of_another_shape_is_not_folded_into_the_tables(load, client):
    client.create_table("tall", (4, 1), 100)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES.reshape(5, 2, 2))
    assert "expected lists of 4" in load({"id": IDS, "v": tensors}, into="tall", expect=2).stderr


def test_a_folder_as_spark_leaves_it(psctl, table, tmp_path):
    assert "no Parquet files" in psctl("table", "import", "t", tmp_path, expect=2).stderr
    whole = pa.table({"id": IDS, "features": pa.array(ROWS, pa.list_(pa.float32()))})
    for number, piece in enumerate([whole[:0], whole[:3], whole[3:]]):
        file = tmp_path / f"day={number // 2}" / f"part-0000{number}-c000.snappy.parquet"
        file.parent.mkdir(exist_ok=True)
        pq.write_table(piece, file, flavor="spark")
        file.with_name(f".{file.name}.crc").write_bytes(b"crc\0")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_temporary").mkdir()
    assert "still being written" in psctl("table", "import", "t", tmp_path, expect=2).stderr
    (tmp_path / "_temporary").rmdir()
    (tmp_path / "notes.txt").write_text("id,features")
    assert "notes.txt is not a Parquet" in psctl("table", "import", "t", tmp_path, expect=2).stderr
    assert len(table) == 0
    (tmp_path / "notes.txt").unlink()
    psctl("table", "import", "t", tmp_path)
    assert_holds(table)


@pytest.mark.parametrize(
    ("columns", "cause", "option", "choice"),
    [
        ({"user": [1] * 5, "item": IDS, "v": ROWS}, "'user', 'item' all hold", "--id-column", "item"),
        ({"sku": TITLES, "count": IDS, "v": ROWS}, "might be in 'sku'", "--id-column", "count"),
        ({"id": TITLES, "hashed": IDS, "v": ROWS}, "hash_ids", "--id-column", "hashed"),
        ({"id": IDS, "m": ROWS[::-1], "w": ROWS}, "'m', 'w' all hold", "--embedding-column", "w"),
    ],
)
def test_in_doubt_the_message_names_the_cause_and_the_option(load, table, columns, cause, option, choice):
    message = load(columns, expect=2).stderr
    assert cause in message
    assert option in message
    assert "has no column 'nope'" in load(columns, option, "nope", expect=2).stderr
    load(columns, option, choice)
    assert_holds(table)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (with_last(None), "row 4 (from 0): a null in column 'embedding'"),
        (with_last([1, None, 3, 4]), "row 4 (from 0): a null"),
        (with_last([1, 2, 3]), "row 4 (from 0): expected lists of 4 in 'embedding', as table 't' has, got 3"),
        (with_last([1, 2, 3, np.nan]), f"NaN or infinity in the row of id {IDS[-1]}; nothing was changed"),
        (with_last([1, 2, 3, -np.inf]), f"infinity in the row of id {IDS[-1]}"),
        (with_last([1, 2, 3, 1e39]), "got 1e+39"),
        ({"id": [1, 2], "embedding": [[1.0] * 3, [1.0] * 5]}, "row 0 (from 0)"),
        ({"id": [1, 2, 3, None, 5], "embedding": ROWS}, "row 3 (from 0): a null in column 'id'"),
        ({"item_id": [1.0, 2, 3, 4, None], "embedding": ROWS}, "stores integers as floats"),
        ({"id": IDS, "v": spark_vectors([1, 1, 1, 0, 1])}, "row 3 (from 0): a sparse vector"),
        ({"id": pa.array(range(5), pa.decimal128(9, 2)), "v": ROWS}, "got decimal128(9, 2)"),
        ({"id": pa.array([0, 1, 2, 3, 2**64], pa.decimal128(38, 0)), "v": ROWS}, "fit in 64 bits"),
        ({"id": pa.array(range(5), pa.timestamp("us")), "v": ROWS}, "got timestamp"),
        ({"id": pa.array(range(5), pa.duration("s")), "v": ROWS}, "got duration"),
        (tagged("id", "pandas.period"), "'pandas.period'"),
        (tagged("embedding", "acme.quantized"), "'acme.quantized'"),
        (
            {"id": IDS, "embedding": [ROWS[0], [np.nan] * 4, *ROWS[2:4], [np.inf] * 4]},
            f"rows of the ids {IDS[1]}, {IDS[4]};",
        ),
        ({"id": IDS, "embedding": list(map(str, ROWS))}, "expected lists of numbers"),
        ({"id": IDS, "0": VALUES[:, 0], "1": VALUES[:, 1]}, "none of 'id', '0', '1' holds lists"),
    ],
)
def test_one_fault_anywhere_refuses_all(load, table, columns, message):
    table.put([7, 8], 9.0)
    assert message in load(columns, "--replace", "--yes", expect=2).stderr
    assert table.get_values().tolist() == [[9] * 4] * 2


@pytest.mark.parametrize(("spec", "id_"), [({"index_num": 10}, 10), ({"key_dtype": "int32"}, 2**31)])
def test_ids_must_be_in_the_tables_range(load, client, spec, id_):
    ranged = client.create_table("ranged", 4, 100, **spec)
    assert f"got {id_}" in load({"id": [0, 1, 2, 3, id_], "v": ROWS}, into="ranged", expect=2).stderr
    assert len(ranged) == 0


def test_one_huge_row_group_is_never_in_memory_whole(table, tmp_path):
    count, file = 2_000_000, tmp_path / "rows.parquet"
    lists = pa.ListArray.from_arrays(np.arange(count + 1) * 4, np.random.default_rng(0).random(4 * count))
    pq.write_table(pa.table({"id": np.arange(count), "v": lists}), file, row_group_size=count)
    del lists
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() for _ in ParquetSource(file, Choices()).batches(table.spec)]
    assert max(held) - before < file.stat().st_size / 4
