"""Ratings to train on when the user has none."""

import numpy as np

from embedps_server.readers.ratings import Ratings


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
