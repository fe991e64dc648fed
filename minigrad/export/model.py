"""A function as an ONNX model: its inputs, outputs and weights by name, with a free first axis where that is sound."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from minigrad.core.context import EAGER, no_grad, using
from minigrad.core.graph import Spec
from minigrad.core.tensor import Tensor, as_tensor
from minigrad.core.trees import Container, Structure, flatten, substituted
from minigrad.drawing.names import argument_names
from minigrad.export import arrays, control, convolution, pointwise  # noqa: F401 (they enter their rules)
from minigrad.export.runtime import IR_VERSION, OPSET, disagreement
from minigrad.export.writer import File, FixedRows, Lines, Refusal, Value, Writer
from minigrad.ops.shapes import moveaxis
from minigrad.transforms.control import scan
from minigrad.transforms.rows import treats_rows_apart
from minigrad.transforms.scopes import evaluating
from minigrad.transforms.state import State, sandbox
from minigrad.transforms.taps import TOKEN
from minigrad.transforms.tracing import Trace, trace

# Numbers of rows to trace with. Both are prime, so a length that one divides is most likely made from the rows.
PRIMES = 211, 307
MAX_BYTES = 2**31  # of a protocol buffer


@dataclass
class Call:
    """A function with its arguments, as a function of the arrays among them. All else is fixed."""

    f: Callable[..., Any]
    args: tuple[Any, ...]

    def __post_init__(self) -> None:
        is_table = lambda x: hasattr(x, "__array__") and not isinstance(x, (Tensor, State, np.generic))
        leaves, self.structure = flatten(tuple(map(_as_array_if_nested_list, self.args)))
        self.leaves = [np.asarray(x) if is_table(x) else x for x in leaves]
        is_input = lambda x: isinstance(x, (Tensor, np.ndarray, np.generic, float))
        self.numbers = [i for i, x in enumerate(self.leaves) if is_input(x) and not self.structure.in_container[i]]
        self.examples = [np.asarray(as_tensor(self.leaves[i]).numpy()) for i in self.numbers]
        self.are_floats = [type(self.leaves[i]) is float for i in self.numbers]  # which leave float32 as it is

    def tensors(self, inputs: Sequence[np.ndarray]) -> list[Tensor]:
        return [as_tensor(float(x) if is_float else x) for x, is_float in zip(inputs, self.are_floats)]

    def __call__(self, *inputs: Tensor) -> Any:
        with evaluating() if isinstance(self.f, Container) else nullcontext():
            return self.f(*self.structure.build(substituted(self.leaves, self.numbers, inputs)))

    def on_arrays(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with sandbox(), no_grad(), np.errstate(all="ignore"):
            return [np.asarray(as_tensor(y).numpy()) for y in flatten(self(*self.tensors(inputs)))[0]]

    def specs(self, batched: Sequence[int], rows: int | None) -> list[Spec]:
        shapes = [(rows, *x.shape[1:]) if rows and i in batched else x.shape for i, x in enumerate(self.examples)]
        return [Spec(shape, x.dtype, weak) for shape, x, weak in zip(shapes, self.examples, self.are_floats)]

    def input_names(self) -> list[str]:
        names = argument_names(self.f, self.structure)
        return [names[i] for i in self.numbers]

    def modules(self) -> list[object]:
        return [part for part in (self.f, *self.args) if isinstance(part, Container)]


def _as_array_if_nested_list(x: Any) -> Any:
    is_numbers = type(x) is list and x and all(isinstance(leaf, (int, float)) for leaf in flatten(x)[0])
    return np.array(x) if is_numbers else x


def checked_model(f: Callable[..., Any], args: tuple[Any, ...]) -> onnx.ModelProto:
    """The most general model whose results onnxruntime has shown to be f's."""
    with using(EAGER):
        call = Call(f, args)
        if not call.examples:
            raise TypeError("to_onnx needs an example of each input, as in to_onnx(model, X[:2])")
        batch = _batch_of(call)
        problems = []
        for model, eps in _candidates(call, batch):
            if model.ByteSize() >= MAX_BYTES:
                raise Refusal("to_onnx cannot export this model: an ONNX file holds at most 2 GiB")
            problem = disagreement(model, call.on_arrays, [*_examples(call.examples, batch.inputs)], eps)
            if problem is None:
                onnx.checker.check_model(model, full_check=True)
                return model
            problems.append(problem)
    raise Refusal(f"to_onnx has written a model that does not give this function's results: {problems[0]}")


class Batch(NamedTuple):
    """Where the rows are: on the first axis of some inputs, and on one axis of each result that depends on them."""

    inputs: list[int]
    axes: list[int | None]


def _batch_of(call: Call) -> Batch:
    """The inputs whose first axis can be free: all that are as long as one of them, or else that one alone."""
    with_rows = [i for i, x in enumerate(call.examples) if x.ndim]
    alike = lambda first: tuple(i for i in with_rows if len(call.examples[i]) == len(call.examples[first]))
    for chosen in dict.fromkeys(group for first in with_rows for group in (alike(first), (first,))):
        specs = call.specs(chosen, PRIMES[0])
        try:
            graph = trace(call, specs, limited=True, effects=True).graph
            varying = graph.dependents([i in chosen for i in range(len(graph.inputs))])
            has_rows = lambda y, varying=varying: y in varying or PRIMES[0] in y.shape
            batch = Batch(list(chosen), [y.shape.index(PRIMES[0]) if has_rows(y) else None for y in graph.outputs])
        except Exception:  # f takes no other number of such rows, or a result sums over them
            continue
        rows = [np.broadcast_to(np.zeros((), specs[i].dtype), specs[i].shape) for i in chosen]
        if any(axis is not None for axis in batch.axes) and treats_rows_apart(partial(_rows_first, call, batch), *rows):
            return batch
    return Batch([], [])


