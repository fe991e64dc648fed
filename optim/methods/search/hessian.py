"""Steps from a Hessian: by its eigenvalues where it can be formed, and else by its products with vectors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from optim.methods.search import box
from optim.methods.search.control import (
    NO,
    NONE,
    ONE,
    YES,
    ZERO,
    Array,
    Count,
    Flag,
    Number,
    branch,
    choose,
    dot,
    loop,
    nonzero_or,
    norm,
)

Divide = Callable[[Array], Array]  # by a matrix

FADING = 0.8  # a scale fades slowly, or a variable would fly off wherever its curvature passes through zero
_RADIUS_SLACK = 0.1  # the share by which a damped step may miss its radius
SMALL_MATRIX = 64  # rows, up to which factorizing again costs less than importing SciPy's routines
_MOST_DAMPINGS = 50


class Spectrum(NamedTuple):
    """The eigenvalues and eigenvectors of a Hessian among the free variables, each measured in units of 1/scale."""

    scale: Array
    values: Array  # ascending
    vectors: Array

    def largest(self) -> Number:
        return nonzero_or(abs(self.values).max(), 1.0)

    def resolution(self, eps: float) -> Number:
        """An eigenvalue below this may be rounding."""
        return 4 * len(self.values) ** 0.5 * eps * self.largest()


def spectrum(hessian: Array, scale: Array, free: Array) -> Spectrum:
    """Of a finite Hessian. A variable whose scale is 0 gets the greatest of the others."""
    scale = np.where(scale > 0, scale, nonzero_or(scale.max(), 1.0))
    scale = np.maximum(scale, 1e-100 * np.sqrt(abs(hessian).max()))  # keeps the quotients finite
    values, vectors = np.linalg.eigh(box.block(hessian / scale / scale[:, None], free))
    return Spectrum(scale, values, vectors * free[:, None])


class Damped(NamedTuple):
    step: Array
    damping: Number


def damped_step(divider: Callable[[Number], Divide], grad: Array, radius: Number, guess: Number = ZERO) -> Damped:
    """−(B + λI)⁻¹grad for the least λ ≥ 0 at which that fits the radius. `divider(λ)` divides by B + λI.

    This is Newton's iteration from a guess of λ, on 1/length, which is nearly straight (Moré and Sorensen, 1983).
    """

    def iterate(carry: tuple[Damped, Count, Flag]) -> tuple[Damped, Count, Flag]:
        (_, damping), count, _ = carry
        divide = divider(damping)
        step = -divide(grad)
        length = norm(step)
        is_short = (length < (1 - _RADIUS_SLACK) * radius) & (damping > 0)
        is_off = ((length > (1 + _RADIUS_SLACK) * radius) | is_short) & (count < _MOST_DAMPINGS)
        better = lambda: np.maximum(damping + (length / radius - 1) / dot(step / length, divide(step / length)), 0.0)
        return Damped(step, branch(is_off, better, lambda: damping)), count + 1, is_off

    return loop(lambda carry: carry[2], iterate, (Damped(grad, guess), NONE, YES))[0]


def by_diagonal(values: Array) -> Callable[[Number], Divide]:
    """The `divider` of a diagonal matrix."""
    return lambda damping: lambda v: v / (values + damping)


def by_matrix(matrix: Array) -> Callable[[Number], Divide]:
    """The `divider` of a positive definite matrix. Compiled code factorizes it once, and NumPy for each solve."""
    identity = np.eye(len(matrix))
    if not isinstance(matrix, np.ndarray) or len(matrix) <= SMALL_MATRIX:
        return lambda damping: partial(np.linalg.solve, matrix + damping * identity)
    from scipy.linalg import cho_factor, cho_solve

    factor = lambda damping: cho_factor((matrix + damping * identity).T, overwrite_a=True, check_finite=False)
    return lambda damping: partial(cho_solve, factor(damping), check_finite=False)


class Conjugate(NamedTuple):
    """The state of conjugate gradients."""

    step: Array
    residual: Array
    direction: Array  # the next one; or the last, if f is not convex along that
    squared: Number  # the residual's length in the preconditioner's units
    diagonal: Array  # an estimate of the inverse Hessian, which has learned from the products
    curvature: Number  # along the last direction
    products: Count
    has_ended: Flag


def conjugate_gradients(
    times: box.Times, free: Array, b: Array, scale: Array, enough: Number, radius: Number, most: Count | int
) -> Conjugate:
    """A step with H·step ≈ b among the free variables, from at most so many products (Steihaug, 1983).

    In units of 1/scale, it ends once the residual is down to `enough`, the step has reached the radius, or a direction
    has no positive curvature.
    """

    def iterate(old: Conjugate) -> Conjugate:
        p = old.direction
        product = np.where(free, times(p), 0.0)
        curvature = dot(p, product)
        t = old.squared / curvature
        is_convex = (t > 0) & (t < np.inf)
        length = choose((t != 0) & np.isfinite(t), abs(t), ONE)
        step = old.step + np.minimum(length, radius / norm(p * scale)) * p

        residual = old.residual - t * product
        preconditioned = residual / scale**2
        squared = dot(residual, preconditioned)
        direction = choose(is_convex, preconditioned + squared / old.squared * p, p)
        diagonal = choose(is_convex, update_diagonal(old.diagonal, p, product), old.diagonal)
        has_ended = ~is_convex | (norm(step * scale) >= radius)
        return Conjugate(step, residual, direction, squared, diagonal, curvature, old.products + 1, has_ended)

    residual = np.where(free, b, 0.0)
    direction = residual / scale**2
    start = Conjugate(np.zeros(b.shape), residual, direction, dot(residual, direction), 1 / scale**2, ONE, NONE, NO)
    return loop(lambda last: ~last.has_ended & (last.squared > enough**2) & (last.products < most), iterate, start)


def update_diagonal(diagonal: Array, s: Array, y: Array) -> Array:
    """A diagonal estimate of the inverse Hessian, after learning that the Hessian takes s to y.

    If it were right, each coordinate would have the same share in the length of s as in that of y, both measured
    in its units. Each entry moves towards that balance, and then all are rescaled to fit the curvature along y.
    This is like the diagonal BFGS update of Gilbert and Lemaréchal (1989), but does not slow down as d grows.
    """
    of_step = s * s / diagonal
    of_step = of_step / of_step.sum()
    of_change = y * y * diagonal
    of_change = of_change / of_change.sum()
    # A share below this is weak evidence, so one odd pair changes little. Where only a few of many variables still
    # move, as between bounds, the typical share is theirs.
    typical = ((of_step + of_change) ** 2).sum() / 4
    inertia = np.minimum(np.maximum(32 / s.size, 2 * typical), 0.25)
    updated = diagonal * np.sqrt((inertia + of_step) / (inertia + of_change))
    updated = updated * (s @ y / (y @ (updated * y)))
    return choose(((updated > 0) & (updated < np.inf)).all(), updated, diagonal)


def random_signs(count: int, size: int) -> Array:
    """The same in every run."""
    return np.random.default_rng(0).integers(2, size=(count, size)) * 2.0 - 1
