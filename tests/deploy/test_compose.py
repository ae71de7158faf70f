"""One stack of the real compose.yaml, on fresh volumes, as a user that the image does not know."""

import contextlib
import itertools
import json
import re
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embedps
from tests.support.compose import NODES, PUBLISHED_ADDRESS, TOKEN_FILE, Stack
from tests.support.dashboard import ask_prometheus, dashboard_queries
from tests.support.docker import ROOT, docker
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

TRAINER = ROOT / "tests" / "support" / "tally_trainer.py"
SHARDS = NODES[1:]
PARTITION_S = 4


@pytest.fixture(scope="module")
def running(base_image, image):
    """`image` has built the layers, which Compose would build for each service at once."""
    settings = {"EMBEDPS_USER": "4242:4343", "EMBEDPS_SHARD_MEMORY": "1g"}
    with Stack(
        Path(__file__).with_name("prometheus.compose.yaml"), BASE_IMAGE=base_image, **settings
    ) as stack:
        stack("up", "--build", "--wait")
        yield stack


@pytest.fixture
def stack(running):
    yield running
    # pytest shows this if the test failed.
    print(running("logs", "--no-color", "--tail", "60"))


@pytest.fixture
def client(stack):
    with stack.connect() as connected:
        yield connected


def test_nodes_run_read_only_as_that_user_and_compile_nothing(stack):
    for name in NODES:
        assert stack.inspect(name)["State"]["Health"]["Status"] == "healthy"
        assert stack.inside(name, "id").startswith("uid=4242 gid=4343")
        assert re.search(r"^\S+ / \S+ ro,", stack.inside(name, "cat", "/proc/mounts"), re.MULTILINE)
        assert not stack.inside(name, "find", "/tmp", "/dev/shm", "-name", "*.kernel")
        held = re.findall(r"shard-\d", stack.inside(name, "ls", "/var/lib/embedps/data"))
        assert held == ([name] if name in SHARDS else [])
    assert "compiling" not in stack.logs()


def test_the_demo_service_beats_the_mean(stack):
    rmse, baseline = re.search(r"RMSE (\S+) .*mean: (\S+)\)", stack("run", "--rm", "-T", "demo")).groups()
    assert float(rmse) < float(baseline)


def test_logs_come_from_every_host_and_hold_no_token(stack):
    printed = stack.inside("head", "psctl", "logs", "--json")
    assert {json.loads(line)["source"] for line in printed.splitlines()} >= {"node", "coordinator", *SHARDS}
    secrets = {stack.token(), stack.inside("head", "cat", "/var/lib/embedps/join-token/value")}
    assert len(secrets) == 2
    for secret in secrets:
        assert len(secret) >= 32
        assert secret not in printed + stack.logs()


def test_the_read_token_only_reads_on_every_node(stack, client):
    client.create_table("served", 1, 100).put(range(20), 1.0)
    token = stack.inside("head", "cat", "/var/lib/embedps/read-token/value")
    with embedps.connect(PUBLISHED_ADDRESS, token=token) as reader:
        assert reader.table("served").get(range(20), insert=False).sum() == 20
        for id_ in range(20):
            with pytest.raises(embedps.PermissionDenied):
                reader.table("served").get(id_)
    client.drop_table("served")


def test_prometheus_scrapes_every_process_and_answers_the_dashboard(stack, client):
    queries = dashboard_queries(need_replicas=False)
    assert len(queries) > 10
    table, ids = client.create_table("watched", 2, 1000, optimizer=embedps.optim.SGD(1.0)), np.arange(100)

    def all_answered():
        table.push_gradient(table.lookup(ids), np.ones((len(ids), 2), np.float32))
        table.lookup(ids, train=False)
        with contextlib.suppress(OSError):
            queries[:] = [each for each in queries if not ask_prometheus(each)]
            return not queries and len(ask_prometheus("up == 1")) == len(NODES)

    stack("up", "--build", "--wait", "prometheus")
    try:
        wait_until(all_answered, queries)
        assert not ask_prometheus("up == 0")
        scraped = ask_prometheus("embedps_shards_up == 2 or embedps_memory_budget_bytes")
        assert sorted(each["metric"]["instance"].partition(":")[0] for each in scraped) == list(NODES)
        assert len(ask_prometheus("process_resident_memory_bytes")) >= len(NODES)
    finally:
        stack("rm", "--stop", "--force", "prometheus")


