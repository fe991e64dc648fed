"""Newton's method, made safe on non-convex and badly scaled functions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from optim.methods.search import box
from optim.methods.search.base import FlatObjective, Search, State, rounding
from optim.methods.search.line_search import evaluate, line_search
from optim.methods.search.quasi_newton import update_diagonal
from optim.penalties import Penalty

DENSE_SIZE = 500  # up to this many variables the Hessian is formed; beyond, only its products are
PROBE_PRODUCTS = 100  # how many products may go into looking for a way down from a stationary point
DENSE_ROUNDS, _PRODUCT_ROUNDS = 30, 3  # of the search for the model's minimum within bounds; each is a linear solve


@dataclass(frozen=True)
class Newton(Search):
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

    _patience = 4

    def honours(self, penalty: Penalty) -> bool:
        return penalty.is_box

    def start(self, objective: FlatObjective, x: np.ndarray) -> State:
        state = super().start(objective, x)
        return state | {"scale": np.zeros_like(x), "last_step": np.zeros_like(x), "first_norm": state["best_norm"]}

    def _step(self, objective: FlatObjective, state: State) -> State | None:
        if not state["grad"][_free(objective, state)].any():
            return None
        solve = _by_eigenvalues if objective.size <= DENSE_SIZE else _by_products
        direction, scale = solve(objective, state)
        along = lambda step: line_search(objective, state, box.line(objective, state, step))
        moved = along(direction) or along(-state["grad"] / scale**2)
        if moved is None:
            return None
        return moved | {"scale": scale, "last_step": moved["x"] - state["x"]}

    @np.errstate(all="ignore")
    def escape(self, objective: FlatObjective, state: State) -> State | None:
        direction = _negative_curvature(objective, state) if _free(objective, state).any() else None
        if direction is None:
            return None
        # The curvature along it is -1, so a step t promises a decrease of t²/2.
        x, value = state["x"], state["value"]
        promises = max(abs(value), 1.0) / 16.0 ** np.arange(30)
        for promise in promises[promises > 10 * rounding(objective, state)]:
            for sign in (1, -1):
                trial = evaluate(objective, x, box.line(objective, state, sign * direction), np.sqrt(2 * promise))
                if trial.value < value - promise / 2:
                    return self.start(objective, trial.x) | {"last_step": trial.x - x}
        return None


def _free(objective: FlatObjective, state: State) -> np.ndarray:
    return ~box.is_held(box.room(objective, state), state["grad"])


def _radius(state: State, scale: np.ndarray) -> float:
    """How far the quadratic model is trusted. The line search may go further, and then this grows."""
    return 2 * float(np.linalg.norm(state["last_step"] * scale)) or np.inf


def _spectrum(objective: FlatObjective, state: State) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scale of each variable, and in those units the eigenvalues and eigenvectors of the free ones' Hessian."""
    hessian = objective.hessian(state["x"])
    hessian = np.where(np.isfinite(hessian), hessian, 0.0)  # such as that of |x|^1.5 at 0
    # A scale fades slowly, or a variable would fly off wherever its curvature passes through zero.
    scale = np.maximum(np.sqrt(np.abs(np.diag(hessian))), 0.8 * state["scale"])
    scale = np.where(scale > 0, scale, scale.max() or 1.0)
    scale = np.maximum(scale, 1e-100 * np.sqrt(np.abs(hessian).max()))  # keeps the quotients below finite
    free = _free(objective, state)
    vectors = np.zeros((free.size, free.sum()))
    values, vectors[free] = np.linalg.eigh((hessian / scale / scale[:, None])[np.ix_(free, free)])
    return scale, values, vectors


def _by_eigenvalues(objective: FlatObjective, state: State) -> tuple[np.ndarray, np.ndarray]:
    """The step and the variables' scales, from the whole Hessian."""
    scale, values, vectors = _spectrum(objective, state)
    grad = vectors.T @ (state["grad"] / scale)
    largest = np.abs(values).max() or 1.0
    tiny = 4 * len(values) ** 0.5 * objective.eps * largest

    # Along a flat direction, as between two equal columns of data, the step would be one rounding
    # error over another. Leave it alone unless it holds a real part of the gradient.
    flat = np.abs(values) <= tiny
    if np.linalg.norm(grad[flat]) < 0.1 * np.linalg.norm(grad):
        grad[flat] = 0

    radius = _radius(state, scale)
    if radius == np.inf and (values[0] < -tiny or grad[flat].any()):
        radius = np.linalg.norm(grad) / largest  # a model with no minimum gets a cautious first step

    values = np.maximum(np.abs(values), tiny)
    values += damping(values, grad, radius)
    direction, room = vectors @ (-grad / values) / scale, box.room(objective, state)
    if not box.fits(room, direction):
        low, high = (np.where(_free(objective, state), side, 0.0) for side in room)
        model = box.factored((vectors * np.sqrt(values)).T, scale)
        direction = box.step_within((low, high), vectors @ grad * scale, *model, DENSE_ROUNDS)
    return direction, scale


