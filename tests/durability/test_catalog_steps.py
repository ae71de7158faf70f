"""What a shard does between staging a change and committing it."""

import copy
import resource
import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest

import embedps
from embedps.optim import SGD
from embedps_server.rpc.hosting import Unanswered
from embedps_server.store import arrays
from embedps_server.store.calls import Clear, Lookup, Put
from tests.support.direct_cluster import DIM, DirectCluster, small_spec
from tests.support.watched_disk import SmallDisk

IDS, ONES = range(4), np.ones((4, DIM))
HUGE = small_spec("huge", value_shape=(64,), capacity=10**8, index_num=None)


@pytest.fixture
def cluster(tmp_path):
    with DirectCluster(tmp_path) as running:
        running.change("create", "create_table", spec=small_spec("a"))
        running.register(0)
        running.serve(1, Put, 0, "a", IDS, ONES)
        yield running


def once_staged(cluster, action):
    """Run `action` when the next change has been staged everywhere."""

    def call(method, request, patience):
        work = DirectCluster.call(cluster, method, request, patience)
        if method == "Stage":
            del cluster.call
            action()
        return work

    cluster.call = call


@contextmanager
def little_address_space():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_table_that_the_address_space_cannot_hold_is_refused_without_a_trace(cluster):
    before = cluster.tables()
    with little_address_space():
        with pytest.raises(MemoryError, match="address space"):
            cluster.change("huge", "create_table", spec=HUGE)
        assert cluster.tables() == before
        cluster.change("save", "create_checkpoint", name="saved")
        cluster.restart_shard(0)
        cluster.change("next", "create_table", spec=small_spec("b"))
    assert list(cluster.tables()) == ["a", "b"]


def test_such_a_table_that_is_in_the_catalog_already_can_be_used_and_dropped(cluster):
    def lose_the_staging():
        for index in range(2):
            cluster.restart_shard(index)
        stack.enter_context(little_address_space())

    once_staged(cluster, lose_the_staging)
    with ExitStack() as stack:
        cluster.change("huge", "create_table", spec=HUGE)
        for index in range(2):
            cluster.restart_shard(index)
        assert list(cluster.tables()) == ["a", "huge"]
        cluster.change("drop", "drop_table", name="huge")
    assert cluster.serve(2, Lookup, 0, "a", IDS)[0] == ONES.ravel().tolist()


def test_a_journal_deleted_before_the_commit_leaves_the_rows_for_a_checkpoint(cluster):
    journal = cluster.folder / "shard-0/journal-00000001"
    before = journal.read_bytes()
    once_staged(cluster, journal.unlink)
    cluster.change("clone", "clone_tables", sources={"b": 1})
    # A copy that is put back lacks the change, so nothing may be appended after it.
    journal.write_bytes(before)
    with pytest.raises(embedps.DataLoss, match="take a checkpoint"):
        cluster.serve(2, Put, 0, "a", IDS, 2 * ONES)
    cluster.change("save", "create_checkpoint", name="saved")

    journal.unlink()
    cluster.restart_shard(0)
    cluster.change("restore", "restore_checkpoint", name="saved")
    cluster.register(0)
    for sequence, table in enumerate("ab", 1):
        assert cluster.serve(sequence, Lookup, 0, table, IDS)[0] == ONES.ravel().tolist()


def test_only_the_change_that_was_staged_is_committed(cluster):
    shard, applied, before = cluster.shards[0], cluster.transactions.catalog.latest, cluster.tables()
    drop = copy.deepcopy(applied)
    drop.ClearField("tables")
    drop.revision, drop.id = applied.revision + 1, 1
    with pytest.raises(embedps.NotFound, match="not staged"):
        shard.control.commit(drop)
    shard.control.stage(drop)
    drop.id = 2
    with pytest.raises(embedps.NotFound, match="not staged"):
        shard.control.commit(drop)

    drop.revision = applied.revision
    for snapshot in (False, True):
        with pytest.raises(embedps.DataLoss, match="coordinator expects 0000000000000002"):
            cluster.shards[0].control.commit(drop)
        if not snapshot:
            cluster.begin_snapshot()
            cluster.threads.settle()
            cluster.restart_shard(0)
    assert cluster.tables() == before


