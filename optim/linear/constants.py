"""Bounds on a linear model's curvature, from which first-order methods derive their steps."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim.data.checks import as_dense, as_plain
from optim.data.sources import Batch
from optim.losses import Loss
from optim.problems.rowwise import BLOCK_NUMBERS, row_curvatures, squared_lengths
from optim.problems.smoothness import DENSE_SIZE, Constant, Constants, lanczos, least_eigenvalue

if TYPE_CHECKING:
    from optim.linear.problem import LinearSum

# An unknown loss is tried on some targets, with scores up to these distances from them and from 0.
_TARGETS = 16
_NEAR, _FAR, _FARTHEST = 2, 2**10, 2**16
_NEGLIGIBLE = 1e-9  # of the greatest curvature


class GlobalConstants(Constants):
    """A linear model whose loss has a curvature between two bounds, from 0 up.

    The Hessian lies between these two multiples of the mean of xxᵀ over the rows, plus the penalty's.
    """

    is_global = True

    def __init__(self, problem: "LinearSum", loss: Loss) -> None:
        self._problem, self.saturates = problem, loss.saturates
        self._least, self._greatest = loss.curvature
        self._kind = "exact" if self._least == self._greatest else "bound"
        self._l2 = problem.penalty.l2 if problem.penalty else 0.0
        self._ridge = np.append(np.full(problem.X.shape[1], float(self._l2)), np.zeros(int(problem.intercept)))

    @cached_property
    def L(self) -> Constant:
        return Constant(lanczos(self._product, self._ridge.size), self._kind)

    @cached_property
    def L_max(self) -> Constant:
        problem = self._problem
        largest = greatest_of_rows(problem, lambda part, block: part.relative_weights(block))
        kind = "bound" if problem.intercept and self._l2 else self._kind
        return Constant(self._greatest * largest + self._l2, kind)

    @cached_property
    def mu(self) -> Constant:
        size = self._ridge.size
        if self._least == 0 or size > DENSE_SIZE:
            return Constant(self._ridge.min(), "bound")
        (gram,) = self._problem.reduce(self._gram, rows=BLOCK_NUMBERS // size)
        hessian = self._least * gram / self._problem.n + np.diag(self._ridge)
        return Constant(max(least_eigenvalue(hessian, np.finfo(float).eps), self._ridge.min()), self._kind)

    def _product(self, u: np.ndarray) -> np.ndarray:
        problem, d = self._problem, self._problem.X.shape[1]

        def term(block: Batch) -> tuple[np.ndarray, np.ndarray]:
            z = problem.relative_weights(block) * (block[0] @ u[:d] + u[d:].sum())
            return block[0].T @ z, np.full(u.size - d, z.sum())

        return self._greatest * np.concatenate(problem.reduce(term)) / problem.n + self._ridge * u

    def _gram(self, block: Batch) -> tuple[np.ndarray]:
        X = as_dense(block)[0]
        X = np.column_stack([X, np.ones((len(X), int(self._problem.intercept)))])
        return ((X.T * self._problem.relative_weights(block)) @ X,)


def greatest_of_rows(problem: "LinearSum", factors: Callable[["LinearSum", Batch], np.ndarray]) -> float:
    """The greatest squared norm of a row, times its entry of factors(part, block). An intercept is a column of ones."""
    of_block = lambda part, block: np.max((squared_lengths(block[0]) + part.intercept) * factors(part, block))
    return float(problem.fold(lambda part: max(of_block(part, block) for block in part.blocks(4096)), max))


def loss_curvatures(total: Callable[[Tensor], Tensor], z: np.ndarray) -> np.ndarray:
    """For each row, the norm of its loss's Hessian in its prediction. `total(z)` adds the losses up."""
    product = lambda u: mg.hvp(total, z, u.reshape(z.shape).astype(z.dtype))
    with mg.no_grad():
        return row_curvatures(product, len(z), z[0].size)


@np.errstate(all="ignore")
def measured_loss(outputs: tuple[int, ...], problem: "LinearSum") -> Loss:
    """What a loss would state, judged by some of the targets, with scores from near them and 0 to far away."""
    rng, rows = np.random.default_rng(0), np.linspace(0, problem.n - 1, _TARGETS, dtype=int)
    distances = np.repeat(np.append(0, 2.0 ** np.arange(-4, np.log2(_FARTHEST) + 1)), 2 * _TARGETS)
    y = as_plain(problem.y[np.resize(rows, len(distances))])
    z = (distances * rng.standard_normal((len(y), *outputs)).T).T
    if y.shape == z.shape:
        is_around_target = np.arange(len(y)) // _TARGETS % 2
        z += (y.T * is_around_target).T

    def total(z: Tensor) -> Tensor:
        return mg.sum(problem.loss(z, y) * np.ones(len(y)))

    u = rng.standard_normal(z.shape)
    try:
        norms = loss_curvatures(total, z)
        slopes = squared_lengths(mg.grad(total)(z))
        along_u = (u * mg.hvp(total, z, u)).reshape(len(z), -1).sum(axis=1)
        is_by_row = np.shape(problem.loss(z, y)) == (len(y),)
    except (ArithmeticError, NotImplementedError, TypeError, ValueError):  # outside its domain, or no second derivative
        return Loss(problem.loss)
    near = norms[distances <= _NEAR]
    if not is_by_row or not 0 < near.max() < np.inf or np.any(along_u < -_NEGLIGIBLE * near.max()):
        return Loss(problem.loss)

    greatest = norms[distances <= _FAR].max()
    is_bounded = norms.max() <= 1.01 * greatest < np.inf
    is_quadratic = is_bounded and z[0].size == 1 and np.ptp(norms) <= _NEGLIGIBLE * greatest
    is_strict = bool(np.all(near > 0))
    fades = is_bounded and norms.min() < _NEGLIGIBLE * greatest
    is_curved_where_level = np.any(norms[slopes == 0] > _NEGLIGIBLE)
    bounds = greatest if is_quadratic else 0.0, greatest if is_bounded else np.inf
    return Loss(problem.loss, bounds, is_strict, saturates=bool(is_strict and fades and not is_curved_where_level))
