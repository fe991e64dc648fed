"""L-BFGS: Newton's direction, estimated from the last few changes of the gradient."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from optim.methods.line_search import line_search
from optim.methods.search import FlatObjective, Search, State

Pair = tuple[np.ndarray, np.ndarray, float]  # a step s, the change y of the gradient along it, and s·y


@dataclass(frozen=True)
class LBFGS(Search):
    """Limited-memory BFGS with a strong Wolfe line search (Liu and Nocedal, 1989).

    The step is x ← x − tB∇f(x), where B estimates the inverse Hessian from the last `memory` steps s
    and changes of gradient y, so that By = s for the newest. B starts from a diagonal that is learned
    over the whole run, which copes with variables of very different scales. An iteration takes about
    one gradient, and O(memory·d) time and storage. It needs a smooth, deterministic objective.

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

    def start(self, objective: FlatObjective, x: np.ndarray) -> State:
        return super().start(objective, x) | {"pairs": [], "diagonal": np.ones_like(x)}

    def _step(self, objective: FlatObjective, state: State) -> State | None:
        grad, pairs, diagonal = state["grad"], state["pairs"], state["diagonal"]
        moved = line_search(objective, state, -_inverse_hessian_times(grad, pairs, diagonal)) if pairs else None
        if moved is None:
            # Nothing is known of the curvature yet, or what was known misleads: start afresh.
            pairs, diagonal = [], np.ones_like(grad)
            downhill = -grad / np.abs(grad).max()  # so that the norm cannot overflow
            moved = line_search(objective, state, downhill / np.linalg.norm(downhill))
        if moved is None:
            return None

        s, y = moved["x"] - state["x"], moved["grad"] - grad
        curvature = float(s @ y)
        if curvature > 0:  # keeps B positive definite, and so the next direction downhill
            pairs = [*pairs, (s, y, curvature)][-self.memory :]
            diagonal = update_diagonal(diagonal, s, y)
        return moved | {"pairs": pairs, "diagonal": diagonal}


def _inverse_hessian_times(v: np.ndarray, pairs: list[Pair], diagonal: np.ndarray) -> np.ndarray:
    """Bv by the two-loop recursion, where B is the diagonal after a BFGS update for each pair."""
    v = v.copy()
    weights = []
    for s, y, curvature in reversed(pairs):
        weights.append(s @ v / curvature)
        v -= weights[-1] * y
    v *= diagonal
    for s, y, curvature in pairs:
        v += (weights.pop() - y @ v / curvature) * s
    return v


def update_diagonal(diagonal: np.ndarray, s: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A diagonal estimate of the inverse Hessian, after learning that the Hessian takes s to y.

    The estimate is rescaled to fit the curvature along y. Then its inverse gets the BFGS update,
    of which the diagonal is kept (Gilbert and Lemaréchal, 1989).
    """
    curvature = s @ y
    hessian = (y @ (diagonal * y) / curvature) / diagonal
    share = hessian * s * s
    updated = 1 / (hessian * (1 - share / share.sum()) + y * y / curvature)
    return np.where((updated > 0) & (updated < np.inf), updated, diagonal)
