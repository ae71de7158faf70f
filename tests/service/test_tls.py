"""TLS from the client to the coordinator and the shards, and between those."""

import shutil
import socket
import ssl
import subprocess

import numpy as np
import pytest

import embedps
from embedps_server.config import Security
from embedps_server.machine.addresses import split_address
from tests.replication.groups import settled
from tests.support.cli import psctl_at
from tests.support.servers import Servers
from tests.support.sums import add, sums, sums_table


def certificate(folder, subject="IP:127.0.0.1"):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=embedps"
    command = [
        "openssl",
        *request.split(),
        "-addext",
        f"subjectAltName={subject}",
        "-out",
        cert,
        "-keyout",
        key,
    ]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    cert, key = certificate(tmp_path_factory.mktemp("tls"))
    with Servers(security=Security("token", cert, key)) as running:
        running.cert = cert
        yield running


def test_training_a_checkpoint_and_psctl_work_over_tls(servers):
    with embedps.connect(servers.address, token="token", ca_file=servers.cert, transport="grpc") as client:
        table = client.create_table("t", 2, 100, initializer="ones", optimizer=embedps.optim.SGD(1))
        table.push_gradient(table.lookup(np.arange(20)), np.full((20, 2), 3))
        client.checkpoint("a")
        table.clear()
        client.restore("a")
        assert table.export().values.tolist() == [[-2, -2]] * 20
    psctl = psctl_at(servers.address)
    got = psctl("table", "get", "t", 5, "--ca-file", servers.cert, EMBEDPS_TOKEN="token")
    assert got.stdout == "5\t-2.0 -2.0\n"
    psctl("status", "--ca-file", servers.cert, expect=4)
    assert "--ca-file" in psctl("status", "--timeout", 0.3, EMBEDPS_TOKEN="token", expect=3).stderr


def test_no_row_travels_on_a_plain_socket(servers, monkeypatch):
    monkeypatch.setattr("embedps._transport.segments.segment_name", lambda number: "on another host")
    with embedps.connect(servers.address, token="token", ca_file=servers.cert) as client:
        assert {shard.transport for shard in client.status().shards} == {"grpc"}
        assert [link._open_socket(30).port for link in client._connection.links] == [0, 0]
    with pytest.raises(embedps.InvalidArgument, match="not encrypted"):
        embedps.connect(servers.address, ca_file=servers.cert, transport="socket")


def test_every_port_presents_the_certificate(servers):
    context = ssl.create_default_context(cafile=servers.cert)
    context.set_alpn_protocols(["h2"])
    for address in (servers.address, *servers.shard_addresses):
        host, port = split_address(address)
        with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as secured:
            assert secured.getpeercert(binary_form=True) == ssl.PEM_cert_to_DER_cert(servers.cert.read_text())


def test_the_client_trusts_only_its_ca_and_never_falls_back(servers, tmp_path):
    other, key = certificate(tmp_path, "DNS:elsewhere.invalid")
    with Servers(1) as plain, Servers(1, security=Security(None, other, key)) as misnamed:
        for target, ca_file in ((servers, None), (servers, other), (misnamed, other), (plain, servers.cert)):
            with pytest.raises(embedps.Unavailable):
                embedps.connect(target.address, token="token", ca_file=ca_file, timeout=0.3)


def test_replicas_reach_each_other_over_tls(tmp_path):
    cert, key = certificate(tmp_path)
    with (
        Servers(shards=1, replicas=2, security=Security("token", cert, key)) as servers,
        embedps.connect(servers.address, token="token", ca_file=cert) as client,
    ):
        add(table := sums_table(client), 1)
        assert [each.replicas for each in client.verify()] == [2]
        settled(client)
        servers.stop_shard(0, snapshot=False)
        assert sums(table) == [1]