def ask(trainer, line):
    print(line, file=trainer.stdin, flush=True)


def all_step(trainers):
    for trainer in trainers:
        ask(trainer, "step")
    assert [trainer.stdout.readline() for trainer in trainers] == ["stepped\n"] * len(trainers)


@pytest.fixture
def trainers(stack, client, tmp_path):
    """One in the network and one on the host, which train until the test ends. Their sums must be exact."""
    (tmp_path / "token").write_text(stack.token())
    inside = ("run", "--rm", "-T", "--no-deps", "demo", "python", "-c", TRAINER.read_text())
    on_host = [sys.executable, "-P", TRAINER, PUBLISHED_ADDRESS, tmp_path / "token", "2"]
    with (
        stack.spawn(*inside, "head:7780", TOKEN_FILE, 1) as first,
        subprocess.Popen(on_host, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as second,
    ):
        try:
            all_step([first, second])
            yield [first, second]
        finally:
            for trainer in (first, second):
                trainer.stdin.close()
    client.drop_table("sums")


def check_sums(trainers):
    all_step(trainers)
    for trainer in trainers:
        ask(trainer, "pause")
    expected = np.sum([json.loads(trainer.stdout.readline()) for trainer in trainers], axis=0).tolist()
    for trainer in trainers:
        ask(trainer, "rows")
        assert json.loads(trainer.stdout.readline()) == expected


def test_a_trainer_on_the_host_reaches_the_published_sockets(client):
    assert [shard.transport for shard in client.status().shards] == ["socket"] * 2


def starts(stack):
    return [stack.logs(name).count(f"{name} is up as process") for name in SHARDS]


def wait_until_whole(client):
    def whole():
        with contextlib.suppress(embedps.Unavailable):
            status = client.status()
            return status.coordinator.healthy and all(shard.healthy for shard in status.shards)

    wait_until(whole)


@pytest.mark.parametrize("victim", ["shard-0", "head"])
def test_training_outlives_a_killed_node_that_returns_at_another_address(
    victim, stack, client, trainers, image
):
    address, before = stack.ip(victim), starts(stack)
    docker("kill", stack.container(victim))
    if victim == "head":
        all_step(trainers)
    with stack.taking_the_address(address, image):
        docker("start", stack.container(victim))
        assert stack.ip(victim) != address
        wait_until_whole(client)
        client.checkpoint(f"after-{victim}")
        check_sums(trainers)
    assert np.subtract(starts(stack), before).tolist() == [name == victim for name in SHARDS]


def test_training_outlives_a_node_that_is_cut_off(stack, client, trainers, image):
    container, before = stack.container("shard-1"), starts(stack)
    for moves in (False, True):
        address = stack.ip("shard-1")
        docker("network", "disconnect", stack.network, container)
        for trainer in trainers:
            ask(trainer, "step")
        answers = [trainer.stdout for trainer in trainers]
        stopped = not select.select(answers, [], [], PARTITION_S)[0]
        with stack.taking_the_address(address, image) if moves else contextlib.nullcontext():
            docker("network", "connect", "--alias", "shard-1", stack.network, container)
            assert stopped
            assert not (moves and stack.ip("shard-1") == address)
            assert [answer.readline() for answer in answers] == ["stepped\n"] * len(answers)
            wait_until_whole(client)
    check_sums(trainers)
    assert starts(stack) == before


def oom_kills(stack):
    counters = "cat /sys/fs/cgroup/memory.events || cat /sys/fs/cgroup/memory/memory.oom_control"
    return [int(re.search(r"oom_kill (\d+)", stack.inside(name, "sh", "-c", counters))[1]) for name in SHARDS]


def test_full_shards_refuse_more_and_stay_within_their_limit(stack, client):
    restarts = [stack.inspect(name)["RestartCount"] for name in SHARDS]
    table = client.create_table("full", 64, 1 << 23, optimizer=embedps.optim.Adagrad(0.1))
    batches = []

    def fill():
        for start in itertools.count(step=20_000):
            table.lookup(ids := np.arange(start, start + 20_000) * 2_654_435_761 % (1 << 23))
            batches.append(ids)

    with pytest.raises(embedps.CapacityExceeded, match="memory budget"):
        fill()
    full = client.status().shards
    assert all(0.9 * shard.memory_budget < shard.bytes <= shard.memory_budget < 1 << 29 for shard in full)

    # Rows that change under a snapshot or a checkpoint are held twice.
    with ThreadPoolExecutor() as pool:
        checkpoint = pool.submit(client.checkpoint, "full")
        for ids in itertools.cycle(batches):
            table.push_gradient(ids, np.ones((len(ids), 64), np.float32))
            pairs = zip(client.status().shards, full, strict=True)
            if checkpoint.done() and all(now.snapshots > then.snapshots for now, then in pairs):
                break
    checkpoint.result()
    rows, count = table.get(batches[0], insert=False), len(table)
    stack.inside("head", "psctl", "shard", "restart", "0")
    stack.inside("head", "psctl", "shard", "restart", "1", "--force")
    np.testing.assert_array_equal(table.get(batches[0], insert=False), rows)
    assert len(table) == count
    assert oom_kills(stack) == [0, 0]
    assert [stack.inspect(name)["RestartCount"] for name in SHARDS] == restarts
    client.drop_table("full")
    client.delete_checkpoint("full")


def test_nodes_stop_cleanly_and_rows_outlast_their_containers(stack, client):
    ids, values = np.arange(100), np.arange(200, dtype=np.float32).reshape(100, 2)
    client.create_table("kept", 2, 1000).put(ids, values)
    stack("stop")
    assert [stack.inspect(name)["State"]["ExitCode"] for name in NODES] == [0, 0, 0]
    for name in SHARDS:
        assert f"{name} stopped cleanly" in stack.logs(name).rsplit("is up as process", 1)[1]
    stack("down")
    stack("up", "--wait")
    with stack.connect() as again:
        np.testing.assert_array_equal(again.table("kept").get(ids, insert=False), values)


def test_psctl_down_ends_every_node_cleanly_and_docker_starts_them_again(stack, client):
    since = stack.inspect("head")["State"]["StartedAt"]
    # Docker ends this command with its container.
    subprocess.run(["docker", "exec", stack.container("head"), "psctl", "down"], capture_output=True)
    wait_until(lambda: all(stack.inspect(name)["RestartCount"] for name in NODES))
    wait_until_whole(client)
    until = max(stack.inspect(name)["State"]["StartedAt"] for name in NODES)
    only = [f"--filter=container={stack.container(name)}" for name in NODES]
    exits = ("--filter=event=die", "--format={{.Actor.Attributes.exitCode}}")
    assert docker("events", "--since", since, "--until", until, *only, *exits).split() == ["0"] * len(NODES)


def test_a_node_is_added_the_cluster_scaled_and_another_node_drained_and_removed(stack, client, trainers):
    def psctl(*arguments):
        printed = stack.inside("head", "psctl", *arguments)
        all_step(trainers)
        return printed

    def nodes():
        return {node["name"]: node["replicas"] for node in json.loads(psctl("node", "list", "--json"))}

    stack("--profile", "grown", "up", "--build", "--wait", "--no-deps", "shard-2")
    psctl("scale", "--shards", "3")
    assert nodes() == {name: [name] for name in (*SHARDS, "shard-2")}
    psctl("node", "drain", "shard-0")
    psctl("node", "remove", "shard-0")
    wait_until(lambda: "shard-" not in stack.inside("shard-0", "ls", "/var/lib/embedps/data"))
    stack("rm", "--stop", "--force", "shard-0")
    # It still says --shards=2.
    stack("restart", "head")
    wait_until_whole(client)
    assert nodes() == {"shard-1": ["shard-0", "shard-1"], "shard-2": ["shard-2"]}
    assert [shard.transport for shard in client.status().shards] == ["socket"] * 3
    check_sums(trainers)
