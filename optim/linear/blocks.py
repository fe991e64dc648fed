"""A block of a linear model's rows: its products with X, and the derivatives of its loss in the scores."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import auto_jit, sandbox
from optim.data.sources import Batch
from optim.leaves import FIXED
from optim.losses import Loss
from optim.problems.sums import total_loss

Matrix: TypeAlias = Any  # a NumPy array, or a sparse one of SciPy, which has no types

_EAGER_SECONDS = 1e-3  # of a loss's derivatives on few rows
_SCORE_SECONDS = 3e-8  # and for each score
_DENSE_SHARE = 0.05  # with more entries than this, BLAS multiplies sparse columns faster than SciPy does
_GATHER_COST = 4  # of copying a column, beside multiplying by it
_GATHERED = 2**16  # entries of X; among fewer, picking the columns in use costs more than it saves
_SYMMETRIC_COLUMNS = 24  # with fewer, looking for symmetry costs more than it saves


class ScoreLoss(NamedTuple):
    """A loss as a function of the scores, which have one column for each output. It holds no data."""

    loss: Callable[..., Any]
    stated: Loss | None
    outputs: tuple[int, ...]  # the shape of one row's scores, as the loss takes them
    jit: bool | str  # "auto" compiles once a series of calls has repaid it

    @property
    def constant_curvature(self) -> float | None:
        """The second derivative, if the loss states that it is the same everywhere."""
        if self.stated is None or self.stated.curvature[0] != self.stated.curvature[1]:
            return None
        return self.stated.curvature[0]

    @property
    def greatest_curvature(self) -> float | None:
        """A bound on the second derivative, if the loss states one."""
        return self.stated.curvature[1] if self.stated and self.stated.curvature[1] < np.inf else None

    def derive(self, derivative: Callable[..., Any], first_row: int, z: np.ndarray, *arrays: Any) -> Any:
        """derivative(loss, outputs, z, *arrays), eager or compiled."""
        f: Callable[..., Any] = partial(derivative, self.loss, self.outputs)
        if self.jit == "auto":
            f = auto_jit(f, _EAGER_SECONDS + _SCORE_SECONDS * z.size)
        elif self.jit:
            f = mg.jit(f)
        # A loss that states nothing may draw, and then every pass must see the same draws.
        with nullcontext() if self.stated else sandbox((0, FIXED, first_row)):
            return f(z, *arrays)


def _total(loss: Callable[..., Any], outputs: tuple[int, ...], rest: Batch, z: Tensor) -> Tensor:
    return total_loss(loss, len(rest) == 2, z.reshape(-1, *outputs), rest)


def _slopes(loss: Callable[..., Any], outputs: tuple[int, ...], z: np.ndarray, *rest: np.ndarray) -> Any:
    return mg.value_and_grad(partial(_total, loss, outputs, rest))(z)


def _slopes_and_curvatures(loss: Callable[..., Any], outputs: tuple[int, ...], z: np.ndarray, *rest: np.ndarray) -> Any:
    """For one output. A row's loss depends on its own score alone, so one product gives all second derivatives."""
    (value, slopes), (_, curvatures) = mg.jvp(lambda z: _slopes(loss, outputs, z, *rest), (z,), (np.ones(z.shape),))
    return value, slopes, curvatures


def _value_and_grad(
    loss: Callable[..., Any], outputs: tuple[int, ...], x: np.ndarray, X: np.ndarray, *rest: np.ndarray
) -> Any:
    d = X.shape[1]
    scores = lambda x: X @ x[:d] + x[d] if len(x) > d else X @ x
    return mg.value_and_grad(lambda x: _total(loss, outputs, rest, scores(x)))(x)


def _times_curvature(
    loss: Callable[..., Any], outputs: tuple[int, ...], z: np.ndarray, u: np.ndarray, *rest: np.ndarray
) -> Any:
    return mg.hvp(partial(_total, loss, outputs, rest), z, u)


