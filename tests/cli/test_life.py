"""The installed psctl, as an operator runs it."""

import contextlib
import json
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedps
from embedps_server.machine.addresses import accepts_connections, reserve_ports
from tests.support.nodes import PSCTL, clean_environment, psctl

TOKEN = "the-operators-token"
IDS = np.arange(-500, 500) * 1_000_003
VALUES = np.random.default_rng(0).normal(size=(1000, 4))


@pytest.mark.slow
def test_a_clusters_life(tmp_path):
    port, reservations = reserve_ports(4)
    address = f"127.0.0.1:{port}"
    env = clean_environment(EMBEDPS_ADDRESS=address, EMBEDPS_TOKEN=TOKEN)

    def run(*arguments):
        return psctl(*arguments, env=env).stdout

    @contextlib.contextmanager
    def up(folder, shards):
        places = ["--data-dir", tmp_path / folder, "--checkpoint-dir", tmp_path / "checkpoints"]
        run("up", "--detach", "--port", port, "--shards", shards, *places)
        try:
            with embedps.connect(address, token=TOKEN) as client:
                yield client
        finally:
            run("down")
        assert not accepts_connections(address)

    def train(client):
        table = client.table("items")
        table.push_gradient(table.lookup(IDS), np.full((1000, 4), 3.0))

    def assert_rows(values, steps):
        """Adagrad with a steady gradient moves by lr / sqrt(step), if its state is kept."""
        moved = sum(0.5 / np.sqrt(step + 1) for step in range(steps))
        np.testing.assert_allclose(values, VALUES - moved, atol=1e-5)

    pq.write_table(pa.table({"item_id": IDS, "vector": VALUES.tolist()}), tmp_path / "theirs.parquet")
    with contextlib.ExitStack() as stack:
        for reservation in reservations:
            stack.enter_context(reservation)
        with up("first", 2) as client:
            run("table", "create", "items", "--dim=4", "--capacity=5000", "--optimizer=adagrad", "--lr=0.5")
            run("table", "import", "items", tmp_path / "theirs.parquet")
            train(client)
            run("checkpoint", "create", "step-1")
            train(client)
            run("table", "export", "items", tmp_path / "ours.parquet")
        exported = pq.read_table(tmp_path / "ours.parquet").sort_by("id").to_pydict()
        assert exported["id"] == IDS.tolist()
        assert_rows(exported["embedding"], steps=2)

        with up("first", 2):
            rows = json.loads(run("table", "get", "items", *IDS, "--json"))
            assert [row["embedding"] for row in rows] == exported["embedding"]

        with up("second", 3) as client:
            run("checkpoint", "restore", "step-1")
            shards = json.loads(run("status", "--json"))["shards"]
            assert [shard["rows"] > 250 for shard in shards] == [True] * 3
            assert_rows(client.table("items").get_values(), steps=1)
            train(client)
            assert client.table("items").get_values().tolist() == exported["embedding"]


def test_help_imports_no_heavy_module():
    for command in ([], ["table", "import"], ["top"]):
        env = clean_environment(PYTHONPROFILEIMPORTTIME="1")
        done = subprocess.run(
            [PSCTL, *command, "--help"], env=env, capture_output=True, text=True, check=True
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert not {"grpc", "numba", "numpy", "pyarrow", "ray", "rich"} & imported
