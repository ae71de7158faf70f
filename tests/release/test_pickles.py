"""What the release pickled, in use today on the cluster that it was pickled for. See make_pickles.py."""

import io
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import embedps
from embedps import init, optim, schema
from embedps.torch import Embedding, EmbeddingBag, EmbeddingCollection, SparseOptimizer
from tests.release.make_pickles import PICKLES
from tests.support.servers import Servers

# The table "items" has the rows 1, 2 and 4, each filled with its id, and SGD with a rate of 1.
IDS = [1, 2, 4]


@pytest.fixture
def servers(tmp_path):
    with Servers(shards=2, data_dir=shutil.copytree(PICKLES / "data", tmp_path / "data")) as running:
        yield running


def readdressed(content, servers):
    old = (PICKLES / "address.txt").read_text().strip()
    assert len(old) == len(servers.address)
    return content.replace(old.encode(), servers.address.encode())


def load(name, servers=None):
    content = (PICKLES / f"{name}.pickle").read_bytes()
    return pickle.loads(readdressed(content, servers) if servers else content)


def torch_load(name, servers, **options):
    copy = io.BytesIO()
    with zipfile.ZipFile(PICKLES / name) as source, zipfile.ZipFile(copy, "w") as target:
        for entry in source.namelist():
            target.writestr(entry, readdressed(source.read(entry), servers))
    return torch.load(io.BytesIO(copy.getvalue()), **options)


def first_values(table):
    return table.get(IDS, insert=False)[:, 0].tolist()


def test_handles_train_their_table(servers):
    client, table, features, feature = load("handles", servers)
    with client:
        assert table == client.table("items") == feature.table == features.tables["items"]
        table.push_gradient(table.lookup([1, 9]), np.ones((2, 2)))
        assert table.get([1, 9]).tolist() == [[0, 0], [-0.5, -0.5]]
        found = features.lookup({"id": [4], "tags": [[2, 4]]}).embeddings
        assert (found["id"].tolist(), found["tags"].tolist()) == ([[4, 4]], [[6, 6]])
        padded = client.features({"x": feature}).lookup({"x": [[2, 4, -1]]})
        assert padded.embeddings["x"].tolist() == [[3, 3]]
        assert pickle.loads(pickle.dumps(table)) == table


def test_rows_follow_their_table_from_their_cursor(servers):
    rows, delta, by_hand = load("rows")
    assert by_hand.get([7, 8]).tolist() == [[1, 2], [1, 1]]
    rows.apply(delta)
    assert rows.get_keys().tolist() == IDS
    with embedps.connect(servers.address) as client:
        table = client.table("items")
        table.put([5], 5.0)
        rows.apply(table.export(since=rows.cursor))
    assert rows.get_values()[:, 0].tolist() == [*IDS, 5]


def test_records_are_looked_up(servers):
    batch, looked_up, schemas = load("records")
    assert_array_equal(looked_up.embeddings.get(), [[1, 1], [2, 2], [4, 4]])
    client, table, features, _ = load("handles", servers)
    with client:
        assert features.lookup(batch).embeddings["tags"].tolist() == [[5, 5], [2, 2]]
        assert isinstance(looked_up.ids, schema.ListWithEvicted)
        assert table.lookup(looked_up.ids, pooling="sum").embeddings.tolist() == [[3, 3], [4, 4]]
        assert schemas == table.schemas


def test_gradients_are_pushed_under_their_fences(servers):
    table, summed, by_hand = load("gradients", servers)
    assert (summed.ids.tolist(), summed.values[:, 0].tolist()) == (IDS, [1, 2, 1])
    table.put([4], 7.0)
    assert table.push_gradient(2 * summed + by_hand) == embedps.PushResult(applied=2, stale=1)
    assert first_values(table) == [-2, -2, 7]


def test_lookups_are_pushed(servers):
    table, lookup, features, by_feature = load("lookups", servers)
    ones = np.ones((2, 2))
    assert by_feature.score_gradient("tags", ones).tolist() == [2, 4, 8]
    table.push_gradient(lookup, ones)
    features.push_gradient(by_feature, {"id": ones, "tags": ones})
    assert first_values(table) == [1 - 1 - 1 - 1, 2 - 1 - 2, 4 - 1 - 0.5]


def test_reports_equal_those_made_today(servers):
    spec, stats, status, pushed, checkpoint, restored = load("reports")
    with embedps.connect(servers.address) as client:
        assert spec == client.table("items").spec
    shards = tuple(
        embedps.ShardStats(s.rows, s.bytes, s.hits, s.misses, s.evictions, s.stale_gradients)
        for s in stats.shards
    )
    assert stats == embedps.TableStats(3, stats.bytes, stats.hits, 0, 0, 0, shards)
    assert status.healthy
    assert [shard.tables["items"] for shard in status.shards] == list(shards)
    assert "Lookup" in repr(status)
    assert pushed == embedps.PushResult(0, 1)
    assert (checkpoint.name, checkpoint.rows, checkpoint.metadata) == ("first", 3, {"step": 1})
    assert restored == embedps.RestoreResult(["items"], 3, 0, {})


def test_rules_and_errors_keep_their_classes():
    for rule in load("rules"):
        name = type(rule).__name__
        assert rule == getattr(optim if hasattr(optim, name) else init, name)()
    errors = load("errors")
    assert all(type(each) is getattr(embedps, type(each).__name__) for each in errors)
    assert ({str(each) for each in errors}, errors[-1].shards) == ({"why"}, (1,))


def train_once(model, optimizer):
    found = model["all"]({"id": torch.tensor([4]), "tags": torch.tensor([[1, 2]])})
    outputs = [model["one"](torch.tensor([1])), model["bag"](torch.tensor([[2, 4]])), *found.values()]
    assert [each[0, 0].item() for each in outputs] == [1, 6, 4, 3]
    torch.cat(outputs).sum().backward()
    optimizer.step()
    # Each id was used twice, and the saved rate is 2.
    assert first_values(model["one"].table) == [id_ - 4 for id_ in IDS]


def test_a_whole_model_trains_with_its_optimizer(servers):
    saved = torch_load("model.pt", servers, weights_only=False)
    train_once(saved["model"], saved["optimizer"])


def test_state_dicts_load_as_weights_only(servers):
    saved = torch_load("state.pt", servers, weights_only=True)
    with embedps.connect(servers.address) as client:
        table = client.table("items")
        features = client.features({"id": embedps.Feature(table), "tags": embedps.Feature(table, "sum")})
        model = torch.nn.ModuleDict(
            {"one": Embedding(table), "bag": EmbeddingBag(table, "sum"), "all": EmbeddingCollection(features)}
        )
        optimizer = SparseOptimizer(model)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train_once(model, optimizer)


def test_a_process_need_not_import_embedps_first():
    script = "import pickle, sys; print(repr(pickle.load(sys.stdin.buffer)[1]))"
    with (PICKLES / "errors.pickle").open("rb") as file:
        assert (
            subprocess.check_output([sys.executable, "-c", script], stdin=file) == b"InvalidArgument('why')\n"
        )
