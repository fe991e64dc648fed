"""A mean of squared residuals. Their Jacobian gives most of the Hessian, from first derivatives alone."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import minigrad as mg
from optim import methods
from optim.data.sources import Batch
from optim.leaves import FIXED, Layout, Leaves
from optim.penalties import Penalty
from optim.problems.base import Load, alone, as_function
from optim.problems.rowwise import triangle
from optim.problems.sums import FiniteSum
from optim.problems.terms import Terms


class LeastSquares(FiniteSum):
    """The mean over rows of ½‖residual(x, *batch)‖², plus a penalty: a curve fit.

    `residual` gets b rows of each array, and returns one number or one array for each row. Without arrays, all
    that `residual(x)` returns is one row. For errors of deviation σ, pass `weights=1/σ²`.

    >>> import optim
    >>> decay = lambda p, t, y: p[0] * np.exp(-p[1] * t) - y
    >>> optim.minimize(LeastSquares(decay, [0, 1, 2], [8, 4, 2]), [1.0, 1.0]).x.round(4)
    array([8.    , 0.6931])
    """

    has_residuals = True

    def __init__(
        self, residual: Callable[..., Any], *arrays: Any, weights: Any = None, penalty: Penalty | None = None
    ) -> None:
        self.residual = as_function("residual", residual)
        if not arrays:
            residual, arrays = partial(_one_row, residual), (np.zeros(1),)
        self.matrix = partial(_matrix, residual)
        super().__init__(partial(_half_square, self.matrix), *arrays, weights=weights, penalty=penalty)

    def default_method(self, objective: Any, batch_size: int | None) -> Any:
        method, penalty = methods.LevenbergMarquardt(), objective.penalty
        is_fit = not batch_size and objective.size <= method.most_parameters
        if is_fit and (penalty.smooth or method.honours(penalty)):
            return method
        return super().default_method(objective, batch_size)

    def terms(self, layout: Layout, wrap: Callable[..., Any]) -> Terms:
        return ResidualTerms(self, layout, wrap)

    def linearized(self, objective: Any, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """R and c such that the mean loss at v + d is ½‖Rd + c‖², up to a constant and the residuals' curvature."""
        key = objective.seed, FIXED
        block = lambda terms, cells, rows: terms(rows, "linearized", cells, v)[0]
        whole = lambda terms: triangle(self, partial(block, terms, objective.cells), objective.rows, key)
        objective.passes += 1
        upper = objective.full_pass(whole)
        return upper[:-1, :-1], upper[:-1, -1]

    def residuals_in_row(self, x: Any, rows: int = 1) -> int:
        first_rows = lambda part: part.rows(np.arange(rows) % part.n)[: len(part.arrays)]
        with np.errstate(all="ignore"), mg.no_grad():
            return self.probe(lambda part: part.matrix(x, *first_rows(part)).shape[1])

    def try_loss(self, points: Callable[[], Iterator[Any]], head: Batch) -> Load:
        x = next(points())
        if self.n > 1 and self.residuals_in_row(x, 2) != self.residuals_in_row(x, 3):
            raise ValueError(
                "a row has more residuals in a larger batch, as when predictions of shape (b, 1) meet targets of shape "
                "(b,), or the function reads an array that it was not given; each row must stand alone"
            )
        return super().try_loss(points, head)


class ResidualTerms(Terms):
    def __init__(self, problem: LeastSquares, layout: Layout, wrap: Callable[..., Any]) -> None:
        super().__init__(problem.total, layout, wrap)
        matrix, count = problem.matrix, len(problem.arrays)

        def weighted(v: Any, block: Batch) -> tuple[Any, Any]:
            residuals = matrix(layout.build(layout.split(v)), *block[:count])
            residuals = (residuals * mg.sqrt(block[-1])[:, None] if block[count:] else residuals).reshape(-1)
            return residuals, residuals

        self._jacobian = wrap(mg.jacfwd(weighted, has_aux=True))

    def linearized(self, block: Batch, v: np.ndarray) -> Leaves:
        """The Jacobian, with the residuals as one more column. An infinite slope, like that of √x at 0, is left out."""
        both = np.column_stack(self._jacobian(v, block)).astype(np.float64, copy=False)
        return [np.where(np.isfinite(both), both, 0.0)]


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


def _one_row(residual: Callable[..., Any], x: Any, unused: Any) -> Any:
    values = residual(x)
    parts = values if isinstance(values, tuple | list) else [values]
    rule = "residual must return numbers or arrays"
    row = mg.concatenate([mg.reshape(alone(part, rule) if isinstance(part, dict) else part, -1) for part in parts])
    return mg.broadcast_to(row, (unused.shape[0], row.size))
