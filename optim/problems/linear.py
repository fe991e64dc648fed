"""A linear model's mean loss. Its rows' gradients, its curvature and its sparse passes all have a cheaper form."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import flatten, why_not_compilable
from optim import losses, methods
from optim.data.checks import is_sparse
from optim.data.sources import BLOCK_NUMBERS, Batch
from optim.leaves import FIXED, Layout, Leaves, to_numpy
from optim.penalties import Penalty
from optim.problems import linear_curvature as curvature
from optim.problems.base import as_function
from optim.problems.sums import FiniteSum, total_loss
from optim.problems.terms import Terms
from optim.problems.working_set import WorkingSet


class LinearSum(FiniteSum):
    """The mean of `loss(X @ w, y)`, plus a penalty, for a dense or a sparse X.

    w has shape (d,), or (d, classes). With `intercept`, x is the pair (w, b), the prediction is
    X @ w + b, and b is not penalized. Knowing the model to be linear lets SAG and SAGA store one number
    a row, a sparse step cost only the row's entries, and step sizes be computed exactly.

    >>> problem = LinearSum(losses.squared, [[1.0], [2.0]], [2.0, 4.0])
    >>> float(problem([2.0])), float(problem([0.0]))
    (0.0, 5.0)
    """

    is_linear = True

    def __init__(
        self,
        loss: Callable[..., Any],
        X: Any,
        y: Any,
        weights: Any = None,
        penalty: Penalty | None = None,
        intercept: bool = False,
    ) -> None:
        if is_sparse(y):
            raise TypeError("y must be dense; use y.toarray()")
        self.loss = as_function("loss", loss)
        self.intercept = bool(intercept)
        self.predict = partial(_predict, self.intercept)
        # The sum of the losses as a function of the predictions z: outer(z, (y,)) or outer(z, (y, weights)).
        self.outer = partial(total_loss, loss, weights is not None)
        self._hold(partial(_linear_loss, loss, self.predict), {"X": X, "y": y}, weights, penalty)
        if self.X.ndim != 2:
            raise ValueError(f"X must have shape (rows, columns), not {self.X.shape}; for one column use X[:, None]")
        self.stated = losses.stated(loss)
        if self.stated and self.stated.check_targets:
            self.stated.check_targets(self.y)
        self.sparse = is_sparse(self.X)
        self.block_rows = self.n if self.sparse else max(int(BLOCK_NUMBERS / max(self.width, 8)), 16)

    @property
    def X(self) -> Any:
        return self.arrays[0]

    @property
    def y(self) -> Any:
        return self.arrays[1]

    @property
    def is_quadratic(self) -> bool:
        """Whether the loss states that its curvature is constant, as in least squares."""
        return self.stated is not None and self.stated.curvature[0] == self.stated.curvature[1]

    def penalized(self, x: Leaves) -> Leaves:
        return x[:1]

    def check(self, x: Any) -> None:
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

    def loss_shape(self, x: Any) -> losses.Loss:
        """What the loss states or, failing that, what it is measured to be for a model like x."""
        return self.stated or self.probe(partial(curvature.measured_loss, np.shape(flatten(x)[0][0])[1:]))

    def terms(self, layout: Layout, wrap: Callable[..., Any]) -> Terms:
        return SparseTerms(self, layout, wrap) if self.sparse else super().terms(layout, wrap)

    def pass_cost(self, size: int) -> tuple[int, float]:
        k = self.outputs(size)
        blocks, seconds = super().pass_cost(round(self.width * k))  # a sparse row meets few parameters
        return blocks, seconds + 1e-8 * self.n * (k - 1)  # the loss itself, of each further output

    def default_method(self, objective: Any, batch_size: int | None) -> Any:
        penalty, size = objective.penalty, objective.size
        if batch_size:
            return methods.LocalSGD(methods.SVRG()) if self.chunked else methods.SAGA()
        wants_curvature = not objective.layout.limits and (
            penalty.l1 or (penalty.smooth and self._has_uneven_columns())
        )
        if wants_curvature and self.loss_shape(objective.layout.start).strictly_convex:
            return methods.ProximalNewton()
        # Newton is indifferent to the scale and correlation of columns, so it wins wherever a Hessian is cheap.
        if (penalty.smooth or penalty.is_box) and size <= 200 and self.n * size**2 <= 1e8:
            return methods.Newton()
        return super().default_method(objective, batch_size)

    def _has_uneven_columns(self) -> bool:
        """Whether a large sparse X has common and rare columns, as text has.

        A column's curvature goes with its count, and a gradient method's steps with the root of the curvatures' ratio.
        So from a ratio of 10, scaling by them saves two steps in three. Below 10⁵ entries a pass costs less than the
        Python around that scaling. The 3 keeps the chance counts of a thin sample from passing for unevenness.
        """
        if not self.sparse or self.X.nnz < 10**5:
            return False
        counts = np.bincount(self.X.indices[:: 1 + self.X.nnz // 10**5])
        return counts.max() > 10 * max(counts.mean(), 3)

    def row_gradients(self, layout: Layout, x: Leaves, batch: Batch) -> tuple[Leaves, Callable[[Leaves], Leaves]]:
        """A row's gradient is the row itself times the slope of its loss, so the slope is all there is to keep."""
        z, pullback = mg.vjp(lambda x: self.predict(layout.build(x), batch[0]), x)
        return [mg.grad(self.outer)(z, batch[1:])], lambda slopes: pullback(slopes[0])[0]

    def new_table(self, x: Leaves) -> Leaves:
        dtype = np.result_type(*x, self.X.dtype if self.X.dtype.kind == "f" else np.float32)
        return [np.zeros((self.n, *x[0].shape[1:]), dtype)]

    def origin(self) -> Any:
        w = np.zeros((self.X.shape[1], *self.y.shape[1:]))
        return (w, np.zeros(w.shape[1:])) if self.intercept else w

    def global_constants(self, x: Any = None) -> Any:
        loss = self.stated if x is None else self.loss_shape(x)
        is_bounded = loss is not None and 0 <= loss.curvature[0] <= loss.curvature[1] < np.inf
        return curvature.GlobalConstants(self, loss) if loss and is_bounded else None

    def row_curvature(self, objective: Any, v: np.ndarray) -> float:
        """A row's curvature is that of its loss in the prediction, times its squared norm."""
        x = objective.layout.split(v)
        of_loss = lambda part, rows: curvature.loss_curvatures(lambda z: part.outer(z, rows[1:]), _times(rows[0], x))
        return curvature.greatest_of_rows(self, of_loss)

    def diagonal(self, objective: Any, v: np.ndarray, grad: np.ndarray) -> np.ndarray:
        return curvature.column_curvatures(objective, v)

    column_moments = staticmethod(curvature.column_moments)
    pooled_moments = staticmethod(curvature.pooled_moments)
    constant_hvp = staticmethod(curvature.constant_hvp)
    hessian_block = staticmethod(curvature.hessian_block)
    working_set = WorkingSet

    def why_not_compilable(self, layout: Layout, head: Batch) -> str | None:
        rows = self.rows(slice(256))
        return why_not_compilable(layout.isolated((0, FIXED))(self.outer), _times(rows[0], layout.start), rows[1:])


