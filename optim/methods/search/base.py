"""The base of the methods that Python drives, one line search at a time.

How many evaluations such a step takes depends on their values, so it is not compiled as a
first-order update is. It works on one flat float64 vector, and only the objective is compiled.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from optim.penalties import Penalty

# Arrays, numbers and lists of them, so that a checkpoint can hold it. Every state has the point "x",
# its "value" and "grad", and "stalled", which is true once the method can make no more progress.
State = dict[str, Any]
FlatObjective = Any  # a `problems.objective.Objective`; problems name their default methods, so we cannot import it


@dataclass(frozen=True)
class Search(ABC):
    """A full-batch method whose whole memory is its state. No call changes the state it is given."""

    # How many steps in a row may fail to improve on the best value and the best gradient.
    _patience: ClassVar[int]

    def check(self, objective: FlatObjective, batch_size: int | None, sampling: str) -> None:
        """Refuse a call in which the method would go wrong."""
        name, kind = type(self).__name__, type(objective.problem).__name__
        if not objective.problem.is_exact:
            raise ValueError(f"{name} needs exact values and gradients; on a {kind} use SGD or Adam")
        if batch_size is not None:
            raise ValueError(f"{name} uses all rows at every step, so it takes no batch_size; use SAGA, SGD or Adam")

    def honours(self, penalty: Penalty) -> bool:
        """Whether it leads to the optimum under this non-smooth penalty."""
        return False

    def start(self, objective: FlatObjective, x: np.ndarray) -> State:
        """The state at x. Where the value or the gradient is not finite, it is stalled at once."""
        with np.errstate(all="ignore"):
            value, grad = objective.value_and_grad(x)
            norm = float(np.linalg.norm(objective.residual(x, grad)))
        finite = np.isfinite(value) and np.isfinite(grad).all()
        state = {"x": x, "value": float(value), "grad": grad, "stalled": not finite, "noise": 0.0}
        return state | {"best_value": float(value) + objective.kink(x), "best_norm": norm, "steps": 0, "idle": 0}

    def advance(self, objective: FlatObjective, state: State) -> State:
        """The state after one iteration."""
        with np.errstate(all="ignore"):  # trial points may overflow; the line search backs off from them
            moved = self._step(objective, state)
            if moved is not None:
                moved = _note_progress(objective, moved)
        if moved is None or self._tries_left(moved) < 0:
            return self.escape(objective, state) or state | {"stalled": True}
        return moved

    def escape(self, objective: FlatObjective, state: State) -> State | None:
        """A lower state, if the method can tell that this stationary point is not a minimum."""
        return None

    def has_more_to_gain(self, objective: FlatObjective, state: State) -> bool:
        """Whether its model still promises a decrease. The default tolerance then waits, however small the gradient."""
        return False

    def own_norm(self, state: State) -> float | None:
        """The Newton decrement √(gᵀH⁻¹g), if `tol` is to bound that and not the norm of the gradient."""
        return None

    def _tries_left(self, state: State) -> int:
        # Long runs are ill-conditioned ones, whose gradient falls less regularly: they get more patience.
        return self._patience + (state["steps"] - state["idle"]) // 3 - state["idle"]

    @abstractmethod
    def _step(self, objective: FlatObjective, state: State) -> State | None:
        """The state at a better point, or None if there is none to be found."""


def attempt(objective: FlatObjective, x: np.ndarray) -> tuple[float, np.ndarray]:
    """The value and the gradient at a trial point. Outside f's domain they are NaN, however f says so."""
    try:
        return objective.value_and_grad(x)
    except (np.linalg.LinAlgError, ArithmeticError):
        return np.nan, np.full_like(x, np.nan)


def rounding(objective: FlatObjective, state: State) -> float:
    """The least change of f that means anything: a few units in its last place, or the noise measured in it."""
    return max(4 * objective.eps * abs(state["value"]), state["noise"])


def _note_progress(objective: FlatObjective, state: State) -> State:
    """Count the steps since the last record. Near a minimum only the gradient can still set one."""
    value = state["value"] + objective.kink(state["x"])
    norm = float(np.linalg.norm(objective.residual(state["x"], state["grad"])))
    records = {}
    if value < state["best_value"] - rounding(objective, state):
        records = {"best_value": value, "best_norm": norm}
    elif norm < 0.9 * state["best_norm"]:
        records = {"best_norm": norm}
    return state | records | {"steps": state["steps"] + 1, "idle": 0 if records else state["idle"] + 1}
