"""The choice of a penalty by cross-validation, along a path from one that leaves nothing to one that does little."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator, check_cv

import minigrad as mg
import optim
from minigrad.extend import publish
from models.estimators import columns
from models.estimators.conditioning import Intercept
from models.estimators.inputs import Data
from models.runs import Solver, run
from models.tables import spans

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Folds: TypeAlias = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]]
Follow = Callable[[optim.LinearSum, np.ndarray], tuple[np.ndarray, np.ndarray]]  # the w and b for each penalty

LENGTH = 100
LEAST_TOL = 1e-13
_DEEPER, _DEEPENINGS = 1e-3, 3  # how much further a path goes if its end was too soon, and how often
_RARE = 0.05  # a column with entries in a smaller share of the rows is a rare word's
NAMED, DRAWN = 10, 200  # of the largest coefficients in a plot


@dataclass(eq=False, repr=False)
class PenaltyPath:
    """What a linear estimator tried for `l1="cv"` or `l2="cv"`. Each array has one entry for each penalty.

    name        "l1" or "l2"
    penalties   from the strongest to the weakest; `best` is the place of the chosen one
    coefs       `coef_` from all rows; `intercepts` likewise
    losses      the mean loss on held-out rows, without the penalty, averaged over the folds
    errors      the standard error of each loss's difference from the least one
    columns     the names of the columns, if X had any

    `l1` runs from the least that holds every coefficient at 0 to a thousandth of it, as in scikit-learn's `LassoCV`.
    `l2` runs from 100 to 10⁻⁴/n times the trace of the Hessian at w = 0. Both go further where the columns' units
    differ more than tenfold, or where the held-out loss of a regression is still falling at the end. The path is
    solved to a `tol` of 1e-7, or of 1e-4 beyond 100 coefficients, unless the estimator has one.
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

    def plot(self, axes: "tuple[Axes, Axes] | None" = None) -> "tuple[Axes, Axes]":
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


publish("models", [("PenaltyPath", PenaltyPath)])


def best_intercept(problem: optim.LinearSum, b: Intercept, method: Solver | None, unit: float) -> Intercept:
    """With all of w at 0. The search starts from b."""
    alone = optim.LinearSum(problem.loss, np.ones((problem.n, 1)), problem.y, problem.weights)
    return run(alone, np.array([b]), method, tol=method and 1e-10 * unit, record=2, jit=False).x[0]


def at_null_model(problem: optim.LinearSum, b: Intercept) -> tuple[float, float]:
    """With all of w at 0: the steepest slope in w, and the loss's curvature along the rows' slopes."""
    z = np.zeros((problem.n, *np.shape(b))) + b
    total = lambda z: problem.outer(z, problem.data[1:])
    value, slopes = mg.value_and_grad(total)(z)
    own = (slopes.T / np.maximum(problem.relative_weights(problem.data), 1e-300)).T  # without the rows' weights
    squares = np.vdot(own, slopes)
    curvature = abs(np.vdot(own, mg.hvp(total, z, own))) / squares if squares else 1.0
    return np.abs(problem.X.T @ slopes).max() / problem.n, curvature or squares / abs(value)


def penalty_range(name: str, data: Data, intercept: bool, steepest: float, curvature: float) -> tuple[float, float]:
    """The strongest and the weakest. One that is negligible for the largest column may still silence the smallest."""
    mean, deviation = columns.moments(data.X, data.weights)
    sizes = columns.beyond_rounding(mean, deviation, data) if intercept else np.hypot(mean, deviation)
    reach = 1.0
    if sizes.max() > 10 * sizes[sizes > 0].min(initial=np.inf):
        # A rare word's column has a small spread but no small unit, and its few entries say little about that unit.
        shares = columns.averages(data.X, data.weights, lambda rows: (rows != 0,))[0][sizes > 0]
        units, is_rare = sizes[sizes > 0] / np.sqrt(shares), shares < _RARE
        if is_rare.any():
            units[is_rare] = np.median(units[is_rare])
        reach = min(10 * units.min() / units.max(), 1.0)
    if name == "l1":
        strongest = steepest * (1 + 1e-9) or 1.0  # the least that holds all of w at 0, with a margin for rounding
        return strongest, strongest * 1e-3 * reach
    rows = len(data.y) if data.weights is None else max(data.weights.sum(), np.count_nonzero(data.weights))
    trace = curvature * (sizes @ sizes) or 1.0
    return 100 * trace, max(1e-4 / rows * reach**2, 1e-40) * trace


