"""Ctrl-C, caught, at any moment of a step."""

import itertools

import pytest
import torch

from embedps.torch import Embedding, SparseOptimizer
from tests.support.interrupts import interrupted
from tests.support.sums import IDS, sums, sums_table


@pytest.mark.parametrize("ids", [IDS[[0, -1]], IDS], ids=["on sockets", "in shared memory"])
@pytest.mark.parametrize("staleness", [0, 1])
def test_the_next_step_finishes_the_push_exactly_once(client, ids, staleness):
    table = sums_table(client)
    module = Embedding(table)
    optimizer = SparseOptimizer(module, staleness=staleness)

    def backward():
        (-module(torch.from_numpy(ids)).sum()).backward()

    backward()
    optimizer.step()
    steps = 1
    for moment in itertools.count():
        backward()
        was_interrupted = interrupted(optimizer.step, moment)
        steps += 1
        # A loop may go on to its next batch, or only make the step again.
        if moment % 2:
            backward()
            steps += 1
        optimizer.step()
        optimizer.flush()
        assert sums(table, ids) == [steps], moment
        if not was_interrupted:
            break
    assert moment > 100
