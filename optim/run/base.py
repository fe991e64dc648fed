"""What the driver needs from a run, and the simplest run: that of a line-search method."""

import math
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from optim.methods.search.base import Search
from optim.methods.search.dilation import MAX_SIZE, Dilation, has_crossed_kink
from optim.penalties import Constraint
from optim.problems.objective import Objective

_BOTTOMLESS = -1e200  # a line search that gets this low would go on until f overflows


class Point(NamedTuple):
    """A flat x with its objective, penalty included, and the norm of its (proximal) gradient."""

    x: np.ndarray
    value: float
    grad_norm: float
    grad: Any = None  # of the smooth part, where it is known


class Run(ABC):
    """A method under way. Looking at it never changes the steps that follow."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.steps = 0
        self.ended: str | None = None  # the status, once no further step can be taken
        self.is_torn = False  # whether an error has left it in the middle of a step

    @abstractmethod
    def advance(self, count: int) -> None:
        """Take up to `count` steps. Ctrl-C leaves the run between two steps."""

    @abstractmethod
    def answer(self) -> np.ndarray:
        """The point that the method would return now."""

    @abstractmethod
    def measure(self) -> Point:
        """The answer, evaluated."""

    @abstractmethod
    def passes(self) -> float:
        """The row gradients that the method has asked for, over the number of rows."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """A tree from which `restore` continues exactly."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any]) -> None: ...

    def iterate(self) -> np.ndarray:
        return self.answer()

    def escape(self) -> bool:
        """Where the gradient vanishes, take a step if the method can tell that this is no minimum."""
        return False

    def persevere(self) -> bool:
        """After a stall short of the optimum, find another way to go on, if there is one."""
        return False

    def is_at_kink(self) -> bool:
        """Whether the method has found a minimum at which the gradient does not vanish."""
        return False

    def refresh(self) -> None:
        """Told that a callback may have changed what the functions close over."""
        self.objective.use_jit(self.objective.jit)

    def reconsider(self, point: Point) -> bool:
        """Whether a callback has changed the objective since this point was measured."""
        return not np.array_equal(self.objective.value_and_grad(point.x)[1], point.grad)

    def last_finite(self) -> Point:
        """After divergence, the last iterate that was finite, evaluated."""
        return self.measure()

    def recorded(self) -> None:  # noqa: B027
        """Told that the latest measurement has gone into the history."""

    def details(self) -> dict[str, Any]:
        """The fields of a `Result` that only some runs have."""
        return {}


class SearchRun(Run):
    """A method that Python drives. Only its objective may be compiled, by `compile` after `eager_passes` passes."""

    def __init__(
        self,
        objective: Objective,
        method: Search,
        start: np.ndarray,
        compile: Callable[[], None],
        eager_passes: float,
        chosen: bool,
    ) -> None:
        super().__init__(objective)
        self.may_dilate = chosen and objective.size <= MAX_SIZE and not isinstance(objective.penalty, Constraint)
        self.first_method, self.compile, self.eager_passes = method, compile, eager_passes
        self._compile_if_due()
        self._move(method.start(objective, start), 0)

    def _compile_if_due(self) -> None:
        if self.objective.passes >= self.eager_passes:
            self.eager_passes = math.inf
            self.compile()

    def _move(self, state: dict[str, Any], steps: int) -> None:
        with uninterrupted():
            self.method = Dilation() if "walker" in state else self.first_method
            self.state, self.steps, self._passes = state, steps, self.objective.passes
            self.ended = "diverged" if state["value"] < _BOTTOMLESS else "stalled" if state["stalled"] else None

    def advance(self, count: int) -> None:
        self._compile_if_due()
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

    def is_at_kink(self) -> bool:
        return self.state.get("settled", False)

    def reconsider(self, point: Point) -> bool:
        if changed := super().reconsider(point):
            self._move(self.first_method.start(self.objective, point.x), self.steps)
        self.objective.passes = self._passes
        return changed

    def answer(self) -> np.ndarray:
        return self.state["x"]

    def measure(self) -> Point:
        state, objective = self.state, self.objective
        if (grad_norm := self.method.own_norm(state)) is None:
            grad_norm = objective.grad_norm(state["x"], state["grad"])
        return Point(state["x"], state["value"] + objective.kink(state["x"]), float(grad_norm), state["grad"])

    def passes(self) -> float:
        return self._passes

    def snapshot(self) -> dict[str, Any]:
        return {"steps": self.steps, "passes": self._passes, "state": self.state}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.objective.passes = snapshot["passes"]
        self._move(snapshot["state"], snapshot["steps"])


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the end of a short block, so that it never finds a state half written."""
    if threading.current_thread() is not threading.main_thread():  # only that thread gets signals
        yield
        return
    pressed = []
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pressed:
            signal.raise_signal(signal.SIGINT)
