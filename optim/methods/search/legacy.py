"""The base and the line search of the linear models' solvers, on states that are dicts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from optim.methods.search.base import SearchMethod
from optim.methods.search.state import MOVED, STUCK, Iterate, Move
from optim.penalties import Penalty

# Arrays, numbers and lists of them, so that a checkpoint can hold it. Every state has the point "x",
# its "value" and "grad", and "stalled", which is true once the method can make no more progress.
State = dict[str, Any]
FlatObjective = Any  # a `problems.objective.Objective`; problems name their default methods, so we cannot import it


@dataclass(frozen=True)
class Search(SearchMethod[Any]):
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

    def move(self, objective: Any, state: Any) -> Any:
        raise NotImplementedError

    def start(self, objective: FlatObjective, x: np.ndarray) -> Any:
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


DECREASE = 1e-4  # c₁
FLATTER = 0.9  # c₂
TRIALS = 60


class Trial(NamedTuple):
    """The objective at the step t. Where it is not finite, its value counts as +inf."""

    t: float
    x: np.ndarray
    value: float
    grad: np.ndarray
    slope: float


class Line(NamedTuple):
    """The points `bend(x + t·direction, t)`, to be tried from t = `first`.

    `allowed(move, t)` is the most that f may rise in that move. Without it, the Wolfe conditions decide, with
    c₂ = `flatter`.
    """

    direction: np.ndarray
    bend: Callable[[np.ndarray, float], np.ndarray] | None = None
    allowed: Callable[[np.ndarray, float], float] | None = None
    first: float = 1.0
    flatter: float = FLATTER


def line_search(objective: FlatObjective, state: State, line: Line | np.ndarray) -> State | None:
    """The state moved along a line, or along a plain direction, with the step taken in "t". None if no step helps."""
    line = line if isinstance(line, Line) else Line(line)
    origin = Trial(0.0, state["x"], state["value"], state["grad"], state["grad"] @ line.direction)
    if not (line.allowed or -np.inf < origin.slope < 0):
        return None
    # Once f is known to be noisy, it need only not rise by more than that.
    noisy, known = state["noise"] > 0, rounding(objective, state)
    found = _search(objective, origin, line, 0 if noisy else DECREASE, known)
    if found is None and not line.allowed:
        # An f that is a small difference of large terms is noisier than its size suggests.
        state = state | {"noise": _measure_noise(objective, origin, line)}
        if not noisy or state["noise"] > known:
            found = _search(objective, origin, line, 0, rounding(objective, state))
    if found is None:
        return None
    noise = state["noise"] * (abs(found.value / origin.value) if abs(found.value) < abs(origin.value) else 1.0)
    return state | {"x": found.x, "value": found.value, "grad": found.grad, "t": found.t, "noise": noise}


def evaluate(objective: FlatObjective, x: np.ndarray, line: Line, t: float) -> Trial:
    """The trial at the step t from x."""
    straight = x + t * line.direction
    x = line.bend(straight, t) if line.bend else straight
    value, grad = attempt(objective, x)
    # What the bend holds back adds no slope. It is not finite if any entry of the gradient is not.
    slope = grad @ (line.direction * (x == straight) if line.bend else line.direction)
    finite = np.isfinite(value) and np.isfinite(slope) and np.isfinite(x).all()
    return Trial(t, x, float(value) if finite else np.inf, grad, slope)


def _search(objective: FlatObjective, origin: Trial, line: Line, decrease: float, noise: float) -> Trial | None:
    # f goes down at `low`, and is too high or goes up at `high`, so an acceptable step lies between.
    low, high, best = origin, None, origin
    t, growth = line.first, 4.0
    for _ in range(TRIALS):
        trial = evaluate(objective, origin.x, line, t)
        move = trial.x - origin.x
        if line.allowed:
            if not move.any():
                break
            if _rise(objective, origin, trial, allowed := line.allowed(move, t)) <= allowed:
                return trial
            t /= 2
            continue

        ceiling = min(origin.value + decrease * (origin.grad @ move if line.bend else t * origin.slope), low.value)
        low_enough = trial.value <= ceiling + noise
        if low_enough and abs(trial.slope) <= -line.flatter * origin.slope:
            return trial
        if low_enough and trial.value < best.value - noise:
            best = trial
        if low_enough and trial.slope < 0:
            low = trial
        else:
            high = trial

        # The first guess may be off by many orders of magnitude, so blind moves get bolder.
        if high is None and trial.slope > origin.slope:
            t *= min(origin.slope / (origin.slope - trial.slope), 1000)  # to where the slope is heading for zero
        elif high is None:
            t, growth = t * growth, growth * 2
        elif high.value == np.inf and low is origin:
            t, growth = t / growth, growth * 2
        elif high.t - low.t <= 1e-6 * high.t or np.array_equal(low.x, high.x):
            break
        else:
            t = _interpolate(low, high, noise)
    # At a kink or at the edge of f's domain the slope never flattens. A decrease is still welcome.
    return None if best is origin else best


def _rise(objective: FlatObjective, origin: Trial, trial: Trial, allowed: float) -> float:
    """How much f rose. Where rounding could decide whether that is allowed, the mean of the two slopes tells."""
    rise = trial.value - origin.value
    is_close = abs(rise - allowed) <= objective.eps**0.5 * abs(origin.value)
    return (origin.grad + trial.grad) @ (trial.x - origin.x) / 2 if is_close else rise


def _interpolate(low: Trial, high: Trial, noise: float) -> float:
    """The minimum of the cubic with the values and slopes of both ends, kept well inside them."""
    if 0 < 100 * low.t < high.t:
        return np.sqrt(low.t * high.t)
    width, rise = high.t - low.t, high.value - low.value
    if abs(rise) <= noise:
        fraction = low.slope / (low.slope - high.slope)  # the values say nothing: find the slope's zero
    else:
        bend = low.slope + high.slope - 3 * rise / width
        root = np.sqrt(bend**2 - low.slope * high.slope)
        fraction = 1 - (high.slope + root - bend) / (high.slope - low.slope + 2 * root)
    if not np.isfinite(fraction):
        fraction = 0.0 if low.t == 0 else 0.5
    return low.t + width * min(max(fraction, 0.01 if low.t == 0 else 0.1), 0.9)


def _measure_noise(objective: FlatObjective, origin: Trial, line: Line) -> float:
    """A bound on f's rounding error: the part of its changes, over tiny moves, that its slopes do not explain."""
    # The rounding of two terms may agree at most points, and then a few samples see none.
    errors = [max(np.finfo(float).tiny, 8 * objective.eps * abs(origin.value))]
    for signs in np.random.default_rng(0).uniform(-1, 1, (4, origin.x.size)):
        nudge = objective.eps**0.75 * signs * origin.x
        trial = evaluate(objective, origin.x, Line(nudge, line.bend), 1.0)
        if trial.value < np.inf:
            errors.append(abs(trial.value - origin.value - (trial.grad + origin.grad) @ (trial.x - origin.x) / 2))
    return 4 * float(max(errors))


