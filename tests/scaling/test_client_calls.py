"""Each kind of call, by a client that has not heard of a scaling yet."""

import os
import pickle
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

import embedps
from embedps import optim
from embedps._calls.merging import merged
from embedps._calls.rerouting import rerouted
from embedps._export import update
from tests.support.clients import TRANSPORTS
from tests.support.skipping import TIMEOUT, SkippingClock, simulated_client
from tests.support.sums import DIM, IDS, add, sums, sums_table
from tests.support.waiting import wait_until


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address) as connected:
        yield connected


@pytest.fixture
def admin(servers):
    with embedps.connect(servers.address) as connected:
        yield connected


def test_every_call_may_be_the_first_to_hear_of_it(servers, admin):
    table = sums_table(admin)
    table.put(IDS, np.repeat(IDS, DIM).reshape(-1, DIM))
    admin.create_table("small", 1, capacity=6, index_num=6, initializer="ones")
    calls = [
        lambda t, _: t.get(IDS[::-1])[:, 0].tolist() == IDS[::-1].tolist(),
        lambda t, _: t.contains(IDS).all(),
        lambda t, _: t.push_gradient(IDS, np.zeros((len(IDS), DIM))).applied == len(IDS),
        lambda t, _: [shard.rows for shard in t.stats().shards] == [682, 682, 684],
        lambda t, _: sorted(t.hottest(len(IDS))) == IDS.tolist(),
        lambda t, _: t.get_values()[:, 0].tolist() == IDS.tolist(),
        lambda t, _: sum(map(len, t.export_chunks())) == len(IDS),
        lambda t, _: len(t.export(since=table.export().cursor)) == 0,
        lambda _, c: [shard.healthy for shard in c.status().shards] == [True] * 3,
        lambda _, c: [digest.index for digest in c.verify()] == [0, 1, 2],
        lambda t, _: t.erase(IDS[::2]) == len(IDS) // 2,
        lambda t, _: len(t.put(IDS[::2], -1.0)) == 0 and sums(table, IDS[::2]) == [-1],
        lambda t, _: t.update(embedps.Rows(IDS[::3], np.ones((683, DIM))), True) or len(table) == 683,
        lambda t, _: t.clear() or len(table) == 0,
    ]
    clients = [embedps.connect(servers.address, transport=TRANSPORTS[i % 3]) for i in range(len(calls))]
    handles = [each.table("sums") for each in clients]
    for handle in handles:
        handle.get(IDS)
    # They sleep through both.
    assert admin.scale(shards=4) == embedps.ScaleResult(4, 1, len(IDS), 0)
    admin.scale(shards=3)
    for number, (call, handle, client) in enumerate(zip(calls, handles, clients, strict=True)):
        with client:
            assert call(handle, client), f"call {number}"


def test_old_addresses_that_later_shards_have_and_a_late_answer_mislead_nobody(servers, client, admin):
    add(table := sums_table(client), 1)
    first, old = client._connection.get_cluster(), client._connection.open()
    admin.scale(shards=3)
    admin.scale(shards=2)
    servers.follow()
    for link, address in zip(old.links, servers.shard_addresses[::-1], strict=True):
        link.move_to(address)
    add(table, 1)
    for topology in (old, client._connection.open()):
        topology.follow(first)
    assert [link.address for link in client._connection.links] == servers.shard_addresses
    assert (add(table, 1).applied, sums(table)) == (len(IDS), [3])


def test_a_call_that_fits_only_the_new_shards_is_not_refused(client, admin):
    table = client.create_table("t", 1, capacity=4, index_num=100, initializer="ones")
    admin.scale(shards=1)
    assert table.get([0, 1, 2, 3]).tolist() == [[1]] * 4


def test_the_old_shards_sockets_and_shared_memory_are_let_go(client, admin):
    add(table := sums_table(client), 1)
    links = client._connection.links
    held = {os.readlink(f"/proc/self/fd/{link.sockets._idle[0].fileno()}") for link in links}
    segments = [weakref.ref(link.segments._idle[0]) for link in links]
    admin.scale(shards=3)
    add(table, 1)
    wait_until(lambda: not any(segment() for segment in segments), timeout=5)
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            assert os.readlink(path) not in held


