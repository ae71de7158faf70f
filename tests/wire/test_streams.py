"""Calls on gRPC streams that stay open, as 0.1.0 makes them, and the work that follows a reply."""

import threading

import grpc
import numpy as np
import pytest

import embedps
from embedps._wire.framing import pack
from embedps.v1 import shard_pb2
from embedps_server.shard.shard import Shard
from embedps_server.shard.streams import MAX_STREAMS
from tests.support.bare import columns_of
from tests.support.placement import ids_on
from tests.support.sums import IDS, add, sums
from tests.support.waiting import wait_until

A, B = ids_on(0, 2, 2)


def open_streams(servers):
    return len(servers.shards[0]._rows.streams._contexts)


def test_a_generated_stub_gets_one_reply_per_request_until_one_is_refused(shard):
    pushes = [shard.push([A], [[1, 2]]), shard.push([A, B], [[1, 1], [1, 1]])]
    shard.stub.Lookup(shard.lookup([A]))
    replies = shard.stub.PushStream(iter([*pushes, pushes[0], shard.push([A], [[np.nan, 0]]), pushes[1]]))
    assert [columns_of(next(replies))["stale"].item() for _ in range(3)] == [0, 1, 0]
    with pytest.raises(grpc.RpcError, match="finite"):
        next(replies)
    replies = shard.stub.LookupStream(iter([shard.lookup([A]), shard.lookup([B])]))
    assert [columns_of(reply)["embeddings"].tolist() for reply in replies] == [[[-1, -2]], [[1, 1]]]


def test_a_shard_with_no_thread_to_spare_serves_plain_calls(servers, shard):
    released = threading.Event()

    def nothing_yet():
        released.wait()
        yield from ()

    held = [shard.stub.LookupStream(nothing_yet()) for _ in range(MAX_STREAMS)]
    try:
        wait_until(lambda: open_streams(servers) == MAX_STREAMS)
        (reply,) = shard.stub.LookupStream(iter([shard.lookup([A]), shard.lookup([B])]), timeout=30)
        assert (reply.last, list(shard.export()[1])) == (True, [A])
        assert columns_of(shard.stub.Push(shard.push([A], [[1, 1]])))["applied"].item() == 1
        # Stopping does not wait for them.
        servers.shards[0]._rows.streams.close()
        wait_until(lambda: all(each.done() for each in held))
    finally:
        released.set()


def through_a_checkpoint(client, table, _servers):
    client.checkpoint("a")
    client.restore("a")
    return table


def through_a_stop(_client, table, servers):
    for index in range(2):
        servers.restart_shard(index, snapshot=True)
    return table


def through_a_larger_table(_client, table, _servers):
    table.alter(capacity=4 * len(IDS), optimizer=embedps.optim.Adam())
    return table


@pytest.mark.parametrize(
    "then",
    [
        lambda _client, table, _servers: table,
        lambda _client, table, _servers: table.clone("copy"),
        through_a_checkpoint,
        through_a_stop,
        through_a_larger_table,
    ],
)
def test_an_acknowledged_push_is_in_whatever_comes_next(servers, monkeypatch, then):
    # As if the thread that replied were never to run again.
    monkeypatch.setattr(Shard, "finish", lambda _self: None)
    with embedps.connect(servers.address) as client:
        table = client.create_table(
            "t", 16, 2 * len(IDS), optimizer=embedps.optim.SGD(1), initializer="zeros"
        )
        add(table, 3)
        assert servers.shards[0]._shard.guarded._deferred is not None
        assert sums(then(client, table, servers)) == [3]


def test_a_message_that_is_packed_in_pieces_is_plain_protobuf():
    data = np.random.default_rng(0).integers(256, size=300_000, dtype=np.uint8)
    raw = b"".join(pack(shard_pb2.Reply(fences=range(5000)), np.split(data, [7, 1000])))
    assert shard_pb2.Reply.FromString(raw) == shard_pb2.Reply(fences=range(5000), data=data.tobytes())
