import pytest
import torch

from tests.support.clients import tidy_client


@pytest.fixture
def client(cluster):
    """One transport only: the modules sit above it."""
    with tidy_client(cluster.address) as connected:
        yield connected


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
