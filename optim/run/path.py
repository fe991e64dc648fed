"""The optima of a linear model under many penalties, each found from those before it."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from optim.data.checks import check_number
from optim.methods import ProximalNewton
from optim.methods.search.coordinate import Descent, newcomers, why_not_coordinates
from optim.methods.search.sweeps import MAX_SIZE, minimize_model
from optim.minimize import minimize
from optim.penalties import ElasticNet
from optim.problems.objective import Objective
from optim.result import ConvergenceWarning

Found = Iterator[tuple[np.ndarray, bool]]  # each optimum, and whether it met the tolerance


def penalty_path(problem: Any, x0: Any, *, l1: Any = 0.0, l2: Any = 0.0, tol: float = 1e-6) -> Any:
    """Minimize a `LinearSum` under each of the penalties l1·‖w‖₁ + l2/2·‖w‖², in place of its own.

    `l1` and `l2` are each a number or a list, best from strong to weak. The result is like x0 with one more axis in
    front. A penalty is done once steps in
    single coefficients would change the predictions by less than `tol` times the residuals at x0.

    The method is `CoordinateDescent`, which keeps its working set and curvature from one penalty to the next, and
    starts each where the last two optima point. What does not suit it goes to `minimize`, one penalty at a time.

    >>> import optim
    >>> problem = optim.LinearSum(optim.losses.squared, [[1.0, 0.0], [0.0, 1.0]], [3.0, 0.5])
    >>> penalty_path(problem, np.zeros(2), l1=[2, 1, 0.1]).round(6)
    array([[0. , 0. ],
           [1. , 0. ],
           [2.8, 0.3]])
    """
    check_number("tol", tol, positive=True)
    objective = Objective(problem, x0)
    if not objective.problem.is_linear:
        raise TypeError(f"penalty_path takes a LinearSum, not {type(problem).__name__}")
    strengths = np.column_stack(np.broadcast_arrays(l1, l2)).astype(np.float64)
    if strengths.shape[1] != 2 or not strengths.size or not np.all((strengths >= 0) & (strengths < np.inf)):
        raise ValueError("l1 and l2 must each be a non-negative number or a list of such numbers")
    layout = objective.layout
    x = layout.join(layout.start)
    objective.try_loss(x)

    is_full = not strengths[:, 0].any() and objective.size > MAX_SIZE  # no coefficient is 0, and there are many
    follow = _one_by_one if is_full or why_not_coordinates(objective) else _by_coordinates
    with np.errstate(all="ignore"):
        points, successes = zip(*follow(objective, x, strengths, tol))
    if misses := successes.count(False):
        message = f"The path did not converge at {misses} of its {len(points)} penalties."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    parts = np.hsplit(np.array(points), [layout.start[0].size])
    return layout.build([part.reshape(-1, *like.shape) for part, like in zip(parts, layout.start)])


def _one_by_one(objective: Objective, x: np.ndarray, strengths: np.ndarray, tol: float) -> Found:
    problem: Any = copy.copy(objective.problem)
    method = ProximalNewton(unit_free=True) if problem.loss_shape(objective.layout.start).convex else None
    limit = tol * np.sqrt(abs(objective.value(x))) if method else None
    for l1, l2 in strengths.tolist():
        problem.penalty = ElasticNet(l1, l2)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            result = minimize(problem, objective.unflatten(x), method, tol=limit, record=2, progress=False)
        x = objective.flatten(result.x)
        yield x, result.success


def _by_coordinates(objective: Any, x: np.ndarray, strengths: np.ndarray, tol: float) -> Found:
    problem, size = objective.problem, objective.size
    objective.jit = not problem.is_quadratic and not problem.why_not_compilable(objective.layout, ())
    model = problem.working_set(objective)
    # With few columns, choosing among them would cost more than it saves. So too where one Hessian replaces the rows.
    is_tall = problem.is_quadratic and size <= min(problem.width * problem.n / size, MAX_SIZE)
    takes_all = is_tall or size <= 200 or not strengths[:, 0].any()
    model.add(np.arange(problem.X.shape[1]) if takes_all else newcomers(model, x, np.zeros(size), 0))

    value, slopes = model.slopes(x[model.entries])
    if not np.isfinite(value):
        raise ValueError("the loss is not finite at x0; start inside its domain")
    solver = _Quadratic(model, x, slopes) if problem.is_quadratic else _General(model, x)
    residuals = slopes - slopes.mean(axis=0) * problem.intercept
    tol *= np.sqrt(problem.n * np.sum(residuals**2) / model.typical) or np.sqrt(abs(value))

    # The lasso's path is straight until a coefficient meets 0, and other paths are nearly so. So are their gradients.
    last = now = np.array([x, solver.gradient(x)])
    for (l1, model.l2), reach in zip(strengths.tolist(), _reaches(strengths)):
        last, now = now, now + reach * (now - last)
        (x, grad), has_converged = now, None
        while True:
            if not model.is_whole and (joining := newcomers(model, x, grad, l1)).size:
                model.add(joining)
            elif has_converged is not None:
                break
            has_converged = solver.solve(x, grad, l1, tol)
            grad[:] = solver.gradient(x)
        yield x, has_converged


class _General:
    """Solves on the working set, in place, and gives the loss's gradient in all of x."""

    def __init__(self, model: Any, x: np.ndarray) -> None:
        self.model, self.descent = model, Descent(model, x[model.entries])

    def solve(self, x: np.ndarray, grad: np.ndarray, l1: float, tol: float) -> bool:
        x[self.model.entries], has_converged = self.descent.solve(x[self.model.entries], l1, tol)
        return has_converged

    def gradient(self, x: np.ndarray) -> np.ndarray:
        if self.model.is_whole:  # nobody will ask
            return np.zeros(x.size)
        return self.model.on_every_column(self.model.slopes(x[self.model.entries])[1])


