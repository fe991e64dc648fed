"""More ways to turn, cut and repeat arrays, and two products that only arrange their factors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minigrad.core.tensor import Axis, ShapeLike, Tensor, TensorLike, as_tensor, bind, unchanged
from minigrad.ops.convolution import WINDOWS
from minigrad.ops.dispatch import all_on_need, on_need
from minigrad.ops.pointwise import stored_as
from minigrad.ops.selection import take
from minigrad.ops.shapes import (
    as_shape,
    broadcast_to,
    concatenate,
    expand_dims,
    flip,
    moveaxis,
    reshape,
    split,
    stack,
    swapaxes,
)

Index: TypeAlias = slice | TensorLike


@on_need()
def atleast_3d(*arys: TensorLike) -> Any:
    results = tuple(np.atleast_2d(x)[:, :, None] if x.ndim < 3 else x[...] for x in map(as_tensor, arys))
    return results[0] if len(results) == 1 else results


@on_need()
def broadcast_arrays(*args: TensorLike) -> tuple[Tensor, ...]:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple(broadcast_to(x, shape) for x in args)


@on_need()
def rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    axis = normalize_axis_index(axis, a.ndim)
    start = start if start == a.ndim else normalize_axis_index(start, a.ndim)
    return moveaxis(a, axis, start - (axis < start))


@on_need()
def rot90(m: Tensor, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = swapaxes(flip(m, second), first, second)
    return m[...]


@on_need()
def array_split(ary: Tensor, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tensor]:
    if np.ndim(indices_or_sections):
        return split(ary, indices_or_sections, axis)
    lengths = [len(piece) for piece in np.array_split(np.arange(ary.shape[axis]), indices_or_sections)]
    return split(ary, np.cumsum(lengths)[:-1], axis)


def _split_along(axis: int, least: int) -> Callable[..., list[Tensor]]:
    def split_along(ary: Tensor, indices_or_sections: ShapeLike) -> list[Tensor]:
        if ary.ndim < least:
            raise ValueError(f"this split needs an array of {least} or more axes, but the shape is {ary.shape}")
        return split(ary, indices_or_sections, min(axis, ary.ndim - 1))

    return split_along


@on_need()
def meshgrid(*xi: TensorLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """The coordinates of every point of a grid, given those along each axis. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = [reshape(x, [-1 if i == axis else 1 for i in range(len(xi))]) for x, axis in zip(xi, axes)]
    shape = np.broadcast_shapes(*(grid.shape for grid in grids))
    return tuple(unchanged(grid if sparse else broadcast_to(grid, shape)) for grid in grids)


