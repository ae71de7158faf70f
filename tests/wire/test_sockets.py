"""The client's sockets: when it uses them, and what it does when it cannot."""

import _thread
import contextlib
import gc
import socket
import threading
from collections import Counter
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import embedps
from embedps._transport import sockets
from embedps._transport.link import Link
from embedps._transport.shard_call import ShardCall
from embedps._wire.sockets import HEADER, SocketFailure
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address, transport="socket", timeout=20) as connected:
        yield connected


@pytest.fixture
def grpc_calls(monkeypatch):
    """How often each method was sent over gRPC."""
    counts, send = Counter(), Link.send

    def counted(self, method, *arguments):
        counts[method] += 1
        return send(self, method, *arguments)

    monkeypatch.setattr(Link, "send", counted)
    return counts


def transports(client):
    return [shard.transport for shard in client.status().shards]


def peers_of(servers):
    return [len(shard._sockets._peers) for shard in servers.shards]


def test_every_call_for_rows_goes_on_one_socket_per_shard_which_ends_with_the_client(
    servers, client, grpc_calls
):
    table = sums_table(client)
    for _ in range(20):
        add(table, 1)
    table.put([0, 2047], 20.0)
    assert (table.erase([1]), table.contains([1, 2]).tolist()) == (1, [False, True])
    assert np.unique(table.export().values).tolist() == [20]
    table.clear()
    assert (grpc_calls, transports(client), peers_of(servers)) == ({}, ["socket"] * 2, [1, 1])
    client.close()
    wait_until(lambda: peers_of(servers) == [0, 0])


def test_a_client_goes_back_to_sockets_after_a_restart(servers, client, grpc_calls):
    table = sums_table(client)
    add(table, 1)
    servers.restart_shard(0)
    add(table, 1)
    grpc_calls.clear()
    add(table, 1)
    assert (sums(table), grpc_calls) == ([3], {})


@pytest.mark.parametrize("obstacle", ["closed", "silent", "another program", "an older shard"])
def test_a_shard_whose_port_cannot_be_used_gets_grpc_and_nobody_else_the_key(
    servers, grpc_calls, monkeypatch, obstacle
):
    monkeypatch.setattr(sockets, "_CONNECT_SECONDS", 0.05)
    offer, heard = servers.shards[0]._rows.socket_offer, []

    def greet_wrongly():
        with contextlib.suppress(OSError):
            while True:
                with stranger.accept()[0] as connection:
                    connection.sendall(b"SSH-2.0-OpenSSH\n")
                    heard.append(connection.recv(100))

    def ask(link, timeout, usual=Link._open_socket):
        if link.index == 0:
            raise SocketFailure(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
        return usual(link, timeout)

    with socket.socket() as stranger:
        stranger.bind(("127.0.0.1", 0))
        offer.port = stranger.getsockname()[1]
        if obstacle in ("silent", "another program"):
            stranger.listen()
        if obstacle == "another program":
            threading.Thread(target=greet_wrongly, daemon=True).start()
        if obstacle == "an older shard":
            monkeypatch.setattr(Link, "_open_socket", ask)
        with embedps.connect(servers.address, transport="socket") as client:
            table = sums_table(client)
            for _ in range(5):
                add(table, 1)
            assert (grpc_calls, transports(client)) == ({"Lookup": 5, "Push": 5}, ["grpc", "socket"])
            assert sums(table) == [5]
        with contextlib.suppress(OSError):
            stranger.shutdown(socket.SHUT_RDWR)
    assert set(heard) == ({b""} if obstacle == "another program" else set())


@pytest.mark.parametrize(
    "answer",
    [b"", b"\x01", HEADER.pack(100, 0) + b"half", HEADER.pack(2**32 - 1, 0), HEADER.pack(0, 0) + b"more"],
    ids=["nothing", "half a header", "half a message", "an absurd size", "too much"],
)
def test_what_is_no_reply_is_asked_for_again_over_grpc(servers, client, grpc_calls, answer):
    table, service = sums_table(client), servers.shards[0]._rows
    lookup = table.lookup(IDS)
    (peer,) = servers.shards[0]._sockets._peers.values()

    def apply_and_garble(*arguments):
        del service.answer
        reply = service.answer(*arguments)
        peer.connection.sendall(answer)
        peer.connection.shutdown(socket.SHUT_RDWR)
        return reply

    service.answer = apply_and_garble
    assert (add(table, 1, lookup).applied, sums(table), grpc_calls) == (len(IDS), [1], {"Push": 1})


def test_sockets_leave_half_of_the_descriptors_alone(servers, client, grpc_calls, monkeypatch):
    monkeypatch.setattr(sockets, "_all_open", set())
    monkeypatch.setattr(sockets, "resource", SimpleNamespace(RLIMIT_NOFILE=0, getrlimit=lambda _: (2, 2)))
    table = sums_table(client)
    table.put([0], 0.0)
    add(table, 1)
    assert (dict(grpc_calls), peers_of(servers), sums(table)) == ({"Lookup": 1, "Push": 1}, [1, 0], [1])


def test_a_silent_shard_does_not_cost_another_its_confirmation(servers):
    released, service = threading.Event(), servers.shards[0]._rows
    with embedps.connect(servers.address, timeout=2, transport="socket") as client:
        table, serve = sums_table(client), service._serve
        lookup = table.lookup(IDS)
        service._serve = lambda *arguments: released.wait(30) and serve(*arguments)
        with pytest.raises(embedps.Unavailable) as failure:
            add(table, 1, lookup)
        released.set()
        assert failure.value.shards == (0,)
        assert (failure.value.retry().applied, sums(table)) == (len(IDS), [1])


def test_a_retry_sends_what_the_caller_gave_though_its_array_has_changed(servers):
    with embedps.connect(servers.address, timeout=1, transport="socket") as client:
        table = sums_table(client)
        gradient = table.lookup(IDS).gradient(np.full((len(IDS), 16), -1, np.float32))
        servers.stop_shard(1)
        with pytest.raises(embedps.Unavailable) as failure:
            table.push_gradient(gradient)
        gradient.values[:] = 99
        servers.start_shard(1)
        wait_until(lambda: client.status().healthy)
        failure.value.retry()
        assert sums(table) == [1]


def test_a_refusal_is_sent_once_and_its_buffers_need_no_collector(servers, client, grpc_calls):
    table, refusals = sums_table(client), []

    def refuse(*_arguments):
        refusals.append(True)
        raise embedps.CapacityExceeded("no room")

    def calls():
        return sum(type(each) is ShardCall for each in gc.get_objects())

    servers.shards[0]._rows._serve = refuse
    gc.collect()
    before = calls()
    gc.disable()
    try:
        for _ in range(10):
            with contextlib.suppress(embedps.CapacityExceeded):
                table.lookup(IDS)
                pytest.fail("it was not refused")
        wait_until(lambda: calls() <= before, timeout=5)
    finally:
        gc.enable()
    assert (len(refusals), grpc_calls) == (10, {})


def test_a_process_that_can_start_no_thread_still_trains(servers, monkeypatch):
    def unless_in_the_client(start):
        def refuse(*arguments):
            if threading.current_thread() is threading.main_thread():
                raise RuntimeError("can't start new thread")
            return start(*arguments)

        return refuse

    monkeypatch.setattr(threading.Thread, "start", unless_in_the_client(threading.Thread.start))
    monkeypatch.setattr(_thread, "start_new_thread", unless_in_the_client(_thread.start_new_thread))
    with embedps.connect(servers.address) as client:
        table = sums_table(client)
        add(table, 1)
        add(table, 1)
        assert sums(table) == [2]
    monkeypatch.undo()
