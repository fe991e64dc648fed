"""`minimize`, which is the whole algorithm from top to bottom: settle, start, loop, report. And `find_root`."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from minigrad.extend import sandbox
from optim.leaves import FIXED
from optim.methods import local_steps
from optim.problems.bounds import with_bounds
from optim.problems.objective import Objective
from optim.problems.stream import Equation
from optim.result import ConvergenceWarning, Result
from optim.run import states
from optim.run.backend import Backend
from optim.run.base import Point, Run
from optim.run.checkpoint import Checkpoint
from optim.run.first_order import FirstOrderRun
from optim.run.history import History, Observers
from optim.run.local import LocalRun
from optim.run.pace import Pace
from optim.run.plan import Plan, make_plan, searches, why_states_are_lost, with_step_size
from optim.run.search import SearchRun
from optim.run.status import Judge


def minimize(
    problem: Any,
    x0: Any,
    method: Any = None,
    *,
    bounds: Any = None,
    steps: int | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    sampling: str = "replace",
    tol: float | None = None,
    seed: int | None = 0,
    record: int | Iterable[int] | None = None,
    monitor: dict[str, Callable[[Any], Any]] | None = None,
    validation: Any = None,
    patience: int | None = None,
    callback: Callable[[Result], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    jit: bool | str = "auto",
    state: Any = None,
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
    record         how many points the history has, or the steps to keep
    monitor        {name: function of x}, added to the history
    validation     a problem that is evaluated at recorded points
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
    held_out = None if validation is None else Objective(validation, x0)
    observers = Observers(record, {} if monitor is None else monitor, held_out, patience, callback)

    # Start, or resume. On large data, that takes passes of its own.
    with _on_ctrl_c(lambda: _unstarted(objective, plan)):
        run = _start(objective, plan, state)
        backend = Backend(run, jit)
        run.begin()
        history = History(run, observers)
        judge, saver, pace = Judge(history), Checkpoint(checkpoint, history, state), Pace(history, progress)

    # Loop: look at the run, and take the steps up to the next look.
    interrupted = lambda: _report(judge, backend, "stopped", history.best or run.point(patient=False))
    with _on_ctrl_c(interrupted), closing(pace):
        with saver.saving_on_errors():
            while True:
                stop = history.next_look()
                if status := (history.is_due() and _record(judge, backend)) or judge.status():
                    break
                while run.steps < stop and not run.ended:
                    backend.review()
                    pace.advance(stop)
                    saver.save_if_due()
            if status != "diverged":
                saver.save()

        # Report.
        point = history.finite if status == "diverged" else None
        status = judge.final(status)
        result = _report(judge, backend, status, history.best or point or run.point())
    if not result.success:
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    return result


def _start(objective: Objective, plan: Plan, state: Any) -> Run:
    """The method at its first point, with its source of rows and its step size."""
    problem, layout = objective.problem, objective.layout
    objective.seed, x = plan.seed, layout.join(layout.start)
    x = x if objective.penalty.has_l1 else objective.prox(x, 0.0)  # into the constraint
    is_whole = plan.batch_size is None or local_steps(plan.method)
    source = None if is_whole else problem.source(layout.start, plan.batch_size, plan.sampling, plan.seed)
    head = source.head() if source else ()
    layout.refusal = why_states_are_lost(plan, problem)
    objective.try_loss(x, head)  # BRIDGE
    objective.load = problem.survey(layout, head)
    is_sampled = plan.batch_size is not None and not plan.method.rule.remembers
    objective.problem = problem = problem.in_blocks(layout, objective.load, is_sampled)
    source = source or problem.whole_source()
    source.serves_states = bool(layout.states)
    with sandbox((plan.seed, FIXED)):
        plan = with_step_size(plan, objective, x, head)

    if searches(plan, problem):
        if state is not None:
            raise ValueError("only a first-order method with a step size can continue from a state; start from its x")
        return SearchRun(objective, plan, source, x)
    run = (LocalRun if local_steps(plan.method) else FirstOrderRun)(objective, plan, source, x)
    if state is not None:
        states.take_over(run, state)
    return run


def _record(judge: Judge, backend: Backend) -> str | None:
    """Add the present point to the history, and show it to the callback. The status, if that ends the run."""
    point, observers = judge.run.point(), judge.history.observers
    if not judge.is_finite(point):
        return "diverged"
    judge.history.record()
    if observers.callback is None:
        return None
    answer = observers.callback(_report(judge, backend, "running", point))
    # It may have changed whatever the functions close over.
    judge.called_back = True
    backend.refresh()
    if observers.validation:
        observers.validation.use_jit(False)
    return "stopped" if isinstance(answer, bool | np.bool_) and answer else None


def _report(judge: Judge, backend: Backend, status: str, point: Point) -> Result:
    run, plan, objective = judge.run, judge.plan, judge.run.objective
    last = (point.x, point.cells) if status == "diverged" else (run.iterate(), run.cells())
    return Result(
        x=objective.unflatten(point.x, point.cells),
        value=point.value,
        grad_norm=point.grad_norm,
        steps=run.steps,
        epochs=run.steps / plan.epoch,
        status=status,
        success=judge.is_success(status, point),
        message=judge.explain(status, point),
        history=judge.history.arrays(),
        last=objective.unflatten(*last),
        backend="numba" if objective.jit else "numpy",
        backend_reason=backend.reason,
        method=plan.method,
        problem=objective.problem,
        x0=objective.layout.tree(objective.layout.start),
        batch_size=plan.batch_size,
        sampling=plan.sampling,
        **({} if status == "diverged" else run.details()),
    )


def _unstarted(objective: Objective, plan: Plan) -> Result:
    x, message = objective.layout.tree(objective.layout.start), "Stopped on request before the first step."
    return Result(x, math.nan, math.nan, 0, 0.0, "stopped", False, message, last=x, method=plan.method)


@contextmanager
def _on_ctrl_c(result: Callable[[], Result]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.result = result()  # type: ignore[attr-defined]
        raise


def find_root(h: Callable[..., Any], x0: Any, sample: Any, method: Any = None, **same: Any) -> Result:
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
