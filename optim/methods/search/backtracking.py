"""Proximal gradient steps whose size is found by trial, for problems whose smoothness is not known."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from optim.methods.first_order.descent import Nesterov
from optim.methods.search.base import ENDLESS, SearchMethod
from optim.methods.search.control import Array
from optim.methods.search.line_search import TRIALS, Trial
from optim.methods.search.state import MOVED, RETRY, STUCK, Iterate, Move, SearchState, evaluate
from optim.penalties import Penalty

if TYPE_CHECKING:
    from optim.problems.objective import Objective

_DOUBLINGS = 200  # of the first step: enough to cross any sensible range of scales


class Momentum(NamedTuple):
    """The memory of a backtracking search."""

    previous: Array  # the x before this one
    t: float  # the last step size, or 0 at first
    k: int  # steps since the inertia was last dropped


@dataclass(frozen=True)
class Backtracking(SearchMethod[Momentum]):
    """x ← prox(y − t∇f(y)), halving t until f lies below its quadratic model (Beck and Teboulle, 2009).

    This is what `GD(None)` runs, with y = x, and `Nesterov(None)`, which supplies the `inertia`. With `restart`,
    the inertia is dropped whenever it points uphill (O'Donoghue and Candès, 2015), which gives the
    accelerated linear rate without knowing μ. It takes every penalty.

    >>> import optim
    >>> problem = optim.LeastSquares(lambda x: x - np.array([0.9, 0.5, -1.0]), penalty=optim.Simplex())
    >>> optim.minimize(problem, np.zeros(3), Backtracking(optim.Nesterov(), restart=True)).x.round(6)
    array([0.7, 0.3, 0. ])
    """

    inertia: Nesterov | None = None
    restart: bool = False

    patience = ENDLESS

    def honours(self, penalty: Penalty) -> bool:
        return True

    def start(self, objective: "Objective", x: Array) -> tuple[Iterate, Momentum]:
        return Iterate(x, *objective.value_and_grad(x)), Momentum(x, 0.0, 0)

    def move(self, objective: "Objective", state: SearchState[Momentum]) -> Move[Momentum]:
        at, memory = state.at, state.memory
        base = self._look_ahead(objective, at, memory)
        # Nesterov's rate is proved for steps that never grow. The others let the step follow the local curvature.
        growth = 2.0 if self.inertia is None else 1.1 if self.restart else 1.0
        found = _descend(objective, base, memory.t * growth) if memory.t else _first_descent(objective, base)
        if found is None:
            return Move(at, memory._replace(k=0), STUCK if base is at else RETRY)
        is_uphill = self.restart and (base.x - found.at.x) @ (found.at.x - at.x) > 0
        return Move(found.at, Momentum(at.x, float(found.t), 0 if is_uphill else memory.k + 1), MOVED)

    def _look_ahead(self, objective: "Objective", at: Iterate, memory: Momentum) -> Iterate:
        if self.inertia is None or memory.k == 0:
            return at
        y = at.x + self.inertia.inertia(memory.t, memory.k).item() * (at.x - memory.previous)
        ahead = evaluate(objective, objective.inside(y))  # f may be undefined outside a constraint
        return ahead if ahead.is_finite() else at

    def restored(self, objective: "Objective", saved: Any) -> Momentum:
        return Momentum(*saved)


def _descend(objective: "Objective", base: Iterate, t: float) -> Trial | None:
    """A step of at most t, short enough that the curvature on the way is at most its inverse."""
    for _ in range(TRIALS):
        x = objective.prox(base.x - t * base.grad, t)
        move = x - base.x
        if not move.any():
            break
        new = evaluate(objective, x)
        allowed = base.grad @ move + move @ move / (2 * t)
        rise = new.value - base.value
        if abs(rise - allowed) <= objective.eps**0.5 * abs(base.value):  # rounding could decide, so the slopes do
            rise = (base.grad + new.grad) @ move / 2
        if new.is_finite() and rise <= allowed:
            return Trial(np.float64(t), new)
        t /= 2
    return None


def _first_descent(objective: "Objective", base: Iterate) -> Trial | None:
    """A step that is about to be too long, and so is at least 1/(2L). The first guess moves x by about its size."""
    guess = (np.abs(base.x).max() or 1.0) / (np.abs(base.grad).max() or 1.0)
    found = _descend(objective, base, 2.0 ** np.round(np.log2(guess)))
    for _ in range(_DOUBLINGS):
        longer = found and _descend(objective, base, 2 * found.t)
        # Stop also where longer steps change nothing, because a wall or a kink holds the point.
        if not (found and longer) or longer.t <= found.t or np.array_equal(longer.at.x, found.at.x):
            break
        found = longer
    return found
