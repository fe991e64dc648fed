"""Ops that only move elements. All are linear, so each needs just its transpose."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from minigrad.core.arrays import Shaped, filled, or_zeros
from minigrad.core.graph import Node, Op, Shape, apply
from minigrad.core.tensor import (
    FUNCTIONS,
    Array,
    Axis,
    ShapeLike,
    Tensor,
    TensorLike,
    as_tensor,
    bind,
    unchanged,
    wrap,
)
from minigrad.ops.base import linear, primitive, register
from minigrad.ops.pointwise import astype, promote, stored_as
from minigrad.ops.views import View, in_c_order, inverse, layout_of, order_of, strided, strides_of, view_of


def as_shape(shape: Any) -> Shape:
    """A shape, given as a sequence or as one length."""
    if type(shape) is int:
        return (shape,)
    is_sequence = type(shape) in (tuple, list, range) or np.ndim(shape)
    return tuple(map(operator.index, shape)) if is_sequence else (operator.index(shape),)


_NO_BYTES = np.dtype([])


def _hollow(x: Tensor) -> np.ndarray:
    """An array of x's shape that takes no memory: NumPy works out shapes and errors on it for us."""
    return np.empty(x.shape, _NO_BYTES)


def with_rank(x: Array, ndim: int) -> Any:
    """A batched value with axes of length 1 after the batch axis, so that each example has `ndim` axes."""
    return x.reshape(x.shape[:1] + (1,) * (ndim + 1 - x.ndim) + x.shape[1:])


def with_batch(inputs: Sequence[Tensor], batched: Sequence[bool], size: int) -> list[Tensor]:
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
    value=lambda x, shape: np.broadcast_to(x, shape) if x.shape else filled(shape, x, x.dtype),
    infer=lambda x, shape: (shape, x.dtype),
    transpose=lambda g, x, shape: g,  # the sweep sums over broadcast axes, here as for every op
    batch=lambda inputs, batched, size, shape: bind(BROADCAST, with_rank(inputs[0], len(shape)), shape=(size, *shape)),
    lower=lambda to, x, shape: x.broadcast(shape),
)


def _split_cotangent(
    g: Array, out: Array, inputs: Sequence[Array], wanted: Sequence[bool], axis: int
) -> list[Array | None]:
    edges = itertools.pairwise(itertools.accumulate((x.shape[axis] for x in inputs), initial=0))
    return [along(g, axis, slice(*edge)) if want else None for edge, want in zip(edges, wanted)]


def _joined_shape(*inputs: Shaped, axis: int) -> tuple[Shape, np.dtype]:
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


def along(x: Array, axis: int, index: int | slice | Array) -> Any:
    """Index one axis."""
    items: Any = (slice(None),) * (axis % x.ndim) + (index,)
    return x[items]


class _Reshaped(View):
    __slots__ = ()

    def read(self, parent: Node) -> Node:
        if parent.shape == self.shape:
            return unchanged(wrap(parent)).node
        return apply(RESHAPE, (parent,), {"shape": self.shape})

    def of_array(self, parent: np.ndarray) -> np.ndarray:
        return parent.reshape(self.shape)

    def locate(self, positions: Array) -> Array:
        return positions

    def put(self, values: Tensor) -> Tensor:
        return reshape(values, self.parent.shape)


class Transposed(View):
    """A view with the axes in another order."""

    __slots__ = ("axes",)

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def read(self, parent: Node) -> Node:
        return apply(TRANSPOSE, (parent,), {"axes": self.axes})

    def of_array(self, parent: np.ndarray) -> np.ndarray:
        return parent.transpose(self.axes)

    def locate(self, positions: Array) -> Array:
        strides = strides_of(self.parent.shape)
        return strided(positions, self.shape, [strides[axis] for axis in self.axes])

    def put(self, values: Tensor) -> Tensor:
        return transpose(values, inverse(self.axes))


class _Broadcast(View):
    __slots__ = ()
    is_writable = False

    def read(self, parent: Node) -> Node:
        if parent.shape == self.shape:
            return unchanged(wrap(parent)).node
        return apply(BROADCAST, (parent,), {"shape": self.shape})

    def of_array(self, parent: np.ndarray) -> np.ndarray:
        return np.broadcast_to(parent, self.shape)

    def locate(self, positions: Array) -> Array:
        shape = self.parent.shape
        strides = [0 if length == 1 else stride for length, stride in zip(shape, strides_of(shape))]
        return strided(positions, self.shape, strides)


