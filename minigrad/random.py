"""Random numbers that are the same eagerly and compiled, and new at each call of a jitted function.

>>> import minigrad as mg
>>> mg.random.seed(0)
>>> eager = mg.random.uniform(3).numpy()
>>> mg.random.seed(0)
>>> np.array_equal(mg.jit(lambda: mg.random.uniform(3))(), eager)
True
"""

from __future__ import annotations

import math
import operator

import numpy as np
from numpy.typing import DTypeLike

from minigrad.core.context import current
from minigrad.core.graph import Shape, TraceError
from minigrad.core.tensor import ShapeLike, Tensor, TensorLike, as_node, as_tensor, bind, wrap
from minigrad.ops.arithmetic import floor, log, maximum, sqrt, stop_gradient
from minigrad.ops.library.incomplete import GAMMA_QUANTILE, gammaincc
from minigrad.ops.library.order import argsort, searchsorted
from minigrad.ops.library.special import ndtri
from minigrad.ops.neural import sigmoid
from minigrad.ops.pointwise import FLOAT64, UINT64, as_float, promote, require, where
from minigrad.ops.shapes import as_shape
from minigrad.ops.threefry import THREEFRY
from minigrad.transforms.jit import jit
from minigrad.transforms.marks import marked
from minigrad.transforms.streams import GLOBAL, current_stream, take

__all__ = [
    "bernoulli", "beta", "categorical", "choice", "exponential", "gamma", "gumbel", "integers", "normal", "permutation",
    "poisson", "seed", "uniform",
]  # fmt: skip

_LONG_ROW = 256  # elements; a loop over so many fills the processor's vectors well
_SECOND = 2**63  # the first counter of a draw's second array of numbers
_MOST_RATE = 1e15  # of a Poisson draw: float64 still holds every count around it
_GUESS_IS_OVER_BY = range(-2, 14)  # the errors that `poisson`'s first guess can have


def seed(n: int) -> None:
    """Start the global stream anew from an integer n ≥ 0. Until then it starts from the system's entropy."""
    if current().stage is not None or current_stream() is not GLOBAL:
        raise TraceError(
            "mg.random.seed cannot run under jit, vmap, scan, cond, while_loop or minimize, which draw from streams "
            "of their own; call it before"
        )
    if operator.index(n) < 0:
        raise ValueError(f"a seed must not be negative, but got {n}")
    GLOBAL.restart(operator.index(n))


@marked("random")
def uniform(shape: ShapeLike = (), dtype: DTypeLike | None = np.float32) -> Tensor:
    """Numbers spread evenly over [0, 1)."""
    shape, dtype = _checked_shape(shape), _checked_float(dtype)
    return _draw(take().key(), shape, dtype)


@marked("random")
def normal(shape: ShapeLike = (), dtype: DTypeLike | None = np.float32) -> Tensor:
    """Standard normal numbers, as √(-2 log u) cos(2πv) for uniform u and v (Box and Muller, 1958)."""
    shape, dtype = _checked_shape(shape), _checked_float(dtype)
    key = take().key()
    u, v = _draw(key, shape, dtype), _draw(key, shape, dtype, first=_SECOND)
    return np.sqrt(-2 * np.log(1 - u)) * np.cos(2 * math.pi * v)


@marked("random")
def bernoulli(p: TensorLike, shape: ShapeLike | None = None) -> Tensor:
    """Booleans that are True with probability p. The shape is by default p's, which must broadcast to it."""
    p = stop_gradient(as_tensor(p))
    shape = p.shape if shape is None else _checked_shape(shape, p, "p")
    p = require(p, (p >= 0) & (p <= 1), "bernoulli needs probabilities between 0 and 1")
    return _draw(take().key(), shape, FLOAT64) < p  # float32 would make every p below 6e-8 that large


@marked("random")
def integers(n: TensorLike, shape: ShapeLike = ()) -> Tensor:
    """Integers from 0 to n - 1, each with probability 1/n to within 2⁻⁶⁴. An array n broadcasts to the shape.

    The second argument is no upper bound, as it is in NumPy: the throw of a die is `1 + integers(6)`.
    """
    if isinstance(n, (int, np.integer)) and isinstance(shape, (int, np.integer)) and n <= 1 and n < shape:
        raise ValueError(
            f"integers(n, shape) takes a shape, and no lower bound. For a number from {n} to {shape - 1}, write "
            f"{n} + integers({shape - n}); for a shape, write ({shape},)."
        )
    n = as_tensor(n)
    if n.dtype.kind not in "iu":
        raise TypeError(f"integers(n, shape) needs an integer n, not {n.dtype}")
    shape, n = _checked_shape(shape, n, "n"), n.astype(np.int64)
    n = require(n, n > 0, "integers(n, shape) needs n from 1 to 2**63 - 1")
    return (_draw(take().key(), shape, UINT64) % n.astype(UINT64)).astype(np.int64)


