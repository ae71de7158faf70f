"""The small process that outlives the runner, so that nothing is left behind however that ends."""

import contextlib
import fcntl
import json
import logging
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO

import psutil

from . import logs
from .errors import ClusterError
from .launcher import spawn
from .ray_node import ray_folder
from .settings import Plan

log = logging.getLogger("embedps")

# The runner's exit code when its head was replaced; any other but 0 is a failure.
REJOIN = 75
_LOCK_WAIT_S = 3


def _tell_caller(line: str) -> None:
    # The caller stops reading once the node is up.
    with contextlib.suppress(BrokenPipeError):
        os.write(1, line.encode())


def _claim(data_dir: Path) -> IO[str]:
    """Make the folder private and lock it against a second node."""
    logs.make_private(data_dir)
    # A folder that holds other things, such as a home, keeps its mode. What we make in it is private.
    if data_dir.stat().st_uid == os.getuid() and not any(data_dir.iterdir()):
        data_dir.chmod(0o700)
    lock = (data_dir / "node.lock").open("a")
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise ClusterError("AlreadyExists", f"{data_dir} is in use by a running cluster") from None
            time.sleep(0.1)


def _make_scratch() -> Path:
    # Ray puts sockets here, whose paths may have 107 bytes, and splits its commands at spaces.
    usable = re.fullmatch(r"[\w/.-]{1,20}", tempfile.gettempdir(), re.ASCII)
    return Path(tempfile.mkdtemp(prefix="embedps-", dir=None if usable else "/tmp"))


def kill_session(leader: int) -> None:
    """Kill what a runner started. Ray's workers leave its process group, but not its session."""
    while True:
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if process.pid == os.getpid() or os.getsid(process.pid) != leader:
                    continue
                # A zombie's other threads may still hold its ports and locks.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    process.kill()
                    members.append(process)
        if not members:
            return
        time.sleep(0.01)


class _Keeper:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._signalled = False
        self._at_once = False
        self._was_ready = False
        self._failure = ""

    def on_signal(self, number: int, _: object) -> None:
        self._signalled = True
        self._at_once |= number == signal.SIGQUIT

    def _stopping(self) -> bool:
        # Polled: a pipe would be held open by the owner's forks, and a death signal follows its thread.
        return self._signalled or self._plan.owner not in (None, os.getppid())

    def _relay(self, events: IO[str]) -> None:
        for line in events:
            event = json.loads(line)
            if "error" in event:
                self._failure = line
                continue
            self._was_ready |= "ready" in event
            _tell_caller(line)

    def _run_once(self) -> int:
        folder, scratch = self._plan.node.logs, _make_scratch()
        with (folder / "node.stderr").open("a") as stderr:
            runner = spawn("runner", self._plan, str(scratch), str(os.getpid()), stderr=stderr.fileno())
        relay = threading.Thread(target=self._relay, args=(runner.stdout,))
        relay.start()
        assert runner.stdin is not None
        while runner.poll() is None:
            if self._stopping():
                runner.stdin.close()
            if self._at_once:
                runner.kill()
            time.sleep(0.05)
        kill_session(runner.pid)
        relay.join()
        ray_logs = ray_folder(scratch) / "session_latest" / "logs"
        if runner.returncode not in (0, REJOIN) and ray_logs.exists():
            shutil.rmtree(folder / "ray", ignore_errors=True)
            with contextlib.suppress(OSError):
                shutil.copytree(ray_logs, folder / "ray", symlinks=True)
        shutil.rmtree(scratch, ignore_errors=True)
        return 0 if self._stopping() else runner.returncode

    def run(self) -> int:
        while code := self._run_once():
            if code != REJOIN and not self._was_ready:
                _tell_caller(self._failure)
                return 1
            if code != REJOIN:
                log.error("this node's Ray ended (exit code %d; its logs are in logs/ray): restarting", code)
                time.sleep(1)
            if self._stopping():
                break
        return 0


def main() -> int:
    plan = Plan.from_json(sys.stdin.readline())
    keeper = _Keeper(plan)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, keeper.on_signal)
    os.umask(0o077)
    try:
        with _claim(Path(plan.node.data_dir)):
            logs.log_to(plan.node.logs, logs.NODE)
            return keeper.run()
    except (ClusterError, OSError) as error:
        kind = error.kind if isinstance(error, ClusterError) else "InvalidArgument"
        _tell_caller(json.dumps({"error": f"cannot start: {error}", "kind": kind}) + "\n")
        return 1
    finally:
        if plan.temporary:
            shutil.rmtree(plan.node.data_dir, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
