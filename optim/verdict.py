"""Whether a run has converged or diverged, and how to say so."""

import math

import numpy as np

from optim.methods.base import Rule
from optim.plan import Plan
from optim.problems import Noisy, Stream
from optim.runs.base import Point, Run, SearchRun

BLOWN_UP = 100  # a run that ends this many times above its start has diverged, even if nothing has overflowed
BEYOND_DOUBT = 1e20  # the same, where a rise may be innocent
TINY = 1e-4  # under an objective as small as this, the default tolerance shrinks with it


class Judge:
    """Judges points against the tolerance, and against `first`, the point at step 0."""

    def __init__(self, run: Run, plan: Plan) -> None:
        self.run, self.plan, self.problem = run, plan, run.objective.problem
        self.first: Point | None = None
        self.tol = self.tol_at_stall = plan.tol

    def begin(self, first: Point) -> None:
        """Fit a tolerance that the user left open to the scale of the problem."""
        self.first = first
        if self.plan.has_tol:
            return
        # In small units every gradient is small. But an objective is also small near an optimum whose value is 0,
        # and that shows in a distance to go, about value/gradient, that is negligible beside x.
        scale = max(abs(first.value), first.grad_norm)
        if scale < TINY and abs(first.value) >= 1e-6 * first.grad_norm * np.abs(first.x).max():
            self.tol = self.plan.tol * max(scale, 1e-100)
        # In large units, rounding may keep the gradient a little above the tolerance.
        rounding = 1000 * self.run.objective.eps * first.grad_norm
        self.tol_at_stall = min(max(rounding, self.plan.tol), 1000 * self.plan.tol)

    def is_finite(self, point: Point) -> bool:
        has_gradient = isinstance(self.problem, Stream) or math.isfinite(point.grad_norm)
        return has_gradient and math.isfinite(point.value) and bool(np.isfinite(point.x).all())

    def has_converged(self, point: Point) -> bool:
        return self.tol > 0 and point.grad_norm <= (self.tol_at_stall if self.run.ended == "stalled" else self.tol)

    def has_blown_up(self, point: Point) -> bool:
        # A start at the value 0 gives no unit to measure by. Added noise may rightly hold a run far above its start.
        # And a stream's value is that of the iterates, which may wander widely around a good average.
        start = self.first.value if self.first else 0.0
        is_averaged = isinstance(self.problem, Stream) and not isinstance(self.plan.method, Rule)
        is_doubtful = start == 0 or is_averaged or isinstance(self.problem, Noisy)
        return point.value > start + (BEYOND_DOUBT if is_doubtful else BLOWN_UP) * max(abs(start), 1)

    def is_success(self, status: str, point: Point) -> bool:
        met_tol = not self.tol or status == "converged" or self.has_converged(point)
        return status != "diverged" and met_tol and self.is_finite(point)

    def explain(self, status: str, point: Point, out_of_patience: bool) -> str:
        steps = self.run.steps
        if status == "diverged":
            return self._explain_divergence()
        if status == "converged":
            limit = f"below tol={self.tol:.3g}" if point.grad_norm <= self.tol else "down to rounding"
            return f"Converged: the gradient norm is {limit} at step {steps}."
        if status == "running":
            return f"At step {steps}."
        if status == "stalled":
            message = f"Stalled at step {steps}: rounding, bad scaling or a kink prevents progress."
        elif status == "budget":
            message = f"The stream ended at step {steps}." if self.run.ended else f"Used the budget of {steps} steps."
        elif out_of_patience:
            message = f"Stopped early at step {steps}: the value on validation has stopped falling."
        else:
            message = f"Stopped on request at step {steps}."
        if self.tol and not self.has_converged(point):
            message += f" It did not converge: the gradient norm is {point.grad_norm:.3g}, above tol={self.tol:.3g}."
        return message

    def _explain_divergence(self) -> str:
        if self.first is None:
            return "Diverged at once: the objective or its gradient is not finite at x0. Start inside its domain."
        if isinstance(self.run, SearchRun):
            return f"Diverged by step {self.run.steps}: the objective seems to be unbounded below."
        lr = self.plan.method.rule.lr
        size = f"{float(lr(0)):g} at first" if callable(lr) else f"{lr:g}"
        return (
            f"Diverged by step {self.run.steps}: the step size (lr={size}) is too large for this problem; "
            "try a smaller one. x is the last finite point recorded."
        )
