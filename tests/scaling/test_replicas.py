"""More replicas, fewer, and one that moves, under training."""

import threading
from contextlib import contextmanager

import pytest

import embedps
from embedps.v1.storage_pb2 import Move
from tests.replication.groups import ask
from tests.support.scaling import scale
from tests.support.servers import Servers
from tests.support.sums import add, sums, sums_table
from tests.support.waiting import wait_until


@contextmanager
def training(servers):
    """No push may fail, be lost or count twice."""
    done, pushes = threading.Event(), []

    def train():
        while not done.is_set():
            pushes.append(add(table, 1))

    with embedps.connect(servers.address) as client:
        table = sums_table(client)
        trainer = threading.Thread(target=train)
        trainer.start()
        try:
            yield client
            count = len(pushes)
            wait_until(lambda: len(pushes) > count + 1, "the trainer", 30)
        finally:
            done.set()
            trainer.join()
        assert sums(table) == [len(pushes)]


def roles(servers):
    shards = ask(servers.address, "GetCluster", follows_scaling=True).shards
    return [[replica.role for replica in shard.replicas] for shard in shards]


def test_replicas_come_and_go_and_the_last_one_outlasts_a_restart():
    with Servers(shards=2) as servers, training(servers) as client:
        scale(servers, replicas=3)
        assert roles(servers) == [["primary", "backup", "backup"]] * 2
        assert [each.replicas for each in client.verify()] == [3, 3]
        ask(servers.address, "PromoteReplica", shard=1, replica=2)
        scale(servers, replicas=1)
        assert len(servers.shards) == len(list(servers.data_dir.glob("shard-*"))) == 2
        servers.restart_shard(0)
        wait_until(lambda: roles(servers) == [["primary"]] * 2)
        scale(servers, replicas=2)
        servers.stop_shard(1, snapshot=False)
        wait_until(lambda: roles(servers)[1] == ["down", "primary"])


def move(servers, seat):
    def begin():
        try:
            return servers.coordinator.begin_move(seat, "there") or True
        except embedps.Unavailable:
            return False

    folder = servers.shard_configs[seat].folder
    wait_until(begin)
    wait_until(lambda: not folder.exists() and servers.coordinator.lineup().move is None)


@pytest.mark.parametrize("replicas", [1, 2])
def test_each_replica_moves(replicas):
    with Servers(shards=2, replicas=replicas) as servers, training(servers) as client:
        for seat in (0, 2 * replicas - 1, 0):
            move(servers, seat)
            wait_until(servers.coordinator.all_in_step)
        assert [each.replicas for each in client.verify()] == [replicas] * 2
        assert [len(each) for each in roles(servers)] == [replicas] * 2


def test_a_move_to_a_node_that_never_answers_is_abandoned():
    with Servers(shards=1) as servers, training(servers), servers._lock:
        coordinator = servers.coordinator
        coordinator.begin_move(0, "nowhere")
        wait_until(lambda: roles(servers) == [["primary", "down"]])
        with pytest.raises(embedps.InvalidArgument, match="is moving"):
            scale(servers, shards=2)
        coordinator.end_move(Move(node="nowhere", stage=Move.DONE))
        assert coordinator.lineup().move == Move(node="nowhere")
        coordinator.end_move(Move(node="nowhere"))
        wait_until(lambda: coordinator.lineup().move is None and roles(servers) == [["primary"]])
