"""Made the `v2` folder beside it: `python -m tests.golden.make_v2 FOLDER`, with 0.2.0 and etcd installed.

Those files stand for what users have on their disks. If a test fails on them, mend the code: never make
them again.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import embedps
from embedps import optim
from embedps_server import LocalCluster
from embedps_server.config import EtcdAccess
from embedps_server.coordinator.etcd_catalog import EtcdCatalog
from embedps_server.log import spares
from embedps_server.shard.succession.last_round import LastRound
from tests.golden.make_v1 import IDS, RULES, train
from tests.support.etcd import Etcd
from tests.support.servers import Servers
from tests.support.stored_files import contents
from tests.support.waiting import wait_until

DAY = 86_400
OPTIONS = {
    "lfu": {"eviction": "lfu"},
    "aging": {"ttl": DAY},
    "bfloat16": {"value_dtype": "bfloat16"},
    "float16": {"value_dtype": "float16", "eviction": "lfu", "ttl": DAY},
}
NOT_STATE = shutil.ignore_patterns("*.tmp", "reserve", "*.spare", "*.lock", "logs", "checkpoints")


def before_the_snapshot(client, random):
    for name, (optimizer, initializer) in RULES.items():
        client.create_table(name, 3, 8, optimizer=optimizer, initializer=initializer)
    for name, options in OPTIONS.items():
        client.create_table(name, 3, 8, optimizer=optim.Adagrad(0.1), **options)
    client.create_table("ranged", 3, index_num=11, key_dtype="int32", admit_after=2)
    train(client, random, 2)
    client.checkpoint("early", tables=["adam", "float16"])
    client.schedule_checkpoints(every=3650 * DAY, keep=3)


def after_the_snapshot(client, random):
    client.table("sgd").clear()
    client.table("momentum").put(IDS[:3], random.normal(size=(3, 3)))
    client.table("adagrad").erase(IDS[:8])
    client.restore("early")
    copy = client.table("adamw").clone("copy")
    copy.alter(capacity=9, eviction="lfu", ttl=1)
    wait_until(lambda: not len(copy), "the rows to expire")
    copy.alter(ttl=0)
    # A switch that fails leaves the records of shards that retire and resume.
    failing = mock.patch.object(LastRound, "steps", side_effect=lambda: iter([embedps.Unavailable("no")]))
    with failing, contextlib.suppress(embedps.Error):
        client.scale(shards=3)
    train(client, random, 2)
    client.table("ftrl").erase(client.table("ftrl").hottest(2))


def write_exports(table, folder):
    for dtype in ("float32", "float16", "int8"):
        table.export(dtype=dtype).save(folder / f"export-{dtype}.parquet")


def write_unscaled(folder, random):
    """As a kill leaves it, with journals that continue in further files."""
    with (
        mock.patch.object(spares, "JOURNAL_FILE_BYTES", 16_384),
        Servers(shards=2) as servers,
        embedps.connect(servers.address) as client,
    ):
        before_the_snapshot(client, random)
        table = client.table("ftrl")
        cursor = table.export().cursor
        for index in range(2):
            servers.restart_shard(index, snapshot=True)
        after_the_snapshot(client, random)
        wait_until(lambda: not servers.guests, "the new shards to go")
        write_exports(table, folder)
        delta = table.export(since=cursor)
        delta.save(folder / "delta.parquet")
        tables = contents(client, servers.checkpoint_dir)
        shutil.copytree(Path(servers.checkpoint_dir, "contents"), folder / "checkpoint")
        shutil.copytree(servers.data_dir, folder / "data", ignore=NOT_STATE)
    changes = {"cursor": cursor, "changed": delta.get_keys().tolist(), "erased": delta.erased.tolist()}
    return {"tables": tables, "delta": changes}


def write_etcd_catalog(folder, scratch):
    data = shutil.copytree(folder / "data", scratch / "moved")
    with Etcd(scratch) as etcd:
        access = EtcdAccess((etcd.endpoint,), "golden")
        with Servers(shards=2, data_dir=data, etcd=access):
            raw = wait_until(lambda: EtcdCatalog(access)._get("catalog")[0], "the catalog to move")
    (folder / "etcd-catalog").write_bytes(raw)


def write_scaled(folder, scratch, random):
    """With "fsync", so that its replicas are in step after any reboot."""
    data, checkpoints = scratch / "scaled", scratch / "checkpoints"
    shutil.copytree(folder / "checkpoint", checkpoints / "golden")
    with (
        LocalCluster(1, data, checkpoints, "fsync", replicas=2) as cluster,
        embedps.connect(cluster.address) as client,
    ):
        client.restore("golden")
        client.scale(shards=2)
        train(client, random, 1)
        client.verify()
        tables = contents(client, checkpoints)
        wait_until(lambda: len([*data.glob("shard-*")]) == 4, "the old folders to go")
        shutil.copytree(data, folder / "scaled", ignore=NOT_STATE)
    return {"scaled": tables}


def main(folder):
    folder.mkdir()
    random = np.random.default_rng(2)
    with tempfile.TemporaryDirectory() as scratch:
        expected = write_unscaled(folder, random) | write_scaled(folder, Path(scratch), random)
        write_etcd_catalog(folder, Path(scratch))
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
