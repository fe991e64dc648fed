"""Full passes over a problem: its value, gradient and curvature as functions of one flat float64 vector."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.sources import Batch
from optim.leaves import FIXED, Layout, Leaves
from optim.methods.search.control import Array, Number
from optim.methods.search.flat import FlatObjective
from optim.penalties import Penalty
from optim.problems.base import Problem, as_problem
from optim.problems.lost_gradient import refuse_lost_gradient
from optim.problems.survey import Survey
from optim.problems.terms import Terms, wrap_for

_TRIAL_ROWS = 32
_HESSIAN_NUMBERS = 2**18  # rows × parameters in one block of a Hessian, whose sweep carries every direction at once


class Objective(FlatObjective):
    """A problem on the flat vector of the parameters of `x0`.

    Value, gradient and curvature are those of the smooth part: the data term and any L2 penalty.
    What is left, an L1 penalty or a constraint, is in `kink` and `prox`. `passes` counts derivative passes.
    Every pass sees the same random draws, those of `seed`, and States that hold `cells`; what it writes is dropped.

    >>> objective = Objective(lambda x: x["a"] ** 2 * x["b"], {"a": 3.0, "b": 1.0})
    >>> objective.value_and_grad(np.array([3.0, 1.0]))
    (np.float64(9.0), array([6., 9.]))
    """

    survey = Survey()
    tol = 0.0  # of the run, for a method with inner iterations

    def __init__(self, problem: Any, x0: Any, jit: bool = False) -> None:
        self.problem = as_problem(problem)
        self.layout = Layout(x0)
        self.problem.check(self.layout.build(self.layout.start))
        self.penalty = self.problem.penalty or Penalty()
        self.layout.confine(self.problem.limits(self.layout))
        self.size, self.eps, self.limits = self.layout.size, self.layout.eps, self.layout.limits
        self.row_count = self.problem.n
        self.passes, self.seed = 0, 0
        self.cells: Leaves | None = None
        self.has_l1, self.has_l2 = self.penalty.has_l1, bool(self.penalty.l2)
        self.is_separable = self.penalty.is_separable
        if self.problem.penalty:
            self.penalty.check(self.problem.penalized(self.layout.start))
        self.jit: bool | str = jit

    def use_jit(self, jit: bool | str) -> None:
        """Compile the passes from now on, or run them eagerly. "auto" runs eagerly what cannot be traced."""
        self.jit = jit
        vars(self).pop("terms", None)

    @cached_property
    def terms(self) -> Terms:
        return self.problem.terms(self.layout, wrap_for(self.jit))

    def refuse_lost_gradient(self, head: Batch = ()) -> None:
        """For a loss that was seen to take a plain number from x. A stream gives its first rows."""
        layout, total = self.layout, self.problem.total

        def on_first_rows(part: Problem) -> None:
            rows = next(part.first_blocks(head, _TRIAL_ROWS))
            loss = layout.isolated((0, FIXED))(lambda v: total(layout.build(layout.split(v)), rows))
            refuse_lost_gradient(loss, layout, layout.join(layout.start))

        self.problem.probe(on_first_rows)

    def flatten(self, x: Any) -> np.ndarray:
        return self.layout.join(self.layout.leaves(x))

    def unflatten(self, v: np.ndarray, cells: Leaves | None = None) -> Any:
        return self.layout.tree(self.layout.split(v), cells)

    def uncounted(self) -> "Objective":
        twin = copy.copy(self)
        twin.terms = self.terms
        return twin

    def value(self, v: Array) -> float:
        (value,) = self._mean("value", self.layout.split(v))
        return float(value + self.ridge(v))

    def data_term(self, x: Leaves, step: int = FIXED) -> tuple[float, Leaves]:
        """The mean loss and its gradient, without any penalty, and with the draws of a step if one is given."""
        self.passes += 1
        value, *grad = self._mean("value_and_grad", x, step=step)
        return float(value), grad

    def _value_and_grad(self, x: Array) -> tuple[Number, Array]:
        value, grad = self.data_term(self.layout.split(x))
        return np.float64(value), self.layout.join(grad)

    def _hvp(self, x: Array, u: Array) -> Array:
        self.passes += 1
        return self.layout.join(self._mean("hvp", self.layout.split(x), self.layout.split(u)))

    def _hessian(self, x: Array) -> Array:
        self.passes += 1
        rows = None if self.terms.draws else max(1, _HESSIAN_NUMBERS // self.size)  # other blocks get other draws
        return self._mean("hessian", x, rows=rows)[0]

    def _gauss_newton(self, x: Array) -> tuple[Number, Array, Array]:
        self.passes += 1
        value, grad, gram = self._mean("gauss_newton", x)
        return np.float64(value), grad, gram

    def _linearized(self, x: Array) -> tuple[Array, Array]:
        self.passes += 1
        return self.problem.linearized(self, x)  # type: ignore[attr-defined]  # only a LeastSquares is asked

    @cached_property
    def l1(self) -> Array:
        return self.strengths(self.penalty.l1)

    @cached_property
    def l2(self) -> Array:
        return self.strengths(self.penalty.l2)

    def strengths(self, strength: float | Array) -> Array:
        """A penalty's strength for each entry of x. An intercept, which comes last, has none."""
        penalized = self.problem.penalized(self.layout.start)
        if isinstance(strength, np.ndarray):
            strength = self.layout.join([np.broadcast_to(strength, leaf.shape) for leaf in penalized])
        flat = np.zeros(self.size)
        flat[: sum(leaf.size for leaf in penalized)] = strength
        return flat

    @np.errstate(all="ignore")
    def prox(self, v: Array, step: float) -> Array:
        """The proximal map of the part of the penalty that is not smooth."""
        if self.is_separable:
            return self.inside(v - np.clip(v, -step * self.l1, step * self.l1) if self.has_l1 else v)
        moved = self.layout.join(self.penalty.prox(self.problem.penalized(self.layout.split(v, np.float64)), step))
        return np.concatenate([moved, v[moved.size :]])

    # Of a penalty that is not separable, only the value and the proximal map are known.

    @np.errstate(all="ignore")
    def kink(self, x: Array) -> Number:
        if self.is_separable:
            return super().kink(x)
        penalized = self.problem.penalized(self.layout.split(x, np.float64))
        return np.float64(float(self.penalty.value(penalized))) - self.ridge(x)

    def inside(self, x: Array) -> Array:
        return super().inside(x) if self.is_separable else self.prox(x, 0.0)

    def residual(self, x: Array, grad: Array, step: float = 1.0) -> Array:
        if self.is_separable:
            return super().residual(x, grad, step)
        moved = x - step * grad
        return grad + (moved - self.prox(moved, step)) / step

    def _mean(self, term: str, *args: Any, rows: int | None = None, step: int = FIXED) -> list[np.ndarray]:
        add_up = lambda terms: self.problem.reduce(terms, term, self.cells, *args, rows=rows, key=(self.seed, step))
        return [np.divide(part, self.problem.n, out=np.asarray(part)) for part in self.full_pass(add_up)]

    def full_pass(self, add_up: Callable[[Terms], Any]) -> Any:
        with np.errstate(all="ignore"), mg.no_grad():  # callers judge for themselves what is not finite
            return add_up(self.terms)
