"""What counting uses is for. tests/store/test_model.py has its exact choices."""

import lzma

import numpy as np
import pytest
import xxhash

from embedps_server.store.eviction import lfu
from tests.support.policy_models import LfuModel
from tests.support.store import Store


@pytest.mark.parametrize(("trace", "hits"), [("web07", 20_500), ("web12", 40_400)])
def test_real_traces_give_more_hits_than_lru(test_data, trace, hits):
    """Product-page requests by headissue GmbH, Jens Wilke, CC BY 4.0."""
    packed = (test_data / "traces" / f"{trace}.trace.xz").read_bytes()
    keys, store = np.frombuffer(lzma.decompress(packed), ">i4").tolist(), Store(1, 2000, eviction="lfu")
    for start in range(0, len(keys), 256):
        store.train(list(dict.fromkeys(keys[start : start + 256])))
    assert store.table.counters.hits >= hits


def test_often_used_rows_outlast_a_flood_but_not_for_ever():
    store = Store(1, 100, eviction="lfu")
    for _ in range(30):
        store.train(range(10))
    lost_at = next(n for n in range(1, 1000) if 0 in store.train(range(20 * n, 20 * n + 20))[1])
    # A count of about 25 takes between four and five half-lives of 500 uses to fall to 1.
    assert 4 * 500 < 20 * lost_at < 5 * 500 + 100


def test_a_new_row_is_still_there_for_a_push_that_comes_late():
    store = Store(1, 100, eviction="lfu")
    for _ in range(5):
        store.train(range(100))
    lookups = [(ids, store.train(ids)[2]) for ids in (range(200, 208), range(300, 308), range(400, 408))]
    assert [store.push((ids, np.ones(8), fence)) for ids, fence in lookups] == [(8, 0)] * 3


def test_rows_that_sit_in_shelter_or_in_the_ring_for_many_half_lives():
    store, model, rows = Store(1, 16, eviction="lfu"), LfuModel(16), {}
    for ids in [*([id_] for id_ in range(16)), *[[15]] * 2000, *([id_, 15] for id_ in range(20, 60))]:
        for id_ in sorted(ids, key=lambda id_: id_ not in rows):
            model.use(id_, rows.pop(id_, True))
            rows[id_] = False
        expected = model.victims(rows, max(len(rows) - 16, 0))
        rows = {id_: False for id_ in rows if id_ not in expected}
        model.after_call(rows, len(ids))
        assert store.train(ids)[1] == expected


def test_the_scores_after_a_use_are_the_same_on_every_machine():
    assert xxhash.xxh3_64_hexdigest(lfu._AFTER_USE.astype("<i8").tobytes()) == "ccb804142f39491a"
