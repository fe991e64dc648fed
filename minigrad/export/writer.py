"""The sweep that writes a graph as ONNX nodes, and what each op's rule can use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minigrad.core.arrays import Shaped
from minigrad.core.context import current, using
from minigrad.core.graph import BUNDLE, Node, Shape, Spec
from minigrad.core.tensor import Tensor, redo, wrap
from minigrad.debug.anomaly import users_line
from minigrad.export.runtime import as_type, has_kernel
from minigrad.transforms.graphs import Graph
from minigrad.transforms.tracing import trace

INT64 = np.dtype(np.int64)
BATCH = "batch"  # the name of the free axis
Rule = Callable[..., Any]  # rule(writer, node, *values, **params) gives the node's Value, or a list for a bundle
RULES: dict[str, Rule] = {}  # by the name of an op
# By the name of a composite, such as a pool: given its arguments, the nodes that a rule takes and that rule, or None.
COMPOSITES: dict[str, Callable[..., tuple[list[Node], Rule] | None]] = {}


class Refusal(ValueError):
    """Something in the function cannot be written as ONNX."""


class Unsupported(Exception):
    """A rule cannot write its op. The sweep names the op and the user's line."""


class FixedRows(Exception):
    """The graph depends on the number of rows in a way that the sweep cannot write."""


@dataclass(frozen=True)
class Value:
    """A value in the ONNX graph."""

    name: str
    dtype: np.dtype


class Lines:
    """An observer that remembers the user's line behind each node, and the outermost modules that ran."""

    def __init__(self) -> None:
        self.lines: dict[Node, str] = {}
        self.modules: dict[int, object] = {}

    def made(self, node: Node) -> None:
        context = current()
        self.lines[node] = (context.redoing and self.lines.get(context.redoing)) or users_line()
        module = next((box.part for box in context.place or () if box.part is not None), None)
        if module is not None:
            self.modules.setdefault(id(module), module)

    def derived(self, node: Node, derivative: object) -> None:
        pass


@dataclass
class File:
    """What all graphs of one file share.

    With `rows`, the function was traced on that prime number of rows, and each multiple of it follows the first axis
    of the input `batched`.
    """

    lines: Lines
    weight_names: dict[int, str]  # by the id of an array
    rows: int | None = None
    batched: str = ""
    taken: Counter[str] = field(default_factory=Counter)
    initializers: dict[object, onnx.TensorProto] = field(default_factory=dict)
    arrays: list[np.ndarray] = field(default_factory=list)  # kept alive, since some are known by their id

    def name(self, wish: str) -> str:
        name = wish
        while name in self.taken:
            self.taken[wish] += 1
            name = f"{wish}_{self.taken[wish]}"
        self.taken[name] = 0
        return name

    def is_free(self, length: int) -> bool:
        return bool(self.rows and length and length % self.rows == 0)

    def described(self, name: str, like: Shaped) -> onnx.ValueInfoProto:
        shape = [(BATCH if n == self.rows else None) if self.is_free(n) else n for n in like.shape]
        return helper.make_tensor_value_info(name, as_type(like.dtype), shape)


