import copy
import pickle
import random

import numpy as np
import pytest

from embedps import InvalidArgument
from embedps.schema import (
    MAX_DEPTH,
    MAX_FIELDS,
    IdList,
    IdScoreList,
    List,
    ListWithEvicted,
    Map,
    Metadata,
    RawTuple,
    Scalar,
    Struct,
    Tuple,
    from_blob_list,
    from_column_list,
    id_list,
)


def leaves(*paths):
    return Struct(*((path, Scalar()) for path in paths))


def everything():
    return Struct(
        ("user", np.int64),
        ("dense", (np.float32, 3)),
        ("words", List(List(str))),
        ("context:scored", IdScoreList),
        ("context:seen", ListWithEvicted(np.int64)),
    )


def test_scalar_types():
    assert Scalar(np.int32).field_type() == np.int32
    assert Scalar(str).field_type() == np.dtype(str)
    for base in np.int32, str, None:
        shapes = [Scalar((base, shape)).field_type().shape for shape in (1, 5, (2, 3))]
        assert shapes == [(1,), (5,), (2, 3)]
    assert Scalar(None) == Scalar(np.void) != Scalar(np.float64)
    with pytest.raises(ValueError, match="negative"):
        Scalar((np.int32, -1))
    with pytest.raises(TypeError):
        Scalar((np.void, (2,)))


def test_struct_access():
    record = everything()
    assert list(record.fields) == ["user", "dense", "words", "context"]
    assert list(record) == [record[position] for position in range(len(record))]
    assert record.user is record["user"] is record[0] is record.get("user")
    assert record[-1] is record.context
    assert record["context:scored:values:keys"] is record.context.scored.keys
    assert record["context:scored:values:values"] is record.context.scored.values
    assert record["context:seen:_evicted_values"] is record.context.seen._evicted_values
    assert record["words:values"] is record.words.values is record.words.items is record.words.value
    assert record[1, "user"] == Struct(("dense", (np.float32, 3)), ("user", np.int64))
    assert record["context:seen", "user"].field_names()[0] == "context:seen:lengths"
    assert all(path in record for path in record.field_names())
    for path in "", "nope", "user:deeper", "context:", "words:nope":
        assert path not in record
        assert record.get(path, 5) == 5
        with pytest.raises(KeyError):
            record[path]
    assert not hasattr(record, "nope")
    assert not hasattr(record.words, "nope")
    with pytest.raises(TypeError):
        record.user = Scalar()


def test_equality_is_on_structure_and_types():
    assert Tuple(np.int32, str) == Struct(("field_0", Scalar(np.int32)), ("field_1", Scalar(str)))
    assert RawTuple(2) == leaves("field_0", "field_1")
    assert id_list([1], [1]) == IdList == List(np.int64)
    assert IdScoreList == List(Struct(("keys", np.int64), ("values", np.float32)))
    assert leaves("a", "b") != leaves("b", "a")
    assert leaves("a") != leaves("a") + Struct(("empty", Struct()))
    for other in List(np.int32), ListWithEvicted(np.int64), Struct(("lengths", "i4"), ("values", "i8")), 1:
        assert other != IdList


def test_paths_as_names_merge_in_order_of_arrival():
    record = Struct(("b:c:e", np.int8), ("a", np.int8), ("b", leaves("c:d", "f")))
    assert record.field_names() == ["b:c:e", "b:c:d", "b:f", "a"]
    for paths in ("a", "a:b"), ("a:b", "a"), ("a:b", "a:b:c"):
        with pytest.raises(TypeError, match=r"^a"):
            leaves(*paths)
    with pytest.raises(ValueError, match="repeated"):
        leaves("a", "a")
    with pytest.raises(ValueError, match="empty"):
        leaves("a::b")


