"""One seeded life of a cluster, interrupted at each of its changes to the disk."""

import functools
import itertools
import re
import shutil
from typing import NamedTuple

import numpy as np
import pytest

import embedps
from embedps_server.log import reserve, spares
from embedps_server.store.calls import Clear, Erase, Lookup, Push, Put
from tests.support.direct_cluster import DIM, DirectCluster, small_spec
from tests.support.stored_files import flip_byte, read_checkpoint
from tests.support.watched_disk import Platter, WatchedDisk, no_space, read_tree, write_tree


@functools.cache
def life():
    """Steps that take a cluster. Repeating one repeats its ticket, as a client's retry does."""
    random, numbers = np.random.default_rng(4), itertools.count(1)

    def change(method, **fields):
        attempt = str(next(numbers))
        return lambda cluster: cluster.change(attempt, method, **fields)

    def call(kind, shard, table="a", ids=None):
        sequence, ids = next(numbers), random.choice(14, 6, replace=False) if ids is None else ids
        rows = random.normal(size=(len(ids), DIM)) if kind in (Push, Put) else None
        return lambda cluster: cluster.serve(sequence, kind, shard, table, ids, rows)

    def train(shard, table="a"):
        ids = random.choice(14, 6, replace=False)
        return [call(Lookup, shard, table, ids), call(Push, shard, table, ids)]

    def push_again():
        sequence = next(numbers)
        return lambda cluster: cluster.serve(sequence, Push, 0, "a", range(14), np.ones((14, DIM)))

    def snapshot(cluster):
        cluster.begin_snapshot()
        cluster.threads.step()

    def publish_snapshot(cluster):
        cluster.threads.settle()

    return [
        change("create_table", spec=small_spec("a", admit_after=2)),
        lambda cluster: cluster.register(0),
        lambda cluster: cluster.register(1),
        call(Put, 0),
        call(Put, 1),
        *train(0),
        *train(0),
        *(push_again() for _ in range(6)),
        snapshot,
        *train(0),
        publish_snapshot,
        # These go on in the spare files, before the restore drops them.
        *(push_again() for _ in range(6)),
        change("create_checkpoint", name="saved"),
        change("clone_tables", sources={"b": 1}),
        call(Erase, 0),
        change("alter_table", incarnation=1, capacity=12),
        change("restore_checkpoint", name="saved"),
        *train(1),
        snapshot,
        publish_snapshot,
        call(Clear, 0, "b"),
        change("drop_table", name="b"),
        change("create_checkpoint", name="saved", overwrite=True),
        snapshot,
        *train(0),
        change("delete_checkpoint", name="saved"),
    ]


def everything(cluster):
    saved = [manifest.info.name for manifest in cluster.manifests.all()]
    return cluster.tables(), [read_checkpoint(cluster.folder / "checkpoints" / name) for name in saved]


class Undisturbed(NamedTuple):
    # Before each step, and after the last.
    states: list
    replies: list


@pytest.fixture(autouse=True)
def _small_reserves(monkeypatch):
    # They are copied at every cut.
    monkeypatch.setattr(reserve, "_MARGIN_BYTES", 1)
    monkeypatch.setattr(reserve, "_BLOCK_BYTES", 1)
    # So that journals go on in other files, and some of those are used again.
    monkeypatch.setattr(spares, "JOURNAL_FILE_BYTES", 1200)


@pytest.fixture
def undisturbed(tmp_path, _small_reserves):
    with DirectCluster(tmp_path / "undisturbed") as cluster:
        run = Undisturbed([everything(cluster)], [])
        for step in life():
            run.replies.append(step(cluster))
            run.states.append(everything(cluster))
    assert any(header.counters.evictions and header.waiting for header, _ in run.states[-1][0]["a"])
    return run


@pytest.mark.parametrize(
    ("fault", "durability"),
    [pytest.param("kill", "journal", marks=pytest.mark.slow), ("power loss", "fsync")],
)
def test_a_cut_at_any_write_keeps_what_was_acknowledged_and_a_retry_applies_once(
    tmp_path, undisturbed, fault, durability
):
    live, cuts = tmp_path / "live", []
    live.mkdir()
    with Platter(live) as platter, DirectCluster(live, durability, disk=platter) as cluster:
        if fault == "kill":
            platter.boot = WatchedDisk().boot

        def cut(_operation=None):
            now = (
                number,
                dict(cluster.sessions),
                read_tree(live) if fault == "kill" else platter.files(),
            )
            if cuts[-1:] != [now]:
                cuts.append(now)

        platter.hook = cut
        for number, step in enumerate(life()):  # noqa: B007
            # What the step before acknowledged must be there without any later write.
            cut()
            step(cluster)
            cut()
        platter.hook = None
    assert len(cuts) > 2 * len(life())
    assert any("spare-journal" in name for _, _, files in cuts for name in files)

    for number, sessions, files in cuts:
        folder = write_tree(tmp_path / "cut", files)
        before, after = undisturbed.states[number : number + 2]
        with DirectCluster(folder, durability, sessions) as cluster:
            cluster.transactions.commit_on_shards(0)
            assert everything(cluster) in (before, after), (number, sorted(files))
            assert life()[number](cluster) == undisturbed.replies[number]
            assert everything(cluster) == after
        with DirectCluster(folder, durability) as cluster:
            assert cluster.tables() == after[0]
        assert len(list(folder.glob("checkpoints/*/parts-*"))) == len(after[1])
        shutil.rmtree(folder)


