"""Functions of a sequence of samples: running products, polynomials, convolutions, differences and covariances."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from minigrad.core.arrays import filled
from minigrad.core.graph import Node, Op, Shape
from minigrad.core.tensor import Array, Axis, Tensor, TensorLike, as_tensor, bind, unchanged, wrap
from minigrad.ops.arithmetic import sqrt, stop_gradient
from minigrad.ops.base import OPS, primitive
from minigrad.ops.dispatch import all_on_need, on_need
from minigrad.ops.library.arrangement import windows
from minigrad.ops.pointwise import as_float, astype, chain, promote, require, where
from minigrad.ops.reductions import _accumulable, average, cumsum
from minigrad.ops.shapes import along, broadcast_to, concatenate, moveaxis, reshape, squeeze, zeros_like


def _padded(x: Array, before: int, after: int, value: float = 0) -> Array:
    ends = [filled((*x.shape[:-1], n), value, x.dtype) for n in (before, after)]
    return np.concatenate([ends[0], x, ends[1]], -1)


def _pull_cumprod(g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool]) -> list[Array | None]:
    # The cotangent of xᵢ is outᵢ₋₁ rᵢ, where rᵢ = gᵢ + xᵢ₊₁ rᵢ₊₁. Doubling the reach of that recurrence solves it in
    # log n rounds. Nothing is divided, so it is right at zeros, to any order.
    r, factors, reach = g.astype(np.float64), inputs[0][..., 1:].astype(np.float64), 1
    while reach < g.shape[-1]:
        r = r + _padded(chain(r[..., reach:], factors), 0, reach)
        factors, reach = chain(factors[..., :-reach], factors[..., reach:]), 2 * reach
    return [chain(r, _padded(out, 1, 0, value=1)[..., :-1].astype(np.float64))]


CUMPROD = primitive(
    "cumprod",  # along the last axis
    value=lambda x: np.cumprod(x, -1, x.dtype),
    infer=lambda x: (x.shape, x.dtype),
    pull=_pull_cumprod,
    lower=lambda to, x: to.accumulate(x, -1, OPS["multiply"].lower),
)


@on_need()
def cumprod(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running products along an axis; by default, along the flattened array. The derivatives are right at zeros."""
    a = _accumulable(a, dtype)
    if axis is None or not a.ndim:
        a, axis = reshape(a, -1), axis or 0
    return moveaxis(bind(CUMPROD, moveaxis(a, axis, -1)), -1, axis)


