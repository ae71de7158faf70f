import fcntl
import mmap
import os
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

import embedps
from embedps import optim
from embedps.v1 import shard_pb2
from embedps_server.shard.rows_service import RowsService
from tests.support.bare import columns_of
from tests.support.placement import ids_on
from tests.support.servers import Servers
from tests.support.waiting import wait_until

A, B = ids_on(0, 2, 2)
IDS = np.arange(3000)


def segments_of(*pids):
    """The segments that these processes have mapped or open."""
    names = set()
    for pid in pids:
        names |= {line.split(maxsplit=5)[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines()}
        names |= {os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()}
    return {name for name in names if name.startswith("/memfd:embedps-")}


@pytest.fixture
def message_sizes(monkeypatch):
    """Of every request for rows that a client sends, with its reply."""
    sizes, serve = [], RowsService._serve

    def measured(self, kind, raw, *arguments):
        reply = serve(self, kind, raw, *arguments)
        sizes.append(len(raw) + len(b"".join(reply) if isinstance(reply, list) else reply))
        return reply

    monkeypatch.setattr(RowsService, "_serve", measured)
    return sizes


def train(client, name):
    table = client.create_table(name, 16, 4000, optimizer=optim.Adagrad(0.1), seed=1)
    results = [table.put(IDS, 1)]
    for step in range(1, 4):
        lookup = table.lookup(step * IDS)
        table.push_gradient(lookup, lookup.embeddings)
        results += [lookup.embeddings, lookup.evicted]
    return [*results, *table.get_data()]


def transports(client):
    return {shard.transport for shard in client.status().shards}


def test_rows_stay_out_of_messages_and_results_are_equal(servers, message_sizes):
    with (
        embedps.connect(servers.address) as shared,
        embedps.connect(servers.address, transport="grpc") as plain,
    ):
        results = train(shared, "a")
        assert max(message_sizes) < 1000
        np.testing.assert_equal(train(plain, "b"), results)
        assert max(message_sizes) > 100_000
        assert (transports(shared), transports(plain)) == ({"shared memory"}, {"grpc"})


@pytest.mark.parametrize("obstacle", ["no room", "another user", "another host"])
def test_what_cannot_be_shared_goes_on_a_socket(monkeypatch, message_sizes, obstacle):
    if obstacle == "another user":
        monkeypatch.setattr("embedps._transport.segments.os.geteuid", lambda: os.getuid() + 1)
    if obstacle == "another host":
        # There, the shard's pid and descriptor lead to something else.
        monkeypatch.setattr("embedps._transport.segments.segment_name", lambda number: "other")
    with (
        Servers(memory_budget=1_500_000 if obstacle == "no room" else None) as servers,
        embedps.connect(servers.address) as client,
    ):
        results = train(client, "a")
        assert transports(client) == {"socket"}
        assert min(message_sizes) > 1000
        with embedps.connect(servers.address, transport="grpc") as plain:
            np.testing.assert_equal(train(plain, "b"), results)


def test_a_client_finds_shared_memory_again_after_a_restart(servers, message_sizes):
    with embedps.connect(servers.address) as client:
        table = client.create_table("t", 16, 4000)
        rows = table.get(IDS)
        servers.restart_shard(0)
        assert np.array_equal(table.get(IDS), rows)
        message_sizes.clear()
        assert np.array_equal(table.get(IDS), rows)
        assert max(message_sizes) < 1000


def test_segments_go_when_their_client_closes_or_is_killed(cluster):
    with embedps.connect(cluster.address) as client:
        earlier = segments_of(os.getpid())
        pids = [shard.pid for shard in client.status().shards]
        train(client, "t")
        client.drop_table("t")
        ours = segments_of(os.getpid()) - earlier
        assert ours <= segments_of(*pids)
    script = (
        f"import embedps; c = embedps.connect({cluster.address!r}); c.status(); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        theirs = segments_of(child.pid)
        assert theirs <= segments_of(*pids)
        child.kill()
    assert min(len(ours), len(theirs)) >= 2
    wait_until(lambda: not (ours | theirs) & segments_of(os.getpid(), *pids))


class BareSegment:
    def __init__(self, shard, size=4096):
        self._shard, self._offer = shard, shard.stub.OpenSegment(shard_pb2.OpenSegmentRequest(size=size))
        self.fd = os.open(f"/proc/{self._offer.pid}/fd/{self._offer.fd}", os.O_RDWR)
        fcntl.flock(self.fd, fcntl.LOCK_SH)
        self.memory = mmap.mmap(self.fd, 0)

    def send(self, method, request, turn, **place):
        self.memory[: len(request.data)] = request.data
        place = {"request_size": len(request.data), "reply_offset": 1024} | place
        request.call.shared.CopyFrom(shard_pb2.SharedBuffer(segment=self._offer.segment, turn=turn, **place))
        request.ClearField("data")
        return getattr(self._shard.stub, method)(request)


@pytest.fixture
def segment(shard):
    opened = BareSegment(shard)
    yield opened
    opened.memory.close()
    os.close(opened.fd)


def test_a_late_call_neither_applies_nor_writes_to_the_segment(shard, segment):
    reply = segment.send("Lookup", shard.lookup([A]), turn=5)
    assert not reply.data
    assert columns_of(reply, segment.memory[1024:])["embeddings"].tolist() == [[1, 1]]
    segment.memory[1024:] = b"\x07" * 3072
    for turn in (5, 4, 0):
        with pytest.raises(grpc.RpcError, match=f"turn {turn} "):
            segment.send("Lookup", shard.lookup([B]), turn)
    assert set(segment.memory[1024:]) == {7}
    assert list(shard.export()[1]) == [A]


def test_places_outside_the_segment_are_refused(shard, segment):
    places = [(64, 8192), (2**63, 2**63), (128, 64), (64, 100), (8, 64)]
    for turn, (size, offset) in enumerate(places, 1):
        with pytest.raises(grpc.RpcError) as refusal:
            segment.send("Lookup", shard.lookup([A]), turn, request_size=size, reply_offset=offset)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert shard.export()[1] == {}


def test_a_reply_that_does_not_fit_comes_in_the_message(shard, segment):
    reply = segment.send("Lookup", shard.lookup([A]), turn=1, reply_offset=4096)
    assert columns_of(reply)["embeddings"].tolist() == [[1, 1]]


def test_a_segment_cannot_shrink_or_be_absurdly_large(shard, segment):
    with pytest.raises(PermissionError):
        os.ftruncate(segment.fd, 0)
    for size, code in [(0, "INVALID_ARGUMENT"), (2**64 - 1, "RESOURCE_EXHAUSTED")]:
        with pytest.raises(grpc.RpcError, match=code):
            shard.stub.OpenSegment(shard_pb2.OpenSegmentRequest(size=size))


def test_the_shard_applies_and_journals_what_it_checked_whatever_the_segment_holds_later(
    servers, shard, segment, monkeypatch
):
    storage = servers.shards[0]._shard.storage
    append = storage.append

    def scribble_then_append(*arguments, **named):
        segment.memory[:] = b"\xff" * 4096
        append(*arguments, **named)

    monkeypatch.setattr(storage, "append", scribble_then_append)
    segment.send("Put", shard.put([A], [[3, 4]]), turn=1)
    assert shard.export()[1] == {A: [3, 4]}
    servers.restart_shard(0)
    with embedps.connect(servers.address) as client:
        assert client.table("t").get(A, insert=False).tolist() == [3, 4]
