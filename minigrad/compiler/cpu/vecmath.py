"""exp, log and their kin on vectors: no branches, no tables, and within 4 ulp over the whole range.

Each splits its argument into a power of two, handled in the exponent's bits, and a small rest, handled by a series.
"""

from __future__ import annotations

import math

import numpy as np

from minigrad.compiler.lanes import Lanes, absolute, fma, where

# ln 2 in two parts, the first so short that its product with any exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = -2.1219444005469058277e-4


def _single(x: Lanes) -> bool:
    return x.dtype.itemsize == 4


def _bits(x: Lanes) -> Lanes:
    return x.view(f"i{x.dtype.itemsize}")


def _polynomial(x: Lanes, coefficients: list[float]) -> Lanes:
    """c₀ + c₁x + …, with the even and the odd terms summed apart so that the processor can overlap them."""

    def horner(y: Lanes, terms: list[float]) -> Lanes:
        total = y.constant(terms[-1])
        for term in reversed(terms[:-1]):
            total = fma(total, y, term)
        return total

    square = x * x
    return fma(horner(square, coefficients[1::2]), x, horner(square, coefficients[::2]))


def _clamped(x: Lanes, low: float, high: float) -> Lanes:
    x = where(x < low, low, x)  # written so that NaN stays NaN
    return where(x > high, high, x)


def _power_of_two(n: Lanes, like: Lanes) -> Lanes:
    info = np.finfo(like.dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def _split_exponential(x: Lanes) -> tuple[Lanes, Lanes]:
    """The integer n and the q with eˣ = 2ⁿ(1 + q), where 1 + q lies between √½ and √2."""
    magic = x.constant(1.5 * 2.0 ** np.finfo(x.dtype).nmant)  # adding it rounds to an integer, held in the low bits
    shifted = fma(x, 1 / math.log(2), magic)
    n = shifted - magic
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, 8 if _single(x) else 14)])
    return _bits(shifted) - _bits(magic), fma(r * r, series, r)


def exp(x: Lanes) -> Lanes:
    n, q = _split_exponential(_clamped(x, -105, 89) if _single(x) else _clamped(x, -746, 710))
    first = _power_of_two(n >> 1, x)  # 2ⁿ in two factors, so that the result can be subnormal or infinite
    return fma(q, first, first) * _power_of_two(n - (n >> 1), x)


def expm1(x: Lanes) -> Lanes:
    n, q = _split_exponential(_clamped(x, -40, 89 if _single(x) else 710))
    half = _power_of_two(n - 1, x)
    return where(n == 0, q, 2 * fma(half, q, half - 0.5)).intrinsic("copysign", x)


def tanh(x: Lanes) -> Lanes:
    size = absolute(x)
    n, q = _split_exponential(2 * where(size > 20, 20, size))
    scale = _power_of_two(n, x)
    grown = fma(scale, q, scale - 1)  # e^(2|x|) - 1
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _logarithm(x: Lanes, exponent_offset: Lanes | int, correction: Lanes | float) -> Lanes:
    """log(x · 2^offset) + correction, for a positive normal x."""
    digits = np.finfo(x.dtype).nmant
    n = (_bits(x) - _bits(x.constant(math.sqrt(0.5)))) >> digits
    f = (_bits(x) - (n << digits)).view(x.dtype) - 1  # x = 2ⁿ(1 + f), with 1 + f between √½ and √2
    s = f / (f + 2)  # log(1 + f) = 2 artanh(s) = f - s(f - 2s²/3 - 2s⁴/5 - …)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if _single(x) else 10)])
    k = n.astype(np.dtype(np.int32)).astype(x.dtype) + exponent_offset
    return fma(k, LN2_HIGH, f + fma(s, tail - f, fma(k, LN2_LOW, correction)))


def _with_edges(x: Lanes, logarithm: Lanes) -> Lanes:
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, special)


def log(x: Lanes) -> Lanes:
    subnormal = x < np.finfo(x.dtype).tiny
    return _with_edges(x, _logarithm(where(subnormal, x * 2.0**60, x), where(subnormal, x.constant(-60), 0), 0.0))


def log1p(x: Lanes) -> Lanes:
    u = x + 1
    lost = x - (u - 1)  # what rounding took from 1 + x
    return _with_edges(u, _logarithm(u, 0, lost / u)).intrinsic("copysign", x)
