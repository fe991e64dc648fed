"""The run of a search method: on bare arrays over the objective's passes, or compiled whole."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.sources import Source
from optim.leaves import Layout
from optim.methods import Backtracking, Nesterov, SearchMethod
from optim.methods.search import stopping
from optim.methods.search.dilation import MAX_SIZE, Dilation, has_crossed_kink
from optim.methods.search.state import (
    CONVERGED,
    OUTSIDE_DOMAIN,
    RUNNING,
    SOLVED,
    STALLED,
    STATUSES,
    Iterate,
    Progress,
    SearchState,
)
from optim.penalties import Constraint
from optim.problems.objective import Objective
from optim.run.base import Point, Run, uninterrupted
from optim.run.plan import Plan
from optim.run.whole import TRAIL, Stretch, WholeSearch, is_in_series, suits, whole_search

# Along a kink a search may creep without ever stalling. From this step on, every so many steps are looked at for that.
_FIRST_LOOK, _LOOK_PERIOD = 20, 5
_REPEATS = 20  # of the very same call, before they count as a series
_SAMPLE = 64  # rows, which tell most calls apart


class SearchRun(Run):
    """Holds the method's state. Where a method that we chose meets a kink, `Dilation` takes over."""

    knows_point = True
    state: SearchState[Any] = None  # type: ignore[assignment]  # until it has begun
    whole: WholeSearch | None = None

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

    def repays_compiling_whole(self) -> bool:
        """Count this call among those like it, and say whether they have repaid a program.

        Whoever repeats a call may be comparing bits, so a repeat counts only once there have been many.
        """
        objective, notes = self.objective, self.objective.survey.notes
        if not self._suits_whole():
            return False
        key = "whole", self.method, objective.row_count
        last_call, repeats, was_due = notes.get(key, (None, 0, False))
        if not was_due:
            call = [hash(array[:_SAMPLE].tobytes()) for array in (self.start, *self.source.fixed)]
            repeats = repeats + 1 if call == last_call else 0
            notes[key] = call, repeats, False
            if 0 < repeats < _REPEATS or not is_in_series(objective, self.method):
                return False
        with suppress(mg.TraceError):
            self.whole = whole_search(objective, self.method, self.tol, self.source.fixed, "auto")
        if self.whole and not was_due:
            notes[key] = None, 0, True
        return self.whole is not None

    def _suits_whole(self) -> bool:
        return not self.source.in_blocks and suits(self.objective, self.first_method)

    def compile(self, jit: bool | str) -> None:
        is_fresh = self.whole is not None and self.state is None  # it has just been looked up
        if jit and is_fresh:
            return
        is_wanted = jit is True or (jit and self.whole is not None)
        self.whole = None
        if is_wanted and self._suits_whole():
            with suppress(mg.TraceError):  # the passes alone may compile, or will say why not
                self.whole = whole_search(self.objective, self.first_method, self.tol, self.source.fixed, jit)
        if self.whole is None:
            super().compile(jit)

    def begin(self) -> None:
        method = self.first_method
        state = self._compiled(lambda whole: whole.from_start(self.start, 0))
        self._arrive(method, state or self._judged(method, method.init(self.objective, self.start)))

    def advance(self, count: int) -> None:
        stop = self.steps + count
        while self.steps < stop and not self.ended:
            before, method = self.state, self.method
            state = self._compiled(lambda whole: whole.go_on(self.state, self.steps + 1))
            state = state or self._judged(method, method.step(self.objective, before))
            # A program that runs to the end in one call does not look for kinks.
            first_look = TRAIL if self.whole else _FIRST_LOOK
            is_look = state.status == RUNNING and self.steps >= first_look and self.steps % _LOOK_PERIOD == 0
            if is_look and self._may_dilate(method) and has_crossed_kink(self.objective, before.at, state.at):
                method, state = self._dilated(state)
            self._arrive(method, state)

    def _compiled(self, call: Callable[[WholeSearch], Stretch]) -> SearchState[Any] | None:
        """The state after a call of the program. None if the loss raised: only bare arrays can back off."""
        if self.whole is None or self.method is not self.first_method:
            return None
        try:
            stretch = call(self.whole)
        except OUTSIDE_DOMAIN:
            return None
        self.objective.passes += int(stretch.summary[2])
        return self.whole.program.unpack(stretch.packed)

    def _judged(self, method: SearchMethod[Any], state: SearchState[Any]) -> SearchState[Any]:
        return method.terminate(self.objective, state, self.tol)

    def _arrive(self, method: SearchMethod[Any], state: SearchState[Any]) -> None:
        """Make a judged state the run's."""
        if state.status == STALLED and self._may_dilate(method) and not self._is_minimum(state):
            method, state = self._dilated(state)
        with uninterrupted(self.plan.is_watched):
            self.method, self.state = method, state
            self.steps, self._passes = int(state.progress.steps), self.objective.passes
            self.ended, self.measured = STATUSES[state.status], None

    def finish_at_once(self) -> tuple[Point, Callable[[], dict[str, np.ndarray]]] | None:
        """The answer and the maker of the history, if one call of the program converges. The run has not begun."""
        if self.whole is None or self.plan.is_watched:
            return None
        began = time.monotonic()
        try:
            summary, _, trail = self.whole.from_start(self.start, min(self.plan.steps, TRAIL))
        except OUTSIDE_DOMAIN:
            return None
        status, steps, _, value, norm = summary[:5].tolist()
        if status != CONVERGED:
            return None
        self.steps, self.ended = int(steps), "converged"
        point = Point(summary[5:], value, norm)
        rows = trail[: self.steps + 1].copy()
        return point, partial(_history, self.objective.layout, self.plan, rows, time.monotonic() - began)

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
            self._arrive(self.first_method, self._judged(self.first_method, fresh._replace(progress=progress)))
        return changed

    def answer(self) -> np.ndarray:
        return self.state.at.x

    def measure(self) -> Point:
        x, value, grad = self.state.at
        return Point(x, float(value + self.objective.kink(x)), float(self.state.progress.norm), None, grad)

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
        self._arrive(method, self._judged(method, state))


def _history(layout: Layout, plan: Plan, rows: np.ndarray, seconds: float) -> dict[str, np.ndarray]:
    """From a program's trail: the steps that `History` would have kept."""
    steps = np.arange(len(rows))
    if plan.recorded_steps:
        kept = steps[np.isin(steps, [0, *plan.recorded_steps])]
    else:
        capacity = (plan.recorded_points or len(rows) + 1) - 1
        kept = np.union1d(steps[:: 2 ** ((len(rows) - 1) // capacity).bit_length()], steps[-1])
    passes, value, norm = rows[kept, :3].T
    x = rows[kept, 3:]
    if len(layout.start) == 1:
        x = x.reshape(len(kept), *layout.start[0].shape).astype(layout.start[0].dtype)
    time = seconds * passes / rows[-1, 0]
    return {"step": kept, "passes": passes, "time": time, "value": value, "grad_norm": norm, "x": x}
