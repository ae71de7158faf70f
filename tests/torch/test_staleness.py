"""Steps that return before their pushes are confirmed."""

import copy
import gc
import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import embedps
import embedps.torch as et
from embedps import optim
from tests.support.sums import IDS, sums, sums_table
from tests.support.waiting import wait_until


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address, timeout=20) as connected:
        yield connected


@pytest.fixture
def gate(servers):
    """The second shard serves a push only for a `release()`."""
    permits, service = threading.Semaphore(0), servers.shards[1]._rows
    serve = service._serve

    def when_let_through(kind, *arguments):
        assert kind.method != "Push" or permits.acquire(timeout=60)
        return serve(kind, *arguments)

    service._serve = when_let_through
    yield permits
    permits.release(100)


class Trainer:
    def __init__(self, client, staleness):
        self.table = sums_table(client)
        self.module = et.Embedding(self.table)
        self.optimizer = et.SparseOptimizer(self.module, staleness=staleness)

    def backward(self, amount=1):
        (-amount * self.module(torch.from_numpy(IDS)).sum()).backward()

    def step(self, amount=1):
        self.backward(amount)
        self.optimizer.step()


def test_a_step_waits_only_when_more_pushes_than_that_are_unconfirmed(client, gate):
    trainer = Trainer(client, staleness=2)
    trainer.step(1)
    trainer.step(10)
    trainer.backward(100)
    with ThreadPoolExecutor(1) as thread:
        third = thread.submit(trainer.optimizer.step)
        wait_until(lambda: len(trainer.optimizer._pushes._line) == 3 and sums(trainer.table) == [0, 1])
        assert not third.done()
        gate.release()
        third.result(30)
    wait_until(lambda: sums(trainer.table) == [1, 11])
    gate.release(2)
    trainer.optimizer.flush()
    assert sums(trainer.table) == [111]


