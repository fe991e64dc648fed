"""What `minimize` returns."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.leaves import Tree
from optim.run.plots import plot_result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Makers = dict[str, Callable[["Result"], Any]]  # for each field that is made when it is first read, how


class ConvergenceWarning(RuntimeWarning, UserWarning):
    """A run diverged, or ended before it met its tolerance."""


def _none() -> Any:
    """A default of None that is no attribute of the class, where it would hide a field that is still to be made."""
    return field(default_factory=lambda: None)


@dataclass(repr=False, eq=False)
class Result:
    """The outcome of a run.

    x          the answer, a tree like x0: the last iterate, an average, or the best on validation
    value      the objective at x, penalty included; for a stream, the running loss
    grad_norm  the norm of the full (proximal) gradient at x; NaN for a stream. Where the run had no need of it, it is
               computed when it is first read, and is NaN if the problem has changed since
    status     "converged", "budget", "stalled", "stopped" or "diverged" ("running" inside a callback)
    success    false after divergence, and where a positive `tol` was not met
    history    arrays by name, with one entry for each recorded step
    last       the last iterate
    backend    "numba" or "numpy"; `backend_reason` says why
    method     the method, with its step size filled in
    state      what `minimize(..., state=)` needs to continue a first-order method
    """

    x: Tree
    value: float
    grad_norm: float
    steps: int
    epochs: float
    status: str
    success: bool
    message: str
    history: dict[str, np.ndarray] = field(default_factory=dict)
    last: Tree = _none()
    backend: str = "numpy"
    method: Any = None
    state: Any = _none()
    # What `compare` and `confidence_interval` read.
    problem: Any = None
    x0: Tree = _none()
    batch_size: int | None = None
    sampling: str = "replace"
    scaling: Tree = _none()
    averaged_steps: int = field(default_factory=int)
    backend_reason: str = ""
    trail: list[np.ndarray] = field(default_factory=list)  # some flat iterates, where the history has no "x"

    @classmethod
    def deferring(cls, known: dict[str, Any], makers: Makers) -> "Result":
        """A result whose other fields are made when they are first read, since most are never."""
        result = cls.__new__(cls)
        vars(result).update(known, _makers=makers)
        return result

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"a Result has no attribute {name!r}")
        maker = vars(self).get("_makers", {}).get(name)
        default: Any = self.__dataclass_fields__[name].default_factory
        value = vars(self)[name] = maker(self) if maker else default()
        return value

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the history, and return the matplotlib axes."""
        return plot_result(self, ax)

    def plot_path(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the recorded iterates on the objective's contours, and return the matplotlib axes.

        With more than two variables, the plane is that of the path's two main directions. It takes 625 passes.
        """
        from optim.pictures import plot_paths

        return plot_paths({None: self}, ax)

    def animate(self, path: str | os.PathLike[str]) -> Path:
        """Write a GIF file in which the path of `plot_path` grows."""
        from optim.pictures import animate_paths

        return animate_paths({None: self}, path)

    def __repr__(self) -> str:
        with np.printoptions(threshold=8, edgeitems=3, precision=6):
            x = " ".join(repr(self.x).split())
        lines = {
            "status": f"{self.status} (success={self.success})",
            "message": self.message,
            "method": f"{self.method!r} on {self.backend}",
            "steps": f"{self.steps:,} ({self.epochs:,.4g} epochs)",
            "value": f"{self.value:.10g}",
            "grad_norm": f"{self.grad_norm:.3g}",
            "x": x if len(x) <= 200 else x[:197] + "...",
        }
        return "\n".join(["Result", *(f"{name:>11}: {text}" for name, text in lines.items())])

    def __getstate__(self) -> dict[str, Any]:
        """A pickled result does not carry the data along."""
        state = vars(self) | {entry.name: getattr(self, entry.name) for entry in fields(self)}
        state.pop("_makers", None)
        return state | {"problem": None, "trail": []}

    def __copy__(self) -> "Result":
        return self.deferring(vars(self), vars(self).get("_makers", {}))
