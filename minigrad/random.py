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
from typing import Any

import numpy as np

from minigrad.core.context import current
from minigrad.core.graph import Shape, TraceError
from minigrad.core.tensor import Tensor, as_node, as_tensor, bind, wrap
from minigrad.ops.arithmetic import stop_gradient
from minigrad.ops.pointwise import FLOAT64, UINT64, require
from minigrad.ops.shapes import as_shape
from minigrad.ops.threefry import THREEFRY
from minigrad.transforms.jit import jit
from minigrad.transforms.marks import marked
from minigrad.transforms.streams import GLOBAL, current_stream, take

__all__ = ["bernoulli", "categorical", "integers", "normal", "seed", "uniform"]

_LONG_ROW = 256  # elements; a loop over so many fills the processor's vectors well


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
def uniform(shape: Any = (), dtype: Any = np.float32) -> Tensor:
    """Numbers spread evenly over [0, 1)."""
    shape, dtype = _checked_shape(shape), _checked_float(dtype)
    return _draw(take().key(), shape, dtype)


@marked("random")
def normal(shape: Any = (), dtype: Any = np.float32) -> Tensor:
    """Standard normal numbers, as √(-2 log u) cos(2πv) for uniform u and v (Box and Muller, 1958)."""
    shape, dtype = _checked_shape(shape), _checked_float(dtype)
    key = take().key()
    u, v = _draw(key, shape, dtype), _draw(key, shape, dtype, first=2**63)
    return np.sqrt(-2 * np.log(1 - u)) * np.cos(2 * math.pi * v)


@marked("random")
def bernoulli(p: Any, shape: Any = None) -> Tensor:
    """Booleans that are True with probability p. The shape is by default p's, which must broadcast to it."""
    p = stop_gradient(as_tensor(p))
    shape = p.shape if shape is None else _checked_shape(shape, p, "p")
    p = require(p, (p >= 0) & (p <= 1), "bernoulli needs probabilities between 0 and 1")
    return _draw(take().key(), shape, FLOAT64) < p  # float32 would make every p below 6e-8 that large


@marked("random")
def integers(n: Any, shape: Any = ()) -> Tensor:
    """Integers from 0 to n - 1, each with probability 1/n to within 2⁻⁶⁴. An array n broadcasts to the shape."""
    n = as_tensor(n)
    if n.dtype.kind not in "iu":
        raise TypeError(f"integers(n, shape) needs an integer n, not {n.dtype}")
    shape, n = _checked_shape(shape, n, "n"), n.astype(np.int64)
    n = require(n, n > 0, "integers(n, shape) needs n from 1 to 2**63 - 1")
    return (_draw(take().key(), shape, UINT64) % n.astype(UINT64)).astype(np.int64)


@marked("random")
def categorical(logits: Any) -> Tensor:
    """For each row along the last axis, an index i with probability softmax(row)[i]. A logit of -inf is never drawn."""
    logits = stop_gradient(as_tensor(logits)).astype(FLOAT64)
    if not logits.ndim or not logits.shape[-1]:
        raise ValueError(f"categorical needs logits along a last axis, but their shape is {logits.shape}")
    largest = logits.max(-1, keepdims=True)
    largest = require(largest, np.isfinite(largest), "categorical needs a finite logit in each row, and no NaN or +inf")
    edges = np.exp(logits - largest).cumsum(-1)
    return (edges <= _draw(take().key(), largest.shape, FLOAT64) * edges[..., -1:]).sum(-1)


def _draw(key: Tensor, shape: Shape, dtype: np.dtype, first: int = 0) -> Tensor:
    """Random bits, or uniform floats. The elements' counters go up from `first`, in C order."""
    size, mode = math.prod(shape), current()
    if size <= 1 or mode.stage or mode.observer:
        return _threefry(key, shape, dtype, first)
    # NumPy would pass over the array a hundred times. The kernel's lengths are powers of 2, so that a few serve all.
    rows = 1 << ((size - 1) // _LONG_ROW).bit_length()
    values = _compiled(key, (rows, _LONG_ROW), dtype.char, first).reshape(-1)
    return wrap(as_node(values[:size].reshape(shape), copy=False))


def _threefry(key: Tensor, shape: Shape, dtype: Any, first: int) -> Tensor:
    split = len(shape)
    while split and math.prod(shape[split:]) < _LONG_ROW:
        split -= 1
    columns = np.arange(math.prod(shape[split:]), dtype=UINT64).reshape(shape[split:])
    rows = np.arange(math.prod(shape[:split]), dtype=UINT64) * columns.size + first
    return bind(THREEFRY, key, rows.reshape(shape[:split] + (1,) * columns.ndim), columns, dtype=np.dtype(dtype))


_compiled = jit(_threefry, static_argnums=(1, 2, 3))


def _checked_shape(shape: Any, given: Tensor | None = None, name: str = "") -> Shape:
    shape = as_shape(shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape cannot have a negative length, but got {shape}")
    if given is not None and (
        given.ndim > len(shape) or any(n not in (1, m) for n, m in zip(given.shape[::-1], shape[::-1]))
    ):
        raise ValueError(f"{name} has shape {given.shape}, which does not broadcast to the shape {shape} of the draw")
    return shape


def _checked_float(dtype: Any) -> np.dtype:
    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise TypeError(f"random floats are float32 or float64, not {dtype}")
    return dtype
