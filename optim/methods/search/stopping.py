"""The stopping rule: a point is a minimum if the objective's second-order model there promises no more than rounding.

With gradient g and Hessian H, the model promises a decrease of ½gᵀH⁻¹g. No shift, scaling or mixing of the variables
changes that, and it scales with the objective as rounding does. Where H has a negative eigenvalue the model has no
minimum, and a search along the eigenvector decides.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from optim.methods.search import box
from optim.methods.search.control import (
    INF,
    NO,
    NONE,
    ONE,
    ZERO,
    Array,
    Count,
    Flag,
    Number,
    choose,
    finite_or_zero,
    loop,
    nonzero_or,
    norm,
)
from optim.methods.search.flat import FlatObjective
from optim.methods.search.hessian import conjugate_gradients, random_signs, spectrum
from optim.methods.search.state import ULPS, Iterate, Progress, evaluate, rounding

# The Hessian is formed for a few variables, and for up to 200 if rows × variables² is at most 10⁷.
_FEW_VARIABLES, _MOST_VARIABLES, _MOST_WORK = 12, 200, 1e7
_SCALING_PRODUCTS = 3  # each halves the orders of magnitude by which a variable's scale is misjudged
_LEAST_PRODUCTS, _STEPS_A_PRODUCT = 4, 4
_LEFT_OVER = 0.01  # the share of the gradient that conjugate gradients need not explain
_NO_SECOND_DERIVATIVE = (NotImplementedError, TypeError, ValueError)  # how an op says that it has none
_NOISE_SAMPLES = 4  # the rounding of two terms may agree at most points, and then fewer would see none
_NUDGE_ULPS = 32
_SHORTER = 4.0  # each trial on the way down is so many times shorter than the last
_TRIALS = 60
_CLEARLY = 1e4  # times what is negligible


class Tolerance(NamedTuple):
    """A bound on the norm of the gradient. One that the user gave is taken literally, and nothing else is tested."""

    norm: Number | float
    is_literal: bool


def default_tol(eps: float) -> float:
    """About the square root of the precision."""
    return 1e-8 if eps < 1e-10 else 1e-4


class Model(NamedTuple):
    """What the second-order model at a point says."""

    decrease: Number  # that it promises, with the Hessian's eigenvalues made positive
    step: Array  # that gives this decrease
    curvatures: Array  # in each variable alone
    is_definite: Flag
    is_concave: Flag
    concave_direction: Array  # if there is one, with a curvature of −1


def negligible(
    objective: FlatObjective,
    at: Iterate,
    progress: Progress,
    curvatures: Array,
    is_small: Flag | bool,
    is_last: Flag | bool = False,
) -> Number:
    """The greatest decrease that counts as rounding. It has three parts.

    - The value is rounded, and may have noise besides.
    - x is rounded, which costs what its `curvatures` say.
    - A value that tends to 0 has no last digit. So once the gradient `is_small`, what is lost beside the whole fall,
      and also beside the fall since it became small, is negligible too.

    Each is more lenient if the search can go no further (`is_last`).
    """
    eps, first = objective.eps, progress.first
    value = at.value + objective.kink(at.x)
    of_value = rounding(objective, at._replace(value=value), progress.noise)
    of_x = _cost_of_rounding(objective, curvatures, choose(is_last, ULPS * abs(at.x), abs(at.x)))
    of_whole, of_late = choose(is_last, (ULPS * eps * ONE, eps**0.5 * ONE), (eps**2 * ONE, eps * ONE))
    of_fall = np.minimum(of_whole * abs(first.value - value), of_late * abs(progress.steep_value - value))
    # A search that has run off to where rounding blurs the function's features must not take that for a minimum.
    is_resolved = _is_resolved(objective, at, first, curvatures, np.minimum(abs(at.x), abs(at.x - first.x)))
    return choose(is_resolved, of_value + of_x + choose(is_small, of_fall, ZERO), ZERO)


def is_step_lost(objective: FlatObjective, at: Iterate, first: Iterate, model: Model) -> Flag:
    """Whether the model's step is nothing beside the way that each variable has come. Near 0, x has no last digit."""
    travel = abs(at.x - first.x)
    is_short = (abs(model.step) <= objective.eps**0.75 * travel).all()
    return is_short & model.is_definite & _is_resolved(objective, at, first, model.curvatures, travel)


def _cost_of_rounding(objective: FlatObjective, curvatures: Array, sizes: Array) -> Number:
    return (curvatures * (ULPS * objective.eps * sizes) ** 2).sum() / 2


def _is_resolved(objective: FlatObjective, at: Iterate, first: Iterate, curvatures: Array, sizes: Array) -> Flag:
    """Whether rounding variables of these sizes hardly changes the value."""
    return _cost_of_rounding(objective, curvatures, sizes) <= objective.eps**0.75 * (abs(at.value) + abs(first.value))


