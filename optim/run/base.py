"""What the loop of `minimize` needs from a method that is under way."""

import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from optim.data.sources import Source
from optim.problems.objective import Objective
from optim.run.plan import Plan


class Point(NamedTuple):
    """A flat x with its objective, penalty included, and the norm of its (proximal) gradient."""

    x: np.ndarray
    value: float
    grad_norm: float
    cells: Any = None  # the values of the States in x, unless they are those of x0
    grad: Any = None  # of the smooth part, where it is known
    is_decrement: bool = False  # whether `grad_norm` is the Newton decrement instead


class Run(ABC):
    """A method under way. Looking at it never changes the steps that follow."""

    knows_point = False  # whether every step evaluates the objective anyway

    def __init__(self, objective: Objective, plan: Plan, source: Source) -> None:
        self.objective, self.plan, self.source = objective, plan, source
        self.steps, self.first_k = 0, 0  # its own steps, and those of earlier runs that it continues
        self.seconds = 0.0  # spent on steps, and not on looking at them
        self.ended: str | None = None  # the status, once no further step can be taken
        self.is_torn = False  # whether an error has left it in the middle of a step
        self.measured: tuple[int, Point] | None = None
        self.measuring_seconds = math.inf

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

    def point(self, patient: bool = True) -> Point:
        """`measure`, once a step. Unless we are `patient`, a long pass is left out and the value is unknown."""
        if self.measured is None or self.measured[0] != self.steps:
            if not (patient or self.knows_point or self.measuring_seconds < 0.3):
                return Point(self.answer(), math.nan, math.nan, self.cells())
            began = time.monotonic()
            self.measured = self.steps, self.measure()
            self.measuring_seconds = time.monotonic() - began
        return self.measured[1]

    def begin(self) -> None:  # noqa: B027
        """Do what comes before the first step, now that the backend is chosen."""

    def compile(self, jit: bool | str, check: Callable[[], None]) -> None:
        """Compile the steps as the functions now are, or go back to eager ones. `check()` vets the loss for that."""
        if jit:
            check()

    def cells(self) -> Any:  # noqa: B027
        """A copy of what the States in x hold now, if the run carries any."""

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.answer()).all())

    def iterate(self) -> np.ndarray:
        return self.answer()

    def escape(self) -> bool:
        """Where the gradient vanishes, take a step if the method can tell that this is no minimum."""
        return False

    def persevere(self) -> bool:
        """After a stall short of the optimum, find another way to go on, if there is one."""
        return False

    def has_more_to_gain(self) -> bool:
        """Whether the method knows of a better point, however small the gradient."""
        return False

    def is_at_kink(self) -> bool:
        """Whether the method has found a minimum at which the gradient does not vanish."""
        return False

    def reconsider(self) -> bool:
        """Whether a callback has changed the objective since the point was measured. If so, take that in."""
        point = self.point()
        if changed := not np.array_equal(self.objective.value_and_grad(point.x)[1], point.grad):
            self.measured = None
        return changed

    def last_finite(self) -> Point:
        """After divergence, the last iterate that was finite, evaluated."""
        return self.measure()

    def recorded(self) -> None:  # noqa: B027
        """Told that the latest measurement has gone into the history."""

    def details(self) -> dict[str, Any]:
        """The fields of a `Result` that only some runs have."""
        return {}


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
