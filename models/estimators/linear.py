"""Linear and logistic regression."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np

import minigrad as mg
from minigrad import Tensor
from models.estimators import blockwise, columns
from models.estimators.classifier import Classifier, ClassWeight
from models.estimators.conditioning import Intercept
from models.estimators.inputs import Data
from models.estimators.linear_model import LinearModel, Targets
from models.estimators.minimizer import Loss, Regressor
from models.tables import Table
from optim import losses

_FAR = 10  # a y nearer to 0 than so many deviations costs no digit


class LinearRegression(Regressor, LinearModel):
    """Least squares, ridge, lasso and elastic net: mean ½(X @ w + b − y)² + l2/2·‖w‖² + l1·‖w‖₁.

    X is dense, sparse, a memory map or a Dask array, and y has one column or several. `solver` is "auto" or any
    method of `optim`; `tol`, `epochs` and `batch_size` go to it, and None picks a value that suits it. A fit sets
    `coef_`, `intercept_` and `result_`, and `summary()` gives their standard errors.

    `l1="cv"` or `l2="cv"` tries 100 penalties on the folds of `cv`, which is a number, a splitter of scikit-learn or a
    list of (train, test) rows. `l1_` and `l2_` are the penalties in use, and `path_` is what was tried; see
    `PenaltyPath`. With `warm_start`, a fit starts from the last one.

    The default solver is `optim.ProximalNewton(unit_free=True)`. Its `tol`, 1e-10, bounds the Newton decrement
    relative to the spread of y. Rank is judged at the precision of each column's dtype: without a penalty, columns
    that agree to within 4 roundings, or to 1e-10 of their spread, count as dependent, and the shortest of the optima
    is returned. Beyond 3,000 columns it may be another of them, and dependence up to rounding is found only in a
    dense X of at most 2,000 rows.

    >>> model = LinearRegression().fit([[0], [1], [2]], [100, 102, 104])
    >>> model.coef_.round(9), round(model.intercept_, 9)
    (array([2.]), 100.0)
    """

    @blockwise.by_blocks
    def predict(self, X: Table) -> np.ndarray:
        """X @ coef_.T + intercept_."""
        return self._scores(X)

    def score(self, X: Table, y: Table, sample_weight: Table | None = None) -> float:
        """R², the share of the variance of y that is explained, averaged over its columns."""
        if not blockwise.is_chunked(X, y, sample_weight):
            return super().score(X, y, sample_weight)
        z = self.predict(X)
        z, y, weights = blockwise.aligned(z[:, None] if z.ndim == 1 else z, y, sample_weight)
        y = y.reshape(len(y), -1)
        if y.shape != z.shape:
            raise ValueError(f"y has {y.shape[1]} columns, but the model predicts {z.shape[1]}")
        error, spread = np.hypot(*columns.moments(z - y, weights)), columns.moments(y, weights)[1]
        # As in scikit-learn, a constant column scores 1 if it is met exactly, and otherwise 0.
        return float(np.mean(1 - np.divide(error, spread, out=np.sign(error), where=spread > 0) ** 2))

    def _targets(self, data: Data) -> Targets:
        """Least squares follows the origin and the unit of y, so both are taken out."""
        mean, deviation = columns.moments(data.y.reshape(len(data.y), -1), data.weights, name="y")
        if not self.fit_intercept:
            mean, deviation = 0 * mean, np.hypot(mean, deviation)
        level = mean * (np.abs(mean) > _FAR * deviation)
        unit = min(filter(None, deviation.tolist()), default=1.0)
        return Targets(level.reshape(data.shape) if level.any() else None, (mean - level).reshape(data.shape), unit)


@dataclass(eq=False, repr=False)
class LogisticRegression(Classifier, LinearModel):
    """Binary and multinomial logistic regression: mean cross-entropy + l2/2·‖w‖² + l1·‖w‖₁.

    `l2=None` means 1/n, where n is the sum of the weights (scikit-learn's C=1), or 0 if `l1` is set.
    `class_weight` is "balanced" or a dict by label. The other arguments are those of `LinearRegression`.

    >>> model = LogisticRegression().fit([[0], [1], [3], [4]], ["no", "no", "yes", "yes"])
    >>> model.predict([[0.5], [2.5]]).tolist()
    ['no', 'yes']
    """

    l2: float | str | None = None
    _: KW_ONLY
    class_weight: ClassWeight = None

    def _for_inference(self, data: Data) -> tuple[Loss, Data]:
        loss = self._loss()
        assert isinstance(loss, losses.Loss)
        if (factors := data.class_factors) is None:
            return loss, data
        # Class weights make a row matter more without making it more rows, so they go into the loss.
        assert data.weights is not None
        repeats = data.weights / blockwise.each_chunk(np.where(factors > 0, factors, 1).take, data.y, float)
        factors = factors * float(repeats.sum() / data.weights.sum())
        weighted, bounds = partial(_class_weighted, loss, factors), (0.0, loss.curvature[1] * factors.max())
        return replace(loss, f=weighted, curvature=bounds, likelihood="none"), data._replace(weights=repeats)

    def _coefficients(self) -> tuple[np.ndarray, Intercept]:
        return (
            (self.coef_[0], np.ravel(self.intercept_)[0]) if len(self.coef_) == 1 else (self.coef_.T, self.intercept_)
        )

    def _as_attributes(self, w: np.ndarray, b: Intercept) -> tuple[np.ndarray, Intercept]:
        # Adding one number to all of a softmax's intercepts changes nothing; the convention is that they sum to 0.
        return np.atleast_2d(w.T).copy(), b - np.mean(b) if w.ndim == 2 else np.array([b])


def _class_weighted(loss: Loss, factors: np.ndarray, scores: Tensor, labels: Tensor) -> Tensor:
    return loss(scores, labels) * mg.Tensor(factors)[labels]
