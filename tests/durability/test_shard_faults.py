"""Faults that need one exact order of events, on shards without gRPC."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest

import embedps
from embedps.v1.shard_pb2 import Ticket
from embedps_server.shard.newest_caller_lock import NewestCallerLock
from embedps_server.store import sessions
from embedps_server.store.calls import Lookup, Push, Put
from embedps_server.store.table import Table
from tests.support.direct_cluster import DIM, DirectCluster, small_spec
from tests.support.stepped import Halted
from tests.support.watched_disk import WatchedDisk, read_tree

IDS, ONES = range(4), np.ones((4, DIM))


def filled(folder, durability="journal"):
    cluster = DirectCluster(folder, durability)
    cluster.change("create", "create_table", spec=small_spec("a"))
    cluster.register(0)
    cluster.serve(1, Put, 0, "a", IDS, ONES)
    return cluster


def fail(error):
    def raiser(*_arguments):
        raise error

    return raiser


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (WatchedDisk, "sync", OSError(errno.EIO, "Input/output error")),
        *[(Table, name, MemoryError()) for name in ("accept", "step")],
    ],
)
def test_a_failed_fsync_or_apply_stops_the_shard_and_the_retry_counts_once(tmp_path, owner, name, error):
    with filled(tmp_path / "sound", "fsync") as cluster:
        reply, expected = cluster.serve(2, Push, 0, "a", IDS, ONES), cluster.tables()
    with filled(tmp_path, "fsync") as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, fail(error))
        with pytest.raises(Halted):
            cluster.serve(2, Push, 0, "a", IDS, ONES)
    with DirectCluster(tmp_path, "fsync", cluster.sessions) as cluster:
        assert (cluster.serve(2, Push, 0, "a", IDS, ONES), cluster.tables()) == (reply, expected)


def test_a_failed_append_that_cannot_be_undone_stops_the_shard(tmp_path):
    with filled(tmp_path) as cluster, pytest.MonkeyPatch.context() as patch:
        for name in ("write", "truncate"):
            patch.setattr(WatchedDisk, name, fail(OSError(errno.EIO, "Input/output error")))
        with pytest.raises(Halted):
            cluster.serve(2, Push, 0, "a", IDS, ONES)


def test_short_writes_are_continued(tmp_path, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwritev", lambda fd, pieces, offset: write(fd, b"".join(pieces)[:40], offset))
    monkeypatch.setattr(os, "pwrite", lambda fd, piece, offset: write(fd, piece[:7], offset))
    with filled(tmp_path) as cluster:
        expected = cluster.tables()
    with DirectCluster(tmp_path) as cluster:
        assert cluster.tables() == expected


@pytest.mark.parametrize("durability", ["journal", "none"])
@pytest.mark.parametrize("late", ["commit", "stage"])
def test_a_late_call_between_the_steps_of_a_restore_loses_nothing(tmp_path, durability, late):
    with filled(tmp_path, durability) as cluster:
        cluster.change("save", "create_checkpoint", name="saved")
        cluster.serve(2, Push, 0, "a", IDS, ONES)
        earlier, call = cluster.transactions.catalog.latest, cluster.call

        def with_a_late_call(method, request, patience):
            work = call(method, request, patience)
            if method == "Stage" and not request.decided:
                aborted = type(request).FromString(request.SerializeToString())
                aborted.id ^= 1
                getattr(cluster.shards[0].control, late)(earlier if late == "commit" else aborted)
            return work

        cluster.call = with_a_late_call
        cluster.change("restore", "restore_checkpoint", name="saved")
        assert cluster.serve(3, Lookup, 0, "a", IDS)[0] == ONES.ravel().tolist()
        expected = cluster.tables()
    if durability == "journal":
        shutil.rmtree(tmp_path / "checkpoints")
        with DirectCluster(tmp_path) as cluster:
            assert cluster.tables() == expected


def test_a_restore_that_outlasts_the_stop_leaves_the_folder_alone(tmp_path):
    with filled(tmp_path) as cluster:
        cluster.change("save", "create_checkpoint", name="saved")
        before, shard = read_tree(tmp_path), cluster.shards[0]
        load = shard.control.parts.load

        def stop_while_loading(*arguments):
            cluster.shards = cluster.shards[1:]
            shard.close(snapshot=False)
            return load(*arguments)

        shard.control.parts.load = stop_while_loading
        with pytest.raises(embedps.Unavailable, match="stopping"):
            cluster.change("restore", "restore_checkpoint", name="saved")
    assert read_tree(tmp_path) == before


def test_only_the_newest_control_call_waits():
    lock, ran = NewestCallerLock(), threading.Event()

    def call():
        with lock.held():
            ran.set()

    with ThreadPoolExecutor(10) as threads, lock.held():
        ended = as_completed([threads.submit(call) for _ in range(10)], timeout=30)
        assert [type(next(ended).exception()) for _ in range(9)] == [embedps.Unavailable] * 9
        assert not ran.is_set()
    assert ran.is_set()


def test_a_file_in_another_files_place_is_noticed(tmp_path):
    with filled(tmp_path) as cluster:
        old = (tmp_path / "shard-0/snapshot-00000001").read_bytes()
        cluster.begin_snapshot()
        cluster.threads.settle()
    (tmp_path / "shard-0/snapshot-00000002").write_bytes(old)
    with DirectCluster(tmp_path) as cluster, pytest.raises(embedps.DataLoss, match="snapshot-00000002"):
        cluster.tables()


def test_a_client_that_never_confirms_pays_for_that_by_itself():
    memory, evicting = sessions.Sessions(), sessions.Outcome("Lookup", [0], np.zeros(20_000, np.int64))
    for session in range(100):
        memory.register(session)
        memory.remember(Ticket(session=session, sequence=1), evicting)
    for sequence in range(2, 1000):
        memory.remember(Ticket(session=0, sequence=sequence, lowest_pending=1), evicting)
    assert all(memory.recall(Ticket(session=session, sequence=1)) is evicting for session in range(1, 100))
    with pytest.raises(embedps.OutcomeUnknown):
        memory.recall(Ticket(session=0, sequence=1))


def test_the_memory_for_repeats_is_bounded_and_never_lets_a_call_in_twice():
    memory = sessions.Sessions()
    small, large = (sessions.Outcome("Lookup", [0], np.zeros(count, np.int64)) for count in (0, 1 << 20))
    for session in range(sessions.MAX_SESSIONS + 1):
        memory.register(session)
        memory.remember(Ticket(session=session, sequence=1), small)
    assert len(memory.active) == sessions.MAX_SESSIONS
    with pytest.raises(embedps.OutcomeUnknown):
        memory.recall(Ticket(session=0, sequence=1))
    assert memory.recall(Ticket(session=0, sequence=2)) is None
    for session in range(1 << 20, (1 << 20) + sessions.MAX_DORMANT_SESSIONS + sessions.MAX_SESSIONS):
        memory.register(session)
    assert (len(memory.dormant), memory.bytes) == (sessions.MAX_DORMANT_SESSIONS, 0)
    with pytest.raises(embedps.OutcomeUnknown):
        memory.recall(Ticket(session=0, sequence=2))

    # Clients that never confirm a reply.
    for session, outcome, calls in ((1, small, sessions.MAX_OUTCOMES_PER_SESSION + 10), (2, large, 20)):
        memory.register(session)
        for sequence in range(1, calls + 1):
            memory.remember(Ticket(session=session, sequence=sequence), outcome)
            assert memory.bytes <= sessions.MAX_OUTCOME_BYTES
        assert memory.recall(Ticket(session=session, sequence=calls)) is outcome
        with pytest.raises(embedps.OutcomeUnknown):
            memory.recall(Ticket(session=session, sequence=10))

    memory.remember(Ticket(session=2, sequence=21, lowest_pending=21), small)
    assert memory.active[2].bytes == small.bytes
