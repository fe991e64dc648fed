"""The base of the methods that Python drives, one line search or trust region at a time.

How many evaluations such a step takes depends on their values, so it is not compiled as a
first-order update is. It works on one flat float64 vector, and only the objective is compiled.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

# Arrays and numbers only, so that a checkpoint can hold it. Every state has the point "x", its
# "value" and "grad", and "stalled", which is true once the method can make no more progress.
State = dict[str, Any]


class FlatObjective(Protocol):
    """A smooth function of `size` numbers, computed with the relative precision `eps`."""

    @property
    def size(self) -> int: ...

    @property
    def eps(self) -> float: ...

    def value_and_grad(self, v: np.ndarray, /) -> tuple[float, np.ndarray]: ...

    def hessian(self, v: np.ndarray, /) -> np.ndarray: ...

    def hvp(self, v: np.ndarray, u: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Search(ABC):
    """A full-batch method whose whole memory is its state."""

    def start(self, objective: FlatObjective, x: np.ndarray) -> State:
        """The state at x. Where the value or the gradient is not finite, it is stalled at once."""
        value, grad = objective.value_and_grad(x)
        finite = np.isfinite(value) and np.isfinite(grad).all()
        return {"x": x, "value": float(value), "grad": grad, "stalled": not finite}

    @abstractmethod
    def advance(self, objective: FlatObjective, state: State) -> State:
        """The state after one iteration. The state passed in is left as it was."""
