"""Inputs, prefetching, and saving."""

import copy
import io
import pickle
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import embedps
import embedps.torch as et
from embedps import Feature, optim, schema
from tests.support.torch_twins import (
    DIM,
    ROWS,
    assert_close,
    batch,
    loss_of,
    new_table,
    our_model,
    rows,
    start_weight,
)

pytestmark = pytest.mark.usefixtures("either_way")

WEIGHT = start_weight()


@pytest.fixture
def table(client):
    return new_table(client)


def jagged(values, lengths, weights=None, **more):
    """What the modules read of TorchRec's JaggedTensor; with `keys`, of its KeyedJaggedTensor."""
    fields = {"values": torch.tensor(values), "lengths": torch.tensor(lengths), "weights_or_none": weights}
    return SimpleNamespace(**{name: lambda value=value: value for name, value in (fields | more).items()})


def test_torch_is_imported_only_on_request_and_missed_clearly():
    program = (
        "import sys, embedps; assert 'torch' not in sys.modules\n"
        "sys.modules['torch'] = None; import embedps.torch"
    )

    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert result.stderr.endswith("embedps.torch needs PyTorch: pip install 'embedps[torch]'\n")


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3, 2)])
def test_an_embedding_takes_ids_of_any_shape(table, shape):
    module, ids = et.Embedding(table), torch.randint(ROWS, shape, dtype=torch.int32)

    out = module(ids)
    out.sum().backward()
    et.SparseOptimizer(module).step()

    assert torch.equal(out, WEIGHT[ids.long()])
    assert (rows(table) != WEIGHT).any(1).sum() == len(ids.unique())


def test_padding_is_a_literal_id_that_gets_no_row(table):
    ids = torch.tensor([[1, -1], [-1, -1]])

    assert torch.equal(et.Embedding(table, padding_idx=-1)(ids)[1], torch.zeros(2, DIM))
    assert torch.equal(et.EmbeddingBag(table, padding_idx=-1)(ids)[0], WEIGHT[1])
    assert len(table) == ROWS


def test_bags_may_be_empty_nested_or_records(table):
    bag, none = et.EmbeddingBag(table, "sum"), torch.empty(0, dtype=torch.int64)
    expected = torch.stack([WEIGHT[1] + WEIGHT[2], torch.zeros(DIM), WEIGHT[3]])
    nested = torch.nested.nested_tensor([torch.tensor([1, 2]), none, torch.tensor([3])], layout=torch.jagged)

    assert_close(bag(nested), expected)
    assert_close(bag(schema.id_list([1, 2, 3], [2, 0, 1])), expected)
    assert torch.equal(bag(none, torch.tensor([0, 0])), torch.zeros(2, DIM))
    assert bag(none, none).shape == (0, DIM)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "1-D input with offsets"),
        (([[1, 2]], [0]), "1-D input with offsets"),
        (([1, 2], [1]), "start at 0"),
        (([1, 2], [0, 2, 1]), "never fall"),
        (([1, 2], [0, 3]), "not pass the 2 ids"),
        (([1, 2], [0], [1.0]), "per_sample_weights"),
        (([1.0, 2.0], [0]), "expected integers"),
    ],
)
def test_bad_bags_are_refused(table, arguments, message):
    with pytest.raises(embedps.InvalidArgument, match=message):
        et.EmbeddingBag(table, "sum")(*map(torch.tensor, arguments))


def test_wrong_things_are_refused_by_constructors(table):
    for build, message in [
        (lambda: et.Embedding(100, 8), "expected a table"),
        (lambda: et.EmbeddingBag(table, "median"), "mode"),
        (lambda: et.EmbeddingCollection({"a": Feature(table)}), "client.features"),
        (lambda: et.SparseOptimizer(nn.Linear(1, 1)), "found none"),
        (lambda: et.SparseOptimizer(et.Embedding(table).parameters()), "got Parameter"),
    ]:
        with pytest.raises(embedps.InvalidArgument, match=message):
            build()


def test_a_collection_reads_every_form_of_batch_alike(client, table):
    module = et.EmbeddingCollection(client.features({"a": Feature(table, "sum"), "b": Feature(table, "sum")}))
    lists = {"a": schema.id_list([1, 2], [2, 0]), "b": schema.id_list([3, 4], [1, 1])}
    expected = {"a": torch.stack([WEIGHT[1] + WEIGHT[2], torch.zeros(DIM)]), "b": WEIGHT[3:5]}

    for given in (
        schema.Struct(*lists.items()),
        {"a": jagged([1, 2], [2, 0]), "b": np.array([[3], [4]])},
        jagged([3, 4, 9, 1, 2], [1, 1, 0, 1, 2, 0], keys=["b", "other", "a"]),
        jagged([3, 4, 9, 1, 2], [1, 1, 1, 2, 0], keys=["b", "other", "a"], stride_per_key=[2, 1, 2]),
    ):
        assert_close(module(given), expected)
    with pytest.raises(embedps.InvalidArgument, match="'b' is missing"):
        module(jagged([1], [1], keys=["a"]))


