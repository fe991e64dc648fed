"""A Newton method for linear models that takes an L1 penalty, and forms a Hessian only when it pays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from optim.methods.search.active_set import allowed_rise, kink_change, lasso_step, least_subgradient
from optim.methods.search.base import Search, State
from optim.methods.search.conjugate import conjugate_steps
from optim.methods.search.curvature import divide_by_moments, divide_by_pooled, inverse_root, pooled_axes, softmax_root
from optim.methods.search.line_search import Line, line_search
from optim.methods.search.quasi_newton import inverse_hessian_times
from optim.penalties import Constraint

MAX_SIZE = 3000  # the side of the largest Hessian that is formed
_CHEAP = 15  # a Hessian that costs no more than this many gradients is formed before the first step
_MEMORY = 10  # pairs that L-BFGS keeps


@dataclass(frozen=True)
class ProximalNewton(Search):
    """Minimize a quadratic model plus the L1 penalty at each step (Lee, Sun and Saunders, 2014).

    It is for a `LinearSum` with a convex loss, and is what the linear estimators use by default. The model's
    curvature is the Hessian H in the coefficients that the penalty does not hold at 0. H is renewed once the steps
    since the last one have cost as much as a new one would. In between, and beyond 3,000 coefficients, where only
    its diagonal is formed, L-BFGS corrects it, within an orthant if there is an L1 penalty (Andrew and Gao, 2007), and
    in least squares by conjugate gradients. Many outputs share one Hessian for as long as that is cheaper.

    The steps do not depend on the units of the columns. With `unit_free`, neither does `tol`: it then bounds the
    Newton decrement √(gᵀH⁻¹g), which is also the result's `grad_norm`. Among several optima the method finds the
    shortest, if H is formed.

    >>> import optim
    >>> X, y = [[1.0, 0.0], [0.0, 1.0]], [3.0, 0.5]
    >>> problem = optim.LinearSum(optim.losses.squared, X, y, penalty=optim.L1(0.5))
    >>> optim.minimize(problem, np.zeros(2), ProximalNewton()).x.round(9)
    array([2., 0.])
    """

    unit_free: bool = False

    _patience = 10

    def own_norm(self, state: State) -> float | None:
        return state.get("decrement") if self.unit_free else None

    def check(self, objective: Any, batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if not objective.problem.is_linear or isinstance(objective.penalty, Constraint):
            raise ValueError("ProximalNewton needs a LinearSum with no constraint; try Newton, LBFGS or Nesterov")

    def honours(self, penalty: Any) -> bool:
        return not isinstance(penalty, Constraint)

    def start(self, objective: Any, x: np.ndarray) -> State:
        if _is_softmax(objective) and not objective.penalty.l1:
            # Adding a number to every class changes no probability, so the optimum is where the classes sum to 0.
            by_class = x.reshape(-1, _outputs(objective))
            x = (by_class - by_class.mean(axis=1, keepdims=True)).ravel()
        state = super().start(objective, x) | {"pairs": [], "age": 0, "spent": 0, "measured": 0.0, "best_value": np.inf}
        if state["stalled"]:
            return state
        with np.errstate(all="ignore"):
            price = _price(objective, state)
            full = price <= _CHEAP or (price < np.inf and _is_wide(objective))
            return _aim(objective, _renew(objective, state, full))

    def advance(self, objective: Any, state: State) -> State:
        with np.errstate(all="ignore"):
            moved = self._step(objective, state)
            if moved is not None and moved["idle"] <= self._patience + moved["steps"] // 4:
                return moved
            if state["age"] == 0:
                return state | {"stalled": True}
            # Before giving up, try the best curvature that can be had.
            fresh: State = state | {"pairs": [], "idle": self._patience + state["steps"] // 4}
            return _aim(objective, _renew(objective, fresh, _price(objective, state) < np.inf))

    def _step(self, objective: Any, state: State) -> State | None:
        if objective.problem.is_quadratic and not objective.penalty.l1 and "root" not in state["curvature"]:
            moved = conjugate_steps(objective, state, _divider(objective, state["curvature"]))
        else:
            moved = _quasi_newton_step(objective, state)
        if moved is None:
            return None
        moved |= {key: moved[key] + 1 for key in ("steps", "age", "spent")}
        if state.get("is_straight"):  # the step ended where another row bends
            moved = _aim(objective, _renew(objective, moved, True))
        elif moved["decrement"] > 0.2 * state["decrement"]:  # slow progress: better curvature may be worth its price
            full = moved["spent"] >= _price(objective, moved)
            if full or (_is_stale(objective, moved) and not _has_hessian(objective, moved)):
                moved = _aim(objective, _renew(objective, moved, full))

        value, norm = moved["value"] + objective.kink(moved["x"]), moved["decrement"]
        if value + 100 * objective.eps * abs(value) < state["best_value"] or norm < 0.9 * state["best_norm"]:
            return moved | {"best_value": min(value, state["best_value"]), "best_norm": norm, "idle": 0}
        return moved | {"idle": state["idle"] + 1}


def _quasi_newton_step(objective: Any, state: State) -> State | None:
    moved = line_search(objective, state, _line(objective, state))
    if moved is None:
        return None
    pairs = [*state["pairs"], (moved["x"] - state["x"], moved["grad"] - state["grad"])][-_MEMORY:]
    return _aim(objective, moved | {"pairs": pairs})


def _is_stale(objective: Any, state: State) -> bool:
    """Whether D may have changed much. It settles as the run converges, and in least squares it is constant."""
    return not objective.problem.is_quadratic and state["age"] >= max(5, 0.7 * state["steps"])


def _is_softmax(objective: Any) -> bool:
    return bool(objective.problem.stated and objective.problem.stated.shift_invariant) and _outputs(objective) > 1


def _outputs(objective: Any) -> int:
    return objective.problem.outputs(objective.size)


def _free(objective: Any, state: State) -> np.ndarray:
    """The entries of x that the L1 penalty does not hold at 0."""
    if not objective.penalty.l1:
        return np.arange(objective.size)
    l1 = objective.strengths(objective.penalty.l1)
    return np.flatnonzero((state["x"] != 0) | (np.abs(state["grad"]) >= l1))


def _is_wide(objective: Any) -> bool:
    """Whether this is a lasso on few rows: its optimum has few nonzeros, and first-order steps find them slowly."""
    rows, columns = objective.problem.X.shape
    return objective.penalty.l1 > 0 and rows < columns and 2 * rows <= MAX_SIZE


def _working_set(objective: Any, state: State) -> np.ndarray:
    """The entries that a Hessian must cover: the free ones, of which a wide problem admits the steepest first."""
    free = _free(objective, state)
    if not _is_wide(objective):
        return free
    is_zero = (state["x"][free] == 0) & (objective.strengths(1)[free] > 0)
    zeros, others = free[is_zero], free[~is_zero]
    steepest = zeros[np.argsort(-np.abs(state["grad"][zeros]))[: max(others.size // 2, 100)]]
    return np.union1d(others, steepest)


def _has_hessian(objective: Any, state: State) -> bool:
    """Whether the state holds a Hessian that covers the working set."""
    entries = state["curvature"].get("entries")
    return entries is not None and bool(np.isin(_working_set(objective, state), entries, kind="table").all())


def _price(objective: Any, state: State) -> float:
    """About how many gradients cost as much as forming and solving with a Hessian. Times are in nanoseconds."""
    problem, k, free = objective.problem, _outputs(objective), _working_set(objective, state)
    if free.size > MAX_SIZE or (columns := np.count_nonzero(np.diff(free // k, prepend=-1))) * k > MAX_SIZE:
        return np.inf
    products = problem.n * (min(columns**2 / 15, 10 * problem.width**2) + 300) * k**2
    return (products + free.size**3 / (2 if objective.penalty.l1 else 10)) / _gradient_time(objective) + k


def _may_pool(objective: Any, state: State) -> bool:
    """Whether there are several outputs, and a Hessian that they share is cheap or has been paid for."""
    problem, d = objective.problem, objective.problem.X.shape[1]
    if _outputs(objective) == 1 or objective.penalty.l1 or d > MAX_SIZE:
        return False
    products = problem.n * (10 * problem.width**2 if problem.sparse else d**2 / 30)
    return products + d**3 / 4 <= max(_CHEAP, state["spent"]) * _gradient_time(objective)


def _gradient_time(objective: Any) -> float:
    problem, k = objective.problem, _outputs(objective)
    each_entry = 2 * (1 + k / 4) if problem.sparse else 0.5 + k / 10
    return 1e6 + problem.n * (problem.width * each_entry + 15 + 5 * k)


def _renew(objective: Any, state: State, full: bool) -> State:
    """The state with the curvature at its x: the whole Hessian in the free entries, a pooled one, or the diagonal."""
    x, penalty = state["x"], objective.penalty
    if not full:
        pooled = None
        if _may_pool(objective, state):
            pooled = pooled_axes(objective.problem.pooled_moments(objective, x), penalty.l2)
            if pooled is None and _price(objective, state) < np.inf:  # of many optima, H finds the shortest
                return _renew(objective, state, True)
        return state | {"curvature": pooled or objective.problem.column_moments(objective, x), "age": 0}
    entries = _working_set(objective, state)
    if penalty.l1 and objective.size <= 256:
        entries = np.arange(objective.size)  # so that entries can leave 0 without a new Hessian
    hessian = objective.problem.hessian_block(objective, x, entries)
    if penalty.l1:
        curvature = {"hessian": hessian}
    else:
        hvp, k = partial(objective.hvp, x), _outputs(objective)
        root, flat = softmax_root(hessian, hvp, k) if _is_softmax(objective) else inverse_root(hessian, hvp)
        curvature = {"root": root, "flat": flat}
    return state | {"curvature": curvature | {"entries": entries}, "pairs": [], "age": 0, "spent": 0}


def _aim(objective: Any, state: State) -> State:
    """The state with the direction of its next step, and the Newton decrement."""
    x, grad, curvature = state["x"], state["grad"], state["curvature"]
    l1 = objective.strengths(objective.penalty.l1)
    direction, is_straight = np.zeros_like(x), False
    if "hessian" in curvature:
        if not _has_hessian(objective, state):
            return _aim(objective, _renew(objective, state, _price(objective, state) < np.inf))
        entries = curvature["entries"]
        direction[entries] = lasso_step(curvature["hessian"], grad[entries], x[entries], l1[entries])
        squared = -np.sum(grad * direction + kink_change(x, direction, l1))  # the decrease that the model promises
    elif "root" in curvature:
        root, flat = curvature["root"], curvature["flat"]
        direction = -_two_loops(grad, state["pairs"], lambda v: root @ (v @ root))
        squared = -grad @ direction
        slopes = grad @ flat
        if is_straight := bool(slopes @ slopes > 1e-13 * abs(state["value"])):  # like Huber's loss, far out
            direction, squared = direction - 1e6 * flat @ slopes, squared + slopes @ slopes
        elif flat.size:  # the objective is indifferent to these directions, so use them to keep the coefficients short
            w = objective.strengths(1) > 0
            direction -= flat @ np.linalg.lstsq(flat[w], (x + direction)[w], rcond=1e-7)[0]
    elif not objective.penalty.l1:
        direction = -_two_loops(grad, state["pairs"], _divider(objective, curvature))
        squared = -grad @ direction
    else:
        least, free = least_subgradient(x, grad, l1), (x != 0) | (np.abs(grad) >= l1)
        pairs = state["pairs"] if free.all() else [(s * free, y * free) for s, y in state["pairs"]]
        direction = -_two_loops(least, pairs, partial(divide_by_moments, curvature, free=free))
        direction[(l1 > 0) & (x == 0) & (direction * least >= 0)] = 0
        squared = -least @ direction
    return state | {"direction": direction, "decrement": float(np.sqrt(abs(squared))), "is_straight": is_straight}


def _divider(objective: Any, curvature: State) -> Callable[[np.ndarray], np.ndarray]:
    """The inverse of a pooled or a diagonal Hessian."""
    if "axes" in curvature:
        return partial(divide_by_pooled, curvature, _is_softmax(objective))
    return partial(divide_by_moments, curvature)


def _two_loops(v: np.ndarray, pairs: list[Any], inverse: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """An inverse Hessian times v, after rescaling it and a BFGS update for each step s and change of gradient y."""
    pairs = [(s, y, curvature) for s, y in pairs if (curvature := s @ y) > 0]
    scale = next((curvature / (y @ inverse(y) or curvature) for _, y, curvature in pairs[-1:]), 1.0)
    return inverse_hessian_times(v, pairs, lambda v: scale * inverse(v))


def _line(objective: Any, state: State) -> Line:
    """Where to search for the next point."""
    x, l1 = state["x"], objective.strengths(objective.penalty.l1)
    if state.get("is_straight"):  # the model gives no length, so go to the lowest point
        return Line(state["direction"], flatter=1e-3)
    in_orthant = lambda new, t: np.where((l1 > 0) & (new * x < 0), 0.0, new)  # a diagonal model knows of no other
    bend = in_orthant if "diagonal" in state["curvature"] else None
    return Line(state["direction"], bend, allowed_rise(x, state["grad"], l1))
