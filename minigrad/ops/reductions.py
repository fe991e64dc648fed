"""Reductions along axes."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from minigrad.core.arrays import accurate_sum
from minigrad.core.graph import Node, Op, Shape, apply
from minigrad.core.tensor import Array, Axis, Tensor, TensorLike, as_tensor, bind, unchanged, wrap
from minigrad.ops.arithmetic import direction, isfinite, isnan, maximum, minimum, multiply, sqrt, square
from minigrad.ops.base import OPS, composite, linear, primitive, register
from minigrad.ops.pointwise import FLOAT64, as_float, astype, chain, require, stored_as
from minigrad.ops.pointwise import where as select
from minigrad.ops.roots import ROOTS, Root
from minigrad.ops.shapes import broadcast_to, concatenate, moveaxis, ones_like, reshape, transpose

Axes = tuple[int, ...]  # counted from the end, so that a batch axis in front changes nothing


@lru_cache(maxsize=1024)
def reduced_shape(shape: Shape, axes: Axes, keepdims: bool = True) -> Shape:
    lengths = [None if axis in axes else n for axis, n in enumerate(shape, -len(shape))]
    return tuple(1 if n is None else n for n in lengths if keepdims or n is not None)


def _infer(x: Node, axes: Axes, keepdims: bool) -> tuple[Shape, np.dtype]:
    return reduced_shape(x.shape, axes, keepdims), x.dtype


def _kept(reduced: Array, x: Array, axes: Axes) -> Array:
    """A reduction's result, in a shape that broadcasts against its input."""
    return reduced.reshape(reduced_shape(x.shape, axes)) if reduced.ndim else reduced


def _spread(g: Array, shape: Shape) -> Array:
    """`np.broadcast_to`, which takes longer than filling a small array does."""
    if isinstance(g, Tensor) or math.prod(shape) > 4096:
        return np.broadcast_to(g, shape)
    spread = np.empty(shape, g.dtype)
    spread[...] = g
    return spread


SUM = linear(
    "sum",
    value=accurate_sum,
    infer=_infer,
    transpose=lambda g, x, axes, keepdims: _spread(_kept(g, x, axes), x.shape),
)


def _extremum(name: str, ufunc: np.ufunc) -> Op:
    def shares(out: Array, x: Array, axes: Axes) -> Array:
        winners = (x == _kept(out, x, axes)).astype(x.dtype)
        return winners / winners.sum(axes, keepdims=True)

    return primitive(
        name,
        value=lambda x, axes, keepdims: ufunc.reduce(x, axes, keepdims=keepdims),
        infer=_infer,
        pull=lambda g, out, xs, wanted, axes, keepdims: [chain(_kept(g, xs[0], axes), shares(out, xs[0], axes))],
        push=lambda t, out, xs, axes, keepdims: chain(t[0], shares(out, xs[0], axes)).sum(axes, keepdims=keepdims),
    )


MAX, MIN = _extremum("max", np.maximum), _extremum("min", np.minimum)
CUMSUM = linear(
    "cumsum",
    value=lambda x, axis: np.cumsum(x, axis, x.dtype),
    infer=lambda x, axis: (x.shape, x.dtype),
    transpose=lambda g, x, axis: np.flip(np.flip(g, axis).cumsum(axis), axis),
    lower=lambda to, x, axis: to.accumulate(x, axis, OPS["add"].lower),
)


def _norm(x: Array, axes: Axes, keepdims: bool, order: float, count: float) -> Array:
    """(Σ|x|ᵖ / count)^(1/p). Where the powers would leave the range of floats, x is scaled first."""
    sizes = np.abs(x)
    peak = sizes.max(axes, keepdims=True, initial=0) if order > 0 else sizes.min(axes, keepdims=True, initial=math.inf)
    limit = float(np.finfo(x.dtype).max) ** (0.5 / builtins.max(abs(order), 1))
    scale = np.where(((peak > limit) & (peak < math.inf)) | ((peak < 1 / limit) & (peak > 0)), peak, 1)
    norms = scale * (bind(SUM, (sizes / scale) ** order, axes=axes, keepdims=True) / count) ** (1 / order)
    return norms.reshape(reduced_shape(x.shape, axes, keepdims))


def _norm_slopes(out: Array, x: Array, axes: Axes, order: float, count: float) -> Array:
    out = _kept(out, x, axes)
    slopes = direction(x, out)
    if order != 2:
        slopes = np.where(out == 0, 0, chain(np.sign(x), np.abs(slopes) ** (order - 1)))
    return slopes if count == 1 else slopes / count


def _norm_radicand(x: Tensor, axes: Axes, keepdims: bool, order: float, count: float) -> Tensor:
    return (x * x if order == 2 else abs(x) ** order).sum(axes, keepdims=keepdims) / count


