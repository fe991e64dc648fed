"""Proximal gradient steps whose size is found by trial, for problems whose smoothness is not known."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from optim.methods.first_order.descent import Nesterov
from optim.methods.search.base import Search, State, attempt
from optim.methods.search.line_search import Line, line_search


@dataclass(frozen=True)
class Backtracking(Search):
    """x ← prox(y − t∇f(y)), halving t until f lies below its quadratic model (Beck and Teboulle, 2009).

    This is what `GD(None)` runs, with y = x, and `Nesterov(None)`, which supplies the `inertia`. With `restart`,
    the inertia is dropped whenever it points uphill (O'Donoghue and Candès, 2015), which gives the
    accelerated linear rate without knowing μ.
    """

    inertia: Nesterov | None = None
    restart: bool = False
    saved_as = "Backtracking"

    def honours(self, penalty: Any) -> bool:
        return True

    def start(self, objective: Any, x: np.ndarray) -> State:
        return super().start(objective, x) | {"previous": x, "t": 0.0, "k": 0}

    @np.errstate(all="ignore")
    def advance(self, objective: Any, state: State) -> State:
        return self._step(objective, state) or state | {"stalled": True}

    def _step(self, objective: Any, state: State) -> State | None:
        base = self._look_ahead(objective, state)
        # Nesterov's rate is proved for steps that never grow. The others let the step follow the local curvature.
        growth = 2.0 if self.inertia is None else 1.1 if self.restart else 1.0
        new = _descend(objective, base, state["t"] * growth) if state["t"] else _first_descent(objective, base)
        if new is None:
            return None if base is state else state | {"k": 0}
        uphill = self.restart and (base["x"] - new["x"]) @ (new["x"] - state["x"]) > 0
        return new | {"previous": state["x"], "k": 0 if uphill else state["k"] + 1}

    def _look_ahead(self, objective: Any, state: State) -> State:
        if self.inertia is None or state["k"] == 0:
            return state
        y = state["x"] + self.inertia.inertia(state["t"], state["k"]).item() * (state["x"] - state["previous"])
        y = objective.prox(y, 0.0)  # f may be undefined outside a constraint
        value, grad = attempt(objective, y)
        return state | {"x": y, "value": value, "grad": grad} if np.isfinite(value + grad.sum()) else state


def _descend(objective: Any, base: State, first: float) -> State | None:
    """A step of at most `first`, short enough that the curvature on the way is at most 1/t."""
    model = lambda move, t: base["grad"] @ move + move @ move / (2 * t)
    return line_search(objective, base, Line(-base["grad"], objective.prox, model, first))


def _first_descent(objective: Any, base: State) -> State | None:
    """A step that is about to be too long, and so is at least 1/(2L). The first guess moves x by about its size."""
    guess = (np.abs(base["x"]).max() or 1.0) / (np.abs(base["grad"]).max() or 1.0)
    new = _descend(objective, base, 2.0 ** np.round(np.log2(guess)))
    for _ in range(200):  # doublings, enough to cross any sensible range of scales
        longer = new and _descend(objective, base, 2 * new["t"])
        # Stop also where longer steps change nothing, because a wall or a kink holds the point.
        if not (new and longer) or longer["t"] <= new["t"] or np.array_equal(longer["x"], new["x"]):
            break
        new = longer
    return new
