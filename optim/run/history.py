"""At which steps a run is looked at, and what is kept of that."""

import bisect
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from optim.data.rows import Streamed
from optim.run.backend import compiled_step_seconds, pass_seconds, point_seconds
from optim.run.base import Point, Run, uninterrupted
from optim.run.observers import Observers
from optim.run.plan import steps_in

Grid = Callable[[int], float]  # from a step to the next step on the grid
Row = dict[str, Any]  # a recorded point, by the names of the history

MAX_POINTS = 1000  # of a history whose size the user has left open
DEFAULT_POINTS = 101  # at most, where they are not evaluated anyway
SMALL_X = 100  # the history keeps x itself up to this many numbers
TRAIL_NUMBERS = 2**20  # of a larger x, kept for `plot_path`
LEAST_INTERVALS = 10  # between the points of a sampling run, unless it is one of many
UNNOTICED_SHARE = 0.05  # of the time of compiled steps
STEPS_FOR_A_CHECK = 128  # at least, where a check only looks for divergence
LARGE_X = 2**17  # beyond this, checks and points are rarer, since a step may touch only a few of its rows
UNNOTICED_SECONDS = {True: 0.01, False: 0.08}  # of full passes, in a compiled run and in an eager one
UNNOTICED_EPOCHS = 50  # for each full pass
PATIENCE_ROWS, PATIENCE_STEPS = 1024, 100  # between points on a stream, whichever is less: one noisy step says little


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


