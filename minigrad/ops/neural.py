"""Activations and normalizers, in forms that do not overflow."""

from __future__ import annotations

import math
import operator

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from minigrad.core.context import current
from minigrad.core.tensor import Array, Axis, Tensor, TensorLike, as_tensor, bind
from minigrad.ops.arithmetic import exp, expm1, isfinite, log, stop_gradient
from minigrad.ops.base import OPS, composite, primitive
from minigrad.ops.pointwise import as_float, astype, chain, declare, require, where
from minigrad.ops.reductions import SUM
from minigrad.ops.shapes import squeeze


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _slope(x: Array) -> Array:
    """The sigmoid as derivative rules use it: a plain array stays one."""
    return bind(OPS["sigmoid"], x)


def _gap(x: Array, y: Array) -> Array:
    """x - y, counting equal infinities as a tie."""
    return np.where((x == y) & ~np.isfinite(x), 0, x - y)


relu = declare(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda out, x: out > 0,  # in terms of the result, so that x need not be kept
    doc="max(x, 0), with slope 0 at 0.",
)
sigmoid = declare(
    "sigmoid",
    _sigmoid,
    lambda out, x: out * _slope(-x),  # 1 - out would round to 0 for large x
    doc="1 / (1 + e⁻ˣ).",
)
softplus = declare(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    lambda out, x: _slope(x),
    doc="log(1 + eˣ).",
)
logaddexp = declare(
    "logaddexp",
    np.logaddexp,
    lambda out, x, y: _slope(_gap(x, y)),
    lambda out, x, y: _slope(_gap(y, x)),
    code=lambda x, y: np.maximum(x, y) + np.log1p(np.exp(-np.abs(_gap(x, y)))),
    doc="log(eˣ + eʸ).",
)


@composite
def gelu(x: TensorLike) -> Tensor:
    """The Gaussian error linear unit in its tanh form, x/2 · (1 + tanh(√(2/π) (x + 0.044715 x³)))."""
    x = as_float(x)
    return x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


@composite
def silu(x: TensorLike) -> Tensor:
    """x · sigmoid(x), also called swish."""
    x = as_float(x)
    return x * sigmoid(x)


@composite
def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and alpha · (eˣ − 1) elsewhere."""
    x = as_float(x)
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))  # the branch not taken must not overflow


@composite
def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and negative_slope · x elsewhere."""
    x = as_float(x)
    return where(x > 0, x, negative_slope * x)


@composite
def one_hot(labels: TensorLike, num_classes: int, dtype: DTypeLike = np.float32) -> Tensor:
    """A new last axis of `num_classes` zeros, with a 1 at each label. A label that is none of the classes is refused.

    >>> one_hot([2, 0], 3, int)
    Tensor([[0, 0, 1],
            [1, 0, 0]])
    """
    labels = as_tensor(labels)
    if operator.index(num_classes) < 1:
        raise ValueError(f"one_hot needs at least one class, not {num_classes}")
    is_class = (labels >= 0) & (labels < num_classes) & (labels % 1 == 0)
    labels = require(labels, is_class, f"one_hot: the labels must be whole numbers from 0 to {num_classes - 1}")
    return astype(labels[..., None] == np.arange(num_classes), dtype)


def _shift(x: Tensor, axis: Axis) -> Tensor:
    """What to subtract so that exp cannot overflow. It cancels in the result, so it needs no derivative."""
    if not x.size:
        return stop_gradient(x).sum(axis, keepdims=True)
    largest = stop_gradient(x).max(axis, keepdims=True)
    return where(isfinite(largest), largest, 0)


@composite
def logsumexp(a: TensorLike, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """log Σ exp(a), over the given axes or over all.

    >>> logsumexp([1000.0, 1000.0])
    Tensor(1000.69314718)
    """
    a = as_float(a)
    shift = _shift(a, axis)
    with np.errstate(divide="ignore", over="ignore"):
        return log(exp(a - shift).sum(axis, keepdims=keepdims)) + (shift if keepdims else squeeze(shift, axis))


@composite
def softmax(x: TensorLike, axis: Axis = -1) -> Tensor:
    """exp(x) / Σ exp(x), along the last axis by default."""
    x = as_float(x)
    weights = exp(x - _shift(x, axis))
    return weights / weights.sum(axis, keepdims=True)


@composite
def log_softmax(x: TensorLike, axis: Axis = -1) -> Tensor:
    """x - logsumexp(x), along the last axis by default."""
    x = as_float(x)
    if current().stage or current().observer or type(axis) is not int or not x.size or not x.ndim:
        return _log_softmax(x, axis)
    return bind(LOG_SOFTMAX, x, axis=normalize_axis_index(axis, x.ndim) - x.ndim)


def _log_softmax(x: Tensor, axis: Axis) -> Tensor:
    shifted = x - _shift(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def _log_softmax_of_array(x: np.ndarray, axis: int) -> np.ndarray:
    largest = np.maximum.reduce(x, axis, keepdims=True)
    shifted = x - np.where(np.isfinite(largest), largest, 0)
    return shifted - np.log(SUM.value(np.exp(shifted), (axis,), True))


# Nearly every classifier ends in it, and eagerly one op costs far less than its nine parts. A trace sees the parts.
LOG_SOFTMAX = primitive(
    "log_softmax",
    value=_log_softmax_of_array,
    infer=lambda x, axis: (x.shape, x.dtype),
    pull=lambda g, out, xs, wanted, axis: [g - chain(bind(SUM, g, axes=(axis,), keepdims=True), np.exp(out))],
    push=lambda t, out, xs, axis: t[0] - bind(SUM, chain(t[0], np.exp(out)), axes=(axis,), keepdims=True),
    code=_log_softmax,
)
