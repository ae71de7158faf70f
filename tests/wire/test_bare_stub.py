"""What the .proto files promise to a client in any language."""

import threading

import numpy as np

import embedps
from embedps.v1 import shard_pb2
from embedps_server.rpc.hosting import THREADS
from tests.support.bare import columns_of, id_lists
from tests.support.placement import ids_on
from tests.support.waiting import wait_until

A, B, C = ids_on(0, 2, 3)


def test_lookup_push_put_erase_and_export(servers, shard):
    looked_up = shard.stub.Lookup(shard.lookup([A, B]))
    assert columns_of(looked_up)["embeddings"].tolist() == [[1, 1], [1, 1]]
    shard.stub.Put(shard.put([B, C], [[5, 6], [7, 8]]))
    pushed = columns_of(shard.stub.Push(shard.push([A, B], [[1, 2], [3, 4]], fences=looked_up.fences)))
    assert (pushed["applied"], pushed["stale"]) == (1, 1)
    cursor, rows, _ = shard.export()
    assert rows == {A: [0, -1], B: [5, 6], C: [7, 8]}

    assert columns_of(shard.stub.Erase(shard.request("Erase", id_lists("ids", [B]))))["erased"] == 1
    shard.stub.Push(shard.push([C], [[1, 1]], learning_rates={shard.info.incarnation: 2}))
    assert shard.export(cursor)[1:] == ({C: [5, 6]}, [B])
    present = shard.stub.Contains(shard.request("Contains", id_lists("ids", [A, B])))
    assert columns_of(present)["present"].tolist() == [True, False]
    with embedps.connect(servers.address) as client:
        assert client.table("t").get([A, C]).tolist() == [[0, -1], [5, 6]]
    assert columns_of(shard.stub.Clear(shard.request("Clear", {})))["erased"] == 2


def test_a_ticket_applies_its_call_once(shard):
    shard.stub.Lookup(shard.lookup([A]))
    request = shard.push([A], [[1, 1]])
    assert shard.stub.Push(request) == shard.stub.Push(request)
    assert shard.export()[1] == {A: [0, 0]}


def test_rows_may_travel_as_float16(shard):
    request = shard.lookup([A])
    request.row_dtype = "float16"
    assert columns_of(shard.stub.Lookup(request))["embeddings"].dtype == np.float16
    shard.stub.Push(shard.request("Push", id_lists("ids", [A]) | {"gradients": np.float16([[0.5, 2]])}))
    assert shard.export()[1] == {A: [0.5, -1]}


def test_a_call_may_be_cut_anywhere_into_chunks(shard):
    raw = shard.lookup([A, B]).SerializeToString()
    chunks = [shard_pb2.Chunk(data=raw[start : start + 7]) for start in range(0, len(raw), 7)]
    chunks[0].method, chunks[0].size = "Lookup", len(raw)
    replies = list(shard.stub.Chunked(iter(chunks)))
    whole = b"".join(chunk.data for chunk in replies)
    assert replies[0].size == len(whole)
    assert columns_of(shard_pb2.Reply.FromString(whole))["embeddings"].tolist() == [[1, 1], [1, 1]]


def test_streams_that_stall_leave_threads_for_lookups(shard):
    released = threading.Event()

    def nothing_yet():
        released.wait()
        yield from ()

    streams = [shard.stub.Chunked(nothing_yet()) for _ in range(2 * THREADS)]
    try:
        wait_until(lambda: sum(stream.done() for stream in streams) > THREADS, timeout=5)
        assert shard.stub.Lookup(shard.lookup([A]), timeout=5).fences
    finally:
        released.set()
