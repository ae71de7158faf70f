"""The coordinator's calls to shards that answer as they are told to."""

import threading
from contextlib import ExitStack, contextmanager

import pytest

import embedps
from embedps._core.errors import StorageUnavailable
from embedps.v1 import control_pb2, control_pb2_grpc
from embedps.v1.control_pb2 import Work, WriteCheckpointRequest
from embedps_server.config import Listener, Security
from embedps_server.coordinator.grpc_shards import GrpcShards
from embedps_server.machine.addresses import LOOPBACK, reserve_ports
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Threads
from embedps_server.rpc.hosting import Host, Unanswered


class ScriptedShard(control_pb2_grpc.ShardControlServicer):
    """Raises or calls each of `script` in turn, and then has written five rows."""

    def __init__(self, *script):
        self.script, self.calls, self.ended = list(script), 0, False

    def WriteCheckpoint(self, request, context):
        self.calls += 1
        step = self.script.pop(0) if self.script else lambda: None
        if isinstance(step, Exception):
            raise step
        step()
        self.ended = True
        return Work(rows=5)


class WatchedThreads(Threads):
    def __init__(self, after_idle_wait):
        super().__init__()
        self._after_idle_wait = after_idle_wait

    def wait(self, until, seconds=None):
        if not (came_true := super().wait(until, seconds)):
            self._after_idle_wait()
        return came_true


@contextmanager
def joined(*shards, after_idle_wait=lambda start: None):
    """Yields a function that writes a checkpoint. A shard that is None does not listen until `start`."""
    first, reservations = reserve_ports(len(shards))
    with ExitStack() as stack:

        def start(index, shard):
            host = Host(Listener(LOOPBACK, first + index), Security())
            host.start([(control_pb2.DESCRIPTOR.services_by_name["ShardControl"], shard)])
            stack.callback(host.stop)

        for index, shard in enumerate(shards):
            stack.enter_context(reservations[index])
            if shard is not None:
                start(index, shard)
        addresses = [f"{LOOPBACK}:{first + index}" for index in range(len(shards))]
        machine = Machine(threads=WatchedThreads(lambda: after_idle_wait(start)))
        group = GrpcShards(len(shards), addresses.__getitem__, Security(), machine)
        stack.callback(group.close)
        yield lambda patience=3600: group.call("WriteCheckpoint", WriteCheckpointRequest(), patience)


def test_a_busy_or_restarting_shard_is_waited_for_and_the_others_work_once():
    busy, sound, late = (
        ScriptedShard(embedps.Unavailable(""), Unanswered("")),
        ScriptedShard(),
        [ScriptedShard()],
    )
    with joined(busy, sound, None, after_idle_wait=lambda start: late and start(2, late.pop())) as write:
        assert write().rows == 15
    assert (busy.calls, sound.calls) == (3, 1)


@pytest.mark.parametrize("error", [StorageUnavailable("no bucket"), embedps.NotFound("not staged")])
def test_an_error_comes_once_the_work_under_way_has_ended_and_waits_for_no_absent_shard(error):
    released = threading.Event()
    failing, slow = ScriptedShard(error), ScriptedShard(lambda: released.wait(60))
    with joined(failing, slow, None, after_idle_wait=lambda start: released.set()) as write:
        with pytest.raises(type(error), match=f"shard 0 .*{error}"):
            write()
        assert (failing.calls, slow.ended) == (1, True)


def test_the_error_at_the_timeout_names_the_absent_shard():
    with (
        joined(ScriptedShard(), None) as write,
        pytest.raises(embedps.Unavailable, match="shard 1") as failure,
    ):
        write(patience=0.3)
    assert 1 in failure.value.shards
