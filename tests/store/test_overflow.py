import numpy as np
import pytest

from embedps import optim
from tests.support.store import Store

OPTIMIZERS = [
    optim.SGD(10.0),
    optim.SGD(10.0, momentum=0.9),
    optim.Adagrad(0.1),
    optim.RowwiseAdagrad(0.1),
    optim.Adam(0.1),
    optim.AdamW(0.1),
    optim.FTRL(0.1),
]


@pytest.mark.parametrize("terms", [1, 2], ids=["one gradient", "a sum that is infinite"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_an_update_that_overflows_is_left_out_whole_and_counted(optimizer, terms):
    store, twin = Store(19, optimizer=optimizer), Store(19, optimizer=optimizer)
    ones, huge = np.ones((3, 19)), np.ones((3, 19))
    huge[1, -1] = 2e38
    for each in (store, twin):
        each.train([1, 2, 3])
        each.push(([1, 2, 3], ones, 0))
    store.push(*[([1, 2, 3], huge, 0)] * terms)
    twin.push(*[([1, 3], ones[:2], 0)] * terms)
    # Another step shows that the optimizer's state is as it was, too.
    for each in (store, twin):
        each.push(([1, 2, 3], ones, 0))
    assert store.read([1, 2, 3]).tobytes() == twin.read([1, 2, 3]).tobytes()
    assert (store.table.counters.overflows, twin.table.counters.overflows) == (1, 0)
