"""`Graph`: a function as data, which can be replayed under any transform and gives its own derivative rules."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from minigrad.core.autodiff import record
from minigrad.core.context import current, using
from minigrad.core.graph import BACKWARD, Node, Parts
from minigrad.core.tensor import Array, redo, wrap
from minigrad.ops.base import OPS
from minigrad.ops.pointwise import Elementwise

KEY_BYTES = 1 << 18  # of the constants in a graph that has a key; a larger one would keep its data alive
T = TypeVar("T")


class Derivative(NamedTuple, Generic[T]):
    """The vjp or jvp of a graph as a flat function, which an op that holds the graph can run, branch on or compile.

    `f([*inputs, *given])` gives a list of derivatives, and `spread` puts these in the form that the op's rule returns.
    """

    f: Callable[[Sequence[Array]], list[Array]]
    given: list[Array]
    spread: Callable[[Sequence[Array]], T]


@dataclass(eq=False)
class Graph:
    """A function as data: flat inputs, the ops in order, flat outputs. Any other node it uses is a constant."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]

    def replay(self, args: Sequence[Any], run: Callable[[Node, list[Any]], Any] | None = None) -> list[Any]:
        """Run the ops on new inputs, under whatever transforms are active. `run(node, inputs)` runs one op."""
        run = run or redo
        values: dict[Node, Any] = dict(zip(self.inputs, args, strict=True))
        uses = Counter(x for node in self.nodes for x in node.inputs) + Counter(self.outputs)
        observed = current().observer is not None
        fetch = lambda x: values[x] if x in values else wrap(x)
        for node in self.nodes:
            with using(redoing=node) if observed else nullcontext():
                values[node] = run(node, [fetch(x) for x in node.inputs])
            for x in node.inputs:
                uses[x] -= 1
                if not uses[x]:
                    values.pop(x, None)
        return [fetch(x) for x in self.outputs]

    def pull(
        self, args: Sequence[Any], moving: Sequence[int], seeded: Sequence[int], cotangents: Sequence[Array]
    ) -> list[Any]:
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

    def vjp(self, g: Parts, wanted: Sequence[bool]) -> Derivative[list[Array | None]]:
        """The reverse rule: from the cotangents g of some outputs, to those of the wanted inputs."""
        count = len(self.inputs)
        seeded = sorted(g)
        moving = [i for i, x in enumerate(self.inputs) if wanted[i] and x.dtype.kind == "f"]

        def spread(cotangents: Sequence[Array]) -> list[Array | None]:
            found = dict(zip(moving, cotangents))
            return [found.get(i) for i in range(count)]

        pull = lambda flat: self.pull(flat[:count], moving, seeded, flat[count:])
        return Derivative(pull, [g[i] for i in seeded], spread)

    def jvp(self, tangents: Sequence[Array | None]) -> Derivative[Parts]:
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

    def rewire(self, new: Mapping[Node, Node]) -> None:
        """Put other nodes in the place of some, wherever they are used. Only a graph's maker may do so."""
        if new:
            for node in self.nodes:
                if not new.keys().isdisjoint(node.inputs):
                    node.inputs = tuple(new.get(x, x) for x in node.inputs)
            self.inputs = [new.get(x, x) for x in self.inputs]
            self.outputs = [new.get(y, y) for y in self.outputs]

    def with_bodies(self) -> Iterator[Graph]:
        """This graph, and those of the loops and branches in it."""
        yield self
        for node in self.nodes:
            for value in node.params.values():
                if isinstance(value, Graph):
                    yield from value.with_bodies()

    def constants(self) -> list[Node]:
        """The nodes with a value that it and its bodies use."""
        found: dict[Node, None] = {}
        for graph in self.with_bodies():
            own = {*graph.inputs, *graph.nodes}
            used = itertools.chain(graph.outputs, *(node.inputs for node in graph.nodes))
            found.update({x: None for x in used if x not in own})
        return list(found)

    def constant_bytes(self) -> int:
        return sum(_distinct(x.value).nbytes for x in self.constants())

    def calls_python(self) -> bool:
        """Whether it holds a function of the user's, as a callback or a derivative rule, which may read anything."""
        return any(_holds_function(node) for graph in self.with_bodies() for node in graph.nodes)

    def drop_rules(self) -> None:
        """Forget the rules of `custom_vjp`, in a graph that will only be run."""
        for graph in self.with_bodies():
            for node in graph.nodes:
                if "rule" in node.params:
                    node.params = {**node.params, "rule": None}

    def key(self) -> Hashable:
        """A value that is equal only for graphs that compute the same, or None if there is none that is cheap."""
        if self.calls_python() or self.constant_bytes() > KEY_BYTES:
            return None
        return self._description()

    def same_as(self, other: Graph) -> bool:
        """Whether two graphs have the same ops and constants, whatever functions those hold."""
        return self._description() == other._description()

    def _description(self) -> Hashable:
        numbers = {node: number for number, node in enumerate(self.inputs + self.nodes)}

        def name(x: Node) -> Hashable:
            if x in numbers:
                return numbers[x]
            distinct = _distinct(x.value)
            return x.shape, x.dtype, x.weak, distinct.shape, distinct.tobytes()

        def setting(value: Any) -> Hashable:
            return value._description() if isinstance(value, Graph) else None if _is_function(value) else value

        nodes = [(x.op, *map(name, x.inputs), *map(setting, x.params.values())) for x in self.nodes]
        return tuple((x.shape, x.dtype) for x in self.inputs), tuple(nodes), tuple(map(name, self.outputs))


def _distinct(value: Any) -> np.ndarray:
    """A constant without the repeats of broadcasting."""
    value = np.asarray(value)
    return value if all(value.strides) else value[tuple(slice(None if stride else 1) for stride in value.strides)]


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _holds_function(node: Node) -> bool:
    op = node.op
    is_users_op = isinstance(op, Elementwise) and op.code is op.lower is None and OPS.get(op.name) is not op
    return is_users_op or any(map(_is_function, node.params.values()))


class Simplified(Graph):
    """A graph that the compiler has rewritten. It may hold ops that exist only there."""
