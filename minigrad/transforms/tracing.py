"""Tracing: run a function once on placeholders, and keep the graph to replay, batch or compile it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.core.autodiff import record
from minigrad.core.graph import MODE, Node, Spec, ancestors, apply, is_traced, using
from minigrad.core.tensor import Tensor, as_node, wrap
from minigrad.trees import Structure, flatten

MAX_OPS = 30_000  # in a graph that is to be compiled


@dataclass(eq=False)
class Graph:
    """A function as data: flat inputs, the ops in order, flat outputs. Any other node it uses is a constant."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]

    def replay(self, args: Sequence[Any], redo: Callable[[Node, list[Any]], Any] | None = None) -> list[Any]:
        """Run the ops on new inputs, under whatever transforms are active. `redo(node, inputs)` runs one op."""
        redo = redo or redo_op
        values: dict[Node, Any] = dict(zip(self.inputs, args, strict=True))
        uses = Counter(x for node in self.nodes for x in node.inputs) + Counter(self.outputs)
        observed = MODE.get().observer is not None
        fetch = lambda x: values[x] if x in values else wrap(x)
        for node in self.nodes:
            with using(redoing=node) if observed else nullcontext():
                values[node] = redo(node, [fetch(x) for x in node.inputs])
            for x in node.inputs:
                uses[x] -= 1
                if not uses[x]:
                    values.pop(x, None)
        return [fetch(x) for x in self.outputs]

    def pull(self, args: Sequence[Any], moving: Sequence[int], seeded: Sequence[int], cotangents: Any) -> list[Any]:
        """Replay the graph, and carry the cotangents of the `seeded` outputs back to the `moving` inputs."""

        def results(*args: Any) -> list[Any]:
            outputs = self.replay(args)
            return [outputs[i] for i in seeded]

        return record(results, moving, args, {}).pull(cotangents)

    def dependents(self, sources: Sequence[bool], passes: Callable[[Node], bool] = lambda node: True) -> set[Node]:
        """The nodes that depend on the chosen inputs, by way of nodes that pass."""
        found = set(itertools.compress(self.inputs, sources))
        for node in self.nodes:
            if passes(node) and not found.isdisjoint(node.inputs):
                found.add(node)
        return found

    def same_as(self, other: Graph) -> bool:
        """Whether two graphs compute the same thing in the same way, with equal constants."""
        if (len(self.inputs), len(self.nodes)) != (len(other.inputs), len(other.nodes)):
            return False
        twin = dict(zip(self.inputs + self.nodes, other.inputs + other.nodes))

        def same(a: Any, b: Any) -> bool:
            if isinstance(a, (list, tuple)):
                return len(a) == len(b) and all(map(same, a, b))
            if isinstance(a, Node):
                return twin[a] is b if a in twin else a.value is b.value or np.array_equal(a.value, b.value, True)
            return a.same_as(b) if isinstance(a, Graph) else callable(a) or a == b

        parts = lambda node: [node.op.name, node.inputs, list(node.params.values())]
        return same(self.outputs, other.outputs) and all(same(parts(a), parts(twin[a])) for a in self.nodes)


def redo_op(node: Node, inputs: list[Any]) -> Any:
    """Apply a node's op to other inputs."""
    if node.op.replay is not None:
        return node.op.replay(*inputs, **node.params)
    weak = node.weak and not any(x.shape for x in inputs)  # a batch of Python numbers is an array
    return wrap(apply(node.op, tuple(map(as_node, inputs)), node.params, weak))


@dataclass
class Trace:
    """What tracing a function found. The graph's inputs are the placeholders, then the captured Tensors."""

    graph: Graph
    structure: Structure  # of the result
    captured: list[Tensor]  # what the function closed over that is tracked, or traced further out


def trace(f: Callable[..., Any], specs: Sequence[Spec], limited: bool = False, buffers: bool = False) -> Trace:
    """Trace `f(*placeholders)`, which returns a tree. If `limited`, give up as soon as it is too long to compile."""
    count = itertools.count(1)
    outer = MODE.get().stage

    def stage() -> None:
        if outer is not None:
            outer()
        if limited and next(count) > MAX_OPS:
            raise ValueError(
                f"the function runs more than {MAX_OPS:,} ops, too many to compile. "
                "A Python loop is unrolled under jit: write a long one with mg.scan."
            )

    start = Node(None, (), np.dtype(bool)).order
    inputs = [Node(None, spec.shape, spec.dtype, spec.weak) for spec in specs]
    for node, spec in zip(inputs, specs):
        node.owner = (lambda: None) if spec.parameter else None
    with using(stage=stage, recording=True):
        leaves, structure = flatten(f(*map(wrap, inputs)), buffers)
        outputs = [as_node(leaf) for leaf in leaves]
        inside = lambda node: node.order > start and node.value is None
        reached = ancestors(outputs, inside)
        captured = [node for node in reached if not inside(node) and is_traced(node)]
    # Hold a parameter by its handle, which an optimizer will point at new values.
    handles = [node.owner and node.owner() for node in captured]
    tensors = [h if h is not None and h.node is node else wrap(node) for h, node in zip(handles, captured)]
    nodes = [node for node in reached if inside(node) and node.op is not None]
    return Trace(Graph(inputs + captured, nodes, outputs), structure, tensors)
