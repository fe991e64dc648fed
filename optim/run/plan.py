"""From the arguments of `minimize` to a plan: what was left open is filled in, and what cannot work is refused."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optim.data.checks import as_count, check_number
from optim.methods import GD, Method, Nesterov, Search, local_steps
from optim.methods.first_order.roles import Role, roles_of
from optim.problems.objective import Objective
from optim.problems.smoothness import Smoothness
from optim.schedules import power


@dataclass(frozen=True)
class Plan:
    method: Any
    batch_size: int | None  # None is all rows
    sampling: str
    seed: int
    steps: float  # the budget; infinite for a stream that is read to its end
    epoch: float  # steps in an epoch
    tol: float
    has_method: bool  # whether the user chose it
    has_budget: bool
    has_tol: bool


def make_plan(
    objective: Objective, method: Any, steps: Any, epochs: Any, batch_size: Any, sampling: str, tol: Any, seed: Any
) -> Plan:
    problem = objective.problem
    has_method, has_budget, has_tol = method is not None, steps is not None or epochs is not None, tol is not None
    if sampling not in ("replace", "shuffle", "order"):
        raise ValueError(f'sampling must be "replace", "shuffle" or "order", not {sampling!r}')
    if batch_size is not None:
        batch_size = as_count("batch_size", batch_size)
    if method is None:
        method = problem.default_method(objective, batch_size)
    if isinstance(method, Method):
        method = method.for_leaves(_roles(objective))
        batch_size = problem.batch_size(batch_size, method.rule.default_batch)
    elif not isinstance(method, Search):
        hint = f"{method.__name__}(), with its brackets" if isinstance(method, type) else "optim.Adam(1e-3)"
        raise TypeError(f"method must be an object such as {hint}, not {method!r}")
    _check(objective, method, batch_size, sampling)

    epoch = problem.n / batch_size if batch_size and problem.has_rows else 1.0
    if local_steps(method):  # a step is a round, in which every chunk takes its local steps
        epoch /= local_steps(method) * problem.parts
    if tol is None:  # about the square root of the precision, so that the value is as good as the numbers allow
        tol = 0.0 if batch_size and (has_budget or problem.is_endless) else 1e-8 if objective.eps < 1e-10 else 1e-4
    check_number("tol", tol)
    if tol and problem.is_endless:
        raise ValueError("tol bounds the full gradient, which a stream does not have; give steps, or validation")
    budget = _budget(problem, method, steps, epochs, epoch, batch_size)
    seed = int(np.random.default_rng().integers(2**63)) if seed is None else as_count("seed", seed, least=0)
    return Plan(method, batch_size, sampling, seed, budget, epoch, float(tol), has_method, has_budget, has_tol)


def _roles(objective: Objective) -> list[Role]:
    """Weight decay skips what the penalty skips, such as an intercept."""
    layout = objective.layout
    roles, penalized = roles_of(layout.structure.build(layout.start)), len(objective.problem.penalized(layout.start))
    return roles[:penalized] + [role._replace(decays=False) for role in roles[penalized:]]


def searches(plan: Plan, problem: Any) -> bool:
    """Whether steps are found by a line search, as those of `GD()` and `Nesterov()` are where L is not known."""
    is_open = type(plan.method) in (GD, Nesterov) and plan.method.lr is None and plan.batch_size is None
    return isinstance(plan.method, Search) or (is_open and not problem.global_constants())


def why_states_are_lost(plan: Plan, problem: Any) -> str:
    """Why this run could not carry what the loss writes to the States in x. Empty if it can."""
    advice = "; use SGD or Adam with a step size, or call .eval() on the module"
    if problem.chunked:
        return "Dask's workers would each write their own; call .eval() on the module, or compute the arrays"
    if searches(plan, problem):
        return f"{type(plan.method).__name__} tries several points for each step{advice}"
    if plan.method.rule.remembers:
        return f"{type(plan.method.rule).__name__} remembers gradients that the change would outdate{advice}"
    return ""


def with_step_size(plan: Plan, objective: Objective, x: np.ndarray, head: Any) -> Plan:
    """The plan with `lr=None` filled in. It stays None where the steps are to be found by backtracking."""
    method, problem = plan.method, objective.problem
    if searches(plan, problem) or method.rule.lr is not None:
        return plan
    try:
        lr = method.derived_lr(Smoothness(problem, objective.unflatten(x), head, plan.batch_size))
    except ValueError as error:
        if not objective.layout.states:
            raise
        raise ValueError("a step size is derived from single rows, which this model cannot take; give an lr") from error
    if not plan.has_method and not problem.is_exact:
        # Slow enough to forget the start, and fast enough to leave an average unbiased.
        lr = power(lr * 100**0.505, 0.505, offset=100)
    return replace(plan, method=method.with_lr(lr))


def _check(objective: Objective, method: Any, batch_size: int | None, sampling: str) -> None:
    problem, penalty = objective.problem, objective.penalty
    if problem.chunked and batch_size and isinstance(method, Method) and not local_steps(method):
        raise ValueError(
            f"{type(method).__name__} draws rows from all the data at each step, so it cannot run on Dask arrays. "
            "These can: LBFGS, Newton, ProximalNewton, GD and Nesterov on all rows, and LocalSGD(method, local_steps) "
            "around SGD, Adam, SVRG or another sampling method, but not SAG or SAGA"
        )
    method.check(objective, batch_size, sampling)
    if not penalty.smooth and not method.honours(penalty):
        raise ValueError(
            f"{method!r} cannot honour the non-smooth penalty {penalty!r}; "
            "use a proximal method: GD, Nesterov, SGD without momentum, SVRG, SAGA or, for L1, ProximalNewton "
            "or CoordinateDescent"
        )


def _budget(problem: Any, method: Any, steps: Any, epochs: Any, epoch: float, batch_size: int | None) -> float:
    if steps is not None and epochs is not None:
        raise ValueError("give the budget in steps or in epochs, not both")
    if steps is not None:
        return as_count("steps", steps, least=0)
    if problem.is_endless:
        if epochs is not None:
            raise ValueError("a Stream has no epochs; give the budget in steps")
        if not problem.runs_dry:
            raise ValueError("this stream never ends, so give a budget: steps=...")
        return math.inf
    if epochs is None:
        if not (batch_size and problem.has_rows):
            return 10_000
        epochs = max(1000, 10_000 / epoch) if method.rule.reduces_variance else 100
    check_number("epochs", epochs)
    return steps_in(epochs, epoch)


def steps_in(epochs: float, epoch: float) -> int:
    """The fewest steps that make so many epochs. Rounding in the product must not add one."""
    return math.ceil(epochs * epoch * (1 - 1e-15))
