import numpy as np

from embedps_server.store import recent_lookups
from embedps_server.store.recent_lookups import RecentLookups


def lookup_of(trainer, size=100):
    return np.arange(size) + trainer, 7, np.arange(size, dtype=np.int32)


def test_each_of_many_trainers_finds_its_slots_once():
    recent, lookups = RecentLookups(1), [lookup_of(trainer) for trainer in range(500)]
    for each in lookups:
        recent.remember(*each, clients=500)
    assert all(recent.recall(ids.copy(), fence) is slots for ids, fence, slots in lookups)
    assert all(recent.recall(ids, fence) is None for ids, fence, _ in lookups)


def test_other_ids_another_order_or_another_fence_find_none():
    recent, (ids, fence, slots) = RecentLookups(1), lookup_of(0)
    recent.remember(ids, fence, slots, clients=1)
    others = [(ids + 1, fence), (ids[::-1].copy(), fence), (ids[:-1], fence), (ids, fence + 1)]
    assert [recent.recall(*each) for each in others] == [None] * 4


def test_lookups_that_are_never_pushed_take_bounded_memory():
    recent = RecentLookups(1)
    for trainer in range(100):
        recent.remember(*lookup_of(trainer, 100_000), clients=4096)
    assert sum(slots.nbytes for slots in recent._slots.values()) <= recent_lookups._MOST_BYTES
    assert recent.recall(*lookup_of(99, 100_000)[:2]) is not None
