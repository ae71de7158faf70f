import copy
import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import embedding_bag

from embedps import InvalidArgument, optim, schema
from embedps._calls.blocks import RoutedFeature
from embedps.testing import gradcheck

POOLINGS = ["sum", "mean", "sqrtn", "max"]
_random = np.random.default_rng(0)
LENGTHS = np.array([0, 2, 0, 1, 0, 17, 5, 0])
IDS = _random.integers(0, 12, LENGTHS.sum())
SCORES = _random.normal(size=len(IDS)).astype(np.float32)
ROWS = _random.normal(size=(12, 11)).astype(np.float32)
GRADS = _random.normal(size=(len(LENGTHS), 11)).astype(np.float32)
INPUTS = {
    "plain": IDS.reshape(5, 5),
    "list": schema.id_list(IDS, LENGTHS),
    "scored": schema.id_score_list(IDS, SCORES, LENGTHS),
    "nested": schema.List(schema.id_list(IDS, LENGTHS), [3, 0, 5]),
    "nested and scored": schema.List(schema.id_score_list(IDS, SCORES, LENGTHS), [3, 0, 5]),
}


@pytest.fixture
def table(client):
    table = client.create_table("t", 11, 100, optimizer=optim.SGD(1.0))
    table.put(range(12), ROWS)
    return table


def torch_pool(rows, scores, pooling):
    ids, offsets = torch.tensor(IDS), torch.tensor(np.cumsum(LENGTHS) - LENGTHS)
    if scores is None and pooling != "sqrtn":
        return embedding_bag(ids, rows, offsets, mode=pooling)
    # torch has no sqrtn, and weighs only sums.
    if pooling == "max":
        return embedding_bag(torch.arange(len(ids)), rows[ids] * scores[:, None], offsets, mode="max")
    sums = embedding_bag(ids, rows, offsets, mode="sum", per_sample_weights=scores)
    return sums / torch.tensor(LENGTHS).clamp(min=1)[:, None] ** {"sum": 0, "mean": 1, "sqrtn": 0.5}[pooling]


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling_matches_embedding_bag_forward_and_backward(table, pooling):
    for kind in INPUTS.keys() - {"plain"}:
        rows = torch.tensor(ROWS, requires_grad=True)
        scores = torch.tensor(SCORES, requires_grad=True) if "scored" in kind else None
        expected = torch_pool(rows, scores, pooling)
        expected.backward(torch.tensor(GRADS))

        table.put(range(12), ROWS)
        lookup = table.lookup(INPUTS[kind], pooling=pooling)
        np.testing.assert_allclose(lookup.embeddings, expected.detach(), atol=1e-5)
        assert not lookup.embeddings[LENGTHS == 0].any()
        table.push_gradient(lookup, GRADS)
        np.testing.assert_allclose(ROWS - table.get_values(), rows.grad, atol=1e-5)
        if scores is not None:
            np.testing.assert_allclose(lookup.score_gradient(GRADS), scores.grad, atol=1e-5)


def test_an_array_pools_over_its_last_axis(table):
    ids = IDS[:24].reshape(2, 3, 4)
    np.testing.assert_allclose(table.lookup(ids, pooling="mean").embeddings, ROWS[ids].mean(2), atol=1e-6)
    assert np.array_equal(table.lookup(IDS, pooling="max").embeddings, ROWS[IDS].max(0))
    assert np.array_equal(table.lookup(ids[..., :0], pooling="max").embeddings, np.zeros((2, 3, 11)))


def test_without_pooling_a_list_gives_a_row_per_id_weighed_by_its_score(table):
    assert np.array_equal(table.get(INPUTS["nested"]), ROWS[IDS])
    assert np.array_equal(table.get(INPUTS["scored"]), ROWS[IDS] * SCORES[:, None])


def test_a_list_looked_up_piece_by_piece_equals_the_whole(client):
    whole = client.create_table("whole", 4, 100)
    piecewise, pieces = whole.clone("piecewise"), np.split(np.arange(len(IDS)), np.cumsum(LENGTHS)[:-1])
    for pooling in [*POOLINGS, None]:
        records = [schema.id_score_list(IDS[piece], SCORES[piece], [len(piece)]) for piece in pieces]
        joined = np.concatenate([piecewise.lookup(each, pooling=pooling).embeddings for each in records])
        assert np.array_equal(joined, whole.lookup(INPUTS["scored"], pooling=pooling).embeddings)


