"""A linear model on a growing few of its columns: its value, gradient and curvature at the cost of those alone."""

from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.checks import as_plain, is_sparse
from optim.problems.linear_curvature import times_curvature, weighted_products


class WorkingSet:
    """The mean loss and the L2 penalty as a function of v = x[entries], with the rest of x at 0.

    v holds the k intercepts, if there are any, and then k coefficients for each column, in the order in which the
    columns joined. The curvature is that of the last call of `renew`, also for columns that join later.

    Columns that are not centred all lean on the intercept, which would make steps in one coefficient tiny. So the
    intercept is eliminated: it follows each step, which leaves the Hessian H = XᵀDX − CCᵀ in the coefficients.
    """

    def __init__(self, objective: Any) -> None:
        problem = objective.problem
        self.n, self.k, self.eps = problem.n, problem.outputs(objective.size), np.finfo(float).eps
        self.l2 = objective.penalty.l2
        # Transposed, so that a column is a row. A memory map is loaded.
        X: Any = problem.X if problem.sparse else np.asarray(problem.X[:])
        self.every_column = (X.T.tocsr() if problem.sparse else X.T).astype(np.float64, copy=False)
        self.columns, self.has_joined = self.every_column[:0], np.zeros(X.shape[1], bool)
        self.is_whole = False
        self.intercepts = self.k * problem.intercept
        self.entries = np.arange(objective.size - self.intercepts, objective.size)

        rest, shape = tuple(map(as_plain, problem.data[1:])), (self.n, *objective.layout.start[0].shape[1:])
        wrap: Any = mg.jit if objective.jit else lambda f: f
        loss, times_d = wrap(mg.value_and_grad(problem.outer)), wrap(partial(times_curvature, problem.outer))
        self._loss = lambda z: loss(z.reshape(shape), rest)
        self._times_d = lambda z, u: times_d(z.reshape(shape), u.reshape(shape), rest)
        self._weights = problem.relative_weights(rest)
        self.is_quadratic = problem.is_quadratic
        self.greatest: float = problem.stated.curvature[1] if problem.stated else np.inf
        self.gram: np.ndarray | None = None  # H, if it has been formed
        self.D: Any = None

    def scores(self, v: np.ndarray) -> np.ndarray:
        z = self.columns.T @ v[self.intercepts :].reshape(-1, self.k)
        return z + v[: self.k] if self.intercepts else z

    def slopes(self, v: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss, and its gradient in the scores."""
        with mg.no_grad():
            total, slopes = self._loss(self.scores(v))
        return float(total) / self.n, slopes.reshape(self.n, self.k) / self.n

    def on_every_column(self, slopes: np.ndarray) -> np.ndarray:
        """The gradient in all of x, given that in the scores."""
        return np.concatenate([(self.every_column @ slopes).ravel(), slopes.sum(axis=0)[: self.intercepts]])

    def value_and_grad(self, v: np.ndarray) -> tuple[float, np.ndarray]:
        (value, slopes), w = self.slopes(v), v[self.intercepts :]
        grad = np.append(slopes.sum(axis=0)[: self.intercepts], (self.columns @ slopes).ravel() + self.l2 * w)
        return value + self.l2 / 2 * (w @ w), grad

    def renew(self, v: np.ndarray, damping: float = 0.0) -> None:
        """Measure D, the k × k curvature of each row's share of the loss. `damping` adds a share of its usual size."""
        z = self.scores(v)
        with mg.no_grad():
            products = [self._times_d(z, np.broadcast_to(unit, z.shape)) for unit in np.eye(self.k)]
        self.D = np.ascontiguousarray(np.reshape(products, (self.k, self.n, self.k)).transpose(0, 2, 1)) / self.n
        mean = np.trace(self.D.sum(axis=2)) / self.k
        usual = self.greatest if self.greatest < np.inf else mean or 1.0
        self.D[np.diag_indices(self.k)] += damping * usual * self._weights / self.n
        self.typical = mean if mean > 1e-3 * usual else usual
        # The inverse root of the intercepts' Hessian. In a softmax, adding one number to all of them does nothing.
        values, vectors = np.linalg.eigh(self.D.sum(axis=2))
        is_curved = (values > 1e-12 * values[-1]) & bool(self.intercepts)
        self.root = vectors / np.sqrt(np.where(is_curved, values, np.inf))
        self.coupling, self.diagonal = self._describe(self.columns)
        self.gram = None

    def add(self, numbers: np.ndarray) -> None:
        """Let these columns join."""
        new = self.every_column if numbers.size == len(self.has_joined) else self.every_column[numbers]
        self.has_joined[numbers] = True
        self.is_whole = bool(self.has_joined.all())
        self.entries = np.append(self.entries, numbers[:, None] * self.k + np.arange(self.k))
        self.columns = _stacked(self.columns, new) if self.columns.shape[0] else new
        if self.D is None:
            return
        coupling, diagonal = self._describe(new)
        self.coupling, self.diagonal = np.vstack([self.coupling, coupling]), np.append(self.diagonal, diagonal)
        if self.gram is not None:
            rows, old = self._hessian_rows(new), len(self.gram)
            self.gram = np.block([[self.gram, rows[:, :old].T], [rows]])

    def form_gram(self) -> np.ndarray:
        if self.gram is None:
            self.gram = self._hessian_rows(self.columns)
        return self.gram

    def _describe(self, columns: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows of C and the diagonal of H for some columns. Rounding cannot leave the diagonal at 0 or below."""
        coupling = (columns @ self.D.reshape(-1, self.n).T).reshape(-1, self.k) @ self.root
        own = self.D[np.diag_indices(self.k)]
        squares = columns.power(2) @ own.T if is_sparse(columns) else np.einsum("ji,ji,ci->jc", columns, columns, own)
        diagonal = np.maximum(squares.ravel() - np.sum(coupling**2, axis=1), 1e-12 * squares.ravel())
        return coupling, np.maximum(diagonal, 1e-300)

    def _hessian_rows(self, last: Any) -> np.ndarray:
        """The rows of H for the columns that joined last."""
        rows = np.empty((last.shape[0], self.k, self.columns.shape[0], self.k))
        for i, j in zip(*np.triu_indices(self.k)):
            rows[:, i, :, j] = rows[:, j, :, i] = weighted_products(last, self.D[i, j], self.columns)
        rows = rows.reshape(last.shape[0] * self.k, len(self.coupling))
        rows -= self.coupling[len(self.coupling) - len(rows) :] @ self.coupling.T
        return rows


def _stacked(upper: Any, lower: Any) -> Any:
    from scipy import sparse

    return sparse.vstack([upper, lower], format="csr") if is_sparse(upper) else np.vstack([upper, lower])
