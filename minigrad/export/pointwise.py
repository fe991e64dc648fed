"""The rules for elementwise ops: ONNX's own where it has one, and else a formula in others that is as accurate."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from minigrad.core.graph import Node
from minigrad.core.tensor import Array, Tensor
from minigrad.export.writer import INT64, RULES, Value, Writer
from minigrad.ops.pointwise import BOOL, where

# fmt: off
NATIVE = {
    "add": "Add", "subtract": "Sub", "negative": "Neg", "maximum": "Max", "minimum": "Min", "absolute": "Abs",
    "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "rint": "Round", "erf": "Erf",
    "sin": "Sin", "cos": "Cos", "tanh": "Tanh", "arcsin": "Asin", "arccos": "Acos", "arctan": "Atan",
    "logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not",
}
COMPARISONS = {
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}
# fmt: on
BITWISE = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}


def _log1p(x: Tensor) -> Tensor:
    """Kahan's way: the rounding of 1 + x cancels in the quotient."""
    u = 1 + x
    return where((u == 1) | (x == math.inf), x, np.log(u) * (x / (u - 1)))


def _expm1(x: Tensor) -> Tensor:
    u = np.exp(x)
    return where(u == 1, x, where(abs(x) > 1, u - 1, (u - 1) * (x / np.log(u))))


def _cosh(x: Tensor) -> Array:
    root = np.exp(abs(x) / 2)  # eˣ itself overflows before cosh x does
    return root / 2 * root + np.exp(-abs(x)) / 2


def _arcsinh(x: Tensor) -> Tensor:
    a = abs(x)
    return np.sign(x) * where(a > 1e9, np.log(a) + math.log(2), np.log1p(a + a * a / (1 + np.sqrt(1 + a * a))))


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    length = where(large == 0, large, large * np.sqrt(1 + (small / large) ** 2))
    return where(np.isinf(x) | np.isinf(y), math.inf, length)


def _is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # −0 is


def _arctan2(y: Tensor, x: Tensor) -> Tensor:
    angle = np.arctan(where(abs(x) == abs(y), np.sign(abs(y)), abs(y / x)))
    angle = where(_is_negative(x), math.pi - angle, angle)
    return where(_is_negative(y), -angle, angle)


def _cbrt(x: Tensor) -> Tensor:
    root = np.sign(x) * abs(x) ** (1 / 3)
    return where((x == 0) | np.isinf(x), x, root - (root - x / (root * root)) / 3)  # ⅓ is rounded, so polish it


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    return where((y == 0) | np.isinf(y), np.floor(x / y) - (np.isinf(y) & (x * y < 0)), np.rint((x - x % y) / y))


def _integer_power(x: Tensor, y: Tensor) -> Array:
    """By squaring, since the runtime's goes through floats."""
    result: Array = np.ones_like(x * y)
    for _ in range(8 * x.dtype.itemsize - 1 if x.dtype.itemsize < 8 else 6):
        result, x, y = where(y % 2 == 1, result * x, result), x * x, y // 2
    return result


FORMULAS: dict[str, Callable[..., Array]] = {
    "square": lambda x: x * x,
    "not_equal": lambda x, y: ~(x == y),
    "isnan": lambda x: x != x,
    "chain": lambda a, b: where((a == 0) | (b == 0), 0, a * b),
    "sign": lambda x: where(x > 0, 1, where(x < 0, 0 - np.ones((), x.dtype), x)),
    "log1p": _log1p,
    "expm1": _expm1,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: np.tanh(x) * _cosh(x),
    "cosh": _cosh,
    "tanh_slope": lambda t, x: np.square(1 / _cosh(x)),
    "arcsinh": _arcsinh,
    "arccosh": lambda x: where(x < 1, math.nan, _arcsinh(np.sqrt(x - 1) * np.sqrt(x + 1))),
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "arctan2": _arctan2,
    "hypot": _hypot,
    "cbrt": _cbrt,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),  # the runtime's own is 0 from −18 down, so its logarithm is wrong
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    "logit": lambda p: where(abs(p - 0.5) < 0.25, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p))),
    "xlogy": lambda x, y: where((x == 0) & (y == y), 0, x * np.log(y)),
    "xlog1py": lambda x, y: where((x == 0) & (y == y), 0, x * np.log1p(y)),
}


