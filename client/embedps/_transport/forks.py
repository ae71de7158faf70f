"""Keeps gRPC still while the process forks, as a data loader does for its workers, and out of the child.

If any thread is inside gRPC at that moment, the child may abort before it runs a line of its own. Calls for
rows are held back; those to the coordinator, and for a status, are too rare to be worth it.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from embedps._core.errors import Error
from embedps._core.locking import under_lock

T = TypeVar("T")

# A fork goes ahead after this long, whatever a shard is doing.
_PATIENCE = 2.0
# The process in which gRPC was started. Its threads and sockets do not survive a fork.
_grpc_process: int | None = None


def owns_grpc() -> bool:
    return _grpc_process == os.getpid()


def claim_grpc() -> None:
    global _grpc_process
    if _grpc_process != os.getpid():
        if _grpc_process is not None:
            raise Error(
                "gRPC does not survive a fork, and this process was forked from one that uses it; "
                "start it with the 'spawn' method, or use embedps in the parent only"
            )
        _grpc_process = os.getpid()


class _Traffic:
    """Ctrl-C must leave no lock taken."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._reset)

    def _reset(self) -> None:
        # Held through a fork.
        self._gate = threading.RLock()
        self._calls: set[object] = set()

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        call = object()
        try:
            under_lock(self._gate, self._calls.add, call)
            return work(*arguments)
        finally:
            self._calls.discard(call)

    def _pause(self) -> None:
        self._gate.acquire()
        end = time.monotonic() + _PATIENCE
        while self._calls and time.monotonic() < end:
            time.sleep(0.0005)

    def _resume(self) -> None:
        # Python runs this even if `_pause` was interrupted.
        with suppress(RuntimeError):
            self._gate.release()


traffic = _Traffic()
