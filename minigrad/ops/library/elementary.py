"""More of NumPy's elementwise functions, and its tests of values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.core.tensor import Array, Tensor, TensorLike, as_tensor, unchanged, wrap
from minigrad.ops.arithmetic import arctan2, maximum, minimum, stop_gradient, zero
from minigrad.ops.dispatch import all_on_need, on_need
from minigrad.ops.neural import logaddexp
from minigrad.ops.pointwise import as_float, astype, declare, promote, where
from minigrad.ops.shapes import broadcast_to, zeros_like

# fmt: off
arcsinh = declare("arcsinh", np.arcsinh, lambda out, x: 1 / np.hypot(x, 1),
                  lower=lambda k, x: k.library("asinh", x), doc="The inverse of sinh.")
arccosh = declare("arccosh", np.arccosh, lambda out, x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)),
                  lower=lambda k, x: k.library("acosh", x), doc="The inverse of cosh.")
arctanh = declare("arctanh", np.arctanh, lambda out, x: 1 / ((1 - x) * (1 + x)),
                  lower=lambda k, x: k.library("atanh", x), doc="The inverse of tanh.")
rint = declare("rint", np.rint, zero, lower=lambda k, x: k.rint(x), doc="The nearest integer; of two, the even one.")
# fmt: on


@on_need("round", "around")
def round(a: TensorLike, decimals: int = 0) -> Tensor:
    """Round to so many decimals, a half going to the even side. The derivative is 0."""
    a, scale = as_tensor(a), 10.0 ** abs(operator.index(decimals))
    if decimals >= 0:
        return rint(a * scale) / scale if a.dtype.kind == "f" else unchanged(a)
    return astype(rint(a / scale) * scale, a.dtype)


@on_need("trunc", "fix")
def trunc(x: Tensor) -> Tensor:
    return where(x < 0, np.ceil(x), np.floor(x))


@on_need()
def sinc(x: Tensor) -> Tensor:
    """sin(πx) / πx. Near 0 the derivatives of the quotient would cancel, so its series stands in."""
    angle = math.pi * as_float(x)
    is_near = abs(angle) < 1
    with np.errstate(over="ignore"):
        square = where(is_near, angle * angle, 0)  # squared first, since x may be a root
    far = where(is_near, 1, angle)
    series: Any = 1
    for k in range(20, 0, -2):
        series = 1 - series * square / (k * (k + 1))
    return where(is_near, series, np.sin(far) / far)


@on_need()
def logaddexp2(x: TensorLike, y: TensorLike) -> Tensor:
    x, y = map(wrap, promote([x, y], "float")[0])
    larger = stop_gradient(maximum(x, y))
    shift = where(np.isfinite(larger), larger, 0)  # keeps the digits that a change of base would round away
    return shift + logaddexp((x - shift) * math.log(2), (y - shift) * math.log(2)) / math.log(2)


@on_need()
def nan_to_num(
    x: Tensor,
    copy: bool = True,
    nan: TensorLike = 0.0,
    posinf: TensorLike | None = None,
    neginf: TensorLike | None = None,
) -> Tensor:
    if not copy:
        x[...] = nan_to_num(x, True, nan, posinf, neginf)
        return x
    if x.dtype.kind != "f":
        return unchanged(x)
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return astype(where(np.isnan(x), nan, where(x == math.inf, high, where(x == -math.inf, low, x))), x.dtype)


@on_need()
def select(condlist: Sequence[TensorLike], choicelist: Sequence[TensorLike], default: TensorLike = 0) -> Tensor:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs one or more conditions, and as many choices")
    if any(as_tensor(condition).dtype != bool for condition in condlist):
        raise TypeError("the conditions of select must be boolean")
    *choices, result = map(wrap, promote([*choicelist, default])[0])
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = where(condition, choice, result)
    return result


@on_need()
def isclose(
    a: TensorLike, b: TensorLike, rtol: Array | float = 1e-5, atol: Array | float = 1e-8, equal_nan: bool = False
) -> Tensor:
    a, b = as_tensor(a), as_float(b)
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@on_need()
def array_equal(a1: TensorLike, a2: TensorLike, equal_nan: bool = False) -> Any:
    a, b = as_tensor(a1), as_tensor(a2)
    return a.shape == b.shape and ((a == b) | (np.isnan(a) & np.isnan(b) & equal_nan)).all()


@on_need()
def array_equiv(a1: TensorLike, a2: TensorLike) -> Any:
    fits = all(m == n or 1 in (m, n) for m, n in zip(np.shape(a1)[::-1], np.shape(a2)[::-1]))
    return fits and np.equal(a1, a2).all()


def _skipping_nan(extremum: Callable[..., Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: where(np.isnan(x), y, where(np.isnan(y), x, extremum(x, y)))


all_on_need(
    arcsinh=arcsinh,
    arccosh=arccosh,
    arctanh=arctanh,
    rint=rint,
    fmax=_skipping_nan(maximum),
    fmin=_skipping_nan(minimum),
    **dict.fromkeys(["deg2rad", "radians"], lambda x: as_float(x) * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: as_float(x) * (180 / math.pi)),
    allclose=lambda *args, **kwargs: isclose(*args, **kwargs).all(),
    count_nonzero=lambda a, axis=None, *, keepdims=False: (a != 0).sum(axis, keepdims=keepdims),
    isposinf=lambda x: x == math.inf,
    isneginf=lambda x: x == -math.inf,
    empty_like=zeros_like,
    # Every Tensor is real, and code that allows for complex numbers need not change.
    real=unchanged,
    imag=zeros_like,
    conjugate=lambda x: astype(x, np.int8) if x.dtype == bool else unchanged(x),
    real_if_close=lambda a, tol=100: unchanged(a),
    angle=lambda z, deg=False: arctan2(0, stop_gradient(z)) * (180 / math.pi if deg else 1),
    isreal=lambda x: broadcast_to(True, x.shape),
    iscomplex=lambda x: broadcast_to(False, x.shape),
    iscomplexobj=lambda x: False,
)