# A primitive, since the chain rule through the powers would overflow where neither the norm nor its slopes do.
NORM = primitive(
    "norm",
    value=_norm,
    infer=lambda x, axes, keepdims, **params: _infer(x, axes, keepdims),
    pull=lambda g, out, xs, wanted, axes, keepdims, **params: [
        chain(_kept(g, xs[0], axes), _norm_slopes(out, xs[0], axes, **params))
    ],
    push=lambda t, out, xs, axes, keepdims, **params: chain(t[0], _norm_slopes(out, xs[0], axes, **params)).sum(
        axes, keepdims=keepdims
    ),
    code=_norm,
)
ROOTS[NORM] = Root(lambda node: node.params["order"], _norm_radicand)


def vector_norm(x: Tensor, axis: Axis, keepdims: bool, order: float = 2, count: float = 1) -> Tensor:
    """(Σ|x|ᵖ / count)^(1/p) over the given axes, without overflow or underflow, and with slope 0 at 0."""
    return bind(NORM, x, axes=_axes(x, axis), keepdims=bool(keepdims), order=order, count=count)


def _axes(x: Tensor, axis: Axis) -> Axes:
    ndim = x.ndim
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim - ndim,)
    return tuple(range(-ndim, 0) if axis is None else sorted([i - ndim for i in normalize_axis_tuple(axis, ndim)]))


def _count(x: Tensor, axis: Axis) -> int:
    return x.size if axis is None else math.prod([x.shape[i] for i in _axes(x, axis)])