def test_the_record_of_a_list_has_the_evicted_ids(client):
    table = client.create_table("t", 3, 2, index_num=10, key_dtype="int32")
    table.lookup([1])
    record = table.lookup(schema.id_list([2, 2], [0, 2]), pooling="sum").record
    assert isinstance(record.ids, schema.ListWithEvicted)
    assert [blob.tolist() for blob in record.ids.field_blobs()] == [[0, 2], [2, 2], [1]]
    assert record.embeddings.field_type() == np.dtype((np.float32, (3,)))


def test_a_copy_of_a_scored_lookup_outlives_the_original(table):
    lookup = table.lookup(INPUTS["scored"], pooling="sum")
    expected, copies = (
        lookup.score_gradient(GRADS),
        [copy.deepcopy(lookup), pickle.loads(pickle.dumps(lookup))],
    )
    # As freeing them might.
    for block in lookup._fetched.rows._arrays:
        block[:] = np.nan
    for each in copies:
        assert np.array_equal(each.score_gradient(GRADS), expected)


def test_bad_lists_name_their_path_and_change_nothing(client):
    table = client.create_table("t", 2, 100)
    two = schema.Scalar(np.int64, [1, 2])
    limited = schema.List(schema.Scalar(np.int64, [1, 5], schema.Metadata(categorical_limit=5)), [2])
    for ids, pooling, message in [
        (schema.List(two, [1, 2]), "sum", "ids:lengths"),
        (schema.List(two, [3, -1]), None, "ids:lengths"),
        (schema.List(schema.List(two, [1]), [1]), "sum", "ids:values:lengths"),
        (schema.List(schema.Scalar(float, [1.0]), [1]), "sum", "ids:values: expected integers"),
        (schema.id_score_list([1], [np.nan], [1]), "sum", "ids:values:values: expected finite"),
        (schema.IdList, "sum", "ids:lengths"),
        (limited, None, "ids:values.*from 0 to 4, got 5"),
        (schema.Struct(("a", two)), None, "expected ids"),
        ([1], "avg", "pooling"),
        (1, "sum", "pooling"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            table.lookup(ids, pooling=pooling)
    assert len(table) == 0


def test_a_nan_for_an_empty_list_still_refuses_the_push(table):
    grads = np.where(LENGTHS[:, None] == 0, np.nan, GRADS)
    with pytest.raises(InvalidArgument, match="finite"):
        table.push_gradient(table.lookup(INPUTS["list"], pooling="sum"), grads)


@pytest.mark.parametrize("client", ["auto"], indirect=True)
@pytest.mark.parametrize("kind", INPUTS)
def test_gradcheck_passes_and_leaves_no_trace(client, table, kind):
    for pooling in [None, *POOLINGS]:
        gradcheck(table, INPUTS[kind], pooling=pooling)
    assert client.tables() == [table]
    assert np.array_equal(table.get_values(), ROWS)


@pytest.mark.parametrize("client", ["auto"], indirect=True)
def test_gradcheck_is_not_misled_by_large_or_tied_scores(table):
    gradcheck(table, schema.id_score_list([1, 2, 3], [1e5, 1e6, 0], [3]), pooling="sum")
    gradcheck(table, schema.id_score_list([1, 1, 2], [1, 1, 1], [3]), pooling="max")


@pytest.mark.parametrize("client", ["auto"], indirect=True)
@pytest.mark.parametrize(
    ("method", "distort", "what"),
    [
        ("backward", lambda gradients: 1.1 * gradients, "rows"),
        ("backward", lambda gradients: 0 * gradients, "rows"),
        ("backward", lambda gradients: np.roll(gradients, 1, axis=0), "rows"),
        ("score_backward", lambda gradients: -gradients, "scores"),
    ],
)
def test_gradcheck_fails_for_a_wrong_backward_pass(client, table, monkeypatch, method, distort, what):
    right = getattr(RoutedFeature, method)
    monkeypatch.setattr(
        RoutedFeature, method, lambda *arguments: right(*arguments[:-1], distort(arguments[-1]))
    )
    with pytest.raises(AssertionError, match=rf"{what}: finite differences give \S+, the backward pass \S+"):
        gradcheck(table, INPUTS["scored"], pooling="mean")
    assert client.tables() == [table]
