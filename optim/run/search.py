"""The run of a search method, whose steps Python takes one by one over an objective that may be compiled."""

from typing import Any

import numpy as np

from optim.data.sources import Source
from optim.methods import Backtracking, Nesterov, SearchMethod
from optim.methods.search import stopping
from optim.methods.search.dilation import MAX_SIZE, Dilation, has_crossed_kink
from optim.methods.search.state import RUNNING, SOLVED, STALLED, STATUSES, Iterate, Progress, SearchState
from optim.penalties import Constraint
from optim.problems.objective import Objective
from optim.run.base import Point, Run, uninterrupted
from optim.run.plan import Plan

# Along a kink a search may creep without ever stalling. From this step on, every so many steps are looked at for that.
_FIRST_LOOK, _LOOK_PERIOD = 20, 5


class SearchRun(Run):
    """Holds the method's state. Where a method that we chose meets a kink, `Dilation` takes over."""

    knows_point = True
    state: SearchState[Any]

    def __init__(self, objective: Objective, plan: Plan, source: Source, start: np.ndarray) -> None:
        super().__init__(objective, plan, source)
        self.start = start
        self.first_method: SearchMethod[Any] = plan.method
        if not isinstance(plan.method, SearchMethod):
            self.first_method = Backtracking(plan.method if isinstance(plan.method, Nesterov) else None)
        self.method = self.first_method
        self.tol = stopping.Tolerance(plan.tol, plan.has_tol)
        objective.tol = plan.tol
        self._passes = 0.0

    def begin(self) -> None:
        self._arrive(self.first_method, self.first_method.init(self.objective, self.start))

    def advance(self, count: int) -> None:
        stop = self.steps + count
        while self.steps < stop and not self.ended:
            before, method = self.state, self.method
            state = method.step(self.objective, before)
            is_look = self.steps >= _FIRST_LOOK and self.steps % _LOOK_PERIOD == 0 and self._may_dilate(method)
            if is_look and has_crossed_kink(self.objective, before.at, state.at):
                method, state = self._dilated(state)
            self._arrive(method, state)

    def _arrive(self, method: SearchMethod[Any], state: SearchState[Any]) -> None:
        """Judge a state, and make it the run's."""
        state = method.terminate(self.objective, state, self.tol)
        if state.status == STALLED and self._may_dilate(method) and not self._is_minimum(state):
            method, state = self._dilated(state)
        with uninterrupted():
            self.method, self.state = method, state
            self.steps, self._passes = int(state.progress.steps), self.objective.passes
            self.ended, self.measured = STATUSES[state.status], None

    def _may_dilate(self, method: SearchMethod[Any]) -> bool:
        objective = self.objective
        is_free = objective.is_separable and not isinstance(objective.penalty, Constraint)
        return method is self.first_method and not self.plan.has_method and is_free and objective.size <= MAX_SIZE

    def _is_minimum(self, state: SearchState[Any]) -> bool:
        """Of a search that has stalled. That may be at the minimum only if the user's tolerance is out of reach."""
        at, progress = state.at, state.progress
        return self.tol.is_literal and stopping.is_minimum(self.objective, at, progress.first, False, progress.steps)

    def _dilated(self, state: SearchState[Any]) -> tuple[Dilation, SearchState[Any]]:
        return Dilation(), Dilation().init(self.objective, state.at.x, state.progress)

    def is_at_kink(self) -> bool:
        return isinstance(self.method, Dilation) and bool(self.state.progress.outcome == SOLVED)

    def reconsider(self) -> bool:
        fresh = self.first_method.init(self.objective.uncounted(), self.state.at.x)
        if changed := not np.array_equal(fresh.at.grad, self.state.at.grad):
            progress = fresh.progress._replace(steps=self.state.progress.steps)
            self._arrive(self.first_method, fresh._replace(progress=progress))
        return changed

    def answer(self) -> np.ndarray:
        return self.state.at.x

    def measure(self) -> Point:
        (x, value, grad), memory, progress, _ = self.state
        is_decrement = self.method.own_norm(memory) is not None
        return Point(x, float(value + self.objective.kink(x)), float(progress.norm), None, grad, is_decrement)

    def passes(self) -> float:
        return self._passes

    def snapshot(self) -> dict[str, Any]:
        at, memory, progress, _ = self.state
        state = {"at": at, "memory": self.method.saved(memory), "progress": progress}
        return {"passes": self._passes, "at_kinks": self.method is not self.first_method} | state

    def restore(self, snapshot: dict[str, Any]) -> None:
        objective, method = self.objective, self.first_method
        if "state" in snapshot:  # formats 1 and 2 hold the memory of methods that are no more, so only x is of use
            past = self.state.progress._replace(steps=np.int64(self.steps))
            state = method.init(objective, snapshot["state"]["x"], past)
        else:
            method = Dilation() if snapshot["at_kinks"] else method
            first, *rest = snapshot["progress"]
            memory = method.restored(objective, snapshot["memory"])
            state = SearchState(Iterate(*snapshot["at"]), memory, Progress(Iterate(*first), *rest), RUNNING)
        objective.passes = snapshot["passes"]
        self._arrive(method, state)
