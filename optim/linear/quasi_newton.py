"""The inner solver for a smooth objective: an inverse of the Hessian, or of something cheaper, and its corrections.

    `Factor`    the whole Hessian
    `Pooled`    one Hessian that many outputs share
    `Diagonal`  the columns' variances

L-BFGS corrects any of them by the steps since it was measured. In least squares, conjugate gradients do.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from minigrad import extend
from optim.linear.blocks import Block, weighted_products
from optim.linear.passes import Passes
from optim.methods.search.box import least_subgradient

Map = Callable[[np.ndarray], np.ndarray]  # a linear one
Pairs = tuple[tuple[np.ndarray, np.ndarray], ...]  # steps, each with the change of the gradient along it

# Curvatures, relative to the diagonal.
_SOUND = 1e-6  # with no pivot below this, a plain Cholesky factorization will do
_WEAK = 1e-8  # below this, a stored Hessian has lost half its digits
_FLAT = 1e-20  # and below this, columns are taken to be exactly dependent

_NO_PART = 1e-7  # a column with a smaller share of a flat direction has only rounding there
_FAR = 1e6  # how far the first trial goes along a direction that has a slope but no curvature
_UNTHREADED = 60  # the side of a matrix that LAPACK factorizes on one thread
_NATIVE_ENTRIES = 200_000  # a sparse X with fewer does not repay loading a compiled product

_as_saved = np.ascontiguousarray  # a checkpoint gives arrays back in this order, and a product's rounding goes by it


class Aim(NamedTuple):
    """What an inner solver finds."""

    direction: np.ndarray
    decrement: float  # √(gᵀH⁻¹g), the root of twice the decrease that the model promises
    is_straight: bool = False  # whether the model has no minimum, so that the direction's length means nothing


class Factor(NamedTuple):
    """`root` has rootᵀ·H·root = I, so that root·rootᵀ inverts H. Along the columns of `flat`, H is 0."""

    root: np.ndarray
    flat: np.ndarray

    def solve(self, v: np.ndarray) -> np.ndarray:
        return self.root @ (v @ self.root)


def factorize(passes: Passes, x: np.ndarray, ridge: np.ndarray) -> Factor:
    """The Hessian at x, with `ridge` added to its diagonal."""
    hessian, k = passes.hessian(x), passes.k
    hessian.flat[:: passes.size + 1] += ridge
    stiffness = None
    if passes.is_softmax:
        # Adding one number to all classes does nothing. Curving those directions keeps every step out of them.
        stiffness = hessian.diagonal().reshape(-1, k).mean(axis=1) / k
        columns = np.arange(len(stiffness))
        hessian.reshape(len(columns), k, -1, k)[columns, :, columns, :] += stiffness[:, None, None]

    root = _inverse_root(hessian)
    if root is not None and (root.diagonal() ** 2 * hessian.diagonal()).max() < 1 / _SOUND:
        return Factor(_as_saved(root), np.empty((passes.size, 0)))

    def hessian_times(u: np.ndarray) -> np.ndarray:
        product = passes.hessian_times(x, u) + ridge * u
        return product if stiffness is None else product + np.repeat(stiffness * u.reshape(-1, k).sum(axis=1), k)

    return _factorize_weak(hessian, hessian_times)


def _inverse_root(matrix: np.ndarray) -> np.ndarray | None:
    """The inverse of the upper Cholesky factor, if there is one.

    SciPy's LAPACK has threads of its own, which spin against NumPy's and make both five times slower. So it gets only
    blocks too small to wake them, and NumPy's products join those.
    """
    from scipy.linalg import lapack

    size, half = len(matrix), len(matrix) // 2
    if size <= _UNTHREADED:
        upper, failed = lapack.dpotrf(matrix)
        return None if failed else lapack.dtrtri(upper, overwrite_c=True)[0]
    if (first := _inverse_root(matrix[:half, :half])) is None:
        return None
    coupling = first.T @ matrix[:half, half:]
    if (second := _inverse_root(matrix[half:, half:] - coupling.T @ coupling)) is None:
        return None
    root = np.zeros((size, size))
    root[:half, :half], root[half:, half:] = first, second
    root[:half, half:] = -first @ (coupling @ second)
    return root


def _factorize_weak(hessian: np.ndarray, hessian_times: Map) -> Factor:
    """XᵀDX squares the condition number of X, so rounding hides what nearly equal columns differ in.

    A pivoted Cholesky factorization finds those weak directions, and products with the data measure them again.
    """
    from scipy.linalg import lapack, solve_triangular

    size, scale = len(hessian), unit_scales(hessian)
    upper, pivots, rank, _ = lapack.dpstrf(hessian / scale / scale[:, None], tol=_WEAK)
    upper[rank:] = np.eye(size)[rank:]
    basis = solve_triangular(upper, np.eye(size), check_finite=False)[np.argsort(pivots)]
    strong, weak = basis[:, :rank], np.linalg.qr(basis[:, rank:])[0]

    products = np.reshape([hessian_times(u / scale) / scale for u in weak.T], weak.T.shape)
    values, vectors = np.linalg.eigh(products @ weak)
    weak, is_curved = weak @ vectors, values > _FLAT
    root = np.hstack([strong, weak[:, is_curved] / np.sqrt(values[is_curved])])
    flat = weak[:, ~is_curved]
    flat[np.linalg.norm(flat, axis=1) < _NO_PART] = 0
    return Factor(_as_saved(root / scale[:, None]), _as_saved(flat / scale[:, None]))


def unit_scales(matrix: np.ndarray) -> np.ndarray:
    """What gives the matrix a unit diagonal."""
    return np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1.0))


class Pooled(NamedTuple):
    """A Hessian for many outputs that costs as much as that for one. For least squares it is exact.

    Each output weighs the rows by its own curvature, and so has its own `totals` and `means` of the columns. As in
    discriminant analysis, all share their covariance. With the penalty, it has the curvatures `along` the `axes`.
    """

    axes: np.ndarray
    along: np.ndarray
    means: np.ndarray
    totals: np.ndarray
    is_softmax: bool

    def solve(self, v: np.ndarray) -> np.ndarray:
        w, b = np.vsplit(self._balanced(v.reshape(-1, len(self.totals))), [len(self.axes)])
        w = self.axes @ (self.axes.T @ (w - self.means * b.sum(axis=0)) / self.along)
        b = b / self.totals - np.sum(self.means * w, axis=0)
        return self._balanced(np.vstack([w, b])).ravel()

    def _balanced(self, x: np.ndarray) -> np.ndarray:
        """A softmax's steps stay among those that sum to 0 over the classes."""
        return x - x.mean(axis=1, keepdims=True) if self.is_softmax else x


