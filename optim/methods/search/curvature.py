"""The Hessian of a linear model, XᵀDX. The engine gives D, the loss's curvature in each row's prediction."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.checks import is_sparse
from optim.problems.base import Batch

_WEAK = 1e-8  # below this curvature, relative to the diagonal, a stored Hessian has lost half its digits
_FLAT = 1e-20  # and below this, columns are taken to be exactly dependent


def outputs(objective: Any) -> int:
    """How many numbers the model predicts for a row. The flat x is a matrix with as many columns, row by row."""
    return objective.size // (objective.problem.X.shape[1] + objective.problem.intercept)


def column_curvatures(objective: Any, x: np.ndarray) -> np.ndarray:
    """The Hessian's diagonal, averaged over the outputs."""
    _, second, total = _means(objective, x, _moments_term)
    diagonal = np.append(second + objective.penalty.l2, [total] * objective.problem.intercept)
    return np.repeat(diagonal, outputs(objective))


def column_moments(objective: Any, x: np.ndarray) -> dict[str, np.ndarray]:
    """A Hessian that takes the columns to be uncorrelated: their means and variances, with D for weights.

    All outputs share it, which keeps a softmax from drifting along the directions that add the same to each class.
    """
    problem = objective.problem
    first, second, total = _means(objective, x, _moments_term)
    mean = first / total if problem.intercept and total > 0 else np.zeros_like(first)
    variance = np.maximum(second - total * mean**2, 1e-8 * second) + objective.penalty.l2
    if problem.n < len(variance) and not objective.penalty.l1 + objective.penalty.l2:
        variance[:] = variance.mean()  # of the many exact fits, unscaled steps from 0 lead to the shortest
    diagonal = np.append(variance, [total] * problem.intercept)
    return {"mean": mean, "diagonal": np.where(diagonal > 0, diagonal, diagonal.max() or 1.0)}


def divide_by_moments(moments: dict[str, np.ndarray], free: np.ndarray, v: np.ndarray) -> np.ndarray:
    """That Hessian's inverse times v, in the `free` entries: a diagonal step, as if the columns were centred."""
    mean, diagonal = moments["mean"], moments["diagonal"]
    v = v.reshape(len(diagonal), -1)
    if len(mean) == len(diagonal):  # no intercept
        return (v / diagonal[:, None]).ravel()
    w = (v[:-1] - mean[:, None] * v[-1]) / diagonal[:-1, None] * free.reshape(v.shape)[:-1]
    return np.append(w, v[-1] / diagonal[-1] - mean @ w)


