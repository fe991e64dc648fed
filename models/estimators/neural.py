"""Multilayer perceptrons as estimators."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import minigrad as mg
import optim
from minigrad import Tensor
from minigrad.extend import auto_jit, flatten
from models.checks import check_count, check_flag, check_number
from models.estimators import columns, inputs
from models.estimators.base import RandomState, draw_seed, report
from models.estimators.classifier import Classifier, ClassWeight, Scores
from models.estimators.inputs import Data
from models.estimators.minimizer import Loss, Minimizer, Regressor
from models.estimators.validation import folds, held_out, noise_variance
from models.nn.layers import MLP, Activation
from models.runs import Solver, chosen_solver, is_full_batch, run, sampling_solver
from models.tables import Column, Matrix, Table, dense, spans
from optim.leaves import Leaves, number
from optim.methods.first_order.base import Clock, Oracle, State

if TYPE_CHECKING:
    from minigrad.core.trees import Structure

LR = 0.002  # Adam's default step on minibatches; on exact gradients it is ten times as long
PATIENCE = 10  # epochs without progress that end a fit
SMALL = 512  # up to this many rows are one batch
LEAST_STEPS = 2000  # the default budget allows this many, however few steps an epoch has
PRECISIONS = (0.5, 1.25, 3.0, 7.5, 19.0)  # the default penalties of a classifier, times the number of rows
_FIRST_TRIAL_STEPS, _TRIAL_STEPS = 150, 60  # that the first of them is tried for, and each later one
_TRIAL_METHOD = optim.Adam(10 * LR)
MAX_VALIDATED = 5000  # on more rows than this, a classifier takes the first of those penalties untried
MAX_DENSE = 2**28  # the most numbers that a sparse X is expanded to
_BLOCK_NUMBERS = 2**20  # of X, that are standardized at once for a prediction


@dataclass(eq=False, repr=False)
class NeuralModel(Minimizer):
    """Trains an `MLP` on mean loss + l2/2·‖parameters‖². A subclass supplies the loss and the default penalty."""

    hidden: int | Sequence[int] = (100,)
    activation: Activation = "relu"
    l2: float | None = None
    solver: Solver | str = "auto"
    batch_size: int | None = None
    early_stopping: bool = False
    _: KW_ONLY
    tol: float = 1e-4
    epochs: int | None = None
    random_state: RandomState = None

    def _precision(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
        """The default penalty for these standardized rows, times their total weight."""
        raise NotImplementedError

    def _fit(self, data: Data) -> None:
        self._check_arguments()
        rng = np.random.default_rng(draw_seed(self.random_state))
        X, y, weights = data[:3]
        if weights is not None and not weights.all():
            X, y, weights = _take(weights > 0, X, y, weights)
        self._count(data._replace(y=y, weights=weights))
        self._seen_["layers"] = self._layers()
        mean, measured = columns.moments(columns.as_array(X), weights)
        columns.report_rounding(mean, measured, data)
        deviation = columns.beyond_rounding(mean, measured, data)
        # A constant column is its own unit.
        self._x_units_ = mean, np.select([deviation > 0, mean != 0], [deviation, np.abs(mean)], 1.0)
        X = self._standardized(X)
        if self.l2 is None:
            self._seen_["l2"] = self._precision(X, y, weights) / self._seen_["weight"]

        validation = None
        if self.early_stopping:
            held = held_out(y, rng, isinstance(self, Classifier))
            validation = self._problem(*_take(held, X, y, weights))
            X, y, weights = _take(~held, X, y, weights)

        batch_size = min(self.batch_size or (len(y) if len(y) <= SMALL else min(max(len(y) // 64, 32), 256)), len(y))
        method = chosen_solver(self.solver) or optim.Adam(10 * LR if batch_size == len(y) else LR)
        options: dict[str, Any]
        if is_full_batch(method):
            options = {"epochs": self.epochs or 1000, "batch_size": self.batch_size, "tol": self.tol}
        else:
            options = self._sampling(len(y), batch_size)
        if validation is not None:
            options |= {"validation": validation, "patience": PATIENCE}
        problem = self._problem(X, y, weights, l2=self._l2())
        result = run(problem, self._network(X, rng), method, seed=draw_seed(rng), **options)

        if result.status == "stopped":  # by this estimator's own rule of convergence
            reason = "the loss on held-out rows or the objective" if self.early_stopping else "the objective"
            message = f"Converged at step {result.steps}: {reason} has stopped falling."
            result.status, result.success, result.message = "converged", True, message
        elif result.status == "budget" and self.tol and "callback" in options:
            message = f"It did not converge: the objective was still falling after {options['epochs']} epochs."
            result.success, result.message = False, message
        if result.status != "stalled":  # at the kinks of relu, that is how a line search normally ends
            report(self, result)
        self.result_, self._seen_["checksum"] = result, _checksum(result.x)

    def _sampling(self, n: int, batch_size: int) -> dict[str, Any]:
        """The budget and the batches of a sampling method, and when to look at the objective."""
        epochs = self.epochs or max(200, math.ceil(LEAST_STEPS * batch_size / n))
        steps = math.ceil(epochs * n / batch_size)
        is_sag = isinstance(getattr(self.solver, "rule", None), optim.SAG)
        looks = epochs if self.early_stopping else min(epochs, math.ceil(steps / 10))  # each costs a pass
        return {
            "epochs": epochs,
            "batch_size": batch_size,
            "sampling": "replace" if is_sag else "order" if batch_size == n else "shuffle",
            "record": np.linspace(0, steps, looks + 1).astype(int),
            "callback": partial(_has_levelled_off, self.tol, max(PATIENCE * n / batch_size, 30)),
        }

    def _partial_fit(self, data: Data) -> None:
        """One pass over the rows in order. Unless `fit` came first, the columns stay as they are."""
        self._check_arguments()
        if self.early_stopping:
            raise ValueError("partial_fit trains on every row that it gets, so it needs early_stopping=False")
        method = sampling_solver(self.solver) or optim.Adam(LR)
        first = not hasattr(self, "result_")
        if first:
            self._x_units_ = np.zeros(data.X.shape[1]), np.ones(data.X.shape[1])
        self._count(data)
        if self._seen_.setdefault("layers", self._layers()) != self._layers():
            raise ValueError("hidden or activation has changed, but partial_fit goes on with its network; call fit")
        X = self._standardized(data.X)
        network = self._network(X, draw_seed(self.random_state)) if first else self.result_.x
        problem = self._problem(X, data.y, data.weights, l2=self._l2() * self._mean_weight())
        # The solver's state would override parameters that the user has assigned or frozen since the last call.
        is_edited = self._seen_.get("checksum") not in (None, _checksum(network))
        state = None if is_edited else self._state_for(method)
        self._pass_over(problem.as_piece(), network, method, min(self.batch_size or 32, len(X)), state)
        self._seen_["checksum"] = _checksum(self.result_.x)

    def _check_arguments(self) -> None:
        for width in self._widths():
            check_count("each width in hidden", width)
        for name in ("epochs", "batch_size"):
            check_count(name, getattr(self, name), optional=True)
        check_number("l2", self.l2, optional=True)
        check_number("tol", self.tol)
        check_flag("early_stopping", self.early_stopping)

    def _widths(self) -> list[int]:
        return list(self.hidden) if isinstance(self.hidden, Iterable) else [self.hidden]

    def _layers(self) -> list[int | str]:
        """The arguments that shape the network, as a file can hold them."""
        return [*map(int, self._widths()), self.activation if isinstance(self.activation, str) else "a function"]

    def _l2(self) -> float:
        """The penalty: the user's, or else the one that `fit` chose, or else one that falls as rows arrive."""
        if self.l2 is not None:
            return float(self.l2)
        return self._seen_.get("l2", PRECISIONS[0] / self._seen_["weight"])

    def _network(self, X: np.ndarray, seed: int | np.random.Generator) -> MLP:
        return MLP([X.shape[1], *self._widths(), math.prod(self._score_shape())], self.activation, seed, X.dtype)

    def _problem(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, l2: float = 0) -> optim.FiniteSum:
        of_network = partial(_network_loss, self._loss(), self._score_shape())
        return optim.FiniteSum(of_network, X, y, weights=weights, penalty=optim.L2(l2) if l2 else None)

    def _standardized(self, X: Matrix) -> np.ndarray:
        if not isinstance(X, np.ndarray) and math.prod(X.shape) > MAX_DENSE:
            raise ValueError(
                f"a network works on dense rows, and a sparse X of shape {X.shape} is too large to expand; "
                "use partial_fit on pieces, reduce the columns with TruncatedSVD, or use a linear model"
            )
        mean, scale = self._x_units_
        X = np.subtract(dense(X), mean, out=np.empty(X.shape, X.dtype), casting="same_kind")
        X /= scale
        return X

    def _scores(self, X: Table) -> np.ndarray:
        X = inputs.for_prediction(self, X)
        network, n = self.result_.x, X.shape[0]
        rows = max(_BLOCK_NUMBERS // X.shape[1], 1)
        if n <= rows:
            scores = network.predict(self._standardized(X))
        else:
            scores = np.concatenate([network.predict(self._standardized(X[span])) for span in spans(n, rows)])
        return scores.reshape(n, *self._score_shape())

    def _forward_scores(self, X: Tensor) -> Tensor:
        mean, scale = self._x_units_
        scores = self.result_.x(((X - mean) / scale).astype(X.dtype))
        return scores if self._score_shape() else scores[:, 0]


@dataclass(eq=False, repr=False)
class MLPClassifier(Classifier, NeuralModel):
    """A multilayer perceptron trained on the cross-entropy, on columns that it standardizes itself.

    `hidden` lists the widths of the hidden layers. `solver` is "auto", which is Adam, or any method of `optim`.
    The fit ends once the objective has not fallen by `tol` for 10 epochs or, with `early_stopping`, once the loss on
    a held-out tenth of the rows has not fallen for as long. `result_` holds the run, and `result_.x` the network.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]] * 10, ["even", "odd", "odd", "even"] * 10
    >>> MLPClassifier(random_state=0).fit(X, y).predict([[0, 1], [1, 1]]).tolist()
    ['odd', 'even']
    """

    _: KW_ONLY
    class_weight: ClassWeight = None

    def _precision(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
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
        if noise_variance(X, indicators) < 0.2:  # even a crude model predicts these labels
            return PRECISIONS[0]
        paths = [self._held_out_losses(X, y, weights - held, held) for held in folds(X, y, weights)]
        best, least = PRECISIONS[0], math.inf
        for precision, losses in zip(PRECISIONS, zip(*paths)):
            if sum(losses) >= least:
                break
            best, least = precision, sum(losses)
        return best

    def _held_out_losses(self, X: np.ndarray, y: np.ndarray, kept: np.ndarray, held: np.ndarray) -> Iterator[float]:
        """The total loss under the weights `held` for each penalty in turn, as one network is trained under `kept`."""
        X = X.astype(np.float32)  # which is twice as fast, and exact enough to choose among five penalties
        training, validation = (_take(w > 0, X, y, (w / w.sum()).astype(X.dtype)) for w in (kept, held))
        leaves, structure = flatten(self._network(X, 0))
        state = _TRIAL_METHOD.initial_state([Tensor(leaf.detach().numpy()) for leaf in leaves])
        of_network = partial(_network_loss, self._loss(), self._score_shape())
        # Together these short runs repay the compiler. Through `minimize` each would cost more than its steps.
        trial = auto_jit(partial(_trial, of_network, structure), seconds=1.0)
        n, rng, done = len(training[1]), np.random.default_rng(0), 0
        for precision in PRECISIONS:
            steps = np.arange(done, done + (_TRIAL_STEPS if done else _FIRST_TRIAL_STEPS), dtype=float)
            batches = None if n <= SMALL else np.resize(rng.permutation(n), (len(steps), SMALL))
            state, loss = trial(state, np.array(precision / kept.sum()), steps, batches, training, validation)
            done += len(steps)
            yield float(loss) * held.sum()


class MLPRegressor(Regressor, NeuralModel):
    """A multilayer perceptron trained on the squared loss, on columns and targets that it standardizes itself.

    y has one column or several. The arguments are those of `MLPClassifier`.

    >>> X = np.linspace(-1, 1, 100)[:, None]
    >>> MLPRegressor(random_state=0).fit(X, 1000 * X[:, 0] ** 2).score(X, 1000 * X[:, 0] ** 2) > 0.99
    True
    """

    def predict(self, X: Table) -> np.ndarray:
        """The network's output, in the units of y."""
        return self._in_units_of_y(self._scores(X))

    def _forward(self, X: Tensor) -> Tensor:
        return self._in_units_of_y(self._forward_scores(X))

    def _in_units_of_y(self, scores: Scores) -> Scores:
        mean, scale = self._y_units_
        return scores * scale + mean

    def _fit(self, data: Data) -> None:
        mean, scale = columns.moments(data.y.reshape(len(data.y), -1), data.weights, name="y")
        super()._fit(self._in_units(data, mean.reshape(data.shape), scale.reshape(data.shape)))

    def _partial_fit(self, data: Data) -> None:
        mean, scale = getattr(self, "_y_units_", (np.zeros(data.shape), np.ones(data.shape)))
        has_begun_to_vary = (scale == 0) & np.any(data.y != mean, axis=0)
        super()._partial_fit(self._in_units(data, mean, np.where(has_begun_to_vary, 1, scale)))

    def _in_units(self, data: Data, mean: np.ndarray, scale: np.ndarray) -> Data:
        """Standardize y, and remember how. A constant y has the scale 0, and so is predicted exactly."""
        self._y_units_ = mean, scale
        return data._replace(y=(data.y - mean) / np.where(scale > 0, scale, 1))

    def _precision(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
        """As in Bayesian regression, the noise's variance over that of the weights, which is about 1/20."""
        return 20 * noise_variance(X, y)

    def _score_shape(self) -> tuple[int, ...]:
        return self._y_units_[0].shape


def _network_loss(loss: Loss, shape: tuple[int, ...], network: MLP, X: Tensor, y: Tensor) -> Tensor:
    return loss(network(X).reshape(len(X), *shape), y)


def _trial(
    of_network: Loss,
    structure: "Structure",
    state: State,
    l2: Tensor,
    steps: Tensor,
    batches: Tensor | None,
    training: tuple[Tensor, ...],
    validation: tuple[Tensor, ...],
) -> tuple[State, Tensor]:
    """Adam's state after these steps, on all rows or on `batches` of them, and the mean held-out loss."""

    def mean_loss(x: Leaves, X: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        return (of_network(structure.build(x), X, y) * shares).sum() / shares.sum()

    def step(state: State, draw: tuple[Tensor, Tensor | None]) -> tuple[State, None]:
        k, batch = draw
        rows = training if batch is None else [array[batch] for array in training]
        gradient = lambda x: [g + number(l2) * leaf for g, leaf in zip(mg.grad(mean_loss)(x, *rows), x)]
        clock = Clock(number(k), number(10 * LR), number(10 * LR))
        return _TRIAL_METHOD.next_state(state, Oracle(gradient, lambda x, lr: x), clock), None

    state = mg.scan(step, state, (steps, batches))[0]
    return state, mean_loss(_TRIAL_METHOD.iterate(state), *validation)


def _checksum(network: MLP) -> int:
    return zlib.crc32(b"".join(parameter.detach().numpy().tobytes() for parameter in network.parameters()))


def _take(
    rows: np.ndarray, X: Matrix, y: np.ndarray, weights: Column | None
) -> tuple[Matrix, np.ndarray, Column | None]:
    return X[rows], y[rows], None if weights is None else weights[rows]


def _has_levelled_off(tol: float, window: float, result: optim.Result) -> bool:
    """Whether the last `window` steps gained less than `tol`. A run is never ended on a spike of its loss."""
    values, is_recent = result.history["value"], result.history["step"] > result.steps - window
    recent, earlier = values[is_recent], values[~is_recent]
    return tol > 0 and earlier.size > 0 and recent.min() > earlier.min() - tol and values[-1] <= np.median(recent)
