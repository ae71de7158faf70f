"""What training loops do between a forward pass and a step."""

import copy
import os
import signal
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import embedps
import embedps.torch as et
from embedps import Feature, optim
from tests.support.allocations import bytes_kept_by
from tests.support.freezing import freeze
from tests.support.torch_twins import (
    DIM,
    OPTIMIZERS,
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


@pytest.fixture
def table(client):
    return new_table(client)


@pytest.fixture
def unit(client):
    """An embedding of zeros under SGD at rate 1, so that its rows show the gradients that were pushed."""
    return et.Embedding(client.create_table("unit", 1, 100, optimizer=optim.SGD(1), initializer="zeros"))


def pushed(module, *ids):
    return (-module.table.get(ids, insert=False)[:, 0]).tolist()


def backward(module, *ids):
    module(torch.tensor(ids)).sum().backward()


@pytest.mark.parametrize("pieces", [4, 40])
def test_micro_batches_then_one_adam_step_equal_one_large_batch(client, pieces):
    whole, pieced = (new_table(client, name, optim.Adam(0.1, eps=1e-3)) for name in ("whole", "pieced"))
    data = batch(0, 80)
    model = our_model(whole)
    loss_of(model, *data).backward()
    et.SparseOptimizer(model).step()

    model = our_model(pieced)
    sparse = et.SparseOptimizer(model)
    for piece in zip(*[each.chunk(pieces) for each in data], strict=True):
        (loss_of(model, *piece) / pieces).backward()
    assert torch.equal(rows(pieced), start_weight())
    sparse.step()

    assert_close(rows(pieced), rows(whole))
    assert not torch.equal(rows(whole), start_weight())


def test_each_micro_batch_keeps_its_own_fence(unit):
    for _ in range(20):
        backward(unit, 1, 2)
    unit.table[1] = 0
    for _ in range(20):
        backward(unit, 1, 2)

    et.SparseOptimizer(unit).step()

    assert pushed(unit, 1, 2) == [20, 40]


@pytest.mark.parametrize("admit_after", [1, 3])
def test_passes_that_each_admit_an_id_are_summed_and_keep_their_fences(client, admit_after):
    tables = [
        client.create_table(
            name, 1, 40, optimizer=optim.SGD(1), initializer="zeros", seed=0, admit_after=admit_after
        )
        for name in ("summed", "term by term")
    ]
    module, plain = et.Embedding(tables[0]), tables[1]
    sparse, random, gradients = et.SparseOptimizer(module), np.random.default_rng(0), []
    for _ in range(200):
        ids = np.concatenate([np.arange(6), random.integers(6, 100, 3)])
        backward(module, *ids)
        gradients.append(plain.lookup(ids).gradient(np.ones((len(ids), 1))))
        if random.random() < 0.05:
            overwritten = random.integers(1, 6, 1)
            for table in tables:
                table.put(overwritten, 0.0)
        assert len(sparse._gradients.entries()[0]) <= 16

    sparse.step()
    plain.push_gradient(sum(gradients))

    assert pushed(module, 0) == [200 - admit_after + 1]
    assert np.array_equal(tables[0].get_values(), plain.get_values())
    assert tables[0].stats().stale_gradients == plain.stats().stale_gradients > 0


def test_reading_the_groups_between_passes_does_not_keep_a_term_for_each(unit):
    sparse = et.SparseOptimizer(unit)
    for _ in range(100):
        backward(unit, 1, 2)
        assert sparse.param_groups[0]["lr"] == 1
    assert len(sparse._gradients.entries()[0]) <= 16

    sparse.step()

    assert pushed(unit, 1, 2) == [100, 100]


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_loss_scale_changes_nothing_and_an_overflow_is_skipped(table, unscale_first):
    ours, theirs = our_model(table), torch_model()
    sparse, plain = et.SparseOptimizer(ours), OPTIMIZERS["adagrad"][1]([theirs.bag.weight])
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(5):
        history, target, label = batch(step)
        if step == 2:
            label[0] = torch.inf
        else:
            loss_of(theirs, history, target, label).backward()
            plain.step()
            plain.zero_grad()
        scaler.scale(loss_of(ours, history, target, label)).backward()
        if unscale_first:
            scaler.unscale_(sparse)
        scaler.step(sparse)
        scaler.update()

        assert_close(rows(table), theirs.bag.weight.detach())
    assert scaler.get_scale() == 512


def test_an_infinity_without_a_scaler_is_refused_until_zero_grad(unit):
    sparse = et.SparseOptimizer(unit)
    (unit(torch.arange(8)) * torch.tensor([1.0] * 7 + [torch.inf])[:, None]).sum().backward()

    with pytest.raises(embedps.InvalidArgument, match=r"'unit'.*NaN or infinity"):
        sparse.step()
    sparse.zero_grad()
    backward(unit, 0)
    sparse.step()

    assert pushed(unit, *range(8)) == [1] + [0] * 7


def test_autocast_keeps_float32_rows_and_trains_as_torch_does(table):
    ours, theirs = our_model(table), torch_model()
    with torch.autocast("cpu", torch.bfloat16):
        assert ours.single(torch.tensor([1])).dtype == torch.float32
        losses = [loss_of(model, *batch(0)) for model in (ours, theirs)]
    sum(losses).backward()
    et.SparseOptimizer(ours).step()
    OPTIMIZERS["adagrad"][1]([theirs.bag.weight]).step()

    assert_close(rows(table), theirs.bag.weight.detach())


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: clip_grad_norm_(parameters, 0.05),
        lambda parameters: clip_grad_norm_(parameters, 0.01, torch.inf),
        lambda parameters: clip_grad_value_(parameters, 0.01),
    ],
)
def test_clipping_after_unscaling_equals_torchs(table, clip):
    ours, theirs = our_model(table), torch_model()
    sparse, plain = et.SparseOptimizer(ours), OPTIMIZERS["adagrad"][1]([theirs.bag.weight])
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(5):
        scaler.scale(loss_of(ours, *batch(step))).backward()
        scaler.unscale_(sparse)
        for parameter in ours.parameters():
            parameter.grad /= 64
        got = clip([*ours.parameters(), *sparse.parameters()])
        scaler.step(sparse)
        scaler.update()
        loss_of(theirs, *batch(step)).backward()
        expected = clip(theirs.parameters())
        plain.step()
        ours.zero_grad()
        theirs.zero_grad()

        assert_close(got, expected)
    assert_close(rows(table), theirs.bag.weight.detach())


