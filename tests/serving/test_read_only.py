"""A read-only client changes nothing, and with the read token no client can."""

import grpc
import numpy as np
import pytest

import embedps
from embedps._wire.channel import open_channel
from embedps.v1 import shard_pb2, shard_pb2_grpc
from embedps_server import LocalCluster
from tests.service.test_token import HEALTH, TOKEN, declared_services, served_services, status_of
from tests.support.bare import REQUESTS, id_lists
from tests.support.cli import psctl_at
from tests.support.clients import TRANSPORTS
from tests.support.placement import ids_on
from tests.wire.test_socket_peers import BareSocket

READ_TOKEN = "for-reading"
HEADER = [("authorization", f"Bearer {READ_TOKEN}")]
DENIED = grpc.StatusCode.PERMISSION_DENIED
# An RPC that is added counts as changing until it is listed here.
READING = {"GetCluster", "ListTables", "GetTable", "ListCheckpoints", "GetStatus", "ServerReflectionInfo"}
READING |= {"Lookup", "LookupStream", "Contains", "Export", "Hottest", "Chunked", "OpenSegment", "OpenSocket"}


@pytest.fixture(scope="module")
def guarded():
    with (
        LocalCluster(token=TOKEN, read_token=READ_TOKEN) as cluster,
        embedps.connect(cluster.address, token=TOKEN) as client,
    ):
        client.create_table("items", 2, 8).put([*ids_on(0, 2, 4), *ids_on(1, 2, 4)], 5.0)
        client.checkpoint("kept")
        cluster.client = client
        yield cluster


@pytest.fixture
def owner(guarded):
    def state():
        client = guarded.client
        return [
            (each.spec, each.export().cursor, each.stats().hits, each.hottest(9).tolist())
            for each in client.tables()
        ], client.checkpoints()

    before = state()
    yield guarded.client
    assert state() == before


def test_every_changing_rpc_is_refused(guarded, owner):
    declared, refused = declared_services(), set()
    for address in [guarded.address, *(shard.address for shard in owner.status().shards)]:
        with open_channel(address) as channel:
            for method in (m for name in served_services(channel) - {HEALTH} for m in declared[name].methods):
                is_denied = status_of(channel, method, HEADER[0][1]) == DENIED
                assert is_denied == (method.name not in READING), method.full_name
                refused |= {method.name} if is_denied else set()
    assert {"Push", "PushStream", "DropTable", "Shutdown", "Commit"} < refused


def test_no_way_that_carries_rows_carries_a_change(owner):
    table, (id_,) = owner.table("items"), ids_on(0, 2, 1)
    call = {
        "cluster": owner._connection.cluster,
        "epoch": owner._connection.open().epoch,
        "tables": [table._key],
    }
    call |= {"revisions": [owner._connection.tables[table._key].revision]}

    def lookup(training):
        request, data = shard_pb2.LookupRequest(call=call, training=[training]), b""
        for name, array in (id_lists("ids", [id_]) | id_lists("reinit", [])).items():
            request.call.columns.add(name=name, dtype=array.dtype.name, shape=array.shape, offset=len(data))
            data += array.tobytes() + bytes(-array.nbytes % 8)
        request.data = data
        return request

    changes = {name: kind(call=call) for name, kind in REQUESTS.items() if name not in READING}
    with open_channel(owner.status().shards[0].address) as channel:
        stub = shard_pb2_grpc.ShardStub(channel)

        def chunked(name, request):
            raw = request.SerializeToString()
            return list(
                stub.Chunked(iter([shard_pb2.Chunk(method=name, size=len(raw), data=raw)]), metadata=HEADER)
            )

        with BareSocket(stub.OpenSocket(shard_pb2.OpenSocketRequest(), metadata=HEADER)) as socket:
            assert socket.call(1, lookup(0))[0] == 0
            for name, request in (changes | {"Lookup": lookup(1)}).items():
                assert socket.call(1 + list(REQUESTS).index(name), request)[0] == 256 + DENIED.value[0], name
                with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                    chunked(name, request)
        for send in (
            lambda each: stub.Lookup(each, metadata=HEADER),
            lambda each: list(stub.LookupStream(iter([each]), metadata=HEADER)),
            lambda each: chunked("Lookup", each),
        ):
            assert send(lookup(0))
            with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                send(lookup(1))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("token", "read_only"), [(TOKEN, True), (READ_TOKEN, True), (READ_TOKEN, False)])
def test_a_client_reads_and_is_refused_every_change(guarded, owner, monkeypatch, transport, token, read_only):
    monkeypatch.setattr("embedps._transport.segments.LEAST_BYTES", 0)
    with embedps.connect(guarded.address, token=token, transport=transport, read_only=read_only) as client:
        table, ids = client.table("items"), owner.table("items").get_keys()
        read = table.lookup(ids, train=False)
        changes = [
            lambda: table.push_gradient(read, np.ones((8, 2))),
            lambda: table.push_gradient_async(ids, np.ones((8, 2))).result(),
            lambda: table.put(ids, 1.0),
            lambda: table.erase(ids),
            table.clear,
            lambda: table.update(embedps.Rows(ids, np.ones((8, 2)))),
            lambda: table.alter(capacity=2),
            lambda: table.clone("copy"),
            lambda: client.create_table("new", 1, 1),
            lambda: client.drop_table("items"),
            lambda: client.checkpoint("new"),
            lambda: client.restore("kept"),
            lambda: client.delete_checkpoint("kept"),
        ]
        if read_only:
            assert not table[np.arange(5000, 10_000)].any()
            assert (
                not client.features({"f": embedps.Feature(table)}).lookup({"f": [-7]}).embeddings["f"].any()
            )
        else:
            changes.append(lambda: table[[-7]])
        for change in changes:
            with pytest.raises(embedps.PermissionDenied, match="read_only=True"):
                change()

        assert (read.embeddings == 5).all()
        assert table.contains(ids).all()
        assert (len(table.export()), len(table), client.status().healthy) == (8, 8, True)
        expected = {"auto": "shared memory"}.get(transport, transport)
        assert {shard.transport for shard in client.status().shards} == {expected}


def test_psctl_reads_with_it(guarded, owner, tmp_path):
    psctl = psctl_at(guarded.address)
    for command in ("status", "table list", "table describe items", f"table export items {tmp_path}/out"):
        psctl(*command.split(), EMBEDPS_TOKEN=READ_TOKEN)
    assert (
        "may only read" in psctl("table", "drop", "items", "--yes", EMBEDPS_TOKEN=READ_TOKEN, expect=4).stderr
    )


@pytest.mark.parametrize("token", [None, READ_TOKEN])
def test_a_read_token_that_would_guard_nothing_is_refused(token):
    with pytest.raises(embedps.InvalidArgument, match="needs a token too"):
        LocalCluster(token=token, read_token=READ_TOKEN)


def test_a_new_cluster_at_the_old_address_is_called_another(servers, client):
    table = client.create_table("items", 2, 100)
    table.put(range(9), 1.0)
    for index in range(2):
        servers.stop_shard(index)
    servers.stop_coordinator()
    servers.data_dir.rename(old := servers.data_dir.with_suffix(".old"))
    try:
        for index in range(2):
            servers.start_shard(index)
        servers.start_coordinator()
        with embedps.connect(servers.address) as new:
            for _ in range(2):
                for use in (lambda: table[range(9)], table.export, table.stats, client.tables, table.clear):
                    with pytest.raises(embedps.NotFound, match="another cluster"):
                        use()
                new.create_table("items", 2, 100)
    finally:
        old.rename(servers.data_dir / "old")