@register()
def reshape(a: TensorLike, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape; one length may be -1. It is a view where NumPy's would be."""
    x, shape = as_tensor(a), as_shape(shape)
    if order != "C":
        return reshape(x, shape, copy=copy) if _order(x, order) == "C" else reshape(x.T, shape[::-1], copy=copy).T
    shape = _resolved(x._shape, shape)
    if not copy and _can_view(x, shape):
        return view_of(x, _Reshaped(), shape)
    if copy is False:
        raise ValueError(f"cannot reshape this view to {shape} without a copy")
    result = x if shape == x._shape else wrap(apply(RESHAPE, (x.node,), {"shape": shape}))
    return in_c_order(result) if copy else result


@lru_cache(maxsize=1024)
def _resolved(old: Shape, new: Shape) -> Shape:
    """A new shape with the length that -1 stands for."""
    return np.empty(old, _NO_BYTES).reshape(new).shape


def _can_view(x: Tensor, shape: Shape) -> bool:
    if len(x._shape) < 2 or (x._source is None and not order_of(x)):
        return True
    try:
        layout_of(x).reshape(shape, copy=False)
    except ValueError:
        return False
    return True


def _order(x: Tensor, order: str) -> str:
    """The order "C" or "F", where "A" stands for the one that x is laid out in."""
    if order == "A":
        return "F" if layout_of(x).flags.fnc else "C"
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C', 'F' or 'A', not {order!r}")
    return order


@register()
def ravel(a: Tensor, order: str = "C") -> Tensor:
    """The elements along one axis: a view if they lie next to each other in that order."""
    if order == "K":
        return ravel(transpose(a, order_of(a) or range(a.ndim)))
    x = a if order == "C" or _order(a, order) == "C" else a.T
    is_contiguous = not order_of(x) if x._source is None else layout_of(x).flags.c_contiguous
    return reshape(x, -1, copy=None if is_contiguous else True)


@register()
def transpose(a: TensorLike, axes: Axis = None) -> Tensor:
    """Permute the axes; by default, reverse them."""
    x = as_tensor(a)
    axes, shape = _permuted(x._shape, axes if axes is None else as_shape(axes))
    return view_of(x, Transposed(axes) if axes else _Reshaped(), shape)


@lru_cache(maxsize=1024)
def _permuted(shape: Shape, axes: tuple[int, ...] | None) -> tuple[tuple[int, ...], Shape]:
    """The axes of a transposition counted from the start, or () if it changes nothing; and its shape."""
    same = tuple(range(len(shape)))
    axes = same[::-1] if axes is None else normalize_axis_tuple(axes, len(shape))
    if len(axes) != len(shape):
        raise ValueError(f"axes {axes} are not a permutation of the {len(shape)} axes of the array")
    return () if axes == same else axes, tuple(shape[axis] for axis in axes)


@register()
def broadcast_to(array: TensorLike, shape: ShapeLike) -> Tensor:
    """Repeat the array along new leading axes and along its axes of length 1. That of an array is read-only."""
    x, shape = as_tensor(array), as_shape(shape)
    if not _broadcasts(x._shape, shape):
        raise ValueError(f"cannot broadcast shape {x.shape} to {shape}")
    return view_of(x, _Broadcast(), shape)


@lru_cache(maxsize=1024)
def _broadcasts(old: Shape, new: Shape) -> bool:
    return len(old) <= len(new) and all(n in (1, m) for n, m in zip(old[::-1], new[::-1]))


@register()
def squeeze(a: TensorLike, axis: Axis = None) -> Tensor:
    """Drop the given axes of length 1, or all of them."""
    x = as_tensor(a)
    return view_of(x, _Reshaped(), _hollow(x).squeeze(axis).shape)  # type: ignore[arg-type]


@register()
def expand_dims(a: TensorLike, axis: int | Sequence[int]) -> Tensor:
    """Insert axes of length 1."""
    x = as_tensor(a)
    if type(axis) is int:
        place = normalize_axis_index(axis, x.ndim + 1)
        return view_of(x, _Reshaped(), (*x._shape[:place], 1, *x._shape[place:]))
    return view_of(x, _Reshaped(), np.expand_dims(_hollow(x), axis).shape)


@register()
def moveaxis(a: TensorLike, source: Any, destination: Any) -> Tensor:
    """Move axes to new positions, keeping the order of the others."""
    x = as_tensor(a)
    sources, destinations = normalize_axis_tuple(source, x.ndim), normalize_axis_tuple(destination, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return transpose(x, order)


@register()
def swapaxes(a: Array, axis1: int, axis2: int) -> Tensor:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@register("concatenate", "concat")
def concatenate(arrays: Iterable[TensorLike], axis: int | None = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    """Join arrays along an existing axis; with `axis=None`, flatten them first."""
    parts = _promoted(arrays, dtype, "concatenate")
    if axis is None:
        parts, axis = [reshape(wrap(x), -1).node for x in parts], 0
    return _joined(parts, axis)


@register()
def stack(arrays: Iterable[TensorLike], axis: int = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    """Join arrays of one shape along a new axis."""
    parts = _promoted(arrays, dtype, "stack")
    place = normalize_axis_index(axis, len(parts[0].shape) + 1)
    return _joined([apply(RESHAPE, (x,), {"shape": (*x.shape[:place], 1, *x.shape[place:])}) for x in parts], place)


def _promoted(arrays: Iterable[TensorLike], dtype: DTypeLike | None, verb: str) -> Sequence[Node]:
    parts = list(arrays) if dtype is None else [astype(x, dtype) for x in arrays]
    if not parts:
        raise ValueError(f"need at least one array to {verb}")
    return promote(parts)[0]


def _joined(parts: Sequence[Node], axis: int) -> Tensor:
    ndim = len(parts[0].shape)
    axis = normalize_axis_index(axis, ndim)
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        shapes = ", ".join(dict.fromkeys(str(x.shape) for x in parts))
        raise ValueError(f"cannot join shapes {shapes} along axis {axis}: the other axes must match")
    return wrap(apply(CONCATENATE, tuple(parts), {"axis": axis - ndim}))


@register()
def roll(a: TensorLike, shift: int | Sequence[int], axis: Axis = None) -> Tensor:
    """Shift elements cyclically along axes; by default, along the flattened array."""
    x = unchanged(a)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape, copy=True)
    for by, which in np.broadcast(shift, axis):
        length = x.shape[normalize_axis_index(which, x.ndim)]
        cut = length - operator.index(by) % max(length, 1)
        x = concatenate([along(x, which, slice(cut, None)), along(x, which, slice(cut))], which)
    return x


_PAD_STATISTICS = {"mean": "mean", "median": "median", "maximum": "max", "minimum": "min"}
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap", *_PAD_STATISTICS)


@register()
def pad(array: TensorLike, pad_width: Any, mode: str = "constant", constant_values: TensorLike = 0) -> Tensor:
    """Extend each axis at both ends.

    The modes are NumPy's "constant", "edge", "reflect", "symmetric", "wrap", "mean", "median", "maximum" and "minimum".
    """
    if mode not in _PAD_MODES:
        raise ValueError(f"pad supports the modes {', '.join(_PAD_MODES)}, not {mode!r}")
    x = unchanged(array)
    values = astype(broadcast_to(constant_values, (x.ndim, 2)), x.dtype)
    for axis, width in enumerate(np.broadcast_to(pad_width, (x.ndim, 2))):
        sources = np.pad(np.arange(x.shape[axis]), width, mode)  # type: ignore[call-overload]
        if mode == "constant":
            fills = [values[axis, 0], values[axis, 1]]
        elif mode in _PAD_STATISTICS:
            statistic = FUNCTIONS[_PAD_STATISTICS[mode]](x, axis, keepdims=True)
            fills = 2 * [astype(statistic if x.dtype.kind == "f" else np.round(statistic), x.dtype)]
        else:
            x = along(x, axis, sources)
            continue
        before, after = (
            broadcast_to(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for fill, n in zip(fills, width)
        )
        x = concatenate([before, x, after], axis)
    return x


def in_order(x: Tensor, like: Tensor, order: str | None) -> Tensor:
    """A copy of x that is laid out in the order "C" or "F", or for "K" and "A" as `like` is."""
    if order == "C":
        return in_c_order(x)
    if order in ("K", None):
        axes = order_of(like) if like.ndim == x.ndim else ()
    else:
        axes = () if _order(like, order) == "C" else tuple(range(x.ndim))[::-1]  # type: ignore[arg-type]
    return transpose(in_c_order(transpose(x, axes)), inverse(axes)) if axes else in_c_order(x)


@register()
def full_like(
    a: TensorLike,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """An array of the same shape and dtype, filled with a value."""
    like = a if isinstance(a, (Tensor, np.ndarray)) and a.dtype != object else as_tensor(a)
    value = stored_as(fill_value, like.dtype if dtype is None else dtype)
    full = broadcast_to(value, like.shape if shape is None else shape)
    return in_order(full, like if isinstance(like, Tensor) else full, order)


@register()
def zeros_like(
    a: TensorLike,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Zeros of the same shape and dtype: a Tensor to fill."""
    return full_like(a, 0, dtype, order, shape=shape)


@register()
def ones_like(
    a: TensorLike,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Ones of the same shape and dtype."""
    return full_like(a, 1, dtype, order, shape=shape)


@register()
def flip(m: Tensor, axis: Axis = None) -> Tensor:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)  # type: ignore[arg-type]
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@register()
def split(ary: Tensor, indices_or_sections: int | Sequence[int] | np.ndarray, axis: int = 0) -> list[Tensor]:
    pieces = np.split(np.arange(ary.shape[axis]), indices_or_sections)
    return [along(ary, axis, slice(piece[0], piece[-1] + 1) if len(piece) else slice(0)) for piece in pieces]


@register()
def tile(A: TensorLike, reps: ShapeLike) -> Tensor:
    x = _at_least(A, len(reps := as_shape(reps)))
    reps = (1,) * (x.ndim - len(reps)) + reps
    copies = broadcast_to(expand_dims(x, tuple(range(0, 2 * x.ndim, 2))), sum(zip(reps, x.shape), ()))
    return reshape(copies, tuple(map(operator.mul, reps, x.shape)), copy=True)


@register()
def diff(
    a: TensorLike, n: int = 1, axis: int = -1, prepend: TensorLike | None = None, append: TensorLike | None = None
) -> Tensor:
    if n < 0:
        raise ValueError(f"the order of a difference cannot be negative, but it is {n}")
    x = unchanged(a)
    if n == 0:
        return x
    axis = normalize_axis_index(axis, x.ndim)
    if prepend is not None or append is not None:
        parts = [unchanged(part) for part in (prepend, x, append) if part is not None]
        one_row = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concatenate([part if part.shape else broadcast_to(part, one_row) for part in parts], axis)
    difference = operator.ne if x.dtype.kind == "b" else operator.sub
    for _ in range(n):
        x = difference(along(x, axis, slice(1, None)), along(x, axis, slice(-1)))
    return x


def _at_least(array: TensorLike, ndim: int) -> Tensor:
    x = as_tensor(array)
    return view_of(x, _Reshaped(), (1,) * (ndim - x.ndim) + x.shape)


def _each_at_least(arrays: Sequence[TensorLike], ndim: int) -> Tensor | tuple[Tensor, ...]:
    results = tuple(_at_least(x, ndim) for x in arrays)
    return results[0] if len(results) == 1 else results


# Functions that are reached through NumPy alone.
FUNCTIONS.update(
    shape=lambda a: a.shape,
    ndim=lambda a: a.ndim,
    result_type=lambda *xs: np.result_type(*(x.dtype if isinstance(x, Tensor) else x for x in xs)),
    size=lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis],
    flatten=lambda a, order="C": unchanged(ravel(a, order)),
    matrix_transpose=lambda x: swapaxes(x, -1, -2),
    atleast_1d=lambda *arys: _each_at_least(arys, 1),
    atleast_2d=lambda *arys: _each_at_least(arys, 2),
    vstack=lambda tup: concatenate([_at_least(x, 2) for x in tup]),
    hstack=lambda tup: concatenate([_at_least(x, 1) for x in tup], 1 if _at_least(tup[0], 1).ndim > 1 else 0),
    column_stack=lambda tup: concatenate([x if x.ndim > 1 else reshape(x, (-1, 1)) for x in map(as_tensor, tup)], 1),
    append=lambda arr, values, axis=None: concatenate([unchanged(arr), unchanged(values)], axis),
)
