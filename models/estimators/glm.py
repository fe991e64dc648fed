"""Generalized linear models. A family is a loss and a link; every derivative comes from the engine."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logit
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

import optim
from minigrad import Tensor
from models.checks import check_number
from models.estimators import blockwise, columns, inputs, paths
from models.estimators.base import all_or_nothing
from models.estimators.conditioning import Intercept
from models.estimators.inputs import Data
from models.estimators.linear_model import LinearModel, Setting, Targets
from models.estimators.minimizer import Loss
from models.runs import Solver, run
from models.tables import Column, Table
from optim.leaves import Tree
from optim.linear import direct

FAR = 700.0  # a score whose exponential is at the edge of float64
# Huber's delta, in medians of the absolute residuals. On normal noise that is 1.345 deviations, and 95% as efficient
# as least squares (Huber, 1981).
_DELTA = 1.345 / 0.6744897501960817
_MOST_RESCALINGS = 50
_LEAST_UNIT = 1e-4  # of the spread of y, so that the default tolerance stays above rounding
_LEAST_DELTA = 1e-9  # of the first one; where most rows can be fitted exactly, delta would fall for ever


class Family(NamedTuple):
    loss: Loss
    link: Callable[[Column], Column] = np.positive  # from the mean of y to the score z
    mean: Callable[[Column], Column] = np.positive  # and back
    refuses: Callable[[Column], Column] = np.isnan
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

    `delta` is in the units of y. None stands for 1.345 times the residuals' scale, which is their median size over
    0.6745, and is found along with the fit; `delta_` is the one in use. The other arguments, and what a fit sets,
    are those of `LinearRegression`.

    >>> claims, years = [2, 4, 3, 9], [1.0, 2.0, 0.5, 1.5]
    >>> model = GLM("poisson").fit([[0], [0], [1], [1]], claims, offset=np.log(years))
    >>> model.predict([[0], [1]]).round(6)  # claims a year
    array([2., 6.])
    """

    family: str | Loss = "poisson"
    _: KW_ONLY
    l2: float | str = 0
    l1: float | str = 0
    fit_intercept: bool = True
    solver: Solver | str = "auto"
    delta: float | None = None

    @all_or_nothing
    def fit(self, X: Table, y: Table, sample_weight: Table | None = None, offset: Table | None = None) -> Self:
        """Learn afresh. A row of weight 2 counts as two rows. `offset` is added to z: for counts, log(exposure)."""
        check_number("delta", self.delta, optional=True, positive=True)
        self._family()
        data = inputs.for_training(self, X, y, sample_weight, chunks=True)
        data = data._replace(y=self._checked(data.y), shape=())
        if offset is not None:
            offsets = self._offsets(offset, data.y)
            data = data._replace(y=np.stack([data.y, offsets], axis=1))
            self._seen_ = {"offset": bool(offsets.any())}
        # The loss of a row of weight 0 may overflow, and 0·inf is NaN. But folds need the rows in their places.
        if data.weights is not None and "cv" not in (self.l1, self.l2):
            is_at_hand = not (blockwise.is_chunked(data.X) or blockwise.is_mapped(data.X))
            if is_at_hand and not (kept := data.weights > 0).all():
                data = data._replace(X=data.X[kept], y=data.y[kept], weights=data.weights[kept])
        self._fit(data)
        return self

    def predict(self, X: Table, offset: Table | None = None) -> np.ndarray:
        """The mean of y for each row. For a loss of your own, which has no link, z itself."""
        z = self._scores_by_blocks(X)
        return self._family().mean(z if offset is None else z + self._offsets(offset, z))

    def score(self, X: Table, y: Table, sample_weight: Table | None = None, offset: Table | None = None) -> float:
        """D², the share of the deviance that the columns explain, beyond an intercept and the offset. For Huber, R².

        After a fit with an offset, this needs one too.
        """
        family, z = self._family(), np.asarray(self._scores_by_blocks(X))
        if offset is None and self._seen_.get("offset"):
            raise ValueError(
                "the model was fitted with an offset, so its score needs the offsets of these rows: pass offset=..., "
                "or offset=0 if y is already for one unit of exposure"
            )
        y = self._checked(inputs.as_column("y", np.ravel(y), len(z)))
        offset = np.zeros(len(z)) if offset is None else np.asarray(self._offsets(offset, z))
        weights = inputs.as_weights(sample_weight, len(z))
        if weights is not None:
            z, y, offset, weights = (column[weights > 0] for column in (z, y, offset, weights))
        if self.family == "huber":
            return float(r2_score(y - offset, z, sample_weight=weights))

        data = Data(np.ones((len(y), 1)), np.column_stack([y, offset]), weights, np.zeros(1), ())
        with np.errstate(all="ignore"):
            losses = lambda z: np.asarray(family.loss(z, y))
            links = _USUAL_LINKS if callable(self.family) else [family.link]
            least = np.fmin.reduce([losses(_linked(link, y)) for link in links])
            null = self._intercept_for(data)
            if (offset.any() or callable(self.family)) and abs(null) != FAR:
                problem = optim.LinearSum(self._loss_on(data), data.X, data.y, weights)
                null = float(paths.best_intercept(problem, null, self._default_method(data), self._unit(data, null)))
            left, whole = (np.average(losses(z + offset) - least, weights=weights) for z in (z, null))
        is_constant = whole <= 1e-14 * np.abs(least).max() + np.exp(1 - FAR)
        return float(np.isclose(left, 0) if is_constant else 1 - left / whole)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family in ("poisson", "gamma", "binomial")
        return tags

    def _forward(self, X: Tensor) -> Tensor:
        return self._family().mean(self._forward_scores(X))

    def _family(self) -> Family:
        if callable(self.family):
            return Family(self.family)
        if not isinstance(self.family, str) or self.family not in FAMILIES:
            raise ValueError(
                f"family must be one of {list(FAMILIES)} or a function loss(z, y), not {self.family!r}. "
                "For normal noise, use LinearRegression"
            )
        return FAMILIES[self.family]

    def _checked(self, y: Column) -> Column:
        if y.shape[1:] not in ((), (1,)):
            raise ValueError(f"y must hold one number for each row, but has shape {y.shape}")
        family, y = self._family(), y.reshape(-1).astype(np.float64)
        if (refused := family.refuses(y)).any():
            row = int(refused.argmax())
            raise ValueError(
                f"the {self.family} family takes {family.targets}, but y is {float(y[row]):g} in row {row}"
            )
        return y

    def _offsets(self, offset: Table, like: Column) -> Column:
        if blockwise.is_chunked(like, offset):
            return blockwise.aligned(like[:, None], offset if np.ndim(offset) else 0 * like + offset, None)[1].ravel()
        offset = inputs.as_column("offset", offset, len(like))
        if self._family().link is not np.positive and np.abs(offset).max() > FAR / 2:
            raise ValueError(
                f"offset reaches {offset[np.abs(offset).argmax()]:g}, but it is added on the scale of the link, "
                "where that overflows; for an exposure, pass np.log(exposure)"
            )
        return offset

    @blockwise.by_blocks
    def _scores_by_blocks(self, X: Table) -> np.ndarray:
        return self._scores(X)

    def _loss_on(self, data: Data) -> Loss:
        loss = self._family().loss
        return _for_targets(partial(loss, delta=self.delta_) if self.family == "huber" else loss, data.y)

    def _targets(self, data: Data) -> Targets:
        if self.family == "huber":
            return self._robust_targets(data)
        intercept = self._intercept_for(data) if self.fit_intercept else 0.0
        if abs(intercept) == FAR and not callable(self.family):
            same = float(_without_offset(data.y).max()) if intercept > 0 else 0.0
            raise ValueError(f"y is {same:g} in every row, so the {self.family} model has no finite intercept")
        return Targets(None, intercept, self._unit(data, intercept))

    def _intercept_for(self, data: Data) -> float:
        """One that suits the size of y. It is ±FAR where there is no finite one."""
        means = columns.moments(data.y.reshape(len(data.y), -1), data.weights, name="y")[0]
        mean, shift = means[0], means[1:].sum()
        if not callable(self.family):
            level = _linked(self._family().link, mean)
            return float(level if abs(level) == FAR else level - shift)
        guesses = [_linked(link, mean) - shift for link in (np.zeros_like, *_USUAL_LINKS)]
        values = np.array([self._null_loss(data, b) for b in guesses])
        return float(guesses[np.where(np.isfinite(values), values, np.inf).argmin()])

    def _null_loss(self, data: Data, intercept: float) -> float:
        problem = optim.LinearSum(self._loss_on(data), np.ones((len(data.y), 1)), data.y, data.weights)
        with np.errstate(all="ignore"):
            return float(problem(np.array([intercept]))) if np.isfinite(intercept) else np.inf

    def _unit(self, data: Data, intercept: float) -> float:
        """The root of the size of the loss."""
        if self.family == "poisson":
            return float(np.average(_without_offset(data.y), weights=data.weights) or 1.0) ** 0.5
        if self._family().link is np.positive:
            return abs(self._null_loss(data, intercept)) ** 0.5 or 1.0
        return 1.0

    def _default_method(self, data: Data) -> Solver | None:
        """Newton's steps need a convex loss that is curved. For any other, such as a quantile's, `optim` chooses."""
        if not callable(self.family):
            return direct.METHOD
        y = _without_offset(data.y)
        problem = optim.LinearSum(self._family().loss, np.ones((len(y), 1)), y)
        return direct.METHOD if problem.loss_shape(np.zeros(1)).convex else None

    # Huber's loss

    def _robust_targets(self, data: Data) -> Targets:
        """The median of y for an intercept and, unless the user gave one, a first delta from the spread around it."""
        y = np.asarray(data.y if data.y.ndim == 1 else data.y[:, 0] - data.y[:, 1])
        weights = None if data.weights is None else np.asarray(data.weights)
        spread = columns.moments(y[:, None], weights, name="y")[1][0]
        centre = columns.median(y, weights) if self.fit_intercept else 0.0
        size = columns.median(np.abs(y - centre), weights) or float(spread) or abs(centre) or 1.0
        self.delta_ = float(self.delta or _DELTA * size)
        unit = (size * min(size, self.delta_)) ** 0.5
        return Targets(np.array(centre), 0.0, unit) if data.y.ndim == 1 and centre else Targets(None, centre, unit)

    def _tune(self, data: Data, setting: Setting) -> tuple[float, float]:
        strengths = super()._tune(data, setting)
        if self.family != "huber" or self.delta is not None:
            return strengths
        # A penalty counts beside the loss, whose size goes with delta. So it is chosen again once that is known.
        problem = self._problem(self._loss_on(data), setting.data, *setting.change.strengths(*strengths))
        self._rescaled(problem, self._start(problem, setting), setting)
        return super()._tune(data, setting)

    def _solve(self, problem: optim.LinearSum, start: Tree, setting: Setting) -> optim.Result:
        if self.family != "huber":
            return super()._solve(problem, start, setting)
        if self.delta is None and not hasattr(self, "path_"):
            start = self._rescaled(problem, start, setting)
            unit = max(self.delta_, _LEAST_UNIT * setting.targets.unit)
            setting = setting._replace(targets=setting.targets._replace(unit=unit))
            problem = _with_loss(problem, self._loss_on(setting.data))
        elif self.solver == "auto":
            # Far below the residuals, delta leaves almost no row curved. Wider losses of the same slope lead the way.
            for power in range(int(np.log10(max(setting.targets.unit**2 / self.delta_**2, 1))), 0, -1):
                wider = _for_targets(partial(_widened, self.delta_, 10.0**power), problem.y)
                start = _approach(_with_loss(problem, wider), start, setting.targets.unit * 1e-6)
        return super()._solve(problem, start, setting)

    def _rescaled(self, problem: optim.LinearSum, x: Tree, setting: Setting) -> Tree:
        """Fit, and set `delta_` by the residuals, until the two agree. Returns the last fit."""
        y = np.asarray(problem.y if problem.y.ndim == 1 else problem.y[:, 0] - problem.y[:, 1])
        weights = None if problem.weights is None else np.asarray(problem.weights)
        least = _LEAST_DELTA * self.delta_
        for _ in range(_MOST_RESCALINGS):
            x = _approach(_with_loss(problem, self._loss_on(setting.data)), x, self.delta_ * 1e-8)
            sizes = np.abs(y - _scores_of(problem, *self._pair(x)))
            before, self.delta_ = self.delta_, max(_DELTA * columns.median(sizes, weights), least)
            if abs(self.delta_ - before) <= 1e-7 * before:
                break
        return x


