import gc
import os
import signal
from pathlib import Path

import pytest

from embedps_server import LocalCluster
from tests.support.clients import TRANSPORTS, tidy_client
from tests.support.servers import Servers


def pytest_sessionstart():
    # A shell's background job ignores Ctrl-C, and so would every process that a test sends it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # Or every full collection walks all of torch and Numba.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_settings_from_outside():
    """A developer's own cluster must not be what the tests talk to."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("EMBEDPS_ADDRESS", "EMBEDPS_TOKEN", "EMBEDPS_TOKEN_FILE", "EMBEDPS_CA_FILE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def cluster():
    with LocalCluster(shards=2) as running:
        yield running


@pytest.fixture
def servers():
    with Servers(shards=2) as running:
        yield running


@pytest.fixture(params=TRANSPORTS)
def client(request, cluster, monkeypatch):
    # Tests make small calls, which would otherwise never go through shared memory.
    monkeypatch.setattr("embedps._transport.segments.LEAST_BYTES", 0)
    with tidy_client(cluster.address, transport=request.param) as connected:
        yield connected


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("EMBEDPS_TEST_DATA")
    if not folder:
        pytest.skip("EMBEDPS_TEST_DATA is not set")
    return Path(folder)