@marked("random")
def categorical(logits: TensorLike) -> Tensor:
    """For each row along the last axis, an index i with probability softmax(row)[i]. A logit of -inf is never drawn."""
    logits = stop_gradient(as_tensor(logits)).astype(FLOAT64)
    if not logits.ndim or not logits.shape[-1]:
        raise ValueError(f"categorical needs logits along a last axis, but their shape is {logits.shape}")
    largest = logits.max(-1, keepdims=True)
    largest = require(largest, np.isfinite(largest), "categorical needs a finite logit in each row, and no NaN or +inf")
    edges = np.exp(logits - largest).cumsum(-1)
    return (edges <= _draw(take().key(), largest.shape, FLOAT64) * edges[..., -1:]).sum(-1)


@marked("random")
def exponential(shape: ShapeLike = (), dtype: DTypeLike = np.float32) -> Tensor:
    """Numbers with density exp(-x), and so with mean 1."""
    shape, dtype = _checked_shape(shape), _checked_float(dtype)
    return (-log(_open_uniform(take().key(), shape))).astype(dtype)


@marked("random")
def gumbel(shape: ShapeLike = (), dtype: DTypeLike = np.float32) -> Tensor:
    """Numbers with distribution function exp(-exp(-x))."""
    shape, dtype = _checked_shape(shape), _checked_float(dtype)
    return (-log(-log(_open_uniform(take().key(), shape)))).astype(dtype)


@marked("random")
def gamma(a: TensorLike, shape: ShapeLike | None = None) -> Tensor:
    """Numbers with a density in proportion to xᵃ⁻¹ exp(-x), in a's float type. The shape is by default a's.

    Each is the quantile of a uniform number, so it has a derivative in a (Figurnov et al., 2018).
    """
    a = as_float(a)
    shape = a.shape if shape is None else _checked_shape(shape, a, "a")
    positive = _positive(a, "gamma needs a positive and finite a")
    return bind(GAMMA_QUANTILE, positive, _open_uniform(take().key(), shape)).astype(a.dtype)


