"""Volumes that the release's own image and compose.yaml wrote, opened by today's."""

import subprocess

import numpy as np
import pytest

from tests.release.checkout import RELEASE, in_history
from tests.support.compose import COMPOSE_FILE, TOKEN_FILE, Stack
from tests.support.docker import ROOT, docker

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

# With the release's own client. Each row loses its id in every step.
WRITER = f"""
import numpy as np, embedps
with embedps.connect("head:7780", token=open({TOKEN_FILE!r}).read()) as client:
    ids = np.arange(100)
    table = client.create_table("old", 1, 1000, optimizer=embedps.optim.SGD(1.0), initializer="zeros")
    table.push_gradient(table.lookup(ids), ids[:, None].astype(np.float32))
    client.checkpoint("first")
    table.push_gradient(table.lookup(ids), ids[:, None].astype(np.float32))
"""


@pytest.fixture
def release_file(tmp_path):
    if not in_history():
        pytest.skip(f"this checkout has no git history with the release, {RELEASE}")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE])
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    return tmp_path / "deploy" / "compose.yaml"


def test_an_upgrade_keeps_the_token_the_rows_and_the_checkpoints(release_file, base_image, image):
    ids = np.arange(100)
    with Stack() as stack:
        # On this base, the release's pip finds most of its pinned versions installed, which saves minutes.
        stack.environment["BASE_IMAGE"] = f"{stack.project}-dependencies"
        docker(
            *("build", "--file", ROOT / "deploy/Dockerfile", "--target", "dependencies"),
            *("--tag", stack.environment["BASE_IMAGE"], "--build-arg", f"BASE_IMAGE={base_image}", ROOT),
        )
        stack.files = [release_file]
        stack("build", "head")
        stack("up", "--build", "--wait")
        token = stack.token()
        stack.inside("head", "python", "-c", WRITER)
        # So that one shard recovers from its journal, and the other from a snapshot.
        stack("kill", "shard-1")

        stack.files, stack.environment["BASE_IMAGE"] = [COMPOSE_FILE], base_image
        stack("up", "--build", "--wait")
        assert stack.token() == token
        assert stack.inspect("head")["HostConfig"]["ReadonlyRootfs"]
        with stack.connect() as client:
            table = client.table("old")
            table.push_gradient(table.lookup(ids), ids[:, None].astype(np.float32))
            np.testing.assert_array_equal(table.get(ids, insert=False)[:, 0], -3 * ids)
            client.restore("first")
            np.testing.assert_array_equal(client.table("old").get(ids, insert=False)[:, 0], -ids)
