"""Code that would pass a converted embedding by either reaches its table, or is told that it does not."""

import pytest
import torch
from torch import nn

import embedps
import embedps.torch as et
from tests.support.plain_models import (
    Ranker,
    assert_same_weights,
    batches,
    converted,
    loss_of,
    optimizer_of,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
IDS = torch.tensor([[1, 2, 0], [3, 3, 4]])


class Pair(nn.Module):
    def __init__(self, alone=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Embedding(9, 4), nn.Linear(4, 1)
        self.second = nn.Identity() if alone else nn.Embedding(9, 4)

    def forward(self, ids):
        return self.head(self.first(ids)).square().sum()


def trained_twins(client, make, loop):
    ours, theirs = converted(make(), client), make()
    for model in (ours, theirs):
        optimizer = optimizer_of(model)
        for _ in range(3):
            loop(model, optimizer)
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(ours, theirs)


def test_embeddings_in_plain_containers_are_swapped_too(client):
    def make():
        model = Pair()
        model.listed, model.nested = [model.first], {"pair": (model.second, 3)}
        return model

    trained_twins(client, make, lambda m, _: (m.listed[0](IDS) * m.nested["pair"][0](IDS)).sum().backward())


def test_a_weight_that_is_still_used_elsewhere_warns_and_cannot_be_converted_again(client):
    part, other = Pair(), Pair()
    other.first = part.first
    converted(part, client)

    with pytest.warns(RuntimeWarning, match="does not reach the table"):
        other(IDS).backward()
    with pytest.raises(embedps.InvalidArgument, match="holds both"):
        converted(other, client, prefix="other.")


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("penalty", [torch.square, torch.abs, torch.norm])
def test_a_penalty_over_the_parameters_warns(client, alone, penalty):
    model = converted(Pair(alone), client)
    (model(IDS) + model(IDS + 1)).backward()
    model.zero_grad()
    optimizer_of(model)

    with pytest.warns(RuntimeWarning) as caught:
        (model(IDS) + 0.1 * sum(penalty(each).sum() for each in model.parameters())).backward()
    assert any("penalize the rows" in str(each.message) for each in caught)


@pytest.mark.parametrize("alone", [False, True])
def test_a_pass_that_asks_for_other_gradients_records_none(client, alone):
    def loop(model, _):
        model(IDS + 2).backward(inputs=[*model.head.parameters(), *model.second.parameters()])
        model(IDS).backward()

    trained_twins(client, lambda: Pair(alone), loop)
    model = converted(Pair(alone), client, prefix="other.")
    with pytest.raises(embedps.InvalidArgument, match=r"autograd\.grad"):
        torch.autograd.grad(model(IDS), list(model.first.parameters()))


@pytest.mark.parametrize("of_groups", [False, True])
def test_a_batch_is_skipped_by_emptying_each_grad(client, of_groups):
    def loop(model, optimizer):
        listed, (skipped, kept) = list(model.parameters()), batches(2)
        loss_of(model, skipped).backward()
        for each in [p for group in optimizer.param_groups for p in group["params"]] if of_groups else listed:
            each.grad = None
        loss_of(model, kept).backward()

    trained_twins(client, Ranker, loop)


@pytest.mark.parametrize("own", [{"lr": 0.0}, {"weight_decay": 0.1}])
def test_a_dense_groups_own_settings_warn(client, own):
    model = converted(Pair(), client)
    groups = [{"params": model.head.parameters()}, {"params": model.first.parameters(), **own}]

    with pytest.warns(RuntimeWarning, match="does not reach its table"):
        et.CombinedOptimizer(torch.optim.SGD(groups, 0.1), et.SparseOptimizer(model))


def test_an_output_can_be_given_other_data(client):
    def loop(model, _):
        rows = model.first(IDS)
        rows.data = nn.functional.normalize(rows.data, dim=-1)
        (rows * model.second(IDS)).sum().backward()

    trained_twins(client, Pair, loop)


@torch.no_grad()
def test_a_transformer_encoder_takes_its_fast_path(client):
    def encode(model):
        return model.encoder(model.first(IDS), src_key_padding_mask=IDS == 0)

    def make():
        model = Pair()
        model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        return model.eval()

    torch.testing.assert_close(encode(converted(make(), client)), encode(make()))


@torch.no_grad()
def test_a_lookup_is_made_before_its_rows_change_or_its_client_closes(client):
    with embedps.connect(client.address) as own:
        model = converted(Pair(), own)
        weight, before = weights_of(model)["first.weight"], model.first(IDS)
        model.first.table.put(IDS, 7.0)
        after = model.first(IDS)

    assert torch.equal(before, weight[IDS])
    assert (after == 7).all()
