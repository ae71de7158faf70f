"""Two real ranks train a converted model and its plain twin alike."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.plain_models import Ranker, weights_of
from tests.support.servers import Servers
from tests.support.torch_twins import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    # The ranks meet through a file, but the frameworks insist on these.
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}
    with Servers(shards=2) as servers:
        command = [sys.executable, "-m", "tests.support.framework_rank", servers.address, folder]
        ranks = [
            subprocess.Popen(
                command,
                cwd=pytestconfig.rootpath,
                env=os.environ | shared | {"RANK": each, "LOCAL_RANK": each},
            )
            for each in "01"
        ]
        try:
            assert [rank.wait(240) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("way", ["plain_loop", "automatic", "manual", "accelerate"])
def test_a_converted_model_equals_its_twin(seen, way):
    for ours, theirs in (rank[way] for rank in seen):
        assert_close(ours, theirs)
        assert not torch.allclose(ours["biases.0.weight"], weights_of(Ranker())["biases.0.weight"])


def test_clipping_a_sparse_optimizers_groups_takes_the_average_of_the_ranks(seen):
    for rank in seen:
        assert_close(*rank["own_modules_clipped_by_their_groups"])
