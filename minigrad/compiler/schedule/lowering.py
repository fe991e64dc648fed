"""Turn a simplified graph into steps: fused groups become loops, and any other op says how it is lowered."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from minigrad.compiler.cpu.ir import ARENA, Kernel, Value
from minigrad.compiler.kernels import csr, moves, ordering, products
from minigrad.compiler.kernels.bodies import Literal, Name
from minigrad.compiler.kernels.lapack import Lapack
from minigrad.compiler.kernels.loops import FusedLoop, fill
from minigrad.compiler.kernels.steps import Step
from minigrad.compiler.kernels.views import Buffer, View
from minigrad.compiler.schedule.fusion import (
    REDUCTIONS,
    VIEWS,
    fuse,
    is_fusable,
    is_pointwise,
    kept_in_memory,
    loop_shape,
    same_elements,
    squeezed,
)
from minigrad.compiler.schedule.memory import Lifetimes
from minigrad.compiler.schedule.plan import Plan
from minigrad.core.graph import BUNDLE, Node, Shape
from minigrad.ops.pointwise import REQUIRE
from minigrad.ops.reductions import reduced_shape
from minigrad.transforms.graphs import Graph

ELEMENTARY = {"exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "arctan", "erf", "power"}


def literal(node: Node) -> float | None:
    """The value of a constant that is part of a formula, like the 1 of 1 - x. Other constants stay out of the source,
    as data, so that a new step size compiles nothing."""
    if node.weak and (value := node.value.item()) in (0, 1, -1, 2, -2, 0.5, math.inf, -math.inf):
        return value
    return None


def lower(plan: Plan, graph: Graph, inputs: Sequence[View], targets: Sequence[View]) -> None:
    """Add the steps that compute a graph into the targets, which may be among its inputs."""
    start, block = len(plan.steps), Block(plan, graph, inputs)
    # Each result gets a whole buffer of its own, which can then be merged with its target.
    pending: dict[Buffer, tuple[View, View]] = {}
    for result, target in zip(map(block.view, graph.outputs), targets):
        if not target.size or (result.buffer is target.buffer and result.layout == target.layout):
            continue
        if result.buffer not in block.buffers or result.buffer in pending or not result.is_whole:
            result = block.copied(result)
        pending[result.buffer] = result, target
    read = {view.buffer for step in plan.steps[start:] for view in step.reads + step.keeps} | set(pending)
    unread = block.reshapes.keys() - read  # a product found its way through the original
    steps = plan.steps[start:] = [x for x in plan.steps[start:] if not (x.writes and x.writes[0].buffer in unread)]
    lifetimes = Lifetimes(steps, [result for result, _ in pending.values()])
    for step in steps:  # a copy that is the last use of its source needs no new buffer: scatters work in place
        whole = step.copies and step.reads[0].is_whole and step.writes[0].is_whole
        if whole and step.reads[0].buffer in block.buffers and step.writes[0].buffer.root.slot == ARENA:
            lifetimes.overwrite(step.reads[0].buffer.root, step.writes[0].buffer.root)
    for result, target in pending.values():
        if not lifetimes.overwrite(target.buffer.root, result.buffer.root):
            plan.steps += moves.copy(result, target)
    plan.changed(targets)


class Block:
    """The lowering of one graph, and the `to` of an op's `lower(to, *views, **params)`, which returns a view.

    An op must not write to its inputs: it makes its result with `new` or `copied`, and adds steps that fill it.
    """

    def __init__(self, plan: Plan, graph: Graph, inputs: Sequence[View]) -> None:
        self.plan = plan
        self.views: dict[Node, Any] = dict(zip(graph.inputs, inputs))
        self.buffers: set[Buffer] = set()  # those made here, which nothing outside knows
        self.reshapes: dict[Buffer, View] = {}  # a copy made for a reshape -> its original
        groups = fuse(graph)
        self.stored = kept_in_memory(graph, groups)
        for group in groups:
            start, node = len(plan.steps), group[0]
            if is_fusable(node):
                self._fused(group)
            else:
                views, self.node = [*map(self.view, node.inputs)], node
                self.views[node] = (node.op.lower or Block.in_numpy)(self, *views, **node.params)
            for step in plan.steps[start:]:
                step.nodes = step.nodes or group

    def view(self, node: Node) -> Any:
        chain = [node]
        while chain[-1] not in self.views and chain[-1].op in VIEWS:
            chain.append(chain[-1].inputs[0])
        if chain[-1] not in self.views:
            self.views[chain[-1]] = self.plan.constant(chain[-1].value)
        for viewer in reversed(chain[:-1]):
            self.views[viewer] = viewer.op.lower(self, self.views[viewer.inputs[0]], **viewer.params)
        return self.views[node]

    def _fused(self, group: list[Node]) -> None:
        loop = FusedLoop(squeezed(loop_shape(group[0])))
        loop.is_long = any(node.op.name in ELEMENTARY for node in group)  # type: ignore[union-attr]
        names: dict[Node, str] = {}

        def in_loop(view: View, shape: Shape) -> View:
            return view.broadcast(shape).sliced([0 if n == 1 else range(n) for n in shape])

        def name(x: Node, user: Node) -> Name:
            if same_elements(x) in names:
                return names[same_elements(x)]
            if is_pointwise(source := same_elements(x)) and source not in self.stored:  # of an earlier loop, and cheap
                names[source] = loop.compute(
                    source.op.lower, *(name(y, source) for y in source.inputs), **source.params
                )
                return names[source]
            if (number := literal(x)) is not None:
                return Literal(repr(number if x.dtype.kind == "f" else int(number)), x.dtype)
            if x.value is not None and not x.shape:  # an operand for each use: numbers that happen to be equal
                return loop.read(in_loop(self.plan.constant(x.value), loop_shape(user)))  # must not change the kernel
            return loop.read(in_loop(self.view(x), loop_shape(user)))

        for node in group:
            operands = [name(x, node) for x in node.inputs]
            if node.op in REDUCTIONS:
                self.views[node] = self.new(node.shape, node.dtype)
                kept = self.reshaped(self.views[node], reduced_shape(loop_shape(node), node.params["axes"]))
                loop.write(in_loop(kept, loop_shape(node)), operands[0], node.op.name)
                continue
            if node.op is REQUIRE:
                loop.check(operands[0], partial(node.params["error"], node.params["message"]))
            names[node] = loop.compute(node.op.lower, *operands, **({} if node.op is REQUIRE else node.params))
            if node in self.stored:
                self.views[node] = self.new(node.shape, node.dtype)
                loop.write(in_loop(self.views[node], node.shape), names[node])
        self.plan.steps.append(loop.step())

    # What an op's lowering can use

    def new(self, shape: Shape | None = None, dtype: np.dtype | None = None) -> View:
        """Room for an array; by default for the op's result."""
        view = View.new(self.node.shape if shape is None else shape, np.dtype(dtype or self.node.dtype))
        self.buffers.add(view.buffer)
        return view

    def zeros(self) -> View:
        self.plan.steps.append(fill(out := self.new(), 0))
        return out

    def copy(self, source: View, target: View) -> None:
        self.plan.steps += moves.copy(source, target)

    def copied(self, view: View) -> View:
        """A contiguous copy that may be written to. It costs nothing if this is the last use of a contiguous array."""
        self.copy(view, fresh := self.new(view.shape, view.dtype))
        return fresh

    def reshaped(self, view: View, shape: Shape) -> View:
        if (same := view.reshaped(shape)) is not None:
            return same
        fresh = self.copied(view)
        self.reshapes[fresh.buffer] = view
        return self.reshaped(fresh, shape)

    def add(self, a: View, b: View, target: View) -> None:
        """target = a + b."""
        self.plan.steps.append(moves.adding(a, b, target).step())

    def call(
        self,
        kernel: Callable[..., None] | Kernel,
        reads: Sequence[View],
        writes: Sequence[View],
        numbers: Sequence[int] = (),
        **more: Any,
    ) -> None:
        """Add a call of a kernel whose arrays are `reads` and then `writes`; `more` are other fields of a `Step`."""
        self.plan.steps.append(Step(kernel, list(reads), list(writes), list(numbers), **more))

    def in_numpy(self, *inputs: View, **params: Any) -> Any:
        """Leave compiled code to run the op's `value`."""
        node, count = self.node, len(inputs)
        is_bundle = node.dtype is BUNDLE
        outs = [self.new(spec.shape, spec.dtype) for spec in params["specs"]] if is_bundle else [self.new()]

        def run(*arrays: np.ndarray) -> None:
            with np.errstate(all="ignore"):
                results = node.op.value(*arrays[:count], **params)
                for out, result in zip(arrays[count:], results if is_bundle else [results]):
                    out[...] = result

        self.call(run, inputs, outs)
        return outs if is_bundle else outs[0]

    def _rows(self, view: View, count: int, width: int) -> View:
        """The view as a matrix with contiguous rows."""
        matrix = self.reshaped(view, (count, width))
        return matrix if matrix.strides[1] == 1 or width == 1 else self.copied(matrix)

    def take(self, table: View, rows: View) -> View:
        out, width = self.new(), math.prod(table.shape[1:])
        table, rows = self._rows(table, table.shape[0], width), self._rows(rows, 1, rows.size).along(0, 0)
        counter, move = self.plan.cursors.get(rows.buffer.slot, (0, 0))
        self.plan.steps.append(moves.take(table, rows, self.reshaped(out, (rows.size, width)), counter, move))
        return out

    def scatter(self, x: View, rows: View, values: View, add: bool) -> View:
        if not rows.size:
            return x
        width = math.prod(x.shape[1:])
        values, rows, out = self._rows(values, rows.size, width), self._rows(rows, 1, rows.size), self.copied(x)
        self.plan.steps.append(moves.scatter(self.reshaped(out, (x.shape[0], width)), rows, values, add))
        return out

    def product(self, a: View, b: View) -> View:
        """a @ b, for matrices or stacks of them."""
        lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        out = self.new((*lead, a.shape[-2], b.shape[-1]), a.dtype)
        if self.plan.is_in_loop and products.is_better_as_loop(self.plan, a, b, out):
            self.plan.steps.append(products.as_loop(a, b, out))
            return out
        if not lead and a.buffer in self.reshapes and (windows := products.as_windows(a, self.reshapes[a.buffer])):
            stacks: Any = [windows, *(products.as_stacks((), b, out) or ())]
        else:
            spread = lambda x: x.broadcast(lead + x.shape[-2:])
            stacks = products.as_stacks(lead, spread(a), spread(b), out)
            stacks = stacks or products.as_stacks(lead, self.copied(spread(a)), self.copied(spread(b)), out)
        self.plan.steps += products.product(self.plan, *stacks)
        return out

    def sparse_product(self, x: View, data: View, indices: View, indptr: View, transposed: bool) -> View:
        """A @ x or Aᵀ @ x, for A in compressed rows."""
        if not data.size:
            return self.zeros()
        out = self.zeros() if transposed else self.new()
        matrix = [self._rows(vector, 1, vector.size).along(0, 0) for vector in (data, indices, indptr)]
        self.plan.steps.append(csr.product(self._rows(x, *x.shape), matrix[0], matrix[1], matrix[2], out, transposed))
        return out

    def lapack(self, a: View, b: View | None = None) -> Lapack:
        """The factorizations of a, and the solvers for it and b."""
        return Lapack(self, a, b)

    def argsort(self, x: View) -> View:
        out, shape = self.new(), (math.prod(x.shape[:-1]), x.shape[-1])
        self.plan.steps.append(ordering.argsort(self._rows(x, *shape), self.reshaped(out, shape)))
        return out

    def search(self, table: View, values: View, side: str) -> View:
        out, lead = self.new(), self.node.shape[:-1]
        rows = lambda x: self._rows(x.broadcast(lead + x.shape[-1:]), math.prod(lead), x.shape[-1])
        table, values = rows(table), rows(values)
        self.plan.steps.append(ordering.search(table, values, self.reshaped(out, values.shape), side))
        return out

    def accumulate(self, x: View, axis: int, combine: Callable[..., Value]) -> View:
        """Running totals along an axis; `combine(k, total, next)` is an expression in a kernel."""
        out, n = self.copied(x), x.shape[axis]
        if n > 1:
            earlier, later = out.along(axis, range(n - 1)), out.along(axis, range(1, n))
            loop = FusedLoop(later.shape)
            loop.write(later, loop.compute(combine, loop.read(earlier), loop.read(later)))
            self.plan.steps.append(loop.step(in_order=True))
        return out

    def run(self, graph: Graph, inputs: Sequence[View], targets: Sequence[View]) -> None:
        """Compute an inner graph into the targets, as the body of `plan.loop`, `plan.only_if` or `plan.as_long_as`."""
        lower(self.plan, graph, inputs, targets)

    def branch(self, tests: Sequence[View], graphs: Sequence[Graph], inputs: Sequence[View]) -> list[View]:
        """The results of the one graph whose test is true.

        A result that some graph passes on unchanged starts as that input, which the others then update in place.
        """
        inputs, results = list(inputs), list[View]()
        for outputs in zip(*(graph.outputs for graph in graphs)):
            passed = [inputs[graph.inputs.index(y)] for graph, y in zip(graphs, outputs) if y in graph.inputs]
            if passed and passed[0].size and passed[0] not in results:
                results.append(self.copied(passed[0]))
                inputs = [results[-1] if x == passed[0] else x for x in inputs]
            else:
                results.append(self.new(outputs[0].shape, outputs[0].dtype))
        for test, graph in zip(tests, graphs):
            with self.plan.only_if(test):
                self.run(graph, inputs, results)
        return results
