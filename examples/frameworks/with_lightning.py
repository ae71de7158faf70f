"""A DeepFM that was written for plain PyTorch, trained on tables by Lightning, on generated clicks.

    python examples/frameworks/with_lightning.py --folder run

It uses the cluster at EMBEDPS_ADDRESS. Run it again with more --epochs to go on from its last checkpoint.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import embedps
import embedps.torch as et
from embedps.lightning import TableCheckpoints

FIELDS, IDS, DIM = 8, 200, 8


def clicks(count: int, seed: int) -> TensorDataset:
    """Each id makes a click more or less likely, by a hidden amount."""
    effects = torch.randn(FIELDS, IDS, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(IDS, (count, FIELDS), generator=random)
    return TensorDataset(ids, effects[range(FIELDS), ids].sum(1).sigmoid().bernoulli(generator=random))


class DeepFM(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ModuleList(nn.Embedding(IDS, 1) for _ in range(FIELDS))
        self.factors = nn.ModuleList(nn.Embedding(IDS, DIM) for _ in range(FIELDS))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.01)
        self.deep = nn.Sequential(nn.Flatten(), nn.Linear(FIELDS * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids: Tensor) -> Tensor:
        linear = sum(weight(ids[:, field]) for field, weight in enumerate(self.weights))
        rows = torch.stack([factor(ids[:, field]) for field, factor in enumerate(self.factors)], 1)
        pairs = (rows.sum(1) ** 2 - (rows**2).sum(1)).sum(1, keepdim=True) / 2
        return (linear + pairs + self.deep(rows)).squeeze(1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("held-out log loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return et.CombinedOptimizer(torch.optim.Adam(self.parameters()), et.SparseOptimizer(self))


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="for Lightning's checkpoints")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args(arguments)
    lightning.seed_everything(0, verbose=False)
    with embedps.connect() as client:
        optimizer = embedps.optim.Adagrad(0.1, initial_accumulator_value=1e-4)
        model = et.convert(DeepFM(), client, optimizer=optimizer, prefix="deepfm.")
        trainer = lightning.Trainer(
            max_epochs=options.epochs,
            gradient_clip_val=1.0,
            callbacks=[
                TableCheckpoints(),
                ModelCheckpoint(options.folder, "last", enable_version_counter=False),
            ],
            logger=False,
        )
        last = options.folder / "last.ckpt"
        trainer.fit(model, DataLoader(clicks(30_000, 1), 512), ckpt_path=last if last.exists() else None)
        return trainer.validate(model, DataLoader(clicks(5000, 2), 512))[0]["held-out log loss"]


if __name__ == "__main__":
    main()
