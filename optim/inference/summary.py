"""`summary`: which covariance suits a fit, and when no table can be trusted."""

import math
from collections.abc import Sequence

import numpy as np

import minigrad as mg
from optim.data.checks import check_number
from optim.inference.designs import DesignOptimum, LinearOptimum, ResidualOptimum
from optim.inference.optimum import Optimum, Sample, free_parameters
from optim.inference.table import Summary, listed
from optim.leaves import Tree
from optim.linear.problem import LinearSum
from optim.penalties import Constraint
from optim.problems.base import Function, Problem
from optim.problems.least_squares import LeastSquares
from optim.problems.objective import Objective
from optim.problems.sums import FiniteSum
from optim.result import Result

MAX_SIZE = 2000  # a covariance is made of matrices with this side
_NEAR = 0.05  # x may be this many standard errors from the exact optimum
_ROUNDINGS = 10  # errors of so many units in the last place are those of an exact fit
_SETTLED = 1e-5  # a Newton step of this share of each parameter is none that runs off


def summary(
    result: Result,
    cov: str = "robust",
    level: float = 0.95,
    *,
    weights: str | None = None,
    names: Sequence[object] | None = None,
    labels: Sequence[object] | None = None,
) -> Summary:
    """The table of a fit: estimates, standard errors, p-values and intervals, for up to 2,000 parameters.

    cov      "robust" holds even if the noise is unequal or the model wrong. "model" is the inverse information:
             s²(JᵀJ)⁻¹ for least squares, H⁻¹/n for the mean of a negative log-likelihood, and H⁻¹ for a plain function,
             which is taken to be the whole of one
    weights  "frequency" counts a row of weight 2 as two rows. With "sampling" a weight is a row's importance or
             precision, and only ratios of weights matter. None is "frequency", except for the robust errors of shares
             and rates, whose weights are their trials or exposures: such a row is one observation
    names    one for each column of a `LinearSum`, or else for each parameter; by default, the frame's or x's own
    labels   the names of a `LinearSum`'s outputs or classes

    The robust covariance is H⁻¹[Σwᵢgᵢgᵢᵀ/(1 − hᵢ)²]H⁻¹, where H = ΣwᵢHᵢ plus Σw times the penalty's Hessian, and gᵢ and
    Hᵢ are a row's gradient and Hessian. Its leverage hᵢ is uᵀHᵢu/uᵀHu along u = H⁻¹gᵢ, which in a linear model makes
    this HC3. Student's t has Σw − p degrees of freedom for the p parameters of one output. Sampling weights put wᵢ²,
    wᵢhᵢ and n − p in their places. In a model that is no `LinearSum`, a leverage above 1/3 also keeps each error from
    falling below what equal noise would give. Where no table would be right, a ValueError names the cause.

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
    problem = checked_problem("summary", result, level, weights)
    _check_kind(problem, cov)
    objective = Objective(problem, result.x)
    if objective.size > MAX_SIZE:
        raise ValueError(f"errors need the Hessian, so they take at most {MAX_SIZE} parameters, not {objective.size}")
    v, named = objective.flatten(result.x), _names(objective, names, labels)
    _check_penalty(objective, v, named)
    are_shares = weights is None and cov == "robust" and _holds_shares(problem)
    sample = _sample(problem, importance=weights == "sampling" or are_shares)
    df = _degrees_of_freedom(objective, v, cov, sample)

    with np.errstate(all="ignore"):
        optimum = _optimum(objective, v, named, sample, is_compiled=result.backend == "numba")
        v, step = optimum.v, -optimum.inverse @ optimum.gradient
        _check_exists(optimum, step, result)
        matrix, df = (optimum.sandwich(), df) if cov == "robust" else _by_model(optimum, df)
        errors = np.sqrt(np.maximum(matrix.diagonal(), 0))
        # The size of the predictions, in the unit of each parameter.
        sizes = optimum.length(v) * np.sqrt(np.einsum("ij,ij->i", optimum.basis, optimum.basis))
        is_exact = _check_reached(optimum, step, errors, sizes, result)
        if cov == "robust" and not is_exact:
            optimum.check_spread(matrix)
        pvalues = np.where(optimum.free & (not is_exact), 2 * stdtr(df, -np.abs(v) / errors), np.nan)
        notes = _notes(optimum, errors, is_exact, are_shares, is_likelihood=df == math.inf)

    half_width = stdtrit(df, (1 + level) / 2) * errors + is_exact * _ROUNDINGS * objective.eps * sizes
    rows = f"{sample.size:,.10g} row{'s' * (sample.size != 1)}" if isinstance(problem, FiniteSum) else "A likelihood"
    tails = f"Student's t with {df:,.10g} degrees of freedom" if df < math.inf else "normal quantiles"
    title = f"{rows}, {'HC3' if cov == 'robust' else 'model-based'} errors, {tails}"
    matrix = (matrix + matrix.T) / 2
    return Summary(named, v, errors, pvalues, v - half_width, v + half_width, matrix, level, df, title, tuple(notes))


def checked_problem(caller: str, result: Result, level: float, weights: str | None) -> Problem:
    """The problem of a result that has an estimate."""
    check_number("level", level, positive=True, below=1)
    if weights not in (None, "frequency", "sampling"):
        raise ValueError(f'weights must be "frequency", "sampling" or None, not {weights!r}')
    if not isinstance(result, Result):
        raise TypeError(f"{caller} takes the Result of a run, not {type(result).__name__}")
    if result.problem is None:
        raise ValueError("a result that was pickled or loaded no longer has its data, which an interval needs")
    if result.status == "diverged":
        raise ValueError("the run diverged, so there is no estimate to put an interval around")
    return result.problem


def _check_kind(problem: Problem, cov: str) -> None:
    if not (isinstance(problem, FiniteSum | Function) and problem.is_exact):
        raise ValueError("a summary needs fixed rows; for one averaged pass over a stream, use confidence_interval")
    if isinstance(problem, Function) and cov == "robust":
        raise ValueError(
            "a plain function has no rows, and so no sampling to measure. If it is a negative log-likelihood, "
            'use summary(result, cov="model")'
        )


def _names(objective: Objective, names: Sequence[object] | None, labels: Sequence[object] | None) -> np.ndarray:
    problem, layout = objective.problem, objective.layout
    if not isinstance(problem, LinearSum):
        return np.array(_as_text("names", layout.names() if names is None else names, layout.size, "parameter"))
    d, k = problem.X.shape[1], problem.outputs(layout.size)
    names = (problem.columns[0] or [f"x{j}" for j in range(d)]) if names is None else names
    columns = _as_text("names", names, d, "column of X")
    if problem.intercept:
        columns.append("(intercept)" if "intercept" in columns else "intercept")
    if k == 1:
        return np.array(columns)
    outputs = _as_text("labels", (problem.columns[1] or range(k)) if labels is None else labels, k, "output")
    return np.array([f"{column}[{output}]" for column in columns for output in outputs])


def _as_text(argument: str, names: Sequence[object], count: int, each: str) -> list[str]:
    texts = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(texts) != count:
        raise ValueError(f"{argument} must have {count} entries, one for each {each}, not {len(texts)}")
    return texts


def _check_penalty(objective: Objective, v: np.ndarray, names: np.ndarray) -> None:
    penalty = objective.penalty
    if penalty.smooth:
        return
    if penalty.has_l1:
        raise ValueError(
            "an L1 penalty has chosen the columns and shrunk their coefficients, so the estimates are not normal and "
            "no standard error holds. Refit the chosen columns without it, on other rows"
        )
    if not isinstance(penalty, Constraint):
        raise ValueError(f"under {penalty!r} the estimates are not normal, and no standard error holds")
    nudge = 100 * objective.eps * np.abs(v) + 1e-30
    outwards = v + nudge * np.sign(v)
    is_held = np.any([objective.prox(moved, 0.0) != moved for moved in (v - nudge, v + nudge, outwards)], axis=0)
    is_shared = isinstance(objective.problem, LinearSum) and objective.problem.outputs(v.size) > 1
    is_held &= free_parameters(objective) | is_shared
    if is_held.any():
        raise ValueError(
            f"a bound or constraint is active at {listed(names[is_held])}, where an estimate is not normal. "
            "Widen it, or fix that value with equal bounds for a table of the other parameters"
        )


def _holds_shares(problem: Problem) -> bool:
    """Whether weighted targets of a likelihood for counts are not whole. They are then means, whose noise is small."""
    if not isinstance(problem, LinearSum) or problem.weights is None or problem.stated is None:
        return False
    targets = problem.y if problem.y.ndim == 1 else problem.y[:, 0]
    return problem.stated.likelihood == "exact" and bool(((targets % 1 != 0) & (problem.weights > 0)).any())


def _sample(problem: Problem, importance: bool) -> Sample:
    if not isinstance(problem, FiniteSum) or problem.weights is None:
        return Sample(float(problem.n), importance=False)
    weights = problem.weights
    return Sample(float((weights > 0).sum() if importance else weights.sum(dtype=np.float64)), importance)


def _degrees_of_freedom(objective: Objective, v: np.ndarray, cov: str, sample: Sample) -> float:
    """The number of observations, less the parameters that each of them informs."""
    problem, count = objective.problem, sample.size
    if not isinstance(problem, FiniteSum):
        return math.inf
    outputs = problem.outputs(v.size) if isinstance(problem, LinearSum) else 1
    parameters = np.count_nonzero(free_parameters(objective)) // outputs
    each = _residuals_in_row(problem, objective.unflatten(v)) if isinstance(problem, LeastSquares) else 1
    df = count * (each if cov == "model" else 1) - parameters
    if df < 1e-6:
        hint = ""
        if count * each > parameters:
            hint = '; cov="model" counts each residual of a row'
        elif problem.weights is not None and not sample.importance:
            hint = '; weights count as repeated rows, unless weights="sampling"'
        elif _holds_shares(problem):
            hint = '; cov="model" counts each trial'
        rows = "one row is" if count == 1 else f"{count:g} rows are"
        raise ValueError(f"{rows} too few for {parameters} parameters: errors need more rows than that{hint}")
    return float(df)


def _residuals_in_row(problem: LeastSquares, x: Tree) -> int:
    """From a whole block, since a trajectory has no single rows."""
    with np.errstate(all="ignore"), mg.no_grad():
        return problem.probe(lambda part: part.matrix(x, *next(part.blocks())[: len(part.arrays)]).shape[1])


def _optimum(objective: Objective, v: np.ndarray, names: np.ndarray, sample: Sample, is_compiled: bool) -> Optimum:
    problem = objective.problem
    kind: type[Optimum] = ResidualOptimum if isinstance(problem, LeastSquares) else Optimum
    if isinstance(problem, LinearSum) and (problem.stated or not problem.mixes_rows(objective.layout)):
        kind = LinearOptimum
        if problem.stated and problem.stated.shift_invariant and (k := problem.outputs(v.size)) > 1:
            v = (v.reshape(-1, k) - v.reshape(-1, k).mean(axis=1, keepdims=True)).ravel()
    return kind(objective, v, names, sample, is_compiled)


def _by_model(optimum: Optimum, df: float) -> tuple[np.ndarray, float]:
    """The covariance if the model is right, and its degrees of freedom."""
    likelihood, curvature = "scaled" if isinstance(optimum, ResidualOptimum) else None, 1.0
    if isinstance(optimum, LinearOptimum):
        loss = optimum.problem.loss_shape(optimum.objective.layout.start)
        likelihood = loss.likelihood
        if likelihood is None and 0 < loss.curvature[0] == loss.curvature[1]:  # least squares, written by hand
            likelihood, curvature = "scaled", loss.curvature[0]
        elif likelihood is None and loss.convex and not loss.strictly_convex:
            likelihood = "none"
    if likelihood == "scaled" and isinstance(optimum, DesignOptimum):
        return optimum.with_dispersion(df, curvature), df
    if likelihood == "none" or optimum.sample.importance:
        raise ValueError(
            'cov="model" needs a likelihood, which the Huber loss is not, nor a loss with class weights or sampling '
            'weights; use cov="robust"'
        )
    return optimum.inverse_information(), math.inf


def _check_exists(optimum: Optimum, step: np.ndarray, result: Result) -> None:
    """Where the loss levels off for ever the gradient is tiny too, but each Newton step loses most of the curvature."""
    objective, v, move = optimum.objective, optimum.v, optimum.basis @ step
    if (np.abs(move) <= _SETTLED * np.abs(v)).all():
        return
    near, far = (objective.prox(v + t * move, 0.0) for t in (1, 10))
    before, after = -optimum.gradient @ step, step @ optimum.derivatives(near)[1] @ step
    if not after < 0.6 * before:
        return
    if result.status == "converged" or objective.value(far) <= objective.value(near):
        raise ValueError(
            f"there is no optimum: the loss keeps falling along {optimum.involved(step[:, None])}. That happens when "
            "the classes are separable, also by one category alone, or a category's counts are all 0. "
            "Drop or merge the columns by which they are separated, or add an L2 penalty"
        )
    raise _too_far(result)


def _check_reached(optimum: Optimum, step: np.ndarray, errors: np.ndarray, sizes: np.ndarray, result: Result) -> bool:
    """Refuse an x whose distance from the optimum matters beside its errors. Return whether the fit is exact."""
    eps, remaining = optimum.objective.eps, np.abs(optimum.basis @ step)
    if (remaining <= _NEAR * errors).all():
        return bool((errors <= _ROUNDINGS * eps * sizes).all())
    if result.success and (np.maximum(remaining, errors) <= eps**0.4 * sizes).all():
        return True  # all that is left of the residuals is the solver's tolerance
    raise _too_far(result)


def _too_far(result: Result) -> ValueError:
    return ValueError(
        "x is too far from the optimum for standard errors: the data have been changed since the fit, or it has not "
        f"converged closely enough. Run on from x to a smaller tol, as with Newton(). It ended with: {result.message}"
    )


def _notes(optimum: Optimum, errors: np.ndarray, is_exact: bool, are_shares: bool, is_likelihood: bool) -> list[str]:
    notes, names = [], optimum.names
    if is_exact:
        notes.append("The fit is exact, so the errors are only rounding and there are no p-values.")
    if not optimum.free.all():
        notes.append(f"Equal bounds fix {listed(names[~optimum.free])}, and the other errors take that as known.")
    if optimum.objective.penalty.l2:
        notes.append("The L2 penalty shrinks the estimates, and the intervals are for the shrunken values.")
        shares = optimum.ridge * optimum.sample.size * optimum.inverse_information().diagonal()
        if shares.max() > 0.25:
            notes.append(
                f"The penalty determines much of {listed(names[shares > 0.25])}: the data say little about "
                "them, as when columns are collinear or classes separable."
            )
    if are_shares:
        notes.append('Each row is one share or rate. If its weight counts equal rows, use weights="frequency".')
    if is_likelihood and isinstance(optimum.problem, FiniteSum) and not _holds_shares(optimum.problem):
        notes += _compared_with_sandwich(optimum, errors)
    return notes


def _compared_with_sandwich(optimum: Optimum, errors: np.ndarray) -> list[str]:
    try:
        variances = optimum.sandwich(leaves_out=False).diagonal()
    except ValueError:  # the rows are not apart
        return []
    ratio = np.mean(variances[optimum.free] / errors[optimum.free] ** 2) ** 0.5
    if 2 / 3 < ratio < 1.5:
        return []
    return [
        f"The robust errors are {ratio:.2g} times these, which suggests that the loss is not the negative "
        'log-likelihood of these data, as with overdispersed counts. Prefer cov="robust".'
    ]
