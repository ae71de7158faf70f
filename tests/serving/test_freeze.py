"""A frozen model gives what the live one does in `eval()`, also once it is exported."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import embedps
import embedps.torch as et
from embedps import Feature
from tests.support.plain_models import Ranker, batches, converted
from tests.support.torch_twins import needs_torchscript
from tests.support.waiting import wait_until

MODES = ("sum", "mean", "sqrtn", "max")


class Everything(nn.Module):
    def __init__(self, client, table):
        super().__init__()
        features = {mode: Feature(table, mode, padding_id=0, salt=mode) for mode in MODES}
        self.group = et.EmbeddingCollection(client.features(features | {"plain": Feature(table)}))
        self.rows = et.Embedding(table, padding_idx=-1)
        self.bags = nn.ModuleList(et.EmbeddingBag(table, mode, padding_idx=3) for mode in MODES)
        self.closed = et.EmbeddingBag(table, "sum", include_last_offset=True)
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(5, 2))

    def forward(self, ids, flat, offsets, weights):
        grouped = self.group(dict.fromkeys([*MODES, "plain"], ids))
        bags = [bag(flat, offsets) for bag in self.bags]
        return *grouped.values(), *bags, self.closed(flat, offsets, weights), self.head(self.rows(ids))


def inputs(batch, seed=0, most=40):
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(-3, most, (batch, 4), generator=random)
    ids[0], ids[-1, :2] = 0, torch.tensor([2**63 - 1, -(2**63)])
    lengths = torch.cat([torch.tensor([0, 0, 2]), torch.randint(4, (batch,), generator=random)])
    flat = torch.randint(-3, most, (int(lengths.sum()),), generator=random)
    return ids, flat, lengths.cumsum(0), torch.rand(len(flat), generator=random)


@pytest.fixture
def table(client):
    return client.create_table("items", 5, 1000, initializer=embedps.init.Normal(0, 1))


@pytest.fixture
def live(client, table):
    """It has rows for the ids below 20."""
    model = Everything(client, table)
    model(*inputs(50, most=20))
    return model


def in_eval(model, *given):
    with torch.no_grad():
        return model.eval()(*given)


@pytest.mark.parametrize("follow", [None, 60])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-6), (torch.float16, 5e-3), ("int8", 4e-2)])
def test_it_gives_the_live_models_outputs_without_a_cluster(live, client, dtype, error, follow):
    frozen = et.freeze(live, dtype=dtype, follow=follow)
    assert live.training
    assert not frozen.training
    expected = in_eval(live, *inputs(9))
    client.close()

    stored = io.BytesIO()
    torch.save(frozen, stored)
    stored.seek(0)
    for each in (frozen, copy.deepcopy(frozen), torch.load(stored, weights_only=False)):
        torch.testing.assert_close(each(*inputs(9)), expected, atol=error, rtol=0)


def test_the_modules_take_rows_in_place_of_a_table(live, client, table):
    ours = Everything(client, table.export())
    torch.testing.assert_close(in_eval(ours, *inputs(9)), in_eval(live, *inputs(9)))


@needs_torchscript
def test_a_module_on_rows_is_not_traced(client, table):
    with pytest.raises(embedps.InvalidArgument, match="freeze"):
        torch.jit.trace(Everything(client, table.export()).rows, torch.tensor([1]))


def test_text_and_lists_work_as_before(client, table):
    live = et.EmbeddingCollection(client.features({"words": Feature(table, "mean", salt="w")}))
    live({"words": [["a", "b"]]})
    batch = {"words": [["a", "c"], ["b", "a"]]}
    torch.testing.assert_close(et.freeze(live)(batch), in_eval(live, batch))


@pytest.mark.parametrize("capacity", [None, 500])
def test_a_converted_model_freezes_to_its_plain_twin(client, capacity):
    frozen, (ids, history, _) = et.freeze(converted(Ranker(), client, capacity=capacity)), batches(1)[0]

    torch.testing.assert_close(frozen(ids, history), Ranker()(ids, history))
    exported = torch.export.export(frozen, (ids, history)).module()
    torch.testing.assert_close(exported(ids, history), Ranker()(ids, history))
    if capacity is None:
        with pytest.raises(IndexError):
            frozen(ids + 100, history)


def test_an_empty_table_and_ids_in_even_steps(client, table):
    module, ids = et.Embedding(table), torch.arange(400) * 211 * 2**32
    assert not et.freeze(module)(ids).any()
    module(ids)
    torch.testing.assert_close(et.freeze(module)(ids), in_eval(module, ids))


def test_with_follow_its_rows_follow_and_otherwise_they_stay(live, table):
    still, following = et.freeze(live), et.freeze(live, follow=0.01)
    table.put([1, 777], 9.0)

    wait_until(lambda: (following.rows(torch.tensor([1, 777])) == 9).all())
    assert not (still.rows(torch.tensor([1, 777])) == 9).any()
    with pytest.raises(embedps.InvalidArgument, match="freeze"):
        torch.export.export(following.rows, (torch.tensor([1]),), strict=False)
    # Strict tracing, the default of torch 2.6, gives up before it reaches our refusal.
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.export.export(following.rows, (torch.tensor([1]),), strict=True)


@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [
        (".pt2", "float32"),
        pytest.param(".pt2", "int8", marks=pytest.mark.slow),
        *(pytest.param(".onnx", each, marks=pytest.mark.slow) for each in ("float32", "float16", "int8")),
    ],
)
def test_exported_it_runs_on_any_batch_without_embedps(live, tmp_path, monkeypatch, suffix, dtype):
    # Or ONNX Runtime reports to its makers.
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    frozen, path = et.freeze(live, dtype=dtype), tmp_path / f"model{suffix}"
    batch, flat, offsets = (torch.export.Dim(name, min=4, max=10**6) for name in ("batch", "flat", "offsets"))
    shapes = {0: batch}, {0: flat}, {0: offsets}, {0: flat}
    if suffix == ".onnx":
        torch.onnx.export(frozen, inputs(6), path, dynamic_shapes=shapes, dynamo=True)
    else:
        torch.export.save(torch.export.export(frozen, inputs(6), dynamic_shapes=shapes), path)
    reference = live if dtype == "float32" else frozen
    cases = [(given, in_eval(reference, *given)) for given in (inputs(4, 1), inputs(70, 2))]
    torch.save(cases, tmp_path / "cases")

    command = [sys.executable, "-P", Path(__file__).with_name("run_exported.py"), path, tmp_path / "cases"]
    assert subprocess.check_output(command, text=True) == "2 equal\n"


def test_what_a_copy_would_lose_or_share_is_refused_by_name(live, table):
    class Scaled(et.Embedding):
        def forward(self, ids):
            return 8 * super().forward(ids)

    with pytest.raises(embedps.InvalidArgument, match="'0' has a forward of its own"):
        et.freeze(nn.Sequential(Scaled(table)))
    for name, function in (("encode", lambda ids: live.rows(ids)), ("forward", torch.compile(live.forward))):
        setattr(live, name, function)
        with pytest.raises(embedps.InvalidArgument, match=f"'{name}' is a function"):
            et.freeze(live)
        delattr(live, name)


def test_a_model_may_hold_its_optimizer_activations_and_attributes(live):
    ids = torch.tensor([1, 2])
    live.optimizer, live.last, live.rows.scale = et.SparseOptimizer(live), [live.rows(ids)], 3
    live.rows.register_forward_hook(lambda module, _, rows: module.scale * rows)
    frozen = et.freeze(live).bfloat16()

    assert torch.equal(frozen.rows(ids), live.rows(ids))
    assert (frozen.optimizer, frozen.rows.embedding_dim, frozen.rows.padding_idx) == (None, 5, -1)
