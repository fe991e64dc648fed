"""What the loop of `minimize` needs from a method that is under way."""

import math
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from optim.data.sources import Source
from optim.leaves import Leaves
from optim.problems.objective import Objective
from optim.result import Makers
from optim.run.plan import Plan


class Point(NamedTuple):
    """A flat x with its objective, penalty included, and the norm of its (proximal) gradient."""

    x: np.ndarray
    value: float
    grad_norm: float
    cells: Leaves | None = None  # the values of the States in x, unless they are those of x0
    grad: np.ndarray | None = None  # of the smooth part, where it is known
    has_gradient: bool = True  # if not, `grad_norm` is NaN, and that is no fault
    is_exact: bool = True  # if not, `value` is the mean loss of the last steps, or NaN before the first


@np.errstate(all="ignore")
def evaluated(objective: Objective, x: np.ndarray, cells: Leaves | None, with_gradient: bool) -> Point:
    """The point x, by a full pass."""
    objective.cells = cells
    if not with_gradient:
        return Point(x, float(objective.value(x) + objective.kink(x)), math.nan, cells, has_gradient=False)
    value, grad = objective.value_and_grad(x)
    return Point(x, float(value + objective.kink(x)), float(objective.grad_norm(x, grad)), cells, grad)


class Run(ABC):
    """A method under way. Looking at it never changes the steps that follow."""

    knows_point = False  # whether every step evaluates the objective anyway
    steps = 0
    first_k = 0  # the steps of earlier runs that it continues
    is_one_of_many = False  # whether it belongs to a series of short calls
    seconds = 0.0  # spent on steps, and not on looking at them
    ended: str | None = None  # the status, once no further step can be taken
    is_torn = False  # whether an error has left it in the middle of a step
    measured: tuple[int, Point] | None = None  # the latest point, and its step
    _has_statistics: np.ndarray | None = None  # the x for which they were last estimated

    def __init__(self, objective: Objective, plan: Plan, source: Source) -> None:
        self.objective = objective
        self.plan = plan
        self.source = source
        self.problem = objective.problem  # as the user gave it; the objective's may have other blocks

    @abstractmethod
    def advance(self, count: int) -> None:
        """Take up to `count` steps. Ctrl-C leaves the run between two steps."""

    @abstractmethod
    def answer(self) -> np.ndarray:
        """The point that the method would return now."""

    @abstractmethod
    def measure(self) -> Point:
        """The answer, evaluated as well as the history needs it."""

    @abstractmethod
    def passes(self) -> float:
        """The row gradients that the method has asked for, over the number of rows."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """A tree from which `restore` continues exactly."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any]) -> None: ...

    def is_measured(self) -> bool:
        return self.measured is not None and self.measured[0] == self.steps

    def point(self, with_statistics: bool = False) -> Point:
        """`measure`, once a step. For `with_statistics`, see statistics.py."""
        if self.measured is None or self.measured[0] != self.steps:
            self.measured = self.steps, self.measure()
        point = self.measured[1]
        if with_statistics and point.cells and self._has_statistics is not point.x:
            point = self.with_statistics(point)
            self.measured = self.steps, point
            self._has_statistics = point.x
        return point

    def with_statistics(self, point: Point) -> Point:
        return point

    def first_loss(self) -> float:
        """The loss of the first batch at x0, if the steps have kept it."""
        return math.nan

    def epochs(self) -> float:
        return self.steps / self.plan.epoch

    def begin(self) -> None:  # noqa: B027
        """Do what comes before the first step, now that the backend is chosen."""

    def compile(self, jit: bool | str) -> None:
        """Compile the steps as the functions now are, or go back to eager ones. It may raise TraceError."""
        if jit:
            objective = self.objective
            terms = objective.problem.terms(objective.layout, lambda f: f)
            terms.check(objective.problem.example(self.source.head()), strict=jit == "auto")

    def repays_compiling_whole(self) -> bool:
        """Whether calls like this one have been many enough for a program of their own."""
        return False

    def finish_at_once(self) -> tuple[Point, Callable[[], dict[str, np.ndarray]]] | None:
        """The converged answer and the maker of its history, if one compiled call gives them."""
        return None

    def cells(self) -> Leaves | None:  # noqa: B027
        """A copy of what the States in x hold now, if the run carries any."""

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.answer()).all())

    def iterate(self) -> np.ndarray:
        return self.answer()

    def is_at_kink(self) -> bool:
        """Whether the method has found a minimum at which the gradient does not vanish."""
        return False

    def reconsider(self) -> bool:
        """Whether a callback has changed the objective since the point was measured. If so, take that in."""
        point = self.point()
        if changed := not np.array_equal(self.objective.value_and_grad(point.x)[1], point.grad):  # type: ignore[arg-type]
            self.measured = None
        return changed

    def last_finite(self) -> Point:
        """After divergence, the last iterate that was finite, evaluated."""
        return self.measure()

    def recorded(self) -> None:  # noqa: B027
        """Told that the latest measurement has gone into the history."""

    def details(self, is_final: bool) -> Makers:
        """How to make the fields of a `Result` that depend on the kind of run, which may go on unless `is_final`."""
        layout, x = self.objective.layout, self.iterate()
        return {"last": lambda _: layout.tree(layout.split(x))}


class uninterrupted:
    """Put Ctrl-C off until the end of a short block, so that it never finds a state half written."""

    is_needed = True
    _previous: Any = None  # the handler
    _was_pressed = False

    def __init__(self, is_needed: bool = True) -> None:
        self.is_needed = is_needed

    def __enter__(self) -> None:
        if self.is_needed and threading.current_thread() is threading.main_thread():  # only that thread gets signals
            self._previous = signal.signal(signal.SIGINT, self._note)

    def _note(self, *signal_and_frame: object) -> None:
        self._was_pressed = True

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)
        if self._was_pressed:
            signal.raise_signal(signal.SIGINT)
