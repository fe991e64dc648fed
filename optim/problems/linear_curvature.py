"""The Hessian of a linear model, XᵀDX. The engine gives D, the loss's curvature in each row's prediction."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import extend
from optim.data.checks import as_dense, as_plain, is_sparse
from optim.data.sources import Batch
from optim.losses import Loss
from optim.problems.rowwise import BLOCK_NUMBERS, row_curvatures, squared_lengths
from optim.problems.smoothness import DENSE_SIZE, Constant, Constants, lanczos, least_eigenvalue


class GlobalConstants(Constants):
    """A linear model whose loss has a curvature between two bounds, from 0 up.

    The Hessian lies between these two multiples of the mean of xxᵀ over the rows, plus the penalty's.
    """

    is_global = True

    def __init__(self, problem: Any, loss: Loss) -> None:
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


def greatest_of_rows(problem: Any, factors: Callable[[Any, Batch], Any]) -> float:
    """The greatest squared norm of a row, times its entry of factors(part, block). An intercept is a column of ones."""
    of_block = lambda part, block: np.max((squared_lengths(block[0]) + part.intercept) * factors(part, block))
    return float(problem.fold(lambda part: max(of_block(part, block) for block in part.blocks(4096)), max))


def loss_curvatures(total: Callable[[Any], Any], z: np.ndarray) -> np.ndarray:
    """For each row, the norm of its loss's Hessian in its prediction. `total(z)` adds the losses up."""
    product = lambda u: mg.hvp(total, z, u.reshape(z.shape).astype(z.dtype))
    with mg.no_grad():
        return row_curvatures(product, len(z), z[0].size)


