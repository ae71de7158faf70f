"""The memory budget, from folders laid out as /proc and /sys/fs/cgroup are."""

import re

import psutil
import pytest

import embedps
from embedps_server.machine.memory import default_memory_budget, memory_warning
from tests.support.servers import Servers

MIB, GIB = 1 << 20, 1 << 30
NO_V1_LIMIT = 9223372036854771712
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"

# /proc/self/cgroup, the mount's root and type, and the files below it. The least limit is 100 GiB.
MACHINES = {
    "systemd, limit on the slice": (
        "0::/ml.slice/embedps.service",
        ("/", V2),
        {
            "ml.slice/memory.max": 100 * GIB,
            "ml.slice/embedps.service/memory.max": "max",
            "other.slice/memory.max": MIB,
        },
    ),
    "systemd, MemoryHigh": (
        "0::/a:b.service",
        ("/", V2),
        {"a:b.service/memory.max": 200 * GIB, "a:b.service/memory.high": 100 * GIB},
    ),
    "Slurm, version 1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
        ("/", V1),
        {
            "memory.limit_in_bytes": NO_V1_LIMIT,
            "other/memory.limit_in_bytes": MIB,
            "slurm/job_7/memory.limit_in_bytes": 100 * GIB,
            "slurm/job_7/step_0/memory.limit_in_bytes": 300 * GIB,
        },
    ),
    "container, version 2": ("0::/", ("/", V2), {"memory.max": 100 * GIB}),
    "nested in a container, version 1": (
        "4:memory:/docker/c1/job",
        ("/docker/c1", V1),
        {"memory.limit_in_bytes": 200 * GIB, "job/memory.limit_in_bytes": 100 * GIB},
    ),
    "limit above a container, version 1": (
        "4:memory:/pod/c1",
        ("/pod/c1", V1),
        {
            "memory.limit_in_bytes": NO_V1_LIMIT,
            "memory.stat": f"cache 4096\nhierarchical_memory_limit {100 * GIB}",
        },
    ),
}


@pytest.fixture(autouse=True)
def _a_large_machine(monkeypatch):
    memory = psutil.virtual_memory()._replace(total=1000 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def lay_out(folder, membership, mount, files):
    root, kind = mount
    for name, content in files.items():
        file = folder / "my cgroups" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")
    (folder / "cgroup").write_text(f"{membership}\n")
    (folder / "mountinfo").write_text(
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 22 0:26 {root} {folder}/my\\040cgroups rw,nosuid shared:4 - {kind}\n"
    )
    return folder


@pytest.mark.parametrize("machine", MACHINES)
def test_shards_share_70_percent_of_the_least_limit(machine, tmp_path):
    assert default_memory_budget(2, lay_out(tmp_path, *MACHINES[machine])) == pytest.approx(35 * GIB, abs=1)


def test_without_cgroups_the_machines_memory_counts(tmp_path):
    assert default_memory_budget(1, tmp_path) == pytest.approx(700 * GIB, abs=1)


def test_without_a_limit_many_shards_still_share_70_percent(tmp_path):
    assert default_memory_budget(1000, tmp_path) == pytest.approx(0.7 * GIB, abs=1)


def container(folder, limit_mib):
    return lay_out(folder, "0::/", ("/", V2), {"memory.max": limit_mib * MIB})


@pytest.mark.parametrize(("limit", "shards", "budget"), [(6144, 1, 4300), (1024, 1, 204), (2048, 2, 358)])
def test_a_small_limit_leaves_room_for_the_processes(limit, shards, budget, tmp_path):
    default = default_memory_budget(shards, container(tmp_path, limit))
    assert default // MIB == budget
    assert memory_warning(default, shards, tmp_path) is None


def test_a_limit_too_small_for_any_table_brings_a_warning(tmp_path):
    assert default_memory_budget(1, container(tmp_path, 512)) == 16 * MIB
    assert memory_warning(16 * MIB, 1, tmp_path).endswith("give it more")


def test_chosen_budgets_that_do_not_fit_together_bring_a_warning(tmp_path):
    assert memory_warning(3 * GIB, 1, container(tmp_path, 4096)) is None
    assert "2 x 3,072 MiB; give it more or lower --memory-budget" in memory_warning(3 * GIB, 2, tmp_path)


def test_a_shard_warns_before_it_loads_more_than_the_node_has(monkeypatch, caplog):
    with Servers(shards=1) as servers:
        with embedps.connect(servers.address) as client:
            client.create_table("t", 1024, 1024).lookup(range(1024))
        servers.stop_shard(0)
        small = psutil.virtual_memory()._replace(total=386 * MIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: small)
        servers.start_shard(0)
    assert re.search(
        r"it has 386 MiB of memory, and a shard's last snapshot alone has [4-9] MiB", caplog.text
    )