def test_pushes_apply_in_order_with_the_rate_of_their_step(client):
    def train(name, staleness):
        module = et.Embedding(client.create_table(name, 4, 100, optimizer=optim.Adam(0.1), seed=1))
        optimizer, random = et.SparseOptimizer(module, staleness=staleness), torch.Generator().manual_seed(0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        for _ in range(60):
            module(torch.randint(50, (20,), generator=random)).backward(torch.randn(20, 4, generator=random))
            optimizer.step()
            scheduler.step()
        return et.read_weight(module.table, 50)

    assert torch.equal(train("late", 5), train("at once", 0))


SAVES = {
    "checkpoint": lambda trainer, other: other.checkpoint("a"),
    "export": lambda trainer, other: other.table("sums").export(),
    "export_chunks": lambda trainer, other: list(trainer.table.export_chunks()),
    "get_data": lambda trainer, other: trainer.table.get_data(),
    "clone": lambda trainer, other: trainer.table.clone("copy"),
    "read_weight": lambda trainer, other: et.read_weight(trainer.table),
    "the model's state": lambda trainer, other: trainer.module.state_dict(),
    "the optimizer's state": lambda trainer, other: trainer.optimizer.state_dict(),
    "torch.save": lambda trainer, other: torch.save(trainer.module, io.BytesIO()),
    "flush": lambda trainer, other: trainer.optimizer.flush(),
}
OTHER_WAITS = {
    "freeze": lambda trainer, other: trainer.table.alter(trainable=False),
    "close": lambda trainer, other: trainer.table._connection.close(),
}


@pytest.mark.parametrize("action", [*SAVES, *OTHER_WAITS])
def test_it_is_waited_for_by(servers, client, gate, action, monkeypatch):
    trainer = Trainer(client, staleness=3)
    for _ in range(3):
        trainer.step()
    changed = trainer.optimizer._pushes._changed
    monkeypatch.setattr(changed, "wait", lambda timeout, wait=changed.wait: gate.release() or wait(timeout))
    with embedps.connect(servers.address) as other:
        (SAVES | OTHER_WAITS)[action](trainer, other)
        assert sums(other.table("sums")) == [3]


def test_after_an_outage_the_error_comes_later_nothing_is_saved_and_nothing_is_lost(servers, client):
    with embedps.connect(servers.address, timeout=1) as impatient:
        trainer = Trainer(impatient, staleness=2)
        outputs = [trainer.module(torch.from_numpy(IDS)) for _ in range(3)]
        servers.stop_shard(1, snapshot=False)
        for number, output in enumerate(outputs):
            (-output.sum()).backward()
            if number < 2:
                trainer.optimizer.step()
        for name in SAVES.keys() - {"flush"}:
            with pytest.raises(embedps.Unavailable, match=r"2 step.*not confirmed.*shard 1.*flush\(\)"):
                SAVES[name](trainer, client)
        with pytest.raises(embedps.Unavailable, match="shard 1") as failure:
            trainer.optimizer.step()
        assert (failure.value.shards, client.checkpoints()) == ((1,), [])
        servers.start_shard(1)
        wait_until(lambda: impatient.status().healthy)
        trainer.step(10)
        trainer.optimizer.flush()
        assert sums(trainer.table) == [13]


@pytest.mark.parametrize("returns", [True, False])
def test_closing_after_a_reported_outage_tries_again_or_warns(servers, client, recwarn, returns):
    with embedps.connect(servers.address, timeout=1) as impatient:
        trainer = Trainer(impatient, staleness=2)
        trainer.backward()
        servers.stop_shard(1)
        trainer.optimizer.step()
        with pytest.raises(embedps.Unavailable):
            trainer.optimizer.flush()
        if returns:
            servers.start_shard(1)
            wait_until(lambda: impatient.status().healthy)
    assert any("given up" in str(each.message) for each in recwarn) != returns
    assert not returns or sums(client.table("sums")) == [1]


def test_a_refusal_is_raised_once_and_later_steps_are_applied(client):
    trainer = Trainer(client, staleness=1)
    trainer.backward(1)
    trainer.table.alter(trainable=False)
    trainer.optimizer.step()
    trainer.table.alter(trainable=True)
    with pytest.raises(embedps.InvalidArgument, match="not trainable"):
        trainer.step(10)
    trainer.step(100)
    assert sums(trainer.table.clone("copy")) == [110]


def test_an_infinity_is_refused_by_its_own_step(client):
    trainer = Trainer(client, staleness=4)
    trainer.step()
    with pytest.raises(embedps.InvalidArgument, match="finite"):
        trainer.step(torch.inf)
    trainer.optimizer.zero_grad()
    trainer.optimizer.flush()
    assert sums(trainer.table) == [1]


def test_closing_raises_an_error_that_nobody_has_seen(client):
    trainer = Trainer(client, staleness=1)
    trainer.backward()
    client.drop_table("sums")
    trainer.optimizer.step()
    embedps.connect(client.address).close()
    with pytest.raises(embedps.Error, match=r"1 step.* not confirmed.*sums"):
        client.close()
    with pytest.raises(embedps.Error, match="closed"):
        client.tables()


def test_the_failure_of_an_optimizer_that_is_gone_refuses_one_save(client):
    trainer = Trainer(client, staleness=1)
    trainer.backward()
    client.drop_table("sums")
    trainer.optimizer.step()
    sums_table(client, "other")
    del trainer
    gc.collect()
    with pytest.raises(embedps.Error, match="given up"):
        client.checkpoint("a")
    assert client.checkpoint("a").name == "a"


def test_a_copy_keeps_the_setting_and_a_bad_one_is_refused(client, gate):
    trainer = copy.deepcopy(Trainer(client, staleness=1))
    trainer.step()
    gate.release()
    trainer.optimizer.flush()
    assert sums(trainer.table) == [1]
    for bad in (-1, 1.5, "1", None):
        with pytest.raises(embedps.InvalidArgument, match="staleness"):
            et.SparseOptimizer(trainer.module, staleness=bad)


_ENDS_WITHOUT_A_FLUSH = """
import sys, torch, embedps, embedps.torch as et
client = embedps.connect(sys.argv[1])
for name in ("doomed", "sums"):
    module = et.Embedding(client.table(name))
    optimizer = et.SparseOptimizer(module, staleness=20)
    outputs = [module(torch.arange(2048)) for _ in range(20)]
    if name == "doomed":
        client.drop_table(name)
    for output in outputs:
        (-output.sum()).backward()
        optimizer.step()
"""


def test_a_program_that_just_ends_sends_its_pushes_and_warns_of_those_that_failed(servers, client):
    table, _ = sums_table(client), sums_table(client, "doomed")
    command = [sys.executable, "-c", _ENDS_WITHOUT_A_FLUSH, servers.address]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert sums(table) == [20]
    assert "20 step(s) are not confirmed" in ended.stderr
    assert "doomed" in ended.stderr
