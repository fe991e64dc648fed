"""The elastic net on a quadratic, one coordinate at a time: the inner problem of `CoordinateDescent`.

A coordinate's best value, with the others held, is a soft threshold. What it costs is keeping the slopes up to date:
a row of the Hessian if that has been formed, and otherwise one pass over the column's entries.
"""

from typing import Any

import numpy as np

from minigrad import extend
from optim.data.checks import is_sparse
from optim.methods.search.active_set import kink_change, lasso_step

MAX_SIZE = 3000  # the side of the largest Hessian that is formed
_MOST_SWEEPS = 2000
_EXTRAPOLATED = 5  # sweeps

Solved = tuple[np.ndarray, bool]  # a point, and whether it meets the tolerance


def minimize_model(model: Any, slope: np.ndarray, w: np.ndarray, l1: float, l2: float, tol: float) -> Solved:
    """The u that minimizes slope·(u − w) + ½(u − w)ᵀH(u − w) + l1·‖u‖₁ + l2/2·‖u‖², where H is a `WorkingSet`'s.

    It ends with a sweep whose moves, in the norm of H's diagonal, are below `tol`. Sweeps crawl on nearly collinear
    columns. Once they have cost as much as an exact solution would, that takes over.
    """
    size, l1, l2 = w.size, float(l1), float(l2)
    sweep = 10 * model.columns.size * model.k**2  # by columns, in the time of one entry of the Hessian
    if size > MAX_SIZE or (is_sparse(model.columns) and size**2 > sweep):
        model.gram, most = None, _MOST_SWEEPS if size > MAX_SIZE else 20 + size**3 // (sweep + 10**5)
        u, has_converged = _by_columns(model, slope, w, l1, l2, tol, most)
        if has_converged or size > MAX_SIZE:
            return u, has_converged
        return _exactly(model, slope + model.form_gram() @ (u - w), u, l1, l2), True
    slope, u = slope.copy(), w.copy()
    most = 20 + size // 4 + 10**6 // (size**2 + 100)
    if _sweep_hessian(model.form_gram(), model.diagonal, slope, u, size, l1, l2, tol, most):
        return u, True
    return _exactly(model, slope, u, l1, l2), True


def _exactly(model: Any, slope: np.ndarray, w: np.ndarray, l1: float, l2: float) -> np.ndarray:
    hessian = model.gram.copy()
    np.fill_diagonal(hessian, model.diagonal + l2)
    return w + lasso_step(hessian, slope + l2 * w, w, np.full(w.size, l1))


def _by_columns(model: Any, slope: np.ndarray, w: np.ndarray, l1: float, l2: float, tol: float, most: int) -> Solved:
    """Sweeps without a Hessian. Every few are extrapolated (Bertrand and Massias, 2021)."""
    from scipy.sparse import csr_array

    columns, size, k = csr_array(model.columns), w.size, model.k
    data = columns.indptr, columns.indices, columns.data, model.D, model.coupling, model.diagonal, slope
    # All that a sweep updates is linear in u: u itself, Cᵀ(u − w), and D times the change of the scores.
    points, moved = np.zeros((_EXTRAPOLATED + 1, size + k + k * model.n)), np.zeros(1)
    points[0, :size] = w

    def height(point: np.ndarray) -> float:
        step, shift, pulls = point[:size] - w, point[size : size + k], point[size + k :].reshape(k, -1)
        curved = np.vdot(columns.T @ step.reshape(-1, k), pulls.T) - shift @ shift + l2 * step @ step
        return (slope + l2 * w) @ step + curved / 2 + kink_change(w, step, l1).sum()

    for _ in range(0, most, _EXTRAPOLATED):
        for before, point in zip(points, points[1:]):
            point[:] = before
            _sweep_columns(*data, point[:size], point[size:], point[size + k :], moved, size // k, k, model.n, l1, l2)
            if not moved[0] > tol**2:
                return point[:size].copy(), True
        # The mean of the last points whose weights would best cancel their steps.
        steps = np.diff(points[:, :size], axis=0) * np.sqrt(model.diagonal + l2)
        weights = np.linalg.lstsq(steps @ steps.T, np.ones(_EXTRAPOLATED))[0]
        points[0] = min(points[-1], weights / weights.sum() @ points[1:], key=height)
    return points[-1, :size].copy(), False


@extend.native
def _sweep_hessian(
    hessian: Any, diagonal: Any, slope: Any, u: Any, size: int, l1: float, l2: float, tol: float, most: int
) -> int:
    """Returns whether it converged."""
    for _ in range(most):
        moved = 0.0
        for j in range(size):
            pull = diagonal[j] * u[j] - slope[j]
            new = (pull - min(max(pull, -l1), l1)) / (diagonal[j] + l2)
            step, u[j] = new - u[j], new
            if step != 0:
                moved += (diagonal[j] + l2) * step * step
                for i in range(size):
                    slope[i] += step * hessian[j * size + i]
        if moved <= tol * tol:
            return 1
    return 0


# fmt: off
@extend.native
def _sweep_columns(
    starts: Any, rows: Any, entries: Any, D: Any, coupling: Any, diagonal: Any, slope: Any,
    u: Any, shift: Any, pulls: Any, moved: Any,
    columns: int, k: int, n: int, l1: float, l2: float,
) -> int:
    # fmt: on
    moved[0] = 0.0
    for column in range(columns):
        for output in range(k):
            j = column * k + output
            pull = diagonal[j] * u[j] - slope[j]
            for p in range(starts[column], starts[column + 1]):
                pull -= entries[p] * pulls[output * n + rows[p]]
            for c in range(k):
                pull += coupling[j * k + c] * shift[c]
            new = (pull - min(max(pull, -l1), l1)) / (diagonal[j] + l2)
            step, u[j] = new - u[j], new
            if step != 0:
                moved[0] += (diagonal[j] + l2) * step * step
                for c in range(k):
                    shift[c] += step * coupling[j * k + c]
                    for p in range(starts[column], starts[column + 1]):
                        pulls[c * n + rows[p]] += step * entries[p] * D[(output * k + c) * n + rows[p]]
    return 0
