"""Checkpoints to a place that cannot be written."""

from pathlib import Path

import pytest

import embedps
from tests.support.servers import Servers
from tests.support.sums import add, sums, sums_table


def test_the_error_comes_at_once_and_a_retry_finds_the_storage_mended(tmp_path):
    # With this timeout, a client that waits it out fails the test.
    with (
        Servers(checkpoint_dir=tmp_path / "mount" / "checkpoints") as servers,
        embedps.connect(servers.address, timeout=3600) as client,
    ):
        table = sums_table(client)
        add(table, 1)
        mount = Path(servers.checkpoint_dir).parent
        if mount.exists():
            mount.rename(tmp_path / "aside")
        # A read-only folder would not stop root.
        mount.write_text("in the way")
        with pytest.raises(embedps.Unavailable, match="mount") as raised:
            client.checkpoint("first")
        assert (type(raised.value), raised.value.shards) == (embedps.Unavailable, ())
        with pytest.raises(embedps.Unavailable, match="mount") as again:
            raised.value.retry()

        mount.unlink()
        assert again.value.retry().name == "first"
        add(table, 1)
        client.restore("first")
        assert sums(table) == [1]