class Block:
    """Some rows, in float64. A point x is a matrix with a row for each column of X, and then one for the intercept.

    `rest` is (y,) or (y, weights). If `has_intercept` is false, there is none, or X has its column of ones.
    """

    def __init__(self, loss: ScoreLoss, X: Matrix, rest: Batch, has_intercept: bool, first_row: int = 0) -> None:
        self.loss, self.X, self.rest = loss, X, rest
        self.has_intercept, self.first_row = has_intercept, first_row
        self.n = X.shape[0]
        self.is_dense = isinstance(X, np.ndarray)
        self._kept: dict[bytes, tuple[float, np.ndarray, np.ndarray]] = {}  # the derivatives at the last x

    @cached_property
    def weights(self) -> np.ndarray:
        return self.rest[1] if len(self.rest) == 2 else np.ones(self.n)

    # Products with X

    def scores(self, x: np.ndarray) -> np.ndarray:
        X, w = self.X, x[:-1] if self.has_intercept else x
        is_by_columns = X.size > _GATHERED and (X.flags.f_contiguous if self.is_dense else X.format == "csc")
        if is_by_columns and _GATHER_COST * np.count_nonzero(w) < w.size:
            used = np.flatnonzero(w.any(axis=1))
            X, w = X.T[used].T, w[used]
        z = X @ w
        if self.has_intercept:
            z += x[-1]
        return z

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        """Xᵀ·values, and for the intercept their sum."""
        sums = (values.T @ self.X).T if self.is_dense else self._transposed @ values
        return np.concatenate([sums, values.sum(axis=0, keepdims=True)]) if self.has_intercept else sums

    @cached_property
    def _transposed(self) -> Matrix:
        return self.X.T  # which takes SciPy as long as a small product

    def squares_times(self, values: np.ndarray) -> np.ndarray:
        """The same with the squares of X's entries."""
        X = self.X
        squares = X * X if self.is_dense else type(X)((X.data**2, X.indices, X.indptr), X.shape)
        return Block(self.loss, squares, self.rest, self.has_intercept).transposed_times(values)

    def columns(self, chosen: np.ndarray | None = None) -> Matrix:
        """Some of the columns, or all. The intercept's has the number after X's last, and is chosen last."""
        X, with_ones = self.X, self.has_intercept
        if chosen is not None:
            with_ones = with_ones and chosen.size > 0 and chosen[-1] == X.shape[1]
            X = X[:, chosen[:-1] if with_ones else chosen]
        if not self.is_dense:
            from scipy import sparse

            if X.nnz <= _DENSE_SHARE * self.n * X.shape[1]:
                return sparse.hstack([X, sparse.csr_array(np.ones((self.n, 1))).asformat(X.format)]) if with_ones else X
            X = X.toarray()
        return np.column_stack([X, np.ones(self.n)]) if with_ones else X

    # Derivatives in the scores. All include the rows' weights.

    def slopes(self, x: np.ndarray, keep_curvatures: bool = False) -> tuple[float, np.ndarray]:
        """The total loss and its slopes. Where the curvatures will be wanted next, it is cheaper to find them now."""
        if keep_curvatures and x.shape[1] == 1 and self.loss.constant_curvature is None:
            if (key := x.tobytes()) not in self._kept:
                self._kept = {key: self.loss.derive(_slopes_and_curvatures, self.first_row, self.scores(x), *self.rest)}
            value, slopes, _ = self._kept[key]
        else:
            value, slopes = self.loss.derive(_slopes, self.first_row, self.scores(x), *self.rest)
        return float(value), slopes

    def value_and_grad(self, x: np.ndarray, keep_curvatures: bool = False) -> tuple[float, np.ndarray]:
        """The total loss and its gradient in x."""
        if self.loss.jit is True and self.is_dense and self.X.flags.c_contiguous and not keep_curvatures:
            # Kernels multiply by few columns twice as fast as BLAS does.
            return self.loss.derive(_value_and_grad, self.first_row, x, self.X, *self.rest)
        value, slopes = self.slopes(x, keep_curvatures)
        return value, self.transposed_times(slopes)

    def curvature(self, x: np.ndarray) -> Callable[[np.ndarray | float], np.ndarray]:
        """The function that multiplies each row of a matrix by that row's D, the Hessian of its loss in its scores."""
        if (constant := self.loss.constant_curvature) is not None:
            return partial(np.multiply, constant * self.weights[:, None])
        if self._kept and (kept := self._kept.get(x.tobytes())):
            return partial(np.multiply, kept[2])
        z = self.scores(x)
        return lambda u: self.loss.derive(
            _times_curvature, self.first_row, z, u if np.ndim(u) else np.full(z.shape, u), *self.rest
        )

    def curvature_diagonals(self, x: np.ndarray) -> np.ndarray:
        """The diagonal of each row's D, in one product: exact for one output, else on average (Hutchinson, 1989)."""
        if x.shape[1] == 1:
            return self.curvature(x)(1.0)
        signs = np.random.default_rng(0).integers(2, size=(self.n, x.shape[1]), dtype=bool) * 2.0 - 1
        return signs * self.curvature(x)(signs)

    def curvatures(self, x: np.ndarray, damping: float = 0.0) -> Iterator[np.ndarray]:
        """For each output, its row of every D, with `damping` added to the diagonal."""
        times_curvature = self.curvature(x)
        for output in range(x.shape[1]):
            unit = np.zeros((self.n, x.shape[1]))
            unit[:, output] = 1
            curvatures = times_curvature(unit)
            yield curvatures + damping * self.weights[:, None] * unit if damping else curvatures

    def hessian(self, x: np.ndarray, left: Matrix, right: Matrix, damping: float = 0.0) -> np.ndarray:
        """leftᵀ·D·right, for columns of these rows, with the outputs of each column side by side."""
        k = x.shape[1]
        if k == 1:
            return weighted_products(left, self.curvature(x)(1.0)[:, 0] + damping * self.weights, right)
        hessian = np.empty((left.shape[1], k, right.shape[1], k))
        for i, curvatures in enumerate(self.curvatures(x, damping)):
            for j in range(i, k):
                hessian[:, i, :, j] = hessian[:, j, :, i] = weighted_products(left, curvatures[:, j], right)
        return hessian.reshape(left.shape[1] * k, right.shape[1] * k)


def weighted_products(A: Matrix, weights: np.ndarray, B: Matrix) -> np.ndarray:
    """Aᵀ·diag(weights)·B, as a dense matrix."""
    if not isinstance(A, np.ndarray):
        products = A.T.multiply(weights).tocsr() @ B
        return products if isinstance(products, np.ndarray) else products.toarray()
    if A is B and A.shape[1] >= _SYMMETRIC_COLUMNS:  # NumPy sees the symmetry of MᵀM, and does half the work
        least, greatest = weights.min(), weights.max()
        if least == greatest:  # as in least squares
            return least * (A.T @ A) if least else np.zeros((A.shape[1],) * 2)
        if not least < 0 < greatest:
            rooted = A * np.sqrt(np.abs(weights))[:, None]
            return np.sign(least + greatest) * (rooted.T @ rooted)
    return (A.T * weights) @ B
