"""A shard's socket port, as a client that knows only `OpenSocketReply` sees it. Some of them misbehave."""

import contextlib
import random
import socket
import struct
import threading
import tracemalloc

import grpc
import numpy as np
import pytest

import embedps
from embedps.v1 import shard_pb2
from embedps_server.rpc import socket_host, socket_peer
from embedps_server.rpc.hosting import THREADS
from tests.support.bare import BareShard, columns_of, id_lists
from tests.support.placement import ids_on
from tests.support.servers import Servers
from tests.support.waiting import wait_until

A, B = ids_on(0, 2, 2)
LOOKUP, PUSH, PUT = 1, 2, 3
INVALID = 256 + grpc.StatusCode.INVALID_ARGUMENT.value[0]
MIB = 1 << 20


def frame(code, body):
    return struct.pack("<II", len(body), code) + body


class BareSocket(socket.socket):
    def __init__(self, offer, with_key=True):
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.settimeout(30)
        self.connect(("127.0.0.1", offer.port))
        assert self.read(16) == offer.greeting
        self.sendall(offer.key if with_key else b"")

    def read(self, size):
        """Fewer bytes if the shard hangs up."""
        got = b""
        with contextlib.suppress(ConnectionError):
            while len(got) < size and (piece := self.recv(size - len(got))):
                got += piece
        return got

    def reply(self):
        size, code = struct.unpack("<II", self.read(8))
        body = self.read(size)
        return code, body.decode() if code else columns_of(shard_pb2.Reply.FromString(body))

    def call(self, code, request):
        self.sendall(frame(code, request.SerializeToString()))
        return self.reply()

    def is_hung_up(self):
        return self.read(1) == b""


def offer_of(shard):
    return shard.stub.OpenSocket(shard_pb2.OpenSocketRequest())


@pytest.fixture
def connect(shard):
    offer = offer_of(shard)
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(BareSocket(offer, **options))


@pytest.fixture
def host(servers):
    return servers.shards[0]._sockets


def test_it_answers_as_grpc_does_and_goes_on_after_a_refusal(shard, connect):
    peer, push = connect(), shard.push([A], [[1, 2]])
    assert peer.call(LOOKUP, shard.lookup([A]))[1]["embeddings"].tolist() == [[1, 1]]
    assert peer.call(PUSH, push)[1]["applied"].item() == 1
    code, text = peer.call(PUSH, shard.push([A], [[np.nan, 0]]))
    assert (code, "finite" in text) == (INVALID, True)
    # One ticket counts once, whichever way it comes.
    assert columns_of(shard.stub.Push(push))["applied"].item() == peer.call(PUSH, push)[1]["applied"].item()
    assert shard.export()[1] == {A: [0, -1]}


def test_requests_may_come_a_byte_at_a_time_or_many_at_once(shard, connect):
    peer = connect()
    for byte in frame(LOOKUP, shard.lookup([A]).SerializeToString()):
        peer.sendall(bytes([byte]))
    assert peer.reply()[0] == 0
    peer.sendall(b"".join(frame(PUSH, shard.push([A], [[1, 0]]).SerializeToString()) for _ in range(20)))
    assert [peer.reply()[0] for _ in range(20)] == [0] * 20
    assert shard.export()[1] == {A: [-19, 1]}


def test_without_the_key_nothing_is_read_reserved_or_answered(servers, shard, connect, host, monkeypatch):
    read, key = [], offer_of(shard).key
    monkeypatch.setattr(socket_peer, "message_buffer", read.append)
    put = frame(PUT, shard.put([A], [[5, 5]]).SerializeToString())
    another_shards = servers.shards[1]._rows.socket_offer.key
    for wrong in (b"", key[:-1] + bytes([key[-1] ^ 1]), bytes(32), another_shards):
        for request in (put, struct.pack("<II", 60 * MIB, PUT) + bytes(32)):
            peer = connect(with_key=False)
            peer.sendall(wrong + request)
            assert peer.is_hung_up()
    assert (read, host._room._held, shard.export()[1]) == ([], {}, {})


def test_a_key_ends_with_its_process(servers, shard):
    old = offer_of(shard)
    servers.restart_shard(0)
    with BareSocket(servers.shards[0]._rows.socket_offer, with_key=False) as peer:
        peer.sendall(old.key + frame(LOOKUP, shard.lookup([A]).SerializeToString()))
        assert peer.is_hung_up()


def test_peers_that_give_no_key_make_way_and_run_out_of_time(shard, connect, monkeypatch):
    monkeypatch.setattr(socket_host, "_MOST_WITHOUT_KEY", 4)
    known = connect()
    assert known.call(LOOKUP, shard.lookup([A]))[0] == 0
    mute = [connect(with_key=False) for _ in range(10)]
    assert all(each.is_hung_up() for each in mute[:6])
    assert connect().call(LOOKUP, shard.lookup([A]))[0] == 0
    monkeypatch.setattr(socket_peer, "_KEY_SECONDS", 0.1)
    assert connect(with_key=False).is_hung_up()
    assert known.call(LOOKUP, shard.lookup([A]))[0] == 0


