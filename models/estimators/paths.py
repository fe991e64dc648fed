"""The choice of a penalty by cross-validation, along a path from one that leaves nothing to one that does little."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv

import minigrad as mg
import optim
from models.estimators import columns
from models.estimators.inputs import Data
from models.runs import run
from models.tables import spans

LENGTH = 100
NAMED, DRAWN = 10, 200  # of the largest coefficients in a plot


@dataclass(eq=False, repr=False)
class PenaltyPath:
    """What a linear estimator tried for `l1="cv"` or `l2="cv"`. Each array has one entry for each penalty.

    name        "l1" or "l2"
    penalties   from the strongest to the weakest
    coefs       `coef_` from all rows; `intercepts` likewise
    losses      the mean loss on held-out rows, without the penalty, averaged over the folds
    errors      the standard error of each loss's difference from the least one
    columns     the names of the columns, if X had any
    """

    name: str
    penalties: np.ndarray
    coefs: np.ndarray
    intercepts: np.ndarray
    losses: np.ndarray
    errors: np.ndarray
    columns: np.ndarray | None = None

    @property
    def best(self) -> int:
        """The place of the least loss."""
        return int(np.argmin(self.losses))

    def plot(self, axes: Any = None) -> Any:
        """Draw the coefficients above the held-out loss, on a pair of matplotlib axes, and return the pair."""
        import matplotlib.pyplot as plt

        if axes is None:
            axes = plt.subplots(2, sharex=True, figsize=(7.5, 6), height_ratios=(3, 2), layout="constrained")[1]
        above, below = axes
        coefs = self.coefs.reshape(len(self.penalties), -1, self.coefs.shape[-1])
        # A column's outputs share its colour. The largest at the chosen penalty come first.
        sizes = np.abs(coefs).max(axis=1)
        order = np.lexsort((-sizes.max(axis=0), -sizes[self.best]))[: min(sizes.any(axis=0).sum(), DRAWN)]
        for column in order[NAMED:]:
            above.plot(self.penalties, coefs[:, :, column], color="0.8", linewidth=0.6)
        lines = [above.plot(self.penalties, coefs[:, :, j], color=f"C{i}")[0] for i, j in enumerate(order[:NAMED])]
        names = [f"x{j}" if self.columns is None else self.columns[j].replace("$", r"\$") for j in order[:NAMED]]
        if lines:
            above.legend(lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        above.set(xscale="log", ylabel="coefficient")

        below.plot(self.penalties, self.losses)
        below.fill_between(self.penalties, self.losses - self.errors, self.losses + self.errors, alpha=0.25, lw=0)
        below.set(xscale="log", xlabel=self.name, ylabel="held-out loss")
        for ax in axes:
            ax.axvline(self.penalties[self.best], color="0.3", linestyle="--", linewidth=1)
        above.set_title(f"{self.name} = {self.penalties[self.best]:.3g} has the least held-out loss")
        return axes

    def __repr__(self) -> str:
        ends = f"{self.penalties[0]:.3g} to {self.penalties[-1]:.3g}"
        return f"PenaltyPath({self.name} from {ends}, best at {self.penalties[self.best]:.3g})"


def at_null_model(problem: optim.LinearSum, b: Any, method: Any, unit: float) -> tuple[Any, float, float]:
    """With all of w at 0: the best intercept, found from b, the steepest slope in w, and the loss's curvature."""
    if problem.intercept:
        alone = optim.LinearSum(problem.loss, np.ones((problem.n, 1)), problem.y, problem.weights)
        b = run(alone, np.array([b]), method, tol=method and 1e-10 * unit, record=2, jit=False).x[0]
    z, total = np.zeros((problem.n, *np.shape(b))) + b, lambda z: problem.outer(z, problem.data[1:])
    value, slopes = mg.value_and_grad(total)(z)
    own = (slopes.T / np.maximum(problem.relative_weights(problem.data), 1e-300)).T  # without the rows' weights
    squares = np.vdot(own, slopes)
    curvature = abs(np.vdot(own, mg.hvp(total, z, own))) / squares if squares else 1.0
    return b, np.abs(problem.X.T @ slopes).max() / problem.n, curvature or squares / abs(value)


