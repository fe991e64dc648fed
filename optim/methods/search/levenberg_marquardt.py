"""Levenberg and Marquardt's method for least squares: linearize the residuals, and trust that only so far."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from optim.methods.search import box, stopping
from optim.methods.search.base import SearchMethod
from optim.methods.search.control import INF, ONE, YES, ZERO, Array, Flag, Number, branch, choose, dot, nonzero_or, norm
from optim.methods.search.flat import FlatObjective
from optim.methods.search.hessian import FADING, SMALL_MATRIX, by_diagonal, by_matrix, damped_step
from optim.methods.search.line_search import DECREASE
from optim.methods.search.state import (
    MOVED,
    OUTSIDE_DOMAIN,
    RETRY,
    SOLVED,
    STUCK,
    Iterate,
    Move,
    SearchState,
    change,
    rounding,
)
from optim.penalties import Penalty

if TYPE_CHECKING:
    from optim.problems.objective import Objective

_FIRST_RADIUS = 100.0  # times the length of the residuals, as in MINPACK
_AWFUL, _GOOD, _EXACT = -10.0, 0.75, 0.9  # shares of its promise that a step gives
_AIM = 0.6  # the share of its promise that a step should miss: a shorter one gets less far
_MOST_GROWTH = 2.0
_COLLAPSE = 10.0  # how much more a column of J may shrink in one step than the others do
_STALE = 30.0  # a scale fades while it is so many times its column's length
_DAMPED_SHARE = 1e-3  # of the value's rounding: a damped step that promises less is given up
_NO_EFFECT = 1e-3  # of a start, beside the length of the residuals
_CLEAR = 100.0  # times its rounding: a singular value that a verdict may rest on
_UNDERFLOW = 1e-280  # a column whose squared length is less than this has lost its digits, and counts as 0
_BLURRED = 1e-3  # the share of a step's promise that may rest on the ridge which keeps JᵀJ regular
_LEAST_DETERMINANT = 1e-9  # of a matrix with a unit diagonal; its least eigenvalue is over a third of that


class Linearization(NamedTuple):
    """The memory of Levenberg-Marquardt."""

    gram: Array  # JᵀJ at x
    scale: Array  # the length of each column of J, or a greater one that it has had of late
    radius: Number  # of the region in which the model is trusted, in units of 1/scale
    damping: Number  # the λ of the last attempt


class Proposal(NamedTuple):
    step: Array
    decrease: Number  # that the model promises
    damping: Number
    has_full_rank: Flag  # whether the model has seen every direction


@dataclass(frozen=True)
class LevenbergMarquardt(SearchMethod[Linearization]):
    """x ← x − (JᵀJ + λD²)⁻¹Jᵀr for the residuals r of a `LeastSquares` and their Jacobian J.

    D holds the greatest length that each column of J has had of late, so that units do not matter, and λ keeps ‖D·step‖
    within a radius that grows while the linear model predicts well (Moré, 1978). A parameter with a short column
    could then fly off to where it has no effect at all, so a step after which a column has collapsed is taken back.

    Near a good fit λ is 0, and this is the Gauss-Newton step. Where JᵀJ has lost digits that matter, the step comes
    from the singular values of J itself. Under bounds or an L1 penalty, it minimizes the same model with them.
    It takes up to 2,000 parameters.

    >>> import optim
    >>> rosenbrock = optim.LeastSquares(lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]])
    >>> optim.minimize(rosenbrock, [-1.2, 1.0], LevenbergMarquardt(), bounds=(None, 0.5)).x.round(6)
    array([0.5 , 0.25])
    """

    most_parameters: ClassVar[int] = 2000  # a step factorizes a square matrix of this side

    patience = 4
    is_traceable = True
    ends_by_itself = True  # in a narrow valley the gradient is small long before the fit is good

    def check(self, objective: "Objective", batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if not hasattr(objective.problem, "residuals"):
            raise ValueError("LevenbergMarquardt needs the residuals, so state the problem as a LeastSquares")
        if objective.size > self.most_parameters:
            raise ValueError(
                f"LevenbergMarquardt forms the Jacobian, so it takes at most {self.most_parameters} parameters, "
                f"not {objective.size}; use LBFGS()"
            )

    def honours(self, penalty: Penalty) -> bool:
        return penalty.is_separable

    def start(self, objective: FlatObjective, x: Array) -> tuple[Iterate, Linearization]:
        value, grad, gram = objective.gauss_newton(x)
        gram = _usable(gram)
        radius = nonzero_or(_FIRST_RADIUS * np.sqrt(2 * value), INF)
        return Iterate(x, value, grad), Linearization(gram, _first_scale(_lengths(gram), x, value), radius, ZERO)

    def move(self, objective: FlatObjective, state: SearchState[Linearization]) -> Move[Linearization]:
        at, memory, progress = state.at, state.memory, state.progress
        is_small = progress.norm <= stopping.default_tol(objective.eps)
        level = stopping.negligible(objective, at, progress, np.diagonal(memory.gram), is_small)
        region = box.region(objective, at)
        proposal = _propose(objective, region, memory, level)

        is_undamped = proposal.damping == 0
        is_last = is_undamped & (proposal.decrease <= level)
        # Where J leaves a direction open, or x0 may be a saddle, the Hessian has the last word.
        end = choose(is_last & proposal.has_full_rank & (progress.steps > 0), SOLVED, STUCK)

        def try_step() -> Move[Linearization]:
            move = _try_step(objective, state, region, proposal)
            goes_on = ~is_last | ((move.outcome == MOVED) & (end == STUCK))
            return move._replace(outcome=choose(goes_on, move.outcome, end))

        # A step that is lost in the rounding of x is still tried, since the other variables may gain digits by it.
        least = rounding(objective, at) * choose(is_undamped, ONE, _DAMPED_SHARE * ONE)
        is_worthwhile = (proposal.decrease > least) & (at.x + proposal.step != at.x).any()
        return branch(is_worthwhile, try_step, lambda: Move(at, memory, end))

    def model(self, objective: FlatObjective, state: SearchState[Linearization]) -> stopping.Model:
        """Where the Hessian is flat to rounding, J may still see a way down: it has twice the digits."""
        model = super().model(objective, state)
        lengths = _lengths(state.memory.gram)
        region, scale = box.region(objective, state.at), np.where(lengths > 0, lengths, 1.0)
        by_jacobian = lambda: _by_singular_values(objective, region, scale, INF, _CLEAR).decrease
        is_seen = model.is_definite | (not stopping.affords_hessian(objective))
        return model._replace(decrease=np.maximum(model.decrease, branch(is_seen, lambda: ZERO, by_jacobian)))

    def restored(self, objective: FlatObjective, saved: Any) -> Linearization:
        return Linearization(*saved)


def _usable(gram: Array) -> Array:
    """JᵀJ without the columns that have underflowed, or that are infinite like the slope of √x at 0."""
    squares = np.diagonal(gram)
    is_usable = (squares > _UNDERFLOW) & (squares < np.inf)
    return np.where(is_usable & is_usable[:, None], gram, 0.0)


def _lengths(gram: Array) -> Array:
    return np.sqrt(np.diagonal(gram))


def _first_scale(lengths: Array, x: Array, value: Number) -> Array:
    """At a start that is as good as 0, a column may be short only for that, as that of k is in a·exp(kt).

    The parameters' sizes are then the better guess at their units.
    """
    effect = (lengths * abs(x)).max()
    by_size = np.minimum(effect / np.where(x == 0, np.inf, abs(x)), lengths.max())
    return choose(effect < _NO_EFFECT * np.sqrt(2 * value), np.maximum(lengths, by_size), lengths)


def _try_step(
    objective: FlatObjective, state: SearchState[Linearization], region: box.Region, proposal: Proposal
) -> Move[Linearization]:
    """Take the step if it gives some of what was promised. How much it gives decides the next radius."""
    at, memory, x = state.at, state.memory, region.arrive(proposal.step)
    try:
        value, grad, gram = objective.gauss_newton(x)
    except OUTSIDE_DOMAIN:
        value, grad, gram = INF, at.grad, memory.gram
    new, gram = Iterate(x, value, grad), _usable(gram)
    kink = (objective.l1 * np.sign(at.x + x)) @ (x - at.x) if objective.has_l1 else ZERO  # no sign has changed
    share = -(change(objective, at, new) + kink) / proposal.decrease

    length = norm(proposal.step * memory.scale)
    is_leap = (state.progress.steps == 0) & (length > np.sqrt(2 * at.value))  # nothing has vouched for the radius yet
    is_enough = share > choose(is_leap, _GOOD * ONE, DECREASE * ONE)
    # On a wall a parameter may rightly switch others off, as an amplitude of 0 does.
    is_lost = _has_collapsed(_lengths(memory.gram), _lengths(gram), share) & ~region.meets_wall(x)
    is_better = new.is_finite() & is_enough & ~is_lost

    # Along a curved valley, the share that a step misses grows with the cube of its length.
    growth = np.minimum((_AIM / np.maximum(1 - share, 0.0)) ** (1 / 3), _MOST_GROWTH)
    scale = np.where(memory.scale > _STALE * _lengths(gram), FADING * memory.scale, memory.scale)
    learned = Linearization(gram, np.maximum(scale, _lengths(gram)), growth * length, proposal.damping)
    # Rounding can make a step longer than its radius, which must shrink all the same, or the search would never end.
    radius = np.minimum(length, memory.radius) / choose(share > _AWFUL, 2 * ONE, 4 * ONE)
    shrunk = memory._replace(radius=radius, damping=proposal.damping)
    return choose(is_better, Move(new, learned, MOVED), Move(at, shrunk, RETRY))


def _has_collapsed(before: Array, after: Array, share: Number) -> Flag:
    """Whether a parameter has lost most of its effect. All may do so together, in a step that kept its promise."""
    kept = after / before
    least = np.where(before > 0, kept, np.inf).min()
    most = np.minimum(np.where(before > 0, kept, 0.0).max(), 1.0)
    return _COLLAPSE * least <= choose(share > _EXACT, most, ONE)


def _propose(objective: FlatObjective, region: box.Region, memory: Linearization, level: Number) -> Proposal:
    """The step that minimizes the model within the radius and the region."""
    scale = np.where(memory.scale > 0, memory.scale, 1.0)
    gram = memory.gram / scale / scale[:, None]
    free = region.free()
    matrix = box.block(box.regularized(gram), free) if region.walls else box.regularized(gram)
    slope = region.slope / scale * free
    guess = memory.damping if len(gram) > SMALL_MATRIX else ZERO  # from 0, more factorizations give a truer length
    step, damping = damped_step(by_matrix(matrix), slope, memory.radius, guess)
    decrease = -dot(slope + gram @ step / 2, step)

    def hides_a_direction() -> Flag:
        is_regular = np.linalg.slogdet(matrix)[1] - np.log(np.diagonal(matrix)).sum() > np.log(_LEAST_DETERMINANT)
        return ~is_regular | (free & (np.diagonal(gram) == 0)).any()

    is_blurred = dot(box.ridge(gram), step * step) > _BLURRED * decrease
    needs_jacobian = (damping == 0) & branch(decrease <= level, hides_a_direction, lambda: is_blurred)
    by_gram = Proposal(step / scale, decrease, damping, YES)
    found = branch(
        needs_jacobian, lambda: _by_singular_values(objective, region, scale, memory.radius), lambda: by_gram
    )
    if not region.walls:
        return found
    inside = region.within(
        found.step, lambda: box.dense(gram + found.damping * np.eye(len(gram)), scale), box.DENSE_ROUNDS
    )
    bounded = found._replace(step=inside, decrease=-(region.slope + memory.gram @ inside / 2) @ inside)
    return choose((inside == found.step).all(), found, bounded)


def _by_singular_values(
    objective: FlatObjective, region: box.Region, scale: Array, radius: Number, margin: float = 1.0
) -> Proposal:
    """The step in the free variables, from J itself. JᵀJ has only half its digits."""
    jacobian, residuals = objective.linearized(region.x)
    free = region.free()
    left, values, right = np.linalg.svd(jacobian / scale * free, full_matrices=False)
    is_known = (
        values > margin * objective.eps * len(values) * values[0]
    )  # along the others, the residuals do not change
    slopes = right @ (region.slope / scale * free) if objective.has_l1 else values * (residuals @ left)
    slopes, curvatures = np.where(is_known, slopes, 0.0), np.where(is_known, values**2, 1.0)
    step, damping = damped_step(by_diagonal(curvatures), slopes, radius)
    decrease = -dot(slopes + curvatures * step / 2, step)
    return Proposal(step @ right / scale * free, decrease, damping, is_known.sum() == free.sum())
