import pytest

import embedps
from tests.support.cli import psctl_at


@pytest.fixture
def client(cluster):
    """One transport is enough here: this client only prepares and checks what psctl does."""
    with embedps.connect(cluster.address) as connected:
        yield connected
        for table in connected.tables():
            connected.drop_table(table.name)
        for checkpoint in connected.checkpoints():
            connected.delete_checkpoint(checkpoint.name)


@pytest.fixture
def psctl(client):
    return psctl_at(client.address)
