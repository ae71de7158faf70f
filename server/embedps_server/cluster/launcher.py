"""The caller's handle on a node. It imports neither Ray nor the kernels.

    caller (LocalCluster, psctl)
      └─ keeper    ends with its owner; starts the runner again if Ray is lost; clears up after it
           └─ runner    starts Ray's processes and, on the head, deploys the actors

Each child gets the `Plan` as a line on stdin and answers on stdout, one JSON event a line:
{"progress": text} any number of times, then {"ready": text} or {"error": text, "kind": name}.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Callable

from .errors import ClusterError
from .settings import Plan


def spawn(
    module: str, plan: Plan, *arguments: str, stderr: int | None = None, new_session: bool = True
) -> "subprocess.Popen[str]":
    """Start a module of this package. In a new session, a terminal's Ctrl-C does not reach it."""
    # -P: a file in the working folder must not stand in for a module.
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments]
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        encoding="ascii",
        start_new_session=new_session,
    )
    assert child.stdin is not None
    print(plan.to_json(), file=child.stdin, flush=True)
    return child


class Launcher:
    def __init__(self, plan: Plan) -> None:
        self._logs = plan.node.logs
        self._asked_to_stop = False
        self._keeper = spawn("keeper", plan, stderr=subprocess.DEVNULL)
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()

    def wait_ready(self, progress: Callable[[str], None], until_listening: bool = False) -> str:
        """What the node says once it is up or, with `until_listening`, once it waits for other nodes.

        Empty if it was asked to stop first.
        """
        assert self._keeper.stdout is not None
        with self._keeper.stdout as events:
            for event in map(json.loads, events):
                if "error" in event:
                    self._keeper.wait()
                    raise ClusterError(event["kind"], event["error"])
                if "ready" in event:
                    return str(event["ready"])
                if until_listening and event.get("listening"):
                    return str(event["progress"])
                progress(event["progress"])
        self._keeper.wait()
        if self._asked_to_stop:
            return ""
        raise ClusterError("Unavailable", f"the node stopped before it was ready; see {self._logs}")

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