def test_a_full_disk_at_any_write_fails_the_call_and_a_retry_finishes_it(tmp_path, undisturbed):
    room, disk = [np.inf], WatchedDisk()

    def spend(operation):
        room[0] -= operation in ("create", "write", "allocate")
        if room[0] < 0 and operation in ("create", "write", "allocate"):
            raise no_space()

    disk.hook = spend
    refused = 0
    with DirectCluster(tmp_path / "live", disk=disk) as cluster:
        for number, step in enumerate(life()):
            # Each try gets one write further.
            for allowed in itertools.count():
                room[0] = allowed
                try:
                    reply = step(cluster)
                    break
                except (embedps.Unavailable, OSError):
                    refused += 1
                finally:
                    room[0] = np.inf
                cluster.transactions.commit_on_shards(0)
                assert everything(cluster) in undisturbed.states[number : number + 2]
            assert (reply, everything(cluster)) == (
                undisturbed.replies[number],
                undisturbed.states[number + 1],
            )
    assert refused > 5 * len(life())
    with DirectCluster(tmp_path / "live") as cluster:
        assert everything(cluster) == undisturbed.states[-1]
    assert not list(tmp_path.glob("live/**/*.tmp"))


def test_a_snapshot_that_finds_no_room_leaves_the_journal_going(tmp_path):
    room, disk = [np.inf], WatchedDisk()

    def spend(operation):
        room[0] -= 1
        if room[0] < 0 and operation in ("create", "write", "allocate"):
            raise no_space()

    disk.hook = spend
    with DirectCluster(tmp_path, disk=disk) as cluster:
        for step in life()[:9]:
            step(cluster)
        shard = cluster.shards[0]
        for allowed in itertools.count():
            room[0] = allowed
            cluster.machine.clock.sleep(60)
            cluster.begin_snapshot()
            cluster.threads.settle()
            room[0] = np.inf
            cluster.serve(1000 + allowed, Push, 0, "a", range(14), np.ones((14, DIM)))
            if shard.status().snapshots:
                break
            assert not list(tmp_path.glob("shard-0/snapshot-*.tmp"))
        files, expected = read_tree(tmp_path), cluster.tables()
    assert allowed > 20
    with DirectCluster(write_tree(tmp_path / "copy", files)) as cluster:
        assert cluster.tables() == expected


def test_any_flipped_byte_or_missing_file_is_data_loss_that_names_the_file(tmp_path):
    with DirectCluster(tmp_path / "live") as cluster:
        for step in life()[:-1]:
            step(cluster)
        files = {
            name: raw[: int.from_bytes(raw[32:40], "little")] if "journal" in name else raw
            for name, raw in read_tree(cluster.folder).items()
            if not name.endswith((".tmp", ".spare", "reserve"))
        }
        expected = cluster.tables()
    kinds = {re.sub(r".*/|-\d.*", "", name) for name in files}
    assert kinds == {"snapshot", "journal", "restore", "catalog", "embedps-manifest", "table"}
    random, folder = np.random.default_rng(0), tmp_path / "damaged"

    def use_everything():
        with DirectCluster(folder) as cluster:
            assert cluster.tables() == expected
            try:
                cluster.change("again", "restore_checkpoint", name="saved")
            finally:
                assert cluster.tables() == expected

    for name, raw in files.items():
        in_headers = [0, 9, 12, 16, 24, 32, 36, 40, 48, 56]
        for offset in [None, *in_headers, *random.integers(len(raw), size=20), len(raw) - 1]:
            path = write_tree(folder, files) / name
            if offset is None:
                path.unlink()
            else:
                flip_byte(path, offset, 1 << random.integers(8))
                if "journal" in name and 32 <= offset < 112:
                    # The mark is there twice.
                    flip_byte(path, 32 + (offset + 8) % 80)
            # A checkpoint exists only while its manifest does.
            gone = offset is None and path.name == "embedps-manifest"
            with pytest.raises(embedps.NotFound if gone else embedps.DataLoss, match=re.escape(str(path))):
                use_everything()
            shutil.rmtree(folder)
