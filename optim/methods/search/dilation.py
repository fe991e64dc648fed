"""Minimization across kinks, where a line search stalls: the gradient on one side says nothing of the other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optim.methods.search.base import ENDLESS, SearchMethod
from optim.methods.search.control import Array, Number
from optim.methods.search.flat import FlatObjective
from optim.methods.search.state import MOVED, SOLVED, STUCK, Iterate, Move, SearchState, evaluate
from optim.methods.search.stopping import is_far_down

MAX_SIZE = 500  # the metric is a d × d matrix, and each digit takes about d steps
_SHRINK = 3.0  # Shor's α
_STRIDES = 200  # along one direction; they grow, so this crosses any sensible range of scales
_LEVEL_ULPS = 100  # a walker that is so near the best value is at its level
_LEVEL_STEPS = 10  # and has settled once it has stayed there for so many steps, and one more for each variable


class Walker(NamedTuple):
    """The memory of the r-algorithm."""

    x: Array
    slope: Array
    metric: Array  # B
    stride: Number
    first_value: Number
    level_steps: int  # in a row


@dataclass(frozen=True)
class Dilation(SearchMethod[Walker]):
    """The r-algorithm (Shor and Zhurbenko, 1971), which goes on where the default method stalls at a kink.

    A walker strides along −BBᵀg until it has passed the least value on that line. The gradient has then jumped
    across a kink, so B shrinks in the direction of the jump, and later steps run along the kink. The walker may
    go uphill; x is the best point that it has seen. It has solved the problem once it stays at that level.
    """

    patience = ENDLESS

    def start(self, objective: FlatObjective, x: Array) -> tuple[Iterate, Walker]:
        at = Iterate(x, *objective.value_and_grad(x))
        _, value, slope = _with_penalty(objective, at)
        units = 1 / np.where(slope != 0, np.abs(slope), np.abs(slope).max() or 1.0)  # in which each changes f alike
        return at, Walker(x, slope, np.diag(units), 0.1 * abs(value) or np.float64(1), value, 0)

    def move(self, objective: FlatObjective, state: SearchState[Walker]) -> Move[Walker]:
        best, walker = state.at, state.memory
        least = _with_penalty(objective, best).value
        x, stride = walker.x, walker.stride
        direction = walker.metric @ _unit(walker.metric.T @ walker.slope)
        for taken in range(_STRIDES):
            at = evaluate(objective, x - stride * direction)
            x, value, slope = _with_penalty(objective, at)
            if not np.isfinite(value + slope @ direction):
                return Move(state.at, walker, STUCK)
            if value < least:
                best, least = at, value
            if slope @ direction <= 0:
                break
            stride = stride * (1.5 if taken >= 2 else 1)
        jump = _unit(walker.metric.T @ (slope - walker.slope))
        metric = walker.metric - (1 - 1 / _SHRINK) * np.outer(walker.metric @ jump, jump)

        is_level = value - least <= _LEVEL_ULPS * objective.eps * max(abs(value), abs(walker.first_value))
        level_steps = walker.level_steps + 1 if is_level else 0
        moved = Walker(x, slope, metric, stride * (1 if taken else 0.95), walker.first_value, level_steps)
        if level_steps > _LEVEL_STEPS + objective.size or (is_level and not slope.any()):
            return Move(best, moved, STUCK if is_far_down(objective, best, state.progress.first) else SOLVED)
        return Move(best, moved, STUCK if np.array_equal(x, walker.x) and not is_level else MOVED)

    def restored(self, objective: FlatObjective, saved: Any) -> Walker:
        return Walker(*saved)


@np.errstate(all="ignore")
def has_crossed_kink(objective: FlatObjective, before: Iterate, after: Iterate) -> bool:
    """Whether the gradient jumped during this step: half way, it is still the old one or already the new."""
    middle = evaluate(objective, (before.x + after.x) / 2).grad
    first, second = (np.abs(middle - end.grad).max() for end in (before, after))
    return bool(min(first, second) < 0.01 * max(first, second))


def _with_penalty(objective: FlatObjective, at: Iterate) -> Iterate:
    """An L1 penalty is just more kinks."""
    return Iterate(at.x, at.value + objective.kink(at.x), at.grad + objective.l1 * np.sign(at.x))


def _unit(v: Array) -> Array:
    v = v / (np.abs(v).max() or 1.0)  # so that the norm cannot underflow
    return v / (np.linalg.norm(v) or 1.0)
