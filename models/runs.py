"""How the models call `optim`: the solver that a user chose, its default budget, and a run that raises on failure."""

import warnings
from typing import Any

import optim
from optim.leaves import Tree
from optim.methods import Method, SearchMethod

Solver = Method | SearchMethod


def chosen_solver(solver: Solver | str, sampling: bool = False) -> Solver | None:
    """The method that the user chose, or None for "auto". With `sampling`, it must be one that takes a few rows."""
    if isinstance(solver, str) and solver == "auto":
        return None
    if solver is None or isinstance(solver, (str, type)):
        raise ValueError(f'solver must be "auto" or a method of optim, such as optim.SAGA(), not {solver!r}')
    if sampling and is_full_batch(solver):
        raise ValueError(f"partial_fit needs a sampling method, such as optim.SGD(), but {solver!r} uses all rows")
    return solver


def is_full_batch(method: Solver | None) -> bool:
    return getattr(method, "default_batch", None) is None


def default_budget(method: Solver | None) -> tuple[float, int]:
    """A tolerance that the method can reach, and enough epochs for it."""
    if isinstance(method, optim.ProximalNewton) and method.unit_free:
        return 1e-10, 10_000
    if is_full_batch(method):
        return 1e-8, 10_000
    return (1e-8, 1000) if isinstance(method, (optim.SAG, optim.SAGA, optim.SVRG)) else (1e-3, 100)


def run(problem: optim.Problem, x0: Tree, method: Solver | None, **options: Any) -> optim.Result:
    """`optim.minimize`, except that divergence raises, falling short is silent, and the result keeps no data."""
    with warnings.catch_warnings(action="ignore", category=optim.ConvergenceWarning):
        result = optim.minimize(problem, x0, method, **options)
    if result.status == "diverged":
        raise ValueError(f"the fit failed: {result.message}")
    result.problem = None
    return result