def test_the_weights_of_a_keyed_jagged_tensor_get_gradients(client, table):
    module = et.EmbeddingCollection(
        client.features({"a": Feature(table, "sum"), "b": Feature(table, "mean")})
    )
    weights = torch.tensor([2.0, 3.0, 4.0], requires_grad=True)

    out = module(jagged([1, 2, 3], [1, 2], weights, keys=["a", "b"]))
    (out["a"] + out["b"]).sum().backward()

    assert_close(out["b"][0], (3 * WEIGHT[2] + 4 * WEIGHT[3]) / 2)
    assert_close(weights.grad, WEIGHT[1:4].sum(1) / torch.tensor([1, 2, 2]))


def test_a_step_of_26_features_is_one_lookup_and_one_push_per_shard(client):
    tables = [client.create_table(f"t{i}", 2, 100) for i in range(3)]
    module = et.EmbeddingCollection(client.features({f"f{i}": Feature(tables[i % 3]) for i in range(26)}))
    sparse = et.SparseOptimizer(module)

    def calls():
        served = [shard.methods for shard in client.status().shards]
        return [Counter({name: each.calls for name, each in methods.items()}) for methods in served]

    before = calls()
    sum(module({f"f{i}": torch.arange(20) for i in range(26)}).values()).sum().backward()
    sparse.step()

    assert [now - then for now, then in zip(calls(), before, strict=True)] == [{"Lookup": 1, "Push": 1}] * 2


def test_a_prefetched_lookup_misses_later_steps_and_still_trains(client):
    table = client.create_table("unit", 1, 100, optimizer=optim.SGD(1), initializer="zeros")
    bag, ids = et.EmbeddingBag(table, "sum"), torch.tensor([[1]])
    sparse = et.SparseOptimizer(bag)
    ahead = bag.prefetch(ids)
    ids[0] = 2
    ahead._request._ahead[-1].result()
    bag(torch.tensor([[1]])).sum().backward()
    sparse.step()

    stale = bag(ahead)
    stale.sum().backward()
    sparse.step()

    assert stale.item() == 0
    assert table.get_keys().tolist() == [1]
    assert table[1].item() == -2


def test_a_prefetch_follows_the_mode_of_the_pass_that_uses_it(client, table):
    module = et.EmbeddingCollection(client.features({"a": Feature(table)}))
    with torch.no_grad():
        ahead = module.prefetch({"a": torch.tensor([1000])})

    assert module(ahead)["a"].abs().sum() > 0
    assert 1000 in table
    with pytest.raises(embedps.InvalidArgument, match="another module"):
        et.Embedding(table)(ahead)


def test_a_state_dict_names_its_tables_and_has_no_rows(client, table):
    model, file = our_model(table), io.BytesIO()
    sparse = et.SparseOptimizer(model)
    sparse.param_groups[0]["lr"] = 0.5
    loss_of(model, *batch(0)).backward()
    list(sparse.parameters())
    torch.save([model.state_dict(), sparse.state_dict()], file)
    file.seek(0)

    state, sparse_state = torch.load(file, weights_only=True)
    fresh = our_model(table)
    fresh.load_state_dict(state)
    fresh_sparse = et.SparseOptimizer(fresh)
    fresh_sparse.load_state_dict(sparse_state)

    assert sum(each.numel() for each in state.values() if each.is_floating_point()) < ROWS
    assert fresh_sparse.param_groups == [{"params": [], "table": "items", "lr": 0.5}]
    with pytest.raises(embedps.InvalidArgument, match=r"'other'.*'items'"):
        our_model(new_table(client, "other")).load_state_dict(state)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_of_a_model_and_its_optimizer_trains_the_same_table(table, duplicate):
    model = our_model(table)
    twin, sparse = duplicate((model, et.SparseOptimizer(model)))

    loss_of(twin, *batch(0)).backward()
    sparse.step()

    assert twin.bag.table == table
    assert not torch.equal(rows(table), WEIGHT)


def test_forked_data_loader_workers_feed_a_model(client, table):
    data = [batch(step) for step in range(6)]
    twin = new_table(client, "twin")
    loader = DataLoader(data, None, num_workers=2, multiprocessing_context="fork")

    for trained, epochs in ((table, [loader, loader]), (twin, [data, data])):
        model = our_model(trained)
        sparse = et.SparseOptimizer(model)
        for each in (each for epoch in epochs for each in epoch):
            loss_of(model, *each).backward()
            sparse.step()

    assert torch.equal(rows(table), rows(twin))


def test_a_weight_matrix_goes_in_and_comes_back(client):
    table = client.create_table("indexed", DIM, index_num=ROWS + 1)
    small = client.create_table("small", DIM, ROWS // 2)

    et.load_weight(table, nn.Parameter(WEIGHT.bfloat16()))

    assert torch.equal(et.read_weight(table), torch.cat([WEIGHT.bfloat16().float(), torch.zeros(1, DIM)]))
    assert len(table) == ROWS
    with pytest.raises(embedps.CapacityExceeded):
        et.load_weight(small, WEIGHT)
    with pytest.raises(embedps.InvalidArgument, match="rows of shape"):
        et.load_weight(table, WEIGHT.T)
    with pytest.raises(embedps.InvalidArgument, match="num_embeddings"):
        et.read_weight(small)
