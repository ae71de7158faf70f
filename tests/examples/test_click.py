import gzip
import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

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


def held_out_scores(capsys, path, *arguments):
    click.main(
        [str(path), f"--folder={path}-run", f"--table={path.name}", f"--batch-size={BATCH}", *arguments]
    )
    return re.search(r"([\d,]+) held-out rows: log loss (\S+), AUC (\S+)", capsys.readouterr().out).groups()


def test_criteo_gives_the_same_batches_however_it_is_saved(tmp_path):
    write_clicks(tmp_path / "plain", 12_000, seed=0)
    text = (tmp_path / "plain").read_text()
    header = "\t".join(["Label", *map(str.upper, click.CRITEO[1:])]) + "\n"
    numbered = "".join(f"{number}\t{line}" for number, line in enumerate(text.splitlines(True)))
    saved = {
        "commas": text.replace("\t", ",").encode(),
        "header": (header + text).encode(),
        "from Excel": (header + text).replace("\t", ",").replace("\n", "\r\n").encode("utf-8-sig"),
        "with a mark": text.encode("utf-8-sig"),
        "with ids": f"Id\t{header}{numbered}".rstrip("\n").encode(),
        "from pandas": f"\t{header}{numbered}\n".replace("\t", ",").encode(),
        "packed.gz": gzip.compress(text.encode(), 1),
    }
    expected = list(click.ClickLog(tmp_path / "plain").batches(100, 11_000, 5000))
    labels = [float(line[0]) for line in text.splitlines()]

    assert [each[2].tolist() for each in expected] == [
        labels[100:5100],
        labels[5100:10_100],
        labels[10_100:11_000],
    ]
    for name, raw in saved.items():
        (tmp_path / name).write_bytes(raw)
        torch.testing.assert_close(list(click.ClickLog(tmp_path / name).batches(100, 11_000, 5000)), expected)


def test_it_learns_from_avazus_layout_and_scores_the_last_tenth(client, tmp_path, capsys):
    sites = np.random.default_rng(0).integers(20, size=3000)
    lines = [f"{10**19 + i},{site % 2},14102100,1005,{site:08x},a99f214a" for i, site in enumerate(sites)]
    (tmp_path / "avazu").write_text("\n".join(["id,click,hour,C1,site_id,device_id", *lines]))

    rows, loss, auc = held_out_scores(capsys, tmp_path / "avazu")

    assert (rows, float(loss) < 0.6, auc, len(client.table("avazu"))) == ("300", True, "1.0000", 23)


def test_a_file_to_score_may_lack_its_labels(tmp_path):
    write_clicks(tmp_path / "labelled", 50, seed=0)
    text = re.sub(r"(?m)^.\t", "", (tmp_path / "labelled").read_text())
    (expected,) = click.ClickLog(tmp_path / "labelled").batches(0, 50, 50)

    for header in ("", "\t".join(click.CRITEO[1:]).upper() + "\n"):
        (tmp_path / "test").write_text(header + text)
        (batch,) = click.ClickLog(tmp_path / "test", needs_labels=False).batches(0, 50, 50)
        torch.testing.assert_close(batch[:2], expected[:2])


def test_its_auc_counts_pairs():
    random = torch.Generator().manual_seed(0)
    logits, labels = torch.randint(5, (200,), generator=random), torch.randint(2, (200,), generator=random)
    differences = logits[labels == 1][:, None] - logits[labels == 0]
    assert click.auc(logits, labels) == pytest.approx(((differences.sign() + 1) / 2).mean().item())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text + "1\t2\n", "Expected 40 columns"),
        (lambda text: text + "7" + text[1 : text.index("\n")], "row 51: expected a label of 0 or 1"),
        (lambda text: text + "1\tmany" + "\t" * 38, "many"),
        (lambda text: re.sub(r"(?m)^.\t", "", text), "Criteo's 40 columns"),
        (lambda text: "", "Criteo's 40 columns"),
    ],
)
def test_a_wrong_file_is_named_and_leaves_nothing_behind(client, tmp_path, capsys, spoil, message):
    write_clicks(path := tmp_path / "train.txt", 50, seed=0)
    path.write_text(spoil(path.read_text()))

    with pytest.raises(SystemExit):
        held_out_scores(capsys, path)

    assert re.search(f"train.txt: .*{message}", capsys.readouterr().err)
    assert (client.tables(), list(tmp_path.iterdir())) == ([], [path])


def torchrun(arguments, address):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    # With no attempts, torch's store asks no name server what its loopback peers are called.
    environment = {"EMBEDPS_ADDRESS": address, "GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
    command = [*launcher, *loopback, click.__file__, *arguments]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_resuming_on_more_ranks_and_shards_while_one_is_killed_changes_nothing(cluster, client, tmp_path):
    # Without the tenth that is held out, the last batch has one line, so the second rank gets none.
    write_clicks(tmp_path / "train.txt", (120 * BATCH + 1) * 10 // 9, seed=0)
    labels = write_clicks(tmp_path / "test.txt", 500, seed=1)
    common = [f"{tmp_path}/train.txt", f"--predict={tmp_path}/test.txt", f"--batch-size={BATCH}"]
    unbroken, broken = ([*common, f"--folder={tmp_path / name}"] for name in ("unbroken", "broken"))

    click.main(unbroken)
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
            assert torch.load(tmp_path / "broken" / "model.pt")["step"] == 50
            assert run.wait(120) == 0
        finally:
            run.terminate()
        assert watcher.status().shards[1].pid != victim

    expected, got = (np.loadtxt(tmp_path / name / "predictions.txt") for name in ("unbroken", "broken"))
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)
    assert ((got > 0.5) == labels).mean() > 0.7
