"""What a `Host` does around any servicer: its threads, its limit on calls, and how failures travel."""

import errno
import threading
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import embedps
from embedps._core.errors import StorageUnavailable
from embedps._wire.channel import call_metadata, open_channel
from embedps._wire.grpc_errors import error_from
from embedps.v1 import shard_pb2, shard_pb2_grpc
from embedps_server.config import Listener, Security
from embedps_server.machine.addresses import LOOPBACK, reserve_ports
from embedps_server.rpc.hosting import MAX_CALLS_IN_FLIGHT, Host, Unanswered
from tests.support.waiting import wait_until

REGISTER = shard_pb2.RegisterRequest()


class OneMethod(shard_pb2_grpc.ShardServicer):
    def __init__(self, register):
        self.Register = lambda request, context: register()

    def GetStatus(self, request, context):
        return shard_pb2.ShardStatus(index=7)


@contextmanager
def hosted(register, token=None):
    port, (reservation,) = reserve_ports(1)
    with reservation, open_channel(f"{LOOPBACK}:{port}") as channel:
        host = Host(Listener(LOOPBACK, port), Security(token))
        host.start([(shard_pb2.DESCRIPTOR.services_by_name["Shard"], OneMethod(register))])
        try:
            yield shard_pb2_grpc.ShardStub(channel), health_pb2_grpc.HealthStub(channel)
        finally:
            host.stop()


@pytest.mark.parametrize("token", [None, "secret"])
def test_status_and_health_answer_while_all_other_calls_wait_or_are_turned_away(token):
    released, metadata = threading.Event(), call_metadata(token)
    with hosted(lambda: released.wait(60) and shard_pb2.RegisterReply(), token) as (shard, health):
        try:
            calls = [shard.Register.future(REGISTER, 60, metadata) for _ in range(MAX_CALLS_IN_FLIGHT + 20)]
            wait_until(lambda: sum(call.done() for call in calls) == 20, "the calls over the limit")
            assert shard.GetStatus(shard_pb2.GetStatusRequest(), 30, metadata).index == 7
            question, serving = health_pb2.HealthCheckRequest(), health_pb2.HealthCheckResponse.SERVING
            assert health.Check(question, 30).status == next(health.Watch(question, 30)).status == serving
            if token:
                without = shard.GetStatus.future(shard_pb2.GetStatusRequest(), 30)
                assert isinstance(error_from(without.exception(), ""), embedps.Unauthenticated)
        finally:
            released.set()
        turned_away = [error_from(call.exception(), "") for call in calls if call.exception()]
        assert list(map(type, turned_away)) == [embedps.Unavailable] * 20
        shard.Register(REGISTER, 30, metadata)


class UnbuildableReply:
    def SerializeToString(self):
        raise MemoryError


@pytest.mark.parametrize(
    ("outcome", "trailers", "raised"),
    [
        (embedps.NotFound("no"), {"embedps-error": "NotFound"}, embedps.NotFound),
        (MemoryError(), {"embedps-error": "CapacityExceeded"}, embedps.CapacityExceeded),
        (OSError(errno.ENOSPC, "full"), {"embedps-error": "Unavailable"}, embedps.Unavailable),
        (
            StorageUnavailable("no"),
            {"embedps-error": "Unavailable", "embedps-storage": "1"},
            StorageUnavailable,
        ),
        (Unanswered("applied"), {}, embedps.Unavailable),
        (UnbuildableReply(), {}, embedps.Unavailable),
    ],
)
def test_only_a_refusal_carries_the_trailer(outcome, trailers, raised):
    def register():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    with hosted(register) as (shard, _), pytest.raises(grpc.RpcError) as failure:
        shard.Register(REGISTER, 30)
    assert dict(failure.value.trailing_metadata()) == trailers
    assert (type(error_from(failure.value, "")), failure.value.code()) == (raised, raised.status)