def pool(passes: Passes, x: np.ndarray, l2: float) -> Pooled | None:
    """The pooled Hessian at x, or None if it is singular."""
    from scipy.linalg import lapack, solve_triangular

    d = passes.d
    second, first, totals = passes.mean(_pooled_moments, x.reshape(-1, passes.k))
    second, first = second[:d, :d], first[:d]
    totals = np.maximum(totals, 1e-12 * (totals.max() or 1.0))
    means = first / totals * passes.intercept
    covariance = (second - means * totals @ means.T + np.diag(1e-14 * second.diagonal())) / totals.sum()

    ridge = l2 / totals.mean()
    usual = covariance + ridge * np.eye(d)  # the Hessian of an output with the mean total, over that total
    scale = unit_scales(usual)
    usual = usual / scale / scale[:, None]
    np.fill_diagonal(usual, 1 + 1e-12)
    lower, failed = lapack.dpotrf(usual, lower=True)
    if failed or (not l2 and lower.diagonal().min() ** 2 < _WEAK):  # steps would stray among the many optima
        return None
    axes = solve_triangular(lower, np.diag(1 / scale), lower=True, check_finite=False).T
    shares = np.zeros(d)  # of the penalty in the curvature along each axis
    if l2 and totals.max() > 1.5 * totals.min():
        shares, turn = np.linalg.eigh(ridge * (axes.T @ axes))
        axes, shares = axes @ turn, np.clip(shares, 0, 1)
    along = totals + shares[:, None] * (totals.mean() - totals)
    return Pooled(_as_saved(axes), along, _as_saved(means), totals, passes.is_softmax)


