"""16-bit rows, against NumPy's and torch's rounding and against float32 rows."""

import numpy as np
import pytest
import torch
import xxhash

from embedps import init, optim
from tests.support.store import Store

pytestmark = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
OPTIMIZERS = [
    optim.SGD(0.1, momentum=0.5),
    optim.Adagrad(0.1),
    optim.RowwiseAdagrad(0.1),
    optim.Adam(0.1),
    optim.AdamW(0.1),
    optim.FTRL(0.1, l1=0.01),
]
INITIALIZERS = [
    init.Zeros(),
    init.Constant(0.1),
    init.Uniform(-1, 1),
    init.Normal(0, 1e-5),
    init.TruncatedNormal(),
]


def rounded(values, dtype):
    return torch.tensor(values).to(getattr(torch, dtype)).float().numpy()


def every_value(dtype):
    """Finite, and ascending."""
    values = (
        torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(getattr(torch, dtype)).float().numpy()
    )
    return np.sort(values[np.isfinite(values)])


def neighbours(values, dtype):
    grid = every_value(dtype)
    return grid[np.searchsorted(grid, values, "right") - 1], grid[np.searchsorted(grid, values)]


@pytest.mark.parametrize("dim", [1, 7, 16, 21])
def test_a_put_rounds_to_the_nearest(dtype, dim):
    grid = every_value(dtype)
    ties = grid[:-1] / 2 + grid[1:] / 2
    values = np.concatenate([grid, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    values = np.resize(values, (len(values) // dim + 1, dim))
    store, ids = Store(dim, len(values), value_dtype=dtype), np.arange(len(values))
    store.put(ids, values)

    np.testing.assert_array_equal(store.read(ids).view(np.int32), rounded(values, dtype).view(np.int32))
    assert not store.read([-1]).any()


@pytest.mark.parametrize("initializer", INITIALIZERS, ids=str)
def test_a_new_row_is_float32s_rounded(dtype, initializer):
    narrow, exact = (
        Store(33, 3000, initializer=initializer, value_dtype=each) for each in (dtype, "float32")
    )
    np.testing.assert_array_equal(narrow.train(range(3000))[0], rounded(exact.train(range(3000))[0], dtype))


@pytest.mark.parametrize("dim", [5, 32])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
def test_an_update_is_float32s_rounded_either_way_and_the_state_stays_exact(dtype, optimizer, dim):
    narrow, exact = (Store(dim, 2000, optimizer=optimizer, value_dtype=each) for each in (dtype, "float32"))
    ids, random = np.arange(2000), np.random.default_rng(0)
    for store in (narrow, exact):
        store.train(ids)
        store.erase([7])
    for _ in range(3):
        exact.table.values[:] = narrow.read(ids)
        gradients = random.normal(size=(2000, dim))
        assert narrow.push((ids, gradients, 0)) == exact.push((ids, gradients, 0)) == (1999, 1)

        below, above = neighbours(exact.read(ids), dtype)
        assert ((narrow.read(ids) == below) | (narrow.read(ids) == above)).all()
        np.testing.assert_array_equal(narrow.table.state, exact.table.state)


@pytest.mark.parametrize(("start", "step"), [(1.0, 1e-5), (-300.0, -4e-3), (0.0, 1e-9)])
def test_updates_far_below_the_precision_add_up_on_average(dtype, start, step):
    store, ids = Store(20, 500, value_dtype=dtype), np.arange(500)
    store.put(ids, np.full((500, 20), start))
    for _ in range(1000):
        store.push((ids, np.full((500, 20), step), 0))

    moved = (start - store.read(ids).astype(float)) / (1000 * step)
    assert moved.mean() == pytest.approx(1, abs=0.03)
    np.testing.assert_allclose(moved.mean(0), 1, atol=0.2)


def test_an_update_beyond_the_range_is_left_out(dtype):
    largest = every_value(dtype)[-1]
    store = Store(9, optimizer=optim.SGD(1, momentum=0.5), value_dtype=dtype)
    store.put([1, 2], np.full((2, 9), largest))
    store.push(([1, 2], [[0] * 8 + [-largest / 1024], [largest] * 9], 0))

    assert store.read([1, 2]).tolist() == [[largest] * 9, [0] * 9]
    assert (store.table.counters.overflows, store.table.state[0].any()) == (1, False)


def test_the_bits_do_not_depend_on_slots_and_never_change(dtype):
    digests = set()
    for ids in (np.arange(100), np.arange(100)[::-1]):
        store = Store(11, value_dtype=dtype)
        store.train(ids)
        for step in range(5):
            store.push(*[(ids, np.full((100, 11), 0.001 * step), 0)] * 2)
        digests.add(xxhash.xxh3_64_hexdigest(store.read(range(100)).tobytes()))
    assert digests == {{"bfloat16": "87b7771494a5b2cb", "float16": "443e7e36bbc6ce24"}[dtype]}
