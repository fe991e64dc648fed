"""How curved a problem is: the constants L, L_max and μ that step sizes and theorems are made of."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

import minigrad as mg
from optim import losses
from optim.data.checks import is_sparse
from optim.problems.base import Batch, Equation, FiniteSum, Function, LinearSum, Problem, Stream, as_problem
from optim.problems.objective import Objective
from optim.problems.rowwise import BLOCK_NUMBERS, map_rows, row_loss, sample_of

# The least and the greatest curvature of each loss, over all predictions and targets.
_CURVATURES: dict[Any, tuple[float, float]] = {
    losses.squared: (1.0, 1.0),
    losses.logistic: (0.0, 0.25),
    losses.cross_entropy: (0.0, 0.5),
    losses.huber: (0.0, 1.0),
}
_DENSE_SIZE = 1000  # up to this size the least eigenvalue, which products find slowly, comes from the whole matrix
_LANCZOS_STEPS = 300
_STREAM_ROWS = 4096


class Constant(float):
    """A float with a `kind`: "exact", "bound" (it errs on the safe side everywhere) or "local" (it holds at x)."""

    kind: str

    def __new__(cls, value: float, kind: str = "exact") -> "Constant":
        constant = super().__new__(cls, value)
        constant.kind = kind
        return constant


class Constants(Mapping[str, Constant]):
    """`L`, `L_max` and `mu`, as attributes or keys. Each is computed when it is first read."""

    is_global: bool  # whether they hold everywhere; this is known without computing them

    @cached_property
    @abstractmethod
    def L(self) -> Constant: ...

    @cached_property
    @abstractmethod
    def L_max(self) -> Constant: ...

    @cached_property
    @abstractmethod
    def mu(self) -> Constant: ...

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


def constants(problem: Any, x: Any = None) -> Constants:
    """The constants of the problem's smooth part, an L2 penalty included.

    `L` is the greatest curvature of the objective, `L_max` that of any one row (times its relative weight),
    and `mu` the least curvature, or 0 if that is negative. For a `LinearSum` with the squared, logistic,
    cross-entropy or Huber loss they hold everywhere. Otherwise they are read from the Hessian at x,
    which for a `LinearSum` is 0 by default. The `.kind` of each says which it is.

    >>> found = constants(LinearSum(losses.squared, [[2.0, 0.0], [0.0, 1.0]], [1.0, 1.0]))
    >>> found
    Constants(L=2 (exact), L_max=4 (exact), mu=0.5 (exact))
    >>> constants(lambda x: x**4, 1.0).L.kind
    'local'
    """
    problem = as_problem(problem)
    if isinstance(problem, Function) and isinstance(problem.f, Problem):
        problem = problem.f  # noise leaves the curvature as it is
    if isinstance(problem, Equation):
        raise TypeError("an equation has no objective, and so no smoothness constants")
    if isinstance(problem, LinearSum):
        loss = problem.loss.func if isinstance(problem.loss, partial) else problem.loss
        for known, curvatures in _CURVATURES.items():
            if loss is known:
                return _Global(problem, *curvatures)
        if x is None:
            outputs = problem.y.shape[1:]
            w = np.zeros((problem.X.shape[1], *outputs))
            x = (w, np.zeros(outputs)) if problem.intercept else w
    if x is None:
        raise ValueError("this problem's curvature is only known at a point: call constants(problem, x)")
    return _Local(Objective(sample_of(problem, _STREAM_ROWS) if isinstance(problem, Stream) else problem, x), x)


def check_definite(hessian: np.ndarray, eps: float, consequence: str) -> None:
    """Refuse a Hessian that is not clearly positive definite, whatever the units of the variables."""
    scale = np.sqrt(np.maximum(np.diag(_finite(hessian)), 0))
    if not scale.all() or _least_eigenvalue(hessian / scale / scale[:, None], 4 * eps) == 0:
        raise ValueError(
            f"the Hessian is singular or indefinite at this point, so {consequence}. Columns may be collinear, or "
            "parameters redundant, as a softmax's are: drop one, or add an L2 penalty"
        )


class _Global(Constants):
    """A linear model whose loss has a curvature between `least` and `greatest`.

    The Hessian lies between these two multiples of the mean of xxᵀ over the rows, plus the penalty's.
    """

    is_global = True

    def __init__(self, problem: LinearSum, least: float, greatest: float) -> None:
        self._problem, self._least, self._greatest = problem, least, greatest
        self._kind = "exact" if least == greatest else "bound"
        self._l2 = problem.penalty.l2 if problem.penalty else 0.0
        self._ridge = np.append(np.full(problem.X.shape[1], float(self._l2)), np.zeros(int(problem.intercept)))

    @cached_property
    def L(self) -> Constant:
        return Constant(_lanczos(self._product, self._ridge.size), self._kind)

    @cached_property
    def L_max(self) -> Constant:
        problem = self._problem
        longest = lambda part: max(np.max(_squared_norms(part, b) * _weights(part, b)) for b in part.blocks(4096))
        largest = problem.fold(longest, max)
        kind = "bound" if problem.intercept and self._l2 else self._kind
        return Constant(self._greatest * float(largest) + self._l2, kind)

    @cached_property
    def mu(self) -> Constant:
        size = self._ridge.size
        if self._least == 0 or size > _DENSE_SIZE:
            return Constant(self._ridge.min(), "bound")
        (gram,) = self._problem.reduce(self._gram, rows=BLOCK_NUMBERS // size)
        hessian = self._least * gram / self._problem.n + np.diag(self._ridge)
        return Constant(max(_least_eigenvalue(hessian, np.finfo(float).eps), self._ridge.min()), self._kind)

    def _product(self, u: np.ndarray) -> np.ndarray:
        problem, d = self._problem, self._problem.X.shape[1]

        def term(block: Batch) -> tuple[np.ndarray, np.ndarray]:
            z = _weights(problem, block) * (block[0] @ u[:d] + u[d:].sum())
            return block[0].T @ z, np.full(u.size - d, z.sum())

        return self._greatest * np.concatenate(problem.reduce(term)) / problem.n + self._ridge * u

    def _gram(self, block: Batch) -> tuple[np.ndarray]:
        X = block[0].toarray() if is_sparse(block[0]) else block[0]
        X = np.column_stack([X, np.ones((len(X), int(self._problem.intercept)))])
        return ((X.T * _weights(self._problem, block)) @ X,)


class _Local(Constants):
    """Any problem, from its Hessian at x."""

    is_global = False

    def __init__(self, objective: Objective, x: Any) -> None:
        self._objective, self._v = objective, objective.flatten(x)
        self._product = partial(objective.hvp, self._v)

    @cached_property
    def L(self) -> Constant:
        return Constant(_lanczos(self._product, self._v.size), "local")

    @cached_property
    def mu(self) -> Constant:
        if self._v.size > _DENSE_SIZE:
            return Constant(_lanczos(self._product, self._v.size, least=True), "local")
        return Constant(_least_eigenvalue(self._objective.hessian(self._v), self._objective.eps), "local")

    @cached_property
    def L_max(self) -> Constant:
        problem = self._objective.problem
        if not isinstance(problem, FiniteSum):
            return self.L
        return Constant(problem.fold(self._of_rows, max) + self._objective.penalty.l2, "local")

    def _of_rows(self, part: FiniteSum) -> float:
        if isinstance(part, LinearSum):
            return max(self._of_linear_rows(part, block) for block in part.blocks(4096))
        return self._of_any_rows(part.rows(_steepest_rows(part, max(BLOCK_NUMBERS // self._v.size, 16))))

    def _of_linear_rows(self, problem: LinearSum, block: Batch) -> float:
        """A row's curvature is that of its loss in the prediction z, times its squared norm."""
        w, *intercept = self._objective.layout.split(self._v)
        z = block[0] @ w + sum(intercept)
        product = lambda u: mg.hvp(lambda z: problem.outer(z, block[1:]), z, u.reshape(z.shape).astype(z.dtype))
        with mg.no_grad():
            curvatures = _row_curvatures(product, len(z), z[0].size)
        return float(np.max(curvatures * _squared_norms(problem, block)))

    def _of_any_rows(self, batch: Batch) -> float:
        loss = row_loss(self._objective)
        one_row = lambda u, *row: mg.hvp(lambda v: loss(v, *row), self._v, u)
        return float(np.max(_row_curvatures(lambda u: map_rows(one_row, u, *batch), len(batch[0]), self._v.size)))


