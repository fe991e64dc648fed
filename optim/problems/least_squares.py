"""A mean of squared residuals. Their Jacobian gives most of the Hessian, from first derivatives alone."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

import minigrad as mg
from minigrad import Tensor
from minigrad.extend import RowUse, TensorLike, analyze_rows
from optim import methods
from optim.data.checks import as_dense
from optim.data.rows import unnested
from optim.data.sources import Batch
from optim.leaves import FIXED, Layout, Leaves, Tree
from optim.methods.search.control import Array, finite_or_zero
from optim.methods.search.functional import normal_equations
from optim.penalties import Penalty
from optim.problems.base import alone, as_function
from optim.problems.rowwise import triangle
from optim.problems.sums import FiniteSum
from optim.problems.terms import Terms

if TYPE_CHECKING:
    from optim.problems.objective import Objective

Jacobian = Callable[[Array, Batch], tuple[Array, Array]]

_FORWARD_SIZE = 16  # up to so many parameters, forward mode is cheap enough


class LeastSquares(FiniteSum):
    """The mean over rows of ½‖residual(x, *batch)‖², plus a penalty: a curve fit.

    `residual` gets b rows of each array, and returns one number or one array for each row. Without arrays, all
    that `residual(x)` returns is one row. For errors of deviation σ, pass `weights=1/σ²`.

    >>> import optim
    >>> decay = lambda p, t, y: p[0] * np.exp(-p[1] * t) - y
    >>> optim.minimize(LeastSquares(decay, [0, 1, 2], [8, 4, 2]), [1.0, 1.0]).x.round(4)
    array([8.    , 0.6931])
    """

    def __init__(
        self, residual: Callable[..., Any], *arrays: Any, weights: Any = None, penalty: Penalty | None = None
    ) -> None:
        self.residual = as_function("residual", residual)
        residual, arrays = unnested(residual, arrays)
        if not arrays:
            residual, arrays = partial(_one_row, residual), (np.zeros(1),)
        self.matrix = partial(_matrix, residual)
        self.residuals = partial(_weighted, self.matrix, len(arrays))  # of a batch, which may end in weights
        super().__init__(partial(_half_square, self.matrix), *arrays, weights=weights, penalty=penalty)

    def default_method(self, objective: "Objective", batch_size: int | None) -> Any:
        method, penalty = methods.LevenbergMarquardt(), objective.penalty
        is_fit = not batch_size and objective.size <= method.most_parameters
        if is_fit and (penalty.smooth or method.honours(penalty)):
            return method
        return super().default_method(objective, batch_size)

    def terms(self, layout: Layout, wrap: Callable[..., Any]) -> Terms:
        return ResidualTerms(self, layout, wrap)

    def linearized(self, objective: "Objective", v: Array) -> tuple[Array, Array]:
        """R and c such that the mean loss at v + d is ½‖Rd + c‖², up to a constant and the residuals' curvature."""
        block = lambda terms, cells, rows: terms(rows, "linearized", cells, v)[0]
        whole = lambda terms: triangle(self, partial(block, terms, objective.cells), key=(objective.seed, FIXED))
        upper = objective.full_pass(whole)
        return upper[:-1, :-1], upper[:-1, -1]


class ResidualTerms(Terms):
    def __init__(self, problem: LeastSquares, layout: Layout, wrap: Callable[..., Any]) -> None:
        super().__init__(problem.total, layout, wrap)
        self.jacobian = partial(_jacobian, problem.residuals, layout)

    @cached_property
    def _gauss_newton(self) -> Callable[..., Any]:
        jacobian = self.jacobian
        return self.wrap(lambda v, block: normal_equations(*jacobian(v, block)))

    @cached_property
    def _jacobian(self) -> Jacobian:
        return self.wrap(self.jacobian)

    def gauss_newton(self, block: Batch, v: Array) -> Leaves:
        return self._gauss_newton(v, as_dense(block))

    def linearized(self, block: Batch, v: Array) -> Leaves:
        """The Jacobian, with the residuals as one more column. An infinite slope, like that of √x at 0, is left out."""
        return [finite_or_zero(np.column_stack(self._jacobian(v, block)))]


def _weighted(matrix: Callable[..., Tensor], count: int, x: Tree, batch: Batch) -> Tensor:
    """The residuals of the first `count` arrays, each row times the root of its weight if there is one more."""
    residuals = matrix(x, *batch[:count])
    return residuals * mg.sqrt(batch[-1])[:, None] if batch[count:] else residuals


def _jacobian(of_tree: Callable[[Tree, Batch], Tensor], layout: Layout, v: Array, block: Batch) -> tuple[Array, Array]:
    """The Jacobian at a flat x, and the residuals."""

    def weighted(block: Batch, v: Array) -> Tensor:
        return of_tree(layout.build(layout.split(v)), block)

    def twice(v: Array, block: Batch) -> tuple[Any, Any]:
        residuals = weighted(block, v).reshape(-1)
        return residuals, residuals

    if not _suits_reverse_mode(weighted, block, v):
        jacobian, residuals = mg.jacfwd(twice, has_aux=True)(v, block)
    else:
        of_row = lambda *row: mg.jacrev(twice, has_aux=True)(v, tuple(entry[None] for entry in row))
        jacobian, residuals = mg.vmap(of_row)(*block)
    return jacobian.reshape(-1, v.size).astype(np.float64), residuals.reshape(-1).astype(np.float64)


def _suits_reverse_mode(residuals: Callable[[Batch, Array], Any], block: Batch, v: Array) -> bool:
    """Forward mode costs a sweep for each parameter. Reverse mode, row by row, costs one for each residual of a row."""
    if v.size <= _FORWARD_SIZE:
        return False
    try:
        analysis = analyze_rows(residuals, block, v)
    except Exception:  # it cannot be traced, or takes only one number of rows
        return False
    is_apart = block[0].shape[0] == 1 or analysis.uses == [RowUse.APART]
    return is_apart and not analysis.many.draws and 2 * analysis.many.results[0].shape[1] < v.size


def _matrix(residual: Callable[..., Any], x: Any, *batch: Any) -> Any:
    """The residuals, with one row for each row of the batch."""
    rows, values = batch[0].shape[0], alone(residual(x, *batch), "residual must return one array (mg.stack joins them)")
    if (shape := np.shape(values))[:1] != (rows,):
        raise ValueError(
            f"residual must return a number or an array for each of the {rows} rows that it gets, neither squared nor "
            f"summed, but it returned shape {shape}"
        )
    return mg.reshape(values, (rows, math.prod(shape[1:])))


def _half_square(matrix: Callable[..., Any], x: Any, *batch: Any) -> Any:
    return mg.square(matrix(x, *batch)).sum(axis=1) / 2


def _one_row(residual: Callable[..., Any], x: Tree, unused: Array) -> Tensor:
    values = residual(x)
    row = joined(values if isinstance(values, tuple | list) else [values])
    return mg.broadcast_to(row, (unused.shape[0], row.size))


def joined(parts: Sequence[TensorLike]) -> Tensor:
    """Some numbers and arrays as one vector of residuals."""
    rule = "residual must return numbers or arrays"
    return mg.concatenate([mg.reshape(alone(part, rule) if isinstance(part, dict) else part, -1) for part in parts])
