"""The pseudoinverse, and least squares by way of it."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from minigrad.core.graph import is_traced
from minigrad.core.tensor import Array, Tensor, TensorLike, bind, wrap
from minigrad.ops.base import primitive
from minigrad.ops.dispatch import on_need
from minigrad.ops.linalg.decompositions import matrices, svd, symmetric
from minigrad.ops.pointwise import as_float, astype, promote
from minigrad.ops.shapes import zeros_like

NEGLIGIBLE = 1e-12  # a singular value so far below the largest is taken for a rounded zero


def _counts(s: Array, rcond: float) -> Array:
    return s > rcond * s[..., :1]


def _spectrum(a: Array, rcond: float) -> tuple[Any, ...]:
    """U, s and Vᵀ, and 1 / s with 0 for the singular values that are cut off."""
    u, s, vt = svd(a, full_matrices=False)
    factors: Any = u, s, vt, np.where(_counts(s, rcond), 1 / np.where(s == 0, 1, s), 0)
    return factors if isinstance(a, Tensor) else tuple(x.numpy() for x in factors)


def _pseudoinverse(a: Array, rcond: float) -> Array:
    u, _, vt, inverses = _spectrum(a, rcond)
    return (vt.mT * inverses[..., None, :]) @ u.mT


def _pull(g: Array, p: Array, inputs: Sequence[Array], wanted: Sequence[bool], rcond: float) -> list[Array | None]:
    # The rule of Golub and Pereyra (1973), for changes that keep the rank. It needs no singular vectors, which have
    # no derivative where singular values are equal. The products are ordered so that none is larger than a.
    a, g, p = (x.mT if p.shape[-2] > p.shape[-1] else x for x in (inputs[0], g, p))
    to_range, to_null = g.mT @ (p @ p.mT), p.mT @ (p @ g.mT)
    result = to_range - a @ (p @ to_range) + to_null - to_null @ (p @ a) - p.mT @ (g @ p.mT)
    if rcond > NEGLIGIBLE:  # what is cut off need not be 0: each value s that is, beside a kept S, adds terms in s / S
        u, s, vt, inverses = _spectrum(a, rcond)
        ratio = inverses[..., None] * np.where(inverses == 0, s, 0)[..., None, :]
        weight, h = inverses[..., None] ** 2 * ratio / (1 - ratio * ratio), vt @ g @ u
        result = result + u @ ((weight + weight.mT) * h + (weight * ratio + (weight * ratio).mT) * h.mT) @ vt
    return [result if result.shape[-2:] == inputs[0].shape[-2:] else result.mT]


PINV = primitive(
    "pinv",
    value=_pseudoinverse,
    infer=lambda a, rcond: ((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype),
    pull=_pull,
    code=_pseudoinverse,
)


@on_need("linalg.pinv")
def pinv(
    a: TensorLike, rcond: float | None = None, hermitian: bool = False, *, rtol: float | EllipsisType | None = ...
) -> Tensor:
    """The pseudoinverse. Singular values up to `rcond`, by default 1e-15, times the largest count as 0.

    `rtol` is another name for `rcond`, for which None means max(m, n) times the precision. The derivative holds the
    rank fixed.
    """
    a = symmetric(a) if hermitian else matrices(a)
    if rtol is not ...:
        if rcond is not None:
            raise ValueError("rcond and rtol are two names for one argument; give one of them")
        rcond = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    if rcond is not None and np.ndim(rcond):
        raise ValueError("pinv takes one number as rcond or rtol, not an array")
    return bind(PINV, a, rcond=1e-15 if rcond is None else float(rcond))


@on_need("linalg.lstsq")
def lstsq(a: TensorLike, b: TensorLike, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest x that minimizes ‖a x - b‖, the sums of squared residuals, a's rank and its singular values.

    As in NumPy, there are no sums unless a is tall and of full rank. Under `jit` and `vmap` a shape cannot depend
    on the rank, so every tall a has them.

    >>> lstsq([[1.0], [1.0]], [1.0, 3.0])[:2]
    (Tensor([2.]), Tensor([2.]))
    """
    a, b = map(wrap, promote([as_float(a), as_float(b)])[0])
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(
            f"lstsq needs a matrix, and a vector or matrix with as many rows, not {a.shape} and {b.shape}"
        )
    (m, n), dtype, eps = a.shape, a.dtype, np.finfo(np.float64).eps
    rcond = max(m, n) * eps if rcond is None else float(rcond)
    if not 0 < rcond < 1:  # LAPACK then takes its own precision
        rcond = eps / 2
    a, b = astype(a, np.float64), astype(b, np.float64)  # as NumPy does; the cut-off assumes it
    x, s = pinv(a, rcond) @ b, svd(a, compute_uv=False)
    rank = _counts(s, rcond).sum(dtype=np.int32)
    has_sums = m > n and (is_traced(rank.node) or rank.item() == n)
    sums = np.atleast_1d(((b - a @ x) ** 2).sum(0)) if has_sums else zeros_like(x, shape=0)
    return astype(x, dtype), astype(sums, dtype), rank, astype(s, dtype)
