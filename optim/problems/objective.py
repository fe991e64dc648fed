"""Full passes over a problem: its value, gradient and curvature as functions of one flat float64 vector."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.checks import as_dense
from optim.data.chunks import Resident
from optim.leaves import Layout, Leaves, to_numpy
from optim.penalties import Penalty
from optim.problems.base import Batch, FiniteSum, LinearSum, as_problem

_HESSIAN_NUMBERS = 2**18  # rows × parameters in one block of a Hessian, whose sweep carries every direction at once


class Objective:
    """A problem on the flat vector of the parameters of `x0`.

    Value, gradient and curvature are those of the smooth part: the data term and any L2 penalty.
    What is left, an L1 penalty or a constraint, is in `kink` and `prox`. `passes` counts derivative passes.

    >>> objective = Objective(lambda x: x["a"] ** 2 * x["b"], {"a": 3.0, "b": 1.0})
    >>> objective.value_and_grad(np.array([3.0, 1.0]))
    (9.0, array([6., 9.]))
    """

    def __init__(self, problem: Any, x0: Any, jit: bool = False) -> None:
        self.problem = as_problem(problem)
        self.layout = Layout(x0)
        self.problem.check(self.layout.structure.build(self.layout.start))
        self.penalty = self.problem.penalty or Penalty()
        self.size, self.eps = self.layout.size, self.layout.eps
        self.passes = 0
        self.sweep_seconds = 1.5e-4 * (1 + len(self.layout.start))  # roughly what an eager gradient costs in Python
        # The penalized leaves come first, so they are a prefix of the vector.
        self._penalized = slice(sum(leaf.size for leaf in self.problem.penalized(self.layout.start)))
        self.use_jit(jit)

    def use_jit(self, jit: bool | str) -> None:
        """Compile the passes from now on, as the loss now is, or run them eagerly. "auto" may fall back."""
        self.jit, self.terms = jit, self._terms(bool(jit))

    def _terms(self, jit: bool) -> "Terms":
        wrap: Any = mg.jit if jit else lambda f: f
        problem = self.problem
        if isinstance(problem, LinearSum) and problem.sparse:
            return SparseTerms(problem, self.layout, wrap)
        return Terms(problem.total, self.layout, wrap)

    def pass_seconds(self) -> float:
        """A rough cost of one pass. It comes from sizes alone, so that no decision depends on the clock."""
        problem, blocks, arithmetic = self.problem, 1, 1e-8 * self.size
        if isinstance(problem, FiniteSum):
            # Each parameter meets each row, but in a sparse X only at the row's entries.
            density = problem.width / max(problem.X.shape[1], 1) if isinstance(problem, LinearSum) else 1
            arithmetic += problem.n * (1e-9 * (problem.width + 10) + 1e-10 * self.size * density)
            blocks = math.ceil(problem.n / problem.block_rows)
            if problem.chunked:  # what Dask takes to schedule a graph, and each of its tasks
                arithmetic += 0.02 + 0.002 * problem.parts
        return blocks * 1e-4 + arithmetic if self.jit else blocks * self.sweep_seconds + 2.5 * arithmetic

    def flatten(self, x: Any) -> np.ndarray:
        return self.layout.join(self.layout.leaves(x))

    def unflatten(self, v: np.ndarray) -> Any:
        return self.layout.tree(self.layout.split(v))

    def value(self, v: np.ndarray) -> float:
        (value,) = self._mean("value", self.layout.split(v))
        return float(value) + self.ridge(v)

    def value_and_grad(self, v: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = self.data_term(self.layout.split(v))
        return value + self.ridge(v), self._add_ridge(self.layout.join(grad), v)

    def data_term(self, x: Leaves) -> tuple[float, Leaves]:
        """The mean loss and its gradient, without any penalty."""
        self.passes += 1
        value, *grad = self._mean("value_and_grad", x)
        return float(value), grad

    def hvp(self, v: np.ndarray, u: np.ndarray) -> np.ndarray:
        self.passes += 1
        product = self._mean("hvp", self.layout.split(v), self.layout.split(u))
        return self._add_ridge(self.layout.join(product), u)

    def hessian(self, v: np.ndarray) -> np.ndarray:
        self.passes += 1
        (hessian,) = self._mean("hessian", v, rows=max(1, _HESSIAN_NUMBERS // self.size))
        diagonal = np.arange(self._penalized.stop)
        hessian[diagonal, diagonal] += self.penalty.l2
        return hessian

    def kink(self, v: np.ndarray) -> float:
        """The value of the L1 penalty."""
        return float(self.penalty.kink_value([v[self._penalized]]))

    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        if self.penalty.smooth:
            return v
        leaves = self.problem.penalized(self.layout.split(v, np.float64))
        return np.concatenate([self.layout.join(self.penalty.prox(leaves, step)), v[self._penalized.stop :]])

    def strengths(self, strength: float) -> np.ndarray:
        """A penalty's strength for each entry of x. An intercept, which comes last, has none."""
        return np.where(np.arange(self.size) < self._penalized.stop, float(strength), 0.0)

    def residual(self, v: np.ndarray, grad: np.ndarray, step: float = 1.0) -> np.ndarray:
        """∇f or, with a kink or a wall, (v − prox(v − step·∇f))/step. It is zero at an optimum."""
        if self.penalty.smooth:
            return grad
        moved = v - step * grad
        return grad + (moved - self.prox(moved, step)) / step  # written so that a large v cannot swallow the gradient

    @np.errstate(all="ignore")
    def grad_norm(self, v: np.ndarray, grad: np.ndarray) -> float:
        return math.sqrt(_squared_norm(self.residual(v, grad)))

    def diagonal(self, v: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """The size of the curvature in each variable or, where that would be dear, in all alike. It counts no pass."""
        from optim.methods.search.curvature import column_curvatures

        eager = copy.copy(self)
        eager.use_jit(False)
        if isinstance(self.problem, LinearSum):
            return np.abs(column_curvatures(eager, v))
        if self.size <= 200 and self.problem.n * self.size**2 <= 1e7:
            return np.abs(np.diag(eager.hessian(v)))
        u = grad / (np.abs(grad).max() or 1.0)
        return np.full(self.size, abs(u @ eager.hvp(v, u)) / (u @ u or 1.0))

    def _mean(self, term: str, *args: Any, rows: int | None = None) -> list[np.ndarray]:
        with np.errstate(all="ignore"), mg.no_grad():  # callers judge for themselves what is not finite
            try:
                sums = self.problem.reduce(getattr(self.terms, term), *args, rows=rows)
            except Exception:
                if self.jit != "auto":
                    raise
                sums = self.problem.reduce(getattr(self._terms(False), term), *args, rows=rows)  # a real fault recurs
                self.use_jit(False)
            return [part / self.problem.n for part in sums]

    def ridge(self, v: np.ndarray) -> float:
        """The value of the L2 penalty."""
        w = v[self._penalized]
        with np.errstate(all="ignore"):
            return self.penalty.l2 / 2 * _squared_norm(w) if self.penalty.l2 else 0.0

    def _add_ridge(self, grad: np.ndarray, v: np.ndarray) -> np.ndarray:
        if self.penalty.l2:
            grad[self._penalized] += self.penalty.l2 * v[self._penalized]
        return grad


class Terms(Resident):
    """What one block of rows adds to each kind of pass. It holds no data."""

    def __init__(self, total: Callable[[Any, Batch], Any], layout: Layout, wrap: Callable[..., Any]) -> None:
        def f(x: Leaves, block: Batch) -> Any:
            return total(layout.structure.build(x), block)

        self._value = wrap(f)
        self._value_and_grad = wrap(mg.value_and_grad(f))
        self._hvp = wrap(lambda x, u, block: mg.hvp(lambda x: f(x, block), x, u))
        self._hessian = wrap(mg.hessian(lambda v, block: f(layout.split(v), block)))

    def value(self, block: Batch, x: Leaves) -> Leaves:
        return [to_numpy(self._value([mg.Tensor(leaf) for leaf in x], block))]

    def value_and_grad(self, block: Batch, x: Leaves) -> Leaves:
        value, grad = self._value_and_grad(x, block)
        return [value, *grad]

    def hvp(self, block: Batch, x: Leaves, u: Leaves) -> Leaves:
        return self._hvp(x, u, block)

    def hessian(self, block: Batch, v: np.ndarray) -> Leaves:
        return [self._hessian(v, as_dense(block))]


class SparseTerms(Terms):
    """For a sparse X: the engine differentiates the loss in the predictions, and SciPy multiplies by X and Xᵀ."""

    def __init__(self, problem: LinearSum, layout: Layout, wrap: Callable[..., Any]) -> None:
        super().__init__(problem.total, layout, wrap)
        outer = problem.outer
        self._value = wrap(outer)
        self._value_and_grad = wrap(mg.value_and_grad(outer))
        self._hvp = wrap(lambda z, dz, rest: mg.hvp(lambda z: outer(z, rest), z, dz))

    def value(self, block: Batch, x: Leaves) -> Leaves:
        return [to_numpy(self._value(mg.Tensor(_times(block[0], x)), block[1:]))]

    def value_and_grad(self, block: Batch, x: Leaves) -> Leaves:
        value, slopes = self._value_and_grad(_times(block[0], x), block[1:])
        return [value, *_transposed_times(block[0], slopes, x)]

    def hvp(self, block: Batch, x: Leaves, u: Leaves) -> Leaves:
        X = block[0]
        return _transposed_times(X, self._hvp(_times(X, x), _times(X, u), block[1:]), x)


def _squared_norm(v: np.ndarray) -> float:
    """Not by BLAS: that would wake NumPy's threads, which then spin against SciPy's inside the compiled loop."""
    return float(np.einsum("i,i", v, v))


def _times(X: Any, x: Leaves) -> np.ndarray:
    return X @ x[0] + x[1] if len(x) == 2 else X @ x[0]


def _transposed_times(X: Any, slopes: np.ndarray, like: Leaves) -> Leaves:
    return [X.T @ slopes, *(slopes.sum(axis=0).reshape(intercept.shape) for intercept in like[1:])]
