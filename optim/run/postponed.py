"""The full passes that a sampling run can do without. They are made if its result is asked for what they give."""

import copy
import math

import numpy as np

from optim.problems.objective import Objective
from optim.result import Result
from optim.run.backend import pass_seconds
from optim.run.base import Point, evaluated
from optim.run.history import Row, as_arrays

QUICK_SECONDS = 0.1  # of a pass that reading the history may cost, though nobody asked for it


class Postponed:
    """Holds no data, so that a result lets go of that with its `problem`."""

    def __init__(self, objective: Objective, answer: Point, start: Point | None, is_asked_for: bool) -> None:
        self.objective = copy.copy(objective)
        vars(self.objective).pop("problem")
        self.answer = answer
        self.start = start
        self.is_asked_for = is_asked_for

    def _on_data_of(self, result: Result) -> Objective | None:
        if result.problem is None:
            return None
        objective = copy.copy(self.objective)
        objective.problem = result.problem.in_blocks(objective.layout, objective.survey, is_sampled=True)
        return objective

    def grad_norm(self, result: Result) -> float:
        objective = self._on_data_of(result)
        now = objective and _measured_again(objective, self.answer)
        return now.grad_norm if now else math.nan

    def history(self, rows: list[Row], answer_step: int | None, result: Result) -> dict[str, np.ndarray]:
        """The history, with its two ends evaluated in full."""
        objective = self._on_data_of(result)
        if objective is None or self.start is None:
            return as_arrays(rows)
        is_affordable = self.is_asked_for or pass_seconds(objective, is_compiled=True) < QUICK_SECONDS
        if is_affordable and math.isfinite(result.grad_norm):
            if start := _measured_again(objective, self.start):
                rows[0] = rows[0] | {"value": start.value, "grad_norm": start.grad_norm}
            if rows[-1]["step"] == answer_step:
                rows[-1] = rows[-1] | {"grad_norm": result.grad_norm}
        return as_arrays(rows)


def _measured_again(objective: Objective, point: Point) -> Point | None:
    """The point with its gradient. None if its value shows that the loss or the data have changed since the run."""
    now = evaluated(objective, point.x, point.cells, with_gradient=True)
    if not point.is_exact:
        return now
    is_same = math.isclose(now.value, point.value, rel_tol=objective.eps**0.5, abs_tol=objective.eps**1.5)
    return now._replace(value=point.value) if is_same else None
