import pytest
import torch

import embedps


@pytest.fixture
def client(servers):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with embedps.connect(servers.address) as connected:
        yield connected
    torch.set_num_threads(threads)
