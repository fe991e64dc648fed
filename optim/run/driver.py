"""The loop of `minimize`: look at the run, take the steps up to the next look, and in the end report."""

import math
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np

import minigrad as mg
from optim.data.rows import OnDask, Streamed
from optim.result import Makers, Result
from optim.run.backend import Backend, pass_seconds, step_seconds
from optim.run.base import Point, Run, evaluated
from optim.run.checkpoint import Checkpoint
from optim.run.history import History, as_arrays
from optim.run.postponed import Postponed
from optim.run.progress import Progress
from optim.run.status import Judge, converged_message

# Fewer rows than these say too little of the loss at x0 to vouch that a run has fallen.
TELLING_ROWS = 16
QUICK_SECONDS = 0.3  # of a pass that is still made after Ctrl-C


class Driver:
    """Takes a run to its end."""

    def __init__(self, history: History, backend: Backend, checkpoint: Checkpoint, shows_bar: bool | None) -> None:
        self.run = history.run
        self.history = history
        self.backend = backend
        self.checkpoint = checkpoint
        self.rule = Judge(history)
        self.progress = Progress(history, shows_bar, step_seconds(self.run))

    def result(self) -> Result:
        run, history = self.run, self.history
        try:
            with closing(self.progress):
                status = self._loop()
        except (KeyboardInterrupt, Exception):
            self.checkpoint.save_after_error()
            raise
        if status != "diverged":
            self.checkpoint.save()
            history.close()
            answer = self._exact(history.best or run.point(with_statistics=True))
            status = status if self.rule.is_finite(answer) else "diverged"
        start = self._settle_start(status)
        if status == "diverged":
            return self._report(status, self._last_finite())
        return self._report(self.rule.final(status), answer, start)

    def interrupted(self) -> Result:
        """The result after Ctrl-C, which must not wait for a long pass."""
        run = self.run
        is_quick = run.steps and pass_seconds(run.objective, bool(run.objective.jit)) < QUICK_SECONDS
        needs_no_pass = run.is_measured() or run.knows_point or run.plan.has_running_loss
        if self.history.best:
            point = self.history.best
        elif is_quick or needs_no_pass:
            point = run.point(with_statistics=True)
        else:
            point = run.with_statistics(Point(run.answer(), math.nan, math.nan, run.cells()))
        if not point.is_exact:
            point = self._exact(point) if is_quick else Point(point.x, math.nan, math.nan, point.cells)
        return self._report("stopped", point, self.history.first)

    def _loop(self) -> str:
        run, history = self.run, self.history
        while True:
            stop = history.next_look()
            if status := (history.is_due() and self._record()) or self.rule.status():
                return status
            while run.steps < stop and not run.ended:
                self.backend.review()
                try:
                    self.progress.advance(stop)
                except mg.TraceError as error:  # as when a stream's rows take a shape that cannot be traced
                    if not run.objective.jit or run.is_torn:
                        raise
                    self.backend.give_up(error)
                self.checkpoint.save_if_due()

    def _record(self) -> str | None:
        """Add the present point to the history, and show it to the callback. The status, if that ends the run."""
        run, observers = self.run, self.history.observers
        if not run.steps and not run.point().is_exact and not self._may_skip_start():
            run.measured = 0, self._exact(run.point())
        point = run.point()
        if (run.steps or point.is_exact) and not self.rule.is_finite(point):
            return "diverged"
        self.history.record()
        if not observers.has_functions:
            return None
        answer = observers.callback and observers.callback(self._report("running", run.point()))
        # They may have changed whatever the loss and the rule reach.
        self.rule.called_back = True
        self.backend.refresh()
        observers.refresh()
        return "stopped" if isinstance(answer, bool | np.bool_) and answer else None

    def _may_skip_start(self) -> bool:
        """Whether x0 needs no pass, since nobody will ask before the end, and the first batch stands in for it."""
        plan, rows = self.run.plan, self.run.objective.problem.rows
        is_asked = self.history.observers.callback or self.checkpoint.path or isinstance(rows, OnDask)
        return plan.has_running_loss and plan.steps > 0 and (plan.batch_size or 0) >= TELLING_ROWS and not is_asked

    def _exact(self, point: Point) -> Point:
        """The point with its value by a full pass, in the run and in the history too."""
        run, objective = self.run, self.run.objective
        if point.is_exact:
            return point
        # A cluster may be gone by the time that someone asks for the gradient.
        exact = evaluated(objective, point.x, point.cells, with_gradient=isinstance(objective.problem.rows, OnDask))
        if run.measured and run.measured[1].x is point.x:
            run.measured = run.steps, exact
            if math.isfinite(exact.value):
                self.history.correct(run.steps, exact)
        return exact

    def _settle_start(self, status: str) -> Point | None:
        """Measure x0 in full if the run may have risen above it, which its status then depends on."""
        run, history, start = self.run, self.history, self.history.first
        if start is None or start.has_gradient or isinstance(run.objective.problem.rows, Streamed):
            return start
        if not start.is_exact:
            penalty = run.objective.ridge(start.x) + run.objective.kink(start.x)
            start = start._replace(value=run.first_loss() + float(penalty))
        if status != "diverged" and run.point().value <= start.value:
            history.first = start
        else:
            measured = evaluated(run.objective, start.x, start.cells, with_gradient=True)
            start = measured._replace(value=start.value) if start.is_exact else measured  # a callback may change f
            history.first = start if self.rule.is_finite(start) else None
        history.correct(0, start)
        return start

    def _last_finite(self) -> Point:
        """After divergence: the best point, or else the last finite one that was recorded."""
        history = self.history
        for point in filter(None, (history.best, history.finite)):
            if self.rule.is_finite(point := self._exact(point)):
                return point
        return history.first or self._exact(self.run.point())

    def _report(self, status: str, point: Point, start: Point | None = None) -> Result:
        run, plan, objective = self.run, self.run.plan, self.run.objective
        rows = self.history.kept_rows()
        trail = list(self.history.trail)
        makers: Makers = {"history": lambda _: as_arrays(rows), "trail": lambda _: trail}
        if status != "diverged":
            makers |= run.details(is_final=status != "running")
        if not point.has_gradient and not isinstance(objective.problem.rows, Streamed):
            later = Postponed(objective, point, start, is_asked_for=not plan.has_running_loss)
            is_last = run.measured is not None and run.measured[1].x is point.x
            makers["grad_norm"] = later.grad_norm
            makers["history"] = partial(later.history, rows, run.steps if is_last else None)
        is_success = self.rule.is_success(status, point)
        return _as_result(run, self.backend, point, status, is_success, self.rule.explain(status, point), makers)


def report_converged(run: Run, backend: Backend, point: Point, history: Callable[[], dict[str, np.ndarray]]) -> Result:
    """Of a run that ended in one compiled call."""
    message = converged_message(point, run.plan.tol, run.steps)
    return _as_result(run, backend, point, "converged", True, message, {"history": lambda _: history()})


def _as_result(
    run: Run, backend: Backend, point: Point, status: str, success: bool, message: str, makers: Makers
) -> Result:
    plan, objective, layout = run.plan, run.objective, run.objective.layout
    known = {
        "x": objective.unflatten(point.x, point.cells),
        "value": point.value,
        "steps": run.steps,
        "epochs": run.epochs(),
        "status": status,
        "success": success,
        "message": message,
        "backend": "numba" if objective.jit else "numpy",
        "backend_reason": backend.reason,
        "method": plan.method,
        "problem": run.problem,
        "batch_size": plan.batch_size,
        "sampling": plan.sampling,
    }
    if "grad_norm" not in makers:
        known["grad_norm"] = point.grad_norm
    usual: Makers = {
        "x0": lambda _: layout.tree(layout.start),
        "last": lambda _: layout.tree(layout.split(point.x), point.cells),
    }
    return Result.deferring(known, usual | makers)