def test_a_change_to_a_leaf_outlasts_more_backward_passes(unit):
    sparse = et.SparseOptimizer(unit)
    backward(unit, 1, 1, 1, 1)
    clip_grad_value_(sparse.parameters(), 0.5)
    for _ in range(20):
        backward(unit, 1)
    sparse.step()
    backward(unit, 2)
    next(sparse.parameters()).grad = None
    sparse.step()

    assert pushed(unit, 1, 2) == [20.5, 0]


def test_a_scheduler_sets_the_rate_of_each_push(unit):
    sparse = et.SparseOptimizer(unit)
    scheduler = torch.optim.lr_scheduler.LambdaLR(sparse, lambda step: [0.1, 0, 0.01, 1][step])
    for id_ in range(3):
        backward(unit, id_)
        sparse.step()
        scheduler.step()

    assert pushed(unit, 0, 1, 2) == torch.tensor([0.1, 0, 0.01]).tolist()


def test_groups_are_tables_by_name_and_take_only_a_rate(client, unit):
    other = et.Embedding(new_table(client, "first", optim.SGD(0.25)))
    sparse = et.SparseOptimizer([unit, other])
    backward(unit, 4, 4, 5)

    assert [(group["table"], group["lr"]) for group in sparse.param_groups] == [("first", 0.25), ("unit", 1)]
    none, (leaf,) = (group["params"] for group in sparse.param_groups)
    assert none == []
    assert leaf.is_leaf
    assert sorted(leaf.grad[:, 0].tolist()) == [1, 2]
    sparse.param_groups[1]["momentum"] = 0.9
    with pytest.raises(embedps.InvalidArgument, match="lr only"):
        sparse.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_of_a_parent_drops_the_record_but_a_dense_optimizers_does_not(unit, set_to_none):
    model = nn.Sequential(nn.Sequential(unit))
    dense, sparse = torch.optim.AdamW(model.parameters()), et.SparseOptimizer(model)
    backward(model, 1)
    model.zero_grad(set_to_none)
    backward(model, 2)
    clip_grad_norm_(model.parameters(), 0)
    dense.step()
    dense.zero_grad(set_to_none)
    sparse.step()
    sparse.step()
    backward(model, 3)
    list(sparse.parameters())
    unit.zero_grad(set_to_none)
    sparse.step()

    assert pushed(unit, 1, 2, 3) == [0, 1, 0]
    assert next(model.parameters()) is dense.param_groups[0]["params"][0]


def test_requires_grad_of_a_parent_freezes_and_thaws(unit):
    model = nn.Sequential(unit)
    sparse = et.SparseOptimizer(model)
    backward(model, 1)
    model.requires_grad_(False)
    sparse.step()

    assert not model(torch.tensor([1, 2])).requires_grad
    assert 2 not in unit.table
    model.requires_grad_(True)
    backward(model, 2)
    sparse.step()
    assert pushed(unit, 1, 2) == [1, 1]


def test_eval_records_for_resident_rows_and_no_grad_does_nothing(unit):
    unit.table[1] = 0
    with torch.no_grad():
        assert not unit(torch.tensor([1, 3])).requires_grad
    with torch.inference_mode():
        unit(torch.tensor([4]))
    backward(unit.eval(), 1, 2)
    et.SparseOptimizer(unit).step()

    assert unit.table.get_keys().tolist() == [1]
    assert pushed(unit, 1) == [1]


