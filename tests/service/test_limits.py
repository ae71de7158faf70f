"""Past a stated limit comes a refusal or back-pressure. The client would retry other errors for an hour."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import embedps
from embedps._core.spec import spec_to_message
from embedps._wire.channel import open_channel
from embedps.v1 import coordinator_pb2, shard_pb2, shard_pb2_grpc
from embedps_server.rpc.hosting import MAX_CALLS_IN_FLIGHT
from embedps_server.shard.rows_service import MAX_CHUNKED_CALLS
from embedps_server.shard.shard import Shard
from tests.support.servers import Servers
from tests.support.waiting import wait_until

BUDGET = 32 << 20


@pytest.fixture
def servers():
    with Servers(1, memory_budget=BUDGET) as running:
        yield running


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address, timeout=3600, transport="grpc") as connected:
        yield connected


@pytest.fixture
def stub(servers):
    with open_channel(servers.shard_addresses[0]) as channel:
        yield shard_pb2_grpc.ShardStub(channel)


def test_row_width(client):
    widest = client.create_table("widest", 65_536, 10)
    assert widest.lookup([1]).embeddings.shape == (1, 65_536)
    with pytest.raises(embedps.InvalidArgument, match="65,536"):
        client.create_table("wider", (256, 257), 10)
    request = coordinator_pb2.CreateTableRequest(spec=spec_to_message(widest.spec))
    request.spec.name, request.spec.value_shape[0] = "wider", 65_537
    with pytest.raises(embedps.InvalidArgument, match=r"coordinator.*65,536"):
        client._connection.change("CreateTable", request, print)


def test_call_size(client, stub):
    table = client.create_table("t", 65_536, 10_000)
    for call in (table.lookup, lambda ids: table.put(ids, 1.0)):
        with pytest.raises(embedps.InvalidArgument, match="1,073,741,824"):
            call(np.arange(4097))
    assert client.status().shards[0].methods == {}, "nothing was sent"
    with pytest.raises(grpc.RpcError, match="over the limit"):
        list(stub.Chunked(iter([shard_pb2.Chunk(method="Put", size=1 << 40)])))
    with pytest.raises(grpc.RpcError, match="larger than max"):
        stub.Put(shard_pb2.PutRequest(data=bytes(18 << 20)))
    assert len(table.lookup([1]).embeddings) == 1


def test_table_count(client):
    client.create_table("t", 1, 1)
    for doubling in range(10):
        features = {table.name: embedps.Feature(table) for table in client.tables()}
        client.features(features).clone(str(doubling), "zeros")
    with pytest.raises(embedps.CapacityExceeded, match="1024 tables"):
        client.create_table("another", 1, 1)
    client.drop_table("t")
    client.create_table("another", 1, 1)


def test_the_memory_budget_refuses_growth_and_nothing_else(client):
    table, ids = client.create_table("t", 1024, 10**6), np.arange(7000)
    table.put(ids, 1.0)
    client.checkpoint("a")
    growths = [
        lambda: table.lookup(np.arange(9000)),
        lambda: table.put(np.arange(9000), 2.0),
        lambda: table.clone("copy"),
        lambda: table.alter(optimizer=embedps.optim.Adam()),
    ]
    for grow in growths:
        with pytest.raises(embedps.CapacityExceeded, match="memory budget"):
            grow()
    assert [each.spec for each in client.tables()] == [table.spec]
    assert len(table) == 7000
    assert (table.get_values() == 1).all()
    assert table.push_gradient(table.lookup(ids), np.ones((7000, 1024), np.float32)).applied == 7000

    client.drop_table("t")
    client.create_table("next", 1024, 10**6).lookup(ids)
    with pytest.raises(embedps.CapacityExceeded, match="memory budget"):
        client.restore("a")
    assert BUDGET / 2 < client.status().shards[0].bytes <= BUDGET


def test_calls_in_flight_are_bounded_and_the_client_waits_its_turn(client, stub, monkeypatch):
    table, gate, serve = client.create_table("t", 1, 10, initializer="ones"), threading.Event(), Shard.serve
    table.lookup([1])
    monkeypatch.setattr(Shard, "serve", lambda *arguments: gate.wait(60) and serve(*arguments))
    try:
        calls = [stub.Contains.future(shard_pb2.IdsRequest()) for _ in range(MAX_CALLS_IN_FLIGHT + 50)]
        wait_until(lambda: sum(call.done() for call in calls) >= 50, "the refusals")
        assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        push = table.push_gradient_async([1], [[1.0]], lr=1)
        with pytest.raises(TimeoutError):
            push.result(timeout=0.2)
    finally:
        gate.set()
    assert push.result().applied == 1
    assert table.get([1]).item() == 0


def test_stalled_large_calls_leave_threads_for_small_ones(client, stub):
    table, release = client.create_table("t", 1024, 10_000), threading.Event()

    def stalled():
        yield shard_pb2.Chunk(method="Put", size=1 << 20)
        release.wait(60)

    with ThreadPoolExecutor() as pool:
        try:
            calls = [stub.Chunked(stalled()) for _ in range(40)]
            wait_until(lambda: sum(not call.done() for call in calls) == MAX_CHUNKED_CALLS, "the refusals")
            assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.UNAVAILABLE}
            large = pool.submit(table.put, np.arange(5000), 1.0)
            assert table.lookup([-1]).embeddings.shape == (1, 1024)
            assert not large.done()
        finally:
            release.set()
        large.result()
    assert len(table) == 5001
