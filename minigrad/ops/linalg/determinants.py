"""The determinant. It is a polynomial, so its derivatives exist at singular matrices too, where no inverse does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.core.graph import Op
from minigrad.core.tensor import Array, Tensor, TensorLike, bind
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.base import primitive, register
from minigrad.ops.linalg.systems import SOLVE, identity_like, lu, square_matrices


def _slogdet_by_lu(a: Tensor) -> tuple[Tensor, Tensor]:
    """In float64: U's diagonal, with a change of sign for each swap of rows."""
    factors, pivots = lu(a)
    diagonal = np.diagonal(factors, 0, -2, -1)
    flips = ((diagonal < 0) ^ (pivots != np.arange(1, a.shape[-1] + 1))).sum(-1)
    return np.where((diagonal == 0).any(-1), 0.0, 1.0 - 2 * (flips % 2)), np.log(abs(diagonal)).sum(-1)  # type: ignore


def _det_by_lu(a: Tensor) -> Tensor:
    sign, logarithm = _slogdet_by_lu(a)
    return (sign * np.exp(logarithm)).astype(a.dtype)


# The functions from here to the declarations run on arrays eagerly, and on Tensors when they are compiled.


def _products_of_others(s: Array) -> Array:
    """For each element along the last axis, the product of all the others, found without dividing."""
    before = lambda s: np.cumprod(np.concatenate([np.ones_like(s[..., :1]), s[..., :-1]], -1), -1)
    return before(s) * before(s[..., ::-1])[..., ::-1]


def _svd(a: Array) -> tuple[Any, ...]:
    """U, s and Vᵀ in float64, and det(U Vᵀ), which is made NaN for a matrix that is not finite."""
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vt = np.linalg.svd(np.where(finite, a, 0).astype(np.float64))
    return u, s, vt, np.where(finite, np.sign(np.linalg.det(u @ vt))[..., None, None], np.nan)


@np.errstate(all="ignore")
def _cofactors(a: Array) -> Array:
    """det(a) a⁻ᵀ or, where that cannot be formed, ±U diag(products of the other singular values) Vᵀ."""
    det = np.linalg.det(a)[..., None, None]
    regular = np.isfinite(det) & (abs(det) >= np.finfo(a.dtype).tiny)
    result = det * np.linalg.inv(np.where(regular, a, identity_like(a))).mT
    formed = (regular & np.isfinite(result)).all((-2, -1), keepdims=True)

    def mended(_: object) -> list[Any]:
        u, s, vt, sign = _svd(np.where(formed, 0, a))
        return [np.where(formed, result, (sign * (u * _products_of_others(s)[..., None, :]) @ vt).astype(a.dtype))]

    if isinstance(a, Tensor):
        from minigrad.transforms.control.cond import cond_flat  # here, since the transforms are built on the ops

        return cond_flat(formed.all(), lambda _: [result], mended, [])[0]
    return result if formed.all() else mended([])[0]


@np.errstate(all="ignore")
def _cofactor_slope(a: Array, e: Array) -> Array:
    """The derivative of the cofactors in the direction e, worked out in the bases that make a diagonal."""
    u, s, vt, sign = _svd(a)
    eye = np.eye(a.shape[-1], dtype=bool)
    minors = np.where(eye, 0, _products_of_others(np.where(eye, 1, s[..., None, :])))  # all but sᵢ and sⱼ
    f = u.mT @ e @ vt.mT
    slope = np.where(eye, minors @ np.diagonal(f, 0, -2, -1)[..., None], -minors * f.mT)
    return (sign * u @ slope @ vt).astype(a.dtype)


def _pull_slope(g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool]) -> list[Array | None]:
    # The derivative of det along g is the sum over j of det(a with column j taken from g), which gives every order.
    a, e = inputs
    to_a = None
    if wanted[0]:
        column = np.eye(a.shape[-1], dtype=bool)[:, None, :]
        replaced = np.where(column, g[..., None, :, :], a[..., None, :, :])
        to_a = np.where(column, 0, bind(COFACTOR_SLOPE, replaced, np.where(column, 0, e[..., None, :, :]))).sum(-3)
    return [to_a, bind(COFACTOR_SLOPE, a, g) if wanted[1] else None]


DET = primitive(
    "det",
    value=np.linalg.det,
    infer=lambda a: (a.shape[:-2], a.dtype),
    pull=lambda g, out, inputs, wanted: [g[..., None, None] * bind(COFACTORS, inputs[0])],
    code=_det_by_lu,
)
COFACTORS: Op = primitive(
    "cofactors",
    value=_cofactors,
    infer=lambda a: (a.shape, a.dtype),
    pull=lambda g, out, inputs, wanted: [bind(COFACTOR_SLOPE, inputs[0], g)],  # a Hessian is its own transpose
    push=lambda tangents, out, inputs: bind(COFACTOR_SLOPE, inputs[0], tangents[0]),
    code=_cofactors,
)
COFACTOR_SLOPE: Op = primitive(
    "cofactor_slope",
    value=_cofactor_slope,
    infer=lambda a, e: (np.broadcast_shapes(a.shape, e.shape), a.dtype),
    pull=_pull_slope,
    code=_cofactor_slope,
)
LOGDET = primitive(
    "logdet",
    value=lambda a: np.linalg.slogdet(a).logabsdet,
    infer=lambda a: (a.shape[:-2], a.dtype),
    pull=lambda g, out, xs, wanted: [g[..., None, None] * bind(SOLVE, xs[0], identity_like(xs[0]), transposed=True)],
    code=lambda a: _slogdet_by_lu(a)[1].astype(a.dtype),
)
DET_SIGN = primitive(
    "det_sign",
    value=lambda a: np.linalg.slogdet(a).sign,
    infer=lambda a: (a.shape[:-2], a.dtype),
    pull=lambda g, out, inputs, wanted: [None],
    code=lambda a: _slogdet_by_lu(a)[0].astype(a.dtype),
)


@register("linalg.det")
def det(a: TensorLike) -> Tensor:
    """The determinant. It has all its derivatives at singular matrices too."""
    return bind(DET, square_matrices(a))


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@register("linalg.slogdet")
def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its absolute value."""
    a = square_matrices(a)
    return SlogdetResult(bind(DET_SIGN, stop_gradient(a)), bind(LOGDET, a))
