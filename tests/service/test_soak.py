"""32 clients at once. EMBEDPS_SOAK_SECONDS=60 runs the full minute, and pytest -s shows its figures."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest

import embedps
from tests.support.clients import TRANSPORTS, tidy_client

SECONDS = float(os.environ.get("EMBEDPS_SOAK_SECONDS", "9"))
TRAINERS = 31
SUMMED_IDS, EXPORTED_IDS, DIM = 5000, 400_000, 64


def train(address, number, start, stop):
    """Adds to shared sums, and churns a full table. Returns what it added, and when each step ended."""
    random, added, times = np.random.default_rng(number), np.zeros(SUMMED_IDS), []
    with embedps.connect(address, transport=TRANSPORTS[number % 3]) as client:
        features = client.features({name: embedps.Feature(name) for name in ("sums", "churn", "exported")})
        gradients = dict.fromkeys(("sums", "churn", "exported"), np.full((256, DIM), -1, np.float32))
        start.wait(60)
        times.append(time.monotonic())
        while not stop.is_set():
            highs = {"sums": SUMMED_IDS, "churn": 2**62, "exported": EXPORTED_IDS}
            batch = {name: random.integers(high, size=256) for name, high in highs.items()}
            features.push_gradient(features.lookup(batch), gradients)
            np.add.at(added, batch["sums"], 1)
            times.append(time.monotonic())
    return added, np.diff(times)


def read_slowly(address, start, stop):
    """One export that lasts the whole run."""
    seen = np.zeros(EXPORTED_IDS, int)
    with embedps.connect(address, transport="grpc") as client:
        start.wait(60)
        for chunk in client.table("exported").export_chunks():
            assert (chunk.values == chunk.values[:, :1]).all(), "each row is read whole"
            np.add.at(seen, chunk.ids, 1)
            stop.wait(SECONDS / 15)
        assert stop.is_set()
    return seen


@pytest.fixture
def client(cluster):
    with tidy_client(cluster.address) as connected:
        yield connected


@pytest.mark.timeout(SECONDS + 240)
@pytest.mark.slow
def test_no_error_no_starved_client_and_flat_memory(client):
    options = {"optimizer": embedps.optim.SGD(1), "initializer": "zeros"}
    sums = client.create_table("sums", DIM, index_num=SUMMED_IDS, **options)
    churn = client.create_table("churn", DIM, 20_000, **options)
    client.create_table("exported", DIM, index_num=EXPORTED_IDS, **options).put(np.arange(EXPORTED_IDS), 0.0)
    status = client.status()
    pids = [os.getpid(), status.coordinator.pid, *(shard.pid for shard in status.shards)]
    start, stop, memory = threading.Barrier(TRAINERS + 2), threading.Event(), []
    with ThreadPoolExecutor(TRAINERS + 1) as pool:
        reader = pool.submit(read_slowly, client.address, start, stop)
        trainers = [pool.submit(train, client.address, number, start, stop) for number in range(TRAINERS)]
        try:
            start.wait(60)
            for _ in range(30):
                wait([reader, *trainers], SECONDS / 30, "FIRST_EXCEPTION")
                memory.append([psutil.Process(pid).memory_info().rss / 2**20 for pid in pids])
        finally:
            stop.set()
    added, durations = zip(*(trainer.result() for trainer in trainers), strict=True)
    steps = np.array([len(each) for each in durations])
    # The first third warms up. Medians, because a snapshot's buffers come and go.
    middle, last = np.median(memory[10:20], axis=0), np.median(memory[20:], axis=0)
    print(
        f"\nsteps per client: {steps.min()} to {steps.max()}; longest step {max(map(max, durations)):.2f} s; "
        f"MiB of the clients, the coordinator and the shards: {middle.round()}, then {last.round()}"
    )
    assert (reader.result() == 1).all()
    np.testing.assert_array_equal(sums.get(np.arange(SUMMED_IDS))[:, 0], np.sum(added, axis=0))
    assert churn.stats().evictions > 0
    assert [shard.pid for shard in client.status().shards] == pids[2:]
    assert steps.min() >= np.median(steps) / 2
    assert (last - middle).max() < 16
