"""A short way to the optimum of a small linear model, where the run around the steps would cost more than they do."""

import time

import numpy as np

from optim.leaves import Tree
from optim.linear.methods import ProximalNewton
from optim.linear.newton import Solver
from optim.linear.passes import Passes
from optim.penalties import Penalty
from optim.result import Result

METHOD = ProximalNewton(unit_free=True)
_MOST_STEPS = 200


@np.errstate(all="ignore")
def minimize_directly(passes: Passes, x0: Tree, tol: float, steps: int) -> Result | None:
    """What `minimize(problem, x0, METHOD, tol=tol, steps=steps)` returns if it converges.

    Otherwise None, and `minimize` will say why. Nothing is checked, and x0 is made of arrays.
    """
    began, penalty = time.perf_counter(), passes.problem.penalty or Penalty()
    w0 = x0[0] if passes.intercept else x0
    l1 = np.zeros(passes.size)
    l1[: w0.size] = penalty.l1
    solver = Solver(passes, l1, penalty.l2, tol)

    lines = []
    for at, memory in solver.descend(*solver.start(flattened(x0)), min(steps, _MOST_STEPS)):
        value = at.value + l1 @ np.abs(at.x) if solver.has_l1 else at.value
        lines.append((memory.steps, passes.count, time.perf_counter() - began, value, memory.aim.decrement))
    if not solver.has_converged(at, memory):
        return None

    # In least squares the last step is free, and restores the digits that correlated columns have cost.
    x = at.x + memory.aim.direction if passes.is_quadratic else at.x
    w = x[: w0.size].reshape(w0.shape)
    history = dict(zip(("step", "passes", "time", "value", "grad_norm"), np.array(lines).T))
    history["step"] = history["step"].astype(int)
    decrement = float(memory.aim.decrement)
    limit = f"below tol={tol:.3g}" if decrement <= tol else "down to rounding"
    return Result(
        x=(w, x[w0.size :].reshape(w0.shape[1:])[()]) if passes.intercept else w,
        value=float(value),
        grad_norm=decrement,
        steps=memory.steps,
        epochs=float(memory.steps),
        status="converged",
        success=True,
        message=f"Converged: the Newton decrement is {limit} at step {memory.steps}.",
        history=history,
        method=METHOD,
        backend_reason="a small linear model is solved in NumPy",
    )


def flattened(x: Tree) -> np.ndarray:
    """w, or the pair (w, b), as one vector."""
    return np.concatenate([x[0].ravel(), np.ravel(x[1])]) if isinstance(x, tuple) else x.ravel()
