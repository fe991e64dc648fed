"""Proximal gradient steps whose size is found by trial, for problems whose smoothness is not known."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from optim.methods.first_order.descent import Nesterov
from optim.methods.search.base import Search, State, attempt

_TRIALS = 200  # halvings or doublings of the step, enough to cross any sensible range of scales


@dataclass(frozen=True)
class Backtracking(Search):
    """x ← prox(y − t∇f(y)), halving t until f lies below its quadratic model (Beck and Teboulle, 2009).

    This is what `GD(None)` runs, with y = x, and `Nesterov(None)`, which supplies the `inertia`. With `restart`,
    the inertia is dropped whenever it points uphill (O'Donoghue and Candès, 2015), which gives the
    accelerated linear rate without knowing μ.
    """

    inertia: Nesterov | None = None
    restart: bool = False
    proximal: ClassVar[bool] = True

    def start(self, objective: Any, x: np.ndarray) -> State:
        return super().start(objective, x) | {"previous": x, "t": 0.0, "k": 0}

    def advance(self, objective: Any, state: State) -> State:
        with np.errstate(all="ignore"):
            return self._step(objective, state) or state | {"stalled": True}

    def _step(self, objective: Any, state: State) -> State | None:
        here = {key: state[key] for key in ("x", "value", "grad")}
        base = self._look_ahead(objective, state) or here
        # Nesterov's rate is proved for steps that never grow. The others let the step follow the local curvature.
        growth = 2.0 if self.inertia is None else 1.1 if self.restart else 1.0
        t = state["t"] * growth or _first_step(objective, base)
        for _ in range(_TRIALS):
            if (new := _try_step(objective, base, t)) is not None:
                break
            t /= 2
        if new is None or (base is here and np.array_equal(new["x"], state["x"])):
            return None if base is here else state | {"k": 0}
        uphill = self.restart and (base["x"] - new["x"]) @ (new["x"] - state["x"]) > 0
        return state | new | {"previous": state["x"], "t": t, "k": 0 if uphill else state["k"] + 1}

    def _look_ahead(self, objective: Any, state: State) -> State | None:
        if self.inertia is None or state["k"] == 0 or np.array_equal(state["x"], state["previous"]):
            return None
        beta = self.inertia.inertia(state["t"], state["k"]).item()
        return _evaluate(objective, state["x"] + beta * (state["x"] - state["previous"]))


def _evaluate(objective: Any, x: np.ndarray) -> State | None:
    value, grad = attempt(objective, x)
    return {"x": x, "value": value, "grad": grad} if np.isfinite(value) and np.isfinite(grad).all() else None


def _try_step(objective: Any, base: State, t: float) -> State | None:
    """The point that a step of size t leads to, if the curvature on the way is at most 1/t."""
    new = _evaluate(objective, objective.prox(base["x"] - t * base["grad"], t))
    if new is None:
        return None
    move = new["x"] - base["x"]
    allowed = move @ move / (2 * t)
    excess = new["value"] - base["value"] - base["grad"] @ move
    rounding = 1000 * objective.eps * abs(base["value"])
    if abs(excess - allowed) <= rounding:  # the values cannot tell, but the gradients still can
        excess = (new["grad"] - base["grad"]) @ move / 2
    return new if excess <= allowed else None


def _first_step(objective: Any, base: State) -> float:
    """A step that is about to be too long, so that halving it finds one of at least 1/(2L)."""
    t, reached = 1.0, None
    for _ in range(_TRIALS):
        new = _try_step(objective, base, 2 * t)
        # Stop also where longer steps change nothing, because a wall or a kink holds the point.
        if new is None or (reached is not None and np.array_equal(new["x"], reached) and not objective.penalty.smooth):
            break
        t, reached = 2 * t, new["x"]
    return t
