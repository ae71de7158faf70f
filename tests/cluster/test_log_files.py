import logging

import pytest

from embedps_server.launch import logs
from tests.support.nodes import psctl


@pytest.fixture
def log(tmp_path, monkeypatch):
    logger = logging.getLogger("embedps")
    for setting in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, setting, getattr(logger, setting))
    logs.log_to(tmp_path / "logs", "shard-0")
    yield logger
    logger.handlers[0].close()


def test_a_follower_sees_the_tail_and_then_each_new_record_once(log, tmp_path):
    for number in range(5):
        log.info("record %d", number)
    follower = logs.Follower(tmp_path / "logs", lines=2)
    assert [record.message for record in follower.poll()] == ["record 3", "record 4"]
    assert follower.poll() == []
    log.info("record 5")
    log.handlers[0].doRollover()
    log.info("after the rotation")
    assert follower.poll()[-1].message == "after the rotation"


def test_text_cannot_forge_a_record_or_steer_the_terminal(log, tmp_path):
    log.warning("table %s", "x\n2030-01-01T00:00:00.000Z ERROR forged \x1b[2J [red]")
    assert [record.level for record in logs.Follower(tmp_path / "logs", lines=9).poll()] == ["WARNING"]
    assert r"forged \x1b[2J [red]" in psctl("logs", "--data-dir", tmp_path).stdout


def test_an_unknown_source_is_named_with_the_known_ones(log, tmp_path):
    log.info("up")
    assert "there are shard-0" in psctl("logs", "../secret", "--data-dir", tmp_path, expect=5).stderr
