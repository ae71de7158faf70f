import pytest

from tests.release.checkout import RELEASE, in_history, release_environment


@pytest.fixture(scope="session")
def release(pytestconfig):
    """The environment of a Python that imports the release. Its compiled kernels stay for the next run."""
    if not in_history():
        pytest.skip(f"this checkout has no git history with the release, {RELEASE}")
    return release_environment(pytestconfig.cache.mkdir("release"))
