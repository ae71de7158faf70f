"""Files of format version 2, as 0.2.0 wrote them. See tests/golden/make_v2.py."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import embedps
from embedps_server import LocalCluster
from embedps_server.config import EtcdAccess
from embedps_server.coordinator.etcd import Etcd as Gateway
from tests.support.etcd import Etcd
from tests.support.servers import Servers
from tests.support.stored_files import contents, journal_records
from tests.support.waiting import wait_until

GOLDEN = Path(__file__).parents[1] / "golden/v2"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
# In microseconds: rows go on aging while a test runs.
TEST_AGE = 300e6


def assert_same(found, expected, columns=None):
    assert found.keys() == expected.keys()
    for name, parts in expected.items():
        for ours, part in zip(found[name], parts, strict=True):
            assert ours.keys() == part.keys()
            for column in part.keys() & (columns or part.keys()):
                if column == "age":
                    assert all(0 <= a - b < TEST_AGE for a, b in zip(ours[column], part[column], strict=True))
                else:
                    assert ours[column] == part[column], (name, column)


def copy_of(name, tmp_path):
    return shutil.copytree(GOLDEN / name, tmp_path / name)


def test_the_journals_hold_every_kind_of_record():
    kinds = {kind for path in GOLDEN.glob("*/shard-0*/journal-*") for kind, _, _ in journal_records(path)}
    assert kinds == {1, 2, 3, 4, 5, *range(11, 19)}


def test_a_data_folder_recovers_to_the_same_bits(tmp_path):
    with (
        Servers(shards=2, data_dir=copy_of("data", tmp_path)) as servers,
        embedps.connect(servers.address) as client,
    ):
        assert_same(contents(client, servers.checkpoint_dir), EXPECTED["tables"])
        delta = client.table("ftrl").export(since=EXPECTED["delta"]["cursor"])
        assert delta.get_keys().tolist() == EXPECTED["delta"]["changed"]
        assert delta.erased.tolist() == EXPECTED["delta"]["erased"]
        assert client.checkpoint_schedule().keep == 3


def test_a_scaled_folder_with_replicas_recovers_to_the_same_bits(tmp_path):
    with (
        LocalCluster(data_dir=copy_of("scaled", tmp_path), checkpoint_dir=tmp_path / "saved") as cluster,
        embedps.connect(cluster.address) as client,
    ):
        wait_until(lambda: client.status().healthy, "every replica in step")
        assert [digest.replicas for digest in client.verify()] == [2, 2]
        assert_same(contents(client, tmp_path / "saved"), EXPECTED["scaled"])


def test_a_catalog_in_etcd_leads_to_the_same_tables(tmp_path):
    data = copy_of("data", tmp_path)
    shutil.rmtree(data / "coordinator")
    entry = {"key": b"/embedps/golden/catalog", "value": (GOLDEN / "etcd-catalog").read_bytes()}
    with Etcd(tmp_path) as etcd:
        access = EtcdAccess((etcd.endpoint,), "golden")
        Gateway(access).call("kv/put", {name: base64.b64encode(raw).decode() for name, raw in entry.items()})
        with Servers(2, data_dir=data, etcd=access) as servers, embedps.connect(servers.address) as client:
            assert_same(contents(client, servers.checkpoint_dir), EXPECTED["tables"])


def test_a_checkpoint_restores_to_the_same_bits(tmp_path):
    copy_of("checkpoint", tmp_path)
    with Servers(2, checkpoint_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        client.restore("checkpoint")
        kept = {"ids", "values", "state", "score", "age", "waiting", "counts"}
        assert_same(contents(client, tmp_path), EXPECTED["tables"], kept)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 0), ("float16", 2**-11), ("int8", 1 / 255)])
def test_an_export_has_the_tables_rows(dtype, error):
    parts = EXPECTED["tables"]["ftrl"]
    ids = [id_ for part in parts for id_ in part["ids"]]
    values = np.concatenate([part["values"] for part in parts]).astype(np.uint32).view(np.float32)
    rows = embedps.Rows.load(GOLDEN / f"export-{dtype}.parquet")
    assert sorted(rows.get_keys()) == sorted(ids)
    np.testing.assert_allclose(rows.get(ids), values, rtol=0, atol=error * abs(values).max())


def test_a_delta_has_its_changes_and_erasures():
    delta = embedps.Rows.load(GOLDEN / "delta.parquet")
    assert delta.get_keys().tolist() == EXPECTED["delta"]["changed"]
    assert delta.erased.tolist() == EXPECTED["delta"]["erased"] != []
