"""`summary`: which covariance suits a fit, and when no table can be trusted."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from optim.inference.checks import count_rows, sampled_problem
from optim.inference.optimum import Optimum, free_parameters, is_softmax
from optim.inference.table import Summary, listed
from optim.problems.objective import Objective
from optim.result import Result

_NEAR = 0.05  # x may be this many standard errors from the exact optimum


def summary(
    result: Result,
    cov: str = "robust",
    level: float = 0.95,
    *,
    weights: str = "frequency",
    names: Sequence[Any] | None = None,
    labels: Sequence[Any] | None = None,
) -> Summary:
    """The table of a fit to rows: estimates, standard errors, p-values and intervals.

    cov      "robust" holds even if the noise is unequal or the model wrong. It is HC3 for a `LinearSum` with one
             output, and otherwise the sandwich H⁻¹CH⁻¹/n. "model" is the inverse information: s²(JᵀJ)⁻¹ for least
             squares, and H⁻¹/n for a negative log-likelihood
    weights  "frequency" counts a row of weight 2 as two rows. With "sampling" a weight is a row's importance or
             precision, and only ratios of weights matter
    names    one for each column of a `LinearSum`, or else for each parameter; by default, the frame's or x's own
    labels   the names of a `LinearSum`'s outputs or classes

    Where no table would be right, a ValueError names the cause.

    >>> import optim
    >>> line = optim.LinearSum(optim.losses.squared, [[0], [1], [2], [3], [4]], [1, 3, 4, 8, 9], intercept=True)
    >>> summary(optim.minimize(line, ([0.0], 0.0)), cov="model", names=["dose"])
    5 rows, model-based errors, Student's t with 3 degrees of freedom
               estimate  stderr  p-value     2.5%   97.5%
    dose            2.1  0.2517  0.00361   1.2991  2.9009
    intercept       0.8  0.6164    0.285  -1.1618  2.7618
    """
    from scipy.special import stdtr, stdtrit

    if cov not in ("robust", "model"):
        raise ValueError(f'cov must be "robust" or "model", not {cov!r}')
    problem = sampled_problem("summary", result, level, weights)
    if not problem.has_rows:
        raise ValueError("a summary needs fixed rows; for one averaged pass over a stream, use confidence_interval")
    objective = Objective(problem, result.x)
    v, named = objective.flatten(result.x), _names(objective, names, labels)
    _check_penalty(objective, v, named)
    count, df = _degrees_of_freedom(objective, v, cov, weights)
    if is_softmax(problem, v.size):
        by_class = v.reshape(-1, problem.outputs(v.size))
        v = (by_class - by_class.mean(axis=1, keepdims=True)).ravel()

    optimum = Optimum(objective, v, named, count, sampled=weights == "sampling")
    step = optimum.newton_step()
    _check_exists(optimum, step, result)
    kind, matrix, df = _robust(optimum, df) if cov == "robust" else _by_model(optimum, df)
    errors = np.sqrt(np.maximum(np.diag(matrix), 0))
    is_exact = _check_reached(optimum, step, errors, result)
    if kind == "sandwich" and not is_exact:
        optimum.check_spread()

    with np.errstate(all="ignore"):
        pvalues = np.where(optimum.free & (not is_exact), 2 * stdtr(df, -np.abs(v) / errors), np.nan)
    half_width = stdtrit(df, (1 + level) / 2) * errors
    tails = f"Student's t with {df:,.10g} degrees of freedom" if df < math.inf else "normal quantiles"
    title = f"{count:,.10g} row{'s' * (count != 1)}, {kind} errors, {tails}"
    notes = ["The fit is exact, so the errors are only rounding and there are no p-values."] * is_exact
    notes += _notes(optimum, kind, df, errors)
    matrix = (matrix + matrix.T) / 2
    return Summary(named, v, errors, pvalues, v - half_width, v + half_width, matrix, level, df, title, tuple(notes))


def _names(objective: Objective, names: Any, labels: Any) -> np.ndarray:
    problem: Any = objective.problem
    layout = objective.layout
    if not problem.is_linear:
        return np.array(_as_text("names", layout.names() if names is None else names, layout.size, "parameter"))
    d, k = problem.X.shape[1], problem.outputs(layout.size)
    names = (problem.columns[0] or [f"x{j}" for j in range(d)]) if names is None else names
    names = _as_text("names", names, d, "column of X") + ["intercept"] * problem.intercept
    if k == 1:
        return np.array(names)
    labels = _as_text("labels", (problem.columns[1] or range(k)) if labels is None else labels, k, "output")
    return np.array([f"{name}[{label}]" for name in names for label in labels])


def _as_text(argument: str, names: Any, count: int, each: str) -> list[str]:
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) != count:
        raise ValueError(f"{argument} must have {count} entries, one for each {each}, not {len(names)}")
    return names


def _check_penalty(objective: Objective, v: np.ndarray, names: np.ndarray) -> None:
    if objective.penalty.l1:
        raise ValueError(
            "an L1 penalty has chosen the columns and shrunk their coefficients, so the estimates are not normal and "
            "no standard error holds. Refit the chosen columns without it, on other rows"
        )
    nudge = 100 * objective.eps * np.abs(v) + 1e-30
    is_held = np.any([objective.prox(moved, 0.0) != moved for moved in (v - nudge, v + nudge)], axis=0)
    is_held &= free_parameters(objective)
    if is_held.any():
        raise ValueError(
            f"a bound or constraint is active at {listed(names[is_held])}, where an estimate is not normal. "
            "Widen it, or fix that value with equal bounds for a table of the other parameters"
        )


def _degrees_of_freedom(objective: Objective, v: np.ndarray, cov: str, weights: str) -> tuple[float, float]:
    """The number of rows, and that of the observations less the parameters that each of them informs."""
    problem: Any = objective.problem
    count = count_rows(problem, v.size, weights)
    parameters = free_parameters(objective).sum() // (problem.outputs(v.size) if problem.is_linear else 1)
    each = problem.residuals_in_row(objective.unflatten(v)) if problem.has_residuals else 1
    df = count * (each if cov == "model" else 1) - parameters
    if df < 1e-6:
        hint = ""
        if count * each > parameters:
            hint = '; cov="model" counts each residual of a row'
        elif problem.weights is not None and weights == "frequency":
            hint = '; weights count as repeated rows, unless weights="sampling"'
        rows = "one row is" if count == 1 else f"{count:g} rows are"
        raise ValueError(f"{rows} too few for {parameters} parameters: errors need more rows than that{hint}")
    return count, float(df)


def _robust(optimum: Optimum, df: float) -> tuple[str, np.ndarray, float]:
    if optimum.problem.is_linear and optimum.outputs == 1:
        return "HC3", optimum.hc3(), df
    return "sandwich", optimum.sandwich(), df


def _by_model(optimum: Optimum, df: float) -> tuple[str, np.ndarray, float]:
    problem = optimum.problem
    likelihood, curvature = "scaled" if problem.has_residuals else None, 1.0
    if problem.is_linear:
        loss = problem.loss_shape(optimum.objective.layout.start)
        likelihood = loss.likelihood
        if likelihood is None and 0 < loss.curvature[0] == loss.curvature[1]:  # least squares, written by hand
            likelihood, curvature = "scaled", loss.curvature[0]
        elif likelihood is None and loss.convex and not loss.strictly_convex:
            likelihood = "none"
    if likelihood == "scaled":
        return "model-based", optimum.with_dispersion(df, curvature), df
    if likelihood == "none" or (optimum.sampled and problem.weights is not None):
        raise ValueError(
            'cov="model" needs a likelihood, which the Huber loss is not, nor a loss with class weights or sampling '
            'weights; use cov="robust"'
        )
    return "model-based", optimum.inverse_information(), math.inf


def _check_exists(optimum: Optimum, step: np.ndarray, result: Result) -> None:
    """Where the loss levels off for ever the gradient is tiny too, but each Newton step loses most of the curvature."""
    objective, v, move = optimum.objective, optimum.v, optimum.basis @ step
    near, far = (objective.prox(v + t * move, 0.0) for t in (1, 10))
    before, after = (move @ optimum.times_hessian(point, move[:, None])[:, 0] for point in (v, near))
    if not after < 0.6 * before:
        return
    if result.status == "converged" or objective.value(far) <= objective.value(near):
        raise ValueError(
            f"there is no optimum: the loss keeps falling along {optimum.involved(step[:, None])}. That happens when "
            "the classes are separable, also by one category alone, or a category's counts are all 0. "
            "Drop or merge those columns, or add an L2 penalty"
        )
    raise _too_far(result)


def _check_reached(optimum: Optimum, step: np.ndarray, errors: np.ndarray, result: Result) -> bool:
    """Refuse an x whose distance from the optimum matters beside its errors. Return whether the fit is exact."""
    eps, remaining = optimum.objective.eps, np.abs(optimum.basis @ step)
    # The size of the predictions, in the unit of each parameter.
    sizes = np.linalg.norm(np.linalg.pinv(optimum.basis) @ optimum.v) * np.linalg.norm(optimum.basis, axis=1)
    if np.all(remaining <= _NEAR * errors):
        return bool(np.all(errors <= 10 * eps * sizes))
    if result.success and np.all(np.maximum(remaining, errors) <= eps**0.4 * sizes):
        return True  # all that is left of the residuals is the solver's tolerance
    raise _too_far(result)


def _too_far(result: Result) -> ValueError:
    return ValueError(
        "the run has not converged closely enough: x is too far from the optimum for standard errors. "
        f"Run on from x to a smaller tol, for instance with Newton(). It ended with: {result.message}"
    )


def _notes(optimum: Optimum, kind: str, df: float, errors: np.ndarray) -> list[str]:
    notes, size = [], optimum.v.size
    if not optimum.free.all():
        notes.append(
            f"Equal bounds fix {listed(optimum.names[~optimum.free])}, and the other errors take that as known."
        )
    if optimum.ridge.any():
        notes.append("The L2 penalty shrinks the estimates, and the intervals are for the shrunken values.")
        shares = optimum.ridge * optimum.count * np.diag(optimum.inverse_information())
        if shares.max() > 0.25:
            notes.append(
                f"The penalty determines much of {listed(optimum.names[shares > 0.25])}: the data say little about "
                "them, as when columns are collinear or classes separable."
            )
    if kind == "sandwich" and df < 20 * size / optimum.outputs:
        notes.append('With so few rows for each parameter the sandwich tends to be too small. Compare cov="model".')
    if kind == "model-based" and df == math.inf:
        ratio = np.mean(np.diag(optimum.sandwich())[optimum.free] / errors[optimum.free] ** 2) ** 0.5
        if not 2 / 3 < ratio < 1.5:
            notes.append(
                f"The robust errors are {ratio:.2g} times these, which suggests that the loss is not the negative "
                'log-likelihood of these data, as with overdispersed counts. Prefer cov="robust".'
            )
    return notes
