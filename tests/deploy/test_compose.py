"""compose.yaml as Docker reads it and, where there is an engine, runs it."""

import json
import shutil
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest

import embedps
from tests.support.compose_hosts import COMPOSE_FILE, NODES


def succeeds(*command):
    return shutil.which(command[0]) and subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def compose():
    for program in (["docker-compose"], ["docker", "compose"]):
        if succeeds(*program, "version"):
            break
    else:
        pytest.skip("neither docker-compose nor docker compose is installed")
    project = f"embedps-test-{uuid.uuid4().hex[:8]}"

    def run(*arguments):
        command = [*program, "--file", COMPOSE_FILE, "--project-name", project, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_compose_accepts_the_file_and_publishes_on_loopback_only(compose, monkeypatch):
    monkeypatch.setenv("BASE_IMAGE", "another/base:1")
    services = json.loads(compose("--profile", "*", "config", "--format", "json"))["services"]
    assert {*NODES, "demo", "prometheus", "grafana"} <= set(services)
    assert services["head"]["build"]["args"] == {"BASE_IMAGE": "another/base:1"}
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    # Clients are sent to a shard's own port number.
    assert all(int(port["published"]) == port["target"] for port in ports)
    mounts = [volume for service in services.values() for volume in service.get("volumes", ())]
    assert all(Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")


@pytest.mark.timeout(1800)
def test_the_stack_trains_and_keeps_its_rows_under_docker(compose):
    if not succeeds("docker", "info"):
        pytest.skip("no Docker engine is running")
    ids, values = np.arange(100), np.arange(200, dtype=np.float32).reshape(100, 2)
    try:
        compose("up", "--build", "--wait")
        assert compose("exec", "-T", "head", "id", "-u").strip() != "0"
        token = compose("exec", "-T", "head", "cat", "/var/lib/embedps/token/value")
        with embedps.connect("127.0.0.1:7780", token=token, timeout=180) as client:
            table = client.create_table("kept", 2, 1000)
            table.put(ids, values)
            assert "RMSE" in compose("run", "--rm", "-T", "demo")
            compose("kill", *NODES)
            compose("up", "--wait")
            np.testing.assert_array_equal(table.get(ids, insert=False), values)
    finally:
        compose("--profile", "*", "down", "--volumes", "--rmi", "local")
