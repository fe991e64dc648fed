"""The loop around a run: it takes steps in pieces and, between them, records, checks, saves and reports."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.checks import as_count
from optim.leaves import to_numpy
from optim.problems.base import Stream
from optim.problems.objective import Objective
from optim.result import Result
from optim.run.base import Point, Run, SearchRun, uninterrupted
from optim.run.checkpoint import Checkpoint
from optim.run.history import is_on, make_history, periodic
from optim.run.plan import Plan
from optim.run.status import Judge

PIECE_SECONDS = 0.1  # a compiled loop cannot see Ctrl-C, so it comes back this often
SMALL_X = 100  # the history keeps x itself up to this many numbers
_NAMES = {"step", "passes", "time", "value", "grad_norm", "x", "validation"}


@dataclass(frozen=True)
class Observers:
    """The arguments of `minimize` that look at a run."""

    record: Any
    monitor: dict[str, Callable[[Any], Any]]
    validation: Objective | None
    patience: int | None
    callback: Callable[[Result], Any] | None
    progress: bool | None

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, dict) or not all(map(callable, self.monitor.values())):
            raise TypeError("monitor must be a dict from names to functions of x")
        if taken := _NAMES & self.monitor.keys():
            raise ValueError(f"the history already uses the name {min(taken)!r}; give the monitor another")
        if self.callback is not None and not callable(self.callback):
            raise TypeError("callback must be a function of the result so far")
        if self.validation and isinstance(self.validation.problem, Stream):
            raise ValueError("validation needs fixed rows; put a sample of the stream in a FiniteSum")
        if self.patience is not None:
            as_count("patience", self.patience)
            if self.validation is None:
                raise ValueError("patience counts records without progress on validation, so give validation too")


class Supervisor:
    """Drives a run to its end."""

    def __init__(self, run: Run, plan: Plan, observers: Observers, checkpoint: Checkpoint | None) -> None:
        self.run, self.plan, self.observers, self.checkpoint = run, plan, observers, checkpoint
        self.objective = run.objective
        self.is_stream = isinstance(self.objective.problem, Stream)
        # Checks fall on steps that owe nothing to the budget, the history or the clock, so neither does the answer.
        self.checks = periodic(plan.epoch, thinning=not isinstance(run, SearchRun))
        is_free = self.is_stream or isinstance(run, SearchRun)
        watched = bool(is_free or observers.monitor or observers.callback)
        # Each point of the history is a pass. By default there are as many as would go unnoticed.
        affordable = 100 if watched else (0.01 if self.objective.jit else 0.06) / self.objective.pass_seconds()
        self.history = make_history(
            observers.record, plan, self.checks, affordable, observers.validation is not None, bool(observers.patience)
        )
        self.seconds = 0.0  # spent on steps, and not on looking at them
        self.piece = 1
        self.called_back = False
        self.bar: Any = None
        self.measured: tuple[int, Point] | None = None
        self.measuring_seconds = math.inf
        self.latest: dict[str, Any] | None = None  # the last row recorded
        self.judge = Judge(run, plan)
        self.finite: Point | None = None  # the last finite point recorded
        self.best: Point | None = None  # on validation
        self.best_score, self.waited = math.inf, 0

    def drive(self) -> Result:
        if self.checkpoint:
            if (snapshot := self.checkpoint.load()) is not None:
                self._restore(snapshot)
            self._save(essential=True)  # a path that cannot be written is found out before any work
        began = time.monotonic()
        try:
            while (status := self._inspect()) is None:
                self._advance(began)
            if status != "diverged":
                self._save()
            return self._finish(status)
        except KeyboardInterrupt as interrupt:
            self._save()
            interrupt.result = self._partial_result()  # type: ignore[attr-defined]
            raise
        except Exception:
            if not self.run.is_torn and np.isfinite(self.run.answer()).all():
                with suppress(Exception):  # the first error is the one to report
                    self._save()
            raise
        finally:
            if self.bar is not None:
                self.bar.close()

    def _advance(self, began: float) -> None:
        """Go on to the next step at which there is something to look at."""
        run = self.run
        stop = min(self.plan.steps, self.checks(run.steps), self.history.grid(run.steps))
        while run.steps < stop and not run.ended:
            before, start = run.steps, time.monotonic()
            run.advance(int(min(self.piece, stop - run.steps)))
            now = time.monotonic()
            self.seconds += now - start
            affordable = (run.steps - before) * PIECE_SECONDS / max(now - start, 1e-6)
            self.piece = max(int(min(affordable, 16 * self.piece, 2**30)), 1)
            self._show_progress(now - began)
            if self.checkpoint and now > self.checkpoint.due and np.isfinite(run.answer()).all():
                self._save()

    def _inspect(self) -> str | None:
        """The status if the run ends at this step."""
        run, plan = self.run, self.plan
        is_last = run.steps >= plan.steps or run.ended is not None
        is_check = is_on(self.checks, run.steps)
        if is_on(self.history.grid, run.steps) and not (self.latest and self.latest["step"] == run.steps):
            if not self.judge.is_finite(self._measure()):
                return "diverged"
            self._record()
            if self.observers.callback and self._wants_to_stop():
                return "stopped"
        if self._is_out_of_patience():
            return "stopped"
        if is_last or (is_check and plan.tol):
            if not self.judge.is_finite(self._measure()):
                return "diverged"
        elif is_check and not np.isfinite(run.answer()).all():
            return "diverged"
        has_converged = bool(plan.tol) and (is_check or is_last) and self.judge.has_converged(self._measure())
        is_stalled = run.ended == "stalled" and run.steps < plan.steps
        if (has_converged or is_stalled) and self.called_back:
            self.called_back = False
            if run.reconsider(self._measure()):
                self.measured = None
                return self._inspect()
        if has_converged:
            return self._inspect() if not is_last and run.escape() else "converged"
        if (
            is_stalled
            and not plan.has_method
            and not self.judge.is_stationary(self._measure(), 0.0)
            and run.persevere()
        ):
            return None
        return (run.ended or "budget") if is_last else None

    def _is_out_of_patience(self) -> bool:
        return self.observers.patience is not None and self.waited >= self.observers.patience

    def _wants_to_stop(self) -> bool:
        assert self.observers.callback
        answer = self.observers.callback(self._result("running", self._measure(), self.latest))
        self.called_back = True
        self.run.refresh()
        if self.observers.validation:
            self.observers.validation.use_jit(False)  # workers keep the loss as it was when they first saw it
        return isinstance(answer, bool | np.bool_) and bool(answer)

    def _measure(self) -> Point:
        if self.measured is None or self.measured[0] != self.run.steps:
            start = time.monotonic()
            self.measured = self.run.steps, self.run.measure()
            self.measuring_seconds = time.monotonic() - start
        return self.measured[1]

    def _row(self, point: Point) -> dict[str, Any]:
        """A point as the history keeps it."""
        layout, validation = self.objective.layout, self.observers.validation
        row = {"step": self.run.steps, "passes": float(self.run.passes()), "time": self.seconds}
        row |= {"value": point.value, "grad_norm": point.grad_norm}
        if layout.size <= SMALL_X:
            row["x"] = layout.split(point.x)[0] if len(layout.start) == 1 else point.x  # type: ignore[assignment]
        if validation is not None:
            row["validation"] = validation.value(point.x) + validation.kink(point.x)
        for name, monitor in self.observers.monitor.items():
            row[name] = _plain(monitor(self.objective.unflatten(point.x)))
        return row

    def _record(self) -> None:
        point = self._measure()
        row = self._row(point)
        with uninterrupted():
            self.history.add(row)
            self.run.recorded()
            self.latest, self.finite = row, point
            if self.run.steps == 0:
                self.judge.first = point
            self._note_score(row, point)

    def _note_score(self, row: dict[str, Any], point: Point) -> None:
        if self.observers.patience and row["validation"] < self.best_score:
            self.best, self.best_score, self.waited = point, row["validation"], 0
        else:
            self.waited += 1

    def _finish(self, status: str) -> Result:
        if status == "diverged":
            return self._result(status, self.best or self.finite or self._measure(), self.latest or self._start_row())
        point, row = self._measure(), self.latest
        if row is None or row["step"] != self.run.steps:
            row = self._row(point)
            self._note_score(row, point)
        if status != "converged" and self.judge.has_blown_up(point):
            status = "diverged"
        return self._result(status, self.best or point, row)

    def _start_row(self) -> dict[str, Any]:
        point = self._measure()
        return {"step": 0, "passes": 0.0, "time": 0.0, "value": point.value, "grad_norm": point.grad_norm}

    def _partial_result(self) -> Result:
        """After Ctrl-C. A long pass would keep the user waiting, so the value may be unknown."""
        is_quick = self.is_stream or isinstance(self.run, SearchRun) or self.measuring_seconds < 0.3
        is_known = self.measured is not None and self.measured[0] == self.run.steps
        point = self._measure() if is_quick or is_known else Point(self.run.answer(), math.nan, math.nan)
        return self._result("stopped", self.best or point, self.latest)

    def _result(self, status: str, point: Point, end: dict[str, Any] | None) -> Result:
        run, plan, objective = self.run, self.plan, self.objective
        return Result(
            x=objective.unflatten(point.x),
            value=point.value,
            grad_norm=point.grad_norm,
            steps=run.steps,
            epochs=run.steps / plan.epoch,
            status=status,
            success=self.judge.is_success(status, point),
            message=self.judge.explain(status, point, self._is_out_of_patience()),
            history=self.history.arrays(end),
            last=objective.unflatten(point.x if status == "diverged" else run.iterate()),
            backend="numba" if objective.jit else "numpy",
            method=plan.method,
            problem=objective.problem,
            x0=objective.layout.tree(objective.layout.start),
            batch_size=plan.batch_size,
            sampling=plan.sampling,
            **({} if status == "diverged" else run.details()),
        )

    def _show_progress(self, elapsed: float) -> None:
        wanted = self.observers.progress
        if self.bar is None and (wanted or (wanted is None and elapsed > 2 and _has_audience())):
            from tqdm.auto import tqdm

            total = self.plan.steps if self.plan.has_budget else None
            self.bar = tqdm(total=total, initial=self.run.steps, unit="step", unit_scale=True, leave=bool(wanted))
        if self.bar is not None:
            if self.latest:
                self.bar.set_postfix(value=f"{self.latest['value']:.4g}", refresh=False)
            self.bar.update(self.run.steps - self.bar.n)

    _KEPT = ("seconds", "latest", "best_score", "waited")

    def _save(self, essential: bool = False) -> None:
        if self.checkpoint:
            points = [point and list(point[:3]) for point in (self.judge.first, self.finite, self.best)]
            history = [self.history.rows, self.history.offered, self.history.stride]
            snapshot = {name: getattr(self, name) for name in self._KEPT}
            snapshot |= {"run": self.run.snapshot(), "points": points, "history": history}
            self.checkpoint.save(snapshot, self.run.steps, self.run.answer(), essential)

    def _restore(self, snapshot: dict[str, Any]) -> None:
        self.run.restore(snapshot["run"])
        vars(self).update({name: snapshot[name] for name in self._KEPT})
        first, self.finite, self.best = (point and Point(*point) for point in snapshot["points"])
        if first:
            self.judge.first = first
        self.history.rows, self.history.offered, self.history.stride = snapshot["history"]
        if self.finite and self.latest and self.latest["step"] == self.run.steps:
            self.measured = self.run.steps, self.finite


def _plain(value: Any) -> Any:
    return np.array(to_numpy(value)) if isinstance(value, mg.Tensor | np.ndarray) else value


def _has_audience() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
