"""Reductions along axes."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.core.graph import Op, Shape
from minigrad.core.tensor import FUNCTIONS, Tensor, as_tensor, bind, unchanged
from minigrad.ops.arithmetic import isnan, maximum, minimum, sqrt, square
from minigrad.ops.base import composite, linear, primitive, register
from minigrad.ops.pointwise import as_float, astype, chain
from minigrad.ops.pointwise import where as select
from minigrad.ops.shapes import broadcast_to, concatenate, moveaxis, ones_like, reshape

Axes = tuple[int, ...]  # counted from the end, so that a batch axis in front changes nothing


def reduced_shape(shape: Shape, axes: Axes, keepdims: bool = True) -> Shape:
    lengths = [None if axis in axes else n for axis, n in enumerate(shape, -len(shape))]
    return tuple(1 if n is None else n for n in lengths if keepdims or n is not None)


def _infer(x: Any, axes: Axes, keepdims: bool) -> tuple[Shape, np.dtype]:
    return reduced_shape(x.shape, axes, keepdims), x.dtype


def _kept(reduced: Any, x: Any, axes: Axes) -> Any:
    """A reduction's result, in a shape that broadcasts against its input."""
    return reduced.reshape(reduced_shape(x.shape, axes)) if reduced.ndim else reduced


def _sum(x: Any, axes: Axes, keepdims: Any) -> Any:
    if x.dtype == np.float32 and x.size > 4096:  # NumPy sums pairwise only along the contiguous axis
        return np.add.reduce(x, axes, np.float64, keepdims=keepdims).astype(np.float32)
    return np.add.reduce(x, axes, x.dtype, keepdims=keepdims)


SUM = linear(
    "sum",
    value=_sum,
    infer=_infer,
    transpose=lambda g, x, axes, keepdims: np.broadcast_to(_kept(g, x, axes), x.shape),
)


def _extremum(name: str, ufunc: np.ufunc) -> Op:
    def shares(out: Any, x: Any, axes: Axes) -> Any:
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
)


def _axes(x: Tensor, axis: Any) -> Axes:
    ndim = x.ndim
    return tuple(range(-ndim, 0) if axis is None else sorted([i - ndim for i in normalize_axis_tuple(axis, ndim)]))


def _count(x: Tensor, axis: Any) -> int:
    return math.prod(x.shape[i] for i in _axes(x, axis))


