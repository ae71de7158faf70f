"""One `psctl up`, with a token and TLS, through everything that can happen to its processes."""

import contextlib
import json
import os
import re
import shutil
import signal
import stat
import subprocess
import types
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest

import embedps
from embedps_server import LocalCluster
from embedps_server.machine.addresses import accepts_connections, reserve_ports
from tests.support.dashboard import dashboard_queries
from tests.support.freezing import freeze
from tests.support.nodes import PSCTL, clean_environment, living, psctl
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

TOKEN = "a-token-that-must-not-show"
IDS = np.arange(50)
VALUES = np.arange(100, dtype=np.float32).reshape(50, 2)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    folder = tmp_path_factory.mktemp("up")
    data, cert, key, output = (folder / name for name in ("my data [1] é", "cert.pem", "key.pem", "output"))
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=embedps -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    # As Notepad saves it.
    (folder / "token").write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    port, reservations = reserve_ports(6)
    address = f"127.0.0.1:{port}"
    options = {"port": port, "metrics-port": port + 3, "data-dir": data, "memory-budget": "64MiB"}
    options |= {"token-file": folder / "token", "tls-cert": cert, "tls-key": key}
    command = [PSCTL, "up", *(f"--{name}={value}" for name, value in options.items())]
    with output.open("w") as file:
        process = subprocess.Popen(command, env=clean_environment(), stdout=file, stderr=file)
    try:
        wait_until(lambda: "serving at" in output.read_text() or process.poll() is not None, "psctl up")
        assert process.poll() is None, output.read_text()
        env = clean_environment(EMBEDPS_ADDRESS=address, EMBEDPS_TOKEN=TOKEN, EMBEDPS_CA_FILE=str(cert))
        with embedps.connect(address, token=TOKEN, ca_file=cert) as client:
            table = client.create_table("kept", 2, 1000)
            table.put(IDS, VALUES)
            yield types.SimpleNamespace(
                process=process, port=port, data=data, output=output, env=env, client=client, table=table
            )
    finally:
        process.terminate()
        process.wait()
        for reservation in reservations:
            reservation.close()


def assert_rows_are_kept(table):
    np.testing.assert_array_equal(table.get(IDS, insert=False), VALUES)


def processes_of(up):
    return psutil.Process(up.process.pid).children(recursive=True)


def test_the_token_is_in_no_argument_and_no_file_and_the_folder_is_private(up):
    processes = processes_of(up)
    ray = next(process for process in processes if process.name() == "raylet").environ()
    files = [up.output, *up.data.rglob("*"), *Path(ray["EMBEDPS_NODE_SCRATCH"]).rglob("*")]
    for secret in (TOKEN, ray["RAY_AUTH_TOKEN"]):
        assert not [process for process in processes if secret in " ".join(process.cmdline())]
        assert not [file for file in files if file.is_file() and secret.encode() in file.read_bytes()]
    for folder in (up.data, ray["EMBEDPS_NODE_SCRATCH"]):
        assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700


def test_the_kernel_would_not_kill_the_servers_before_other_processes(up):
    status = up.client.status()
    pids = [up.process.pid, status.coordinator.pid, *(shard.pid for shard in status.shards)]
    assert len({Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in pids}) == 1


def test_down_with_a_wrong_token_stops_nothing(up):
    psctl("down", env={**up.env, "EMBEDPS_TOKEN": "wrong"}, expect=4)
    assert "SERVING" in psctl("health", env={**up.env, "EMBEDPS_TOKEN": ""}).stdout


def test_the_memory_budget_reaches_the_shards(up):
    with pytest.raises(embedps.CapacityExceeded):  # noqa: PT012
        wide = up.client.create_table("wide", 8192, 100_000)
        for start in range(0, 8000, 500):
            wide.lookup(np.arange(start, start + 500))
    with contextlib.suppress(embedps.NotFound):
        up.client.drop_table("wide")


def test_the_dashboard_asks_only_for_metrics_that_exist(up):
    up.table.push_gradient(up.table.lookup(IDS), np.zeros_like(VALUES))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    pages = [opener.open(f"http://127.0.0.1:{up.port + 3 + offset}/metrics").read() for offset in range(3)]
    served = set(re.findall(r"^embedps_\w+", b"".join(pages).decode(), re.MULTILINE))
    queries = dashboard_queries(need_replicas=False)
    wanted = set(re.findall(r"embedps_\w+", " ".join(queries)))
    assert wanted
    assert wanted <= served


def test_shards_and_the_coordinator_come_back_and_the_logs_say_why(up):
    before = up.client.status()
    restarted = psctl("shard", "restart", 0, env=up.env).stdout
    assert restarted.endswith(f"process {up.client.status().shards[0].pid}\n")
    for pid in (before.shards[1].pid, before.coordinator.pid):
        os.kill(pid, signal.SIGKILL)
    assert_rows_are_kept(up.table)
    assert [table.name for table in up.client.tables()] == ["kept"]
    messages = [
        json.loads(line)["message"] for line in psctl("logs", "--json", env=up.env).stdout.splitlines()
    ]
    assert "shard-0 restarted: an operator asked for it" in messages
    for name, pid in (("shard-1", before.shards[1].pid), ("coordinator", before.coordinator.pid)):
        assert any(message.startswith(f"{name} restarted: process {pid} died") for message in messages)


def test_psctl_restart_says_that_single_replicas_pause(up):
    def pids():
        status = up.client.status()
        return {status.coordinator.pid, *(shard.pid for shard in status.shards)}

    before = pids()
    assert "calls pause" in psctl("restart", env=up.env).stderr
    assert len(pids() - before - {None}) == 3
    assert_rows_are_kept(up.table)


def test_the_node_starts_again_when_ray_itself_dies(up):
    old = processes_of(up)
    next(process for process in old if process.name() == "gcs_server").kill()
    wait_until(lambda: up.output.read_text().count("serving at") == 2, "the node to start again")
    assert "gcs_server ended" in up.output.read_text()
    assert (up.data / "logs" / "ray" / "gcs_server.out").exists()
    assert_rows_are_kept(up.table)
    assert len(living(old)) == 1, "only the keeper stays"


def test_sigterm_stops_it_cleanly_even_with_a_frozen_shard(up):
    processes = processes_of(up)
    freeze(up.client.status().shards[1].pid)
    up.process.terminate()
    assert up.process.wait() == 0
    assert not living(processes)
    assert "shard-0 stopped cleanly" in up.output.read_text().rsplit("serving at", 1)[1]
    assert not accepts_connections(up.env["EMBEDPS_ADDRESS"])


def test_the_folder_starts_again_but_not_with_another_shard_count_or_twice(up, cluster):
    up.process.terminate()
    up.process.wait()
    with pytest.raises(embedps.InvalidArgument, match="psctl scale"):
        LocalCluster(shards=3, data_dir=up.data)
    with LocalCluster(data_dir=up.data) as again, embedps.connect(again.address) as client:
        assert_rows_are_kept(client.table("kept"))
        with pytest.raises(embedps.AlreadyExists, match="in use"):
            LocalCluster(data_dir=up.data)
        with embedps.connect(cluster.address) as neighbour, pytest.raises(embedps.NotFound):
            neighbour.table("kept")
