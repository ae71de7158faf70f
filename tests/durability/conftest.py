import pytest

import embedps
from tests.support.clients import TRANSPORTS
from tests.support.servers import Servers


@pytest.fixture
def servers():
    with Servers(shards=2) as running:
        yield running


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address, timeout=20) as connected:
        yield connected


@pytest.fixture(params=TRANSPORTS)
def impatient(request, servers):
    with embedps.connect(servers.address, timeout=1, transport=request.param) as connected:
        yield connected
