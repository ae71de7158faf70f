"""Expiry under a clock that the test sets."""

import itertools
import random

import numpy as np
import pytest

from embedps_server.store.calls import Contains, Erase, Lookup, Push, Put
from embedps_server.store.table import Table
from tests.support.direct_cluster import DIM, DirectCluster, small_spec
from tests.support.watched_disk import no_space

TTL = 100


class World(DirectCluster):
    def __init__(self, folder, **options):
        super().__init__(folder, shards=1)
        self._numbers = itertools.count(1)
        self.do("create_table", spec=small_spec("t", **{"capacity": 50, "ttl": TTL} | options))
        self.register(0)

    def do(self, method, **fields):
        self.change(str(next(self._numbers)), method, **fields)
        self.threads.settle()

    def use(self, kind, ids, table="t"):
        rows = np.ones((len(ids), DIM)) if kind in (Put, Push) else None
        return self.serve(next(self._numbers), kind, 0, table, np.array(ids, int), rows)

    def let_pass(self, seconds):
        self.machine.clock.sleep(seconds)
        self.threads.settle()

    def resident(self, table="t"):
        return np.flatnonzero(self.use(Contains, range(100), table)[0]).tolist()

    def restart(self, cleanly, after=0):
        self.shards[0].close(snapshot=cleanly)
        self.let_pass(after)
        self.start_shard(0)
        self.threads.settle()


@pytest.fixture
def world(tmp_path):
    with World(tmp_path) as made:
        yield made


def test_a_row_goes_on_an_idle_shard_soon_after_and_never_before(world):
    world.use(Lookup, [1, 2, 3, 4])
    world.let_pass(40.5)
    for kind, id_ in ((Lookup, 1), (Put, 2), (Push, 3)):
        world.use(kind, [id_])

    seen = []
    for seconds in (59.4, 1.1, 39.3, 1.1):
        world.let_pass(seconds)
        seen.append(world.resident())
    assert seen == [[1, 2, 3, 4], [1, 2], [1, 2], []]
    counters = world.statuses()[0].tables[0].counters
    assert (counters.expired, counters.evictions) == (4, 0)


@pytest.mark.parametrize("cleanly", [False, True])
def test_a_restart_keeps_ages_and_the_time_in_between_does_not_count(world, cleanly):
    world.use(Lookup, [1])
    for _ in range(9):
        world.let_pass(10)
        world.restart(cleanly, after=1000)
    world.let_pass(9.9)
    assert world.resident() == [1]
    world.let_pass(1)
    assert world.resident() == []


def test_a_clock_that_jumps_back_neither_removes_nor_keeps_rows(world):
    world.use(Lookup, [1])
    world.let_pass(50)
    world.machine.clock.now -= 10**6
    world.use(Lookup, [2])
    world.restart(cleanly=False)
    world.let_pass(49.5)
    assert world.resident() == [1, 2]
    world.let_pass(1)
    assert world.resident() == [2]


def test_ages_start_with_the_ttl_and_outlast_changes_clones_and_restores(tmp_path):
    with World(tmp_path, ttl=None) as world:
        world.use(Lookup, [1, 2])
        world.let_pass(1000)
        world.do("alter_table", incarnation=1, ttl=TTL)
        world.let_pass(60)
        world.use(Lookup, [2])
        world.do("alter_table", incarnation=1, capacity=9, eviction="lfu")
        world.do("create_checkpoint", name="saved")
        world.let_pass(2)
        world.do("clone_tables", sources={"clone": 1})
        world.let_pass(37)
        assert world.resident() == world.resident("clone") == [1, 2]
        world.let_pass(1.5)
        assert world.resident() == world.resident("clone") == [2]

        world.do("alter_table", incarnation=2, ttl=0)
        world.let_pass(1000)
        world.do("restore_checkpoint", name="saved")
        world.let_pass(39)
        assert (world.resident(), world.resident("clone")) == ([1, 2], [2])
        world.let_pass(1.5)
        assert world.resident() == [2]


def test_a_checkpoint_has_the_time_since_the_last_record(world):
    world.use(Lookup, [1])
    world.let_pass(3)
    world.do("create_checkpoint", name="saved")
    world.do("restore_checkpoint", name="saved")
    world.let_pass(TTL - 2)
    assert world.resident() == []


def test_an_idle_shard_is_healthy_again_once_its_disk_is(world):
    def refuse_writes(operation):
        if operation == "write":
            raise no_space()

    world.use(Lookup, [1])
    world.machine.disk.hook = refuse_writes
    world.let_pass(5)
    assert "No space" in world.statuses()[0].write_error
    world.machine.disk.hook = None
    world.let_pass(5)
    assert not world.statuses()[0].write_error


def test_calls_come_between_the_records_of_a_large_expiry(world, monkeypatch):
    monkeypatch.setattr(Table, "rows_per_expiry", 10)
    world.use(Lookup, range(35))
    world.let_pass(TTL)
    assert world.resident() == [*range(10, 35)]
    world.use(Lookup, [12])
    for _ in range(3):
        world.let_pass(0.001)
    assert world.resident() == [12]


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
@pytest.mark.parametrize("seed", range(4))
def test_random_moves_agree_with_a_dict_of_times_and_replay_to_the_same_bits(tmp_path, seed, eviction):
    draw, used_at, now = random.Random(seed), {}, 0
    with World(tmp_path, capacity=20, eviction=eviction, value_dtype="bfloat16") as world:
        for _ in range(250):
            kind, ids = draw.choice([Lookup, Lookup, Put, Push, Erase]), draw.sample(range(40), 3)
            reply = world.use(kind, ids)
            if kind in (Lookup, Put):
                used_at |= dict.fromkeys(ids, now)
            for id_ in {Erase: ids, Push: []}.get(kind, reply[-1]):
                used_at.pop(id_, None)
            # More than a shard leaves unrecorded, so that a kill loses no time.
            world.let_pass(seconds := draw.choice([0, 0, 4, 4, 30]))
            now += seconds
            used_at = {id_: then for id_, then in used_at.items() if now - then < TTL}
            if draw.random() < 0.1:
                world.begin_snapshot()
            elif draw.random() < 0.1:
                before = world.tables()
                world.restart(cleanly=False)
                assert world.tables() == before
            assert world.resident() == sorted(used_at)
        assert world.statuses()[0].tables[0].counters.expired > 5
