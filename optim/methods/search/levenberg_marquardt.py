"""Levenberg and Marquardt's method for least squares: linearize the residuals, and trust that only so far."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from optim.methods.search import box
from optim.methods.search.active_set import lasso_step, least_subgradient
from optim.methods.search.base import FlatObjective, Search, State, rounding
from optim.methods.search.line_search import DECREASE, Line, line_search
from optim.methods.search.newton import DENSE_ROUNDS, damping
from optim.penalties import Constraint, Penalty

_LOOSEST = 10  # beside their sizes, no parameter may move more than so many times as far as the most sensitive


@dataclass(frozen=True)
class LevenbergMarquardt(Search):
    """x ← x − (JᵀJ + λD²)⁻¹Jᵀr for the residuals r of a `LeastSquares` and their Jacobian J.

    D holds the greatest length that each column of J has had, so that units do not matter, and λ keeps ‖D·step‖
    within a radius that grows while the linear model predicts well (Moré, 1978). A parameter with a short column
    would then fly off to where it has no effect at all, so D also limits each step relative to its parameter's size.

    Near a good fit λ is 0, and this is the Gauss-Newton step. It comes from a QR factorization of J, which keeps the
    digits of ill-conditioned fits. Under bounds or an L1 penalty, the step minimizes the same model with them.
    It takes up to 2,000 parameters.

    >>> import optim
    >>> rosenbrock = optim.LeastSquares(lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]])
    >>> optim.minimize(rosenbrock, [-1.2, 1.0], LevenbergMarquardt(), bounds=(None, 0.5)).x.round(6)
    array([0.5 , 0.25])
    """

    most_parameters: ClassVar[int] = 2000  # a step factorizes a square matrix of this side

    _patience = 4

    def check(self, objective: FlatObjective, batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if not objective.problem.has_residuals:
            raise ValueError("LevenbergMarquardt needs the residuals, so state the problem as a LeastSquares")
        if objective.size > self.most_parameters:
            raise ValueError(
                f"LevenbergMarquardt forms the Jacobian, so it takes at most {self.most_parameters} parameters, "
                f"not {objective.size}; use LBFGS()"
            )

    def honours(self, penalty: Penalty) -> bool:
        return penalty.is_box or not isinstance(penalty, Constraint)

    @np.errstate(all="ignore")
    def start(self, objective: FlatObjective, x: np.ndarray) -> State:
        state = super().start(objective, x)
        state |= {"lengths": np.zeros_like(x), "sizes": np.abs(x), "radius": 0.0, "first_value": state["value"]}
        return state if state["stalled"] else _linearize(objective, state)

    @np.errstate(all="ignore")
    def has_more_to_gain(self, objective: FlatObjective, state: State) -> bool:
        # In a narrow valley the gradient is small long before the fit is good. The Gauss-Newton step knows better.
        return not state["stalled"] and _is_worthwhile(objective, state, _stepper(objective, _afresh(state))(np.inf))

    def _step(self, objective: FlatObjective, state: State) -> State | None:
        x, step_within = state["x"], _stepper(objective, state)
        if not _is_worthwhile(objective, state, step_within(np.inf)) and self.has_more_to_gain(objective, state):
            state = _afresh(state)  # the scales were so far off that rounding hid a direction
            step_within = _stepper(objective, state)
        length = lambda move: float(np.linalg.norm(move * state["scale"]))
        kink = lambda move: objective.kink(x + move) - objective.kink(x)

        def bend(straight: np.ndarray, t: float) -> np.ndarray:  # a shorter step is another, nearer to the gradient
            return objective.layout.inside(x + box.line(objective, state, step_within(t * radius)).direction)

        def allowed(move: np.ndarray, t: float) -> float:
            promised = _change(state, move) + kink(move)
            return DECREASE * promised - kink(move) if promised < 0 else -np.inf

        # At first, x may move by its own size. Where that is 0, the residuals give the unit.
        radius = min(state["radius"] or length(x) or np.linalg.norm(state["residuals"]), length(step_within(np.inf)))
        moved = line_search(objective, state, Line(np.zeros_like(x), bend, allowed)) if radius > 0 else None
        if moved is None:
            return None
        move = moved["x"] - x
        promised = _change(state, move) + kink(move)
        shortfall = moved["value"] - state["value"] + kink(move) - promised - rounding(objective, state)
        growth = 2.0 if shortfall < -promised / 4 else 1.0 if shortfall < -promised * 3 / 4 else 0.5
        return _linearize(objective, moved | {"radius": growth * max(length(move), moved["t"] * radius)})


def _linearize(objective: FlatObjective, state: State) -> State:
    """The state with the model ½‖jacobian·d + residuals‖² at its x. An L2 penalty is just more residuals."""
    x = state["x"]
    jacobian, residuals = objective.problem.linearized(objective, x)
    if objective.penalty.l2:
        roots = np.sqrt(objective.strengths(objective.penalty.l2))
        jacobian, residuals = np.vstack([jacobian, np.diag(roots)]), np.append(residuals, roots * x)
    lengths = np.maximum(state["lengths"], np.hypot.reduce(jacobian))
    sizes = np.where(state["sizes"] > 0, np.maximum(state["sizes"], np.abs(x)), 0.0)  # a start at 0 tells no size
    scale = np.maximum(lengths, np.where(sizes > 0, np.max(lengths * sizes) / (_LOOSEST * sizes), 0.0))
    return state | {"jacobian": jacobian, "residuals": residuals, "lengths": lengths, "sizes": sizes, "scale": scale}


def _afresh(state: State) -> State:
    """The state with no scales but the present lengths of the columns."""
    lengths = np.hypot.reduce(state["jacobian"])
    return state | {"lengths": lengths, "scale": lengths, "sizes": np.zeros_like(lengths), "radius": 0.0}


def _is_worthwhile(objective: FlatObjective, state: State, step: np.ndarray) -> bool:
    """Whether the step promises more than the rounding of f, or of the residuals of an exact fit."""
    x = state["x"]
    exact = objective.eps**2 * (state["first_value"] + 100 * np.sum((state["jacobian"] * x) ** 2))
    return objective.kink(x) - objective.kink(x + step) - _change(state, step) > rounding(objective, state) + exact


def _change(state: State, move: np.ndarray) -> float:
    """Of the model, written so that small moves keep their digits."""
    change = state["jacobian"] @ move
    return float(change @ (state["residuals"] + change / 2))


def _stepper(objective: FlatObjective, state: State) -> Callable[[float], np.ndarray]:
    """The step as a function of the radius. One singular value decomposition serves them all."""
    x, scale = state["x"], np.where(state["scale"] > 0, state["scale"], 1.0)
    jacobian, room = state["jacobian"] / scale, box.room(objective, state)
    l1 = objective.strengths(objective.penalty.l1)
    slope = least_subgradient(x, state["grad"], l1)
    free = ~box.is_held(room, slope) & ((slope != 0) | (x != 0) | (l1 == 0))
    left, values, right = np.linalg.svd(jacobian * free, full_matrices=False)
    known = values > objective.eps * len(values) * values[0]  # along the others, the residuals do not change
    values, right = values[known], right[known] * free
    grad = right @ (slope / scale) if l1.any() else values * (state["residuals"] @ left[:, known])

    def damped(by: float) -> np.ndarray:
        step = -(grad / (values**2 + by)) @ right / scale
        if box.fits(room, step) and not l1.any():
            return step
        root = np.vstack([jacobian, np.sqrt(by) * np.eye(x.size)])
        if l1.any():
            return lasso_step(root.T @ root * scale * scale[:, None], state["grad"], x, l1)
        return box.step_within(room, state["grad"], *box.factored(root, scale), DENSE_ROUNDS)

    whole = damped(0.0)
    length = np.linalg.norm(whole * state["scale"])
    return lambda radius: whole if length <= radius else damped(damping(values**2, grad, radius))
