"""Modules and ranks that train while the cluster is scaled."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embedps
import embedps.torch as et
from embedps import optim
from embedps._calls.merging import merged
from tests.support.sums import IDS, sums, sums_table


@pytest.fixture
def admin(servers):
    with embedps.connect(servers.address) as connected:
        yield connected


def test_no_step_is_lost_or_doubled_with_prefetch_and_staleness(servers, admin):
    with embedps.connect(servers.address) as client, ThreadPoolExecutor(1) as thread:
        module = et.Embedding(table := sums_table(client))
        optimizer, ids = et.SparseOptimizer(module, staleness=2), torch.from_numpy(IDS)
        ahead, steps = module.prefetch(ids), 0
        scaling = thread.submit(lambda: [admin.scale(shards) for shards in (3, 1, 4)])
        while not scaling.done():
            loss, ahead = -module(ahead).sum(), module.prefetch(ids)
            loss.backward()
            optimizer.step()
            steps += 1
        optimizer.flush()
        assert (len(scaling.result()), sums(table), table.stats().stale_gradients) == (3, [steps], 0)


@pytest.mark.parametrize("device", ["host", "as on an accelerator"])
def test_a_long_accumulation_ends_as_without_a_scaling(servers, admin, monkeypatch, device):
    if device != "host":
        monkeypatch.setattr("embedps.torch._request.EXPANDING_DEVICES", ("cpu",))

    def train(name, counts):
        with embedps.connect(servers.address) as client:
            table = client.create_table(name, 4, 1000, optimizer=optim.Adam(0.1), seed=1)
            module, random = et.Embedding(table), torch.Generator().manual_seed(0)
            optimizer = et.SparseOptimizer(module)
            for turn in range(40):
                loss = (100 * module(torch.randint(100, (50,), generator=random))).sin().sum()
                if turn in counts:
                    admin.scale(counts[turn])
                loss.backward()
                if turn % 20 == 19:
                    optimizer.step()
            return table.get_values().tobytes()

    # At 15 the gradients so far are summed.
    assert train("calm", {}) == train("scaled", {5: 3, 15: 4, 19: 1})


_RANK = """
import sys, torch, embedps, embedps.torch as et
import torch.distributed as dist

address, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
torch.set_num_threads(1)
for name, counts in (("calm", {}), ("scaled", {1: 3, 2: 5, 4: 1})):
    with embedps.connect(address) as client:
        module, random = et.Embedding(client.table(name)), torch.Generator().manual_seed(rank)
        optimizer = et.SparseOptimizer(module)

        def backward():
            (100 * module(torch.randint(100, (50,), generator=random))).sin().sum().backward()

        for step in range(6):
            backward()
            dist.barrier()
            # One rank hears of it and has terms of both kinds. The other does so only as it pushes.
            if rank == step % 2:
                if step in counts:
                    client.scale(counts[step])
                backward()
            if step == 2:
                torch.nn.utils.clip_grad_norm_(optimizer.parameters(), 1.0)
            optimizer.step()
dist.destroy_process_group()
"""


def test_two_ranks_end_as_without_a_scaling(servers, admin, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    calm, scaled = (
        admin.create_table(name, 4, 1000, optimizer=optim.Adam(0.1), seed=1) for name in ("calm", "scaled")
    )

    def run(rank):
        command = [sys.executable, "-c", _RANK, servers.address, tmp_path / "store", str(rank)]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(2) as threads:
        for ended in threads.map(run, range(2)):
            assert ended.returncode == 0, ended.stderr
    assert (len(admin.status().shards), len(calm)) == (1, 100)
    np.testing.assert_array_equal(scaled.get_values(), calm.get_values())


def test_a_merge_that_waits_for_the_shards_holds_up_only_its_own_table(admin, monkeypatch):
    waiting, other = (et.Embedding(sums_table(admin, name)) for name in ("waiting", "other"))
    began, answered = threading.Event(), threading.Event()

    def slowly(*arguments):
        began.set()
        assert answered.wait(30)
        return merged(*arguments)

    monkeypatch.setattr("embedps.torch._record.merged", slowly)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(lambda: [(-waiting([0]).sum()).backward() for _ in range(16)])
        assert began.wait(30)
        second = threads.submit((-waiting([0]).sum()).backward)
        (-other([0]).sum()).backward()
        answered.set()
        first.result(), second.result()
    et.SparseOptimizer([waiting, other]).step()
    assert (sums(waiting.table, [0]), sums(other.table, [0])) == ([17], [1])