class Writer:
    """Writes one ONNX graph: the main one, a branch or a loop's body."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.nodes: list[onnx.NodeProto] = []

    # The sweep

    def inline(self, graph: Graph, inputs: Sequence[Value | Node]) -> list[Value]:
        """Write a graph's ops here. An input may be a node with a value, such as a weight."""
        values: dict[Node, Any] = {x: y for x, y in zip(graph.inputs, inputs, strict=True) if isinstance(y, Value)}
        known = {x: wrap(y) for x, y in zip(graph.inputs, inputs) if isinstance(y, Node)}
        inside = set(graph.nodes)

        def fetch(x: Node) -> Any:
            if x not in values:
                values[x] = self.constant(known[x].node.value if x in known else x.value)
            return values[x]

        recipes: dict[Node, tuple[list[Node], Rule]] = {}
        needed = set(graph.outputs)
        for node in reversed(graph.nodes):
            if node in needed:
                recipes[node] = _recipe(node, lambda x: x in inside or x in values or x in known or x.value is not None)
                needed.update(recipes[node][0])
        for node, (operands, rule) in reversed(recipes.items()):
            try:
                with using(redoing=node):
                    is_empty = node.dtype is not BUNDLE and 0 in node.shape
                    values[node] = self.zeros(node) if is_empty else rule(self, node, *map(fetch, operands))
            except (Unsupported, Refusal) as error:
                values[node] = self._computed_now(node, graph, known, error)
        return [fetch(y) for y in graph.outputs]

    def _computed_now(self, node: Node, graph: Graph, known: dict[Node, Tensor], error: Exception) -> Any:
        """What ONNX cannot compute is still a constant if it rests on the weights alone."""
        varying = graph.dependents([x not in known for x in graph.inputs])
        if node in varying or node.op.name == "callback":
            if isinstance(error, Refusal) and node.op.code is None:  # it names an op in a branch or a body
                raise error
            reason = error.__cause__ or error
            line = self.file.lines.lines.get(node, "a line that is not known")
            raise Refusal(f"to_onnx cannot export {node.op.name}, at {line}\n{reason}") from reason
        with using(observer=None):
            for x in graph.nodes:
                if x not in varying and x not in known and x.order <= node.order:
                    known[x] = redo(x, [known[y] if y in known else wrap(y) for y in x.inputs])
        result = known[node] if isinstance(known[node], list) else known[node].node.value
        if node.dtype is BUNDLE:
            return [self.constant(y.node.value if isinstance(y, Tensor) else y) for y in result]
        return self.constant(result)

    def expand(self, f: Callable[..., Any], like: Sequence[Shaped], inputs: Sequence[Value]) -> Any:
        """Write an op as a function of other ops."""
        traced = trace(f, [Spec(x.shape, x.dtype) for x in like])
        return traced.structure.build(self.inline(traced.graph, [*inputs, *(x.node for x in traced.captured)]))

    def subgraph(
        self, title: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped], body: Callable[..., Sequence[Value]]
    ) -> onnx.GraphProto:
        """A branch or a loop's body, written by `body(writer, *inputs)`. It may use the values outside it."""
        inner = Writer(self.file)
        arguments = [Value(self.file.name(f"{title}_input"), x.dtype) for x in inputs]
        results = [inner.op("Identity", y) for y in body(inner, *arguments)]
        return inner.graph(title, zip(arguments, inputs), zip(results, outputs))

    def graph(
        self, title: str, inputs: Iterable[tuple[Value, Shaped]], outputs: Iterable[tuple[Value, Shaped]]
    ) -> onnx.GraphProto:
        described = lambda pairs: [self.file.described(value.name, like) for value, like in pairs]
        return helper.make_graph(self.nodes, title, described(inputs), described(outputs))

    # What a rule can use

    def several(
        self, kind: str, inputs: Sequence[Value | None], dtypes: Sequence[np.dtype], **more: Any
    ) -> list[Value]:
        """Add an ONNX node with several results."""
        results = [Value(self.file.name(kind.lower()), dtype) for dtype in dtypes]
        names = [x.name if x else "" for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [y.name for y in results], **more))
        return results

    def op(self, kind: str, *inputs: Value, dtype: np.dtype | None = None, like: int = 0, **more: Any) -> Value:
        """Add an ONNX node whose result has the dtype of input `like`, unless another is given.

        Integers and booleans that the runtime does not take there are widened, which changes no result.
        """
        own = inputs[like].dtype
        if has_kernel(kind, own):
            return self.several(kind, inputs, [dtype or own], **more)[0]
        if own.kind == "f" or own.itemsize == 8:
            raise Unsupported(f"onnxruntime has no {kind} for {own}" + "; it has one for float32" * (own == "float64"))
        wide = [self.cast(x, INT64) if i >= like and x.dtype == own else x for i, x in enumerate(inputs)]
        return self.cast(self.op(kind, *wide, dtype=dtype, like=like, **more), dtype or own)

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        return x if x.dtype == dtype else self.several("Cast", [x], [dtype], to=as_type(dtype))[0]

    def constant(self, value: Any) -> Value:
        array, file = np.asarray(value), self.file
        name = file.weight_names.get(id(value))
        if name is None and (built := self._built(array)) is not None:
            return built
        key = (array.dtype, array.shape, array.tobytes()) if name is None and array.size <= 64 else id(value)
        if key not in file.initializers:
            file.initializers[key] = numpy_helper.from_array(np.array(array, order="C"), file.name(name or "constant"))
            file.arrays.append(value)
        return Value(file.initializers[key].name, array.dtype)

    def _built(self, array: np.ndarray) -> Value | None:
        """A constant that repeats itself or follows the number of rows is built as the model runs."""
        if array.dtype == INT64 and not array.ndim and self.file.is_free(int(array)):
            return self.op("Reshape", self.length(int(array)), self.integers([]))
        for axis, length in enumerate(array.shape):
            if length > 1 and (self.file.is_free(length) or not array.strides[axis]):
                first = array.take([0], axis)
                if not array.strides[axis] or np.array_equal(
                    array, np.broadcast_to(first, array.shape), array.dtype.kind == "f"
                ):
                    return self.op("Expand", self.constant(first), self.shape(array.shape))
                steps = np.diff(array, axis=axis)
                if array.dtype != INT64 or (steps != steps.flat[0]).any():
                    raise FixedRows
                counting = self.op("Range", *map(self.constant, np.array([0, length, 1])))
                along = self.op("Reshape", counting, self.integers([-1] + [1] * (array.ndim - axis - 1)))
                return self.op("Add", self.constant(first), self.op("Mul", along, self.constant(steps.flat[0])))
        return None

    def zeros(self, like: Shaped) -> Value:
        return self.op("Expand", self.constant(np.zeros((), like.dtype)), self.shape(like.shape))

    def integers(self, numbers: Iterable[int]) -> Value:
        return self.constant(np.array([*numbers], INT64))

    def length(self, n: int) -> Value:
        """The length of an axis, as a vector of one."""
        if not self.file.rows or not self.file.is_free(n):
            return self.integers([n])
        rows = self.several("Shape", [Value(self.file.batched, INT64)], [INT64], end=1)[0]
        return rows if n == self.file.rows else self.op("Mul", rows, self.length(n // self.file.rows))

    def shape(self, lengths: Shape) -> Value:
        if not any(map(self.file.is_free, lengths)):
            return self.integers(lengths)
        return self.op("Concat", *map(self.length, lengths), axis=0)

    def reshape(self, x: Value, shape: Shape) -> Value:
        if sum(map(self.file.is_free, shape)) == 1:
            return self.op("Reshape", x, self.integers(-1 if self.file.is_free(n) else n for n in shape))
        return self.op("Reshape", x, self.shape(shape), allowzero=1)


def _recipe(node: Node, is_visible: Callable[[Node], bool]) -> tuple[list[Node], Rule]:
    """The nodes from which a node is written, and the rule that does it."""
    name, _, call = getattr(node, "whole", ("", None, None))
    if name in COMPOSITES and call is not None:
        recipe = COMPOSITES[name](node, *call[0], **call[1])
        if recipe is not None and all(map(is_visible, recipe[0])):
            return recipe
    return list(node.inputs), partial(RULES.get(node.op.name, _by_code), **node.params)


def _by_code(writer: Writer, node: Node, *inputs: Value, **params: Any) -> Any:
    if node.op.code is None:
        raise Unsupported("ONNX has no such op")
    return writer.expand(partial(node.op.code, **params), node.inputs, inputs)
