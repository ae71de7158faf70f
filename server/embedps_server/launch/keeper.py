"""The small process that outlives the runner, so that nothing is left behind however that ends."""

import contextlib
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psutil

from embedps._core.errors import AlreadyExists, Error, InvalidArgument
from embedps._core.files import Files
from embedps_server.launch import events, logs
from embedps_server.launch.launcher import spawn
from embedps_server.launch.ray_node import ray_folder
from embedps_server.launch.settings import LaunchSettings

log = logging.getLogger("embedps")

_SCRATCH_BYTES = 8 << 20
_CALLER = 1  # stdout


@contextlib.contextmanager
def _claim(data_dir: Path) -> Iterator[None]:
    """Make the folder private and lock it against a second node, without needing room on its disk."""
    logs.make_private(data_dir)
    # A folder that holds other things, such as a home, keeps its mode. What we make in it is private.
    if data_dir.stat().st_uid == os.getuid() and not any(data_dir.iterdir()):
        data_dir.chmod(0o700)
    if not os.access(data_dir, os.W_OK):
        raise InvalidArgument(f"{data_dir} is not writable")
    lock = Files().lock(data_dir)
    if lock is None:
        raise AlreadyExists(f"{data_dir} is in use by a running cluster")
    try:
        yield
    finally:
        os.close(lock)


def _make_scratch() -> Path:
    """Ray's folder. The one for temporary files may be on the disk that the data has filled."""
    places = [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm"]
    # Ray puts sockets here, whose paths may have 107 bytes, and splits its commands at spaces.
    places = [place for place in places if re.fullmatch(r"/[\w/.-]{1,19}", place, re.ASCII)]
    for place in places:
        with contextlib.suppress(OSError):
            if shutil.disk_usage(place).free >= _SCRATCH_BYTES:
                return Path(tempfile.mkdtemp(prefix="embedps-", dir=place))
    raise Error(f"Ray needs {_SCRATCH_BYTES >> 20} MiB that it can write in one of {', '.join(places)}")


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
    def __init__(self, launch: LaunchSettings) -> None:
        self._launch = launch
        self._signalled = False
        self._at_once = False
        self._was_ready = False
        self._failure: Error | None = None

    def on_signal(self, number: int, _: object) -> None:
        self._signalled = True
        self._at_once |= number == signal.SIGQUIT

    def _stopping(self) -> bool:
        # Polled: a pipe would be held open by the owner's forks, and a death signal follows its thread.
        return self._signalled or self._launch.owner not in (None, os.getppid())

    def _relay(self, lines: IO[str]) -> None:
        try:
            for event in events.read(lines):
                self._was_ready |= "ready" in event
                events.tell(_CALLER, **event)
        except Error as failure:
            self._failure = failure

    def _run_once(self) -> int:
        folder, scratch = self._launch.node.logs, _make_scratch()
        runner = spawn("runner", self._launch, str(scratch), str(os.getpid()), stderr=subprocess.PIPE)
        readers = [
            threading.Thread(target=self._relay, args=(runner.stdout,)),
            threading.Thread(target=logs.copy_stderr, args=(runner.stderr, folder, logs.NODE)),
        ]
        for reader in readers:
            reader.start()
        assert runner.stdin is not None
        while runner.poll() is None:
            if self._stopping():
                runner.stdin.close()
            if self._at_once:
                runner.kill()
            time.sleep(0.05)
        kill_session(runner.pid)
        for reader in readers:
            reader.join()
        ray_logs = ray_folder(scratch) / "session_latest" / "logs"
        if runner.returncode and ray_logs.exists():
            shutil.rmtree(folder / "ray", ignore_errors=True)
            with contextlib.suppress(OSError):
                shutil.copytree(ray_logs, folder / "ray", symlinks=True)
        shutil.rmtree(scratch, ignore_errors=True)
        return 0 if self._stopping() else runner.returncode

    def run(self) -> int:
        while code := self._run_once():
            if not self._was_ready:
                if self._failure:
                    events.tell_failure(_CALLER, self._failure)
                return 1
            log.error("this node's Ray ended (exit code %d; its logs are in logs/ray): restarting", code)
            time.sleep(1)
            if self._stopping():
                break
        return 0


def main() -> int:
    launch = LaunchSettings.from_json(sys.stdin.readline())
    keeper = _Keeper(launch)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, keeper.on_signal)
    os.umask(0o077)
    try:
        with _claim(Path(launch.node.data_dir)):
            logs.log_to(launch.node.logs, logs.NODE)
            return keeper.run()
    except (Error, OSError) as error:
        kind = type(error) if isinstance(error, Error) else InvalidArgument
        events.tell_failure(_CALLER, kind(f"cannot start: {error}"))
        return 1
    finally:
        if launch.temporary:
            shutil.rmtree(launch.node.data_dir, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