def train_with_adam(client, name, between):
    """`between(step)` comes after a step's lookups and before its push."""
    random = np.random.default_rng(0)
    tables = {
        "hashed": client.create_table(f"{name}.hashed", 5, 10_000, optimizer=optim.Adam(0.1), seed=1),
        "ranged": client.create_table(f"{name}.ranged", 3, index_num=200, optimizer=optim.Adam(0.1), seed=2),
    }
    features = client.features({key: embedps.Feature(table) for key, table in tables.items()})

    def look_up():
        lookup = features.lookup({key: random.integers(200, size=300) for key in tables})
        return lookup, {key: np.sin(100 * rows) for key, rows in lookup.embeddings.items()}

    results = []
    for step in range(6):
        lookup, grads = look_up()
        earlier = pickle.dumps(lookup.gradient(grads))
        between(step)
        if step % 2:
            results.append(features.push_gradient(lookup, grads))
            continue
        # A sum of terms from before and after, which share most of their ids.
        total = pickle.loads(earlier)
        for later, its_grads in (look_up(), look_up()):
            total = {key: total[key] + each for key, each in later.gradient(its_grads).items()}
        results.append(features.push_gradient(total))
    return results, [table.get_values().tobytes() for table in tables.values()]


@pytest.mark.parametrize("wire_dtype", ["float32", "bfloat16"])
def test_adam_ends_bit_for_bit_as_without_a_scaling(servers, admin, wire_dtype):
    with embedps.connect(servers.address, wire_dtype=wire_dtype) as client:
        undisturbed = train_with_adam(client, "calm", lambda step: None)
        counts = {0: 3, 1: 7, 2: 4, 3: 1, 4: 2} if wire_dtype == "float32" else {1: 3}
        scaled = train_with_adam(client, "scaled", lambda step: step in counts and admin.scale(counts[step]))
    assert scaled == undisturbed


def test_a_gradient_keeps_the_fence_of_each_old_shard(client, admin):
    table, theirs = sums_table(client), sums_table(admin)
    # The first shard's clock runs far ahead of the second's.
    for _ in range(50):
        table.put([0], 0.0)
    lookup = table.lookup(IDS)
    gradient = lookup.gradient(-np.ones((len(IDS), DIM)))
    before, after = [1000, 1030], [1001, 1031]
    table.put(before, 100.0)
    admin.scale(shards=3)
    theirs.put(after, 100.0)
    later = table.lookup(IDS).gradient(-np.ones((len(IDS), DIM)))
    admin.scale(shards=2)
    total = embedps.SparseGradient._of(
        None, merged(client._connection, table._key, (gradient + later)._terms)
    )
    admin.scale(shards=1)
    assert add(table, 1, lookup) == table.push_gradient(gradient) == embedps.PushResult(len(IDS) - 4, 4)
    assert table.push_gradient(total) == embedps.PushResult(len(IDS), 4)
    assert (sums(table, before + after), sums(table, np.setdiff1d(IDS, before + after))) == ([101], [4])


def test_exports_and_a_follower(client, admin, monkeypatch):
    monkeypatch.setattr("embedps_server.store.export.export_page_bytes", lambda shards: 4096)
    table = sums_table(client)
    add(table, 1)
    cursor, running = table.export().cursor, table.export_chunks()
    next(running)
    with table.follow(interval=0.02) as follower:
        for shards in (3, 2):
            admin.scale(shards)
            with pytest.raises(embedps.CursorExpired):
                table.export(since=cursor)
            table.erase([shards])
            table.put([1], float(shards))
            expected = table.get_values()
            wait_until(lambda expected=expected: np.array_equal(follower.get_values(), expected))
            assert follower.error is None
    with pytest.raises(embedps.Unavailable, match="the cluster was scaled; export again"):
        list(running)


