"""Steps within bounds, for any method with a quadratic model.

The step minimizes the model inside the box, and the line search clips whatever it tries beyond that. An L1 penalty is
straight as long as no variable changes its sign, so for one step it is a slope and a box as well.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optim.methods.search.control import NO, NONE, ONE, YES, Array, Count, Flag, Number, branch, choose, loop
from optim.methods.search.flat import FlatObjective
from optim.methods.search.state import Iterate

Times = Callable[[Array], Array]  # v -> Bv, for the model's matrix B
Solve = Callable[[Array, Array], Array]  # (free, v) -> the solution with B's block of the free variables, 0 elsewhere

DENSE_ROUNDS = 30  # of the search for a dense model's minimum within the box; each is a linear solve
_SHORTEST = 2.0**-7  # share of a move that is tried beyond its first bound
_RIDGE = 100 * np.finfo(np.float64).eps  # for each variable: more than rounding takes from a unit diagonal


class Region(NamedTuple):
    """A box around x in which the objective is smooth, and its slope there. Without bounds or L1 there are no walls."""

    x: Array
    slope: Array
    walls: tuple[Array, Array] | None

    def room(self) -> tuple[Array, Array]:
        """The least and the greatest step in each variable."""
        low, high = self.walls or (-np.inf, np.inf)
        return low - self.x, high - self.x

    def free(self) -> Array:
        return ~_is_held(self.room(), self.slope) if self.walls else np.ones(self.x.shape, bool)

    def within(self, step: Array, model: Callable[[], tuple[Times, Solve]], rounds: int) -> Array:
        """The step, if it fits. Else the one that minimizes the model inside the box."""
        if not self.walls:
            return step
        low, high = room = self.room()
        leaves = ((step < low) | (step > high)).any()
        return branch(leaves, lambda: step_within(room, self.slope, *model(), rounds), lambda: step)

    def arrive(self, step: Array) -> Array:
        """x + step. That may round to just short of a wall, so a step to a wall ends on it."""
        if not self.walls:
            return self.x + step
        low, high = self.room()
        return np.where(step <= low, self.walls[0], np.where(step >= high, self.walls[1], self.x + step))

    def meets_wall(self, x: Array) -> Flag:
        """Whether some variable has come to a wall on the way to x."""
        return (((x == self.walls[0]) | (x == self.walls[1])) & (x != self.x)).any() if self.walls else NO

    def direction(self, step: Array) -> Array:
        """The same for a line search, which clips: aim a little beyond the walls, but not into those that x is on."""
        if not self.walls:
            return step
        low, high = room = self.room()
        beyond = np.where((step <= low) | (step >= high), step * (1 + 1e-15), step)
        return np.where(_is_held(room, -step), 0.0, beyond)


def region(objective: FlatObjective, at: Iterate) -> Region:
    if not objective.has_l1:
        return Region(at.x, at.grad, objective.limits)
    slope = least_subgradient(at.x, at.grad, objective.l1)
    sign = np.sign(np.where(at.x == 0, -slope, at.x))  # of each variable after a short step down
    low, high = objective.limits or (-np.inf, np.inf)
    has_kink = objective.l1 > 0
    low = np.maximum(low, np.where(has_kink & (sign >= 0), 0.0, -np.inf))
    high = np.minimum(high, np.where(has_kink & (sign <= 0), 0.0, np.inf))
    return Region(at.x, slope, (low, high))


def least_subgradient(x: Array, grad: Array, l1: Array) -> Array:
    """The shortest subgradient of f + Σ l1·|x|, given f's gradient. It is 0 at the optimum and nowhere else."""
    return np.where(x == 0, grad - np.clip(grad, -l1, l1), grad + l1 * np.sign(x))


def _is_held(room: tuple[Array, Array], slope: Array, step: Array | float = 0.0) -> Array:
    """The variables that the slope presses against a bound, and those whose bounds are equal."""
    low, high = room
    return ((step <= low) & (slope > 0)) | ((step >= high) & (slope < 0)) | (low == high)


class _Round(NamedTuple):
    step: Array
    slope: Array  # of the model, after the step
    held: Array
    number: Count
    goes_on: Flag


class _Stride(NamedTuple):
    t: Number
    step: Array
    slope: Array
    goes_on: Flag


@np.errstate(all="ignore")
def step_within(room: tuple[Array, Array], grad: Array, times: Times, solve: Solve, rounds: int) -> Array:
    """The step d in the room that minimizes grad·d + ½dᵀBd, or a lower one after so many rounds.

    Each round heads for the minimum in the free variables. Those that meet a bound on the way are held, and at
    the minimum those that the slope pulls inwards are freed (Moré and Toraldo, 1991).

    >>> B, room = np.array([[2.0, 1.0], [1.0, 2.0]]), (np.full(2, -np.inf), np.array([1.0, 9.0]))
    >>> step_within(room, np.array([-9.0, -3.0]), *dense(B, np.ones(2)), 5).round(9)
    array([1., 1.])
    """
    low, high = room

    def one_round(old: _Round) -> _Round:
        move = -solve(~old.held, old.slope)
        wall = np.where(move > 0, high, low)
        arrival = np.where(move == 0, np.inf, (wall - old.step) / move)
        first = np.minimum(arrival.min(), 1.0)

        # Going as far as the first bound always helps. Going further may settle many variables at once.
        def halve(longer: _Stride) -> _Stride:
            t = choose(longer.t > _SHORTEST, np.maximum(longer.t / 2, first), first)
            step = np.where(arrival <= t, wall, old.step + t * move)
            slope = old.slope + times(step - old.step)
            return _Stride(t, step, slope, (t > first) & ((old.slope + slope) @ (step - old.step) >= 0))

        t, step, slope, _ = loop(lambda stride: stride.goes_on, halve, _Stride(2 * ONE, old.step, old.slope, YES))
        pressed = _is_held(room, slope, step)
        is_blocked = first < 1
        held = choose(is_blocked, old.held | (arrival <= t), pressed)
        return _Round(step, slope, held, old.number + 1, is_blocked | (old.held & ~pressed).any())

    start = _Round(np.zeros(grad.shape), grad, _is_held(room, grad), NONE, YES)
    return loop(lambda last: last.goes_on & (last.number < rounds), one_round, start).step


def dense(matrix: Array, scale: Array) -> tuple[Times, Solve]:
    """`times` and `solve` for the B whose entries are scaleᵢ·matrixᵢⱼ·scaleⱼ. The matrix may be singular."""
    matrix = regularized(matrix)

    def solve(free: Array, v: Array) -> Array:
        return np.linalg.solve(block(matrix, free), np.where(free, v / scale, 0.0)) / scale

    return lambda v: matrix @ (v * scale) * scale, solve


def block(matrix: Array, free: Array) -> Array:
    """The matrix among the free variables, and the identity in the others."""
    return np.where(free & free[:, None], matrix, np.eye(len(matrix)))


def ridge(matrix: Array) -> Array:
    """What to add to the diagonal of a positive semidefinite matrix so that it can be solved with, however rounded."""
    diagonal = np.diagonal(matrix)
    return np.where(diagonal > 0, _RIDGE * len(matrix) * diagonal, 1.0)


def regularized(matrix: Array) -> Array:
    return matrix + np.eye(len(matrix)) * ridge(matrix)
