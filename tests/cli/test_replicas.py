"""psctl on a cluster with two replicas of its one shard, whose data folder began with one."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import embedps
from embedps_server import LocalCluster
from tests.support.freezing import freeze
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

IDS = np.arange(50)


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    with LocalCluster(1, folder) as single, embedps.connect(single.address) as client:
        client.create_table("kept", 1, 100).put(IDS, 7.0)
    with LocalCluster(1, folder, replicas=2) as cluster:
        with embedps.connect(cluster.address) as client:
            assert client.status().healthy, "it was ready before its replicas were in step"
        yield cluster


@pytest.fixture
def client(replicated):
    with embedps.connect(replicated.address) as client:
        wait_until(lambda: client.status().healthy)
        yield client
        np.testing.assert_array_equal(client.table("kept").get(IDS, insert=False), np.full((50, 1), 7.0))


def by_role(client):
    status = wait_until(lambda: (status := client.status()).healthy and status)
    return {replica.role: replica for replica in status.shards[0].replicas}


def test_status_and_top_show_roles_and_lag(psctl, replicated):
    (shard,) = psctl("status", "--json").json["shards"]
    assert [(each["role"], each["lag"]) for each in shard["replicas"]] == [("primary", 0), ("backup", 0)]
    assert [Path(each["folder"]).name for each in shard["replicas"]] == ["shard-0", "shard-0-replica-1"]
    assert psctl("status").stdout.splitlines()[-1].split()[:4] == ["0", "1", "backup", "0"]
    assert "primary, backup" in psctl("top", "-n1", "--interval=0.1").stdout
    (frame,) = psctl("top", "-n1", "--interval=0.1", "--json").json["shards"]
    assert frame["replicas"][1] == {"index": 1, "role": "backup", "lag": 0}


def test_verify_compares_both(psctl):
    assert "replicas are equal" in psctl("verify").stdout
    assert [(each["index"], each["replicas"]) for each in psctl("verify", "--json").json] == [(0, 2)]


def test_any_of_several_addresses_will_do(psctl, client):
    several = f"--address=127.0.0.1:1,{client.address}"
    assert "shard-0-replica-1 is up" in psctl("logs", "shard-0-replica-1", several).stdout
    assert psctl("status", "--json", several).json["healthy"]
    assert psctl("health", several).stdout == f"{client.address} SERVING\n"


def test_what_does_not_exist_or_is_not_lost_is_refused(psctl):
    assert "no replica 2" in psctl("shard", "restart", 0, "--replica=2", expect=5).stderr
    psctl("shard", "promote", 0, "--replica=2", expect=5)
    psctl("shard", "promote", 1, expect=5)
    psctl("catalog", "rebuild", expect=6)


def test_a_backup_is_promoted_without_a_question_and_restart_means_the_primary(psctl, client):
    assert "replica 1 is the primary" in psctl("shard", "promote", 0, "--replica=1").stdout
    before = wait_until(lambda: (roles := by_role(client))["primary"].index == 1 and roles)
    pid = int(psctl("shard", "restart", 0).stdout.split()[-1])
    wait_until(lambda: {each.pid for each in by_role(client).values()} == {before["backup"].pid, pid})


def test_a_replica_that_is_out_of_step_is_promoted_only_after_a_yes(psctl, client):
    roles = by_role(client)
    frozen = [roles["backup"].pid]
    try:
        freeze(roles["backup"].pid)
        client.table("kept").put([99], 1.0)
        assert psctl("status", "--json", expect=3).json["shards"][0]["state"] == "degraded"
        frozen.append(roles["primary"].pid)
        freeze(roles["primary"].pid)
        os.kill(roles["backup"].pid, signal.SIGCONT)
        wait_until(lambda: "Go ahead?" in psctl("shard", "promote", 0, answer="n\n", expect=None).stderr)
        assert f"replica {roles['backup'].index} is" in psctl("shard", "promote", 0, "--yes").stdout
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    assert by_role(client)["primary"].pid == roles["backup"].pid
    psctl("verify")
