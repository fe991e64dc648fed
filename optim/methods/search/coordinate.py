"""Coordinate descent on a working set, for linear models whose L1 penalty leaves most coefficients at 0."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from optim.methods.search.active_set import allowed_rise, least_subgradient
from optim.methods.search.base import Search, State, attempt
from optim.methods.search.line_search import Line, line_search
from optim.methods.search.sweeps import minimize_model
from optim.penalties import Constraint

MAX_CURVATURES = 2**25  # rows × outputs², which are held at once
_MOST_MODELS = 100
_LEAST_DAMPING = 1e-10


@dataclass(frozen=True)
class CoordinateDescent(Search):
    """Coordinate descent on a working set, as in glmnet (Friedman et al., 2010) and skglm (Bertrand et al., 2022).

    It is for a `LinearSum` with a convex loss, and with an L1 or L2 penalty, both or none. A step chooses the columns
    that are in use and as many again of those that most want to be, and solves the problem on these alone. There the
    loss is replaced by its quadratic model, whose curvature the engine gives, and each coefficient in turn moves to

        wⱼ ← soft(Hⱼⱼwⱼ − gⱼ, l1) / (Hⱼⱼ + l2).

    It holds X in memory, and a sparse X a second time by columns. `penalty_path` runs it over many penalties.

    >>> import optim
    >>> X, y = [[1.0, 0.0], [0.0, 1.0]], [3.0, 0.5]
    >>> problem = optim.LinearSum(optim.losses.squared, X, y, penalty=optim.L1(0.5))
    >>> optim.minimize(problem, np.zeros(2), CoordinateDescent()).x.round(9)
    array([2., 0.])
    """

    _patience = 5

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if reason := why_not_coordinates(objective):
            raise ValueError(f"CoordinateDescent {reason}")

    def honours(self, penalty: Any) -> bool:
        return not isinstance(penalty, Constraint)

    def start(self, objective: Any, x: np.ndarray) -> State:
        return super().start(objective, x) | {"best_value": np.inf, "best_norm": np.inf}

    def advance(self, objective: Any, state: State) -> State:
        with np.errstate(all="ignore"):
            moved = self._step(objective, state)
        return moved if moved["idle"] <= self._patience else state | {"stalled": True}

    def _step(self, objective: Any, state: State) -> State:
        x, l1 = state["x"].copy(), objective.penalty.l1
        model = objective.problem.working_set(objective)
        model.add(newcomers(model, x, state["grad"], l1))
        v = x[model.entries]
        x[model.entries], _ = Descent(model, v).solve(v, l1, tol=0, gain=0.01)
        value, grad = objective.value_and_grad(x)

        total = value + objective.kink(x)
        norm = float(np.linalg.norm(least_subgradient(x, grad, objective.strengths(l1))))
        state = state | {"x": x, "value": value, "grad": grad, "steps": state["steps"] + 1}
        if total + 100 * objective.eps * abs(total) < state["best_value"] or norm < 0.9 * state["best_norm"]:
            return state | {"best_value": min(total, state["best_value"]), "best_norm": norm, "idle": 0}
        return state | {"idle": state["idle"] + 1}


def why_not_coordinates(objective: Any) -> str | None:
    problem = objective.problem
    if not problem.is_linear or isinstance(objective.penalty, Constraint):
        return "needs a LinearSum with no constraint; try Newton, LBFGS or Nesterov"
    if problem.chunked:
        return "holds X in memory, so it cannot run on Dask arrays; try ProximalNewton"
    if problem.n * (k := problem.outputs(objective.size)) ** 2 > MAX_CURVATURES:
        return f"would hold a {k} × {k} curvature for each of {problem.n} rows, which is too much; try ProximalNewton"
    if not problem.loss_shape(objective.layout.start).convex:
        return "needs a loss that is convex and curved, or that states so with losses.Loss; leave the method open"
    return None


def newcomers(model: Any, x: np.ndarray, grad: np.ndarray, l1: float) -> np.ndarray:
    """The columns that are to join: all that are in use and, of those that the penalty cannot hold, the steepest."""
    size = len(model.has_joined) * model.k
    is_used, steepness = x[:size] != 0, np.abs(grad[:size])
    if model.k > 1:
        is_used, steepness = is_used.reshape(-1, model.k).any(axis=1), steepness.reshape(-1, model.k).max(axis=1)
    steepness[is_used] = np.inf
    steepness[model.has_joined] = -1
    wanted = int(np.count_nonzero(steepness > l1))
    if not wanted or not l1:
        return np.flatnonzero(steepness > l1)
    # Those that come next join now, since one call of `add` costs less than many.
    members, used = model.columns.shape[0], int(np.count_nonzero(is_used))
    most = int(np.count_nonzero(steepness == np.inf)) + max(used, 100)
    count = min(max(wanted, members // 10, 20), most, len(steepness) - members)
    return np.sort(np.argpartition(-steepness, count - 1)[:count])


class Descent:
    """Newton's steps on a `WorkingSet`, each found by sweeps. A curvature is kept for as long as it serves."""

    def __init__(self, model: Any, v: np.ndarray) -> None:
        self.model, self.is_stale = model, False
        self.damping = 0.0 if model.is_quadratic else _LEAST_DAMPING
        model.renew(v, self.damping)

    def solve(self, v: np.ndarray, l1: float, tol: float, gain: float = 0.0) -> tuple[np.ndarray, bool]:
        """Go from v until the distance is below `tol`, or `gain` times what it was. Also says whether it got there."""
        model, first = self.model, self.model.intercepts
        strengths = np.where(np.arange(v.size) < first, 0.0, l1)
        value, grad = model.value_and_grad(v)
        state: Any = {"x": v, "value": value, "grad": grad, "noise": 0.0}
        before = np.inf
        for _ in range(_MOST_MODELS):
            v, grad = state["x"], state["grad"]
            if self.is_stale:
                model.renew(v, self.damping)
            # The gradient as it will be once the intercept has moved, and a diagonal Newton step's length.
            level = grad[:first] @ model.root[:first]
            w, slope = v[first:], grad[first:] - model.coupling @ level
            least = least_subgradient(w, slope, strengths[first:])
            distance = np.sqrt(level @ level + least @ (least / (model.diagonal + model.l2)))
            tol, gain = max(tol, gain * distance), 0.0
            is_fresh, self.is_stale = self.is_stale, False
            if distance <= tol:
                return v, True
            if distance > 0.2 * before and not (is_fresh or model.is_quadratic):
                self.is_stale = True
                continue

            accuracy = 0.3 * (tol if model.is_quadratic else max(tol, 0.05 * distance))
            step = minimize_model(model, slope - model.l2 * w, w, l1, model.l2, accuracy)[0] - w
            step = np.append(-model.root[:first] @ (level + step @ model.coupling), step)
            moved = _search(model, state, step, strengths)
            if moved is None and (is_fresh or model.is_quadratic):
                return v, bool(distance**2 <= model.eps**0.75 * abs(state["value"]))  # all that is left is rounding
            state, before, t = moved or state, distance, moved["t"] if moved else 0.5
            if not model.is_quadratic:  # where few rows are curved, as far out in Huber's loss, steps are too long
                self.is_stale = t < 1
                self.damping = min(max(self.damping / t / 10, _LEAST_DAMPING), 1)
        return state["x"], False


def _search(model: Any, state: State, step: np.ndarray, l1: np.ndarray) -> State | None:
    """The whole step if it helps. Else the lowest point on the way: in Huber's loss, that is where a row bends."""
    x, grad = state["x"], state["grad"]
    value, slopes = attempt(model, x + step)
    allowed, rise = allowed_rise(x, grad, l1)(step, 1), value - state["value"]
    if abs(rise - allowed) <= 1000 * model.eps * abs(value):  # lost in rounding, which the slopes outlast
        rise = (grad + slopes) @ step / 2
    if rise <= allowed:
        return state | {"x": x + step, "value": value, "grad": slopes, "t": 1}

    def with_kink(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = model.value_and_grad(point)
        return value + l1 @ np.abs(point), grad + l1 * np.sign(point)

    origin = state | {"value": state["value"] + l1 @ np.abs(x), "grad": grad + l1 * np.sign(np.where(x, x, step))}
    moved = line_search(SimpleNamespace(value_and_grad=with_kink, eps=model.eps), origin, Line(step, flatter=0.01))
    if moved is None:
        return None
    return moved | {"value": moved["value"] - l1 @ np.abs(moved["x"]), "grad": moved["grad"] - l1 * np.sign(moved["x"])}