def is_minimum(objective: FlatObjective, at: Iterate, first: Iterate, is_small: bool, steps: Count | int) -> bool:
    """The rule for a point that is so many full steps from `first`, whose value includes the penalty."""
    objective = objective.uncounted()
    with np.errstate(all="ignore"):
        model = second_order_model(objective, at, first, steps)
        level = negligible(objective, at, Progress.at_start(first, INF), model.curvatures, is_small, is_last=True)
        if not model.decrease <= level:
            return bool(is_step_lost(objective, at, first, model))
        return not (model.is_concave and way_down(objective, at, first, model, level)[1])


def affords_hessian(objective: FlatObjective) -> bool:
    size = objective.size
    return size <= _FEW_VARIABLES or (size <= _MOST_VARIABLES and objective.row_count * size**2 <= _MOST_WORK)


def second_order_model(objective: FlatObjective, at: Iterate, first: Iterate, steps: Count | int) -> Model:
    """From the whole Hessian where that is affordable. Else from products with it, at a share of the steps' cost."""
    if affords_hessian(objective):
        return dense_model(objective, at, first)
    return model_by_products(objective, at, first, _LEAST_PRODUCTS + steps // _STEPS_A_PRODUCT, probes=NONE)


def dense_model(objective: FlatObjective, at: Iterate, first: Iterate) -> Model:
    try:
        hessian = finite_or_zero(objective.hessian(at.x))
    except _NO_SECOND_DERIVATIVE:
        hessian = np.eye(objective.size) * at.x * 0
    added = np.where((hessian == 0).all(axis=1), _secants(at, first), 0.0)
    face = _face(objective, at, abs(np.diagonal(hessian)) + added)
    hessian = hessian + np.eye(objective.size) * (added + face.bend)

    curvatures = abs(np.diagonal(hessian))
    scale, values, vectors = whole = spectrum(hessian, np.sqrt(curvatures), face.free)
    slopes = face.slope / scale @ vectors
    lengths = slopes / np.maximum(abs(values), whole.resolution(objective.eps))
    is_straight = (face.free & (face.slope != 0) & (hessian == 0).all(axis=1)).any()
    return Model(
        decrease=choose(is_straight, INF, face.decrease + slopes @ lengths / 2),
        step=-(vectors @ lengths) / scale,
        curvatures=curvatures,
        is_definite=(values[0] > whole.resolution(objective.eps)) & ((added == 0) | ~face.free).all(),
        is_concave=values[0] < -(objective.eps**0.5) * whole.largest(),
        concave_direction=vectors[:, 0] / scale / np.sqrt(abs(values[0])),
    )


def model_by_products(
    objective: FlatObjective, at: Iterate, first: Iterate, products: Count | int, probes: Count | int
) -> Model:
    """The decrease that conjugate gradients find. Further `probes` look for a concave direction besides."""

    def product(u: Array) -> Array:
        try:
            return finite_or_zero(objective.hvp(at.x, u))
        except _NO_SECOND_DERIVATIVE:
            return u * 0

    # In the right units, a product with random signs is of size 1 in every variable.
    *scalings, signs = random_signs(_SCALING_PRODUCTS + 1, objective.size)
    scale, is_curved = np.ones(objective.size), np.zeros(objective.size, bool)
    for row in scalings:
        size = abs(product(row / scale)) / scale
        scale, is_curved = scale * np.sqrt(np.where(size > 0, size, 1.0)), is_curved | (size > 0)
    added = np.where(is_curved, 0.0, _secants(at, first))
    face = _face(objective, at, np.where(is_curved, scale**2, added))
    curvatures = np.where(is_curved, scale**2, added) + face.bend
    scale = np.where(curvatures > 0, np.sqrt(curvatures), 1.0)

    solve = partial(conjugate_gradients, lambda u: product(u) + (added + face.bend) * u, face.free)
    found = solve(-face.slope, scale, _LEFT_OVER * norm(face.slope / scale), INF, products)
    # Conjugate gradients cannot remove the share of a negative eigenvalue without meeting negative curvature.
    probed = choose(found.curvature < 0, found, solve(scale * signs, scale, _LEFT_OVER * ONE, INF, probes))
    is_straight = (face.free & (face.slope != 0) & (curvatures == 0)).any()
    return Model(
        decrease=choose(is_straight, INF, face.decrease - face.slope @ found.step / 2),
        step=found.step,
        curvatures=curvatures,
        is_definite=NO,  # for all that a few products can tell
        is_concave=probed.curvature < 0,
        concave_direction=probed.direction / np.sqrt(abs(probed.curvature)),
    )


def _secants(at: Iterate, first: Iterate) -> Array:
    """Each variable's mean curvature since the start. It stands in where there is no second derivative to be had."""
    return finite_or_zero(abs((at.grad - first.grad) / (at.x - first.x)))


class _Face(NamedTuple):
    """The directions in which kinks and walls let x move."""

    slope: Array
    free: Array
    decrease: Number  # on the way to walls that are nearer than the model's minimum
    bend: Number  # the curvature that a constraint adds to that of the objective


def _face(objective: FlatObjective, at: Iterate, curvatures: Array) -> _Face:
    if not objective.is_separable:  # only its proximal map is known; a sphere through x bends by ‖g‖/‖x‖
        bend = norm(at.grad) / nonzero_or(norm(at.x), 1.0)
        step = 1 / nonzero_or(curvatures.max() + bend, 1.0)
        return _Face(objective.residual(at.x, at.grad, float(step)), np.ones(objective.size, bool), ZERO, bend)
    region = box.region(objective, at)
    if not region.walls:
        return _Face(region.slope, region.free(), ZERO, ZERO)
    low, high = region.room()
    distance = np.where(region.slope > 0, -low, high)
    is_stopped = (distance < np.inf) & (abs(region.slope) > curvatures * distance)
    free = region.free() & ~is_stopped
    decrease = np.where(is_stopped, abs(region.slope) * distance, 0.0).sum()
    return _Face(np.where(free, region.slope, 0.0), free, decrease, ZERO)


def way_down(objective: FlatObjective, at: Iterate, first: Iterate, model: Model, level: Number) -> tuple[Array, Flag]:
    """A point that is clearly lower, as the model says, and whether one was found.

    It lies along the model's step if that promises more than the `level`, and else along its concave direction.
    """
    value = at.value + objective.kink(at.x)
    is_saddle = model.decrease <= level
    depth = nonzero_or(np.maximum(abs(value), abs(first.value - value)), 1.0)  # a first guess at how far down it goes
    direction = choose(is_saddle, np.sqrt(2 * depth) * model.concave_direction, model.step)
    promise = lambda t: choose(is_saddle, t * t * depth, t * model.decrease)

    def try_step(carry: tuple[Array, Flag, Number, Count]) -> tuple[Array, Flag, Number, Count]:
        _, _, t, count = carry
        trial = evaluate(objective, objective.inside(at.x + t * direction))
        gain = value - trial.value - objective.kink(trial.x)
        is_lower = trial.is_finite() & (gain > np.maximum(level, promise(t) / 4))
        other_side = is_saddle & (t > 0)
        return trial.x, is_lower, choose(other_side, -t, abs(t) / _SHORTER), count + 1

    def goes_on(carry: tuple[Array, Flag, Number, Count]) -> Flag:
        _, is_lower, t, count = carry
        return ~is_lower & (promise(t) > level) & (count < _TRIALS)

    is_worth_trying = choose(is_saddle, model.is_concave, np.isfinite(model.decrease))
    x, is_lower, _, _ = loop(goes_on, try_step, (at.x, NO, choose(is_worth_trying, ONE, ZERO), NONE))
    return x, is_lower


def steepest_way_down(objective: FlatObjective, at: Iterate, level: Number) -> tuple[Array, Flag]:
    """A point that is clearly lower in the steepest variable alone, and whether it is.

    A curvature that is huge only on the spot, like that of x·log x near 0, hides a real slope from the model.
    """
    region = box.region(objective, at)
    slope = np.where(region.free(), region.slope, 0.0)
    step = np.where(np.arange(objective.size) == abs(slope).argmax(), -_CLEARLY * level / slope, 0.0)
    trial = evaluate(objective, objective.inside(at.x + finite_or_zero(step)))
    gain = at.value + objective.kink(at.x) - trial.value - objective.kink(trial.x)
    return trial.x, trial.is_finite() & (gain > _CLEARLY**0.5 * level)


def measure_noise(objective: FlatObjective, at: Iterate, first: Iterate) -> Number:
    """A bound on the value's rounding error: the part of its changes, over tiny moves, that its slopes do not explain.

    A value that is a small difference of large terms is noisier than its size suggests.
    """
    eps = objective.eps
    reach = _NUDGE_ULPS * eps * abs(at.x)

    def sample(carry: tuple[Number, Count]) -> tuple[Number, Count]:
        worst, count = carry
        nudge = reach * np.cos((count + 1) * np.arange(1.0, objective.size + 1))
        trial = evaluate(objective, objective.inside(at.x + nudge))
        error = abs(trial.value - at.value - (trial.grad + at.grad) @ (trial.x - at.x) / 2)
        return choose(np.isfinite(error) & (error > worst), error, worst), count + 1

    least = np.maximum(np.finfo(np.float64).tiny, 2 * rounding(objective, at))
    worst, _ = loop(lambda carry: carry[1] < _NOISE_SAMPLES, sample, (least, NONE))
    # More than this is no rounding of the value, but a feature of the function that is finer than x can resolve.
    most = least + eps**0.5 * abs(at.value) + eps**0.75 * abs(first.value - at.value)
    return np.minimum(ULPS * worst, most)


def is_far_down(objective: FlatObjective, at: Iterate, first: Iterate) -> Flag:
    """Whether a search has gone down, below 0, and so far that its start is lost in rounding."""
    is_far = objective.eps**0.75 * abs(at.x).max() > np.maximum(abs(first.x).max(), 1.0)
    return is_far & (at.value < np.minimum(first.value, 0))
