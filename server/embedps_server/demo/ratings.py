"""Ratings to train on, and a generator of them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ratings:
    """Three columns of equal length: who rated what, and how highly."""

    users: NDArray[np.int64]
    items: NDArray[np.int64]
    scores: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: slice | NDArray[np.int64]) -> "Ratings":
        return Ratings(self.users[chosen], self.items[chosen], self.scores[chosen])

    def split(self, rng: np.random.Generator) -> tuple["Ratings", "Ratings"]:
        """Nine tenths to train on, and a random tenth held out."""
        order, held_out = rng.permutation(len(self)), len(self) // 10
        return self[order[held_out:]], self[order[:held_out]]


def generate_ratings(
    rng: np.random.Generator, count: int = 60_000, users: int = 800, items: int = 2_000
) -> Ratings:
    """Half-star ratings from hidden biases and tastes, plus noise. A few items get most of them."""
    popularity = 1 / (np.arange(items) + 10)
    user = rng.integers(users, size=count)
    item = rng.choice(items, size=count, p=popularity / popularity.sum())
    bias = rng.normal(0, 0.4, users)[user] + rng.normal(0, 0.4, items)[item]
    taste = (rng.normal(0, 0.6, (users, 4))[user] * rng.normal(0, 0.6, (items, 4))[item]).sum(axis=1)
    stars = 3.3 + bias + taste + rng.normal(0, 0.4, count)
    return Ratings(user, item, np.clip(np.round(stars * 2) / 2, 0.5, 5))
