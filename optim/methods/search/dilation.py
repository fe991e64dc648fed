"""Minimization across kinks, where a line search stalls: the gradient on one side says nothing of the other."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from optim.methods.search.base import Search, State, attempt

MAX_SIZE = 500  # the metric is a d × d matrix, and each digit takes about d steps
_SHRINK = 3.0  # Shor's α
_STRIDES = 200  # along one direction; they grow, so this crosses any sensible range of scales


@dataclass(frozen=True)
class Dilation(Search):
    """The r-algorithm (Shor and Zhurbenko, 1971), which goes on where the default method stalls at a kink.

    A walker strides along −BBᵀg until it has passed the least value on that line. The gradient has then jumped
    across a kink, so B shrinks in the direction of the jump, and later steps run along the kink. The walker may
    go uphill; x is the best point that it has seen. It has "settled" once it stays at that level.
    """

    def start(self, objective: Any, x: np.ndarray) -> State:
        state = super().start(objective, x)
        value, slope = _with_penalty(objective, x, state["value"], state["grad"])
        # In these units, each variable changes f alike.
        units = 1 / np.where(slope != 0, np.abs(slope), np.abs(slope).max() or 1.0)
        walker = {"walker": x, "slope": slope, "metric": np.diag(units), "stride": 0.1 * abs(value) or 1.0}
        return state | walker | {"best_value": value, "first_value": value, "settled": False}

    @np.errstate(all="ignore")
    def advance(self, objective: Any, state: State) -> State:
        return self._step(objective, state) or state | {"stalled": True}

    def _step(self, objective: Any, state: State) -> State | None:
        state, x, stride, metric = dict(state), state["walker"], state["stride"], state["metric"]
        direction = metric @ _unit(metric.T @ state["slope"])
        for taken in range(_STRIDES):
            x = x - stride * direction
            smooth, grad = attempt(objective, x)
            value, slope = _with_penalty(objective, x, smooth, grad)
            if not np.isfinite(value + slope @ direction):
                return None
            if value < state["best_value"]:
                state |= {"x": x, "value": smooth, "grad": grad, "best_value": value}
            if slope @ direction <= 0:
                break
            stride *= 1.5 if taken >= 2 else 1
        jump = _unit(metric.T @ (slope - state["slope"]))
        metric = metric - (1 - 1 / _SHRINK) * np.outer(metric @ jump, jump)

        is_level = value - state["best_value"] <= 100 * objective.eps * max(abs(value), abs(state["first_value"]))
        idle = state["idle"] + 1 if is_level else 0
        settled = idle > 10 + objective.size or (is_level and not slope.any())
        moved = {"walker": x, "slope": slope, "metric": metric, "stride": stride * (1 if taken else 0.95)}
        is_stuck = np.array_equal(x, state["walker"]) and not is_level
        return state | moved | {"idle": idle, "settled": settled, "stalled": settled or is_stuck}


def has_crossed_kink(objective: Any, before: State, after: State) -> bool:
    """Whether the gradient jumped during this step: half way, it is still the old one or already the new."""
    middle = attempt(objective, (before["x"] + after["x"]) / 2)[1]
    first, second = (np.abs(middle - end["grad"]).max() for end in (before, after))
    return bool(min(first, second) < 0.01 * max(first, second))


def _with_penalty(objective: Any, x: np.ndarray, value: float, grad: np.ndarray) -> tuple[float, np.ndarray]:
    """An L1 penalty is just more kinks."""
    return value + objective.kink(x), grad + objective.strengths(objective.penalty.l1) * np.sign(x)


def _unit(v: np.ndarray) -> np.ndarray:
    v = v / (np.abs(v).max() or 1.0)  # so that the norm cannot underflow
    return v / (np.linalg.norm(v) or 1.0)