def _rows_first(call: Call, batch: Batch, *rows: Tensor) -> list[Tensor]:
    results = flatten(call(*substituted(call.tensors(call.examples), batch.inputs, rows)))[0]
    return [moveaxis(y, axis, 0) for y, axis in zip(results, batch.axes) if axis is not None]


def _candidates(call: Call, batch: Batch) -> Iterator[tuple[onnx.ModelProto, float]]:
    def row_by_row(*inputs: Tensor) -> Any:
        """Slower, but it needs to know nothing of how f uses the number of rows."""

        def one(_: None, row: list[Tensor]) -> tuple[None, Any]:
            return None, call(*substituted(inputs, batch.inputs, [x[None] for x in row]))

        stacks, structure = flatten(scan(one, None, [inputs[i] for i in batch.inputs])[1])
        joined = lambda y, axis: y[as_tensor(0)] if axis is None else moveaxis(y.squeeze(axis + 1), 0, axis)
        return structure.build(map(joined, stacks, batch.axes))

    functions: list[Callable[..., Any]] = [call, row_by_row]
    for f, rows in itertools.product(functions, PRIMES) if batch.inputs else [(call, None)]:
        with suppress(FixedRows):
            yield _written(call, f, batch.inputs, rows)


def _examples(given: list[np.ndarray], batched: list[int]) -> Iterator[list[np.ndarray]]:
    """The user's example, and others with other numbers and other batch sizes. An example is often all zeros."""
    rng = np.random.default_rng(0)
    varied = lambda x: np.asarray(x * rng.uniform(0.9, 1, x.shape) if x.any() else rng.random(x.shape), x.dtype)
    yield given
    count = len(given[batched[0]]) if batched else 0
    for size in [1, 5 + (count == 5)] if count else [0]:
        rows = rng.integers(max(count, 1), size=size)
        chosen = substituted(
            given, batched, [given[i][rows] for i in batched] if count else [given[i] for i in batched]
        )
        yield [varied(x) if x.dtype.kind == "f" else x for x in chosen]


def _written(call: Call, f: Callable[..., Any], batched: list[int], rows: int | None) -> tuple[onnx.ModelProto, float]:
    """The model, and the precision of the coarsest floats that it computes with."""
    specs = call.specs(batched, rows)
    lines = Lines()
    with using(observer=lines, place=()):
        traced = trace(f, specs, limited=True, effects=True)
        named = _named_parts([*call.modules(), *lines.modules.values()])
        _check_pure(traced, lines, named)
        weights = {id((x.value if isinstance(x, State) else x).node.value): name for name, x in reversed(named)}
        file = File(lines, weights, rows)
        inputs = [Value(file.name(name), x.dtype) for name, x in zip(call.input_names(), specs)]
        file.batched = inputs[batched[0]].name if batched else ""
        outputs = [Value(file.name(name), y.dtype) for name, y in zip(_output_names(traced.structure), traced.results)]
        writer = Writer(file)
        results = writer.inline(traced.graph, [*inputs, *(x.node for x in traced.captured)])
    writer.nodes += [onnx.helper.make_node("Identity", [y.name], [output.name]) for y, output in zip(results, outputs)]
    title = getattr(call.f, "__name__", type(call.f).__name__)
    graph = writer.graph(title, zip(inputs, specs), zip(outputs, traced.results))
    _drop_unused(graph, list(file.initializers.values()))
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, producer_name="minigrad", ir_version=IR_VERSION, opset_imports=opsets)
    is_single = any(node.dtype == np.float32 and node.value is None for node in lines.lines)
    return model, float(np.finfo(np.float32 if is_single else np.float64).eps)


def _named_parts(modules: Sequence[object]) -> list[tuple[str, Tensor | State]]:
    trees = [flatten(module, buffers=True) for module in modules]
    pairs = [pair for leaves, structure in trees for pair in zip(structure.paths, leaves)]
    return [(name, x) for name, x in pairs if isinstance(x, (Tensor, State))]


def _output_names(structure: Structure) -> list[str]:
    if not structure.places:
        raise TypeError("to_onnx needs a function that returns at least one array")
    return [path if path and not path[0].isdigit() else f"output_{path}".rstrip("_") for path in structure.paths]


def _check_pure(traced: Trace, lines: Lines, named: list[tuple[str, Tensor | State]]) -> None:
    advice = "An ONNX model is a pure function; if this is a module in training mode, call .eval() on it"
    if traced.written:
        cell = traced.written[0]
        what = next((f"the State '{name}'" for name, x in named if x is cell), f"a {type(cell).__name__}")
        what = "Python by mg.tap" if cell is TOKEN else what
        line = lines.lines.get(traced.graph.outputs[len(traced.results)])
        raise Refusal(f"to_onnx cannot export the write to {what}{f', at {line}' if line else ''}\n{advice}")
    if traced.draws:
        line = next((line for node, line in lines.lines.items() if node.op.name == "threefry"), "a line of f")
        raise Refusal(f"to_onnx cannot export a draw of mg.random, at {line}\n{advice}, or make the noise an input")


def _drop_unused(graph: onnx.GraphProto, initializers: list[onnx.TensorProto]) -> None:
    """Keep the nodes and the initializers that the outputs need. A rule that gave up may have left some behind."""

    def prune(graph: onnx.GraphProto) -> set[str]:
        needed, kept = {y.name for y in graph.output}, []
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                kept.append(node)
                needed.update(node.input, *(prune(a.g) for a in node.attribute if a.HasField("g")))
        del graph.node[:]
        graph.node.extend(reversed(kept))
        return needed

    needed = prune(graph)
    graph.initializer.extend(x for x in initializers if x.name in needed)
