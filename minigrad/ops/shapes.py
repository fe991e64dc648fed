"""Ops that only move elements. All are linear, so each needs just its transpose."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.core.arrays import filled, or_zeros  # noqa: F401 BRIDGE
from minigrad.core.graph import Op, Shape
from minigrad.core.tensor import FUNCTIONS, Tensor, as_tensor, bind, unchanged, wrap
from minigrad.ops.base import linear, primitive, register
from minigrad.ops.pointwise import astype, promote, stored_as


def as_shape(shape: Any) -> Shape:
    return tuple(map(operator.index, shape)) if type(shape) is tuple or np.ndim(shape) else (operator.index(shape),)


def _hollow(x: Tensor) -> np.ndarray:
    """An array of x's shape that takes no memory: NumPy works out shapes and errors on it for us."""
    return np.empty(x.shape, dtype=[])


def with_rank(x: Any, ndim: int) -> Any:
    """A batched value with axes of length 1 after the batch axis, so that each example has `ndim` axes."""
    return x.reshape(x.shape[:1] + (1,) * (ndim + 1 - x.ndim) + x.shape[1:])


def with_batch(inputs: Sequence[Any], batched: Sequence[bool], size: int) -> list[Tensor]:
    """The inputs, all with a batch axis."""
    return [x if has else broadcast_to(x, (size, *x.shape)) for x, has in zip(inputs, batched)]


RESHAPE: Op = linear(
    "reshape",
    value=lambda x, shape: x.reshape(shape),
    infer=lambda x, shape: (shape, x.dtype),
    transpose=lambda g, x, shape: g.reshape(x.shape),
    batch=lambda inputs, batched, size, shape: bind(RESHAPE, inputs[0], shape=(size, *shape)),
    lower=lambda to, x, shape: to.reshaped(x, shape),
)
TRANSPOSE: Op = linear(
    "transpose",
    value=lambda x, axes: x.transpose(axes),
    infer=lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    transpose=lambda g, x, axes: g.transpose([axes.index(axis) for axis in range(len(axes))]),
    batch=lambda inputs, batched, size, axes: bind(TRANSPOSE, inputs[0], axes=(0, *(axis + 1 for axis in axes))),
    lower=lambda to, x, axes: x.transposed(axes),
)
BROADCAST: Op = linear(
    "broadcast_to",
    value=lambda x, shape: np.broadcast_to(x, shape),
    infer=lambda x, shape: (shape, x.dtype),
    transpose=lambda g, x, shape: g,  # the sweep sums over broadcast axes, here as for every op
    batch=lambda inputs, batched, size, shape: bind(BROADCAST, with_rank(inputs[0], len(shape)), shape=(size, *shape)),
    lower=lambda to, x, shape: x.broadcast(shape),
)


def _split_cotangent(g: Any, out: Any, inputs: Any, wanted: Any, axis: int) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate((x.shape[axis] for x in inputs), initial=0))
    return [along(g, axis, slice(*edge)) if want else None for edge, want in zip(edges, wanted)]


def _joined_shape(*inputs: Any, axis: int) -> tuple[Shape, np.dtype]:
    shape = list(inputs[0].shape)
    shape[axis] = sum(x.shape[axis] for x in inputs)
    return tuple(shape), inputs[0].dtype


def _lower_concatenate(to: Any, *parts: Any, axis: int) -> Any:
    out, start = to.new(), 0
    for part in parts:
        to.copy(part, out.along(axis, range(start, start := start + part.shape[axis])))
    return out


CONCATENATE: Op = primitive(
    "concatenate",
    value=lambda *xs, axis: np.concatenate(xs, axis),
    infer=_joined_shape,
    pull=_split_cotangent,
    push=lambda tangents, out, inputs, axis: bind(CONCATENATE, *map(or_zeros, tangents, inputs), axis=axis),
    batch=lambda inputs, batched, size, axis: bind(CONCATENATE, *with_batch(inputs, batched, size), axis=axis),
    lower=_lower_concatenate,
)


def along(x: Any, axis: int, index: Any) -> Any:
    """Index one axis."""
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


@register()
def reshape(a: Any, shape: Any, order: str = "C") -> Tensor:
    """The same elements in another shape; one length may be -1."""
    a, shape = as_tensor(a), as_shape(shape)
    if order == "F":
        return reshape(a.T, shape[::-1]).T
    if order != "C":
        raise ValueError(f"order must be 'C' or 'F', not {order!r}: a Tensor has no memory layout")
    shape = _hollow(a).reshape(shape).shape
    return unchanged(a) if shape == a.shape else bind(RESHAPE, a, shape=shape)


@register()
def transpose(a: Any, axes: Any = None) -> Tensor:
    """Permute the axes; by default, reverse them."""
    a = as_tensor(a)
    axes = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(axes) != a.ndim:
        raise ValueError(f"axes {axes} are not a permutation of the {a.ndim} axes of the array")
    return unchanged(a) if axes == tuple(range(a.ndim)) else bind(TRANSPOSE, a, axes=axes)


@register()
def broadcast_to(array: Any, shape: Any) -> Tensor:
    """Repeat the array along new leading axes and along its axes of length 1."""
    array, shape = as_tensor(array), as_shape(shape)
    if array.ndim > len(shape) or any(n not in (1, m) for n, m in zip(array.shape[::-1], shape[::-1])):
        raise ValueError(f"cannot broadcast shape {array.shape} to {shape}")
    return unchanged(array) if shape == array.shape else bind(BROADCAST, array, shape=shape)


@register()
def squeeze(a: Any, axis: Any = None) -> Tensor:
    """Drop the given axes of length 1, or all of them."""
    a = as_tensor(a)
    return reshape(a, _hollow(a).squeeze(axis).shape)


