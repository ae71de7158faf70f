import pytest
import torch

from tests.support.clients import tidy_client


@pytest.fixture
def client(cluster):
    """One transport only: the modules sit above it."""
    with tidy_client(cluster.address) as connected:
        yield connected


@pytest.fixture(params=["on the host", "as on an accelerator"])
def either_way(request, monkeypatch):
    """Where rows are repeated and pooled, and gradients summed."""
    if request.param != "on the host":
        monkeypatch.setattr("embedps.torch._request.EXPANDING_DEVICES", ("cpu",))


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
