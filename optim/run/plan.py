"""From the arguments of `minimize` to a plan: what was left open is filled in, and what cannot work is refused."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.extend import sandbox
from optim.data.checks import as_count, check_number
from optim.data.rows import OnDask, Streamed, Table
from optim.data.sources import Batch
from optim.leaves import FIXED
from optim.methods import GD, Method, Nesterov, SearchMethod, local_steps
from optim.methods.first_order.roles import roles_of
from optim.methods.search.stopping import default_tol
from optim.problems.base import Problem
from optim.problems.objective import Objective
from optim.problems.smoothness import Smoothness
from optim.schedules import power

DEFAULT_STEPS = 10_000  # of a method that takes all rows
DEFAULT_EPOCHS = 100
EPOCHS_TO_CONVERGE = 1000  # for a sampling method that reaches the optimum
LONG_RUN = 2**18  # steps


@dataclass(slots=True)
class Plan:
    method: Any
    batch_size: int | None  # None is all rows
    sampling: str
    seed: int
    steps: float  # the budget; infinite for a stream that is read to its end
    epoch: float  # steps in an epoch
    tol: float
    # Whether the user chose them
    has_method: bool
    has_budget: bool
    has_tol: bool
    is_search: bool = False  # whether the method is a `SearchMethod`
    stream_epochs: int = 0  # how often an iterable stream is read, if that was given
    # What `record` asks for, if anything
    recorded_steps: frozenset[int] = frozenset()
    recorded_points: int | None = None
    has_exact_points: bool = True  # whether each recorded point gets a full pass, with the gradient
    has_running_loss: bool = False  # or else the mean loss of the steps since the last one
    is_watched: bool = False  # whether anything looks at the run before it ends


def make_plan(
    objective: Objective,
    method: Method | SearchMethod | None,
    steps: int | None,
    epochs: float | None,
    batch_size: int | None,
    sampling: str,
    tol: float | None,
    seed: int | None,
) -> Plan:
    problem, rows = objective.problem, objective.problem.rows
    has_method = method is not None
    has_tol = tol is not None
    is_stream = isinstance(rows, Streamed)
    has_budget = steps is not None or (epochs is not None and not is_stream)
    if sampling not in ("replace", "shuffle", "order"):
        raise ValueError(f'sampling must be "replace", "shuffle" or "order", not {sampling!r}')
    if batch_size is not None:
        batch_size = as_count("batch_size", batch_size)
    if method is None:
        method = problem.default_method(objective, batch_size)
    is_search = not isinstance(method, Method)
    if isinstance(method, Method):
        batch_size = problem.batch_size(batch_size, method.rule.default_batch)
    elif not isinstance(method, SearchMethod):
        hint = f"{method.__name__}(), with its brackets" if isinstance(method, type) else "optim.Adam(1e-3)"
        raise TypeError(f"method must be an object such as {hint}, not {method!r}")
    _check(objective, method, batch_size, sampling)

    epoch = 1.0
    if batch_size and isinstance(rows, Table):
        # Under `LocalSGD` a step is a round, in which every chunk takes its local steps.
        epoch = problem.n / batch_size / (local_steps(method) * rows.chunks or 1)
    if tol is None:
        tol = 0.0 if batch_size and (has_budget or is_stream) else default_tol(objective.eps)
    check_number("tol", tol)
    if tol and is_stream:
        raise ValueError("tol bounds the full gradient, which a stream does not have; give steps, or validation")
    budget = _budget(problem, method, steps, epochs, epoch, batch_size)
    seed = int(np.random.default_rng().integers(2**63)) if seed is None else as_count("seed", seed, least=0)
    plan = Plan(
        method, batch_size, sampling, seed, budget, epoch, float(tol), has_method, has_budget, has_tol, is_search
    )
    if is_stream and epochs is not None:
        plan.stream_epochs = as_count("the epochs of a Stream", epochs)
    return plan


def plan_history(plan: Plan, problem: Problem, record: int | Iterable[int] | None, is_watched: bool) -> None:
    """Fill in what the history is to hold. Full passes would cost a sampling method more than its steps."""
    if isinstance(record, Iterable):
        plan.recorded_steps = frozenset([0, *(as_count("each step to record", step, least=0) for step in record)])
    elif record is not None:
        plan.recorded_points = max(as_count("record", record, least=0), 2)
    has_inner_points = record is not None and plan.recorded_points != 2
    plan.is_watched = is_watched or has_inner_points
    if isinstance(problem.rows, Streamed):
        plan.has_exact_points, plan.has_running_loss = False, True
    elif isinstance(problem.rows, Table) and plan.batch_size and not plan.tol and not has_inner_points:
        plan.has_exact_points = record is not None and not plan.has_budget  # then the grid is that of the checks
        # A rule with a table needs no value of the loss, which would make its tiny steps a quarter longer.
        if plan.method.rule.keeps_table and plan.has_budget and plan.steps > LONG_RUN and not is_watched:
            plan.recorded_points = 2
        plan.has_running_loss = plan.recorded_points is None


def bind_method(plan: Plan, objective: Objective) -> None:
    """Tell a first-order method what each leaf is. Weight decay skips what the penalty skips, such as an intercept."""
    notes, layout = objective.survey.notes, objective.layout
    if "roles" not in notes:
        roles = roles_of(layout.structure.build(layout.start))
        penalized = len(objective.problem.penalized(layout.start))
        notes["roles"] = roles[:penalized] + [role._replace(decays=False) for role in roles[penalized:]]
    plan.method = plan.method.for_leaves(notes["roles"])


def searches(plan: Plan, problem: Problem) -> bool:
    """Whether steps are found by a line search, as those of `GD()` and `Nesterov()` are where L is not known."""
    if plan.is_search:
        return True
    is_open = type(plan.method) in (GD, Nesterov) and plan.method.lr is None and plan.batch_size is None
    return is_open and not problem.global_constants()


def why_states_are_lost(plan: Plan, problem: Problem) -> str:
    """Why this run could not carry what the loss writes to the States in x. Empty if it can."""
    advice = "; use SGD or Adam with a step size, or call .eval() on the module"
    if isinstance(problem.rows, OnDask):
        return "Dask's workers would each write their own; call .eval() on the module, or compute the arrays"
    if searches(plan, problem):
        return f"{type(plan.method).__name__} tries several points for each step{advice}"
    if plan.method.rule.remembers:
        return f"{type(plan.method.rule).__name__} remembers gradients that the change would outdate{advice}"
    return ""


def derive_step_size(plan: Plan, objective: Objective, x: np.ndarray, head: Batch) -> None:
    """Fill in a first-order method's `lr=None`."""
    method, problem = plan.method, objective.problem
    try:
        with sandbox((plan.seed, FIXED)):
            lr = method.derived_lr(Smoothness(problem, objective.unflatten(x), head, plan.batch_size))
    except ValueError as error:
        if not objective.layout.states:
            raise
        raise ValueError("a step size is derived from single rows, which this model cannot take; give an lr") from error
    if not plan.has_method and not problem.is_exact:
        # Slow enough to forget the start, and fast enough to leave an average unbiased.
        lr = power(lr * 100**0.505, 0.505, offset=100)
    plan.method = method.with_lr(lr)


