"""Short ways for the linear estimators, on tables so small that the run around the steps would cost more than they do.

Each returns what `minimize` would, or None to leave the work to it. Nothing is checked, and x is made of arrays.
"""

import time
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import flatten, repays
from optim.leaves import Leaves, Tree, number, to_numpy
from optim.linear.methods import ProximalNewton
from optim.linear.newton import Solver
from optim.linear.passes import Passes
from optim.linear.problem import LinearSum
from optim.losses import Loss
from optim.methods import SGD, Averaged
from optim.methods.first_order.base import Clock, Method, Oracle, State
from optim.penalties import Penalty
from optim.result import Result
from optim.run import states

METHOD = ProximalNewton(unit_free=True)
_MOST_STEPS = 200
_LEAST_ROWS = 32  # a pass is compiled for this many rows, or for a power of two beyond
_PIECE_NUMBERS = 2**17  # in a larger piece the steps outweigh the run around them
_SERIES_SECONDS = 0.04  # what an eager step costs over a series of a hundred calls


@np.errstate(all="ignore")
def minimize_directly(passes: Passes, x0: Tree, tol: float, steps: int) -> Result | None:
    """`minimize(problem, x0, METHOD, tol=tol, steps=steps)`, if that converges."""
    began, penalty = time.perf_counter(), passes.problem.penalty or Penalty()
    l1 = np.zeros(passes.size)
    l1[: passes.d * passes.k] = penalty.l1
    solver = Solver(passes, l1, penalty.l2, tol)

    lines = []
    for at, memory in solver.descend(*solver.start(flattened(x0)), min(steps, _MOST_STEPS)):
        value = at.value + l1 @ np.abs(at.x) if solver.has_l1 else at.value
        lines.append((memory.steps, passes.count, time.perf_counter() - began, value, memory.aim.decrement))
    if not solver.has_converged(at, memory):
        return None

    # In least squares the last step is free, and restores the digits that correlated columns have cost.
    x = at.x + memory.aim.direction if passes.is_quadratic else at.x
    history = dict(zip(("step", "passes", "time", "value", "grad_norm"), np.array(lines).T))
    history["step"] = history["step"].astype(int)
    decrement = float(memory.aim.decrement)
    limit = f"below tol={tol:.3g}" if decrement <= tol else "down to rounding"
    return Result(
        x=unflattened(x, x0),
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


def unflattened(v: np.ndarray, like: Tree) -> Tree:
    if not isinstance(like, tuple):
        return v.reshape(like.shape)
    rows = v.reshape(-1, *like[0].shape[1:])
    return rows[:-1], rows[-1]


def averaged_sgd(lr: float) -> Averaged:
    return Averaged(SGD(lr), weights="linear")


def pass_directly(piece: LinearSum, x0: Tree, method: Method, state: dict[str, Any] | None) -> Result | None:
    """One step of an `averaged_sgd` on each row, in order, going on from the `state` of an earlier result."""
    n, d = piece.X.shape
    length = max(1 << (n - 1).bit_length(), _LEAST_ROWS)
    if length * (d + 1) > _PIECE_NUMBERS or not repays(_one_pass, n * _SERIES_SECONDS):
        return None
    began, penalty = time.perf_counter(), piece.penalty or Penalty()
    leaves = list(x0) if piece.intercept else [x0]
    if state is None:
        first = states.by_name(method.initial_state([Tensor(leaf) for leaf in leaves]))
        names = ["0", "1"] if piece.intercept else [""]
        state = {"k": 0, "names": names, "method": {name: np.array(to_numpy(a)) for name, a in first.items()}}

    X, y, weights = np.zeros((length, d)), np.zeros((length, *piece.y.shape[1:]), piece.y.dtype), np.zeros(length)
    X[:n] = piece.X.toarray() if piece.sparse else piece.X
    y[:n], weights[:n] = piece.y, piece.relative_weights(piece.data)
    settings = np.array([n, state["k"], method.rule.lr, penalty.l1, penalty.l2], np.float64)
    arrays, x, last, values = _one_pass(piece.loss, state["method"], X, y, weights, settings)
    if not np.isfinite(values[1]):
        return None

    def tree(leaves: Leaves) -> Tree:
        return (leaves[0], leaves[1][()]) if piece.intercept else leaves[0]

    history = {"step": [0, n], "passes": [0.0, 1.0], "time": [0.0, time.perf_counter() - began], "value": values}
    history["grad_norm"] = [np.nan, np.nan]
    state = {"format": states.FORMAT, "k": state["k"] + n, "method": arrays, "names": state["names"], "cells": {}}
    return Result(
        x=tree(x),
        value=float(values[1]),
        grad_norm=np.nan,
        steps=n,
        epochs=1.0,
        status="budget",
        success=True,
        message=f"Used the budget of {n} steps.",
        history={name: np.array(column) for name, column in history.items()},
        last=tree(last),
        backend="numba",
        method=method,
        state=state | {"keeps": method.rule.keeps},
        batch_size=1,
        sampling="order",
        backend_reason="a series of small pieces shares one compiled loop",
    )


@partial(mg.jit, static_argnums=0)
def _one_pass(
    loss: Loss, arrays: dict[str, Tensor], X: Tensor, y: Tensor, weights: Tensor, settings: Tensor
) -> tuple[State, Leaves, Leaves, Tensor]:
    """The state's arrays by name, the average, the last iterate, and the objective before and after."""
    n, first_k, lr, l1, l2 = map(number, settings)
    method = averaged_sgd(1.0)  # the clock has the step size
    structure = flatten(method.initial_state([arrays[name] for name in sorted(arrays) if name.startswith("mean")]))[1]

    def total(x: Leaves, X: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        return (loss(X @ x[0] + sum(x[1:]), y) * weights).sum()

    def prox(x: Leaves, lr: Tensor) -> Leaves:
        return [x[0] - mg.clip(x[0], -lr * l1, lr * l1), *x[1:]]

    def step(state: State, row: tuple[Tensor, ...]) -> tuple[State, None]:
        i, *batch = row
        gradient = mg.grad(lambda x: total(x, *(array[None] for array in batch)) + l2 / 2 * mg.square(x[0]).sum())
        new = method.next_state(state, Oracle(gradient, prox), Clock(number(first_k + i), lr, lr, None))
        return mg.tree_map(lambda new, old: mg.where(i < n, new, old), new, state), None

    def objective(x: Leaves) -> Tensor:
        return total(x, X, y, weights) / n + l2 / 2 * mg.square(x[0]).sum() + l1 * mg.abs(x[0]).sum()

    start = structure.build([arrays[name] for name in structure.paths])
    end = mg.scan(step, start, (np.arange(len(X), dtype=np.float64), X, y, weights))[0]
    values = mg.stack([objective(method.answer(state)) for state in (start, end)])
    return states.by_name(end), method.answer(end), method.iterate(end), values