def _reduce(op: Op, x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    if op is not SUM and 0 in x.shape and not _count(x, axis):
        raise ValueError(f"{op.name} of no elements: the shape is {x.shape}")
    axes = _axes(x, axis)
    return wrap(apply(op, (x.node,), {"axes": axes, "keepdims": bool(keepdims)})) if axes else unchanged(x)


def _accumulable(a: TensorLike, dtype: DTypeLike | None) -> Tensor:
    a = as_tensor(a)
    if dtype is None and a.dtype.kind == "f" and not a.node.weak:
        return a
    widest: dict[str, DTypeLike] = {"f": a.dtype, "u": np.uint64}
    return astype(a, widest.get(a.dtype.kind, np.int64) if dtype is None else dtype)


def _chosen(a: Tensor, mask: TensorLike, neutral: TensorLike) -> Tensor:
    """NumPy's `where=`: the elements that the mask leaves out become neutral."""
    return a if mask is True else select(broadcast_to(mask, a.shape), a, astype(neutral, a.dtype))


@register()
def sum(
    a: TensorLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """The sum over the given axes, or over all."""
    total = _reduce(SUM, _chosen(_accumulable(a, dtype), where, 0), axis, keepdims)
    return total if initial is None else total + stored_as(initial, total.dtype)


def _extreme(
    op: Op,
    pairwise: Callable[..., Tensor],
    a: Tensor,
    axis: Axis,
    keepdims: bool,
    initial: TensorLike | None,
    mask: TensorLike,
) -> Tensor:
    if initial is None:
        if mask is not True:
            raise ValueError(f"{op.name} with `where` needs `initial`, for when no element is chosen")
        return _reduce(op, a, axis, keepdims)
    initial = stored_as(initial, a.dtype)
    if not _count(a, axis):
        return broadcast_to(initial, reduced_shape(a.shape, _axes(a, axis), keepdims))
    return pairwise(_reduce(op, _chosen(a, mask, initial), axis, keepdims), initial)


@register("max", "amax")
def max(
    a: TensorLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """The largest element over the given axes. Ties share the derivative equally."""
    return _extreme(MAX, maximum, as_tensor(a), axis, keepdims, initial, where)


@register("min", "amin")
def min(
    a: TensorLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """The smallest element over the given axes. Ties share the derivative equally."""
    return _extreme(MIN, minimum, as_tensor(a), axis, keepdims, initial, where)


def _divisor(
    a: Tensor, axis: Axis, keepdims: bool, mask: TensorLike, ddof: float = 0, correction: float | None = None
) -> Tensor | float:
    if ddof and correction is not None:
        raise ValueError("ddof and correction are two names for one argument; give one of them")
    ddof = correction or ddof
    dtype = a.dtype if a.dtype.kind == "f" else FLOAT64
    if mask is True:
        return float(builtins.max(_count(a, axis) - ddof, 0))
    return astype(maximum(sum(broadcast_to(mask, a.shape), axis, keepdims=keepdims) - ddof, 0), dtype)


@register()
@composite
def mean(
    a: TensorLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: TensorLike = True,
) -> Tensor:
    """The average over the given axes, or over all."""
    if dtype is None:
        a = as_float(a)
        return sum(a, axis, keepdims=keepdims, where=where) / _divisor(a, axis, keepdims, where)
    a = astype(a, dtype)
    return astype(sum(a, axis, dtype, keepdims=keepdims, where=where) / _divisor(a, axis, keepdims, where), dtype)


@register()
def average(
    a: TensorLike,
    axis: Axis = None,
    weights: TensorLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    a = as_tensor(a)
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        total = astype(_count(a, axis), result.dtype)
    else:
        weights = as_tensor(weights)
        weights = astype(weights, np.result_type(as_float(a).dtype, weights.dtype))
        if weights.shape != a.shape:
            axes = () if axis is None else normalize_axis_tuple(axis, a.ndim)
            if axis is None or weights.shape != tuple(a.shape[i] for i in axes):
                raise ValueError(f"weights of shape {weights.shape} do not fit shape {a.shape} and axis {axis}")
            lengths = [n if i in axes else 1 for i, n in enumerate(a.shape)]
            weights = reshape(transpose(weights, np.argsort(axes).tolist()), lengths)
        total = sum(weights, axis, keepdims=keepdims)
        total = require(total, total != 0, "the weights of an average sum to zero", ZeroDivisionError)
        result = sum(a * weights, axis, keepdims=keepdims) / total
    return (result, broadcast_to(total, result.shape)) if returned else result


def _deviations(
    a: TensorLike, axis: Axis, dtype: DTypeLike | None, mask: TensorLike, center: TensorLike | None
) -> Tensor:
    a = as_float(a) if dtype is None else astype(a, dtype)
    return _chosen(a - (mean(a, axis, keepdims=True, where=mask) if center is None else center), mask, 0)


@register()
@composite
def var(
    a: TensorLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: TensorLike = True,
    mean: TensorLike | None = None,
    correction: float | None = None,
) -> Tensor:
    """The variance, Σ(a - mean)² / (n - ddof). `correction` is another name for `ddof`."""
    deviations = _deviations(a, axis, dtype, where, mean)
    count = _divisor(deviations, axis, keepdims, where, ddof, correction)
    return sum(square(deviations), axis, keepdims=keepdims) / count


@register()
@composite
def std(
    a: TensorLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: TensorLike = True,
    mean: TensorLike | None = None,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation: the square root of `var`, also where that would overflow or underflow."""
    deviations = _deviations(a, axis, dtype, where, mean)
    count = _divisor(deviations, axis, keepdims, where, ddof, correction)
    if where is True and count:
        return vector_norm(deviations, axis, keepdims, count=float(count))
    return vector_norm(deviations, axis, keepdims) / sqrt(count)


@register()
@composite
def prod(
    a: TensorLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: TensorLike = True,
) -> Tensor:
    """The product over the given axes. It multiplies pairs, never divides, and so is right at zeros to any order."""
    a = _chosen(_accumulable(a, dtype), where, 1)
    axes = _axes(a, axis)
    shape = reduced_shape(a.shape, axes, keepdims)
    factors = reshape(moveaxis(a, axes, range(len(axes))), (_count(a, axis), *shape))
    if a.dtype == np.float32:  # a pair may leave float32's range, although the whole product does not
        factors = astype(factors, np.float64)
    times = chain if a.dtype.kind == "f" else multiply  # a factor of 0 absorbs a partial product that overflows
    while len(factors) > 1:
        half = len(factors) // 2
        pairs = as_tensor(times(factors[: 2 * half : 2], factors[1 : 2 * half : 2]))
        factors = concatenate([pairs, factors[-1:]]) if len(factors) % 2 else pairs
    product = factors[0] if len(factors) else ones_like(a, shape=shape) + sum(factors, 0)
    if a.dtype.kind == "f":  # but it does not absorb a factor that is itself inf or NaN
        product = select((product == 0) & any_true(~isfinite(a), axis, keepdims=keepdims), math.nan, product)
    return astype(product, a.dtype)


@register()
def cumsum(a: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running sums along an axis; by default, along the flattened array."""
    a = _accumulable(a, dtype)
    if axis is None or not a.ndim:
        a, axis = reshape(a, -1), axis or 0
    return bind(CUMSUM, a, axis=normalize_axis_index(axis, a.ndim) - a.ndim)


def _first(extremum: Callable[..., Tensor], a: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    a = as_tensor(a)
    shape = a.shape if axis is None else (-1,) + (1,) * (a.ndim - 1 - normalize_axis_index(axis, a.ndim))
    positions = np.arange(_count(a, axis)).reshape(shape)
    winners = (a == extremum(a, axis, keepdims=True)) | isnan(a)
    return min(select(winners, positions, positions.size), axis, keepdims=keepdims)


@register()
@composite
def argmax(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, along an axis or in the flattened array."""
    return _first(max, a, axis, keepdims)


@register()
@composite
def argmin(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, along an axis or in the flattened array."""
    return _first(min, a, axis, keepdims)


@register("any")
def any_true(a: Tensor, axis: Axis = None, *, keepdims: bool = False, where: TensorLike = True) -> Tensor:
    return sum(a != 0, axis, keepdims=keepdims, where=where) > 0


@register("all")
def all_true(a: Tensor, axis: Axis = None, *, keepdims: bool = False, where: TensorLike = True) -> Tensor:
    return sum(a == 0, axis, keepdims=keepdims, where=where) == 0
