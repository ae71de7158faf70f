"""psctl up on a small disk with no block and no inode left, which is also where TMPDIR is."""

import contextlib
import itertools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import embedps
from embedps_server import LocalCluster
from embedps_server.machine.addresses import reserve_ports
from tests.support.nodes import PSCTL, clean_environment
from tests.support.waiting import wait_until

_IN_SMALL_DISK = [
    "unshare",
    "-Urm",
    "sh",
    "-c",
    'mount -t tmpfs -o size=16m,nr_inodes=200 none "$0" && exec "$@"',
]


def fill(ballast):
    ballast.mkdir()
    with contextlib.suppress(OSError):
        (ballast / "blocks").write_bytes(bytes(16 << 20))
    with contextlib.suppress(OSError):
        for number in itertools.count():
            (ballast / str(number)).touch()


def start_on_a_full_disk(disk):
    data = disk / "data"
    with LocalCluster(shards=1, data_dir=data) as cluster, embedps.connect(cluster.address) as client:
        client.create_table("t", 1, 10).put([7], [[1.5]])
    shutil.rmtree(data / "logs")
    (data / "placement.json").unlink()
    fill(disk / "ballast")

    port, _reservations = reserve_ports(2)
    command = [PSCTL, "up", "--shards=1", f"--port={port}", f"--data-dir={data}"]
    env = clean_environment(TMPDIR=str(disk))
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as up:
        try:
            said = "".join(itertools.takewhile(lambda line: "serving at" not in line, up.stdout))
            assert f"warning: the disk of {data} is full" in said
            assert f"No space left on device: '{data}/placement.json'" in said
            with embedps.connect(f"127.0.0.1:{port}") as client:
                assert client.table("t").get([7], insert=False).tolist() == [[1.5]]
            shutil.rmtree(disk / "ballast")
            wait_until((data / "placement.json").exists)
        finally:
            up.terminate()
        assert "shard-0 stopped cleanly" in up.stdout.read()
    assert up.returncode == 0


@pytest.mark.slow
def test_the_cluster_starts_serves_and_writes_its_files_once_there_is_room():
    # A path short enough for Ray's sockets, so that only the lack of room speaks against it.
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as disk:
        if subprocess.run([*_IN_SMALL_DISK, disk, "true"], capture_output=True).returncode:
            pytest.skip("cannot mount a tmpfs in a namespace")
        command = [*_IN_SMALL_DISK, disk, sys.executable, "-m", "tests.cluster.test_up_on_a_full_disk", disk]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    start_on_a_full_disk(Path(sys.argv[1]))
