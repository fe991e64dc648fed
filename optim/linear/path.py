"""The optima of a linear model under many penalties, each found from those before it.

The lasso's path is straight until a coefficient meets 0, and other paths are nearly so. So each search starts where
the last two optima point.
"""

import copy
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from optim.data.checks import check_number
from optim.leaves import Tree
from optim.linear import lasso
from optim.linear.methods import MOST_MODELS, ProximalNewton, why_not_coordinates
from optim.linear.newton import Solver
from optim.linear.passes import Passes
from optim.linear.problem import LinearSum
from optim.methods.search.state import Iterate, evaluate
from optim.minimize import minimize
from optim.penalties import ElasticNet
from optim.problems.objective import Objective
from optim.result import ConvergenceWarning

Found = Iterator[tuple[np.ndarray, bool]]  # each optimum, and whether it met the tolerance

_ALL_COLUMNS = 500  # in least squares, sweeping so many coefficients costs less than choosing among them


def penalty_path(problem: LinearSum, x0: Tree, *, l1: ArrayLike = 0.0, l2: ArrayLike = 0.0, tol: float = 1e-6) -> Tree:
    """Minimize a `LinearSum` under each of the penalties l1·‖w‖₁ + l2/2·‖w‖², in place of its own.

    `l1` and `l2` are each a number or a list, best from strong to weak. The result is like x0 with one more axis in
    front. A penalty is done once steps in single coefficients would change the predictions by less than `tol` times
    the residuals at x0.

    The method is `CoordinateDescent`, which keeps its working set and curvature from one penalty to the next. Three
    kinds of problem take a call of `minimize` for each penalty instead: L2 alone on more than 3,000 coefficients, what
    `CoordinateDescent` has no room for, and a loss with kinks or without convexity, which is much slower.

    >>> import optim
    >>> problem = optim.LinearSum(optim.losses.squared, [[1.0, 0.0], [0.0, 1.0]], [3.0, 0.5])
    >>> penalty_path(problem, np.zeros(2), l1=[2, 1, 0.1]).round(6)
    array([[0. , 0. ],
           [1. , 0. ],
           [2.8, 0.3]])
    """
    check_number("tol", tol, positive=True)
    if not isinstance(problem, LinearSum):
        raise TypeError(f"penalty_path takes a LinearSum, not {type(problem).__name__}")
    strengths = np.column_stack(np.broadcast_arrays(l1, l2)).astype(np.float64)
    if strengths.shape[1] != 2 or not strengths.size or not np.all((strengths >= 0) & (strengths < np.inf)):
        raise ValueError("l1 and l2 must each be a non-negative number or a list of such numbers")
    objective = Objective(problem, x0)
    layout = objective.layout
    x = layout.join(layout.start)
    if problem.stated is None:
        problem = problem.in_blocks(layout, problem.survey(layout))

    is_full = not strengths[:, 0].any() and objective.size > lasso.MAX_SIZE  # no coefficient is 0, and there are many
    with np.errstate(all="ignore"):
        if is_full or why_not_coordinates(objective):
            found = _one_by_one(problem, objective, x, strengths, tol)
        else:
            found = _by_sweeps(Passes(problem, layout.start[0].shape[1:], "auto", by_columns=True), x, strengths, tol)
        points, successes = zip(*found)
    if misses := successes.count(False):
        message = f"The path did not converge at {misses} of its {len(points)} penalties."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    parts = np.hsplit(np.array(points), [layout.start[0].size])
    return layout.build([part.reshape(-1, *like.shape) for part, like in zip(parts, layout.start)])


def _one_by_one(problem: LinearSum, objective: Objective, x: np.ndarray, strengths: np.ndarray, tol: float) -> Found:
    problem = copy.copy(problem)
    method = ProximalNewton(unit_free=True) if problem.loss_shape(objective.layout.start).convex else None
    limit = tol * np.sqrt(abs(objective.value(x))) if method else None
    for l1, l2 in strengths.tolist():
        problem.penalty = ElasticNet(l1, l2)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            result = minimize(problem, objective.unflatten(x), method, tol=limit, record=2, progress=False)
        x = objective.flatten(result.x)
        yield x, result.success


def _by_sweeps(passes: Passes, x: np.ndarray, strengths: np.ndarray, tol: float) -> Found:
    start = Iterate(x, *passes.value_and_grad(x))
    if not np.isfinite(start.value):
        raise ValueError("the loss is not finite at x0; start inside its domain")
    tol *= _residual_size(passes, x) or np.sqrt(abs(start.value))
    if not passes.is_quadratic:
        return _by_newton(passes, start, strengths, tol)
    sweep_by_columns = passes.n * passes.problem.width * (lasso.ENTRY_COST if passes.problem.sparse else 1)
    takes_all = passes.size <= min(max(_ALL_COLUMNS, sweep_by_columns**0.5), lasso.MAX_SIZE)
    return (_on_hessian if takes_all else _on_working_set)(passes, start, strengths, tol)


