"""Lost replies, late requests and retries, over every transport."""

import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import embedps
from embedps_server.shard.rows_service import _ReplyBuffer
from embedps_server.store import sessions
from tests.support.clients import TRANSPORTS
from tests.support.lossy_proxy import LossyProxy
from tests.support.servers import Servers
from tests.support.sums import DIM, IDS, add, sums, sums_table
from tests.support.waiting import wait_until

FIRST_HALF, SECOND_HALF = np.split(IDS, 2)


@pytest.fixture(params=TRANSPORTS)
def lossy(request):
    """One shard behind a proxy. Afterwards, `lossy.lose(then)` makes it lose its next reply."""
    proxies = []

    def proxy(_index, address):
        proxies.append(LossyProxy(address))
        return proxies[0].address

    with (
        Servers(shards=1, proxy=proxy) as servers,
        closing(proxies[0]),
        closing(LossyProxy(f"127.0.0.1:{servers.shards[0]._rows.socket_offer.port}")) as for_sockets,
        embedps.connect(servers.address, transport=request.param, timeout=8) as client,
    ):
        proxies.append(for_sockets)
        servers.shards[0]._rows.socket_offer.port = int(for_sockets.address.rpartition(":")[2])
        assert client.status().shards[0].transport == request.param.replace("auto", "shared memory")

        def cut():
            for each in proxies:
                each.cut()

        def lose(then):
            service = servers.shards[0]._rows

            def serve_unheard(*arguments):
                del service._serve
                reply = service._serve(*arguments)
                for each in proxies:
                    each.lose_replies()
                threading.Thread(target=then).start()
                return reply

            service._serve = serve_unheard

        yield SimpleNamespace(servers=servers, client=client, lose=lose, cut=cut)


def test_a_call_whose_reply_is_lost_applies_once_and_gets_the_first_outcome(lossy):
    table = lossy.client.create_table("t", DIM, 1024, optimizer=embedps.optim.SGD(1.0), initializer="zeros")
    table.lookup(FIRST_HALF)

    lossy.lose(then=lossy.cut)
    lookup = table.lookup(SECOND_HALF)
    assert lookup.evicted.tolist() == FIRST_HALF.tolist()

    lossy.lose(then=lossy.cut)
    assert table.push_gradient(lookup, -np.ones((1024, DIM))).applied == 1024
    assert sums(table, SECOND_HALF) == [1]

    lossy.lose(then=lossy.cut)
    assert table.put(FIRST_HALF[:600], 5).tolist() == SECOND_HALF[:600].tolist()

    lossy.lose(then=lossy.cut)
    assert table.erase(FIRST_HALF) == 600
    stats = table.stats()
    assert (stats.rows, stats.misses, stats.hits, stats.evictions) == (424, 2048, 0, 1624)


def test_a_reply_lost_without_a_trace_is_asked_for_again(lossy):
    table = sums_table(lossy.client)
    lookup, service, answered = table.lookup(IDS), lossy.servers.shards[0]._rows, threading.Event()

    def serve_and_fall_silent(*arguments):
        del service._serve
        reply = service._serve(*arguments)
        answered.wait(30)
        return reply

    service._serve = serve_and_fall_silent
    assert add(table, 1, lookup).applied == len(IDS)
    answered.set()
    assert sums(table) == [1]


@pytest.mark.parametrize("snapshot", [False, True], ids=["from the journal", "from a snapshot"])
def test_a_restarted_shard_repeats_the_outcome(servers, impatient, client, snapshot):
    client.create_table("t", DIM, 4, index_num=100).lookup([1, 2])
    table, service = impatient.table("t"), servers.shards[0]._rows
    serve = service._serve

    def serve_and_fail(*arguments):
        serve(*arguments)
        raise OSError("the reply is lost")

    service._serve = serve_and_fail
    with pytest.raises(embedps.Unavailable) as failure:
        table.lookup([3])
    servers.restart_shard(0, snapshot)
    client.table("t").put([3], 7)
    lookup = failure.value.retry()
    assert (lookup.evicted.tolist(), lookup.embeddings.tolist()) == ([1], [[7] * DIM])
    # Its fence is the first attempt's, too.
    assert table.push_gradient(lookup, np.ones((1, DIM))).stale == 1


