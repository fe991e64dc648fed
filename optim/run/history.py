"""At which steps a run is looked at, and what is kept of that."""

import bisect
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from optim.data.checks import as_count
from optim.methods.search.base import Search
from optim.run.plan import Plan, steps_in

Grid = Callable[[int], float]  # from a step to the next step on the grid

MAX_POINTS = 1000  # of a history whose size the user has left open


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

    def __init__(self, grid: Grid, capacity: float = math.inf, keeps_end: bool = True) -> None:
        self.grid, self.capacity, self.keeps_end = grid, capacity, keeps_end
        self.rows: list[dict[str, Any]] = []
        self.offered, self.stride = 0, 1

    def add(self, row: dict[str, Any]) -> None:
        if self.offered % self.stride == 0:
            self.rows.append(row)
        self.offered += 1
        if len(self.rows) > self.capacity:
            self.rows, self.stride = self.rows[::2], 2 * self.stride

    def arrays(self, end: dict[str, Any] | None) -> dict[str, np.ndarray]:
        """One array for each name. `end` is the row of the latest step."""
        rows = self.rows
        if end and self.keeps_end and not (rows and rows[-1]["step"] == end["step"]):
            rows = [*rows, end]
        return {name: _column([row[name] for row in rows]) for name in (rows[0] if rows else ())}


def _column(values: list[Any]) -> np.ndarray:
    try:
        return np.array(values)
    except ValueError:  # a monitor may return anything, and that must not cost the finished run
        return np.fromiter(values, object, len(values))


def make_history(record: Any, plan: Plan, checks: Grid, affordable: float, validated: bool, patient: bool) -> History:
    """The history that `record` asks for. Left open, it has `affordable` points, or one for every 50 epochs."""
    if isinstance(record, Iterable):
        return History(listed({as_count("each step to record", step, least=0) for step in record}), keeps_end=False)
    points = None if record is None else max(as_count("record", record, least=0), 2)
    open_ended = not plan.has_budget or isinstance(plan.method, Search)
    if points is None and validated and plan.epoch > 1:
        return History(periodic(plan.epoch), MAX_POINTS - 1)  # patience counts these, so they must not thin out
    if points is None and patient:  # nor may they depend on the budget. Single noisy steps would say too little.
        period = min(math.ceil(1024 / plan.batch_size), 100) if plan.is_noisy and plan.batch_size else 0
        return History(periodic(period, thinning=True) if period else checks, MAX_POINTS - 1)
    if open_ended or (points is None and plan.tol > 0):
        return History(checks, (points or MAX_POINTS) - 1)  # these points are evaluated anyway
    epochs = plan.steps / plan.epoch
    if points is None:
        points = 101 if validated else 1 + int(min(max(affordable, epochs / 50, 1), 100))
        if plan.epoch > 1 and epochs >= min(10, points):
            return History(periodic(plan.epoch * math.ceil(int(epochs) / (points - 1))))
    points = min(points, int(plan.steps) + 1)
    return History(listed(int(plan.steps) * i // max(points - 1, 1) for i in range(points)))
