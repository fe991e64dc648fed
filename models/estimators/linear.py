"""Linear and logistic regression."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
import optim
from models.estimators import blockwise, columns
from models.estimators.classifier import Classifier
from models.estimators.inputs import Data
from models.estimators.linear_model import LinearModel
from models.estimators.minimizer import Loss, Regressor


class LinearRegression(Regressor, LinearModel):
    """Least squares, ridge, lasso and elastic net: mean ½(X @ w + b − y)² + l2/2·‖w‖² + l1·‖w‖₁.

    X is dense, sparse, a memory map or a Dask array, and y has one column or several. `solver` is "auto" or any
    method of `optim`; `tol`, `epochs` and `batch_size` go to it, and None picks a value that suits it. A fit sets
    `coef_`, `intercept_` and `result_`, and `summary()` gives their standard errors.

    `l1="cv"` or `l2="cv"` tries 100 penalties on the folds of `cv`, which is a number, a splitter of scikit-learn or a
    list of (train, test) rows. `l1_` and `l2_` are the penalties in use, and `path_` is what was tried.
    With `warm_start`, a fit starts from the last one.

    >>> model = LinearRegression().fit([[0], [1], [2]], [100, 102, 104])
    >>> model.coef_.round(9), round(model.intercept_, 9)
    (array([2.]), 100.0)
    """

    @blockwise.by_blocks
    def predict(self, X: Any) -> np.ndarray:
        """X @ coef_.T + intercept_."""
        return self._scores(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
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

    def _fit(self, data: Data, level: Any = 0, unit: float = 1) -> None:
        """Least squares follows the origin and the unit of y, so both are taken out."""
        mean, deviation = columns.moments(data.y.reshape(len(data.y), -1), data.weights, name="y")
        centre = mean * bool(self.fit_intercept)
        sizes = np.hypot(deviation, mean - centre)
        level = centre * (np.abs(centre) > 10 * deviation)  # nearer to 0 it costs no digit, and is only the start
        super()._fit(data, level.reshape(data.shape), float(sizes[sizes > 0].min()) if sizes.any() else 1.0)

    def _origin(self, data: Data) -> tuple[np.ndarray, Any]:
        (mean,) = columns.averages(data.y.reshape(len(data.y), -1), data.weights, lambda rows: (rows,))
        return super()._origin(data)[0], mean.reshape(data.shape) * bool(self.fit_intercept)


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
    class_weight: Any = None

    def _for_inference(self, data: Data) -> tuple[Loss, Data]:
        loss: Any = self._loss()
        if data.shape and not self.l1:  # among coefficients that sum to 0 over the classes, nothing changes
            loss = replace(loss, f=_centred_cross_entropy, curvature=(0.0, 1.5))
        if (factors := data.class_factors) is None:
            return loss, data
        # Class weights make a row matter more without making it more rows, so they go into the loss.
        repeats = data.weights / blockwise.each_chunk(np.where(factors > 0, factors, 1).take, data.y, float)
        factors = factors * float(repeats.sum() / data.weights.sum())
        weighted, bounds = partial(_class_weighted, loss, factors), (0.0, loss.curvature[1] * factors.max())
        return replace(loss, f=weighted, curvature=bounds, likelihood="none"), data._replace(weights=repeats)

    def _coefficients(self) -> tuple[np.ndarray, Any]:
        return (self.coef_[0], self.intercept_[0]) if len(self.coef_) == 1 else (self.coef_.T, self.intercept_)

    def _as_attributes(self, w: np.ndarray, b: Any) -> tuple[np.ndarray, Any]:
        # Adding one number to all of a softmax's intercepts changes nothing; the convention is that they sum to 0.
        return np.atleast_2d(w.T).copy(), b - b.mean() if w.ndim == 2 else np.array([b])


def _class_weighted(loss: Loss, factors: np.ndarray, scores: Any, labels: Any) -> Any:
    return loss(scores, labels) * mg.Tensor(factors)[labels]


def _centred_cross_entropy(logits: Any, labels: Any) -> Any:
    """Of all the optima of the cross-entropy this keeps one, whose logits sum to 0, so that intervals exist."""
    return optim.losses.cross_entropy(logits, labels) + logits.mean(axis=1) ** 2
