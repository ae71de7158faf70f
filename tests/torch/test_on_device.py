"""The way that outputs are made on an accelerator, against the way that they are made on the host."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embedps.torch as et
from embedps import Feature, optim, schema
from embedps.torch import _on_device, _request

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
SHAPES = {"a": (5,), "b": (2, 3)}
SAMPLES = 6


def random_features(random):
    """A table, pooling, padding, stop_gradient and kind of input for each."""
    return [
        (
            str(random.choice(list(SHAPES))),
            random.choice([None, "sum", "mean", "sqrtn", "max"]),
            random.choice([None, 3]),
            bool(random.random() < 0.2),
            random.choice(["matrix", "lists", "scored lists", "lists with fixed scores"]),
        )
        for _ in range(random.integers(1, 7))
    ]


class Jagged:
    """What the modules use of TorchRec's."""

    def __init__(self, ids, lengths, weights):
        self.values, self.lengths, self.weights_or_none = lambda: ids, lambda: lengths, lambda: weights


def random_input(random, kind, device):
    lengths = random.integers(random.choice([1, 5]), size=SAMPLES)
    ids = random.integers(12, size=(SAMPLES, 3) if kind == "matrix" else lengths.sum())
    scores = random.normal(size=len(ids)).astype(np.float32)
    if kind == "lists with fixed scores":
        return schema.id_score_list(ids, scores, lengths), None
    weights = torch.tensor(scores, device=device, requires_grad=True) if kind == "scored lists" else None
    ids = torch.tensor(ids, device=device)
    return ids if kind == "matrix" else Jagged(ids, torch.tensor(lengths), weights), weights


def train(client, prefix, seed, device):
    """All that three steps show, with some outputs unused. Momentum shows a push of zeros."""
    random = np.random.default_rng(seed)
    tables = {name: client.table(prefix + name) for name in SHAPES}
    described = {f"f{number}": each for number, each in enumerate(random_features(random))}
    features = {
        name: Feature(tables[table], pooling, padding_id=padding, stop_gradient=stop)
        for name, (table, pooling, padding, stop, _) in described.items()
    }
    module = et.EmbeddingCollection(client.features(features)).to(device)
    optimizer, seen = et.SparseOptimizer(module), []
    for step in range(3):
        inputs = {name: random_input(random, each[-1], device) for name, each in described.items()}
        batch = {name: given for name, (given, _) in inputs.items()}
        outputs = module(module.prefetch(batch) if step == 1 else batch)
        assert {(each.device.type, each.dtype) for each in outputs.values()} == {(device, torch.float32)}
        seen.append(
            {name: (each.detach().cpu().clone(), each.requires_grad) for name, each in outputs.items()}
        )
        used = [each.mul_(2) for each in outputs.values() if random.random() < 0.7 and each.requires_grad]
        gradients = [torch.tensor(random.normal(size=each.shape), dtype=torch.float32) for each in used]
        torch.autograd.backward(used, [each.to(device) for each in gradients])
        optimizer.step()
        seen.append(
            [None if each is None or each.grad is None else each.grad.cpu() for _, each in inputs.values()]
        )
    return seen, [et.read_weight(table, 12) for table in tables.values()]


@pytest.mark.parametrize("device", DEVICES)
def test_outputs_gradients_and_rows_are_equal(client, monkeypatch, device):
    for prefix in ("host_", "device_"):
        for name, shape in SHAPES.items():
            client.create_table(prefix + name, shape, 100, optimizer=optim.SGD(0.1, momentum=0.9), seed=1)
    for seed in range(60):
        monkeypatch.setattr(_request, "EXPANDING_DEVICES", ())
        expected = train(client, "host_", seed, "cpu")
        monkeypatch.setattr(_request, "EXPANDING_DEVICES", (device,))
        torch.testing.assert_close(train(client, "device_", seed, device), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_only_distinct_rows_and_their_sums_cross(client, monkeypatch, device):
    crossed, to_device, host_buffer = [], _on_device.to_device, _on_device.host_buffer
    monkeypatch.setattr(_request, "EXPANDING_DEVICES", (device,))
    monkeypatch.setattr(_on_device, "to_device", lambda *each: crossed.append(each[0]) or to_device(*each))
    monkeypatch.setattr(
        _on_device, "host_buffer", lambda *each: crossed.append(host_buffer(*each)) or crossed[-1]
    )
    module = et.Embedding(client.create_table("t", 64, 100, optimizer=optim.SGD(1), initializer="zeros"))

    (-module(torch.arange(1000, device=device) % 10).sum()).backward()
    et.SparseOptimizer(module).step()

    assert [each.numel() for each in crossed if each.is_floating_point()] == [10 * 64] * 2
    assert all(each.is_pinned() for each in crossed) or device == "cpu"
    assert (et.read_weight(module.table, 10) == 100).all()


def test_nothing_that_stays_on_the_host_is_mixed_in(client, monkeypatch):
    """The meta device has no values to read, and refuses operands from elsewhere."""
    monkeypatch.setattr(_request, "EXPANDING_DEVICES", ("meta",))
    table = client.create_table("t", 4, 100)
    features = {str(mode): Feature(table, mode, padding_id=0) for mode in (None, "sum", "mean", "max")}
    module = et.EmbeddingCollection(client.features(features)).to("meta")

    outputs = module(dict.fromkeys(features, schema.id_score_list([0, 1, 2], [1, 2, 3], [2, 1])))

    assert [(each.device.type, *each.shape) for each in outputs.values()] == [
        ("meta", 3, 4),
        *[("meta", 2, 4)] * 3,
    ]


def test_the_backward_threads_of_two_devices_lose_no_gradient(client):
    module = et.Embedding(client.create_table("t", 1, 100, optimizer=optim.SGD(1), initializer="zeros"))
    both, stand_in = threading.Barrier(2), module._stand_in

    def begin_record_together(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            if both.wait(0.3):
                while not any(module._entries().values()):
                    pass
        stand_in(*arguments)

    module._stand_in = begin_record_together
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(torch.Tensor.backward, [-module([id]).sum() for id in (0, 1)]))
    et.SparseOptimizer(module).step()

    assert et.read_weight(module.table, 2).tolist() == [[1], [1]]
