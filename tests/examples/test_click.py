import os
import signal
import socket
import subprocess
import sys

import numpy as np

import embedps
from embedps_server import LocalCluster
from examples import click

BATCH = 64


def write_clicks(path, count, seed):
    """Returns the labels, which mostly follow the first id. A tenth of the other cells are empty."""
    random = np.random.default_rng(seed)
    ids = random.zipf(1.3, (count, 26)) % 500
    labels = (ids[:, 0] % 2) ^ (random.random(count) < 0.1)
    cells = np.hstack([random.integers(-1, 9, (count, 13)).astype(str), np.char.mod("%08x", ids * 2654435)])
    cells[random.random(cells.shape) < 0.1] = ""
    path.write_text("".join("\t".join([str(y), *row]) + "\n" for y, row in zip(labels, cells, strict=True)))
    return labels


def torchrun(arguments, address):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    # With no attempts, torch's store asks no name server what its loopback peers are called.
    environment = {"EMBEDPS_ADDRESS": address, "GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
    command = [*launcher, *loopback, click.__file__, *arguments]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def test_resuming_on_more_ranks_and_shards_while_one_is_killed_changes_nothing(cluster, client, tmp_path):
    # The last batch has one line, so the second rank gets none.
    write_clicks(tmp_path / "train.txt", 120 * BATCH + 1, seed=0)
    labels = write_clicks(tmp_path / "test.txt", 500, seed=1)
    common = [f"{tmp_path}/train.txt", f"--predict={tmp_path}/test.txt", f"--batch-size={BATCH}"]
    unbroken, broken = ([*common, f"--folder={tmp_path / name}"] for name in ("unbroken", "broken"))

    click.main(unbroken)
    client.delete_checkpoint("clicks-121")
    client.drop_table("clicks")
    click.main([*broken, "--stop-at=45"])
    with (
        LocalCluster(shards=3, checkpoint_dir=cluster.data_dir / "checkpoints") as other,
        embedps.connect(other.address) as watcher,
        torchrun([*broken, "--checkpoint-every=50"], other.address) as run,
    ):
        try:
            victim = watcher.status().shards[1].pid
            assert run.stdout.readline().startswith("step 50:")
            os.kill(victim, signal.SIGKILL)
            assert [each.name for each in watcher.checkpoints() if "run" in each.metadata] == ["clicks-50"]
            assert run.wait(120) == 0
        finally:
            run.terminate()
        assert watcher.status().shards[1].pid != victim

    expected, got = (np.loadtxt(tmp_path / name / "predictions.txt") for name in ("unbroken", "broken"))
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)
    assert ((got > 0.5) == labels).mean() > 0.7
