"""NumPy's functions that make an array. With `like=t` they make a Tensor, which tracked values can be written to."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from minigrad.core.tensor import FUNCTIONS, ShapeLike, Tensor, TensorLike, as_tensor
from minigrad.ops.base import register
from minigrad.ops.shapes import broadcast_to, full_like, in_order, reshape
from minigrad.ops.views import layout_of


@register()
def copy(a: TensorLike, order: str | None = "K", subok: bool = False) -> Tensor:
    x = as_tensor(a)
    return in_order(x, x, order)


@register()
def array(
    object: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Tensor:
    x = as_tensor(object)
    x = x if dtype is None else x.astype(dtype, copy=False)
    if copy or (order in ("C", "F") and not layout_of(x).flags[order]):  # type: ignore[index]
        x = in_order(x, x, order)
    return reshape(x, (1,) * (ndmin - x.ndim) + x.shape) if x.ndim < ndmin else x


@register("asarray", "asanyarray")
def asarray(
    a: TensorLike, dtype: DTypeLike | None = None, order: str | None = None, *, copy: bool | None = None
) -> Tensor:
    return array(a, dtype, copy=copy, order=order)


@register()
def ascontiguousarray(a: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@register()
def full(
    shape: ShapeLike, fill_value: TensorLike, dtype: DTypeLike | None = None, order: str = "C", *, device: None = None
) -> Tensor:
    return full_like(broadcast_to(fill_value, shape), fill_value, dtype, order)


def _giving_tensor(function: Callable[..., np.ndarray]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: Tensor(function(*args, **kwargs))


def _constant(value: int) -> Callable[..., Tensor]:
    """It takes no memory until it is written to, and compiled code holds no copy of it."""
    return lambda shape, dtype=None, order="C", *, device=None: full(shape, value, np.dtype(dtype), order)


FUNCTIONS.update(zeros=_constant(0), empty=_constant(0), ones=_constant(1))
FUNCTIONS.update({name: _giving_tensor(getattr(np, name)) for name in ("arange", "eye", "identity", "tri")})
