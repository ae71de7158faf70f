"""A real cluster with a token, as a caller without it, and grpcurl with it, see it."""

import importlib
import json
import os
import pkgutil
import shutil
import subprocess

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import embedps
import embedps.v1
from embedps._wire.channel import open_channel
from embedps_server import LocalCluster
from tests.support.cli import psctl_at

TOKEN = "s3cret-of-this-cluster"
WRONG_TOKEN = "s3cret-of-another-cluster"
WRONG_HEADERS = [f"Bearer {each}" for each in (WRONG_TOKEN, TOKEN[:-1], TOKEN + "x", TOKEN.upper(), "")]
HEALTH = "grpc.health.v1.Health"


@pytest.fixture(scope="module")
def guarded():
    with (
        LocalCluster(shards=1, replicas=2, token=TOKEN) as cluster,
        embedps.connect(cluster.address, token=TOKEN) as client,
    ):
        client.create_table("items", 3, 100).put([1, 2], 5.0)
        cluster.client = client
        cluster.addresses = [cluster.address, *(shard.address for shard in client.status().shards)]
        yield cluster


def declared_services():
    names = [each.name for each in pkgutil.iter_modules(embedps.v1.__path__) if each.name.endswith("_pb2")]
    modules = [reflection_pb2, *(importlib.import_module(f"embedps.v1.{name}") for name in names)]
    return {
        each.full_name: each for module in modules for each in module.DESCRIPTOR.services_by_name.values()
    }


def served_services(channel):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    (reply,) = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
        iter([request]), timeout=30, metadata=[("authorization", f"Bearer {TOKEN}")]
    )
    return {service.name for service in reply.list_services_response.service}


def status_of(channel, method, header):
    """On the wire every kind of call is a stream, and an empty message is a valid request."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    metadata = [] if header is None else [("authorization", header.strip())]
    try:
        list(channel.stream_stream(path)(iter([b""]), timeout=30, metadata=metadata))
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def test_every_call_but_health_is_refused_without_the_right_token(guarded):
    declared, seen, before = declared_services(), set(), guarded.client.status()
    for address in guarded.addresses:
        with open_channel(address) as channel:
            served = served_services(channel)
            seen |= served
            for method in (method for name in served - {HEALTH} for method in declared[name].methods):
                codes = {status_of(channel, method, header) for header in [None, *WRONG_HEADERS]}
                assert codes == {grpc.StatusCode.UNAUTHENTICATED}, f"{method.full_name} at {address}"
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
            assert health.status == health_pb2.HealthCheckResponse.SERVING
    # test_joined_nodes.py has these two, which take the join token.
    assert seen == {HEALTH, *declared} - {"embedps.v1.Head", "embedps.v1.Node"}
    assert guarded.client.status() == before


def test_the_same_probe_passes_with_the_token(guarded):
    method = declared_services()["embedps.v1.Coordinator"].methods_by_name["ListTables"]
    with open_channel(guarded.address) as channel:
        assert status_of(channel, method, f"Bearer {TOKEN}") == grpc.StatusCode.OK


def test_the_client_and_psctl_say_so_at_once(guarded, tmp_path):
    psctl = psctl_at(guarded.address)
    for token in ("", WRONG_TOKEN):
        with pytest.raises(embedps.Unauthenticated, match="EMBEDPS_TOKEN"):
            embedps.connect(guarded.address, token=token, timeout=3600)
        assert "s3cret" not in psctl("table", "list", EMBEDPS_TOKEN=token, expect=4).stderr
    (tmp_path / "token").write_text(TOKEN + "\n")
    assert "items" in psctl("table", "list", "--token-file", tmp_path / "token").stdout


def test_grpcurl_lists_the_services_and_describes_a_table(guarded):
    if not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not installed; conda-forge has it")

    def grpcurl(*arguments):
        header = ["-expand-headers", "-H", "authorization: Bearer ${EMBEDPS_TOKEN}"]
        env = {"PATH": os.environ["PATH"], "EMBEDPS_TOKEN": TOKEN}
        return subprocess.check_output(["grpcurl", "-plaintext", *header, *arguments], env=env, text=True)

    coordinator, shard = guarded.addresses
    assert {"embedps.v1.Coordinator", "embedps.v1.Admin", HEALTH} <= set(grpcurl(coordinator, "list").split())
    assert "rpc Lookup" in grpcurl(shard, "describe", "embedps.v1.Shard")
    reply = grpcurl("-d", '{"name": "items"}', coordinator, "embedps.v1.Coordinator/GetTable")
    spec = json.loads(reply)["spec"]
    # Releases of grpcurl differ in how they spell field names.
    shape = spec.get("value_shape") or spec["valueShape"]
    assert (spec["name"], int(shape[0]), int(spec["capacity"])) == ("items", 3, 100)


def test_no_token_right_or_wrong_is_in_a_file_an_argument_or_a_repr(guarded):
    with pytest.raises(embedps.Unauthenticated):
        embedps.connect(guarded.address, token=WRONG_TOKEN)
    guarded.client.checkpoint("with-token")
    files = [file for file in guarded.data_dir.rglob("*") if file.is_file()]
    assert "coordinator.log" in {file.name for file in files}
    assert [file for file in files if b"s3cret" in file.read_bytes()] == []
    processes = {each.pid: each.as_dict(["cmdline"]) for each in psutil.Process().children(recursive=True)}
    assert guarded.client.status().coordinator.pid in processes
    assert "s3cret" not in repr([processes, guarded, guarded.client, guarded.client.status()])
