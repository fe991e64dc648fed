"""Generalized linear models. A family is a loss and a link; every derivative comes from the engine."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, logit
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

import optim
from models.checks import check_number
from models.estimators import blockwise, columns, inputs
from models.estimators.base import all_or_nothing
from models.estimators.inputs import Data
from models.estimators.linear_model import LinearModel
from models.estimators.minimizer import Loss
from models.runs import run

FAR = 700.0  # a score whose exponential is at the edge of float64


class Family(NamedTuple):
    loss: Loss
    link: Callable[[Any], Any] = np.positive  # from the mean of y to the score z
    mean: Callable[[Any], Any] = np.positive  # and back
    refuses: Callable[[Any], Any] = np.isnan
    targets: str = "numbers"


FAMILIES = {
    "poisson": Family(optim.losses.poisson, np.log, np.exp, lambda y: y < 0, "counts or rates, which are not negative"),
    "gamma": Family(optim.losses.gamma, np.log, np.exp, lambda y: y <= 0, "positive amounts, not zero or negative"),
    "binomial": Family(
        optim.losses.logistic,
        logit,
        expit,
        lambda y: (y < 0) | (y > 1),
        "shares between 0 and 1 (for successes / trials, pass the trials as sample_weight)",
    ),
    "huber": Family(optim.losses.huber),
}


@dataclass(eq=False, repr=False)
class GLM(RegressorMixin, LinearModel):
    """A generalized linear model: mean loss(z, y) + l2/2·‖w‖² + l1·‖w‖₁, where z = X @ w + b + offset.

    family       y                    loss(z, y)                `predict`
    "poisson"    counts or rates      exp(z) − yz               exp(z)
    "gamma"      positive amounts     y·exp(−z) + z             exp(z)
    "binomial"   0 or 1, or shares    log(1 + exp(z)) − yz      1/(1 + exp(−z))
    "huber"      numbers, outliers    `losses.huber`, `delta`   z
    a function   what it takes        one value for each row    z

    The other arguments, and what a fit sets, are those of `LinearRegression`.

    >>> claims, years = [2, 4, 3, 9], [1.0, 2.0, 0.5, 1.5]
    >>> model = GLM("poisson").fit([[0], [0], [1], [1]], claims, offset=np.log(years))
    >>> model.predict([[0], [1]]).round(6)  # claims a year
    array([2., 6.])
    """

    family: str | Loss = "poisson"
    _: KW_ONLY
    l2: Any = 0
    l1: Any = 0
    fit_intercept: bool = True
    solver: Any = "auto"
    delta: float = 1.0

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Learn afresh. A row of weight 2 counts as two rows. `offset` is added to z: for counts, log(exposure)."""
        family = self._family()
        data = inputs.for_training(self, X, y, sample_weight, chunks=True)
        data = data._replace(y=self._targets(data.y), shape=())
        mean = _mean(data.y, data.weights)
        with np.errstate(divide="ignore"):
            if self.fit_intercept and not np.isfinite(family.link(mean)):
                raise ValueError(f"y is {mean:g} in every row, so the {self.family} model has no finite intercept")
        if offset is not None:
            data = data._replace(y=np.stack([data.y, self._offsets(offset, data.y)], axis=1))
        # The loss of a row of weight 0 may overflow, and 0·inf is NaN. But folds need the rows in their places.
        may_drop = not (blockwise.is_chunked(data.X) or blockwise.is_mapped(data.X) or "cv" in (self.l1, self.l2))
        if may_drop and data.weights is not None and not (kept := data.weights > 0).all():
            data = data._replace(X=data.X[kept], y=data.y[kept], weights=data.weights[kept])
        self._fit(data, unit=np.sqrt(mean or 1.0) if self.family == "poisson" else 1.0)
        return self

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The mean of y for each row. For a loss of your own, which has no link, z itself."""
        z = self._linear(X, offset)
        return self._family().mean(z)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """D², the share of the deviance from the mean of y that is explained. Where there is no link, R²."""
        family, z = self._family(), np.asarray(self._linear(X, offset))
        y = self._targets(inputs.as_column("y", np.ravel(y), len(z)))
        weights = inputs.as_weights(sample_weight, len(z))
        if family.link is np.positive:
            return float(r2_score(y, z, sample_weight=weights))
        with np.errstate(divide="ignore"):
            exact, constant = (np.clip(family.link(mean), -FAR, FAR) for mean in (y, np.average(y, weights=weights)))
        losses = lambda z: np.asarray(family.loss(np.broadcast_to(z, y.shape), y))
        left, whole = (np.average(losses(z) - losses(exact), weights=weights) for z in (z, constant))
        return float(1 - left / whole if np.ptp(y) else np.isclose(left, 0))

    def summary(self, cov: str = "robust", level: float = 0.95, *, weights: str = "frequency") -> optim.Summary:
        """The table of coefficients, standard errors, p-values and intervals; see `LinearRegression.summary`."""
        table, problem = super().summary(cov, level, weights=weights), self.result_.problem
        counts_rows = cov == "robust" and weights == "frequency" and problem.weights is not None
        if counts_rows and self.family in ("binomial", "poisson") and (_without_offset(problem.y) % 1).any():
            note = (
                "A row of weight w was taken for w equal rows. If y is a share of w trials, or a rate over an exposure "
                'w, these errors are too small: use weights="sampling" or cov="model".'
            )
            return replace(table, notes=(*table.notes, note))
        return table

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family in ("poisson", "gamma", "binomial")
        return tags

    def _family(self) -> Family:
        check_number("delta", self.delta, positive=True)
        if callable(self.family):
            return Family(self.family)
        if not isinstance(self.family, str) or self.family not in FAMILIES:
            raise ValueError(
                f"family must be one of {list(FAMILIES)} or a function loss(z, y), not {self.family!r}. "
                "For normal noise, use LinearRegression"
            )
        family = FAMILIES[self.family]
        return family._replace(loss=partial(family.loss, delta=self.delta)) if self.family == "huber" else family

    def _targets(self, y: Any) -> Any:
        if y.shape[1:] not in ((), (1,)):
            raise ValueError(f"y must hold one number for each row, but has shape {y.shape}")
        family, y = self._family(), y.reshape(-1).astype(np.float64)
        if (refused := family.refuses(y)).any():
            row = int(refused.argmax())
            raise ValueError(
                f"the {self.family} family takes {family.targets}, but y is {float(y[row]):g} in row {row}"
            )
        return y

    def _offsets(self, offset: Any, like: Any) -> Any:
        if blockwise.is_chunked(like, offset):
            return blockwise.aligned(like[:, None], offset if np.ndim(offset) else 0 * like + offset, None)[1].ravel()
        offset = inputs.as_column("offset", offset, len(like))
        if self._family().link is not np.positive and np.abs(offset).max() > FAR / 2:
            raise ValueError(
                f"offset reaches {offset[np.abs(offset).argmax()]:g}, but it is added on the scale of the link, "
                "where that overflows; for an exposure, pass np.log(exposure)"
            )
        return offset

    def _linear(self, X: Any, offset: Any) -> Any:
        z = self._scores_by_blocks(X)
        return z if offset is None else z + self._offsets(offset, z)

    @blockwise.by_blocks
    def _scores_by_blocks(self, X: Any) -> np.ndarray:
        return self._scores(X)

    def _loss_on(self, data: Data) -> Loss:
        return _for_targets(self._family().loss, data.y)

    def _solve(self, problem: optim.LinearSum, start: Any, method: Any, unit: float) -> optim.Result:
        if self._family().link is np.positive:  # the loss is in the units of y
            unit = np.sqrt(abs(float(problem(start)))) or 1.0
        if self.family == "huber" and self.solver == "auto":
            # Far below the residuals, delta leaves almost no row curved. Wider losses of the same slope lead the way.
            X, y = problem.arrays
            for power in range(int(np.log10(max(unit**2 / self.delta**2, 1))), 0, -1):
                wider = _for_targets(partial(_widened, self.delta, 10.0**power), y)
                stage = optim.LinearSum(wider, X, y, problem.weights, problem.penalty, problem.intercept)
                start = run(stage, start, method, steps=30, tol=1e-6 * unit, jit=False).x
        return super()._solve(problem, start, method, unit)

    def _origin(self, data: Data) -> tuple[np.ndarray, Any]:
        """No slopes, and an intercept that suits the size of y."""
        y, offset = (data.y, 0 * data.y) if data.y.ndim == 1 else data.y.T
        w, mean, shift = np.zeros(data.X.shape[1]), _mean(y, data.weights), _mean(offset, data.weights)
        if not self.fit_intercept:
            return w, 0.0
        if not callable(self.family):
            return w, self._family().link(mean) - shift
        # A user's loss does not say what its link is, so the usual ones are tried.
        problem = optim.LinearSum(self._loss_on(data), np.ones((len(y), 1)), data.y, data.weights)
        with np.errstate(all="ignore"):
            guesses = [b - shift for b in (0.0, mean, np.log(mean)) if np.isfinite(b)]
            values = np.array([problem(np.array([b])) for b in guesses], float)
        return w, guesses[np.where(np.isfinite(values), values, np.inf).argmin()]

    def _default_method(self, data: Data) -> Any:
        """Newton's steps need a convex loss that is curved. For any other, such as a quantile's, `optim` chooses."""
        if not callable(self.family):
            return super()._default_method(data)
        y = _without_offset(data.y)
        problem = optim.LinearSum(self._family().loss, np.ones((len(y), 1)), y)
        return super()._default_method(data) if problem.loss_shape(np.zeros(1)).convex else None


def _for_targets(loss: Loss, y: Any) -> Loss:
    """The loss for y. An offset travels as its second column, so that every solver takes it."""
    if y.ndim == 1:
        return loss
    stated, shifted = optim.losses.stated(loss), partial(_with_offset, loss)
    return replace(stated, f=shifted, check_targets=None) if stated else shifted


def _with_offset(loss: Loss, z: Any, targets: Any) -> Any:
    return loss(z + targets[:, 1], targets[:, 0])


def _without_offset(y: Any) -> Any:
    return y if y.ndim == 1 else y[:, 0]


def _widened(delta: float, factor: float, z: Any, y: Any) -> Any:
    return optim.losses.huber(z, y, delta * factor) / factor


def _mean(column: Any, weights: Any) -> float:
    return float(columns.moments(column[:, None], weights, name="y")[0][0])
