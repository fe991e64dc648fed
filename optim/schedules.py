"""Step sizes that change with the step count k = 0, 1, … Any function of k will do; these are the usual ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from optim.data.checks import check_number

__all__ = ["cosine", "linear", "one_cycle", "power", "step", "warmup"]

Schedule = Callable[[Any], Any]  # from a step count, or an array of them

# The shape of one cycle, as PyTorch's OneCycleLR has it by default.
RISING_SHARE = 0.3
FIRST_FACTOR = 1 / 25
LAST_FACTOR = FIRST_FACTOR / 1e4


class Named:
    """A schedule that pickles as the call of the public function that made it."""

    maker: ClassVar[str]

    def __reduce__(self) -> tuple[object, ...]:
        return globals()[self.maker], tuple(vars(self).values())


@dataclass(frozen=True)
class Power(Named):
    maker = "power"
    c: float
    p: float
    offset: float

    def __call__(self, k: float | np.ndarray) -> float | np.ndarray:
        return self.c / np.power(np.add(k, self.offset, dtype=np.float64), self.p)


@dataclass(frozen=True)
class Cosine(Named):
    maker = "cosine"
    lr: float
    steps: float
    final: float

    def __call__(self, k: float | np.ndarray) -> float | np.ndarray:
        height = (1 + np.cos(np.pi * np.minimum(k / self.steps, 1))) / 2
        return self.final + (self.lr - self.final) * height


@dataclass(frozen=True)
class Warmup(Named):
    maker = "warmup"
    lr: float | Schedule
    steps: float

    def __call__(self, k: float | np.ndarray) -> float | np.ndarray:
        return np.minimum((k + 1) / self.steps, 1) * (self.lr(k) if callable(self.lr) else self.lr)


@dataclass(frozen=True)
class Linear(Named):
    maker = "linear"
    lr: float
    steps: float
    final: float

    def __call__(self, k: float | np.ndarray) -> float | np.ndarray:
        return self.final + (self.lr - self.final) * np.maximum(1 - k / self.steps, 0)


@dataclass(frozen=True)
class Staircase(Named):
    maker = "step"
    lr: float
    every: float
    factor: float

    def __call__(self, k: float | np.ndarray) -> float | np.ndarray:
        return self.lr * np.power(float(self.factor), k // self.every)


@dataclass(frozen=True)
class OneCycle(Named):
    maker = "one_cycle"
    lr: float
    steps: float

    def __call__(self, k: float | np.ndarray) -> float | np.ndarray:
        peak = max(RISING_SHARE * self.steps - 1, 0)
        rising = Cosine(FIRST_FACTOR * self.lr, peak or 1, self.lr)
        falling = Cosine(self.lr, max(self.steps - 1 - peak, 1), LAST_FACTOR * self.lr)
        return np.where(k < peak, rising(k), falling(k - peak))[()]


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


def linear(lr: float, steps: float, final: float = 0.0) -> Schedule:
    """A straight line from `lr` at step 0 to `final` at `steps`, where it stays.

    >>> linear(1.0, 4)(np.arange(6))
    array([1.  , 0.75, 0.5 , 0.25, 0.  , 0.  ])
    """
    check_number("lr", lr, positive=True)
    check_number("steps", steps, positive=True)
    check_number("final", final)
    return Linear(lr, steps, final)


def step(lr: float, every: float, factor: float = 0.1) -> Schedule:
    """`lr`, multiplied by `factor` after `every` steps, and again after as many more.

    >>> step(1.0, 2, factor=0.5)(np.arange(5))
    array([1.  , 1.  , 0.5 , 0.5 , 0.25])
    """
    check_number("lr", lr, positive=True)
    check_number("every", every, positive=True)
    check_number("factor", factor, positive=True)
    return Staircase(lr, every, factor)


def one_cycle(lr: float, steps: float) -> Schedule:
    """Up from lr/25 to `lr` over 30% of the steps, then down to nearly 0 (Smith and Topin, 2019).

    Both parts are half cosine waves. It gives the step sizes of PyTorch's `OneCycleLR`, and leaves the momentum alone.

    >>> one_cycle(1.0, 100)(np.array([0, 29, 64, 99])).round(2)
    array([0.04, 1.  , 0.5 , 0.  ])
    """
    check_number("lr", lr, positive=True)
    check_number("steps", steps, positive=True)
    return OneCycle(lr, steps)


def warmup(lr: float | Schedule, steps: float) -> Schedule:
    """`lr`, a number or a schedule, times a factor that rises in a straight line to 1 over the first `steps`.

    >>> warmup(1.0, 4)(np.arange(5))
    array([0.25, 0.5 , 0.75, 1.  , 1.  ])
    """
    if not callable(lr):
        check_number("lr", lr, positive=True)
    check_number("steps", steps, positive=True)
    return Warmup(lr, steps)
