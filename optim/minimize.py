"""`minimize`, which settles what was left open, starts a run and has it driven to its end. And `find_root`."""

import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from optim.data.sources import Source
from optim.leaves import Tree
from optim.methods import Method, SearchMethod, local_steps
from optim.problems.base import Problem
from optim.problems.bounds import with_bounds
from optim.problems.objective import Objective
from optim.problems.stream import Equation, Sample
from optim.result import ConvergenceWarning, Result
from optim.run import states
from optim.run.backend import Backend
from optim.run.base import Run
from optim.run.checkpoint import Checkpoint
from optim.run.driver import Driver, report_converged
from optim.run.first_order import FirstOrderRun
from optim.run.history import SMALL_X, History
from optim.run.local import LocalRun
from optim.run.observers import Monitor, Observers
from optim.run.plan import Plan, bind_method, derive_step_size, make_plan, plan_history, searches, why_states_are_lost
from optim.run.search import SearchRun


def minimize(
    problem: Problem | Callable[[Tree], Any],
    x0: Tree,
    method: Method | SearchMethod | None = None,
    *,
    bounds: tuple[Tree, Tree] | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    sampling: str = "replace",
    tol: float | None = None,
    seed: int | None = 0,
    record: int | Iterable[int] | None = None,
    monitor: dict[str, Monitor] | None = None,
    validation: Monitor | None = None,
    patience: int | None = None,
    callback: Callable[[Result], object] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    jit: bool | str = "auto",
    state: dict[str, Any] | None = None,
) -> Result:
    """Minimize a function or a problem from x0, which is any tree of arrays or a module, and is never changed.

    method         None picks one that suits the problem
    bounds         (low, high), each None, a number or a tree like x0; nothing is evaluated outside them
    steps, epochs  the budget; an epoch is n sampled rows, or one full-batch step
    batch_size     rows in a step; by default, the method's own
    sampling       "replace", "shuffle" or "order"
    tol            stop once the norm of the full (proximal) gradient is this small. The default is 1e-8 (1e-4 in
                   float32) or, with patience or for a sampling method with a budget, 0, which never stops
    seed           fixes the rows, the noise and what `mg.random` draws
    record         how many points the history has, or the steps to keep. Each is then a full pass
    monitor        {name: function of x}, added to the history
    validation     a problem, or any function of x that gives a number; the lower the better
    patience       stop after so many recorded points without a new best on validation, and return the best
    callback       called with the result so far at recorded points; return True to stop
    checkpoint     a path that is saved every few seconds; the same call resumes from it exactly
    progress       whether to show a bar; by default, once a run is long and someone is watching
    jit            "auto" compiles when the job repays it and the functions allow it
    state          the `state` of an earlier result, to continue its method on this problem's rows

    Ctrl-C raises KeyboardInterrupt with the result so far in its attribute `result`.

    >>> result = minimize(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, [-1.2, 1.0])
    >>> result.status, result.x.round(6)
    ('converged', array([1., 1.]))
    """
    # Settle what was left open, and refuse what cannot work.
    objective = Objective(problem if bounds is None else with_bounds(problem, x0, bounds), x0)
    if tol is None and patience is not None:
        tol = 0  # validation says when to stop
    plan = make_plan(objective, method, steps, epochs, batch_size, sampling, tol, seed)
    observers = Observers(monitor, validation, patience, callback, x0)
    plan_history(plan, objective.problem, record, is_watched=bool(observers) or checkpoint is not None)

    driver = None
    try:
        # Start, or resume. On large data, that takes passes of its own.
        run = _start(objective, plan, state)
        observers.prepare(run)
        backend = Backend(run, jit)
        backend.review()
        if finished := run.finish_at_once():
            return report_converged(run, backend, *finished)
        run.begin()
        history = History(run, observers)
        driver = Driver(history, backend, Checkpoint(checkpoint, history, state), progress)
        result = driver.result()
    except KeyboardInterrupt as interrupt:
        interrupt.result = driver.interrupted() if driver else _unstarted(objective, plan)  # type: ignore[attr-defined]
        raise
    if not result.success:
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    return result


def _start(objective: Objective, plan: Plan, state: dict[str, Any] | None) -> Run:
    """The method at its first point, with its source of rows and its step size."""
    problem, layout = objective.problem, objective.layout
    objective.seed = plan.seed
    # A large point that only forward passes will see stays in float32, since copies of it are much of a short run.
    is_narrow = not plan.has_exact_points and layout.size > SMALL_X and all(x.itemsize == 4 for x in layout.start)
    x = layout.join(layout.start, np.float32 if is_narrow else np.float64)
    if not (objective.penalty.smooth or objective.penalty.has_l1):
        x = objective.prox(x, 0.0)  # into the constraint
    source = _source(objective, plan)

    run: Run
    if not plan.is_search:
        bind_method(plan, objective)
    if searches(plan, problem):
        if state is not None:
            raise ValueError("only a first-order method with a step size can continue from a state; start from its x")
        run = SearchRun(objective, plan, source, x)
    else:
        if plan.method.rule.lr is None:
            derive_step_size(plan, objective, x, source.head())
        run = (LocalRun if local_steps(plan.method) else FirstOrderRun)(objective, plan, source, x)
        if state is not None:
            run.earlier, run.first_k = state, states.steps_in_state(state)
    run.problem = problem
    return run


def _source(objective: Objective, plan: Plan) -> Source:
    """Where the steps get their rows. On the way the loss is surveyed, which a stream needs its first rows for."""
    problem, layout = objective.problem, objective.layout
    source = None
    if plan.batch_size and not local_steps(plan.method):
        source = problem.source(layout.start, plan.batch_size, plan.sampling, plan.seed)
        source.epochs = plan.stream_epochs
        source.serves_states = bool(layout.states)
    if layout.states:
        layout.refusal = why_states_are_lost(plan, problem)
    head = source.head() if source else ()
    objective.survey = problem.survey(layout, head)
    if objective.survey.cuts_gradient:
        objective.refuse_lost_gradient(head)
    is_sampled = plan.batch_size is not None and not plan.method.rule.remembers
    objective.problem = problem.in_blocks(layout, objective.survey, is_sampled)
    return source or objective.problem.whole_source()


def _unstarted(objective: Objective, plan: Plan) -> Result:
    x, message = objective.layout.tree(objective.layout.start), "Stopped on request before the first step."
    return Result(x, math.nan, math.nan, 0, 0.0, "stopped", False, message, last=x, method=plan.method)


def find_root(h: Callable[..., Any], x0: Tree, sample: Sample, method: Method | None = None, **same: Any) -> Result:
    """Solve E h(x, *row) = 0 by x ← x − γₖh(x, *batch) (Robbins and Monro, 1951).

    h returns one value like x for each row, and need not be a gradient; but −h must lead towards the root.
    `sample` is as for `Stream`, and the other arguments as for `minimize`. The result's value is the norm of the
    running mean of h. The default method averages steps of 1/(k + 1)^0.6, which suits an h of slope near 1.

    >>> below = lambda x, z: (z <= x) - 0.75
    >>> result = find_root(below, 0.0, lambda rng, n: (rng.random(n),), steps=1000, batch_size=100)
    >>> round(float(result.x), 2)  # the upper quartile
    0.75
    """
    return minimize(Equation(h, sample), x0, method, **same)
