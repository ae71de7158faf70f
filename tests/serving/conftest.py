import pytest

import embedps
from tests.support.servers import Servers


@pytest.fixture
def servers():
    with Servers(shards=2) as running:
        yield running


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address) as connected:
        yield connected