def inverse_hessian_times(v: np.ndarray, pairs: list[Any], first: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Bv by the two-loop recursion, where B is the linear map `first` after a BFGS update for each pair."""
    v = v.copy()
    weights = []
    for s, y, curvature in reversed(pairs):
        weights.append(s @ v / curvature)
        v -= weights[-1] * y
    v = first(v)
    for s, y, curvature in pairs:
        v += (weights.pop() - y @ v / curvature) * s
    return v


@dataclass(frozen=True)
class Adapted(SearchMethod[Any]):
    inner: Search
    patience = 10**9

    def start(self, objective: Any, x: Any) -> Any:
        state = self.inner.start(objective, x)
        return Iterate(state["x"], np.float64(state["value"]), state["grad"]), state

    def move(self, objective: Any, state: Any) -> Any:
        new = self.inner.advance(objective, state.memory)
        return Move(Iterate(new["x"], np.float64(new["value"]), new["grad"]), new, STUCK if new["stalled"] else MOVED)

    def own_norm(self, memory: Any) -> Any:
        return self.inner.own_norm(memory)

    def predicted_decrease(self, objective: Any, state: Any) -> Any:
        return state.memory["decrement"] ** 2 / 2 if "decrement" in state.memory else None

    def restored(self, objective: Any, saved: Any) -> Any:
        return saved
