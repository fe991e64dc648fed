"""The elementary functions on vectors, without tables, and within 4 ulp over the whole range.

Each reduces its argument to a small one, by powers of two or multiples of π, and sums a series there.
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

import numpy as np

from minigrad.compiler.cpu.arithmetic import absolute, copysign, floor, fma, library
from minigrad.compiler.cpu.ir import Value, function, seldom, value, where

HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582") / 2
# ln 2 in two parts, the first so short that its product with any exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = -2.1219444005469058277e-4
# Taylor series, without the leading terms, which are added last. Those of odd functions are in the square.
_EXP = tuple(1 / math.factorial(k) for k in range(2, 15))
_ARTANH = tuple(2 / (2 * k + 1) for k in range(1, 12))
_SIN = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(1, 12))
_ARCTAN = tuple((-1) ** k / (2 * k + 1) for k in range(1, 28))


def _single(x: Value) -> bool:
    return x.dtype.itemsize == 4


def _bits(x: Value) -> Value:
    return x.view(f"i{x.dtype.itemsize}")


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """c₀ + c₁x + …, with the even and the odd terms summed apart so that the processor can overlap them."""

    def horner(y: Value, terms: list[float]) -> Value:
        total = value(terms[-1], y.dtype)
        for term in reversed(terms[:-1]):
            total = fma(total, y, term)
        return total

    square = x * x
    return fma(horner(square, coefficients[1::2]), x, horner(square, coefficients[::2]))


@cache
def _economized(series: tuple[float, ...], low: float, high: float, terms: int) -> list[float]:
    """So many coefficients that are nearly as good as a longer series on an interval (Lanczos's economization).

    The last term goes by subtracting a Chebyshev polynomial, which of all with that last term stays closest to 0.
    """
    coefficients = np.array(series)
    for degree in reversed(range(terms, len(series))):
        nodes = np.cos(np.pi * (np.arange(degree) + 0.5) / degree)
        monic = np.poly((low + high) / 2 + (high - low) / 2 * nodes)[::-1]
        coefficients = (coefficients - coefficients[-1] * monic)[:-1]
    return coefficients.tolist()


def _clamped(x: Value, low: float, high: float) -> Value:
    x = where(x < low, low, x)  # written so that NaN stays NaN
    return where(x > high, high, x)


def _rounder(x: Value) -> Value:
    """Adding this number rounds to an integer, which then stands in the low bits."""
    return value(1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.dtype)


def _power_of_two(n: Value, like: Value) -> Value:
    info = np.finfo(like.dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def _split_exponential(x: Value) -> tuple[Value, Value, Value]:
    """The integer n and the q with eˣ = 2ⁿ(1 + q), where 1 + q lies between √½ and √2; and 2ⁿ, if that is normal."""
    info = np.finfo(x.dtype)
    magic = value(_rounder(x).detail + (info.maxexp - 1), x.dtype)  # the low bits are then the exponent of 2ⁿ
    shifted = fma(x, 1 / math.log(2), magic)
    n = shifted - magic
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    series = _economized(_EXP, -0.35, 0.35, 5 if _single(x) else 10)
    q = fma(r * r, _polynomial(r, series), r)
    return _bits(shifted) - _bits(magic), q, (_bits(shifted) << info.nmant).view(x.dtype)


@function
def exp(x: Value) -> Value:
    low, normal, high = (-104, 86, 89) if _single(x) else (-745.2, 707, 710)
    n, q, scale = _split_exponential(x)
    # Far out, 2ⁿ comes in two factors, so that the result can be subnormal or infinite. An underflow, as in a masked
    # softmax, would cost some processors a hundred cycles, so where the result is 0 both its factors are.
    first = _power_of_two(n >> 1, x)
    far = where(x < low, 0, fma(q, first, first)) * where(x < low, 0, _power_of_two(n - (n >> 1), x))
    return seldom(absolute(x) > normal, where(x > high, math.inf, far), fma(q, scale, scale))


@function
def expm1(x: Value) -> Value:
    n, q, _ = _split_exponential(_clamped(x, -40, 89 if _single(x) else 710))
    half = _power_of_two(n - 1, x)
    return copysign(where(n == 0, q, 2 * fma(half, q, half - 0.5)), x)


def _growth(x: Value) -> tuple[Value, Value]:
    """e^(2|x|) − 1, and whether x is so far out that a smaller one stood in for it."""
    limit = 44.1 if _single(x) else 354.5
    is_far = absolute(x) > limit
    _, q, scale = _split_exponential(2 * where(is_far, limit, absolute(x)))
    return fma(scale, q, scale - 1), is_far


@function
def tanh(x: Value) -> Value:
    grown = _growth(x)[0]
    return copysign(grown / (grown + 2), x)


@function
def tanh_slope(t: Value, x: Value) -> Value:
    """(1 + |t|)(1 − |t|). In a loop that has t = tanh x, the exponential is computed only once."""
    grown, is_far = _growth(x)
    return where(is_far, 0, fma(absolute(t), 2, 2) / (grown + 2))


def _split_number(x: Value) -> tuple[Value, Value]:
    """The whole k and the f with x = 2ᵏ(1 + f), where 1 + f lies between √½ and √2, for a positive normal x."""
    digits = np.finfo(x.dtype).nmant
    n = (_bits(x) - _bits(value(math.sqrt(0.5), x.dtype))) >> digits
    return n.astype(np.int32).astype(x.dtype), (_bits(x) - (n << digits)).view(x.dtype) - 1


def _split_any_number(x: Value) -> tuple[Value, Value]:
    subnormal = x < np.finfo(x.dtype).tiny
    k, f = _split_number(where(subnormal, x * 2.0**60, x))
    return where(subnormal, k - 60, k), f


def _logarithm(k: Value, f: Value, correction: Value | float) -> Value:
    """log(2ᵏ(1 + f)) + correction."""
    s = f / (f + 2)  # log(1 + f) = 2 artanh(s) = f - s(f - 2s²/3 - 2s⁴/5 - …)
    series = _economized(_ARTANH, 0, 0.03, 3 if _single(f) else 7)
    tail = s * s * _polynomial(s * s, series)
    return fma(k, LN2_HIGH, f + fma(s, tail - f, fma(k, LN2_LOW, correction)))


def _with_edges(x: Value, logarithm: Value) -> Value:
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, special)


@function
def log(x: Value) -> Value:
    is_odd = ~((x >= np.finfo(x.dtype).tiny) & (x < math.inf))
    usual = _logarithm(*_split_number(seldom(is_odd, x * 2.0**60, x)), -0.0)
    return seldom(is_odd, _with_edges(x, usual - 60 * math.log(2)), usual)


@function
def log1p(x: Value) -> Value:
    u = x + 1
    lost = x - (u - 1)  # what rounding took from 1 + x
    usual = copysign(_logarithm(*_split_number(u), lost / u), x)
    return seldom(~((u > 0) & (u < math.inf)), _with_edges(u, usual), usual)


def _exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b, and what rounding took from it (Knuth's two-sum)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """a · b in float64, and what rounding took from it, from halves whose products are exact (after Dekker)."""
    a_high, b_high = ((_bits(x) & -(1 << 27)).view(x.dtype) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, fma(a_low, b_low, fma(a_low, b_high, fma(a_high, b_low, fma(a_high, b_high, -product))))


def _long_logarithm(x: Value) -> tuple[Value, Value]:
    """log x as the sum of two float64, to 65 bits: a power multiplies its error by up to 745."""
    k, f = _split_any_number(x)
    under, under_low = _exact_sum(f, value(2, f.dtype))
    s = f / under
    back, back_low = _exact_product(s, under)
    s_low = ((f - back) - fma(s, under_low, back_low)) / under
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    third, third_low = _exact_product(cube, value(2 / 3, f.dtype))
    third_low += fma(fma(square_low, s, cube_low), 2 / 3, cube * float(Fraction(2, 3) - Fraction(2 / 3)))
    tail = cube * square * _polynomial(square, [2 / (2 * i + 5) for i in range(11)])
    ln2_low = Fraction("0.693147180559945309417232121458176568") - Fraction(ln2 := round(math.log(2) * 2**40) / 2**40)
    high, low = _exact_sum(k * ln2, 2 * s)
    high, more = _exact_sum(high, third)
    return _exact_sum(high, (low + more + third_low) + fma(k, float(ln2_low), fma(2 * s_low, 1 / (1 - square), tail)))


@function
def power(x: Value, y: Value) -> Value:
    size = absolute(x)
    if _single(x):
        result = exp(y.astype(np.float64) * log(size.astype(np.float64))).astype(x.dtype)
    else:
        high, low = _long_logarithm(size)
        exponent, rest = _exact_product(y, _with_edges(size, high))
        rough = exp(exponent)
        result = where((rough > 0) & (rough < math.inf), fma(rough, fma(y, low, rest), rough), rough)
    whole = floor(y) == y
    result = where((size == 1) | (y == 0), 1, result)
    result = where(whole & (floor(y * 0.5) != y * 0.5), copysign(result, x), result)
    return where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)


def _wave(x: Value, name: str, quarters: int) -> Value:
    """sin(x + quarters · π/2) = ±sin r, for an r within π/2 of 0. The C library reduces a huge x."""
    shifted = fma(x, 1 / math.pi, quarters / 2) + _rounder(x)
    multiple = fma(shifted - _rounder(x), 2, -quarters)  # of π/2, which comes in parts so short that products are exact
    r, left, digits = x, HALF_PI, 12 if _single(x) else 30
    for i in range(1, 5):
        part = Fraction(round(left * 2 ** (digits * i - 1)), 2 ** (digits * i - 1)) if i < 4 else left
        r, left = fma(multiple, -float(part), r), left - part
    series = _economized(_SIN, 0, 2.5, 5 if _single(x) else 8)
    sine = fma(r * (r * r), _polynomial(r * r, series), r)
    result = (_bits(sine) ^ (_bits(shifted) << (8 * x.dtype.itemsize - 1))).view(x.dtype)
    return seldom(absolute(x) > (6e3 if _single(x) else 4e6), library(name, x), result)


@function
def sin(x: Value) -> Value:
    return where(x == 0, x, _wave(x, "sin", 0))


@function
def cos(x: Value) -> Value:
    return _wave(x, "cos", 1)


@function
def arctan(x: Value) -> Value:
    size = absolute(x)
    far, middle = size > 1 + math.sqrt(2), size > 0.5
    r = where(far, -1, where(middle, size - 1, size)) / where(far, size, where(middle, size + 1, 1))
    series = _economized(_ARCTAN, 0, 0.25, 6 if _single(x) else 13)
    turned = where(far, math.pi / 2, where(middle, value(math.pi / 4, x.dtype), 0))
    return copysign(turned + fma(r * (r * r), _polynomial(r * r, series), r), x)


@function
def erf(x: Value) -> Value:
    size = absolute(x)
    series = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(19)]
    near = fma(size, _polynomial(x * x, [series[0] - 1, *series[1 : 11 if _single(x) else 19]]), size)
    # From 1 to 6, where erf rounds to 1, exp(x²)·erfc(x) is nearly a straight line in t = 9.6/(x + 2) − 2.2.
    scaled = np.vectorize(lambda t: math.exp((z := 9.6 / (t + 2.2) - 2) * z) * math.erfc(z))
    chebyshev, fit = np.polynomial.chebyshev, np.zeros(8 if _single(x) else 19)
    for _ in range(2):  # the second round mends the rounding of the first
        fit += chebyshev.chebinterpolate(lambda t: scaled(t) - chebyshev.chebval(t, fit), 100)[: len(fit)]  # noqa: B023
    size = where(size > 6, 6, size)
    rest = _polynomial(9.6 / (size + 2) - 2.2, list(chebyshev.cheb2poly(fit)))
    return copysign(where(size < 1, near, 1 - exp(-size * size) * rest), x)
