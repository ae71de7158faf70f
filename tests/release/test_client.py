"""The release's own client, in a process of its own, against today's servers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from embedps_server.config import Security
from tests.release import scenarios
from tests.support.scaling import scale
from tests.support.servers import Servers
from tests.support.waiting import wait_until

TOKEN = "the-token"


@pytest.fixture(scope="module")
def released_client(release):
    command = [sys.executable, "-P", scenarios.__file__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=release, **pipes) as process:
        yield process
        process.kill()


def damage_parts(folder):
    parts = list(Path(folder).rglob("table-*"))
    assert parts
    for part in parts:
        part.write_bytes(part.read_bytes()[:-1])


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize(
    ("name", "replicas"),
    [*((name, 1) for name in scenarios.SCENARIOS), ("a_primary_is_lost", 2), ("the_cluster_is_scaled", 1)],
)
def test_the_released_client(released_client, name, replicas, transport):
    with Servers(shards=2, replicas=replicas, security=Security(TOKEN), memory_budget=100 * 2**20) as servers:
        settings = {"address": servers.address, "token": TOKEN, "transport": transport}
        print(json.dumps([name, settings]), file=released_client.stdin, flush=True)
        for line in released_client.stdout:
            match json.loads(line):
                case ["passed"]:
                    return
                case ["failed", trace]:
                    pytest.fail(trace, pytrace=False)
                case ["stop shard", index]:
                    servers.stop_shard(index, snapshot=False)
                case ["start shard", index]:
                    servers.start_shard(index)
                case ["await replicas"]:
                    wait_until(servers.coordinator.all_in_step)
                case ["scale", shards]:
                    scale(servers, shards=shards)
                case ["damage checkpoints"]:
                    damage_parts(servers.checkpoint_dir)
            print(file=released_client.stdin, flush=True)
    pytest.fail("the released client's process ended")
