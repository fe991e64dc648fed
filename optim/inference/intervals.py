"""Confidence intervals for the parameters that a run has fitted."""

import math

import numpy as np

from optim.data.rows import Streamed
from optim.inference.summary import checked_problem, summary
from optim.leaves import Tree
from optim.methods.first_order.base import LearningRate
from optim.methods.first_order.wrappers import Averaged
from optim.problems.base import Problem
from optim.problems.objective import Objective
from optim.problems.smoothness import check_definite
from optim.problems.stream import Equation
from optim.problems.sums import FiniteSum
from optim.result import Result
from optim.schedules import Power

_PROBE_SIZE = 200  # up to this many parameters, an averaged pass is checked for a singular Hessian


def confidence_interval(result: Result, level: float = 0.95, *, weights: str | None = None) -> tuple[Tree, Tree]:
    """`(low, high)`, each shaped like x: for each coordinate, an interval for the population's minimizer.

    At the optimum of a finite sum these are the robust intervals of `summary`, which also explains `weights`.

    After one `Averaged` pass with a decreasing step, such as `schedules.power(c, 0.505)`, it is x̄ₙ ± q·√(V/n)
    with V = Σₖk²(x̄ₖ − x̄ₙ)²/n², which the run keeps as it goes; q is 6.747 at 95% (Lee et al., 2022).

    Both need independent rows. Under an L2 penalty they are about the penalized minimizer. Where their assumptions
    plainly fail, a ValueError says why.

    >>> import optim
    >>> mean = optim.FiniteSum(lambda m, y: (m - y) ** 2, [1.0, 3.0] * 50)
    >>> np.round(confidence_interval(optim.minimize(mean, 0.0, optim.Newton())), 2)
    array([1.8, 2.2])
    """
    problem = checked_problem("confidence_interval", result, level, weights)
    objective = Objective(problem, result.x)
    if problem.is_exact and not _is_one_averaged_pass(result):
        table = summary(result, level=level, weights=weights)
        return objective.unflatten(table.low), objective.unflatten(table.high)
    if not objective.penalty.smooth:
        raise ValueError(f"under {problem.penalty!r} the estimate is not normal in large samples, so no interval holds")
    v = objective.flatten(result.x)
    half_width = _scaling_quantile(level) * _scaling_errors(result, objective, weights)
    return objective.unflatten(v - half_width), objective.unflatten(v + half_width)


def _is_one_averaged_pass(result: Result) -> bool:
    if result.batch_size is None or not isinstance(result.method, Averaged):
        return False
    return isinstance(result.problem, FiniteSum) and result.steps <= math.ceil(result.problem.n / result.batch_size)


def _scaling_errors(result: Result, objective: Objective, weights: str | None) -> np.ndarray:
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
    if isinstance(problem, FiniteSum):
        if problem.weights is not None and weights != "sampling":
            raise ValueError("weights count as repeated rows, which one pass does not see; run on to the optimum")
        if result.sampling == "replace":
            # Such a pass aims at the optimum of these rows, whose own error comes on top of that of the pass.
            variances *= 1 + result.averaged_steps * (result.batch_size or 1) / problem.n
    return np.sqrt(variances)


def _decreases(lr: LearningRate | None, steps: int) -> bool:
    if isinstance(lr, Power):
        return 0.5 <= lr.p <= 1
    return callable(lr) and bool(lr(steps) < lr(steps // 2))


def _probe_hessian(problem: Problem, x: Tree, size: int) -> None:
    """A direction that the data leave flat would get an interval of no width, at wherever it started."""
    is_used_up = isinstance(problem.rows, Streamed) and problem.rows.ends
    if size > _PROBE_SIZE or isinstance(problem, Equation) or is_used_up:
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