def _by_newton(passes: Passes, start: Iterate, strengths: np.ndarray, tol: float) -> Found:
    """The outer loop at each penalty, with the memory that the last one left."""
    is_coefficient = np.arange(passes.size) < passes.d * passes.k
    solver = Solver(passes, strengths[0, 0] * is_coefficient, strengths[0, 1], tol, by_sweeps=True)
    at, memory = solver.start(start.x)
    last = at.x
    for (l1, l2), reach in zip(strengths.tolist(), _reaches(strengths)):
        solver.penalize(l1 * is_coefficient, l2)
        ahead = evaluate(solver, at.x + reach * (at.x - last))
        last, at = at.x, ahead if np.isfinite(ahead.value) else evaluate(solver, at.x)
        at, memory = solver.solve(at, solver.aimed(at, memory), MOST_MODELS)
        is_close = memory.aim.decrement <= tol  # then the rest of the way needs no line search
        yield at.x + memory.aim.direction if is_close else at.x, solver.has_converged(at, memory)


def _on_working_set(passes: Passes, start: Iterate, strengths: np.ndarray, tol: float) -> Found:
    """Least squares is its own quadratic model, so it needs only the inner solver, and its gradient is linear in x."""
    is_coefficient = np.arange(passes.size) < passes.d * passes.k
    columns = lasso.newcomers(passes, np.arange(0), start.x, start.grad, strengths[0, 0] * is_coefficient)
    model = lasso.working_set(passes, start.x, columns, 0.0, may_sweep=True)
    last = now = np.array([start.x, start.grad])
    for (strength, l2), reach in zip(strengths.tolist(), _reaches(strengths)):
        last, now = now, now + reach * (now - last)
        (x, grad), l1, is_solved = now, strength * is_coefficient, False
        for _ in range(MOST_MODELS):
            joining = lasso.newcomers(passes, model.columns, x, grad, l1)
            if joining.size:
                model = lasso.extended(passes, model, joining, may_sweep=True)
            elif is_solved:
                break
            aim = lasso.aim(passes, model, x, grad + l2 * is_coefficient * x if l2 else grad, l1, l2, tol)
            x += aim.direction
            grad[:] = start.grad + passes.hessian_times(x, x - start.x)
            # Where sweeps crawl, an exact solution takes over, but only within the size of a Hessian.
            is_solved = model.diagonal.size <= lasso.MAX_SIZE or aim.decrement <= tol
        yield x, is_solved


def _on_hessian(passes: Passes, start: Iterate, strengths: np.ndarray, tol: float) -> Found:
    """The same with the Hessian of all columns, after which the rows are not read again."""
    size = passes.d * passes.k
    gram = lasso.form_gram(passes, start.x, np.arange(passes.d))
    w0, b0 = start.x[:size], start.x[size:]
    level = start.grad[size:] @ gram.root
    slope_at_zero = start.grad[:size] - gram.coupling @ level - gram.hessian @ w0
    ws, ones = np.empty((len(strengths), size)), np.ones(size)
    last = now = w0
    for i, ((l1, l2), reach) in enumerate(zip(strengths.tolist(), _reaches(strengths))):
        w = now + reach * (now - last)
        slope = slope_at_zero + gram.hessian @ w + l2 * w
        ws[i] = w + gram.minimize(passes, slope, w, l1 * ones, l2, tol)
        last, now = now, ws[i]
    bs = b0 - (level + (ws - w0) @ gram.coupling) @ gram.root.T
    return ((x, True) for x in np.hstack([ws, bs]))


def _residual_size(passes: Passes, x: np.ndarray) -> float:
    """The decrement of a model that could move each row's scores freely, apart from their mean."""
    assert passes.held is not None
    block, x = passes.held, x.reshape(-1, passes.k)
    slopes = block.slopes(x)[1]
    residuals = slopes - block.weights[:, None] * slopes.sum(axis=0) / passes.n * passes.intercept
    curvature = block.curvature_diagonals(x).sum() / (passes.n * passes.k)
    usual = passes.loss.greatest_curvature or curvature or 1.0
    return float(np.sqrt(np.sum(residuals**2) / passes.n / (curvature if curvature > 1e-3 * usual else usual)))


def _reaches(strengths: np.ndarray) -> list[float]:
    """How much of the last change of the penalty the next one repeats."""
    changes = np.diff(strengths, axis=0)
    shares = np.sum(changes[1:] * changes[:-1], axis=1) / np.sum(changes[:-1] ** 2, axis=1)
    return [0.0, 0.0, *np.clip(np.nan_to_num(shares), 0, 1).tolist()]
