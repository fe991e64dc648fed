"""Bessel functions of whole orders. Each order is an op, whose derivative is made of the two neighbouring orders."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from minigrad.core.graph import Op
from minigrad.core.tensor import Array, Tensor, bind
from minigrad.ops.base import OPS
from minigrad.ops.dispatch import on_need
from minigrad.ops.library.scipy_special import in_scipy, scipy
from minigrad.ops.pointwise import Elementwise, declare
from minigrad.ops.roots import even

_FAR = 50  # from here on, so many terms of Hankel's series are right to the last digit:
_TERMS = 14
_FIRST_ORDERS = {"jv": ("j0", "j1"), "iv": ("i0", "i1"), "ive": ("i0e", "i1e")}  # by SciPy's function of any order


@cache
def _op(family: str, n: int) -> Op:
    if n < 2:
        return OPS[_FIRST_ORDERS[family][n]]
    return Elementwise(
        f"{family}{n}",
        lambda x: getattr(scipy(), family)(n, x).astype(x.dtype),
        [lambda out, x: _slope(family, n, x)],
        lower=lambda k, x: k.library(f"special.{family}", k.value(n, x.dtype), x),
    )


def _slope(family: str, n: int, x: Array) -> Array:
    """2Jₙ′ = Jₙ₋₁ - Jₙ₊₁ and 2Iₙ′ = Iₙ₋₁ + Iₙ₊₁, where J₋₁ = -J₁ and I₋₁ = I₁."""
    if family == "ive":
        return _scaled_slope(n, x.astype(np.float64)).astype(x.dtype)
    return _from_neighbours(family, n, x)


def _from_neighbours(family: str, n: int, x: Array) -> Array:
    above = bind(_op(family, n + 1), x)
    above = -above if family == "jv" else above
    return (bind(_op(family, n - 1), x) + above) / 2 if n else above


def _scaled_slope(n: int, x: Array) -> Array:
    """The slope of Iₙ(x) exp(-|x|). Far out the product rule would cancel, so the series is differentiated instead."""
    is_far = np.abs(x) > _FAR
    near, far = np.where(is_far, 1, x), np.where(is_far, np.abs(x), _FAR)
    by_product_rule = _from_neighbours("ive", n, near) - np.sign(near) * bind(_op("ive", n), near)
    coefficients = [1.0]
    for k in range(1, _TERMS):
        coefficients.append(coefficients[-1] * ((2 * k - 1) ** 2 - 4 * n * n) / (8 * k))
    series: Array | float = 0.0
    for k in reversed(range(_TERMS)):
        series = (series - (k + 0.5) * coefficients[k]) / far
    by_series = series / (math.sqrt(2 * math.pi) * np.sqrt(far))
    return np.where(is_far, by_series if n % 2 else np.sign(x) * by_series, by_product_rule)


def _declare(family: str, n: int, doc: str) -> Callable[..., Tensor]:
    name = _FIRST_ORDERS[family][n]
    value = lambda x: getattr(scipy(), name)(x)
    return declare(name, value, lambda out, x: _slope(family, n, x), lower=in_scipy(name), doc=doc)


j0 = even(_declare("jv", 0, "J₀(x), the Bessel function of the first kind and order 0."), -1 / 4, 1 / 64, -1 / 2304)
j1 = _declare("jv", 1, "J₁(x), the Bessel function of the first kind and order 1.")
_i0 = _declare("iv", 0, "I₀(x), the modified Bessel function of the first kind and order 0.")
i0 = on_need("i0")(even(_i0, 1 / 4, 1 / 64, 1 / 2304))
i1 = _declare("iv", 1, "I₁(x), the modified Bessel function of the first kind and order 1.")
i0e = _declare("ive", 0, "I₀(x) exp(-|x|), which does not overflow.")
i1e = _declare("ive", 1, "I₁(x) exp(-|x|), which does not overflow.")
