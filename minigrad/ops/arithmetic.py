"""Elementwise ops: each is its value, its partial derivatives and its expression in a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core.graph import STOP_GRADIENT, Node, apply
from minigrad.core.mapping import tree_map
from minigrad.core.tensor import (
    FUNCTIONS,
    Array,
    Tensor,
    TensorLike,
    as_node,
    as_tensor,
    bind,
    unchanged,
    wrap,
)
from minigrad.core.trees import Container
from minigrad.ops.base import OPS, register
from minigrad.ops.pointwise import BOOL, Elementwise, apply_to_numbers, as_float, astype, chain, declare, promote, where
from minigrad.ops.roots import ROOTS, Root, even, may_hold_root, power_with_limits, product_with_limits


def direction(x: Array, length: Array) -> Array:
    """x / length, the slope of a Euclidean length in its coordinate x, and 0 where the length is."""
    return x / np.where(length == 0, math.inf, length)


def _sech_squared(t: Array, x: Array) -> Array:
    """1 - t² for t = tanh x. Far out t rounds to 1, so the digits come from x, in few passes over memory."""
    if x.size <= 128:  # where the calls are the cost
        return np.square(np.reciprocal(np.cosh(x)))
    y = np.exp(x)  # NumPy's cosh is vectorized only on some processors
    y += 1 / y
    y = 2 / y
    y *= y
    return y


def _tanh_slope(t: Array, x: Array) -> Array:
    """Plain arrays come from a sweep, in which NumPy's warnings are off already."""
    return _sech_squared(t, x) if type(x) is np.ndarray is type(t) else bind(OPS["tanh_slope"], t, x)


# fmt: off
one = lambda out, *inputs: 1
minus_one = lambda out, *inputs: -1
zero = lambda out, *inputs: 0

add = declare("add", np.add, one, one, lower=lambda k, x, y: x + y, casts="same", doc="x + y.")
subtract = declare("subtract", np.subtract, one, minus_one, lower=lambda k, x, y: x - y, casts="same", doc="x - y.")
negative = declare("negative", np.negative, minus_one, lower=lambda k, x: -x, casts="same", doc="-x.")
_multiply = declare("multiply", np.multiply, lambda out, x, y: y, lambda out, x, y: x,
                    lower=lambda k, x, y: x * y, casts="same", doc="x * y.")
divide = declare("divide", np.divide, lambda out, x, y: 1 / y, lambda out, x, y: -out / y,
                 lower=lambda k, x, y: x / y, doc="x / y.")
floor_divide = declare("floor_divide", np.floor_divide, zero, zero,
                       lower=lambda k, x, y: k.floor_divide(x, y), casts="number", doc="x // y.")
