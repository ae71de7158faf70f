"""Trying until a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from embedps._errors import Unavailable
from embedps._transport.status import error_from

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2
# An attempt gets at least this long, however short the timeout: then it is the only one.
_LEAST_ATTEMPT = 2.0


def first_allowance(left: float, least: float) -> float:
    """An attempt gets only part of the time, so that a reply lost without a trace is asked for again."""
    return max(left / 4, least, _LEAST_ATTEMPT)


def until(
    deadline: float,
    where: Callable[[], str],
    attempt: Callable[[float], T],
    between: Callable[[], None] | None = None,
    least: float = 0.0,
) -> T:
    """Call `attempt(seconds)` again while it fails as `Unavailable`."""
    pause, left = _FIRST_PAUSE, deadline - time.monotonic()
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
        if not isinstance(error, Unavailable):
            raise error
        # The last attempt is cut short by the deadline, and says less than the one before.
        cause = cause if timed_out and cause and left < allowance else error
        allowance *= 2 if timed_out else 1
        if time.monotonic() + pause >= deadline:
            raise cause
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        if between is not None:
            between()
        left = deadline - time.monotonic()
