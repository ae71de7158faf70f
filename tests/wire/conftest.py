import pytest

from tests.support.bare import BareShard


@pytest.fixture
def shard(servers):
    with BareShard(servers.address) as bare:
        yield bare
