"""A catalog that is lost, and one in the real etcd."""

import dataclasses
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

import embedps
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import EtcdAccess, Listener
from embedps_server.coordinator.etcd import Etcd as Gateway
from embedps_server.coordinator.etcd_catalog import EtcdCatalog
from embedps_server.coordinator.server import CoordinatorServer
from embedps_server.machine.addresses import LOOPBACK, reserve_ports
from tests.replication.groups import ask, settled
from tests.support.etcd import Etcd
from tests.support.servers import Servers
from tests.support.sums import add, sums, sums_table
from tests.support.waiting import wait_until


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_lost_catalog_is_rebuilt_from_the_shards(replicas):
    with Servers(replicas=replicas) as servers, embedps.connect(servers.address) as client:
        add(table := sums_table(client), 1)
        dropped = sums_table(client, "dropped")
        client.drop_table("dropped")
        settled(client)
        with pytest.raises(embedps.AlreadyExists):
            ask(servers.address, "RebuildCatalog")
        servers.stop_coordinator()
        shutil.rmtree(servers.coordinator_config.folder)
        add(table, 2)
        servers.stop_shard(1)
        servers.start_coordinator()
        with pytest.raises(embedps.DataLoss, match="psctl catalog rebuild"):
            embedps.connect(servers.address)
        with pytest.raises(embedps.Unavailable, match="every replica must answer: shard 1"):
            ask(servers.address, "RebuildCatalog")
        servers.start_shard(1)

        def rebuild():
            try:
                return ask(servers.address, "RebuildCatalog")
            except embedps.Unavailable:
                return None

        assert [info.spec.name for info in wait_until(rebuild).tables] == ["sums"]
        add(table, 4)
        assert sums(sums_table(client, "dropped")) == [0]
        with pytest.raises(embedps.NotFound):
            sums(dropped)
        settled(client)
        assert (sums(table), len(client.verify())) == ([7], 2)


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as running:
        yield running


@pytest.fixture
def access(etcd, request):
    # The first member is not there.
    port, (reservation,) = reserve_ports(1)
    with reservation:
        yield EtcdAccess((f"{LOOPBACK}:{port}", etcd.endpoint), request.node.name)


def start_standby(servers, stack):
    port, (reservation,) = reserve_ports(1)
    stack.enter_context(reservation)
    config = dataclasses.replace(
        servers.coordinator_config,
        listener=Listener(LOOPBACK, port),
        folder=servers.data_dir / "standby",
        address=f"{LOOPBACK}:{port}",
    )
    standby = CoordinatorServer(config)
    stack.callback(standby.stop)
    servers.coordinator.standbys = [config.address]
    return standby, config.address


def test_a_standby_passes_calls_on_and_takes_over(access):
    with ExitStack() as stack:
        servers = stack.enter_context(Servers(shards=1, replicas=2, etcd=access))
        client = stack.enter_context(embedps.connect(servers.address))
        standby, address = start_standby(servers, stack)
        with embedps.connect(f"{address}, {servers.address}") as other:
            add(sums_table(other), 1)
        assert ask(address, "GetTable", name="sums").spec.name == "sums"
        with pytest.raises(embedps.NotFound):
            ask(address, "GetTable", name="none")
        settled(client)
        assert (client.status().coordinator.standbys, standby.charge) == ((address,), 0)
        # It seems to be away just when the client last asks.
        servers.coordinator.standbys = []
        client.status()
        servers.coordinator.write_placement(b"where")

        servers.stop_coordinator()
        servers.stop_shard(0)
        add(table := client.table("sums"), 2)
        assert (sums(table.clone("copy")), client.status().coordinator.address) == ([3], address)
        assert standby.read_placement() == b"where"


def test_the_schedule_of_checkpoints_passes_to_a_standby(access):
    with ExitStack() as stack:
        servers = stack.enter_context(Servers(shards=1, etcd=access))
        first = stack.enter_context(embedps.connect(servers.address))
        client = stack.enter_context(embedps.connect(start_standby(servers, stack)[1]))
        sums_table(first)
        client.schedule_checkpoints(1, keep=1)
        wait_until(lambda: client.checkpoint_schedule().last_name)
        servers.stop_coordinator()
        earlier = {path.name for path in Path(servers.checkpoint_dir).iterdir()}
        wait_until(lambda: (now := client.checkpoints()) and earlier.isdisjoint(each.name for each in now))


