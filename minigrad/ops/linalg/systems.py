"""Square linear systems: general, triangular, and positive definite by way of Cholesky's factor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.linalg import LinAlgError

from minigrad.core.graph import Node, Op, Shape, Spec
from minigrad.core.tensor import Array, Tensor, TensorLike, as_tensor, bind, unchanged, wrap
from minigrad.ops.base import infer_bundle, primitive, register, unbundle
from minigrad.ops.dispatch import on_need
from minigrad.ops.pointwise import FLOAT64, Formula, as_float, promote, require, where
from minigrad.ops.shapes import broadcast_to, moveaxis, reshape, with_rank


def identity_like(a: Array) -> np.ndarray:
    return np.eye(a.shape[-1], dtype=a.dtype)


def square_matrices(a: TensorLike) -> Tensor:
    a = as_float(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"expected a square matrix, or a stack of them, but the shape is {a.shape}")
    return a


def _solution_shape(a: Node, b: Node, *pivots: Node, transposed: bool) -> tuple[Shape, np.dtype]:
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype


# These two exist in compiled code only, where every solve with a matrix, and its determinant, share one factorization.
_LU = Op("lu", value=None, infer=infer_bundle, lower=lambda to, a, specs: to.lapack(a).lu())
_SOLVE_LU = Op(
    "solve_lu",
    value=None,
    infer=_solution_shape,
    lower=lambda to, factors, b, pivots, transposed: to.lapack(factors, b).solve_lu(pivots, transposed),
)


def lu(a: Tensor) -> list[Tensor]:
    """For an op's `code`: both factors in one float64 matrix, and the row that each step swapped in, from 1."""
    specs = Spec(a.shape, FLOAT64), Spec(a.shape[:-1], np.dtype(np.int32))
    return unbundle(bind(_LU, a, specs=specs), specs)


def _solve_by_lu(a: Tensor, b: Tensor, transposed: bool) -> Tensor:
    factors, pivots = lu(a)
    return bind(_SOLVE_LU, factors, b, pivots, transposed=transposed)


def _solver(name: str, value: Formula, part_read: Formula, **compiled: Callable[..., object]) -> Op:
    """Declare the op x = a⁻¹ b, or a⁻ᵀ b if `transposed`. Its adjoint has the same a, so one factor serves both."""

    def pull(
        g: Array, x: Array, inputs: Sequence[Array], wanted: Sequence[bool], transposed: bool
    ) -> list[Array | None]:
        adjoint = bind(op, inputs[0], g, transposed=not transposed)
        left, right = (x, adjoint) if transposed else (adjoint, x)
        return [part_read(-(left @ right.mT)) if wanted[0] else None, adjoint]

    def batch(inputs: Sequence[Array], batched: Sequence[bool], size: int, transposed: bool) -> Tensor:
        rank = max(x.ndim - has for x, has in zip(inputs, batched))
        a, b = (with_rank(x, rank) if has else x for x, has in zip(inputs, batched))
        return _solved(op, a, b, transposed)

    op = primitive(name, value=value, infer=_solution_shape, pull=pull, batch=batch, **compiled)
    return op


def _solved(op: Op, a: TensorLike, b: TensorLike, transposed: bool = False) -> Tensor:
    """Apply a solver to a vector, a matrix or a stack of matrices."""
    a, b = map(wrap, promote([square_matrices(a), as_float(b)])[0])
    if not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"{op.name}: shapes {a.shape} and {b.shape} do not match")
    if b.ndim == 1:
        return bind(op, a, b[:, None], transposed=transposed)[..., 0]
    if a.ndim == 2 < b.ndim:  # one factorization serves the whole stack: its systems become columns
        columns = moveaxis(b, -2, 0)
        solved = bind(op, a, reshape(columns, (len(a), math.prod(columns.shape[1:]))), transposed=transposed)
        return moveaxis(reshape(solved, columns.shape), 0, -2)
    return bind(op, a, b, transposed=transposed)


