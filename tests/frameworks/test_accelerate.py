"""accelerate trains and saves a converted model as it does its twin."""

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import embedps.torch as et
from tests.support.framework_runs import loader, under_accelerate
from tests.support.plain_models import Ranker, assert_same_weights, converted, weights_of
from tests.support.torch_twins import assert_close, new_table, our_model

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-5), ("bf16", 1e-3)])
def test_clipping_accumulation_and_a_scheduler(client, precision, tolerance):
    ours, theirs = converted(Ranker(), client), Ranker()
    for model in (ours, theirs):
        under_accelerate(model, loader(), mixed_precision=precision)

    assert_same_weights(ours, theirs, tolerance)
    assert not torch.equal(weights_of(ours)["biases.0.weight"], Ranker().biases[0].weight)


def test_a_scaler_skips_the_same_steps(client):
    """accelerate makes one only for a GPU, so it is given one for the CPU."""
    ours, theirs, scales = converted(Ranker(), client), Ranker(), []
    for model in (ours, theirs):
        accelerator = Accelerator(cpu=True, mixed_precision="fp16", gradient_accumulation_steps=2)
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 2.0**18)
        scales.append(under_accelerate(model, loader(16), accelerator).scaler.get_scale())

    assert 2**10 < scales[0] == scales[1] < 2**18
    assert_same_weights(ours, theirs, 1e-3)


@pytest.mark.parametrize("with_hooks", [False, True])
def test_its_saved_state_brings_the_rows_back_with_hooks_and_warns_without(client, tmp_path, with_hooks):
    model = converted(Ranker(), client)
    accelerator = under_accelerate(model, loader(2))
    if with_hooks:
        accelerator.register_save_state_pre_hook(
            lambda _, __, folder: et.save({}, f"{folder}/rows.pt", model)
        )
        accelerator.register_load_state_pre_hook(lambda _, folder: et.load(f"{folder}/rows.pt", model))
    accelerator.save_state(tmp_path)
    saved = weights_of(model)
    under_accelerate(model, loader(2))

    if with_hooks:
        accelerator.load_state(tmp_path)
        assert_close(weights_of(model), saved, 0)
    else:
        with pytest.warns(RuntimeWarning, match="have been trained since"):
            accelerator.load_state(tmp_path)


def test_safetensors_takes_a_state_dict(client, tmp_path):
    model = our_model(new_table(client))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model")

    assert not model.load_state_dict(safetensors.torch.load_file(tmp_path / "model")).missing_keys
