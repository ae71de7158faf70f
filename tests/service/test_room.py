"""A shard's memory budget, at its edges."""

import contextlib

import numpy as np
import psutil
import pytest

import embedps
from embedps import optim
from tests.support.servers import Servers

BUDGET, DIM = 64 << 20, 256
ROWS = BUDGET // (4 * DIM + 60)


@pytest.fixture(scope="module")
def servers():
    with Servers(1, memory_budget=BUDGET, durability="none") as running:
        yield running


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address, transport="grpc") as connected:
        yield connected
        for table in connected.tables():
            connected.drop_table(table.name)


def filled(client, name, capacity, rows):
    """With so many rows, or as many as the budget takes."""
    table = client.create_table(name, DIM, capacity, optimizer=optim.SGD(1))
    with contextlib.suppress(embedps.CapacityExceeded):
        for ids in np.array_split(np.arange(rows), rows // 200):
            table.lookup(ids)
    return table


def test_lowering_a_capacity_frees_the_budget_and_the_memory_at_once(client):
    table = filled(client, "t", 10**6, 2 * ROWS)
    assert table.stats().bytes > 0.98 * BUDGET
    newest = np.arange(len(table) - 100, len(table))
    expected, resident = table.get(newest, insert=False), psutil.Process().memory_info().rss
    table.alter(capacity=100)
    assert resident - psutil.Process().memory_info().rss > 0.8 * BUDGET
    assert np.array_equal(table.get(newest, insert=False), expected)
    assert filled(client, "next", 10**6, 2 * ROWS).stats().bytes > 0.98 * BUDGET


def test_an_export_does_not_go_on_among_rows_that_have_moved(client):
    table = filled(client, "t", 10**6, ROWS // 2)
    chunks = table.export_chunks()
    next(chunks)
    table.alter(capacity=ROWS // 3)
    with pytest.raises(embedps.Unavailable, match="again"):
        list(chunks)
    assert len(table.export().ids) == ROWS // 3


def test_raising_a_capacity_needs_no_room_for_a_second_copy(client):
    rows = ROWS * 3 // 4
    table = filled(client, "t", rows, rows)
    expected = table.export()
    table.alter(capacity=rows + 2)
    assert not len(table.lookup([-1, -2]).evicted)
    assert np.array_equal(table.get(expected.ids, insert=False), expected.values)


def test_what_fitted_can_be_restored(client):
    rows = len(filled(client, "t", 10**6, 2 * ROWS))
    client.checkpoint("full", overwrite=True)
    client.drop_table("t")
    assert client.restore("full").rows == rows


def test_room_that_a_clone_was_promised_is_not_given_to_calls(servers, client):
    table, shard = filled(client, "t", 10**6, ROWS * 2 // 5), servers.shards[0]._shard
    commit, refused = shard.control._commits.commit, []

    def grow_then_commit(change):
        if change.copies and not refused:
            with pytest.raises(embedps.CapacityExceeded, match="memory budget") as refusal:
                table.lookup(-np.arange(1, ROWS // 4))
            refused.append(refusal)
        return commit(change)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard.control._commits, "commit", grow_then_commit)
        table.clone("copy")
    assert refused
    assert client.status().shards[0].bytes <= BUDGET


def test_ids_that_wait_for_a_row_are_charged_too(client):
    filled(client, "t", 10**6, ROWS * 49 // 50)
    table = client.create_table("waiting", 1, 1000, admit_after=2)
    table.put(-np.arange(1, 1001), 0)
    with pytest.raises(embedps.CapacityExceeded, match="memory budget"):
        list(map(table.lookup, np.arange(65_000).reshape(65, -1)))
