"""embedps-client beside a server that runs from a checkout. `make check-install` covers two wheels."""

import shutil
from pathlib import Path

import pytest

import embedps_server
from embedps_server.installation import refuse_replaced_client

CLIENT = Path(embedps_server.__file__).parents[2] / "client" / "embedps"


def test_a_client_that_hides_the_checkouts_must_be_the_same(tmp_path):
    installed = shutil.copytree(CLIENT, tmp_path / "embedps", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "embedps_client-0.1.0.dist-info").mkdir()
    refuse_replaced_client(str(installed / "__init__.py"))
    (installed / "_core" / "limits.py").write_text("# Another commit.")
    with pytest.raises(ImportError, match=r"has replaced embedps/_core/limits\.py"):
        refuse_replaced_client(str(installed / "__init__.py"))
