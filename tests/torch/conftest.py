import pytest
import torch

import embedps


@pytest.fixture
def client(cluster):
    """One transport only: the modules sit above it."""
    with embedps.connect(cluster.address) as connected:
        yield connected
        for table in connected.tables():
            connected.drop_table(table.name)


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
