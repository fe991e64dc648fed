"""Solving with the Hessian of a linear model, whole or in its diagonal form."""

from collections.abc import Callable

import numpy as np

_WEAK = 1e-8  # below this curvature, relative to the diagonal, a stored Hessian has lost half its digits
_FLAT = 1e-20  # and below this, columns are taken to be exactly dependent


def divide_by_moments(moments: dict[str, np.ndarray], free: np.ndarray, v: np.ndarray) -> np.ndarray:
    """The inverse of `LinearSum.column_moments` times v in the `free` entries: a diagonal step on centred columns."""
    mean, diagonal = moments["mean"], moments["diagonal"]
    v = v.reshape(len(diagonal), -1)
    if len(mean) == len(diagonal):  # no intercept
        return (v / diagonal[:, None]).ravel()
    w = (v[:-1] - mean[:, None] * v[-1]) / diagonal[:-1, None] * free.reshape(v.shape)[:-1]
    return np.append(w, v[-1] / diagonal[-1] - mean @ w)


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
