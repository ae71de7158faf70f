"""Checkpoints in an S3 server on loopback."""

import os
import subprocess
import sys

import numpy as np
import pytest
from pyarrow import fs

import embedps
from embedps._wire.channel import open_channel
from embedps.v1.shard_pb2 import GetStatusRequest
from embedps.v1.shard_pb2_grpc import ShardStub
from embedps_server.checkpoint.remote import Remote
from embedps_server.launch.checkpoint_probe import CheckpointProbe
from embedps_server.log.frames import MESSAGE, new_file
from embedps_server.machine.addresses import LOOPBACK, accepts_connections, reserve_ports
from embedps_server.machine.disk import Disk
from tests.support.servers import Servers
from tests.support.sums import IDS, add, sums, sums_table
from tests.support.waiting import wait_until

SECRET = "not-a-real-secret"


@pytest.fixture(scope="module")
def s3_options():
    port, (reservation,) = reserve_ports(1)
    with reservation, pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        command = [sys.executable, "-m", "moto.server", "--host", LOOPBACK, "--port", str(port)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: accepts_connections(f"{LOOPBACK}:{port}"), timeout=60)
                yield f"scheme=http&endpoint_override={LOOPBACK}:{port}&region=us-east-1"
            finally:
                server.kill()


def bucket(name, options):
    files, _ = fs.FileSystem.from_uri(f"s3://key:{SECRET}@{name}?{options}&allow_bucket_creation=true")
    files.create_dir(name)
    return files


@pytest.mark.parametrize(("name", "prefix"), [("whole", ""), ("shared", "/runs/one/")])
def test_the_life_of_a_checkpoint(s3_options, name, prefix):
    files, uri = bucket(name, s3_options), f"s3://key:{SECRET}@{name}{prefix}?{s3_options}"

    def objects():
        return [
            info.path for info in files.get_file_info(fs.FileSelector(name, recursive=True)) if info.is_file
        ]

    with Servers(2, checkpoint_dir=uri) as servers, embedps.connect(servers.address) as client:
        assert client.checkpoints() == []
        add(table := sums_table(client), 1)
        client.checkpoint("saved é")
        add(table, 1)
        client.checkpoint("saved é", overwrite=True, metadata={"step": 2})
        assert len(objects()) == 3
        assert not list(servers.data_dir.glob("*/*.tmp"))

    with Servers(3, checkpoint_dir=uri) as servers, embedps.connect(servers.address) as client:
        assert [(each.name, each.metadata) for each in client.checkpoints()] == [("saved é", {"step": 2})]
        client.restore("saved é")
        add(table := client.table("sums"), 10)
        files.delete_file(part := max(objects()))
        with pytest.raises(embedps.DataLoss, match=f"s3://{part} is missing") as failure:
            client.restore("saved é")
        assert SECRET not in str(failure.value)
        assert sums(table) == [12]
        client.delete_checkpoint("saved é")
        assert (client.checkpoints(), objects()) == ([], [])


def test_a_part_of_several_uploads(s3_options):
    bucket("large", s3_options)
    uri = f"s3://key:{SECRET}@large?{s3_options}"
    with Servers(1, checkpoint_dir=uri) as servers, embedps.connect(servers.address) as client:
        table, ids = client.create_table("t", 256, 24_000), np.arange(24_000)
        expected = table.get(ids)
        assert client.checkpoint("saved").bytes > 24e6
        table.clear()
        client.restore("saved")
        assert np.array_equal(table.get_values(), expected)


def test_a_missing_bucket_is_an_error_before_any_shard_writes_and_keeps_the_secret(s3_options, tmp_path):
    uri = f"s3://key:{SECRET}@absent/runs?{s3_options}"
    with (
        Servers(1, checkpoint_dir=uri) as servers,
        embedps.connect(servers.address, timeout=3600) as client,
        open_channel(servers.shard_addresses[0]) as channel,
    ):
        add(sums_table(client), 1)
        with pytest.raises(
            embedps.Unavailable, match="cannot write checkpoints to s3://absent/runs"
        ) as failure:
            client.checkpoint("saved")
        assert SECRET not in str(failure.value)
        assert ShardStub(channel).GetStatus(GetStatusRequest()).checkpoint_bytes == 0
        warning = CheckpointProbe(uri, tmp_path, patience=60).warning()
        assert "s3://absent/runs" in warning
        assert SECRET not in warning

        bucket("absent", s3_options)
        assert CheckpointProbe(uri, tmp_path, patience=60).warning() is None
        assert failure.value.retry().rows == len(IDS)


@pytest.mark.parametrize(("name", "share"), [("uneven", 0.3), ("even", 0.25), ("one-full", 1), ("one", 2)])
def test_a_large_file_is_several_objects_and_a_missing_one_is_named(s3_options, tmp_path, name, share):
    files, disk, moved = bucket(name, s3_options), Disk(), []
    frames = np.random.default_rng(0).integers(256, size=(5, 1000), dtype=np.uint8)
    with new_file(disk, draft := tmp_path / "draft", b"TEST", 7) as writer:
        for data in frames:
            writer.append(MESSAGE, b"", data)
    raw, object_bytes = draft.read_bytes(), int(writer.size * share)
    location = Remote(f"s3://key:{SECRET}@{name}?{s3_options}", tmp_path, disk, object_bytes)
    # From an earlier try, when the table was larger.
    files.open_output_stream(f"{name}/file.{len(raw) // object_bytes + 1}").close()
    location.publish(draft, "file", moved.append)
    assert (sum(moved), draft.exists()) == (len(raw), False)
    paths = [f"{name}/file", *(f"{name}/file.{number + 1}" for number in range(len(raw) // object_bytes))]
    objects = [files.open_input_stream(path).read() for path in paths]
    assert objects == [raw[start : start + object_bytes] for start in range(0, len(raw) + 1, object_bytes)]

    def read():
        with location.open("file", b"TEST", 7) as reader:
            return [frame.data for frame in iter(reader.next, None)]

    assert np.array_equal(read(), frames)
    for path in reversed(paths):
        files.delete_file(path)
        with pytest.raises(embedps.DataLoss, match=f"s3://{path} is missing"):
            read()


def test_an_object_over_the_limit_as_the_release_wrote_it_is_read_whole(s3_options, tmp_path):
    bucket("released", s3_options)
    uri, disk = f"s3://key:{SECRET}@released?{s3_options}", Disk()
    with new_file(disk, tmp_path / "draft", b"TEST", 7) as writer:
        writer.append(MESSAGE, bytes(500))
    Remote(uri, tmp_path, disk).publish(tmp_path / "draft", "file", lambda size: None)
    with Remote(uri, tmp_path, disk, object_bytes=100).open("file", b"TEST", 7) as reader:
        assert [frame.message for frame in iter(reader.next, None)] == [bytes(500)]
