"""The compiled elementary functions, against a reference of higher precision."""

import decimal
import math
from decimal import Decimal

import numpy as np
import pytest

import minigrad as mg

VECTORIZED = ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "arctan"]
OTHERS = ["sqrt", "tan", "arcsin", "arccos", "sinh", "cosh"]
EXACT = {
    "exp": lambda x: x.exp(),
    "expm1": lambda x: x.exp() - 1,
    "log": lambda x: x.ln(),
    "log1p": lambda x: (1 + x).ln(),
    "tanh": lambda x: 1 - 2 / ((2 * x).exp() + 1),
}


def sample(dtype, n):
    """Numbers of every sign and exponent, with more of them where the functions change fastest."""
    rng = np.random.default_rng(0)
    info = np.finfo(dtype)
    bits = np.frombuffer(rng.bytes(n * info.dtype.itemsize), dtype)
    overflow, underflow = np.log(info.max), np.log(info.smallest_subnormal)
    ranges = [(-1, 1), (0.5, 2), (-25, 25), (underflow - 2, overflow + 2), (overflow - 1, overflow + 0.1)]
    near_one = 1 + rng.standard_normal(n) * 10.0 ** rng.uniform(-16, -1, n)
    subnormal = info.tiny * rng.uniform(-1, 1, n) ** 9
    parts = [bits[np.isfinite(bits)], near_one, -near_one, subnormal, *(rng.uniform(*r, n) for r in ranges)]
    return np.concatenate([part.astype(dtype) for part in parts])


def ulps(got, exact):
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    return np.max(np.abs(got - exact)[finite] / np.spacing(np.abs(rounded[finite])))


@pytest.mark.parametrize("dtype, wider", [(np.float32, np.float64), (np.float64, np.longdouble)])
@pytest.mark.parametrize("name", VECTORIZED + OTHERS)
def test_within_four_ulp_over_the_whole_range(name, dtype, wider):
    x = sample(dtype, 100_000 if name in VECTORIZED else 5_000)
    with np.errstate(all="ignore"):
        assert ulps(mg.jit(getattr(mg, name))(x), getattr(np, name)(x.astype(wider))) <= 4


@pytest.mark.parametrize("dtype, wider", [(np.float32, np.float64), (np.float64, np.longdouble)])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_waves_next_to_their_zeros(name, dtype, wider):
    turns = np.concatenate([np.arange(20_000), np.random.default_rng(0).integers(4_000_000, size=100_000)])
    x = (turns * (np.pi / 2)).astype(dtype)
    assert ulps(mg.jit(getattr(mg, name))(x), getattr(np, name)(x.astype(wider))) <= 4


@pytest.mark.parametrize("dtype, wider", [(np.float32, np.float64), (np.float64, np.longdouble)])
def test_powers_over_the_whole_range(dtype, wider):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = sample(dtype, 20_000)
    special = np.array([0, 0.5, 1, 2, 3, 2.5, info.max, info.smallest_subnormal, np.inf, np.nan], dtype)
    special = np.concatenate([special, -special])
    with np.errstate(all="ignore"):
        anywhere = (rng.uniform(-1.1, 1.1, len(x)) * np.log(info.max) / np.log(abs(x))).astype(dtype)
        pairs = [(abs(x), anywhere), (x, np.round(anywhere)), (x, rng.normal(size=len(x)).astype(dtype))]
        for x, y in [*pairs, np.meshgrid(special, special)]:
            assert ulps(mg.jit(mg.power)(x, y), np.power(x.astype(wider), y.astype(wider))) <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_against_the_c_library(dtype):
    x = sample(dtype, 20_000)
    assert ulps(mg.jit(mg.special.erf)(x), np.array([*map(math.erf, x)])) <= 4


@pytest.mark.parametrize("name", EXACT)
def test_float64_against_decimal_arithmetic(name):
    """Long double is no wider than float64 on some machines."""
    x = np.random.default_rng(1).uniform(0.01 if name == "log" else -0.99, 3, 500) ** 5
    with decimal.localcontext(prec=60):
        for point, got in zip(x, mg.jit(getattr(mg, name))(x)):
            assert abs(Decimal(got) - EXACT[name](Decimal(point))) <= 4 * Decimal(np.spacing(abs(got)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", VECTORIZED + OTHERS)
def test_special_values(name, dtype):
    info = np.finfo(dtype)
    x = np.array([0, info.smallest_subnormal, info.tiny, 1, 2, info.max, np.inf, np.nan], dtype)
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(dtype)
    f = mg.jit(getattr(mg, name))
    for got in f(x), np.array([f(point) for point in x]):  # as a vector, and one number at a time
        np.testing.assert_allclose(got, expected, rtol=4 * info.eps, atol=0)
        np.testing.assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))
