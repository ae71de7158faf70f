import pickle

import numpy as np
import pytest

from embedps import Feature, InvalidArgument, NotFound, PushResult, hash_ids, optim, schema
from tests.support.placement import ids_on

HISTORY = schema.id_list([5, 6, 7], [2, 0, 1])
BATCH = {
    "user": np.array([1, 2, 1]),
    "history": HISTORY,
    "target": np.array([5, 8, 9]),
    "genre": [[1], [2], [3]],
}
GRADS = {"user": np.ones((3, 2, 2)), "history": np.full((3, 3), 4), "target": np.ones((3, 3))}


@pytest.fixture
def features(client):
    for name, dim in [("users", (2, 2)), ("items", 3), ("genres", 1)]:
        client.create_table(name, dim, 100, optimizer=optim.SGD(1.0), initializer="ones")
    return client.features(
        {
            "user": Feature("users"),
            "history": Feature("items", pooling="mean"),
            "target": Feature(client.table("items")),
            "genre": Feature("genres", stop_gradient=True),
        }
    )


def contents(table):
    ids, values = table.get_data()
    return {id_: row.flat[0] for id_, row in zip(ids.tolist(), values, strict=True)}


def struct(entries):
    def field(entry):
        array = np.array(entry)
        return schema.Scalar((array.dtype, array.shape[1:]), array)

    return schema.Struct(
        *[(name, each if each is HISTORY else field(each)) for name, each in entries.items()]
    )


def calls(client, method):
    shards = client.status().shards
    return np.array([shard.methods[method].calls if method in shard.methods else 0 for shard in shards])


PUSHES = {
    "at once": lambda features, lookup: features.push_gradient(lookup, GRADS),
    "async": lambda features, lookup: features.push_gradient_async(lookup, GRADS).result(),
    "sparse": lambda features, lookup: features.push_gradient(lookup.gradient(GRADS)),
    "a struct": lambda features, lookup: features.push_gradient(lookup, struct(GRADS)),
}


@pytest.mark.parametrize("push", PUSHES)
def test_tables_of_different_shapes_train_together(client, features, push):
    client.table("genres").put([2], 9)
    lookup = features.lookup_async(BATCH).result() if push == "async" else features.lookup(BATCH)
    assert lookup.embeddings["user"].shape == (3, 2, 2)
    assert lookup.embeddings["history"][:, 0].tolist() == [1, 0, 1]
    assert lookup.embeddings["genre"].tolist() == [[[0]], [[9]], [[0]]]
    assert lookup.evicted.keys() == {"users", "items", "genres"}
    assert PUSHES[push](features, lookup) == PushResult(7, 0)
    assert {name: contents(table) for name, table in features.tables.items()} == {
        "users": {1: -1, 2: 0},
        "items": {5: -2, 6: -1, 7: -3, 8: 0, 9: 0},
        "genres": {2: 9},
    }


def test_26_features_make_one_request_per_shard_and_equal_separate_calls(client):
    random = np.random.default_rng(0)
    tables = [client.create_table(f"t{i}", 1 + i % 5, 200, optimizer=optim.Adagrad(0.1)) for i in range(13)]
    features = client.features({f"f{i}": Feature(tables[i % 13]) for i in range(26)})
    twins = features.clone("twin").tables
    batch = {name: random.integers(0, 50, 40) for name in features.features}
    before = calls(client, "Lookup"), calls(client, "Push")
    lookup = features.lookup(batch)
    features.push_gradient(lookup, lookup.embeddings)
    assert (calls(client, "Lookup") - before[0]).tolist() == [1, 1]
    assert (calls(client, "Push") - before[1]).tolist() == [1, 1]
    for i, table in enumerate(tables):
        twin, names = twins[f"twin.t{i}"], (f"f{i}", f"f{i + 13}")
        alone = twin.lookup([batch[name] for name in names])
        assert np.array_equal(alone.embeddings, [lookup.embeddings[name] for name in names])
        twin.push_gradient(alone, alone.embeddings)
        np.testing.assert_equal(table.get_data(), twin.get_data())


