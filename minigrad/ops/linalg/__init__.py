"""Norms and factorizations. Under `jit`, LAPACK runs the factorizations between kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.tensor import Tensor, bind, wrap
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.base import composite, primitive, register
from minigrad.ops.linalg.determinants import DET
from minigrad.ops.pointwise import as_float, astype, promote
from minigrad.ops.reductions import vector_norm
from minigrad.ops.shapes import moveaxis, reshape, with_rank

__all__ = ["cholesky", "norm", "slogdet", "solve"]


def _identity_like(a: Any) -> np.ndarray:
    return np.eye(a.shape[-1], dtype=a.dtype)


def _pull_solve(g: Any, out: Any, inputs: Any, wanted: Any) -> list[Any]:
    adjoint = bind(SOLVE, inputs[0].mT, g)
    return [-(adjoint @ out.mT) if wanted[0] else None, adjoint]


def _pull_cholesky(g: Any, factor: Any, inputs: Any, wanted: Any) -> list[Any]:
    # With Φ the lower triangle with its diagonal halved, S = L⁻ᵀ Φ(Lᵀ g) L⁻¹ (Murray, 2016). Only the lower triangle
    # of the input is read, so the entries above the diagonal hand their share to those below.
    phi = np.tri(g.shape[-1], dtype=g.dtype) - _identity_like(g) / 2
    s = bind(SOLVE, factor.mT, bind(SOLVE, factor.mT, phi * (factor.mT @ np.tril(g))).mT)
    return [phi * (s + s.mT)]


SOLVE = primitive(
    "solve",
    value=np.linalg.solve,
    infer=lambda a, b: (np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], a.dtype),
    pull=_pull_solve,
    batch=lambda inputs, batched, size: _batch_solve(inputs[0], inputs[1], batched),
)
CHOLESKY = primitive("cholesky", value=np.linalg.cholesky, infer=lambda a: (a.shape, a.dtype), pull=_pull_cholesky)
LOGDET = primitive(
    "logdet",
    value=lambda a: np.linalg.slogdet(a).logabsdet,
    infer=lambda a: (a.shape[:-2], a.dtype),
    pull=lambda g, out, inputs, wanted: [g[..., None, None] * bind(SOLVE, inputs[0].mT, _identity_like(inputs[0]))],
)
DET_SIGN = primitive(
    "det_sign",
    value=lambda a: np.linalg.slogdet(a).sign,
    infer=lambda a: (a.shape[:-2], a.dtype),
    pull=lambda g, out, inputs, wanted: [None],
)


def _batch_solve(a: Tensor, b: Tensor, batched: Any) -> Tensor:
    if not batched[0] and a.ndim == 2:  # one factorization serves the whole batch: its systems become columns
        columns = moveaxis(b, -2, 0)
        solved = solve(a, reshape(columns, (len(a), math.prod(columns.shape[1:]))))
        return moveaxis(reshape(solved, columns.shape), 0, -2)
    rank = max(a.ndim - batched[0], b.ndim - batched[1])
    return solve(*(with_rank(x, rank) if has else x for x, has in zip((a, b), batched)))


def _square_matrices(a: Any) -> Tensor:
    a = as_float(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"expected a square matrix, or a stack of them, but the shape is {a.shape}")
    return a


@register("linalg.solve")
def solve(a: Any, b: Any) -> Tensor:
    """The x with `a @ x == b`, for a vector b, a matrix or a stack of matrices."""
    a, b = map(wrap, promote([as_float(a), as_float(b)])[0])
    if not b.ndim or _square_matrices(a).shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} do not match")
    return bind(SOLVE, a, b[:, None])[..., 0] if b.ndim == 1 else bind(SOLVE, a, b)


@register("linalg.cholesky")
def cholesky(a: Any, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L.T == a`. As in NumPy, only the lower triangle of a is read, so the gradient
    is lower triangular too; `cholesky((a + a.T) / 2)` has a symmetric one."""
    a = _square_matrices(a)
    return bind(CHOLESKY, a.mT).mT if upper else bind(CHOLESKY, a)


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@register("linalg.slogdet")
def slogdet(a: Any) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its absolute value."""
    a = _square_matrices(a)
    return SlogdetResult(bind(DET_SIGN, stop_gradient(a)), bind(LOGDET, a))


@register("linalg.inv")
def inv(a: Tensor) -> Tensor:
    return solve(a, _identity_like(_square_matrices(a)))


@register("linalg.det")
def det(a: Tensor) -> Tensor:
    return bind(DET, _square_matrices(a))


@register("linalg.norm")
@composite
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """A vector norm of any order, or a matrix norm of order "fro", ±1 or ±inf. Its gradient at 0 is 0."""
    x = as_float(x)
    axes = tuple(range(x.ndim)) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    if ord is None or (ord, len(axes)) in [(2, 1), ("fro", 2)]:
        return vector_norm(x, axes, keepdims)
    floor = None if x.size else 0  # the norm of nothing
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        lines = abs(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        return lines.max(axes, keepdims=keepdims, initial=floor) if ord > 0 else lines.min(axes, keepdims=keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"norm: order {ord!r} over {len(axes)} axes is not supported")
    if math.isinf(ord):
        return abs(x).max(axes, keepdims=keepdims, initial=floor) if ord > 0 else abs(x).min(axes, keepdims=keepdims)
    if ord == 0:
        return astype(x != 0, x.dtype).sum(axes, keepdims=keepdims)
    return abs(x).sum(axes, keepdims=keepdims) if ord == 1 else vector_norm(x, axes, keepdims, float(ord))
