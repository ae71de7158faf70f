import pytest
import torch

import embedps


@pytest.fixture
def client(cluster, monkeypatch):
    """The examples find the same cluster through the environment."""
    monkeypatch.setenv("EMBEDPS_ADDRESS", cluster.address)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with embedps.connect() as connected:
        yield connected
        for table in connected.tables():
            connected.drop_table(table.name)
        for checkpoint in connected.checkpoints():
            if "file" in checkpoint.metadata:
                connected.delete_checkpoint(checkpoint.name)
    torch.set_num_threads(threads)
