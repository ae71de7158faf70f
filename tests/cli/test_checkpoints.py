"""psctl checkpoint."""

from datetime import datetime

import embedps
from tests.support.cli import psctl_at
from tests.support.servers import Servers


def test_create_list_restore_and_delete(psctl, client):
    users, items = (client.create_table(name, 1, 10) for name in ("users", "items"))
    users[[1]], items[[1]] = 1.0, 1.0
    created = psctl("checkpoint", "create", "both", "--metadata", '{"step": 5}', "--json").json
    assert (created["tables"], created["rows"], created["metadata"]) == (["items", "users"], 2, {"step": 5})
    assert datetime.fromisoformat(created["created"]) == client.checkpoints()[0].created
    psctl("checkpoint", "create", "a", "--table", "items")
    psctl("checkpoint", "create", "a", "--table", "users", expect=6)
    psctl("checkpoint", "create", "a", "--table", "users", "--overwrite")
    listed = psctl("checkpoint", "list", "--json").json
    assert (listed[0], listed[1]["tables"]) == (created, ["users"])

    users[[1]], items[[1]] = 2.0, 2.0
    assert "rows of 'users' by" in psctl("checkpoint", "restore", "a", answer="no\n", expect=1).stderr
    items.alter(capacity=50)
    restored = psctl("checkpoint", "restore", "both", "--table", "items", "--yes")
    assert restored.stderr.count("now capacity is 10, not 50") == 1
    assert (users[[1]].item(), items[[1]].item()) == (2, 1)
    client.drop_table("users")
    assert psctl("checkpoint", "restore", "a", "--json").json["rows"] == 1, "nothing to lose, so no question"

    assert "--yes" in psctl("checkpoint", "delete", "a", expect=2).stderr
    psctl("checkpoint", "delete", "a", answer="yes\n")
    assert [each.name for each in client.checkpoints()] == ["both"]


def test_mistakes_have_their_exit_codes(psctl, client):
    psctl("checkpoint", "restore", "missing", expect=5)
    psctl("checkpoint", "delete", "missing", expect=5)
    psctl("checkpoint", "create", "a", "--table", "missing", expect=5)
    psctl("checkpoint", "delete", "../a", expect=2)
    for metadata in ("step=5", "[5]"):
        assert "metadata" in psctl("checkpoint", "create", "a", "--metadata", metadata, expect=2).stderr
    assert client.checkpoints() == []


def test_a_damaged_checkpoint_is_in_nobodys_way(tmp_path):
    with Servers(checkpoint_dir=tmp_path) as servers, embedps.connect(servers.address) as client:
        psctl = psctl_at(servers.address)
        client.create_table("t", 1, 10)
        for name in ("good", "bad"):
            client.checkpoint(name)
        (tmp_path / "bad" / "embedps-manifest").write_bytes(b"")
        psctl("checkpoint", "restore", "bad", "--yes", expect=8)
        psctl("checkpoint", "restore", "good", expect=2)
        psctl("checkpoint", "restore", "good", "--yes")
        psctl("checkpoint", "delete", "bad", "--yes")
        assert [each["name"] for each in psctl("checkpoint", "list", "--json").json] == ["good"]
