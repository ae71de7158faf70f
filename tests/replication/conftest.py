import pytest

import embedps
from tests.replication.groups import settled
from tests.support.servers import Servers


@pytest.fixture
def servers():
    """One shard, so that a seat is a replica's number."""
    with Servers(shards=1, replicas=2, metrics=True) as running:
        yield running


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address) as connected:
        settled(connected)
        yield connected
