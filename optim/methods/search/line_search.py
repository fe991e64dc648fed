"""The line search. It outlasts the rounding of f.

Along a direction p, with φ(t) = f(x + tp), it looks for a step t that meets the strong Wolfe conditions,

    φ(t) ≤ φ(0) + c₁tφ'(0)  (enough decrease)   and   |φ'(t)| ≤ c₂|φ'(0)|  (a flatter slope),

by bracketing and cubic interpolation (Nocedal and Wright, Numerical Optimization, section 3.5).
Near a minimum, differences of f drown in rounding long before its slopes do. So values are only
compared up to their noise, and then the slopes decide, as in Hager and Zhang (2005).

A proximal method bends the line, and has a model that says how much f may rise. It gets the first step that
keeps to the model, by halving.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optim.methods.search.base import FlatObjective, State, attempt, rounding

DECREASE = 1e-4  # c₁
FLATTER = 0.9  # c₂
TRIALS = 60


class Trial(NamedTuple):
    """The objective at the step t. Where it is not finite, its value counts as +inf."""

    t: float
    x: np.ndarray
    value: float
    grad: np.ndarray
    slope: float


class Line(NamedTuple):
    """The points `bend(x + t·direction, t)`, to be tried from t = `first`.

    `allowed(move, t)` is the most that f may rise in that move. Without it, the Wolfe conditions decide, with
    c₂ = `flatter`.
    """

    direction: np.ndarray
    bend: Callable[[np.ndarray, float], np.ndarray] | None = None
    allowed: Callable[[np.ndarray, float], float] | None = None
    first: float = 1.0
    flatter: float = FLATTER


def line_search(objective: FlatObjective, state: State, line: Line | np.ndarray) -> State | None:
    """The state moved along a line, or along a plain direction, with the step taken in "t". None if no step helps."""
    line = line if isinstance(line, Line) else Line(line)
    origin = Trial(0.0, state["x"], state["value"], state["grad"], state["grad"] @ line.direction)
    if not (line.allowed or -np.inf < origin.slope < 0):
        return None
    # Once f is known to be noisy, it need only not rise by more than that.
    noisy, known = state["noise"] > 0, rounding(objective, state)
    found = _search(objective, origin, line, 0 if noisy else DECREASE, known)
    if found is None and not line.allowed:
        # An f that is a small difference of large terms is noisier than its size suggests.
        state = state | {"noise": _measure_noise(objective, origin, line)}
        if not noisy or state["noise"] > known:
            found = _search(objective, origin, line, 0, rounding(objective, state))
    if found is None:
        return None
    noise = state["noise"] * (abs(found.value / origin.value) if abs(found.value) < abs(origin.value) else 1.0)
    return state | {"x": found.x, "value": found.value, "grad": found.grad, "t": found.t, "noise": noise}


def evaluate(objective: FlatObjective, x: np.ndarray, line: Line, t: float) -> Trial:
    """The trial at the step t from x."""
    straight = x + t * line.direction
    x = line.bend(straight, t) if line.bend else straight
    value, grad = attempt(objective, x)
    # What the bend holds back adds no slope. It is not finite if any entry of the gradient is not.
    slope = grad @ (line.direction * (x == straight) if line.bend else line.direction)
    finite = np.isfinite(value) and np.isfinite(slope) and np.isfinite(x).all()
    return Trial(t, x, float(value) if finite else np.inf, grad, slope)


def _search(objective: FlatObjective, origin: Trial, line: Line, decrease: float, noise: float) -> Trial | None:
    # f goes down at `low`, and is too high or goes up at `high`, so an acceptable step lies between.
    low, high, best = origin, None, origin
    t, growth = line.first, 4.0
    for _ in range(TRIALS):
        trial = evaluate(objective, origin.x, line, t)
        move = trial.x - origin.x
        if line.allowed:
            if not move.any():
                break
            if _rise(objective, origin, trial, allowed := line.allowed(move, t)) <= allowed:
                return trial
            t /= 2
            continue

        ceiling = min(origin.value + decrease * (origin.grad @ move if line.bend else t * origin.slope), low.value)
        low_enough = trial.value <= ceiling + noise
        if low_enough and abs(trial.slope) <= -line.flatter * origin.slope:
            return trial
        if low_enough and trial.value < best.value - noise:
            best = trial
        if low_enough and trial.slope < 0:
            low = trial
        else:
            high = trial

        # The first guess may be off by many orders of magnitude, so blind moves get bolder.
        if high is None and trial.slope > origin.slope:
            t *= min(origin.slope / (origin.slope - trial.slope), 1000)  # to where the slope is heading for zero
        elif high is None:
            t, growth = t * growth, growth * 2
        elif high.value == np.inf and low is origin:
            t, growth = t / growth, growth * 2
        elif high.t - low.t <= 1e-6 * high.t or np.array_equal(low.x, high.x):
            break
        else:
            t = _interpolate(low, high, noise)
    # At a kink or at the edge of f's domain the slope never flattens. A decrease is still welcome.
    return None if best is origin else best


def _rise(objective: FlatObjective, origin: Trial, trial: Trial, allowed: float) -> float:
    """How much f rose. Where rounding could decide whether that is allowed, the mean of the two slopes tells."""
    rise = trial.value - origin.value
    is_close = abs(rise - allowed) <= objective.eps**0.5 * abs(origin.value)
    return (origin.grad + trial.grad) @ (trial.x - origin.x) / 2 if is_close else rise


def _interpolate(low: Trial, high: Trial, noise: float) -> float:
    """The minimum of the cubic with the values and slopes of both ends, kept well inside them."""
    if 0 < 100 * low.t < high.t:
        return np.sqrt(low.t * high.t)
    width, rise = high.t - low.t, high.value - low.value
    if abs(rise) <= noise:
        fraction = low.slope / (low.slope - high.slope)  # the values say nothing: find the slope's zero
    else:
        bend = low.slope + high.slope - 3 * rise / width
        root = np.sqrt(bend**2 - low.slope * high.slope)
        fraction = 1 - (high.slope + root - bend) / (high.slope - low.slope + 2 * root)
    if not np.isfinite(fraction):
        fraction = 0.0 if low.t == 0 else 0.5
    return low.t + width * min(max(fraction, 0.01 if low.t == 0 else 0.1), 0.9)


def _measure_noise(objective: FlatObjective, origin: Trial, line: Line) -> float:
    """A bound on f's rounding error: the part of its changes, over tiny moves, that its slopes do not explain."""
    # The rounding of two terms may agree at most points, and then a few samples see none.
    errors = [max(np.finfo(float).tiny, 8 * objective.eps * abs(origin.value))]
    for signs in np.random.default_rng(0).uniform(-1, 1, (4, origin.x.size)):
        nudge = objective.eps**0.75 * signs * origin.x
        trial = evaluate(objective, origin.x, Line(nudge, line.bend), 1.0)
        if trial.value < np.inf:
            errors.append(abs(trial.value - origin.value - (trial.grad + origin.grad) @ (trial.x - origin.x) / 2))
    return 4 * float(max(errors))