def cross_validated(
    problem: optim.LinearSum, follow: Follow, strongest: float, weakest: float, cv: Folds
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Penalties in equal ratios, the held-out loss of each, and the error of that loss beside the least."""
    labels = problem.y if problem.y.ndim == 1 else problem.y[:, 0]
    has_classes = bool(problem.stated and problem.stated.saturates) and not (labels % 1).any()
    folds = list(_folds(problem, labels if has_classes else None, cv))
    if not folds:
        raise ValueError("cv gives no fold that has rows both to train on and to test on")
    for deepenings in range(_DEEPENINGS + 1):
        penalties = np.geomspace(strongest, weakest * _DEEPER**deepenings, LENGTH)
        on_folds = [
            _mean_losses(_on_rows(problem, test), *follow(_on_rows(problem, train), penalties)) for train, test in folds
        ]
        table = np.where(np.isnan(on_folds), np.inf, on_folds)
        with np.errstate(all="ignore"):
            losses = table.mean(axis=0)
            errors = (table - table[:, [losses.argmin()]]).std(axis=0) / np.sqrt(max(len(table) - 1, 1))
        # The loss of separable classes falls for ever. Any other that still clearly falls has more to learn.
        is_falling = losses.argmin() == LENGTH - 1 and losses[-2] - losses[-1] > 2 * errors[-2]
        if has_classes or not is_falling:
            break
    return penalties, losses, errors


def _folds(problem: optim.LinearSum, labels: np.ndarray | None, cv: Folds) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows to train on and to test on, without those of weight 0."""
    every_row = np.arange(problem.n)
    counts = np.ones(problem.n, bool) if problem.weights is None else problem.weights > 0
    if labels is not None and isinstance(cv, int) and cv > 1:  # no more folds than the largest class can fill
        cv = max(min(cv, int(np.unique(labels, return_counts=True)[1].max())), 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # which is dealt with below
        splits = list(check_cv(cv, labels, classifier=labels is not None).split(problem.X, labels))
    for split in splits:
        train, test = (every_row[np.asarray(rows)] if len(rows) else every_row[:0] for rows in split)
        train, test = train[counts[train]], test[counts[test]]
        if labels is not None and train.size:
            # A class that is never seen has no finite intercept. So one of its rows is trained on, and none is tested.
            unseen = np.flatnonzero(counts & ~np.isin(labels, labels[train]))
            train = np.append(train, unseen[np.unique(labels[unseen], return_index=True)[1]])
            test = np.setdiff1d(test, unseen)
        if train.size and test.size:
            yield train, test


def _on_rows(problem: optim.LinearSum, rows: np.ndarray) -> optim.LinearSum:
    weights = None if problem.weights is None else problem.weights[rows]
    return optim.LinearSum(problem.loss, problem.X[rows], problem.y[rows], weights, intercept=problem.intercept)


@np.errstate(all="ignore")
def _mean_losses(problem: optim.LinearSum, w: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For a stack of models, whose predictions come from one product."""
    side_by_side, sums = np.moveaxis(w, 0, 1).reshape(w.shape[1], -1), np.zeros(len(w))
    for rows in spans(problem.n, max(2**17 // b.size, 64)):
        X, *rest = problem.rows[rows]
        scores = np.moveaxis((X @ side_by_side).reshape(-1, *b.shape) + b, 1, 0)
        try:
            sums += mg.vmap(problem.outer, in_axes=(0, None))(scores, tuple(rest))
        except mg.TraceError:  # a user's loss that branches on values
            sums += [float(problem.outer(mg.Tensor(z), tuple(rest))) for z in scores]
    return sums / problem.n