class History:
    """The recorded points. Past `capacity`, every other one is dropped, so memory does not grow with the run."""

    offered = 0  # rows, of which one in `stride` is kept
    stride = 1
    trail_stride = 1
    latest: Row | None = None  # the last row recorded
    first: Point | None = None  # the point at step 0
    finite: Point | None = None  # the last one recorded
    best: Point | None = None  # on validation
    best_score = math.inf
    waited = 0  # recorded points since the best

    def __init__(self, run: Run, observers: Observers) -> None:
        self.run = run
        self.observers = observers
        self.rows: list[Row] = []
        self.trail: list[np.ndarray] = []
        # Checks fall on steps that owe nothing to the budget, the history or the clock, so neither does the answer.
        plan = run.plan
        self.epochs = periodic(plan.epoch, thinning=not run.knows_point)
        self.dearness = max(run.objective.size / LARGE_X, 1)
        period = math.ceil(STEPS_FOR_A_CHECK * self.dearness)
        is_rare = not (plan.tol or run.knows_point) and plan.epoch < period
        self.checks = periodic(period, thinning=True) if is_rare else self.epochs
        self.grid, self.capacity = self._choose_grid()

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
        row = self._row()
        point = self.run.point()
        with uninterrupted(self.run.plan.is_watched):
            if self.offered % self.stride == 0:
                self.rows.append(row)
            self._add_to_trail(point.x)
            self.offered += 1
            if len(self.rows) > self.capacity:
                self.rows = self.rows[::2]
                self.stride *= 2
            self.run.recorded()
            self.first = self.first or point
            self.finite = point
            self._note(row)

    def _add_to_trail(self, x: np.ndarray) -> None:
        if SMALL_X < x.size <= TRAIL_NUMBERS // 8 and self.offered % self.trail_stride == 0:
            self.trail.append(x)
            if len(self.trail) * x.size > TRAIL_NUMBERS:
                self.trail = self.trail[::2]
                self.trail_stride *= 2

    def close(self) -> None:
        """Look at the last step. That comes after the last save, since a longer run would not have looked here."""
        if not self.is_current():
            self._note(self._row())

    def correct(self, step: int, point: Point) -> None:
        """Put a better measurement in the row of this step, if that is the first or the last."""
        for row in (*self.rows[:1], self.latest):
            if row and row["step"] == step:
                row.update(value=point.value, grad_norm=point.grad_norm)

    def _note(self, row: Row) -> None:
        self.latest = row
        self.waited += 1
        if self.observers.patience and row["validation"] < self.best_score:
            self.best, self.best_score, self.waited = self.run.point(), row["validation"], 0

    def _row(self, is_observed: bool = True) -> Row:
        """The present point as the history keeps it."""
        run, layout = self.run, self.run.objective.layout
        is_observed = is_observed and bool(self.observers)
        point = run.point(with_statistics=is_observed)
        row: Row = {"step": run.steps, "passes": float(run.passes()), "time": run.seconds}
        row |= {"value": point.value, "grad_norm": point.grad_norm}
        if layout.size <= SMALL_X:
            row["x"] = layout.split(point.x)[0] if len(layout.start) == 1 else point.x
        return row | self.observers.look(run, point) if is_observed else row

    def kept_rows(self) -> list[Row]:
        """They end at the latest row, unless the user has listed the steps."""
        if not self.rows:  # it diverged at once
            return [self._row(is_observed=False)] if self.run.measured else []
        *rows, last = self.rows
        if self.latest and self.latest["step"] == last["step"]:  # after a resume they are two copies of one row
            return [*rows, self.latest]
        return [*rows, last, self.latest] if self.latest and not self.run.plan.recorded_steps else [*rows, last]

    def _choose_grid(self) -> tuple[Grid, float]:
        """The steps that `record` asks for, and how many rows to keep. Left open, as many as would go unnoticed."""
        run, plan, observers = self.run, self.run.plan, self.observers
        if plan.recorded_steps:
            return listed(plan.recorded_steps), math.inf
        points = plan.recorded_points
        if points is None and observers.validation and plan.epoch > 1:
            return periodic(plan.epoch), MAX_POINTS - 1  # patience counts these, so they must not thin out
        if points is None and observers.patience:  # nor may they depend on the budget
            if run.objective.problem.is_exact or not plan.batch_size:
                return self.epochs, MAX_POINTS - 1
            period = min(math.ceil(PATIENCE_ROWS / plan.batch_size), PATIENCE_STEPS)
            return periodic(period, thinning=True), MAX_POINTS - 1
        if not plan.has_budget or plan.is_search or (points is None and plan.tol > 0):
            return self.epochs, (points or MAX_POINTS) - 1  # these points are evaluated anyway
        steps = int(plan.steps)
        if points is None:
            points = self._unnoticed_points()
            if plan.epoch > 1 and (epochs := steps / plan.epoch) >= min(10, points):
                return periodic(plan.epoch * math.ceil(int(epochs) / (points - 1))), math.inf
        points = min(points, steps + 1)
        return listed([steps * i // max(points - 1, 1) for i in range(points)]), math.inf

    def _unnoticed_points(self) -> int:
        run, plan, objective = self.run, self.run.plan, self.run.objective
        is_compiled = bool(objective.jit)
        if self.observers or run.knows_point or isinstance(objective.problem.rows, Streamed):
            intervals = math.inf
        elif plan.has_exact_points:
            affordable = UNNOTICED_SECONDS[is_compiled] / pass_seconds(objective, is_compiled)
            intervals = max(affordable, plan.steps / plan.epoch / UNNOTICED_EPOCHS)
        elif is_compiled:
            affordable = UNNOTICED_SHARE * plan.steps * compiled_step_seconds(run) / point_seconds(objective)
            intervals = max(affordable / self.dearness, 1 if run.is_one_of_many else LEAST_INTERVALS)
        else:
            intervals = plan.steps / self.dearness
        return 1 + int(min(max(intervals, 1), DEFAULT_POINTS - 1))


def as_arrays(rows: list[Row]) -> dict[str, np.ndarray]:
    """One array for each name."""
    return {name: _column([row[name] for row in rows]) for name in (rows[0] if rows else ())}


def _column(values: list[Any]) -> np.ndarray:
    try:
        return np.array(values)
    except ValueError:  # a monitor may return anything, and that must not cost the finished run
        return np.fromiter(values, object, len(values))