def damping(values: np.ndarray, grad: np.ndarray, radius: float) -> float:
    """The λ at which grad/(values + λ) fits the radius, by Newton's iteration on 1/length (Moré and Sorensen, 1983)."""
    added = 0.0
    for _ in range(50):
        step = grad / (values + added)
        length = np.linalg.norm(step)
        if not length > 1.1 * radius:
            break
        added += (length / radius - 1) / np.sum((step / length) ** 2 / (values + added))
    return added


def _by_products(objective: FlatObjective, state: State) -> tuple[np.ndarray, np.ndarray]:
    """The step and the variables' scales, by truncated conjugate gradients (Steihaug, 1983)."""
    scale = _known_scale(state)
    radius = _radius(state, scale)
    # Solve roughly while far away and more exactly later, which keeps the convergence superlinear.
    x, grad, diagonal = state["x"], state["grad"], scale**-2
    slope = objective.residual(x, grad)
    accuracy = np.clip(np.sqrt(np.linalg.norm(slope) / state["first_norm"]), objective.eps**0.5, 0.1)
    enough = accuracy * np.linalg.norm(np.where(_free(objective, state), grad, 0.0) / scale)

    def solve(free: np.ndarray, b: np.ndarray) -> np.ndarray:
        nonlocal diagonal
        step = np.zeros(objective.size)
        for p, product, t in islice(_conjugate_gradients(objective, x, free, b, scale, enough), 2 * objective.size):
            length = abs(t) if 0 < abs(t) < np.inf else 1.0
            step += min(length, radius / np.linalg.norm(p * scale)) * p
            if not 0 < t < np.inf:
                break  # f is not convex along p
            diagonal = update_diagonal(diagonal, p, product)  # these products precondition the next solve
            if np.linalg.norm(step * scale) >= radius:
                break
        return step

    if objective.layout.limits:
        step = box.step_within(box.room(objective, state), grad, partial(objective.hvp, x), solve, _PRODUCT_ROUNDS)
    else:
        step = solve(_free(objective, state), -grad)
    return step, diagonal**-0.5


def _known_scale(state: State) -> np.ndarray:
    return np.where(state["scale"] > 0, state["scale"], 1.0)


def _conjugate_gradients(
    objective: FlatObjective, x: np.ndarray, free: np.ndarray, b: np.ndarray, scale: np.ndarray, enough: float
) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Directions p, products Hp and lengths t with H·Σtp ≈ b where `free`. t has the sign of p's curvature."""
    residual = np.where(free, b, 0.0)
    p = residual / scale**2
    squared = residual @ p
    while squared > enough**2:
        product = np.where(free, objective.hvp(x, p), 0.0)
        t = squared / (p @ product)
        yield p, product, t
        residual = residual - t * product
        preconditioned = residual / scale**2
        squared, before = residual @ preconditioned, squared
        p = preconditioned + squared / before * p


def _negative_curvature(objective: FlatObjective, state: State) -> np.ndarray | None:
    """A direction p with pᵀHp = -1, or None if the Hessian seems to have none."""
    if objective.size <= DENSE_SIZE:
        scale, values, vectors = _spectrum(objective, state)
        clearly_negative = values[0] < -np.sqrt(objective.eps) * values[-1] and values[0] < 0
        return vectors[:, 0] / scale / np.sqrt(-values[0]) if clearly_negative else None

    # A random b has a share of about 1/√d along each eigenvector, and conjugate gradients
    # cannot remove the share of a negative one without meeting negative curvature.
    scale = _known_scale(state)
    b = scale * np.random.default_rng(0).standard_normal(objective.size)
    iterations = _conjugate_gradients(objective, state["x"], _free(objective, state), b, scale, 0.01)
    for p, product, t in islice(iterations, PROBE_PRODUCTS):
        if t < 0:
            return p / np.sqrt(-(p @ product))
    return None
