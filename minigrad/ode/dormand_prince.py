"""One step of the Runge-Kutta pair of Dormand and Prince (1980), of orders 5 and 4, with its dense output.

The coefficients are those in Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, II.5 and II.6.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from minigrad.core.tensor import Tensor
from minigrad.ops.shapes import zeros_like

Field = Callable[[Tensor, Tensor], Tensor]  # dy/dt = f(t, y)

ORDER = 5
# For each stage after the first: how far into the step it looks, and its weights on the earlier slopes.
# The last is the step itself, so its slope is the first of the next step.
STAGES = [
    (1 / 5, [1 / 5]),
    (3 / 10, [3 / 40, 9 / 40]),
    (4 / 5, [44 / 45, -56 / 15, 32 / 9]),
    (8 / 9, [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729]),
    (1, [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656]),
    (1, [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]),
]
ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]  # order 5 less order 4
QUARTIC = [
    -12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072,
    701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423,
]  # fmt: skip


class Segment(NamedTuple):
    """The solution over one step: its value and slope at the end, and the terms of a quartic in between."""

    start: Tensor
    end: Tensor
    y: Tensor
    slope: Tensor
    linear: Tensor
    quadratic: Tensor
    cubic: Tensor
    quartic: Tensor

    @classmethod
    def tangent(cls, t: Tensor, y: Tensor, slope: Tensor) -> Segment:
        """The straight line that arrives at y. It stands for the step before the first."""
        return cls(t - 1, t, y, slope, slope, zeros_like(y), zeros_like(y), zeros_like(y))

    def at(self, t: Tensor) -> Tensor:
        left = ((self.end - t) / (self.end - self.start)).astype(self.y.dtype)
        done = 1 - left
        return self.y - left * (self.linear - done * (self.quadratic + done * (self.cubic + left * self.quartic)))


def advance(f: Field, last: Segment, end: Tensor) -> tuple[Segment, Tensor]:
    """The step from the end of the last one to `end`, and an estimate of its error."""
    length = end - last.end
    h = length.astype(last.y.dtype)
    slopes = [last.slope]
    for fraction, weights in STAGES:
        rise = h * _weighted(weights, slopes)
        y = last.y + rise
        slopes.append(f(end if fraction == 1 else last.end + fraction * length, y))
    quadratic = h * slopes[0] - rise
    cubic = rise - h * slopes[-1] - quadratic
    segment = Segment(last.end, end, y, slopes[-1], rise, quadratic, cubic, h * _weighted(QUARTIC, slopes))
    return segment, h * _weighted(ERROR, slopes)


def _weighted(weights: Sequence[float], slopes: Sequence[Tensor]) -> Tensor:
    first, *others = (weight * slope for weight, slope in zip(weights, slopes) if weight)
    return sum(others, first)
