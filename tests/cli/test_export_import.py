"""psctl table export and import, with our own files."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import embedps
from embedps_server.cli.commands.table import importing
from embedps_server.readers.parquet_source import ParquetSource
from embedps_server.readers.sources import Choices
from tests.support.cli import psctl_at
from tests.support.servers import Servers


@pytest.fixture(autouse=True)
def _several_buckets(monkeypatch):
    monkeypatch.setattr(importing, "_BUCKET_IDS", 300)


def assert_same_rows(one, other):
    for ours, theirs in zip(one.get_data(), other.get_data(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_full_export_and_its_deltas_rebuild_a_full_table(psctl, client, tmp_path):
    source, copy = (client.create_table(name, (2, 3), 1000) for name in ("source", "copy"))
    for start in range(-600, 600, 300):
        source.lookup(np.arange(start, start + 300))
    files = [tmp_path / f"my rows [{number}] é.parquet" for number in range(3)]
    full = psctl("table", "export", "source", files[0], "--json").json
    read = pq.read_table(files[0]).sort_by("id")
    assert (full["rows"], read["id"].to_pylist()) == (1000, source.get_keys().tolist())
    assert read["embedding"].to_pylist() == source.get_values().reshape(-1, 6).tolist()
    evicted = source.lookup(np.arange(5000, 5200)).evicted
    delta = psctl("table", "export", "source", files[1], "--since", full["cursor"], "--json").json
    assert (delta["rows"], delta["erased"]) == (200, len(evicted))
    source.erase([5000, 5001])
    assert "0 rows and 2 erasures" in psctl("table", "export", "source", files[2], "--since", files[1]).stdout
    assert "oldest first" in psctl("table", "import", "copy", tmp_path, expect=2).stderr
    assert "delta" in psctl("table", "import", "copy", files[1], "--replace", "--yes", expect=2).stderr
    removed = [psctl("table", "import", "copy", file, "--json").json["removed"] for file in files]
    assert removed == [0, 200, 2]
    assert_same_rows(source, copy)


def test_export_keeps_an_existing_file_unless_all_goes_well(psctl, client, tmp_path):
    table, file = client.create_table("t", 2, 100), tmp_path / "rows.parquet"
    cursor = table.export().cursor
    table.clear()
    file.write_text("kept")
    psctl("table", "export", "t", file, answer="n\n", expect=1)
    psctl("table", "export", "t", file, "--yes", "--since", cursor, expect=9)
    psctl("table", "export", "t", file, "--yes", "--since", "yesterday", expect=2)
    psctl("table", "export", "t", file, "--yes", "--since", file, expect=2)
    assert "missing" in psctl("table", "export", "t", tmp_path / "missing" / "rows", expect=1).stderr
    assert [each.read_text() for each in tmp_path.iterdir()] == ["kept"]
    psctl("table", "export", "t", file, "--yes")
    assert "imported 0 rows" in psctl("table", "import", "t", file).stdout


def test_replace_asks_and_then_leaves_only_the_files_rows(psctl, client, tmp_path):
    table, file = client.create_table("t", 1, index_num=2000, capacity=2000), tmp_path / "rows.parquet"
    table.put(np.arange(1500), 1.0)
    embedps.Rows(np.arange(1000, 2000), np.full((1000, 1), 2)).save(file)
    plan = psctl("table", "import", "t", file, "--replace", "--dry-run", "--json").json
    assert (plan["added"], plan["overwritten"], plan["removed"]) == (500, 500, 1000)
    assert "1,500 rows" in psctl("table", "import", "t", file, "--replace", expect=2).stderr
    assert table.get_values().ravel().tolist() == [1] * 1500
    psctl("table", "import", "t", file, "--replace", "--yes")
    assert_same_rows(table, embedps.Rows.load(file))


def test_room_is_counted_per_shard_and_per_distinct_id(psctl, client, tmp_path):
    table, file = client.create_table("t", 1, index_num=2000, capacity=1000), tmp_path / "rows.parquet"
    table.put([999], 7.0)
    embedps.Rows(np.arange(500), np.zeros((500, 1))).save(file)
    refusal = psctl("table", "import", "t", file, expect=7).stderr
    assert "501 rows on shard 0" in refusal
    assert "--capacity 1002" in refusal
    assert table.get_keys().tolist() == [999]
    embedps.Rows(np.tile(np.arange(500, 1000), 100), np.arange(50_000)[:, None]).save(file)
    assert "49,500 rows whose id comes again" in psctl("table", "import", "t", file).stderr
    assert table.get_values().ravel().tolist() == list(range(49_500, 50_000))


def test_the_memory_budget_is_checked_before_the_first_row(tmp_path):
    embedps.Rows(np.arange(12_000), np.ones((12_000, 256))).save(tmp_path / "rows")
    with Servers(memory_budget=4 << 20) as servers, embedps.connect(servers.address) as client:
        table = client.create_table("t", 256, 100_000)
        assert (
            "budget" in psctl_at(servers.address)("table", "import", "t", tmp_path / "rows", expect=7).stderr
        )
        assert len(table) == 0


def test_a_damaged_or_misshapen_export_changes_nothing(psctl, client, tmp_path):
    table, file = client.create_table("t", (2, 2), 200_000), tmp_path / "rows.parquet"
    embedps.Rows([1], np.ones((1, 4))).save(file)
    assert "(4,)" in psctl("table", "import", "t", file, expect=2).stderr
    embedps.Rows(np.arange(100_000), np.ones((100_000, 2, 2))).save(file)
    content = bytearray(file.read_bytes())
    content[-20_000] ^= 1
    file.write_bytes(content)
    assert "damaged" in psctl("table", "import", "t", file, expect=8).stderr
    file.write_bytes(content[:-100])
    assert "cut short" in psctl("table", "import", "t", file, expect=2).stderr
    assert len(table) == 0


@pytest.mark.parametrize(("mishap", "code"), [("a trainer fills the table", 7), ("the file is replaced", 1)])
def test_a_failure_while_writing_does_not_claim_that_nothing_changed(
    psctl, client, tmp_path, monkeypatch, mishap, code
):
    table = client.create_table("t", 1, index_num=100, capacity=4)
    embedps.Rows([0], [[1]]).save(tmp_path / "a.parquet")
    embedps.Rows([1], [[1]]).save(tmp_path / "b.parquet")
    apply = importing.Import.apply

    def apply_after_the_mishap(job):
        if code == 7:
            table.put([2], 1.0)
        else:
            embedps.Rows([1], [[np.nan]]).save(tmp_path / "b.parquet")
        apply(job)

    monkeypatch.setattr(importing.Import, "apply", apply_after_the_mishap)
    message = psctl("table", "import", "t", tmp_path, expect=code).stderr
    assert table.contains([0, 1]).tolist() == [True, False]
    assert "some rows may be imported" in message
    assert "nothing was changed" not in message


@pytest.mark.parametrize("ids", ["collide in a product", "collide in SplitMix64", "repeat"])
def test_no_choice_of_ids_fills_one_bucket(client, tmp_path, ids):
    count, buckets = 3000, 11
    candidates = np.arange(40 * count)
    chosen = {
        "collide in a product": (np.arange(count, dtype=np.uint64) * pow(0x9E3779B97F4A7C15, -1, 2**64)),
        "collide in SplitMix64": candidates[embedps.hash_ids(candidates) % buckets == 0][:count],
        "repeat": np.zeros(count, np.int64),
    }[ids]
    table, file = client.create_table("t", 1, 2 * count), tmp_path / "rows.parquet"
    embedps.Rows(chosen, np.zeros((count, 1))).save(file)
    job = importing.Import(table, ParquetSource(file, Choices()), False, tmp_path)
    sizes = [bucket.stat().st_size // 8 for bucket in tmp_path.glob("in-*")]
    assert (job.added, len(sizes)) == (len(set(chosen)), buckets)
    assert max(sizes) < 2 * count / buckets


def test_old_rows_that_are_not_finite_are_named_and_json_stays_json(psctl, client, tmp_path, monkeypatch):
    """No call stores such rows any more, so they are put in what the table returns."""
    client.create_table("t", 2, 10).put([5, 6], 1.0)
    old = embedps.Rows([5, 6], [[1, 2], [np.inf, np.nan]])
    monkeypatch.setattr(embedps.Table, "get", lambda _, ids, insert: old.get(ids))
    monkeypatch.setattr(embedps.Table, "export_chunks", lambda *_, **__: iter([old]))
    shown = psctl("table", "get", "t", 5, 6, "--json")
    rows = json.loads(shown.stdout, parse_constant=pytest.fail)
    assert [row["embedding"] for row in rows] == [[1, 2], [None, None]]
    exported = psctl("table", "export", "t", tmp_path / "old")
    imported = psctl("table", "import", "t", tmp_path / "old", expect=2)
    for output in shown, exported, imported:
        assert "NaN or infinity in the row of id 6" in output.stderr
