"""Special functions. The values are SciPy's, and its ufuncs of the same names dispatch here."""

from __future__ import annotations

import math
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from minigrad.core.graph import Op
from minigrad.core.tensor import Array, Axis, Tensor, TensorLike, as_tensor, bind, wrap
from minigrad.ops.arithmetic import exp, isfinite, log, log1p, sign, stop_gradient
from minigrad.ops.base import OPS, register
from minigrad.ops.library.bessel import i0, i0e, i1, i1e, j0, j1
from minigrad.ops.library.incomplete import betainc, betaincc, gammainc, gammaincc
from minigrad.ops.library.scipy_special import in_scipy, scipy
from minigrad.ops.neural import sigmoid
from minigrad.ops.pointwise import Elementwise, astype, chain, declare, promote, where
from minigrad.ops.shapes import broadcast_to, squeeze

if TYPE_CHECKING:
    from minigrad.compiler.cpu.ir import Value

__all__ = [
    "beta", "betainc", "betaincc", "betaln", "digamma", "erf", "erfc", "erfcinv", "erfinv", "expit", "gamma",
    "gammainc", "gammaincc", "gammaln", "i0", "i0e", "i1", "i1e", "j0", "j1", "log_ndtr", "logit", "logsumexp", "ndtr",
    "ndtri", "polygamma", "xlog1py", "xlogy",
]  # fmt: skip

_GAUSS_POINTS = 0.5 - math.sqrt(3) / 6, 0.5 + math.sqrt(3) / 6  # on [0, 1]
_SHORT_STEP = 2e-3  # the rule's relative error is its fourth power over 36, about what the difference would lose


def _bell(x: Array) -> Array:
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


def _psi(x: Array) -> Array:
    return bind(OPS["digamma"], x)


def _digamma_rise(a: Array, b: Array) -> Array:
    """ψ(a + b) - ψ(a). Where b is so small beside a that this would cancel, Gauss's two-point rule integrates ψ′."""
    dtype = a.dtype
    a, b = a.astype(np.float64), b.astype(np.float64)
    is_short = np.abs(b) < _SHORT_STEP * a
    places = [np.where(is_short, a + t * b, 1.0) for t in _GAUSS_POINTS]
    integral = b / 2 * (bind(_polygamma(1), places[0]) + bind(_polygamma(1), places[1]))
    return np.where(is_short, integral, _psi(a + b) - _psi(a)).astype(dtype)


def _hazard_slope(out: Array, x: Array) -> Array:
    """-out (x + out). Far to the left that sum cancels, and Laplace's continued fraction gives it instead."""
    is_far = x < -20
    fraction = z = np.where(is_far, -x, 20)
    for k in range(10, 1, -1):
        fraction = z + k / fraction
    return chain(-out, np.where(is_far, 1 / fraction, x + out))


def _times(k: ModuleType, x: Value, y: Value, logarithm: Value) -> Value:
    return k.where((x == 0) & (y == y), 0, x * logarithm)


# φ(x) / Φ(x), the slope of log Φ. Both underflow in the left tail, where their quotient is about -x.
HAZARD = OPS["normal_hazard"] = Elementwise(
    "normal_hazard",
    lambda x: math.sqrt(2 / math.pi) / scipy().erfcx(-math.sqrt(0.5) * x),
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
        lambda x: scipy().polygamma(n, np.asarray(x)).astype(x.dtype),
        [lambda out, x: bind(_polygamma(n + 1), x)],
        lower=lambda k, x: k.polygamma(n, x),
    )


# fmt: off
erf = declare("erf", lambda x: scipy().erf(x), lambda out, x: _bell(x),
              lower=lambda k, x: k.erf(x), doc="The error function.")
erfc = declare("erfc", lambda x: scipy().erfc(x), lambda out, x: -_bell(x),
               lower=in_scipy("erfc"), doc="1 - erf(x), accurate for large x.")
erfinv = declare("erfinv", lambda x: scipy().erfinv(x), lambda out, x: 1 / _bell(out),
                 lower=in_scipy("erfinv"), doc="The inverse of erf.")
erfcinv = declare("erfcinv", lambda x: scipy().erfcinv(x), lambda out, x: -1 / _bell(out),
                  lower=in_scipy("erfcinv"), doc="The inverse of erfc.")
ndtri = declare("ndtri", lambda x: scipy().ndtri(x), lambda out, x: math.sqrt(2 * math.pi) * np.exp(0.5 * out * out),
                lower=in_scipy("ndtri"), doc="The inverse of Φ: the quantiles of the standard normal law.")
ndtr = declare("ndtr", lambda x: scipy().ndtr(x), lambda out, x: np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
               lower=in_scipy("ndtr"), doc="Φ(x), the distribution function of the standard normal law.")