def hessian_block(objective: Any, x: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """The rows and columns of the Hessian for some entries of x, in increasing order."""
    k = outputs(objective)
    columns, position = np.unique(entries // k, return_inverse=True)
    (hessian,) = _means(objective, x, partial(_block_term, columns[columns < objective.problem.X.shape[1]]))
    kept = position * k + entries % k
    return hessian[np.ix_(kept, kept)] + np.diag(objective.strengths(objective.penalty.l2)[entries])


def inverse_root(hessian: np.ndarray, hvp: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """P with PᵀHP = I, so that PPᵀ inverts H, and a basis of the directions in which H is 0.

    XᵀDX squares the condition number of X, so rounding hides what nearly equal columns differ in. A pivoted
    Cholesky factorization finds those weak directions, and products with the data measure them again, accurately.
    """
    from scipy.linalg import lapack, solve_triangular

    size = len(hessian)
    scale = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1.0))
    upper, pivots, rank, _ = lapack.dpstrf(hessian / scale / scale[:, None], tol=_WEAK)
    upper[rank:] = np.eye(size)[rank:]
    basis = solve_triangular(upper, np.eye(size), check_finite=False)[np.argsort(pivots)]
    strong, weak = basis[:, :rank], np.linalg.qr(basis[:, rank:])[0]

    products = np.reshape([hvp(u / scale) / scale for u in weak.T], weak.T.shape)
    values, vectors = np.linalg.eigh(products @ weak)
    weak, curved = weak @ vectors, values > _FLAT
    root = np.hstack([strong, weak[:, curved] / np.sqrt(values[curved])])
    flat = weak[:, ~curved]
    flat[np.linalg.norm(flat, axis=1) < 1e-7] = 0  # a column that is in no dependence has only rounding here
    return root / scale[:, None], flat / scale[:, None]


def softmax_root(hessian: np.ndarray, hvp: Callable[[np.ndarray], np.ndarray], k: int) -> tuple[np.ndarray, ...]:
    """`inverse_root` among the steps that sum to 0 over k classes. Along the others, H is little but rounding."""
    from scipy.linalg import helmert

    contrasts = helmert(k)
    narrow = lambda a: (contrasts @ a.reshape(len(a) // k, k, -1)).reshape(len(a) // k * (k - 1), *a.shape[1:])
    widen = lambda a: (contrasts.T @ a.reshape(len(a) // (k - 1), k - 1, -1)).reshape(len(hessian), *a.shape[1:])
    return tuple(map(widen, inverse_root(narrow(narrow(hessian).T), lambda u: narrow(hvp(widen(u))))))


def _means(objective: Any, x: np.ndarray, term: Callable[..., list[Any]]) -> list[np.ndarray]:
    """The means over the rows of term(X, shape of the predictions, function that multiplies each row by its D)."""
    problem = copy.copy(objective.problem)
    problem.block_rows = max(int(2**20 / max(problem.width, 64)), 1024)  # a product of matrices needs many rows
    objective.passes += 1
    sums = problem.reduce(partial(_with_curvature, term, problem.outer), *objective.layout.split(x))
    return [part / problem.n for part in sums]


def _with_curvature(term: Any, outer: Any, block: Batch, w: np.ndarray, b: Any = 0.0) -> list[Any]:
    X = block[0].astype(np.float64, copy=False)
    z = (X @ w if w.any() else np.zeros((X.shape[0], *w.shape[1:]))) + b

    def times_d(u: np.ndarray) -> np.ndarray:  # a row's loss depends on its own prediction only
        return mg.hvp(lambda z: outer(z, block[1:]), z, u.reshape(z.shape)).reshape(u.shape)

    with mg.no_grad():
        return term(X, (len(z), z[0].size), times_d)


def _moments_term(X: Any, shape: tuple[int, int], times_d: Any) -> list[Any]:
    signs = np.random.default_rng(0).choice([-1.0, 1.0], shape)
    curvature = np.mean(signs * times_d(signs), axis=1)  # the mean of D's diagonal, in one product (Hutchinson, 1989)
    return [X.T @ curvature, (X**2).T @ curvature, curvature.sum()]


def _block_term(columns: np.ndarray, X: Any, shape: tuple[int, int], times_d: Any) -> list[Any]:
    """XᵀDX for some columns, followed by the intercept's column of ones."""
    D = np.array([times_d(np.broadcast_to(unit, shape)).T for unit in np.eye(shape[1])])
    X = X if len(columns) == X.shape[1] else X[:, columns]
    if is_sparse(X) and X.nnz > 0.05 * X.shape[0] * X.shape[1]:
        X = X.toarray()  # only this block, for which BLAS is faster
    m, k = len(columns), len(D)
    hessian = np.empty((m + 1, k, m + 1, k))
    for i, j in zip(*np.triu_indices(k)):
        part = hessian[:, i, :, j]
        part[:m, :m] = _gram(X, D[i, j]) if D[i, j].any() else 0
        part[m, :m] = part[:m, m] = X.T @ D[i, j]
        part[m, m] = D[i, j].sum()
        hessian[:, j, :, i] = part
    return [hessian.reshape((m + 1) * k, -1)]


def _gram(X: Any, weights: np.ndarray) -> np.ndarray:
    """Xᵀ·diag(weights)·X."""
    if is_sparse(X):
        return (X.T @ X.multiply(weights[:, None]).tocsr()).toarray()
    if weights.min() == weights.max():  # as in least squares
        return weights[0] * (X.T @ X)
    if weights.min() < 0:
        return X.T @ (X * weights[:, None])
    rooted = X * np.sqrt(weights)[:, None]
    return rooted.T @ rooted  # NumPy sees the symmetry, and does half the work