def _cumulative(running: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def cumulative(
        x: Tensor, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
    ) -> Tensor:
        if axis is None and x.ndim > 1:
            raise ValueError(f"an array of shape {x.shape} has several axes, so `axis` must be given")
        result = running(x, axis, dtype)
        if include_initial:
            result = moveaxis(_padded(moveaxis(result, axis or 0, -1), 1, 0, neutral), -1, axis or 0)
        return result

    return cumulative


all_on_need(cumulative_sum=_cumulative(cumsum, 0), cumulative_prod=_cumulative(cumprod, 1))


@on_need()
def polyval(p: TensorLike, x: TensorLike) -> Tensor:
    x = unchanged(x)
    total = zeros_like(x)
    for coefficient in as_tensor(p):
        total = total * x + coefficient
    return total


@on_need()
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    count = x.size if N is None else operator.index(N)
    if x.ndim != 1 or count < 0:
        raise ValueError(f"vander needs a vector and a number of columns, not shape {x.shape} and N={N}")
    copies = broadcast_to(astype(x, np.promote_types(x.dtype, int))[:, None], (len(x), count))
    powers = cumprod(where(np.arange(count) == 0, 1, copies), 1)
    return powers if increasing else powers[:, ::-1]


@on_need()
def trapezoid(y: TensorLike, x: TensorLike | None = None, dx: TensorLike = 1.0, axis: int = -1) -> Tensor:
    y = as_tensor(y)
    axis = normalize_axis_index(axis, y.ndim) - y.ndim
    if x is not None:
        x = as_tensor(x)
        dx = reshape(np.diff(x), (-1,) + (1,) * (-1 - axis)) if x.ndim == 1 else np.diff(x, axis=axis)
    return ((along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) * dx / 2.0).sum(axis)


def _correlate(x: np.ndarray, w: np.ndarray, before: int, after: int) -> np.ndarray:
    n = w.shape[-1]
    if (before or after) and not np.isfinite(w).all():  # the zeros of a margin must not meet it
        whole = np.vectorize(lambda x, w: np.correlate(x, w, "full"), [x.dtype], signature="(m),(n)->(k)")(x, w)
        return whole[..., n - 1 - before : x.shape[-1] + after]
    x = np.asarray(_padded(x, before, after)) if before or after else x
    if x.ndim == w.ndim == 1:
        return np.correlate(x, w)
    return np.einsum("...ij,...j->...i", np.lib.stride_tricks.sliding_window_view(x, n, -1), w)


def _correlate_in_one_loop(x: Tensor, w: Tensor, before: int, after: int) -> Tensor:
    products = windows(as_tensor(_padded(x, before, after)), w.shape[-1]) * w[..., None, :]
    if (before or after) and x.dtype.kind == "f":
        is_inside = as_tensor(np.pad(np.ones(x.shape[-1], x.dtype), (before, after)))
        products = where(windows(is_inside, w.shape[-1]) > 0, products, 0)
    return products.sum(-1, x.dtype)


def _correlated_shape(x: Node, w: Node, before: int, after: int) -> tuple[Shape, np.dtype]:
    length = before + x.shape[-1] + after - w.shape[-1] + 1
    return (*np.broadcast_shapes(x.shape[:-1], w.shape[:-1]), length), x.dtype


def _pull_correlate(
    g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool], before: int, after: int
) -> list[Array | None]:
    x, w = inputs
    reach = w.shape[-1] - 1
    return [
        bind(CORRELATE, g, w[..., ::-1], before=reach - before, after=reach - after) if wanted[0] else None,
        bind(CORRELATE, x, g, before=before, after=after) if wanted[1] else None,
    ]


# outᵢ = Σⱼ x[i + j - before] wⱼ along the last axis, where w may overhang x by `before` and `after` places.
# A primitive, since a matrix of the windows would take memory for every product.
CORRELATE: Op = primitive(
    "correlate", value=_correlate, infer=_correlated_shape, pull=_pull_correlate, code=_correlate_in_one_loop
)


@on_need()
def convolve(a: TensorLike, v: TensorLike, mode: str = "full") -> Tensor:
    """outᵢ = Σⱼ aⱼ vᵢ₋ⱼ for two vectors: wherever they overlap, the "same" length as the longer, or "valid" only.

    >>> convolve([1, 2, 3], [1, 1])
    Tensor([1, 3, 5, 3])
    """
    a, v = (np.atleast_1d(wrap(node)) for node in promote([unchanged(a), unchanged(v)])[0])
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ValueError(f"expected two vectors that are not empty, but the shapes are {a.shape} and {v.shape}")
    long, short = (a, v) if len(a) >= len(v) else (v, a)
    n = len(short)
    margins = {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}
    if mode not in margins:
        raise ValueError(f"mode must be 'full', 'same' or 'valid', not {mode!r}")
    return bind(CORRELATE, long, short[::-1], before=margins[mode][0], after=margins[mode][1])


@on_need()
def correlate(a: TensorLike, v: TensorLike, mode: str = "valid") -> Tensor:
    a, v = as_tensor(a), as_tensor(v)
    if a.ndim != 1 or v.ndim != 1:
        raise ValueError(f"correlate needs two vectors, but the shapes are {a.shape} and {v.shape}")
    return convolve(a, v[::-1], mode) if len(a) >= len(v) else convolve(v, a[::-1], mode)[::-1]


@on_need()
def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Any:
    if operator.index(num) < 0:
        raise ValueError(f"the number of samples cannot be negative, but num={num}")
    start, stop = (unchanged(wrap(node)) for node in promote([start, stop], "float")[0])
    intervals = num - 1 if endpoint else num
    step = (stop - start) / max(intervals, 1)
    counts = np.arange(num, dtype=step.dtype).reshape(num, *[1] * step.ndim)
    points = counts * step + start
    points = moveaxis(where(counts == intervals, stop, points) if intervals > 0 else points, 0, axis)
    if dtype is not None:
        points = astype(np.floor(points) if np.dtype(dtype).kind in "iu" else points, dtype)
    return (points, step if intervals > 0 else math.nan) if retstep else points


