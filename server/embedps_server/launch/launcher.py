"""The caller's handle on a node. It imports neither Ray nor the kernels.

    caller (LocalCluster, psctl)
      └─ keeper    ends with its owner; starts the runner again if Ray is lost; clears up after it
           └─ runner    starts a Ray of one node, and the actors on it

Each child gets the `LaunchSettings` as a line on stdin and answers on stdout with `events`.
"""

import signal
import subprocess
import sys
from collections.abc import Callable

from embedps._core.errors import Error, Unavailable
from embedps_server.launch import events
from embedps_server.launch.settings import LaunchSettings


def spawn(
    module: str, launch: LaunchSettings, *arguments: str, stderr: int | None = None, new_session: bool = True
) -> "subprocess.Popen[str]":
    """Start a module of this package. In a new session, a terminal's Ctrl-C does not reach it."""
    # -P: a file in the working folder must not stand in for a module.
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments]
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        encoding="utf-8",
        errors="surrogateescape",
        start_new_session=new_session,
    )
    assert child.stdin is not None
    print(launch.to_json(), file=child.stdin, flush=True)
    return child


class Launcher:
    def __init__(self, launch: LaunchSettings) -> None:
        self._logs = launch.node.logs
        self._asked_to_stop = False
        self._keeper = spawn("keeper", launch, stderr=subprocess.DEVNULL)
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()

    def wait_ready(self, progress: Callable[[str], None], until_listening: bool = False) -> str:
        """What the node says once it is up or, with `until_listening`, once it waits for other nodes.

        Empty if it was asked to stop first.
        """
        assert self._keeper.stdout is not None
        try:
            with self._keeper.stdout as lines:
                for event in events.read(lines):
                    if "ready" in event:
                        return str(event["ready"])
                    if until_listening and event.get("listening"):
                        return str(event["progress"])
                    progress(f"warning: {event['warning']}" if "warning" in event else event["progress"])
        except Error:
            self._keeper.wait()
            raise
        self._keeper.wait()
        if self._asked_to_stop:
            return ""
        raise Unavailable(f"the node stopped before it was ready; see {self._logs}")

    def exit_code(self) -> int | None:
        return self._keeper.poll()

    def ask_to_stop(self) -> None:
        self._asked_to_stop = True
        self._keeper.terminate()

    def interrupt(self) -> None:
        """Ctrl-C: ask to stop; the second time, do not wait for snapshots."""
        if self._asked_to_stop:
            self._keeper.send_signal(signal.SIGQUIT)
        else:
            self.ask_to_stop()

    def wait(self) -> int:
        return self._keeper.wait()

    def stop(self) -> None:
        """Stop cleanly, and return when every process has ended."""
        self.ask_to_stop()
        self.wait()
