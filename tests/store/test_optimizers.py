"""Each row against a reference optimizer that has only that row."""

import dataclasses

import numpy as np
import pytest
import torch

import embedps
from embedps import optim
from tests.support.servers import Servers

ROWS, DIM = 6, 19


def torch_row(optimizer, start):
    row = torch.tensor(start, requires_grad=True)
    reference = getattr(torch.optim, type(optimizer).__name__)([row], **dataclasses.asdict(optimizer))

    def step(gradient):
        row.grad = torch.tensor(gradient)
        reference.step()
        return row.detach().numpy()

    return step


def rowwise_adagrad_row(optimizer, start):
    row, total = start.astype(float), optimizer.initial_accumulator_value

    def step(gradient):
        nonlocal row, total
        gradient = gradient + optimizer.weight_decay * row
        total += np.mean(gradient**2)
        row = row - optimizer.lr * gradient / (np.sqrt(total) + optimizer.eps)
        return row

    return step


def ftrl_row(optimizer, start):
    """Algorithm 1 of McMahan et al., 2013."""
    w, z, n = start.astype(float), 0.0, 0.0
    alpha, beta, l1, l2 = dataclasses.astuple(optimizer)

    def step(g):
        nonlocal w, z, n
        sigma = (np.sqrt(n + g**2) - np.sqrt(n)) / alpha
        z, n = z + g - sigma * w, n + g.astype(float) ** 2
        w = np.where(np.abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / alpha + l2))
        return w

    return step


REFERENCES = {optim.RowwiseAdagrad: rowwise_adagrad_row, optim.FTRL: ftrl_row}
OPTIMIZERS = [
    optim.SGD(0.1),
    optim.SGD(0.1, weight_decay=0.1),
    optim.SGD(0.05, momentum=0.9, weight_decay=0.01),
    optim.Adagrad(0.1),
    optim.Adagrad(0.1, eps=0.1, initial_accumulator_value=0.5, weight_decay=0.1),
    optim.RowwiseAdagrad(0.1),
    optim.RowwiseAdagrad(0.1, eps=0.1, initial_accumulator_value=0.5, weight_decay=0.1),
    optim.Adam(),
    optim.Adam(0.05, betas=(0.5, 0.9), eps=0.1, weight_decay=0.1),
    optim.AdamW(),
    optim.AdamW(0.05, betas=(0.0, 0.9), eps=0.1, weight_decay=0.2),
    optim.FTRL(0.1),
    optim.FTRL(0.5, beta=0.5, l1=2.0, l2=0.3),
]


@pytest.fixture(scope="module")
def one_shard():
    with Servers(shards=1) as servers, embedps.connect(servers.address) as client:
        yield client


@pytest.fixture(params=OPTIMIZERS, ids=repr)
def table(request, one_shard):
    yield one_shard.create_table("t", DIM, ROWS, optimizer=request.param, initializer="normal")
    one_shard.drop_table("t")


def test_every_row_follows_its_reference_for_100_steps(table):
    optimizer, random = table.spec.optimizer, np.random.default_rng(0)
    expected = table.get(range(ROWS))
    steps = [REFERENCES.get(type(optimizer), torch_row)(optimizer, row) for row in expected]
    for _ in range(100):
        ids, gradients = random.integers(0, ROWS, 5), random.normal(size=(5, DIM)).astype(np.float32)
        lookup = table.lookup(ids)
        np.testing.assert_allclose(lookup.embeddings, expected[ids], rtol=1e-4, atol=1e-5)
        table.push_gradient(lookup, gradients)
        for id_ in set(ids):
            expected[id_] = steps[id_](gradients[ids == id_].sum(axis=0))
    np.testing.assert_allclose(table.get_values(), expected, rtol=1e-4, atol=1e-5)


def test_nothing_of_an_evicted_or_overwritten_row_survives(table):
    def train(gradient):
        table.push_gradient(table.lookup([1]), np.full((1, DIM), gradient))
        return table.get([1])

    fresh = table.get([1])
    first_time = train(3)
    train(-7)
    assert table.lookup(range(10, 10 + ROWS)).evicted.tolist() == [1]
    assert np.array_equal(train(3), first_time)
    table.put([1], fresh)
    assert np.array_equal(train(3), first_time)


def test_a_zero_gradient_on_a_fresh_row_stays_finite(table):
    table.push_gradient(table.lookup([1]), np.zeros((1, DIM)))
    assert np.isfinite(table.get([1])).all()


def test_a_rate_of_zero_moves_nothing(table):
    lookup = table.lookup([1])
    table.push_gradient(lookup, np.ones((1, DIM)), lr=0)
    assert np.array_equal(table.get([1]), lookup.embeddings)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (optim.SGD, {"lr": -1}),
        (optim.SGD, {"lr": "0.1"}),
        (optim.Adagrad, {"eps": 0}),
        (optim.Adam, {"betas": (0.9, 1)}),
        (optim.FTRL, {"l1": float("nan")}),
    ],
)
def test_impossible_parameters_are_refused(kind, arguments):
    with pytest.raises(embedps.InvalidArgument, match=f"{kind.__name__}: {next(iter(arguments))}"):
        kind(**arguments)
