"""An object in a process of its own, so that contenders share no heap, threads or interpreter lock."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[2]

# As in a shard, malloc keeps freed pages, because fresh ones cost a fault each. The thresholds are
# higher than a shard's, so that no peer's largest buffer falls outside them.
MALLOC_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_ARENA_MAX": "1",
}


class NotInstalled(Exception):
    """Something that a contender needs is not on this machine."""


class WorkerFailed(Exception):
    """The worker raised or died. The message holds its traceback or its last output."""


class Worker:
    """Builds `"module:Class"` with the given arguments in a new process, without waiting for it.

    The process and its children end with this object's block, or when this process dies.
    """

    def __init__(
        self,
        target: str,
        *args: Any,
        python: Sequence[str] = (sys.executable,),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._target = target
        self._built = False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*python, "-c", f"import {__name__} as worker; worker.serve({theirs.fileno()})"],
                cwd=ROOT,
                env={**os.environ, **MALLOC_SETTINGS, **(env or {})},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._pipe.send((target, args))

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_built(self) -> None:
        if not self._built:
            self.receive()
            self._built = True

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def send(self, method: str, *args: Any) -> None:
        """Starts a call, whose result `receive` returns."""
        self.wait_until_built()
        self._pipe.send((method, args))

    def receive(self) -> Any:
        try:
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._output.seek(0)
            output = self._output.read()[-4000:].decode(errors="replace")
            raise WorkerFailed(f"{self._target} died:\n{output}") from None
        if error is not None:
            raise error
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        try:
            self._process.wait(timeout=20)
        except subprocess.TimeoutExpired:
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        self._output.close()


def serve(descriptor: int) -> None:
    """The worker's side. The hosted object's `close`, if it has one, runs at the end."""
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    target, args = pipe.recv()
    try:
        with contextlib.ExitStack() as cleanup:
            module, name = target.split(":")
            hosted = getattr(importlib.import_module(module), name)(*args)
            if hasattr(hosted, "close"):
                cleanup.callback(hosted.close)
            pipe.send((None, None))
            while True:
                method, args = pipe.recv()
                pipe.send((getattr(hosted, method)(*args), None))
    except (ModuleNotFoundError, NotInstalled) as error:
        pipe.send((None, NotInstalled(str(error))))
    except Exception:
        pipe.send((None, WorkerFailed(f"{target} raised:\n{traceback.format_exc()}")))
    finally:
        # The peers' runtimes do not all shut down by themselves. This group is the worker's own.
        os.killpg(os.getpid(), signal.SIGKILL)