def _solve_upper(u: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Back substitution by halves, in NumPy: SciPy has a BLAS of its own, whose threads would fight with NumPy's."""
    half = u.shape[-1] // 2
    if half <= 32:
        return np.linalg.solve(u, b)  # it finds nothing to eliminate
    last = _solve_upper(u[..., half:, half:], b[..., half:, :])
    first = _solve_upper(u[..., :half, :half], b[..., :half, :] - u[..., :half, half:] @ last)
    return np.concatenate([first, last], -2)


def _substitute(a: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
    if transposed:
        return _solve_upper(np.tril(a).mT, b)
    return _solve_upper(np.triu(a[..., ::-1, ::-1]), b[..., ::-1, :])[..., ::-1, :]


def _pull_cholesky(g: Array, factor: Array, inputs: Sequence[Array], wanted: Sequence[bool]) -> list[Array | None]:
    # S = L⁻ᵀ M L⁻¹, where M mirrors the lower triangle of Lᵀ g (Murray, 2016). Only the lower triangle of the input is
    # read, so it gets all of S's entries there, and half of those on the diagonal.
    lower, m = np.tri(g.shape[-1], dtype=bool), factor.mT @ np.tril(g)
    back = partial(bind, SOLVE_LOWER, factor, transposed=True)
    return [(lower - identity_like(g) / 2) * back(back(np.where(lower, m, m.mT)).mT)]


SOLVE = _solver(
    "solve",
    value=lambda a, b, transposed: np.linalg.solve(a.mT if transposed else a, b),
    part_read=lambda a: a,
    code=_solve_by_lu,
)
SOLVE_LOWER = _solver(
    "solve_triangular",
    value=_substitute,
    part_read=np.tril,
    lower=lambda to, a, b, transposed: to.lapack(a, b).solve_lower(transposed),
)
CHOLESKY = primitive(
    "cholesky",
    value=np.linalg.cholesky,
    infer=lambda a: (a.shape, a.dtype),
    pull=_pull_cholesky,
    lower=lambda to, a: to.lapack(a).cholesky(),
)


@register("linalg.solve")
def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """The x with `a @ x == b`, for a vector b, a matrix or a stack of matrices."""
    return _solved(SOLVE, a, b)


@register("linalg.inv")
def inv(a: TensorLike) -> Tensor:
    """The inverse. `solve` is quicker and more accurate than a product with it."""
    return solve(a, identity_like(square_matrices(a)))


@register("linalg.cholesky")
def cholesky(a: TensorLike, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L.T == a`. As in NumPy, only the lower triangle of a is read, so the gradient
    is lower triangular too; `cholesky((a + a.T) / 2)` has a symmetric one."""
    a = square_matrices(a)
    return bind(CHOLESKY, a.mT).mT if upper else bind(CHOLESKY, a)


def finite(x: TensorLike, message: str = "array must not contain infs or NaNs") -> Tensor:
    """x, checked. `LinAlgError` is a `ValueError`, and one from which a line search backs off."""
    return require(x, np.isfinite(as_float(x)), message, LinAlgError)


def solve_triangular(
    a: TensorLike,
    b: TensorLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """The x with `a @ x == b`, or `a.T @ x == b` if `trans` is 1 or "T", reading one triangle of a only.

    The arguments are SciPy's. `overwrite_b` only permits what never happens to a Tensor.

    >>> solve_triangular([[2.0, 0.0], [1.0, 1.0]], [4.0, 5.0], lower=True)
    Tensor([2., 3.])
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    a, b = (square_matrices(finite(a)), finite(b)) if check_finite else (square_matrices(a), b)
    if unit_diagonal:
        a = where(np.eye(a.shape[-1], dtype=bool), 1, a)
    transposed = trans not in (0, "N")
    return _solved(SOLVE_LOWER, a, b, transposed) if lower else _solved(SOLVE_LOWER, a.mT, b, not transposed)


def cho_solve(
    c_and_lower: tuple[TensorLike, bool], b: TensorLike, overwrite_b: bool = False, check_finite: bool = True
) -> Tensor:
    """The x with `a @ x == b`, given a's Cholesky factor and whether it is the lower one. The arguments are SciPy's.

    >>> cho_solve((cholesky([[4.0, 2.0], [2.0, 2.0]]), True), [6.0, 4.0])
    Tensor([1., 1.])
    """
    if not isinstance(c_and_lower, (tuple, list)) or len(c_and_lower) != 2 or np.ndim(c_and_lower[1]):
        raise TypeError("cho_solve takes the pair (factor, lower) first, such as (np.linalg.cholesky(a), True)")
    c, lower = c_and_lower
    c, b = (square_matrices(finite(c)), finite(b)) if check_finite else (square_matrices(c), as_tensor(b))
    factor, columns = c if lower else c.mT, b[:, None] if b.ndim == 1 else b
    x = _solved(SOLVE_LOWER, factor, _solved(SOLVE_LOWER, factor, columns), transposed=True)
    return x[..., 0] if b.ndim == 1 else x


@on_need("linalg.matrix_power")
def matrix_power(a: TensorLike, n: int) -> Tensor:
    """The product of n copies of a, or of -n copies of its inverse, by repeated squaring."""
    a, n = as_tensor(a), operator.index(n)
    square_matrices(a)
    if n <= 0:
        return matrix_power(inv(a), -n) if n else unchanged(broadcast_to(identity_like(a), a.shape))
    if n == 1:
        return unchanged(a)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half
