"""What a case reports."""

import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Target:
    comparison: Literal[">=", "<=", ">", "<"]
    bound: float

    def admits(self, value: float) -> bool:
        return bool(_COMPARISONS[self.comparison](value, self.bound))


def at_least(bound: float) -> Target:
    return Target(">=", bound)


def at_most(bound: float) -> Target:
    return Target("<=", bound)


@dataclass(frozen=True)
class Figure:
    name: str
    # None if it was not measured; `note` then says why.
    value: float | None
    unit: str = ""
    target: Target | None = None
    # The lowest and the highest round.
    spread: tuple[float, float] | None = None
    note: str = ""
    # Says whether results are right, not how fast they came: a miss fails the run.
    is_check: bool = False

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not run"
        if self.target is None:
            return ""
        if self.target.admits(self.value):
            return "met"
        return "WRONG" if self.is_check else "missed"


def median_of(
    name: str, values: Sequence[float], unit: str, target: Target | None = None, note: str = ""
) -> Figure:
    spread = (min(values), max(values)) if len(values) > 1 else None
    return Figure(name, statistics.median(values), unit, target, spread, note)


def not_run(name: str, reason: str, target: Target | None = None) -> Figure:
    return Figure(name, None, target=target, note=reason)
