"""From format version 1 to 2."""

import shutil
import struct

import numpy as np
import pytest

from embedps_server.log import reserve
from embedps_server.store.calls import Erase, Push, Put
from tests.durability.test_golden import GOLDEN
from tests.support.direct_cluster import DIM, DirectCluster, small_spec
from tests.support.stored_files import journal_records, write_as_version_1
from tests.support.watched_disk import WatchedDisk, no_space, read_tree, write_tree


def versions(folder):
    return {struct.unpack_from("<I", path.read_bytes(), 12)[0] for path in folder.glob("shard-*/*-0*")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(reserve, "_MARGIN_BYTES", 1)
    return shutil.copytree(GOLDEN / "data", tmp_path / "data")


def test_a_kill_at_any_write_of_the_upgrade_loses_nothing(tmp_path, folder):
    disk, cuts = WatchedDisk(), []
    disk.hook = lambda _operation: cuts.append(read_tree(folder))
    assert versions(folder) == {1}
    with DirectCluster(folder, disk=disk) as cluster:
        expected = cluster.tables()
        cluster.threads.settle()
    assert versions(folder) == {2}
    assert len(cuts) > 100

    # Writes to the draft differ only in a file that recovery removes.
    distinct = {
        hash(frozenset(each for each in cut.items() if not each[0].endswith(".tmp"))): cut for cut in cuts
    }
    for files in distinct.values():
        for upgraded in (False, True):
            with DirectCluster(
                tmp_path / "cut" if upgraded else write_tree(tmp_path / "cut", files)
            ) as cluster:
                assert cluster.tables() == expected
                cluster.threads.settle()
        assert versions(tmp_path / "cut") == {2}
        shutil.rmtree(tmp_path / "cut")


def test_no_record_joins_a_version_1_journal_even_if_no_snapshot_can_be_taken(folder):
    disk = WatchedDisk()

    def full(operation):
        if operation in ("create", "allocate"):
            raise no_space()

    with DirectCluster(folder, disk=disk) as cluster:
        disk.hook = full
        cluster.threads.settle()
        disk.hook = None
        cluster.register(0)
        cluster.serve(1, Erase, 0, cluster.transactions.catalog.latest.tables[0].spec.name, [])
        newest, expected = max(folder.glob("shard-0/journal-*")), cluster.tables()
    assert (newest.read_bytes()[12], len(list(journal_records(newest)))) == (2, 2)
    with DirectCluster(folder) as cluster:
        assert cluster.tables() == expected


def test_a_version_1_journal_is_replayed_by_its_own_rules(tmp_path):
    with DirectCluster(tmp_path) as cluster:
        cluster.change("create", "create_table", spec=small_spec("a"))
        cluster.register(0)
        cluster.serve(1, Put, 0, "a", [0], np.ones((1, DIM)))
        cluster.serve(2, Push, 0, "a", [0], np.full((1, DIM), 3e38))
    for version, finite in ((2, True), (1, False)):
        if version == 1:
            write_as_version_1(tmp_path / "shard-0/journal-00000001")
        with DirectCluster(tmp_path) as cluster:
            (table,) = cluster.shards[0].guarded.state.tables.values()
            assert (np.isfinite(table.state[0]).all(), table.counters.overflows) == (finite, finite)
