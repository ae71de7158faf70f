import pytest

import embedps


@pytest.fixture
def client(servers):
    with embedps.connect(servers.address) as connected:
        yield connected