_USUAL_LINKS = (np.positive, np.log, logit)  # a user's loss does not say what its link is, so these are tried


def _linked(link: Callable[[Column], Column], mean: Column) -> Column:
    with np.errstate(all="ignore"):
        z = link(mean)
    return np.where(np.isinf(z), np.copysign(FAR, z), z)


def _with_loss(problem: optim.LinearSum, loss: Loss) -> optim.LinearSum:
    return optim.LinearSum(loss, problem.X, problem.y, problem.weights, problem.penalty, problem.intercept)


def _scores_of(problem: optim.LinearSum, w: np.ndarray, b: Intercept) -> np.ndarray:
    of_part = lambda part: [block[0] @ w + b for block in part.blocks()]
    return np.concatenate(problem.fold(of_part, operator.add))


def _approach(problem: optim.LinearSum, start: Tree, tol: float) -> Tree:
    return run(problem, start, direct.METHOD, steps=30, tol=tol, record=2, jit=False).x


def _for_targets(loss: Loss, y: Column) -> Loss:
    """The loss for y. An offset travels as its second column, so that every solver takes it."""
    if y.ndim == 1:
        return loss
    stated, shifted = optim.losses.stated(loss), partial(_with_offset, loss)
    return replace(stated, f=shifted, check_targets=None) if stated else shifted


def _with_offset(loss: Loss, z: Tensor, targets: Tensor) -> Tensor:
    return loss(z + targets[:, 1], targets[:, 0])


def _without_offset(y: Column) -> Column:
    return y if y.ndim == 1 else y[:, 0]


def _widened(delta: float, factor: float, z: Tensor, y: Tensor) -> Tensor:
    return optim.losses.huber(z, y, delta * factor) / factor
