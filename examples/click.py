"""A click model on Criteo's layout: lines of a label, 13 counts and 26 hex ids, with tabs between.

    torchrun --nproc-per-node 2 examples/click.py train.txt --folder run

It uses the cluster at EMBEDPS_ADDRESS, and also runs under plain `python`. Run it again to go on from its
latest checkpoint, on any number of ranks and shards.
"""

import argparse
import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from pyarrow import csv
from torch import Tensor, nn

import embedps
from embedps.torch import Embedding, SparseOptimizer

COUNTS = [f"I{i}" for i in range(1, 14)]
CATEGORIES = [f"C{i}" for i in range(1, 27)]
TYPES = dict.fromkeys(["label", *COUNTS], pa.float32()) | dict.fromkeys(CATEGORIES, pa.string())
DIM = 16


def batches(path: Path, size: int, skip: int = 0) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Counts (n, 13), ids (n, 26) and labels (n,). An empty cell is a count of 0, or an id of its own."""
    with path.open("rb") as file:
        lines = itertools.islice(filter(bytes.strip, file), skip * size, None)
        while text := b"".join(itertools.islice(lines, size)):
            columns = csv.read_csv(
                io.BytesIO(text),
                csv.ReadOptions(column_names=list(TYPES)),
                csv.ParseOptions(delimiter="\t"),
                csv.ConvertOptions(column_types=TYPES),
            )
            counts = np.stack([columns[name].fill_null(0).to_numpy() for name in COUNTS], 1)
            # The salt keeps the columns apart in their one table.
            ids = np.stack([embedps.hash_ids(columns[name], salt=name) for name in CATEGORIES], 1)
            labels = columns["label"].to_numpy()
            yield torch.tensor(counts).clamp(min=0).log1p(), torch.tensor(ids), torch.tensor(labels)


class ClickModel(nn.Module):
    def __init__(self, table: embedps.Table) -> None:
        super().__init__()
        self.categories = Embedding(table)
        width = len(COUNTS) + DIM * len(CATEGORIES)
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        return self.layers(torch.cat([counts, self.categories(ids).flatten(1)], 1)).squeeze(1)


class Checkpoints:
    """The table's checkpoint is written last, so that its existence says that the dense file is whole."""

    def __init__(self, client: embedps.Client, table: embedps.Table, folder: Path, **parts) -> None:
        self.client, self.table, self.folder, self.parts = client, table, folder, parts
        self.writes = not dist.is_initialized() or dist.get_rank() == 0

    def saved(self) -> list[embedps.Checkpoint]:
        return [each for each in self.client.checkpoints() if each.metadata.get("run") == self.table.name]

    def save(self, step: int) -> None:
        if self.writes:
            name, older = f"{self.table.name}-{step}", self.saved()
            self.folder.mkdir(parents=True, exist_ok=True)
            torch.save(
                {key: part.state_dict() for key, part in self.parts.items()}, self.folder / f"{name}.pt"
            )
            self.client.checkpoint(name, [self.table], {"run": self.table.name, "step": step})
            for each in older:
                self.client.delete_checkpoint(each.name)
                (self.folder / f"{each.name}.pt").unlink(missing_ok=True)
        self.wait()

    def resume(self) -> int:
        """Go back to the latest checkpoint: rows may have been trained since. Returns its step."""
        saved = self.saved()
        self.wait()
        if not saved:
            self.save(0)
            return 0
        for key, state in torch.load(self.folder / f"{saved[-1].name}.pt").items():
            self.parts[key].load_state_dict(state)
        if self.writes:
            self.client.restore(saved[-1].name)
        self.wait()
        return saved[-1].metadata["step"]

    def wait(self) -> None:
        if dist.is_initialized():
            dist.barrier()


def train(client: embedps.Client, options: argparse.Namespace) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    adagrad = {"lr": 0.1, "initial_accumulator_value": 1e-3}
    table = client.create_table(
        options.table, DIM, options.capacity, optimizer=embedps.optim.Adagrad(**adagrad)
    )
    torch.manual_seed(0)
    model = ClickModel(table)
    dense, sparse = torch.optim.Adagrad(model.parameters(), **adagrad), SparseOptimizer(model)
    checkpoints = Checkpoints(client, table, options.folder, model=model, dense=dense, sparse=sparse)
    step = saved_step = checkpoints.resume()
    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    for batch in batches(options.data, options.batch_size, skip=step):
        if step >= options.stop_at:
            break
        counts, ids, labels = (each[rank::ranks] for each in batch)
        losses = nn.functional.binary_cross_entropy_with_logits(
            parallel(counts, ids), labels, reduction="none"
        )
        # The ranks' average is then the batch's mean, even if the last batch does not split evenly.
        loss = losses.sum() * ranks / len(batch[0])
        loss.backward()
        dense.step()
        sparse.step()
        model.zero_grad()
        step += 1
        if step % options.checkpoint_every == 0:
            checkpoints.save(saved_step := step)
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}, {len(table):,} rows", flush=True)
    if step != saved_step:
        checkpoints.save(step)

    if options.predict and rank == 0:
        with torch.no_grad(), (options.folder / "predictions.txt").open("w") as file:
            for counts, ids, _ in batches(options.predict, options.batch_size):
                np.savetxt(file, model(counts, ids).sigmoid(), "%.8f")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folder", type=Path, required=True, help="for the dense model; all ranks read it")
    parser.add_argument("--predict", type=Path, help="score this file into FOLDER/predictions.txt")
    parser.add_argument("--table", default="clicks")
    parser.add_argument("--capacity", type=int, default=10_000_000)
    parser.add_argument("--batch-size", type=int, default=1024, help="for all ranks together")
    parser.add_argument("--checkpoint-every", type=int, default=1000, metavar="STEPS")
    parser.add_argument("--stop-at", type=int, default=float("inf"), metavar="STEP")
    options = parser.parse_args(arguments)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with embedps.connect() as client:
        train(client, options)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
