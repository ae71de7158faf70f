import numpy as np
import pyarrow as pa
import pytest

from embedps import InvalidArgument
from embedps._core.ids import as_ids

MIN, MAX = -(2**63), 2**63 - 1


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0, -1, MIN, MAX], [0, -1, MIN, MAX]),
        ([2**64 - 1, 2**63], [-1, MIN]),
        ([[-2, 2**64 - 1], [MAX, 2**63 + 1]], [[-2, -1], [MAX, MIN + 1]]),
        ([np.uint64(2**63 + 1), np.int64(MAX)], [MIN + 1, MAX]),
        ([np.array([2**63 + 1], np.uint64), np.array([MAX])], [[MIN + 1], [MAX]]),
        ((1, 2), [1, 2]),
        (range(3), [0, 1, 2]),
        (7, 7),
        (2**64 - 1, -1),
        (np.int8(-3), -3),
        (np.array([2**64 - 1], ">u8"), [-1]),
        (np.array([2**32 - 1], np.uint32), [2**32 - 1]),
        (np.array([1, -2], ">i4"), [1, -2]),
        (np.array([5, 2**64 - 1], object), [5, -1]),
        (np.arange(6).reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
        (np.arange(6, dtype=np.uint64)[::-2], [5, 3, 1]),
        (np.frombuffer(b"\0" + (9).to_bytes(8, "little"), "<i8", offset=1), [9]),
        (pa.array([1, 2, 3])[1:], [2, 3]),
        ([], []),
        ([[], []], [[], []]),
        (np.empty((0, 3)), np.empty((0, 3))),
    ],
)
def test_ids_keep_their_shape_and_bits(given, expected):
    ids = as_ids(given)
    np.testing.assert_array_equal(ids, np.array(expected, np.int64), strict=True)
    assert ids.shape == np.shape(expected)
    assert ids.flags.c_contiguous
    assert ids.flags.aligned


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_arrays_are_not_copied(dtype):
    given = np.arange(4, dtype=dtype)
    assert np.shares_memory(as_ids(given), given)


def test_tensors():
    torch = pytest.importorskip("torch")
    assert as_ids(torch.arange(4, dtype=torch.int32).reshape(2, 2).T).tolist() == [[0, 2], [1, 3]]
    assert as_ids(list(torch.arange(3))).tolist() == [0, 1, 2]
    for refused in torch.ones(2, requires_grad=True), torch.ones(2), torch.arange(2, device="meta"):
        with pytest.raises(InvalidArgument, match=r"^ids: "):
            as_ids(refused)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ([1.0], "float64"),
        ([1, 2.5], "float64"),
        ([2**64 - 1, -1, 2.0], "float64"),
        (np.ones(2, np.float32), "float32"),
        ([True], "bool"),
        ([[5, True]], "bool"),
        (["1"], "hash_ids"),
        ([1, "1"], "hash_ids"),
        (np.array(["1"]), "hash_ids"),
        (b"12", "hash_ids"),
        ([[1, 2], [3]], "ragged"),
        ([1, None], "NoneType"),
        (None, "NoneType"),
        ({1, 2}, "set"),
        ([2**64], "64 bits"),
        ([MIN - 1], "64 bits"),
    ],
)
def test_what_is_no_id_is_refused_by_name(given, reason):
    with pytest.raises(InvalidArgument, match=f"^history:values: .*{reason}"):
        as_ids(given, "history:values")
