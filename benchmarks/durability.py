"""What the journal, snapshots, recovery and checkpoints cost."""

import itertools
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import embedps
from benchmarks.harness import machine
from benchmarks.harness.bench import GB, SHARED_MEMORY, SOCKET, Bench, Site
from benchmarks.harness.figures import Figure, at_least, at_most
from benchmarks.harness.rounds import Contender, alternate, calling, training

_SNAPSHOTS = 5
# Gives up on a snapshot that does not come, as on tiny tables.
_MOST_STEPS = 1000
_TURN = 20
_BLOCK = 8 << 20


def journal_shared_memory(bench: Bench) -> Iterator[Figure]:
    """The journal against durability="none" by total time, snapshots included; shared memory."""
    yield from _journal_cost(bench, SHARED_MEMORY)


def journal_socket(bench: Bench) -> Iterator[Figure]:
    """The journal against durability="none" by total time, snapshots included; sockets."""
    yield from _journal_cost(bench, SOCKET)


def recovery(bench: Bench) -> Iterator[Figure]:
    """One shard with 1 GB: the time to serve again after SIGKILL."""
    site = bench.new_cluster(shards=1)
    table, rows = _gigabyte_table(bench, site)
    batch = partial(bench.workload.resident_batch, rows=rows)
    turn = training(site.trainer(SHARED_MEMORY, bench.workload, table=table), batch)
    steps = itertools.count()

    def train(count: int) -> list[float]:
        return [seconds for step in itertools.islice(steps, count) for seconds in turn(range(step, step + 1))]

    def train_until_snapshot() -> list[float]:
        seconds: list[float] = []
        before = _snapshots(site)
        while _snapshots(site) == before and len(seconds) < _MOST_STEPS:
            seconds += train(1)
        return seconds

    def kill(name: str) -> Iterator[Figure]:
        ids = batch(0)[:100]
        expected = table.get(ids, insert=False)
        (pid,) = site.shard_pids()
        start = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        found = table.get(ids, insert=False)
        yield Figure(f"serves again, {name}", time.perf_counter() - start, "s", at_most(10))
        changed = int((found != expected).sum())
        yield Figure(f"values changed, {name}", changed, target=at_most(0), is_check=True)

    train(3)
    train_until_snapshot()
    cycle = train_until_snapshot()
    shard = site.client.status().shards[0]
    size = shard.bytes / GB
    yield Figure("state", size, "GB", note=f"{shard.snapshots} snapshots, the last after {len(cycle)} steps")
    yield from kill("just after a snapshot")
    train(len(cycle) * 9 // 10)
    yield from kill("90% of the way to the next")


def checkpoint(bench: Bench) -> Iterator[Figure]:
    """Checkpoint and restore of 1 GB, against a plain synced write and an uncached read of those bytes."""
    folder, plain = bench.folder(), bench.folder() / "plain"
    site = bench.new_cluster(checkpoint_dir=folder)
    _gigabyte_table(bench, site)
    site.client.checkpoint("kept")
    files = [path for path in folder.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    site.client.checkpoint("timed")
    block = bytearray(np.random.default_rng(0).bytes(_BLOCK))
    contenders = {
        "checkpoint": calling(
            lambda: site.client.checkpoint("timed"), before=lambda: site.client.delete_checkpoint("timed")
        ),
        "plain write": calling(
            lambda: _write(plain, block, size), before=lambda: plain.unlink(missing_ok=True)
        ),
        "restore": calling(lambda: site.client.restore("kept"), before=lambda: _uncache(files)),
        "plain read": calling(lambda: _read(files, block), before=lambda: _uncache(files)),
        "plain read, kept in memory": calling(
            lambda: [np.fromfile(path, np.uint8) for path in files], before=lambda: _uncache(files)
        ),
    }
    timings = bench.alternate(contenders, rounds=3, steps=1, warmup=1)
    yield Figure("size", size / GB, "GB")
    yield from timings.times()
    yield timings.speed_ratio("checkpoint", "plain write", at_least(0.5))
    yield timings.speed_ratio("restore", "plain read", at_least(0.5))
    yield timings.speed_ratio("restore", "plain read, kept in memory")


def _journal_cost(bench: Bench, transport: str) -> Iterator[Figure]:
    """Trains from empty until the table is full and every shard has just finished several snapshots."""
    workload = bench.workload
    sites = {name: bench.new_cluster(durability=name) for name in ("journal", "none")}
    contenders = {
        name: partial(
            _with_aftermath,
            training(site.trainer(transport, workload, table=site.table(workload)), workload.batch),
        )
        for name, site in sites.items()
    }
    (table,) = sites["journal"].client.tables()
    counts = [0]

    def ends_a_cycle() -> bool:
        counts.append(_snapshots(sites["journal"]))
        return (
            counts[-1] > counts[-2]
            and counts[-1] >= _SNAPSHOTS
            and table.stats().evictions > workload.capacity
        )

    rounds = bench.rounds(_MOST_STEPS // _TURN)
    timings = alternate(contenders, rounds=rounds, steps=_TURN, warmup=3, until=ends_a_cycle)
    totals = {name: np.sum(seconds, axis=1) for name, seconds in timings.rounds.items()}
    for name, total in totals.items():
        yield Figure(f"mean step, {name}", 1e3 * total.mean() / _TURN, "ms")
    ratios = totals["journal"] / totals["none"]
    yield Figure(
        "total time of journal / none",
        totals["journal"].sum() / totals["none"].sum(),
        "x",
        at_most(1.2),
        spread=(ratios.min(), ratios.max()),
        note=f"{len(ratios) * _TURN} steps, {counts[-1]} snapshots per shard",
    )
    # From the second snapshot on, the table is full.
    settled = slice(next((turn for turn, count in enumerate(counts) if count >= 2), 0), None)
    steady = totals["journal"][settled].sum() / totals["none"][settled].sum()
    yield Figure("the same, after the second snapshot", steady, "x", at_most(1.2))
    yield replace(timings.time_ratio("journal", "none"), note="by median step, which leaves snapshots out")


def _with_aftermath(turn: Contender, steps: range) -> list[float]:
    """Charges a turn for the background work, such as a snapshot, that outlasts it."""
    seconds = turn(steps)
    seconds[-1] += machine.wait_until_idle()
    return seconds


def _snapshots(site: Site) -> int:
    return min(shard.snapshots for shard in site.client.status().shards)


def _gigabyte_table(bench: Bench, site: Site) -> tuple[embedps.Table, int]:
    """1 GB of ids, values and Adagrad's state, and the number of its rows."""
    rows = bench.scaled(GB / (8 + 2 * 4 * bench.workload.dim))
    return site.table(replace(bench.workload, capacity=round(rows * 1.05)), rows), rows


def _write(path: Path, block: bytearray, size: int) -> None:
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(memoryview(block)[: size - start])
        file.flush()
        os.fsync(file.fileno())


def _read(files: list[Path], block: bytearray) -> None:
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def _uncache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


CASES = [journal_shared_memory, journal_socket, recovery, checkpoint]
