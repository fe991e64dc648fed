"""The lasso on a quadratic, one coordinate at a time, in compiled loops.

A coordinate's best value, with the others held, is a soft threshold. What it costs is keeping the slopes up to date:
a row of the Hessian if that has been formed, and otherwise one pass over the column's entries. `slope` includes the
L2 penalty's, and `diagonal` does not. Arrays are flat here.
"""

import numpy as np

from minigrad import extend


@extend.native
def sweep_hessian(
    hessian: np.ndarray, slope: np.ndarray, w: np.ndarray, l1: np.ndarray, l2: float, size: int, tol: float, most: int
) -> int:
    """Update w and its slope until a sweep's moves, in the norm of H's diagonal, are below `tol`. Whether they are."""
    for _ in range(most):
        moved = 0.0
        for j in range(size):
            curvature = hessian[j * size + j] + l2
            pull = curvature * w[j] - slope[j]
            new = (pull - min(max(pull, -l1[j]), l1[j])) / curvature
            step = new - w[j]
            if step != 0:
                w[j] = new
                moved += curvature * step * step
                slope[j] += l2 * step
                for i in range(size):
                    slope[i] += step * hessian[j * size + i]
        if moved <= tol * tol:
            return 1
    return 0


@extend.native
def sweep_columns(
    starts: np.ndarray,
    rows: np.ndarray,
    entries: np.ndarray,
    D: np.ndarray,
    coupling: np.ndarray,
    diagonal: np.ndarray,
    slope: np.ndarray,
    w: np.ndarray,
    l1: np.ndarray,
    l2: float,
    columns: int,
    k: int,
    intercepts: int,
    n: int,
    tol: float,
    step: np.ndarray,
    shift: np.ndarray,
    pulls: np.ndarray,
) -> int:
    """One sweep from w + step, where H = XᵀDX − CCᵀ. Whether its moves were below `tol`.

    It updates `step`, and with it `shift`, which is Cᵀ·step, and `pulls`, which is D·X·step.
    """
    moved = 0.0
    for column in range(columns):
        for output in range(k):
            j = column * k + output
            pull = diagonal[j] * (w[j] + step[j]) + l2 * w[j] - slope[j]
            for p in range(starts[column], starts[column + 1]):
                pull -= entries[p] * pulls[output * n + rows[p]]
            for c in range(intercepts):
                pull += coupling[j * intercepts + c] * shift[c]
            new = (pull - min(max(pull, -l1[j]), l1[j])) / (diagonal[j] + l2)
            change = new - w[j] - step[j]
            if change != 0:
                step[j] = new - w[j]
                moved += (diagonal[j] + l2) * change * change
                for c in range(intercepts):
                    shift[c] += change * coupling[j * intercepts + c]
                for c in range(k):
                    for p in range(starts[column], starts[column + 1]):
                        pulls[c * n + rows[p]] += change * entries[p] * D[(output * k + c) * n + rows[p]]
    return 1 if moved <= tol * tol else 0
