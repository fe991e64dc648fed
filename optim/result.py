"""What `minimize` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from optim.run.plots import plot_result


class ConvergenceWarning(RuntimeWarning, UserWarning):
    """A run diverged, or ended before it met its tolerance."""


@dataclass(repr=False, eq=False)
class Result:
    """The outcome of a run.

    x          the answer, a tree like x0: the last iterate, an average, or the best on validation
    value      the objective at x, penalty included; for a stream, the running loss
    grad_norm  the norm of the full (proximal) gradient at x; NaN for a stream
    status     "converged", "budget", "stalled", "stopped" or "diverged" ("running" inside a callback)
    success    false after divergence, and where a positive `tol` was not met
    history    arrays by name, with one entry for each recorded step
    last       the last iterate
    backend    "numba" or "numpy"; `backend_reason` says why
    method     the method, with its step size filled in
    state      what `minimize(..., state=)` needs to continue a first-order method
    """

    x: Any
    value: float
    grad_norm: float
    steps: int
    epochs: float
    status: str
    success: bool
    message: str
    history: dict[str, np.ndarray] = field(default_factory=dict)
    last: Any = None
    backend: str = "numpy"
    method: Any = None
    state: Any = None
    # What `compare` and `confidence_interval` read.
    problem: Any = None
    x0: Any = None
    batch_size: int | None = None
    sampling: str = "replace"
    scaling: Any = None
    averaged_steps: int = 0
    backend_reason: str = ""

    def plot(self, ax: Any = None) -> Any:
        """Draw the history, and return the matplotlib axes."""
        return plot_result(self, ax)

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
        return vars(self) | {"problem": None}  # a pickled result does not carry the data along
