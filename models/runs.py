"""The `solver` argument of the linear and neural estimators, and how `partial_fit` continues a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import optim


def chosen_solver(solver: Any, sampling: bool = False) -> Any:
    """The method that the user chose, or None for "auto". With `sampling`, it must be one that takes a few rows."""
    if isinstance(solver, str) and solver == "auto":
        return None
    if solver is None or isinstance(solver, (str, type)):
        raise ValueError(f'solver must be "auto" or a method of optim, such as optim.SAGA(), not {solver!r}')
    if sampling and is_full_batch(solver):
        raise ValueError(f"partial_fit needs a sampling method, such as optim.SGD(), but {solver!r} uses all rows")
    return solver


def is_full_batch(method: Any) -> bool:
    return getattr(method, "default_batch", None) is None


def default_budget(method: Any) -> tuple[float, int]:
    """A tolerance that the method can reach, and enough epochs for it."""
    if isinstance(method, optim.ProximalNewton) and method.unit_free:
        return 1e-10, 10_000
    if is_full_batch(method):
        return 1e-8, 10_000
    return (1e-8, 1000) if isinstance(method, (optim.SAG, optim.SAGA, optim.SVRG)) else (1e-3, 100)


def state_to_continue(estimator: Any, method: Any) -> Any:
    """The step count, moments and average of the last call, unless the solver has since been exchanged."""
    last = getattr(estimator, "result_", None)
    return last.state if last is not None and _kinds(last.method) == _kinds(method) else None


def repays_compiling(steps: float, state: Any) -> bool:
    """Whether a `partial_fit` of so many steps is to be compiled. Tracing costs as much as a few eager steps."""
    return steps >= 5 and steps + (state["k"] if state else 0) >= 100


def _kinds(method: Any) -> list[type]:
    return [type(method), *_kinds(method.method)] if hasattr(method, "method") else [type(method)]


def tally(n: int, weights: Any) -> dict[str, Any]:
    """The number of rows and their total weight."""
    return {"rows": n, "weight": float(n if weights is None else weights.sum())}


def added(seen: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The tally of the rows seen so far, if any, and of the new ones."""
    return {name: seen.get(name, 0) + amount for name, amount in new.items()}


def scaled_loss(loss: Callable[..., Any], mean_weight: float) -> Callable[..., Any]:
    """The loss times the mean weight. A problem rescales its weights to mean 1, but across calls their size matters."""
    if mean_weight == 1:
        return loss

    def scaled(*args: Any) -> Any:
        values = loss(*args)
        return values * np.asarray(mean_weight, values.dtype)

    return scaled
