"""At which steps a run is looked at, and what is kept of that."""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import evaluating, sandbox
from optim.data.checks import as_count
from optim.leaves import FIXED, to_numpy
from optim.methods import Search
from optim.problems.objective import Objective
from optim.run.backend import pass_seconds
from optim.run.base import Point, Run, uninterrupted
from optim.run.plan import steps_in

Grid = Callable[[int], float]  # from a step to the next step on the grid

MAX_POINTS = 1000  # of a history whose size the user has left open
SMALL_X = 100  # the history keeps x itself up to this many numbers
_NAMES = {"step", "passes", "time", "value", "grad_norm", "x", "validation"}


def listed(steps: Iterable[int]) -> Grid:
    ordered: list[float] = [*sorted(steps), math.inf]
    return lambda step: ordered[bisect.bisect_right(ordered, step)]


def periodic(period: float, thinning: bool = False) -> Grid:
    """Every `period` steps. With `thinning`, ever less often: eight times while the step count doubles."""
    period = max(period, 1)

    def after(step: int) -> int:
        done = int(step / period * (1 + 1e-15))
        stride = 2 ** max(done.bit_length() - 4, 0) if thinning else 1
        return max(steps_in((done // stride + 1) * stride, period), step + 1)

    return after


def is_on(grid: Grid, step: int) -> bool:
    return step == 0 or grid(step - 1) == step


@dataclass(frozen=True)
class Observers:
    """The arguments of `minimize` that look at a run."""

    record: Any
    monitor: dict[str, Callable[[Any], Any]]
    validation: Objective | None
    patience: int | None
    callback: Callable[[Any], Any] | None

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, dict) or not all(map(callable, self.monitor.values())):
            raise TypeError("monitor must be a dict from names to functions of x")
        if taken := _NAMES & self.monitor.keys():
            raise ValueError(f"the history already uses the name {min(taken)!r}; give the monitor another")
        if self.callback is not None and not callable(self.callback):
            raise TypeError("callback must be a function of the result so far")
        if self.validation and self.validation.problem.is_endless:
            raise ValueError("validation needs fixed rows; put a sample of the stream in a FiniteSum")
        if self.patience is not None:
            as_count("patience", self.patience)
            if self.validation is None:
                raise ValueError("patience counts records without progress on validation, so give validation too")

    def prepare(self, run: Run) -> None:
        """Put validation in evaluation mode, and refuse rows that it would misread."""
        if self.validation:
            self.validation.seed, self.validation.layout.evaluates = run.plan.seed, True
            problem, layout = self.validation.problem, self.validation.layout
            layout.confine(run.objective.layout.limits)
            self.validation.problem = problem.in_blocks(layout, problem.survey(layout))
            for ours, theirs in zip(run.source.columns or run.objective.problem.columns, problem.columns):
                if ours and theirs and ours != theirs and set(ours) == set(theirs):
                    raise ValueError(f"validation has the columns {theirs}; put them in the order {ours}")


class History:
    """The recorded points. Past `capacity`, every other one is dropped, so memory does not grow with the run."""

    def __init__(self, run: Run, observers: Observers) -> None:
        observers.prepare(run)
        self.run, self.observers = run, observers
        # Checks fall on steps that owe nothing to the budget, the history or the clock, so neither does the answer.
        self.checks = periodic(run.plan.epoch, thinning=not run.knows_point)
        self.grid, self.capacity = self._choose_grid()
        self.rows: list[dict[str, Any]] = []
        self.offered, self.stride = 0, 1
        self.latest: dict[str, Any] | None = None  # the last row recorded
        self.first: Point | None = None  # the point at step 0
        self.finite: Point | None = None  # the last one recorded
        self.best: Point | None = None  # on validation
        self.best_score, self.waited = math.inf, 0

    def next_look(self) -> float:
        """The next step at which there is something to record or to check."""
        return min(self.run.plan.steps, self.checks(self.run.steps), self.grid(self.run.steps))

    def is_current(self) -> bool:
        return self.latest is not None and self.latest["step"] == self.run.steps

    def is_due(self) -> bool:
        return is_on(self.grid, self.run.steps) and not self.is_current()

    def is_out_of_patience(self) -> bool:
        return self.observers.patience is not None and self.waited >= self.observers.patience

    def record(self) -> None:
        point, row = self.run.point(), self._row()
        with uninterrupted():
            if self.offered % self.stride == 0:
                self.rows.append(row)
            self.offered += 1
            if len(self.rows) > self.capacity:
                self.rows, self.stride = self.rows[::2], 2 * self.stride
            self.run.recorded()
            self.first, self.finite = self.first or point, point
            self._note(row)

    def close(self) -> None:
        """Look at the last step. That comes after the last save, since a longer run would not have looked here."""
        if not self.is_current():
            self._note(self._row())

    def _note(self, row: dict[str, Any]) -> None:
        self.latest, self.waited = row, self.waited + 1
        if self.observers.patience and row["validation"] < self.best_score:
            self.best, self.best_score, self.waited = self.run.point(), row["validation"], 0

    def _row(self, observed: bool = True) -> dict[str, Any]:
        """The present point as the history keeps it."""
        run, point, validation = self.run, self.run.point(), self.observers.validation
        layout = run.objective.layout
        row: dict[str, Any] = {"step": run.steps, "passes": float(run.passes()), "time": run.seconds}
        row |= {"value": point.value, "grad_norm": point.grad_norm}
        if layout.size <= SMALL_X:
            row["x"] = layout.split(point.x)[0] if len(layout.start) == 1 else point.x
        if observed and validation:
            validation.cells = point.cells
            row["validation"] = validation.value(point.x) + validation.kink(point.x)
        for name, monitor in self.observers.monitor.items() if observed else ():
            with sandbox((run.plan.seed, FIXED)) as box, evaluating():
                value = monitor(run.objective.unflatten(point.x, point.cells))
            box.commit()  # as a callback may, it can keep notes in States of its own
            row[name] = np.array(to_numpy(value)) if isinstance(value, mg.Tensor | np.ndarray) else value
        return row

    def arrays(self) -> dict[str, np.ndarray]:
        """One array for each name. It ends at the latest row, unless the user has listed the steps."""
        rows = self.rows or ([self._row(observed=False)] if self.run.measured else [])  # it diverged at once
        if self.latest and rows[-1]["step"] != self.latest["step"] and not isinstance(self.observers.record, Iterable):
            rows = [*rows, self.latest]
        return {name: _column([row[name] for row in rows]) for name in (rows[0] if rows else ())}

    def _choose_grid(self) -> tuple[Grid, float]:
        """The steps that `record` asks for, and how many rows to keep. Left open, as many as would go unnoticed."""
        run, plan, observers, problem = self.run, self.run.plan, self.observers, self.run.objective.problem
        if isinstance(record := observers.record, Iterable):
            return listed({as_count("each step to record", step, least=0) for step in record}), math.inf
        points = None if record is None else max(as_count("record", record, least=0), 2)
        if points is None and observers.validation and plan.epoch > 1:
            return periodic(plan.epoch), MAX_POINTS - 1  # patience counts these, so they must not thin out
        if points is None and observers.patience:  # nor may they depend on the budget. One noisy step says too little.
            period = 0 if problem.is_exact or not plan.batch_size else min(math.ceil(1024 / plan.batch_size), 100)
            return periodic(period, thinning=True) if period else self.checks, MAX_POINTS - 1
        if not plan.has_budget or isinstance(plan.method, Search) or (points is None and plan.tol > 0):
            return self.checks, (points or MAX_POINTS) - 1  # these points are evaluated anyway
        epochs = plan.steps / plan.epoch
        if points is None:  # each is a pass, and one for every 50 epochs is never noticed
            is_watched = observers.validation or observers.monitor or observers.callback
            affordable = (0.01 if run.objective.jit else 0.08) / pass_seconds(run.objective)
            is_free = is_watched or problem.is_endless or run.knows_point
            points = 101 if is_free else 1 + int(min(max(affordable, epochs / 50, 1), 100))
            if plan.epoch > 1 and epochs >= min(10, points):
                return periodic(plan.epoch * math.ceil(int(epochs) / (points - 1))), math.inf
        points = min(points, int(plan.steps) + 1)
        return listed(int(plan.steps) * i // max(points - 1, 1) for i in range(points)), math.inf


def _column(values: list[Any]) -> np.ndarray:
    try:
        return np.array(values)
    except ValueError:  # a monitor may return anything, and that must not cost the finished run
        return np.fromiter(values, object, len(values))