@register()
def expand_dims(a: Any, axis: Any) -> Tensor:
    """Insert axes of length 1."""
    a = as_tensor(a)
    if type(axis) is int:
        place = normalize_axis_index(axis, a.ndim + 1)
        return bind(RESHAPE, a, shape=(*a.shape[:place], 1, *a.shape[place:]))
    return reshape(a, np.expand_dims(_hollow(a), axis).shape)


@register()
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    """Move axes to new positions, keeping the order of the others."""
    a = as_tensor(a)
    sources, destinations = normalize_axis_tuple(source, a.ndim), normalize_axis_tuple(destination, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return transpose(a, order)


@register()
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@register("concatenate", "concat")
def concatenate(arrays: Any, axis: int | None = 0) -> Tensor:
    """Join arrays along an existing axis; with `axis=None`, flatten them first."""
    if not (arrays := list(arrays)):
        raise ValueError("need at least one array to concatenate")
    parts = [wrap(node) for node in promote(arrays)[0]]
    if axis is None:
        parts, axis = [reshape(x, -1) for x in parts], 0
    ndim = parts[0].ndim
    axis = normalize_axis_index(axis, ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        shapes = ", ".join(dict.fromkeys(str(x.shape) for x in parts))
        raise ValueError(f"cannot join shapes {shapes} along axis {axis}: the other axes must match")
    return bind(CONCATENATE, *parts, axis=axis - ndim)


@register()
def stack(arrays: Any, axis: int = 0) -> Tensor:
    """Join arrays of one shape along a new axis."""
    if not (arrays := list(arrays)):
        raise ValueError("need at least one array to stack")
    return concatenate([expand_dims(wrap(node), axis) for node in promote(arrays)[0]], axis)


@register()
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    """Shift elements cyclically along axes; by default, along the flattened array."""
    a = as_tensor(a)
    if axis is None:
        return reshape(roll(reshape(a, -1), shift, 0), a.shape)
    for by, which in np.broadcast(shift, axis):
        length = a.shape[normalize_axis_index(which, a.ndim)]
        cut = length - operator.index(by) % max(length, 1)
        a = concatenate([along(a, which, slice(cut, None)), along(a, which, slice(cut))], which)
    return a


@register()
def pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """Extend each axis at both ends, with a constant or by the mode "edge", "reflect", "symmetric" or "wrap"."""
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"pad supports the modes constant, edge, reflect, symmetric and wrap, not {mode!r}")
    x = as_tensor(array)
    widths = np.broadcast_to(pad_width, (x.ndim, 2))
    values = astype(broadcast_to(constant_values, (x.ndim, 2)), x.dtype)
    for axis, width in enumerate(widths):
        sources = np.pad(np.arange(x.shape[axis]), width, mode)  # type: ignore[call-overload]
        if mode == "constant":
            ends = [broadcast_to(values[axis, i], (*x.shape[:axis], width[i], *x.shape[axis + 1 :])) for i in (0, 1)]
            x = concatenate([ends[0], x, ends[1]], axis)
        else:
            x = along(x, axis, sources)
    return x


@register()
def full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    a = a if isinstance(a, (Tensor, np.ndarray)) else as_tensor(a)
    value = stored_as(fill_value, a.dtype if dtype is None else dtype)
    return broadcast_to(value, a.shape if shape is None else shape)


@register()
def zeros_like(a: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    """Zeros of the same shape and dtype."""
    return full_like(a, 0, dtype, shape)


@register()
def ones_like(a: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    """Ones of the same shape and dtype."""
    return full_like(a, 1, dtype, shape)


@register()
def flip(m: Tensor, axis: Any = None) -> Tensor:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@register()
def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    pieces = np.split(np.arange(ary.shape[axis]), indices_or_sections)
    return [along(ary, axis, slice(piece[0], piece[-1] + 1) if len(piece) else slice(0)) for piece in pieces]


@register()
def tile(A: Tensor, reps: Any) -> Tensor:
    x = _at_least(A, len(reps := as_shape(reps)))
    reps = (1,) * (x.ndim - len(reps)) + reps
    copies = broadcast_to(expand_dims(x, tuple(range(0, 2 * x.ndim, 2))), sum(zip(reps, x.shape), ()))
    return reshape(copies, tuple(map(operator.mul, reps, x.shape)))


@register()
def diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    if n < 0:
        raise ValueError(f"the order of a difference cannot be negative, but it is {n}")
    difference = operator.ne if a.dtype.kind == "b" else operator.sub
    for _ in range(n):
        a = difference(along(a, normalize_axis_index(axis, a.ndim), slice(1, None)), along(a, axis, slice(-1)))
    return unchanged(a)


def _at_least(x: Any, ndim: int) -> Tensor:
    x = as_tensor(x)
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


# Functions that are reached through NumPy alone.
FUNCTIONS.update(
    shape=lambda a: a.shape,
    ndim=lambda a: a.ndim,
    result_type=lambda *xs: np.result_type(*(x.dtype if isinstance(x, Tensor) else x for x in xs)),
    size=lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis],
    ravel=lambda a, order="C": reshape(a, -1, order),
    matrix_transpose=lambda x: swapaxes(x, -1, -2),
    atleast_1d=lambda x: _at_least(x, 1),
    atleast_2d=lambda x: _at_least(x, 2),
    vstack=lambda tup: concatenate([_at_least(x, 2) for x in tup]),
    hstack=lambda tup: concatenate([_at_least(x, 1) for x in tup], 1 if np.ndim(tup[0]) > 1 else 0),
    column_stack=lambda tup: concatenate([x if np.ndim(x) > 1 else reshape(x, (-1, 1)) for x in tup], 1),
    append=lambda arr, values, axis=None: concatenate([unchanged(arr), unchanged(values)], axis),
)