def _native(kind: str, w: Writer, node: Node, *inputs: Value) -> Value:
    return w.op(kind, *inputs, dtype=BOOL if kind in COMPARISONS.values() else None)


def _formula(f: Callable[..., Array], w: Writer, node: Node, *inputs: Value) -> Value:
    return w.expand(f, node.inputs, inputs)


def _bitwise(kind: str, w: Writer, node: Node, *inputs: Value) -> Value:
    return w.op(kind if node.dtype == BOOL else f"Bitwise{kind}", *inputs)


def _scaling(kind: str, w: Writer, node: Node, *inputs: Value) -> Value:
    """onnxruntime folds a scalar factor into a matrix product as a float32. It leaves a 1 × 1 matrix alone."""
    is_at_risk = lambda x: node.dtype == np.float64 and len(node.shape) > 1 and math.prod(x.shape) == 1
    return w.op(
        kind, *(w.reshape(y, (1, 1)) if is_at_risk(x) and len(x.shape) < 2 else y for x, y in zip(node.inputs, inputs))
    )


def _power(w: Writer, node: Node, x: Value, y: Value) -> Value:
    return w.op("Pow", x, y) if node.dtype.kind == "f" else w.expand(_integer_power, node.inputs, [x, y])


def _remainder(w: Writer, node: Node, x: Value, y: Value) -> Value:
    zero = w.constant(np.zeros((), node.dtype))
    if node.dtype.kind != "f":  # NumPy's x % 0 is 0, as x % 1 is
        return w.op("Mod", x, w.op("Add", y, w.cast(w.op("Equal", y, zero, dtype=BOOL), node.dtype)))
    with_sign_of_y = lambda r, y: where((r != 0) & ((r < 0) != (y < 0)), r + y, r)
    return w.expand(with_sign_of_y, [node, node.inputs[1]], [w.op("Mod", x, y, fmod=1), y])


def _quotient(w: Writer, node: Node, x: Value, y: Value) -> Value:
    if node.dtype.kind == "f":
        return w.expand(_floor_divide, node.inputs, [x, y])
    whole = lambda x, y: (where(y == 0, 0, x - x % y), where(y == 0, 1, y))
    return w.op("Div", *w.expand(whole, node.inputs, [x, y]))


def _require(w: Writer, node: Node, ok: Value, x: Value, error: type[Exception], message: str) -> Value:
    """ONNX has no assertion, so a failed check indexes out of bounds, in a node that is named by the message."""
    failures = w.op("ReduceSum", w.cast(w.op("Not", ok), INT64), keepdims=0)
    x = x if node.inputs[1].shape == node.shape else w.op("Expand", x, w.shape(node.shape))
    return w.op("Gather", w.op("Unsqueeze", x, w.integers([0])), failures, name=w.file.name(message))


RULES.update({name: partial(_native, kind) for name, kind in (NATIVE | COMPARISONS).items()})
RULES.update({name: partial(_formula, f) for name, f in FORMULAS.items()})
RULES.update({name: partial(_bitwise, kind) for name, kind in BITWISE.items()})
RULES.update(
    multiply=partial(_scaling, "Mul"),
    divide=partial(_scaling, "Div"),
    power=_power,
    remainder=_remainder,
    floor_divide=_quotient,
    floor=lambda w, node, x: w.op("Floor", x) if node.dtype.kind == "f" else x,
    relu=lambda w, node, x: w.op("Relu", x),
    astype=lambda w, node, x, dtype: w.cast(x, node.dtype),
    where=lambda w, node, *inputs: w.op("Where", *inputs, like=1),
    require=_require,
)
