"""Steps within bounds, for any method with a quadratic model.

The step minimizes the model inside the box, and the line search clips whatever it tries beyond that.
Without bounds, all of this leaves a step as it is.
"""

from collections.abc import Callable

import numpy as np

from optim.methods.search.base import FlatObjective, State
from optim.methods.search.line_search import Line

Room = tuple[np.ndarray, np.ndarray]  # the least and the greatest step in each variable
Times = Callable[[np.ndarray], np.ndarray]
Solve = Callable[[np.ndarray, np.ndarray], np.ndarray]
_HALVINGS = 8


def room(objective: FlatObjective, state: State) -> Room:
    low, high = objective.layout.limits or (-np.inf, np.inf)
    return low - state["x"], high - state["x"]


def is_held(room: Room, slope: np.ndarray, step: np.ndarray | float = 0.0) -> np.ndarray:
    """The variables that the slope presses against a bound, and those whose bounds are equal."""
    low, high = room
    return ((step <= low) & (slope > 0)) | ((step >= high) & (slope < 0)) | (low == high)


def fits(room: Room, step: np.ndarray) -> bool:
    return not np.any((step < room[0]) | (step > room[1]))


def line(objective: FlatObjective, state: State, step: np.ndarray) -> Line:
    """The path along the step, which slides along each bound that it meets."""
    if not objective.layout.limits:
        return Line(step)
    low, high = room(objective, state)
    # x + (bound − x) may round to just short of the bound, so aim a little beyond.
    beyond = np.where((step <= low) | (step >= high), step * (1 + 1e-15), step)
    return Line(np.where(is_held((low, high), -step), 0.0, beyond), lambda x, t: objective.layout.inside(x))


def step_within(room: Room, grad: np.ndarray, times: Times, solve: Solve, rounds: int) -> np.ndarray:
    """The step d in the room that minimizes grad·d + ½dᵀBd, or a lower one after so many rounds.

    `times(v)` is Bv, and `solve(free, v)` solves with B's block of the free variables, and is 0 in the others.
    Each round heads for the minimum in the free variables. Those that meet a bound on the way are held, and at
    the minimum those that the slope pulls inwards are freed (Moré and Toraldo, 1991).

    >>> B, room = np.array([[2.0, 1.0], [1.0, 2.0]]), (np.full(2, -np.inf), np.array([1.0, 9.0]))
    >>> step_within(room, np.array([-9.0, -3.0]), *factored(np.linalg.cholesky(B).T, np.ones(2)), 5).round(9)
    array([1., 1.])
    """
    low, high = room
    step, slope, held = np.zeros_like(grad), grad, is_held(room, grad)
    for _ in range(rounds):
        move = step * 0 if held.all() else -solve(~held, slope)
        wall = np.where(move > 0, high, low)
        arrival = np.divide(wall - step, move, out=np.full_like(step, np.inf), where=move != 0)
        first = min(arrival.min(), 1.0)
        # Going as far as the first bound always helps. Going further may settle many variables at once.
        for t in [*(t for t in 0.5 ** np.arange(_HALVINGS) if t > first), first]:
            new = np.where(arrival <= t, wall, step + t * move)
            new_slope = slope + times(new - step)
            if (slope + new_slope) @ (new - step) < 0:
                break
        step, slope = new, new_slope
        if first < 1:
            held = held | (arrival <= t)
        elif (held <= (pressed := is_held(room, slope, step))).all():
            break
        else:
            held = pressed
    return step


def factored(root: np.ndarray, scale: np.ndarray) -> tuple[Times, Solve]:
    """`times` and `solve` for B = AᵀA with A = root·diag(scale). A singular B gives the shortest solution."""

    def solve(free: np.ndarray, v: np.ndarray) -> np.ndarray:
        inverse, solution = np.linalg.pinv(root[:, free]), np.zeros_like(v)
        solution[free] = inverse @ ((v / scale)[free] @ inverse)
        return solution / scale

    return lambda v: root @ (v * scale) @ root * scale, solve
