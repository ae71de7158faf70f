"""Optimizers: how a shard turns a gradient `g` into a change of the row `w`.

Each row behaves as torch's optimizer would on that row alone. Steps are counted per row, and decay and
momentum act only on rows that are pushed. Unless said otherwise, `weight_decay` first adds
`weight_decay * w` to `g`.
"""

import dataclasses as _dataclasses
from dataclasses import dataclass as _dataclass

from embedps._core.checks import real_number as _real_number
from embedps._core.errors import InvalidArgument as _InvalidArgument

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RowwiseAdagrad"]

# Anything smaller could round to 0 as a float32, and a zero gradient would then divide 0 by 0.
_LEAST_EPS = 1e-37


@_dataclass(frozen=True)
class Optimizer:
    """Base of the optimizers below. Shards know only those, so it cannot be extended."""

    lr: float = 0.01

    def __post_init__(self) -> None:
        for field in _dataclasses.fields(self):
            what, value = f"{type(self).__name__}: {field.name}", getattr(self, field.name)
            if field.name == "betas":
                value = _checked_betas(value, what)
            else:
                value = _real_number(value, what, _LEAST_EPS if field.name == "eps" else 0)
            object.__setattr__(self, field.name, value)

    def _state_width(self, width: int) -> int:
        """How many float32 of state a row of `width` values has."""
        raise NotImplementedError


def _checked_betas(betas: object, what: str) -> tuple[float, ...]:
    if isinstance(betas, tuple | list) and len(betas) == 2:
        checked = tuple(_real_number(beta, what, 0) for beta in betas)
        if max(checked) < 1:
            return checked
    raise _InvalidArgument(f"{what}: expected two numbers in [0, 1), got {betas!r:.80}")


@_dataclass(frozen=True)
class SGD(Optimizer):
    """`v = momentum * v + g`, then `w -= lr * v`."""

    momentum: float = 0.0
    weight_decay: float = 0.0

    def _state_width(self, width: int) -> int:
        return width if self.momentum else 0


@_dataclass(frozen=True)
class _SummedSquares(Optimizer):
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0
    weight_decay: float = 0.0


@_dataclass(frozen=True)
class Adagrad(_SummedSquares):
    """`s += g * g`, then `w -= lr * g / (sqrt(s) + eps)`. Duchi, Hazan and Singer, 2011."""

    def _state_width(self, width: int) -> int:
        return width


@_dataclass(frozen=True)
class RowwiseAdagrad(_SummedSquares):
    """Adagrad with one sum per row: `s += mean(g * g)`, then `w -= lr * g / (sqrt(s) + eps)`."""

    def _state_width(self, width: int) -> int:
        return 1


@_dataclass(frozen=True)
class _Moments(Optimizer):
    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def _state_width(self, width: int) -> int:
        return 2 * width + 1


@_dataclass(frozen=True)
class Adam(_Moments):
    """Kingma and Ba, 2015. At the row's step `t`, with `b1, b2 = betas`:

    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g * g
    w -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)
    """


@_dataclass(frozen=True)
class AdamW(_Moments):
    """`w *= 1 - lr * weight_decay`, then Adam's step without decay. Loshchilov and Hutter, 2019."""

    weight_decay: float = 0.01


@_dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal: Algorithm 1 of McMahan et al., 2013, with `lr` as its alpha.

    z += g - (sqrt(n + g * g) - sqrt(n)) / lr * w
    n += g * g
    w = 0 if abs(z) <= l1 else (sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2)

    A push with `lr` 0 changes nothing.
    """

    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0

    def _state_width(self, width: int) -> int:
        return 2 * width
