"""Something changes or fails when one shard has done its share of a call, and the other has not."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from embedps import optim
from embedps._calls import exchange, mapping
from embedps._export import update
from embedps_server.store import sessions
from tests.support.clients import TRANSPORTS
from tests.support.servers import Servers
from tests.support.sums import DIM, IDS, add, sums, sums_table

# The first id of each shard, in a table with this `index_num`.
FIRST, SECOND, INDEX_NUM = 0, 50, 100


@pytest.fixture(params=TRANSPORTS)
def client(request, servers):
    with embedps.connect(servers.address, transport=request.param) as connected:
        yield connected


@pytest.fixture
def other(servers):
    with embedps.connect(servers.address) as connected:
        yield connected


@pytest.fixture
def midway(monkeypatch):
    """`midway(action)` runs it in the next call, once the first shard has answered, and before the second."""

    def arrange(action, lose_reply=False):
        usual = exchange.try_sockets

        def first_only(calls, deadline):
            monkeypatch.setattr(exchange, "try_sockets", usual)
            first, session = calls[0], calls[0].link.current_session(calls[0].request.call.cluster, 30)
            if lose_reply:
                first.link.send(first.method, first._pack(session), False, 30)
                first.maybe_applied = True
            else:
                first.send(deadline, lambda: None)
            action()

        monkeypatch.setattr(exchange, "try_sockets", first_only)

    return arrange


def small_table(client, name, dim, **options):
    options = {"index_num": INDEX_NUM, "initializer": "ones", "optimizer": optim.SGD(1.0)} | options
    return client.create_table(name, dim, **options)


@pytest.mark.parametrize("lose_reply", [False, True])
def test_a_push_that_one_shard_applied_goes_on_under_a_freeze(client, other, midway, lose_reply):
    table = sums_table(client)
    lookup = table.lookup(IDS)
    midway(lambda: other.table("sums").alter(trainable=False), lose_reply)
    assert (add(table, 1, lookup), sums(table)) == (embedps.PushResult(len(IDS), 0), [1])
    with pytest.raises(embedps.InvalidArgument, match="not trainable; nothing was changed"):
        add(table, 1, lookup)
    assert sums(table) == [1]


def test_pushes_that_race_with_freezes_are_applied_on_all_shards_or_none(client, other):
    table, theirs, ends = sums_table(client), sums_table(other), IDS[[0, -1]]
    table.lookup(ends)

    def freeze_and_thaw():
        for turn in range(60):
            theirs.alter(trainable=bool(turn % 2))

    applied = 0
    with ThreadPoolExecutor(1) as thread:
        altering = thread.submit(freeze_and_thaw)
        while not altering.done():
            with contextlib.suppress(embedps.InvalidArgument):
                table.push_gradient(ends, np.full((2, DIM), -1))
                applied += 1
            assert sums(table, ends) == [applied]
        altering.result()


def test_a_lookup_that_is_repeated_across_a_freeze_lists_what_it_evicted(client, other, midway):
    table = small_table(client, "t", 1, capacity=2)
    table.put([FIRST + 1, SECOND + 1], 0.0)
    midway(lambda: other.table("t").alter(trainable=False), lose_reply=True)
    lookup = table.lookup([FIRST, SECOND])
    assert (lookup.embeddings.tolist(), lookup.evicted.tolist()) == ([[1], [0]], [FIRST + 1])
    assert table.get_keys().tolist() == [FIRST, SECOND + 1]


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_forgotten_idle_client_only_pauses_for_a_restarting_shard(servers, client, monkeypatch, snapshot):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    table = sums_table(client)
    lookup = table.lookup(IDS)
    for _ in range(3):
        with embedps.connect(servers.address) as newcomer:
            sums_table(newcomer).lookup(IDS)
    servers.stop_shard(1, snapshot)
    # Between the push's first attempt, which is then in doubt, and its second.
    restarts = [servers.start_shard]
    monkeypatch.setattr(client._connection.open(), "relocate", lambda: restarts and restarts.pop()(1))
    assert (add(table, 1, lookup).applied, sums(table), restarts) == (len(IDS), [1], [])


def narrow_with_a_wide_checkpoint(client, **options):
    """Restoring "wide" gives the table rows of 3, where each of two ids has its number plus 5."""
    small_table(client, "t", 3, **options).put([FIRST, SECOND], [[FIRST + 5] * 3, [SECOND + 5] * 3])
    client.checkpoint("wide", ["t"])
    client.drop_table("t")
    return small_table(client, "t", 2)


WIDE_ROWS = [[FIRST + 5] * 3, [SECOND + 5] * 3]


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("index_num", [INDEX_NUM, 1000], ids=["same shards", "other shards"])
def test_a_lookup_follows_a_restore_to_another_width(client, other, midway, train, index_num):
    table = narrow_with_a_wide_checkpoint(client, index_num=index_num)
    midway(lambda: other.restore("wide"))
    lookup = table.lookup([FIRST, SECOND], train=train)
    assert (lookup.embeddings.tolist(), table.value_shape) == (WIDE_ROWS, (3,))
    assert table.push_gradient(lookup, np.ones((2, 3))) == embedps.PushResult(2, 0)


def test_a_lookup_that_follows_a_restore_trains_its_other_tables_once(client, other, midway):
    narrow_with_a_wide_checkpoint(client)
    small_table(client, "full", 1, capacity=2).put([FIRST + 1, SECOND + 1], 0.0)
    patient = small_table(client, "patient", 1, admit_after=2)
    features = client.features({name: embedps.Feature(name) for name in ("t", "full", "patient")})
    midway(lambda: other.restore("wide"))
    lookup = features.lookup(dict.fromkeys(features.features, (FIRST, SECOND)))
    assert lookup.embeddings["t"].tolist() == WIDE_ROWS
    assert sorted(lookup.evicted["full"]) == [FIRST + 1, SECOND + 1]
    assert (lookup.embeddings["full"].tolist(), len(patient)) == ([[1], [1]], 0)


def test_a_retried_lookup_follows_a_restore_with_the_ids_that_it_was_given(servers, other):
    with embedps.connect(servers.address, timeout=0.5) as client:
        narrow_with_a_wide_checkpoint(other)
        table, ids = client.table("t"), np.array([FIRST, SECOND])
        servers.stop_shard(1)
        with pytest.raises(embedps.Unavailable) as raised:
            table.lookup(ids)
        ids[:] = 7
        servers.start_shard(1)
        other.restore("wide")
        assert retried(raised.value).embeddings.tolist() == WIDE_ROWS


def retried(error):
    for _ in range(100):
        try:
            return error.retry()
        except embedps.Unavailable as again:
            error = again
    raise error


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda table: table.put([FIRST], [[1, 2, 3]]).tolist(), []),
        (lambda table: table.push_gradient([FIRST], [[1, 2, 3]]).applied, 1),
        (lambda table: table.push_gradient(embedps.SparseGradient([FIRST], [[1, 2, 3]])).applied, 1),
        (lambda table: table.get([999]).tolist(), [[1, 1, 1]]),
        (lambda table: table.contains([999]).tolist(), [False]),
        (lambda table: table.erase([999, FIRST]), 1),
    ],
)
def test_a_handle_refuses_nothing_for_a_spec_that_is_gone(client, other, call, expected):
    table = narrow_with_a_wide_checkpoint(client, index_num=1000)
    other.restore("wide")
    assert call(table) == expected


def test_a_put_of_which_a_restore_left_nothing_is_refused(client, other, midway):
    table = narrow_with_a_wide_checkpoint(client)
    midway(lambda: other.restore("wide"))
    with pytest.raises(embedps.InvalidArgument, match="expected shape"):
        table.put([FIRST, SECOND], np.zeros((2, 2)))
    assert table.get_values().tolist() == WIDE_ROWS


def test_a_push_that_one_shard_applied_is_no_invalid_argument(client, other, midway):
    narrow_with_a_wide_checkpoint(client)
    kept = small_table(client, "kept", 2)
    features = client.features({name: embedps.Feature(name) for name in ("t", "kept")})
    lookup = features.lookup(dict.fromkeys(features.features, (FIRST, SECOND)))
    midway(lambda: other.restore("wide"))
    with pytest.raises(embedps.Error, match="shard 0 applied its share") as raised:
        features.push_gradient(lookup, dict.fromkeys(features.features, np.ones((2, 2))))
    assert type(raised.value) is embedps.Error
    assert kept.get_values()[:, 0].tolist() == [0, 1]


def test_a_drop_midway_is_reported_with_what_was_applied(client, other, midway):
    table = sums_table(client)
    midway(lambda: other.drop_table("sums"))
    with pytest.raises(embedps.NotFound, match="'sums' was dropped; shard 0 applied its share"):
        table.put(IDS, 1.0)


@pytest.mark.parametrize("method", ["put", "lookup"])
def test_one_shards_refusal_says_what_the_other_applied(method):
    with Servers(shards=2, memory_budget=4 << 20) as servers, embedps.connect(servers.address) as client:
        table = client.create_table("t", 256, index_num=20_000)
        ids = [0, *range(10_000, 15_000)]
        with pytest.raises(
            embedps.CapacityExceeded, match=r"shard 1 .*; shard 0 applied its share$"
        ) as raised:
            table.put(ids, 1.0) if method == "put" else table.lookup(ids)
        assert "nothing was changed" not in str(raised.value)
        assert table.get_keys().tolist() == [0]


def test_a_refusal_says_that_a_silent_shard_may_have_applied_its_share():
    with Servers(2, memory_budget=4 << 20) as servers, embedps.connect(servers.address) as client:
        client.create_table("t", 256, index_num=20_000).put([0], 1.0)
        with embedps.connect(servers.address, timeout=0.5) as hasty:
            table = hasty.table("t")
            table.put([0], 2.0)
            servers.stop_shard(0)
            with pytest.raises(embedps.CapacityExceeded, match="shard 0 may have applied its share"):
                table.put([0, *range(10_000, 15_000)], 1.0)


def test_a_shard_that_wanted_the_new_spec_counts_as_unconfirmed(servers, other):
    sums_table(other)
    with embedps.connect(servers.address, timeout=0.5) as client:
        table = client.table("sums")
        lookup = table.lookup(IDS)
        other.table("sums").alter(admit_after=2)
        servers.stop_shard(1)
        with pytest.raises(embedps.Unavailable) as raised:
            add(table, 1, lookup)
        assert raised.value.shards == (0, 1)
        servers.start_shard(1)
        assert (retried(raised.value).applied, sums(other.table("sums"))) == (len(IDS), [1])


def test_an_update_that_fails_after_its_erasures_says_so(client, other, monkeypatch):
    table = sums_table(client)
    table.put(IDS[:10], 1.0)
    erase = mapping.erase

    def erase_then_shrink(*arguments):
        erase(*arguments)
        other.table("sums").alter(capacity=2)

    monkeypatch.setattr(mapping, "erase", erase_then_shrink)
    with pytest.raises(embedps.CapacityExceeded, match="some of the update is applied") as raised:
        table.update(embedps.Rows(IDS[10:20], np.ones((10, DIM))), replace=True)
    assert "nothing was changed" not in str(raised.value)
    assert len(table) == 0


def test_an_update_asks_for_room_under_the_latest_spec(client, other, monkeypatch):
    table, check_room = sums_table(client), update.check_room

    def alter_then_check(*arguments):
        other.table("sums").alter(admit_after=2)
        check_room(*arguments)

    monkeypatch.setattr(update, "check_room", alter_then_check)
    table.update(embedps.Rows(IDS, np.ones((len(IDS), DIM))))
    assert sums(table) == [1]


def test_an_update_goes_on_with_shards_that_cannot_be_asked_for_room(client):
    table = sums_table(client)
    for link in client._connection.links:
        link._stub.CheckRoom = link._channel.unary_unary(
            "/embedps.v1.Shard/NotYetKnown", lambda request: request.SerializeToString()
        )
    table.update(embedps.Rows(IDS, np.ones((len(IDS), DIM))))
    assert sums(table) == [1]


@pytest.mark.parametrize("down", [[1], [0, 1]])
def test_a_push_that_waits_for_a_shard_leaves_a_frozen_table_alone(servers, client, other, monkeypatch, down):
    table = sums_table(client)
    lookup = table.lookup(IDS)
    other.table("sums").alter(trainable=False)
    for shard in down:
        servers.stop_shard(shard)
    stopped = list(down)

    def start_one():
        with contextlib.suppress(IndexError):
            servers.start_shard(stopped.pop())

    monkeypatch.setattr(client._connection.open(), "relocate", start_one)
    with pytest.raises(embedps.InvalidArgument, match="not trainable"):
        add(table, 1, lookup)
    assert sums(table) == [0]


def test_a_lookup_that_a_restore_makes_invalid_says_what_it_had_trained(client, other, midway):
    small_table(client, "t", 3, index_num=10)
    client.checkpoint("fewer-ids", ["t"])
    client.drop_table("t")
    small_table(client, "t", 2)
    kept = small_table(client, "kept", 2)
    features = client.features({name: embedps.Feature(name) for name in ("t", "kept")})
    midway(lambda: other.restore("fewer-ids"))
    with pytest.raises(embedps.Error, match="shard 0 applied its share") as raised:
        features.lookup(dict.fromkeys(features.features, (FIRST, SECOND)))
    assert (type(raised.value), kept.get_keys().tolist()) == (embedps.Error, [FIRST])
