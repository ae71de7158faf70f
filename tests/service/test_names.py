"""Names that users choose stay inside the data folder, and stay text in metrics."""

import shutil
import stat
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import embedps
from embedps._core.spec import spec_to_message
from embedps.v1 import coordinator_pb2 as messages
from tests.support.servers import Servers
from tests.support.waiting import wait_until

ESCAPING = ["..", ".", "", "../outside", "a/../../outside", "..\\outside", "a\0b", "a\nb", "x" * 129]
ODD = ['say "hi"', "a{b=1},c # d", "用户 é", "%2e%2e%2f", "~", "-rf *", "$(id) 'x'", "é" * 64]


@pytest.fixture
def servers(tmp_path):
    with (
        Servers(data_dir=tmp_path / "data", metrics=True, memory_budget=1 << 30) as running,
        embedps.connect(running.address) as running.client,
    ):
        yield running


def test_the_data_folder_is_its_owners_alone(cluster):
    assert stat.S_IMODE(cluster.data_dir.stat().st_mode) == 0o700


def test_the_coordinator_itself_refuses_a_name_that_is_a_path(servers, tmp_path):
    table, outside = servers.client.create_table("t", 1, 10), servers.data_dir / "outside"
    servers.client.checkpoint("real")
    (servers.data_dir / "checkpoints" / "real").rename(outside)
    before = sorted(tmp_path.rglob("*"))
    for name in [*ESCAPING, str(outside)]:
        spec = spec_to_message(table.spec)
        spec.name = name
        # As another client might send them, without our client's own checks.
        requests = {
            "CreateTable": messages.CreateTableRequest(spec=spec),
            "CloneTables": messages.CloneTablesRequest(sources={name: table._key}),
            "CreateCheckpoint": messages.CreateCheckpointRequest(name=name, overwrite=True),
            "RestoreCheckpoint": messages.RestoreCheckpointRequest(name=name),
            "DeleteCheckpoint": messages.DeleteCheckpointRequest(name=name),
        }
        for method, request in requests.items():
            with pytest.raises(embedps.InvalidArgument, match="name"):
                servers.client._connection.change(method, request, print)
    assert sorted(tmp_path.rglob("*")) == before


def test_odd_names_are_ordinary_names(servers, tmp_path):
    client = servers.client
    for number, name in enumerate(ODD):
        client.create_table(name, 1, 10).put([1], number)
        client.checkpoint(name, [name])
        client.drop_table(name)
    assert {folder.name for folder in (servers.data_dir / "checkpoints").iterdir()} == set(ODD)
    assert list(tmp_path.iterdir()) == [servers.data_dir]
    for number, name in enumerate(ODD):
        client.restore(name)
        assert client.table(name).get([1]).item() == number


def scrape(config):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{config.listener.metrics_port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        found = [each.value for each in samples if (each.name, each.labels) == (f"embedps_{name}", labels)]
        return found[0] if found else None

    return value


def test_metrics_count_per_shard_and_table_whatever_its_name(servers):
    for name in ODD:
        table = servers.client.create_table(name, 1, 8, index_num=100)
        lookup = table.lookup([0, 1, 2, 50])
        table.lookup([2, 3, 4, 5])
        table.push_gradient(lookup, np.ones((4, 1)))
    first, second = map(scrape, servers.shard_configs)
    names = ["rows", "capacity", "hits_total", "misses_total", "evictions_total", "stale_gradients_total"]
    for name in ODD:
        assert [first(f"table_{each}", shard="0", table=name) for each in names] == [4, 4, 1, 6, 2, 2]
        assert [second(f"table_{each}", shard="1", table=name) for each in names] == [1, 4, 0, 1, 0, 0]
    lookups = {"shard": "0", "method": "Lookup"}
    assert first("call_seconds_count", **lookups) == first("call_seconds_bucket", **lookups, le="+Inf") == 16
    assert first("call_ids_total", **lookups) == 7 * len(ODD)
    assert first("table_overflows_total", shard="0", table=ODD[0]) == 0
    assert first("call_seconds_created", **lookups) is None
    served = servers.client.status().shards[0].methods["Lookup"]
    assert (served.calls, served.ids, served.seconds) == (
        16,
        7 * len(ODD),
        first("call_seconds_sum", **lookups),
    )
    assert first("memory_budget_bytes", shard="0") == 1 << 30

    servers.client.drop_table(ODD[0])
    assert scrape(servers.shard_configs[0])("table_rows", shard="0", table=ODD[0]) is None
    servers.stop_shard(1)
    coordinator = scrape(servers.coordinator_config)
    assert (coordinator("shards"), coordinator("shards_up")) == (2, 1)
    shutil.rmtree(servers.shard_configs[1].folder)
    servers.start_shard(1)
    wait_until(lambda: "rows are lost" in servers.client.status().shards[1].problem)
    wait_until(lambda: all(servers.coordinator._office.coordinator.sets.present.calls.statuses()))
    assert scrape(servers.coordinator_config)("shards_up") == 1
