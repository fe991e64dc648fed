"""The optimum of a problem that has a design matrix J: a linear model's X, or the Jacobian of a curve's residuals.

A Hessian squares the condition number of raw columns, and would lose the digits that standard errors need. So the
basis here is one in which J's columns are orthonormal, found by a QR factorization.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from optim.data.checks import as_dense
from optim.data.sources import Batch
from optim.inference.optimum import SINGULAR, Optimum, as_tree
from optim.inference.table import listed
from optim.leaves import Layout
from optim.linear.blocks import Block
from optim.linear.passes import Passes
from optim.linear.problem import LinearSum
from optim.problems.least_squares import LeastSquares


class DesignOptimum(Optimum, ABC):
    """`whitening` is the basis for one output: a C with Cᵀ(JᵀJ/n + the penalty's Hessian)C = I."""

    problem: LinearSum | LeastSquares
    collinear: str  # what the columns of J are, for a message

    @abstractmethod
    def _triangle(self) -> np.ndarray:
        """A square R with RᵀR = JᵀJ."""

    @abstractmethod
    def _mean_squares(self) -> np.ndarray:
        """The mean product of the slopes of a row's loss, for each pair of outputs."""

    def _find_basis(self) -> tuple[np.ndarray, np.ndarray]:
        from scipy.linalg import lapack

        root, free = self._triangle() / np.sqrt(self.problem.n), self.free[:: self.outputs]
        if not np.isfinite(root).all():
            raise ValueError("the residuals have no finite derivative at x, which standard errors need")
        if self.objective.penalty.l2:
            root = triangle(root, np.diag(np.sqrt(self.ridge[:: self.outputs])))
        upper = root if free.all() else triangle(root[:, free])
        # Columns that differ only by the rounding of their entries are the same column.
        dtype = self.problem.arrays[0].dtype
        rounding = SINGULAR if self.objective.penalty.l2 or dtype.kind != "f" else max(SINGULAR, np.finfo(dtype).eps)
        inverse, failed = lapack.dtrtri(upper)
        squares = np.einsum("ij,ij->j", upper, upper)
        condition_bound = np.sqrt(len(upper) * squares @ np.einsum("ij,ij->i", inverse, inverse))
        if failed or not condition_bound * rounding < 1:
            self._check_rank(upper, np.sqrt(squares), rounding)
        self.whitening = np.zeros((len(root), len(upper)))
        self.whitening[free] = inverse
        return root, self.whitening

    def _check_rank(self, upper: np.ndarray, sizes: np.ndarray, rounding: float) -> None:
        names = self.names[self.free][:: self.outputs]
        if not sizes.all() and isinstance(self.problem, LeastSquares):
            raise ValueError(
                f"the residuals do not depend on {listed(names[sizes == 0])} at this x, so the Hessian "
                "is singular. If they do elsewhere, the run has ended on a plateau: start nearer, or set bounds"
            )
        _, values, axes = np.linalg.svd(upper / np.where(sizes > 0, sizes, 1))
        if (is_null := values <= rounding * values[0]).any():
            raise ValueError(
                f"collinear {self.collinear}: {listed(names[np.linalg.norm(axes[is_null], axis=0) > 1e-4])}. A "
                "combination of them is 0 on every row, so the Hessian is singular and the data do not determine "
                "them: drop one, or add an L2 penalty"
            )

    def with_dispersion(self, df: float, curvature: float = 1.0) -> np.ndarray:
        """s²(JᵀJ)⁻¹, where s² is Pearson's: the squared slopes, over the loss's expected curvature², summed over df."""
        C = self.whitening
        penalty = C.T * self.ridge[:: self.outputs] @ C
        information = curvature * np.eye(len(penalty)) + (1 - curvature) * penalty
        return _kron(C @ np.linalg.solve(information, C.T), self._mean_squares() / (curvature * df))


class LinearOptimum(DesignOptimum):
    """All derivatives come from those in the scores."""

    problem: LinearSum
    collinear = "columns"

    def _find_basis(self) -> tuple[np.ndarray, np.ndarray]:
        from scipy.linalg import helmert

        self.passes = Passes(self.problem, self.objective.layout.start[0].shape[1:], self.is_compiled or "auto")
        self.is_convex = self.problem.stated is not None and self.problem.stated.convex
        self.outputs = k = self.passes.k
        if k > 1:  # the outputs share a basis, so all count as free
            self.free = np.ones_like(self.free)
        # In a softmax, only differences between classes mean anything.
        self.contrasts = helmert(k).T if self.passes.is_softmax else np.eye(k)
        root, whitening = super()._find_basis()
        return root, _kron(whitening, self.contrasts)

    def _triangle(self) -> np.ndarray:
        of_block = lambda block: triangle(_dense(block) * np.sqrt(block.weights)[:, None])
        return self.passes.fold(of_block, triangle, self.block_rows)

    def derivatives(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, whitening = v.reshape(-1, self.outputs), self.whitening

        def term(block: Block) -> tuple[np.ndarray, np.ndarray]:
            Z = _dense(block) @ whitening
            return Z.T @ block.slopes(x, keep_curvatures=True)[1], block.hessian(x, Z, Z)

        gradient, hessian = self.passes.mean(term, rows=self.block_rows)
        if self.passes.is_softmax:
            turn = np.kron(np.eye(whitening.shape[1]), self.contrasts)
            gradient, hessian = gradient @ self.contrasts, turn.T @ hessian @ turn
        return self._with_penalty(v, gradient.ravel(), hessian)

    def spread(self, leaves_out: bool) -> Sequence[np.ndarray | float]:
        x = self.v.reshape(-1, self.outputs)

        def term(block: Block) -> tuple[np.ndarray]:
            # A row's gradient is its columns times its slopes. Their direction alone gives its leverage.
            Z, slopes = _dense(block) @ self.whitening, block.slopes(x, keep_curvatures=True)[1]
            if self.outputs == 1:
                lengths, directions = slopes, Z
                curvatures = block.curvature(x)(np.einsum("ij,ij->i", Z @ self.inverse, Z)[:, None])[:, 0]
            else:
                slopes = slopes @ self.contrasts
                lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
                directions = Z[:, :, None] * np.where(lengths > 0, slopes / lengths, 1)[:, None, :]
                directions = directions.reshape(block.n, -1)
                pulls = directions @ self.inverse
                moves = np.einsum("ij,ijk->ik", Z, pulls.reshape(*Z.shape, -1)) @ self.contrasts.T
                own = np.sum(moves * block.curvature(x)(moves), axis=1)
                curvatures = own / np.maximum(np.sum(pulls * directions, axis=1), 1e-300)
            return (
                self._second_moment(directions, curvatures * leaves_out, self._repeats(block.weights), lengths[:, 0]),
            )

        return *self.passes.mean(term, rows=self.block_rows), 0, 0, 0  # plain HC3, as other libraries have it

    def check_spread(self, covariance: np.ndarray) -> None:
        """The leverages have shown whatever this could."""

    def _mean_squares(self) -> np.ndarray:
        def term(block: Block) -> tuple[np.ndarray]:
            slopes = block.slopes(self.v.reshape(-1, self.outputs), keep_curvatures=True)[1]
            return (slopes.T / np.where(block.weights > 0, block.weights, 1) @ slopes,)

        return self.passes.mean(term)[0]


class ResidualOptimum(DesignOptimum):
    """The Hessian is taken to be JᵀJ, except in the sandwich, which must hold for a wrong curve too."""

    problem: LeastSquares
    collinear = "effects of the parameters"

    def _linearized(self, v: np.ndarray, block: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The Jacobian and the residuals of each row, times the root of its weight."""
        of_rows = self._compiled(_jacobian, self.problem.matrix)
        jacobian, residuals = of_rows(v, block[: len(self.problem.arrays)])
        roots = np.sqrt(self._weights(block))[:, None]
        return jacobian * roots[..., None], residuals * roots

    def _fold_triangle(self, v: np.ndarray) -> np.ndarray:
        """That of J with the residuals as one more column."""

        def of_part(part: LeastSquares) -> np.ndarray:
            upper = np.zeros((0, v.size + 1))
            for block in part.blocks(self.block_rows):
                jacobian, residuals = self._linearized(v, as_dense(block))
                upper = triangle(upper, np.column_stack([jacobian.reshape(-1, v.size), residuals.ravel()]))
            return upper

        return self.problem.fold(of_part, triangle)

    @cached_property
    def _augmented(self) -> np.ndarray:
        return self._fold_triangle(self.v)

    def _triangle(self) -> np.ndarray:
        return self._augmented[:-1, :-1]

    def derivatives(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        upper = (self._augmented if v is self.v else self._fold_triangle(v)) / np.sqrt(self.problem.n)
        design = upper[:, :-1] @ self.basis
        return self._with_penalty(v, upper[:, -1] @ design, design.T @ design)

    @cached_property
    def bread(self) -> np.ndarray:
        products = self._along(self.v, np.ascontiguousarray(self.basis.T))[2]
        return self._inverted(self._with_penalty(self.v, self.gradient, products @ self.basis)[1])

    def spread(self, leaves_out: bool) -> Sequence[np.ndarray | float]:
        def term(block: Batch) -> Sequence[np.ndarray | float]:
            jacobian, residuals = self._linearized(self.v, block)
            jacobian = jacobian @ self.basis  # in which H is the identity
            gradients = np.einsum("ijk,ij->ik", jacobian, residuals)
            own = np.sum(np.einsum("ijk,ik->ij", jacobian, gradients) ** 2, axis=1)
            curvatures = own / np.maximum(np.sum(gradients**2, axis=1), 1e-300)
            rows = gradients, curvatures * leaves_out, self._repeats(self._weights(block))
            return self._second_moment(*rows), *self._dispersions(*rows)

        return self._mean(term)

    def _mean_squares(self) -> np.ndarray:
        residuals = self._augmented[:, -1:]
        return residuals.T @ residuals / self.problem.n


def triangle(*parts: np.ndarray) -> np.ndarray:
    """A square R with RᵀR = AᵀA, where A stacks the parts."""
    from scipy.linalg import lapack

    stacked = parts[0] if len(parts) == 1 else np.vstack(parts)
    size = stacked.shape[1]
    factored = lapack.dgeqrf(stacked, lwork=64 * size)[0][:size]
    upper = np.zeros((size, size))
    upper[: len(factored)] = factored * (np.arange(len(factored))[:, None] <= np.arange(size))
    return upper


def _jacobian(matrix: Callable[..., Tensor], layout: Layout, v: np.ndarray, arrays: Batch) -> Any:
    twice = lambda v: (matrix(as_tree(layout, v), *arrays),) * 2
    return mg.jacfwd(twice, has_aux=True)(v)


def _dense(block: Block) -> np.ndarray:
    """X, and the intercept's column of ones."""
    return as_dense((block.columns(),))[0]


def _kron(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return A * B if B.size == 1 else np.kron(A, B)  # which takes as long as the rest of a small table
