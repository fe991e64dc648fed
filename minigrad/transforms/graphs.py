"""`Graph`: a function as data, which can be replayed under any transform and gives its own derivative rules."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from minigrad.core.autodiff import record
from minigrad.core.context import current, using
from minigrad.core.graph import BACKWARD, NO_BACKWARD, STOP_GRADIENT, Node, Parts, apply
from minigrad.core.tensor import Tensor, as_node, wrap

T = TypeVar("T")
Value = Tensor | np.ndarray


class Derivative(NamedTuple, Generic[T]):
    """The vjp or jvp of a graph as a flat function, which an op that holds the graph can run, branch on or compile.

    `f([*inputs, *given])` gives a list of derivatives, and `spread` puts these in the form that the op's rule returns.
    """

    f: Callable[[Sequence[Value]], list[Value]]
    given: list[Value]
    spread: Callable[[Sequence[Value]], T]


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
        observed = current().observer is not None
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
            with using(for_backward=current().swept is BACKWARD):
                outputs = self.replay(args)
            return [outputs[i] for i in seeded]

        return record(results, moving, args, {}).pull(cotangents)

    def push(self, args: Sequence[Any], tangents: dict[int, Any], wanted: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """Replay the graph with tangents for some inputs. Returns all outputs, and the tangents of the wanted."""
        recording = record(lambda *args: self.replay(args), list(tangents), args, {})
        moved = recording.push(list(tangents.values()))
        return recording.value(), [moved[i] for i in wanted]

    def vjp(self, g: Parts, wanted: Sequence[bool]) -> Derivative[list[Value | None]]:
        """The reverse rule: from the cotangents g of some outputs, to those of the wanted inputs."""
        count = len(self.inputs)
        seeded = sorted(g)
        moving = [i for i, x in enumerate(self.inputs) if wanted[i] and x.dtype.kind == "f"]

        def spread(cotangents: Sequence[Value]) -> list[Value | None]:
            found = dict(zip(moving, cotangents))
            return [found.get(i) for i in range(count)]

        pull = lambda flat: self.pull(flat[:count], moving, seeded, flat[count:])
        return Derivative(pull, [g[i] for i in seeded], spread)

    def jvp(self, tangents: Sequence[Value | None]) -> Derivative[Parts]:
        """The forward rule: from the tangents of the inputs, None for zero, to those of the outputs that are floats."""
        count = len(self.inputs)
        moving = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        floats = [i for i, y in enumerate(self.outputs) if y.dtype.kind == "f"]
        push = lambda flat: self.push(flat[:count], dict(zip(moving, flat[count:])), floats)[1]
        return Derivative(push, list(moving.values()), lambda moved: Parts(zip(floats, moved)))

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


class Simplified(Graph):
    """A graph that the compiler has rewritten. It may hold ops that exist only there."""


def redo_op(node: Node, inputs: list[Any]) -> Any:
    """Apply a node's op to other inputs."""
    if node.op is NO_BACKWARD and current().for_backward:  # what was computed under `no_grad` is constant
        return wrap(apply(STOP_GRADIENT, (as_node(inputs[0]),), weak=node.weak))
    if node.op.replay is not None:
        return node.op.replay(*inputs, **node.params)
    weak = node.weak and not any(x.shape for x in inputs)  # a batch of Python numbers is an array
    return wrap(apply(node.op, tuple(map(as_node, inputs)), node.params, weak))
