"""The lasso on a quadratic, solved exactly: the inner problem of a proximal Newton step."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from optim.methods.search.line_search import DECREASE

# Added to a unit diagonal, so that equal columns, or more columns than rows, can be factorized.
_DAMPINGS = (1e-12, 1e-8, 1e-4)


def least_subgradient(x: np.ndarray, grad: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """The shortest subgradient of f + Σ l1·|x|, given f's gradient. It is 0 at the optimum and nowhere else."""
    return np.where(x == 0, grad - np.clip(grad, -l1, l1), grad + l1 * np.sign(x))


def allowed_rise(x: np.ndarray, grad: np.ndarray, l1: np.ndarray) -> Callable[[np.ndarray, float], float]:
    """For a `Line` from x: f and the penalty together must fall by a share of what their slopes promise."""

    def allowed(move: np.ndarray, t: float) -> float:
        kink = kink_change(x, move, l1).sum()
        promised = grad @ move + kink
        return DECREASE * promised - kink if promised < 0 else -np.inf

    return allowed


def kink_change(x: np.ndarray, move: np.ndarray, l1: np.ndarray | float) -> np.ndarray:
    """l1·(|x + move| − |x|), written so that a small move from a large x is not rounded away."""
    crossing = np.sign(x + move) != np.sign(x)
    return l1 * np.where(crossing, np.abs(x + move) - np.abs(x), np.sign(x) * move)


def lasso_step(hessian: np.ndarray, grad: np.ndarray, x: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """The step d that minimizes grad·d + ½ d·H·d + Σ l1·|x + d|, with exact zeros in x + d.

    Once the sign of each coordinate is guessed, the problem is a linear system. Go towards its solution, stop where
    a sign would change, and correct the guess (feature-sign search; Lee, Battle, Raina and Ng, 2006).
    Unlike coordinate descent, this takes no longer on nearly collinear columns.

    >>> lasso_step(np.eye(2), np.array([-3.0, -0.5]), np.array([0.0, 0.25]), np.ones(2)).round(9)
    array([ 2.  , -0.25])
    """
    diagonal, damped = np.diag(hessian), hessian.copy()
    sizes = np.where(diagonal > 0, diagonal, 1.0)
    for damping in _DAMPINGS:
        np.fill_diagonal(damped, diagonal + damping * sizes)
        with suppress(np.linalg.LinAlgError):  # rounding has made H indefinite
            return _search_signs(damped, grad, x, l1)
    return _search_signs(np.diag(sizes), grad, x, l1)


def _search_signs(hessian: np.ndarray, grad: np.ndarray, x: np.ndarray, l1: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.diag(hessian))
    step = np.zeros_like(x)
    settled = False  # whether the point is the best one with its signs
    for _ in range(10 * len(x) + 10):  # only rounding could make it cycle
        point, slope = x + step, grad + hessian @ step
        least = least_subgradient(point, slope, l1)
        face = (point != 0) | (l1 == 0)
        waiting = np.flatnonzero(~face & (np.abs(least) > 1e-12 * l1))
        if settled and not waiting.size:
            break
        # The most promising zeros join, at most doubling the face: a large guess is mostly wrong.
        waiting = waiting[np.argsort(-np.abs(least / scale)[waiting], kind="stable")]
        joining = waiting[: max(face.sum(), 4) if settled else 0]
        move = _newton_move(hessian, least, face, joining)
        move, settled = _keep_signs(hessian, least, point, move, l1 > 0)
        step = np.where(point + move == 0, -x, step + move)
    return step


def _newton_move(hessian: np.ndarray, least: np.ndarray, face: np.ndarray, joining: np.ndarray) -> np.ndarray:
    """The solution of the linear system, without those newcomers that would leave 0 uphill."""
    from scipy.linalg.lapack import dposv

    while True:
        free = np.concatenate([np.flatnonzero(face), joining])
        move = np.zeros_like(least)
        if free.size:
            _, move[free], failed = dposv(hessian[free][:, free], -least[free], lower=True, overwrite_a=True)
            if failed:
                raise np.linalg.LinAlgError
        downhill = move[joining] * least[joining] < 0
        if downhill.all():
            return move
        joining = joining[downhill]


def _keep_signs(
    hessian: np.ndarray, least: np.ndarray, point: np.ndarray, move: np.ndarray, kinked: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The best part of the move in which coordinates stop at 0, and whether that is all of it."""
    crossing = kinked & (point * (point + move) < 0)
    if not crossing.any():
        return move, True
    arrival = np.full_like(point, np.inf)
    arrival[crossing] = -point[crossing] / move[crossing]
    # Going as far as the first zero always helps. Going further may drop many coordinates at once.
    arrivals = np.sort(arrival[crossing])
    lengths = np.append(arrivals[np.arange(4) * (arrivals.size - 1) // 4], 1.0)[:, None]
    moves = np.where(arrival <= lengths, -point, lengths * move)
    changes = moves @ least + np.sum(moves @ hessian * moves, axis=1) / 2
    return moves[np.argmin(changes)], False
