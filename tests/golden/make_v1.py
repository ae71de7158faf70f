"""Made the `v1` folder beside it: `python -m tests.golden.make_v1 FOLDER`, in a checkout of c64bf54.

Those files stand for what users have on their disks. If a test fails on them, mend the code: never make
them again.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import embedps
from embedps import init, optim, schema
from tests.support.servers import Servers
from tests.support.stored_files import read_checkpoint

RULES = {
    "sgd": (optim.SGD(0.1, weight_decay=0.01), init.Zeros()),
    "momentum": (optim.SGD(0.1, momentum=0.9), init.Ones()),
    "adagrad": (optim.Adagrad(0.1, initial_accumulator_value=0.5, weight_decay=0.01), init.Constant(0.25)),
    "rowwise": (optim.RowwiseAdagrad(0.1), init.Uniform(-0.5, 2)),
    "adam": (optim.Adam(0.1, weight_decay=0.01), init.Normal(0.5, 2)),
    "adamw": (optim.AdamW(0.1), init.TruncatedNormal(-1, 0.5)),
    "ftrl": (optim.FTRL(0.1, l1=0.01, l2=0.1), init.Uniform(-1, 1)),
}
IDS = np.array([0, -1, 2**63 - 1, -(2**63), *range(1, 11)])


def train(client, random, steps):
    for table in client.tables() * steps:
        ids = random.choice(IDS[4:] if table.spec.index_num else IDS, 4)
        table.push_gradient(table.lookup(ids), random.normal(size=(4, 3)))


def snapshot(servers, publish):
    for server in servers.shards:
        shard = server._shard
        if not publish:
            shard.journal._publish = lambda *_: None
        shard.journal.snapshot(shard.state)
        shard.journal.wait()


def live(servers, client):
    random = np.random.default_rng(1)
    tables = {
        name: client.create_table(name, 3, 8, optimizer=optimizer, initializer=initializer)
        for name, (optimizer, initializer) in RULES.items()
    }
    ranged = client.create_table("ranged", 3, index_num=11, key_dtype="int32", admit_after=2)
    train(client, random, 2)
    client.checkpoint("early", tables=["adam"])
    cursor = tables["ftrl"].export().cursor
    snapshot(servers, publish=True)

    tables["sgd"].clear()
    tables["momentum"].put(IDS[:3], random.normal(size=(3, 3)))
    tables["adagrad"].erase(IDS[:8])
    client.restore("early")
    train(client, random, 1)
    # As if killed before this one was published: its journal continues the other.
    snapshot(servers, publish=False)

    tables["adamw"].clone("copy").alter(capacity=9, optimizer=optim.Adagrad(0.1))
    ranged.clone("dropped")
    client.drop_table("dropped")
    with embedps.connect(servers.address, wire_dtype="bfloat16") as rounding:
        table = rounding.table("rowwise")
        reborn = schema.from_blob_list(
            schema.ListWithEvicted(np.int64), [np.array([2], np.int32), IDS[:2], IDS[2:]]
        )
        table.push_gradient(table.lookup(reborn), random.normal(size=(2, 3)), lr=0.5)
    train(client, random, 1)
    client.checkpoint("last", metadata={"step": 4})
    delta = tables["ftrl"].export(since=cursor)
    return {"cursor": cursor, "changed": delta.get_keys().tolist(), "erased": delta.erased.tolist()}


def main(folder):
    with Servers(shards=2) as servers, embedps.connect(servers.address) as client:
        delta = live(servers, client)
        shutil.copytree(
            servers.data_dir, folder / "data", ignore=shutil.ignore_patterns("*.tmp", "checkpoints")
        )
        shutil.copytree(servers.data_dir / "checkpoints/last", folder / "checkpoint")
    expected = {"delta": delta, "tables": read_checkpoint(folder / "checkpoint")}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