log_ndtr = declare("log_ndtr", lambda x: scipy().log_ndtr(x), lambda out, x: bind(HAZARD, x),
                   lower=in_scipy("log_ndtr"), doc="log Φ(x). It and its derivatives are accurate in both tails.")
logit = declare("logit", lambda x: scipy().logit(x), lambda out, x: 1 / (x * (1 - x)),
                lower=in_scipy("logit"), doc="log(x / (1 - x)).")
expit = register("expit")(sigmoid)

gamma = declare("gamma", lambda x: scipy().gamma(x), lambda out, x: out * _psi(x),
                lower=in_scipy("gamma"), doc="Γ(x); Γ(n + 1) is n!.")
gammaln = declare("gammaln", lambda x: scipy().gammaln(x), lambda out, x: _psi(x),
                  lower=in_scipy("gammaln"), doc="log |Γ(x)|.")
digamma = declare("digamma", lambda x: scipy().psi(x), lambda out, x: bind(_polygamma(1), x),
                  lower=in_scipy("psi"), doc="ψ(x), the derivative of `gammaln`.")
register("psi")(digamma)
betaln = declare("betaln", lambda a, b: scipy().betaln(a, b),
                 lambda out, a, b: -_digamma_rise(a, b), lambda out, a, b: -_digamma_rise(b, a),
                 lower=in_scipy("betaln"), doc="log |Γ(a) Γ(b) / Γ(a + b)|.")
beta = declare("beta", lambda a, b: scipy().beta(a, b),
               lambda out, a, b: -out * _digamma_rise(a, b), lambda out, a, b: -out * _digamma_rise(b, a),
               lower=in_scipy("beta"), doc="Γ(a) Γ(b) / Γ(a + b).")

xlogy = declare("xlogy", lambda x, y: scipy().xlogy(x, y),
                lambda out, x, y: np.log(y), lambda out, x, y: chain(x, 1 / y),
                lower=lambda k, x, y: _times(k, x, y, k.log(y)),
                doc="x log y, which is 0 where x is, and then has slope 0 in y.")
xlog1py = declare("xlog1py", lambda x, y: scipy().xlog1py(x, y),
                  lambda out, x, y: np.log1p(y), lambda out, x, y: chain(x, 1 / (1 + y)),
                  lower=lambda k, x, y: _times(k, x, y, k.log1p(y)),
                  doc="x log(1 + y), which is 0 where x is, and then has slope 0 in y.")
# fmt: on


def polygamma(n: TensorLike, x: TensorLike) -> Tensor:
    """The n-th derivative of `digamma` at x, in float64 as SciPy gives it. The orders n are constants.

    >>> polygamma(1, 1.0)  # π² / 6
    Tensor(1.64493407)
    """
    orders, x = np.asarray(n), astype(x, np.float64)
    if not orders.size or np.any((orders < 0) | (orders % 1 != 0)):
        raise ValueError(f"polygamma needs orders n that are integers from 0 up, not {n!r}")
    first, *others = map(int, np.unique(orders))
    result = bind(_polygamma(first), np.broadcast_to(x, np.broadcast_shapes(orders.shape, x.shape)))
    for order in others:
        result = where(orders == order, bind(_polygamma(order), x), result)
    return result


@np.errstate(all="ignore")
def logsumexp(
    a: TensorLike, axis: Axis = None, b: TensorLike | None = None, keepdims: bool = False, return_sign: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """log Σ b exp(a), with SciPy's arguments. `return_sign` gives the logarithm of the sum's size, and its sign.

    >>> logsumexp([1000.0, 1000.0], b=[1, -2], return_sign=True)
    (Tensor(1000.), Tensor(-1.))
    """
    a, b = map(wrap, promote([a, 1 if b is None else b], "float")[0])
    a = broadcast_to(a, np.broadcast_shapes(a.shape, b.shape, (1,)))
    largest = where(b == 0, -math.inf, stop_gradient(a)).max(axis, keepdims=True, initial=-math.inf)
    shift = where(isfinite(largest), largest, 0)
    terms = as_tensor(chain(b, exp(a - shift)))
    # The leading terms are summed apart, so that the digits of far smaller ones are not rounded away.
    lead = where(a == largest, terms, 0).sum(axis, keepdims=keepdims)
    rest = where(a == largest, 0, terms).sum(axis, keepdims=keepdims)
    size = where(abs(rest) < abs(lead), log(abs(lead)) + log1p(rest / lead), log(abs(lead + rest)))
    result = size + (shift if keepdims else squeeze(shift, axis))
    return (result, sign(lead + rest)) if return_sign else where(lead + rest < 0, math.nan, result)
