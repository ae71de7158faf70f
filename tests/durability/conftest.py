import pytest

import embedps
from tests.support.clients import TRANSPORTS


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address, timeout=20) as connected:
        yield connected


@pytest.fixture(params=TRANSPORTS)
def impatient(request, servers):
    with embedps.connect(servers.address, timeout=1, transport=request.param) as connected:
        yield connected
