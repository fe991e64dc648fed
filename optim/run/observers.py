"""The arguments of `minimize` that look at a run, and what they see at a point."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import evaluating, sandbox
from optim.data.checks import as_count
from optim.data.rows import Streamed
from optim.leaves import FIXED, Layout, Tree, to_numpy
from optim.problems.base import Function, Problem
from optim.problems.objective import Objective
from optim.result import Result
from optim.run.base import Point, Run

Monitor = Problem | Callable[[Tree], Any]
_TAKEN_NAMES = {"step", "passes", "time", "value", "grad_norm", "x", "validation"}


class Observers:
    """A problem among them is evaluated as the run is, eagerly or compiled. A function is called as it is."""

    def __init__(
        self,
        monitor: dict[str, Monitor] | None,
        validation: Monitor | None,
        patience: int | None,
        callback: Callable[[Result], object] | None,
        x0: Tree,
    ) -> None:
        if monitor is not None and not (isinstance(monitor, dict) and all(map(callable, monitor.values()))):
            raise TypeError("monitor must be a dict from names to functions of x")
        self.monitor = monitor or {}
        if self.monitor and (taken := _TAKEN_NAMES & self.monitor.keys()):
            raise ValueError(f"the history already uses the name {min(taken)!r}; give the monitor another")
        if callback is not None and not callable(callback):
            raise TypeError("callback must be a function of the result so far")
        if validation is not None and not callable(validation):
            raise TypeError(f"validation must be a problem or a function of x, not a {type(validation).__name__}")
        if patience is not None and validation is None:
            raise ValueError("patience counts records without progress on validation, so give validation too")
        self.patience = None if patience is None else as_count("patience", patience)
        self.callback = callback
        watched = self.monitor if validation is None else self.monitor | {"validation": validation}
        self.objectives = {name: _held_out(name, f, x0) for name, f in watched.items() if isinstance(f, Problem)}
        self.has_functions = callback is not None or len(watched) > len(self.objectives)
        self.validation = self.objectives.get("validation")
        if validation is not None and self.validation is None:
            self.validation = _held_out("validation", Function(partial(_score, validation)), x0)

    def __bool__(self) -> bool:
        return bool(self.monitor or self.validation or self.callback)

    def prepare(self, run: Run) -> None:
        """Check the problems among them, and refuse rows that they would misread."""
        for objective in filter(None, [self.validation, *self.objectives.values()]):
            objective.seed = run.plan.seed
            objective.layout.confine(run.objective.layout.limits)
        for name, objective in self.objectives.items():
            problem, layout = objective.problem, objective.layout
            objective.problem = problem.in_blocks(layout, problem.survey(layout))
            for ours, theirs in zip(run.source.columns or run.objective.problem.columns, problem.columns):
                if ours and theirs and ours != theirs and set(ours) == set(theirs):
                    raise ValueError(f"{name} has the columns {theirs}; put them in the order {ours}")

    def refresh(self) -> None:
        """Workers keep a function as it was when they first saw it, and a callback may have changed it."""
        for objective in self.objectives.values():
            objective.use_jit(objective.jit)

    def look(self, run: Run, point: Point) -> dict[str, Any]:
        """What the validation and the monitors give at a point, with every module in evaluation mode."""
        seen: dict[str, Any] = {}
        for name, objective in (self.objectives | ({"validation": self.validation} if self.validation else {})).items():
            if run.objective.jit and not objective.jit and name in self.objectives:
                _compile(objective, run.objective.jit)
            objective.cells = point.cells
            seen[name] = float(objective.value(point.x) + objective.kink(point.x))
        for name in self.monitor:
            if name not in seen:
                with sandbox((run.plan.seed, FIXED)) as box, evaluating():
                    value = self.monitor[name](run.objective.unflatten(point.x, point.cells))
                box.commit()  # as a callback may, it can keep notes in States of its own
                seen[name] = np.array(to_numpy(value)) if isinstance(value, mg.Tensor | np.ndarray) else value
        return seen


def _held_out(name: str, problem: Problem, x0: Tree) -> Objective:
    objective = Objective(problem, x0)
    if isinstance(objective.problem.rows, Streamed):
        raise ValueError(f"{name} needs fixed rows; put a sample of the stream in a FiniteSum")
    objective.layout.evaluates = True
    return objective


def _compile(objective: Objective, jit: bool | str) -> None:
    """As the run is compiled, but a loss that cannot be traced is no error here."""
    try:
        if jit is True:
            objective.terms.check(objective.problem.example(()), strict=False)
    except mg.TraceError:
        jit = "auto"
    objective.use_jit(jit)


def _score(f: Callable[[Tree], Any], x: Tree) -> np.ndarray:
    """f of the point in the form of a result's x, so that it may be any Python."""
    layout = Layout(x)
    score = f(layout.tree(layout.start))
    if score is None or isinstance(score, tuple | list | dict | str) or np.size(score) != 1:
        raise ValueError(f"validation must return one number, the lower the better, not {score!r}")
    return to_numpy(score).astype(np.float64)