def test_a_late_or_repeated_request_changes_neither_rows_nor_a_buffer_in_use(servers, client):
    table, service, captured = sums_table(client), servers.shards[0]._rows, []
    serve = service._serve
    service._serve = lambda *arguments: captured.append(arguments) or serve(*arguments)
    add(table, 1)
    add(table, 2)
    old = list(captured)

    def serve_then_replay(*arguments):
        # The reply is in the segment now, and the client has yet to read it.
        reply = serve(*arguments)
        for request in old:
            with pytest.raises(embedps.Unavailable, match="of this shared memory segment is over"):
                serve(*request)
        return reply

    service._serve = serve_then_replay
    assert (len(old), sums(table)) == (4, [3])


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_request_that_arrives_after_its_retry_is_not_applied(servers, transport):
    service, arrived = servers.shards[0]._rows, []

    def delay(*arguments):
        del service._serve
        arrived.append(arguments)
        raise OSError("delayed in the network")

    with embedps.connect(servers.address, transport=transport) as client:
        table = sums_table(client)
        lookup = table.lookup(IDS)
        service._serve = delay
        add(table, 1, lookup)
        add(table, 2)
        with pytest.raises((embedps.OutcomeUnknown, embedps.Unavailable)):
            service._serve(*arrived[0])
        assert sums(table) == [3]


def test_unavailable_names_the_shard_and_retry_finishes_the_call(servers, impatient):
    table = sums_table(impatient)
    lookup = table.lookup(IDS)
    servers.stop_shard(1, snapshot=False)
    with pytest.raises(embedps.Unavailable, match=f"shard 1 at {servers.shard_addresses[1]}") as first:
        add(table, 1, lookup)
    assert (first.value.shards, sums(table, FIRST_HALF)) == ((1,), [1])
    with pytest.raises(embedps.Unavailable) as second:
        first.value.retry()

    servers.start_shard(1)
    wait_until(lambda: impatient.status().healthy)
    add(table, 10)
    result = second.value.retry()
    assert (result.applied, result.stale, sums(table)) == (len(IDS), 0, [11])
    with pytest.raises(embedps.Error, match="finished already"):
        first.value.retry()
    assert sums(table) == [11]


def test_a_forgotten_client_in_doubt_is_told_so_and_an_idle_one_carries_on(
    servers, impatient, client, monkeypatch
):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    table, idle = sums_table(impatient), sums_table(client)
    lookup = table.lookup(IDS)
    idle.lookup(IDS)
    with pytest.MonkeyPatch.context() as patch:
        # The second shard applies the push, and never manages to say so.
        patch.setattr(servers.shards[1]._rows, "_metrics", None)
        with pytest.raises(embedps.Unavailable) as failure:
            add(table, 1, lookup)
    for _ in range(2):
        with embedps.connect(servers.address) as newcomer:
            sums_table(newcomer).lookup(IDS)
    wait_until(lambda: impatient.status().healthy and client.status().healthy)

    with pytest.raises(embedps.OutcomeUnknown, match="shard 1"):
        failure.value.retry()
    assert (sums(table, FIRST_HALF), sums(table, SECOND_HALF)) == ([1], [1])
    add(idle, 10)
    add(table, 100)
    assert (sums(table, FIRST_HALF), sums(table, SECOND_HALF)) == ([111], [111])


@pytest.mark.parametrize("step", ["allocate", "pack"])
def test_a_reply_that_runs_out_of_memory_is_asked_for_again(servers, client, monkeypatch, step):
    table = sums_table(client)
    lookup, failures, sound = table.lookup(IDS), [MemoryError()] * 2, getattr(_ReplyBuffer, step)

    def fail_at_first(*arguments):
        if failures:
            raise failures.pop()
        return sound(*arguments)

    monkeypatch.setattr(_ReplyBuffer, step, fail_at_first)
    assert (add(table, 1, lookup).applied, sums(table), failures) == (len(IDS), [1], [])


def test_confirmed_calls_take_no_memory(servers, client):
    table = sums_table(client)
    for _ in range(20):
        add(table, 1)
    (session,) = servers.shards[0]._shard.guarded.state.sessions.active.values()
    assert len(session.outcomes) == 1
