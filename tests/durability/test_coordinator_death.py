"""The coordinator dies at each step of each change, and a new one takes over its folder."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import embedps
from embedps_server.durability.manifests import Manifests
from embedps_server.service import transactions
from embedps_server.service.shard_group import ShardGroup
from tests.support.servers import Servers
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until


class Reaper:
    """Lets the coordinator take so many steps. All that it tries after them fails, as if it were dead."""

    def __init__(self, patch):
        self.steps_left, self.dead = None, threading.Event()
        call = ShardGroup.call

        def one_shard_then_all(group, method, request, patience):
            # An idle coordinator's calls are no steps of the change.
            if patience < 1 and not self.dead.is_set():
                return call(group, method, request, patience)
            self._step()
            getattr(group._control[0], method)(request, wait_for_ready=True)
            self._step()
            work = call(group, method, request, patience)
            self._step()
            return work

        patch.setattr(ShardGroup, "call", one_shard_then_all)
        for owner, name in ((transactions, "write_catalog"), (Manifests, "write"), (Manifests, "tidy")):
            patch.setattr(owner, name, self._between_steps(getattr(owner, name)))

    def _between_steps(self, function):
        def call(*arguments):
            self._step()
            function(*arguments)
            self._step()

        return call

    def _step(self):
        if self.steps_left == 0:
            self.dead.set()
            raise embedps.Unavailable("the coordinator is dead")
        if self.steps_left is not None:
            self.steps_left -= 1


@pytest.fixture
def at_every_step(servers, monkeypatch):
    """Yields numbers, each with a function that runs a change while the coordinator dies at that step."""
    reaper = Reaper(monkeypatch)

    def run(step, change):
        nonlocal survived
        reaper.steps_left = step
        with ThreadPoolExecutor(1) as background:
            result = background.submit(change)
            wait_until(lambda: result.done() or reaper.dead.is_set())
            survived = not reaper.dead.is_set()
            servers.stop_coordinator()
            reaper.steps_left = None
            reaper.dead.clear()
            servers.start_coordinator()
            return result.result()

    def steps():
        step = 0
        while not survived:
            yield step, lambda change, step=step: run(step, change)
            step += 1
        assert step > 5

    survived = False
    return steps()


def test_create_and_drop_happen_once(client, at_every_step):
    for step, dying in at_every_step:
        if step % 2:
            table = dying(lambda: sums_table(client))
            add(table, 1)
            assert (client.tables(), sums(table)) == ([table], [1])
            client.drop_table("sums")
        else:
            table = sums_table(client)
            dying(lambda: client.drop_table("sums"))
        with pytest.raises(embedps.NotFound):
            table.lookup(IDS)
        assert not any(shard.tables for shard in client.status().shards)


def test_clone_happens_once(client, at_every_step):
    add(table := sums_table(client), 1)
    for _, dying in at_every_step:
        assert sums(dying(lambda: table.clone("copy"))) == [1]
        client.drop_table("copy")


def test_restore_happens_once(client, at_every_step):
    add(table := sums_table(client), 1)
    client.checkpoint("saved")
    for step, dying in at_every_step:
        add(table, 1)
        assert dying(lambda: client.restore("saved")).rows == len(IDS)
        assert sums(table) == [1]
        # One revision for the table's creation, and one for each restore.
        assert client._connection.tables[1].revision == step + 2


def test_a_checkpoint_is_written_once_and_leaves_nothing_else(servers, client, at_every_step):
    add(sums_table(client), 1)
    for _, dying in at_every_step:
        written = dying(lambda: client.checkpoint("saved"))
        assert client.checkpoints() == [written]
        assert len(list(servers.data_dir.glob("checkpoints/saved/*"))) == 2
        client.delete_checkpoint("saved")


def test_a_checkpoint_is_deleted_once(servers, client, at_every_step):
    sums_table(client)
    for _, dying in at_every_step:
        client.checkpoint("saved")
        dying(lambda: client.delete_checkpoint("saved"))
        assert not list(servers.data_dir.glob("checkpoints/*"))


@pytest.mark.parametrize(("steps", "expected"), [(3, [2]), (5, [1]), (7, [1])])
def test_a_new_coordinator_finishes_or_aborts_without_the_client(
    servers, client, impatient, monkeypatch, steps, expected
):
    add(table := sums_table(client), 1)
    client.checkpoint("saved")
    add(table, 1)
    reaper = Reaper(monkeypatch)
    monkeypatch.setattr("embedps_server.service.transactions.patience_of", lambda attempt: 10)
    reaper.steps_left = steps
    with pytest.raises(embedps.Unavailable):
        impatient.restore("saved")
    servers.stop_coordinator()
    monkeypatch.undo()
    servers.start_coordinator()
    staged = 0 if expected == [2] else 2
    wait_until(
        lambda: sums(table) == expected and len(list(servers.data_dir.glob("shard-*/restore-*"))) == staged
    )


def test_training_goes_on_while_the_coordinator_is_down(servers, client, impatient):
    table = sums_table(client)
    impatient.table("sums").alter(optimizer=embedps.optim.SGD(2.0))
    servers.stop_coordinator()
    add(table, 1)
    servers.restart_shard(0)
    add(table, 1)
    assert (sums(table), len(table.export().ids)) == ([4], len(IDS))
    with pytest.raises(embedps.Unavailable, match="coordinator") as failure:
        sums_table(impatient, "later")
    servers.start_coordinator()
    wait_until(lambda: impatient.status().healthy)
    assert failure.value.retry() == client.table("later")


def test_a_missing_catalog_is_data_loss_and_no_new_cluster(tmp_path):
    with Servers(data_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        sums_table(client)
    (tmp_path / "coordinator/catalog").unlink()
    with Servers(data_dir=tmp_path) as servers, pytest.raises(embedps.DataLoss, match="catalog is missing"):
        embedps.connect(servers.address)
