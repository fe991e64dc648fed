"""The incomplete gamma and beta functions, and their kin: the distribution functions that have no closed form.

Their slope in x is a density. Their slopes in the shape parameters have no closed form either, and come from
differences, right to about ten digits. Those are written in ops, so higher derivatives follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from minigrad.core.graph import Op
from minigrad.core.tensor import Array, Tensor, bind
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.base import OPS
from minigrad.ops.library.scipy_special import in_scipy, scipy
from minigrad.ops.pointwise import Elementwise, Partial, chain, declare

_STEP = 0.005  # of the length over which a tail changes. The error goes with its sixth power
_WEIGHTS = {1: 3 / 4, 2: -3 / 20, 3: 1 / 60}  # of the central difference of sixth order
_HUGE = 1e100  # beside its square 1 is nothing, and that square would soon overflow


def _call(name: str, *args: Array | float) -> Array:
    return bind(OPS[name], *args)


def _shape_slope(tail: Callable[[Array], Array], a: Array) -> Array:
    """The slope of a tail's probability in a shape parameter. Its logarithm is smooth, however far out the tail is."""
    step = _STEP * np.minimum(a, np.sqrt(a))
    step = stop_gradient(step) if isinstance(step, Tensor) else step
    rise = sum(weight * np.log(tail(a + k * step) / tail(a - k * step)) for k, weight in _WEIGHTS.items())
    probability = tail(a)
    return np.where(probability < np.finfo(np.float64).tiny, 0, probability * rise / step)


def _cdf_slope(lower: str, upper: str, place: int, *args: Array) -> Array:
    """The slope of a distribution function in one argument, by way of the smaller tail, which has all its digits."""
    is_lower = _call(lower, *args) < 0.5

    def tail(a: Array) -> Array:
        moved = (*args[:place], a, *args[place + 1 :])
        return np.where(is_lower, _call(lower, *moved), _call(upper, *moved))

    slope = _shape_slope(tail, args[place])
    return np.where(is_lower, slope, -slope)


def _gamma_density(a: Array, x: Array) -> Array:
    return np.where(x == math.inf, 0, np.exp(_call("xlogy", a - 1, x) - x - _call("gammaln", a)))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return np.exp(_call("xlogy", a - 1, x) + _call("xlog1py", b - 1, -x) - _call("betaln", a, b))


def log1p_square(x: Array) -> Array:
    """log(1 + x²), without overflow."""
    return np.where(np.abs(x) < _HUGE, np.log1p(x * x), 2 * np.log(np.abs(x)))


def log_t_density(df: Array, t: Array) -> Array:
    """Of Student's law, with finite degrees of freedom."""
    constant = _call("betaln", df / 2, np.full((), 0.5)) + np.log(df) / 2
    return -constant - (df + 1) / 2 * log1p_square(t / np.sqrt(df))


def _partials(sign: int, *slopes: Callable[..., Array]) -> list[Partial]:
    """Each slope as a partial derivative. They are computed in float64, since their terms are far larger than they."""

    def in_float64(slope: Callable[..., Array]) -> Partial:
        return lambda out, *args: (sign * slope(*(x.astype(np.float64) for x in args))).astype(out.dtype)

    return [in_float64(slope) for slope in slopes]


_GAMMA_SLOPES = [lambda a, x: _cdf_slope("gammainc", "gammaincc", 0, a, x), _gamma_density]
_BETA_SLOPES = [
    lambda a, b, x: _cdf_slope("betainc", "betaincc", 0, a, b, x),
    lambda a, b, x: _cdf_slope("betainc", "betaincc", 1, a, b, x),
    _beta_density,
]

# fmt: off
gammainc = declare("gammainc", lambda a, x: scipy().gammainc(a, x), *_partials(1, *_GAMMA_SLOPES),
                   lower=in_scipy("gammainc"), doc="P(a, x), the distribution function of the gamma law of shape a.")
gammaincc = declare("gammaincc", lambda a, x: scipy().gammaincc(a, x), *_partials(-1, *_GAMMA_SLOPES),
                    lower=in_scipy("gammaincc"), doc="1 - gammainc(a, x), accurate for large x.")
betainc = declare("betainc", lambda a, b, x: scipy().betainc(a, b, x), *_partials(1, *_BETA_SLOPES),
                  lower=in_scipy("betainc"), doc="Iₓ(a, b), the distribution function of the beta law.")
betaincc = declare("betaincc", lambda a, b, x: scipy().betaincc(a, b, x), *_partials(-1, *_BETA_SLOPES),
                   lower=in_scipy("betaincc"), doc="1 - betainc(a, b, x), accurate for x near 1.")
# fmt: on

# The rest serve `stats` and `random`, and take float64.
T_CDF: Op = Elementwise(
    "t_cdf",
    lambda df, t: scipy().stdtr(df, t),
    [
        lambda out, df, t: (
            np.where(t < 0, 1, -1) * _shape_slope(lambda df: bind(T_CDF, df, np.where(t < 0, t, -t)), df)
        ),
        lambda out, df, t: np.exp(log_t_density(df, t)),
    ],
    lower=in_scipy("stdtr"),
)
# The x with P(a, x) = p. Its slopes follow from differentiating that equation.
GAMMA_QUANTILE = Elementwise(
    "gamma_quantile",
    lambda a, p: scipy().gammaincinv(a, p),
    [
        lambda x, a, p: -chain(_GAMMA_SLOPES[0](a, x), 1 / _gamma_density(a, x)),
        lambda x, a, p: 1 / _gamma_density(a, x),
    ],
    lower=in_scipy("gammaincinv"),
)
