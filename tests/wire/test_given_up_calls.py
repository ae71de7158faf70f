"""A call that Ctrl-C gave up goes on in its thread. Here it is held at each step, and let go later."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import embedps
from embedps._transport.session import Session
from tests.support.sums import IDS, sums, sums_table

# All on the first shard.
SOME = IDS[:4]


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address, timeout=20, transport="grpc") as connected:
        yield connected


@pytest.fixture
def give_up(client):
    """Interrupts a put once its thread reaches `owner.method`. Returns what lets the thread finish."""
    gates = []

    def interrupt_put(table, owner, method, after=False):
        usual, reached, gate, sends = getattr(owner, method), threading.Event(), threading.Event(), []
        gates.append(gate)

        def held(*arguments):
            result = usual(*arguments) if after else None
            reached.set()
            assert gate.wait(20)
            return result if after else usual(*arguments)

        def at_once(work, calls):
            sends.extend(pool.submit(work, call) for call in calls)
            assert reached.wait(20)
            raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, method, held)
            patch.setattr(client._connection, "at_once", at_once)
            with pytest.raises(KeyboardInterrupt):
                table.put(SOME, -1.0)

        def finish():
            gate.set()
            for send in sends:
                assert isinstance(send.exception(20), embedps.Error)

        return finish

    with ThreadPoolExecutor(4) as pool:
        yield interrupt_put
        for gate in gates:
            gate.set()


def test_the_refusal_of_one_does_not_let_another_through(client, give_up):
    table, link = sums_table(client), client._connection.links[0]
    finish_first = give_up(table, link, "send")
    table.put(SOME, 1.0)
    finish_second = give_up(table, link, "send")
    finish_first()
    table.put(SOME, 2.0)
    finish_second()
    assert sums(table, SOME) == [2]


def test_one_that_is_just_taking_its_ticket_does_not_let_another_through(client, give_up):
    table, link = sums_table(client), client._connection.links[0]
    finish_first = give_up(table, Session, "issue", after=True)
    finish_second = give_up(table, link, "send")
    table.put(SOME, 2.0)
    finish_second()
    finish_first()
    assert sums(table, SOME) == [2]


def test_one_that_is_opening_a_session_does_not_let_another_through(client, give_up):
    table, link = sums_table(client), client._connection.links[0]
    finish_first = give_up(table, link, "ask")
    finish_second = give_up(table, link, "send")
    finish_first()
    table.put(SOME, 2.0)
    finish_second()
    assert sums(table, SOME) == [2]