def _weights(problem: FiniteSum, block: Batch) -> Any:
    return 1.0 if problem.weights is None else block[-1]


def _squared_lengths(rows: Any) -> np.ndarray:
    if is_sparse(rows):
        return rows.power(2).sum(axis=1)
    rows = rows.reshape(len(rows), -1)
    return np.einsum("ij,ij->i", rows, rows, dtype=np.result_type(rows, np.float32))


def _squared_norms(problem: LinearSum, block: Batch) -> np.ndarray:
    return _squared_lengths(block[0]) + problem.intercept  # an intercept is a column of ones


def _steepest_rows(problem: FiniteSum, count: int) -> np.ndarray:
    """All rows if there are at most `count`. Otherwise the longest and heaviest, and an even spread of the rest."""
    if problem.n <= count:
        return np.arange(problem.n)
    sizes = np.concatenate([(1 + _squared_lengths(block[0])) * _weights(problem, block) for block in problem.blocks()])
    longest = np.argpartition(sizes, -(count // 2))[-(count // 2) :]
    return np.union1d(longest, np.linspace(0, problem.n - 1, count // 2, dtype=int))


def _row_curvatures(product: Callable[[np.ndarray], np.ndarray], rows: int, size: int) -> np.ndarray:
    """The norm of each row's Hessian, by power iterations side by side. `product` applies each to its row of u."""
    u = np.random.default_rng(0).standard_normal((rows, size))
    norms = np.linalg.norm(u, axis=1)
    for _ in range(30 if size > 1 else 1):
        u = _finite(product(u / np.where(norms > 0, norms, 1)[:, None])).reshape(rows, size)
        norms, before = np.linalg.norm(u, axis=1), norms
        if np.abs(norms - before).max() <= 1e-3 * norms.max():
            break
    return norms


def _least_eigenvalue(matrix: np.ndarray, eps: float) -> float:
    """The least eigenvalue, or 0 if it is negative or no more than rounding."""
    values = np.linalg.eigvalsh(_finite(matrix))
    return values[0] if values[0] > 8 * eps * values[-1] else 0.0


def _lanczos(product: Callable[[np.ndarray], np.ndarray], size: int, least: bool = False) -> float:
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


def _finite(curvature: np.ndarray) -> np.ndarray:
    if not np.isfinite(curvature).all():
        raise ValueError("the curvature of the objective is not finite at x")
    return curvature
