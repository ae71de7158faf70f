import re
import shlex
import sys
from pathlib import Path

import pytest

from examples.frameworks import with_lightning
from tests.support.hosts import Hosts, can_make_hosts
from tests.support.ray_hosts import RAY_HEAD, start_ray

EXAMPLES = Path(with_lightning.__file__).parent


@pytest.mark.slow
def test_the_lightning_one_learns_and_goes_on_from_its_checkpoint(client, tmp_path):
    first = with_lightning.main([f"--folder={tmp_path}", "--epochs=1"])
    for table in client.tables():
        table.clear()
    second = with_lightning.main([f"--folder={tmp_path}", "--epochs=2"])

    assert second < first < 0.6
    assert [each.metadata for each in client.checkpoints() if "file" in each.metadata] == [
        {"file": str(tmp_path / "last.ckpt")}
    ]


@pytest.mark.slow
def test_the_ray_train_one_learns_on_two_workers_and_goes_on_from_its_file(tmp_path):
    if not can_make_hosts():
        pytest.skip("cannot make network, mount and process namespaces: that takes root, unshare and ip")
    command = shlex.join(
        [sys.executable, str(EXAMPLES / "with_ray_train.py"), f"--folder={tmp_path / 'run'}"]
    )
    with Hosts(tmp_path) as hosts:
        host = start_ray(hosts, RAY_HEAD, "one", cpus=3)
        host.run("psctl up --detach")
        host.run(f"{command} --epochs=1")
        printed = host.run(f"{command} --epochs=4")

    epochs, losses = zip(
        *re.findall(r"^epoch (\d): mean squared error (\S+)", printed, re.MULTILINE), strict=True
    )
    assert epochs == tuple("1234")
    assert float(losses[-1]) < float(losses[0]) / 2
