"""`retry()` does all that the call had left to do, and returns what it would have."""

import numpy as np
import pytest

import embedps
from tests.support.skipping import SkippingClock, simulated_client

# They reach both shards, in another order than their own.
IDS = np.arange(20)
ROWS = IDS[:, None].astype(np.float32)


@pytest.fixture
def client(servers):
    with simulated_client(servers, SkippingClock()) as connected:
        yield connected


@pytest.fixture
def table(client):
    made = client.create_table("t", 1, 100, key_dtype="int32")
    made.put(IDS, ROWS)
    return made


def unconfirmed(call):
    with pytest.raises(embedps.Unavailable) as raised:
        call()
    return raised.value


def test_reads_that_are_made_of_other_calls(servers, table):
    calls = [
        lambda: table.get(IDS, insert=False),
        table.get_keys,
        table.get_values,
        table.get_data,
        table.__len__,
        lambda: 3 in table,
    ]
    expected = [call() for call in calls]
    servers.stop_shard(0)
    servers.stop_shard(1)
    errors = [unconfirmed(call) for call in calls]
    export, follow = unconfirmed(table.export), unconfirmed(table.follow)
    servers.start_shard(0)
    servers.start_shard(1)
    assert [repr(error.retry()) for error in errors] == list(map(repr, expected))
    assert (len(export.retry()), len(table.export(full=False))) == (len(IDS), 0)
    with follow.retry() as follower:
        assert (type(follower), len(follower)) == (embedps.Follower, len(IDS))


def test_a_table_that_a_retry_has_cleared_is_a_copy_no_more(servers, client, table):
    copy, full = client.create_table("copy", 1, 100), table.export()
    copy.update(full)
    servers.stop_shard(1)
    error = unconfirmed(copy.clear)
    servers.start_shard(1)
    assert (error.retry(), len(copy)) == (None, 0)
    with pytest.warns(RuntimeWarning, match="no record of the export"):
        copy.update(table.export(full.cursor))


def test_a_group_of_features(servers, client, table):
    servers.stop_coordinator()
    error = unconfirmed(lambda: client.features({"user": embedps.Feature("t")}))
    servers.start_coordinator()
    assert error.retry().tables == {"t": table}
