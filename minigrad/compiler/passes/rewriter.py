"""The engine of all rewrites. It builds a graph anew, node by node: it expands composite ops, folds constants, offers
each node to some rules, and gives equal nodes one copy (common subexpression elimination)."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from minigrad.core.context import current, using
from minigrad.core.graph import BUNDLE, Node, Op, Shape, Spec, ancestors
from minigrad.ops.base import PICK
from minigrad.ops.pointwise import Elementwise
from minigrad.ops.shapes import BROADCAST, RESHAPE
from minigrad.transforms.graphs import Graph, Simplified
from minigrad.transforms.tracing import trace

Params = dict[str, Any]
Rule = Callable[["Rewriter", Node], Node | None]  # gives a better node than the proposed one, or None

FOLDED_SIZE = 1024  # numbers. A constant that is larger than this, and than what it is made of, is computed at run time
COMPARED_SIZE = 64  # numbers. Larger constants count as equal only if they lie in the same memory


class Rewriter:
    """Rewrites one graph. In the result, the constants are the nodes that have a value."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.known: dict[Hashable, Node] = {}  # what was computed already, by a key that describes it
        self.observer = current().observer  # a profile follows each op back to the user's line

    def rewrite(self, graph: Graph) -> Graph:
        if isinstance(graph, Simplified):
            return graph
        inputs = [Node(None, x.shape, x.dtype) for x in graph.inputs]
        return self.assemble(inputs, self.inline(graph, inputs))

    def rewrite_inner(self, graph: Graph) -> Graph:
        """The body of a loop or a branch. It may never run, so it shares no node with the graph around it."""
        return type(self)(self.rules).rewrite(graph)

    def assemble(self, inputs: list[Node], outputs: list[Node]) -> Graph:
        return Simplified(inputs, [node for node in ancestors(outputs) if node.inputs], outputs)

    def inline(self, graph: Graph, inputs: Sequence[Node]) -> list[Node]:
        """The results of a graph on these inputs."""
        new: dict[Node, Node] = dict(zip(graph.inputs, inputs))

        def fetch(x: Node) -> Node:
            if x not in new:
                new[x] = self.constant(x.value, x.weak)
            return new[x]

        for node in graph.nodes:
            with using(redoing=node) if self.observer else nullcontext():
                new[node] = self.emit(node.op, [fetch(x) for x in node.inputs], node.params, node.shape, node.dtype)
        return [fetch(y) for y in graph.outputs]

    def expand(self, f: Callable[..., object], *inputs: Node) -> Any:
        """The result of a function of other ops, as a node or a list of nodes."""
        traced = trace(f, [Spec(x.shape, x.dtype) for x in inputs], limited=True)
        if traced.captured:
            raise TypeError("the function of an op cannot close over a tracked Tensor")
        return traced.structure.build(self.inline(traced.graph, inputs))

    def constant(self, value: np.ndarray | np.generic, weak: bool = False) -> Node:
        value = np.asarray(value)
        is_repeated = not any(stride for stride, n in zip(value.strides, value.shape) if n > 1)
        if value.ndim and value.size and is_repeated:
            return self.broadcast(self.constant(value.flat[0], weak or value.flat[0] in (0, 1)), value.shape)
        weak = weak and not value.ndim
        contents = value.tobytes() if value.size <= COMPARED_SIZE else (value.ctypes.data, value.strides)
        return self.known.setdefault(
            (value.dtype, value.shape, weak, contents), Node(value, value.shape, value.dtype, weak)
        )

    def broadcast(self, x: Node, shape: Shape) -> Node:
        x = x.inputs[0] if x.op is BROADCAST else x
        if math.prod(x.shape) == math.prod(shape) > 1:
            return self.emit(RESHAPE, [x], {"shape": shape}, shape, x.dtype)
        return x if x.shape == shape else self.shared(BROADCAST, [x], {"shape": shape}, shape, x.dtype)

    def shared(self, op: Op, inputs: Sequence[Node], params: Params, shape: Shape, dtype: np.dtype) -> Node:
        """The one node for this op on these inputs, with no rule applied."""
        key = self.key(op, inputs, params, dtype)
        if key not in self.known:
            self.known[key] = Node(None, shape, dtype, op=op, inputs=tuple(inputs), params=params)
            self.made(self.known[key])
        return self.known[key]

    def key(self, op: Op, inputs: Sequence[Node], params: Params, dtype: np.dtype) -> Hashable:
        return op, *inputs, *params.items()

    def made(self, node: Node) -> None:
        if self.observer is not None:
            self.observer.made(node)

    def emit(self, op: Op, inputs: Sequence[Node], params: Params, shape: Shape, dtype: np.dtype) -> Any:
        """The simplest node for this op on these inputs. Several results may come as a list of nodes."""
        if op is PICK and isinstance(inputs[0], (tuple, list)):
            return inputs[0][params["index"]]
        if not math.prod(shape):
            return self.constant(np.zeros(shape, dtype))
        if op.value is not None and inputs and not any(math.prod(x.shape) for x in inputs):  # such as a sum of nothing
            with suppress(Exception):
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
        if op.value is None or dtype is BUNDLE:  # a loop, a branch, or whatever else must happen when the program runs
            params = {name: self.rewrite_inner(x) if isinstance(x, Graph) else x for name, x in params.items()}
            return self.shared(op, inputs, params, shape, dtype)
        proposed = Node(None, shape, dtype, op=op, inputs=tuple(inputs), params=params)
        for rule in _folded, *self.rules:
            if better := rule(self, proposed):
                return better
        return self.shared(op, inputs, params, shape, dtype)


def _folded(rewriter: Rewriter, node: Node) -> Node | None:
    """An op on constants, as a constant. One that fails stays in the graph, and raises only if its branch is taken."""
    values = [x.value for x in node.inputs]
    if any(x is None for x in values) or math.prod(node.shape) > max([FOLDED_SIZE, *(x.size for x in values)]):
        return None
    with suppress(Exception), np.errstate(all="ignore"):
        return rewriter.constant(node.op.value(*values, **node.params), all(x.weak for x in node.inputs))
    return None
