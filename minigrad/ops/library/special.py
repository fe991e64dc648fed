"""Special functions. The values are SciPy's, and its ufuncs of the same names dispatch here."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from minigrad.core.graph import Op
from minigrad.core.tensor import Tensor, bind
from minigrad.ops.base import OPS, register
from minigrad.ops.neural import sigmoid
from minigrad.ops.pointwise import Elementwise, astype, chain, declare, where

__all__ = [
    "betaln", "digamma", "erf", "erfc", "erfinv", "expit", "gamma", "gammaln", "log_ndtr", "logit", "ndtr",
    "polygamma", "xlog1py", "xlogy",
]  # fmt: skip

_GAUSS_POINTS = 0.5 - math.sqrt(3) / 6, 0.5 + math.sqrt(3) / 6  # on [0, 1]
_SHORT_STEP = 2e-3  # the rule's relative error is its fourth power over 36, about what the difference would lose


def _scipy() -> Any:
    import scipy.special  # at first use: it takes longer to import than all of minigrad

    return scipy.special


def _bell(x: Any) -> Any:
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


def _psi(x: Any) -> Any:
    return bind(OPS["digamma"], x)


def _digamma_rise(a: Any, b: Any) -> Any:
    """ψ(a + b) - ψ(a). Where b is so small beside a that this would cancel, Gauss's two-point rule integrates ψ′."""
    dtype = a.dtype
    a, b = a.astype(np.float64), b.astype(np.float64)
    is_short = abs(b) < _SHORT_STEP * a
    places = [np.where(is_short, a + t * b, 1.0) for t in _GAUSS_POINTS]
    integral = b / 2 * (bind(_polygamma(1), places[0]) + bind(_polygamma(1), places[1]))
    return np.where(is_short, integral, _psi(a + b) - _psi(a)).astype(dtype)


def _hazard_slope(out: Any, x: Any) -> Any:
    """-out (x + out). Far to the left that sum cancels, and Laplace's continued fraction gives it instead."""
    is_far = x < -20
    fraction = z = np.where(is_far, -x, 20)
    for k in range(10, 1, -1):
        fraction = z + k / fraction
    return chain(-out, np.where(is_far, 1 / fraction, x + out))


def _in_scipy(name: str) -> Callable[..., Any]:
    """The lowering that calls a function of `scipy.special` by its address."""
    return lambda k, *xs: k.library(f"special.{name}", *xs)


def _times(k: Any, x: Any, y: Any, logarithm: Any) -> Any:
    return k.where((x == 0) & (y == y), 0, x * logarithm)


# φ(x) / Φ(x), the slope of log Φ. Both underflow in the left tail, where their quotient is about -x.
HAZARD = OPS["normal_hazard"] = Elementwise(
    "normal_hazard",
    lambda x: math.sqrt(2 / math.pi) / _scipy().erfcx(-math.sqrt(0.5) * x),
    [_hazard_slope],
    lower=lambda k, x: math.sqrt(2 / math.pi) / k.library("special.erfcx", -math.sqrt(0.5) * x),
)


@cache
def _polygamma(n: int) -> Op:
    """Each order is an op, whose derivative is the next."""
    if n == 0:
        return OPS["digamma"]
    return Elementwise(
        f"polygamma{n}",
        lambda x: _scipy().polygamma(n, np.asarray(x)).astype(x.dtype),
        [lambda out, x: bind(_polygamma(n + 1), x)],
        lower=lambda k, x: k.polygamma(n, x),
    )


# fmt: off
erf = declare("erf", lambda x: _scipy().erf(x), lambda out, x: _bell(x),
              lower=lambda k, x: k.erf(x), doc="The error function.")
erfc = declare("erfc", lambda x: _scipy().erfc(x), lambda out, x: -_bell(x),
               lower=_in_scipy("erfc"), doc="1 - erf(x), accurate for large x.")
erfinv = declare("erfinv", lambda x: _scipy().erfinv(x), lambda out, x: 1 / _bell(out),
                 lower=_in_scipy("erfinv"), doc="The inverse of erf.")
ndtr = declare("ndtr", lambda x: _scipy().ndtr(x), lambda out, x: np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
               lower=_in_scipy("ndtr"), doc="Φ(x), the distribution function of the standard normal law.")
log_ndtr = declare("log_ndtr", lambda x: _scipy().log_ndtr(x), lambda out, x: bind(HAZARD, x),
                   lower=_in_scipy("log_ndtr"), doc="log Φ(x). It and its derivatives are accurate in both tails.")
logit = declare("logit", lambda x: _scipy().logit(x), lambda out, x: 1 / (x * (1 - x)),
                lower=_in_scipy("logit"), doc="log(x / (1 - x)).")
expit = register("expit")(sigmoid)

gamma = declare("gamma", lambda x: _scipy().gamma(x), lambda out, x: out * _psi(x),
                lower=_in_scipy("gamma"), doc="Γ(x); Γ(n + 1) is n!.")
gammaln = declare("gammaln", lambda x: _scipy().gammaln(x), lambda out, x: _psi(x),
                  lower=_in_scipy("gammaln"), doc="log |Γ(x)|.")
digamma = declare("digamma", lambda x: _scipy().psi(x), lambda out, x: bind(_polygamma(1), x),
                  lower=_in_scipy("psi"), doc="ψ(x), the derivative of `gammaln`.")
register("psi")(digamma)
betaln = declare("betaln", lambda a, b: _scipy().betaln(a, b),
                 lambda out, a, b: -_digamma_rise(a, b), lambda out, a, b: -_digamma_rise(b, a),
                 lower=_in_scipy("betaln"), doc="log |Γ(a) Γ(b) / Γ(a + b)|.")

xlogy = declare("xlogy", lambda x, y: _scipy().xlogy(x, y),
                lambda out, x, y: np.log(y), lambda out, x, y: chain(x, 1 / y),
                lower=lambda k, x, y: _times(k, x, y, k.log(y)),
                doc="x log y, which is 0 where x is, and then has slope 0 in y.")
xlog1py = declare("xlog1py", lambda x, y: _scipy().xlog1py(x, y),
                  lambda out, x, y: np.log1p(y), lambda out, x, y: chain(x, 1 / (1 + y)),
                  lower=lambda k, x, y: _times(k, x, y, k.log1p(y)),
                  doc="x log(1 + y), which is 0 where x is, and then has slope 0 in y.")
# fmt: on


def polygamma(n: Any, x: Any) -> Tensor:
    """The n-th derivative of `digamma` at x, in float64 as SciPy gives it. The orders n are constants.

    >>> polygamma(1, 1.0)  # π² / 6
    Tensor(1.64493407)
    """
    orders, x = np.asarray(n), astype(x, np.float64)
    if not orders.size or np.any((orders < 0) | (orders % 1 != 0)):
        raise ValueError(f"polygamma needs orders n that are integers from 0 up, not {n}")
    first, *others = map(int, np.unique(orders))
    result = bind(_polygamma(first), np.broadcast_to(x, np.broadcast_shapes(orders.shape, x.shape)))
    for order in others:
        result = where(orders == order, bind(_polygamma(order), x), result)
    return result