def _pooled_moments(block: Block, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    curvatures, X = np.maximum(block.curvature_diagonals(x), 0), block.X
    return weighted_products(X, curvatures.sum(axis=1), X), X.T @ curvatures, curvatures.sum(axis=0)


class Diagonal(NamedTuple):
    """A Hessian that takes the columns to be uncorrelated: their means, and then their variances and the intercept's.

    All outputs share it, which keeps a softmax from drifting along the directions that add the same to each class.
    """

    means: np.ndarray
    diagonal: np.ndarray

    def solve(self, v: np.ndarray, free: np.ndarray | None = None) -> np.ndarray:
        """A diagonal step on centred columns, in the `free` entries."""
        v = v.reshape(len(self.diagonal), -1)
        if len(self.means) == len(self.diagonal):  # no intercept
            return (v / self.diagonal[:, None]).ravel()
        step = v.copy()
        step[:-1] -= self.means[:, None] * v[-1]
        step /= self.diagonal[:, None]
        if free is not None:
            step *= free.reshape(v.shape)
        step[-1] -= self.means @ step[:-1]
        return step.ravel()


def measure_diagonal(passes: Passes, x: np.ndarray, l2: float, has_l1: bool) -> Diagonal:
    first, second, total = passes.mean(diagonal_moments, x.reshape(-1, passes.k))
    first, second = first[: passes.d], second[: passes.d]
    means = first / total if passes.intercept and total > 0 else np.zeros_like(first)
    variances = np.maximum(second - total * means**2, _WEAK * second)
    if passes.n < passes.d and not has_l1:
        # Unscaled steps from 0 stay in the span of the rows, which holds the optimum, or else the shortest of many.
        variances = np.maximum(variances, _level(variances, passes.n) if l2 else variances.max())
    diagonal = np.append(variances + l2, [total] * passes.intercept)
    return Diagonal(means, np.where(diagonal > 0, diagonal, diagonal.max() or 1.0))


def diagonal_moments(block: Block, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The sums of the columns, of their squares and of 1, with the mean curvature of a row's outputs for weights."""
    curvatures = block.curvature_diagonals(x).mean(axis=1)
    return block.transposed_times(curvatures), block.squares_times(curvatures), curvatures.sum()


def _level(variances: np.ndarray, n: int) -> float:
    """The mean of the n curvatures that the columns make together, but for those columns that exceed it alone."""
    level = variances.sum() / n
    while (lower := np.minimum(variances, level).sum() / n) < 0.9 * level and lower > _FLAT * variances.max():
        level = lower
    return lower


Inverse = Factor | Pooled | Diagonal


def aim(inverse: Inverse, pairs: Pairs, grad: np.ndarray) -> Aim:
    """Newton's direction, as far as the inverse and the pairs know it."""
    direction = -_corrected(inverse.solve, pairs, grad)
    return Aim(direction, abs(grad @ direction) ** 0.5)


def along_flat(found: Aim, flat: np.ndarray, x: np.ndarray, value: float, grad: np.ndarray, coefficients: int) -> Aim:
    """The aim with a move along the directions that have no curvature. The first `coefficients` entries are w."""
    slopes = grad @ flat
    if slopes @ slopes > 1e-13 * abs(value):  # as in Huber's loss, far out
        return Aim(found.direction - _FAR * flat @ slopes, (found.decrement**2 + slopes @ slopes) ** 0.5, True)
    # The objective is indifferent to these directions, so use them to keep the coefficients short.
    needless = np.linalg.lstsq(flat[:coefficients], (x + found.direction)[:coefficients], rcond=_NO_PART)[0]
    return found._replace(direction=found.direction - flat @ needless)


def aim_in_orthant(inverse: Diagonal, pairs: Pairs, x: np.ndarray, grad: np.ndarray, l1: np.ndarray) -> Aim:
    """While no sign changes, an L1 penalty is smooth (Andrew and Gao, 2007). The line search stops entries at 0."""
    least = least_subgradient(x, grad, l1)
    free = (x != 0) | (np.abs(grad) >= l1)
    if not free.all():
        pairs = tuple((step * free, change * free) for step, change in pairs)
    direction = -_corrected(partial(inverse.solve, free=free), pairs, least)
    direction[(l1 > 0) & (x == 0) & (direction * least >= 0)] = 0
    return Aim(direction, abs(least @ direction) ** 0.5)


def _corrected(solve: Map, pairs: Pairs, v: np.ndarray) -> np.ndarray:
    """An inverse Hessian times v, after rescaling it and a BFGS update for each pair: the two-loop recursion."""
    curved = [(step, change, curvature) for step, change in pairs if (curvature := step @ change) > 0]
    if not curved:
        return solve(v)
    shares = []
    for step, change, curvature in reversed(curved):
        shares.append(step @ v / curvature)
        v = v - shares[-1] * change
    _, change, curvature = curved[-1]
    v = solve(v) * (curvature / (change @ solve(change) or curvature))
    for step, change, curvature in curved:
        v += (shares.pop() - change @ v / curvature) * step
    return v


def conjugate_gradients(
    passes: Passes, ridge: np.ndarray, inverse: Inverse, grad: np.ndarray, goal: float, most: float
) -> tuple[np.ndarray, int]:
    """Newton's direction for least squares, and the products with H that it took (Hestenes and Stiefel, 1952).

    It ends once what is left of the decrement is below `goal`, or after the `most` products.
    """
    step, residual = np.zeros_like(grad), -grad
    direction = inverse.solve(residual)
    squared, count = residual @ direction, 0
    while count < most and (count == 0 or squared > goal**2):
        product = _constant_hessian_times(passes, direction) + ridge * direction
        curvature, count = product @ direction, count + 1
        if not curvature > 1e-15 * squared:
            break
        step += squared / curvature * direction
        residual -= squared / curvature * product
        scaled = inverse.solve(residual)
        before, squared = squared, residual @ scaled
        direction *= squared / before
        direction += scaled
    return step, count


def _constant_hessian_times(passes: Passes, u: np.ndarray) -> np.ndarray:
    problem = passes.problem
    if not (problem.sparse and passes.k == 1 and passes.loss.jit and problem.X.nnz >= _NATIVE_ENTRIES):
        return passes.hessian_times(u, u)  # at any x
    passes.count += 1
    X, product = problem.X, np.zeros_like(u)
    weights = np.atleast_1d(problem.relative_weights(problem.data))
    matrix = X.indptr, X.indices, X.data, passes.n, passes.d
    _sparse_gram_times(*matrix, passes.intercept, weights, len(weights) > 1, u, product)
    product *= (passes.loss.constant_curvature or 0.0) / passes.n
    return product


@extend.native
def _sparse_gram_times(
    starts: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
    n: int,
    d: int,
    has_intercept: int,
    weights: np.ndarray,
    is_weighted: int,
    u: np.ndarray,
    product: np.ndarray,
) -> int:
    """Xᵀ·diag(weights)·X·u in one pass over the rows, where two sparse products would make two."""
    for row in range(n):
        z = u[d] if has_intercept else 0.0
        for p in range(starts[row], starts[row + 1]):
            z += entries[p] * u[columns[p]]
        z *= weights[row * is_weighted]
        for p in range(starts[row], starts[row + 1]):
            product[columns[p]] += z * entries[p]
        if has_intercept:
            product[d] += z
    return 0
