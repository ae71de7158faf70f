"""A click model on Criteo's or Avazu's logs.

    torchrun --nproc-per-node 2 examples/click.py train.txt --folder run

The file may have tabs or commas, and may be gzipped. With a header, "label" or "click" is the label, "I1" and
so on are counts, "id" is skipped and the rest are categories. Without one, it has Criteo's layout: the label,
13 counts and 26 categories. Its last tenth, or last million lines, is held out.

It uses the cluster at EMBEDPS_ADDRESS, and also runs under plain `python`. Run it again to go on from its
latest checkpoint, on any number of ranks and shards.
"""

import argparse
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.distributed as dist
from pyarrow import csv
from torch import Tensor, nn

import embedps
import embedps.torch as et

CRITEO = ["label", *(f"i{number}" for number in range(1, 14)), *(f"c{number}" for number in range(1, 27))]
DIM = 16


class ClickLog:
    """Reads the file through once, and raises ValueError if any line is wrong."""

    def __init__(self, path: Path, needs_labels: bool = True) -> None:
        self.path = path
        with pa.input_stream(path) as file:
            first = file.read(1 << 16).decode("utf-8-sig").lstrip("\r\n").partition("\n")[0]
        self.delimiter = "\t" if "\t" in first else ","
        cells = [cell.strip('"\r ').lower() for cell in first.split(self.delimiter)]
        self.label = next((name for name in ("label", "click") if name in cells), None)
        # A file to score may lack the label. Both Criteo's and Avazu's have a "C1".
        self.has_header = self.label is not None or (not needs_labels and "c1" in cells)
        if self.has_header:
            self.names = cells
        elif len(cells) == len(CRITEO):
            self.label, self.names = "label", CRITEO
        elif len(cells) == len(CRITEO) - 1 and not needs_labels:
            self.names = CRITEO[1:]
        else:
            raise ValueError(
                f"expected a header with 'label' or 'click', or Criteo's 40 columns, got {first[:80]!r}"
            )
        self.counts = [name for name in self.names if re.fullmatch(r"i\d+", name)]
        # A column without a name is an index that pandas wrote.
        self.categories = [name for name in self.names if name not in (self.label, "id", "", *self.counts)]
        if not self.categories or len(set(self.names)) < len(self.names):
            raise ValueError(
                f"expected columns with different names and a category among them, got {self.names}"
            )
        self.lines = 0
        for block in self.blocks():
            labels = self.labels(block)
            if (odd := np.flatnonzero((labels != 0) & (labels != 1))).size:
                raise ValueError(
                    f"row {self.lines + odd[0] + 1}: expected a label of 0 or 1, got {labels[odd[0]]}"
                )
            if any(pc.any(pc.invert(pc.is_finite(block[name]))).as_py() for name in self.counts):
                raise ValueError("expected finite counts")
            self.lines += len(block)

    def labels(self, rows: pa.Table | pa.RecordBatch) -> np.ndarray:
        return np.array(rows[self.label]) if self.label else np.zeros(len(rows), np.float32)

    def blocks(self) -> Iterator[pa.RecordBatch]:
        types = dict.fromkeys(filter(None, [self.label, *self.counts]), pa.float32())
        types |= dict.fromkeys(self.categories, pa.string())
        return csv.open_csv(
            pa.input_stream(self.path),
            csv.ReadOptions(column_names=self.names, skip_rows=self.has_header, use_threads=False),
            csv.ParseOptions(delimiter=self.delimiter),
            csv.ConvertOptions(column_types=types, include_columns=list(types)),
        )

    def batches(self, start: int, stop: int, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Counts, ids and labels of these rows. An empty cell is a count of 0, or an id of its own."""
        held, end = [], 0
        for block in self.blocks():
            end += len(block)
            held = [*held, block] if end > start else []
            while start < stop and end >= (last := min(start + size, stop)):
                rows = pa.Table.from_batches(held)
                rows = rows.slice(len(rows) - (end - start))
                yield self.tensors(rows.slice(0, last - start))
                held, start = rows.slice(last - start).to_batches(), last
            if start >= stop:
                return

    def tensors(self, rows: pa.Table) -> tuple[Tensor, Tensor, Tensor]:
        counts = (
            np.array([rows[name].fill_null(0) for name in self.counts], np.float32).reshape(-1, len(rows)).T
        )
        # The salt keeps the columns apart in their one table.
        ids = np.stack([embedps.hash_ids(rows[name], salt=name) for name in self.categories], 1)
        labels = self.labels(rows)
        return torch.tensor(counts).clamp(min=0).log1p(), torch.tensor(ids), torch.tensor(labels)


class ClickModel(nn.Module):
    def __init__(self, table: embedps.Table, log: ClickLog) -> None:
        super().__init__()
        self.categories = et.Embedding(table)
        width = len(log.counts) + DIM * len(log.categories)
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        return self.layers(torch.cat([counts, self.categories(ids).flatten(1)], 1)).squeeze(1)


@torch.no_grad()
def logits_and_labels(model: ClickModel, log: ClickLog, start: int) -> tuple[Tensor, Tensor]:
    pairs = [(model(counts, ids), labels) for counts, ids, labels in log.batches(start, log.lines, 4096)]
    return tuple(map(torch.cat, zip(*pairs, strict=True)))


def auc(logits: Tensor, labels: Tensor) -> float:
    """How often a click scores above another line, with ties as half. NaN unless there are both."""
    others, clicks = logits[labels == 0].sort().values, logits[labels == 1]
    below = torch.searchsorted(others, clicks) + torch.searchsorted(others, clicks, right=True)
    return (below.double().mean() / 2 / len(others)).item()


def train(table: embedps.Table, log: ClickLog, options: argparse.Namespace) -> tuple[ClickModel, int]:
    """Returns the model, and where the held-out rows start."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model, file = ClickModel(table, log), options.folder / "model.pt"
    dense = torch.optim.Adagrad(model.parameters(), 0.02, initial_accumulator_value=1e-3)
    optimizer = et.CombinedOptimizer(dense, et.SparseOptimizer(model))

    def save(step: int, row: int) -> None:
        et.save({"optimizer": optimizer.state_dict(), "step": step, "row": row}, file, model)

    if rank == 0 and not file.exists():
        options.folder.mkdir(parents=True, exist_ok=True)
        save(0, 0)
    # Rows may have been trained since that file was saved. They go back to it too.
    state = et.load(file, model)
    optimizer.load_state_dict(state["optimizer"])
    step, row, held_out = state["step"], state["row"], log.lines - min(log.lines // 10, 1_000_000)
    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    steps_left = None if options.stop_at is None else max(options.stop_at - step, 0)
    for batch in itertools.islice(log.batches(row, held_out, options.batch_size), steps_left):
        counts, ids, labels = (each[rank::ranks] for each in batch)
        losses = nn.functional.binary_cross_entropy_with_logits(
            parallel(counts, ids), labels, reduction="none"
        )
        # The ranks' average is then the batch's mean, even if the last batch does not split evenly.
        loss = losses.sum() * ranks / len(batch[0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step, row = step + 1, row + len(batch[0])
        if step % options.checkpoint_every == 0:
            save(step, row)
            if rank == 0:
                print(f"step {step}: loss {loss.item():.4f}, {len(table):,} rows", flush=True)
    if step % options.checkpoint_every and step != state["step"]:
        save(step, row)
    return model, held_out


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folder", type=Path, required=True, help="for the dense model; all ranks read it")
    parser.add_argument("--predict", type=Path, help="score this file into FOLDER/predictions.txt")
    parser.add_argument("--table", default="clicks")
    parser.add_argument("--capacity", type=int, default=10_000_000)
    parser.add_argument("--batch-size", type=int, default=1024, help="for all ranks together")
    parser.add_argument("--checkpoint-every", type=int, default=1000, metavar="STEPS")
    parser.add_argument("--stop-at", type=int, metavar="STEP")
    options = parser.parse_args(arguments)
    if min(options.batch_size, options.checkpoint_every) < 1:
        parser.error("--batch-size and --checkpoint-every must be positive")

    def read(path: Path, least_lines: int, needs_labels: bool = True) -> ClickLog:
        try:
            if (log := ClickLog(path, needs_labels)).lines < least_lines:
                raise ValueError(f"expected at least {least_lines} rows, found {log.lines}")
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")
        return log

    log, unseen = read(options.data, 10), options.predict and read(options.predict, 1, False)
    if unseen and (unseen.counts, unseen.categories) != (log.counts, log.categories):
        parser.error(f"{options.predict}: expected the columns of {options.data}")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with embedps.connect() as client:
        optimizer = embedps.optim.Adagrad(0.1, initial_accumulator_value=1e-3)
        table = client.create_table(options.table, DIM, options.capacity, optimizer=optimizer)
        if len(table) and not (options.folder / "model.pt").exists():
            parser.error(
                f"table {table.name!r} holds another run's rows; drop it, or name another with --table"
            )
        model, held_out = train(table, log, options)
        if not dist.is_initialized() or dist.get_rank() == 0:
            logits, labels = logits_and_labels(model, log, held_out)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
            print(f"{len(labels):,} held-out rows: log loss {loss:.4f}, AUC {auc(logits, labels):.4f}")
            if unseen:
                np.savetxt(
                    options.folder / "predictions.txt",
                    logits_and_labels(model, unseen, 0)[0].sigmoid(),
                    "%.8f",
                )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
