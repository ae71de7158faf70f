"""A checkpoint or a restore whose storage fails is one quick error."""

import errno

import grpc
import pytest

import embedps
from embedps._core.errors import StorageUnavailable
from embedps._wire.channel import open_channel
from embedps.v1 import coordinator_pb2, coordinator_pb2_grpc
from tests.support.cli import psctl_at
from tests.support.coordinator_world import TIMEOUT, World, table_spec
from tests.support.servers import Servers
from tests.support.waiting import wait_until


def raising(error, at):
    def on_step(name):
        tries.append(name)
        if name == at:
            raise error

    tries = []
    return on_step, lambda: tries.count(at)


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    world.change("create_table", spec=table_spec("a"))
    world.change("create_checkpoint", name="saved")
    return world


@pytest.mark.parametrize(
    ("method", "name", "at", "error"),
    [
        ("create_checkpoint", "new", "create", OSError(errno.EROFS, "broken")),
        ("create_checkpoint", "new", "WriteCheckpoint", StorageUnavailable("broken")),
        ("create_checkpoint", "new", "rename", OSError(errno.EIO, "broken")),
        ("restore_checkpoint", "saved", "read", OSError(errno.EIO, "broken")),
        ("restore_checkpoint", "saved", "Stage", StorageUnavailable("broken")),
    ],
)
def test_it_is_done_again_only_for_a_new_round_or_after_the_timeout(world, method, name, at, error):
    before, (_, request) = world.state(), world.request(method, name=name)
    world.on_step, tries = raising(error, at)

    def ask():
        with pytest.raises(StorageUnavailable, match="broken"):
            world.send(method, request)
        return tries()

    assert [ask(), ask()] == [1, 1]
    world.idle(TIMEOUT - 1)
    assert ask() == 1
    world.idle(2)
    assert [ask(), ask()] == [2, 2]
    request.attempt.round += 1
    assert [ask(), ask()] == [3, 3]
    world.on_step = lambda name: None
    assert world.state() == before
    request.attempt.round += 1
    assert world.send(method, request).done


def test_a_shard_that_is_away_is_tried_again_at_once(world):
    world.on_step, _ = raising(embedps.Unavailable("restarting", (0,)), "WriteCheckpoint")
    writing = world.request("create_checkpoint", name="new")
    with pytest.raises(embedps.Unavailable, match="restarting"):
        world.send(*writing)
    world.on_step = lambda name: None
    assert world.send(*writing).done


def test_the_status_names_the_place_and_carries_both_trailers(tmp_path):
    (tmp_path / "file").touch()
    with (
        Servers(checkpoint_dir=tmp_path / "file/checkpoints") as servers,
        embedps.connect(servers.address) as client,
        open_channel(servers.address) as channel,
    ):
        client.create_table("t", 4, 100).lookup(range(50))
        stub = coordinator_pb2_grpc.CoordinatorStub(channel)
        cluster = stub.GetCluster(coordinator_pb2.GetClusterRequest()).id
        attempt = coordinator_pb2.Attempt(id="1", cluster=cluster)
        with pytest.raises(grpc.RpcError, match=f"cannot write checkpoints to {tmp_path}/file") as failure:
            wait_until(
                lambda: (
                    stub.CreateCheckpoint(
                        coordinator_pb2.CreateCheckpointRequest(attempt=attempt, name="saved")
                    ).done
                )
            )
        assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        assert dict(failure.value.trailing_metadata()) == {
            "embedps-error": "Unavailable",
            "embedps-storage": "1",
        }
        said = psctl_at(servers.address)("checkpoint", "create", "saved", "--timeout", 3600, expect=3).stderr
        assert "cannot write checkpoints" in said
