"""500 clients at once, each with its own channels, session and sockets, on real shards."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest

import embedps
from embedps_server.machine.memory import allow_many_connections
from tests.support.clients import tidy_client
from tests.support.waiting import wait_until

CLIENTS, IDS, DIM, STEPS_PER_CLIENT = 500, 5000, 64, 30


def train(address, number, steps, at_gate, gate, stop):
    """Returns what it added to the sums, and how its rows travelled."""
    random, added = np.random.default_rng(number), np.zeros(IDS)
    with embedps.connect(address, transport="socket", timeout=120) as client:
        table, gradients = client.table("sums"), np.full((128, DIM), -1, np.float32)
        table.lookup([0, IDS - 1])
        at_gate.append(number)
        # A pipe lets all go at once. A barrier does so one by one, and the first keep the GIL from the last.
        os.read(gate, 1)
        while not stop.is_set():
            ids = random.integers(IDS, size=128)
            table.push_gradient(table.lookup(ids), gradients)
            np.add.at(added, ids, 1)
            steps[number] += 1
        return added, all(link.sockets._idle for link in client._connection.links)


@pytest.fixture
def patient_threads():
    """Each thread that waits for the GIL wakes every 5 ms to ask for it. 500 of them fill two cores so."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("patient_threads")
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_sums_are_exact_memory_and_threads_are_flat_and_none_is_starved(cluster, request):
    allow_many_connections()
    with tidy_client(cluster.address) as client, ThreadPoolExecutor(CLIENTS) as pool:
        table = client.create_table(
            "sums", DIM, index_num=IDS, optimizer=embedps.optim.SGD(1), initializer="zeros"
        )
        shards = [psutil.Process(shard.pid) for shard in client.status().shards]
        threads_before = [shard.num_threads() for shard in shards]
        at_gate, stop, steps, memory = [], threading.Event(), [0] * CLIENTS, []
        gate, opener = os.pipe()
        request.addfinalizer(lambda: os.close(gate))
        trainers = [
            pool.submit(train, cluster.address, n, steps, at_gate, gate, stop) for n in range(CLIENTS)
        ]
        try:
            with open(opener, "wb"):
                wait_until(lambda: len(at_gate) == CLIENTS, "all to connect", 120)
            for part in range(1, 31):
                goal = part * CLIENTS * STEPS_PER_CLIENT / 30
                wait_until(lambda goal=goal: sum(steps) >= goal or wait(trainers, 0).done)
                memory.append([shard.memory_info().rss / 2**20 for shard in shards])
            threads, made = [shard.num_threads() for shard in shards], np.array(steps)
        finally:
            stop.set()
        added, on_sockets = zip(*(trainer.result() for trainer in trainers), strict=True)

        np.testing.assert_array_equal(table.get(np.arange(IDS))[:, 0], np.sum(added, axis=0))
        assert all(on_sockets)
        assert made.min() >= np.median(made) / 3
        # The first third warms up. Medians, because a snapshot's buffers come and go.
        assert (np.median(memory[20:], axis=0) - np.median(memory[10:20], axis=0)).max() < 16
        assert (np.array(threads) - threads_before).max() < CLIENTS / 5
