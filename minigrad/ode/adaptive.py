"""The loop that chooses step sizes, for an equation in one vector whose time runs forward from 0."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minigrad.core.tensor import Tensor, as_tensor, bind
from minigrad.ode.dormand_prince import ORDER, Field, Segment, advance
from minigrad.ode.sensitivity import SURROGATE, with_sensitivity
from minigrad.ops.arithmetic import maximum, minimum, stop_gradient
from minigrad.ops.pointwise import require, where
from minigrad.ops.shapes import stack
from minigrad.transforms.control import scan, while_loop

# The next step is the last one times SAFETY / error^(1/5), within these factors (Hairer, Nørsett and Wanner, II.4).
SAFETY, LEAST_FACTOR, GREATEST_FACTOR = 0.9, 0.2, 10.0
# A step with no error says nothing of the time scale, and ever longer ones would pass over a dose that is yet to come.
AT_REST, LONGEST_AT_REST = 1e-9, 0.01  # an error, relative to the tolerance; and a share of the whole time
RESOLUTION = 4 * np.finfo(np.float64).eps  # a step that is smaller, relative to the time, gets nowhere


class TooManySteps(RuntimeError, ArithmeticError):
    """It is an ArithmeticError too, so that a search backs off from parameters that make the equation stiff."""


@dataclass(frozen=True)
class Accuracy:
    rtol: float
    atol: float
    max_steps: int

    def relative(self, error: Tensor, size: Tensor) -> Tensor:
        """The root mean square of errors over what they may be. Of several solutions in rows, the greatest."""
        allowed = self.atol + self.rtol * size
        ratios = where(error == 0, 0.0, error / allowed).astype(np.float64)
        return np.sqrt((ratios * ratios).mean(-1).max())


class _Progress(NamedTuple):
    steering: Segment  # chooses the steps, and has no derivative
    following: Segment | None  # takes the same steps, for the derivative
    size: Tensor  # of the next step to try
    attempts: Tensor


def integrate(f: Field, y0: Tensor, times: Tensor, accuracy: Accuracy, for_derivative: bool) -> Tensor:
    """The solution at each of the times. It is NaN from where it ceases to exist, as when it blows up.

    A derivative is that of the accepted steps, at fixed sizes. Those must suit the derivative too, which may vary where
    the solution does not, so `for_derivative` they are chosen for the solution together with one sensitivity.
    """
    zero, final = as_tensor(np.float64(0)), stop_gradient(times[-1])
    field, start = with_sensitivity(f, y0) if for_derivative else (f, y0)
    solution_of = (lambda x: x[0]) if for_derivative else (lambda x: x)

    def attempt(progress: _Progress) -> _Progress:
        last, following, size, attempts = progress
        end = minimum(last.end + size, final)
        segment, error = advance(field, last, end)
        excess = accuracy.relative(error, maximum(abs(last.y), abs(segment.y)))
        accepted = (excess <= 1) & np.isfinite(segment.y).all()
        factor = SAFETY * excess ** (-1 / ORDER)
        factor = where(factor > LEAST_FACTOR, minimum(factor, where(accepted, GREATEST_FACTOR, SAFETY)), LEAST_FACTOR)
        steering = _choose(accepted, segment, last)
        if following is not None:
            # A rejected step may have met a NaN, which would reach the derivative. Its twin has the length 0.
            twin = _choose(accepted, advance(f, following, steering.end)[0], following)
            values = (bind(SURROGATE, solution_of(x), y) for x, y in zip(steering[2:], twin[2:]))
            following = Segment(steering.start, steering.end, *values)
        size = (end - last.end) * factor
        size = where(excess < AT_REST, minimum(size, LONGEST_AT_REST * final), size)
        size = require(size, attempts < accuracy.max_steps, _too_many(accuracy), TooManySteps)
        return _Progress(steering, following, size, attempts + 1)

    def reach(progress: _Progress, time: Tensor) -> tuple[_Progress, Tensor]:
        goes_on = lambda p: (p.steering.end < time) & (p.size > RESOLUTION * p.steering.end)
        progress = while_loop(goes_on, attempt, progress, accuracy.max_steps + 1)
        segment = Segment(*map(as_tensor, progress.following or progress.steering))
        return progress, where(segment.end >= time, segment.at(time), np.nan)

    with np.errstate(all="ignore"):  # a step that is too long may overflow, and is then rejected
        steering = Segment.tangent(zero, start, field(zero, start))
        following = Segment.tangent(zero, y0, f(zero, y0)) if for_derivative else None
        first = _Progress(steering, following, _first_size(field, steering, final, accuracy), as_tensor(np.int64(0)))
        return as_tensor(scan(reach, first, times)[1])


def _choose(condition: Tensor, if_true: Segment, if_false: Segment) -> Segment:
    return Segment(*(where(condition, a, b) for a, b in zip(if_true, if_false)))


def _first_size(f: Field, at: Segment, final: Tensor, accuracy: Accuracy) -> Tensor:
    """A step over which y changes by about 1%, and then one that suits the curvature seen along it (HNW, II.4)."""
    norm = lambda x: accuracy.relative(x, abs(at.y))
    time_scale = norm(at.y) / norm(at.slope)
    trial = where((time_scale > 0) & (time_scale < np.inf), minimum(0.01 * time_scale, final), 1e-6 * final)
    curvature = norm(f(trial, at.y + trial.astype(at.y.dtype) * at.slope) - at.slope) / trial
    suitable = (0.01 / stack([norm(at.slope), curvature]).max()) ** (1 / ORDER)
    return where(suitable > 0, minimum(100 * trial, suitable), trial)


def _too_many(accuracy: Accuracy) -> str:
    return (
        f"odeint has not reached the last time after max_steps={accuracy.max_steps} steps. The equation may be stiff, "
        "which needs an implicit method such as SciPy's Radau; otherwise raise max_steps or the tolerances"
    )
