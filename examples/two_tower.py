"""A two-tower recommender on a file of ratings, compared with recommending the most rated films.

    python examples/two_tower.py ml-latest-small/ratings.csv --room 0.5

It reads what `psctl demo` reads, and uses the cluster at EMBEDPS_ADDRESS. The latest fifth of each user's
ratings is held out, or a random fifth if they have no times. Recall@20 is the share of those films among 20
recommendations that the user had not rated before, averaged over users.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import embedps
from embedps import Feature
from embedps.torch import EmbeddingCollection, SparseOptimizer, freeze
from embedps_server.readers.ratings import read_ratings

DIM, HISTORY, BATCH, TOP = 32, 10, 256, 20
PADDING = -1


def read_users(path: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each user's films in order of time: those to train on, and those held out."""
    ratings, columns = read_ratings(path)
    when = "no times" if ratings.times is None else f"column {columns.time + 1} as the time"
    print(f"{path}: {columns}; {when}")
    users, films = ratings.users, ratings.items
    times = np.zeros(len(films)) if ratings.times is None else ratings.times
    # Files are sorted by film, and a model could learn that order from ratings made in the same second.
    order = np.lexsort((embedps.hash_ids(films ^ users), times, users))
    by_user = np.split(films[order], np.flatnonzero(np.diff(users[order])) + 1)
    splits = [np.split(each, [len(each) * 4 // 5]) for each in by_user if len(each) >= 5]
    return [past for past, _ in splits], [future for _, future in splits]


def windows(films: np.ndarray) -> np.ndarray:
    """For each film but the first, the HISTORY films before it, and then itself."""
    padded = np.concatenate([np.full(HISTORY - 1, PADDING), films])
    return np.lib.stride_tricks.sliding_window_view(padded, HISTORY + 1)


class TwoTower(nn.Module):
    """A user is the mean of the films that they rated last. Both towers read one table."""

    def __init__(self, client: embedps.Client, table: embedps.Table) -> None:
        super().__init__()
        features = {"history": Feature(table, pooling="mean", padding_id=PADDING), "films": Feature(table)}
        self.embeddings = EmbeddingCollection(client.features(features))
        self.user = nn.Linear(DIM, DIM)

    def forward(self, history: Tensor, films: Tensor) -> Tensor:
        """Every user's score for every film."""
        found = self.embeddings({"history": history, "films": films})
        return (found["history"] + self.user(found["history"])) @ found["films"].T


def train(model: TwoTower, past: list[np.ndarray], epochs: int) -> None:
    examples = torch.tensor(np.concatenate([windows(films) for films in past]))
    _, film, counts = examples[:, -1].unique(return_inverse=True, return_counts=True)
    log_counts = counts.log()[film]
    dense, sparse = torch.optim.Adam(model.parameters(), 1e-3), SparseOptimizer(model)
    for _ in range(epochs):
        for batch in torch.randperm(len(examples)).split(BATCH):
            # The batch's other films are the negatives; popular ones are drawn more often, so count less.
            scores = model(examples[batch, :-1], examples[batch, -1]) - log_counts[batch]
            nn.functional.cross_entropy(scores, torch.arange(len(batch))).backward()
            dense.step()
            sparse.step()
            model.zero_grad()


def recall(scores: np.ndarray, films: np.ndarray, past: list[np.ndarray], future: list[np.ndarray]) -> float:
    shares = []
    for own, seen, wanted in zip(scores, past, future, strict=True):
        best = np.argsort(np.where(np.isin(films, seen), np.inf, -own))[:TOP]
        shares.append(np.isin(wanted, films[best]).mean())
    return float(np.mean(shares))


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--table", default="films", help="must not hold rows yet")
    parser.add_argument("--room", type=float, default=2, help="the table's capacity, as a share of all films")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--dtype", choices=["float32", "float16", "int8"], default="float32", help="to serve in"
    )
    options = parser.parse_args(arguments)
    try:
        past, future = read_users(options.ratings)
    except embedps.InvalidArgument as error:
        parser.error(str(error))
    if not past:
        parser.error(f"{options.ratings}: expected a user with at least 5 ratings")
    films, counts = np.unique(np.concatenate(past), return_counts=True)

    with embedps.connect() as client:
        capacity = int(options.room * len(films))
        table = client.create_table(
            options.table,
            DIM,
            capacity,
            optimizer=embedps.optim.Adagrad(0.1, initial_accumulator_value=1e-5),
            seed=options.seed,
        )
        if len(table):
            parser.error(f"table {table.name!r} holds rows already; drop it, or name another with --table")
        torch.manual_seed(options.seed)
        model = TwoTower(client, table)
        train(model, past, options.epochs)
        latest = np.stack([windows(each)[-1, 1:] for each in past])
        scores = freeze(model, dtype=options.dtype)(torch.tensor(latest), torch.tensor(films)).numpy()
        stats = table.stats()

    ours = recall(scores, films, past, future)
    popular = recall(np.broadcast_to(counts, scores.shape), films, past, future)
    print(f"{stats.rows:,} of {len(films):,} films resident, after {stats.evictions:,} evictions")
    print(f"recall@{TOP}: {ours:.4f}; of the most rated films: {popular:.4f}")
    return ours, popular


if __name__ == "__main__":
    main()
