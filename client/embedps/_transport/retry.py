"""Trying until a deadline."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import grpc

from embedps._core.clock import Clock
from embedps._core.errors import StorageUnavailable, Unavailable
from embedps._wire.grpc_errors import error_from

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
# An attempt gets at least this long, however short the timeout: then it is the only one.
_LEAST_ATTEMPT = 2.0


class Deadline:
    """So many seconds from now, on this clock."""

    __slots__ = ("_end", "clock")

    def __init__(self, clock: Clock, seconds: float) -> None:
        self.clock, self._end = clock, clock.monotonic() + seconds

    def left(self) -> float:
        return self._end - self.clock.monotonic()


class Continuation(Protocol[T_co]):
    """Goes on with a call under a new plan: by the call's own `deadline`, or else with a whole timeout."""

    def __call__(self, *, deadline: Deadline | None = None) -> T_co: ...


def first_allowance(left: float, least: float) -> float:
    """An attempt gets only some of the time, so that a reply lost without a trace is asked for again."""
    return max(left / 4, least, _LEAST_ATTEMPT)


def until(
    deadline: Deadline,
    where: Callable[[], str],
    attempt: Callable[[float], T],
    between: Callable[[], None] | None = None,
    least: float = 0.0,
) -> T:
    """Call `attempt(seconds)` again while it fails as `Unavailable`, unless that is for its storage."""
    pause, left = _FIRST_PAUSE, deadline.left()
    allowance = first_allowance(left, least)
    cause = None
    while True:
        try:
            return attempt(max(min(left, allowance), 0.001))
        except grpc.RpcError as failure:
            error = error_from(failure, where())
            timed_out = failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        except Unavailable as failure:
            error, timed_out = failure, False
        if not isinstance(error, Unavailable) or isinstance(error, StorageUnavailable):
            raise error
        # The last attempt is cut short by the deadline, and says less than the one before.
        cause = cause if timed_out and cause and left < allowance else error
        allowance *= 2 if timed_out else 1
        if deadline.left() <= pause:
            raise cause
        deadline.clock.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        if between is not None:
            between()
        left = deadline.left()