def test_an_id_in_two_features_gets_one_update_with_the_sum(client):
    table = client.create_table("t", 1, 10, optimizer=optim.Adagrad(1.0), initializer="zeros")
    features = client.features({"one": Feature("t"), "many": Feature("t", pooling="sum")})
    lookup = features.lookup({"one": [5], "many": schema.id_list([5], [1])})
    assert features.push_gradient(lookup, {"one": [[1]], "many": [[2]]}) == PushResult(1, 0)
    table.push_gradient([5], [[4]])
    assert table.get(5)[0] == pytest.approx(-3 / 3 - 4 / 5)
    assert table.stats().misses == 1


def test_stop_gradient_neither_admits_nor_refreshes_nor_trains(client):
    a, b, c, d = ids_on(0, 2, 4)
    table = client.create_table("t", 1, 4, optimizer=optim.SGD(1.0, weight_decay=0.5), initializer="ones")
    table.lookup([a, b])
    features = client.features({"frozen": Feature("t", stop_gradient=True), "live": Feature("t")})
    lookup = features.lookup({"frozen": [a, b, c, d], "live": [b]})
    assert lookup.embeddings["frozen"][:, 0].tolist() == [1, 1, 0, 0]
    assert features.push_gradient(lookup, {"frozen": np.ones((4, 1)), "live": [[1]]}) == PushResult(1, 0)
    assert contents(table) == {a: 1, b: -0.5}
    assert features.lookup({"frozen": [b], "live": [c]}).evicted["t"].tolist() == [a]


def test_a_feature_with_no_gradient_leaves_its_rows_out(client, features):
    lookup = features.lookup(BATCH)
    assert features.push_gradient(lookup, GRADS | {"user": None, "history": None}) == PushResult(3, 0)
    assert features.push_gradient(lookup, dict.fromkeys(GRADS)) == PushResult(0, 0)
    assert contents(client.table("items")) == {5: 0, 6: 1, 7: 1, 8: 0, 9: 0}


def test_a_frozen_table_needs_no_gradient_and_rates_go_by_table(client, features):
    client.table("users").alter(trainable=False)
    lookup = features.lookup(BATCH)
    with pytest.raises(InvalidArgument, match=r"'users'.*not trainable"):
        features.push_gradient(lookup, GRADS)
    features.push_gradient(lookup, {"history": None, "target": GRADS["target"]}, lr={"items": 3})
    assert contents(client.table("items")) == {5: -2, 6: 1, 7: 1, 8: -2, 9: -2}
    assert len(client.table("users")) == 0


@pytest.mark.parametrize(("pooling", "value"), [("mean", -3), ("max", -2), ("sqrtn", -6 / np.sqrt(2))])
def test_padding_is_never_looked_up_and_does_not_count(client, pooling, value):
    table = client.create_table("t", 1, index_num=10, optimizer=optim.SGD(1.0))
    table.put([1, 2], [[-2], [-4]])
    features = client.features(
        {"bag": Feature("t", pooling, padding_id=-1), "each": Feature("t", padding_id=0)}
    )
    lookup = features.lookup({"bag": [[1, -1, 2], [-1, -1, -1]], "each": [0, 1]})
    assert lookup.embeddings["bag"][:, 0].tolist() == pytest.approx([value, 0])
    assert lookup.embeddings["each"][:, 0].tolist() == [0, -2]
    assert features.push_gradient(lookup, {"bag": [[0], [5]], "each": [[5], [1]]}) == PushResult(2, 0)
    assert contents(table) == {1: -3, 2: -4}
    nothing = features.lookup({"bag": [[-1]], "each": [0]})
    assert features.push_gradient(nothing, nothing.embeddings) == PushResult(0, 0)


