"""Whatever is done to a converted module's output gives what it gives with torch's own, also in backward."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import embedps
import embedps.torch as et
from tests.support.allocations import bytes_kept_by
from tests.support.plain_models import adagrad, assert_same_weights, converted
from tests.support.torch_twins import assert_close, needs_torchscript

pytestmark = pytest.mark.usefixtures("either_way")

IDS = torch.tensor([[1, 2], [2, 7], [0, 9]])


@pytest.fixture
def twins(client):
    torch.manual_seed(0)
    plain = nn.ModuleList(
        [nn.Embedding(10, 4), nn.Embedding(10, 4, padding_idx=2), nn.EmbeddingBag(10, 4, mode="sum")]
    )
    return converted(copy.deepcopy(plain), client), plain


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def operand_changed_later(a, b, c):
    other = torch.ones(4)
    total = a(IDS) + other
    other.zero_()
    return total * b(IDS)


def changed_through_a_view(a, b, c):
    whole = a(IDS)
    before, part = whole + 0, whole[:, 0]
    part.mul_(3)
    whole[0] = b(IDS)[1]
    whole += 1
    return whole * before


def reshaped_in_place(a, b, c):
    out = a(IDS).unsqueeze_(0).transpose_(1, 2)
    assert out.shape == (1, 2, 3, 4)
    return out.reshape(6, 4) * b(IDS).view(6, 4)


def mixed_modes(a, b, c):
    first = a(IDS)
    with torch.no_grad():
        second = b(IDS)
    third = a(IDS.flip(0))
    with torch.inference_mode():
        assert third.sum().item()
    return first * second + third


def under_autocast(a, b, c):
    with torch.autocast("cpu"):
        return (a(IDS) @ b(IDS).transpose(1, 2)).float() + a(IDS).sum()


def with_hooks(a, b, c):
    out = a(IDS)
    out.register_hook(lambda gradient: 5 * gradient)
    layer = nn.Identity()
    layer.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
    return layer(out) + b(IDS)


def reused_ids(a, b, c):
    ids = IDS.clone()
    first = a(ids).detach()
    ids.zero_()
    return first * b(ids)


def checkpointed(reentrant):
    def use(a, b, c):
        outside = c(IDS)
        return checkpoint(lambda x: (a(IDS) * b(IDS)).exp() + x[:, None], outside, use_reentrant=reentrant)

    return use


USES = {
    "alone": lambda a, b, c: a(IDS),
    "one unused": lambda a, b, c: (b(IDS), a(IDS))[1],
    "twice": lambda a, b, c: a(IDS) * a(IDS.flip(1)) - 2 * b(IDS) / 3,
    "joined": lambda a, b, c: torch.cat([a(IDS).flatten(1), b(IDS).mean(1), c(IDS).relu()], 1).double(),
    "strided": lambda a, b, c: (a(IDS).permute(2, 0, 1) + b(IDS).permute(2, 0, 1)).reshape(-1)[::2],
    "masked": lambda a, b, c: (a(IDS) * (IDS > 1)[..., None]).masked_fill(IDS[..., None] == 7, 9).sum(1),
    "indexed": lambda a, b, c: a(IDS)[IDS > 1] + b(IDS[0, 0]),
    "weights of rows": lambda a, b, c: c(IDS, per_sample_weights=a(IDS).sum(2)),
    "prefetched": lambda a, b, c: b(b.prefetch(IDS) if hasattr(b, "prefetch") else IDS),
    "a function": lambda a, b, c: Doubled.apply(a(IDS)) + b(IDS),
    "scripted": lambda a, b, c: torch.jit.script(nn.Softsign())(a(IDS)),
    "attention": lambda a, b, c: nn.functional.scaled_dot_product_attention(a(IDS), b(IDS), a(IDS)),
    "empty": lambda a, b, c: a(IDS[:0]).sum() + b(IDS),
    "reentrant": checkpointed(True),
    "not reentrant": checkpointed(False),
} | {
    use.__name__: use
    for use in (
        operand_changed_later,
        changed_through_a_view,
        reshaped_in_place,
        mixed_modes,
        under_autocast,
        with_hooks,
        reused_ids,
    )
}


@pytest.mark.parametrize(
    "use", [pytest.param(use, marks=needs_torchscript if use == "scripted" else ()) for use in USES]
)
def test_outputs_and_rows_equal_torchs(twins, use):
    (ours, theirs), outputs = twins, []
    for model, optimizer in ((ours, et.SparseOptimizer(ours)), (theirs, adagrad(theirs.parameters()))):
        for _ in range(2):
            out = USES[use](*model)
            out.backward(torch.linspace(-1, 2, out.numel()).view(out.shape))
            optimizer.step()
            optimizer.zero_grad()
        outputs.append(out.detach().clone())

    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-5)
    assert_same_weights(ours, theirs)


def test_equal_numbers_of_other_types_give_torchs_dtypes(twins):
    ours, theirs = ([(model[0](IDS).to(torch.int64) * two).dtype for two in (2, 2.0)] for model in twins)
    assert ours == theirs == [torch.int64, torch.float32]


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        np.asarray,
        repr,
        torch.from_dlpack,
        copy.deepcopy,
        saved_and_loaded,
        lambda tensor: pickle.loads(pickle.dumps(tensor)),
        lambda tensor: f"{tensor.sum():.3f}",
        lambda tensor: float(tensor.data[0, 0, 0]),
        lambda tensor: torch.ops.aten.sin(tensor),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_its_values_can_be_read_in_every_way(twins, read, mode):
    with mode():
        ours, theirs = (read(model[0](IDS).squeeze()) for model in twins)
    assert np.array_equal(ours, theirs)


def test_an_output_that_is_first_used_after_a_step_has_the_rows_from_before(twins):
    ours, theirs = twins
    ours[0](IDS).sum().backward()
    late = ours[0](IDS)
    et.SparseOptimizer(ours).step()

    assert_close(late.clone(), theirs[0](IDS))


def test_the_model_itself_returns_plain_tensors(client):
    model = converted(nn.Sequential(nn.Embedding(10, 4), nn.Flatten()), client)
    two = converted(
        nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.ModuleList([nn.Embedding(2, 2)])), client
    )
    two[2] = nn.Identity()

    assert type(model(IDS)) is type(two(IDS)) is torch.Tensor


def test_a_graph_is_kept_or_not_as_torchs_is(twins):
    ours, theirs = twins
    for model, optimizer in ((ours, et.SparseOptimizer(ours)), (theirs, adagrad(theirs.parameters()))):
        out = model[0](IDS)
        loss = (out * model[1](IDS)).sum()
        assert torch.autograd.grad(loss, out, retain_graph=True)[0].shape == out.shape
        loss.backward(retain_graph=True, inputs=list(model.parameters()))
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        optimizer.step()

    assert_same_weights(ours, theirs)


def test_a_lookup_that_is_refused_spoils_no_later_one(client):
    model = converted(nn.ModuleList(nn.Embedding(2, 4) for _ in range(2)), client, capacity=20)
    too_many = model[0](torch.arange(100))
    for _ in range(2):
        with pytest.raises(embedps.CapacityExceeded):
            too_many.tolist()

    assert model[0](IDS).exp().shape == (3, 2, 4)


def test_memory_stays_flat_without_the_collector(twins):
    model, ids = twins[0], torch.randint(10, (500, 2))
    optimizer = et.SparseOptimizer(model)

    def train(steps):
        for _ in range(steps):
            (model[0](ids) * model[1](ids)).sum().backward()
            optimizer.step()

    train(10)

    assert bytes_kept_by(lambda: train(100)) < 20_000
