"""A problem around its optimum: its curvature there, and how far each row pulls the optimum.

Everything is measured along the columns of a `basis` in which the parameters have equal sizes. `designs.py` has a
better one for the problems that have a design matrix.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import auto_jit
from optim.data.checks import as_dense
from optim.data.sources import Batch
from optim.inference.table import listed
from optim.leaves import Layout, Tree
from optim.problems.objective import Objective

Total = Callable[[Tree, Batch], Tensor]

SINGULAR = 1e-13  # a direction with this share of the greatest curvature, or spread, has only rounding
BLOCK_NUMBERS = 2**20  # rows × parameters held at once
_HIGH_LEVERAGE = 1 / 3
_ALONE = 1e-8  # a row whose leverage is this near to 1 determines some direction by itself
_EAGER_SECONDS = 3e-3  # of a small Hessian


class Sample(NamedTuple):
    """How the rows count. A row is as many observations as its weight, or one if the weights are `importance`."""

    size: float  # the number of observations
    importance: bool


class Optimum:
    """Refuses a point at which the data do not determine x.

    `gradient` and `inverse`, that of the mean Hessian, are in the basis. The length of a vector v there is ‖root·v‖.
    """

    outputs = 1  # that share the parameters' columns
    is_convex = False  # whether that is known

    def __init__(
        self, objective: Objective, v: np.ndarray, names: np.ndarray, sample: Sample, is_compiled: bool
    ) -> None:
        self.objective, self.problem = objective, objective.problem
        self.v, self.names, self.sample, self.is_compiled = v, names, sample, is_compiled
        self.free = free_parameters(objective)
        self.ridge = objective.l2
        self.block_rows = max(BLOCK_NUMBERS // v.size, 1)
        self.root, self.basis = self._find_basis()
        self.gradient, hessian = self.derivatives(v)
        self.inverse = self._inverted(hessian)

    def _find_basis(self) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.sqrt(np.abs(self._raw[2].diagonal() + self.ridge))
        sizes = np.where(sizes > 0, sizes, 1.0)
        return np.diag(sizes), np.diag(1 / sizes)[:, self.free]

    def derivatives(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian at v, in the basis."""
        _, gradient, hessian = self._raw if v is self.v else self._along(v, np.eye(v.size))
        return self._with_penalty(v, self.basis.T @ gradient, self.basis.T @ hessian @ self.basis)

    def _with_penalty(self, v: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.objective.penalty.l2:
            return gradient, hessian
        pulls = self.basis.T * self.ridge
        return gradient + pulls @ v, hessian + pulls @ self.basis

    @cached_property
    def _raw(self) -> list[np.ndarray]:
        return self._along(self.v, np.eye(self.v.size))

    def _along(self, v: np.ndarray, directions: np.ndarray) -> list[np.ndarray]:
        """The mean loss, its gradient, and its Hessian times each row of `directions`."""
        return self._mean(partial(self._compiled(_hessian_products, self.problem.total), v, directions))

    def _compiled(self, f: Callable[..., Any], loss: Callable[..., Any]) -> Callable[..., Any]:
        """f on this loss and layout: compiled if the run was, and otherwise once a series of calls repays it."""
        f = partial(f, loss, self.objective.layout)
        return mg.jit(f) if self.is_compiled else auto_jit(f, _EAGER_SECONDS)

    def _mean(self, term: Callable[[Batch], Any]) -> list[np.ndarray]:
        sums = self.problem.reduce(lambda block: term(as_dense(block)), rows=self.block_rows)
        return [total / self.problem.n for total in sums]

    def _inverted(self, hessian: np.ndarray) -> np.ndarray:
        from scipy.linalg import lapack

        upper, failed = lapack.dpotrf(hessian)
        root = lapack.dtrtri(upper)[0]
        inverse = root @ root.T
        if not failed and hessian.trace() * inverse.trace() < 1 / SINGULAR:  # which bounds the condition number
            return inverse
        if not np.isfinite(hessian).all():
            raise ValueError("the loss has no finite second derivative at x, which standard errors need")
        values, vectors = np.linalg.eigh(hessian)
        is_flat = values <= SINGULAR * values[-1]
        if not is_flat.any():
            return vectors / values @ vectors.T
        involved = self.involved(vectors[:, is_flat])
        if not self.is_convex and values[0] < -1e-6 * abs(values[-1]):
            raise ValueError(f"x is no minimum: the objective curves downwards in {involved}. Try Newton()")
        raise ValueError(
            f"the Hessian is singular, since the loss is flat in {involved}. That happens when parameters are "
            "redundant; when the classes are separable or a category's counts are all 0, and an L2 penalty mends "
            "what can be so separated; and when the loss is straight between kinks, as a quantile's is"
        )

    def involved(self, directions: np.ndarray) -> str:
        """The names of the parameters that move along these columns, which are given in the basis."""
        units = np.repeat(np.linalg.norm(self.root, axis=0), self.outputs)
        shares = np.linalg.norm(self.basis @ directions, axis=1) * units
        return listed(self.names[shares >= 0.05 * shares.max()])

    def length(self, v: np.ndarray) -> float:
        return float(np.linalg.norm(self.root @ v.reshape(-1, self.outputs)))

    # Covariances

    def inverse_information(self) -> np.ndarray:
        """H⁻¹/n, for a negative log-likelihood."""
        return self.basis @ self.inverse @ self.basis.T / self.sample.size

    def sandwich(self, leaves_out: bool = True) -> np.ndarray:
        """H⁻¹CH⁻¹/n, where C is the second moment of the rows' gradients (White, 1982).

        A row pulls the optimum towards itself, and so shrinks its own gradient by 1 − its leverage. With `leaves_out`
        that is undone, as if the row had been left out of the fit (HC3; MacKinnon and White, 1985). Where one
        row still has much of the say, no variance is less than it would be if all rows had the same noise.
        """
        spread, dispersions, informative, dominant = self.spread(leaves_out)
        bread = self.basis @ self.bread
        covariance = bread @ spread @ bread.T / self.problem.n
        if not dominant:
            return covariance
        # The noise of a row that nearly determines a parameter shows in one residual, which is often small by chance.
        count = self.sample.size
        pooled = dispersions / informative * count / max(count - self.free.sum(), 1)
        factors = np.sqrt(np.fmax(pooled * self.inverse_information().diagonal() / covariance.diagonal(), 1))
        return covariance * np.outer(factors, factors) if np.isfinite(factors).all() else covariance

    @property
    def bread(self) -> np.ndarray:
        return self.inverse

    def spread(self, leaves_out: bool) -> Sequence[np.ndarray | float]:
        """C, in the basis, and the means of `_dispersions`."""
        of_rows = self._compiled(_row_derivatives, self.problem.total)
        inverse = self.basis @ self.inverse @ self.basis.T

        def term(block: Batch) -> Sequence[np.ndarray | float]:
            values, gradients, curvatures = of_rows(self.v, inverse, block)
            rows = gradients @ self.basis, curvatures * leaves_out, self._repeats(self._weights(block))
            return values.sum(), np.abs(values).sum(), self._second_moment(*rows), *self._dispersions(*rows)

        value, size, *spread = self._mean(term)
        if not abs(value - self._raw[0]) <= math.sqrt(self.objective.eps) * size:
            raise ValueError(
                "the loss is not a mean of terms that each depend on one row alone, and robust errors need that. If it "
                'is a negative log-likelihood over the number of rows, use cov="model"'
            )
        return spread

    def _weights(self, block: Batch) -> np.ndarray:
        return np.broadcast_to(self.problem.relative_weights(block), len(block[0]))  # type: ignore[attr-defined]

    def _repeats(self, weights: np.ndarray) -> np.ndarray | float:
        """How many observations each row stands for. One of weight 0 adds nothing, whatever it is divided by."""
        if self.sample.importance or getattr(self.problem, "weights", None) is None:
            return 1.0
        return np.where(weights > 0, weights * self.sample.size / self.problem.n, 1.0)

    def _second_moment(
        self,
        gradients: np.ndarray,
        curvatures: np.ndarray,
        repeats: np.ndarray | float,
        lengths: np.ndarray | float = 1.0,
    ) -> np.ndarray:
        """Σggᵀ/(1 − h)² over the observations in some rows, whose g are the `gradients` times their `lengths`.

        `curvatures` are the rows' own along their pulls u = H⁻¹g, as shares of the mean Hessian's: uᵀHᵢu/uᵀHu.
        """
        rests = 1 - curvatures / (self.problem.n * repeats)
        if rests.min() < _ALONE:
            # Where other rows curve downwards, a leverage may pass 1. That is a large pull, and no error.
            is_alone = (np.abs(rests) < _ALONE) | ((rests < 0) & (repeats < 1))
            if is_alone.any():
                row = is_alone.argmax()
                raise self._alone(1 - rests[row], gradients[row], np.min(repeats) < 1)
        rows = gradients.T * (lengths / rests)
        return rows / repeats @ rows.T

    def _dispersions(self, gradients: np.ndarray, curvatures: np.ndarray, repeats: np.ndarray | float) -> list[float]:
        """Σ gᵀH⁻¹g/curvature, which in least squares is Σr²; the rows in that sum; and the rows of high leverage."""
        is_curved, is_dominant = curvatures > 0, curvatures > _HIGH_LEVERAGE * self.problem.n * repeats
        squares = np.sum(gradients @ self.inverse * gradients, axis=1)[is_curved] / curvatures[is_curved]
        return [squares.sum(), is_curved.sum(), is_dominant.sum()]

    def _alone(self, leverage: float, gradient: np.ndarray, has_fractions: bool) -> ValueError:
        pulled = self.involved(self.inverse @ gradient[:, None]) if gradient.any() else "a parameter"
        hint = ', or try weights="sampling"' if has_fractions else ""
        return ValueError(
            f"a row has a leverage of {leverage:.3g}: it alone determines {pulled}, so its residual says nothing of "
            f'the noise. Drop that column or merge its category, use cov="model"{hint}'
        )

    def check_spread(self, covariance: np.ndarray) -> None:
        """Refuse a sandwich that gives some direction no error at all."""
        if self.objective.penalty.l2:
            return
        to_basis = np.linalg.pinv(self.root @ self.basis) @ self.root
        values, vectors = np.linalg.eigh(to_basis @ covariance @ to_basis.T)
        if (is_still := values <= SINGULAR * values[-1]).any():
            raise ValueError(
                f"no row's gradient varies in {self.involved(vectors[:, is_still])}, so the sandwich is "
                "singular. Parameters may be redundant, or a row with a leverage of 1 may determine them alone"
            )


def free_parameters(objective: Objective) -> np.ndarray:
    """Those that equal bounds do not fix."""
    limits = objective.layout.limits
    if limits and (is_free := limits[0] < limits[1]).any():
        return is_free
    return np.ones(objective.size, bool)


def as_tree(layout: Layout, v: Tensor) -> Tree:
    """In float64, whatever x is, since errors need the digits."""
    return layout.build(layout.split(v, np.float64))


def _each(f: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """f, which returns a tuple, of each row of the arrays: in one batched sweep, or one by one if it branches."""
    try:
        return mg.vmap(f)(*arrays)
    except mg.TraceError:
        return [np.stack(parts) for parts in zip(*map(f, *arrays))]


def _hessian_products(total: Total, layout: Layout, v: np.ndarray, directions: np.ndarray, block: Batch) -> Any:
    f = lambda v: total(as_tree(layout, v), block)
    return *mg.value_and_grad(f)(v), *_each(lambda u: (mg.hvp(f, v, u),), directions)


def _row_derivatives(total: Total, layout: Layout, v: np.ndarray, inverse: np.ndarray, block: Batch) -> Any:
    """Each row's loss, its gradient, and its curvature as `_second_moment` takes it."""

    def of_row(*row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        f = lambda v: total(as_tree(layout, v), tuple(entry[None] for entry in row))
        value, gradient = mg.value_and_grad(f)(v)
        pull = inverse @ gradient
        return value, gradient, pull @ mg.hvp(f, v, pull) / np.maximum(pull @ gradient, 1e-300)

    return _each(of_row, *block)