remainder = declare("remainder", np.remainder, one, lambda out, x, y: -(x // y),
                    lower=lambda k, x, y: k.remainder(x, y), casts="number", doc="x % y, with the sign of y.")
# `chain` makes the slope of x**0 zero at 0, to every order.
float_power = declare("power", np.power,
                      lambda out, x, y: chain(y, x ** (y - 1)), lambda out, x, y: chain(out, np.log(x)),
                      lower=lambda k, x, y: k.power(x, y), doc="x ** y in floating point.")
_square = declare("square", np.square, lambda out, x: 2 * x, lower=lambda k, x: x * x, casts="number", doc="x².")
sqrt = declare("sqrt", np.sqrt, lambda out, x: 0.5 / out, lower=lambda k, x: k.sqrt(x), doc="The square root.")
cbrt = declare("cbrt", np.cbrt, lambda out, x: 1 / (3 * (out * out)),
               lower=lambda k, x: k.library("cbrt", x), doc="The cube root.")

exp = declare("exp", np.exp, lambda out, x: out, lower=lambda k, x: k.exp(x), doc="eˣ.")
expm1 = declare("expm1", np.expm1, lambda out, x: np.exp(x),
                lower=lambda k, x: k.expm1(x), doc="eˣ - 1, accurate near 0.")
log = declare("log", np.log, lambda out, x: 1 / x, lower=lambda k, x: k.log(x), doc="The natural logarithm.")
log1p = declare("log1p", np.log1p, lambda out, x: 1 / (1 + x),
                lower=lambda k, x: k.log1p(x), doc="log(1 + x), accurate near 0.")
declare("log2", np.log2, lambda out, x: (1 / math.log(2)) / x,
        lower=lambda k, x: k.library("log2", x), doc="The logarithm to base 2.")
declare("log10", np.log10, lambda out, x: (1 / math.log(10)) / x,
        lower=lambda k, x: k.library("log10", x), doc="The logarithm to base 10.")

sin = declare("sin", np.sin, lambda out, x: np.cos(x), lower=lambda k, x: k.sin(x), doc="The sine.")
cos = declare("cos", np.cos, lambda out, x: -np.sin(x), lower=lambda k, x: k.cos(x), doc="The cosine.")
tan = declare("tan", np.tan, lambda out, x: 1 + out * out, lower=lambda k, x: k.library("tan", x), doc="The tangent.")
arcsin = declare("arcsin", np.arcsin, lambda out, x: 1 / np.sqrt((1 - x) * (1 + x)),
                 lower=lambda k, x: k.library("asin", x), doc="The inverse sine.")
arccos = declare("arccos", np.arccos, lambda out, x: -1 / np.sqrt((1 - x) * (1 + x)),
                 lower=lambda k, x: k.library("acos", x), doc="The inverse cosine.")
arctan = declare("arctan", np.arctan, lambda out, x: 1 / (1 + x * x),
                 lower=lambda k, x: k.arctan(x), doc="The inverse tangent.")
hypot = declare("hypot", np.hypot, lambda out, x, y: direction(x, out), lambda out, x, y: direction(y, out),
                lower=lambda k, x, y: k.library("hypot", x, y), doc="√(x² + y²), without overflow.")
arctan2 = declare("arctan2", np.arctan2,
                  lambda out, y, x: x / np.hypot(x, y) / np.hypot(x, y),
                  lambda out, y, x: -y / np.hypot(x, y) / np.hypot(x, y),
                  lower=lambda k, y, x: k.library("atan2", y, x), doc="arctan2(y, x): the angle of the point (x, y).")
sinh = declare("sinh", np.sinh, lambda out, x: np.cosh(x),
               lower=lambda k, x: k.library("sinh", x), doc="The hyperbolic sine.")
cosh = declare("cosh", np.cosh, lambda out, x: np.sinh(x),
               lower=lambda k, x: k.library("cosh", x), doc="The hyperbolic cosine.")
tanh = declare("tanh", np.tanh, _tanh_slope,
               lower=lambda k, x: k.tanh(x), doc="The hyperbolic tangent.")
declare("tanh_slope", np.errstate(over="ignore", divide="ignore")(_sech_squared), lambda out, t, x: -2 * t, zero,
        lower=lambda k, t, x: k.tanh_slope(t, x), doc="1 - t² for t = tanh x.")

absolute = declare("absolute", np.absolute, lambda out, x: np.sign(x),
                   lower=lambda k, x: k.absolute(x), casts="same", doc="|x|, with slope 0 at 0.")
sign = declare("sign", np.sign, zero, lower=lambda k, x: k.sign(x), casts="same", doc="-1, 0 or 1.")
floor = declare("floor", np.floor, zero,
                lower=lambda k, x: k.floor(x), casts="same", doc="The largest integer not above x.")

share = lambda wins, x, y: np.where(x == y, 0.5, wins.astype(x.dtype))
maximum = declare("maximum", np.maximum, lambda out, x, y: share(x > y, x, y), lambda out, x, y: share(y > x, x, y),
                  lower=lambda k, x, y: k.maximum(x, y), casts="same",
                  doc="The larger of x and y; a tie shares the derivative.")
minimum = declare("minimum", np.minimum, lambda out, x, y: share(x < y, x, y), lambda out, x, y: share(y < x, x, y),
                  lower=lambda k, x, y: k.minimum(x, y), casts="same",
                  doc="The smaller of x and y; a tie shares the derivative.")

equal = declare("equal", np.equal, lower=lambda k, x, y: x == y, casts="compare", doc="x == y.")
not_equal = declare("not_equal", np.not_equal, lower=lambda k, x, y: x != y, casts="compare", doc="x != y.")
less = declare("less", np.less, lower=lambda k, x, y: x < y, casts="compare", doc="x < y.")
less_equal = declare("less_equal", np.less_equal, lower=lambda k, x, y: x <= y, casts="compare", doc="x <= y.")
greater = declare("greater", np.greater, lower=lambda k, x, y: x > y, casts="compare", doc="x > y.")
greater_equal = declare("greater_equal", np.greater_equal, lower=lambda k, x, y: x >= y, casts="compare", doc="x >= y.")
isnan = declare("isnan", np.isnan, lower=lambda k, x: x != x, casts="compare", doc="Whether x is NaN.")
isfinite = declare("isfinite", np.isfinite, code=lambda x: abs(as_float(x)) < math.inf, casts="compare",
                   doc="Whether x is neither infinite nor NaN.")
logical_and = declare("logical_and", np.logical_and, lower=lambda k, x, y: x & y, casts="logic", doc="x and y.")
logical_or = declare("logical_or", np.logical_or, lower=lambda k, x, y: x | y, casts="logic", doc="x or y.")
logical_xor = declare("logical_xor", np.logical_xor,
                      lower=lambda k, x, y: x ^ y, casts="logic", doc="x or y, but not both.")
logical_not = declare("logical_not", np.logical_not, lower=lambda k, x: ~x, casts="logic", doc="not x.")
declare("bitwise_and", np.bitwise_and, lower=lambda k, x, y: x & y, casts="same", doc="x & y.")
declare("bitwise_or", np.bitwise_or, lower=lambda k, x, y: x | y, casts="same", doc="x | y.")
declare("bitwise_xor", np.bitwise_xor, lower=lambda k, x, y: x ^ y, casts="same", doc="x ^ y.")
declare("invert", np.invert, lower=lambda k, x: ~x, casts="same", doc="~x.")
# fmt: on

# NumPy runs this one between kernels, and refuses negative exponents.
INTEGER_POWER = Elementwise("power", lambda x, y: np.power(np.asarray(x), np.asarray(y)), [])


def _degree_of_power(node: Node) -> float:
    exponent = node.inputs[1]
    is_known = exponent.value is not None and not exponent.shape and not exponent.tags
    return 1 / float(exponent.value) if is_known and exponent.value > 0 else 0


ROOTS[OPS["sqrt"]] = Root(lambda node: 2, lambda x: x)
ROOTS[OPS["cbrt"]] = Root(lambda node: 3, lambda x: x)
ROOTS[OPS["power"]] = Root(_degree_of_power, lambda x, exponent: x)
ROOTS[OPS["absolute"]] = Root(lambda node: 2 if node.dtype.kind == "f" else 0, lambda x: x * x)
ROOTS[OPS["hypot"]] = Root(lambda node: 2, lambda x, y: x * x + y * y)
cos = even(cos, -1 / 2, 1 / 24, -1 / 720)
cosh = even(cosh, 1 / 2, 1 / 24, 1 / 720)


@register()
def multiply(x: TensorLike, y: TensorLike, /) -> Tensor:
    """x * y."""
    result = _multiply(x, y)
    if type(x) is Tensor is type(y):
        a, b = x.node, y.node
        if (may_hold_root(a) if a is b else a.op in ROOTS or b.op in ROOTS) and a.dtype == b.dtype:
            return product_with_limits(result, a, b)
    return result


@register()
def square(x: TensorLike, /) -> Tensor:
    """x²."""
    result = _square(x)
    return power_with_limits(result, x.node, 2) if type(x) is Tensor and may_hold_root(x.node) else result


@register()
def power(x: TensorLike, y: TensorLike) -> Tensor:
    """x ** y."""
    if type(y) in (int, float) and y == 2 and getattr(x, "dtype", None) != BOOL:
        return square(x if type(y) is int else as_float(x))
    nodes, weak = promote([x, y], "number")
    exponent = nodes[1].value
    may_be_fraction = weak and (exponent is None or exponent < 0)  # Python's 2 ** -1 is a float
    if nodes[0].dtype.kind == "f" or may_be_fraction:
        result = float_power(*map(wrap, nodes))
        is_flat_at_zero = exponent is not None and not nodes[1].tags and not exponent.shape and exponent > 1
        return power_with_limits(result, nodes[0], float(exponent)) if is_flat_at_zero else result
    return apply_to_numbers(INTEGER_POWER, nodes) if weak else wrap(apply(INTEGER_POWER, nodes))


@register()
def clip(
    a: TensorLike,
    a_min: TensorLike | None = None,
    a_max: TensorLike | None = None,
    *,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
) -> Tensor:
    """Limit values to an interval; either bound may be None. On a bound the slope is ½, as for any tie."""
    low, high = a_min if min is None else min, a_max if max is None else max
    x = a if type(a) in (int, float) else as_tensor(a)
    if isinstance(x, Tensor) and x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        low, high = _within(low, maximum, limits.min), _within(high, minimum, limits.max)
    x = unchanged(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _within(bound: TensorLike | None, tighter: Callable[..., Tensor], limit: int) -> TensorLike | None:
    """A Python int beyond the range of a dtype bounds nothing, so the end of that range may stand in for it."""
    if type(bound) is int:
        return max(bound, limit) if tighter is maximum else min(bound, limit)
    if isinstance(bound, Tensor) and bound.node.weak and bound.dtype.kind == "i":
        return tighter(bound, min(limit, 2**63 - 1))
    return bound


@register()
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x if x.dtype.kind == "f" else where((x == 1) | (x == -1), x, np.int8(0) if x.dtype == bool else 0)


@register()
def stop_gradient(x: Any) -> Any:
    """The value of x, an array or a tree, as a constant for every derivative."""
    if isinstance(x, (tuple, list, dict, Container)):
        return tree_map(stop_gradient, x)
    node = as_node(x)
    return wrap(apply(STOP_GRADIENT, (node,), weak=node.weak))


# Functions that are reached through NumPy alone.
FUNCTIONS.update(
    positive=unchanged,
    fabs=lambda x: absolute(as_float(x)),
    float_power=lambda x, y: float_power(astype(x, np.float64), astype(y, np.float64)),
    ceil=lambda x: -floor(-x) if x.dtype.kind == "f" else unchanged(x),
    isinf=lambda x: absolute(x) == math.inf,
    exp2=lambda x: float_power(2, x),
)
