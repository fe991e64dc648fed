"""The Hessian of a linear model, XᵀDX. The engine gives D, the loss's curvature in each row's prediction."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from optim.checks import is_sparse
from optim.problems import Batch

_WEAK = 1e-8  # below this curvature, relative to the diagonal, a stored Hessian has lost half its digits
_FLAT = 1e-20  # and below this, columns are taken to be exactly dependent


def outputs(objective: Any) -> int:
    """How many numbers the model predicts for a row. The flat x is a matrix with as many columns, row by row."""
    return objective.size // (objective.problem.X.shape[1] + objective.problem.intercept)


def ridge(objective: Any, strength: float) -> np.ndarray:
    """A penalty's strength for each entry of x. The intercept, which comes last, has none."""
    penalized = objective.problem.X.shape[1] * outputs(objective)
    return np.where(np.arange(objective.size) < penalized, float(strength), 0.0)


def hessian_diagonal(objective: Any, x: np.ndarray) -> np.ndarray:
    diagonal = _mean(objective, x, _diagonal_term)
    return diagonal.ravel()[: objective.size] + ridge(objective, objective.penalty.l2)


def hessian_block(objective: Any, x: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """The rows and columns of the Hessian for some entries of x, in increasing order."""
    k = outputs(objective)
    columns, position = np.unique(entries // k, return_inverse=True)
    hessian = _mean(objective, x, partial(_block_term, columns[columns < objective.problem.X.shape[1]]))
    kept = position * k + entries % k
    return hessian[np.ix_(kept, kept)] + np.diag(ridge(objective, objective.penalty.l2)[entries])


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


def _mean(objective: Any, x: np.ndarray, term: Callable[..., np.ndarray]) -> np.ndarray:
    """The mean over the rows of term(X, D)."""
    problem = copy.copy(objective.problem)
    problem.block_rows = max(int(2**19 / max(problem.width, 16)), 1024)  # a product of matrices needs many rows
    objective.passes += 1
    return problem.reduce(partial(_with_curvature, term, problem.outer), *objective.layout.split(x))[0] / problem.n


def _with_curvature(term: Any, outer: Any, block: Batch, w: np.ndarray, b: Any = 0.0) -> list[np.ndarray]:
    X = block[0].astype(np.float64, copy=False)
    z = X @ w + b
    # A row's loss depends on its own prediction only, so one product gives a column of every row's D.
    units = np.eye(z[0].size).reshape(-1, *z.shape[1:])
    with mg.no_grad():
        D = [mg.hvp(lambda z: outer(z, block[1:]), z, np.broadcast_to(unit, z.shape)) for unit in units]
    return [term(X, np.reshape(D, (len(units), len(z), len(units))).transpose(0, 2, 1))]


def _diagonal_term(X: Any, D: np.ndarray) -> np.ndarray:
    own = np.diagonal(D)
    return np.vstack([(X**2).T @ own, own.sum(axis=0)])


def _block_term(columns: np.ndarray, X: Any, D: np.ndarray) -> np.ndarray:
    """XᵀDX for some columns, followed by the intercept's column of ones."""
    X = X if len(columns) == X.shape[1] else X[:, columns]
    if is_sparse(X) and X.nnz > 0.05 * X.shape[0] * X.shape[1]:
        X = X.toarray()  # only this block, for which BLAS is faster
    m, k = len(columns), len(D)
    hessian = np.empty((m + 1, k, m + 1, k))
    for i, j in zip(*np.triu_indices(k)):
        part = hessian[:, i, :, j]
        part[:m, :m] = _gram(X, D[i, j])
        part[m, :m] = part[:m, m] = X.T @ D[i, j]
        part[m, m] = D[i, j].sum()
        hessian[:, j, :, i] = part
    return hessian.reshape((m + 1) * k, -1)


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
