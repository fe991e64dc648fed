"""The two entry points, `minimize` and `find_root`."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from optim.problems.base import Equation
from optim.problems.objective import Objective
from optim.result import ConvergenceWarning, Result
from optim.run.checkpoint import Checkpoint
from optim.run.first_order import FirstOrderRun
from optim.run.launch import check_loss, launch
from optim.run.plan import Plan, make_plan
from optim.run.watch import Observers, Supervisor


def minimize(
    problem: Any,
    x0: Any,
    method: Any = None,
    *,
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
    steps, epochs  the budget; an epoch is n sampled rows, or one full-batch step
    batch_size     rows in a step; by default, the method's own
    sampling       "replace", "shuffle" or "order"
    tol            stop once the norm of the full (proximal) gradient is this small. The default is 1e-8 (1e-4 in
                   float32) or, with patience or for a sampling method with a budget, 0, which never stops
    seed           fixes the rows and the noise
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
    objective = Objective(problem, x0)
    if tol is None and patience is not None:
        tol = 0  # validation says when to stop
    plan = make_plan(objective, method, steps, epochs, batch_size, sampling, tol, seed)
    held_out = None if validation is None else Objective(validation, x0)
    observers = Observers(record, {} if monitor is None else monitor, held_out, patience, callback, progress)
    with _result_on_ctrl_c(objective, plan):
        run, plan = launch(objective, plan, jit, state, chosen=method is None)
        if held_out is not None:
            check_loss(held_out, held_out.flatten(x0))
            columns = run.source.columns if isinstance(run, FirstOrderRun) else objective.problem.columns
            for ours, theirs in zip(columns, held_out.problem.columns):
                if ours and theirs and ours != theirs and set(ours) == set(theirs):
                    raise ValueError(f"validation has the columns {theirs}; put them in the order {ours}")
        saver = None
        if checkpoint is not None:
            head = run.source.head() if isinstance(run, FirstOrderRun) else ()
            settings = {"monitor": sorted(map(str, observers.monitor)), "use of patience": patience is not None}
            settings["state"] = state and {"k": state["k"], "method": state["method"]}
            saver = Checkpoint(checkpoint, objective, held_out, plan, head, settings)
        result = Supervisor(run, plan, observers, saver).drive()
    if not result.success:
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    return result


@contextmanager
def _result_on_ctrl_c(objective: Objective, plan: Plan) -> Iterator[None]:
    """On large data, getting ready takes passes of its own. Interrupted there, the result so far is x0."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if not hasattr(interrupt, "result"):
            x, message = objective.layout.tree(objective.layout.start), "Stopped on request before the first step."
            result = Result(x, math.nan, math.nan, 0, 0.0, "stopped", False, message, last=x, method=plan.method)
            interrupt.result = result  # type: ignore[attr-defined]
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