class _Quadratic:
    """The same for least squares, which is its own quadratic model: the slopes at the start give those anywhere."""

    def __init__(self, model: Any, x: np.ndarray, slopes: np.ndarray) -> None:
        v = x[model.entries]
        model.renew(v)
        self.model, self.D, first = model, model.D[0, 0, :, None], model.intercepts
        self.slopes = slopes - self.D * model.scores(v)  # at x = 0
        self.level = -self.slopes.sum(axis=0)[:first] / self.D.sum()  # the best intercept for w = 0
        if first:
            self.slopes += self.D * self.level
        self.grad = model.on_every_column(self.slopes)
        self.has_hessian = model.is_whole and x.size <= MAX_SIZE
        self._follow(x, v[first:])

    def solve(self, x: np.ndarray, grad: np.ndarray, l1: float, tol: float) -> bool:
        entries = self.model.entries[self.model.intercepts :]
        x[entries], has_converged = w, _ = minimize_model(self.model, grad[entries], x[entries], l1, self.model.l2, tol)
        self._follow(x, w)
        return has_converged

    def _follow(self, x: np.ndarray, w: np.ndarray) -> None:
        if self.model.intercepts:
            x[-self.model.k :] = self.level - self.model.root @ (w @ self.model.coupling)

    def gradient(self, x: np.ndarray) -> np.ndarray:
        model = self.model
        if self.has_hessian:  # the rows are not read again
            grad, size = self.grad.copy(), x.size - model.intercepts
            grad[:size] += model.form_gram() @ x[:size]
            return grad
        scores = model.scores(x[model.entries]) - (self.level if model.intercepts else 0)
        return model.on_every_column(self.slopes + self.D * scores)


def _reaches(strengths: np.ndarray) -> Sequence[float]:
    """How much of the last change of the penalty the next one repeats."""
    changes = np.diff(strengths, axis=0)
    shares = np.sum(changes[1:] * changes[:-1], axis=1) / np.sum(changes[:-1] ** 2, axis=1)
    return [0.0, 0.0, *np.clip(np.nan_to_num(shares), 0, 1).tolist()]
