"""Loops over eight values at a time, at every width around a multiple of that."""

import numpy as np
import pytest

from embedps import optim
from embedps_server.store.rows import row_kernels
from embedps_server.store.rows.optimizers import stepper

WIDTHS = [*range(1, 19), 31, 32, 33, 128]
SLOTS = np.int32([3, -1, 1])


@pytest.mark.parametrize("width", WIDTHS)
def test_adagrad_has_the_bits_of_one_value_at_a_time_and_spares_the_neighbours(width):
    random, rule = np.random.default_rng(width), optim.Adagrad(0.1, eps=0.01, weight_decay=0.3)
    rows = random.random((5, 2 * width), np.float32)
    gradients = random.standard_normal((len(SLOTS), width), np.float32)
    expected, used = rows.copy(), SLOTS[SLOTS >= 0]
    g = gradients[SLOTS >= 0] + np.float32(0.3) * expected[used, :width]
    expected[used, width:] += g * g
    expected[used, :width] -= np.float32(0.1) * (g / (np.sqrt(expected[used, width:]) + np.float32(0.01)))
    assert stepper(rule)(0.1, rows, SLOTS, gradients, np.empty(2 * width, np.float32)) == 0
    assert rows.tobytes() == expected.tobytes()


@pytest.mark.parametrize("width", WIDTHS)
def test_an_overflow_in_any_lane_is_taken_back(width):
    for lane in range(width):
        rows, gradients = np.ones((1, 2 * width), np.float32), np.ones((1, width), np.float32)
        gradients[0, lane] = 3e38
        undo = np.empty(2 * width, np.float32)
        assert stepper(optim.Adagrad(0.1))(0.1, rows, np.int32([0]), gradients, undo) == 1
        assert (rows == 1).all()


@pytest.mark.parametrize("width", WIDTHS)
def test_a_gather_writes_nothing_past_its_rows(width):
    rows = np.arange(5 * (width + 2), dtype=np.float32).reshape(5, -1)
    out = np.full((len(SLOTS) + 1, width), -1, np.float32)
    row_kernels.gather(rows, 1, SLOTS, out[:-1])
    assert out.tolist() == [rows[3, 1:-1].tolist(), [0] * width, rows[1, 1:-1].tolist(), [-1] * width]
