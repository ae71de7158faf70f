import pytest

from tests.support.cli import psctl_at
from tests.support.clients import tidy_client


@pytest.fixture
def client(cluster):
    """One transport is enough here: this client only prepares and checks what psctl does."""
    with tidy_client(cluster.address) as connected:
        yield connected
        for checkpoint in connected.checkpoints():
            connected.delete_checkpoint(checkpoint.name)


@pytest.fixture
def psctl(client):
    return psctl_at(client.address)
