"""A linear model's mean loss. Its rows' gradients, its curvature and its sparse passes all have a cheaper form."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import flatten
from optim import losses, methods
from optim.data.checks import is_sparse
from optim.data.rows import Data, OnDask
from optim.data.sources import BLOCK_NUMBERS, Batch
from optim.leaves import Layout, Leaves, Tree, to_numpy
from optim.linear import constants
from optim.linear.blocks import Matrix
from optim.penalties import Penalty
from optim.problems.base import as_function
from optim.problems.sums import FiniteSum, total_loss
from optim.problems.terms import Terms, Wrap

if TYPE_CHECKING:
    from optim.problems.objective import Objective

_NEWTON_SIZE, _NEWTON_WORK = 200, 1e8  # up to these parameters, and rows × their square, a Hessian is cheap
_COUNTED_ENTRIES = 10**5  # of a sparse X. With fewer, a pass costs less than the Python around scaling the columns


class LinearSum(FiniteSum):
    """The mean of `loss(X @ w, y)`, plus a penalty, for a dense or a sparse X.

    w has shape (d,), or (d, classes). With `intercept`, x is the pair (w, b), the prediction is
    X @ w + b, and b is not penalized. Knowing the model to be linear lets SAG and SAGA store one number
    a row, a sparse step cost only the row's entries, and step sizes be computed exactly.

    >>> problem = LinearSum(losses.squared, [[1.0], [2.0]], [2.0, 4.0])
    >>> float(problem([2.0])), float(problem([0.0]))
    (0.0, 5.0)
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        X: Data,
        y: Data,
        weights: Data = None,
        penalty: Penalty | None = None,
        intercept: bool = False,
    ) -> None:
        if is_sparse(y):
            raise TypeError("y must be dense; use y.toarray()")
        self.intercept = bool(intercept)
        self.predict = partial(_predict, self.intercept)
        self.loss = as_function("loss", loss)
        self._hold(partial(_linear_loss, loss, self.predict), {"X": X, "y": y}, weights, penalty)
        if self.X.ndim != 2:
            raise ValueError(f"X must have shape (rows, columns), not {self.X.shape}; for one column use X[:, None]")
        # The sum of the losses as a function of the predictions z: outer(z, (y,)) or outer(z, (y, weights)).
        self.outer = partial(total_loss, loss, weights is not None)
        self.stated = losses.stated(loss)
        if self.stated and self.stated.check_targets:
            self.stated.check_targets(self.y)
        self.sparse = is_sparse(self.X)

    @property
    def X(self) -> Matrix:
        return self.arrays[0]

    @property
    def y(self) -> np.ndarray:
        return self.arrays[1]

    @cached_property
    def block_rows(self) -> int:
        return self.n if self.sparse else max(int(BLOCK_NUMBERS / max(self.width, 8)), 16)

    @property
    def is_quadratic(self) -> bool:
        """Whether the loss states that its curvature is constant, as in least squares."""
        return self.stated is not None and self.stated.curvature[0] == self.stated.curvature[1]

    def penalized(self, x: Leaves) -> Leaves:
        return x[:1]

    def check(self, x: Tree) -> None:
        is_pair = isinstance(x, tuple | list) and len(x) == 2
        if is_pair != self.intercept or len(flatten(x)[0]) != 1 + self.intercept:
            expected = "the pair (w, b)" if self.intercept else "one array w; for a pair (w, b) pass intercept=True"
            raise ValueError(f"x must be {expected}")
        w, b = (np.shape(x[0]), np.shape(x[1])) if self.intercept else (np.shape(x), None)
        if len(w) not in (1, 2) or w[0] != self.X.shape[1]:
            d = self.X.shape[1]
            raise ValueError(f"X has {d} columns, so w must have shape ({d},) or ({d}, classes), not {w}")
        if b is not None and b != w[1:] and (b, len(w)) != ((1,), 1):
            raise ValueError(f"for w of shape {w}, the intercept must have shape {w[1:]}, not {b}")

    def outputs(self, size: int) -> int:
        """How many numbers the model predicts for a row. A flat x of this size has as many columns, row by row."""
        return size // (self.X.shape[1] + self.intercept)

    def loss_shape(self, x: Tree) -> losses.Loss:
        """What the loss states or, failing that, what it is measured to be for a model like x."""
        return self.stated or self.probe(partial(constants.measured_loss, np.shape(flatten(x)[0][0])[1:]))

    def terms(self, layout: Layout, wrap: Wrap) -> Terms:
        return SparseTerms(self, layout, wrap) if self.sparse else super().terms(layout, wrap)

    def pass_cost(self, size: int) -> tuple[int, float]:
        k = self.outputs(size)
        blocks, seconds = super().pass_cost(round(self.width * k))  # a sparse row meets few parameters
        return blocks, seconds + 1e-8 * self.n * (k - 1)  # the loss itself, of each further output

    def default_method(self, objective: "Objective", batch_size: int | None) -> methods.Method | methods.SearchMethod:
        from optim.linear.methods import ProximalNewton

        penalty, size = objective.penalty, objective.size
        if batch_size:
            return methods.LocalSGD(methods.SVRG()) if isinstance(self.rows, OnDask) else methods.SAGA()
        wants_curvature = penalty.is_elastic_net and (penalty.has_l1 or self._has_uneven_columns())
        if wants_curvature and self.loss_shape(objective.layout.start).strictly_convex:
            return ProximalNewton()
        # Newton is indifferent to the scale and correlation of columns, so it wins wherever a Hessian is cheap.
        if (penalty.smooth or penalty.is_box) and size <= _NEWTON_SIZE and self.n * size**2 <= _NEWTON_WORK:
            return methods.Newton()
        return super().default_method(objective, batch_size)

    def _has_uneven_columns(self) -> bool:
        """Whether a large sparse X has common and rare columns, as text has.

        A column's curvature goes with its count, and a gradient method's steps with the root of the curvatures' ratio.
        So from a ratio of 10, scaling by them saves two steps in three. The 3 keeps the chance counts of a thin sample
        from passing for unevenness.
        """
        if not self.sparse or self.X.nnz < _COUNTED_ENTRIES:
            return False
        counts = np.bincount(self.X.indices[:: 1 + self.X.nnz // _COUNTED_ENTRIES])
        return counts.max() > 10 * max(counts.mean(), 3)

    def row_gradients(self, layout: Layout, x: Leaves, batch: Batch) -> tuple[Leaves, Callable[[Leaves], Leaves]]:
        """A row's gradient is the row itself times the slope of its loss, so the slope is all there is to keep."""
        z, pullback = mg.vjp(lambda x: self.predict(layout.build(x), batch[0]), x)
        return [mg.grad(self.outer)(z, batch[1:])], lambda slopes: pullback(slopes[0])[0]

    def new_table(self, x: Leaves) -> Leaves:
        dtype = np.result_type(*x, self.X.dtype if self.X.dtype.kind == "f" else np.float32)
        return [np.zeros((self.n, *x[0].shape[1:]), dtype)]

    def origin(self) -> Tree:
        w = np.zeros((self.X.shape[1], *self.y.shape[1:]))
        return (w, np.zeros(w.shape[1:])) if self.intercept else w

    def global_constants(self, x: Tree = None) -> constants.GlobalConstants | None:
        loss = self.stated if x is None else self.loss_shape(x)
        is_bounded = loss is not None and 0 <= loss.curvature[0] <= loss.curvature[1] < np.inf
        return constants.GlobalConstants(self, loss) if loss and is_bounded else None

    def row_curvature(self, objective: "Objective", v: np.ndarray) -> float:
        """A row's curvature is that of its loss in the prediction, times its squared norm."""
        x = objective.layout.split(v)
        of_loss = lambda part, rows: constants.loss_curvatures(lambda z: part.outer(z, rows[1:]), _times(rows[0], x))
        return constants.greatest_of_rows(self, of_loss)


class SparseTerms(Terms):
    """For a sparse X: the engine differentiates the loss in the predictions, and SciPy multiplies by X and Xᵀ."""

    def __init__(self, problem: LinearSum, layout: Layout, wrap: Wrap) -> None:
        super().__init__(problem.total, layout, wrap)
        outer = problem.outer
        self._value = wrap(outer)
        self._value_and_grad = wrap(mg.value_and_grad(outer))
        self._hvp = wrap(lambda z, dz, rest: mg.hvp(lambda z: outer(z, rest), z, dz))

    def value(self, block: Batch, x: Leaves) -> Leaves:
        return [to_numpy(self._value(mg.Tensor(_times(block[0], x)), block[1:]))]

    def value_and_grad(self, block: Batch, x: Leaves) -> Leaves:
        value, slopes = self._value_and_grad(_times(block[0], x), block[1:])
        return [value, *_transposed_times(block[0], slopes, x)]

    def hvp(self, block: Batch, x: Leaves, u: Leaves) -> Leaves:
        X = block[0]
        return _transposed_times(X, self._hvp(_times(X, x), _times(X, u), block[1:]), x)


def _predict(intercept: bool, x: Tree, X: Matrix) -> Tensor:
    w = x[0] if intercept else x
    z = mg.matmul(X if X.dtype.kind == "f" and not is_sparse(X) else X.astype(w.dtype), w)
    return z + x[1] if intercept else z


def _linear_loss(loss: Callable[..., Any], predict: Callable[..., Tensor], x: Tree, X: Matrix, y: Tensor) -> Tensor:
    return loss(predict(x, X), y)


def _times(X: Matrix, x: Leaves) -> np.ndarray:
    w = x[0]  # 0 at most starts, where reading X would be wasted
    z = X @ w if w.any() else np.zeros((X.shape[0], *w.shape[1:]), np.result_type(X.dtype, w.dtype))
    return z + x[1] if len(x) == 2 else z


def _transposed_times(X: Matrix, slopes: np.ndarray, like: Leaves) -> Leaves:
    return [X.T @ slopes, *(slopes.sum(axis=0).reshape(intercept.shape) for intercept in like[1:])]
