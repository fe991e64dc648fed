"""Solving with the Hessian of a linear model, whole, pooled over its outputs, or diagonal."""

from collections.abc import Callable

import numpy as np

_WEAK = 1e-8  # below this curvature, relative to the diagonal, a stored Hessian has lost half its digits
_FLAT = 1e-20  # and below this, columns are taken to be exactly dependent


def divide_by_moments(moments: dict[str, np.ndarray], v: np.ndarray, free: np.ndarray | None = None) -> np.ndarray:
    """The inverse of `LinearSum.column_moments` times v in the `free` entries: a diagonal step on centred columns."""
    mean, diagonal = moments["mean"], moments["diagonal"]
    v = v.reshape(len(diagonal), -1)
    if len(mean) == len(diagonal):  # no intercept
        return (v / diagonal[:, None]).ravel()
    step = v.copy()
    step[:-1] -= mean[:, None] * v[-1]
    step /= diagonal[:, None]
    if free is not None:
        step *= free.reshape(v.shape)
    step[-1] -= mean @ step[:-1]
    return step.ravel()


def pooled_axes(moments: dict[str, np.ndarray], l2: float) -> dict[str, np.ndarray] | None:
    """`LinearSum.pooled_moments` plus the penalty, along axes that make both diagonal. None if the sum is singular."""
    from scipy.linalg import solve_triangular

    totals, ridge = moments["totals"], l2 / moments["totals"].mean()
    usual = moments["covariance"] + ridge * np.eye(len(moments["covariance"]))
    scale = np.sqrt(np.where(np.diag(usual) > 0, np.diag(usual), 1.0))
    usual = usual / scale / scale[:, None]
    np.fill_diagonal(usual, 1 + 1e-12)
    try:
        lower = np.linalg.cholesky(usual)
    except np.linalg.LinAlgError:
        return None
    if not l2 and np.diag(lower).min() ** 2 < _WEAK:  # steps would stray among the many optima
        return None
    axes = solve_triangular(lower, np.diag(1 / scale), lower=True, check_finite=False).T
    shares = np.zeros(len(axes))  # of the penalty in the curvature along each axis
    if l2 and totals.max() > 1.5 * totals.min():
        shares, turn = np.linalg.eigh(ridge * (axes.T @ axes))
        axes, shares = axes @ turn, np.clip(shares, 0, 1)
    along = totals + shares[:, None] * (totals.mean() - totals)
    return {"axes": axes, "along": along, "means": moments["means"], "totals": totals}


def divide_by_pooled(pooled: dict[str, np.ndarray], is_softmax: bool, v: np.ndarray) -> np.ndarray:
    """The inverse of that Hessian times v. A softmax's steps stay among those that sum to 0 over the classes."""
    axes, means, totals = pooled["axes"], pooled["means"], pooled["totals"]
    balanced = lambda a: a - a.mean(axis=1, keepdims=True) if is_softmax else a
    w, b = np.vsplit(balanced(v.reshape(-1, len(totals))), [len(axes)])
    w = axes @ (axes.T @ (w - means * b.sum(axis=0)) / pooled["along"])
    return balanced(np.vstack([w, b / totals - np.sum(means * w, axis=0)])).ravel()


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
