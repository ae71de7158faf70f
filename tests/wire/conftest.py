import pytest

from tests.support.bare import BareShard
from tests.support.servers import Servers


@pytest.fixture
def servers():
    with Servers(shards=2) as running:
        yield running


@pytest.fixture
def shard(servers):
    with BareShard(servers.address) as bare:
        yield bare
