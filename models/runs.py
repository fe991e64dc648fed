"""How the models call `optim`: the solver that a user chose, its default budget, and a run that raises on failure."""

import warnings
from typing import Any

import optim
from optim.leaves import Tree
from optim.methods import Method, SearchMethod

Solver = Method | SearchMethod


def chosen_solver(solver: Solver | str) -> Solver | None:
    """The method that the user chose, or None for "auto"."""
    if isinstance(solver, str) and solver == "auto":
        return None
    if not isinstance(solver, Method | SearchMethod):
        raise ValueError(f'solver must be "auto" or a method of optim, such as optim.SAGA(), not {solver!r}')
    return solver


def sampling_solver(solver: Solver | str) -> Method | None:
    """The same, where it must be a method that takes a few rows at a time."""
    method = chosen_solver(solver)
    if isinstance(method, SearchMethod) or (method and is_full_batch(method)):
        raise ValueError(f"partial_fit needs a sampling method, such as optim.SGD(), but {solver!r} uses all rows")
    return method


def is_full_batch(method: Solver | None) -> bool:
    return not isinstance(method, Method) or method.rule.default_batch is None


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
