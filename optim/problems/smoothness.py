"""How curved a problem is: the constants L, L_max and μ that step sizes and theorems are made of."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from optim.data.rows import Streamed, Table
from optim.data.sources import Batch
from optim.leaves import Tree
from optim.problems.base import Problem, as_problem
from optim.problems.objective import Objective
from optim.problems.stream import Equation

Curvature = TypeVar("Curvature", float, np.ndarray)

DENSE_SIZE = 1000  # up to this size the least eigenvalue, which products find slowly, comes from the whole matrix
_LANCZOS_STEPS = 300


class Constant(float):
    """A float with a `kind`: "exact", "bound" (it errs on the safe side everywhere) or "local" (it holds at x)."""

    kind: str

    def __new__(cls, value: float, kind: str = "exact") -> "Constant":
        constant = super().__new__(cls, value)
        constant.kind = kind
        return constant


class Constants(Mapping[str, Constant]):
    """`L`, `L_max` and `mu`, as attributes or keys. Each is computed when it is first read."""

    L: Any
    L_max: Any
    mu: Any
    is_global = False  # whether they hold everywhere; this is known without computing them
    saturates = False  # see `losses.Loss`

    def __iter__(self) -> Iterator[str]:
        return iter(("L", "L_max", "mu"))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, name: str) -> Constant:
        if name not in tuple(self):
            raise KeyError(name)
        return getattr(self, name)

    def __repr__(self) -> str:
        return f"Constants({', '.join(f'{name}={value:.6g} ({value.kind})' for name, value in self.items())})"


def constants(problem: Problem | Callable[[Tree], Any], x: Tree = None) -> Constants:
    """The constants of the problem's smooth part, an L2 penalty included.

    `L` is the greatest curvature of the objective, `L_max` that of any one row (times its relative weight),
    and `mu` the least curvature, or 0 if that is negative. For a `LinearSum` whose loss states a bounded
    curvature they hold everywhere. Otherwise they are read from the Hessian at x,
    which for a `LinearSum` is 0 by default. The `.kind` of each says which it is.

    >>> from optim import LinearSum, losses
    >>> found = constants(LinearSum(losses.squared, [[2.0, 0.0], [0.0, 1.0]], [1.0, 1.0]))
    >>> found
    Constants(L=2 (exact), L_max=4 (exact), mu=0.5 (exact))
    >>> constants(lambda x: x**4, 1.0).L.kind
    'local'
    """
    problem = as_problem(problem).stand_in()
    return problem.global_constants() or _Local(problem, problem.origin() if x is None else x)


class Smoothness:
    """What a method may ask in order to derive its step size. Nothing is computed before it is asked for."""

    def __init__(self, problem: Problem, x: Tree, head: Batch, batch_size: int | None) -> None:
        self._problem, self._x, self._head = problem, x, head
        self._batch_size = batch_size if isinstance(problem.rows, Table | Streamed) else None
        self.exists = not isinstance(problem, Equation)

    @cached_property
    def _constants(self) -> list[Constants]:
        """A measured loss is safer than the curvature at x0 alone, but was seen on a few rows only. So both count."""
        problem = self._problem.stand_in(self._head)
        found = problem.global_constants() or _Local(problem, self._x)
        return [found] if found.is_global else list(filter(None, [found, problem.global_constants(self._x)]))

    @property
    def saturates(self) -> bool:
        """Whether the loss has less curvature the better it fits."""
        return self._constants[-1].saturates

    def of_batch(self, b: int | None = 0) -> float:
        """Between the L of the worst row and that of the mean (Gower et al., 2019). By default, of the run's batch."""
        b = self._batch_size if b == 0 else b
        L = max(c.L if b is None else c.L_max if b == 1 else c.L_max / b + c.L * (1 - 1 / b) for c in self._constants)
        if L == 0 and self._constants[0].is_global:
            return 1.0  # X is zero, and any step will do
        if not 0 < L < np.inf:
            raise ValueError(f"no step size can be derived from a curvature of {L} at x0; give the method an lr")
        return float(L)


def surveyed(problem: Problem, x: Tree) -> Objective:
    """The objective, with passes in the blocks that its loss allows."""
    objective = Objective(problem, x)
    objective.problem = problem.in_blocks(objective.layout, problem.survey(objective.layout))
    return objective


def check_definite(hessian: np.ndarray, eps: float, consequence: str) -> None:
    """Refuse a Hessian that is not clearly positive definite, whatever the units of the variables."""
    scale = np.sqrt(np.maximum(np.diag(_finite(hessian)), 0))
    if not scale.all() or least_eigenvalue(hessian / scale / scale[:, None], 4 * eps) == 0:
        raise ValueError(
            f"the Hessian is singular or indefinite at this point, so {consequence}. Columns may be collinear, or "
            "parameters redundant, as a softmax's are: drop one, or add an L2 penalty"
        )


class _Local(Constants):
    """Any problem, from its Hessian at x."""

    def __init__(self, problem: Problem, x: Tree) -> None:
        self._objective = surveyed(problem, x)
        self._v = self._objective.flatten(x)
        self._product = partial(self._objective.hvp, self._v)

    @cached_property
    def L(self) -> Constant:
        return Constant(lanczos(self._product, self._v.size), "local")

    @cached_property
    def mu(self) -> Constant:
        if self._v.size > DENSE_SIZE:
            return Constant(lanczos(self._product, self._v.size, least=True), "local")
        return Constant(least_eigenvalue(self._objective.hessian(self._v), self._objective.eps), "local")

    @cached_property
    def L_max(self) -> Constant:
        steepest = self._objective.problem.row_curvature(self._objective, self._v)
        return self.L if steepest is None else Constant(_finite(steepest) + self._objective.penalty.l2, "local")


def least_eigenvalue(matrix: np.ndarray, eps: float) -> float:
    """The least eigenvalue, or 0 if it is negative or no more than rounding."""
    values = np.linalg.eigvalsh(_finite(matrix))
    return values[0] if values[0] > 8 * eps * values[-1] else 0.0


def lanczos(product: Callable[[np.ndarray], np.ndarray], size: int, least: bool = False) -> float:
    """The largest magnitude among a symmetric map's eigenvalues or, with `least`, the least one (0 if negative).

    The Lanczos iteration projects the map on a small tridiagonal matrix, whose extreme eigenvalues close in on
    the map's from inside. The estimate is moved outwards by its remaining error, so that it is on the safe side.
    """
    from scipy.linalg import eigh_tridiagonal

    q = np.random.default_rng(0).standard_normal(size)
    q, previous, beta = q / np.linalg.norm(q), np.zeros(size), 0.0
    alphas: list[float] = []
    betas: list[float] = []
    for k in range(_LANCZOS_STEPS):
        residual = _finite(product(q)) - beta * previous
        alphas.append(q @ residual)
        residual -= alphas[-1] * q
        beta = float(np.linalg.norm(residual))
        ends = [eigh_tridiagonal(alphas, betas, select="i", select_range=(i, i)) for i in (0, k)]
        outermost = max(ends, key=lambda pair: abs(pair[0][0]))
        (value,), vector = ends[0] if least else outermost
        error = beta * abs(vector[-1, 0])
        if error <= 1e-8 * abs(outermost[0][0]):
            break
        betas.append(beta)
        q, previous = residual / beta, q
    return max(value - error, 0.0) if least else abs(value) + error


def _finite(curvature: Curvature) -> Curvature:
    if not np.isfinite(curvature).all():
        raise ValueError("the curvature of the objective is not finite at x")
    return curvature