def _reduce(op: Op, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    if op is not SUM and not _count(x, axis):
        raise ValueError(f"{op.name} of no elements: the shape is {x.shape}")
    axes = _axes(x, axis)
    return bind(op, x, axes=axes, keepdims=bool(keepdims)) if axes else unchanged(x)


def _accumulable(a: Any, dtype: Any) -> Tensor:
    a = as_tensor(a)
    if dtype is None and a.dtype.kind == "f" and not a.node.weak:
        return a
    return astype(a, dtype or {"f": a.dtype, "u": np.uint64}.get(a.dtype.kind, np.int64))


def _chosen(a: Tensor, mask: Any, neutral: Any) -> Tensor:
    """NumPy's `where=`: the elements that the mask leaves out become neutral."""
    return a if mask is True else select(broadcast_to(mask, a.shape), a, astype(neutral, a.dtype))


@register()
def sum(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Tensor:
    """The sum over the given axes, or over all."""
    total = _reduce(SUM, _chosen(_accumulable(a, dtype), where, 0), axis, keepdims)
    return total if initial is None else total + astype(initial, total.dtype)


def _extreme(op: Op, pairwise: Any, a: Tensor, axis: Any, keepdims: bool, initial: Any, mask: Any) -> Tensor:
    if initial is None:
        if mask is not True:
            raise ValueError(f"{op.name} with `where` needs `initial`, for when no element is chosen")
        return _reduce(op, a, axis, keepdims)
    initial = astype(initial, a.dtype)
    if not _count(a, axis):
        return broadcast_to(initial, reduced_shape(a.shape, _axes(a, axis), keepdims))
    return pairwise(_reduce(op, _chosen(a, mask, initial), axis, keepdims), initial)


@register("max", "amax")
def max(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
    """The largest element over the given axes. Ties share the derivative equally."""
    return _extreme(MAX, maximum, as_tensor(a), axis, keepdims, initial, where)


@register("min", "amin")
def min(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
    """The smallest element over the given axes. Ties share the derivative equally."""
    return _extreme(MIN, minimum, as_tensor(a), axis, keepdims, initial, where)


def _divisor(a: Tensor, axis: Any, keepdims: bool, mask: Any, ddof: float = 0) -> Any:
    if mask is True:
        return a.dtype.type(builtins.max(_count(a, axis) - ddof, 0))
    return astype(maximum(sum(broadcast_to(mask, a.shape), axis, keepdims=keepdims) - ddof, 0), a.dtype)


@register()
@composite
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    """The average over the given axes, or over all."""
    a = as_float(a) if dtype is None else astype(a, dtype)
    return sum(a, axis, keepdims=keepdims, where=where) / _divisor(a, axis, keepdims, where)


@register()
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = as_tensor(a), as_tensor(weights)
    if weights.shape != a.shape:
        if axis is None or weights.shape != (a.shape[axis],):
            raise ValueError(f"weights of shape {weights.shape} do not fit shape {a.shape} and axis {axis}")
        weights = reshape(weights, (-1,) + (1,) * (a.ndim - 1 - axis % a.ndim))
    return sum(a * weights, axis, keepdims=keepdims) / sum(broadcast_to(weights, a.shape), axis, keepdims=keepdims)


@register()
@composite
def var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Tensor:
    """The variance, Σ(a - mean)² / (n - ddof)."""
    a = as_float(a) if dtype is None else astype(a, dtype)
    squares = square(a - mean(a, axis, keepdims=True, where=where))
    return sum(squares, axis, keepdims=keepdims, where=where) / _divisor(a, axis, keepdims, where, ddof)


def root(squares: Tensor) -> Tensor:
    """The square root of a sum of squares, with slope 0 at 0 even if the squares only underflowed."""
    return sqrt(select(squares == 0, 0, squares))


@register()
@composite
def std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Tensor:
    """The standard deviation, the square root of `var`."""
    return root(var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=where))


@register()
@composite
def prod(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    """The product over the given axes. It multiplies pairs, never divides, and so is right at zeros to any order."""
    a = _chosen(_accumulable(a, dtype), where, 1)
    axes = _axes(a, axis)
    shape = reduced_shape(a.shape, axes, keepdims)
    factors = reshape(moveaxis(a, axes, range(len(axes))), (_count(a, axis), *shape))
    while len(factors) > 1:
        half = len(factors) // 2
        pairs = factors[: 2 * half : 2] * factors[1 : 2 * half : 2]
        factors = concatenate([pairs, factors[-1:]]) if len(factors) % 2 else pairs
    return factors[0] if len(factors) else ones_like(a, shape=shape) + sum(factors, 0)


@register()
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running sums along an axis; by default, along the flattened array."""
    a = _accumulable(a, dtype)
    if axis is None or not a.ndim:
        a, axis = reshape(a, -1), axis or 0
    return bind(CUMSUM, a, axis=normalize_axis_index(axis, a.ndim) - a.ndim)


def _first(extremum: Any, a: Any, axis: int | None, keepdims: bool) -> Tensor:
    a = as_tensor(a)
    shape = a.shape if axis is None else (-1,) + (1,) * (a.ndim - 1 - normalize_axis_index(axis, a.ndim))
    positions = np.arange(_count(a, axis)).reshape(shape)
    winners = (a == extremum(a, axis, keepdims=True)) | isnan(a)
    return min(select(winners, positions, positions.size), axis, keepdims=keepdims)


@register()
@composite
def argmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, along an axis or in the flattened array."""
    return _first(max, a, axis, keepdims)


@register()
@composite
def argmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, along an axis or in the flattened array."""
    return _first(min, a, axis, keepdims)


# Functions that are reached through NumPy alone.
FUNCTIONS.update(
    any=lambda a, axis=None, *, keepdims=False: sum(a != 0, axis, keepdims=keepdims) > 0,
    all=lambda a, axis=None, *, keepdims=False: sum(a == 0, axis, keepdims=keepdims) == 0,
)
