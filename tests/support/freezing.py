import os
import signal
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import wait_until


def _has_stopped(thread):
    with suppress(FileNotFoundError, ProcessLookupError):
        return (thread / "stat").read_text().rpartition(") ")[2][0] in "TZ"
    return True


def freeze(pid):
    """On a busy machine, a process's threads may answer a call well after SIGSTOP was sent."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(map(_has_stopped, Path(f"/proc/{pid}/task").iterdir())), f"{pid} to stop")
