"""Taking a lock in a thread that Ctrl-C may reach."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def under_lock(lock: "threading.RLock", work: Callable[..., T], *arguments: Any) -> T:
    """As `with lock`, which on Python 3.14 stays taken if a signal's exception falls just as it begins.

    The thread must not hold the lock already. Only an `RLock` knows whether it is ours to release.
    """
    try:
        lock.acquire()
        return work(*arguments)
    finally:
        # Not `suppress`: a signal may fall in any Python function that runs before the release.
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:
            pass
