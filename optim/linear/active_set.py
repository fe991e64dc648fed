"""The lasso on a quadratic, solved exactly. Once the sign of each coordinate is known, it is a linear system."""

from contextlib import suppress

import numpy as np

from optim.methods.search.box import least_subgradient

# Added to a unit diagonal, so that equal columns, or more columns than rows, can be factorized.
_DAMPINGS = (1e-12, 1e-8, 1e-4)
_LENGTHS = 4  # of the points at which a coordinate reaches 0, so many are tried


def l1_change(x: np.ndarray, move: np.ndarray, l1: np.ndarray) -> float:
    """Σ l1·(|x + move| − |x|), written so that a small move from a large x is not rounded away."""
    moved = x + move
    return l1 @ np.where(moved * x > 0, np.sign(x) * move, np.abs(moved) - np.abs(x))


def lasso_step(hessian: np.ndarray, grad: np.ndarray, x: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """The step d that minimizes grad·d + ½ d·H·d + Σ l1·|x + d|, with exact zeros in x + d.

    Unlike coordinate descent, this takes no longer on nearly collinear columns.

    >>> lasso_step(np.eye(2), np.array([-3.0, -0.5]), np.array([0.0, 0.25]), np.ones(2)).round(9)
    array([ 2.  , -0.25])
    """
    diagonal, damped = hessian.diagonal(), hessian.copy()
    sizes = np.where(diagonal > 0, diagonal, 1.0)
    for damping in _DAMPINGS:
        damped.flat[:: len(x) + 1] = diagonal + damping * sizes
        step = _guess_signs(damped, grad, x, l1)
        with suppress(np.linalg.LinAlgError):  # rounding has made H indefinite
            return _search_signs(damped, grad, x, l1) if step is None else step
    return _search_signs(np.diag(sizes), grad, x, l1)


def _guess_signs(hessian: np.ndarray, grad: np.ndarray, x: np.ndarray, l1: np.ndarray) -> np.ndarray | None:
    """Give every coordinate the sign that it would take if it moved alone, solve, and repeat.

    That settles in two or three rounds unless the columns are much alike (Hintermüller, Ito and Kunisch, 2002). None
    once a round changes no fewer signs than the one before.
    """
    from scipy.linalg.lapack import dposv

    diagonal = hessian.diagonal()
    step, slope = np.zeros(len(x)), grad
    signs, changes = None, np.inf
    while True:
        pull = diagonal * (x + step) - slope
        guess = np.sign(pull) * (np.abs(pull) > l1)
        if signs is not None:
            before, changes = changes, int(np.count_nonzero(guess != signs))
            if changes == 0 or changes >= before:
                return None if changes else step
        signs, face = guess, guess.nonzero()[0]
        step = np.where(signs, 0.0, -x)
        if face.size:
            rows = hessian[face]
            _, step[face], failed = dposv(rows[:, face], -(grad + l1 * signs)[face] - rows @ step, overwrite_a=True)
            if failed:
                return None
        slope = grad + hessian @ step


def _search_signs(hessian: np.ndarray, grad: np.ndarray, x: np.ndarray, l1: np.ndarray) -> np.ndarray:
    """Go towards the solution for the present signs, stop where one would change, and correct them.

    This always descends (feature-sign search; Lee, Battle, Raina and Ng, 2006).
    """
    scale = np.sqrt(hessian.diagonal())
    step = np.zeros_like(x)
    is_settled = False  # whether the point is the best one with its signs
    for _ in range(10 * len(x) + 10):  # only rounding could make it cycle
        point = x + step
        least = least_subgradient(point, grad + hessian @ step, l1)
        face = (point != 0) | (l1 == 0)
        waiting = np.flatnonzero(~face & (np.abs(least) > 1e-12 * l1))
        if is_settled and not waiting.size:
            break
        # The most promising zeros join, at most doubling the face: a large guess is mostly wrong.
        waiting = waiting[np.argsort(-np.abs(least / scale)[waiting], kind="stable")]
        joining = waiting[: max(face.sum(), 4) if is_settled else 0]
        move = _newton_move(hessian, least, face, joining)
        move, is_settled = _keep_signs(hessian, least, point, move, l1 > 0)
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
        is_downhill = move[joining] * least[joining] < 0
        if is_downhill.all():
            return move
        joining = joining[is_downhill]


def _keep_signs(
    hessian: np.ndarray, least: np.ndarray, point: np.ndarray, move: np.ndarray, is_penalized: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The best part of the move in which coordinates stop at 0, and whether that is all of it."""
    crosses = is_penalized & (point * (point + move) < 0)
    if not crosses.any():
        return move, True
    arrival = np.full_like(point, np.inf)
    arrival[crosses] = -point[crosses] / move[crosses]
    # Going as far as the first zero always helps. Going further may drop many coordinates at once.
    arrivals = np.sort(arrival[crosses])
    lengths = np.append(arrivals[np.arange(_LENGTHS) * (arrivals.size - 1) // _LENGTHS], 1.0)[:, None]
    moves = np.where(arrival <= lengths, -point, lengths * move)
    changes = moves @ least + np.sum(moves @ hessian * moves, axis=1) / 2
    return moves[np.argmin(changes)], False
