"""The file with a restore's rows is deleted or damaged on its way to a backup."""

import shutil

import pytest

from embedps_server.machine.machine import Machine
from embedps_server.shard.replica.applier import Applier
from tests.replication.groups import settled, stop_and_await_its_drop
from tests.support.sums import add, sums, sums_table


@pytest.fixture
def table(client):
    """Its checkpoint "saved" has ones, and it has threes."""
    add(table := sums_table(client), 1)
    client.checkpoint("saved")
    add(table, 2)
    return table


def start_and_note_halts(servers, seat):
    halts = []

    def halt(reason):
        halts.append(reason)
        raise RuntimeError(reason)

    servers.start_shard(seat, Machine(halt=halt))
    return halts


def test_a_backup_that_loses_it_once_the_record_is_appended_goes_on(servers, client, table, monkeypatch):
    backup, apply = 1 - settled(client), Applier.apply
    stop_and_await_its_drop(servers, backup)
    halts, folder = start_and_note_halts(servers, backup), servers.shard_configs[backup].folder
    settled(client)
    deleted = []

    def delete_and_apply(*arguments):
        if not deleted and any(folder.glob("restore-*")):
            shutil.rmtree(folder)
            deleted.append(folder)
        apply(*arguments)

    monkeypatch.setattr(Applier, "apply", delete_and_apply)
    client.restore("saved")
    add(table, 4)
    assert (deleted, halts) == ([folder], [])
    settled(client)
    client.verify()
    servers.stop_shard(1 - backup)
    assert sums(table) == [5]


@pytest.mark.parametrize("fault", ["deleted", "damaged"])
def test_a_primary_that_has_lost_it_sends_a_snapshot(servers, client, table, fault):
    primary = settled(client)
    stop_and_await_its_drop(servers, 1 - primary)
    client.restore("saved")
    (file,) = servers.shard_configs[primary].folder.glob("restore-*")
    if fault == "deleted":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-4] + b"rust")
    halts = start_and_note_halts(servers, 1 - primary)
    settled(client)
    assert halts == []
    client.verify()
    servers.stop_shard(primary)
    assert sums(table) == [1]
