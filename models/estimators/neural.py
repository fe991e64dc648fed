"""Multilayer perceptrons as estimators."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

import optim
from models.checks import check_count, check_flag, check_number
from models.estimators import columns
from models.estimators.base import Estimator, all_or_nothing, draw_seed, report, run, run_again
from models.estimators.classifier import Classifier
from models.nn.layers import MLP, Activation
from models.runs import added, chosen_solver, is_full_batch, repays_compiling, scaled_loss, state_to_continue, tally

LR = 0.002  # Adam's default step on minibatches; on exact gradients it is ten times as long
PATIENCE = 10  # epochs without progress that end a fit
HELD_OUT = 10  # early stopping holds out one row in this many
SMALL = 512  # up to this many rows are one batch
EAGER_STEPS = 2000  # a fit this short ends sooner than the compiler would
PRECISIONS = (0.5, 1.25, 3.0, 7.5, 19.0)  # the default penalties of a classifier, times the number of rows
FOLDS = 3
MAX_VALIDATED = 5000  # on more rows than this, a classifier takes the first of those penalties untried
MAX_DENSE = 2**28  # the most numbers that a sparse X is expanded to


class NeuralModel(Estimator):
    """Trains an `MLP` on mean loss + l2/2·‖parameters‖². A subclass supplies the loss."""

    hidden: Any
    activation: Activation
    l2: float | None
    solver: Any
    batch_size: int | None
    early_stopping: bool
    tol: float
    epochs: int | None
    random_state: Any
    result_: optim.Result
    _loss: Callable[[], Callable[..., Any]]
    _score_shape: Callable[[], tuple[int, ...]]
    _precision: Callable[[np.ndarray, np.ndarray, Any], float]

    def _fit(self, X: Any, y: np.ndarray, weights: Any, precision: np.ndarray) -> None:
        self._check_arguments()
        rng = np.random.default_rng(draw_seed(self.random_state))
        if weights is not None and not weights.all():
            X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
        self._seen_ = tally(len(y), weights)
        self._x_units_ = _units(X, weights, precision)
        X = self._standardized(X)
        if self.l2 is None:
            self._seen_["l2"] = self._precision(X, y, weights) / self._seen_["weight"]

        validation = None
        if self.early_stopping:
            held = _held_out(y, rng, isinstance(self, Classifier))
            validation = self._problem(X[held], y[held], None if weights is None else weights[held], l2=0)
            X, y, weights = X[~held], y[~held], None if weights is None else weights[~held]

        batch_size = min(self.batch_size or (len(y) if len(y) <= SMALL else min(max(len(y) // 64, 32), 256)), len(y))
        method = chosen_solver(self.solver) or optim.Adam(10 * LR if batch_size == len(y) else LR)
        options: dict[str, Any]
        if is_full_batch(method):
            options = {"epochs": self.epochs or 1000, "batch_size": self.batch_size, "tol": self.tol}
        else:
            options = self._sampling(len(y), batch_size)
        if validation is not None:
            options |= {"validation": validation, "patience": PATIENCE}
        problem = self._problem(X, y, weights, self._l2())
        result = run(problem, self._network(X, rng), method, seed=draw_seed(rng), **options)

        if result.status in ("stopped", "stalled"):  # a line search stalls at the kinks of relu
            reason = "the loss on held-out rows or the objective" if self.early_stopping else "the objective"
            message = f"Converged at step {result.steps}: {reason} has stopped falling."
            result = replace(result, status="converged", success=True, message=message)
        elif result.status == "budget" and self.tol and "callback" in options:
            message = f"It did not converge: the objective was still falling after {options['epochs']} epochs."
            result = replace(result, success=False, message=message)
        report(self, result)
        self.result_ = result

    def _sampling(self, n: int, batch_size: int) -> dict[str, Any]:
        """The budget and the batches of a sampling method, and when to look at the objective."""
        epochs = self.epochs or max(200, math.ceil(EAGER_STEPS * batch_size / n))
        steps = math.ceil(epochs * n / batch_size)
        looks = epochs if self.early_stopping else min(epochs, math.ceil(steps / 10))  # each costs a pass
        return {
            "epochs": epochs,
            "batch_size": batch_size,
            "sampling": "replace" if isinstance(getattr(self.solver, "rule", None), optim.SAG) else "shuffle",
            "record": np.linspace(0, steps, looks + 1).astype(int),
            "callback": partial(_has_levelled_off, self.tol, max(PATIENCE * n / batch_size, 30)),
            "jit": steps > EAGER_STEPS and "auto",
        }

    def _partial_fit(self, X: Any, y: np.ndarray, weights: Any) -> None:
        """One pass over the rows in order. Unless `fit` came first, the columns stay as they are."""
        self._check_arguments()
        if self.early_stopping:
            raise ValueError("partial_fit trains on every row that it gets, so it needs early_stopping=False")
        method = chosen_solver(self.solver, sampling=True) or optim.Adam(LR)
        n = len(y)
        new = tally(n, weights)
        first = not hasattr(self, "result_")
        if first:
            self._x_units_ = np.zeros(X.shape[1]), np.ones(X.shape[1])
        seen = getattr(self, "_seen_", {})
        self._seen_ = seen | added(seen, new)
        X = self._standardized(X)
        # Rows count by their own weights, so the penalty must count by the mean weight.
        l2 = self._l2() * self._seen_["weight"] / self._seen_["rows"]
        state, batch_size = state_to_continue(self, method), min(self.batch_size or 32, n)
        self.result_ = run_again(
            self._problem(X, y, weights, l2, mean_weight=new["weight"] / n),
            self._network(X, draw_seed(self.random_state)) if first else self.result_.x,
            method,
            repays_compiling(n / batch_size, state),
            state=state,
            sampling="order",
            epochs=1,
            batch_size=batch_size,
            record=2,
        )

    def _check_arguments(self) -> None:
        for width in self._widths():
            check_count("each width in hidden", width)
        for name in ("epochs", "batch_size"):
            check_count(name, getattr(self, name), optional=True)
        check_number("l2", self.l2, optional=True)
        check_number("tol", self.tol)
        check_flag("early_stopping", self.early_stopping)

    def _widths(self) -> list[Any]:
        return list(self.hidden) if np.ndim(self.hidden) else [self.hidden]

    def _l2(self) -> float:
        """The penalty: the user's, or else the one that `fit` chose, or else one that falls as rows arrive."""
        if self.l2 is not None:
            return float(self.l2)
        return self._seen_.get("l2", self._seen_.get("precision", PRECISIONS[0]) / self._seen_["weight"])

    def _network(self, X: np.ndarray, seed: Any) -> MLP:
        return MLP([X.shape[1], *self._widths(), math.prod(self._score_shape())], self.activation, seed, X.dtype)

    def _problem(self, X: np.ndarray, y: np.ndarray, weights: Any, l2: float, mean_weight: float = 1) -> Any:
        loss = scaled_loss(partial(_network_loss, self._loss(), self._score_shape()), mean_weight)
        return optim.FiniteSum(loss, X, y, weights=weights, penalty=optim.L2(l2) if l2 else None)

    def _standardized(self, X: Any) -> np.ndarray:
        if hasattr(X, "toarray"):
            if math.prod(X.shape) > MAX_DENSE:
                raise ValueError(
                    f"a network works on dense rows, and a sparse X of shape {X.shape} is too large to expand; "
                    "use partial_fit on pieces, reduce the columns with TruncatedSVD, or use a linear model"
                )
            X = X.toarray()
        mean, scale = self._x_units_
        X = np.subtract(X, mean, out=np.empty(X.shape, X.dtype), casting="same_kind")
        X /= scale
        return X

    def _scores(self, X: Any) -> np.ndarray:
        X = self._prediction_data(X)
        rows = max(2**20 // max([X.shape[1], *self._widths()]), 1)
        parts = [self.result_.x.predict(self._standardized(X[i : i + rows])) for i in range(0, X.shape[0], rows)]
        return np.concatenate(parts).reshape(-1, *self._score_shape())


class MLPClassifier(Classifier, NeuralModel):
    """A multilayer perceptron trained on the cross-entropy, on columns that it standardizes itself.

    `hidden` lists the widths of the hidden layers. `solver` is "auto", which is Adam, or any method of `optim`.
    The fit ends once the objective has not fallen by `tol` for 10 epochs or, with `early_stopping`, once the loss on
    a held-out tenth of the rows has not fallen for as long. `result_` holds the run, and `result_.x` the network.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]] * 10, ["even", "odd", "odd", "even"] * 10
    >>> MLPClassifier(random_state=0).fit(X, y).predict([[0, 1], [1, 1]]).tolist()
    ['odd', 'even']
    """

    def __init__(
        self,
        hidden: Any = (100,),
        activation: Activation = "relu",
        l2: float | None = None,
        solver: Any = "auto",
        batch_size: int | None = None,
        early_stopping: bool = False,
        *,
        class_weight: Any = None,
        tol: float = 1e-4,
        epochs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.l2 = l2
        self.solver = solver
        self.batch_size = batch_size
        self.early_stopping = early_stopping
        self.class_weight = class_weight
        self.tol = tol
        self.epochs = epochs
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network. A row of weight 2 counts as two rows."""
        self._fit(*self._labelled_data(X, y, sample_weight), columns.precision(X))
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Go on with one pass over these rows, in order. Scale the columns first. The first call lists `classes`."""
        self._partial_fit(*self._labelled_part(X, y, sample_weight, classes))
        return self

    def _precision(self, X: np.ndarray, y: np.ndarray, weights: Any) -> float:
        """The penalty, times the number of rows, with the least cross-validated loss.

        No cheap estimate tells noisy labels from a clean but intricate rule, so short runs of the network itself do.
        """
        is_short = self.early_stopping or (self.epochs or math.inf) < 100  # stopping early does a penalty's work
        if is_short or len(y) > MAX_VALIDATED:
            return PRECISIONS[0]
        weights = np.ones(len(y)) if weights is None else weights
        indicators = (y[:, None] == np.arange(len(self.classes_))).astype(float)
        indicators -= np.average(indicators, 0, weights)
        indicators /= np.sqrt(np.average(indicators**2, 0, weights).mean())
        if _noise_variance(X, indicators) < 0.2:  # even a crude model predicts these labels
            return PRECISIONS[0]
        paths = [self._held_out_losses(X, y, weights - held, held) for held in _folds(X, y, weights)]
        best, least = PRECISIONS[0], math.inf
        for precision, losses in zip(PRECISIONS, zip(*paths)):
            if sum(losses) >= least:
                break
            best, least = precision, sum(losses)
        return best

    def _held_out_losses(self, X: np.ndarray, y: np.ndarray, kept: np.ndarray, held: np.ndarray) -> Iterator[float]:
        """The total loss under the weights `held` for each penalty in turn, as one network is trained under `kept`."""
        training, validation = ((X[w > 0], y[w > 0], w[w > 0]) for w in (kept, held))
        network, state, steps = self._network(X, 0), None, 150
        for precision in PRECISIONS:
            result = run_again(
                self._problem(*training, precision / kept.sum()),
                network,
                optim.Adam(10 * LR),
                repays=True,
                state=state,
                steps=steps,
                batch_size=min(len(training[1]), SMALL),
                sampling="shuffle",
                record=2,
            )
            network, state, steps = result.x, result.state, 60
            yield float(self._problem(*validation, 0)(network)) * held.sum()


class MLPRegressor(MultiOutputMixin, RegressorMixin, NeuralModel):
    """A multilayer perceptron trained on the squared loss, on columns and targets that it standardizes itself.

    y has one column or several. The arguments are those of `MLPClassifier`.

    >>> X = np.linspace(-1, 1, 100)[:, None]
    >>> MLPRegressor(random_state=0).fit(X, 1000 * X[:, 0] ** 2).score(X, 1000 * X[:, 0] ** 2) > 0.99
    True
    """

    def __init__(
        self,
        hidden: Any = (100,),
        activation: Activation = "relu",
        l2: float | None = None,
        solver: Any = "auto",
        batch_size: int | None = None,
        early_stopping: bool = False,
        *,
        tol: float = 1e-4,
        epochs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.l2 = l2
        self.solver = solver
        self.batch_size = batch_size
        self.early_stopping = early_stopping
        self.tol = tol
        self.epochs = epochs
        self.random_state = random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network. A row of weight 2 counts as two rows."""
        precision = columns.precision(X)
        X, y, weights = self._training_data(X, y, sample_weight)
        mean, scale = (part.reshape(y.shape[1:]) for part in columns.moments(y.reshape(len(y), -1), weights, name="y"))
        self._y_units_ = mean, scale  # a constant y has the scale 0, and so is predicted exactly
        self._fit(X, (y - mean) / np.where(scale > 0, scale, 1), weights, precision)
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Go on with one pass over these rows, in order. Scale the columns and y first."""
        first = not hasattr(self, "result_")
        X, y, weights = self._training_data(X, y, sample_weight, reset=first)
        if first:
            self._y_units_ = np.zeros(y.shape[1:]), np.ones(y.shape[1:])
        mean, scale = self._y_units_
        if y.shape[1:] != mean.shape:
            raise ValueError(f"the rows of y have shape {y.shape[1:]}, but in the earlier fit {mean.shape}")
        scale = np.where((scale > 0) | np.all(y == mean, axis=0), scale, 1)
        self._y_units_ = mean, scale
        self._partial_fit(X, (y - mean) / np.where(scale > 0, scale, 1), weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The network's output, in the units of y."""
        scores = self._scores(X)
        mean, scale = self._y_units_
        return mean + scale * scores

    def _loss(self) -> Callable[..., Any]:
        return optim.losses.squared

    def _precision(self, X: np.ndarray, y: np.ndarray, weights: Any) -> float:
        """As in Bayesian regression, the noise's variance over that of the weights, which is about 1/20."""
        return 20 * _noise_variance(X, y)

    def _score_shape(self) -> tuple[int, ...]:
        return self._y_units_[0].shape


def _network_loss(loss: Callable[..., Any], shape: tuple[int, ...], network: MLP, X: Any, y: Any) -> Any:
    return loss(network(X).reshape(len(X), *shape), y)


def _units(X: Any, weights: Any, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What to subtract from each column, and what to divide it by. A constant column is its own unit."""
    mean, deviation = columns.moments(columns.as_array(X), weights, precision)
    return mean, np.select([deviation > 0, mean != 0], [deviation, np.abs(mean)], 1.0)


def _held_out(y: np.ndarray, rng: np.random.Generator, are_labels: bool) -> np.ndarray:
    """A mask of the rows to validate on: a random sample that is spread evenly over the values of y."""
    order = np.lexsort((rng.random(len(y)), y.reshape(len(y), -1)[:, 0]))
    if len(y) < 2 * HELD_OUT:
        raise ValueError(f"early_stopping holds out a tenth of the rows and needs {2 * HELD_OUT} of them, not {len(y)}")
    if are_labels:  # one row of each class is always trained on
        order = np.delete(order, np.unique(y[order], return_index=True)[1])
    if len(order) <= HELD_OUT // 2:
        raise ValueError("early_stopping has no rows to hold out, as nearly every class has only one")
    return np.isin(np.arange(len(y)), order[HELD_OUT // 2 :: HELD_OUT])


def _folds(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """For each fold, the weight that it holds out of each row. Large tables need only some of the folds.

    Equal rows stay together, so that none vouches for its copy. If they are much of the data, all folds share them.
    """
    group = np.unique(X, axis=0, return_inverse=True)[1].ravel()
    totals = np.bincount(group, weights)
    labels = np.round(np.bincount(group, weights * y) / totals, 6)
    fold = np.lexsort((np.random.default_rng(0).random(len(totals)), labels)).argsort() % FOLDS
    is_shared = totals > max(totals.sum() / 30, 1.5)
    needed = min(math.ceil(SMALL * FOLDS / len(totals)), FOLDS)
    folds = [weights * np.where(is_shared, 1 / FOLDS, fold == k)[group] for k in range(needed)]
    return [held for held in folds if held.any() and (held < weights).any()]


def _has_levelled_off(tol: float, window: float, result: optim.Result) -> bool:
    """Whether the last `window` steps gained less than `tol`. A run is never ended on a spike of its loss."""
    values, is_recent = result.history["value"], result.history["step"] > result.steps - window
    recent, earlier = values[is_recent], values[~is_recent]
    return tol > 0 and earlier.size > 0 and recent.min() > earlier.min() - tol and values[-1] <= np.median(recent)


def _noise_variance(X: np.ndarray, y: np.ndarray) -> float:
    """The share of a standardized y that X cannot explain. Of two estimates that err upwards, the smaller."""
    rows = np.random.default_rng(0).permutation(len(y))[:1000]
    distinct = np.unique(np.column_stack([X[rows], y[rows]]), axis=0)  # a repeated row would predict itself
    X, y = np.hsplit(distinct, [X.shape[1]])
    gram = X @ X.T
    distances = np.diag(gram) - 2 * gram + np.diag(np.full(len(y), np.inf))
    by_neighbours = np.mean((y - y[distances.argmin(axis=1)]) ** 2) / 2
    inverse = np.linalg.inv(gram + np.eye(len(y)))
    by_ridge = np.mean((inverse @ y / np.diag(inverse)[:, None]) ** 2)  # its leave-one-out error
    return float(min(by_neighbours, by_ridge))
