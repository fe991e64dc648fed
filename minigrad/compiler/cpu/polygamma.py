"""The derivatives of the digamma function, on vectors. SciPy has no address for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from minigrad.compiler.cpu.arithmetic import FLOAT64, floor
from minigrad.compiler.cpu.ir import Value, function, seldom, where

BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]  # B₂, B₄, …


def _power(x: Value, n: int) -> Value:
    if n == 1:
        return x
    half = _power(x, n // 2)
    return half * half * x if n % 2 else half * half


def _zeta(s: int, x: Value) -> Value:
    """Σ (x + j)⁻ˢ over j ≥ 0, for x ≥ 0: the first terms one by one, and the rest by Euler and Maclaurin's formula."""
    terms = 10 + s // 2
    r = 1 / (x + terms)
    series: Value | float = 0.0
    for j, number in reversed(list(enumerate(BERNOULLI, 1))):
        series = (series + number * math.comb(s + 2 * j - 2, s - 1) / (2 * j)) * (r * r)
    total = _power(r, s - 1) * (1 / (s - 1) + r / 2 + series)
    for j in reversed(range(terms)):
        total = total + _power(1 / (x + j), s)
    return total


@cache
def _of_order(n: int) -> Callable[[Value], Value]:
    def definition(given: Value) -> Value:
        x, s = given.astype(FLOAT64), n + 1
        # Left of 0, the negative terms are a stretch of another such sum.
        reflected = _zeta(s, x - floor(x)) + (-1) ** s * (_zeta(s, floor(x) + 1 - x) - _zeta(s, 1 - x))
        reflected = where(x == -math.inf, math.inf, reflected)  # SciPy counts it among the poles
        return ((-1) ** s * float(math.factorial(n)) * seldom(x < 0, reflected, _zeta(s, x))).astype(given.dtype)

    definition.__name__ = f"polygamma{n}"
    return function(definition)


def polygamma(n: int, x: Value) -> Value:
    """ψ⁽ⁿ⁾(x) = (-1)ⁿ⁺¹ n! Σ (x + j)⁻ⁿ⁻¹, for n ≥ 1."""
    return _of_order(n)(x)