def test_adding_and_subtracting():
    left = leaves("a", "b:c", "b:d")
    assert (left + leaves("e", "b:f")).field_names() == ["a", "b:c", "b:d", "b:f", "e"]
    assert left - leaves("b:c", "unknown") == leaves("a", "b:d")
    assert left - leaves("b:c", "b:d") == leaves("a")
    assert left == leaves("a", "b:c", "b:d")
    with pytest.raises(TypeError, match="b:c"):
        left + leaves("b:c")
    for bad in lambda: left + Scalar(), lambda: left - Scalar(), lambda: left - leaves("b"):
        with pytest.raises(TypeError):
            bad()


@pytest.mark.parametrize(
    ("base", "arguments"),
    [(Scalar, [str]), (Struct, [("a", str)]), (List, [str]), (ListWithEvicted, [str]), (Map, [str, str])],
)
def test_clones_keep_the_subclass(base, arguments):
    field = type("Subclass", (base,), {})(*arguments)
    assert type(field.clone()) is type(field)
    assert field.clone() == field


def test_metadata_and_empty_structs_survive():
    schema = Struct(("ids", List(Scalar(np.int32, metadata=Metadata(categorical_limit=6)))), ("no", Struct()))
    schema.ids.lengths.set_metadata(Metadata(categorical_limit=7))
    filled = from_blob_list(schema, [[2], [1, 5]])
    for record in schema.clone(), filled, pickle.loads(pickle.dumps(filled)), copy.deepcopy(filled):
        assert record == schema
        assert record.field_metadata() == [Metadata(7), Metadata(6)]
        assert len(record.no) == 0
    assert pickle.loads(pickle.dumps(filled)).ids.values.get().tolist() == [1, 5]
    assert (filled.has_blobs(), schema.has_blobs(), filled.clone_schema().has_blobs()) == (True, False, False)


def test_the_shared_types_cannot_be_changed():
    record = Struct(("a", IdList), ("b", IdList))
    record.a.values.set_value([1])
    assert not record.b.values.has_blobs()
    with pytest.raises(TypeError, match="clone"):
        IdList.values.set_metadata(Metadata(5))


def test_repr_shows_the_tree():
    record = Struct(("ids", id_list([4, 5], [2])), ("dense", (np.float32, 3)))
    assert repr(record).splitlines() == [
        "Struct(",
        "  ids=List(",
        "    lengths=Scalar(int32, shape=(1,)),",
        "    values=Scalar(int64, shape=(2,)),",
        "  ),",
        "  dense=Scalar(float32[3], unfilled),",
        ")",
    ]


def test_columns_rebuild_the_record_in_any_order():
    schema = everything()
    for field in schema, IdScoreList, Scalar(np.int8), Struct():
        assert from_column_list(field.field_names(), field.field_types()) == field
    columns = list(zip(schema.field_names(), schema.field_types(), strict=True))
    for seed in range(10):
        random.Random(seed).shuffle(columns)
        record = from_column_list(*zip(*columns, strict=True))
        assert all(record[path] == schema[path] for path in ("words", "context:scored", "context:seen"))
        assert isinstance(record.context.scored, Map)
    record = from_column_list(["a:values", "a:lengths"], col_blobs=[np.array([7, 8]), [2]])
    assert [blob.tolist() for blob in record.field_blobs()] == [[2], [7, 8]]
    for names in ["a", "a"], ["a", "a:b"], ["a:b", "a"]:
        with pytest.raises(InvalidArgument, match=r"^a"):
            from_column_list(names)


def test_limits():
    def nest(wrap, times):
        field = Scalar()
        for _ in range(times):
            field = wrap(field)
        return field

    assert len(nest(List, MAX_DEPTH).field_names()) == MAX_DEPTH + 1
    assert len(from_column_list([f"a:{n}" for n in range(MAX_FIELDS)]).a) == MAX_FIELDS
    for too_large in (
        lambda: nest(List, MAX_DEPTH + 1),
        lambda: nest(lambda field: Tuple(field, field), 30),
        lambda: RawTuple(10**12),
        lambda: leaves("a:" * 100_000 + "a"),
        lambda: from_column_list(["a:" * 100_000 + "a"]),
        lambda: from_column_list(["a"] * (MAX_FIELDS + 1)),
    ):
        with pytest.raises(InvalidArgument, match="a record may"):
            too_large()
