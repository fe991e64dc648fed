"""A finite sum around its optimum: its curvature there, and the spread of its rows' gradients.

A Hessian squares the condition number of raw columns, and would lose the digits that standard errors need. So
everything here is measured along a `basis` in which the columns are orthonormal, found by a QR factorization.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

import minigrad as mg
from optim.data.checks import as_dense
from optim.data.sources import Batch
from optim.inference.table import listed
from optim.problems.objective import Objective
from optim.problems.rowwise import BLOCK_NUMBERS, map_rows, triangle

_SINGULAR = 1e-13  # a direction with this share of the greatest curvature, or spread, has only rounding


class Optimum:
    """Refuses a point at which the data do not determine x. `inverse` is that of the mean Hessian, in the basis.

    `count` is how many observations there are. A row is as many as its weight, or one if the weights are `sampled`.
    """

    def __init__(self, objective: Objective, v: np.ndarray, names: np.ndarray, count: float, sampled: bool) -> None:
        self.objective, self.v, self.names, self.count, self.sampled = objective, v, names, count, sampled
        problem: Any = objective.problem
        self.problem = problem
        self.outputs = problem.outputs(v.size) if problem.is_linear else 1
        self.free = free_parameters(objective)
        self.ridge = objective.strengths(objective.penalty.l2)
        self.basis = self._basis()

        hessian = self.basis.T @ self.times_hessian(v, self.basis)
        if not np.isfinite(hessian).all():
            raise ValueError("the loss has no finite second derivative at x, which standard errors need")
        values, vectors = np.linalg.eigh(hessian)
        if (is_flat := values <= _SINGULAR * values[-1]).any():
            raise ValueError(self._why_flat(vectors[:, is_flat], values[0] < -1e-6 * abs(values[-1])))
        self.inverse = vectors / values @ vectors.T

    # The basis

    @cached_property
    def design(self) -> np.ndarray | None:
        """A triangle R such that RᵀR is the mean of JᵀJ, where J is a row of X or of the residuals' Jacobian."""
        if self.problem.is_linear:
            weighted = lambda block: _columns(self.problem, block) * np.sqrt(self._weights(block))[:, None]
            return triangle(self.problem, weighted, self._block_rows)
        return self.problem.linearized(self.objective, self.v)[0] if self.problem.has_residuals else None

    @cached_property
    def whitening(self) -> np.ndarray:
        """C with Cᵀ(RᵀR + the penalty's Hessian)C = I, for one output."""
        ridge = np.diag(np.sqrt(self.ridge[:: self.outputs]))
        free = np.eye(len(ridge))[:, self.free[:: self.outputs]]
        root = np.vstack([self.design, ridge]) @ free  # type: ignore[list-item]
        sizes = np.linalg.norm(root, axis=0)
        if not sizes.all() and not self.problem.is_linear:
            raise ValueError(
                f"the residuals do not depend on {listed(self.names[self.free][sizes == 0])} at this x, so the Hessian "
                "is singular. If they do elsewhere, the run has ended on a plateau: start nearer, or set bounds"
            )
        sizes[sizes == 0] = 1
        _, values, axes = np.linalg.svd(root / sizes, full_matrices=False)
        # Columns that differ only by the rounding of their entries are the same column.
        dtypes = [array.dtype for array in self.problem.arrays[:1] if array.dtype.kind == "f" and not ridge.any()]
        is_null = values <= max([_SINGULAR, *(np.finfo(dtype).eps for dtype in dtypes)]) * values[0]
        if is_null.any():
            names = self.names[self.free][:: self.outputs][np.linalg.norm(axes[is_null], axis=0) > 1e-4]
            what = "columns" if self.problem.is_linear else "effects of the parameters"
            raise ValueError(
                f"collinear {what}: {listed(names)}. A combination of them is 0 on every row, so the Hessian is "
                "singular and the data do not determine them: drop one, or add an L2 penalty"
            )
        return free @ (axes.T / values / sizes[:, None])

    def _basis(self) -> np.ndarray:
        if self.design is None:
            sizes = np.sqrt(np.abs(np.diag(self.times_hessian(self.v, np.eye(self.v.size)))))
            return np.diag(1 / np.where(sizes > 0, sizes, 1))[:, self.free]
        if is_softmax(self.problem, self.v.size):
            from scipy.linalg import helmert

            return np.kron(self.whitening, helmert(self.outputs).T)  # only differences between classes mean anything
        return np.kron(self.whitening, np.eye(self.outputs))

    def involved(self, directions: np.ndarray) -> str:
        """The names of the parameters that move along these columns, which are given in the basis."""
        units = np.linalg.norm(np.linalg.pinv(self.basis), axis=0)
        shares = np.linalg.norm(self.basis @ directions, axis=1) * units
        return listed(self.names[shares >= 0.05 * shares.max()])

    def _why_flat(self, directions: np.ndarray, is_concave: bool) -> str:
        if is_concave:
            return f"x is no minimum: the objective curves downwards in {self.involved(directions)}. Try Newton()"
        redundant = "parameters are redundant or columns collinear, when " if self.design is None else ""
        return (
            f"the Hessian is singular, since the loss is flat in {self.involved(directions)}. That happens when "
            f"{redundant}the classes are separable or a category's counts are all 0, which an L2 penalty mends, "
            "and when the loss is straight between kinks, as a quantile's is"
        )

    # Derivatives

    def _total(self, block: Batch, v: Any) -> Any:
        layout = self.objective.layout
        return self.problem.total(layout.build(layout.split(v, np.float64)), block)

    @property
    def _block_rows(self) -> int:
        return max(BLOCK_NUMBERS // self.v.size, 1)

    def _mean(self, term: Callable[[Batch], Any]) -> np.ndarray:
        with np.errstate(all="ignore"), mg.no_grad():
            (total,) = self.problem.reduce(lambda block: [term(as_dense(block))], rows=self._block_rows)
        return total / self.problem.n

    def _weights(self, block: Batch) -> np.ndarray:
        return np.broadcast_to(self.problem.relative_weights(block), len(block[0]))

    def _repeats(self, block: Batch) -> np.ndarray:
        """How many observations each row stands for. One of weight 0 adds nothing, whatever it is divided by."""
        weights = self._weights(block)
        return np.where((weights == 0) | self.sampled, 1.0, weights * self.count / self.problem.n)

    def times_hessian(self, v: np.ndarray, directions: np.ndarray) -> np.ndarray:
        products = lambda block: map_rows(lambda u: mg.hvp(partial(self._total, block), v, u), directions.T)
        return self._mean(products).T + self.ridge[:, None] * directions

    @cached_property
    def data_gradient(self) -> np.ndarray:
        return self._mean(lambda block: mg.grad(partial(self._total, block))(self.v))

    def newton_step(self) -> np.ndarray:
        """The way to the exact optimum, in the basis."""
        return -self.inverse @ (self.basis.T @ (self.data_gradient + self.ridge * self.v))

    def _loss_derivatives(self, block: Batch) -> tuple[np.ndarray, np.ndarray]:
        """For a linear model, each row's weighted slopes in its predictions and, for one output, its curvature."""
        x = self.objective.layout.build(self.objective.layout.split(self.v, np.float64))
        z = np.asarray(self.problem.predict(x, block[0]))
        slopes, curvatures = mg.jvp(lambda z: mg.grad(self.problem.outer)(z, block[1:]), (z,), (np.ones_like(z),))
        return np.reshape(slopes, (len(z), -1)), np.ravel(curvatures)

    # Covariances

    @cached_property
    def _spread(self) -> np.ndarray:
        """C/n, where C is the covariance of the rows' gradients."""
        gradient = mg.grad(lambda v, *row: self._total(tuple(entry[None] for entry in row), v))

        def second_moment(block: Batch) -> np.ndarray:
            rows = map_rows(partial(gradient, self.v), *block) @ self.basis
            return rows.T / self._repeats(block) @ rows

        mean = self.basis.T @ self.data_gradient
        return self._mean(second_moment) / self.problem.n - np.outer(mean, mean) / self.count

    def sandwich(self) -> np.ndarray:
        """H⁻¹CH⁻¹/n (White, 1982)."""
        return self._between(self._spread)

    def hc3(self) -> np.ndarray:
        """The sandwich with each gradient as it would be had its row been left out (MacKinnon and White, 1985)."""
        n = self.problem.n

        def second_moment(block: Batch) -> np.ndarray:
            (slopes, curvatures), repeats = self._loss_derivatives(block), self._repeats(block)
            Z = _columns(self.problem, block) @ self.basis
            leverages = curvatures / (n * repeats) * np.sum(Z @ self.inverse * Z, axis=1)
            if (worst := leverages.max()) > 1 - 1e-8:
                hint = "" if self.sampled or repeats.min() >= 1 else ', or try weights="sampling"'
                raise ValueError(
                    f"a row has a leverage of {worst:.3g}: it alone determines "
                    f"{self.involved(self.inverse @ Z[[leverages.argmax()]].T)}, so its residual says nothing of the "
                    f'noise. Drop that column or merge its category, use cov="model"{hint}'
                )
            rows = Z * slopes / (1 - leverages[:, None])
            return rows.T / repeats @ rows

        return self._between(self._mean(second_moment) / n)

    def _between(self, spread: np.ndarray) -> np.ndarray:
        return self.basis @ (self.inverse @ spread @ self.inverse) @ self.basis.T

    def check_spread(self) -> None:
        """Refuse a sandwich that gives some direction no error at all."""
        values, vectors = np.linalg.eigh(self._spread)
        if (is_still := values <= _SINGULAR * values[-1]).any() and not self.ridge.any():
            raise ValueError(
                f"no row's gradient varies in {self.involved(self.inverse @ vectors[:, is_still])}, so the sandwich is "
                "singular. Parameters may be redundant, or a row with a leverage of 1 may determine them alone"
            )

    def inverse_information(self) -> np.ndarray:
        """H⁻¹/n, for a negative log-likelihood."""
        return self.basis @ self.inverse @ self.basis.T / self.count

    def with_dispersion(self, df: float, curvature: float) -> np.ndarray:
        """s²(JᵀJ)⁻¹, where s² is Pearson's: the squared slopes, over the loss's expected curvature², summed over df."""

        def squares(block: Batch) -> np.ndarray:
            slopes, weights = self._loss_derivatives(block)[0], self._weights(block)
            return slopes.T / np.where(weights > 0, weights, 1) @ slopes

        mean = self._mean(squares if self.problem.is_linear else lambda block: 2 * self._total(block, self.v))
        C = self.whitening
        information = curvature * (self.design @ C).T @ (self.design @ C) + C.T * self.ridge[:: self.outputs] @ C
        return np.kron(C @ np.linalg.solve(information, C.T), np.atleast_2d(mean)) / (curvature * df)


def free_parameters(objective: Any) -> np.ndarray:
    """Those that equal bounds do not fix. The outputs of a linear model share a basis, so there all count as free."""
    limits, problem = objective.layout.limits, objective.problem
    is_shared = problem.is_linear and problem.outputs(objective.size) > 1
    is_free = limits[0] < limits[1] if limits and not is_shared else np.array(False)
    return is_free if is_free.any() else np.ones(objective.size, bool)


def is_softmax(problem: Any, size: int) -> bool:
    return bool(problem.is_linear and problem.stated and problem.stated.shift_invariant and problem.outputs(size) > 1)


def _columns(problem: Any, block: Batch) -> np.ndarray:
    """X, and the intercept's column of ones."""
    return np.column_stack([block[0], np.ones((len(block[0]), int(problem.intercept)))])
