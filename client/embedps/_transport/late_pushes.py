"""Pushes that this process has left to the background, and that whatever saves a table must wait for.

They are listed for the whole process, since a model and the code that saves it may have a client each.
"""

import os
import weakref
from contextlib import ExitStack
from typing import Any, Protocol


class LatePushes(Protocol):
    connections: list[Any]

    def wait(self) -> None:
        """Until those so far are applied, or have failed."""

    def confirm(self) -> None:
        """`wait`, and raise unless they are applied."""

    def end(self) -> None:
        """`confirm` for the last time. What their owner has been told already is only a warning."""


_all: set[weakref.ref[LatePushes]] = set()
# A child has none of the threads that would send them.
os.register_at_fork(after_in_child=_all.clear)


def register(pushes: LatePushes) -> None:
    _all.add(weakref.ref(pushes, _all.discard))


def _alive() -> list[LatePushes]:
    return [pushes for reference in _all.copy() if (pushes := reference()) is not None]


def _to(cluster: int | None) -> list[LatePushes]:
    return [pushes for pushes in _alive() if any(each.cluster == cluster for each in pushes.connections)]


def wait(cluster: int | None) -> None:
    """For a change that must come after them, and that may be the cure for their failure."""
    for pushes in _to(cluster):
        pushes.wait()


def confirm(cluster: int | None) -> None:
    for pushes in _to(cluster):
        pushes.confirm()


def end(connection: object) -> None:
    with ExitStack() as every:
        for pushes in _alive():
            if connection in pushes.connections:
                every.callback(pushes.end)
