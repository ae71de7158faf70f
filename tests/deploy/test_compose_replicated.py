"""One stack of the real compose.replicated.yaml, which loses one part after another under training.

The tests run in order.
"""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.compose import REPLICATED_FILE, TOKEN_FILE, Stack
from tests.support.dashboard import ask_prometheus, dashboard_queries
from tests.support.docker import ROOT, docker
from tests.support.kubernetes import need
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

HERE = Path(__file__).parent
TRAINER = ROOT / "tests" / "support" / "tally_trainer.py"
NODES = ("node-0", "node-1", "node-2")


class Operator:
    """A container in the network, with psctl and two trainers."""

    def __init__(self, stack):
        self.container = f"{stack.project}-operator"
        stack(
            "run", "--detach", "--build", "--no-deps", "--name", self.container, "demo", "sleep", "infinity"
        )

    def psctl(self, *arguments):
        """What it prints, whatever it exits with."""
        command = ["docker", "exec", self.container, "psctl", *arguments, "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        print(done.stderr, end="")
        return json.loads(done.stdout or "null")

    def status_once(self, condition, what):
        def met():
            status = self.psctl("status")
            return status and condition(status) and status

        return wait_until(met, what)

    def whole(self):
        return self.status_once(lambda status: status["healthy"], "every replica to be in step")

    @contextlib.contextmanager
    def training(self):
        """The trainers are given the head alone, and must learn the others."""
        command = ["docker", "exec", "--interactive", self.container, "python", "-c", TRAINER.read_text()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with contextlib.ExitStack() as stack:
            self._trainers = [
                stack.enter_context(subprocess.Popen([*command, "head:7780", TOKEN_FILE, seed], **pipes))
                for seed in "12"
            ]
            # Whatever they are waiting for, they end with it.
            stack.callback(docker, "rm", "--force", self.container)
            self.step()
            yield

    def ask_trainers(self, line):
        for trainer in self._trainers:
            print(line, file=trainer.stdin, flush=True)
        return [trainer.stdout.readline() for trainer in self._trainers]

    def step(self):
        assert self.ask_trainers("step") == ["stepped\n"] * 2


@pytest.fixture(scope="module")
def running(base_image, image, tmp_path_factory):
    """`image` has built the layers, which Compose would build for each service at once."""
    need("etcd")
    context = tmp_path_factory.mktemp("etcd")
    shutil.copy(shutil.which("etcd"), context)
    shutil.copy(HERE / "etcd.Dockerfile", context / "Dockerfile")
    settings = {"ETCD_CONTEXT": str(context), "EMBEDPS_REPAIR_AFTER": "10", "EMBEDPS_SHARD_MEMORY": "2g"}
    files = HERE / "etcd.compose.yaml", HERE / "prometheus.compose.yaml"
    with Stack(*files, file=REPLICATED_FILE, BASE_IMAGE=base_image, **settings) as stack:
        stack("up", "--build", "--wait", "etcd", "head", *NODES, "prometheus")
        yield stack


@pytest.fixture(scope="module")
def operator(running):
    operator = Operator(running)
    operator.status_once(lambda status: len(status["coordinator"]["standbys"]) == 3, "the standbys")
    with operator.training():
        yield operator


@pytest.fixture
def stack(running):
    yield running
    # pytest shows this if the test failed.
    print(running("logs", "--no-color", "--tail", "60"))


def nodes_of(status):
    return [[replica["node"] for replica in shard["replicas"]] for shard in status["shards"]]


def pids_of(status, node):
    return {each["pid"] for shard in status["shards"] for each in shard["replicas"] if each["node"] == node}


def test_each_node_has_a_primary_a_backup_and_a_standby(stack, operator):
    status = operator.whole()
    assert nodes_of(status) == [["node-0", "node-1"], ["node-1", "node-2"], ["node-2", "node-0"]]
    assert [shard["node"] for shard in status["shards"]] == list(NODES)
    assert status["coordinator"]["standbys"] == [f"{node}:7780" for node in NODES]


def test_prometheus_scrapes_every_node_and_answers_the_dashboard_about_replicas(stack, operator):
    queries = dashboard_queries(need_replicas=True)
    assert len(queries) == 4
    wait_until(lambda: all(map(ask_prometheus, queries)), queries)
    wait_until(lambda: len(ask_prometheus("embedps_coordinator_in_charge")) == 4, "every coordinator")
    assert len(ask_prometheus("embedps_coordinator_in_charge == 1")) == 1
    (memory,) = (each for each in dashboard_queries(need_replicas=False) if "budget" in each)
    wait_until(lambda: len(ask_prometheus(memory)) == 3, "the memory of each primary")
    stack("rm", "--stop", "--force", "prometheus")


def test_a_node_that_is_removed_with_its_volume_is_rebuilt_on_the_others(stack, operator):
    before = operator.whole()
    docker("rm", "--force", stack.container("node-0"))
    docker("volume", "rm", f"{stack.project}_node-0")
    operator.step()
    after = operator.whole()
    assert [sorted(nodes) for nodes in nodes_of(after)] == [["node-1", "node-2"]] * 3
    assert all(pids_of(before, node) < pids_of(after, node) for node in NODES[1:])
    operator.step()


def test_a_primary_that_is_cut_off_is_replaced_and_returns_as_a_backup(stack, operator):
    before = operator.whole()
    victim = before["shards"][0]["node"]
    networks = stack.inspect(victim)["NetworkSettings"]["Networks"]
    for network in networks:
        docker("network", "disconnect", network, stack.container(victim))
    try:
        operator.step()
    finally:
        for network in networks:
            docker("network", "connect", "--alias", victim, network, stack.container(victim))
    after = operator.whole()
    assert victim not in [shard["node"] for shard in after["shards"]]
    assert pids_of(after, victim) == pids_of(before, victim)
    operator.step()


def test_training_goes_on_while_etcd_is_down(stack, operator):
    before = operator.whole()
    docker("kill", stack.container("etcd"))
    try:
        during = operator.status_once(lambda status: status["coordinator"]["problem"], "etcd to be missed")
        operator.step()
    finally:
        docker("start", stack.container("etcd"))
    assert all(shard["healthy"] for shard in during["shards"])
    after = operator.whole()
    assert all(pids_of(after, node) == pids_of(before, node) for node in NODES)


def test_without_the_head_a_new_node_joins_and_another_primary_may_be_lost(stack, operator):
    before = operator.whole()
    docker("rm", "--force", stack.container("head"))
    docker("volume", "rm", f"{stack.project}_head")
    stack("up", "--detach", "--no-deps", "node-0")
    operator.step()
    after = operator.status_once(
        lambda status: status["healthy"] and len(status["coordinator"]["standbys"]) == 2, "a new coordinator"
    )
    assert all(pids_of(after, node) == pids_of(before, node) for node in NODES)
    victim = after["shards"][0]["node"]
    docker("rm", "--force", stack.container(victim))
    operator.step()
    assert [set(nodes) for nodes in nodes_of(operator.whole())] == [set(NODES) - {victim}] * 3


def test_the_replicas_are_equal_and_the_sums_exact(stack, operator):
    assert [digest["replicas"] for digest in operator.psctl("verify")] == [2, 2, 2]
    operator.step()
    expected = np.sum(list(map(json.loads, operator.ask_trainers("pause"))), axis=0).tolist()
    assert list(map(json.loads, operator.ask_trainers("rows"))) == [expected] * 2
