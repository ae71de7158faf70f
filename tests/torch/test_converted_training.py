"""A converted model in plain loops, against its twin. The loop's code is the same for both."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import embedps
import embedps.torch as et
from embedps.torch import _gradients, _ranks
from tests.support.plain_models import (
    MAX_NORM,
    Ranker,
    adagrad,
    assert_same_weights,
    batches,
    converted,
    loss_of,
    optimizer_of,
)
from tests.support.torch_twins import assert_close, batch, new_table, our_model, rows, torch_model
from tests.support.torch_twins import loss_of as small_loss_of

pytestmark = pytest.mark.usefixtures("either_way")


def of_groups(optimizers):
    return [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]


def by_hand(parameters):
    gradients = [each.grad for each in parameters if each.grad is not None]
    norm = torch.stack([each.data.norm(2) for each in gradients]).norm()
    for each in gradients:
        each /= 10 * norm
    return norm


def with_the_tables_named_again(model, optimizers):
    sparse = [
        each for each in getattr(optimizers[0], "optimizers", optimizers) if hasattr(each, "parameters")
    ]
    return clip_grad_norm_([*model.parameters(), *(sparse[0].parameters() if sparse else ())], MAX_NORM)


# Each is given the model, its parameters as they were listed before training, and the optimizers.
CLIPS = {
    "not at all": lambda model, listed, optimizers: None,
    "norm": lambda model, listed, optimizers: clip_grad_norm_(model.parameters(), MAX_NORM),
    "listed before": lambda model, listed, optimizers: clip_grad_norm_(listed, MAX_NORM, foreach=False),
    "largest": lambda model, listed, optimizers: clip_grad_norm_(model.parameters(), 0.01, torch.inf),
    "value": lambda model, listed, optimizers: clip_grad_value_(model.parameters(), 0.01),
    "a part": lambda model, listed, optimizers: clip_grad_norm_(model.biases.parameters(), MAX_NORM, 1),
    "groups": lambda model, listed, optimizers: clip_grad_norm_(
        dict.fromkeys(of_groups(optimizers)), MAX_NORM
    ),
    "by hand": lambda model, listed, optimizers: by_hand(model.parameters()),
    "named again": lambda model, listed, optimizers: with_the_tables_named_again(model, optimizers),
}


def train(model, optimizers, clip, scaled):
    """With accumulation and a scheduler, and under a scaler with an overflow."""
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    scaler, listed, seen = torch.amp.GradScaler("cpu", 256.0, enabled=scaled), list(model.parameters()), []
    for step, each in enumerate(batches(12)):
        loss = loss_of(model, each)
        scaler.scale(loss * (torch.inf if scaled and step == 4 else 1)).backward()
        if step % 2:
            for optimizer in optimizers if clip != "not at all" else ():
                scaler.unscale_(optimizer)
            norm = CLIPS[clip](model, listed, optimizers)
            seen.append((loss.detach(), None if scaled and step == 5 else norm))
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                scaler.step(optimizer)
                optimizer.zero_grad()
                scheduler.step()
            scaler.update()
    return seen, scaler.get_scale()


@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "scaled"])
@pytest.mark.parametrize("combined", [False, True], ids=["two optimizers", "combined"])
@pytest.mark.parametrize("clip", CLIPS)
def test_losses_norms_and_weights_equal_the_twins(client, clip, combined, scaled):
    ours, theirs = converted(Ranker(), client), Ranker()
    optimizers = [optimizer_of(ours)] if combined else [adagrad(ours.parameters()), et.SparseOptimizer(ours)]

    got, expected = train(ours, optimizers, clip, scaled), train(theirs, [optimizer_of(theirs)], clip, scaled)

    assert_close(got, expected, 1e-4)
    assert_same_weights(ours, theirs)


def test_a_compiled_model_equals_its_twin(client):
    ours, theirs = converted(Ranker(), client), Ranker()

    got = train(torch.compile(ours, backend="aot_eager"), [optimizer_of(ours)], "norm", False)

    assert_close(got, train(theirs, [optimizer_of(theirs)], "norm", False), 1e-4)
    assert_same_weights(ours, theirs)


def test_in_a_combined_optimizer_our_own_modules_are_clipped_with_the_model(client):
    ours, theirs = our_model(table := new_table(client)), torch_model()
    for model in (ours, theirs):
        optimizer = optimizer_of(model)
        for step in range(3):
            optimizer.zero_grad()
            small_loss_of(model, *batch(step)).backward()
            clip_grad_norm_(model.parameters(), MAX_NORM, foreach=False)
            optimizer.step()

    assert_close(rows(table), theirs.bag.weight.detach())


def test_clipping_before_the_optimizer_exists_is_kept(client):
    ours, theirs = converted(Ranker(), client), Ranker()
    for model in (ours, theirs):
        loss_of(model, batches(1)[0]).backward()
        clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer_of(model).step()

    assert_same_weights(ours, theirs)


def test_a_combined_optimizers_state_has_torchs_form_and_groups_that_are_added_come_last(client):
    def build():
        model, extra = converted(Ranker(), client), nn.Parameter(torch.ones(2))
        optimizer = et.CombinedOptimizer(torch.optim.Adam(model.parameters()), et.SparseOptimizer(model))
        optimizer.add_param_group({"params": [extra], "lr": 0.5})
        return model, extra, optimizer

    model, extra, optimizer = build()
    (loss_of(model, batches(1)[0]) + extra.sum()).backward()
    optimizer.step()
    optimizer.param_groups[1]["lr"] = 0.25
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"note": 1})
    state, (_, fresh_extra, fresh) = optimizer.state_dict(), build()
    fresh.load_state_dict(state)

    parameters = of_groups([optimizer])
    assert [each for group in state["param_groups"] for each in group["params"]] == list(
        range(len(parameters))
    )
    assert (set(parameters), state["note"]) == ({*model.parameters(), extra}, 1)
    assert [group["lr"] for group in fresh.param_groups] == [0.001, 0.25, *[0.1] * 5, 0.5]
    assert_close(fresh.state[fresh_extra], optimizer.state[extra])


def test_what_a_combined_optimizer_cannot_hold_is_refused():
    weights = [nn.Parameter(torch.ones(1))]
    sgd = torch.optim.SGD(weights)
    for optimizers, message in [
        ((), "at least one"),
        ((sgd, sgd), "each once"),
        (([sgd],), "list"),
        ((torch.optim.LBFGS(weights),), "LBFGS"),
    ]:
        with pytest.raises(embedps.InvalidArgument, match=message):
            et.CombinedOptimizer(*optimizers)


@pytest.mark.parametrize("has_sparse", [False, True])
def test_tables_that_no_optimizer_steps_bring_one_warning(client, has_sparse):
    model = converted(Ranker(), client)
    optimizer = optimizer_of(model) if has_sparse else adagrad(model.parameters())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for each in batches(4):
            loss_of(model, each).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert ["never trains" in str(each.message) for each in caught] == [True] * (not has_sparse)


def test_a_scaler_on_an_accelerator_is_waited_for_though_the_module_is_on_the_cpu(client, monkeypatch):
    waited, module = [], et.Embedding(new_table(client))
    monkeypatch.setattr(_gradients, "_accelerator_in_use", lambda: True)
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    scaler, sparse = torch.amp.GradScaler("cpu", 8.0), et.SparseOptimizer(module)
    scaler.scale(module(torch.tensor([1])).sum()).backward()

    scaler.unscale_(sparse)

    assert (waited, next(sparse.parameters()).grad.unique().tolist()) == ([None], [1])


def test_ranks_send_from_their_groups_device_or_else_their_models():
    class Group:
        bound_device_id = None

    second, third = torch.device("cuda", 1), torch.device("cuda", 2)
    assert _ranks._accelerator_of(Group, second) == second
    Group.bound_device_id = third
    assert _ranks._accelerator_of(Group, second) == third