@on_need()
def logspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    base: TensorLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Tensor:
    if np.ndim(base):  # its axes must not meet that of the samples
        start = broadcast_to(start, np.broadcast_shapes(np.shape(start), np.shape(base)))
    points = moveaxis(base ** linspace(start, stop, num, endpoint), 0, axis)
    return points if dtype is None else astype(points, dtype)


def _slopes(f: Tensor, spacing: TensorLike, edge_order: int) -> Tensor:
    """Along the last axis, the slope of the parabola through each sample and its neighbours."""
    n, spacing = f.shape[-1], as_float(spacing)
    if n <= edge_order:
        raise ValueError(f"a gradient with edge_order={edge_order} needs more than {n} samples along each axis")
    if spacing.shape not in [(), (n,)]:
        raise ValueError(f"a spacing must be a number or {n} coordinates, but its shape is {spacing.shape}")
    h = np.diff(spacing) if spacing.ndim else broadcast_to(spacing, n - 1)
    chords = np.diff(f) / h
    before, after, width = chords[..., :-1], chords[..., 1:], h[:-1] + h[1:]
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        bend = (after - before) / width
        first, last = first - h[0] * bend[..., :1], last + h[-1] * bend[..., -1:]
    inner = (h[1:] * before + h[:-1] * after) / width if spacing.ndim else (f[..., 2:] - f[..., :-2]) / width
    return astype(concatenate([first, inner, last], -1), f.dtype)


@on_need()
def gradient(f: TensorLike, *varargs: TensorLike, axis: Axis = None, edge_order: int = 1) -> Any:
    f = as_float(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient takes one number, or a spacing for each of {len(axes)} axes, not {len(spacings)}")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order}")
    results = tuple(moveaxis(_slopes(moveaxis(f, i, -1), h, edge_order), -1, i) for i, h in zip(axes, spacings))
    return results[0] if len(results) == 1 else results


def _weights(weights: TensorLike, name: str, count: int, dtype: np.dtype) -> Tensor:
    weights = as_tensor(weights)
    if weights.shape != (count,):
        raise ValueError(f"{name} must have one weight for each of {count} observations, not shape {weights.shape}")
    return astype(require(weights, ~(weights < 0), f"{name} cannot be negative"), dtype)


@on_need()
def cov(
    m: TensorLike,
    y: TensorLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: TensorLike | None = None,
    aweights: TensorLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The covariance matrix of the rows of m and y, or with `rowvar=False` of their columns.

    `fweights` counts repeated observations, and `aweights` gives their importance.
    """
    tables = [astype(x, dtype or np.float64) for x in ([m] if y is None else [m, y])]
    if any(x.ndim > 2 for x in tables):
        raise ValueError(f"cov needs vectors or matrices, but the shapes are {[x.shape for x in tables]}")
    x = concatenate([np.atleast_2d(x if rowvar else x.T) for x in tables])
    ddof = int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        deviations = x - x.mean(1, keepdims=True)
        return squeeze(deviations @ deviations.T / max(x.shape[1] - ddof, 0)).copy()
    weights: Any = 1
    if fweights is not None:
        fweights = _weights(fweights, "fweights", x.shape[1], x.dtype)
        weights = require(fweights, fweights % 1 == 0, "fweights must be integers", TypeError)
    if aweights is not None:
        aweights = _weights(aweights, "aweights", x.shape[1], x.dtype)
        weights = weights * aweights
    freedom = weights.sum() - ddof * (1 if aweights is None else average(aweights, weights=weights))
    deviations = x - average(x, 1, weights, keepdims=True)
    return squeeze((deviations * weights) @ deviations.T / np.maximum(freedom, 0)).copy()


@on_need()
def corrcoef(
    x: TensorLike, y: TensorLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Tensor:
    covariances = cov(x, y, rowvar, dtype=dtype)
    if not covariances.ndim:
        return covariances / covariances
    deviations = sqrt(covariances.diagonal())
    result = covariances / deviations[:, None] / deviations
    return result + stop_gradient(result.clip(-1, 1) - result)  # only rounding is cut off, so the slope stays
