"""Every way in for numbers heeds the masks, encodings and type tags of other libraries' arrays."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import embedps
from embedps import InvalidArgument, Rows, hash_ids, schema
from embedps._core.ids import as_ids
from tests.support.servers import Servers


class Period(pa.ExtensionType):
    """Counts of days, as pandas keeps a Period."""

    def __init__(self):
        super().__init__(pa.int64(), "test.period")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


WITH_A_NULL = {
    "masked": np.ma.array([5, 0], mask=[False, True]),
    "list of masked": [np.ma.array(5), np.ma.array(0, mask=True)],
    "list with np.ma.masked": [5, np.ma.masked],
    "arrow": pa.array([5, None]),
    "chunked": pa.chunked_array([[5], [None]], pa.int64()),
    "null in a dictionary": pa.DictionaryArray.from_arrays([0, 1], [5, None]),
    "null run": pc.run_end_encode(pa.array([5, None])),
    "decimal": pa.array([5, None], getattr(pa, "decimal32", pa.decimal128)(9, 0)),
}
FIVE_AND_TWO = {
    "nothing masked": np.ma.array([5, 2], mask=[False, False]),
    "no mask": np.ma.array([5, 2]),
    "dictionary": pa.DictionaryArray.from_arrays([1, 0], [2, 5]),
    "runs": pc.run_end_encode(pa.array([5, 5, 2, 2]))[1:3],
    "decimal": pa.array([5, 2], pa.decimal128(38, 0)),
    "sliced past a null": pa.array([None, 5, 2])[1:],
}
NOT_PLAIN_NUMBERS = {
    "hundredths": pa.array([Decimal("0.05"), Decimal("0.02")]),
    "timestamps": pa.array([5, 2], pa.timestamp("ns")),
    "dates": pa.array([5, 2], pa.date32()),
    "durations": np.array([5, 2], "timedelta64[ns]"),
    "extension": pa.ExtensionArray.from_storage(Period(), pa.array([5, 2])),
}


@pytest.fixture(scope="module")
def table():
    with Servers() as servers, embedps.connect(servers.address) as client:
        yield client.create_table("t", 2, 100, initializer="zeros", optimizer=embedps.optim.SGD(1.0))


def put_row(table, row):
    table.put(1, row)
    return table.get(1)


def push_gradient(table, gradient):
    table.erase([1])
    table.push_gradient(table.lookup(1), gradient)
    return -table.get(1)


def look_up(table, ids):
    table.clear()
    table.lookup(ids)
    return table.get_keys()[::-1]


def unhashed(_, ids):
    return [hash_ids(range(10)).tolist().index(id_) for id_ in hash_ids(ids)]


# Each gives back the two numbers as it read them.
READERS = {
    "lookup": look_up,
    "put": put_row,
    "gradient": push_gradient,
    "hash_ids": unhashed,
    "list ids": lambda _, ids: schema.id_list(ids, [2]).values.get(),
    "lengths": lambda _, lengths: schema.id_list(range(7), lengths).lengths.get(),
    "scores": lambda _, scores: schema.id_score_list([1, 2], scores, [2]).values.get(),
    "Rows ids": lambda _, ids: Rows(ids, [1, 1]).ids,
    "Rows values": lambda _, values: Rows([1, 2], values).values,
    "Rows erased": lambda _, ids: Rows([], [], erased=ids).erased,
    "Rows.get": lambda _, ids: Rows(range(10), range(10)).get(ids),
}


@pytest.mark.parametrize("reader", READERS)
def test_nulls_and_other_meanings_are_refused_and_encodings_undone(table, reader):
    read = READERS[reader]
    for name, given in FIVE_AND_TWO.items():
        assert list(read(table, given)) == [5, 2], name
    for given in WITH_A_NULL.values():
        with pytest.raises(InvalidArgument, match="null"):
            read(table, given)
    for given in NOT_PLAIN_NUMBERS.values():
        with pytest.raises(InvalidArgument, match=r"expected|cannot tell"):
            read(table, given)


def test_a_masked_id_gets_no_row(table):
    table.clear()
    with pytest.raises(InvalidArgument, match="null"):
        table.lookup(WITH_A_NULL["masked"])
    assert len(table) == 0


@pytest.mark.parametrize(
    "rows",
    [
        [np.zeros(2), WITH_A_NULL["masked"]],
        [[[1.0, 2.0]], [WITH_A_NULL["masked"]]],
        [pa.array([1.0, 2.0]), pa.array([1.0, None])],
        pa.array([[1.0, 2.0], [1.0, None]], pa.list_(pa.float32(), 2)),
        pa.table({"a": [1.0, 2.0], "b": [1.0, None]}),
        np.ma.array([(1, 2), (3, 4)], mask=[(0, 0), (0, 1)], dtype="i4,i4"),
    ],
)
def test_a_null_deep_inside_is_refused(rows):
    for read in (lambda: Rows([1, 2], rows)), (lambda: schema.Scalar(None, rows)):
        with pytest.raises(InvalidArgument, match="null"):
            read()


@pytest.mark.parametrize("flags", [pa.array([True]), pa.array([1], pa.int8()).cast(pa.bool8())])
def test_a_column_of_booleans_does_not_pass_for_ids(flags):
    with pytest.raises(InvalidArgument, match="got bool"):
        as_ids(pa.table({"item": [5], "clicked": flags}))


def test_a_tensors_axes_are_put_in_order():
    """Arrow's specification: axis i of a tensor is axis permutation[i] of its storage."""
    stored = np.arange(72.0)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[2, 0, 1])
    tensors = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored, 24))[1:]
    logical = np.einsum("nabc->ncab", stored.reshape(3, 2, 3, 4))
    assert tensors.to_numpy_ndarray().shape == logical[1:].shape
    np.testing.assert_array_equal(Rows([1, 2], tensors).values, logical[1:])
    np.testing.assert_array_equal(schema.from_arrow(tensors).get(), logical[1:])


def test_from_arrow_reads_a_polars_categorical():
    def categorical(words, indices):
        return pa.DictionaryArray.from_arrays(
            pa.array(indices, pa.uint32()), pa.array(words, pa.string_view())
        )

    column = pa.chunked_array([categorical(["a", "b"], [1, 0]), categorical(["c"], [0])])
    lists = pa.LargeListArray.from_arrays([0, 2, 2, 3], categorical(["x", "y"], [1, 1, 0]))
    record = schema.from_arrow(pa.table({"genre": column, "tags": lists}))
    assert [blob.tolist() for blob in record.field_blobs()] == [list("bac"), [2, 0, 1], list("yyx")]
    assert hash_ids(column).tolist() == hash_ids(list("bac")).tolist()


def test_from_arrow_undoes_encodings_and_refuses_nulls_and_unknown_tags():
    for given in FIVE_AND_TWO.values():
        if not isinstance(given, np.ndarray):
            assert schema.from_arrow(given).get().tolist() == [5, 2]
    for name in "null in a dictionary", "null run", "decimal":
        with pytest.raises(InvalidArgument, match="item 1 is null"):
            schema.from_arrow(WITH_A_NULL[name])
    unregistered = pa.field("day", pa.int64(), metadata={"ARROW:extension:name": "test.period"})
    table = pa.table([[5]], schema=pa.schema([unregistered]))
    for data in (
        table,
        table.to_reader(),
        pa.array([[5]], pa.list_(unregistered)),
        NOT_PLAIN_NUMBERS["extension"],
    ):
        with pytest.raises(InvalidArgument, match=r"'test\.period'"):
            schema.from_arrow(data)
