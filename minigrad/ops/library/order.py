"""Sorting and searching. Two primitives find positions, which have no derivative; the rest is indexing by them."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.core.graph import TraceError
from minigrad.core.tensor import (
    Array,
    Axis,
    ShapeLike,
    Tensor,
    TensorLike,
    as_tensor,
    bind,
    known_value,
    unchanged,
    wrap,
)
from minigrad.ops.base import composite, primitive
from minigrad.ops.dispatch import on_need
from minigrad.ops.library.elementary import rint
from minigrad.ops.pointwise import as_float, as_number, astype, promote, require, where
from minigrad.ops.reductions import reduced_shape
from minigrad.ops.selection import take_along_axis
from minigrad.ops.shapes import concatenate, moveaxis, reshape, zeros_like

INT64 = np.dtype(np.int64)


def _search(table: np.ndarray, values: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
    if table.ndim == 1:
        return np.searchsorted(table, values, side)
    each = np.vectorize(lambda row, values: np.searchsorted(row, values, side), [INT64], signature="(n),(m)->(m)")
    return each(np.asarray(table), np.asarray(values))


# Both work along the last axis, and broadcast over the others.
ARGSORT = primitive(
    "argsort",
    value=lambda x: np.argsort(x, kind="stable"),
    infer=lambda x: (x.shape, INT64),
    lower=lambda to, x: to.argsort(x),
)
SEARCH = primitive(
    "searchsorted",
    value=_search,
    infer=lambda table, values, side: (np.broadcast_shapes((*table.shape[:-1], 1), values.shape), INT64),
    lower=lambda to, table, values, side: to.search(table, values, side),
)


@on_need()
def argsort(a: TensorLike, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    """The positions that would sort along an axis. Every `kind` is stable: equal elements keep their order."""
    np.sort([], kind=kind, stable=stable)  # type: ignore[arg-type]  # NumPy checks the options
    if axis is None or not np.ndim(a):
        a, axis = reshape(a, -1), axis or 0
    return moveaxis(bind(ARGSORT, moveaxis(a, axis, -1)), -1, axis)


@on_need()
@composite
def sort(a: TensorLike, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    """Ascending along an axis, with NaN last. Each element takes its derivative with it; equal ones keep their order.

    >>> sort([3.0, 1.0, 2.0])
    Tensor([1., 2., 3.])
    """
    return take_along_axis(a, argsort(a, axis, kind, stable=stable), axis)


@on_need()
def argpartition(a: Tensor, kth: ShapeLike, axis: int | None = -1, kind: str = "introselect") -> Tensor:
    """The order within each part is left open, so a sort is a partition at every place."""
    length = a.size if axis is None else a.shape[normalize_axis_index(axis, a.ndim)]
    np.partition(np.zeros(length, bool), kth, kind=kind)  # type: ignore[call-overload]  # NumPy checks the options
    return argsort(a, axis)


@on_need()
def partition(a: Tensor, kth: ShapeLike, axis: int | None = -1, kind: str = "introselect") -> Tensor:
    return take_along_axis(a, argpartition(a, kth, axis, kind), axis)


@on_need()
def searchsorted(a: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Tensor:
    """Where each of v would go in the sorted vector a: before its equals, or with `side="right"` after them."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    a, v = map(wrap, promote([unchanged(a), unchanged(v)])[0])
    if a.ndim != 1 or (sorter is not None and np.shape(sorter) != a.shape):
        raise ValueError(f"searchsorted needs a vector, and a sorter as long, but the shape of a is {a.shape}")
    return reshape(bind(SEARCH, a if sorter is None else a[sorter], reshape(v, -1), side=side), v.shape, copy=True)


def _sorted_samples(a: Tensor, axis: Axis, keepdims: bool) -> tuple[Tensor, tuple[int, ...]]:
    """The elements that a reduction combines, sorted along the first axis, and the shape of its result."""
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    shape = reduced_shape(a.shape, tuple(i - a.ndim for i in axes), keepdims)
    count = math.prod(a.shape[i] for i in axes)
    if not count:
        raise ValueError(f"no elements have a median or a quantile: the shape is {a.shape}")
    return sort(reshape(moveaxis(a, axes, range(len(axes))), (count, *shape)), 0), shape


def _unless_nan(result: Tensor, samples: Tensor) -> Tensor:
    return where(np.isnan(samples[-1]), samples[-1], result)


