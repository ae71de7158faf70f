"""The coordinator dies at each step of each change, and a new one takes over its folder."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import embedps
from embedps._wire.channel import open_channel
from embedps.v1 import coordinator_pb2 as messages
from embedps.v1.coordinator_pb2_grpc import CoordinatorStub
from embedps_server.coordinator.server import CoordinatorServer
from embedps_server.machine.disk import Disk
from embedps_server.machine.machine import Machine
from embedps_server.machine.threads import Threads
from tests.support.coordinator_world import Died
from tests.support.servers import Servers
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until


class MortalThreads(Threads):
    """The coordinator's worker ends at the first step for which `dies_at(name)` holds.

    Its steps are each wait for a shard's answer, and each sync, rename or removal on `disk`.
    """

    def __init__(self):
        super().__init__()
        self.dies_at, self.dead, self._worker = lambda name: False, threading.Event(), None
        self.is_idle, self.disk = False, Disk()
        for name in ("sync", "rename", "remove", "remove_tree"):
            setattr(self.disk, name, self._as_step(name, getattr(self.disk, name)))

    def _as_step(self, name, work):
        def call(*arguments):
            self._step(name)
            return work(*arguments)

        return call

    def _step(self, name):
        if threading.current_thread() is self._worker and not self.is_idle and self.dies_at(name):
            raise Died

    def run(self, steps):
        def noting_pauses():
            for pause in steps:
                self.is_idle = pause is not None
                yield pause
                self.is_idle = False

        self._worker = threading.current_thread()
        with suppress(Died):
            super().run(noting_pauses())
        self.dead.set()
        self.wake()

    def wait(self, until, seconds=None):
        self._step("wait")
        return super().wait(lambda: until() or self.dead.is_set(), seconds)


def start_mortal_coordinator(servers):
    servers.stop_coordinator()
    threads = MortalThreads()
    machine = Machine(disk=threads.disk, threads=threads)
    servers.coordinator = CoordinatorServer(servers.coordinator_config, machine=machine)
    # What it does when it starts is no step of a change.
    wait_until(lambda: threads.is_idle)
    return threads


@pytest.fixture
def at_every_step(servers):
    """Yields numbers, each with a function that runs a change while the coordinator dies at that step."""

    def run(step, change):
        nonlocal survived, threads
        numbers = itertools.count()
        threads.dies_at = lambda name: next(numbers) == step
        with ThreadPoolExecutor(1) as background:
            result = background.submit(change)
            wait_until(lambda: result.done() or threads.dead.is_set())
            survived = not threads.dead.is_set()
            threads = start_mortal_coordinator(servers)
            return result.result()

    def steps():
        step = 0
        while not survived:
            yield step, lambda change, step=step: run(step, change)
            step += 1
        assert step > 5

    survived, threads = False, start_mortal_coordinator(servers)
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


@pytest.mark.parametrize(
    ("renames", "at", "expected"),
    [(0, "rename", [2]), (1, "rename", [2]), (2, "sync", [1]), (3, "wait", [1])],
)
def test_a_new_coordinator_finishes_or_aborts_without_the_client(servers, client, renames, at, expected):
    add(table := sums_table(client), 1)
    client.checkpoint("saved")
    add(table, 1)
    threads, taken = start_mortal_coordinator(servers), []
    threads.dies_at = lambda name: (name, taken.count("rename")) == (at, renames) or taken.append(name)
    with open_channel(servers.address) as channel:
        stub = CoordinatorStub(channel)
        attempt = messages.Attempt(id="once", cluster=stub.GetCluster(messages.GetClusterRequest()).id)
        assert not stub.RestoreCheckpoint(
            messages.RestoreCheckpointRequest(attempt=attempt, name="saved")
        ).done
    wait_until(threads.dead.is_set)
    servers.stop_coordinator()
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
