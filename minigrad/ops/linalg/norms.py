"""Norms of vectors and matrices."""

from __future__ import annotations

import math

from numpy.lib.array_utils import normalize_axis_tuple

from minigrad.core.tensor import Axis, Tensor, TensorLike
from minigrad.ops import reductions
from minigrad.ops.base import composite, register
from minigrad.ops.dispatch import on_need
from minigrad.ops.linalg.decompositions import svd
from minigrad.ops.pointwise import as_float, astype
from minigrad.ops.shapes import expand_dims, moveaxis, reshape


@register("linalg.norm")
@composite
def norm(x: TensorLike, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """A vector norm of any order, or a matrix norm of order "fro", "nuc", ±1, ±2 or ±inf. Its gradient at 0 is 0."""
    x = as_float(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord is None or (ord, len(axes)) in [(2, 1), ("fro", 2)]:
        return reductions.vector_norm(x, axes, keepdims)
    floor = None if x.size else 0  # the norm of nothing
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        lines = abs(x).sum(axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
        return lines.max(axes, keepdims=keepdims, initial=floor) if ord > 0 else lines.min(axes, keepdims=keepdims)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        s = abs(svd(moveaxis(x, axes, (-2, -1)), compute_uv=False))  # for its slope, which is 0 at 0
        result = s.sum(-1) if ord == "nuc" else s.max(-1, initial=floor) if ord == 2 else s.min(-1)
        return expand_dims(result, axes) if keepdims else result
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"norm: order {ord!r} over {len(axes)} axes is not supported")
    if math.isinf(ord):
        return abs(x).max(axes, keepdims=keepdims, initial=floor) if ord > 0 else abs(x).min(axes, keepdims=keepdims)
    if ord == 0:
        return astype(x != 0, x.dtype).sum(axes, keepdims=keepdims)
    return abs(x).sum(axes, keepdims=keepdims) if ord == 1 else reductions.vector_norm(x, axes, keepdims, float(ord))


@on_need("linalg.matrix_norm")
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


@on_need("linalg.vector_norm")
def vector_norm(x: Tensor, /, *, axis: Axis = None, keepdims: bool = False, ord: float | str | None = 2) -> Tensor:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    lines = moveaxis(x, axes, range(len(axes)))
    result = norm(reshape(lines, (math.prod(lines.shape[: len(axes)]), *lines.shape[len(axes) :])), ord, 0)
    return expand_dims(result, axes) if keepdims else result
