"""L-BFGS: Newton's direction, estimated from the last few changes of the gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral

import numpy as np

from optim.methods.search import box
from optim.methods.search.base import FlatObjective, Search, State
from optim.methods.search.line_search import line_search
from optim.penalties import Penalty

Pair = tuple[np.ndarray, np.ndarray, float]  # a step s, the change y of the gradient along it, and s·y
_LAST_TRIES = 5  # a run that is about to stall spends these on a fresh start
_ROUNDS = 6  # of the search for the model's minimum within bounds, each of which costs a few two-loop recursions


@dataclass(frozen=True)
class LBFGS(Search):
    """Limited-memory BFGS with a strong Wolfe line search (Liu and Nocedal, 1989).

    The step is x ← x − tB∇f(x), where B estimates the inverse Hessian from the last `memory` steps s
    and changes of gradient y, so that By = s for the newest. B starts from a diagonal that is learned
    as the run goes, which copes with variables of very different scales. An iteration takes about
    one gradient, and O(memory·d) time and storage. It needs a smooth, deterministic objective.

    Within bounds, the step minimizes the same quadratic model inside the box, as in Byrd, Lu, Nocedal and Zhu (1995).

    >>> import optim
    >>> rosenbrock = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    >>> optim.minimize(rosenbrock, np.array([-1.2, 1.0]), optim.LBFGS()).x.round(4)
    array([1., 1.])
    """

    memory: int = 10

    _patience = 20

    def __post_init__(self) -> None:
        if not isinstance(self.memory, Integral) or self.memory < 1:
            raise ValueError(f"memory must be a positive integer, not {self.memory!r}")

    def honours(self, penalty: Penalty) -> bool:
        return penalty.is_box

    def start(self, objective: FlatObjective, x: np.ndarray) -> State:
        return super().start(objective, x) | {"pairs": [], "diagonal": np.ones_like(x)}

    def _step(self, objective: FlatObjective, state: State) -> State | None:
        grad, pairs, diagonal = state["grad"], state["pairs"], state["diagonal"]
        room, moved = box.room(objective, state), None
        if pairs and self._tries_left(state) != _LAST_TRIES:
            step = -inverse_hessian_times(grad, pairs, partial(np.multiply, diagonal))
            if not box.fits(room, step):
                model = CompactHessian(pairs, diagonal)
                step = box.step_within(room, grad, model.times, model.solve, _ROUNDS)
            moved = line_search(objective, state, box.line(objective, state, step))
        if moved is None:
            # Nothing is known of the curvature yet, or what was known misleads: start afresh. After a
            # failure, the sizes that the variables have reached are the best guess at their units.
            units = np.where(state["x"] != 0, np.abs(state["x"]), 1.0) if pairs else np.ones_like(grad)
            downhill = np.where(box.is_held(room, grad), 0.0, -grad * units)
            downhill /= np.abs(downhill).max()  # so that the norm cannot overflow
            step = units * downhill / np.linalg.norm(downhill)
            moved = line_search(objective, state, box.line(objective, state, step))
            pairs, diagonal = [], units**2
        if moved is None:
            return None

        s, y = moved["x"] - state["x"], moved["grad"] - grad
        curvature = float(s @ y)
        if curvature > 0:  # keeps B positive definite, and so the next direction downhill
            pairs = [*pairs, (s, y, curvature)][-self.memory :]
            # A variable that a bound has held shows nothing of its own curvature.
            diagonal = update_diagonal(diagonal, s, y * (s != 0) if objective.layout.limits else y)
        return moved | {"pairs": pairs, "diagonal": diagonal}


class CompactHessian:
    """The inverse of L-BFGS's B, as D⁻¹ − WK⁻¹Wᵀ with a small K (Byrd, Nocedal and Schnabel, 1994).

    Bounds need this form, since the inverse of one block of a matrix is not that block of its inverse.
    """

    def __init__(self, pairs: list[Pair], diagonal: np.ndarray) -> None:
        S, Y = (np.array([pair[i] / np.sqrt(pair[2]) for pair in pairs]) for i in (0, 1))  # each s·y is then 1
        later = np.tril(S @ Y.T, -1)
        self.diagonal, self.Wt = diagonal, np.vstack([S / diagonal, Y])
        self.K = np.block([[S / diagonal @ S.T, later], [later.T, -np.eye(len(S))]])
        self.inverse_K = _inverse(self.K)

    def times(self, v: np.ndarray) -> np.ndarray:
        return v / self.diagonal - self.inverse_K @ (self.Wt @ v) @ self.Wt

    def solve(self, free: np.ndarray, v: np.ndarray) -> np.ndarray:
        """With the block of the free variables, by Woodbury's identity."""
        D = self.diagonal * free
        scaled = self.Wt * D
        return D * v + _inverse(self.K - scaled @ self.Wt.T) @ (scaled @ v) @ scaled


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """NaN if there is none, which the line search takes as a misleading direction."""
    try:
        return np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return matrix * np.nan


def inverse_hessian_times(v: np.ndarray, pairs: list[Pair], first: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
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


def update_diagonal(diagonal: np.ndarray, s: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A diagonal estimate of the inverse Hessian, after learning that the Hessian takes s to y.

    If it were right, each coordinate would have the same share in the length of s as in that of y, both measured
    in its units. Each entry moves towards that balance, and then all are rescaled to fit the curvature along y.
    This is like the diagonal BFGS update of Gilbert and Lemaréchal (1989), but does not slow down as d grows.
    """
    of_step, of_change = s * s / diagonal, y * y * diagonal
    of_step, of_change = of_step / of_step.sum(), of_change / of_change.sum()
    # A share below this is weak evidence, so one odd pair changes little. Where only a few of many variables still
    # move, as between bounds, the typical share is theirs.
    typical = np.sum((of_step + of_change) ** 2) / 4
    inertia = min(max(32 / s.size, 2 * typical), 0.25)
    updated = diagonal * np.sqrt((inertia + of_step) / (inertia + of_change))
    updated *= s @ y / (y @ (updated * y))
    return updated if 0 < updated.min() <= updated.max() < np.inf else diagonal
