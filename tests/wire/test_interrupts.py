"""Ctrl-C, caught, at any moment of a call."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import embedps
from tests.support.clients import TRANSPORTS
from tests.support.interrupts import interrupted
from tests.support.sums import IDS, add, sums, sums_table

# One on each shard.
FEW = IDS[[0, -1]]


@pytest.fixture(params=TRANSPORTS)
def client(request, servers):
    with embedps.connect(servers.address, timeout=20, transport=request.param) as connected:
        yield connected


def test_a_put_that_was_interrupted_never_overtakes_the_next(client):
    table = sums_table(client)
    table.put(IDS, 0.0)
    for moment in itertools.count():
        if not interrupted(lambda: table.put(IDS, -1.0), moment):
            break
        table.put(IDS, float(moment))
        assert sums(table) == [moment]
    assert moment > 100


@pytest.mark.parametrize(
    "call",
    [
        lambda client, table: table.lookup(FEW),
        lambda client, table: table.lookup_async(FEW),
        lambda client, table: table.stats(),
        lambda client, table: client.tables(),
    ],
    ids=["lookup", "async", "stats", "coordinator"],
)
def test_every_thread_carries_on(client, call):
    table = sums_table(client)
    add(table, 1)
    for moment in itertools.count():
        if not interrupted(lambda: call(client, table), moment):
            break
        assert table.lookup_async(FEW).result(20).embeddings[:, 0].tolist() == [1, 1]
    assert moment > 5
    add(table, 1)
    assert (sums(table), client.status().healthy) == ([2], True)


_LOOP = """
import os, random, signal, sys, threading, time
import embedps

def interrupt():
    while caught < 300:
        time.sleep(random.uniform(0, 0.002))
        os.kill(os.getpid(), signal.SIGINT)

def on_signal(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt

with embedps.connect(sys.argv[1], timeout=20, transport=sys.argv[2]) as client:
    table, caught, armed = client.table("sums"), 0, False
    signal.signal(signal.SIGINT, on_signal)
    threading.Thread(target=interrupt).start()
    while caught < 300:
        try:
            armed = True
            while armed:
                table.put(range(2048), 1.0)
        except KeyboardInterrupt:
            caught += 1
    table.put(range(2048), 2.0)
"""


def test_a_loop_of_puts_outlives_real_signals(servers, client):
    table = sums_table(client)
    subprocess.run(
        [sys.executable, "-c", _LOOP, servers.address, client._connection.settings.transport],
        check=True,
        timeout=120,
    )
    assert np.unique(table.get_values()).tolist() == [2]
