"""Averaged SGD in a kernel's function space (Dieuleveut and Bach, 2016).

Row t turns g into (1 − γ·l2)·g + aₜ·K(xₜ, ·), with aₜ = γ·(yₜ − g(xₜ) − b). The intercept b takes the step 1/t.
Within a block of rows this recursion is a triangular linear system in the residuals, so a block costs one
tile of kernel values and one solve, in place of a step of Python a row.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from models.kernels.pairwise import TILE, Pairwise
from models.kernels.ridge import Expansion, Rows
from models.tables import spans

Step = float | Callable[[int], float] | None  # a number, a function of the step count, or the largest stable one


class Progress(NamedTuple):
    """What a pass needs to go on, besides the average so far. The names of the fields are in saved files."""

    coef: np.ndarray  # of the last iterate
    intercept: np.ndarray
    steps: int = 0
    heaviest: float = 0.0  # the largest weight so far
    radius: float = 0.0  # the largest K(x, x) so far
    loss: float = 0.0  # the mean loss of each row just before it was learned


@np.errstate(over="ignore", invalid="ignore")  # divergence is reported below
def averaged_sgd(
    pairwise: Pairwise,
    rows: Rows,
    average: Expansion,
    last: Progress,
    lr: Step,
    l2: float,
    intercept: bool,
    epochs: int,
) -> tuple[Expansion, Progress]:
    """Go on with these rows, in order. Nothing looks ahead, so it does not matter how the rows are cut into calls."""
    known = old = len(average.centres)
    centres = np.concatenate([average.centres, rows.X])
    coef = np.concatenate([last.coef, np.zeros_like(rows.y)])
    b, steps, heaviest, radius = last[1:5]
    # Sums over the iterates, of which the starting point is one.
    coef_sum = np.concatenate([average.coef * (steps + 1), np.zeros_like(rows.y)])
    b_sum, loss_sum = average.intercept * (steps + 1), last.loss * steps
    largest_y = np.abs(rows.y).max()

    for span in [*spans(len(rows.X), TILE)] * epochs:
        X, y, weights = rows.take(span)
        gram = pairwise.matrix(X, X)
        k = steps + np.arange(len(X))
        heavy = np.maximum.accumulate(np.maximum(weights, heaviest))
        radii = np.maximum.accumulate(np.maximum(gram.diagonal(), radius))
        # Weights scale the step, which stays stable as none counts for more than 1.
        rates = weights / heavy * _steps(lr, k, radii + l2)
        b_rates = np.minimum(weights / heavy / (k + 1), 1) * intercept
        a_rates = rates * (1 - b_rates)  # g learns what b's own step has left of the residual

        # left[t, 0] is what the penalty leaves of g after t steps; left[t, i + 1] the same of step i's own term.
        left = _survival(1 - rates * l2)
        effects = gram * left[:-1, 1:] * a_rates + b_rates
        errors = y - b - left[:-1, :1] * pairwise.times(X, centres[:known], coef[:known])
        residuals = solve_triangular(effects, errors, lower=True, unit_diagonal=True, check_finite=False)
        overshoots = np.any(rates * (gram.diagonal() + l2) > 2)
        if overshoots and not np.abs(residuals).max() <= 10 * largest_y:
            raise ValueError(
                f"the fit diverged: the step size {rates.max():.3g} is too large; "
                f"use an lr of at most 1/(K(x, x) + l2) = {1 / (radii[-1] + l2):.3g}"
            )

        new = slice(old + span.start, old + span.stop)
        a = a_rates[:, None] * residuals
        coef_sum[:known] += left[1:, 0].sum() * coef[:known]
        coef_sum[new] += left[:, 1:].sum(0)[:, None] * a
        coef[:known] *= left[-1, 0]
        coef[new] += left[-1, 1:, None] * a
        intercepts = b + np.cumsum(b_rates[:, None] * residuals, 0)
        b_sum = b_sum + intercepts.sum(0)
        loss_sum += np.sum(residuals**2) / 2
        known, b, steps = max(known, new.stop), intercepts[-1], steps + len(X)
        heaviest, radius = float(heavy[-1]), float(radii[-1])

    average = Expansion(centres, coef_sum / (steps + 1), b_sum / (steps + 1))
    return average, Progress(coef, b, steps, heaviest, radius, float(loss_sum / steps))


def _steps(lr: Step, k: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    if lr is None:
        return 1 / np.where(curvatures > 0, curvatures, np.inf)
    steps = np.array([lr(i) for i in k.tolist()] if callable(lr) else lr, np.float64)
    if not np.all(steps >= 0):
        raise ValueError(f"the schedule lr gave the step {steps.min()}, but steps must not be negative")
    return steps


def _survival(factors: np.ndarray) -> np.ndarray:
    """The lower triangular matrix whose entry (t, i) is the product of factors[i:t]."""
    below = np.tri(len(factors) + 1, k=-1, dtype=bool)
    return np.tril(np.cumprod(np.where(below, np.append(1, factors)[:, None], 1), 0))


def unsorted(rows: Rows, rng: np.random.Generator) -> Rows:
    """The rows in the order given if that looks random, and shuffled otherwise: SGD cannot learn from sorted data."""
    for column in (*rows.X.T, *rows.y.T):
        centred = column - column.mean()
        if np.sum(centred[1:] * centred[:-1]) > 4 / np.sqrt(len(column)) * np.sum(centred**2):
            return rows.take(rng.permutation(len(column)))  # neighbours are alike, by 4 standard errors
    return rows
