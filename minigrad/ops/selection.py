"""NumPy's functions that pick elements: each is an index expression or a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minigrad.core.tensor import Tensor, TensorLike, as_tensor, bind
from minigrad.ops.base import register
from minigrad.ops.indexing import EMBED
from minigrad.ops.pointwise import astype, where
from minigrad.ops.shapes import along, moveaxis, reshape


@register()
def take_along_axis(arr: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Pick from each line along an axis by that line's own indices: `out[i, j] = arr[i, indices[i, j]]`."""
    arr, indices = as_tensor(arr), as_tensor(indices)
    if axis is None:
        arr, axis = reshape(arr, -1), 0
    if indices.ndim != arr.ndim:
        raise ValueError(f"indices of shape {indices.shape} must have as many axes as the array, of shape {arr.shape}")
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {indices.dtype}")
    index: list[Any] = list(np.indices(arr.shape, sparse=True))
    index[normalize_axis_index(axis, arr.ndim)] = indices
    return arr[tuple(index)]


@register()
def take(a: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    a, indices = as_tensor(a), as_tensor(indices)
    if indices.dtype.kind == "b" or not indices.size:  # NumPy's take knows no masks
        indices = astype(indices, np.int64)
    return reshape(a, -1)[indices] if axis is None else along(a, normalize_axis_index(axis, a.ndim), indices)


@register()
def repeat(a: Tensor, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    return take(a, np.repeat(np.arange(a.size if axis is None else a.shape[axis]), repeats), axis)


@register()
def diagonal(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    a = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    steps = np.arange(min(a.shape[-2:]))
    return a[..., steps, steps]


@register()
def diag(v: TensorLike, k: int = 0) -> Tensor:
    """The k-th diagonal of a matrix, or the matrix that has a vector as its k-th diagonal."""
    v = as_tensor(v)
    if v.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix, not shape {v.shape}")
    if v.ndim == 2:
        return diagonal(v, k)
    n = len(v) + abs(k)
    start = k if k >= 0 else -k * n
    window = (range(start, start + len(v) * (n + 1), n + 1),)
    return reshape(bind(EMBED, v, window=window, shape=(n * n,)), (n, n))


@register()
def tril(m: Tensor, k: int = 0) -> Tensor:
    return where(np.tri(m.shape[-2:][0], m.shape[-1], k, bool), m, m.dtype.type(0))


@register()
def triu(m: Tensor, k: int = 0) -> Tensor:
    return where(np.tri(m.shape[-2:][0], m.shape[-1], k - 1, bool), m.dtype.type(0), m)
