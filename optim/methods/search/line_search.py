"""The line search. It outlasts the rounding of f.

Along a direction p, with φ(t) = f(x + tp), it looks for a step t that meets the strong Wolfe conditions,

    φ(t) ≤ φ(0) + c₁tφ'(0)  (enough decrease)   and   |φ'(t)| ≤ c₂|φ'(0)|  (a flatter slope),

by bracketing and cubic interpolation (Nocedal and Wright, Numerical Optimization, section 3.5).
Near a minimum, differences of f drown in rounding long before its slopes do. So values are only
compared up to their noise, and then the slopes decide, as in Hager and Zhang (2005).
"""

from typing import NamedTuple

import numpy as np

from optim.methods.search.control import INF, NONE, ONE, ZERO, Array, Count, Flag, Number, branch, choose, dot, loop
from optim.methods.search.flat import Limits
from optim.methods.search.state import Iterate, Smooth, evaluate, rounding

DECREASE = 1e-4  # c₁
FLATTER = 0.9  # c₂
TRIALS = 60
_FIRST_GROWTH = np.float64(4)  # of a step that is taken blindly; it doubles each time
_MOST_GROWTH = 1000.0  # of one that the slopes suggest
_NARROWEST = 1e-6  # bracket, relative to its step


class Trial(NamedTuple):
    """The point at the step t."""

    t: Number
    at: Iterate


class _Sample(NamedTuple):
    """φ and φ' at t. Where either is not finite, the value counts as +inf."""

    t: Number
    value: Number
    slope: Number


class _Bracket(NamedTuple):
    """f goes down at `low`, and is too high or goes up at `high`, so an acceptable step lies between."""

    low: _Sample
    high: _Sample  # at t = inf until there is one
    t: Number  # to be tried next
    growth: Number


class _Search(NamedTuple):
    bracket: _Bracket
    best: Trial
    trials: Count
    is_open: Flag


@np.errstate(all="ignore")
def wolfe_search(
    objective: Smooth,
    at: Iterate,
    direction: Array,
    noise: Number | float = 0.0,
    flatter: float = FLATTER,
    limits: Limits | None = None,
) -> Trial:
    """A step that meets the conditions, or else the lowest one found. t is 0 if no step helps.

    Within `limits`, the line slides along each bound that it meets.
    """
    origin = _Sample(ZERO, at.value, dot(at.grad, direction))
    # Once f is known to be noisy, it need only not rise by more than that.
    decrease = choose(noise > 0, ZERO, np.float64(DECREASE))
    noise = rounding(objective, at, noise)

    def try_step(search: _Search) -> _Search:
        bracket, t = search.bracket, search.bracket.t
        straight = at.x + t * direction
        new = evaluate(objective, np.clip(straight, *limits) if limits else straight)
        slope = dot(new.grad, direction * (new.x == straight) if limits else direction)  # a bound adds no slope
        sample = _Sample(t, choose(new.is_finite() & np.isfinite(slope), new.value, INF), slope)

        promised = at.grad @ (new.x - at.x) if limits else t * origin.slope
        is_low = sample.value <= np.minimum(at.value + decrease * promised, bracket.low.value) + noise
        is_found = is_low & (abs(slope) <= -flatter * origin.slope)
        # At a kink or at the edge of f's domain the slope never flattens. A decrease is still welcome.
        is_best = is_found | (is_low & (sample.value < search.best.at.value - noise))

        def narrow() -> tuple[_Bracket, Flag]:
            goes_down = is_low & (slope < 0)
            low, high = choose(goes_down, (sample, bracket.high), (bracket.low, sample))
            has_room = (at.x + low.t * direction != at.x + high.t * direction).any()
            is_wide = (low.t < (1 - _NARROWEST) * high.t) & has_room
            return _next_step(bracket._replace(low=low, high=high), origin, noise), is_wide

        narrowed, is_open = branch(is_found, lambda: (bracket, ~is_found), narrow)
        return _Search(narrowed, choose(is_best, Trial(t, new), search.best), search.trials + 1, is_open)

    is_downhill = (-np.inf < origin.slope) & (origin.slope < 0)
    start = _Search(_Bracket(origin, _Sample(INF, INF, ZERO), ONE, _FIRST_GROWTH), Trial(ZERO, at), NONE, is_downhill)
    return loop(lambda search: search.is_open & (search.trials < TRIALS), try_step, start).best


def _next_step(bracket: _Bracket, origin: _Sample, noise: Number) -> _Bracket:
    """The first guess may be off by many orders of magnitude, so blind moves get bolder."""
    low, high, t, growth = bracket
    is_unbounded = high.t == np.inf
    is_flattening = low.slope > origin.slope
    is_far_too_long = (high.value == np.inf) & (low.t == 0)

    to_zero_slope = t * np.minimum(origin.slope / (origin.slope - low.slope), _MOST_GROWTH)
    longer = choose(is_flattening, to_zero_slope, t * growth)
    shorter = choose(is_far_too_long, t / growth, _interpolate(low, high, noise))
    is_blind = choose(is_unbounded, ~is_flattening, is_far_too_long)
    return _Bracket(low, high, choose(is_unbounded, longer, shorter), choose(is_blind, 2 * growth, growth))


def _interpolate(low: _Sample, high: _Sample, noise: Number) -> Number:
    """The minimum of the cubic with the values and slopes of both ends, kept well inside them."""
    width, rise = high.t - low.t, high.value - low.value
    bend = low.slope + high.slope - 3 * rise / width
    root = np.sqrt(bend * bend - low.slope * high.slope)
    by_cubic = 1 - (high.slope + root - bend) / (high.slope - low.slope + 2 * root)
    by_slopes = low.slope / (low.slope - high.slope)  # where the values say nothing
    fraction = choose(abs(rise) <= noise, by_slopes, by_cubic)

    least, fallback = choose(low.t == 0, (np.float64(0.01), ZERO), (np.float64(0.1), np.float64(0.5)))
    fraction = np.minimum(np.maximum(choose(np.isfinite(fraction), fraction, fallback), least), 0.9)
    spans_orders = (low.t > 0) & (100 * low.t < high.t)
    return choose(spans_orders, np.sqrt(low.t * high.t), low.t + width * fraction)