def test_training_goes_on_while_etcd_is_down(etcd, access):
    with Servers(shards=1, replicas=2, etcd=access) as servers, embedps.connect(servers.address) as client:
        table = sums_table(client)
        settled(client)
        etcd.stop()
        try:
            wait_until(lambda: "etcd" in client.status().coordinator.problem)
            with embedps.connect(servers.address, timeout=1) as newcomer:
                add(sums_table(newcomer), 1)
                with pytest.raises(embedps.Unavailable, match="etcd"):
                    newcomer.drop_table("sums")
        finally:
            etcd.start()
        servers.stop_shard(0)
        assert sums(table) == [1]


def test_a_catalog_file_moves_to_etcd_and_is_not_used_again(access, tmp_path):
    with Servers(data_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        add(sums_table(client), 1)
    with Servers(data_dir=tmp_path, etcd=access) as servers, embedps.connect(servers.address) as client:
        assert sums(client.table("sums")) == [1]
    with pytest.raises(embedps.InvalidArgument, match=f"start it with --catalog {access.url}"):
        Servers(data_dir=tmp_path)
    with (
        Servers(shards=3, etcd=access) as servers,
        pytest.raises(embedps.InvalidArgument, match="2 shards, not 3"),
    ):
        embedps.connect(servers.address)


def test_only_the_holder_writes_and_only_over_what_it_has_read(access):
    first, second = EtcdCatalog(access), EtcdCatalog(access)
    assert (bool(first.campaign("a").charge), second.campaign("b")) == (True, ("a", 0))
    first.write(Catalog(tenure=1))
    assert second.load().tenure == 1
    with pytest.raises(embedps.Unavailable):
        second.write(Catalog(tenure=2))
    first.write(Catalog(tenure=3))
    # The first falls silent.
    wait_until(lambda: second.campaign("b").charge)
    for late in (first, second):
        with pytest.raises(embedps.Unavailable):
            late.write(Catalog(tenure=4))
    assert second.load().tenure == 3


def test_etcd_with_tls_and_a_password(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    # With a name in the client's certificate, etcd's gateway refuses passwords.
    subprocess.run(
        [*("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/O=test", "-days", "1"),
         *("-addext", f"subjectAltName=IP:{LOOPBACK}", "-keyout", key, "-out", cert)],
        check=True,
        capture_output=True,
    )  # fmt: skip
    tls = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"]
    with Etcd(tmp_path, *tls, "--auth-token-ttl=1", "--bcrypt-cost=4", scheme="https") as etcd:
        anonymous = EtcdAccess((etcd.endpoint,), "guarded", cert, cert, key)
        gateway = Gateway(anonymous)
        gateway.call("auth/user/add", {"name": "root", "password": "sécret"})
        gateway.call("auth/user/grant", {"user": "root", "role": "root"})
        gateway.call("auth/enable", {})
        access = dataclasses.replace(anonymous, user="root", password="sécret")
        with Servers(etcd=access) as servers, embedps.connect(servers.address) as client:
            sums_table(client)
        (catalog := EtcdCatalog(access))._etcd._token = "one that has expired"
        assert len(catalog.load().latest.tables) == 1
        for wrong in ({"password": "guess"}, {"user": None}, {"cert_file": None}, {"ca_file": None}):
            with pytest.raises(embedps.Unavailable) as refusal:
                EtcdCatalog(dataclasses.replace(access, **wrong)).load()
            assert "sécret" not in str(refusal.value)


def test_a_catalog_file_never_gives_way_to_an_older_one_in_etcd(access, tmp_path):
    with Servers(data_dir=tmp_path, etcd=access) as servers, embedps.connect(servers.address) as client:
        sums_table(client)
    with Servers(data_dir=tmp_path) as servers:
        ask(servers.address, "RebuildCatalog")
        with embedps.connect(servers.address) as client:
            sums_table(client, "later")
    with (
        Servers(data_dir=tmp_path, etcd=access) as servers,
        pytest.raises(embedps.Error, match="older catalog"),
    ):
        embedps.connect(servers.address)