@np.errstate(all="ignore")
def measured_loss(outputs: tuple[int, ...], problem: Any) -> Loss:
    """What a loss would state, judged by some of the targets, with predictions from near them and 0 to far away."""
    rng, rows = np.random.default_rng(0), np.linspace(0, problem.n - 1, 16, dtype=int)
    distances = np.repeat(np.append(0, 2.0 ** np.arange(-4, 17)), 2 * len(rows))
    y = as_plain(problem.y[np.resize(rows, len(distances))])
    z = (distances * rng.standard_normal((len(y), *outputs)).T).T
    if y.shape == z.shape:
        z += (y.T * (np.arange(len(y)) // len(rows) % 2)).T
    total, u = lambda z: mg.sum(problem.loss(z, y) * np.ones(len(y))), rng.standard_normal(z.shape)
    try:
        norms, slopes = loss_curvatures(total, z), squared_lengths(mg.grad(total)(z))
        signs = (u * mg.hvp(total, z, u)).reshape(len(z), -1).sum(axis=1)
        is_by_row = np.shape(problem.loss(z, y)) == (len(y),)
    except (ArithmeticError, NotImplementedError, TypeError, ValueError):  # outside its domain, or no second derivative
        return Loss(problem.loss)
    near, greatest = distances <= 2, np.max(norms[distances <= 2**10])
    if not is_by_row or not 0 < np.max(norms[near]) < np.inf or np.any(signs < -1e-9 * np.max(norms[near])):
        return Loss(problem.loss)
    is_bounded = np.max(norms) <= 1.01 * greatest < np.inf
    is_quadratic = is_bounded and z[0].size == 1 and np.ptp(norms) <= 1e-9 * greatest
    is_strict = bool(np.all(norms[near] > 0))
    saturates = is_strict and is_bounded and np.min(norms) < 1e-9 * greatest and not norms[slopes == 0].round(9).any()
    bounds = greatest if is_quadratic else 0.0, greatest if is_bounded else np.inf
    return Loss(problem.loss, bounds, is_strict, saturates=bool(saturates))


def column_curvatures(objective: Any, x: np.ndarray) -> np.ndarray:
    """The Hessian's diagonal, averaged over the outputs."""
    _, second, total = _means(objective, x, _moments_term)
    diagonal = np.append(second + objective.penalty.l2, [total] * objective.problem.intercept)
    return np.repeat(diagonal, objective.problem.outputs(objective.size))


def column_moments(objective: Any, x: np.ndarray) -> dict[str, np.ndarray]:
    """A Hessian that takes the columns to be uncorrelated: their means and variances, with D for weights.

    All outputs share it, which keeps a softmax from drifting along the directions that add the same to each class.
    """
    problem = objective.problem
    first, second, total = _means(objective, x, _moments_term)
    mean = first / total if problem.intercept and total > 0 else np.zeros_like(first)
    variance = np.maximum(second - total * mean**2, 1e-8 * second)
    if problem.n < len(variance) and not objective.penalty.l1:
        # Unscaled steps from 0 stay in the span of the rows, which holds the optimum, or else the shortest of many.
        variance = np.maximum(variance, _level(variance, problem.n) if objective.penalty.l2 else variance.max())
    diagonal = np.append(variance + objective.penalty.l2, [total] * problem.intercept)
    return {"mean": mean, "diagonal": np.where(diagonal > 0, diagonal, diagonal.max() or 1.0)}


def _level(variances: np.ndarray, n: int) -> float:
    """The mean of the n curvatures that the columns make together, but for those columns that exceed it alone."""
    level = variances.sum() / n
    for _ in range(30):
        before, level = level, np.minimum(variances, level).sum() / n
        if level >= 0.9 * before:
            break
    return level


def constant_hvp(objective: Any, u: np.ndarray) -> np.ndarray:
    """The Hessian times u, where the loss states that D is constant. That needs no derivative."""
    problem, (n, d) = objective.problem, objective.problem.X.shape
    objective.passes += 1
    X, u = problem.X, u.reshape(-1, problem.outputs(u.size))
    if problem.sparse and objective.jit and u.shape[1] == 1:
        product, weights = np.zeros_like(u), np.atleast_1d(problem.relative_weights(problem.data))
        _sparse_gram_product(X.indptr, X.indices, X.data, weights, len(weights) == n, u, product, n, d, len(u) > d)
    else:
        (product,) = problem.reduce(_gram_term, problem.weights is not None, u[:d], u[d:])
    product *= problem.stated.curvature[0] / n
    product[:d] += objective.penalty.l2 * u[:d]
    return product.ravel()


def _gram_term(block: Batch, is_weighted: bool, w: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    z = block[0] @ w
    if len(b):
        z += b
    if is_weighted:
        z *= block[-1][:, None]
    return [np.vstack([block[0].T @ z, z.sum(axis=0, keepdims=True)[: len(b)]])]


# fmt: off
@extend.native
def _sparse_gram_product(
    starts: Any, columns: Any, entries: Any, weights: Any, is_weighted: int,
    u: Any, product: Any, n: int, d: int, intercept: int,
) -> int:
    # fmt: on
    """The same in one pass over the rows, where SciPy makes two."""
    for row in range(n):
        z = u[d] if intercept else 0.0
        for p in range(starts[row], starts[row + 1]):
            z += entries[p] * u[columns[p]]
        z *= weights[row * is_weighted]
        for p in range(starts[row], starts[row + 1]):
            product[columns[p]] += z * entries[p]
        if intercept:
            product[d] += z
    return 0


def pooled_moments(objective: Any, x: np.ndarray) -> dict[str, np.ndarray]:
    """A Hessian for many outputs that costs as much as that for one: totalᵢ·covariance for output i, about its meanᵢ.

    Each output weighs the rows by its own curvature, and has its own mean of them. As in discriminant analysis, all
    share the covariance. For least squares this is exact.
    """
    second, first, totals = _means(objective, x, _pooled_term)
    totals = np.maximum(totals, 1e-12 * (totals.max() or 1.0))
    means = first / totals * objective.problem.intercept
    covariance = second - means * totals @ means.T + np.diag(1e-14 * np.diag(second))
    return {"means": means, "totals": totals, "covariance": covariance / totals.sum()}


def hessian_block(objective: Any, x: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """The rows and columns of the Hessian for some entries of x, in increasing order."""
    k = objective.problem.outputs(objective.size)
    columns, position = np.unique(entries // k, return_inverse=True)
    (hessian,) = _means(objective, x, partial(_block_term, columns[columns < objective.problem.X.shape[1]]))
    kept = position * k + entries % k
    return hessian[np.ix_(kept, kept)] + np.diag(objective.strengths(objective.penalty.l2)[entries])


def _means(objective: Any, x: np.ndarray, term: Callable[..., list[Any]]) -> list[np.ndarray]:
    """The means over the rows of term(X, shape of the predictions, function that multiplies each row by its D)."""
    problem = copy.copy(objective.problem)
    k = problem.outputs(x.size)
    if not (problem.sparse and term is _moments_term):  # whose temporaries are smaller than a slice of X would be
        problem.block_rows = max(int(2**20 / max(problem.width, 4 * k, 64)), 1024)  # a product of matrices needs many
    objective.passes += 1
    product: Any = partial(times_curvature, problem.outer)
    product = mg.jit(product) if objective.jit and k > 1 and not problem.chunked else product
    if problem.is_quadratic:
        product = partial(_times_constant, problem.stated.curvature[0], problem.weights is not None)
    sums = problem.reduce(partial(_with_curvature, term, product), *objective.layout.split(x))
    return [part / problem.n for part in sums]


def times_curvature(outer: Any, z: Any, u: Any, rest: Batch) -> Any:
    return mg.hvp(lambda z: outer(z, rest), z, u)


def _times_constant(curvature: float, is_weighted: bool, z: Any, u: Any, rest: Batch) -> Any:
    return (u.T * (curvature * rest[-1] if is_weighted else curvature)).T


def _with_curvature(term: Any, product: Any, block: Batch, w: np.ndarray, b: Any = 0.0) -> list[Any]:
    X = block[0].astype(np.float64, copy=False)
    z = (X @ w if w.any() else np.zeros((X.shape[0], *w.shape[1:]))) + b

    def times_d(u: np.ndarray) -> np.ndarray:  # a row's loss depends on its own prediction only
        return product(z, u.reshape(z.shape), block[1:]).reshape(u.shape)

    with mg.no_grad():
        return term(X, (len(z), z[0].size), times_d)


def _diagonals(shape: tuple[int, int], times_d: Any) -> np.ndarray:
    """The diagonal of each row's D, in one product: exact for one output, else on average (Hutchinson, 1989)."""
    if shape[1] == 1:
        return times_d(np.ones(shape))
    signs = np.random.default_rng(0).integers(2, size=shape, dtype=bool) * 2.0 - 1
    return signs * times_d(signs)


def _moments_term(X: Any, shape: tuple[int, int], times_d: Any) -> list[Any]:
    curvature = _diagonals(shape, times_d).mean(axis=1)
    squares = type(X)((X.data**2, X.indices, X.indptr), X.shape) if is_sparse(X) else X**2
    return [X.T @ curvature, squares.T @ curvature, curvature.sum()]


def _pooled_term(X: Any, shape: tuple[int, int], times_d: Any) -> list[Any]:
    curvatures, rows = np.maximum(_diagonals(shape, times_d), 0), X.T
    return [weighted_products(rows, curvatures.sum(axis=1), rows), rows @ curvatures, curvatures.sum(axis=0)]


def _block_term(columns: np.ndarray, X: Any, shape: tuple[int, int], times_d: Any) -> list[Any]:
    """XᵀDX for some columns, followed by the intercept's column of ones."""
    D = np.array([times_d(np.broadcast_to(unit, shape)).T for unit in np.eye(shape[1])])
    X = X if len(columns) == X.shape[1] else X[:, columns]
    if is_sparse(X) and X.nnz > 0.05 * X.shape[0] * X.shape[1]:
        X = X.toarray()  # only this block, for which BLAS is faster
    m, k, rows = len(columns), len(D), X.T
    hessian = np.empty((m + 1, k, m + 1, k))
    for i, j in zip(*np.triu_indices(k)):
        part = hessian[:, i, :, j]
        part[:m, :m] = weighted_products(rows, D[i, j], rows) if D[i, j].any() else 0
        part[m, :m] = part[:m, m] = X.T @ D[i, j]
        part[m, m] = D[i, j].sum()
        hessian[:, j, :, i] = part
    return [hessian.reshape((m + 1) * k, -1)]


def weighted_products(A: Any, weights: np.ndarray, B: Any) -> np.ndarray:
    """A·diag(weights)·Bᵀ. If A is B, NumPy sees the symmetry and does half the work."""
    if is_sparse(A):
        return (A.multiply(weights).tocsr() @ B.T).toarray()
    least, greatest = weights.min(), weights.max()
    if least == greatest:  # as in least squares
        return least * (A @ B.T) if least else np.zeros((len(A), len(B)))
    if A is not B or least < 0 < greatest:
        return (A * weights) @ B.T
    rooted = A * np.sqrt(np.abs(weights))
    return np.sign(least + greatest) * (rooted @ rooted.T)