@on_need()
def apply_along_axis(func1d: Callable[..., TensorLike], axis: int, arr: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A Python loop over the vectors along an axis, so that the function may branch on values. `vmap` is faster."""
    axis = normalize_axis_index(axis, arr.ndim)
    vectors = moveaxis(arr, axis, -1)
    others = vectors.shape[:-1]
    results = stack([unchanged(func1d(vectors[index], *args, **kwargs)) for index in np.ndindex(others)])
    results = reshape(results, others + results.shape[1:])
    own_axes = range(len(others), results.ndim)
    return moveaxis(results, own_axes, range(axis, axis + len(own_axes)))


def windows(x: Tensor, width: int) -> Tensor:
    """Those along the last axis, as a view."""
    return bind(WINDOWS, x[..., None], window=(width,), stride=(1,), dilation=(1,))[..., 0]


@on_need("lib.stride_tricks.sliding_window_view")
def sliding_window_view(x: TensorLike, window_shape: ShapeLike, axis: Axis = None) -> Tensor:
    """Every window of the given shape, along the given axes or all. The axes within a window come last.

    >>> sliding_window_view([1, 2, 3], 2)
    Tensor([[1, 2],
            [2, 3]])
    """
    x, widths = as_tensor(x), as_shape(window_shape)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    if len(widths) != len(axes):
        raise ValueError(f"window_shape {widths} must have one length for each of the axes {tuple(axes)}")
    for which, width in zip(axes, widths):
        if not 0 <= width <= x.shape[which]:
            raise ValueError(f"a window of length {width} does not fit an axis of length {x.shape[which]}")
        x = moveaxis(windows(moveaxis(x, which, -1), width), -2, which)
    return x


@on_need()
def kron(a: TensorLike, b: TensorLike) -> Tensor:
    """The Kronecker product: a copy of b in place of each element of a, multiplied by it."""
    ndim = max(np.ndim(a), np.ndim(b))
    a, b = (reshape(x, (1,) * (ndim - np.ndim(x)) + np.shape(x)) for x in (a, b))
    products = expand_dims(a, tuple(range(1, 2 * ndim, 2))) * expand_dims(b, tuple(range(0, 2 * ndim, 2)))
    return reshape(products, tuple(map(operator.mul, a.shape, b.shape)))


@on_need()
def cross(
    a: TensorLike, b: TensorLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ValueError(f"cross needs vectors of length 2 or 3, not {a.shape[-1]} and {b.shape[-1]}")

    def component(i: int, j: int) -> Tensor:
        """aᵢbⱼ - aⱼbᵢ, without the terms of a missing third coordinate: 0 · ∞ would be NaN."""
        first, second = (
            a[..., m] * b[..., n] if m < a.shape[-1] and n < b.shape[-1] else 0 for m, n in [(i, j), (j, i)]
        )
        return as_tensor(first - second)

    if a.shape[-1] == b.shape[-1] == 2:
        return component(0, 1)
    return stack([component(1, 2), component(2, 0), component(0, 1)], axisc)


def _numbered(x: Tensor, start: int = 0) -> np.ndarray:
    return np.arange(start, start + x.size).reshape(x.shape)


def _plain(index: Index) -> slice | np.ndarray:
    """Positions that decide a shape, and so must be known."""
    return index if isinstance(index, slice) else as_tensor(index).numpy() if np.size(index) else np.zeros(0, int)


# NumPy rearranges the elements' numbers, by all its rules, and the elements follow them.
@on_need()
def delete(arr: TensorLike, obj: Index, axis: int | None = None) -> Tensor:
    arr = as_tensor(arr)
    length = arr.size if axis is None else arr.shape[normalize_axis_index(axis, arr.ndim)]
    return take(arr, np.delete(np.arange(length), _plain(obj)), axis)


@on_need()
def insert(arr: TensorLike, obj: Index, values: TensorLike, axis: int | None = None) -> Tensor:
    arr = as_tensor(arr)
    values = stored_as(values, arr.dtype)
    return concatenate([arr, values], None)[np.insert(_numbered(arr), _plain(obj), _numbered(values, arr.size), axis)]


@on_need()
def block(arrays: TensorLike) -> Tensor:
    def joined(part: TensorLike) -> tuple[Tensor, int]:
        """A part as one array, and how deeply its lists were nested."""
        if isinstance(part, tuple):
            raise TypeError("block arranges lists, and a tuple is none")
        if not isinstance(part, list):
            return unchanged(part), 0
        blocks = [joined(item) for item in part]
        depths = {depth for _, depth in blocks}
        if len(depths) != 1:
            raise ValueError("block needs lists that are not empty, and are all nested to the same depth")
        depth = depths.pop() + 1
        ndim = max(depth, *(x.ndim for x, _ in blocks))
        return concatenate([reshape(x, (1,) * (ndim - x.ndim) + x.shape) for x, _ in blocks], -depth), depth

    return joined(arrays)[0]


all_on_need(
    flipud=lambda m: flip(m, 0),
    fliplr=lambda m: flip(m, 1),
    vsplit=_split_along(0, least=2),
    hsplit=_split_along(1, least=1),
    dsplit=_split_along(2, least=3),
)
