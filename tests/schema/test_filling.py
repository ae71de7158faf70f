import numpy as np
import pytest

from embedps import InvalidArgument
from embedps.schema import (
    IdList,
    List,
    ListWithEvicted,
    Metadata,
    Scalar,
    Struct,
    from_blob_list,
    id_list,
    id_score_list,
)
from embedps.schema._check import check_record


def fill(dtype, data):
    return from_blob_list(Struct(("a:b", dtype)), [data]).a.b.get()


@pytest.mark.parametrize(
    ("dtype", "data", "expected"),
    [
        (np.int64, np.array([2**64 - 1], np.uint64), [-1]),
        (np.int64, [-2, 2**64 - 1], [-2, -1]),
        (np.int32, [2**31 - 1], [2**31 - 1]),
        (np.int32, 5, [5]),
        (np.int32, [], []),
        (np.float32, [0.1, np.inf], [np.float32(0.1), np.inf]),
        (np.float32, [1, 2**24], [1, 2**24]),
        (np.float32, [True], [1]),
        (bool, [0, 1], [False, True]),
        ((np.float32, 2), [], np.empty((0, 2))),
    ],
)
def test_data_is_converted_to_the_type(dtype, data, expected):
    expected = np.array(expected, Scalar(dtype).field_type().base)
    np.testing.assert_array_equal(fill(dtype, data), expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        (np.int64, [1.5]),
        (np.int64, ["1"]),
        (np.int64, [2**64]),
        (np.int32, [2**31]),
        (np.int32, [-1, 2**64 - 1]),
        (np.uint8, [-1]),
        (np.float32, [1e300]),
        (np.float32, [2**24 + 1]),
        (np.float32, ["1.5"]),
        (bool, [2]),
        (str, [1]),
        (str, ["a", None]),
        ((np.float32, 2), [[1, 2, 3]]),
        (np.int64, [[1], [2, 3]]),
    ],
)
def test_a_loss_is_refused_with_the_path(dtype, data):
    with pytest.raises(InvalidArgument, match=r"^a:b: "):
        fill(dtype, data)


def test_text_is_never_cut_short():
    assert fill("U1", ["long", "a\0"]).tolist() == ["long", "a\0"]


@pytest.mark.parametrize(
    ("dtype", "blob"),
    [(np.int64, np.arange(6)[::2]), (None, np.ones(2)), (str, np.array(["a"])), (("f8", 2), np.eye(2))],
)
def test_an_array_of_the_right_type_is_kept(dtype, blob):
    assert fill(dtype, blob) is blob


def test_set_changes_what_is_given_or_nothing():
    leaf = Scalar(np.int32, metadata=Metadata(9))
    leaf.set(blob=[[1, 300]])
    with pytest.raises(InvalidArgument, match="300"):
        leaf.set(np.int8)
    assert (leaf.field_type(), leaf.metadata) == (np.dtype((np.int32, (2,))), Metadata(9))
    leaf.set(np.int64)
    assert (leaf.get().dtype, leaf.get().tolist()) == (np.int64, [[1, 300]])


def test_the_number_of_blobs_must_match():
    with pytest.raises(InvalidArgument, match="expected 2 blobs"):
        from_blob_list(IdList, [[1]])


def test_consistent_records_pass():
    record = Struct(
        ("nested", List(id_score_list([1, 2, 3], [1, 1, 1], [2, 0, 1]), [0, 3])),
        ("empty", id_list([], [])),
        ("seen", ListWithEvicted(Scalar(np.int64, [1]), [1], [7, 8, 9])),
    )
    assert check_record(record) is None


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (IdList, "lengths: .*no blob"),
        (List(np.int64, [0]), "values: .*no blob"),
        (ListWithEvicted(Scalar(np.int64, [1]), [1]), "_evicted_values: .*no blob"),
        (id_list([1, 2], [3]), "values: expected 3 items, the sum of f:lengths, got 2"),
        (id_list([1, 2], [3, -1]), "lengths: .*negative"),
        (id_list([1, 2], [[1, 1]]), "lengths: .*one dimension"),
        (id_list(np.array(1), [1]), r"values: .*shape \(\)"),
        (id_list([], [2**31 - 1, 2**31 - 1, 2]), f"values: expected {2**32}"),
        (List(Scalar(np.int64, []), Scalar(np.int64, [2**62] * 4)), "lengths: .*int32"),
        (List(Scalar(np.int64, [1]), Scalar(None, [1.0])), "lengths: .*integers"),
        (id_score_list([1, 2], [0.5], [2]), "values:values: expected 2"),
        (List(id_list([1], [1]), [2]), "values:lengths: expected 2"),
        (List(id_list([1], [1, 1]), [2]), "values:values: expected 2"),
    ],
)
def test_inconsistent_records_are_refused_with_the_path(record, message):
    with pytest.raises(InvalidArgument, match=f"^f:{message}"):
        check_record(Struct(("f", record)))
