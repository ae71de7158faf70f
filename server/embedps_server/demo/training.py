"""One run of the demo: plan it, train, and measure."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import embedps
from embedps_server.demo.model import MatrixFactorisation
from embedps_server.readers.ratings import Ratings

BATCH_SIZE = 1024
EPOCHS = 15
STEP_BUDGET = 3000  # unless epochs are asked for, small batches or a large file get fewer of them


@dataclass(frozen=True)
class TrainingPlan:
    train: Ratings
    held_out: Ratings
    capacity: int  # of each table
    batch_size: int
    epochs: int
    seed: int

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(len(self.train) / self.batch_size)


@dataclass(frozen=True)
class Report:
    """What `psctl demo --json` prints. Rows and evictions are summed over both tables."""

    rmse: float
    baseline_rmse: float
    train_ratings: int
    held_out_ratings: int
    epochs: int
    batch_size: int
    rows_per_shard: list[int]
    evictions: int
    ids_per_second: int
    train_seconds: float


def plan_training(
    ratings: Ratings, shards: int, capacity: int | None, epochs: int | None, seed: int
) -> TrainingPlan:
    """Split the ratings and size the batches. It needs no cluster, so mistakes show before one starts."""
    train, held_out = ratings.split(np.random.default_rng(seed))
    if capacity is None:  # memory is taken only as rows arrive
        capacity = shards * max(BATCH_SIZE, len(np.unique(train.users)), len(np.unique(train.items)))
    if capacity < shards:
        raise embedps.InvalidArgument(
            f"--capacity: expected at least {shards}, a row per shard, got {capacity}"
        )
    # A whole batch's ids may fall on one shard, and a call cannot need more rows than that holds.
    batch_size = min(BATCH_SIZE, capacity // shards)
    if epochs is None:
        epochs = max(1, min(EPOCHS, STEP_BUDGET * batch_size // len(train)))
    return TrainingPlan(train, held_out, capacity, batch_size, epochs, seed)


def run_training(
    client: embedps.Client,
    plan: TrainingPlan,
    on_step: Callable[[], None] = lambda: None,
    **table_options: Any,
) -> Report:
    """Create the tables `users` and `items`, train them, and score the held-out ratings."""
    train, held_out = plan.train, plan.held_out
    model = MatrixFactorisation(client, train.scores, plan.capacity, plan.seed, **table_options)
    rng = np.random.default_rng(plan.seed)
    started = time.perf_counter()
    for _ in range(plan.epochs):
        shuffled = train[rng.permutation(len(train))]
        for start in range(0, len(train), plan.batch_size):
            model.train_step(shuffled[start : start + plan.batch_size])
            on_step()
    seconds = time.perf_counter() - started
    users, items = (table.stats() for table in model.tables.values())
    return Report(
        rmse=_rmse(model.predict(held_out) - held_out.scores),
        baseline_rmse=_rmse(model.mean - held_out.scores),
        train_ratings=len(train),
        held_out_ratings=len(held_out),
        epochs=plan.epochs,
        batch_size=plan.batch_size,
        rows_per_shard=[a.rows + b.rows for a, b in zip(users.shards, items.shards, strict=True)],
        evictions=users.evictions + items.evictions,
        ids_per_second=round(2 * len(train) * plan.epochs / seconds),
        train_seconds=round(seconds, 3),
    )


def _rmse(errors: NDArray[Any]) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))
