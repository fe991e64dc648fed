"""Confidence intervals for the parameters that a run has fitted."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from optim.inference.checks import count_rows, sampled_problem
from optim.methods.first_order.wrappers import Averaged
from optim.problems.objective import Objective
from optim.problems.rowwise import gradient_covariance
from optim.problems.smoothness import check_definite
from optim.problems.sums import FiniteSum
from optim.result import Result
from optim.schedules import Power

_PROBE_SIZE = 200  # up to this many parameters, an averaged pass is checked for a singular Hessian


def confidence_interval(result: Result, level: float = 0.95, *, weights: str = "frequency") -> tuple[Any, Any]:
    """`(low, high)`, each shaped like x: for each coordinate, an interval for the population's minimizer.

    At the optimum of a finite sum it is x ± z·√diag(H⁻¹CH⁻¹/n), where H is the Hessian, C the covariance of
    the rows' gradients and n the sum of the weights. This holds even if the model is wrong (White, 1982).
    With `weights="sampling"` a weight is a row's importance, as in a survey or for class weights, and not a count
    of repeats: C is then the covariance of the weighted gradients, n the number of rows,
    and only ratios of weights matter.

    After one `Averaged` pass with a decreasing step, such as `schedules.power(c, 0.505)`, it is x̄ₙ ± q·√(V/n)
    with V = Σₖk²(x̄ₖ − x̄ₙ)²/n², which the run keeps as it goes; q is 6.747 at 95% (Lee et al., 2022).

    Both are large-sample results for independent rows; `summary` corrects for few. Under an L2 penalty they are about
    the penalized minimizer. Where their assumptions plainly fail, a ValueError says why.

    >>> import optim
    >>> mean = optim.FiniteSum(lambda m, y: (m - y) ** 2, [1.0, 3.0] * 50)
    >>> np.round(confidence_interval(optim.minimize(mean, 0.0, optim.Newton())), 3)
    array([1.804, 2.196])
    """
    problem = sampled_problem("confidence_interval", result, level, weights)
    if problem.penalty and not problem.penalty.smooth:
        raise ValueError(f"under {problem.penalty!r} the estimate is not normal in large samples, so no interval holds")

    objective = Objective(problem, result.x)
    v = objective.flatten(result.x)
    if problem.has_rows and not _is_one_averaged_pass(result):
        half_width = NormalDist().inv_cdf((1 + level) / 2) * _sandwich_errors(problem, objective, v, weights)
    else:
        half_width = _scaling_quantile(level) * _scaling_errors(result, objective, weights)
    return objective.unflatten(v - half_width), objective.unflatten(v + half_width)


def _is_one_averaged_pass(result: Result) -> bool:
    if result.batch_size is None or not isinstance(result.method, Averaged):
        return False
    return result.steps <= math.ceil(result.problem.n / result.batch_size)


def _sandwich_errors(problem: FiniteSum, objective: Objective, v: np.ndarray, weights: str) -> np.ndarray:
    rows = count_rows(problem, v.size, weights)
    n = problem.n if weights == "sampling" else rows
    if rows <= 1 + 1e-6 or (rows <= v.size and not objective.penalty.l2):
        hint = " (weights count as rows)" if weights == "frequency" else ""
        raise ValueError(f"{rows:g} rows are too few for an interval on {v.size} parameters{hint}")
    hessian = objective.hessian(v)
    check_definite(hessian, objective.eps, "the data do not determine x")
    units = np.sqrt(np.diag(hessian))
    inverse = np.linalg.inv(hessian / np.outer(units, units)) / np.outer(units, units)
    covariance = gradient_covariance(objective, v, as_sampled=weights == "sampling")
    variances = np.sum(inverse @ covariance * inverse, axis=1) / n
    errors = np.sqrt(np.maximum(variances, 0))

    # A Newton step tells how far the optimum still is. A perfect fit has no error to compare that with.
    remaining = np.abs(inverse @ objective.value_and_grad(v)[1])
    if np.any(remaining > 0.25 * errors + np.sqrt(objective.eps) * np.linalg.norm(v * units) / units):
        raise ValueError(
            "x is too far from the optimum for an interval: run on to a smaller tol, for instance with LBFGS(). "
            "If classes can be separated there is no optimum; add an L2 penalty"
        )
    return errors


def _scaling_errors(result: Result, objective: Objective, weights: str) -> np.ndarray:
    problem, method = result.problem, result.method
    is_uniform = isinstance(method, Averaged) and method.weights == "uniform" and method.decay is None
    if not is_uniform or not _decreases(method.lr, result.steps):
        raise ValueError(
            "an interval from one pass needs a uniform average and a step c/k^p with 1/2 < p < 1, "
            f"as in Averaged(SGD(schedules.power(c, 0.505))), not {method!r}"
        )
    if result.scaling is None:
        raise ValueError(f"an average of {objective.size} parameters is too large to have kept its variance")
    if result.averaged_steps < 20:
        raise ValueError(f"{result.averaged_steps} averaged iterates are too few for an interval")
    _probe_hessian(problem, result.x, objective.size)

    variances = objective.flatten(result.scaling) / result.averaged_steps
    if problem.has_rows:
        if problem.weights is not None and weights == "frequency":
            raise ValueError("weights count as repeated rows, which one pass does not see; run on to the optimum")
        if result.sampling == "replace":
            # Such a pass aims at the optimum of these rows, whose own error comes on top of that of the pass.
            variances *= 1 + result.averaged_steps * (result.batch_size or 1) / problem.n
    return np.sqrt(variances)


def _decreases(lr: Any, steps: int) -> bool:
    if isinstance(lr, Power):
        return 0.5 <= lr.p <= 1
    return callable(lr) and bool(lr(steps) < lr(steps // 2))


def _probe_hessian(problem: Any, x: Any, size: int) -> None:
    """A direction that the data leave flat would get an interval of no width, at wherever it started."""
    if size > _PROBE_SIZE or not problem.has_objective or problem.runs_dry:
        return
    objective = Objective(problem.stand_in(), x)
    hessian = objective.hessian(objective.flatten(x))
    if hessian.any():  # a piecewise linear loss, like a quantile's, is curved only in expectation
        check_definite(hessian, objective.eps, "the data do not determine x")


def _scaling_quantile(level: float) -> float:
    """The q with P(|T| ≤ q) = level, where T = W(1)/√∫B², for a Brownian motion W and its bridge B.

    W(1) is normal and independent of B. Craig's formula for the normal tail, and the Laplace transform of ∫B²,
    make P(|T| > q) the mean of √(u/sinh u), with u = q/sin θ, over θ in (0, π/2).
    """
    sines = np.sin((np.arange(2000) + 0.5) * np.pi / 4000)
    low, high = 0.0, 100.0
    for _ in range(50):
        q = (low + high) / 2
        u = np.minimum(q / sines, 700)
        low, high = (q, high) if np.mean(np.sqrt(u / np.sinh(u))) > 1 - level else (low, q)
    return q
