import os
import uuid

import pytest

from tests.support.docker import ROOT, answer_to, docker, output_of


@pytest.fixture(scope="session")
def base_image():
    if answer_to("docker", "info") is None:
        pytest.skip("no Docker engine is running")
    return os.environ.get("BASE_IMAGE") or output_of(ROOT / "tests/deploy/base-image").strip()


@pytest.fixture(scope="session")
def image(base_image):
    """The name of an image built from the real Dockerfile. A first build takes minutes."""
    name = f"embedps-test:{uuid.uuid4().hex[:8]}"
    docker(
        *("build", "--force-rm", "--file", ROOT / "deploy/Dockerfile", "--tag", name),
        *("--build-arg", f"BASE_IMAGE={base_image}", ROOT),
    )
    yield name
    # Its layers stay for the next build.
    docker("rmi", "--no-prune", name)
