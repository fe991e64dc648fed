"""The two methods for a `LinearSum`. Both are the loop of `newton.py`, and differ in its inner solver."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from optim.data.rows import OnDask
from optim.linear.lasso import Gram
from optim.linear.newton import Memory, Solver
from optim.linear.passes import Passes
from optim.linear.problem import LinearSum
from optim.linear.quasi_newton import Aim, Diagonal, Factor, Pooled
from optim.methods.search.base import SearchMethod
from optim.methods.search.state import MOVED, STUCK, Iterate, Move, SearchState
from optim.penalties import Penalty

if TYPE_CHECKING:
    from optim.problems.objective import Objective

MAX_CURVATURES = 2**25  # rows × outputs², which coordinate descent may hold at once
MOST_MODELS = 100  # that coordinate descent minimizes in one step, or for one penalty of a path
_GAIN = 0.01  # a step of coordinate descent leaves this share of the decrement
_CURVATURES = {"factor": Factor, "pooled": Pooled, "diagonal": Diagonal, "gram": Gram}  # by their names in a checkpoint


@dataclass(frozen=True)
class ProximalNewton(SearchMethod[Memory]):
    """Minimize a quadratic model plus the L1 penalty at each step (Lee, Sun and Saunders, 2014).

    It is for a `LinearSum` with a convex loss, and is what the linear estimators use by default. The model's
    curvature is the Hessian H in the coefficients that the penalty does not hold at 0. H is renewed once the steps
    since the last one have cost as much as a new one would. In between, and beyond 3,000 coefficients, where only
    its diagonal is formed, L-BFGS corrects it, within an orthant if there is an L1 penalty (Andrew and Gao, 2007), and
    in least squares conjugate gradients do. Many outputs share one Hessian for as long as that is cheaper.

    The steps do not depend on the units of the columns. With `unit_free`, neither does `tol`: it then bounds the
    Newton decrement √(gᵀH⁻¹g), which is also the result's `grad_norm`. Among several optima the method finds the
    shortest, if H is formed.

    >>> import optim
    >>> X, y = [[1.0, 0.0], [0.0, 1.0]], [3.0, 0.5]
    >>> problem = optim.LinearSum(optim.losses.squared, X, y, penalty=optim.L1(0.5))
    >>> optim.minimize(problem, np.zeros(2), ProximalNewton()).x.round(9)
    array([2., 0.])
    """

    unit_free: bool = False

    patience: ClassVar[int] = 10

    def check(self, objective: "Objective", batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if not isinstance(objective.problem, LinearSum) or not objective.penalty.is_elastic_net:
            raise ValueError("ProximalNewton needs a LinearSum with no constraint; try Newton, LBFGS or Nesterov")

    def honours(self, penalty: Penalty) -> bool:
        return penalty.is_elastic_net

    def start(self, objective: "Objective", x: np.ndarray) -> tuple[Iterate, Memory]:
        solver = _solver(objective)
        started = solver.start(x)
        objective.passes += solver.passes.count
        return started

    def move(self, objective: "Objective", state: SearchState) -> Move:
        solver, at, memory = _solver(objective), state.at, state.memory
        solver.tol = objective.tol
        if not self.unit_free:  # the decrement will fall about as the gradient does
            solver.tol *= memory.aim.decrement / (objective.grad_norm(at.x, at.grad) or 1.0)
        if state.tries_left(self.patience) == 1:
            memory = solver.best(at, memory)
        move = solver.move(at, memory)
        objective.passes += solver.passes.count
        return move

    def own_norm(self, memory: Memory) -> float | None:
        return memory.aim.decrement if self.unit_free else None

    def predicted_decrease(self, objective: "Objective", state: SearchState) -> float:
        return state.memory.aim.decrement**2 / 2

    def saved(self, memory: Memory) -> Any:
        kind = next(name for name, kind in _CURVATURES.items() if isinstance(memory.curvature, kind))
        return memory._asdict() | {"kind": kind, "curvature": memory.curvature._asdict(), "aim": memory.aim._asdict()}

    def restored(self, objective: "Objective", saved: Any) -> Memory:
        fields = {name: saved[name] for name in Memory._fields}
        parts = {"curvature": _CURVATURES[saved["kind"]](**saved["curvature"]), "aim": Aim(**saved["aim"])}
        return Memory(**fields | parts)


class Handover(NamedTuple):
    """Each step of coordinate descent starts afresh, so this is all that it leaves to the next."""

    decrement: float = np.inf
    damping: float | None = None


@dataclass(frozen=True)
class CoordinateDescent(SearchMethod[Handover]):
    """Coordinate descent on a working set, as in glmnet (Friedman et al., 2010) and skglm (Bertrand et al., 2022).

    It is for a `LinearSum` with a convex loss, and with an L1 or L2 penalty, both or none. A step chooses the columns
    that are in use and as many again of those that most want to be, and solves the problem on these alone. There the
    loss is replaced by its quadratic model, whose curvature the engine gives, and each coefficient in turn moves to

        wⱼ ← soft(Hⱼⱼwⱼ − gⱼ, l1) / (Hⱼⱼ + l2).

    It holds X in memory a second time, by columns. `penalty_path` runs it over many penalties.

    >>> import optim
    >>> X, y = [[1.0, 0.0], [0.0, 1.0]], [3.0, 0.5]
    >>> problem = optim.LinearSum(optim.losses.squared, X, y, penalty=optim.L1(0.5))
    >>> optim.minimize(problem, np.zeros(2), CoordinateDescent()).x.round(9)
    array([2., 0.])
    """

    patience: ClassVar[int] = 5

    def check(self, objective: "Objective", batch_size: int | None, sampling: str) -> None:
        super().check(objective, batch_size, sampling)
        if reason := why_not_coordinates(objective):
            raise ValueError(f"CoordinateDescent {reason}")

    def honours(self, penalty: Penalty) -> bool:
        return penalty.is_elastic_net

    def start(self, objective: "Objective", x: np.ndarray) -> tuple[Iterate, Handover]:
        return Iterate(x, *objective.value_and_grad(x)), Handover()

    def move(self, objective: "Objective", state: SearchState) -> Move:
        solver = _solver(objective, by_sweeps=True)
        at, memory = solver.start(state.at.x, state.memory.damping)
        solver.tol = _GAIN * memory.aim.decrement
        at, memory = solver.solve(at, memory, MOST_MODELS)
        objective.passes += solver.passes.count
        return Move(at, Handover(memory.aim.decrement, memory.damping), MOVED if memory.steps else STUCK)

    def predicted_decrease(self, objective: "Objective", state: SearchState) -> float:
        return state.memory.decrement**2 / 2

    def restored(self, objective: "Objective", saved: Any) -> Handover:
        return Handover(*saved)


def why_not_coordinates(objective: "Objective") -> str | None:
    problem = objective.problem
    if not isinstance(problem, LinearSum) or not objective.penalty.is_elastic_net:
        return "needs a LinearSum with no constraint; try Newton, LBFGS or Nesterov"
    if isinstance(problem.rows, OnDask):
        return "holds X in memory, so it cannot run on Dask arrays; try ProximalNewton"
    if problem.n * (k := problem.outputs(objective.size)) ** 2 > MAX_CURVATURES:
        return f"would hold a {k} × {k} curvature for each of {problem.n} rows, which is too much; try ProximalNewton"
    if not problem.loss_shape(objective.layout.start).convex:
        return "needs a loss that is convex and curved, or that states so with losses.Loss; leave the method open"
    return None


def _solver(objective: "Objective", by_sweeps: bool = False) -> Solver:
    assert isinstance(objective.problem, LinearSum)
    passes = Passes(objective.problem, objective.layout.start[0].shape[1:], bool(objective.jit), by_columns=by_sweeps)
    return Solver(passes, objective.l1, objective.penalty.l2, by_sweeps=by_sweeps)
