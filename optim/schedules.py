"""Step sizes that change with the step count k = 0, 1, … Any function of k will do; these are the usual ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from optim.data.checks import check_number

__all__ = ["cosine", "power", "warmup"]

Schedule = Callable[[Any], Any]


@dataclass(frozen=True)
class Power:
    c: float
    p: float
    offset: float

    def __call__(self, k: Any) -> Any:
        return self.c / np.power(np.add(k, self.offset, dtype=np.float64), self.p)


@dataclass(frozen=True)
class Cosine:
    lr: float
    steps: float
    final: float

    def __call__(self, k: Any) -> Any:
        height = (1 + np.cos(np.pi * np.minimum(k / self.steps, 1))) / 2
        return self.final + (self.lr - self.final) * height


@dataclass(frozen=True)
class Warmup:
    lr: float | Schedule
    steps: float

    def __call__(self, k: Any) -> Any:
        return np.minimum((k + 1) / self.steps, 1) * (self.lr(k) if callable(self.lr) else self.lr)


def power(c: float, p: float, offset: float = 1) -> Schedule:
    """c/(k + offset)^p. With ½ < p ≤ 1 the steps sum to infinity and their squares do not.

    >>> power(1.0, 0.5)(np.array([0, 3, 15]))
    array([1.  , 0.5 , 0.25])
    """
    check_number("c", c, positive=True)
    check_number("p", p)
    check_number("offset", offset, positive=True)
    return Power(c, p, offset)


def cosine(lr: float, steps: float, final: float = 0.0) -> Schedule:
    """Half a cosine wave from `lr` at step 0 down to `final` at `steps`, where it stays.

    >>> cosine(1.0, 100)(np.array([0, 50, 100, 200]))
    array([1. , 0.5, 0. , 0. ])
    """
    check_number("lr", lr, positive=True)
    check_number("steps", steps, positive=True)
    check_number("final", final)
    return Cosine(lr, steps, final)


def warmup(lr: float | Schedule, steps: float) -> Schedule:
    """`lr`, a number or a schedule, times a factor that rises in a straight line to 1 over the first `steps`.

    >>> warmup(1.0, 4)(np.arange(5))
    array([0.25, 0.5 , 0.75, 1.  , 1.  ])
    """
    if not callable(lr):
        check_number("lr", lr, positive=True)
    check_number("steps", steps, positive=True)
    return Warmup(lr, steps)
