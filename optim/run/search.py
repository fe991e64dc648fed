"""The run of a method that Python drives, one line search at a time. Only its objective may be compiled."""

from typing import Any

import numpy as np

from optim.data.sources import Source
from optim.methods import Backtracking, Nesterov, Search
from optim.methods.search.dilation import MAX_SIZE, Dilation, has_crossed_kink
from optim.penalties import Constraint
from optim.problems.objective import Objective
from optim.run.base import Point, Run, uninterrupted
from optim.run.plan import Plan

_BOTTOMLESS = -1e200  # a line search that gets this low would go on until f overflows


class SearchRun(Run):
    """Holds the method's state. Where a method that we chose meets a kink, `Dilation` takes over."""

    knows_point = True

    def __init__(self, objective: Objective, plan: Plan, source: Source, start: np.ndarray) -> None:
        super().__init__(objective, plan, source)
        self.start, self.first_method = start, plan.method
        if not isinstance(plan.method, Search):
            self.first_method = Backtracking(plan.method if isinstance(plan.method, Nesterov) else None)
        is_free = not isinstance(objective.penalty, Constraint)
        self.may_dilate = is_free and not plan.has_method and objective.size <= MAX_SIZE

    def begin(self) -> None:
        self._move(self.first_method.start(self.objective, self.start), 0)

    def _move(self, state: dict[str, Any], steps: int) -> None:
        with uninterrupted():
            self.method = Dilation() if "walker" in state else self.first_method
            self.state, self.steps, self._passes = state, steps, self.objective.passes
            self.measured = None
            self.ended = "diverged" if state["value"] < _BOTTOMLESS else "stalled" if state["stalled"] else None

    def advance(self, count: int) -> None:
        state = self.method.advance(self.objective, self.state)
        # Along a kink a search may also creep without ever stalling. A look now and then costs little.
        is_due = self.may_dilate and self.steps >= 20 and self.steps % 5 == 0 and "walker" not in state
        if is_due and has_crossed_kink(self.objective, self.state, state):
            state = Dilation().start(self.objective, state["x"])
        self._move(state, self.steps + (not state["stalled"]))

    def escape(self) -> bool:
        lower = self.method.escape(self.objective, self.state)
        if lower is not None:
            self._move(lower, self.steps + 1)
        self.objective.passes = self._passes
        return lower is not None

    def persevere(self) -> bool:
        if "walker" in self.state or not self.may_dilate:
            return False
        self._move(Dilation().start(self.objective, self.state["x"]), self.steps)
        return True

    def has_more_to_gain(self) -> bool:
        return self.method.has_more_to_gain(self.objective, self.state)

    def is_at_kink(self) -> bool:
        return self.state.get("settled", False)

    def reconsider(self) -> bool:
        if changed := super().reconsider():
            self._move(self.first_method.start(self.objective, self.state["x"]), self.steps)
        self.objective.passes = self._passes
        return changed

    def answer(self) -> np.ndarray:
        return self.state["x"]

    def measure(self) -> Point:
        state, objective = self.state, self.objective
        x, grad, decrement = state["x"], state["grad"], self.method.own_norm(state)
        norm = objective.grad_norm(x, grad) if decrement is None else float(decrement)
        return Point(x, state["value"] + objective.kink(x), norm, None, grad, decrement is not None)

    def passes(self) -> float:
        return self._passes

    def snapshot(self) -> dict[str, Any]:
        return {"passes": self._passes, "state": self.state}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.objective.passes = snapshot["passes"]
        self._move(self.state | snapshot["state"], self.steps)  # what an older file lacks is as at the start
