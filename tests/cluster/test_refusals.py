"""Mistakes that are caught before a cluster starts."""

import socket
import subprocess
import sys

import grpc
import pytest

import embedps
from embedps_server import LocalCluster
from embedps_server.cli.options import parse_size
from embedps_server.machine.addresses import reserve_ports
from tests.support.cli import psctl_at
from tests.support.nodes import psctl


@pytest.mark.parametrize(
    "arguments",
    [
        {"shards": 0},
        {"shards": 2.5},
        {"durability": "fast"},
        {"token": ""},
        {"token": "a\nb"},
        {"replicas": 0},
        {"replicas": 1.5},
        {"min_replicas": "2"},
        {"replicas": 2, "durability": "none"},
    ],
)
def test_local_cluster_names_the_bad_argument(arguments):
    with pytest.raises(embedps.InvalidArgument, match=next(iter(arguments))):
        LocalCluster(**arguments)


def test_a_file_is_no_data_folder(tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(embedps.InvalidArgument, match="file"):
        LocalCluster(data_dir=tmp_path / "file")
    assert (tmp_path / "file").read_text() == "kept"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["up", "--host", "0.0.0.0"], "--insecure"),
        (["join", "127.0.0.1", "--host", "0.0.0.0"], "--insecure"),
        (["join", "127.0.0.1:port"], "HOST:PORT"),
        (["up", "--metrics-port", "7781"], "overlap"),
        (["up", "--socket-port", "7781"], "overlap"),
        (["up", "--port", "65535"], "65535"),
        (["up", "--ray-port", "7000"], "--nodes"),
        (["up", "--http-port", "7782"], "overlap"),
        (["up", "--http-port", "7000", "--ray-address", "127.0.0.1:1"], "--http-port"),
        (["up", "--memory-budget", "lots"], "8GiB"),
        (["up", "--tls-cert", __file__], "--tls-key"),
        (["up", "--tls-cert", __file__, "--tls-key", __file__], "not a PEM certificate"),
    ],
)
def test_psctl_refuses_and_creates_nothing(arguments, message, tmp_path):
    assert message in psctl(*arguments, "--data-dir", tmp_path / "data", expect=2).stderr
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("up --replicas=2 --durability=none", '"journal" or "fsync"'),
        ("up --replicas=3 --nodes=2", "a node each"),
        ("up --replicas=2 --min-replicas=3", "never be in step"),
        ("up --replicas=2 --ray-address=127.0.0.1:1", "--ray-address"),
        ("up --catalog=etcd://127.0.0.1:1/a --ray-address=127.0.0.1:1", "--ray-address"),
        ("up --replicas=2 --repair-after=60", "--nodes"),
        ("up --replicas=2 --nodes=2 --repair-after=nan", "--repair-after"),
        ("up --replicas=2 --http-port=7784", "overlap"),
        ("up --catalog=etcd://127.0.0.1:1", "etcd://HOST:PORT"),
        ("up --catalog=etcd://127.0.0.1:port/a", "HOST:PORT"),
        ("up --catalog=etcd://me:hunter2@127.0.0.1:1/a", "--etcd-password-file"),
        ("up --etcd-user=me --etcd-password-file=FILE", "need --catalog"),
        ("join 127.0.0.1 --etcd-user=me", "go together"),
        ("join 127.0.0.1 --etcd-cert=FILE --etcd-key=FILE", "--etcd-ca"),
        ("join 127.0.0.1 --etcd-ca=FILE", "no PEM certificate"),
        ("join 127.0.0.1,", "HOST:PORT"),
    ],
)
def test_psctl_refuses_replicas_and_catalogs_that_cannot_work(arguments, message, tmp_path):
    words = [word.replace("FILE", __file__) for word in arguments.split()]
    refusal = psctl_at("")(*words, "--data-dir", tmp_path / "data", expect=2).stderr
    assert message in refusal
    assert "hunter2" not in refusal
    assert not (tmp_path / "data").exists()


def test_a_taken_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refusal = psctl("up", "--port", port - 1, "--data-dir", tmp_path, expect=3).stderr
    assert "Address already in use" in refusal


def test_reserved_ports_are_not_handed_out_twice(monkeypatch):
    first, held = reserve_ports(3)
    monkeypatch.setattr("embedps_server.machine.addresses._LOCAL_PORTS", range(first, first + 30))
    for _ in range(30):
        other, sockets = reserve_ports(1)
        sockets[0].close()
        assert other >= first + 3
    for reservation in held:
        reservation.close()


def test_sizes_read_as_people_write_them():
    sizes = [parse_size(text) for text in ("4096", "512MiB", "1.5g", "2 GB")]
    assert sizes == [4096, 512 * 2**20, 3 * 2**29, 2 * 10**9]


@pytest.mark.parametrize("module", ["cli", "launch.keeper", "launch.local"])
def test_help_and_the_keeper_import_nothing_heavy(module):
    program = f"import sys, embedps_server.{module}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"ray", "numpy", "numba", "grpc", "pyarrow"} & set(modules)


def test_an_error_and_its_class_have_a_grpc_status():
    assert embedps.NotFound.status is embedps.NotFound("no table").status is grpc.StatusCode.NOT_FOUND