def test_a_decided_restore_whose_files_are_gone_loses_only_its_tables(cluster):
    cluster.change("save", "create_checkpoint", name="saved")
    cluster.change("clone", "clone_tables", sources={"b": 1})

    def lose_everything():
        cluster.restart_shard(0)
        shutil.rmtree(cluster.folder / "checkpoints")
        next(cluster.folder.glob("shard-0/restore-*")).unlink()

    once_staged(cluster, lose_everything)
    cluster.change("restore", "restore_checkpoint", name="saved")
    cluster.restart_shard(0)
    with pytest.raises(embedps.DataLoss, match=r"table-0-shard-0 is missing; restore it or drop it"):
        cluster.serve(2, Lookup, 0, "a", IDS)
    cluster.change("drop", "drop_table", name="a")
    assert cluster.serve(2, Lookup, 0, "b", IDS)[0] == ONES.ravel().tolist()


def test_a_shard_that_stops_while_it_fills_a_clone_has_it_after_its_restart(cluster):
    def stop():
        cluster.threads.between_steps = lambda: None
        cluster.shards[0].close(snapshot=True)

    cluster.threads.between_steps = stop
    with pytest.raises(Unanswered, match="stopping"):
        cluster.change("clone", "clone_tables", sources={"b": 1})
    cluster.start_shard(0)
    cluster.change("clone", "clone_tables", sources={"b": 1})
    assert cluster.serve(2, Lookup, 0, "b", IDS)[0] == ONES.ravel().tolist()


@pytest.mark.parametrize("later_rows", [0, 90])
def test_an_optimizer_with_more_state_makes_do_with_the_slots_that_the_machine_allows(
    tmp_path, monkeypatch, later_rows
):
    # Room for 100 rows under SGD, and 72 under Adam.
    monkeypatch.setattr(arrays, "_MACHINE_BYTES", 7200)
    with DirectCluster(tmp_path, shards=1) as cluster:
        cluster.change("create", "create_table", spec=small_spec("a", capacity=10**8, optimizer=SGD(1)))
        cluster.register(0)
        cluster.serve(1, Put, 0, "a", IDS, ONES)
        once_staged(
            cluster,
            lambda: cluster.serve(2, Put, 0, "a", range(4, 4 + later_rows), np.ones((later_rows, DIM))),
        )
        cluster.change("alter", "alter_table", incarnation=1, optimizer=small_spec("a").optimizer)
        rows = max(4 + later_rows, 72)
        cluster.serve(3, Put, 0, "a", range(rows), np.ones((rows, DIM)))
        with pytest.raises(embedps.CapacityExceeded, match=f"cannot hold over {rows} rows"):
            cluster.serve(4, Lookup, 0, "a", [99])
        expected = cluster.tables()
        cluster.restart_shard(0)
        assert cluster.tables() == expected


def test_a_refused_repair_leaves_damaged_files_where_they_can_be_mended(cluster):
    cluster.change("save", "create_checkpoint", name="saved")
    journal, expected = cluster.folder / "shard-0/journal-00000001", cluster.tables()
    journal.rename(away := cluster.folder / "away")
    cluster.restart_shard(0)
    next(cluster.folder.glob("checkpoints/saved/*/table-0-shard-1")).unlink()
    with pytest.raises(embedps.DataLoss, match="table-0-shard-1 is missing"):
        cluster.change("restore", "restore_checkpoint", name="saved")
    away.rename(journal)
    cluster.restart_shard(0)
    assert cluster.tables() == expected


def test_a_clone_that_the_disk_refuses_gives_its_room_back(tmp_path):
    disk, spec = SmallDisk(tmp_path), small_spec("a", value_shape=(4096,), capacity=200, optimizer=SGD(1))
    with DirectCluster(tmp_path, disk=disk) as cluster:
        cluster.change("create", "create_table", spec=spec)
        for shard in range(2):
            cluster.register(shard)
            cluster.serve(1, Lookup, shard, "a", range(100))
        used = disk.used()
        disk.room = used + (4 << 20)
        with pytest.raises(embedps.Unavailable, match=r"shard-1/reserve: No space"):
            cluster.change("clone", "clone_tables", sources={"b": 1})
        assert disk.used() <= used
        assert [status.write_error for status in cluster.statuses()] == ["", ""]


def test_a_late_request_does_not_write_a_complete_checkpoint_again(tmp_path):
    with DirectCluster(tmp_path) as cluster:
        cluster.change("1", "create_table", spec=small_spec("t"))
        cluster.register(0)
        cluster.serve(1, Lookup, 0, "t", [1, 2])
        cluster.change("2", "create_checkpoint", name="saved")
        cluster.serve(2, Clear, 0, "t")
        with pytest.raises(embedps.AlreadyExists):
            cluster.call("WriteCheckpoint", dict(cluster.sent)["WriteCheckpoint"], 0)
        cluster.change("3", "restore_checkpoint", name="saved")
        assert [shard.status().tables[0].rows for shard in cluster.shards] == [2, 0]
