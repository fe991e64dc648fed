"""The state of a search: where it is, what its method remembers, and how it has fared."""

from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from optim.methods.search.control import INF, NONE, ZERO, Array, Count, Flag, Number, choose

Memory = TypeVar("Memory")

# The outcomes of a method's move.
MOVED = np.int64(0)
RETRY = np.int64(1)  # x is as it was, but the method has something else to try
DETOUR = np.int64(2)  # the test of convergence has found a lower point, from which the method starts again
STUCK = np.int64(3)  # it finds no better point
SOLVED = np.int64(4)  # and its own second-order model says that there is none

# The statuses of a search.
STATUSES = (None, "converged", "stalled", "diverged")
RUNNING, CONVERGED, STALLED, DIVERGED = np.arange(len(STATUSES), dtype=np.int64)

ULPS = 4  # a change of so many units in the last place may be rounding


class Iterate(NamedTuple):
    """A point, with the value and the gradient of the smooth part of the objective."""

    x: Array
    value: Number
    grad: Array

    def is_finite(self) -> Flag:
        return np.isfinite(self.value) & (np.isfinite(self.grad) & np.isfinite(self.x)).all()


class Move(NamedTuple, Generic[Memory]):
    """What a method makes of a state."""

    at: Iterate
    memory: Memory
    outcome: Count


class Progress(NamedTuple):
    """What every search keeps, whatever its method."""

    first: Iterate  # the start, with the whole penalty in its value
    steps: Count
    outcome: Count  # of the last move
    norm: Number  # of the gradient, or what the method has in its place
    best_value: Number
    best_norm: Number
    idle: Count  # steps since the last one that set a record of the value or of the norm
    noise: Number  # in the value, once that has been measured
    next_test: Number  # the norm below which convergence is tested again
    detour: Array  # the lower point that the last test found
    rescues: Count  # how often a Newton step has led on from a stall
    steep_value: Number  # the value where the gradient was last above the default tolerance, or else at the start

    @classmethod
    def at_start(cls, first: Iterate, norm: Number) -> "Progress":
        return cls(first, NONE, MOVED, norm, first.value, norm, NONE, ZERO, INF, first.x, NONE, first.value)


class SearchState(NamedTuple, Generic[Memory]):
    at: Iterate
    memory: Memory
    progress: Progress
    status: Count

    def tries_left(self, patience: int) -> Count:
        """How many more steps may fail to set a record. Long runs are ill-conditioned ones, and get more."""
        steps, idle = self.progress.steps, self.progress.idle
        return patience + (steps - idle) // 3 - idle


class Smooth(Protocol):
    """As much of an objective as a line search needs."""

    eps: float

    def value_and_grad(self, x: Array) -> tuple[Number, Array]: ...


OUTSIDE_DOMAIN = (np.linalg.LinAlgError, ArithmeticError)  # how a function may say so, besides returning NaN


def evaluate(objective: Smooth, x: Array) -> Iterate:
    """The objective at a trial point. Outside the function's domain it is NaN."""
    try:
        value, grad = objective.value_and_grad(x)
    except OUTSIDE_DOMAIN:
        return Iterate(x, np.float64(np.nan), x * np.nan)
    return Iterate(x, value, grad)


def rounding(objective: Smooth, at: Iterate, noise: Number | float = 0.0) -> Number:
    """The least change of the value that means anything: a few units in its last place, or the noise measured in it."""
    return np.maximum(ULPS * objective.eps * abs(at.value), noise)


def change(objective: Smooth, before: Iterate, after: Iterate) -> Number:
    """How much the value rose. Where its rounding could be all of that, the mean of the two slopes tells."""
    by_values = after.value - before.value
    by_slopes = (before.grad + after.grad) @ (after.x - before.x) / 2
    doubt = objective.eps**0.5 * abs(before.value)
    return choose((abs(by_values) <= doubt) & (abs(by_slopes) <= doubt), by_slopes, by_values)
