"""The one place that gives a run its status, and says why."""

import math

import numpy as np

from optim.data.rows import Streamed
from optim.methods import Method, Rule
from optim.methods.search import stopping
from optim.methods.search.state import Iterate, evaluate
from optim.problems.objective import Objective
from optim.run.base import Point
from optim.run.history import History, is_on

BLOWN_UP = 100  # a run that ends this many times above its start has diverged, even if nothing has overflowed
BEYOND_DOUBT = 1e20  # the same, where a rise may be innocent
_FALL = 100  # times the precision: a gradient that has fallen to this share of the first is as good as small
_DOMAIN = "left the function's domain: the objective or its gradient is NaN there. mg.detect_anomaly() names the op"


class Judge:
    """Judges points against the tolerance, and against `first`, the point at step 0."""

    def __init__(self, history: History) -> None:
        self.history, self.run, self.plan = history, history.run, history.run.plan
        self.problem, self.tol = self.run.objective.problem, self.plan.tol
        self.is_stream = isinstance(self.problem.rows, Streamed)
        self.called_back = False  # whether the objective may have changed since the last verdict

    @property
    def first(self) -> Point | None:
        return self.history.first

    def status(self) -> str | None:
        """The status if the run ends at this step."""
        run, plan = self.run, self.plan
        if self.history.is_out_of_patience():
            return "stopped"
        is_last, is_check = run.steps >= plan.steps or run.ended is not None, is_on(self.history.checks, run.steps)
        if not (is_last or (is_check and self.tol)):
            return "diverged" if is_check and not run.is_finite() else None
        if not self.is_finite(run.point()):
            return "diverged"
        # A search tests every point by itself, but may need one more attempt than its budget allows to be sure.
        is_tested = run.knows_point and run.steps < plan.steps
        status = run.ended if is_tested or not self.has_converged(run.point()) else "converged"
        if status in ("converged", "stalled") and self.called_back:
            self.called_back = False
            if run.reconsider():
                return self.status()
        return status or ("budget" if is_last else None)

    def final(self, status: str) -> str:
        """The status, once the last point has been looked at."""
        return "diverged" if status not in ("converged", "diverged") and self.has_blown_up(self.run.point()) else status

    def is_finite(self, point: Point) -> bool:
        has_slope = not point.has_gradient or math.isfinite(point.grad_norm)
        is_finite = has_slope and math.isfinite(point.value) and bool(np.isfinite(point.x).all())
        return is_finite and not self._is_at_pole(point)

    def _is_at_pole(self, point: Point) -> bool:
        """Towards an edge like that of √x the slope grows without bound, and a search would creep on for ever."""
        first = self.first or point
        return point.grad_norm > 1e60 * first.grad_norm > 0 and abs(point.value) <= abs(first.value)

    def has_converged(self, point: Point) -> bool:
        """The user's tolerance is taken literally. The default one only says when to apply the stopping rule."""
        if self.run.ended and self.run.knows_point and np.array_equal(point.x, self.run.answer()):
            return self.run.ended == "converged"
        is_small = self.tol > 0 and point.grad_norm <= self.tol
        if not self.tol or self.plan.has_tol or self.first is None:
            return is_small
        # In large units, rounding keeps the gradient above any fixed tolerance.
        objective = self.run.objective.uncounted()
        if not (is_small or point.grad_norm <= _FALL * objective.eps * self.first.grad_norm):
            return False
        at, first = _iterate(objective, point), _iterate(objective, self.first)
        first = first._replace(value=np.float64(self.first.value))
        return stopping.is_minimum(objective, at, first, is_small, int(self.run.steps / self.plan.epoch))

    def has_blown_up(self, point: Point) -> bool:
        # A start at the value 0 gives no unit to measure by. Added noise may rightly hold a run far above its start.
        # And a stream's value is that of the iterates, which may wander widely around a good average.
        first, method = self.first or point, self.plan.method
        is_averaged = self.is_stream and not isinstance(method, Rule)
        has_noise = not self.problem.is_exact and not self.is_stream
        if first.value == 0 or is_averaged or has_noise:
            return point.value > first.value + BEYOND_DOUBT * max(abs(first.value), 1)
        # A small start is the unit too, unless this may be the jitter of steps of fixed length around an exact fit.
        size = np.linalg.norm(first.x)
        is_proportional = isinstance(method, Method) and method.rule.is_proportional
        is_unstable = is_proportional or np.linalg.norm(point.x - first.x) > size
        is_sure = not self.is_stream or len(self.run.source.head()[0]) >= 32
        least = min(1e-3 * np.nan_to_num(first.grad_norm) * size, 1) if is_unstable and is_sure else 1
        return point.value > first.value + BLOWN_UP * max(abs(first.value), least)

    def is_success(self, status: str, point: Point) -> bool:
        met_tol = not self.tol or status == "converged" or self.has_converged(point)
        return status != "diverged" and met_tol and self.is_finite(point)

    def explain(self, status: str, point: Point) -> str:
        steps = self.run.steps
        if status == "diverged":
            return self._explain_divergence()
        if status == "converged":
            if self.run.is_at_kink():
                return f"Converged at step {steps}, at a kink: the gradient is not 0, but no step lowers the value."
            return converged_message(point, self.tol, steps)
        if status == "running":
            return f"At step {steps}."
        if status == "stalled" and self._is_at_edge(point):
            message = f"Stalled at step {steps}: the way down {_DOMAIN}."
        elif status == "stalled":
            message = f"Stalled at step {steps}: rounding, bad scaling or a kink prevents progress."
        elif status == "budget":
            message = f"The stream ended at step {steps}." if self.run.ended else f"Used the budget of {steps} steps."
        elif self.history.is_out_of_patience():
            message = f"Stopped early at step {steps}: the value on validation has stopped falling."
        else:
            message = f"Stopped on request at step {steps}."
        if self.tol and not self.has_converged(point):
            large = f"above tol={self.tol:.3g}" if not point.grad_norm <= self.tol else "large in this problem's units"
            message += f" It did not converge: the gradient norm is {point.grad_norm:.3g}, {large}."
        return message

    def _is_at_edge(self, point: Point) -> bool:
        if point.grad is None or self.first is None:
            return False
        nudge = 1e-6 * np.maximum(np.abs(point.x), np.abs(self.first.x)) * np.sign(point.grad)
        return math.isnan(evaluate(self.run.objective, self.run.objective.inside(point.x - nudge)).value)

    def _explain_divergence(self) -> str:
        if self.first is None:
            return "Diverged at once: the objective or its gradient is not finite at x0. Start inside its domain."
        last = self.run.last_finite()
        is_undefined = math.isnan(last.value) or (last.value <= self.first.value and not math.isfinite(last.grad_norm))
        is_near = not last.value < -1e100 and np.abs(last.x).max() < 1e6 * (1 + np.abs(self.first.x).max())
        if is_near and (is_undefined or self._is_at_pole(last)):
            return f"Diverged by step {self.run.steps}: x {_DOMAIN}. A Box, or other variables, would keep x inside."
        if self.run.knows_point:
            return f"Diverged by step {self.run.steps}: the objective seems to be unbounded below."
        rates = self.plan.method.rule.schedules or [self.plan.method.rule.lr]
        size = ", ".join(f"{float(lr(0)):g} at first" if callable(lr) else f"{lr:g}" for lr in rates)
        return (
            f"Diverged by step {self.run.steps}: the step size (lr={size}) is too large for this problem; "
            "try a smaller one. x is the last finite point recorded."
        )


def converged_message(point: Point, tol: float, steps: int) -> str:
    limit = f"below tol={tol:.3g}" if point.grad_norm <= tol else "down to rounding"
    return f"Converged: the gradient norm is {limit} at step {steps}."


def _iterate(objective: Objective, point: Point) -> Iterate:
    if point.grad is None:  # as in a checkpoint
        return evaluate(objective, point.x)
    return Iterate(point.x, point.value - objective.kink(point.x), point.grad)
