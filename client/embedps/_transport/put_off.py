"""Lookups that a thread has put off. They are made before it changes any rows, or closes a client."""

import threading
import weakref
from typing import Protocol


class PutOff(Protocol):
    def finish(self) -> None: ...


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.waiting: weakref.WeakSet[PutOff] = weakref.WeakSet()


_own = _OfThread()


def add(lookups: PutOff) -> None:
    _own.waiting.add(lookups)


def finish() -> None:
    while _own.waiting:
        _own.waiting.pop().finish()