@pytest.mark.parametrize("header", [(2**32 - 1, PUT), (66 * MIB, PUT), (8, 0), (8, 8)])
def test_a_header_past_the_limits_is_refused_before_its_message_comes(connect, header):
    peer = connect()
    peer.sendall(struct.pack("<II", *header))
    assert (peer.reply()[0], peer.is_hung_up()) == (INVALID, True)


def test_half_messages_take_no_thread_and_hold_up_nobody(shard, connect):
    threads = threading.active_count()
    waiting = [
        (connect(), frame(PUSH, shard.push([A], [[1, 0]]).SerializeToString())) for _ in range(5 * THREADS)
    ]
    for cut, (peer, request) in enumerate(waiting):
        peer.sendall(request[:cut])
    assert connect().call(LOOKUP, shard.lookup([A]))[0] == 0
    assert threading.active_count() <= threads
    for cut, (peer, request) in enumerate(waiting):
        peer.sendall(request[cut:])
        assert peer.reply()[0] == 0
    assert shard.export()[1] == {A: [1 - len(waiting), 1]}


def test_large_messages_that_stand_still_lose_their_room_to_those_that_wait(servers, shard, connect, host):
    tracemalloc.start()
    try:
        stalled = [connect() for _ in range(12)]
        for peer in stalled:
            peer.sendall(struct.pack("<II", 64 * MIB, PUT) + bytes(1000))
        wait_until(lambda: len(host._room._held) + len(host._room._line) == len(stalled))
        assert connect().call(LOOKUP, shard.lookup([A]))[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 300 * MIB
    finally:
        tracemalloc.stop()
    with embedps.connect(servers.address, transport="socket", timeout=600) as client:
        table = client.create_table("wide", 1024, 1000)
        table.put(np.arange(500), 1.0)
        assert (table.get(np.arange(500)) == 1).all()
        assert {each.transport for each in client.status().shards} == {"socket"}
    assert len(host._peers) < len(stalled)


def test_a_peer_that_reads_no_reply_holds_up_nobody(servers):
    with (
        BareShard(servers.address, value_shape=[4096], capacity=4000) as shard,
        contextlib.ExitStack() as stack,
    ):
        ids = ids_on(0, 2, 500)
        for _ in range(2 * THREADS):
            deaf = stack.enter_context(BareSocket(offer_of(shard)))
            deaf.sendall(frame(LOOKUP, shard.lookup(ids).SerializeToString()))
        with BareSocket(offer_of(shard)) as peer:
            assert (peer.call(LOOKUP, shard.lookup(ids))[1]["embeddings"] == 1).all()


def damaged(raw, chance):
    raw = bytearray(raw)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at, kind = chance.randrange(len(raw) + 1), chance.randrange(4)
        if kind == 0:
            raw[at : at + 1] = chance.randbytes(1)
        elif kind == 1:
            raw[at : at + 4] = chance.choice([b"\xff\xff\xff\xff", bytes(4), b"\x80\x80\x80\x80"])
        elif kind == 2:
            del raw[at : at + chance.choice([1, 8, 1000])]
        else:
            raw[at:at] = chance.randbytes(chance.choice([1, 8, 100]))
    return bytes(raw)


@pytest.mark.parametrize("framing_too", [False, True])
def test_damaged_requests_are_served_or_refused_and_the_journal_replays(framing_too, caplog):
    chance, codes = random.Random(framing_too), set()
    with Servers() as servers, BareShard(servers.address) as shard:
        offer = offer_of(shard)
        makers = {
            LOOKUP: lambda: shard.lookup([A, B]),
            PUSH: lambda: shard.push([A, B], [[1, 2], [3, 4]]),
            PUT: lambda: shard.put([A], [[1, 2]]),
            4: lambda: shard.request("Erase", id_lists("ids", [B])),
            5: lambda: shard.request("Contains", id_lists("ids", [A])),
            7: lambda: shard.request("Export", {"since": np.int64([])}),
        }
        for _ in range(1500):
            code = chance.choice(list(makers))
            request = makers[code]()
            data, body = request.data, request.SerializeToString()
            if chance.random() < 0.5:
                # As our own client packs it, for the shard to read in place.
                request.ClearField("data")
                size = bytes([len(data) | 0x80, 0x80, 0x80, 0x80, 0])
                body = b"\x0a\x00\x0a" + size + data + request.SerializeToString()
            code = chance.randint(1, 7) if chance.random() < 0.1 else code
            with BareSocket(offer) as peer:
                peer.sendall(
                    damaged(frame(code, body), chance) if framing_too else frame(code, damaged(body, chance))
                )
                with contextlib.suppress(OSError):
                    peer.shutdown(socket.SHUT_WR)
                answers = peer.read(MIB)
            assert answers or framing_too
            codes |= {struct.unpack_from("<II", answers)[1]} if answers else set()
        internal = grpc.StatusCode.INTERNAL.value[0]
        assert {0, INVALID} <= codes
        assert all(code == 0 or code > 256 for code in codes - {256 + internal}), codes
        assert (256 + internal not in codes, [each for each in caplog.records if each.exc_info]) == (True, [])
        wait_until(lambda: not servers.shards[0]._sockets._peers)
        assert not servers.shards[0]._sockets._room._held
        rows = shard.export()[1]
        servers.restart_shard(0)
        with BareShard(servers.address) as again:
            assert again.export()[1] == rows
