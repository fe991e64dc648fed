"""Newton's method, made safe on non-convex and badly scaled functions."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optim.methods.search import box, stopping
from optim.methods.search.base import SearchMethod
from optim.methods.search.control import INF, NO, Array, Flag, Number, branch, choose, finite_or_zero, nonzero_or, norm
from optim.methods.search.flat import FlatObjective
from optim.methods.search.hessian import FADING, Conjugate, by_diagonal, conjugate_gradients, damped_step, spectrum
from optim.methods.search.line_search import wolfe_search
from optim.methods.search.state import MOVED, RETRY, STUCK, Iterate, Move, SearchState
from optim.penalties import Penalty

DENSE_SIZE = 500  # up to this many variables the Hessian is formed; beyond, only its products are
_TEST_PRODUCTS = 100  # how many of those may go into a test of convergence, and as many into looking for a saddle
_PRODUCT_ROUNDS = 3  # of the search for the model's minimum within bounds, each by conjugate gradients


class Trust(NamedTuple):
    """The memory of Newton's method."""

    scale: Array  # of each variable: about the root of its curvature, or 0 at first
    last_step: Array
    has_failed: Flag  # whether Newton's direction has led nowhere from this point

    def radius(self, scale: Array) -> Number:
        """How far the quadratic model is trusted. The line search may go further, and then this grows."""
        return nonzero_or(2 * norm(self.last_step * scale), INF)


@dataclass(frozen=True)
class Newton(SearchMethod[Trust]):
    """Newton's method, x ← x − t(|H| + λD²)⁻¹∇f(x), with a strong Wolfe line search for t.

    |H| is the Hessian with its eigenvalues made positive, so that saddles repel (Dauphin et al., 2014).
    D holds each variable's scale, read from H's diagonal, so that units do not matter (Moré, 1978).
    λ is 0 unless the step would be more than twice as long as the last. Near a minimum this is the
    plain Newton step, which converges quadratically. A stationary point where H has a negative
    eigenvalue is left along that eigenvector.

    Beyond 500 variables H is never formed: preconditioned conjugate gradients find the step from
    Hessian-vector products, in O(d) memory. Within bounds, H is that of the variables which no bound holds, and the
    step minimizes its model inside the box.

    >>> import optim
    >>> two_wells = lambda x: (x**2 - 1) ** 2
    >>> print(abs(optim.minimize(two_wells, 0.0, optim.Newton()).x).round(6))  # from the top of the hill
    1.0
    """

    patience = 4
    is_traceable = True
    leaves_saddles = True

    def honours(self, penalty: Penalty) -> bool:
        return penalty.is_box

    def start(self, objective: FlatObjective, x: Array) -> tuple[Iterate, Trust]:
        nothing = np.zeros(objective.size)
        return Iterate(x, *objective.value_and_grad(x)), Trust(nothing, nothing, NO)

    def move(self, objective: FlatObjective, state: SearchState[Trust]) -> Move[Trust]:
        at, memory, region = state.at, state.memory, box.region(objective, state.at)
        solve = _by_eigenvalues if objective.size <= DENSE_SIZE else _by_products
        downhill = lambda: (-at.grad / memory.scale**2, memory.scale)
        step, scale = branch(memory.has_failed, downhill, lambda: solve(objective, state, region))
        t, new = wolfe_search(objective, at, region.direction(step), state.progress.noise, limits=objective.limits)
        outcome = choose(t > 0, MOVED, choose(memory.has_failed, STUCK, RETRY))
        return Move(new, Trust(scale, choose(t > 0, new.x - at.x, memory.last_step), outcome == RETRY), outcome)

    def model(self, objective: FlatObjective, state: SearchState[Trust]) -> stopping.Model:
        if objective.size <= DENSE_SIZE:
            return stopping.dense_model(objective, state.at, state.progress.first)
        return stopping.model_by_products(objective, state.at, state.progress.first, _TEST_PRODUCTS, _TEST_PRODUCTS)

    def restored(self, objective: FlatObjective, saved: Any) -> Trust:
        return Trust(*saved)


def _by_eigenvalues(objective: FlatObjective, state: SearchState[Trust], region: box.Region) -> tuple[Array, Array]:
    """The step and the variables' scales, from the whole Hessian."""
    hessian = finite_or_zero(objective.hessian(state.at.x))  # such as that of |x|^1.5 at 0
    scale = np.maximum(np.sqrt(abs(np.diagonal(hessian))), FADING * state.memory.scale)
    free = region.free()
    scale, values, vectors = whole = spectrum(hessian, scale, free)
    slopes, tiny = region.slope / scale @ vectors, whole.resolution(objective.eps)

    # Along a flat direction, as between two equal columns of data, the step would be one rounding
    # error over another. Leave it alone unless it holds a real part of the gradient.
    is_flat = abs(values) <= tiny
    is_sloping = norm(slopes * is_flat) > 0.1 * norm(slopes)
    slopes = np.where(is_flat & ~is_sloping, 0.0, slopes)

    radius = state.memory.radius(scale)
    has_no_minimum = (values[0] < -tiny) | is_sloping  # such a model gets a cautious first step
    radius = choose((radius == np.inf) & has_no_minimum, norm(slopes) / whole.largest(), radius)
    values = np.maximum(abs(values), tiny)
    step, damping = damped_step(by_diagonal(values), slopes, radius)

    if region.walls:  # the model knows nothing of the variables that are held
        low, high = region.walls
        region = box.Region(region.x, region.slope, (np.where(free, low, region.x), np.where(free, high, region.x)))
    model = lambda: box.dense(vectors * (values + damping) @ vectors.T, scale)
    return region.within(vectors @ step / scale, model, box.DENSE_ROUNDS), scale


def _by_products(objective: FlatObjective, state: SearchState[Trust], region: box.Region) -> tuple[Array, Array]:
    """The step and the variables' scales, by truncated conjugate gradients."""
    scale = np.where(state.memory.scale > 0, state.memory.scale, 1.0)
    first, free, times = state.progress.first, region.free(), partial(objective.hvp, state.at.x)
    # Solve roughly while far away and more exactly later, which keeps the convergence superlinear.
    share = state.progress.norm / objective.grad_norm(first.x, first.grad)
    enough = np.clip(np.sqrt(share), objective.eps**0.5, 0.1) * norm(region.slope * free / scale)

    def solve(free: Array, b: Array) -> Conjugate:
        return conjugate_gradients(times, free, b, scale, enough, state.memory.radius(scale), 2 * objective.size)

    found = solve(free, -region.slope)
    step = region.within(found.step, lambda: (times, lambda free, b: solve(free, b).step), _PRODUCT_ROUNDS)
    return step, 1 / np.sqrt(found.diagonal)  # these products precondition the next solve
