import numpy as np
import pyarrow as pa
import pytest

from embedps import InvalidArgument
from embedps.schema import (
    MAX_DEPTH,
    MAX_FIELDS,
    IdList,
    IdScoreList,
    List,
    ListWithEvicted,
    Scalar,
    Struct,
    from_arrow,
    id_list,
    to_arrow,
)

SCORES = pa.map_(pa.int64(), pa.float32())
TABLE = pa.table(
    {
        "user": [1, 2, 3, 4],
        "flag": [True, False, True, True],
        "name": ["a", "", "é", "d"],
        "raw": [b"\0", b"", b"c", b"d"],
        "when": pa.array([1, 2, 3, 4], pa.timestamp("ms")),
        "history": [[1, 2], [], [3], [4, 5]],
        "sessions": [[[1], []], [], [[2, 3]], [[4]]],
        "scored": pa.array([[(1, 0.5)], [], [(2, 1.0), (3, 2.0)], [(4, 0.0)]], SCORES),
        "dense": pa.array([[[n, 1]] * 3 for n in range(4)], pa.list_(pa.list_(pa.float32(), 2), 3)),
        "context": [{"hour": n, "tags": ["t"] * n, "nothing": {}} for n in range(4)],
    }
)


def columns(record):
    return [blob.tolist() for blob in record.field_blobs()]


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE[2:],
        TABLE[1:3],
        TABLE[:0],
        pa.concat_tables([TABLE[3:], TABLE[:2]]),
        TABLE.schema.empty_table(),
    ],
)
def test_round_trip(table):
    back = to_arrow(from_arrow(table))
    back.validate(full=True)
    assert back.schema == table.schema
    assert back.to_pylist() == table.to_pylist()


def test_types_and_shared_memory():
    record = from_arrow(TABLE.to_batches()[0])
    assert record["history", "scored", "dense", "name"] == Struct(
        ("history", IdList), ("scored", IdScoreList), ("dense", (np.float32, (3, 2))), ("name", str)
    )
    assert np.shares_memory(record.user.get(), TABLE["user"].chunk(0).to_numpy())
    assert from_arrow(TABLE.to_reader()) == record


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
def test_a_null_list_is_empty(kind):
    lists = pa.array([[9], [1, 2], None, [3]], kind(pa.int64()))[1:]
    assert from_arrow(lists) == IdList
    assert columns(from_arrow(lists)) == [[2, 0, 1], [1, 2, 3]]


def test_items_behind_a_null_are_left_out():
    mask = pa.array([True, False])
    assert columns(from_arrow(pa.ListArray.from_arrays([0, 2, 3], [1, 2, 3], mask=mask))) == [[0, 1], [3]]
    assert columns(from_arrow(pa.array([None, [(1, 2.0)]], SCORES))) == [[0, 1], [1], [2]]


def test_dictionaries_and_lists_without_an_item_type():
    assert columns(from_arrow(pa.array(["b", "a", "b"]).dictionary_encode())) == [["b", "a", "b"]]
    assert from_arrow(pa.array([[], None])) == IdList


@pytest.mark.parametrize(
    ("column", "path"),
    [
        ([1, None], "f"),
        ([[1], [None]], "f:values"),
        ([{"a": 1}, {"a": None}], "f:a"),
        ([{"a": [1]}, None], "f"),
        (pa.array([[(1, 1.0), (2, None)]], SCORES), "f:values:values"),
        (pa.array([[1], None], pa.list_(pa.int64(), 1)), "f"),
    ],
)
def test_other_nulls_are_refused_with_the_path(column, path):
    with pytest.raises(InvalidArgument, match=f"^{path}: item 1 is null"):
        from_arrow(pa.table({"f": column}))


def test_unsupported_and_oversized_input_is_refused():
    deep = pa.int64()
    for _ in range(MAX_DEPTH + 1):
        deep = pa.list_(deep)
    wide = pa.record_batch([pa.array([1])] * (MAX_FIELDS + 1), names=list(map(str, range(MAX_FIELDS + 1))))
    for data, reason in [
        (pa.array([], deep), "levels"),
        (wide, "fields"),
        (pa.array([1], pa.decimal128(5, 2)), "decimal"),
        ([1, 2], "Arrow table"),
    ]:
        with pytest.raises(InvalidArgument, match=reason):
            from_arrow(data)


def test_to_arrow_checks_the_record():
    assert to_arrow(ListWithEvicted(Scalar(np.int64, [1]), [0, 1], [5])).to_pylist() == [[], [1]]
    with pytest.raises(InvalidArgument, match=r"^b: expected 1 items"):
        to_arrow(Struct(("a", Scalar(np.int64, [1])), ("b", id_list([], [0, 0]))))
    with pytest.raises(InvalidArgument, match=r"^values: "):
        to_arrow(List(Scalar(np.int64, [1]), [2]))