def candidates(name: str, data: Data, intercept: bool, steepest: float, curvature: float) -> np.ndarray:
    """Penalties in equal ratios. One that is negligible for the largest column may still silence the smallest."""
    mean, deviation = columns.moments(data.X, data.weights, data.precision)
    sizes, reach = deviation if intercept else np.hypot(mean, deviation), 1.0
    if sizes.max() > 10 * sizes[sizes > 0].min(initial=np.inf):
        # A rare word's column has a small spread but no small unit, and its few entries say little about that unit.
        shares = columns.averages(data.X, data.weights, lambda rows: (rows != 0,))[0][sizes > 0]
        units, is_rare = sizes[sizes > 0] / np.sqrt(shares), shares < 0.05
        if is_rare.any():
            units[is_rare] = np.median(units[is_rare])
        reach = min(10 * units.min() / units.max(), 1.0)
    if name == "l1":  # the first is the least that holds all of w at 0, with a margin for rounding
        return (steepest * (1 + 1e-9) or 1.0) * np.geomspace(1, 1e-3 * reach, LENGTH)
    rows = len(data.y) if data.weights is None else max(data.weights.sum(), np.count_nonzero(data.weights))
    return (curvature * (sizes @ sizes) or 1.0) * np.geomspace(100, max(1e-4 / rows * reach**2, 1e-40), LENGTH)


def cross_validated(
    problem: optim.LinearSum, follow: Callable[[optim.LinearSum], tuple[np.ndarray, np.ndarray]], cv: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The held-out loss of each w and b that `follow` finds on the other rows, and its error beside the least."""
    labels = problem.y if problem.y.ndim == 1 else problem.y[:, 0]
    has_classes = bool(problem.stated and problem.stated.saturates) and not (labels % 1).any()
    counts = lambda rows: rows if problem.weights is None else rows[problem.weights[rows] > 0]
    every_row, losses = np.arange(problem.n), []
    for split in check_cv(cv, labels, classifier=has_classes).split(problem.X, labels):
        train, test = (counts(every_row[np.asarray(rows)] if len(rows) else every_row[:0]) for rows in split)
        # A class that is never seen would get the probability 0, whatever the penalty.
        lacks_class = has_classes and not np.isin(labels[counts(every_row)], labels[train]).all()
        if train.size and test.size and not lacks_class:
            losses.append(_mean_losses(_on_rows(problem, test), *follow(_on_rows(problem, train))))
    if not losses:
        raise ValueError("cv gives no fold that has rows to test on, and rows of every class to train on")
    table = np.where(np.isnan(losses), np.inf, losses)
    with np.errstate(all="ignore"):
        differences = table - table[:, [table.mean(axis=0).argmin()]]
        return table.mean(axis=0), differences.std(axis=0) / np.sqrt(max(len(table) - 1, 1))


def _on_rows(problem: optim.LinearSum, rows: np.ndarray) -> optim.LinearSum:
    weights = None if problem.weights is None else problem.weights[rows]
    return optim.LinearSum(problem.loss, problem.X[rows], problem.y[rows], weights, intercept=problem.intercept)


@np.errstate(all="ignore")
def _mean_losses(problem: optim.LinearSum, w: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For a stack of models, whose predictions come from one product."""
    side_by_side, sums = np.moveaxis(w, 0, 1).reshape(w.shape[1], -1), np.zeros(len(w))
    for rows in spans(problem.n, max(2**17 // b.size, 64)):
        X, *rest = problem.rows(rows)
        scores = np.moveaxis((X @ side_by_side).reshape(-1, *b.shape) + b, 1, 0)
        try:
            sums += mg.vmap(problem.outer, in_axes=(0, None))(scores, tuple(rest))
        except mg.TraceError:  # a user's loss that branches on values
            sums += [float(problem.outer(mg.Tensor(z), tuple(rest))) for z in scores]
    return sums / problem.n
