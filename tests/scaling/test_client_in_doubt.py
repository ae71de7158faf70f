"""A call that one shard has answered and the other has not, when the cluster is scaled."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from embedps import optim
from embedps._calls import exchange, settling
from embedps._calls.push import push_sparse
from tests.support.lossy_proxy import LossyProxy
from tests.support.sums import DIM, IDS, add, sums, sums_table

both_ways = pytest.mark.parametrize("lost", ["reply", "request"])


@pytest.fixture
def admin(servers):
    with embedps.connect(servers.address) as connected:
        yield connected


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address, transport="grpc", timeout=1.5) as connected:
        yield connected


@pytest.fixture
def lose(client):
    """After `lose("reply")` or `lose("request")`, that happens to the client's calls to the second shard."""
    link = client._connection.links[1]
    proxy = LossyProxy(link.address)

    def arrange(lost):
        link.move_to(proxy.address)
        link.current_session(client._connection.cluster, 30)
        link.status(30)
        proxy.lose_replies() if lost == "reply" else proxy.forget()

    yield arrange
    proxy.close()


def unconfirmed(*calls):
    """Made at once, so that they wait out one timeout together."""
    with ThreadPoolExecutor(len(calls)) as threads:
        errors = [each.exception() for each in [threads.submit(call) for call in calls]]
    assert [(type(each), each.shards) for each in errors] == [(embedps.Unavailable, (1,))] * len(calls)
    return errors


@both_ways
def test_each_change_is_applied_once_and_returns_all_that_it_did(client, admin, lose, lost):
    def table(name, rows=(), **options):
        made = admin.create_table(name, 1, index_num=60, initializer="ones", **options)
        made.put(list(rows), 0.0)
        return client.table(name)

    # The new middle shard gets an id of each old one.
    ids, ends, others = np.array([0, 25, 35, 50]), np.array([0, 50]), [1, 2, 26, 51, 36, 52]
    pushed = table("pushed", ids, optimizer=optim.SGD(1.0))
    erased, cleared = table("erased", ids), table("cleared", ids)
    put = table("put", others, capacity=6)
    table("full", others, capacity=6)
    patient = table("patient", admit_after=2)
    features = client.features({name: embedps.Feature(name) for name in ("full", "patient")})
    gradient = pushed.lookup(ids).gradient(-np.ones((4, 1)))
    lose(lost)
    errors = unconfirmed(
        lambda: pushed.push_gradient(gradient),
        lambda: erased.erase(ids),
        lambda: put.put(ends, ends[:, None]),
        lambda: features.lookup({"full": ends, "patient": ids}),
        lambda: pushed.contains([50, 51, 0]),
        cleared.clear,
    )
    # The caller may reuse its arrays, and others may write to what has been changed already.
    expected, ids[:], ends[:], gradient.values[:] = ids.tolist(), 7, 7, 1000
    admin.table("erased").put([0], 5.0)
    admin.scale(shards=1)
    admin.scale(shards=3)
    push_result, erasures, evicted, lookup, present, _ = (error.retry() for error in errors)
    assert (push_result, pushed.get_values()[:, 0].tolist()) == (embedps.PushResult(4, 0), [1] * 4)
    assert (erasures, erased.get_keys().tolist()) == (4, [0])
    assert (present.tolist(), len(cleared), len(patient)) == ([True, False, True], 0, 0)
    assert patient.get(expected).tolist() == [[1]] * 4
    assert (evicted.tolist(), put.get([0, 50], insert=False).tolist()) == ([1, 51], [[0], [50]])
    assert (lookup.evicted["full"].tolist(), lookup.embeddings["full"].tolist()) == ([1, 51], [[1], [1]])
    assert features.push_gradient(lookup, {"full": np.ones((2, 1)), "patient": None}).applied == 2
    assert features.stats()["patient"] == embedps.FeatureStats(4, 4)


@both_ways
def test_a_push_goes_on_under_a_freeze_and_says_what_it_had_applied(client, admin, lose, lost):
    frozen, dropped = sums_table(client, "frozen"), sums_table(client, "dropped")
    ones = -np.ones((len(IDS), DIM))
    lookups = frozen.lookup(IDS), dropped.lookup(IDS)
    lose(lost)
    errors = unconfirmed(
        lambda: frozen.push_gradient(lookups[0], ones), lambda: dropped.push_gradient(lookups[1], ones)
    )
    admin.scale(shards=3)
    admin.table("frozen").alter(trainable=False)
    admin.drop_table("dropped")
    assert (errors[0].retry(), sums(frozen)) == (embedps.PushResult(len(IDS), 0), [1])
    if lost == "reply":
        assert errors[1].retry() == embedps.PushResult(len(IDS), 0)
    else:
        with pytest.raises(
            embedps.NotFound, match="dropped; before the cluster was scaled, shard 0 applied its"
        ):
            errors[1].retry()


@both_ways
def test_a_push_that_is_interrupted_at_each_step_can_be_finished(client, admin, lose, lost, monkeypatch):
    table, rests = sums_table(client), []
    gradients = {table._key: table.lookup(IDS).gradient(-np.ones((len(IDS), DIM)))}
    lose(lost)
    unconfirmed(lambda: push_sparse(client._connection, gradients, {}, rests.append, owned=True))
    admin.scale(shards=3)

    def interrupt_after(module, name):
        usual = getattr(module, name)

        def interrupted(*arguments):
            monkeypatch.setattr(module, name, usual)
            usual(*arguments)
            admin.scale(shards=len(admin.status().shards) + 1)
            raise KeyboardInterrupt

        monkeypatch.setattr(module, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            rests[-1]()

    interrupt_after(settling, "_ask_heir")
    interrupt_after(exchange, "settle")
    if lost == "request":
        # The rest's sockets and sessions are ready, so it is applied before the interrupt.
        table.lookup(IDS)
        interrupt_after(exchange.Exchange, "_send_unanswered")
    assert (rests[-1](), sums(table)) == (embedps.PushResult(len(IDS), 0), [1])


def test_while_a_share_cannot_be_settled_no_other_passes_for_applied(servers, client, admin, lose):
    table = sums_table(client)
    lookup = table.lookup(IDS)
    lose("request")
    # The first shard refuses its share, and the second's is in doubt.
    client._connection.links[0].supersede()
    admin.scale(shards=1)
    servers.follow()
    servers.stop_shard(0)
    with pytest.raises(embedps.Unavailable, match="shard 1 may have applied its share") as raised:
        add(table, 1, lookup)
    assert raised.value.shards == (0, 1)
    servers.start_shard(0)
    assert sums(sums_table(admin)) == [0]
    assert (raised.value.retry(), sums(table)) == (embedps.PushResult(len(IDS), 0), [1])
