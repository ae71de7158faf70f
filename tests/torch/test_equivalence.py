"""Our modules against torch's own, from equal weights."""

import pytest
import torch
from torch import nn

import embedps.torch as et
from embedps import Feature
from tests.support.torch_twins import (
    DIM,
    OPTIMIZERS,
    ROWS,
    assert_close,
    batch,
    loss_of,
    new_table,
    our_model,
    rows,
    start_weight,
    torch_model,
)

pytestmark = pytest.mark.usefixtures("either_way")

STEPS = 100


def train(loss_at, *optimizers):
    losses = []
    for step in range(STEPS):
        loss = loss_at(step)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def ragged(step):
    """Ids, offsets with the last one, and a target, for 8 bags of which some are empty."""
    random = torch.Generator().manual_seed(step)
    offsets = torch.randint(4, (9,), generator=random).cumsum(0)
    offsets -= offsets[0].item()
    ids = torch.randint(ROWS, (int(offsets[-1]),), generator=random)
    return ids, offsets, torch.randn(8, DIM, generator=random)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("mode", "options"),
    [("sum", {"padding_idx": 3}), ("mean", {"padding_idx": 0}), ("max", {"include_last_offset": True})],
)
def test_bags_train_as_torchs_do(client, optimizer, mode, options):
    table = new_table(client, optimizer=OPTIMIZERS[optimizer][0])
    ours = et.EmbeddingBag(table, mode, **options)
    theirs = nn.EmbeddingBag.from_pretrained(start_weight(), freeze=False, mode=mode, **options)

    def loss(module, step):
        ids, offsets, target = ragged(step)
        return (module(ids, offsets if module.include_last_offset else offsets[:-1]) - target).square().mean()

    got = train(lambda step: loss(ours, step), et.SparseOptimizer(ours))
    expected = train(lambda step: loss(theirs, step), OPTIMIZERS[optimizer][1](theirs.parameters()))

    assert_close(got, expected)
    assert_close(rows(table), theirs.weight.detach())
    assert (rows(table) - start_weight()).abs().max() > 0.01


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_per_sample_weights_and_their_gradients(client, optimizer):
    table = new_table(client, optimizer=OPTIMIZERS[optimizer][0])
    ours = et.EmbeddingBag(table, "sum", padding_idx=5)
    theirs = nn.EmbeddingBag.from_pretrained(start_weight(), freeze=False, mode="sum", padding_idx=5)
    our_weights, their_weights = (nn.Parameter(torch.linspace(-1, 1, ROWS)) for _ in range(2))

    def loss(module, weights, step):
        ids, offsets, target = ragged(step)
        square = batch(step, 8)[0]
        pooled = module(ids, offsets[:-1], weights[ids]) + module(square, per_sample_weights=weights[square])
        return (pooled - target).square().mean()

    got = train(
        lambda step: loss(ours, our_weights, step),
        et.SparseOptimizer(ours),
        torch.optim.SGD([our_weights], 0.1),
    )
    expected = train(
        lambda step: loss(theirs, their_weights, step),
        OPTIMIZERS[optimizer][1](theirs.parameters()),
        torch.optim.SGD([their_weights], 0.1),
    )

    assert_close(got, expected)
    assert_close(our_weights, their_weights)
    assert_close(rows(table), theirs.weight.detach())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_table_in_two_modules_gets_one_update(client, optimizer):
    table = new_table(client, optimizer=OPTIMIZERS[optimizer][0])
    ours, theirs = our_model(table), torch_model()
    make = OPTIMIZERS[optimizer][1]

    # The dense optimizer holds our anchors, and its zero_grad comes before the sparse step.
    got = train(lambda step: loss_of(ours, *batch(step)), make(ours.parameters()), et.SparseOptimizer(ours))
    expected = train(lambda step: loss_of(theirs, *batch(step)), make(theirs.parameters()))

    assert_close(got, expected)
    assert_close(rows(table), theirs.bag.weight.detach())


def test_an_embedding_with_padding_called_twice_in_one_pass(client):
    table = new_table(client)
    table[7] = 0
    ours, theirs = et.Embedding(table, padding_idx=7), nn.Embedding.from_pretrained(rows(table), False, 7)

    def loss(module, step):
        history, target, label = batch(step)
        return ((module(history) * module(target)[:, None]).sum((1, 2)) - label).square().mean()

    got = train(lambda step: loss(ours, step), et.SparseOptimizer(ours))
    expected = train(lambda step: loss(theirs, step), OPTIMIZERS["adagrad"][1](theirs.parameters()))

    assert_close(got, expected)
    assert_close(rows(table), theirs.weight.detach())


def test_a_collection_with_a_shared_table_and_a_frozen_feature(client):
    table = new_table(client)
    features = {
        "history": Feature(table, "mean"),
        "target": Feature(table),
        "context": Feature(table, stop_gradient=True),
    }
    ours, weight = et.EmbeddingCollection(client.features(features)), nn.Parameter(start_weight())

    def theirs(ids):
        history, target, context = (weight[ids[name]] for name in features)
        return {"history": history.mean(1), "target": target, "context": context.detach()}

    def loss(module, step):
        history, target, label = batch(step)
        out = module({"history": history, "target": target, "context": target.flip(0)})
        return (((out["history"] + out["context"]) * out["target"]).sum(1) - label).square().mean()

    got = train(lambda step: loss(ours, step), et.SparseOptimizer(ours))
    expected = train(lambda step: loss(theirs, step), OPTIMIZERS["adagrad"][1]([weight]))

    assert_close(got, expected)
    assert_close(rows(table), weight.detach())


def test_a_compiled_model_trains_as_torchs_does(client):
    table = new_table(client)
    ours, theirs = our_model(table), torch_model()
    compiled, make = torch.compile(ours, backend="aot_eager"), OPTIMIZERS["adagrad"][1]

    got = train(
        lambda step: loss_of(compiled, *batch(step)), make(ours.parameters()), et.SparseOptimizer(compiled)
    )
    expected = train(lambda step: loss_of(theirs, *batch(step)), make(theirs.parameters()))

    assert_close(got, expected)
    assert_close(rows(table), theirs.bag.weight.detach())