@marked("random")
def beta(a: TensorLike, b: TensorLike, shape: ShapeLike | None = None) -> Tensor:
    """Numbers in [0, 1] with a density in proportion to xᵃ⁻¹ (1 - x)ᵇ⁻¹. They have derivatives in a and b."""
    a, b = map(wrap, promote([a, b], "float")[0])
    shape = np.broadcast_shapes(a.shape, b.shape) if shape is None else _checked_shape(shape, a, "a")
    _checked_shape(shape, b, "b")
    u = _open_uniform(take().key(), (4, *shape))

    def log_gamma(a: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """By way of the shape a + 1, since for a small a the draw itself would underflow."""
        a = _positive(a, "beta needs a positive and finite a and b")
        return log(bind(GAMMA_QUANTILE, a + 1, u)) + log(v) / a

    return sigmoid(log_gamma(a, u[0], u[1]) - log_gamma(b, u[2], u[3])).astype(a.dtype)


@marked("random")
def poisson(rate: TensorLike, shape: ShapeLike | None = None) -> Tensor:
    """Counts with mean `rate`, which is at most 1e15. The shape is by default the rate's."""
    rate = stop_gradient(as_tensor(rate)).astype(FLOAT64)
    shape = rate.shape if shape is None else _checked_shape(shape, rate, "rate")
    rate = require(rate, (rate >= 0) & (rate <= _MOST_RATE), "poisson needs rates from 0 to 1e15")
    # The least count whose distribution function exceeds u: a guess from the normal law, with a term for the skew,
    # and then a bisection of fixed length, which compiles and batches.
    u = _open_uniform(take().key(), shape)
    z = ndtri(u)
    guess = floor(rate + sqrt(rate) * z + (z * z - 1) / 6)
    count, width = maximum(guess - _GUESS_IS_OVER_BY[-1], 0), len(_GUESS_IS_OVER_BY)
    while width := width // 2:
        count = where(gammaincc(count + width, rate) <= u, count + width, count)
    return count.astype(np.int64)


@marked("random")
def permutation(n: TensorLike) -> Tensor:
    """The integers below n in a random order; or the rows of n, if it is an array."""
    rows, count = _population(n)
    order = argsort(_draw(take().key(), (count,), UINT64))
    return order if rows is None else rows[order]


@marked("random")
def choice(n: TensorLike, shape: ShapeLike = (), p: TensorLike | None = None, replace: bool = True) -> Tensor:
    """Integers below n, or rows of n if it is an array, with the probabilities p or else all alike.

    Without `replace` they are drawn one after another, each from those that are left.
    """
    (rows, count), shape = _population(n), _checked_shape(shape)
    size = math.prod(shape)
    if size > count and not (replace and count):
        raise ValueError(f"choice cannot draw {size} of {count}" + " without replacement" * (not replace))
    p = None if p is None else _probabilities(p, count, 1 if replace else size)
    key = take().key()
    if not replace:  # a race of exponential clocks, whose rates are p
        times = _draw(key, (count,), UINT64) if p is None else _log_times(key, p)
        chosen = argsort(times)[:size].reshape(shape)
    elif p is None:
        chosen = (_draw(key, shape, UINT64) % max(count, 1)).astype(np.int64)
    else:
        edges = p.cumsum()
        chosen = searchsorted(edges / edges[-1], _draw(key, shape, FLOAT64), "right")
    return chosen if rows is None else rows[chosen]


def _population(n: TensorLike) -> tuple[Tensor | None, int]:
    """The rows to draw from, or None for integers, and their number."""
    n = as_tensor(n)
    if n.ndim:
        return n, len(n)
    if operator.index(n) < 0:
        raise ValueError(f"cannot draw from a negative number of things, {n.item()}")
    return None, operator.index(n)


def _probabilities(p: TensorLike, count: int, least_positive: int) -> Tensor:
    p = stop_gradient(as_float(p))
    if p.shape != (count,):
        raise ValueError(f"choice needs one probability for each of {count} things, but p has shape {p.shape}")
    tolerance = math.sqrt(np.finfo(p.dtype).eps)
    p = p.astype(FLOAT64)
    p = require(p, (p >= 0) & (abs(p.sum() - 1) <= tolerance), "choice needs probabilities from 0 up, that sum to 1")
    return require(p, (p > 0).sum() >= least_positive, "choice has fewer positive probabilities than it is to draw")


def _log_times(key: Tensor, rates: Tensor) -> Tensor:
    with np.errstate(divide="ignore"):
        return log(-log(_open_uniform(key, rates.shape))) - log(rates)


def _positive(a: Tensor, message: str) -> Tensor:
    return require(a.astype(FLOAT64), (a > 0) & (a < math.inf), message)


def _open_uniform(key: Tensor, shape: Shape) -> Tensor:
    """Uniform in float64, and never 0 or 1, whose quantiles are infinite."""
    return maximum(_draw(key, shape, FLOAT64), 2.0**-54)


def _draw(key: Tensor, shape: Shape, dtype: np.dtype, first: int = 0) -> Tensor:
    """Random bits, or uniform floats. The elements' counters go up from `first`, in C order."""
    size, mode = math.prod(shape), current()
    if size <= 1 or mode.stage or mode.observer:
        return _threefry(key, shape, dtype, first)
    # NumPy would pass over the array a hundred times. The kernel's lengths are powers of 2, so that a few serve all.
    rows = 1 << ((size - 1) // _LONG_ROW).bit_length()
    values = _compiled(key, (rows, _LONG_ROW), dtype.char, first).reshape(-1)
    return wrap(as_node(values[:size].reshape(shape), copy=False))


def _threefry(key: Tensor, shape: Shape, dtype: DTypeLike | None, first: int) -> Tensor:
    split = len(shape)
    while split and math.prod(shape[split:]) < _LONG_ROW:
        split -= 1
    columns = np.arange(math.prod(shape[split:]), dtype=UINT64).reshape(shape[split:])
    rows = np.arange(math.prod(shape[:split]), dtype=UINT64) * columns.size + first
    return bind(THREEFRY, key, rows.reshape(shape[:split] + (1,) * columns.ndim), columns, dtype=np.dtype(dtype))


_compiled = jit(_threefry, static_argnums=(1, 2, 3))


def _checked_shape(shape: ShapeLike, given: Tensor | None = None, name: str = "") -> Shape:
    shape = as_shape(shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape cannot have a negative length, but got {shape}")
    if given is not None and (
        given.ndim > len(shape) or any(n not in (1, m) for n, m in zip(given.shape[::-1], shape[::-1]))
    ):
        raise ValueError(f"{name} has shape {given.shape}, which does not broadcast to the shape {shape} of the draw")
    return shape


def _checked_float(dtype: DTypeLike | None) -> np.dtype:
    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise TypeError(f"random floats are float32 or float64, not {dtype}")
    return dtype