class SparseTerms(Terms):
    """For a sparse X: the engine differentiates the loss in the predictions, and SciPy multiplies by X and Xᵀ."""

    def __init__(self, problem: LinearSum, layout: Layout, wrap: Callable[..., Any]) -> None:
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


def _predict(intercept: bool, x: Any, X: Any) -> Any:
    w = x[0] if intercept else x
    if is_sparse(X):  # each entry adds its multiple of one row of w to one row of the result
        owners = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        entries = X.data.astype(w.dtype).reshape(-1, *[1] * (w.ndim - 1))
        z = Tensor(np.zeros((X.shape[0], *w.shape[1:]), w.dtype)).at[owners].add(entries * w[X.indices])
    else:
        z = mg.matmul(X if X.dtype.kind == "f" else X.astype(w.dtype), w)
    return z + x[1] if intercept else z


def _linear_loss(loss: Callable[..., Any], predict: Callable[..., Any], x: Any, X: Any, y: Any) -> Any:
    return loss(predict(x, X), y)


def _times(X: Any, x: Leaves) -> np.ndarray:
    w = x[0]  # 0 at most starts, where reading X would be wasted
    z = X @ w if w.any() else np.zeros((X.shape[0], *w.shape[1:]), np.result_type(X.dtype, w.dtype))
    return z + x[1] if len(x) == 2 else z


def _transposed_times(X: Any, slopes: np.ndarray, like: Leaves) -> Leaves:
    return [X.T @ slopes, *(slopes.sum(axis=0).reshape(intercept.shape) for intercept in like[1:])]