def _check(objective: Objective, method: Method | SearchMethod, batch_size: int | None, sampling: str) -> None:
    problem, penalty = objective.problem, objective.penalty
    if isinstance(problem.rows, OnDask) and batch_size and isinstance(method, Method) and not local_steps(method):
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


def _budget(
    problem: Problem,
    method: Method | SearchMethod,
    steps: int | None,
    epochs: float | None,
    epoch: float,
    batch_size: int | None,
) -> float:
    if steps is not None and epochs is not None:
        raise ValueError("give the budget in steps or in epochs, not both")
    if steps is not None:
        return as_count("steps", steps, least=0)
    if isinstance(rows := problem.rows, Streamed):
        if epochs is not None and not rows.can_be_reread:
            raise ValueError(
                "this Stream has no epochs, since it cannot be read again; give the budget in steps, or give the "
                "Stream a list, or an object whose __iter__ starts anew"
            )
        if not rows.ends:
            raise ValueError("this stream never ends, so give a budget: steps=...")
        return math.inf
    if epochs is None:
        if not (batch_size and isinstance(rows, Table) and isinstance(method, Method)):
            return DEFAULT_STEPS
        epochs = max(EPOCHS_TO_CONVERGE, DEFAULT_STEPS / epoch) if method.rule.reduces_variance else DEFAULT_EPOCHS
    check_number("epochs", epochs)
    return steps_in(epochs, epoch)


def steps_in(epochs: float, epoch: float) -> int:
    """The fewest steps that make so many epochs. Rounding in the product must not add one."""
    return math.ceil(epochs * epoch * (1 - 1e-15))
