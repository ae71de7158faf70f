"""Lightning trains a converted model as it trains its twin, and its checkpoints hold the rows."""

import signal
import subprocess
import sys
import warnings

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm

import embedps
import embedps.torch as et
from embedps.lightning import TableCheckpoints
from embedps_server.config import Security
from tests.support.framework_runs import Automatic, Manual, loader, trainer
from tests.support.plain_models import (
    MAX_NORM,
    Ranker,
    adagrad,
    assert_same_weights,
    converted,
    optimizer_of,
    weights_of,
)
from tests.support.servers import Servers
from tests.support.torch_twins import assert_close

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

OPTIONS = {
    "plain": dict,
    "norm": lambda: {"gradient_clip_val": MAX_NORM, "accumulate_grad_batches": 3},
    "value": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "bf16-mixed": lambda: {"precision": "bf16-mixed", "gradient_clip_val": MAX_NORM},
    "a scaler that overflows": lambda: {
        "plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**17))],
        "gradient_clip_val": MAX_NORM,
    },
    "anomalies": lambda: {"detect_anomaly": True, "max_steps": 2},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_automatic_optimization(client, options):
    ours, theirs = converted(Ranker(), client), Ranker()
    for model in (ours, theirs):
        trainer(**OPTIONS[options]()).fit(Automatic(model), loader(), loader(2))

    # In 16 bits, a difference in the last place of a row can round an activation the other way.
    assert_same_weights(ours, theirs, 1e-3 if "mixed" in options or "scaler" in options else 1e-5)
    assert not torch.equal(weights_of(ours)["biases.0.weight"], Ranker().biases[0].weight)


def test_a_spawned_rank_hands_its_weights_back(client, tmp_path):
    ours, theirs = converted(Ranker(), client), Ranker()
    spawning = trainer(
        strategy="ddp_spawn", devices=1, callbacks=[TableCheckpoints()], default_root_dir=tmp_path
    )
    spawning.fit(Automatic(ours), loader())
    trainer().fit(Automatic(theirs), loader())

    assert_same_weights(ours, theirs)
    assert client.checkpoints() == []


def test_manual_optimization(client):
    ours, theirs = converted(Ranker(), client), Ranker()
    for model in (ours, theirs):
        trainer().fit(Manual(model), loader())

    assert_same_weights(ours, theirs)


def test_a_compiled_module_and_one_in_bfloat16(client):
    ours, theirs, narrow = (
        converted(Ranker(), client),
        Ranker(),
        converted(Ranker(), client, prefix="narrow."),
    )
    trainer().fit(torch.compile(Automatic(ours), backend="aot_eager"), loader())
    trainer().fit(Automatic(theirs), loader())
    trainer(precision="bf16-true").fit(Automatic(narrow), loader())

    assert_same_weights(ours, theirs)
    assert_same_weights(narrow, theirs, 0.05)


def test_a_sparse_optimizer_by_itself_is_clipped(client):
    table = client.create_table("t", 1, 10, optimizer=embedps.optim.SGD(1), initializer="zeros")

    class Clipped(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.rows, self.automatic_optimization = et.Embedding(table), False

        def training_step(self, ids):
            self.manual_backward(100 * self.rows(ids).sum())
            self.clip_gradients(self.optimizers(), 1.0, "norm")
            self.optimizers().step()

        def configure_optimizers(self):
            return et.SparseOptimizer(self)

    trainer(max_epochs=1).fit(Clipped(), [torch.tensor([1])])

    assert table[1].item() == pytest.approx(-1)


def test_toggling_freezes_the_tables_and_norms_and_rates_are_logged(client, tmp_path):
    class Alternating(Automatic):
        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                self.manual_backward(super().training_step(batch))
                norms.append(grad_norm(self, 2)["grad_2.0_norm_total"])
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            layers = self.model.layers
            embeddings = torch.nn.ModuleList(each for each in self.model.children() if each is not layers)
            return adagrad(layers.parameters()), optimizer_of(embeddings)

    ours, theirs, norms = converted(Ranker(), client), Ranker(), []
    for model in (theirs, ours):
        module, monitor = Alternating(model), callbacks.LearningRateMonitor()
        module.automatic_optimization = False
        trainer(max_epochs=1, callbacks=[monitor], logger=CSVLogger(tmp_path), log_every_n_steps=1).fit(
            module, loader()
        )

    assert_same_weights(ours, theirs)
    assert_close(norms[:16], norms[16:], 1e-4)
    assert len(monitor.lrs) == 1 + 7


def test_with_only_the_dense_optimizer_there_is_one_warning(client):
    module = Automatic(converted(Ranker(), client), lambda model: adagrad(model.parameters()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer().fit(module, loader())

    assert sum("never trains" in str(each.message) for each in caught) == 1


def saving(folder, **options):
    every = callbacks.ModelCheckpoint(folder, "{epoch}", **options)
    return {"callbacks": [TableCheckpoints(), every], "enable_checkpointing": True, "max_epochs": 4}


_KILLED = """
import os, signal, sys, embedps
from tests.frameworks.test_lightning import Automatic, Ranker, converted, loader, saving, trainer

class Killed(Automatic):
    def on_train_batch_end(self, *_):
        if self.global_step == 21:
            os.kill(os.getpid(), signal.SIGKILL)

model = converted(Ranker(), embedps.connect(sys.argv[1]))
trainer(**saving(sys.argv[2], save_last=True), gradient_clip_val=0.5).fit(Killed(model), loader())
"""


def test_a_run_that_is_killed_and_resumed_ends_as_one_that_was_not(servers, client, tmp_path, pytestconfig):
    unbroken = converted(Ranker(), client, prefix="unbroken.")
    trainer(max_epochs=4, gradient_clip_val=0.5).fit(Automatic(unbroken), loader())
    command = [sys.executable, "-c", _KILLED, servers.address, tmp_path]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, timeout=200).returncode == -signal.SIGKILL

    resumed = converted(Ranker(), client)
    resuming = trainer(**saving(tmp_path, save_last=True), gradient_clip_val=0.5)
    resuming.fit(Automatic(resumed), loader(), ckpt_path="last")

    assert_close(weights_of(resumed), weights_of(unbroken), 0)
    files = [str(tmp_path / name) for name in ("epoch=3.ckpt", "last.ckpt")]
    assert sorted(each.metadata["file"] for each in client.checkpoints()) == files


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_checkpoint_brings_its_rows_and_other_ways_to_load_it_warn(client, tmp_path, weights_only):
    module = Automatic(converted(Ranker(), client))
    # The worst, so that it is not the last.
    run = trainer(**saving(tmp_path, monitor="loss", mode="max", save_weights_only=weights_only))
    run.fit(module, loader(), loader(2))
    best, score = run.checkpoint_callback.best_model_path, run.checkpoint_callback.best_model_score.item()

    with pytest.warns(RuntimeWarning, match="have been trained since"):
        Automatic.load_from_checkpoint(best, model=module.model)
    et.load(best, module)
    assert run.validate(module, loader(2), verbose=False) == [{"loss": pytest.approx(score)}]
    trainer().fit(module, loader())
    assert run.validate(module, loader(2), "best", verbose=False) == [{"loss": pytest.approx(score)}]


def test_the_search_for_a_rate_leaves_rows_and_checkpoints_as_they_were(client, tmp_path):
    module = Automatic(converted(Ranker(), client))
    searching = trainer(callbacks=[TableCheckpoints()], default_root_dir=tmp_path)

    Tuner(searching).lr_find(module, loader(), num_training=8, update_attr=False)

    assert_same_weights(module.model, Ranker(), 0)
    assert client.checkpoints() == []


def test_what_the_callback_cannot_follow_is_refused(client):
    module = Automatic(converted(Ranker(), client))
    with pytest.raises(embedps.InvalidArgument, match="AsyncCheckpointIO"):
        trainer(callbacks=[TableCheckpoints()], plugins=[AsyncCheckpointIO()]).fit(module, loader())
    with pytest.raises(embedps.InvalidArgument, match="StochasticWeightAveraging"):
        trainer(callbacks=[TableCheckpoints(), callbacks.StochasticWeightAveraging(0.1)]).fit(
            module, loader()
        )
    with pytest.raises(embedps.InvalidArgument, match="FSDPStrategy"):
        TableCheckpoints().setup(
            type("T", (), {"strategy": lightning.pytorch.strategies.FSDPStrategy()}), module, "fit"
        )


@pytest.mark.parametrize("ignored", [["model"], ["model", "table"]])
def test_the_token_stays_out_of_a_checkpoint_unless_a_warning_says_otherwise(tmp_path, ignored):
    class WithTable(Automatic):
        def __init__(self, model, table):
            super().__init__(model)
            self.save_hyperparameters(ignore=ignored)

    with (
        Servers(1, security=Security("s3cret")) as servers,
        embedps.connect(servers.address, token="s3cret") as client,
    ):
        model = converted(Ranker(), client)
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer(**saving(tmp_path) | {"max_epochs": 1}).fit(
                WithTable(model, model.history.table), loader(1)
            )

    warned = any("token" in str(each.message) for each in caught)
    assert warned == (b"s3cret" in (tmp_path / "epoch=0.ckpt").read_bytes()) == ("table" not in ignored)
