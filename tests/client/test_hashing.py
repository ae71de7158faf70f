import numpy as np
import pyarrow as pa
import pytest
import xxhash

from embedps import InvalidArgument, hash_ids
from tests.support.placement import mix64

WORDS = ["", "a", "naïve", "映画", "x" * 300]


def by_definition(value, salt):
    key = xxhash.xxh3_64_intdigest(salt.encode())
    if isinstance(value, str):
        bits = xxhash.xxh3_64_intdigest(value.encode(), seed=key)
    else:
        bits = mix64(value ^ key)
    return bits - 2**64 if bits >= 2**63 else bits


def test_values_never_change():
    assert hash_ids(["", "naïve", 0, -1]).tolist() == [
        4696993233866070003,
        2535358431675718130,
        5019220388102165936,
        -3260694850341497057,
    ]
    assert hash_ids(["", "naïve", 0, -1], salt="user").tolist() == [
        8788928877496017171,
        -6518426468439378134,
        7785771868157877426,
        -4426945262217483060,
    ]


@pytest.mark.parametrize("salt", ["", "item"])
@pytest.mark.parametrize("values", [WORDS, [0, -1, 2**64 - 2, -(2**63)], [7, "7"], ["a\0", "a"]])
def test_follows_the_documented_definition(values, salt):
    assert hash_ids(values, salt).tolist() == [by_definition(value, salt) for value in values]


@pytest.mark.parametrize(
    "words",
    [
        np.array(WORDS),
        np.array(WORDS, object),
        *([np.array(WORDS, np.dtypes.StringDType())] if hasattr(np.dtypes, "StringDType") else []),
        np.array([word.encode() for word in WORDS]),
        [word.encode() for word in WORDS],
        pa.array(["skipped", *WORDS])[1:],
        pa.array(WORDS, pa.large_string()),
        pa.array(WORDS).dictionary_encode(),
        pa.chunked_array([WORDS[:2], WORDS[2:]]),
    ],
)
def test_the_container_does_not_matter(words):
    np.testing.assert_array_equal(hash_ids(words, "s"), hash_ids(WORDS, "s"), strict=True)


def test_the_integer_type_does_not_matter():
    for numbers in np.array([-1, 5], np.int8), np.array([2**64 - 1, 5], np.uint64), pa.array([-1, 5]):
        assert hash_ids(numbers).tolist() == hash_ids([-1, 5]).tolist()


@pytest.mark.parametrize("values", ["one", 1, [], [[]], [["a", "b"], ["c", "d"]], np.ones((2, 3, 1), int)])
def test_the_shape_is_kept(values):
    ids = hash_ids(values)
    assert (ids.shape, ids.dtype) == (np.shape(values), np.int64)


def test_salts_keep_features_apart_and_the_input_is_untouched():
    numbers = np.arange(50_000)
    both = np.concatenate([hash_ids(numbers, "user"), hash_ids(numbers, "item")])
    assert len(np.unique(both)) == 100_000
    np.testing.assert_array_equal(numbers, np.arange(50_000))


@pytest.mark.parametrize(
    "values", [[1.5], ["a", None], ["a", float("nan")], [True], [["a"], []], pa.array([1, None]), ["\ud800"]]
)
def test_anything_else_is_refused(values):
    with pytest.raises(InvalidArgument, match="hash_ids"):
        hash_ids(values)
