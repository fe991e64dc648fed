"""Rewrites that suit our kernels: they give forms that fuse, that are cheaper on a CPU, or that keep more digits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from minigrad.compiler.passes import sparse
from minigrad.compiler.passes.algebra import python_numbers
from minigrad.compiler.passes.rewriter import Rewriter, Rule
from minigrad.core.graph import Node, Spec
from minigrad.core.tensor import Tensor, bind
from minigrad.ops.arithmetic import INTEGER_POWER
from minigrad.ops.base import OPS
from minigrad.ops.convolution import WINDOWS
from minigrad.ops.indexing import SLICE
from minigrad.ops.pointwise import Elementwise
from minigrad.ops.products import MATMUL
from minigrad.ops.reductions import SUM
from minigrad.ops.shapes import RESHAPE, TRANSPOSE, broadcast_to
from minigrad.transforms.tracing import trace

LONG_SUM = 256  # float32 terms; more are added up in float64
_root = lambda x: np.sqrt(np.where(x == -math.inf, math.inf, x + 0))  # as pow has it at -inf and -0
# The powers worth writing out: a call of pow costs as much as fifty products.
POWERS: dict[float, Callable[[Tensor], object]] = {
    0: np.ones_like,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: np.sqrt,
    1.5: lambda x: abs(x) * _root(x),
    -0.5: lambda x: 1 / _root(x),
    -1: lambda x: 1 / x,
    -2: lambda x: (1 / x) * (1 / x),
}


def small_power(rewriter: Rewriter, node: Node) -> Node | None:
    if node.op not in (OPS["power"], INTEGER_POWER):
        return None
    exponent = python_numbers(node)[1]
    if exponent is None or exponent not in POWERS or (node.op is INTEGER_POWER and exponent < 0):
        return None
    return rewriter.expand(POWERS[exponent], node.inputs[0])


def traced_value(rewriter: Rewriter, node: Node) -> Node | None:
    """An elementwise op without a lowering is compiled from its NumPy function, if that is written in supported ops."""
    if not isinstance(node.op, Elementwise) or node.op.lower is not None:
        return None
    try:
        graph = trace(node.op.value, [Spec(x.shape, x.dtype) for x in node.inputs]).graph
    except Exception:  # whatever a foreign function does with a placeholder, NumPy can still run it
        return None
    if len(graph.inputs) > len(node.inputs) or any(inner.op is node.op for inner in graph.nodes):
        return None
    return rewriter.broadcast(rewriter.inline(graph, node.inputs)[0], node.shape)


def slice_before_bias(rewriter: Rewriter, node: Node) -> Node | None:
    """A bias is added to each slice, in the loop that uses it."""
    if node.op is not SLICE or (x := node.inputs[0]).op is not OPS["add"]:
        return None
    if not x.inputs[0].shape == x.shape != x.inputs[1].shape:
        return None
    part = partial(bind, SLICE, **node.params)
    return rewriter.expand(lambda a, b: part(a) + part(broadcast_to(b, a.shape)), *x.inputs)


def wide_long_sum(rewriter: Rewriter, node: Node) -> Node | None:
    if node.op is not SUM or node.dtype != np.float32:
        return None
    if math.prod(node.inputs[0].shape) <= LONG_SUM * math.prod(node.shape):
        return None
    widened = lambda x: x.sum(node.params["axes"], np.float64).reshape(node.shape).astype(node.dtype)
    return rewriter.expand(widened, *node.inputs)


def thin_product(rewriter: Rewriter, node: Node) -> Node | None:
    """A product with a vector, or of integers, as elementwise products and a sum, which fuse with their neighbours."""
    if node.op is not MATMUL:
        return None
    a, b = node.inputs
    is_thin = 1 in a.shape[-2:] + b.shape[-2:] and _behind_views(a).op is not WINDOWS  # as a sum, it would copy
    if node.dtype.kind != "f" or min(len(a.shape), len(b.shape)) == 1 or is_thin:
        return rewriter.expand(_product_as_sum, a, b)
    return None


def _behind_views(x: Node) -> Node:
    while x.op in (RESHAPE, TRANSPOSE):
        x = x.inputs[0]
    return x


def _product_as_sum(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return (a * b).sum(-1, a.dtype)
    if a.ndim == 1:
        return (a[:, None] * b).sum(0, a.dtype)
    return (a[..., None] * b[..., None, :, :]).sum(-2, a.dtype)


RULES: list[Rule] = [
    small_power,
    traced_value,
    sparse.as_patchwork,
    sparse.as_row_update,
    sparse.as_loop_over_rows,
    slice_before_bias,
    wide_long_sum,
    thin_product,
]
