"""The decompositions with orthogonal factors: eigenvalues of symmetric matrices, singular values, and QR.

Where eigenvalues or singular values are equal, their vectors are not determined, and have no derivative. The rules
then give NaN, but only if those very vectors are used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from minigrad.core.arrays import filled, or_zeros
from minigrad.core.graph import Parts, Shape, Spec, is_traced
from minigrad.core.tensor import Array, Tensor, TensorLike, bind
from minigrad.ops.base import infer_bundle, primitive, unbundle
from minigrad.ops.dispatch import on_need
from minigrad.ops.linalg.systems import SOLVE_LOWER, finite, square_matrices
from minigrad.ops.pointwise import as_float, chain, where

_RESOLUTION = 0.75  # values count as equal within this power of the precision, relative to the largest


def matrices(a: TensorLike) -> Tensor:
    a = as_float(a)
    if a.ndim < 2:
        raise LinAlgError(f"expected a matrix, or a stack of them, but the shape is {a.shape}")
    return a


def symmetric(a: TensorLike, lower: bool = True) -> Tensor:
    """The symmetric matrix that has one of a's triangles."""
    a = square_matrices(a)
    return where(np.tri(a.shape[-1], dtype=bool) == lower, a, a.mT)


def _decomposition(
    name: str,
    value: Callable[[np.ndarray, bool], Iterable[np.ndarray]],
    shapes: Callable[..., list[Shape]],
    pull: Callable[..., Array],
    lower: Callable[..., object],
) -> Callable[..., list[Any]]:
    """Declare an op from a stack of matrices to their factors, and return the function that applies it.

    `shapes(m, n, i, j)` gives the shapes of the factors of an m × n matrix, if the orthogonal ones hold i vectors on
    the left and j on the right: min(m, n), or with `full` enough for a square. The rule is `pull(g, *factors)`.
    """

    def factors(a: Array, full: bool = False, specs: tuple[Spec, ...] | None = None) -> list[Any]:
        m, n = a.shape[-2:]
        inner = (m, n) if full else (min(m, n),) * 2
        specs = tuple(Spec(a.shape[:-2] + shape, a.dtype) for shape in shapes(m, n, *inner))
        return unbundle(bind(op, a, full=full, specs=specs), specs)

    def pull_factors(
        g: Parts, out: Array, inputs: Sequence[Array], wanted: Sequence[bool], full: bool, specs: tuple[Spec, ...]
    ) -> list[Array | None]:
        # An inner trace can capture only arrays, so it factors again. The compiler merges the two.
        is_captured = isinstance(out, Tensor) and is_traced(out.node)
        return [pull(g, *(factors(inputs[0], full) if is_captured else unbundle(out, specs)))]

    op = primitive(
        name,
        value=lambda a, full, specs: tuple(value(a, full)),
        infer=infer_bundle,
        pull=pull_factors,
        batch=lambda inputs, batched, size, full, specs: factors(inputs[0], full),
        lower=lambda to, a, full, specs: lower(to.lapack(a), full),
        replay=factors,
    )
    return factors


# A cotangent times marks that are NaN for undetermined vectors and 1 for the others. In reverse mode a cotangent of 0,
# which means that the vector is not used, stays 0. Forward mode, which is the transpose, spoils the whole vector.
UNLESS_USED = primitive(
    "unless_used",
    value=lambda g, marks: np.where(g == 0, 0, g * marks),
    infer=lambda g, marks: (np.broadcast_shapes(g.shape, marks.shape), g.dtype),
    pull=lambda t, out, inputs, wanted: [t * inputs[1], None],
    code=lambda g, marks: np.where(g == 0, 0, g * marks),
)


def _nan_where(condition: Array | np.bool_, like: Array) -> Array:
    return np.where(condition, math.nan, 1).astype(like.dtype)


def _spoiled(g: Array, is_undetermined: Array) -> Array:
    """The cotangent of some vectors, with NaN where it uses one that has no derivative."""
    return bind(UNLESS_USED, g, _nan_where(is_undetermined, g))


