"""Linear and logistic regression."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

import minigrad as mg
import optim
from models.checks import check_count, check_flag, check_number
from models.estimators import blockwise, columns
from models.estimators.base import Estimator, all_or_nothing, draw_seed, report, run, run_again
from models.estimators.classifier import Classifier
from models.runs import added, chosen_solver, default_budget, repays_compiling, scaled_loss, state_to_continue, tally

COMPILED_ROWS = 20_000  # on fewer rows, the few passes of the default solver do not repay the compiler


class LinearModel(Estimator):
    """Minimizes mean loss(X @ w + b, y) + l2/2·‖w‖² + l1·‖w‖₁. A subclass supplies the loss."""

    _fits_chunks = True

    l2: float | None
    l1: float
    fit_intercept: bool
    solver: Any
    tol: float | None
    epochs: int | None
    batch_size: int | None
    random_state: Any
    result_: optim.Result
    _loss: Callable[[], Callable[..., Any]]
    _coefficients: Callable[[], tuple[np.ndarray, Any]]
    _store: Callable[[np.ndarray, Any], None]

    def _fit(
        self,
        X: Any,
        y: np.ndarray,
        weights: Any,
        precision: np.ndarray,
        shape: tuple[int, ...],
        level: Any = 0,
        unit: float = 1,
    ) -> None:
        """Fit scores of this shape to y − level. The gradient is measured in `unit`s."""
        method = chosen_solver(self.solver) or optim.ProximalNewton(unit_free=True)
        X = columns.as_array(X)
        self._seen_ = tally(X.shape[0], weights)
        l1, l2 = self._strengths()
        change = self._preconditioner(X, weights, precision, method, int(np.prod(shape)))
        Z = change.apply(X)
        factor = 1 if change.scale is None else change.scale.min()  # under a penalty, those in use have the same
        problem = self._problem(self._loss(), Z, y - level, weights, l1 / factor, l2 / factor**2)

        tol, epochs = default_budget(method)
        may_separate = isinstance(self, Classifier) and l1 + l2 == 0
        is_small = len(y) < COMPILED_ROWS and not blockwise.is_chunked(X)
        result = run(
            problem,
            self._point(np.zeros((Z.shape[1], *shape)), np.zeros(shape)),
            method,
            tol=unit * (tol if self.tol is None else self.tol),
            epochs=epochs if self.epochs is None else self.epochs,
            batch_size=self.batch_size,
            seed=draw_seed(self.random_state),
            callback=(lambda so_far: so_far.value < 1e-6 / len(y)) if may_separate else None,
            jit=False if isinstance(method, optim.ProximalNewton) and is_small else "auto",
        )
        if self.tol is None and result.status == "stalled" and result.grad_norm <= 1e-6 * unit:
            # The default asks for more digits than nearly dependent columns hold.
            result = replace(result, status="converged", success=True, message="converged as far as rounding allows")
        if self.tol is None and self.solver == "auto" and l1 + l2 == 0 and result.success:
            result = self._refined(problem, result, unit)
        advice = "Raise `epochs` or `tol`, or scale the columns." if self.solver == "auto" else 'Try solver="auto".'
        if result.status == "stopped":
            message = "It cannot converge: the classes are separable, so without a penalty there is no optimum."
            result, advice = replace(result, success=False, message=message), "Set l2 > 0."
        report(self, result, advice)

        w, b = change.undo(*self._pair(result.x))
        self._store(w, b + level)
        # The result is to describe the user's problem, for example to `optim.confidence_interval`.
        loss = _centred_cross_entropy if self._loss() is optim.losses.cross_entropy and not l1 else self._loss()
        loss, weights = self._population(loss, y, weights)
        if Z is not X or np.any(level) or loss is not problem.loss:
            del Z, problem
            problem = self._problem(loss, X, y, weights, l1, l2)
        history = {name: values for name, values in result.history.items() if name != "x"}
        x = self._point(*self._coefficients())
        self.result_ = replace(result, x=x, problem=problem, history=history, x0=None, last=None, state=None)

    def confidence_interval(self, level: float = 0.95, weights: str = "frequency") -> tuple[Any, Any]:
        """`(low, high)` for the coefficients, each shaped like `result_.x`; see `optim.confidence_interval`.

        `weights="sampling"` reads `sample_weight` as importance, not as repeated rows. Class weights always are that.
        """
        check_is_fitted(self)
        return optim.confidence_interval(self.result_, level, weights=weights)

    def _refined(self, problem: optim.LinearSum, result: optim.Result, unit: float) -> optim.Result:
        """One more Newton step, where correlated columns made the last inexact. It restores the small coefficients."""
        if result.grad_norm <= 1e-14 * unit or isinstance(self, Classifier):
            return result
        last = run(problem, result.x, result.method, steps=1, tol=0, jit=False)
        return replace(result, x=last.x, value=last.value, grad_norm=last.grad_norm)

    def _population(self, loss: Any, y: Any, weights: Any) -> tuple[Any, Any]:
        """The same objective, as a loss and the weights that say how often each row was seen."""
        return loss, weights

    def _preconditioner(self, X: Any, weights: Any, precision: Any, method: Any, outputs: int) -> columns.Change:
        """A change of columns that helps this method. Each part copies X, so it is used only where it matters."""
        if getattr(method, "lr", None) is not None:
            return columns.Change()  # a step size that the user chose refers to the columns as they are
        (l1, l2), (n, d) = self._strengths(), X.shape
        # The Newton method is indifferent to scale and correlation, but a huge offset would cost it digits.
        newton = isinstance(method, optim.ProximalNewton)
        # A rotation leaves an L2 penalty alone, and makes a Hessian that would be too large smaller, or diagonal.
        worthwhile = newton and (n < d or (l2 > 0 and d * outputs > 2000))
        in_memory = isinstance(X, np.ndarray) and not blockwise.is_mapped(X)
        rotates = worthwhile and in_memory and l1 == 0 and min(n, d) <= 2000
        seeks_dependences = l1 + l2 == 0 and d <= columns.MAX_DEPENDENT and not rotates
        stride = max(n // max(2000, 2 * d), 1) if newton and weights is None else 1
        # What all rows show, a sample shows too. So all are read only if the sample gives a reason.
        for rows in [X[::stride], X] if stride > 1 else [X]:
            mean, deviation = columns.moments(rows, weights, precision)
            centre = mean * bool(self.fit_intercept)
            size, noise = np.hypot(deviation, mean - centre), precision * np.hypot(deviation, mean)
            dropped, flat = (size == 0) & (mean != 0), None
            # The solver would fit the rounding in dependent columns, unless a penalty or its own tolerance hides it.
            if seeks_dependences and np.any((noise > 1e-10 * size) & (size > 0)):
                dependent, flat = columns.dependences(rows, weights, centre, size, noise)
                dropped[dependent] = True
            if not dropped.any():
                break
        shift = columns.offsets(centre, deviation, beyond=100 if newton else 1)
        scale = None
        if not newton:
            scale = columns.scales(np.hypot(deviation, mean if shift is None else mean - shift), alike=l1 + l2 > 0)
        if dropped.any():
            scale = np.where(dropped, np.inf, 1.0 if scale is None else scale)
        if rotates:
            change = columns.Change(centre, scale)
            return replace(change, axes=columns.principal_axes(change.apply(X), noise * ~dropped))
        return columns.Change(shift, scale, flat=flat, centre=centre)

    def _partial_fit(self, X: Any, y: np.ndarray, weights: Any, shape: tuple[int, ...]) -> None:
        """One pass over the rows in order, on the columns as they are: their statistics are not known yet."""
        method = chosen_solver(self.solver, sampling=True)
        n, d = X.shape
        start = self._coefficients() if hasattr(self, "result_") else (np.zeros((d, *shape)), np.zeros(shape))
        if start[0].shape[1:] != shape:
            raise ValueError(f"the rows of y have shape {shape}, but in the earlier fit {start[0].shape[1:]}")
        seen, new = getattr(self, "_seen_", {}), tally(n, weights)
        self._seen_, weight = seen | added(seen, new), new["weight"]
        # Rows count by their own weights, so the penalty must count by the mean weight.
        l1, l2 = np.multiply(self._strengths(), self._seen_["weight"] / self._seen_["rows"])
        X = columns.as_array(X)
        if method is None:
            steepest = optim.theory.constants(self._problem(self._loss(), X, y, weights, 0, 0)).L_max * weight / n
            self._seen_["smoothness"] = max(float(steepest), seen.get("smoothness", 0.0))
            method = optim.Averaged(optim.SGD(0.5 / (self._seen_["smoothness"] + l2 or 1.0)), weights="linear")
        check_count("batch_size", self.batch_size, optional=True)
        state, batch_size = state_to_continue(self, method), self.batch_size or method.default_batch
        is_wide = hasattr(X, "toarray") and batch_size * d > 2**18  # a compiled step would make the batch dense
        self.result_ = run_again(
            self._problem(scaled_loss(self._loss(), weight / n), X, y, weights, l1, l2),
            self._point(*start),
            method,
            repays_compiling(n / batch_size, state) and not is_wide,
            state=state,
            sampling="order",
            epochs=1,
            batch_size=self.batch_size,
            record=2,
        )
        self._store(*self._pair(self.result_.x))

    def _strengths(self) -> tuple[float, float]:
        check_number("l1", self.l1)
        check_number("l2", self.l2, optional=isinstance(self, Classifier))
        check_number("tol", self.tol, optional=True)
        check_flag("fit_intercept", self.fit_intercept)
        default = 0.0 if self.l1 else 1 / self._seen_["weight"]
        return float(self.l1), default if self.l2 is None else float(self.l2)

    def _problem(self, loss: Any, X: Any, y: np.ndarray, weights: Any, l1: float, l2: float) -> optim.LinearSum:
        penalty = optim.ElasticNet(l1, l2) if l1 else optim.L2(l2) if l2 else None
        return optim.LinearSum(loss, X, y, weights, penalty, self.fit_intercept)

    def _point(self, w: np.ndarray, b: Any) -> Any:
        return (w, b) if self.fit_intercept else w

    def _pair(self, x: Any) -> tuple[np.ndarray, Any]:
        return x if self.fit_intercept else (x, np.zeros(x.shape[1:]))

    def _scores(self, X: Any) -> np.ndarray:
        X = self._prediction_data(X)
        w, b = self._coefficients()
        return X @ w + b

    def _format(self, X: Any) -> dict[str, Any]:
        """A memory map keeps its dtype, and is converted block by block."""
        return super()._format(X) | ({"dtype": None} if blockwise.is_mapped(X) else {})


class LinearRegression(MultiOutputMixin, RegressorMixin, LinearModel):
    """Least squares, ridge, lasso and elastic net: mean ½(X @ w + b − y)² + l2/2·‖w‖² + l1·‖w‖₁.

    X is dense, sparse, a memory map or a Dask array, and y has one column or several. `solver` is "auto" or any
    method of `optim`; `tol`, `epochs` and `batch_size` go to it, and None picks a value that suits it. A fit sets
    `coef_`, `intercept_` and `result_`, from which `optim.confidence_interval` gives intervals.

    >>> model = LinearRegression().fit([[0], [1], [2]], [100, 102, 104])
    >>> model.coef_.round(9), round(model.intercept_, 9)
    (array([2.]), 100.0)
    """

    def __init__(
        self,
        l2: float = 0,
        l1: float = 0,
        fit_intercept: bool = True,
        solver: Any = "auto",
        *,
        tol: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.l2 = l2
        self.l1 = l1
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.tol = tol
        self.epochs = epochs
        self.batch_size = batch_size
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the coefficients. A row of weight 2 counts as two rows."""
        read = self._chunked_data if blockwise.is_chunked(X, y, sample_weight) else self._training_data
        precision = columns.precision(X)
        X, y, weights = read(X, y, sample_weight)
        mean, deviation = columns.moments(y.reshape(len(y), -1), weights, name="y")
        level = mean * bool(self.fit_intercept)
        sizes = np.hypot(deviation, mean - level)
        unit = float(sizes[sizes > 0].min()) if sizes.any() else 1.0
        self._fit(X, y, weights, precision, y.shape[1:], level.reshape(y.shape[1:]), unit)
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Go on with one pass over these rows, in order. Scale the columns first."""
        X, y, weights = self._training_data(X, y, sample_weight, reset=not hasattr(self, "result_"))
        self._partial_fit(X, y, weights, y.shape[1:])
        return self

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

    def _loss(self) -> Callable[..., Any]:
        return optim.losses.squared

    def _coefficients(self) -> tuple[np.ndarray, Any]:
        return self.coef_.T, self.intercept_

    def _store(self, w: np.ndarray, b: Any) -> None:
        self.coef_ = w.T.copy()
        self.intercept_ = np.array(b) if w.ndim == 2 else float(b)


class LogisticRegression(Classifier, LinearModel):
    """Binary and multinomial logistic regression: mean cross-entropy + l2/2·‖w‖² + l1·‖w‖₁.

    `l2=None` means 1/n, where n is the sum of the weights (scikit-learn's C=1), or 0 if `l1` is set.
    `class_weight` is "balanced" or a dict by label. The other arguments are those of `LinearRegression`.

    >>> model = LogisticRegression().fit([[0], [1], [3], [4]], ["no", "no", "yes", "yes"])
    >>> model.predict([[0.5], [2.5]]).tolist()
    ['no', 'yes']
    """

    def __init__(
        self,
        l2: float | None = None,
        l1: float = 0,
        fit_intercept: bool = True,
        solver: Any = "auto",
        *,
        class_weight: Any = None,
        tol: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.l2 = l2
        self.l1 = l1
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.class_weight = class_weight
        self.tol = tol
        self.epochs = epochs
        self.batch_size = batch_size
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the coefficients. A row of weight 2 counts as two rows."""
        precision = columns.precision(X)
        X, y, weights = self._labelled_data(X, y, sample_weight)
        self._fit(X, y, weights, precision, self._score_shape())
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Go on with one pass over these rows, in order. Scale the columns first. The first call lists `classes`."""
        self._partial_fit(*self._labelled_part(X, y, sample_weight, classes), self._score_shape())
        return self

    def _population(self, loss: Any, y: Any, weights: Any) -> tuple[Any, Any]:
        """Class weights make a row matter more without making it more rows, so they go into the loss."""
        if self.class_weight is None:
            return loss, weights
        factors = self._class_factors_
        repeats = weights / blockwise.each_chunk(np.where(factors > 0, factors, 1).take, y, float)
        return partial(_class_weighted, loss, factors * float(repeats.sum() / weights.sum())), repeats

    def _coefficients(self) -> tuple[np.ndarray, Any]:
        return (self.coef_[0], self.intercept_[0]) if len(self.coef_) == 1 else (self.coef_.T, self.intercept_)

    def _store(self, w: np.ndarray, b: Any) -> None:
        self.coef_ = np.atleast_2d(w.T).copy()
        # Adding one number to all of a softmax's intercepts changes nothing; the convention is that they sum to 0.
        self.intercept_ = b - b.mean() if w.ndim == 2 else np.array([b])


def _class_weighted(loss: Callable[..., Any], factors: np.ndarray, scores: Any, labels: Any) -> Any:
    return loss(scores, labels) * mg.Tensor(factors)[labels]


def _centred_cross_entropy(logits: Any, labels: Any) -> Any:
    """Of all the optima of the cross-entropy this keeps one, whose logits sum to 0, so that intervals exist."""
    return optim.losses.cross_entropy(logits, labels) + logits.mean(axis=1) ** 2