def test_an_update_counts_its_room_again(client, admin, monkeypatch):
    table, check_room = client.create_table("t", 1, capacity=6, index_num=60), update.check_room

    def scale_then_check(*arguments):
        monkeypatch.setattr(update, "check_room", check_room)
        admin.scale(shards=3)
        check_room(*arguments)

    monkeypatch.setattr(update, "check_room", scale_then_check)
    with pytest.raises(
        embedps.CapacityExceeded, match="3 rows on shard 0, which holds 2; nothing was changed"
    ):
        table.update(embedps.Rows([0, 1, 2], np.ones((3, 1))))
    assert len(table) == 0


def test_one_timeout_covers_the_wait_for_the_old_shards_and_that_for_the_new(servers, admin, monkeypatch):
    lookup, grads = sums_table(admin).lookup(IDS), -np.ones((len(IDS), DIM))
    calls = [
        lambda table: table.lookup(IDS),
        lambda table: table.push_gradient(lookup, grads),
        lambda table: table.push_gradient(lookup.gradient(grads)),
        lambda table: table.put(IDS, 1.0),
        lambda table: table.erase(IDS),
        lambda table: table.contains(IDS),
        lambda table: table.clear(),
        lambda table: table.stats(),
        lambda table: table.hottest(1),
    ]
    with ExitStack() as stack:
        clocks = [SkippingClock() for _ in calls]
        tables = [sums_table(stack.enter_context(simulated_client(servers, clock))) for clock in clocks]
        admin.scale(shards=1)
        servers.follow()
        servers.stop_shard(0)
        for call, table, clock in zip(calls, tables, clocks, strict=True):
            old = table._connection.open()

            def hear_of_it_late(clock=clock, look=old.look):
                clock.now += TIMEOUT - 1
                look()

            monkeypatch.setattr(old, "look", hear_of_it_late)
            with pytest.raises(embedps.Unavailable):
                call(table)
            assert old.successor is not None
            assert clock.now < TIMEOUT


def test_a_push_that_fewer_shards_make_too_many_terms_of_is_summed_first(client, admin, monkeypatch):
    for module in ("push", "merging", "table_set"):
        monkeypatch.setattr(f"embedps._calls.{module}.MAX_LISTS_PER_CALL", 7)
    table, ones = sums_table(client), -np.ones((len(IDS), DIM))
    # Each shard's fence is its own, and the row of id 0 is newer than the first three lookups.
    total = sum(table.lookup(IDS).gradient(ones) for _ in range(3))
    for _ in range(5):
        table.put([0], 100.0)
    total += sum(table.lookup(IDS).gradient(ones) for _ in range(3))
    total += embedps.SparseGradient([0], np.full((1, DIM), -10))
    admin.scale(shards=1)
    sums_table(admin).put([1], 200.0)
    assert len(rerouted(total._terms, len(IDS), 1)) > 7
    assert table.push_gradient(total) == embedps.PushResult(len(IDS) - 1, 2)
    assert [sums(table, ids) for ids in ([0], [1], IDS[2:])] == [[113], [200], [6]]


def test_a_push_that_fails_while_it_is_summed_is_retried_only_once(client, monkeypatch):
    def fail(*_):
        raise embedps.Unavailable("no answer")

    monkeypatch.setattr("embedps._calls.push.MAX_LISTS_PER_CALL", 1)
    monkeypatch.setattr("embedps._calls.push.fewer_terms", fail)
    table, ones = sums_table(client), -np.ones((len(IDS), DIM))
    total = table.lookup(IDS).gradient(ones) + embedps.SparseGradient(IDS, ones)
    with pytest.raises(embedps.Unavailable) as raised:
        table.push_gradient(total)
    with pytest.raises(embedps.Unavailable):
        raised.value.retry()
    monkeypatch.undo()
    raised.value.retry()
    with pytest.raises(embedps.Error, match="finished already"):
        raised.value.retry()
    assert sums(table) == [2]
