"""Biased matrix factorisation, with every learned number in the cluster."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import embedps
from embedps import init, optim
from embedps_server.readers.ratings import Ratings

FACTORS = 32
LEARNING_RATE = 0.05
L2 = 0.1
_PREDICTION_BATCH = 65_536


class MatrixFactorisation:
    """Predicts `mean + spread * (user bias + item bias + user factors . item factors)`.

    A row holds the bias, then the factors. Scores are standardised, so any rating scale trains alike.
    """

    def __init__(
        self, client: embedps.Client, scores: NDArray[np.float64], capacity: int, seed: int, **options: Any
    ) -> None:
        self.mean = float(scores.mean())
        self._spread = float(scores.std()) or 1.0
        self._range = scores.min(), scores.max()
        self.tables = {
            name: client.create_table(
                name,
                dim=1 + FACTORS,
                capacity=capacity,
                optimizer=optim.Adagrad(lr=LEARNING_RATE),
                initializer=init.Normal(0.0, 0.05),
                seed=2 * seed + position,
                **options,
            )
            for position, name in enumerate(("users", "items"))
        }
        self._features = client.features({name: embedps.Feature(name) for name in self.tables})

    def train_step(self, batch: Ratings) -> None:
        """One lookup and one push, for the squared error plus an L2 penalty."""
        lookup = self._features.lookup({"users": batch.users, "items": batch.items})
        users, items = lookup.embeddings["users"], lookup.embeddings["items"]
        target = ((batch.scores - self.mean) / self._spread).astype(np.float32)
        error = _score(users, items) - target
        gradients = {"users": _gradient(error, users, items), "items": _gradient(error, items, users)}
        self._features.push_gradient(lookup, gradients)

    def predict(self, ratings: Ratings) -> NDArray[np.float64]:
        """The predicted scores. An id that is unknown or was evicted reads as zeros."""
        scores = np.empty(len(ratings))
        for start in range(0, len(ratings), _PREDICTION_BATCH):
            batch = slice(start, start + _PREDICTION_BATCH)
            ids = {"users": ratings.users[batch], "items": ratings.items[batch]}
            rows = self._features.lookup(ids, train=False).embeddings
            scores[batch] = _score(rows["users"], rows["items"])
        return np.clip(self.mean + self._spread * scores, *self._range)


def _score(users: NDArray[Any], items: NDArray[Any]) -> NDArray[Any]:
    return users[:, 0] + items[:, 0] + np.einsum("nf,nf->n", users[:, 1:], items[:, 1:])


def _gradient(error: NDArray[Any], own: NDArray[Any], other: NDArray[Any]) -> NDArray[Any]:
    gradient = error[:, None] * other
    gradient[:, 0] = error
    return gradient + L2 * own
