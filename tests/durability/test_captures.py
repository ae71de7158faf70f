"""Snapshots, checkpoints and clones beside calls: one instant, in bounded memory, without a storm."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from embedps_server.shard import captures, snapshots
from embedps_server.store import capture
from embedps_server.store.calls import Push, Put
from tests.support.direct_cluster import DIM, DirectCluster, small_spec
from tests.support.servers import Servers
from tests.support.sums import add, sums, sums_table
from tests.support.watched_disk import no_space

ROWS = 100


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(capture, "_PIECE_BYTES", 200)


@pytest.fixture
def cluster(tmp_path):
    with DirectCluster(tmp_path, shards=1) as running:
        running.change("create", "create_table", spec=small_spec("a", capacity=ROWS))
        running.register(0)
        running.serve(1, Put, 0, "a", range(ROWS), np.ones((ROWS, DIM)))
        yield running


def test_a_checkpoint_and_a_clone_are_one_instant_though_pushes_land_in_between(monkeypatch):
    monkeypatch.setattr(capture, "_PIECE_BYTES", 1000)
    with Servers(shards=1) as servers, embedps.connect(servers.address) as client:
        first, second, done = sums_table(client, "first"), sums_table(client, "second"), threading.Event()
        add(first, 1), add(second, 1)

        def train():
            while not done.is_set():
                add(first, 1), add(second, 1)

        with ThreadPoolExecutor(1) as thread:
            training = thread.submit(train)
            try:
                client.checkpoint("saved", tables=[first, second])
                copy = first.clone("copy")
            finally:
                done.set()
            training.result()
        (cloned,) = sums(copy)
        client.restore("saved")
        (one,), (other,) = sums(first), sums(second)
        assert other <= one <= min(other + 1, cloned)


def test_calls_wait_for_a_capture_rather_than_set_aside_the_table(cluster, monkeypatch):
    monkeypatch.setattr(captures, "_LEAST_ASIDE_BYTES", 1000)
    cluster.begin_snapshot()
    (running,) = cluster.shards[0].captures._open
    aside = []
    for sequence, start in enumerate(range(ROWS - 5, 0, -5), 2):
        cluster.serve(sequence, Push, 0, "a", range(start, start + 5), np.ones((5, DIM)))
        aside.append(running.bytes_aside)
    assert 1000 < max(aside) < 2000 < running.table_bytes / 4

    cluster.threads.settle()
    expected = cluster.tables()
    cluster.restart_shard(0)
    assert cluster.tables() == expected
    assert [path.name for path in cluster.folder.glob("shard-0/snapshot-*")] == ["snapshot-00000002"]


def test_a_checkpoint_on_a_stalled_disk_is_given_up_and_training_goes_on(cluster, monkeypatch):
    monkeypatch.setattr(captures, "_LEAST_ASIDE_BYTES", 1000)

    def push_twice_while_it_stalls():
        cluster.threads.between_steps = lambda: None
        for sequence in (2, 3):
            assert cluster.serve(sequence, Push, 0, "a", range(ROWS), np.ones((ROWS, DIM))) == [[ROWS], [0]]

    cluster.threads.between_steps = push_twice_while_it_stalls
    with pytest.raises(embedps.Unavailable, match="too slow"):
        cluster.change("save", "create_checkpoint", name="saved")
    assert not list(cluster.folder.glob("checkpoints/*"))
    cluster.change("save", "create_checkpoint", name="saved")


def test_the_journal_cannot_run_far_ahead_of_a_snapshot(cluster, monkeypatch):
    monkeypatch.setattr(snapshots, "MIN_JOURNAL_BYTES", 4 * 65_536)
    cluster.begin_snapshot()
    for sequence in range(2, 10):
        cluster.serve(sequence, Push, 0, "a", [0], np.ones((1, DIM)))
    assert (cluster.folder / "shard-0/snapshot-00000002").exists()


def test_snapshots_that_fail_are_tried_ever_more_rarely(cluster):
    disk, clock, tries = cluster.machine.disk, cluster.machine.clock, []

    def fail_to_publish(operation):
        if operation == "sync":
            tries.append(clock.now)
            raise no_space()

    disk.hook = fail_to_publish
    cluster.begin_snapshot()
    for sequence in range(2, 202):
        cluster.serve(sequence, Push, 0, "a", [0], np.ones((1, DIM)))
        cluster.threads.settle()
        clock.sleep(1)
    assert np.diff(tries).tolist() == [1, 2, 4, 8, 16, 32, 60, 60]
    assert "No space left" in cluster.statuses()[0].write_error

    disk.hook = None
    # As an operator may, to make room.
    (cluster.folder / "shard-0/reserve").unlink()
    clock.sleep(60)
    cluster.threads.settle()
    assert [len(list(cluster.folder.glob(f"shard-0/{kind}-*"))) for kind in ("snapshot", "journal")] == [1, 1]
    assert not cluster.statuses()[0].write_error
