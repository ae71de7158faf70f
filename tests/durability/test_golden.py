"""Files of format version 1, and the bits that docs/formats.md promises."""

import itertools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh64_intdigest

import embedps
from embedps import init
from tests.support.placement import draws, mix64
from tests.support.servers import Servers
from tests.support.stored_files import contents, frames

GOLDEN = Path(__file__).parents[1] / "golden/v1"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
IDS = [0, -1, 1, 12345, 2**63 - 1, -(2**63)]


def test_the_golden_journals_hold_every_kind_of_record():
    journals = GOLDEN.glob("data/shard-0/journal-*")
    kinds = {kind for path in journals for kind, _, _ in frames(path, b"JRNL", int(path.name[-8:]), 1)}
    assert kinds == {1, 2, 3, 4, 5, 16, 17, 18}


def test_a_version_1_data_folder_recovers_to_the_same_bits(tmp_path):
    with (
        Servers(shards=2, data_dir=shutil.copytree(GOLDEN / "data", tmp_path / "data")) as servers,
        embedps.connect(servers.address) as client,
    ):
        assert contents(client, servers.checkpoint_dir) == EXPECTED["tables"]
        delta = client.table("ftrl").export(since=EXPECTED["delta"]["cursor"])
        assert delta.get_keys().tolist() == EXPECTED["delta"]["changed"]
        assert delta.erased.tolist() == EXPECTED["delta"]["erased"]


@pytest.mark.parametrize("shards", [1, 2])
def test_a_version_1_checkpoint_restores_to_the_same_bits(tmp_path, shards):
    def rows(parts):
        columns = [zip(part["ids"], part["values"], part["state"], strict=True) for part in parts]
        # Each shard's LRU order, where there are the same shards.
        return list(map(list, columns)) if shards == 2 else sorted(itertools.chain(*columns))

    shutil.copytree(GOLDEN / "checkpoint", tmp_path / "golden")
    with Servers(shards, checkpoint_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        assert client.restore("golden").metadata == {"step": 4}
        found = contents(client, tmp_path)
    assert {name: rows(parts) for name, parts in found.items()} == {
        name: rows(parts) for name, parts in EXPECTED["tables"].items()
    }


def log(x):
    e = 0
    while x < 0.7071067811865476:
        x, e = 2 * x, e - 1
    z = (x - 1) / (x + 1)
    s = z * z
    series = 1 / 3 + s * (1 / 5 + s * (1 / 7 + s * (1 / 9 + s * (1 / 11))))
    return 2 * z * (1 + s * series) + e * 0.6931471805599453


def normals(seed, id_):
    for u, v in draws(seed, id_):
        x, y = 2 * u - 1, 2 * v - 1
        if 0 < (r := x * x + y * y) < 1:
            scale = math.sqrt(-2 * log(r) / r)
            yield from (x * scale, y * scale)


def test_new_rows_and_their_shards_are_as_documented(client):
    documented = {
        init.Uniform(-1, 3): lambda *key: (-1 + u * 4 for u in itertools.chain.from_iterable(draws(*key))),
        init.Normal(1, 3): lambda *key: (1 + 3 * z for z in normals(*key)),
        init.TruncatedNormal(1, 3): lambda *key: (1 + 3 * z for z in normals(*key) if abs(z) <= 2),
    }
    owners = [min((mix64(id_) >> 32) // (2**32 // 2), 1) for id_ in IDS]
    for number, (initializer, values) in enumerate(documented.items()):
        table = client.create_table(f"t{number}", 33, 100, initializer=initializer)
        seed = xxh64_intdigest(table.name.encode())
        for id_, owner in zip(IDS, owners, strict=True):
            assert table.get(id_).tobytes() == np.fromiter(values(seed, id_), np.float32, 33).tobytes()
            assert table.stats().shards[owner].rows == 1
            table.erase(id_)
