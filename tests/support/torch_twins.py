"""One model built twice from equal weights: on torch's embeddings, and on a table."""

import pytest
import torch
from torch import nn

import embedps.torch as et
from embedps import optim

ROWS, DIM = 40, 6

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"
)

# Adagrad starts from a sum above 0, or the first step would magnify the rounding of tiny gradients.
OPTIMIZERS = {
    "sgd": (optim.SGD(0.1), lambda weights: torch.optim.SGD(weights, 0.1)),
    "adagrad": (
        optim.Adagrad(0.1, initial_accumulator_value=0.01),
        lambda weights: torch.optim.Adagrad(weights, 0.1, initial_accumulator_value=0.01),
    ),
}


def start_weight():
    return torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(1)) / 2


def new_table(client, name="items", optimizer=OPTIMIZERS["adagrad"][0]):
    table = client.create_table(name, DIM, 4 * ROWS, optimizer=optimizer)
    et.load_weight(table, start_weight())
    return table


def rows(table):
    return et.read_weight(table, ROWS)


class Model(nn.Module):
    """Scores a target id against a bag of ids from the same table."""

    def __init__(self, bag, single):
        super().__init__()
        self.bag, self.single = bag, single
        torch.manual_seed(2)
        self.head = nn.Linear(2 * DIM, 1)

    def forward(self, history, target):
        return self.head(torch.cat([self.bag(history), self.single(target)], 1).tanh()).squeeze(1)


def our_model(table):
    return Model(et.EmbeddingBag(table), et.Embedding(table))


def torch_model():
    bag = nn.EmbeddingBag.from_pretrained(start_weight(), freeze=False)
    single = nn.Embedding(ROWS, DIM)
    single.weight = bag.weight
    return Model(bag, single)


def batch(step, size=16):
    """History, target and label."""
    random = torch.Generator().manual_seed(step)
    ids = torch.randint(ROWS, (size, 4), generator=random)
    return ids[:, :3], ids[:, 3], torch.randn(size, generator=random)


def loss_of(model, history, target, label):
    return (model(history, target).float() - label).square().mean()


def assert_close(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0, check_dtype=False)
