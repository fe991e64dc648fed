"""Rewrite a graph into fewer and plainer ops: expand composites, fold constants, share what is computed twice."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from minigrad.compiler.passes.scans import ROW, Scans
from minigrad.compiler.passes.sparse import as_mosaic, as_row_update
from minigrad.core.graph import BUNDLE, MODE, NO_PARAMS, Node, Op, Spec, ancestors, using
from minigrad.core.tensor import Tensor, bind
from minigrad.ops.arithmetic import INTEGER_POWER
from minigrad.ops.base import OPS, PICK
from minigrad.ops.convolution import WINDOWS
from minigrad.ops.indexing import SLICE
from minigrad.ops.pointwise import Elementwise
from minigrad.ops.products import MATMUL
from minigrad.ops.reductions import MAX, MIN, SUM
from minigrad.ops.shapes import BROADCAST, CONCATENATE, RESHAPE, TRANSPOSE, broadcast_to
from minigrad.transforms.control import SCAN
from minigrad.transforms.tracing import Graph, Simplified, trace

LONG_SUM = 256  # float32 terms; more are added up in float64
_root = lambda x: np.sqrt(np.where(x == -math.inf, math.inf, x + 0))  # as pow has it at -inf and -0
# The powers worth writing out: a call of pow costs as much as fifty products.
POWERS: dict[float, Callable[[Tensor], Any]] = {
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


def simplify(graph: Graph) -> Graph:
    """An equivalent graph, in the ops that the later stages lower. Its constants are the nodes that have a value."""
    if isinstance(graph, Simplified):
        return graph
    inputs, rewriter = [Node(None, x.shape, x.dtype) for x in graph.inputs], Rewriter()
    outputs = rewriter.inline(graph, inputs)
    if rewriter.scans.loops:
        return rewriter.scans.assemble(inputs, outputs)
    return Simplified(inputs, [node for node in ancestors(outputs) if node.inputs], outputs)


def literal(node: Node) -> float | None:
    """The value of a constant that is part of a formula, like the 1 of 1 - x. Other constants stay out of the source,
    as data, so that a new step size compiles nothing."""
    if node.weak and (value := node.value.item()) in (0, 1, -1, 2, -2, 0.5, math.inf, -math.inf):
        return value
    return None


def _is_ordinary(x: Node) -> bool:
    return x.value is not None and bool(np.all(np.isfinite(x.value) & (x.value != 0)))


def _behind_views(x: Node) -> Node:
    while x.op in (RESHAPE, TRANSPOSE):
        x = x.inputs[0]
    return x


def _product_as_sum(a: Tensor, b: Tensor) -> Tensor:
    """A matrix product as elementwise products and a sum, which fuse with their neighbours."""
    if b.ndim == 1:
        return (a * b).sum(-1, a.dtype)
    if a.ndim == 1:
        return (a[:, None] * b).sum(0, a.dtype)
    return (a[..., None] * b[..., None, :, :]).sum(-2, a.dtype)


class Rewriter:
    def __init__(self) -> None:
        self.known: dict[Any, Any] = {}  # what was computed already, by a key that describes it
        self.observer = MODE.get().observer  # a profile follows each op back to the user's line
        self.scans = Scans(self)

    def inline(self, graph: Graph, inputs: Sequence[Node]) -> list[Node]:
        new: dict[Node, Any] = dict(zip(graph.inputs, inputs))

        def fetch(x: Node) -> Any:
            if x not in new:
                new[x] = self.constant(x.value, x.weak)
            return new[x]

        for node in graph.nodes:
            with using(redoing=node) if self.observer else nullcontext():
                new[node] = self.emit(node.op, [fetch(x) for x in node.inputs], node.params, node.shape, node.dtype)
        return [fetch(y) for y in graph.outputs]

    def expand(self, f: Callable[..., Any], *inputs: Node) -> Any:
        """Replace an op by a function of other ops."""
        traced = trace(f, [Spec(x.shape, x.dtype) for x in inputs])
        if traced.captured:
            raise TypeError("the function of an op cannot close over a tracked Tensor")
        return traced.structure.build(self.inline(traced.graph, inputs))

    def constant(self, value: Any, weak: bool = False) -> Node:
        value = np.asarray(value)
        if value.ndim and value.size and not any(s for s, n in zip(value.strides, value.shape) if n > 1):
            return self.broadcast(self.constant(value.flat[0], weak or value.flat[0] in (0, 1)), value.shape)
        if value.ndim and value.strides[0] < 0:  # a backward pass finds the rows of the forward one by this flip
            return self.scans.flip(self.constant(value[::-1]))
        weak = weak and not value.ndim
        key = (
            value.dtype,
            value.shape,
            weak,
            value.tobytes() if value.size <= 64 else (value.ctypes.data, value.strides),
        )
        return self.known.setdefault(key, Node(value, value.shape, value.dtype, weak))

    def broadcast(self, x: Node, shape: tuple[int, ...]) -> Node:
        x = x.inputs[0] if x.op is BROADCAST else x
        if math.prod(x.shape) == math.prod(shape) > 1:
            return self.emit(RESHAPE, [x], {"shape": shape}, shape, x.dtype)
        return x if x.shape == shape else self.shared(BROADCAST, [x], {"shape": shape}, shape, x.dtype)

    def shared(self, op: Op, inputs: list[Node], params: dict[str, Any], shape: Any, dtype: np.dtype) -> Node:
        key = (op, *inputs, *params.items(), dtype is BUNDLE and self.scans.inside and self.scans.inside.length)
        if key not in self.known:
            self.known[key] = node = Node(None, shape, dtype, False, (), op, tuple(inputs), params)
            if self.scans.loops or op is ROW:
                self.scans.note(node)
            if self.observer is not None:
                self.observer.made(node)
        return self.known[key]

    def follows(self, old: Node, new: Node) -> None:
        if self.observer is not None:
            with using(redoing=old):
                self.observer.made(new)

    def emit(self, op: Op, inputs: list[Any], params: dict[str, Any], shape: Any, dtype: np.dtype) -> Any:
        if op is PICK and isinstance(inputs[0], (tuple, list)):
            return inputs[0][params["index"]]
        if not math.prod(shape):
            return self.constant(np.zeros(shape, dtype))
        if op.value is not None and inputs and not any(math.prod(x.shape) for x in inputs):  # such as a sum of nothing
            empty = op.value(*(np.zeros(x.shape, x.dtype) for x in inputs), **params)
            return [*map(self.constant, empty)] if dtype is BUNDLE else self.constant(empty)
        if op is BROADCAST:
            return self.broadcast(inputs[0], shape)
        if isinstance(op, Elementwise) and any(x.op is BROADCAST for x in inputs):  # compute first, repeat later
            inputs = [x.inputs[0] if x.op is BROADCAST else x for x in inputs]
            small = np.broadcast_shapes(*(x.shape for x in inputs))
            return self.broadcast(self.emit(op, inputs, params, small, dtype), shape)
        if op.code is not None:
            return self.expand(partial(op.code, **params), *inputs)
        if op is SCAN and not isinstance(params["body"], Simplified):
            return self.scans.dissolve(inputs, **{**params, "body": simplify(params["body"])})
        if op.value is None or dtype is BUNDLE:  # a loop, a branch, or whatever else must happen when the program runs
            params = {name: simplify(x) if isinstance(x, Graph) else x for name, x in params.items()}
            return self.shared(op, inputs, params, shape, dtype)
        if all(x.value is not None for x in inputs) and math.prod(shape) <= max(1024, *(x.value.size for x in inputs)):
            with np.errstate(all="ignore"):
                return self.constant(op.value(*(x.value for x in inputs), **params), all(x.weak for x in inputs))
        rewrite = self.elementwise if isinstance(op, Elementwise) else self.structural
        return rewrite(op, inputs, params, shape, dtype) or self.shared(op, inputs, params, shape, dtype)

    def elementwise(self, op: Op, inputs: list[Node], params: Any, shape: Any, dtype: np.dtype) -> Node | None:
        numbers = [x.value.item() if x.weak else None for x in inputs]
        if (op is OPS["power"] or (op is INTEGER_POWER and (numbers[1] or 0) >= 0)) and numbers[1] in POWERS:
            return self.expand(POWERS[numbers[1]], inputs[0])
        if op.lower is None:
            return self.traced_value(op, inputs, shape)
        if op.name == "add" and (mosaic := as_mosaic(self, *inputs)):
            return mosaic
        if op.name in ("add", "subtract") and dtype.kind == "f" and (update := as_row_update(self, op, *inputs)):
            return update
        if op.name in ("multiply", "chain") and 1 in numbers:
            return inputs[1 - numbers.index(1)]
        if op.name == "chain" and 0 in numbers:
            return self.broadcast(inputs[numbers.index(0)], shape)
        if op.name == "chain" and any(map(_is_ordinary, inputs)):  # so no zero can meet an inf
            return self.emit(OPS["multiply"], inputs, NO_PARAMS, shape, dtype)
        if op.name in ("absolute", "negative") and inputs[0].op is OPS["negative"]:
            (x,) = inputs[0].inputs
            return x if op.name == "negative" else self.emit(op, [x], params, shape, dtype)
        if op.name == "where" and inputs[0].value is not None and not inputs[0].shape:
            return self.broadcast(inputs[1 if inputs[0].value else 2], shape)
        return None

    def traced_value(self, op: Op, inputs: list[Node], shape: Any) -> Node | None:
        """An op without a lowering is compiled from its NumPy function, if that is written in supported ops."""
        try:
            graph = trace(op.value, [Spec(x.shape, x.dtype) for x in inputs]).graph
        except Exception:  # whatever a foreign function does with a placeholder, NumPy can still run it
            return None
        if len(graph.inputs) > len(inputs) or any(node.op is op for node in graph.nodes):
            return None
        return self.broadcast(self.inline(graph, inputs)[0], shape)

    def structural(self, op: Op, inputs: list[Node], params: Any, shape: Any, dtype: np.dtype) -> Node | None:
        x = inputs[0]
        same_order = op is TRANSPOSE and sum(n > 1 for n in shape) <= 1
        if (op in (SUM, MAX, MIN) and math.prod(shape) == math.prod(x.shape)) or same_order:
            return self.emit(RESHAPE, inputs, {"shape": shape}, shape, dtype)
        if op in (RESHAPE, TRANSPOSE) and x.op is BROADCAST and not x.inputs[0].shape:
            return self.broadcast(x, shape)
        if op is RESHAPE and (x.op is RESHAPE or x.shape == shape):
            return x if x.shape == shape else self.emit(op, [x.inputs[0]], params, shape, dtype)
        if op is TRANSPOSE and x.op is TRANSPOSE:
            axes = tuple(x.params["axes"][axis] for axis in params["axes"])
            return (
                x.inputs[0] if axes == tuple(sorted(axes)) else self.emit(op, [*x.inputs], {"axes": axes}, shape, dtype)
            )
        if op is SLICE and x.op is OPS["add"] and x.inputs[0].shape == x.shape != x.inputs[1].shape:
            part = partial(bind, SLICE, **params)  # a bias is added to each slice, in the loop that uses it
            return self.expand(lambda a, b: part(a) + part(broadcast_to(b, a.shape)), *x.inputs)
        if op is CONCATENATE and len(inputs) == 1:
            return x
        if op is SUM and dtype == np.float32 and math.prod(x.shape) > LONG_SUM * math.prod(shape):
            return self.expand(lambda x: x.sum(params["axes"], np.float64).reshape(shape).astype(dtype), x)
        if op is MATMUL:
            a, b = inputs
            is_thin = 1 in a.shape[-2:] + b.shape[-2:] and _behind_views(a).op is not WINDOWS  # as a sum, it would copy
            if dtype.kind != "f" or min(len(a.shape), len(b.shape)) == 1 or is_thin:
                return self.expand(_product_as_sum, a, b)
        return None