def _is_negligible(divisor: Array, scale: Array) -> Array:
    """Whether a divisor is so small that it would only magnify rounding errors."""
    return np.abs(divisor) <= np.finfo(divisor.dtype).eps ** _RESOLUTION * scale


def _ties(values: Array, g_values: Array) -> tuple[Any, Any, Any]:
    """For eigenvalues or singular values: which pairs are equal, which values have an equal, and a factor for the rule.

    The factor is NaN if the function treats equal values differently. It can then depend on their vectors in spite of
    a cotangent of 0, as V log(w) Vᵀ does at w = 1.
    """
    scale = np.abs(values).max(-1, keepdims=True, initial=0)[..., None]
    are_equal = _is_negligible(values[..., None, :] - values[..., None], scale)
    g_scale = np.abs(g_values).max(-1, keepdims=True, initial=0)[..., None]
    differ = ~_is_negligible(g_values[..., None, :] - g_values[..., None], g_scale)
    return are_equal, are_equal.sum(-1) > 1, _nan_where((are_equal & differ).any((-2, -1), keepdims=True), values)


def _pull_eigh(g: Parts, w: Array, v: Array) -> Array:
    # With dA seen in the basis V, its diagonal moves the eigenvalues, and entry ij turns vⱼ toward vᵢ by 1/(wⱼ - wᵢ).
    gw = or_zeros(g.get(0), w)
    left = v * gw[..., None, :]
    if 1 in g:
        are_equal, is_tied, factor = _ties(w, gw)
        gaps = np.where(are_equal, math.inf, w[..., None, :] - w[..., None])
        left = factor * (left + v @ (v.mT @ _spoiled(g[1], is_tied[..., None, :]) / gaps))
    return left @ v.mT


def _first_columns(g: Array, q: Array, k: int) -> Array:
    """The cotangent of the first k columns of a completed orthogonal factor, with the share of the others.

    One further column turns only as it must to stay orthogonal. Several could also turn among themselves.
    """
    if q.shape[-1] == k:
        return g
    if q.shape[-1] == k + 1:
        return g[..., :k] - q[..., k:] @ (g[..., k:].mT @ q[..., :k])
    return g[..., :k] + chain(g[..., k:], math.nan).sum(-1, keepdims=True)


def _pull_svd(g: Parts, u: Array, s: Array, vt: Array) -> Array:
    # As for eigh, but U and V turn both together, by differences of singular values, and apart, by their sums.
    k, gs = s.shape[-1], or_zeros(g.get(1), s)
    gu = _first_columns(g[0], u, k) if 0 in g else None
    gv = _first_columns(g[2].mT, vt.mT, k) if 2 in g else None
    u, v = u[..., :k], vt.mT[..., :k]
    result = (u * gs[..., None, :]) @ v.mT
    if gu is None and gv is None:
        return result
    are_equal, is_tied, factor = _ties(s, gs)
    is_zero = _is_negligible(s, s[..., :1])
    # The vectors of a singular value of 0 are free to turn if there are several, or if the matrix is not square.
    is_free = is_zero & (is_tied | (u.shape != v.shape))
    is_used = ~_is_negligible(gs, np.abs(gs).max(-1, keepdims=True, initial=0))
    factor = factor * _nan_where((is_free & is_used).any(-1), s)[..., None, None]
    row, column = s[..., None, :], s[..., None]
    differences, sums = (np.where(are_equal, math.inf, gaps) for gaps in (row - column, row + column))
    for side, (own, other, cotangent) in enumerate([(u, v, gu), (v, u, gv)]):
        if cotangent is not None:
            cotangent = _spoiled(cotangent, (is_tied | is_free)[..., None, :])
            within = own.mT @ cotangent
            turn = (within - within.mT) / 2
            term = own @ (turn / differences + turn / sums)
            if own.shape[-2] > k:  # the vectors can also leave the space that they span
                term = term + (cotangent - own @ within) / np.where(is_zero, math.inf, s)[..., None, :]
            result = result + (other @ term.mT if side else term @ other.mT)
    return factor * result


