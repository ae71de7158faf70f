import hashlib
import math

import numpy as np
import pytest

from embedps import InvalidArgument, init
from tests.support.placement import draws
from tests.support.store import Store

RANDOM = [init.Uniform(-1, 3), init.Normal(1, 2), init.TruncatedNormal(1, 2)]
IDS = [0, 1, -1, 2**63 - 1, -(2**63), *range(2, 500)]


def fresh_rows(initializer, ids, dim=7, seed=7):
    return Store(dim, len(ids), initializer=initializer, seed=seed).train(ids)[0]


def normal_cdf(x):
    return (1 + math.erf((x - 1) / 2 / math.sqrt(2))) / 2


def truncated_cdf(x):
    return (normal_cdf(x) - normal_cdf(-3)) / (normal_cdf(5) - normal_cdf(-3))


@pytest.mark.parametrize(
    ("initializer", "cdf"), list(zip(RANDOM, [lambda x: (x + 1) / 4, normal_cdf, truncated_cdf], strict=True))
)
def test_values_follow_their_distribution_and_are_uncorrelated(initializer, cdf):
    rows = fresh_rows(initializer, range(10_000))
    levels = np.array([cdf(x) for x in np.sort(rows, axis=None).tolist()])
    assert 0 <= levels[0] < levels[-1] <= 1
    # Kolmogorov and Smirnov's test, at one in a thousand.
    assert np.abs(levels - np.linspace(0, 1, rows.size)).max() < 1.95 / math.sqrt(rows.size)
    with_next_id = np.hstack([rows[:-1], rows[1:]])
    assert np.abs(np.corrcoef(with_next_id.T) - np.eye(14)).max() < 0.045


@pytest.mark.parametrize("initializer", RANDOM)
def test_a_row_depends_on_seed_and_id_alone(initializer):
    rows = fresh_rows(initializer, IDS)
    assert np.array_equal(fresh_rows(initializer, IDS[::-1]), rows[::-1])
    crowded = Store(7, capacity=2, initializer=initializer)
    assert np.array_equal([crowded.train([id_])[0][0] for id_ in IDS], rows)
    assert len(np.unique(np.vstack([rows, fresh_rows(initializer, IDS, seed=8)]), axis=0)) == 2 * len(IDS)


@pytest.mark.parametrize(
    ("initializer", "value"), [("zeros", 0), ("ones", 1), (init.Constant(-2.5), -2.5), (init.Normal(3, 0), 3)]
)
def test_constants(initializer, value):
    assert (fresh_rows(initializer, IDS) == value).all()


def test_rows_are_splitmix64_and_the_polar_method():
    for id_ in IDS[:50]:
        stream = draws(7, id_)
        uniform = [-1 + 4 * value for _ in range(4) for value in next(stream)][:7]
        assert np.array_equal(fresh_rows(RANDOM[0], [id_])[0], np.float32(uniform))
        stream, normal = draws(7, id_), []
        while len(normal) < 7:
            x, y = (2 * value - 1 for value in next(stream))
            if 0 < (radius := x * x + y * y) < 1:
                normal += [1 + 2 * value * math.sqrt(-2 * math.log(radius) / radius) for value in (x, y)]
        np.testing.assert_allclose(fresh_rows(RANDOM[1], [id_])[0], normal[:7], atol=1e-6)


@pytest.mark.parametrize(
    ("initializer", "digest"),
    list(zip(RANDOM, ["6a0ce3b09ebc21db", "151b52784972d690", "a68a53a716dd6c94"], strict=True)),
)
def test_the_bits_never_change(initializer, digest):
    """Stored journals are replayed through the initializers."""
    assert hashlib.sha256(fresh_rows(initializer, IDS).tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(init.Uniform, (1, 0)), (init.Normal, (0, -1)), (init.Constant, (math.nan,)), (init.Constant, (1e39,))],
)
def test_impossible_parameters_are_refused(kind, arguments):
    with pytest.raises(InvalidArgument, match=kind.__name__):
        kind(*arguments)
