"""Lookups and pushes on streams that stay open, and the work that follows their replies."""

import contextlib
import gc
import threading
from collections import Counter

import grpc
import numpy as np
import pytest

import embedps
from embedps._transport import streams
from embedps._transport.link import Link
from embedps._transport.part import Part
from embedps._wire.framing import Payload
from embedps.v1 import shard_pb2
from embedps_server.durability.shard import Shard
from embedps_server.service.streams import MAX_STREAMS
from tests.support.bare import columns_of
from tests.support.placement import ids_on
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until

A, B = ids_on(0, 2, 2)


@pytest.fixture(params=["auto", "grpc"])
def table(request, servers):
    with embedps.connect(servers.address, transport=request.param) as client:
        table = sums_table(client)
        table.lookup(IDS)
        yield table


@pytest.fixture
def plain_calls(monkeypatch):
    """How often each method was sent outside a stream."""
    counts, send = Counter(), Link.send

    def counted(self, method, *arguments):
        counts[method] += 1
        return send(self, method, *arguments)

    monkeypatch.setattr(Link, "send", counted)
    return counts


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


def test_training_stays_on_streams_and_an_idle_client_holds_none(servers, table, plain_calls, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_SECONDS", 0.5)
    for _ in range(50):
        add(table, 1)
    assert (sums(table), plain_calls) == ([50], {})
    assert 1 <= open_streams(servers) <= 4
    wait_until(lambda: not open_streams(servers), timeout=10)
    add(table, 1)
    assert (sums(table), plain_calls) == ([51], {})


def test_a_shard_with_no_thread_to_spare_serves_plain_calls(servers, shard, table, plain_calls):
    released = threading.Event()

    def nothing_yet():
        released.wait()
        yield from ()

    held = [shard.stub.LookupStream(nothing_yet()) for _ in range(MAX_STREAMS)]
    try:
        wait_until(lambda: open_streams(servers) == MAX_STREAMS)
        (reply,) = shard.stub.LookupStream(iter([shard.lookup([A]), shard.lookup([B])]), timeout=30)
        assert (reply.last, list(shard.export()[1])) == (True, [A])
        for _ in range(5):
            add(table, 1)
        assert sums(table) == [5]
        assert plain_calls["Push"] == 4, "all but the first, to this shard alone"
        # Stopping does not wait for them.
        servers.shards[0]._rows.streams.close()
        wait_until(lambda: all(each.done() for each in held))
    finally:
        released.set()


def test_a_silent_shard_does_not_cost_another_its_confirmation(servers, plain_calls):
    released, service = threading.Event(), servers.shards[0]._rows
    with embedps.connect(servers.address, timeout=2) as client:
        table, serve = sums_table(client), service._serve
        lookup = table.lookup(IDS)
        service._serve = lambda *arguments: released.wait(30) and serve(*arguments)
        with pytest.raises(embedps.Unavailable) as failure:
            add(table, 1, lookup)
        released.set()
        assert (failure.value.shards, plain_calls["Push"]) == ((0,), 0)
        assert (failure.value.retry().applied, sums(table)) == (len(IDS), [1])


def test_a_refusal_is_sent_once_and_its_buffers_need_no_collector(servers, table, plain_calls):
    def refuse(*_arguments):
        raise embedps.CapacityExceeded("no room")

    def parts():
        return sum(type(each) is Part for each in gc.get_objects())

    servers.shards[0]._rows._serve = refuse
    gc.collect()
    before = parts()
    gc.disable()
    try:
        for _ in range(10):
            with contextlib.suppress(embedps.CapacityExceeded):
                table.lookup(IDS)
                pytest.fail("it was not refused")
        wait_until(lambda: parts() <= before, timeout=5)
    finally:
        gc.enable()
    assert plain_calls == {}


def test_a_process_that_can_start_no_thread_makes_plain_calls(servers, plain_calls, monkeypatch):
    start = threading.Thread.start

    def start_unless_in_the_client(thread):
        if threading.current_thread() is threading.main_thread():
            raise RuntimeError("can't start new thread")
        start(thread)

    with embedps.connect(servers.address) as client, monkeypatch.context() as patch:
        table = sums_table(client)
        patch.setattr(threading.Thread, "start", start_unless_in_the_client)
        add(table, 1)
        patch.undo()
        add(table, 1)
        assert (sums(table), plain_calls["Push"]) == ([2], 2)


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
        assert servers.shards[0]._shard._unfinished is not None
        assert sums(then(client, table, servers)) == [3]


@pytest.mark.parametrize("fences", [1, 5000], ids=["in place", "too many other fields"])
def test_a_large_message_is_plain_protobuf_and_never_changes_once_packed(fences):
    payload, reply = Payload(300_000), shard_pb2.Reply(fences=range(fences))
    payload.data[:] = data = np.random.default_rng(0).integers(256, size=300_000, dtype=np.uint8)
    pieces = payload.pack(reply)
    assert (len(pieces) == 1) == (fences == 1)
    first = b"".join(pieces)
    second = b"".join(payload.pack(shard_pb2.Reply(last=True)))
    for raw, fields in ((first, reply), (second, shard_pb2.Reply(last=True))):
        parsed = shard_pb2.Reply.FromString(raw)
        assert parsed.data.rstrip(b"\0") == data.tobytes().rstrip(b"\0")
        parsed.ClearField("data")
        assert parsed == fields
