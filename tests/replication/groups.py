"""Watching the replicas of a cluster's first shard."""

import grpc

from embedps._wire.channel import call_metadata, open_channel
from embedps._wire.grpc_errors import error_from
from embedps.v1 import coordinator_pb2, coordinator_pb2_grpc
from tests.support.waiting import wait_until


def roles(client):
    return [replica.role for replica in client.status().shards[0].replicas]


def settled(client):
    """The primary's number, once every replica is in step."""
    status = wait_until(lambda: (status := client.status()).healthy and status, "every replica in step", 60)
    return [replica.role for replica in status.shards[0].replicas].index("primary")


def ask(address, method, token=None, **fields):
    """A call to the coordinator for which clients have no method."""
    with open_channel(address) as channel:
        request = getattr(coordinator_pb2, f"{method}Request")(**fields)
        try:
            return getattr(coordinator_pb2_grpc.CoordinatorStub(channel), method)(
                request, 30, call_metadata(token)
            )
        except grpc.RpcError as failure:
            raise error_from(failure, address) from None


def stop_and_await_its_drop(servers, seat):
    servers.stop_shard(seat, snapshot=False)
    wait_until(lambda: servers.coordinator.can_do_without(seat), "the drop")