@on_need()
@composite
def median(a: TensorLike, axis: Axis = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the two middle ones, over the given axes or over all."""
    samples, _ = _sorted_samples(as_float(a), axis, keepdims)
    return _unless_nan(samples[(len(samples) - 1) // 2 : len(samples) // 2 + 1].mean(0), samples)


@on_need()
def ptp(a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": rint}


@on_need()
def quantile(
    a: TensorLike,
    q: TensorLike,
    axis: Axis = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    """The value at place q (n - 1) among the n sorted elements. It is differentiable in q too.

    `method` says what lies between two elements: "linear", "midpoint", "lower", "higher" or "nearest".

    >>> quantile([1.0, 2.0, 4.0], [0.25, 0.75])
    Tensor([1.5, 3. ])
    """
    if method not in ("linear", "midpoint", *_ROUNDINGS):
        raise ValueError(f"quantile has the methods linear, midpoint, lower, higher and nearest, not method={method!r}")
    a, q = as_tensor(a), as_tensor(q)
    dtype = np.result_type(a.dtype, 1.0 if q.node.weak else as_float(q).dtype)
    samples, shape = _sorted_samples(a, axis, keepdims)
    last = len(samples) - 1
    place = last * as_float(require(q, (q >= 0) & (q <= 1), "quantiles must be in the range [0, 1]"))
    if method in _ROUNDINGS:
        return _unless_nan(samples[astype(_ROUNDINGS[method](place), INT64)], samples)
    if method == "midpoint":
        place = (np.floor(place) + np.ceil(place)) / 2
    below = astype(place, INT64).clip(0, max(last - 1, 0))
    low, high = (astype(samples[index], dtype) for index in (below, np.minimum(below + 1, last)))
    t = astype(reshape(place - below, q.shape + (1,) * len(shape)), dtype)
    return _unless_nan(_between(low, high, t), samples)


@on_need()
def percentile(
    a: TensorLike,
    q: TensorLike,
    axis: Axis = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    q = as_tensor(q)
    share = require(q, (q >= 0) & (q <= 100), "percentiles must be in the range [0, 100]") / 100
    return quantile(a, as_number(share) if q.node.weak else share, axis, method=method, keepdims=keepdims)


@on_need()
def bincount(x: TensorLike, /, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """The sum of the weights in each bin. Where x is traced, the number of bins must be given as `minlength`."""
    x = as_tensor(x)
    if x.size and x.dtype.kind == "f":
        raise TypeError(f"bincount needs integers, not {x.dtype}")
    if x.ndim != 1 or minlength < 0 or (weights is not None and np.shape(weights) != x.shape):
        raise ValueError("bincount needs a vector, as many weights, and a minlength that is not negative")
    x = astype(x, INT64)
    known = known_value(x.node)
    if known is None and not minlength:
        raise TraceError("under jit and vmap a shape cannot depend on values: give bincount its length as minlength")
    length = minlength if known is None else max(minlength, int(known.max(initial=-1)) + 1)
    x = require(
        x, (x >= 0) & (x < length), f"bincount: a number is negative, or traced and not below minlength={length}"
    )
    amounts = as_tensor(np.int64(1)) if weights is None else astype(weights, np.float64)
    return zeros_like(amounts, shape=length).at[x].add(amounts)


def _between(low: Tensor, high: Tensor, t: Tensor) -> Tensor:
    """low + t (high - low), exact at both ends, and right if one is infinite."""
    with np.errstate(invalid="ignore"):
        rise = high - low
        unbounded = where(t == 0, low, where(t == 1, high, low * (1 - t) + high * t))
        return where(np.isfinite(rise), where(t < 0.5, low + rise * t, high - rise * (1 - t)), unbounded)


@on_need()
def interp(
    x: TensorLike,
    xp: TensorLike,
    fp: TensorLike,
    left: TensorLike | None = None,
    right: TensorLike | None = None,
    period: Array | float | None = None,
) -> Tensor:
    """The broken line through the points (xp, fp), at x. It is differentiable in all three; xp must increase.

    >>> interp([0.5, 9.0], [0.0, 1.0], [10.0, 20.0])
    Tensor([15., 20.])
    """
    x, xp, fp = (astype(array, np.float64) for array in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"xp and fp must be vectors of one length, and not empty, but are {xp.shape} and {fp.shape}")
    if period is not None:
        period = require(np.abs(period), period != 0, "period must not be 0")
        order = argsort(xp % period)
        x, xp, fp, left, right = x % period, (xp % period)[order], fp[order], None, None
        xp, fp = concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]])
    start = (searchsorted(xp, x, "right") - 1).clip(0, max(len(xp) - 2, 0))
    end = np.minimum(start + 1, len(xp) - 1)
    width = xp[end] - xp[start]
    t = (x - xp[start]) / where(width == 0, 1, width) + (width == 0)  # of equal xp, the last counts
    inside = where(x > xp[-1], fp[-1] if right is None else right, _between(fp[start], fp[end], t))
    return where(x < xp[0], fp[0] if left is None else left, inside)
