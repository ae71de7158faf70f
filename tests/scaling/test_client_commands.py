"""Asking for a scaling, watching it and giving it up, from Python and with psctl."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress

import numpy as np
import pytest

import embedps
from embedps_server.cli.commands import scale
from embedps_server.cli.commands.table import importing
from tests.support.cli import psctl_at
from tests.support.sums import DIM, IDS, add, sums, sums_table
from tests.support.waiting import wait_until


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address) as connected:
        add(sums_table(connected), 1)
        yield connected


@pytest.fixture
def psctl(servers):
    return psctl_at(servers.address)


def test_psctl_scales_and_says_what_found_no_room(client, psctl):
    client.create_table("tight", 1, capacity=6, index_num=60).put([0, 1, 2], 1.0)
    output = psctl("scale", "--shards", 3)
    assert output.stdout == "the cluster has 3 shards\n"
    assert "warning: no room for 1 row" in output.stderr
    assert psctl("scale", "--replicas", 2, "--json").json == {
        "shards": 3,
        "replicas": 2,
        "rows": 0,
        "dropped": 0,
    }
    status = client.status()
    assert (status.healthy, status.scaling, [len(each.replicas) for each in status.shards]) == (
        True,
        None,
        [2] * 3,
    )
    assert sums(client.table("sums")) == [1]


def test_what_is_refused(servers, client, psctl):
    for arguments in ([], ["--cancel", "--shards", 3], ["--shards", 0], ["--replicas", 6]):
        psctl("scale", *arguments, expect=2)
    assert "no scaling is under way" in psctl("scale", "--cancel", expect=5).stderr
    for counts in ({}, {"shards": 2.5}, {"shards": -1}, {"replicas": True}):
        with pytest.raises(embedps.InvalidArgument, match="scale: "):
            client.scale(**counts)
    with embedps.connect(servers.address, read_only=True) as reader:
        for call in (lambda: reader.scale(3), reader.cancel_scaling):
            with pytest.raises(embedps.PermissionDenied):
                call()
    assert client.scale(shards=2) == embedps.ScaleResult(2, 1, 0, 0)


def test_a_scaling_outlasts_ctrl_c_and_is_given_up(servers, client, psctl, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(scale._Progress, "show", interrupt)
    # No new shard starts meanwhile.
    with servers._lock, ThreadPoolExecutor(1) as thread:
        assert "psctl scale --cancel" in psctl("scale", "--shards", 3, expect=130).stderr
        assert "to 3 shards: starting" in psctl("status").stdout
        assert psctl("status", "--json").json["scaling"]["shards"] == 3
        assert psctl("scale", "--cancel", "--json").json == {"cancelled": True}
        assert client.status().scaling is None

        waiting = thread.submit(client.scale, replicas=2)
        assert wait_until(lambda: client.status().scaling).replicas == 2
        client.cancel_scaling()
        assert (type(waiting.exception()), "given up" in str(waiting.exception())) == (embedps.Error, True)
    status = client.status()
    assert (status.healthy, status.scaling, len(status.shards)) == (True, None, 2)


def test_a_shard_is_healthy_without_the_successor_of_a_replica_that_moves(servers, client):
    with servers._lock:
        servers.coordinator.begin_move(0, "nowhere")
        wait_until(lambda: [each.role for each in client.status().shards[0].replicas] == ["primary", "down"])
        assert client.status().healthy
        servers.coordinator.end_move(servers.coordinator.lineup().move)


def test_a_client_from_before_the_replicas_comes_to_watch_for_failovers(servers, client):
    table, topology = client.table("sums"), client._connection.open()
    with embedps.connect(servers.address) as admin:
        admin.scale(replicas=2)
    topology.refresh_soon()
    add(table, 1)
    wait_until(lambda: topology._watch is not None)
    assert sums(table) == [2]


def test_top_and_import_go_on(client, psctl, monkeypatch, tmp_path):
    def scale_after_first(owner, name, shards):
        usual = getattr(owner, name)

        def scaling(*arguments):
            monkeypatch.setattr(owner, name, usual)
            result = usual(*arguments)
            client.scale(shards)
            return result

        monkeypatch.setattr(owner, name, scaling)

    scale_after_first(importing, "_distinct", 3)
    embedps.Rows(IDS[:100], np.full((100, DIM), 7)).save(tmp_path / "rows.parquet")
    report = psctl("table", "import", "sums", tmp_path / "rows.parquet", "--replace", "-y", "--json").json
    assert (report["removed"], client.table("sums").get_values().tolist()) == (
        len(IDS) - 100,
        [[7] * DIM] * 100,
    )
    scale_after_first(embedps.Client, "status", 1)
    assert len(psctl("top", "-n", 1, "--interval", 0.1, "--json").json["shards"]) == 1


@pytest.mark.parametrize("outcome", ["given up", "done"])
def test_a_cancel_that_is_sent_again_says_how_the_scaling_ended(servers, client, monkeypatch, outcome):
    link = client._connection.open().coordinator
    send = link.send

    def lose_first(method, *arguments):
        if method != "CancelScaling":
            return send(method, *arguments)
        monkeypatch.setattr(link, "send", send)
        if outcome == "given up":
            send(method, *arguments)
        held.close()
        scaling.exception()
        raise embedps.Unavailable("no answer")

    with ThreadPoolExecutor(1) as thread, ExitStack() as held:
        held.enter_context(servers._lock)
        scaling = thread.submit(client.scale, shards=1)
        wait_until(lambda: client.status().scaling)
        monkeypatch.setattr(link, "send", lose_first)
        with pytest.raises(embedps.NotFound) if outcome == "done" else nullcontext():
            client.cancel_scaling()
    assert len(client.status().shards) == (1 if outcome == "done" else 2)


def test_a_cancel_that_is_sent_again_spares_a_later_scaling(servers, client, monkeypatch):
    link = client._connection.open().coordinator
    send, scalings = link.send, []

    def lose_the_first_reply(method, *arguments):
        if method != "CancelScaling":
            return send(method, *arguments)
        monkeypatch.setattr(link, "send", send)
        send(method, *arguments)
        scalings[0].exception()
        scalings.append(thread.submit(client.scale, shards=3))
        wait_until(lambda: client.status().scaling)
        raise embedps.Unavailable("no answer")

    with ThreadPoolExecutor(1) as thread, servers._lock:
        scalings.append(thread.submit(client.scale, shards=1))
        wait_until(lambda: client.status().scaling)
        monkeypatch.setattr(link, "send", lose_the_first_reply)
        client.cancel_scaling()
    assert scalings[1].result().shards == 3


def test_the_retry_of_a_question_returns_what_the_call_would_have(servers, client):
    errors = []
    with embedps.connect(servers.address, timeout=0.3) as hasty:
        servers.stop_coordinator()
        for call in (lambda: hasty.table("sums"), hasty.tables, hasty.checkpoints, hasty.checkpoint_schedule):
            with pytest.raises(embedps.Unavailable) as raised:
                call()
            errors.append(raised.value)
        servers.start_coordinator()

        def retried():
            with suppress(embedps.Unavailable):
                return [error.retry() for error in errors]

        table, tables, checkpoints, schedule = wait_until(retried)
        assert (sums(table), [each.name for each in tables], checkpoints, schedule) == (
            [1],
            ["sums"],
            [],
            None,
        )
