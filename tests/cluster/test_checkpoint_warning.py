"""A cluster says when it starts that its checkpoints will fail."""

import subprocess
import threading

import pytest

import embedps
from embedps_server.checkpoint.manifests import Manifests
from embedps_server.launch.checkpoint_probe import CheckpointProbe
from embedps_server.machine.addresses import reserve_ports
from tests.support.cli import psctl_at
from tests.support.nodes import PSCTL, clean_environment


def test_a_good_folder_gives_no_warning_and_keeps_no_file(tmp_path):
    assert CheckpointProbe(str(tmp_path / "new"), tmp_path, patience=60).warning() is None
    assert list(tmp_path.rglob("*")) == [tmp_path / "new"]


@pytest.mark.parametrize("secret", ["hush", "hush/hush", "hush@hush", "hush?hush", "[hush"])
def test_a_mistyped_uri_is_named_without_its_secret(tmp_path, secret):
    warning = CheckpointProbe(f"s4://key:{secret}@bucket/runs?token=hush", tmp_path, patience=60).warning()
    assert warning.endswith("pyarrow does not understand s4://bucket/runs")


def test_a_place_that_never_answers_does_not_hold_up_the_start(tmp_path, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(Manifests, "check_writable", lambda _self: answered.wait(60))
    assert "gave no answer" in CheckpointProbe(str(tmp_path), tmp_path, patience=0.05).warning()
    answered.set()


@pytest.mark.parametrize(
    ("given", "warns"), [("s3:/b", True), ("s3//b", True), ("s3:b", True), ("s3/b", False)]
)
def test_what_is_almost_a_uri_is_pointed_out(tmp_path, given, warns):
    # No cluster starts on a file.
    (tmp_path / "file").touch()
    said = psctl_at("")(
        "up", "--detach", "--data-dir", tmp_path / "file/data", "--checkpoint-dir", given, expect=2
    )
    assert ("taken as a local folder" in said.stderr) == warns


@pytest.mark.slow
def test_psctl_up_warns_and_serves(tmp_path):
    port, _reservations = reserve_ports(2)
    options = ["--shards=1", f"--port={port}", f"--data-dir={tmp_path}", "--checkpoint-dir=s4://bucket"]
    with subprocess.Popen(
        [PSCTL, "up", *options], env=clean_environment(), stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            said = ""
            while "serving at" not in said and (line := up.stdout.readline()):
                said += line
            assert "checkpoints will fail: checkpoint_dir: pyarrow does not understand s4://bucket" in said
            with embedps.connect(f"127.0.0.1:{port}") as client:
                assert client.tables() == []
        finally:
            up.terminate()
        up.stdout.read()
    assert up.returncode == 0
