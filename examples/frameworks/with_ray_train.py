"""A matrix factorization that was written for plain PyTorch, trained on tables by Ray Train's workers.

    python examples/frameworks/with_ray_train.py --folder /shared/run

Run it on a node of your Ray cluster, which needs `ray[train]`, and give a folder that all its nodes see. It
uses the embedps cluster at EMBEDPS_ADDRESS, which has a Ray of its own. The ratings are generated. If a
worker is lost, all go back to the last epoch's dense weights and rows.
"""

import argparse
from pathlib import Path

import ray
import ray.train
import ray.train.torch
import torch
from torch import Tensor, nn

import embedps
import embedps.torch as et

USERS, ITEMS, DIM, STEPS, BATCH = 300, 200, 4, 50, 512


class Factorization(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, DIM), nn.Embedding(ITEMS, DIM)
        self.mean = nn.Parameter(torch.zeros(()))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.mean + (self.users(users) * self.items(items)).sum(1) / DIM


def train_on_a_worker(config: dict) -> None:
    rank, file = ray.train.get_context().get_world_rank(), Path(config["folder"]) / "model.pt"
    torch.manual_seed(0)
    truth, plain = Factorization().requires_grad_(False), Factorization()
    with config["client"] as client:
        # Every worker converts. The first to finish gives the tables their weights.
        model = et.convert(plain, client, optimizer=embedps.optim.Adagrad(0.5), prefix="factorization.")
        model = ray.train.torch.prepare_model(model)
        optimizer = et.CombinedOptimizer(torch.optim.SGD(model.parameters(), 0.1), et.SparseOptimizer(model))
        if rank == 0 and not file.exists():
            et.save({"epochs": 0}, file, model)
        done = et.load(file, model)["epochs"]
        for epoch in range(done, config["epochs"]):
            torch.manual_seed(1000 * epoch + rank + 1)
            for _ in range(STEPS):
                users, items = torch.randint(USERS, (BATCH,)), torch.randint(ITEMS, (BATCH,))
                loss = nn.functional.mse_loss(model(users, items), 3 + truth(users, items))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            et.save({"epochs": epoch + 1}, file, model)
            if rank == 0:
                with (file.parent / "losses.txt").open("a") as losses:
                    print(f"epoch {epoch + 1}: mean squared error {loss.item():.4f}", file=losses)
            ray.train.report({"loss": loss.item()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    folder = options.folder.resolve()
    ray.init("auto")
    with embedps.connect() as client:
        folder.mkdir(parents=True, exist_ok=True)
        ray.train.torch.TorchTrainer(
            train_on_a_worker,
            train_loop_config={"client": client, "folder": str(folder), "epochs": options.epochs},
            scaling_config=ray.train.ScalingConfig(num_workers=options.workers),
            run_config=ray.train.RunConfig(
                storage_path=str(folder), failure_config=ray.train.FailureConfig(3)
            ),
        ).fit()
    print((folder / "losses.txt").read_text(), end="")


if __name__ == "__main__":
    main()
