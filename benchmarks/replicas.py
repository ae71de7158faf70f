"""What a second replica costs, how long failovers and restarts take, and that load alone causes neither."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.harness.bench import GB, SHARED_MEMORY, SOCKET, Bench, Site
from benchmarks.harness.figures import Figure, at_most, median_of
from benchmarks.harness.rounds import training
from benchmarks.harness.totals import Totals
from benchmarks.harness.worker import Worker

_CALLER = "benchmarks.contenders.steady_caller:SteadyCaller"
_PATIENCE = 600.0
_LOAD_SECONDS = 900


def step(bench: Bench) -> Iterator[Figure]:
    """The reference step with two replicas against one, by total time, all on the same cores."""
    for transport in (SOCKET, SHARED_MEMORY):
        with bench.apart() as own:
            entrants = {
                f"{name}, {transport}": own.new_cluster(replicas=replicas).entrant(transport, bench.workload)
                for name, replicas in (("one", 1), ("two", 2))
            }
            # Replicas take snapshots half as often, so it takes twice the steps to see as many.
            totals = Totals(entrants, own.rounds(16), max(own.scaled(50), 5), warmup_rounds=6)
            yield from totals.times()
            one, two = entrants
            ratio = totals.lead(one, two, at_most(1.6))
            yield replace(ratio, name=f"time of two / one, {transport}")


def pause(bench: Bench) -> Iterator[Figure]:
    """The longest call of a trainer whose primary is killed or frozen, with 100 MB and 2 GB in the shard."""
    for name, size in (("100 MB", GB // 10), ("2 GB", 2 * GB)):
        with bench.apart() as own:
            site = own.new_cluster(shards=1, replicas=2)
            rows = bench.scaled(size / (8 + 2 * 4 * bench.workload.dim))
            table = site.table(replace(bench.workload, capacity=round(rows * 1.05)), rows)
            caller = own.worker(_CALLER, site.connection(SOCKET), table.name, rows, bench.scaled(4096), 0.0)
            for fault, number, limit in (("killed", signal.SIGKILL, 2), ("frozen", signal.SIGSTOP, 5)):
                pauses, returns = zip(
                    *(_lose_primary(site, caller, number) for _ in range(bench.rounds(3))), strict=True
                )
                yield Figure(
                    f"longest pause, {fault}, {name}",
                    max(pauses),
                    "s",
                    at_most(limit),
                    (min(pauses), max(pauses)),
                )
                yield median_of(f"in step again, {fault}, {name}", returns, "s")
            copies = min(each.replicas for each in site.client.verify())
            yield Figure(f"replicas that differ, {name}", 2 - copies, target=at_most(0), is_check=True)


def _lose_primary(site: Site, caller: Worker, number: signal.Signals) -> tuple[float, float]:
    """The longest call until the former primary is in step again, and how long that took."""

    def shard() -> tuple[int | None, bool]:
        (status,) = site.client.status().shards
        return status.pid, status.healthy

    _until(lambda: shard()[1])
    pid = shard()[0]
    assert pid is not None
    caller.call("start")
    time.sleep(1)
    began = time.monotonic()
    os.kill(pid, number)
    try:
        _until(lambda: shard()[0] not in (None, pid))
        # So that it is still frozen while the trainer finds its way.
        time.sleep(2)
    finally:
        if number == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
    _until(lambda: shard()[1])
    seconds = time.monotonic() - began
    return max(end - start for start, end in caller.call("stop")), seconds


def restart(bench: Bench) -> Iterator[Figure]:
    """The longest call of a trainer during `psctl restart`, with two replicas of two shards of 100 MB."""
    site = bench.new_cluster(shards=2, replicas=2)
    rows = bench.scaled(GB // 5 / (8 + 2 * 4 * bench.workload.dim))
    table = site.table(replace(bench.workload, capacity=round(rows * 1.05)), rows)
    caller = bench.worker(_CALLER, site.connection(SOCKET), table.name, rows, bench.scaled(4096), 0.0)
    command = [str(Path(sys.executable).with_name("psctl")), "restart", "--address", site.client.address]
    pauses, seconds, survivors = [], [], 0
    for _ in range(bench.rounds(3)):
        _until(lambda: site.client.status().healthy)
        before = site.shard_pids()
        caller.call("start")
        began = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.monotonic() - began)
        pauses.append(max(end - start for start, end in caller.call("stop")))
        survivors += len(set(before) & set(site.shard_pids()))
    yield Figure("longest call", max(pauses), "s", at_most(2), (min(pauses), max(pauses)))
    yield median_of("whole restart", seconds, "s")
    yield Figure("replicas that did not restart", survivors, target=at_most(0), is_check=True)
    copies = min(each.replicas for each in site.client.verify())
    yield Figure("replicas that differ", 2 - copies, target=at_most(0), is_check=True)


def _until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the cluster has not healed")
        time.sleep(0.2)


def load(bench: Bench) -> Iterator[Figure]:
    """A quarter of an hour of the reference step and three other trainers, beside two busy loops a core."""
    folder, workload = bench.folder(), bench.workload
    site = bench.new_cluster(replicas=2, data_dir=folder)
    table = site.full_table(workload)
    turn = training(site.trainer(SOCKET, workload, table=table), workload.batch)
    callers = [
        bench.worker(_CALLER, site.connection(SOCKET), table.name, workload.capacity, bench.scaled(ids), 0.0)
        for ids in (64, 4096, 65_536)
    ]
    steps, end = 0, time.monotonic() + _LOAD_SECONDS * bench.settings.scale
    with ExitStack() as stack:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
            )
        for caller in callers:
            caller.call("start")
        while time.monotonic() < end:
            steps += len(turn(range(steps, steps + 10)))
        calls = [call for caller in callers for call in caller.call("stop")]
    log = (folder / "logs" / "coordinator.log").read_text()
    note = f"{steps:,} reference steps, {len(calls):,} other calls"
    yield Figure("failovers", log.count("fails over"), target=at_most(0), note=note)
    yield Figure("backups that fell out of step", log.count("WARNING shard") - log.count("fails over"))
    yield Figure("longest call", max(end - start for start, end in calls), "s")


CASES = [step, pause, restart, load]
