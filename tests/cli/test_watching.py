"""psctl status, top and bench."""

import contextlib
import dataclasses
import json
import os
import pty
import re
import signal
import subprocess

import numpy as np
import pytest

import embedps
from embedps_server.cli.commands import top
from embedps_server.cli.output import display, rates, table_report
from tests.support.cli import psctl_at
from tests.support.nodes import PSCTL, clean_environment
from tests.support.servers import Servers
from tests.support.waiting import wait_until


@pytest.fixture
def servers():
    with Servers() as running, embedps.connect(running.address) as client:
        running.client, running.table = client, client.create_table("t", 2, 100, index_num=200)
        yield running


def test_status_shows_each_shards_process_and_rows(psctl, client):
    client.create_table("t", 2, index_num=10_000).lookup(np.arange(6000))
    report = psctl("status", "--json").json
    assert report["healthy"]
    assert [shard["rows"] for shard in report["shards"]] == [5000, 1000]
    for shard, line in zip(client.status().shards, psctl("status").stdout.splitlines()[-2:], strict=True):
        assert {"ok", shard.address, str(shard.pid), f"{shard.rows:,}"} <= set(line.split())


@pytest.mark.parametrize("command", ["health", "status", "verify", "catalog rebuild"])
def test_an_endless_timeout_does_not_end_at_once(servers, command):
    has_catalog = command == "catalog rebuild"
    shown = psctl_at(servers.address)(*command.split(), "--timeout=inf", expect=6 if has_catalog else 0)
    assert "Deadline" not in shown.stderr


def test_with_a_shard_down_the_rest_is_shown_and_nothing_is_made_up(servers):
    psctl = psctl_at(servers.address)
    servers.table.lookup([1, 2, 3, 150])
    servers.stop_shard(1)
    shown = psctl("status", expect=3)
    assert [line.split()[1] for line in shown.stdout.splitlines()[-2:]] == ["ok", "down"]
    assert f"shard 1 at {servers.shard_addresses[1]}" in shown.stderr
    for command in (["status"], ["table", "describe", "t"], ["top", "-n", 1, "--interval", 0.1]):
        assert [shard["rows"] for shard in psctl(*command, "--json", expect=3).json["shards"]] == [3, None]
        psctl(*command, expect=3)
    assert psctl("table", "list", "--json", expect=3).json[0]["rows"] is None
    psctl("bench", expect=3)


def test_a_table_whose_rows_are_lost_is_reported_and_can_be_dropped():
    with Servers(durability="none") as servers:
        psctl = psctl_at(servers.address)
        psctl("table", "create", "t", "--dim", 1, "--capacity", 9)
        servers.restart_shard(0)
        assert "lost" in psctl("status", expect=3).stderr
        psctl("table", "drop", "t", "--yes")
        psctl("status")


@pytest.mark.parametrize("command", ["status", "top", "bench", "table list", "checkpoint create a"])
def test_no_waiting_for_a_cluster_that_is_not_there(servers, command):
    servers.stop_coordinator()
    refusal = psctl_at(servers.address)(*command.split(), "--timeout", 3600, expect=3).stderr
    assert f"nothing listens at {servers.address}" in refusal
    assert "HOST:PORT" in psctl_at("localhost")(*command.split(), expect=2).stderr


def test_rates_count_what_happened_between_two_readings(servers):
    client, table = servers.client, servers.table
    specs = {"t": table.spec}
    table.lookup(np.arange(40))
    before = client.status()
    table.push_gradient(table.lookup([*range(30, 60), *range(100, 110)]), np.ones((40, 2)))
    frame = rates.between(before, client.status(), 2.0, specs)
    assert (frame["lookup_ids_per_second"], frame["push_calls_per_second"]) == (20, 1)
    assert (frame["hit_ratio"], frame["load_skew"]) == (0.25, 1.5)
    assert frame["lookup_seconds"] > 0
    (row,) = frame["tables"]
    assert (row["fill"], row["skew"], row["evictions_per_second"]) == (0.6, 50 / 30, 5)

    before = client.status()
    client.checkpoint("a")
    client.restore("a")
    table.lookup([59, 199])
    assert rates.between(before, client.status(), 1.0, specs)["hit_ratio"] == 0.5, "counters began again"


def test_overflows_show_beside_the_other_counters(servers):
    before, spec = servers.client.status(), servers.table.spec
    first, *others = before.shards
    first = dataclasses.replace(first, tables={"t": dataclasses.replace(first.tables["t"], overflows=6)})
    after = dataclasses.replace(before, shards=[first, *others])
    frame = rates.between(before, after, 2.0, {"t": spec})
    assert frame["tables"][0]["overflows_per_second"] == 3
    assert "table 't': 3.0 updates/s overflow" in str(top._screen("", [frame | {"time": ""}]).renderables[1])
    assert table_report.report(spec, after)["overflows"] == 6
    assert re.search(r"Overflows\W+0", psctl_at(servers.address)("table", "describe", "t").stdout)


def test_top_prints_a_json_line_per_frame(psctl):
    lines = psctl("top", "--json", "--count", 3, "--interval", 0.1).stdout.splitlines()
    assert [json.loads(line)["lookup_ids_per_second"] for line in lines] == [0, 0, 0]


def test_sparklines_start_at_zero_and_leave_gaps():
    assert display.sparkline([0, 1, None, 4, 7]) == "▁▂ ▅█"
    assert display.sparkline([0, 0]) == "▁▁"


def test_bench_measures_real_calls_and_leaves_no_table(psctl, client):
    def pushes():
        return getattr(client.status().shards[0].methods.get("Push"), "calls", 0)

    before, small = pushes(), ["bench", "--seconds", 0.2, "--batch", 64]
    report = psctl(*small, "--transport", "grpc", "--capacity", 3000, "--json").json
    assert 0 < report["steps"] <= pushes() - before
    assert (report["transport"], report["ids_per_step"]) == ("grpc", 64 * 26)
    assert report["evictions"] > 0
    assert 0 < report["lookup_ms"]["p50"] < report["step_ms"]["p99"]
    assert "Ids per second" in psctl(*small).stdout
    psctl(*small, "--capacity", 10, expect=7)
    assert "budget" in psctl(*small, "--capacity", 10**12, expect=7).stderr
    assert "limit" in psctl("bench", "--batch", 10**9, expect=2).stderr
    assert client.tables() == []


@contextlib.contextmanager
def in_terminal(*arguments):
    """Yields the process, and a function that reads its screen until a text appears."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    env = clean_environment(TERM="xterm", COLUMNS="100", LINES="50", PYTHONUTF8="1")
    process = subprocess.Popen([PSCTL, *arguments], env=env, **streams)
    os.close(theirs)

    def read_until(text, screen=b""):
        while text.encode() not in screen:
            screen += os.read(ours, 65536)

    try:
        yield process, read_until
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_in_a_terminal_top_follows_a_bench_that_is_then_terminated(client):
    address = f"--address={client.address}"
    with (
        in_terminal("bench", address, "--seconds=60", "--batch=64") as (bench, read_bench),
        in_terminal("top", address, "--interval=0.2") as (top, read_top),
    ):
        read_bench("Measuring")
        read_top(wait_until(client.tables, "the scratch table")[0].name)
        read_top("█")
        top.send_signal(signal.SIGINT)
        bench.terminate()
        assert (top.wait(), bench.wait()) == (0, 130)
    assert client.tables() == []