def _pull_qr(g: Parts, q: Array, r: Array) -> Array:
    # For a square R, it is (gQ + Q S) R⁻ᵀ, where S mirrors the lower triangle of R gRᵀ - gQᵀ Q (Seeger et al., 2017).
    k, n = min(r.shape[-2:]), r.shape[-1]
    gq, gr = _first_columns(or_zeros(g.get(0), q), q, k), np.triu(or_zeros(g.get(1), r)[..., :k, :])
    q, r = q[..., :k], r[..., :k, :]
    # The columns before the first dependent one determine as many columns of Q, and rows of R.
    is_dependent = _is_negligible(np.diagonal(r, 0, -2, -1), np.abs(r[..., :k]).sum(-2))
    is_lost = is_dependent.cumsum(-1) > 0
    gq, gr = _spoiled(gq, is_lost[..., None, :]), _spoiled(gr, is_lost[..., None])
    # Every further column y of the matrix gives that of R as Qᵀ y.
    is_further = np.concatenate([is_lost, filled((*is_lost.shape[:-1], n - k), True, bool)], -1)[..., None, :]
    g_further, g_square = np.where(is_further, gr, 0), np.where(is_further, 0, gr)[..., :k]
    gq = gq + q @ (r @ g_further.mT)
    square = np.where(is_lost[..., None, :], np.eye(k, dtype=r.dtype), r[..., :k])
    m = square @ g_square.mT - gq.mT @ q
    numerator = gq + q @ np.where(np.tri(k, dtype=bool), m, m.mT)
    result = bind(SOLVE_LOWER, square.mT, numerator.mT, transposed=True).mT
    return np.concatenate([result, filled((*result.shape[:-1], n - k), 0, r.dtype)], -1) + q @ g_further


_eigh = _decomposition(
    "eigh",
    value=lambda a, full: np.linalg.eigh(a),
    shapes=lambda m, n, i, j: [(n,), (n, n)],
    pull=_pull_eigh,
    lower=lambda lapack, full: lapack.eigh(),
)
_svd = _decomposition(
    "svd",
    value=np.linalg.svd,
    shapes=lambda m, n, i, j: [(m, i), (min(m, n),), (j, n)],
    pull=_pull_svd,
    lower=lambda lapack, full: lapack.svd(full),
)
_qr = _decomposition(
    "qr",
    value=lambda a, full: np.linalg.qr(a, "complete" if full else "reduced"),
    shapes=lambda m, n, i, j: [(m, i), (i, n)],
    pull=_pull_qr,
    lower=lambda lapack, full: lapack.qr(full),
)


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


@on_need("linalg.eigh")
def eigh(a: TensorLike, UPLO: str = "L") -> EighResult:
    """The ascending eigenvalues w of a symmetric matrix, and its eigenvectors as the columns of V: a = V diag(w) Vᵀ.

    Only the lower triangle is read, or with "U" the upper one, and the gradient lies in that triangle.

    >>> eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues
    Tensor([1., 3.])
    """
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    return EighResult(*_eigh(symmetric(a, UPLO.upper() == "L")))


@on_need("linalg.eigvalsh")
def eigvalsh(a: TensorLike, UPLO: str = "L") -> Tensor:
    """The eigenvalues that `eigh` gives. A symmetric function of them has its gradient where some are equal too."""
    return eigh(a, UPLO).eigenvalues


@on_need("linalg.svd")
def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """U, the descending singular values S, and Vh, with a = U diag(S) Vh; or S alone, without `compute_uv`.

    `full_matrices` completes U and Vh to squares. If that adds several vectors, their derivative is NaN.
    """
    if hermitian:
        raise ValueError("svd: hermitian=True is not supported; leave it out, or use eigh")
    a = finite(matrices(a), "SVD did not converge")  # on an infinite entry LAPACK may never return
    result = SVDResult(*_svd(a, bool(full_matrices and compute_uv)))
    return result if compute_uv else result.S


@on_need("linalg.qr")
def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """Q with orthonormal columns and an upper triangular R, with a = Q R. "complete" makes Q square; "r" gives R only.

    From the first column of a that depends on those before it, Q's columns and R's rows have the derivative NaN.
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr has the modes reduced, complete and r, not mode={mode!r}")
    result = QRResult(*_qr(matrices(a), mode == "complete"))
    return result.R if mode == "r" else result