def test_salts_keep_features_of_one_table_apart(client):
    table = client.create_table("t", 2, 100)
    features = client.features(
        {"a": Feature("t", salt="a", padding_id=0), "b": Feature("t", salt="b"), "c": Feature("t", salt="")}
    )
    lookup = features.lookup({"a": [7, 0], "b": [7], "c": schema.List(schema.Scalar(str, ["x"]), [1])})
    expected = np.concatenate([hash_ids([7], "a"), hash_ids([7], "b"), hash_ids(["x"])])
    assert table.get_keys().tolist() == sorted(set(expected.tolist()))
    assert np.array_equal([each[0] for each in lookup.embeddings.values()], table.get(expected))


@pytest.mark.parametrize("padding", [-1, ""])
def test_text_ids_may_be_padded(client, padding):
    table = client.create_table("t", 1, 100, initializer="ones")
    features = client.features({"tags": Feature(table, "sum", padding_id=padding, salt="tags")})

    lookup = features.lookup({"tags": [["a", "b"], ["a", padding], [padding, padding]]})

    assert (lookup.embeddings["tags"][:, 0].tolist(), len(table)) == ([2, 1, 0], 2)


def test_output_schema_tells_the_result_without_a_call(client, features):
    batch = struct(BATCH)
    before = calls(client, "Lookup")
    told = [features.output_schema(each) for each in (BATCH, batch, batch.clone_schema())]
    assert np.array_equal(calls(client, "Lookup"), before)
    embeddings = features.lookup(batch).embeddings
    assert (
        told
        == [schema.Struct(*[(name, (np.float32, each.shape[1:])) for name, each in embeddings.items()])] * 3
    )


def test_a_batch_may_be_a_nested_struct(client):
    table = client.create_table("t", 2, 100)
    lookup = client.features({"user:id": Feature("t")}).lookup(struct({"user:id": [4]}))
    assert np.array_equal(lookup.record.user.id.embeddings.get(), table.get([4]))


def test_clones_are_independent_and_features_pickle(features):
    lookup = features.lookup(BATCH)
    same, zeros = features.clone("same"), pickle.loads(pickle.dumps(features.clone("zeros", "zeros")))
    features.push_gradient(lookup, GRADS)
    assert sorted(same.tables) == ["same.genres", "same.items", "same.users"]
    assert (same.lookup(BATCH, train=False).embeddings["user"] == 1).all()
    assert not zeros.lookup(BATCH).embeddings["user"].any()
    with pytest.raises(InvalidArgument, match="not of these features"):
        same.push_gradient(lookup, GRADS)


def test_a_bad_batch_names_the_field_and_changes_nothing(features):
    for batch, message in [
        ({name: BATCH[name] for name in GRADS}, "'genre' is missing"),
        (BATCH | {"label": [1]}, "unknown feature 'label'"),
        (BATCH | {"target": [0.5]}, "target: expected integers"),
        (BATCH | {"history": schema.List(schema.Scalar(np.int64, [1]), [2])}, "history:lengths"),
        ([1, 2], "expected a dict or a Struct"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            features.lookup(batch)
    assert [len(table) for table in features.tables.values()] == [0, 0, 0]


def test_bad_gradients_name_the_field_and_change_nothing(features):
    lookup = features.lookup(BATCH)
    for grads, message in [
        ({"user": GRADS["user"]}, "'history' is missing"),
        (GRADS | {"label": [1]}, "unknown feature 'label'"),
        (GRADS | {"target": np.ones((3, 2))}, "grads:target: expected shape"),
        (GRADS | {"target": np.full((3, 3), np.nan)}, "grads:target: expected finite"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            features.push_gradient(lookup, grads)
    assert all((table.get_values() == 1).all() for table in features.tables.values())


def test_a_missing_table_is_named(client, features):
    with pytest.raises(NotFound, match="nowhere"):
        client.features({"a": Feature("nowhere")})
    client.drop_table("genres")
    with pytest.raises(NotFound, match="table 'genres' was dropped"):
        features.lookup(BATCH)
    assert len(client.table("users")) == 0