def test_unused_features_and_untrainable_tables_are_left_alone(client):
    decaying = new_table(client, "decaying", optim.AdamW(0.1, weight_decay=0.5))
    frozen = new_table(client, "frozen")
    frozen.alter(trainable=False)
    names = {"used": decaying, "unused": decaying, "frozen": frozen}
    module = et.EmbeddingCollection(client.features({name: Feature(table) for name, table in names.items()}))

    out = module({"used": torch.tensor([0]), "unused": torch.tensor([1]), "frozen": torch.tensor([2])})
    (out["used"] + out["frozen"]).sum().backward()
    et.SparseOptimizer(module).step()

    assert not out["frozen"].requires_grad
    assert (rows(decaying) != start_weight()).any(1).nonzero().tolist() == [[0]]


def test_a_gradient_for_the_weights_alone_records_nothing(table):
    bag, weights = et.EmbeddingBag(table, "sum"), torch.ones(1, 2, requires_grad=True)

    (got,) = torch.autograd.grad(bag(torch.tensor([[3, 4]]), None, weights).sum(), weights)

    assert_close(got[0], start_weight()[3:5].sum(1))
    assert list(et.SparseOptimizer(bag).parameters()) == []


def test_retained_graphs_activation_checkpoints_and_in_place_changes(unit):
    loss = unit(torch.tensor([1])).mul_(3).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    ahead = unit.prefetch(torch.tensor([2]))
    checkpoint(lambda ids: unit(ids).exp(), ahead, use_reentrant=False).sum().backward()
    et.SparseOptimizer(unit).step(lambda: backward(unit, 3))

    assert pushed(unit, 1, 2, 3) == [6, 1, 1]
    twice = unit(torch.tensor([1])).sum()
    twice.backward()
    with pytest.raises(RuntimeError, match="second time"):
        twice.backward()


@pytest.mark.parametrize("admit_after", [1, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_activation_checkpoint_changes_neither_outputs_nor_the_table(client, reentrant, admit_after):
    def train(name, call):
        options = {"optimizer": optim.SGD(0.1), "initializer": "ones", "admit_after": admit_after}
        module, seen = et.Embedding(client.create_table(name, 2, 100, **options)), []
        sparse, scale = et.SparseOptimizer(module), torch.ones(1, requires_grad=True)
        for ids in ([1, 2], [2, 3]):
            out = call(lambda ids, scale: (module(ids) * scale).exp(), torch.tensor(ids), scale)
            out.sum().backward()
            sparse.step()
            seen.append(out.detach())
        stats = module.table.stats()
        return seen, scale.grad, et.read_weight(module.table, 4), stats.hits, stats.misses

    got = train("checkpointed", lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant))
    assert_close(got, train("plain", lambda function, *arguments: function(*arguments)))


def test_moving_or_copying_a_model_keeps_its_record_to_itself(unit):
    backward(unit, 1)
    twin = copy.deepcopy(unit)
    unit.to(torch.float64)
    et.SparseOptimizer(twin).step()
    assert pushed(unit, 1) == [0]

    backward(unit, 1)
    et.SparseOptimizer(unit).step()

    assert pushed(twin, 1) == [2]
    assert unit(torch.tensor([1])).dtype == torch.float32


def test_a_step_that_failed_is_finished_by_the_next_call(cluster, client, unit):
    with embedps.connect(cluster.address, timeout=0.7) as impatient:
        module = et.Embedding(impatient.table("unit"))
        sparse, scaler = et.SparseOptimizer(module), torch.amp.GradScaler("cpu", init_scale=8)
        scaler.scale(module(torch.arange(20)).sum()).backward()
        shard = client.status().shards[1].pid
        freeze(shard)
        try:
            with pytest.raises(embedps.Unavailable, match="shard 1"):
                scaler.step(sparse)
        finally:
            os.kill(shard, signal.SIGCONT)
        scaler.step(sparse)
        scaler.update()
        scaler.scale(module(torch.arange(20)).sum()).backward()
        scaler.step(sparse)

    assert pushed(unit, *range(20)) == [2] * 20


@pytest.mark.parametrize("loop", ["forward", "backward", "step"])
@pytest.mark.slow
def test_memory_stays_flat(client, loop):
    module = et.Embedding(client.create_table("wide", 4 * DIM, 1000))
    sparse, ids = et.SparseOptimizer(module), torch.arange(200)
    passes = 2000 if loop == "forward" else 1000

    def run(count):
        for _ in range(count):
            loss = module(ids).sum()
            if loop != "forward":
                loss.backward()
            if loop == "step":
                sparse.step()

    run(20)

    # One pass that is kept takes 22 kB, and up to 16 wait to be merged.
    assert bytes_kept_by(lambda: run(passes)) < (450_000 if loop == "backward" else 20_000)


def test_a_kept_loss_does_not_keep_its_lookup(client):
    module = et.Embedding(client.create_table("wide", 64, 10_000))
    sparse, losses = et.SparseOptimizer(module), []
    tracemalloc.start()
    try:
        for _ in range(50):
            losses.append(module(torch.arange(5000)).sum())
            losses[-1].backward()
            sparse.step()
        held, _ = tracemalloc.get_traced_memory()
        losses.clear()
        freed = held - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()

    assert freed < 50 * 5000
