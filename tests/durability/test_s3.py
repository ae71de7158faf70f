"""Checkpoints in an S3 server on loopback."""

import os
import subprocess
import sys

import numpy as np
import pytest
from pyarrow import fs

import embedps
from embedps_server.cluster.addresses import LOOPBACK, accepts_connections, reserve_ports
from tests.support.servers import Servers
from tests.support.sums import add, sums, sums_table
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


def test_a_missing_bucket_is_an_error_that_keeps_the_secret(s3_options):
    uri = f"s3://key:{SECRET}@absent/runs?{s3_options}"
    with Servers(1, checkpoint_dir=uri) as servers, embedps.connect(servers.address, timeout=2) as client:
        sums_table(client)
        with pytest.raises(embedps.Unavailable, match="absent") as failure:
            client.checkpoint("saved")
        assert SECRET not in str(failure.value)
