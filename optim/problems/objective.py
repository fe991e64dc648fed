"""Full passes over a problem: its value, gradient and curvature as functions of one flat float64 vector."""

import copy
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.extend import by_name
from optim.leaves import FIXED, Layout, Leaves
from optim.penalties import Penalty
from optim.problems.base import Load, as_problem
from optim.problems.terms import Terms

_HESSIAN_NUMBERS = 2**18  # rows × parameters in one block of a Hessian, whose sweep carries every direction at once
_ACTIVATIONS = 2**21  # numbers that the loss may compute on one block, unless x itself is larger


class Objective:
    """A problem on the flat vector of the parameters of `x0`.

    Value, gradient and curvature are those of the smooth part: the data term and any L2 penalty.
    What is left, an L1 penalty or a constraint, is in `kink` and `prox`. `passes` counts derivative passes.
    Every pass sees the same random draws, those of `seed`, and States that hold `cells`; what it writes is dropped.

    >>> objective = Objective(lambda x: x["a"] ** 2 * x["b"], {"a": 3.0, "b": 1.0})
    >>> objective.value_and_grad(np.array([3.0, 1.0]))
    (9.0, array([6., 9.]))
    """

    def __init__(self, problem: Any, x0: Any, jit: bool = False) -> None:
        self.problem = as_problem(problem)
        self.layout = Layout(x0)
        self.problem.check(self.layout.build(self.layout.start))
        self.penalty = self.problem.penalty or Penalty()
        self.layout.confine(self.problem.limits(self.layout))
        self.size, self.eps = self.layout.size, self.layout.eps
        self.passes, self.seed, self.load = 0, 0, Load()
        self.rows: int | None = None  # in a block, if that is fewer than the problem's own
        self.cells: Leaves | None = None
        # The penalized leaves come first, so they are a prefix of the vector.
        penalized = self.problem.penalized(self.layout.start)
        self._penalized = slice(sum(leaf.size for leaf in penalized))
        if self.problem.penalty:
            self.penalty.check(penalized)
        self.use_jit(jit)

    def try_loss(self, v: np.ndarray, head: Any = ()) -> None:
        """Check the loss at v, and cut later passes into blocks whose activations take little memory."""
        trial = lambda: self.problem.try_loss(partial(self.layout.trial_points, v), head)
        name, shapes = self.problem.name_on(self.layout), tuple(leaf.shape for leaf in self.layout.start)
        self.load = trial() if name is None else by_name(("load", name, shapes), trial)
        if self.load.numbers and not self.problem.is_linear:
            self.rows = 32 * max(int(max(_ACTIVATIONS, self.size) / self.load.numbers / 32), 1)

    def use_jit(self, jit: bool | str) -> None:
        """Compile the passes from now on, as the loss now is, or run them eagerly. "auto" may fall back."""
        self.jit, self.terms = jit, self._terms(bool(jit))

    def _terms(self, jit: bool) -> Terms:
        return self.problem.terms(self.layout, mg.jit if jit else lambda f: f)

    def flatten(self, x: Any) -> np.ndarray:
        return self.layout.join(self.layout.leaves(x))

    def unflatten(self, v: np.ndarray, cells: Leaves | None = None) -> Any:
        return self.layout.tree(self.layout.split(v), cells)

    def value(self, v: np.ndarray) -> float:
        (value,) = self._mean("value", self.layout.split(v))
        return float(value) + self.ridge(v)

    def value_and_grad(self, v: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = self.data_term(self.layout.split(v))
        flat = self._add_ridge(self.layout.join(grad), v)
        if self.layout.limits and np.isinf(flat).any():
            # An infinite slope, like that of √x at 0, holds x against its bound no better than a steep one.
            is_held = np.isinf(flat) & (self.layout.inside(v - flat) == v)
            flat[is_held] = np.sign(flat[is_held]) * np.abs(flat[~is_held]).max(initial=1.0)
        return value + self.ridge(v), flat

    def data_term(self, x: Leaves, step: int = FIXED) -> tuple[float, Leaves]:
        """The mean loss and its gradient, without any penalty, and with the draws of a step if one is given."""
        self.passes += 1
        value, *grad = self._mean("value_and_grad", x, step=step)
        return float(value), grad

    def hvp(self, v: np.ndarray, u: np.ndarray) -> np.ndarray:
        self.passes += 1
        product = self._mean("hvp", self.layout.split(v), self.layout.split(u))
        return self._add_ridge(self.layout.join(product), u)

    def hessian(self, v: np.ndarray) -> np.ndarray:
        self.passes += 1
        rows = None if self.terms.draws else max(1, _HESSIAN_NUMBERS // self.size)  # other blocks get other draws
        (hessian,) = self._mean("hessian", v, rows=rows)
        diagonal = np.arange(self._penalized.stop)
        hessian[diagonal, diagonal] += self.penalty.l2
        return hessian

    def kink(self, v: np.ndarray) -> float:
        """The value of the part of the penalty that is not smooth."""
        if self.penalty.is_separable:
            return float(np.einsum("i,i", self.l1, np.abs(v))) if self.penalty.has_l1 else 0.0
        with np.errstate(all="ignore"):
            return float(self.penalty.value(self.problem.penalized(self.layout.split(v, np.float64)))) - self.ridge(v)

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        if self.penalty.smooth:
            return v
        if self.penalty.is_box:
            return self.layout.inside(v)
        with np.errstate(all="ignore"):
            leaves = self.problem.constrained(self.layout.split(v, np.float64))
            moved = self.layout.join(self.penalty.prox(leaves, step))
        return self.layout.inside(np.concatenate([moved, v[moved.size :]]))

    def strengths(self, strength: float | np.ndarray) -> np.ndarray:
        """A penalty's strength for each entry of x. An intercept, which comes last, has none."""
        if isinstance(strength, np.ndarray):
            leaves = self.problem.penalized(self.layout.start)
            strength = self.layout.join([np.broadcast_to(strength, leaf.shape) for leaf in leaves])
        flat = np.zeros(self.size)
        flat[self._penalized] = strength
        return flat

    @cached_property
    def l1(self) -> np.ndarray:
        return self.strengths(self.penalty.l1)

    @cached_property
    def l2(self) -> np.ndarray:
        return self.strengths(self.penalty.l2)

    def residual(self, v: np.ndarray, grad: np.ndarray, step: float = 1.0) -> np.ndarray:
        """∇f or, with a kink or a wall, (v − prox(v − step·∇f))/step. It is zero at an optimum."""
        if self.penalty.smooth:
            return grad
        if self.penalty.is_box and (limits := self.layout.limits):
            return np.clip(grad, (v - limits[1]) / step, (v - limits[0]) / step)
        moved = v - step * grad
        return grad + (moved - self.prox(moved, step)) / step  # written so that a large v cannot swallow the gradient

    @np.errstate(all="ignore")
    def grad_norm(self, v: np.ndarray, grad: np.ndarray) -> float:
        return math.sqrt(_squared_norm(self.residual(v, grad)))

    def diagonal(self, v: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """The size of the curvature in each variable or, where that would be dear, in all alike. It counts no pass."""
        eager = copy.copy(self)
        eager.use_jit(False)
        return np.abs(self.problem.diagonal(eager, v, grad))

    def _mean(self, term: str, *args: Any, rows: int | None = None, step: int = FIXED) -> list[np.ndarray]:
        rows = min(filter(None, (rows, self.rows)), default=None)
        add_up = lambda terms: self.problem.reduce(terms, term, self.cells, *args, rows=rows, key=(self.seed, step))
        return [np.divide(part, self.problem.n, out=np.asarray(part)) for part in self.full_pass(add_up)]

    def full_pass(self, add_up: Callable[[Terms], Any]) -> Any:
        """add_up(terms), with eager terms if compiled ones fail and may be given up."""
        with np.errstate(all="ignore"), mg.no_grad():  # callers judge for themselves what is not finite
            try:
                return add_up(self.terms)
            except Exception:
                if self.jit != "auto":
                    raise
                sums = add_up(self._terms(False))  # a real fault recurs
                self.use_jit(False)
                return sums

    def ridge(self, v: np.ndarray) -> float:
        """The value of the L2 penalty."""
        w = v[self._penalized]
        with np.errstate(all="ignore"):
            return self.penalty.l2 / 2 * _squared_norm(w) if self.penalty.l2 else 0.0

    def _add_ridge(self, grad: np.ndarray, v: np.ndarray) -> np.ndarray:
        if self.penalty.l2:
            grad[self._penalized] += self.penalty.l2 * v[self._penalized]
        return grad


def _squared_norm(v: np.ndarray) -> float:
    """Not by BLAS: that would wake NumPy's threads, which then spin against SciPy's inside the compiled loop."""
    return float(np.einsum("i,i", v, v))
