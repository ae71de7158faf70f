"""Initializers: how a new row is filled.

A new row is a pure function of the initializer, the table's seed and the id. The names "zeros", "ones",
"uniform" and "normal" stand for these classes with their defaults.
"""

from dataclasses import dataclass as _dataclass
from typing import ClassVar as _ClassVar

from embedps._core.checks import real_number as _real_number

__all__ = ["Constant", "Initializer", "Normal", "Ones", "TruncatedNormal", "Uniform", "Zeros"]


@_dataclass(frozen=True)
class Initializer:
    """Base of the initializers below. Shards know only those, so it cannot be extended."""

    def _check(self, name: str, low: float = -float("inf")) -> None:
        checked = _real_number(getattr(self, name), f"{type(self).__name__}: {name}", low)
        object.__setattr__(self, name, checked)


@_dataclass(frozen=True)
class Zeros(Initializer):
    """Every value is 0."""

    value: _ClassVar[float] = 0.0


@_dataclass(frozen=True)
class Ones(Initializer):
    """Every value is 1."""

    value: _ClassVar[float] = 1.0


@_dataclass(frozen=True)
class Constant(Initializer):
    """Every value is `value`."""

    value: float

    def __post_init__(self) -> None:
        self._check("value")


@_dataclass(frozen=True)
class Uniform(Initializer):
    """Values spread evenly from `low` to `high`."""

    low: float = -0.05
    high: float = 0.05

    def __post_init__(self) -> None:
        self._check("low")
        self._check("high", self.low)


@_dataclass(frozen=True)
class _Bell(Initializer):
    mean: float = 0.0
    std: float = 0.05

    def __post_init__(self) -> None:
        self._check("mean")
        self._check("std", 0)


@_dataclass(frozen=True)
class Normal(_Bell):
    """Values from a normal distribution."""


@_dataclass(frozen=True)
class TruncatedNormal(_Bell):
    """Normal values, drawn again until they lie within two `std` of the mean."""
